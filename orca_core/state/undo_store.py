"""Queries for undoing a run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from orca_core.errors import CannotUndo
from orca_core.model.commits import CommitRecord, CommitState
from orca_core.model.operation_type import OperationType
from orca_core.model.summary import decode_list, get_property_key
from orca_core.state.commit_store import to_commit_record
from orca_core.state.database import NOW, State, acquire_lock
from orca_core.state.lease_store import IS_FRESH
from orca_core.state.schema import attempts, commits, leases, runs, skipped_writes, steps, writes

_IS_RUNNING = attempts.c.outcome == "running"
_IS_NOT_ABORTED = writes.c.state != CommitState.ABORTED.value
_undos = writes.alias("undos")
_IS_UNDONE = sa.exists().where(
    _undos.c.table_uuid == writes.c.table_uuid,
    _undos.c.snapshot == writes.c.retired_by,
    _undos.c.kind == OperationType.UNDO.value,
)


@dataclass(frozen=True)
class UndoStore:
    """The state of one run. Each method is one transaction."""

    state: State
    run: int

    def get_pipeline(self) -> str:
        query = sa.select(runs.c.pipeline).where(runs.c.number == self.run)
        return str(self.state.read(lambda db: db.scalar(query)))

    def find_commits(self) -> list[CommitRecord]:
        """Returns the run's commits and pending intents, oldest first."""
        has_record = sa.exists().where(
            writes.c.snapshot == commits.c.snapshot, writes.c.dataset == commits.c.dataset
        )
        unrecorded = sa.select(commits).where(
            commits.c.attempt.in_(self._select_attempts(attempts.c.id)), ~has_record
        )
        if commit := self.state.read(lambda db: db.execute(unrecorded).first()):
            raise CannotUndo(
                f"Run {self.run} committed snapshot {commit.snapshot} of "
                f"{commit.dataset or commit.location} without orca_core.tables, so its changes "
                "were not recorded. Nothing was undone."
            )
        return self._find_records(self._is_run_commit)

    def find_undone_snapshot_ids(self) -> set[int]:
        query = sa.select(writes.c.snapshot).where(self._is_run_commit, _IS_UNDONE)
        return self.state.read(lambda db: set(db.scalars(query)))

    def find_retaining_commits(self, table_uuid: str, min_position: int) -> list[CommitRecord]:
        """Returns other runs' commits that retain earlier files, and have not been undone."""
        retained_count = writes.c.detail["summary", get_property_key("retained_file_count")]
        return self._find_records(
            writes.c.table_uuid == table_uuid,
            writes.c.position >= min_position,
            retained_count.as_string().is_not(None),
            ~self._is_run_commit,
            ~_IS_UNDONE,
        )

    def find_skipped_writes(self) -> dict[tuple[int, str, str], set[str]]:
        """Maps (run, step, dataset) to the partition keys that were skipped in the run's favour."""
        skipped = skipped_writes.c
        query = (
            sa.select(steps.c.run, steps.c.name, writes.c.dataset, skipped.partitions)
            .join_from(
                writes,
                skipped_writes,
                (skipped.table_uuid == writes.c.table_uuid)
                & (skipped.winning_snapshot == writes.c.snapshot),
            )
            .join(attempts, attempts.c.id == skipped.attempt)
            .join(steps, steps.c.id == attempts.c.step)
            .join(runs, runs.c.number == steps.c.run)
            .where(self._is_run_commit, runs.c.status != "undone", runs.c.number != self.run)
        )
        keys_by_write = defaultdict[tuple[int, str, str], set[str]](set)
        for row in self.state.read(lambda db: db.execute(query).all()):
            keys_by_write[row.run, row.name, row.dataset].update(decode_list(row.partitions))
        return keys_by_write

    def validate_run_is_inactive(self) -> None:
        self.state.read(self._validate_run_is_inactive)

    def fence_run(self) -> None:
        """Fences the run's processes whose leases are stale, since they may only be paused."""
        self.state.write(self._fence_run)

    def mark_undone(self) -> None:
        def update_run(db: sa.Connection) -> None:
            self._fence_run(db)
            db.execute(
                runs.update()
                .where(runs.c.number == self.run)
                .values(status="undone", lease=None, ended=sa.func.coalesce(runs.c.ended, NOW))
            )

        self.state.write(update_run)

    def _find_records(self, *conditions: sa.ColumnElement[bool]) -> list[CommitRecord]:
        query = sa.select(writes).where(_IS_NOT_ABORTED, *conditions).order_by(writes.c.intended)
        return self.state.read(lambda db: list(map(to_commit_record, db.execute(query))))

    def _validate_run_is_inactive(self, db: sa.Connection) -> None:
        if host := db.scalar(sa.select(leases.c.host).where(self._is_run_lease, IS_FRESH)):
            raise CannotUndo(
                f"Run {self.run} is still running on {host}. Stop it, or wait until it ends or "
                "its heartbeat is stale, and then undo it."
            )

    def _fence_run(self, db: sa.Connection) -> None:
        acquire_lock(db, "runs")
        self._validate_run_is_inactive(db)
        db.execute(leases.delete().where(self._is_run_lease))
        run_steps = sa.select(steps.c.id).where(steps.c.run == self.run)
        db.execute(
            attempts.update()
            .where(_IS_RUNNING, attempts.c.step.in_(run_steps))
            .values(outcome="lost", error="Its run is being undone.", ended=NOW)
        )

    def _select_attempts(self, column: sa.Column[Any]) -> sa.Select[tuple[str]]:
        query = sa.select(column).join_from(steps, attempts, attempts.c.step == steps.c.id)
        return query.where(steps.c.run == self.run).correlate(None)

    @property
    def _is_run_commit(self) -> sa.ColumnElement[bool]:
        return writes.c.attempt.in_(self._select_attempts(attempts.c.id))

    @property
    def _is_run_lease(self) -> sa.ColumnElement[bool]:
        run_lease = sa.select(runs.c.lease).where(runs.c.number == self.run)
        attempt_leases = self._select_attempts(attempts.c.lease).where(_IS_RUNNING)
        return leases.c.id.in_(run_lease) | leases.c.id.in_(attempt_leases)
