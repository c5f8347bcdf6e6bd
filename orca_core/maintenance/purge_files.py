"""Deletes a dropped table's files, but none that a user or another table owns."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyiceberg.table import Table

from orca_core.errors import InvalidOption, UnsupportedTable
from orca_core.iceberg.directories import REJECTED_DIRECTORY
from orca_core.iceberg.file_io import map_concurrently
from orca_core.iceberg.parquet.external_files import ExternalParquetFile
from orca_core.iceberg.reserved_locations import get_marker_location
from orca_core.maintenance.colocated_tables import (
    ColocatedTables,
    find_unregistered_tables,
)
from orca_core.maintenance.delete_orphan_files import (
    delete_files,
    find_referenced_files,
    select_orphan_files,
)
from orca_core.maintenance.expire_snapshots import is_gc_enabled
from orca_core.maintenance.locations import (
    FileInfo,
    get_directories,
    get_file_name,
    get_subdirectory,
    index_files,
    normalize_location,
    remove_empty_directories,
)
from orca_core.maintenance.options import FileStats, MaintenanceOptions
from orca_core.maintenance.reachable_files import (
    find_reachable_files,
    get_metadata_files,
    get_statistics_files,
)
from orca_core.maintenance.runner import validate_lake_is_original
from orca_core.run import LakeResources
from orca_core.state.snapshot_store import SnapshotStore

_ORCA_FILE_NAME = re.compile(r"[0-9a-f]{32}-.*")
_METADATA_SUFFIXES = ".avro", ".metadata.json", ".metadata.json.gz"


@dataclass(frozen=True)
class PurgeResult:
    deleted: FileStats
    retained_count: int
    """The number of the table's data files that remain."""
    is_complete: bool
    """False if another table uses some files. The last metadata file then stays, for a repeat."""


def validate_purge(table: Table, dataset: str) -> None:
    validate_lake_is_original(table, dataset)
    if not is_gc_enabled(table):
        raise UnsupportedTable(
            f"gc.enabled is false for {dataset}, so other tables may use its files. Nothing was "
            "changed. Drop it without purge, or set gc.enabled to true."
        )


def purge_files(resources: LakeResources, dataset: str, table: Table, dry_run: bool) -> PurgeResult:
    options = MaintenanceOptions(dry_run=dry_run)
    rejected_directory = get_subdirectory(table.location(), REJECTED_DIRECTORY)
    directories = get_directories(table)
    directories[normalize_location(rejected_directory)] = rejected_directory
    files = index_files(table.io, directories.values())
    other_tables = _find_other_tables(resources, dataset, table, directories, files)
    shared = {path for other in other_tables for path in find_referenced_files(other, options)}
    shared_paths = files.keys() & set(map(normalize_location, shared))
    files = {path: file for path, file in files.items() if path not in shared_paths}

    snapshots = {snapshot.snapshot_id: snapshot.manifest_list for snapshot in table.snapshots()}
    reachable = find_reachable_files(table.io, set(snapshots.values()), options, is_expired=True)
    contents = set(map(normalize_location, reachable.contents))
    orphans = select_orphan_files(table, other_tables, files, shared, cutoff=math.inf)
    candidates = [*(files[path] for path in contents & files.keys()), *orphans]
    user_files = _find_user_files(table, list(set(candidates)), contents)
    referenced_metadata = [
        reachable.manifests,
        reachable.manifest_lists,
        get_metadata_files(table) - {table.metadata_location},
    ]
    metadata_paths = {
        normalize_location(path)
        for paths in (*referenced_metadata, [table.metadata_location])
        for path in paths
    }
    data_paths = {normalize_location(file.location) for file in set(candidates) - user_files}
    is_complete = shared_paths.isdisjoint(contents | metadata_paths)
    # A file is deleted before those that reference it, so that the rest is found after a crash.
    stages = [
        (data_paths - metadata_paths) | get_statistics_files(table, snapshots),
        *referenced_metadata,
        [] if other_tables else [get_marker_location(table.location())],
        [table.metadata_location] if is_complete else [],
    ]
    retained_count = len(contents - data_paths)
    deleted = FileStats()
    for locations in stages:
        batch = [file for path in locations if (file := files.pop(normalize_location(path), None))]
        deleted += delete_files(table.io, batch, options, "files")
    if not dry_run:
        remove_empty_directories(table.location())
    return PurgeResult(deleted, retained_count, is_complete)


def _find_other_tables(
    resources: LakeResources,
    dataset: str,
    table: Table,
    directories: Mapping[str, str],
    files: Mapping[str, FileInfo],
) -> list[Table]:
    store = SnapshotStore(resources.state, dataset, str(table.metadata.table_uuid))
    referencing = store.find_referencing_datasets({*directories, *directories.values()})
    tables = ColocatedTables(resources.catalog).find_tables(table, referencing)
    return tables + find_unregistered_tables(table, tables, files)


def _find_user_files(table: Table, files: Sequence[FileInfo], contents: set[str]) -> set[FileInfo]:
    """Returns the files that no Iceberg writer produced, such as those registered in place."""

    def is_user_file(file: FileInfo) -> bool:
        name = get_file_name(file.location)
        if _ORCA_FILE_NAME.fullmatch(name) or name.endswith(_METADATA_SUFFIXES):
            return False
        try:
            return not ExternalParquetFile.open(file.location, table.io).has_field_ids
        except InvalidOption:
            return normalize_location(file.location) not in contents

    results = map_concurrently(is_user_file, files, table.location())
    return {file for file, is_user in zip(files, results, strict=True) if is_user}
