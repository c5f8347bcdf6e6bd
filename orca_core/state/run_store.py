"""Starting, taking over and ending runs and attempts. Each function runs in a write transaction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from orca_core.errors import Fenced, RunBusy
from orca_core.model.identity import (
    RunId,
    StepDefinition,
    compute_digest,
    compute_step_id,
    validate_names,
)
from orca_core.model.summary import encode_list
from orca_core.redaction import redact_secrets
from orca_core.state.batching import defer_statement
from orca_core.state.database import NOW, acquire_lock, insert_if_absent
from orca_core.state.lease_store import IS_FRESH, Lease
from orca_core.state.schema import attempts, declarations, leases, runs, steps

type AttemptOutcome = Literal["succeeded", "failed"]


@dataclass(frozen=True)
class Attempt:
    id: str
    step_id: str
    run: RunId
    number: int
    started_at_us: int
    """When the step's first attempt started."""


_RUN_BY_TOKEN = sa.select(runs.c.number).where(runs.c.token == sa.bindparam("token"))
_RUN_AND_NEXT_NUMBER = sa.select(
    _RUN_BY_TOKEN.scalar_subquery(),
    sa.select(sa.func.coalesce(sa.func.max(runs.c.number), 0) + 1).scalar_subquery(),
)
_NEW_RUN = defer_statement(runs.insert().inline().values(status="running", started=NOW))
_UNFINISHED_RUN = (
    sa.select(runs.c.number, runs.c.token, runs.c.lease)
    .where(runs.c.key_id == sa.bindparam("key_id"), runs.c.status.in_(["running", "failed"]))
    .order_by(runs.c.number.desc())
)
_THIS_RUN = runs.c.number == sa.bindparam("this_run")
_REOPEN_RUN = defer_statement(runs.update().where(_THIS_RUN).values(status="running", ended=None))
_REOPEN_ENDED_RUN = _REOPEN_RUN.where(runs.c.status != "running")
_END_RUN = defer_statement(
    runs.update().where(_THIS_RUN, runs.c.status != "undone").values(ended=NOW, lease=None)
)

_NEW_STEP = insert_if_absent(steps).values(started=NOW - sa.bindparam("age", type_=sa.Double))
_LAST_ATTEMPT = (
    sa.select(steps.c.started, attempts.c.id, attempts.c.number, attempts.c.lease)
    .outerjoin_from(steps, attempts, attempts.c.step == steps.c.id)
    .where(steps.c.id == sa.bindparam("step"))
    .order_by(attempts.c.number.desc())
    .limit(1)
)
_NEW_ATTEMPT = defer_statement(
    attempts.insert().inline().values(outcome="running", error="", started=NOW)
)
_END_ATTEMPTS = defer_statement(
    attempts.update().where(attempts.c.outcome == "running").values(ended=NOW)
)
_END_ATTEMPT = _END_ATTEMPTS.where(attempts.c.id == sa.bindparam("attempt"))
_OF_LEASE = attempts.c.lease == sa.bindparam("this_lease")
_END_ATTEMPTS_OF_LEASE = _END_ATTEMPTS.where(_OF_LEASE)
_END_RUN_OF_LEASE = _END_RUN.where(runs.c.lease == sa.bindparam("this_lease"))
_DECLARE = insert_if_absent(declarations)

_later = attempts.alias("later")
_LAST_OUTCOMES = (
    sa.select(attempts.c.outcome)
    .distinct()
    .join_from(steps, attempts, attempts.c.step == steps.c.id)
    .where(
        steps.c.run == sa.bindparam("run"),
        ~sa.exists().where(_later.c.step == attempts.c.step, _later.c.number > attempts.c.number),
    )
)
_LAST_OUTCOMES_OF_LEASE = _LAST_OUTCOMES.where(_OF_LEASE)


def acquire_run(db: sa.Connection, pipeline: str, key: str | None, lease: Lease) -> RunId:
    """Acquires the pipeline's unfinished run with this key, or else a new one."""
    validate_names(pipeline, key or "")
    acquire_lock(db, "runs")
    lease.acquire_lease(db)
    key_id = None if key is None else compute_digest(pipeline, key)
    run_row = db.execute(_UNFINISHED_RUN, {"key_id": key_id}).first() if key_id else None
    if run_row is None:
        # The lease's id is random, and the same if this transaction is repeated.
        return _get_or_create_run(
            db, lease.id, pipeline=pipeline, key=key, key_id=key_id, lease=lease.id
        )
    if run_row.lease not in (None, lease.id):
        db.execute(leases.delete().where(leases.c.id == run_row.lease, ~IS_FRESH))
        if host := db.scalar(sa.select(leases.c.host).where(leases.c.id == run_row.lease)):
            raise RunBusy(
                f'Run {run_row.number} of pipeline "{pipeline}" with key "{key}" belongs to a live '
                f"process on {host}. Wait for it to end, or for its heartbeat to expire."
            )
        takeover = {"outcome": "lost", "error": "Another process took the run over."}
        db.execute(_END_ATTEMPTS_OF_LEASE, {"this_lease": run_row.lease, **takeover})
    db.execute(_REOPEN_RUN, {"this_run": run_row.number, "lease": lease.id})
    return RunId(run_row.number, run_row.token)


def release_run(db: sa.Connection, run: RunId, lease: Lease, failed: bool) -> None:
    """Ends an acquired run. It can be resumed if it, or a step's last attempt, failed."""
    this_lease = {"this_lease": lease.id}
    error = "The run ended before the attempt's end was recorded."
    db.execute(_END_ATTEMPTS_OF_LEASE, {**this_lease, "outcome": "lost", "error": error})
    outcomes = db.scalars(_LAST_OUTCOMES_OF_LEASE, {**this_lease, "run": run.number})
    status = "failed" if failed or set(outcomes) - {"succeeded"} else "finished"
    db.execute(_END_RUN_OF_LEASE, {**this_lease, "this_run": run.number, "status": status})
    lease.release_lease(db)


def attach_to_run(db: sa.Connection, token: str, pipeline: str) -> RunId:
    """Returns the run with this token, which an orchestrator's processes share and none owns."""
    acquire_lock(db, f"run {token}", shared=True)
    if (number := db.scalar(_RUN_BY_TOKEN, {"token": token})) is None:
        acquire_lock(db, "runs")
        return _get_or_create_run(db, token, pipeline=pipeline)
    # Updating an open run would make the steps that start together queue for its row.
    db.execute(_REOPEN_ENDED_RUN, {"this_run": number})
    return RunId(number, token)


def end_shared_attempt(
    db: sa.Connection, attempt: Attempt, outcome: AttemptOutcome, error: str
) -> None:
    """Ends an attempt, and its shared run if no other is running. A later step reopens it."""
    run = attempt.run
    acquire_lock(db, f"run {run.token}")
    end_attempt(db, attempt, outcome, error)
    # After a restore, the run's number may be another's.
    if db.scalar(_RUN_BY_TOKEN, {"token": run.token}) != run.number:
        return
    outcomes = set(db.scalars(_LAST_OUTCOMES, {"run": run.number}))
    if "running" not in outcomes:
        status = "finished" if outcomes == {"succeeded"} else "failed"
        db.execute(_END_RUN, {"this_run": run.number, "status": status})


def _get_or_create_run(db: sa.Connection, token: str, **columns: str | None) -> RunId:
    number, next_number = db.execute(_RUN_AND_NEXT_NUMBER, {"token": token}).one()
    if number is None:
        number = next_number
        db.execute(_NEW_RUN, {"number": number, "token": token, **columns})
    return RunId(number, token)


def begin_attempt(db: sa.Connection, run: RunId, step: StepDefinition, lease: Lease) -> Attempt:
    """Starts the step's next attempt, which fences any earlier one that is still running."""
    if not lease.renew_lease(db):
        raise Fenced(
            f'Step "{step.name}" can\'t start: run {run.number} has ended, or another process has '
            "taken it over. Start the run again."
        )
    step_id = compute_step_id(run.token, step.name, step.partition, step.subset)
    acquire_lock(db, f"step {step_id}")
    step_columns = {"pipeline": step.pipeline, "name": step.name, "partition": step.partition}
    db.execute(
        _NEW_STEP, {"id": step_id, "run": run.number, "age": step.elapsed_seconds, **step_columns}
    )
    last = db.execute(_LAST_ATTEMPT, {"step": step_id}).one()
    number = last.number
    if last.id != step.attempt_id:
        number = max((last.number or 0) + 1, step.min_attempt)
        if last.id:
            takeover = {"outcome": "lost", "error": f"Attempt {number} took the step over."}
            db.execute(_END_ATTEMPT, {"attempt": last.id, **takeover})
            db.execute(leases.delete().where(leases.c.id == last.lease, leases.c.id != lease.id))
        attempt_columns = {
            "code": step.code,
            "partitions": encode_list(step.keys),
            "external_id": step.external_id,
        }
        ids = {"id": step.attempt_id, "step": step_id, "number": number, "lease": lease.id}
        db.execute(_NEW_ATTEMPT, {**ids, **attempt_columns})
    declare_datasets(db, step.pipeline, step.reads, [*step.writes, *step.replaces])
    return Attempt(step.attempt_id, step_id, run, number, round(last.started * 1e6))


def end_attempt(db: sa.Connection, attempt: Attempt, outcome: AttemptOutcome, error: str) -> None:
    text = redact_secrets(error).replace("\0", "").encode(errors="backslashreplace").decode()
    db.execute(_END_ATTEMPT, {"attempt": attempt.id, "outcome": outcome, "error": text})


def declare_datasets(
    db: sa.Connection, pipeline: str, reads: Sequence[str], writes: Sequence[str]
) -> None:
    # Sorted, so that two transactions can't deadlock.
    flows = sorted({(name, False) for name in reads} | {(name, True) for name in writes})
    if flows:
        db.execute(
            _DECLARE,
            [
                {"pipeline": pipeline, "dataset": name, "writes": is_write}
                for name, is_write in flows
            ],
        )
