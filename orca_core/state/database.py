"""Transactions on the state database, with retries, and the differences between dialects."""

import functools
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import tenacity
from sqlalchemy.exc import (
    ArgumentError,
    DBAPIError,
    InterfaceError,
    OperationalError,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from orca_core import postgres
from orca_core.errors import InvalidOption, NewerState, StateUnavailable
from orca_core.state import schema
from orca_core.state.batching import defer_statement, open_batched_transaction

_LOCK_TIMEOUT_SECONDS = 2
"""For a lock, in one try. Retries continue for half of `stale_after`."""

_BEGIN_ON_POSTGRES = (
    # The second setting frees the locks of a client that was paused inside a transaction.
    f"BEGIN; SET LOCAL lock_timeout = '{_LOCK_TIMEOUT_SECONDS}s'; "
    "SET LOCAL idle_in_transaction_session_timeout = {idle_ms:d}"
)
_LOCK_ON_POSTGRES = defer_statement(
    sa.text("SELECT pg_advisory_xact_lock(hashtextextended(:name, 0))")
)
_SHARE_ON_POSTGRES = defer_statement(
    sa.text("SELECT pg_advisory_xact_lock_shared(hashtextextended(:name, 0))")
)


class _Now(FunctionElement[float]):
    type = sa.Double()
    inherit_cache = True


@compiles(_Now, "sqlite")
def _compile_now_for_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(_Now, "postgresql")
def _compile_now_for_postgres(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"


NOW = _Now()
"""Seconds since 1970 on the database's clock, which every machine shares."""


class _InsertIfAbsent(sa.Insert):
    inherit_cache = True


@compiles(_InsertIfAbsent)
def _compile_insert_if_absent(insert: _InsertIfAbsent, compiler: Any, **options: Any) -> str:
    return f"{compiler.visit_insert(insert, **options)} ON CONFLICT DO NOTHING"


def insert_if_absent(table: sa.Table) -> sa.Insert:
    """Returns an idempotent insert, which leaves an existing row unchanged. It is deferred."""
    return defer_statement(_InsertIfAbsent(table).inline())


def acquire_lock(db: sa.Connection, name: str, *, shared: bool = False) -> None:
    """Waits for other transactions that hold `name`. SQLite serializes all writers."""
    if db.dialect.name == "postgresql":
        db.execute(_SHARE_ON_POSTGRES if shared else _LOCK_ON_POSTGRES, {"name": f"orca:{name}"})


class State:
    """The state database. Opening it migrates it to this release's schema."""

    def __init__(
        self, url: str | sa.URL | Path, stale_after: float = 30, *, create: bool = True
    ) -> None:
        if not stale_after > 0:
            raise InvalidOption(f"stale_after must be a number of seconds > 0, got {stale_after}.")
        self.url = parse_url(url)
        self.stale_after = stale_after
        self.is_embedded = self.url.get_backend_name() == "sqlite"
        if self.is_embedded:
            path = Path(str(self.url.database))
            if not create and not path.exists():
                raise InvalidOption(f"There is no state database at {path}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            self.engine = _get_sqlite_engine(self.url, os.getpid())
            # The engine outlives a lake, and its directory may have been replaced since.
            self.engine.dispose()
        else:
            self.engine = postgres.get_engine(self.url)
        self._migrate_schema(create)

    def __repr__(self) -> str:
        # The query can hold a password, which SQLAlchemy hides only before the host.
        return self.url.set(query={}).render_as_string()

    def close(self) -> None:
        self.engine.dispose()

    def read[T](self, function: Callable[[sa.Connection], T]) -> T:
        """Calls `function`, and retries during a short outage."""
        return self._run_with_retry(function, is_write=False)

    def write[T](self, function: Callable[[sa.Connection], T], *, durable: bool = False) -> T:
        """Calls `function` in one transaction. It must be idempotent: a response can be lost.

        On SQLite, only a `durable` transaction, and those before it, surely survive a power cut.
        """
        return self._run_with_retry(function, is_write=True, durable=durable)

    def _run_with_retry[T](
        self, function: Callable[[sa.Connection], T], is_write: bool, durable: bool = False
    ) -> T:
        timeout_seconds = self.stale_after / 2
        deadline = time.monotonic() + timeout_seconds
        run_transaction = functools.partial(self._run_transaction, function, is_write, durable)
        try:
            # Tenacity costs as much as a short transaction, so the first try does without it.
            try:
                return run_transaction()
            except DBAPIError as error:
                if not _is_outage(error) or time.monotonic() >= deadline:
                    raise
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(_is_outage),
                wait=tenacity.wait_random_exponential(0.02, min(1.0, timeout_seconds / 4)),
                stop=tenacity.stop_after_delay(deadline - time.monotonic()),
                reraise=True,
            )(run_transaction)
        except DBAPIError as error:
            raise StateUnavailable(
                f"The state database {self} failed: {str(error.orig).strip()}. "
                "Check that it is up and has room, then run the step again."
            ) from error

    def _run_transaction[T](
        self, function: Callable[[sa.Connection], T], is_write: bool, durable: bool
    ) -> T:
        with self.engine.begin() as db:
            if is_write and self.is_embedded:
                if db.info.get("is_durable") != durable:
                    db.exec_driver_sql(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                    db.info["is_durable"] = durable
                # Taking the write lock later, after a read, would fail without waiting.
                db.exec_driver_sql("BEGIN IMMEDIATE")
            elif is_write:
                idle_ms = max(1000, int(self.stale_after * 250))
                with open_batched_transaction(db, _BEGIN_ON_POSTGRES.format(idle_ms=idle_ms)):
                    return function(db)
            return function(db)

    def _migrate_schema(self, create: bool) -> None:
        revision = self.read(_get_revision)
        if revision == schema.REVISION:
            return
        if revision is None and not create:
            raise InvalidOption(f"{self} holds no Orca state.")
        if revision is not None and revision > schema.REVISION:
            raise NewerState(
                f'The state database has schema "{revision}", and this release of Orca knows up to '
                f'"{schema.REVISION}". Upgrade orca-lake.'
            )
        self.write(upgrade_schema)


def upgrade_schema(db: sa.Connection) -> None:
    acquire_lock(db, "migrate")
    if db.dialect.has_table(db, schema.VERSION_TABLE):
        # Alembic is slow to import and to run, and only an existing database needs it.
        from orca_core.state.migrations import upgrade

        upgrade(db)
        return
    schema.metadata.create_all(db, checkfirst=False)
    version_column = sa.Column("version_num", sa.String(32), primary_key=True)
    versions = sa.Table(schema.VERSION_TABLE, sa.MetaData(), version_column)
    versions.create(db)
    db.execute(versions.insert().values(version_num=schema.REVISION))


def _get_revision(db: sa.Connection) -> str | None:
    select = f"SELECT version_num FROM {schema.VERSION_TABLE}"
    try:
        return db.exec_driver_sql(select).scalar()
    except DBAPIError as error:
        if error.connection_invalidated:
            raise
    # If the table exists now, another process has just created it, or the error recurs.
    exists = db.dialect.has_table(db, schema.VERSION_TABLE)
    return db.exec_driver_sql(select).scalar() if exists else None


def _is_outage(error: BaseException) -> bool:
    if not isinstance(error, DBAPIError):
        return False
    return error.connection_invalidated or isinstance(error, OperationalError | InterfaceError)


def parse_url(url: str | sa.URL | Path) -> sa.URL:
    if isinstance(url, Path):
        return sa.URL.create("sqlite", database=str(url))
    remedy = "Use sqlite:///path/to/file or postgresql+psycopg://user:password@host/database."
    try:
        parsed = postgres.normalize_url(sa.make_url(url))
    except ArgumentError, ValueError:
        # The parser's own message would quote the password.
        raise InvalidOption(f"The state database's URL can't be parsed. {remedy}") from None
    if parsed.get_backend_name() == "postgresql":
        return parsed
    if parsed.get_backend_name() == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed.set(database=str(Path(str(parsed.database)).absolute()))
    raise InvalidOption(f"The state can't be kept in {parsed.set(query={})}. {remedy}")


@functools.lru_cache(maxsize=16)
def _get_sqlite_engine(url: sa.URL, process_id: int) -> sa.Engine:
    """Cached for each database and process, because an engine caches compiled statements."""
    engine = sa.create_engine(url, connect_args={"timeout": _LOCK_TIMEOUT_SECONDS}, max_overflow=-1)
    sa.event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")
