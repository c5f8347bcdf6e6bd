"""Lists environments, and drops one with its tables, files, state and logs."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.io import load_file_io
from pyiceberg.table import Table
from pyiceberg.typedef import Identifier

from orca_core.errors import InvalidOption, UnsupportedTable
from orca_core.iceberg import catalog_client, clones
from orca_core.iceberg.directories import REJECTED_DIRECTORY
from orca_core.iceberg.environment_catalog import NAME_PROPERTY
from orca_core.maintenance.delete_orphan_files import delete_files
from orca_core.maintenance.locations import (
    FileInfo,
    get_directories,
    get_subdirectory,
    index_files,
    is_within,
    normalize_location,
    remove_empty_directories,
)
from orca_core.maintenance.options import (
    EnvironmentDropReport,
    EnvironmentInfo,
    FileStats,
    MaintenanceOptions,
)
from orca_core.maintenance.runner import validate_lake_is_original
from orca_core.model.environment import Environment, parse_namespace, to_logical
from orca_core.state.environment_state import EnvironmentState
from orca_core.state.rejected_store import RejectedStore
from orca_core.validation import suggest_name


def list_environments(catalog: Catalog) -> list[EnvironmentInfo]:
    datasets = defaultdict(list)
    for identifier in clones.list_environment_tables(catalog):
        datasets[parse_namespace(identifier[0])[0]].append(".".join(to_logical(identifier)))
    namespaces = clones.list_environment_namespaces(catalog)
    environments = [
        EnvironmentInfo(
            _load_namespace_properties(catalog, (owner_id,)).get(NAME_PROPERTY, owner_id),
            f"{owner_id}__",
            tuple(sorted(datasets[owner_id])),
        )
        for owner_id in {parse_namespace(namespace[0])[0] for namespace in namespaces}
        if owner_id
    ]
    return sorted(environments, key=lambda environment: environment.name)


def drop_environment(
    catalog: Catalog,
    environment: Environment,
    state: EnvironmentState | None,
    logs: Path | None,
    dry_run: bool,
) -> EnvironmentDropReport:
    """Deletes only from the environment's own directories. A repeat completes a partial drop."""
    namespaces = clones.list_environment_namespaces(catalog, environment.id)
    if not namespaces and state is None:
        hint = suggest_name(environment.name, [info.name for info in list_environments(catalog)])
        raise InvalidOption(f'There is no environment "{environment.name}" to drop.{hint}')
    if state and state.has_live_process():
        raise InvalidOption(
            f'A run is active in the environment "{environment.name}", so nothing was dropped. '
            "Wait until it ends."
        )
    names = clones.list_environment_tables(catalog, environment.id)
    tables = [table for name in names if (table := catalog_client.load_table(catalog, name))]
    for table in tables:
        _validate_location(table)
    deleter = _FileDeleter(catalog, MaintenanceOptions(dry_run=dry_run))
    for table in tables:
        deleter.drop_table(table)
    # Writes to a table that was never created leave files too.
    for directory in _find_namespace_directories(catalog, namespaces, environment):
        deleter.delete_directory(directory)
    for write in RejectedStore(state).find_expired(0) if state else ():
        deleter.delete_directory(get_subdirectory(write.location, REJECTED_DIRECTORY))
    if not dry_run:
        if logs:
            shutil.rmtree(logs, ignore_errors=True)
        if state:
            state.drop_database()
        for namespace in reversed(namespaces):
            with suppress(iceberg.NoSuchNamespaceError):
                action = f"drop the namespace {'.'.join(namespace)}"
                drop_namespace = partial(catalog.drop_namespace, namespace)
                catalog_client.call_with_retry(catalog, action, drop_namespace)
    datasets = tuple(sorted(".".join(to_logical(name)) for name in names))
    return EnvironmentDropReport(environment.name, datasets, deleter.deleted)


class _FileDeleter:
    def __init__(self, catalog: Catalog, options: MaintenanceOptions) -> None:
        self._catalog, self._options = catalog, options
        self._seen_files: set[FileInfo] = set()
        self.deleted = FileStats()

    def drop_table(self, table: Table) -> None:
        """Production's maintenance reads a clone's manifests, so they outlast the catalog entry."""
        files = index_files(table.io, [table.location()])
        metadata_directory = [normalize_location(get_subdirectory(table.location(), "metadata"))]
        data_files = [f for path, f in files.items() if not is_within(path, metadata_directory)]
        self.deleted += delete_files(table.io, data_files, self._options, "data files")
        if not self._options.dry_run:
            with suppress(iceberg.NoSuchTableError):
                action = f"drop {'.'.join(table.name())}"
                drop_table = partial(self._catalog.drop_table, table.name())
                catalog_client.call_with_retry(self._catalog, action, drop_table)
        metadata_files = list(set(files.values()).difference(data_files))
        self.deleted += delete_files(table.io, metadata_files, self._options, "metadata files")
        self._seen_files.update(files.values())
        if not self._options.dry_run:
            remove_empty_directories(table.location())

    def delete_directory(self, directory: str) -> None:
        io = load_file_io(self._catalog.properties, directory)
        files = list(set(index_files(io, [directory]).values()) - self._seen_files)
        self._seen_files.update(files)
        self.deleted += delete_files(io, files, self._options, "uncommitted files")
        if not self._options.dry_run:
            remove_empty_directories(directory)


def _validate_location(table: Table) -> None:
    """Another engine may have moved the table, or registered a production table's metadata."""
    dataset = ".".join(to_logical(table.name()))
    validate_lake_is_original(table, dataset)
    production = catalog_client.load_table(table.catalog, to_logical(table.name()))
    directories = get_directories(production) if production else {}
    if any(is_within(path, [normalize_location(table.location())]) for path in directories):
        raise UnsupportedTable(
            f"{'.'.join(table.name())} is located at {table.location()}, which has files of "
            f"production's {dataset}. Nothing was dropped. Drop that table from the catalog first."
        )


def _find_namespace_directories(
    catalog: Catalog, namespaces: Sequence[Identifier], environment: Environment
) -> list[str]:
    """Returns those that are known, and whose names show that the environment owns them."""
    warehouse = catalog.properties.get("warehouse") if isinstance(catalog, MetastoreCatalog) else ""
    directories = (
        _load_namespace_properties(catalog, namespace).get("location", "").rstrip("/")
        or (get_subdirectory(warehouse, ".".join(namespace)) if warehouse else "")
        for namespace in namespaces
    )
    return [path for path in directories if path.rpartition("/")[2].startswith(environment.id)]


def _load_namespace_properties(catalog: Catalog, namespace: Identifier) -> dict[str, str]:
    with suppress(iceberg.NoSuchNamespaceError):
        action = f"load the namespace {'.'.join(namespace)}"
        load_properties = partial(catalog.load_namespace_properties, namespace)
        return catalog_client.call_with_retry(catalog, action, load_properties)
    return {}
