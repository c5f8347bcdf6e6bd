"""Records of commits, and the results that write functions return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import RowSet
from orca_core.model.snapshots import TableSnapshot
from orca_core.model.summary import CommitSummary


class CommitState(StrEnum):
    """What the state database knows of a commit request. The values are stored."""

    PENDING = "open"
    COMMITTED = "made"
    ABORTED = "void"
    SETTLED = "settled"
    """Committed, according to `Lake.settle`."""


class Acknowledgement(StrEnum):
    """Whether the step may have learned of a commit. The values are stored."""

    UNKNOWN = ""
    """There is no record, which proves nothing."""
    PENDING = "pending"
    """The write call has not returned."""
    REVOKED = "revoked"
    """The write call will never return, because another attempt is superseding the commit."""
    ACKNOWLEDGED = "acknowledged"
    COMPLETED = "completed"
    """Its step has succeeded since, in this run or a later one."""


@dataclass(frozen=True, kw_only=True)
class CommitRecord:
    """A commit that an attempt made or intended, from the state database or a snapshot."""

    snapshot: TableSnapshot
    parent_id: int | None
    summary: CommitSummary
    row_count: int = 0
    """The rows in the output files."""
    output_paths: tuple[str, ...] | None = None
    """The files that hold the step's rows. None if only the table's manifests list them."""
    removed_paths: tuple[str, ...] = ()
    """A path that is in `output_paths` too was retained: it was live before and after."""
    added_delete_paths: tuple[str, ...] = ()
    removed_delete_paths: tuple[str, ...] = ()
    source_keys_by_file: Mapping[str, list[str]] = field(default_factory=dict)
    """For each rewritten or restored file, the keys of the commits that wrote its rows."""
    key_rows: Mapping[str, str] = field(default_factory=dict)
    """Each partition key's rows, as `RowSet.dumps` returns them."""
    state: CommitState = CommitState.COMMITTED
    invalidated_by: int | None = None
    """The last snapshot that superseded or undid it."""
    acknowledgement: Acknowledgement = Acknowledgement.UNKNOWN

    @property
    def snapshot_id(self) -> int:
        return self.snapshot.snapshot_id

    @property
    def operation_type(self) -> OperationType:
        return self.summary.operation_type

    @property
    def keys(self) -> list[str]:
        return list(self.summary.keys)

    @property
    def rows(self) -> RowSet:
        return self.summary.rows

    @property
    def retained_paths(self) -> set[str]:
        return set(self.output_paths or ()).intersection(self.removed_paths)

    @property
    def is_acknowledged(self) -> bool:
        return self.acknowledgement not in (Acknowledgement.PENDING, Acknowledgement.REVOKED)

    @property
    def is_step_incomplete(self) -> bool:
        """Whether the record proves that its step has not succeeded since."""
        return self.acknowledgement not in (Acknowledgement.UNKNOWN, Acknowledgement.COMPLETED)

    def __str__(self) -> str:
        return f'snapshot {self.snapshot_id} (step "{self.summary.step}" of run {self.summary.run})'


@dataclass(frozen=True)
class WriterStatus:
    """The state of the attempt that made a commit."""

    is_running: bool
    """Whether it has not ended, and its lease is fresh."""
    heartbeat: float | None
    external_id: str


type OutcomeStatus = Literal["made", "recognised", "skipped", "staged"]


@dataclass(frozen=True)
class Outcome:
    """The result of a write."""

    status: OutcomeStatus
    snapshot_id: int
    """The commit's snapshot. For a skipped write, the table's current snapshot."""
    rows: int = 0
    """The number of input rows that are in that snapshot."""
    note: str = ""
    """Why the write was skipped, in whole or in part, or what it superseded."""
    location: str = ""
    columns: tuple[tuple[str, str], ...] = ()
    """The name and type of each of the table's columns."""
    table_rows: int | None = None
    rows_inserted: int = 0
    rows_updated: int = 0
    rows_deleted: int = 0
    """The three counts describe this call, so they are 0 for a recognised commit."""
    checkpoint: object = None
    """The checkpoint that the commit carries, if any."""
    data_version: str = ""
    """Identifies the rows of the write's scope. A write that changes none keeps the last one."""
    is_superseded: bool = False
    """Whether the write was skipped in favour of a run that started later."""
