"""Queries for table maintenance: what runs still need, and which snapshots have expired."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import batched

import sqlalchemy as sa

from orca_core.model.commits import CommitRecord, CommitState
from orca_core.model.operation_type import OperationType
from orca_core.model.snapshots import TableSnapshot
from orca_core.state import commit_store
from orca_core.state.database import NOW, State, insert_if_absent
from orca_core.state.lease_store import IS_FRESH
from orca_core.state.pin_store import lock_dataset
from orca_core.state.schema import (
    attempts,
    leases,
    pins,
    reads,
    rejected_writes,
    runs,
    snapshots,
    steps,
    writes,
)

_ID_BATCH_SIZE = 5000
_IS_RUNNING = attempts.c.outcome == "running"


@dataclass(frozen=True)
class RunReferences:
    """The pins and commits of resumable runs in one table, as pairs with the run number."""

    pins: list[tuple[int, int]]
    commits: list[tuple[int, CommitRecord]]


def list_written_datasets(state: State) -> set[str]:
    return state.read(lambda db: set(db.scalars(sa.select(writes.c.dataset).distinct())))


def find_retained_rejections(
    state: State, hold_failed: timedelta, external_ids: Collection[str]
) -> set[str]:
    """Returns the ids of the attempts that had rows rejected, in runs that can be resumed."""
    query = (
        sa.select(attempts.c.id)
        .join_from(rejected_writes, attempts, attempts.c.id == rejected_writes.c.attempt)
        .join(steps, steps.c.id == attempts.c.step)
        .where(steps.c.run.in_(select_resumable_runs(hold_failed, external_ids)))
    )
    return state.read(lambda db: set(db.scalars(query)))


@dataclass(frozen=True)
class SnapshotStore:
    """The state of one table. Each method is one transaction."""

    state: State
    dataset: str
    table_uuid: str

    def find_run_references(
        self, hold_failed: timedelta, external_ids: Collection[str]
    ) -> RunReferences:
        return self.state.read(lambda db: self._find_references(db, hold_failed, external_ids))

    def mark_expired(
        self,
        select_snapshots: Callable[[RunReferences], Sequence[TableSnapshot]],
        ref_snapshot_ids: Collection[int],
        hold_failed: timedelta,
        external_ids: Collection[str],
    ) -> None:
        """Marks the snapshots that `select_snapshots` returns as expired.

        A step pins either before this transaction, and is in the references, or after it, and
        sees the marks.
        """

        def mark_snapshots(db: sa.Connection) -> None:
            lock_dataset(db, self.dataset)
            references = self._find_references(db, hold_failed, external_ids)
            selected = select_snapshots(references)
            # A snapshot that no step has read needs a row too, since a step may be about to.
            rows = [
                {
                    "dataset": snapshot.dataset,
                    "snapshot": snapshot.snapshot_id,
                    "table_uuid": snapshot.table_uuid,
                    "sequence": snapshot.sequence,
                    "timestamp_ms": snapshot.timestamp_ms,
                    "expired": True,
                }
                for snapshot in selected
            ]
            if rows:
                db.execute(insert_if_absent(snapshots), rows)
            self._set_expired(db, [snapshot.snapshot_id for snapshot in selected], True)
            # Any other mark may belong to a concurrent expiry.
            self._set_expired(db, ref_snapshot_ids, False)

        self.state.write(mark_snapshots)

    def record_external_expiry(self, snapshot_ids: Collection[int]) -> None:
        self.state.write(lambda db: self._set_expired(db, snapshot_ids, True))

    def find_snapshot_ids(self, *, expired: bool) -> set[int]:
        query = sa.select(snapshots.c.snapshot).where(
            snapshots.c.table_uuid == self.table_uuid, snapshots.c.expired == expired
        )
        return self.state.read(lambda db: set(db.scalars(query)))

    def find_pending_intents(self) -> list[CommitRecord]:
        query = sa.select(writes).where(self._is_pending_intent)
        return self.state.read(
            lambda db: list(map(commit_store.to_commit_record, db.execute(query)))
        )

    def resolve_intents(
        self, committed: Sequence[CommitRecord], aborted: Sequence[CommitRecord]
    ) -> None:
        self.state.write(lambda db: commit_store.resolve_intents(db, committed, aborted))

    def find_oldest_writer_start(self) -> float | None:
        """Returns the start time of the oldest attempt that may still commit files."""
        has_intent = attempts.c.id.in_(sa.select(writes.c.attempt).where(self._is_pending_intent))
        query = sa.select(sa.func.min(attempts.c.started)).where(_IS_RUNNING | has_intent)
        started_at: float | None = self.state.read(lambda db: db.scalar(query))
        return started_at

    def find_referencing_datasets(self, directories: Collection[str]) -> set[str]:
        """Returns the other datasets that may have registered files in `directories` in place."""
        # Paths are stored only in `detail`. A false match costs no more than one table load.
        detail = sa.cast(writes.c.detail, sa.Text)
        paths = (json.dumps(f"/{d.rpartition(':')[2].strip('/')}/")[1:-1] for d in directories)
        query = sa.select(writes.c.dataset).where(
            writes.c.table_uuid != self.table_uuid,
            sa.or_(*(detail.contains(path, autoescape=True) for path in paths)),
        )
        return self.state.read(lambda db: set(db.scalars(query.distinct())))

    def find_consumer_datasets(self) -> set[str]:
        """Returns the datasets that were written by an attempt that read this one incrementally."""
        query = (
            sa.select(writes.c.dataset)
            .join_from(reads, writes, writes.c.attempt == reads.c.attempt)
            .where(reads.c.dataset == self.dataset, reads.c.incremental != "")
        )
        return self.state.read(lambda db: set(db.scalars(query.distinct())))

    def fail_expired_attempts(self, hold_failed: timedelta) -> None:
        """Fences paused attempts, which must not commit files that were deleted as orphans."""
        heartbeat = sa.select(leases.c.heartbeat).where(leases.c.id == attempts.c.lease)
        statement = (
            attempts.update()
            .where(_IS_RUNNING, attempts.c.lease.not_in(_select_recent_leases(hold_failed)))
            .values(
                outcome="lost",
                error=f"It sent no heartbeat for longer than hold_failed ({hold_failed}).",
                ended=sa.func.coalesce(heartbeat.scalar_subquery(), attempts.c.started),
            )
        )
        self.state.write(lambda db: db.execute(statement))

    @property
    def _is_pending_intent(self) -> sa.ColumnElement[bool]:
        is_pending = writes.c.state == CommitState.PENDING.value
        return (writes.c.table_uuid == self.table_uuid) & is_pending

    def _find_references(
        self, db: sa.Connection, hold_failed: timedelta, external_ids: Collection[str]
    ) -> RunReferences:
        is_resumable = steps.c.run.in_(select_resumable_runs(hold_failed, external_ids))
        pin_query = (
            sa.select(steps.c.run, pins.c.snapshot)
            .join_from(steps, pins, pins.c.step == steps.c.id)
            .where(is_resumable, pins.c.table_uuid == self.table_uuid)
        )
        commit_query = (
            sa.select(steps.c.run, writes)
            .join_from(steps, attempts, attempts.c.step == steps.c.id)
            .join(writes, writes.c.attempt == attempts.c.id)
            .where(
                is_resumable,
                writes.c.table_uuid == self.table_uuid,
                writes.c.state != CommitState.ABORTED.value,
                # A compaction is never resumed.
                writes.c.kind != OperationType.COMPACT.value,
            )
        )
        return RunReferences(
            [(row.run, row.snapshot) for row in db.execute(pin_query)],
            [(row.run, commit_store.to_commit_record(row)) for row in db.execute(commit_query)],
        )

    def _set_expired(self, db: sa.Connection, snapshot_ids: Collection[int], expired: bool) -> None:
        update = snapshots.update().where(
            snapshots.c.table_uuid == self.table_uuid, snapshots.c.expired != expired
        )
        for batch in batched(snapshot_ids, _ID_BATCH_SIZE, strict=False):
            db.execute(update.where(snapshots.c.snapshot.in_(batch)).values(expired=expired))


def select_resumable_runs(
    hold_failed: timedelta, external_ids: Collection[str]
) -> sa.CompoundSelect[tuple[int]]:
    cutoff, recent_leases = NOW - hold_failed.total_seconds(), _select_recent_leases(hold_failed)
    is_unfinished = runs.c.status.in_(["running", "failed"])
    attempt_runs = sa.select(steps.c.run).join_from(steps, attempts, attempts.c.step == steps.c.id)
    return sa.union(
        sa.select(runs.c.number).where(
            is_unfinished, (runs.c.ended > cutoff) | runs.c.lease.in_(recent_leases)
        ),
        attempt_runs.join(runs, runs.c.number == steps.c.run).where(
            is_unfinished, attempts.c.ended > cutoff
        ),
        attempt_runs.where(_IS_RUNNING, attempts.c.lease.in_(recent_leases)),
        attempt_runs.where(attempts.c.external_id.in_(list(external_ids))),
    )


def _select_recent_leases(hold_failed: timedelta) -> sa.Select[tuple[str]]:
    is_recent = leases.c.heartbeat > NOW - hold_failed.total_seconds()
    return sa.select(leases.c.id).where(IS_FRESH | is_recent)
