"""Plans the removal of commits' files, and the restoration of the files that they removed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile, ManifestEntry, ManifestFile
from pyiceberg.table.snapshots import Snapshot

from orca_core.commit.copy_on_write import get_source_keys, map_source_keys
from orca_core.commit.history import CommitHistory
from orca_core.commit.planning import FileChanges
from orca_core.commit.row_deletion import iter_remaining_rows
from orca_core.commit.tombstones import revert_tombstones
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.manifests import LiveDataFile, ManifestIndex
from orca_core.iceberg.parquet.deletes import write_position_deletes
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.parquet.writer import write_data_files
from orca_core.iceberg.restored_files import copy_data_files, get_file_id
from orca_core.iceberg.snapshot_log import is_compaction
from orca_core.model.commits import CommitRecord
from orca_core.model.row_set import ALL_ROWS, RowSet


@dataclass(frozen=True)
class _RewriteGroup:
    """What one compaction did to one partition. Both sides hold the same rows."""

    parent: Snapshot
    source_files: dict[str, LiveDataFile] = field(default_factory=dict)
    output_paths: list[str] = field(default_factory=list)


class RevertPlanner:
    """A table's files as they would be without some commits, which are given newest first.

    A file that Orca has compacted is reached by replacing the compacted file with its sources,
    which exist for as long as the snapshot before the compaction does.

    A row that a delete file hides is restored in a copy of its data file. Removing the delete
    file instead would lose the row to another engine's concurrent compaction.
    """

    def __init__(self, history: CommitHistory) -> None:
        self._history = history
        self._reader = DataFileReader(history.config)
        self._files = _index_by_id(history.current.find_files())
        self._manifest_cache: dict[ManifestFile, list[ManifestEntry]] = {}
        self._removed_files: dict[str, LiveDataFile] = {}
        self._restored_files: dict[str, LiveDataFile] = {}
        self._deleted_positions: dict[str, pa.Array] = {}
        """By file id, for the files whose own delete files no longer describe them."""
        self._reverted_commits: list[CommitRecord] = []
        self.undeleted_row_count = 0
        """The rows that reverted delete files had hidden."""
        self.source_snapshots: dict[int, Snapshot] = {}
        """The snapshots that files are restored from, which must not expire before the commit."""

    @property
    def restored_files(self) -> list[LiveDataFile]:
        return list(self._restored_files.values())

    def revert_commit(self, record: CommitRecord) -> list[LiveDataFile] | None:
        """Returns the restored files, or None if later commits or expiry prevent the revert."""
        if record.output_paths is None:
            return None
        retained_paths = record.retained_paths
        added_paths = {*record.output_paths, *record.source_keys_by_file} - retained_paths
        removed_paths = set(record.removed_paths) - retained_paths
        parent = self.get_parent(record)
        committed_files = {}
        if record.added_delete_paths:
            if not self._history.is_ancestor(record) or (record.parent_id and parent is None):
                return None
            committed_files = self._find_files(self._history.ancestors[record.snapshot_id])
        deleted_counts = {
            get_file_id(path): len(self._read_deleted_positions(committed_files[path]))
            for path in added_paths & committed_files.keys()
        }
        if (
            not self.remove_files(added_paths, deleted_counts)
            or any(map(self._is_live, removed_paths))
            or (parent and committed_files and not self._revert_deletes(committed_files, parent))
        ):
            return None
        self._reverted_commits.append(record)
        if not removed_paths:
            return []
        if parent is None:
            return None
        parent_files = self._find_files(parent, record.rows)
        if not parent_files.keys() >= removed_paths:
            parent_files = self._find_files(parent)
        files = [parent_files[path] for path in sorted(removed_paths)]
        self._restore_files(files, parent)
        return files

    def get_parent(self, record: CommitRecord) -> Snapshot | None:
        history = self._history
        return history.ancestors.get(record.parent_id or 0) if history.is_ancestor(record) else None

    def remove_files(
        self, paths: Collection[str], deleted_counts: Mapping[str, int] | None = None
    ) -> bool:
        """Returns False if a later commit has removed, rewritten or deleted from any of them.

        `deleted_counts` has, by file id, the rows that were deleted in the file's own commit.
        """
        file_ids = set(map(get_file_id, paths))
        if missing_ids := file_ids - self._files.keys():
            self._expand_rewritten_files(missing_ids)
        if not all(
            file_id in self._files
            and len(self._get_deleted_positions(file_id)) == (deleted_counts or {}).get(file_id, 0)
            for file_id in file_ids
        ):
            return False
        for file_id in file_ids:
            self._deleted_positions.pop(file_id, None)
            live_file = self._files.pop(file_id)
            if self._restored_files.pop(file_id, None) is None:
                self._removed_files[file_id] = live_file
        return True

    def count_rows(self, live_file: LiveDataFile) -> int:
        return self._reader.count_rows(live_file)

    def write_changes(
        self, uncommitted_files: UncommittedFiles, *, apply_deletes: bool = False
    ) -> FileChanges:
        """Copies the restored files, and returns the net change to the current snapshot.

        A copy gets new delete files, so that earlier commits can still be reverted in it. With
        `apply_deletes`, a file that has deleted rows is rewritten without them instead.
        """
        history, config = self._history, self._history.config
        removed_files = dict(self._removed_files)
        files_to_copy: dict[LiveDataFile, pa.Array] = {}
        files_to_rewrite: dict[LiveDataFile, pa.Array] = {}
        for file_id, live_file in self._restored_files.items():
            positions, current = self._get_deleted_positions(file_id), removed_files.get(file_id)
            if current and positions.equals(self._read_deleted_positions(current)):
                del removed_files[file_id]
            elif apply_deletes and len(positions):
                files_to_rewrite[replace(live_file, deletes=frozenset())] = positions
            else:
                files_to_copy[live_file] = positions
        rows = iter_remaining_rows(files_to_rewrite, config)
        rewritten_files = write_data_files(rows, config, uncommitted_files, is_rewrite=True)
        copies = copy_data_files([f.file for f in files_to_copy], config, uncommitted_files)
        original_keys = get_source_keys(list(files_to_copy), history).values()
        source_keys = dict(zip((copy.file_path for copy in copies), original_keys, strict=True))
        copy_deletes = {
            LiveDataFile(copy): positions
            for copy, positions in zip(copies, files_to_copy.values(), strict=True)
            if len(positions)
        }
        delete_files: list[DataFile] = []
        if copy_deletes:
            delete_files, _ = write_position_deletes(copy_deletes, config, uncommitted_files)
        changes = FileChanges(
            rewritten_data_files=[*copies, *rewritten_files],
            removed_data_files=list(removed_files.values()),
            added_delete_files=delete_files,
            source_keys_by_file=source_keys
            | map_source_keys(list(files_to_rewrite), rewritten_files, history),
        )
        return changes.apply_after(
            revert_tombstones(history, self._reverted_commits, uncommitted_files)
        )

    def _revert_deletes(
        self, committed_files: Mapping[str, LiveDataFile], parent: Snapshot
    ) -> bool:
        """Restores the rows that a commit's delete files hid. Later deletes stay in effect."""
        for path, old_file in self._find_files(parent).items():
            new_file, file_id = committed_files.get(path), get_file_id(path)
            if new_file is None or new_file.deletes == old_file.deletes:
                continue
            if file_id not in self._files:
                self._expand_rewritten_files({file_id})
            if file_id not in self._files:
                return False
            restored = _subtract_positions(
                self._read_deleted_positions(new_file), self._read_deleted_positions(old_file)
            )
            remaining = _subtract_positions(self._get_deleted_positions(file_id), restored)
            self._deleted_positions[file_id] = remaining
            self.undeleted_row_count += len(restored)
            if file_id not in self._restored_files:
                self._removed_files[file_id] = self._restored_files[file_id] = self._files[file_id]
        return True

    def _is_live(self, path: str) -> bool:
        return get_file_id(path) in self._files

    def _get_deleted_positions(self, file_id: str) -> pa.Array:
        if file_id in self._deleted_positions:
            return self._deleted_positions[file_id]
        return self._read_deleted_positions(self._files[file_id])

    def _read_deleted_positions(self, live_file: LiveDataFile) -> pa.Array:
        """Returns them in ascending order."""
        if (live_row_mask := self._reader.get_live_row_mask(live_file)) is None:
            return pa.array([], pa.int64())
        return pc.indices_nonzero(pc.invert(live_row_mask)).cast(pa.int64())

    def _restore_files(self, files: Collection[LiveDataFile], source: Snapshot) -> None:
        self.source_snapshots[source.snapshot_id] = source
        files_by_id = _index_by_id(files)
        self._files |= files_by_id
        self._restored_files |= files_by_id

    def _expand_rewritten_files(self, missing_ids: set[str]) -> None:
        groups = []
        for group in self._rewrite_groups:
            if not missing_ids.isdisjoint(group.source_files):
                groups.append(group)
                missing_ids.update(set(map(get_file_id, group.output_paths)) - self._files.keys())
        for group in reversed(groups):
            is_current = all(
                map(self._is_live, group.output_paths)
            ) and self._files.keys().isdisjoint(group.source_files)
            if is_current and group.output_paths and self.remove_files(group.output_paths):
                self._restore_files(group.source_files.values(), group.parent)

    @cached_property
    def _rewrite_groups(self) -> Sequence[_RewriteGroup]:
        """Orca's compactions, oldest first."""
        history = self._history
        groups: list[_RewriteGroup] = []
        for snapshot in reversed(history.ancestors.values()):
            parent = history.ancestors.get(snapshot.parent_snapshot_id or 0)
            if parent is None or not is_compaction(snapshot) or not history.parse_commit(snapshot):
                continue
            before = _index_by_id(self._find_files(parent).values())
            after = _index_by_id(self._find_files(snapshot).values())
            by_partition: dict[str, _RewriteGroup] = {}
            changed_files = {
                file_id: before.get(file_id) or after[file_id]
                for file_id in sorted(before.keys() ^ after.keys())
            }
            # The rows of a file with another spec can be in any of the outputs.
            has_one_spec = len({f.file.spec_id for f in changed_files.values()}) == 1
            for file_id, live_file in changed_files.items():
                partition = repr(live_file.file.partition) if has_one_spec else ""
                group = by_partition.setdefault(partition, _RewriteGroup(parent))
                if file_id in before:
                    group.source_files[file_id] = live_file
                else:
                    group.output_paths.append(live_file.path)
            groups += by_partition.values()
        return groups

    def _find_files(self, snapshot: Snapshot, rows: RowSet = ALL_ROWS) -> dict[str, LiveDataFile]:
        manifests = ManifestIndex(self._history.config, snapshot)
        manifests.cached_entries = self._manifest_cache
        return {live_file.path: live_file for live_file in manifests.find_files(rows)}


def _index_by_id(files: Collection[LiveDataFile]) -> dict[str, LiveDataFile]:
    return {get_file_id(live_file.path): live_file for live_file in files}


def _subtract_positions(positions: pa.Array, subtrahend: pa.Array) -> pa.Array:
    return positions.filter(pc.invert(pc.is_in(positions, subtrahend)))
