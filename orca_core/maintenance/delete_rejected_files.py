"""Deletes the rows that a check rejected, once their failed run is no longer retained."""

import time

from pyiceberg.io import load_file_io
from pyiceberg.table import Table

from orca_core.iceberg.directories import REJECTED_DIRECTORY
from orca_core.maintenance.delete_orphan_files import delete_files
from orca_core.maintenance.locations import (
    get_subdirectory,
    index_files,
    list_files,
    normalize_location,
    remove_empty_directories,
)
from orca_core.maintenance.options import FileStats, MaintenanceOptions
from orca_core.run import LakeResources
from orca_core.state.rejected_store import RejectedStore
from orca_core.state.snapshot_store import find_retained_rejections


def delete_rejected_files(
    resources: LakeResources, dataset: str, table: Table | None, options: MaintenanceOptions
) -> FileStats:
    """`table` is None if the rejected write would have created it."""
    store, deleted = RejectedStore(resources.state), FileStats()
    # Listed first: a rejection is recorded before its files are written.
    directories = [get_subdirectory(table.location(), REJECTED_DIRECTORY)] if table else []
    unrecorded = index_files(table.io, directories) if table else {}
    for write in store.find_expired(0) if unrecorded else ():
        for path in write.paths:
            unrecorded.pop(normalize_location(path), None)
    retained_ids = find_retained_rejections(
        resources.state, options.hold_failed, options.unfinished
    )
    for write in store.find_expired(options.hold_failed.total_seconds(), dataset):
        if write.attempt_id in retained_ids:
            continue
        io = table.io if table else load_file_io(resources.catalog.properties, write.location)
        for directory in {path.rpartition("/")[0] for path in write.paths}:
            deleted += delete_files(io, list_files(io, directory), options, "rejected rows")
            if not options.dry_run:
                remove_empty_directories(directory)
        if not options.dry_run:
            store.delete_records([write])
    if table:
        # The state database that recorded these has been lost.
        cutoff = time.time() - max(options.hold_failed, options.orphan_age).total_seconds()
        files = [file for file in unrecorded.values() if file.modified_at < cutoff]
        deleted += delete_files(table.io, files, options, "rejected rows")
    return deleted
