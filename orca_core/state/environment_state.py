"""An environment's own state database: a SQLite file or a Postgres schema beside production's."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import override

import sqlalchemy as sa

from orca_core.errors import InvalidOption
from orca_core.model.environment import Environment
from orca_core.state.batching import open_batched_transaction
from orca_core.state.database import State, acquire_lock, parse_url, upgrade_schema
from orca_core.state.lease_store import IS_FRESH
from orca_core.state.schema import leases

# Lakes can share a database by having a schema each, so the name depends on production's schema.
# A setting for one transaction also works through a connection pooler.
_ENTER_SCHEMA = sa.text(
    "SELECT set_config("
    "'search_path', :id || '_' || left(md5(coalesce(current_schema(), '')), 8), true)"
)
_CURRENT_SCHEMA = sa.text("SELECT current_schema()")
_SEARCH_PATH = sa.text("SELECT current_setting('search_path')")


class MissingEnvironmentError(InvalidOption):
    """The environment has no state database here."""


class EnvironmentState(State):
    """It never reads or writes production's state, whose location is `production_url`."""

    def __init__(
        self,
        production_url: str | Path,
        environment: Environment,
        stale_after: float,
        *,
        create: bool,
    ) -> None:
        self._environment = environment
        url = parse_url(production_url)
        if url.get_backend_name() == "sqlite":
            # In the same directory, it passes the same single-host check as production's.
            path = Path(str(url.database))
            path = path.with_stem(f"{path.stem}.{environment.id}")
            if not create and not path.exists():
                raise self._build_missing_error()
            url = url.set(database=str(path))
        super().__init__(url, stale_after, create=create)

    def has_live_process(self) -> bool:
        """Returns whether a run or a step of the environment is sending heartbeats."""
        return self.read(lambda db: db.scalar(sa.select(leases.c.id).where(IS_FRESH))) is not None

    def drop_database(self) -> None:
        if self.is_embedded:
            self.close()
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self.url.database}{suffix}").unlink(missing_ok=True)
        else:
            self.write(lambda db: _execute_for_schema(db, "DROP SCHEMA IF EXISTS {} CASCADE"))

    @override
    def _run_transaction[T](
        self, function: Callable[[sa.Connection], T], is_write: bool, durable: bool
    ) -> T:
        def run_in_schema(db: sa.Connection) -> T:
            # A read is otherwise in autocommit mode, where the setting would end at once.
            with nullcontext() if is_write else open_batched_transaction(db, "BEGIN"):
                db.execute(_ENTER_SCHEMA, {"id": self._environment.id})
                return function(db)

        run_function = function if self.is_embedded else run_in_schema
        return super()._run_transaction(run_function, is_write, durable)

    @override
    def _migrate_schema(self, create: bool) -> None:
        def create_schema(db: sa.Connection) -> None:
            """Also creates the tables: a query for a missing one would abort its transaction."""
            acquire_lock(db, "migrate")
            _execute_for_schema(db, "CREATE SCHEMA IF NOT EXISTS {}")
            upgrade_schema(db)

        if not self.is_embedded and self.read(lambda db: db.scalar(_CURRENT_SCHEMA)) is None:
            if not create:
                raise self._build_missing_error()
            self.write(create_schema)
        super()._migrate_schema(create)

    def _build_missing_error(self) -> MissingEnvironmentError:
        return MissingEnvironmentError(
            f'This lake has no state for the environment "{self._environment.name}". Check its '
            "name with `orca environments`, or run a step in it first."
        )


def _execute_for_schema(db: sa.Connection, statement: str) -> None:
    schema = db.dialect.identifier_preparer.quote_schema(db.scalar(_SEARCH_PATH))
    db.exec_driver_sql(statement.format(schema))
