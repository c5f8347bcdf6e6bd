"""A SQL catalog's rows for its tables, without the ORM, which is slow to import and to call."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.table import Table
from pyiceberg.table.update import TableRequirement, TableUpdate
from pyiceberg.typedef import Identifier
from sqlalchemy.exc import IntegrityError

_KEY = "catalog_name = :catalog AND table_namespace = :namespace AND table_name = :name"
_SELECT = sa.text(f"SELECT metadata_location FROM iceberg_tables WHERE {_KEY}")
_SELECT_ALL = sa.text(
    "SELECT table_namespace, table_name, metadata_location FROM iceberg_tables "
    "WHERE catalog_name = :catalog"
)
_INSERT = sa.text(
    "INSERT INTO iceberg_tables (catalog_name, table_namespace, table_name, metadata_location) "
    "VALUES (:catalog, :namespace, :name, :new)"
)
_UPDATE = sa.text(
    "UPDATE iceberg_tables SET metadata_location = :new, previous_metadata_location = :old "
    f"WHERE {_KEY} AND metadata_location = :old"
)


@dataclass(frozen=True)
class TableRequest:
    """One table's part of a commit request."""

    table: Table
    requirements: tuple[TableRequirement, ...]
    updates: tuple[TableUpdate, ...]


def get_engine(catalog: Catalog) -> sa.Engine | None:
    """Returns None unless `catalog` is PyIceberg's SQL catalog, or Orca's."""
    engine = getattr(catalog, "engine", None) if isinstance(catalog, MetastoreCatalog) else None
    return engine if isinstance(engine, sa.Engine) else None


def get_creation_identifier(catalog: Catalog, identifier: Identifier) -> Identifier:
    """The SQL catalog joins a nested namespace with dots everywhere but in staged creation."""
    return (".".join(identifier[:-1]), identifier[-1]) if get_engine(catalog) else identifier


def find_metadata_location(engine: sa.Engine, catalog: Catalog, name: Identifier) -> str | None:
    with engine.connect() as connection:
        return connection.execute(_SELECT, _build_key(catalog, name)).scalar()


def list_metadata_locations(catalog: Catalog) -> dict[str, str]:
    """Returns the location for each table name, or nothing unless `catalog` is a SQL catalog."""
    if (engine := get_engine(catalog)) is None:
        return {}
    with engine.connect() as connection:
        rows = connection.execute(_SELECT_ALL, {"catalog": catalog.name}).all()
    return {f"{namespace}.{name}": location for namespace, name, location in rows if location}


def commit_tables(
    engine: sa.Engine, catalog: MetastoreCatalog, requests: Sequence[TableRequest]
) -> list[Table]:
    """Writes each table's metadata file, and then swaps all the pointers in one transaction."""
    tables: list[Table] = []
    swaps: dict[Identifier, tuple[str | None, Table]] = {}
    try:
        for request in requests:
            name, current = request.table.name(), None
            with suppress(iceberg.NoSuchTableError):
                current = catalog.load_table(name)
            staged = catalog._update_and_stage_table(
                current, name, request.requirements, request.updates
            )
            if current and len(requests) == 1 and staged.metadata == current.metadata:
                return [current]
            tables.append(staged)
            swaps[name] = (current.metadata_location if current else None), staged
            catalog._write_metadata(staged.metadata, staged.io, staged.metadata_location)
        with engine.begin() as connection:
            driver_connection = connection.connection.dbapi_connection
            if len(swaps) > 1 and getattr(driver_connection, "autocommit", False) is True:
                connection.exec_driver_sql("BEGIN")
            # Sorted, so that two transactions can't deadlock.
            for name in sorted(swaps):
                _swap_pointer(connection, catalog, name, *swaps[name])
    # Database errors are SQLAlchemy's, so an OSError means that no statement was sent.
    except iceberg.CommitFailedException, OSError:
        for table in tables:
            with suppress(OSError):
                table.io.delete(table.metadata_location)
        raise
    return tables


def _swap_pointer(
    connection: sa.Connection, catalog: Catalog, name: Identifier, old: str | None, staged: Table
) -> None:
    parameters = {**_build_key(catalog, name), "old": old, "new": staged.metadata_location}
    try:
        is_swapped = connection.execute(_UPDATE if old else _INSERT, parameters).rowcount != 0
    except IntegrityError:
        is_swapped = False
    if not is_swapped:
        raise iceberg.CommitFailedException(f"{'.'.join(name)} has changed.")


def _build_key(catalog: Catalog, name: Identifier) -> dict[str, str]:
    namespace = Catalog.namespace_to_string(name[:-1])
    return {"catalog": catalog.name, "namespace": namespace, "name": name[-1]}
