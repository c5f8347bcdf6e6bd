"""Erases partition values from the state database, where they are part of recorded file paths."""

import posixpath

from orca_core.iceberg.restored_files import get_file_id
from orca_core.maintenance.maintained_table import MaintainedTable
from orca_core.state.erasure_store import redact_recorded_paths


def redact_removed_partitions(target: MaintainedTable) -> bool:
    """Renames the recorded files of each partition without live files, and returns if any were."""
    history = target.load_history()
    location = history.config.location
    live_paths = [live_file.path for live_file in history.current.find_files()]
    live_directories = set(map(posixpath.dirname, live_paths))
    live_ids = set(map(get_file_id, live_paths))

    def redact_path(path: str) -> str:
        directory, file_id = posixpath.dirname(path), get_file_id(path)
        is_live = directory in live_directories or file_id in live_ids
        if is_live or "=" not in directory.removeprefix(location):
            return path
        # It has the form of a restored copy, so it keeps the file's id.
        return f"{location}/restored-{0:016}-0-{file_id}-redacted"

    snapshot_ids = {snapshot.snapshot_id for snapshot in history.table.snapshots()}
    return redact_recorded_paths(
        target.resources.state, history.table_uuid, snapshot_ids, redact_path
    )
