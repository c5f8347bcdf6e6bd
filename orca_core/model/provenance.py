"""Recorded commits and reads, with the rows that each covered."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from orca_core.model.commits import CommitRecord
from orca_core.model.lineage import Commit, Made, SnapshotRef, format_timestamp
from orca_core.model.operation_type import OperationType
from orca_core.model.range_index import RowSetIndex
from orca_core.model.row_set import RowSet
from orca_core.model.snapshots import SnapshotRange, TableSnapshot
from orca_core.model.summary import decode_list

MIN_POSITION, MAX_POSITION = -(2**63), 2**63 - 1
"""Positions before and after every snapshot."""


class AttemptInfo(NamedTuple):
    pipeline: str
    run: int
    step: str
    partition: str
    number: int
    code: str
    external_id: str
    ended_at: float | None

    def to_commit(self, snapshot_id: int, keys: list[str], is_expired: bool) -> Commit:
        step = self.pipeline, self.run, self.step, self.partition
        return Commit(
            snapshot_id, *step, format_timestamp(self.ended_at), keys, self.external_id, is_expired
        )

    def to_made(
        self,
        ref: SnapshotRef,
        depth: int,
        inputs: set[SnapshotRef],
        keys: list[str],
        is_expired: bool,
    ) -> Made:
        attempt = self.pipeline, self.run, self.step, self.partition, self.number, self.code
        ended = format_timestamp(self.ended_at)
        return Made(ref, depth, *attempt, ended, sorted(inputs), keys, self.external_id, is_expired)


class SkippedWrite(NamedTuple):
    """A partition whose rows an attempt omitted in favour of a later run's commit."""

    attempt_id: str
    step: str
    key: str
    winning_snapshot_id: int


class CommitOutline(NamedTuple):
    """The columns of a commit or an intent that can be listed without parsing its record."""

    snapshot_id: int
    position: int
    attempt_id: str
    operation_type: str
    invalidated_by: int | None
    is_committed: bool
    """False for a pending intent, even if a read proves that it was committed."""
    step: str
    encoded_keys: str
    encoded_rows: str


class ReadOutline(NamedTuple):
    attempt_id: str
    encoded_rows: str
    table_uuid: str | None
    position: int


class ExternalChange(NamedTuple):
    """The rows that a commit without a record may have changed."""

    position: int
    snapshot_id: int
    rows: RowSet


@dataclass(frozen=True, eq=False)
class RecordedCommit:
    """A commit or an intent, and the attempt that made it rather than any that recognised it."""

    record: CommitRecord
    ref: SnapshotRef
    position: int
    attempt_id: str
    attempt: AttemptInfo
    is_committed: bool
    is_expired: bool

    @property
    def timestamp_ms(self) -> int:
        return self.record.snapshot.timestamp_ms or 0

    @property
    def operation_type(self) -> OperationType:
        return self.record.summary.operation_type

    @property
    def rows(self) -> RowSet:
        return self.record.summary.rows

    @cached_property
    def keys(self) -> list[str]:
        return self.record.keys

    @property
    def is_incremental(self) -> bool:
        return self.operation_type.is_incremental

    @property
    def is_source(self) -> bool:
        """Whether the rows in its scope derive from it. A replace's do, even if they are equal."""
        return self.operation_type.replaces_scope or self.changes_rows

    @property
    def changes_rows(self) -> bool:
        """A replace does even with no rows. A summary's row count omits retained files."""
        record, summary = self.record, self.record.summary
        if summary.is_unchanged or not self.is_incremental:
            return self.operation_type.replaces_scope and not summary.is_unchanged
        if record.row_count or summary.retained_file_count or summary.deleted_row_count:
            return True
        # An append removes files only to supersede a commit, which is that commit's change.
        is_append = self.operation_type is OperationType.APPEND
        return not is_append and bool(record.removed_paths or record.added_delete_paths)

    @property
    def adopted_snapshot_id(self) -> int | None:
        """The superseded append whose files it retains, if it changes nothing else."""
        record, summary = self.record, self.record.summary
        if self.operation_type is not OperationType.APPEND or not summary.retained_file_count:
            return None
        if record.output_paths is None:
            has_other_changes = bool(record.row_count)
        else:
            has_other_changes = set(record.output_paths) != set(record.removed_paths)
        return None if has_other_changes or len(summary.supersedes) != 1 else summary.supersedes[0]

    def get_rows(self, keys: Collection[str]) -> RowSet:
        key_rows = self.record.key_rows
        if not keys or len(keys) == len(self.keys) or not all(key in key_rows for key in keys):
            return self.rows
        return RowSet.union(RowSet.loads(key_rows[key]) for key in keys)

    def find_keys(self, rows: RowSet) -> list[str]:
        """Returns its keys that may have any of `rows`."""
        if len(self.keys) == 1 or not self.record.key_rows or rows == self.rows:
            return self.keys
        return self._key_index.find_overlapping(rows)

    @cached_property
    def _key_index(self) -> RowSetIndex[str]:
        return RowSetIndex((key, self.get_rows([key])) for key in self.keys)


@dataclass(frozen=True, eq=False)
class RecordedRead:
    """One read by an attempt. Its coverage is decoded lazily, as most candidates are discarded."""

    attempt_id: str
    snapshot: TableSnapshot
    position: int
    is_own_table: bool
    """Whether the attempt also committed to the dataset."""
    encoded_filter: str
    encoded_rows: str
    encoded_keys: str | None
    encoded_key_rows: str
    snapshot_range: SnapshotRange | None = None
    start_position: int = MIN_POSITION
    """An incremental read consumed only the commits after this position."""

    @property
    def includes_deletes(self) -> bool:
        return self.snapshot_range is not None and self.snapshot_range.mode == "changes"

    @property
    def ref(self) -> SnapshotRef:
        return SnapshotRef(self.snapshot.dataset, self.snapshot.snapshot_id)

    @cached_property
    def rows(self) -> RowSet:
        return RowSet.loads(self.encoded_rows)

    @property
    def keys(self) -> list[str] | None:
        return None if self.encoded_keys is None else decode_list(self.encoded_keys)

    @cached_property
    def key_rows(self) -> dict[str, str]:
        return dict(json.loads(self.encoded_key_rows))

    def get_key_rows(self, key: str) -> RowSet:
        """Returns the rows that the step's partition `key` depends on."""
        return self.rows & RowSet.loads(self.key_rows[key]) if key in self.key_rows else self.rows

    def get_input_rows(self, output: RecordedCommit, keys: Collection[str]) -> RowSet:
        """Returns the rows from which `keys` of the attempt's commit were derived."""
        if not keys or not self.is_paired_with(output) or len(keys) == len(self.key_rows):
            return self.rows
        return self.rows & RowSet.union(RowSet.loads(self.key_rows[key]) for key in keys)

    def find_output_keys(self, output: RecordedCommit, rows: RowSet) -> list[str]:
        """Returns the keys of the attempt's commit that were derived from `rows`."""
        if not self.is_paired_with(output):
            return output.keys
        return [
            key for key in self._key_index.find_overlapping(rows) if key in output.record.key_rows
        ]

    def is_paired_with(self, output: RecordedCommit) -> bool:
        """Returns whether each key of `output` depends only on the same key of this read."""
        return (
            bool(output.record.key_rows) and output.record.key_rows.keys() <= self.key_rows.keys()
        )

    def is_dependency(self, source: RecordedCommit, output: RecordedCommit) -> bool:
        """Returns whether `source`, a commit to the rows read, is an input of `output`.

        A step's own commits are only if it selects them by partition, such as the previous day.
        Otherwise it is inspecting its progress, and each run would make the previous one stale.
        """
        writer, reader = source.attempt, output.attempt
        if not self.is_own_table or writer.step != reader.step:
            return True
        is_same_step = (writer.run, writer.partition) == (reader.run, reader.partition)
        return not is_same_step and bool(self.rows.terms & source.rows.terms)

    @cached_property
    def _key_index(self) -> RowSetIndex[str]:
        return RowSetIndex((key, RowSet.loads(rows)) for key, rows in self.key_rows.items())
