"""Queries for past runs and their attempts."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from orca_core.model.lineage import PastAttempt, PastRun, SnapshotRef, format_timestamp
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.model.summary import decode_list
from orca_core.state import schema
from orca_core.state.lease_store import IS_FRESH
from orca_core.state.lineage_store import ATTEMPT_COLUMNS
from orca_core.state.schema import commits, reads, steps

_attempts, _runs = schema.attempts, schema.runs
_FRESH_LEASES = sa.select(schema.leases.c.id).where(IS_FRESH)
# A killed process leaves its attempt recorded as running.
_IS_LOST = (_attempts.c.outcome == "running") & _attempts.c.lease.not_in(_FRESH_LEASES)
_OUTCOME = sa.case((_IS_LOST, "lost"), else_=_attempts.c.outcome).label("outcome")
_ERROR = sa.case((_IS_LOST, "Its heartbeat stopped."), else_=_attempts.c.error).label("error")
_IS_ACTIVE = sa.func.coalesce(_runs.c.lease, "").in_(_FRESH_LEASES) | sa.exists().where(
    steps.c.run == _runs.c.number,
    _attempts.c.step == steps.c.id,
    _attempts.c.lease.in_(_FRESH_LEASES),
)
_STATUS = sa.case(((_runs.c.status == "running") & ~_IS_ACTIVE, "failed"), else_=_runs.c.status)
_OF_RUN = (
    sa.select(*ATTEMPT_COLUMNS, _attempts.c.id, _OUTCOME, _ERROR, _attempts.c.started)
    .join_from(steps, _attempts, _attempts.c.step == steps.c.id)
    .where(steps.c.run == sa.bindparam("run"))
)
_STEP_COUNT = sa.select(sa.func.count()).where(steps.c.run == _runs.c.number).scalar_subquery()
_EXTERNAL_ID = (
    sa.select(_attempts.c.external_id)
    .join_from(steps, _attempts, _attempts.c.step == steps.c.id)
    .where(steps.c.run == _runs.c.number)
    .order_by(_attempts.c.started.desc())
    .limit(1)
    .scalar_subquery()
)
MIN_RUN_ID_PREFIX_LENGTH = 8


def list_runs(db: sa.Connection, limit: int | None, pipeline: str) -> list[PastRun]:
    query = sa.select(
        _runs,
        _STATUS.label("effective_status"),
        _STEP_COUNT.label("steps"),
        _EXTERNAL_ID.label("external_id"),
    )
    if pipeline:
        query = query.where(_runs.c.pipeline == pipeline)
    query = query.order_by(_runs.c.number.desc()).limit(limit)
    return [
        PastRun(
            row.number,
            row.pipeline,
            row.key,
            row.effective_status,
            format_timestamp(row.started),
            format_timestamp(row.ended),
            row.steps,
            row.external_id or "",
        )
        for row in db.execute(query)
    ]


def find_run_numbers(db: sa.Connection, run_id: str) -> list[int]:
    """Matches `run_id` as a run number, then as an external id, then as a prefix of one."""
    queries = []
    if run_id.isdecimal() and int(run_id) < 2**63:
        queries.append(sa.select(_runs.c.number).where(_runs.c.number == int(run_id)))
    query = (
        sa.select(steps.c.run)
        .join_from(_attempts, steps, steps.c.id == _attempts.c.step)
        .distinct()
    )
    if run_id:
        queries.append(query.where(_attempts.c.external_id == run_id))
    if len(run_id) >= MIN_RUN_ID_PREFIX_LENGTH:
        queries.append(query.where(_attempts.c.external_id.startswith(run_id, autoescape=True)))
    return next(filter(None, (sorted(db.scalars(query)) for query in queries)), [])


def list_attempts(db: sa.Connection, run: int) -> list[PastAttempt]:
    rows = db.execute(_OF_RUN.order_by(_attempts.c.started, _attempts.c.number), {"run": run}).all()
    inputs, outputs = _find_snapshots(db, run, reads), _find_snapshots(db, run, commits)
    return [_to_past_attempt(row, inputs[row.id], outputs[row.id]) for row in rows]


def _find_snapshots(db: sa.Connection, run: int, table: sa.Table) -> dict[str, set[SnapshotRef]]:
    query = _OF_RUN.with_only_columns(table.c.attempt, table.c.dataset, table.c.snapshot)
    refs = defaultdict(set)
    for attempt_id, dataset, snapshot_id in db.execute(
        query.join(table, table.c.attempt == _attempts.c.id), {"run": run}
    ):
        if dataset and snapshot_id != EMPTY_SNAPSHOT_ID:
            refs[attempt_id].add(SnapshotRef(dataset, snapshot_id))
    return refs


def _to_past_attempt(
    row: sa.Row[Any], read: set[SnapshotRef], committed: set[SnapshotRef]
) -> PastAttempt:
    return PastAttempt(
        row.id,
        row.pipeline,
        row.run,
        row.step,
        row.partition,
        decode_list(row.partitions),
        row.number,
        row.code,
        row.external_id,
        row.outcome,
        row.error,
        format_timestamp(row.started),
        format_timestamp(row.ended),
        sorted(read),
        sorted(committed),
    )
