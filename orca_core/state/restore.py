"""Inserts the records that `rebuild` recovers from snapshot summaries."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from orca_core.model.commits import CommitRecord
from orca_core.model.identity import compute_digest, compute_step_id
from orca_core.model.lineage import SnapshotRef
from orca_core.model.row_set import ALL_ROWS, RowSet
from orca_core.model.snapshots import ReadCoverage, SnapshotRange, TableSnapshot
from orca_core.model.summary import encode_list
from orca_core.state import commit_store, pin_store, schema
from orca_core.state.database import acquire_lock, insert_if_absent
from orca_core.state.lineage_store import execute_in_batches
from orca_core.state.run_store import declare_datasets
from orca_core.state.schema import attempts, runs, steps

_RECORDED = sa.select(schema.commits.c.dataset, schema.commits.c.snapshot).where(
    schema.commits.c.dataset.in_(sa.bindparam("ids", expanding=True))
)


class RestoredInput(NamedTuple):
    snapshot: TableSnapshot
    is_expired: bool
    start_id: int | None = None
    """The snapshot after which an incremental read began."""


def find_recorded_commits(db: sa.Connection, datasets: Collection[str]) -> set[SnapshotRef]:
    return {SnapshotRef(*row) for row in execute_in_batches(db, _RECORDED, datasets)}


def restore_commits(
    db: sa.Connection,
    commits: Sequence[tuple[CommitRecord, Sequence[RestoredInput]]],
    run_numbers: Mapping[str, int],
) -> None:
    for record, inputs in commits:
        attempt_id, step_id = _restore_attempt(db, record, run_numbers[_get_run_token(record)])
        _restore_reads(db, record, attempt_id, step_id, inputs)
        commit_store.record_intent(db, attempt_id, record)
        commit_store.mark_committed(db, record)


def restore_ancestry_gaps(db: sa.Connection, snapshots: Sequence[TableSnapshot]) -> None:
    for snapshot in snapshots:
        commit_store.add_rollbacks(db, snapshot)


def _get_run_token(record: CommitRecord) -> str:
    summary = record.summary
    return summary.token or compute_digest(summary.pipeline, str(summary.run))


def _get_times(record: CommitRecord) -> dict[str, float]:
    ended = (record.snapshot.timestamp_ms or 0) / 1000
    return {"started": record.summary.started_at_us / 1e6 or ended, "ended": ended}


def restore_runs(db: sa.Connection, commits: list[CommitRecord]) -> dict[str, int]:
    """Returns each token's run number: its original one, unless that has been reused."""
    acquire_lock(db, "runs")
    numbers: dict[str, int] = dict(
        db.execute(sa.select(runs.c.token, runs.c.number)).tuples().all()
    )
    used_numbers = set(numbers.values())
    highest = max([0, *used_numbers, *(record.summary.run for record in commits)])
    missing_runs = defaultdict(list)
    for record in commits:
        if _get_run_token(record) not in numbers:
            missing_runs[_get_run_token(record)].append(record)
    rows = []
    for token, run_commits in missing_runs.items():
        if (number := run_commits[0].summary.run) in used_numbers:
            number = highest = highest + 1
        used_numbers.add(number)
        numbers[token] = number
        columns = {"number": number, "token": token, "pipeline": run_commits[0].summary.pipeline}
        times = _get_times(run_commits[0]) | {"ended": _get_times(run_commits[-1])["ended"]}
        rows.append({**columns, **times, "status": "finished"})
    if rows:
        db.execute(runs.insert(), rows)
    return numbers


def _restore_attempt(db: sa.Connection, record: CommitRecord, run: int) -> tuple[str, str]:
    """Returns the ids of the attempt that made a commit, and of its step."""
    summary, times = record.summary, _get_times(record)
    name, partition = summary.step, summary.partition
    step, number = (
        compute_step_id(_get_run_token(record), name, partition, summary.step_subset),
        summary.attempt,
    )
    columns = {"pipeline": summary.pipeline, "name": name, "partition": partition}
    db.execute(
        insert_if_absent(steps), {"id": step, "run": run, "started": times["started"], **columns}
    )
    code_columns = {"code": summary.code, "partitions": encode_list(summary.keys)}
    unknown = {"external_id": "", "lease": "", "error": "", "outcome": "succeeded"}
    ids = {"id": compute_digest(step, str(number)), "step": step, "number": number}
    db.execute(insert_if_absent(attempts), {**ids, **code_columns, **unknown, **times})
    query = sa.select(attempts.c.id).where(attempts.c.step == step, attempts.c.number == number)
    return db.execute(query).scalar_one(), step


def _restore_reads(
    db: sa.Connection,
    record: CommitRecord,
    attempt: str,
    step: str,
    sources: Sequence[RestoredInput],
) -> None:
    reads = schema.reads
    known: defaultdict[str, list[RowSet]] = defaultdict(list)
    for location, rows in db.execute(
        sa.select(reads.c.location, reads.c.rows).where(reads.c.attempt == attempt)
    ):
        known[location].append(RowSet.loads(rows))
    covered = dict(zip(record.summary.reads, record.summary.read_rows, strict=False))
    for source, is_expired, start_id in sources:
        rows = covered.get(source.table, ALL_ROWS)
        # What the database has of a read is more exact than a summary.
        if source.table in known and (
            source.table not in covered or not rows - RowSet.union(known[source.table])
        ):
            continue
        pin_store.add_pin(db, step, source)
        # A summary doesn't store the mode, and "changes" includes the rows of "inserts".
        snapshot_range = (
            None if start_id is None else SnapshotRange("changes", start_id, source.snapshot_id)
        )
        pin_store.add_read(db, attempt, source, ReadCoverage(rows, snapshot_range=snapshot_range))
        if is_expired:
            query = (
                schema.snapshots.c.dataset == source.dataset,
                schema.snapshots.c.snapshot == source.snapshot_id,
            )
            db.execute(schema.snapshots.update().where(*query).values(expired=True))
    if not record.operation_type.is_maintenance:
        read = [source.dataset for source, *_ in sources if source.dataset]
        declare_datasets(db, record.summary.pipeline, read, [record.snapshot.dataset])
