"""Restores data files by copy.

Java's snapshot expiry deletes every file that an expired snapshot marked as deleted, so such a
path must never become live again. The name of a copy holds the id of the original file.
"""

import hashlib
import re
import secrets
from collections.abc import Collection, Sequence

from pyiceberg.manifest import DataFile, ManifestEntryStatus
from pyiceberg.table import Table

from orca_core.iceberg.compat.manifest_records import copy_file_record
from orca_core.iceberg.file_io import (
    UncommittedFiles,
    copy_file,
    map_concurrently,
    translate_storage_errors,
)
from orca_core.iceberg.manifests import ManifestIndex, read_manifest_entries
from orca_core.iceberg.snapshot_log import get_summary_properties
from orca_core.iceberg.table_config import TableConfig

_RESTORED_NAME = re.compile(r"/restored-[0-9a-f]{16}-\d+-([0-9a-f]{24})-[^/]*$")
_MAX_SUFFIX_LENGTH = 64


def get_file_id(path: str) -> str:
    """Returns an id that a file shares with its restored copies."""
    match = _RESTORED_NAME.search(path)
    return match[1] if match else hashlib.sha256(path.encode()).hexdigest()[:24]


def is_restored_copy(path: str) -> bool:
    return _RESTORED_NAME.search(path) is not None


def copy_data_files(
    files: Sequence[DataFile], config: TableConfig, uncommitted_files: UncommittedFiles
) -> list[DataFile]:
    """Returns a copy of each file, with the same metrics, partition and row ids."""
    prefix, locations = f"restored-{secrets.token_hex(8)}", config.locations

    def copy_data_file(index: int) -> DataFile:
        file = files[index]
        # The last part of a name marks rewritten files and copies of external files.
        suffix = re.split("[-/]", file.file_path)[-1][-_MAX_SUFFIX_LENGTH:]
        name = f"{prefix}-{index:05}-{get_file_id(file.file_path)}-{suffix}"
        location = locations.new_data_location(name)
        copy = copy_file_record(file, file_path=location)
        copy_file(config.io, file.file_path, copy.file_path, uncommitted_files)
        return copy

    return map_concurrently(copy_data_file, range(len(files)), config.location)


def find_deleted_paths(table: Table, paths: Collection[str], since_ms: int = 0) -> set[str]:
    """Returns those of `paths` that a snapshot with a timestamp from `since_ms` on has deleted."""
    config = TableConfig.from_table(table)
    deleted_paths: set[str] = set()
    for snapshot in table.metadata.snapshots if paths else ():
        deleted_count = get_summary_properties(snapshot).get("deleted-data-files", "0")
        if snapshot.timestamp_ms < since_ms or (snapshot.summary and deleted_count == "0"):
            continue
        for manifest in ManifestIndex(config, snapshot).manifests:
            if manifest.added_snapshot_id == snapshot.snapshot_id and manifest.deleted_files_count:
                with translate_storage_errors(manifest.manifest_path):
                    entries = read_manifest_entries(config.io, manifest, deleted=True)
                deleted_paths.update(
                    entry.data_file.file_path
                    for entry in entries
                    if entry.status == ManifestEntryStatus.DELETED
                )
    return deleted_paths.intersection(paths)
