"""Plans the revert of a run's commits to one table, and detects conflicts with later commits."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import pyarrow.compute as pc
from pyiceberg.manifest import DataFile
from pyiceberg.table.snapshots import Operation, Snapshot

from orca_core.commit.changed_keys import ChangedKeys, UnknownKeysError
from orca_core.commit.history import CommitHistory, is_rewritten_file
from orca_core.commit.revert import RevertPlanner
from orca_core.errors import CannotUndo
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.file_io import map_concurrently, translate_storage_errors
from orca_core.iceberg.manifests import LiveDataFile, ManifestIndex
from orca_core.iceberg.restored_files import get_file_id
from orca_core.iceberg.snapshot_log import get_summary_properties, is_compaction
from orca_core.maintenance.options import TableUndo
from orca_core.model import visibility
from orca_core.model.commits import CommitRecord, CommitState
from orca_core.model.operation_type import OperationType
from orca_core.model.partitions import format_partition_keys
from orca_core.model.summary import CommitSummary, get_property
from orca_core.model.visibility import CommitStatus
from orca_core.state.undo_store import UndoStore

_APPEND_AFTER_UPSERT = OperationType.APPEND, OperationType.UPSERT


class UndoPlan:
    """The undo of `records`, against one loaded table. `revert_commits` computes it."""

    def __init__(self, history: CommitHistory, records: Sequence[CommitRecord]) -> None:
        self.history, self._records = history, records
        self._run_ids = {record.snapshot_id for record in records}
        self._added_files: dict[int, list[DataFile]] = {}
        ancestors = filter(None, map(history.parse_commit, history.ancestors.values()))
        self._undone_ids = {undone for record in ancestors for undone in record.summary.undoes}
        self._removed_row_count = self._restored_row_count = 0
        self.commits: list[CommitRecord] = []
        self.planner = RevertPlanner(history)

    def revert_commits(self, store: UndoStore, undone_ids: Collection[int]) -> None:
        """Raises `CannotUndo` on a conflict. `undone_ids` are recorded as undone already."""
        history = self.history
        self.commits = [record for record in self._records if self._is_applied(record, undone_ids)]
        min_position = min(record.snapshot.position for record in self._records)
        retaining_commits = [
            record
            for record in store.find_retaining_commits(history.table_uuid, min_position)
            if record.snapshot_id not in self._undone_ids and history.may_be_applied(record)
        ]
        for record in reversed(self.commits):
            self._validate_files_are_not_retained(record, retaining_commits)
            self._revert_commit(record)
        self._validate_files_exist(self.planner.restored_files)

    @property
    def requires_commit(self) -> bool:
        """A paused attempt may be past the fence. Any new snapshot makes its request fail."""
        head_id = self.history.table.metadata.current_snapshot_id
        return bool(self.commits) or any(
            record.state is CommitState.PENDING and record.parent_id == head_id
            for record in self._records
        )

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(sorted({key for record in self.commits for key in record.keys}))

    @property
    def required_snapshots(self) -> list[Snapshot]:
        """The snapshots that the plan depends on."""
        required_ids = self._run_ids | self.planner.source_snapshots.keys()
        ancestors = list(self.history.ancestors.values())
        indexes = (index for index, s in enumerate(ancestors) if s.snapshot_id in required_ids)
        return ancestors[: max(indexes, default=-1) + 1]

    def build_report(self, snapshot_id: int | None = None) -> TableUndo:
        restored_count = self._restored_row_count + self.planner.undeleted_row_count
        row_counts = self._removed_row_count, restored_count
        return TableUndo(
            self.history.dataset, len(self.commits), self.keys, *row_counts, snapshot_id
        )

    def _is_applied(self, record: CommitRecord, undone_ids: Collection[int]) -> bool:
        if record.snapshot_id in self._undone_ids:
            return False
        if self.history.is_ancestor(record):
            return True
        if record.snapshot_id in undone_ids:
            return False
        status = self.history.get_commit_status(record)
        if status is CommitStatus.UNKNOWN and record.state is CommitState.PENDING:
            raise self._build_error(record, f"it isn't known whether {record} was committed")
        return status is not CommitStatus.NOT_APPLIED

    def _validate_files_are_not_retained(
        self, record: CommitRecord, retaining_commits: Sequence[CommitRecord]
    ) -> None:
        """A later commit that retains this commit's files has no other copy of its rows."""
        file_ids = set(map(get_file_id, record.output_paths or ()))
        successors = [
            successor
            for successor in visibility.find_effective_invalidators(record, self.history)
            if successor.snapshot_id not in self._run_ids and successor.summary.retained_file_count
        ] + [
            successor
            for successor in retaining_commits
            if successor.snapshot.position > record.snapshot.position
            and not file_ids.isdisjoint(map(get_file_id, successor.retained_paths))
        ]
        if successors:
            raise self._build_error(record, f"{successors[0]} has retained the same files since")

    def _revert_commit(self, record: CommitRecord) -> None:
        if record.output_paths is None:
            raise self._build_error(record, f"the state database has lost the files of {record}")
        if _removes_files(record) and self.planner.get_parent(record) is None:
            raise self._build_error(record, f"the files that {record} replaced have been expired")
        for snapshot in self._find_subsequent_snapshots(record):
            if self._has_conflict(record, snapshot) or self._has_key_conflict(record, snapshot):
                reason = f"{_format_snapshot(snapshot)} has changed the same rows since"
                raise self._build_error(record, reason)
        own_files = self.history.find_output_files(record) if record.retained_paths else None
        if (restored_files := self.planner.revert_commit(record)) is None:
            raise self._build_error(record, self._explain_missing_files(record))
        if retained_paths := record.retained_paths:
            self._removed_row_count += sum(
                file.record_count
                for file in own_files or ()
                if file.file_path not in retained_paths
            )
        else:
            self._removed_row_count += record.row_count
        if restored_files:
            added_files = self._get_added_files(self.history.ancestors[record.snapshot_id])
            rewritten_files = [f for f in added_files if f.file_path in record.source_keys_by_file]
            self._restored_row_count += sum(map(self.planner.count_rows, restored_files))
            self._restored_row_count -= sum(file.record_count for file in rewritten_files)

    def _find_subsequent_snapshots(self, record: CommitRecord) -> list[Snapshot]:
        """Returns other runs' later commits that changed rows and are in effect, oldest first."""
        snapshots = []
        for snapshot_id, snapshot in self.history.ancestors.items():
            if snapshot_id == record.snapshot_id:
                break
            is_undo = get_property(get_summary_properties(snapshot), "undoes")
            is_reverted = snapshot_id in self._run_ids or snapshot_id in self._undone_ids
            if not (is_compaction(snapshot) or is_undo or is_reverted):
                snapshots.append(snapshot)
        return snapshots[::-1]

    def _has_conflict(self, record: CommitRecord, snapshot: Snapshot) -> bool:
        """Files show most conflicts, but not those with a replace that removed or added none."""
        if not record.operation_type.replaces_scope and not _removes_files(record):
            return False
        summary = (
            CommitSummary.parse_properties(get_summary_properties(snapshot)) or CommitSummary()
        )
        if not summary.rows & record.rows:
            return False
        is_replace = summary.operation_type is OperationType.REPLACE
        if not record.operation_type.replaces_scope:
            return is_replace and (not record.output_paths or _deletes_keys(record))
        evaluator = RowSetEvaluator(record.rows, self.history.config)
        return is_replace or any(
            evaluator.evaluate_file(file) and not is_rewritten_file(file)
            for file in self._get_added_files(snapshot)
        )

    def _has_key_conflict(self, record: CommitRecord, snapshot: Snapshot) -> bool:
        """Returns whether `snapshot` wrote or deleted a key that the undo would restore."""
        history, config = self.history, self.history.config
        later = history.parse_commit(snapshot) if _deletes_keys(record) else None
        if later is None or not later.rows & record.rows:
            return False
        try:
            deleted_keys = ChangedKeys(history, config, record)
            if later.operation_type is OperationType.UPSERT:
                predicates = ChangedKeys(history, config, later).build_predicates()
            elif (later.operation_type, record.operation_type) == _APPEND_AFTER_UPSERT:
                predicates = ChangedKeys(history, config, later).build_predicates(
                    deleted_keys.key_fields
                )
            else:
                return False
            columns = [name for predicate in predicates for name in predicate.columns]
            rows = deleted_keys.read_deleted_rows(deleted_keys.key_fields, columns)
        except UnknownKeysError:
            return later.operation_type is OperationType.UPSERT
        return any(pc.any(predicate.compute_mask(rows)).as_py() for predicate in predicates)

    def _explain_missing_files(self, record: CommitRecord) -> str:
        file_ids = set(
            map(get_file_id, [*(record.output_paths or ()), *record.source_keys_by_file])
        )
        incomplete_snapshots = []
        for snapshot in self.history.ancestors.values():
            manifests = ManifestIndex(self.history.config, snapshot)
            files = manifests.find_files(since=record.snapshot.sequence)
            if {get_file_id(file.path) for file in files if not file.deletes} >= file_ids:
                break
            incomplete_snapshots.append(snapshot)
        else:
            return f"the files of {record} have been rewritten, and those snapshots have expired"
        conflicting_snapshots = [
            snapshot
            for snapshot in self._find_subsequent_snapshots(record)
            if snapshot in incomplete_snapshots
            and snapshot.summary is not None
            and snapshot.summary.operation != Operation.APPEND
        ]
        first = next(iter(conflicting_snapshots or incomplete_snapshots[::-1]), None)
        cause = _format_snapshot(first) if first else "a later commit"
        return f"{cause} has changed the same rows or files since"

    def _validate_files_exist(self, files: Sequence[LiveDataFile]) -> None:
        config = self.history.config

        def validate_file(file: LiveDataFile) -> None:
            # On fsspec, `exists` is false for every file: URL.
            with translate_storage_errors(file.path), suppress(FileNotFoundError):
                if len(config.io.new_input(file.path)) > 0:
                    return
            raise CannotUndo(
                f"In {self.history.name}, the file to restore, {file.path}, is missing."
            )

        map_concurrently(validate_file, files, config.location)

    def _get_added_files(self, snapshot: Snapshot) -> list[DataFile]:
        if snapshot.snapshot_id not in self._added_files:
            manifests = ManifestIndex(self.history.config, snapshot)
            self._added_files[snapshot.snapshot_id] = manifests.get_added_files()
        return self._added_files[snapshot.snapshot_id]

    def _build_error(self, record: CommitRecord, reason: str) -> CannotUndo:
        scope = f"{format_partition_keys(record.keys)} of " if record.keys else ""
        return CannotUndo(f"In {scope}{self.history.name}, {reason}.")


def _removes_files(record: CommitRecord) -> bool:
    return bool(set(record.removed_paths) - record.retained_paths or record.added_delete_paths)


def _deletes_keys(record: CommitRecord) -> bool:
    return bool(record.summary.deleted_row_count) and not record.operation_type.replaces_scope


def _format_snapshot(snapshot: Snapshot) -> str:
    summary = CommitSummary.parse_properties(get_summary_properties(snapshot))
    if summary is None:
        return f"another engine's snapshot {snapshot.snapshot_id}"
    return f'run {summary.run} (step "{summary.step}")'
