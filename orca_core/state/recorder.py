"""The `Recorder` and `CommitLog` of a lake that has a state database."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import override

import sqlalchemy as sa

from orca_core.errors import Fenced, StateUnavailable
from orca_core.model.commits import CommitRecord, WriterStatus
from orca_core.model.identity import AttemptIdentity, StepDefinition
from orca_core.model.snapshots import ReadCoverage, TableSnapshot
from orca_core.recorder import CommitLog, Recorder
from orca_core.state import commit_store, pin_store
from orca_core.state.database import NOW, State
from orca_core.state.lease_store import Lease
from orca_core.state.rejected_store import RejectedStore
from orca_core.state.run_store import Attempt
from orca_core.state.schema import attempts, leases

_ATTEMPT_STATUS = (
    sa.select(attempts.c.outcome, attempts.c.error, (NOW - leases.c.heartbeat).label("age"))
    .outerjoin_from(attempts, leases, leases.c.id == attempts.c.lease)
    .where(attempts.c.id == sa.bindparam("attempt"))
)


class _AcknowledgementConflictError(Exception):
    """Rolls back a transaction that lost the race to acknowledge or to revoke a commit."""


@dataclass(frozen=True)
class SqlCommitLog(CommitLog):
    state: State

    @override
    def find_related_commits(
        self, table_uuid: str, identity: AttemptIdentity
    ) -> list[CommitRecord]:
        return self.state.read(
            lambda db: commit_store.find_related_commits(db, table_uuid, identity)
        )

    @override
    def find_commits(self, table_uuid: str, snapshot_ids: Collection[int]) -> list[CommitRecord]:
        return self.state.read(lambda db: commit_store.find_commits(db, table_uuid, snapshot_ids))

    @override
    def find_compactions(self, table_uuid: str) -> list[CommitRecord]:
        return self.state.read(lambda db: commit_store.find_compactions(db, table_uuid))

    @override
    def get_writer_status(self, record: CommitRecord) -> WriterStatus | None:
        return self.state.read(lambda db: commit_store.get_writer_status(db, record))


@dataclass(frozen=True)
class SqlRecorder(Recorder):
    state: State
    lease: Lease
    step: StepDefinition
    attempt: Attempt
    pins: list[TableSnapshot]
    released_pins: list[TableSnapshot]
    get_cancellation_reason: Callable[[], str | None]

    @property
    @override
    def commit_log(self) -> CommitLog:
        return SqlCommitLog(self.state)

    @override
    def get_state_and_attempt_id(self) -> tuple[State, str] | None:
        return self.state, self.attempt.id

    @override
    def load_pins(self) -> list[TableSnapshot]:
        return self.pins

    @override
    def load_released_pins(self) -> list[TableSnapshot]:
        return self.released_pins

    @override
    def record_read(
        self, snapshot: TableSnapshot, coverage: ReadCoverage, *, allow_expiring_snapshot: bool
    ) -> TableSnapshot:
        return self.state.write(
            lambda db: pin_store.record_read(
                db, self.attempt, snapshot, coverage, allow_expiring_snapshot
            )
        )

    @override
    def release_pin(self, pin: TableSnapshot) -> None:
        self.state.write(lambda db: pin_store.release_pin(db, self.attempt, pin))

    @override
    def retain_snapshots(self, snapshots: Sequence[TableSnapshot]) -> bool:
        return not snapshots or self.state.write(
            lambda db: pin_store.retain_snapshots(db, self.attempt, snapshots)
        )

    @override
    def record_intent(self, record: CommitRecord, revoked: Collection[CommitRecord] = ()) -> bool:
        def insert_intent(db: sa.Connection) -> None:
            # A step that was only slow, and that nothing replaced, passes the fence after this.
            self.lease.send_heartbeat(db)
            if not all(commit_store.revoke_commit(db, prior) for prior in revoked):
                raise _AcknowledgementConflictError
            commit_store.record_intent(db, self.attempt.id, record)
            commit_store.abort_if_base_is_stale(db, record)

        try:
            self.state.write(insert_intent)
        except _AcknowledgementConflictError:
            return False
        return True

    @override
    def resolve_intents(
        self, committed: Collection[CommitRecord], aborted: Collection[CommitRecord]
    ) -> None:
        self.state.write(lambda db: commit_store.resolve_intents(db, committed, aborted))

    @override
    def record_skipped_write(self, winners: Collection[CommitRecord], keys: Sequence[str]) -> None:
        self.state.write(
            lambda db: commit_store.add_skipped_write(db, self.attempt.id, winners, keys)
        )

    @override
    def fence(self) -> None:
        if reason := self.get_cancellation_reason():
            raise self._build_fenced_error(reason)
        try:
            status = self.state.read(
                lambda db: db.execute(_ATTEMPT_STATUS, {"attempt": self.attempt.id}).first()
            )
        except StateUnavailable as error:
            raise self._build_fenced_error(str(error), retryable=True) from error
        if status is None:
            reason = "The state database has no record of it, as after a restore."
            raise self._build_fenced_error(reason, retryable=True)
        if status.outcome == "lost":
            raise self._build_fenced_error(status.error)
        if status.outcome != "running" or status.age is None:
            raise self._build_fenced_error("It has ended. Write inside the step.")
        if status.age >= self.state.stale_after / 2:
            reason = f"Its heartbeat is {status.age:.1f} s old, so it may lose the run."
            raise self._build_fenced_error(reason, retryable=True)

    @override
    def record_commits(self, commits: Sequence[tuple[TableSnapshot, CommitRecord | None]]) -> bool:
        def insert_commits(db: sa.Connection) -> None:
            for snapshot, record in commits:
                if record is None:
                    commit_store.add_commit(db, self.attempt.id, snapshot)
                    continue
                commit_store.mark_committed(db, record, self.attempt.id)
                if not commit_store.acknowledge_commit(db, record):
                    raise _AcknowledgementConflictError

        try:
            # A lost acknowledgement would let a retry remove rows that the source no longer has.
            self.state.write(insert_commits, durable=True)
        except _AcknowledgementConflictError:
            return False
        return True

    @override
    def record_rejected_write(self, dataset: str, location: str, paths: Sequence[str]) -> bool:
        RejectedStore(self.state).add_record(self.attempt.id, dataset, location, paths)
        return True

    def _build_fenced_error(self, reason: str, retryable: bool = False) -> Fenced:
        error = Fenced(
            f'Attempt {self.attempt.number} of step "{self.step.name}" in run '
            f"{self.attempt.run.number} was refused its commit. {reason}"
        )
        error.retryable = retryable
        return error
