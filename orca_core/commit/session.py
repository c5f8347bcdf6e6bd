"""The reads and writes of one attempt."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orca_core.logs import AttemptLogger
from orca_core.model import visibility
from orca_core.model.checkpoint import dump_json
from orca_core.model.commits import CommitRecord, Outcome
from orca_core.model.identity import AttemptIdentity, compute_digest
from orca_core.model.rerun import OnRerun
from orca_core.model.row_set import RowSet
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, ReadCoverage, TableSnapshot
from orca_core.model.summary import CommitSummary
from orca_core.orchestrator import OrchestratorHooks
from orca_core.recorder import Recorder

if TYPE_CHECKING:
    from pyiceberg.table import Table

    from orca_core.commit.transaction import Transaction
    from orca_core.iceberg.table_handle import TableHandle
    from orca_core.single_host import LocalDirectory


@dataclass
class TableWriteState:
    """What an attempt has done to one table that it writes."""

    handle: TableHandle
    outcomes: list[Outcome] = field(default_factory=list)
    target_options: dict[str, Any] = field(default_factory=dict)
    """The options of `tables.target`, which `append_files` inherits."""
    on_rerun: OnRerun | None = None
    replaced_rows: RowSet = field(default_factory=RowSet)
    has_prior_commits: bool = False
    """Whether prior commits remain that the attempt has neither recognised nor superseded."""
    is_refreshed: bool = False
    """Whether a full refresh has emptied the step's partitions."""

    @property
    def has_new_snapshot(self) -> bool:
        return any(outcome.status == "made" for outcome in self.outcomes)


@dataclass(eq=False)
class CommitSession:
    identity: AttemptIdentity
    recorder: Recorder
    hooks: OrchestratorHooks
    logger: AttemptLogger
    pinned: dict[str, int]
    state_directory: LocalDirectory | None
    """Where the state database is, if it is local while other hosts can reach the catalog."""
    is_full_refresh: bool = False
    tables_read_as_empty: set[str] = field(default_factory=set)
    """The outputs whose rows a full refresh has hidden from the step's reads."""
    tables_read_before_refresh: set[str] = field(default_factory=set)
    """Those in which it couldn't, because a read didn't select just the step's partitions."""
    checked_tables: Mapping[str, Table] | None = None
    """In the read-only session of pre-commit checks, the tables as they are staged."""
    transaction: Transaction | None = None
    checkpoint_versions: dict[str, dict[str, str]] = field(default_factory=dict)
    """The version of each checkpoint and offset that the attempt has read, by table and name."""
    staged_offsets: dict[str, str | None] = field(default_factory=dict)
    has_committed_offsets: bool = False
    staged_snapshot_ids: set[int] = field(default_factory=set)
    """The uncommitted snapshots that a transaction's later writes are being planned against."""
    reads: list[TableSnapshot] = field(default_factory=list)
    read_rows: dict[str, RowSet] = field(default_factory=dict)
    """The rows that the attempt's reads covered, by the location of their pin."""
    read_types: dict[str, Any] = field(default_factory=dict)
    """The Arrow type of each column that the attempt has read, by name."""
    outdated_pins: dict[str, int] = field(default_factory=dict)
    """The current snapshot of each table that has advanced past its pin."""
    commits: list[TableSnapshot] = field(default_factory=list)
    commit_counts: Counter[str] = field(default_factory=Counter)
    """The number of writes to each table location, including skipped ones."""
    followed_commits: set[TableSnapshot] = field(default_factory=set)
    """Other runs' commits by this step, which count as complete once this attempt succeeds."""
    tables: dict[str, TableWriteState] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Commits are numbered, so the threads of a step commit one at a time."""

    def __post_init__(self) -> None:
        self._released_pins = list(self.recorder.load_released_pins())
        self._staged_read_rows = RowSet()
        # A summary can't be edited, so a filter's literals in it could never be erased.
        self._summary_read_rows: dict[str, RowSet] = {}

    @property
    def staged_datasets(self) -> list[str]:
        return self.transaction.table_names if self.transaction else []

    @property
    def checkpoint_position(self) -> str:
        versions = self.checkpoint_versions
        return compute_digest(dump_json(versions))[:16] if versions else ""

    def is_at_same_checkpoint(self, summary: CommitSummary) -> bool:
        """A commit from another checkpoint holds other source rows, so no write repeats it."""
        return self.is_full_refresh or summary.checkpoint_position == self.checkpoint_position

    def is_refreshed(self, name: str) -> bool:
        return name in self.tables and self.tables[name].is_refreshed

    @contextmanager
    def treat_as_read(self, rows: RowSet) -> Iterator[None]:
        """For planning a write that follows a staged read of `rows` of its table."""
        self._staged_read_rows = rows
        try:
            yield
        finally:
            self._staged_read_rows = RowSet()

    def get_table_state(self, handle: TableHandle) -> TableWriteState:
        return self.tables.setdefault(str(handle), TableWriteState(handle))

    def get_outcomes(self, dataset: str) -> list[Outcome]:
        return self.tables[dataset].outcomes if dataset in self.tables else []

    def get_read(self, location: str, dataset: str) -> TableSnapshot | None:
        """Returns the snapshot at which this attempt has read a table, if it has."""
        return _find_table(self.reads, location, dataset)

    def get_pin(self, location: str, dataset: str) -> TableSnapshot | None:
        """Returns the step's pin on a table. A dataset keeps its pin if its location changes."""
        if self.is_pin_released(location, dataset):
            return None
        if pin := _find_table([*self.reads, *self.recorder.load_pins()], location, dataset):
            return pin
        if location in self.pinned:
            return TableSnapshot(location, self.pinned[location], dataset)
        return None

    def is_pin_released(self, location: str, dataset: str) -> bool:
        return _find_table(self._released_pins, location, dataset) is not None

    def release_pin(self, pin: TableSnapshot) -> None:
        """The read remains recorded, so a write still conflicts until the table is read again."""
        self.recorder.release_pin(pin)
        self._released_pins.append(pin)
        self.pinned.pop(pin.table, None)

    def record_read(
        self,
        snapshot: TableSnapshot,
        coverage: ReadCoverage = ReadCoverage(),
        *,
        allow_expiring_snapshot: bool = True,
    ) -> TableSnapshot:
        """Records a read of `snapshot`, or of the pin that another attempt took first."""
        pin = self.recorder.record_read(
            snapshot, coverage, allow_expiring_snapshot=allow_expiring_snapshot
        )
        while released := _find_table(self._released_pins, pin.table, pin.dataset):
            self._released_pins.remove(released)
            if released in self.reads:
                self.reads.remove(released)
                del self.read_rows[released.table], self._summary_read_rows[released.table]
        if pin not in self.reads:
            self.reads.append(pin)
        for rows_by_table, rows in (
            (self.read_rows, coverage.rows),
            (self._summary_read_rows, coverage.redacted_rows or coverage.rows),
        ):
            rows_by_table[pin.table] = RowSet.union([rows_by_table.get(pin.table, RowSet()), rows])
        return pin

    def has_read_commit(self, record: CommitRecord) -> bool:
        """Returns whether this attempt has read rows of a commit, at a snapshot that has it."""
        pin = self.get_read(record.snapshot.table, record.snapshot.dataset)
        return bool(self._staged_read_rows & record.rows) or (
            pin is not None
            and pin.snapshot_id != EMPTY_SNAPSHOT_ID
            and visibility.is_commit_read(record, pin.position, self.read_rows[pin.table])
        )

    def get_commit_ids(self) -> set[int]:
        return {snapshot.snapshot_id for snapshot in self.commits} | self.staged_snapshot_ids

    def record_commits(self, commits: Sequence[tuple[TableSnapshot, CommitRecord | None]]) -> bool:
        """Returns False, and records none, if another attempt has revoked one of them."""
        if not self.recorder.record_commits(commits):
            return False
        self.commits += [snapshot for snapshot, _ in commits]
        return True

    def build_summary(self, location: str) -> CommitSummary:
        """Returns the summary of the attempt's next commit to the table at `location`."""
        identity = self.identity
        return CommitSummary(
            pipeline=identity.pipeline,
            run=identity.run,
            step=identity.step,
            partition=identity.partition,
            keys=identity.keys,
            attempt=identity.attempt,
            code=identity.code,
            commit_number=self.commit_counts[location],
            reads={pin.table: pin.snapshot_id for pin in self.reads},
            token=identity.token,
            run_group=identity.run_group if identity.run_group != identity.token else "",
            started_at_us=identity.started_at_us,
            step_subset=identity.step_subset,
            state_directory=self.state_directory.dumps() if self.state_directory else "",
            read_rows=tuple(self._summary_read_rows[pin.table] for pin in self.reads),
            checkpoint_position=self.checkpoint_position,
        )


def _find_table(
    snapshots: list[TableSnapshot], location: str, dataset: str
) -> TableSnapshot | None:
    for snapshot in snapshots:
        if snapshot.table == location or (dataset and snapshot.dataset == dataset):
            return snapshot
    return None
