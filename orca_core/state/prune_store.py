"""Queries for pruning old runs from the state database."""

from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa

from orca_core.model.commits import CommitState
from orca_core.model.row_set import RowSet
from orca_core.state.database import NOW, acquire_lock, insert_if_absent
from orca_core.state.schema import (
    attempts,
    commits,
    external_changes,
    pins,
    reads,
    rejected_writes,
    runs,
    skipped_writes,
    snapshots,
    steps,
    writes,
)
from orca_core.state.snapshot_store import select_resumable_runs

_ATTEMPT_RUNS = sa.select(steps.c.run).join_from(steps, attempts, attempts.c.step == steps.c.id)
_WRITE_RUNS = _ATTEMPT_RUNS.join(writes, writes.c.attempt == attempts.c.id)
_IS_COMMITTED = writes.c.state.in_([CommitState.COMMITTED.value, CommitState.SETTLED.value])


def find_old_runs(
    db: sa.Connection, age: timedelta, hold_failed: timedelta, external_ids: Collection[str]
) -> dict[int, str]:
    """Returns the pipeline of each run that ended longer than `age` ago and can't be resumed."""
    query = sa.select(runs.c.number, runs.c.pipeline).where(
        runs.c.ended <= NOW - age.total_seconds(),
        runs.c.status != "running",
        runs.c.number.not_in(select_resumable_runs(hold_failed, external_ids)),
    )
    return dict(db.execute(query).tuples().all())


def find_protected_runs(db: sa.Connection) -> set[int]:
    """Returns the runs whose records are needed, whatever has become of their rows."""
    has_record = sa.exists().where(
        writes.c.attempt == commits.c.attempt, writes.c.snapshot == commits.c.snapshot
    ) | sa.exists().where(
        snapshots.c.dataset == commits.c.dataset,
        snapshots.c.snapshot == commits.c.snapshot,
        writes.c.table_uuid == snapshots.c.table_uuid,
        writes.c.snapshot == snapshots.c.snapshot,
    )
    query = sa.union(
        # The next run's number follows the highest.
        sa.select(sa.func.max(runs.c.number)),
        _WRITE_RUNS.where(
            (writes.c.state == CommitState.PENDING.value)
            | writes.c.rewinds_to.is_not(None)
            | (writes.c.dataset == "")
        ),
        _ATTEMPT_RUNS.join(commits, commits.c.attempt == attempts.c.id).where(~has_record),
        _ATTEMPT_RUNS.join(rejected_writes, rejected_writes.c.attempt == attempts.c.id),
    )
    return set(db.scalars(query))


def find_run_dependencies(db: sa.Connection) -> set[tuple[int, int]]:
    """Returns pairs of runs, of which the second must be kept for as long as the first."""
    writers = _WRITE_RUNS.add_columns(
        writes.c.table_uuid, writes.c.dataset, writes.c.snapshot, writes.c.retired_by
    ).where(writes.c.state != CommitState.ABORTED.value)
    rows = db.execute(writers).all()
    run_by_snapshot = {(row.table_uuid, row.snapshot): row.run for row in rows}
    run_by_dataset_snapshot = {(row.dataset, row.snapshot): row.run for row in rows}
    pairs = set()
    for row in rows:
        if invalidating_run := run_by_snapshot.get((row.table_uuid, row.retired_by)):
            pairs |= {(row.run, invalidating_run), (invalidating_run, row.run)}
    for table in (commits, reads):
        query = _ATTEMPT_RUNS.join(table, table.c.attempt == attempts.c.id)
        for run, *key in db.execute(query.add_columns(table.c.dataset, table.c.snapshot)):
            pairs.add((run, run_by_dataset_snapshot.get((key[0], key[1]), run)))
    skipped = _ATTEMPT_RUNS.join(skipped_writes, skipped_writes.c.attempt == attempts.c.id)
    for row in db.execute(skipped.add_columns(*skipped_writes.c["table_uuid", "winning_snapshot"])):
        pairs.add((run_by_snapshot.get((row.table_uuid, row.winning_snapshot), row.run), row.run))
    return pairs


def find_attempt_runs(db: sa.Connection) -> dict[str, int]:
    return {row.id: row.run for row in db.execute(_ATTEMPT_RUNS.add_columns(attempts.c.id))}


def find_tables(db: sa.Connection) -> list[tuple[str, str]]:
    """Returns the dataset and UUID of each table that has commits."""
    query = sa.select(writes.c.dataset, writes.c.table_uuid).where(_IS_COMMITTED).distinct()
    return list(db.execute(query).tuples())


def delete_runs(db: sa.Connection, run_numbers: Collection[int], age: timedelta) -> int:
    """Deletes the runs, unless one has been reopened, and returns their number."""
    selected = runs.c.number.in_(run_numbers)
    for token in db.scalars(sa.select(runs.c.token).where(selected).order_by(runs.c.token)).all():
        acquire_lock(db, f"run {token}")
    acquire_lock(db, "runs")
    is_old = (runs.c.ended <= NOW - age.total_seconds()) & (runs.c.status != "running")
    if db.scalar(sa.select(sa.func.count()).where(selected, is_old)) != len(run_numbers):
        return 0
    step_ids = sa.select(steps.c.id).where(steps.c.run.in_(run_numbers))
    attempt_ids = sa.select(attempts.c.id).where(attempts.c.step.in_(step_ids))
    # Staleness would take a position without any record for another engine's commit.
    placeholders = sa.select(
        writes.c.table_uuid, writes.c.snapshot, writes.c.position, sa.literal(RowSet().dumps())
    ).where(writes.c.attempt.in_(attempt_ids), _IS_COMMITTED)
    columns = ["table_uuid", "snapshot", "position", "rows"]
    db.execute(insert_if_absent(external_changes).from_select(columns, placeholders))
    for table in (writes, commits, reads, skipped_writes):
        db.execute(table.delete().where(table.c.attempt.in_(attempt_ids)))
    for table in (pins, attempts):
        db.execute(table.delete().where(table.c.step.in_(step_ids)))
    db.execute(steps.delete().where(steps.c.run.in_(run_numbers)))
    db.execute(runs.delete().where(selected))
    return len(run_numbers)


def delete_unreferenced_snapshots(db: sa.Connection, age: timedelta) -> None:
    """Deletes the expired snapshots of pruned commits, unless a remaining attempt read them."""
    is_pruned = sa.exists().where(
        external_changes.c.table_uuid == snapshots.c.table_uuid,
        external_changes.c.snapshot == snapshots.c.snapshot,
    )
    referenced_ids = sa.union(
        sa.select(reads.c.snapshot),
        sa.select(reads.c.start_snapshot).where(reads.c.start_snapshot.is_not(None)),
        sa.select(commits.c.snapshot),
    )
    db.execute(
        snapshots.delete().where(
            snapshots.c.expired,
            snapshots.c.timestamp_ms <= (NOW - age.total_seconds()) * 1000,
            is_pruned,
            snapshots.c.snapshot.not_in(referenced_ids),
        )
    )
