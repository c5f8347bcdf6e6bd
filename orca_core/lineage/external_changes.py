"""What only a table's metadata shows: other engines' commits, and rollbacks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pyiceberg.conversions import from_bytes
from pyiceberg.manifest import DataFile, ManifestEntry, ManifestEntryStatus
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.types import LongType

from orca_core.errors import StorageError
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.file_io import translate_storage_errors
from orca_core.iceberg.manifests import ManifestIndex, read_manifest_entries
from orca_core.iceberg.snapshot_log import (
    build_table_snapshot,
    get_ancestors,
    get_summary_properties,
    is_compaction,
)
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import ORDERED_TYPES, PartitionTerm, to_comparable_value
from orca_core.model.lineage import ForeignCommit, format_timestamp
from orca_core.model.operation_type import OperationType
from orca_core.model.provenance import (
    MAX_POSITION,
    MIN_POSITION,
    CommitOutline,
    ExternalChange,
    RecordedCommit,
)
from orca_core.model.row_set import ALL_ROWS, Conjunction, IntervalSet, RowSet, get_successor
from orca_core.model.snapshots import TableSnapshot
from orca_core.model.summary import CommitSummary
from orca_core.state import State
from orca_core.state.provenance_store import ProvenanceStore, add_external_changes, read_provenance

_MAX_SEPARATE_FILES = 64
"""The bounds of a commit that changed more files are merged per Iceberg partition."""


def record_external_changes(
    state: State, table: Table, dataset: str, snapshots: Iterable[Snapshot]
) -> None:
    """Saves which rows other engines changed, before expiry deletes the evidence. Idempotent.

    Args:
        state: The state database. No transaction may be open on it.
        table: The table, as loaded before the expiry.
        dataset: The table's dataset name.
        snapshots: The snapshots that are about to be expired.
    """
    branch = MainBranch(table, dataset)
    snapshot_ids = {snapshot.snapshot_id for snapshot in snapshots}
    positions = [
        position
        for position, snapshot in branch.snapshots.items()
        if snapshot.snapshot_id in snapshot_ids
    ]
    if not positions:
        return
    recorded_ids = read_provenance(
        state,
        lambda store: store.find_recorded_snapshots(branch.table_uuid, branch.oldest_position - 1),
    )
    # Expiry also disconnects the older snapshots that it retains from the branch.
    changes = [
        ExternalChange(position, snapshot.snapshot_id, branch.compute_changed_rows(snapshot))
        for position, snapshot in branch.snapshots.items()
        if position <= positions[0] and snapshot.snapshot_id not in recorded_ids
    ]
    if changes:
        state.write(lambda db: add_external_changes(db, branch.table_uuid, changes), durable=True)


class UnrecordedCommit(NamedTuple):
    """The files, or else the saved rows, that a commit without a record changed."""

    position: int
    snapshot_id: int
    files: Sequence[DataFile] = ()
    rows: RowSet = RowSet()


class RecordedHistory(NamedTuple):
    """What the state database knows of a table's commits after the position `since`."""

    since: int
    commits: Sequence[CommitOutline]
    """All of them, including those up to `since`."""
    saved_changes: Sequence[ExternalChange]
    file_records: Sequence[RecordedCommit]
    """Every commit's record, if another engine has expired a commit that has none."""


class MainBranch:
    """The ancestors of a table's current snapshot, by position and newest first."""

    def __init__(self, table: Table, dataset: str) -> None:
        metadata = table.metadata
        self.table_uuid = str(metadata.table_uuid)
        self.config = TableConfig.from_table(table)
        self.snapshots = {
            build_table_snapshot(table, dataset, snapshot).position: snapshot
            for snapshot in get_ancestors(table).values()
        }
        sequence, updated_ms = max(metadata.next_sequence_number() - 1, 0), metadata.last_updated_ms
        self._loaded_position = TableSnapshot(
            "", 0, sequence=sequence, timestamp_ms=updated_ms
        ).position
        self.oldest_position = min(self.snapshots, default=0)
        self.oldest_timestamp_ms = min(
            (snapshot.timestamp_ms for snapshot in self.snapshots.values()), default=0
        )

    def is_rolled_back(self, position: int) -> bool:
        return (
            self.oldest_position <= position <= self._loaded_position
            and position not in self.snapshots
        )

    def find_foreign_commits(self, after: int | None) -> list[ForeignCommit]:
        """Returns them oldest first, or only the newest if `after` is not on the branch."""
        snapshots = list(self.snapshots.values())
        ids = [snapshot.snapshot_id for snapshot in snapshots]
        commits = [
            ForeignCommit(
                snapshot.snapshot_id,
                snapshot.summary.operation.value if snapshot.summary is not None else "",
                format_timestamp(snapshot.timestamp_ms / 1000),
            )
            for snapshot in (snapshots[: ids.index(after)] if after in ids else snapshots)
            if not CommitSummary.parse_properties(get_summary_properties(snapshot))
            and not is_compaction(snapshot)
        ]
        return commits[::-1] if after in ids else commits[:1]

    def find_last_unrecorded_position(self, commits: Iterable[CommitOutline]) -> int:
        """Returns an upper bound for the positions of the commits that `commits` lacks."""
        if self.oldest_position <= 0:  # an empty table, or format version 1
            return MAX_POSITION
        positions = {commit.position for commit in commits if commit.is_committed}
        candidates = range(next(iter(self.snapshots)), 0, -1)
        return next((position for position in candidates if position not in positions), 0)

    def load_recorded_history(
        self, store: ProvenanceStore, outlines: Sequence[CommitOutline], since: int
    ) -> RecordedHistory:
        pending_ids = [outline.snapshot_id for outline in outlines if not outline.is_committed]
        read_ids = {
            commit.ref.snapshot for commit in store.find_commits(self.table_uuid, pending_ids)
        }
        commits = [item for item in outlines if item.is_committed or item.snapshot_id in read_ids]
        saved_changes = store.find_external_changes(self.table_uuid, MIN_POSITION)
        history = RecordedHistory(since, commits, saved_changes, ())
        if _ExpiredCommits(self, history).last_position == since:
            return history
        snapshot_ids = [commit.snapshot_id for commit in commits]
        return history._replace(file_records=store.find_commits(self.table_uuid, snapshot_ids))

    def find_unrecorded_commits(self, history: RecordedHistory) -> list[UnrecordedCommit]:
        """Returns the commits after `history.since` that have no record, newest first."""
        since, positions = history.since, {commit.position for commit in history.commits}
        saved = [
            change
            for change in history.saved_changes
            if since < change.position < self.oldest_position and change.position not in positions
        ]
        commits = [
            UnrecordedCommit(
                position, snapshot.snapshot_id, list(self._iter_changed_files(snapshot))
            )
            for position, snapshot in self.snapshots.items()
            if position > since and position not in positions and not is_compaction(snapshot)
        ]
        commits += [
            UnrecordedCommit(change.position, change.snapshot_id, rows=change.rows)
            for change in saved
        ]
        commits += _ExpiredCommits(self, history).infer_commits()
        return sorted(commits, key=lambda commit: -commit.position)

    def find_overlapping_commit(
        self, commits: Sequence[UnrecordedCommit], rows: RowSet, since: int
    ) -> UnrecordedCommit | None:
        """Returns the first of `commits` after the position `since` that may overlap `rows`."""
        if not commits:
            return None
        evaluator = RowSetEvaluator(rows, self.config)
        for commit in commits:
            if commit.position > since and (
                commit.rows & rows or any(map(evaluator.evaluate_file, commit.files))
            ):
                return commit
        return None

    def compute_changed_rows(self, snapshot: Snapshot) -> RowSet:
        """Returns a superset of the rows in the files that `snapshot` added or removed."""
        try:
            files = [] if is_compaction(snapshot) else list(self._iter_changed_files(snapshot))
        except StorageError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            # A concurrent expiry deleted the manifests. If it was Orca's, its record is kept.
            return ALL_ROWS
        groups = defaultdict(list)
        for index, file in enumerate(files):
            key = (
                index if len(files) <= _MAX_SEPARATE_FILES else (file.spec_id, repr(file.partition))
            )
            groups[key].append(file)
        return RowSet(tuple(_compute_bounds(group, self.config) for group in groups.values()))

    def _iter_changed_files(self, snapshot: Snapshot) -> Iterator[DataFile]:
        for manifest in ManifestIndex(self.config, snapshot).manifests:
            if manifest.added_snapshot_id == snapshot.snapshot_id:
                with translate_storage_errors(manifest.manifest_path):
                    entries = read_manifest_entries(self.config.io, manifest, True)
                yield from (
                    entry.data_file
                    for entry in entries
                    if entry.status != ManifestEntryStatus.EXISTING
                )


class _ExpiredCommits:
    """Infers from the live files what the commits that another engine expired have changed."""

    def __init__(self, branch: MainBranch, history: RecordedHistory) -> None:
        self._branch, self._history = branch, history
        self._known = {
            commit.snapshot_id: (commit.position, commit.operation_type == OperationType.COMPACT)
            for commit in history.commits
        }
        self._known |= {
            change.snapshot_id: (change.position, not change.rows)
            for change in history.saved_changes
        }
        self._known_positions = {position for position, _ in self._known.values()}
        self.last_position = (
            self._find_last_gap(branch.oldest_position) if branch.snapshots else history.since
        )
        """The last position that no record explains, or `history.since` if there is none."""

    def infer_commits(self) -> list[UnrecordedCommit]:
        if self.last_position == self._history.since:
            return []
        current = ManifestIndex(self._branch.config, next(iter(self._branch.snapshots.values())))
        entries = current.read_live_entries(current.manifests)
        return [*self._infer_additions(entries), *self._infer_deletions(entries)]

    def _find_last_gap(self, before: int) -> int:
        since = self._history.since
        start = min(before, self._branch.oldest_position) - 1
        positions = range(start, max(since, 0) if before > 0 else since, -1)
        return next(
            (position for position in positions if position not in self._known_positions), since
        )

    def _infer_additions(self, entries: Iterable[ManifestEntry]) -> Iterator[UnrecordedCommit]:
        ancestor_ids = {snapshot.snapshot_id for snapshot in self._branch.snapshots.values()}
        for entry in entries:
            snapshot_id = entry.snapshot_id or 0
            if snapshot_id in self._known:
                # A compaction may have rewritten such a commit's rows into its own files.
                known_position, is_rewrite = self._known[snapshot_id]
                position = self._find_last_gap(known_position) if is_rewrite else MIN_POSITION
            elif snapshot_id in ancestor_ids:
                continue
            else:
                position = entry.sequence_number or self._branch.oldest_position
            if position > self._history.since:
                yield UnrecordedCommit(position, snapshot_id, [entry.data_file])

    def _infer_deletions(self, entries: Sequence[ManifestEntry]) -> Iterator[UnrecordedCommit]:
        """Finds the recorded files that are gone, although no record or live file explains it."""
        records = self._history.file_records
        explained_paths = {entry.data_file.file_path for entry in entries}
        for commit in records:
            explained_paths.update(set(commit.record.removed_paths) - commit.record.retained_paths)
        recorded_ids = {commit.ref.snapshot for commit in records}
        # Another engine's file may be a rewrite, which `_infer_additions` judges.
        external_files = [
            entry.data_file for entry in entries if entry.snapshot_id not in recorded_ids
        ]
        oldest_id = self._branch.snapshots[self._branch.oldest_position].snapshot_id
        for commit in records:
            paths = commit.record.output_paths or ()
            if commit.position < self.last_position and not explained_paths.issuperset(paths):
                for rows in map(commit.get_rows, [[key] for key in commit.keys] or [[]]):
                    evaluator = RowSetEvaluator(rows, self._branch.config)
                    if not any(map(evaluator.evaluate_file, external_files)):
                        yield UnrecordedCommit(self.last_position, oldest_id, rows=rows)


def _compute_bounds(files: Sequence[DataFile], config: TableConfig) -> Conjunction:
    """Returns a conjunction that contains every row of `files`, which share a partition."""
    bounds = {}
    for field_id in config.paths.keys() & (files[0].lower_bounds or {}).keys():
        field_type = config.schema.find_type(field_id)
        encoded = [
            (limits or {}).get(field_id)
            for file in files
            for limits in (file.lower_bounds, file.upper_bounds)
        ]
        if isinstance(field_type, ORDERED_TYPES) and None not in encoded:
            values = [
                # A bound has four bytes if the column was an int when the file was written.
                int.from_bytes(bound, "little", signed=True)
                if isinstance(field_type, LongType)
                else to_comparable_value(from_bytes(field_type, bound))
                for bound in encoded
                if bound is not None
            ]
            has_nulls = any((file.null_value_counts or {}).get(field_id) != 0 for file in files)
            value_range = IntervalSet.from_range(min(values), get_successor(max(values)))
            bounds[str(field_id)] = IntervalSet.union(
                [value_range, IntervalSet(includes_null=has_nulls)]
            )
    for index, field in enumerate(config.specs[files[0].spec_id].fields):
        value = to_comparable_value(files[0].partition[index])
        bounds[str(PartitionTerm.from_field(field))] = IntervalSet.from_points([value])
    return bounds
