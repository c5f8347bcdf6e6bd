"""Pins and reads in SQL."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from orca_core.model import range_index
from orca_core.model.commits import CommitState
from orca_core.model.identity import compute_digest
from orca_core.model.snapshots import ReadCoverage, TableSnapshot
from orca_core.model.summary import encode_list
from orca_core.recorder import SnapshotExpiringError
from orca_core.state.commit_store import add_snapshot, to_commit_record
from orca_core.state.database import NOW, acquire_lock, insert_if_absent
from orca_core.state.run_store import Attempt
from orca_core.state.schema import attempts, pins, reads, snapshots, steps, writes

_OF_STEP = pins.c.step == sa.bindparam("step_id")
# A dataset that didn't exist when it was pinned may have a location by now.
_OF_TABLE = (pins.c.location == sa.bindparam("table")) | (
    (pins.c.dataset == sa.bindparam("name")) & (pins.c.dataset != "")
)
_SELECT_PINS = sa.select(pins).where(_OF_STEP)
_SELECT_PIN = _SELECT_PINS.where(_OF_TABLE)
_UPDATE_PIN = pins.update().where(_OF_STEP, _OF_TABLE)
_DELETE_PIN = pins.delete().where(_OF_STEP, _OF_TABLE)
_HAS_READ = sa.select(reads.c.id).where(
    reads.c.attempt == sa.bindparam("attempt"), reads.c.location == sa.bindparam("location")
)
_RUN_COMMITS = (
    sa.select(writes, attempts.c.step)
    .join_from(steps, attempts, attempts.c.step == steps.c.id)
    .join(writes, writes.c.attempt == attempts.c.id)
    .where(steps.c.run == sa.bindparam("run"), writes.c.table_uuid == sa.bindparam("uuid"))
    .where(writes.c.state != CommitState.ABORTED.value)
)
_ANY_INVALIDATED_RUN_COMMIT = _RUN_COMMITS.where(writes.c.retired_by.is_not(None)).limit(1)
_INSERT_PIN = insert_if_absent(pins).values(pinned=NOW)
_INSERT_READ = insert_if_absent(reads)
_THIS_SNAPSHOT = (snapshots.c.dataset == sa.bindparam("name")) & (
    snapshots.c.snapshot == sa.bindparam("pin")
)
_IS_EXPIRED = sa.select(snapshots.c.expired).where(_THIS_SNAPSHOT)


def lock_dataset(db: sa.Connection, dataset: str, *, shared: bool = False) -> None:
    """Taken to pin a snapshot and to mark one as expired, so that only one of them happens."""
    acquire_lock(db, f"pins {dataset}", shared=shared)


def load_pins(
    db: sa.Connection, attempt: Attempt
) -> tuple[list[TableSnapshot], list[TableSnapshot]]:
    """Returns the step's active pins and its released ones."""
    rows = db.execute(_SELECT_PINS, {"step_id": attempt.step_id}).all()
    active = [_advance_pin(db, attempt, _to_snapshot(row)) for row in rows if not row.released]
    return active, [_to_snapshot(row) for row in rows if row.released]


def refresh_pins(db: sa.Connection, attempt: Attempt, external_id: str) -> None:
    """Drops the step's pins, unless an earlier attempt in the same external run has done so."""
    earlier_attempt = sa.exists().where(
        attempts.c.step == attempt.step_id,
        attempts.c.external_id == external_id,
        attempts.c.id != attempt.id,
    )
    db.execute(
        pins.delete().where(pins.c.step == attempt.step_id, ~pins.c.released, ~earlier_attempt)
    )


def release_pin(db: sa.Connection, attempt: Attempt, pin: TableSnapshot) -> None:
    this_snapshot = pins.c.snapshot == pin.snapshot_id
    db.execute(_UPDATE_PIN.where(this_snapshot).values(released=True), _get_key(attempt, pin))


def record_read(
    db: sa.Connection,
    attempt: Attempt,
    snapshot: TableSnapshot,
    coverage: ReadCoverage,
    allow_expiring_snapshot: bool,
) -> TableSnapshot:
    # Only the attempts of one step exclude each other, so that the step's first pin wins.
    lock_dataset(db, snapshot.dataset, shared=True)
    acquire_lock(db, f"pins of step {attempt.step_id}")
    row = db.execute(_SELECT_PIN, _get_key(attempt, snapshot)).first()
    if row and not row.released:
        snapshot = _to_snapshot(row)
        # The attempt may itself have superseded the pinned commit since it began.
        if not db.scalar(_HAS_READ, {"attempt": attempt.id, "location": row.location}):
            snapshot = _advance_pin(db, attempt, snapshot)
    else:
        parameters = {"name": snapshot.dataset, "pin": snapshot.snapshot_id}
        if db.scalar(_IS_EXPIRED, parameters):
            if not allow_expiring_snapshot:
                raise SnapshotExpiringError(snapshot.snapshot_id)
            db.execute(snapshots.update().where(_THIS_SNAPSHOT).values(expired=False), parameters)
        if row:
            db.execute(_DELETE_PIN, _get_key(attempt, snapshot))
        add_pin(db, attempt.step_id, snapshot)
    add_read(db, attempt.id, snapshot, coverage)
    return snapshot


def retain_snapshots(db: sa.Connection, attempt: Attempt, needed: Sequence[TableSnapshot]) -> bool:
    """Pins snapshots of one table without reading them, unless maintenance has marked any."""
    dataset = needed[0].dataset
    lock_dataset(db, dataset)
    marked = sa.select(snapshots.c.snapshot).where(
        snapshots.c.dataset == dataset, snapshots.c.expired
    )
    if not {snapshot.snapshot_id for snapshot in needed}.isdisjoint(db.scalars(marked).all()):
        return False
    # Stored under "@<snapshot>" and no dataset, so that no read finds one as its pin.
    for snapshot in needed:
        add_pin(
            db, attempt.step_id, replace(snapshot, table=f"@{snapshot.snapshot_id}", dataset="")
        )
    return True


def add_pin(db: sa.Connection, step_id: str, snapshot: TableSnapshot) -> None:
    key = {"step": step_id, "location": snapshot.table, "dataset": snapshot.dataset}
    db.execute(_INSERT_PIN, {**key, **_to_columns(snapshot)})
    add_snapshot(db, snapshot)


def add_read(
    db: sa.Connection, attempt_id: str, snapshot: TableSnapshot, coverage: ReadCoverage
) -> None:
    row: dict[str, object] = {
        "location": snapshot.table,
        "snapshot": snapshot.snapshot_id,
        "rows": coverage.rows.dumps(),
        "keys": None if coverage.keys is None else encode_list(coverage.keys),
        "filter": coverage.filter,
        "key_rows": json.dumps({key: rows.dumps() for key, rows in coverage.key_rows.items()}),
    }
    if coverage.snapshot_range:
        row["incremental"], row["start_snapshot"], row["snapshot"] = coverage.snapshot_range
    key = {"attempt": attempt_id, "id": compute_digest(*map(str, row.values()))}
    index_columns = {
        "dataset": snapshot.dataset,
        "cell": range_index.compute_index_key(coverage.rows),
    }
    db.execute(_INSERT_READ, {**key, **row, **index_columns})


def _advance_pin(db: sa.Connection, attempt: Attempt, pin: TableSnapshot) -> TableSnapshot:
    """Moves a pin past any commit in it that the run has superseded since."""
    parameters = {"run": attempt.run.number, "uuid": pin.table_uuid}
    if not db.execute(_ANY_INVALIDATED_RUN_COMMIT, parameters).first():
        return pin
    commits = [(row.step, to_commit_record(row)) for row in db.execute(_RUN_COMMITS, parameters)]
    later_ids = {
        record.snapshot_id for _, record in commits if record.snapshot.position > pin.position
    }
    rerun_steps = {
        step_id
        for step_id, record in commits
        if record.snapshot_id not in later_ids and record.invalidated_by in later_ids
    }
    # A step that read its own commit would apply its change twice.
    has_written_from_pin = any(
        step_id == attempt.step_id and record.summary.reads.get(pin.table) == pin.snapshot_id
        for step_id, record in commits
    )
    if not rerun_steps or has_written_from_pin:
        return pin
    newest = max(
        (
            record.snapshot
            for step_id, record in commits
            if step_id in rerun_steps and record.state is not CommitState.PENDING
        ),
        key=lambda snapshot: snapshot.position,
    )
    newest = replace(newest, table=pin.table, dataset=pin.dataset)
    db.execute(_UPDATE_PIN.values(pinned=NOW, **_to_columns(newest)), _get_key(attempt, pin))
    return newest


def _get_key(attempt: Attempt, pin: TableSnapshot) -> dict[str, str]:
    return {"step_id": attempt.step_id, "table": pin.table, "name": pin.dataset}


def _to_columns(snapshot: TableSnapshot) -> dict[str, object]:
    return {
        "snapshot": snapshot.snapshot_id,
        "table_uuid": snapshot.table_uuid,
        "schema_id": snapshot.schema_id,
        "sequence": snapshot.sequence,
        "timestamp_ms": snapshot.timestamp_ms,
    }


def _to_snapshot(row: sa.Row[Any]) -> TableSnapshot:
    details = row.table_uuid, row.schema_id, row.sequence, row.timestamp_ms
    return TableSnapshot(row.location, row.snapshot, row.dataset, *details)
