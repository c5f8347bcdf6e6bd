"""Deletes the files that no snapshot references."""

import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from pyiceberg.io import FileIO
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from orca_core.commit.tombstones import find_tombstone_files
from orca_core.errors import UnsupportedTable
from orca_core.iceberg.clones import is_clone
from orca_core.iceberg.file_io import map_concurrently, translate_storage_errors
from orca_core.maintenance.colocated_tables import (
    ColocatedTables,
    find_unregistered_tables,
)
from orca_core.maintenance.expire_snapshots import get_retention
from orca_core.maintenance.locations import (
    FileInfo,
    get_default_directories,
    get_directories,
    get_file_name,
    get_write_directories,
    index_files,
    is_within,
    normalize_location,
    remove_empty_directories,
)
from orca_core.maintenance.maintained_table import MaintainedTable
from orca_core.maintenance.options import FileStats, MaintenanceOptions, MaintenanceReport
from orca_core.maintenance.reachable_files import (
    find_reachable_files,
    get_metadata_files,
    get_statistics_files,
)
from orca_core.model.environment import parse_namespace

_MANIFEST_LIST = re.compile(r"snap-(\d+)-.*\.avro")
_CLOCK_SKEW_SECONDS = 300
"""Files are timestamped by the file store's clock, and attempts by the database's."""


def delete_unreferenced_files(
    target: MaintainedTable,
    options: MaintenanceOptions,
    report: MaintenanceReport,
    colocated_tables: ColocatedTables,
    table_before_expiry: Table,
    expired_snapshots: Sequence[Snapshot],
) -> None:
    """Deletes the files of expired snapshots, and orphan files.

    The order of reads makes this safe: files, then writers, then the table. A listed file belongs
    to a writer that is seen, or is in the table when that is loaded, or never will be.
    """
    store, cutoff = target.store, time.time() - options.orphan_age.total_seconds()
    directories = get_directories(table_before_expiry)
    files = index_files(table_before_expiry.io, directories.values())
    if not options.dry_run:
        store.fail_expired_attempts(options.hold_failed)
    if started_at := store.find_oldest_writer_start():
        cutoff = min(cutoff, started_at - _CLOCK_SKEW_SECONDS)
    intents, marked_ids = store.find_pending_intents(), store.find_snapshot_ids(expired=True)
    table = target.load_table()
    referencing_datasets = store.find_referencing_datasets({*directories, *directories.values()})
    try:
        other_tables = colocated_tables.find_tables(table, referencing_datasets)
        other_tables += find_unregistered_tables(table, other_tables, files)
    except UnsupportedTable as error:
        report.notes.append(str(error))
        return

    expired_ids = {snapshot.snapshot_id for snapshot in expired_snapshots}
    referenced = find_referenced_files(table, options, expired_ids if options.dry_run else ())
    is_erasure = not get_retention(table, options)
    # They have the summaries of expired snapshots, which can hold partition and filter values.
    old_metadata = {entry.metadata_file for entry in table.metadata.metadata_log if is_erasure}
    if is_erasure and options.dry_run and expired_snapshots:
        old_metadata.add(table.metadata_location)
    referenced -= old_metadata
    for intent in intents:
        referenced.update(
            intent.output_paths or (), intent.source_keys_by_file, intent.added_delete_paths
        )
    _pop_files(files, referenced)
    for other_table in other_tables:
        other_files = find_referenced_files(other_table, options)
        referenced |= other_files
        retained = FileStats.from_sizes([file.size for file in _pop_files(files, other_files)])
        name = ".".join(other_table.name())
        if not parse_namespace(other_table.name()[0])[0]:
            report.notes.append(
                f"The files and directories that it shares with {name} were not deleted."
            )
        elif retained.count:
            report.notes.append(
                f"The clone {name} holds {retained}. To free them, drop its environment."
            )
    report.metadata_files += delete_files(
        table.io, _pop_files(files, old_metadata), options, "previous metadata files"
    )

    # An interrupted expiry, or PyIceberg's, leaves its snapshots' manifest lists.
    manifest_lists = {snapshot.manifest_list for snapshot in expired_snapshots} | {
        file.location
        for file in files.values()
        if (match := _MANIFEST_LIST.fullmatch(get_file_name(file.location)))
        and int(match[1]) in marked_ids
    }
    expired = find_reachable_files(
        table.io, manifest_lists, options, is_expired=True, excluded_manifests=referenced
    )
    # A file is deleted before those that reference it, so that the rest is found after a crash.
    for file_type, locations in {
        "data files": expired.contents | get_statistics_files(table_before_expiry, expired_ids),
        "manifests": expired.manifests,
        "manifest lists": expired.manifest_lists,
    }.items():
        batch = _pop_files(files, locations)
        report.expired_files += delete_files(table.io, batch, options, f"expired {file_type}")
    orphans = select_orphan_files(table, other_tables, files, referenced, cutoff)
    report.orphans = delete_files(table.io, orphans, options, "orphans")
    # A partition directory's name has its values. A running writer may be about to use one.
    if is_erasure and not options.dry_run and store.find_oldest_writer_start() is None:
        remove_empty_directories(get_write_directories(table)[0], keep_root=True)


def find_referenced_files(
    table: Table, options: MaintenanceOptions, excluded_ids: Collection[int] = ()
) -> set[str]:
    def may_be_missing(location: str) -> bool:
        """A clone's source may have lost files, to another engine or before the clone existed."""
        own_directory = [normalize_location(table.location())]
        return is_clone(table) and not is_within(normalize_location(location), own_directory)

    snapshots = {s.snapshot_id: s for s in table.snapshots() if s.snapshot_id not in excluded_ids}
    manifest_lists = {snapshot.manifest_list for snapshot in snapshots.values()}
    files = find_reachable_files(table.io, manifest_lists, options, may_be_missing=may_be_missing)
    metadata_files = get_metadata_files(table) | get_statistics_files(table, snapshots)
    contents = files.contents | find_tombstone_files(table)
    return metadata_files | files.manifest_lists | files.manifests | contents


def select_orphan_files(
    table: Table,
    other_tables: Sequence[Table],
    unreferenced_files: Mapping[str, FileInfo],
    referenced_locations: Collection[str],
    cutoff: float,
) -> list[FileInfo]:
    # A write directory outside the table's location may contain anyone's files.
    owned = list(map(normalize_location, [table.location(), *get_default_directories(table)]))
    directories = get_directories(table)
    shared = {directory for other in other_tables for directory in get_directories(other)}
    other_locations = (normalize_location(other.location()) for other in other_tables)
    shared.update(location for location in other_locations if is_within(location, directories))
    # Comparing names covers aliases that can't be normalized, such as a second mount point.
    referenced_names = {"version-hint.text", *map(get_file_name, referenced_locations)}
    return [
        file
        for path, file in unreferenced_files.items()
        if file.modified_at < cutoff
        and is_within(path, owned)
        and not is_within(path, shared)
        and (name := get_file_name(file.location)) not in referenced_names
        and not name.startswith((".", "_"))
    ]


def delete_files(
    io: FileIO, files: Sequence[FileInfo], options: MaintenanceOptions, description: str
) -> FileStats:
    def delete_file(file: FileInfo) -> None:
        with translate_storage_errors(file.location), suppress(FileNotFoundError):
            io.delete(file.location)

    if not options.dry_run:
        for batch in options.iter_batches(f"Deleting {description}", files):
            map_concurrently(delete_file, batch, batch[0].location)
    return FileStats.from_sizes([file.size for file in files])


def _pop_files(files: dict[str, FileInfo], locations: Iterable[str]) -> list[FileInfo]:
    return [file for path in locations if (file := files.pop(normalize_location(path), None))]
