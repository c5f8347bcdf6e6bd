"""PyIceberg's SQL catalog with the same stored format, tuned for concurrent processes."""

import functools
import os
import sqlite3
from importlib import import_module
from typing import Any, override

import sqlalchemy as sa
import tenacity
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import URI, MetastoreCatalog
from pyiceberg.io import FileIO
from pyiceberg.table import CommitTableResponse, StagedTable, Table
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.typedef import EMPTY_DICT, Identifier, Properties
from pyiceberg.utils.properties import property_as_bool
from sqlalchemy.exc import DBAPIError

from orca_core import postgres
from orca_core.iceberg.compat import sql_tables
from orca_core.iceberg.compat.metadata_files import read_metadata_file, write_metadata_file
from orca_core.iceberg.compat.s3_uploads import enable_single_request_uploads

type _Updates = tuple[u.TableUpdate, ...]

_LOCK_TIMEOUT_SECONDS = 15


def _delegate_method(name: str) -> Any:
    """`SqlCatalog` imports SQLAlchemy's ORM, which a step on an existing table doesn't need."""

    def call_method(catalog: CachingSqlCatalog, *arguments: Any, **options: Any) -> Any:
        method = getattr(import_module("pyiceberg.catalog.sql").SqlCatalog, name)
        return method(catalog, *arguments, **options)

    return call_method


class CachingSqlCatalog(MetastoreCatalog):
    create_tables = _delegate_method("create_tables")
    destroy_tables = _delegate_method("destroy_tables")
    create_table = _delegate_method("create_table")
    register_table = _delegate_method("register_table")
    drop_table = _delegate_method("drop_table")
    rename_table = _delegate_method("rename_table")
    list_tables = _delegate_method("list_tables")
    create_namespace = _delegate_method("create_namespace")
    drop_namespace = _delegate_method("drop_namespace")
    namespace_exists = _delegate_method("namespace_exists")
    list_namespaces = _delegate_method("list_namespaces")
    load_namespace_properties = _delegate_method("load_namespace_properties")
    update_namespace_properties = _delegate_method("update_namespace_properties")
    list_views = _delegate_method("list_views")
    view_exists = _delegate_method("view_exists")
    drop_view = _delegate_method("drop_view")

    def __init__(self, name: str, **properties: str) -> None:
        super().__init__(name, **properties)
        if not properties.get(URI):
            raise iceberg.NoSuchPropertyException("a SQL catalog needs a uri")
        url = postgres.normalize_url(sa.make_url(properties[URI]))
        self.properties[URI] = url.render_as_string(hide_password=False)
        if url.get_backend_name() == "postgresql":
            self.engine = postgres.get_engine(url)
        else:
            self.engine = _get_engine(url, os.getpid(), os.getcwd())  # noqa: PTH109
            # The engine outlives a catalog, and its file may have been replaced since.
            self.engine.dispose()
        self._file_ios: dict[object, FileIO] = {}
        if property_as_bool(self.properties, "init_catalog_tables", True):
            # Of several processes that create the tables at once, all but one fail.
            tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(DBAPIError),
                wait=tenacity.wait_random_exponential(0.02, 1),
                stop=tenacity.stop_after_delay(_LOCK_TIMEOUT_SECONDS),
                reraise=True,
            )(self._ensure_tables_exist)

    def _ensure_tables_exist(self) -> None:
        """PyIceberg's check takes two round trips, and fetches a row for every table."""
        try:
            with self.engine.connect() as connection:
                connection.exec_driver_sql(
                    "SELECT 1 FROM iceberg_tables, iceberg_namespace_properties WHERE 1 = 0"
                )
        except DBAPIError:
            self.create_tables()

    @override
    def _load_file_io(
        self, properties: Properties = EMPTY_DICT, location: str | None = None
    ) -> FileIO:
        """Caches one FileIO per scheme and properties, to reuse its connections."""
        key = (location or "").partition(":")[0], tuple(sorted(properties.items()))
        if key not in self._file_ios:
            self._file_ios[key] = enable_single_request_uploads(
                super()._load_file_io(properties, location)
            )
        return self._file_ios[key]

    @override
    def load_table(self, identifier: str | Identifier) -> Table:
        name = self.identifier_to_tuple(identifier)
        if not (location := sql_tables.find_metadata_location(self.engine, self, name)):
            raise iceberg.NoSuchTableError(f"The catalog has no table {'.'.join(name)}.")
        metadata = read_metadata_file(self._load_file_io(location=location), location)
        io = self._load_file_io(metadata.properties, location)
        namespace = self.namespace_to_string(name[:-1]).split(".")
        return Table((*namespace, name[-1]), metadata, location, io, self)

    @override
    def commit_table(
        self, table: Table, requirements: tuple[u.TableRequirement, ...], updates: _Updates
    ) -> CommitTableResponse:
        request = sql_tables.TableRequest(table, requirements, updates)
        (committed,) = sql_tables.commit_tables(self.engine, self, [request])
        return CommitTableResponse.model_construct(
            metadata=committed.metadata, metadata_location=committed.metadata_location
        )

    @override
    def close(self) -> None:
        self.engine.dispose()

    @staticmethod
    @override
    def _write_metadata(metadata: TableMetadata, io: FileIO, metadata_path: str) -> None:
        write_metadata_file(io, metadata_path, metadata)

    @override
    def _update_and_stage_table(
        self,
        current_table: Table | None,
        table_identifier: Identifier,
        requirements: tuple[u.TableRequirement, ...],
        updates: _Updates,
    ) -> StagedTable:
        """PyIceberg copies and searches all history, so it is given only what the updates need."""
        stage = super()._update_and_stage_table
        if current_table is None:
            return stage(None, table_identifier, requirements, updates)
        old = current_table.metadata
        for requirement in requirements:
            requirement.validate(old)
        reduced, omit_history = old, _is_append_only(old, updates)
        if omit_history:
            reduced = old.model_copy(update={"snapshots": old.snapshots[-1:], "snapshot_log": []})
        table = Table(
            table_identifier, reduced, current_table.metadata_location, current_table.io, self
        )
        staged = stage(table, table_identifier, (), updates)
        new = staged.metadata
        if omit_history:
            history = {
                "snapshots": old.snapshots + new.snapshots[len(reduced.snapshots) :],
                "snapshot_log": old.snapshot_log + new.snapshot_log,
            }
            staged.metadata = new.model_copy(update=history)
        return staged


def _is_append_only(old: TableMetadata, updates: _Updates) -> bool:
    """Returns whether `updates` refer to no existing snapshot."""
    added_ids = {
        update.snapshot.snapshot_id for update in updates if isinstance(update, u.AddSnapshotUpdate)
    }
    return not any(snapshot.snapshot_id in added_ids for snapshot in old.snapshots) and not any(
        isinstance(update, u.RemoveSnapshotsUpdate | u.RemoveSnapshotRefUpdate)
        or (isinstance(update, u.SetSnapshotRefUpdate) and update.snapshot_id not in added_ids)
        for update in updates
    )


@functools.lru_cache(maxsize=16)
def _get_engine(url: sa.URL, process_id: int, working_directory: str) -> sa.Engine:
    if url.get_backend_name() != "sqlite":
        # A step shouldn't hold a connection while it computes.
        return sa.create_engine(url, poolclass=sa.NullPool)
    engine = sa.create_engine(url)
    sa.event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT_SECONDS * 1000}")
    # Reusing the journal file saves syncs. Unlike WAL, this mode isn't stored in the database.
    if connection.execute("PRAGMA journal_mode").fetchone() == ("delete",):
        connection.execute("PRAGMA journal_mode = PERSIST")
    connection.execute("PRAGMA synchronous = FULL")
    # On macOS, a plain fsync leaves the data in the drive's cache.
    connection.execute("PRAGMA fullfsync = ON")
