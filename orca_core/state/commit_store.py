"""Intents and commits in SQL."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from orca_core.errors import InvalidOption
from orca_core.model import range_index
from orca_core.model.commits import Acknowledgement, CommitRecord, CommitState, WriterStatus
from orca_core.model.identity import AttemptIdentity, compute_digest
from orca_core.model.operation_type import OperationType
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, TableSnapshot
from orca_core.model.summary import CommitSummary, encode_list
from orca_core.state.batching import defer_statement
from orca_core.state.database import NOW, insert_if_absent
from orca_core.state.lease_store import IS_FRESH
from orca_core.state.schema import (
    attempts,
    commits,
    leases,
    rollbacks,
    skipped_writes,
    snapshots,
    writes,
)

_ROW_COUNT_KEY = "added-records"
_MAX_PARAMETERS = 5000

_OF_TABLE = writes.c.table_uuid == sa.bindparam("uuid")
_THIS_COMMIT = _OF_TABLE & (writes.c.snapshot == sa.bindparam("id"))
_IS_PENDING = writes.c.state == CommitState.PENDING.value
_parent, _later = writes.alias("parent"), writes.alias("later")
_ROLLBACK_POSITION = sa.select(_parent.c.position).where(
    _parent.c.table_uuid == sa.bindparam("uuid"),
    _parent.c.snapshot == sa.bindparam("parent"),
    sa.exists().where(
        _later.c.table_uuid == _parent.c.table_uuid,
        _later.c.position > _parent.c.position,
        _later.c.state == CommitState.COMMITTED.value,
    ),
)
_INSERT_INTENT = insert_if_absent(writes).values(
    intended=NOW, rewinds_to=_ROLLBACK_POSITION.scalar_subquery()
)
_UPDATE = writes.update().where(_THIS_COMMIT)
_ABORT = defer_statement(_UPDATE.where(_IS_PENDING).values(state=CommitState.ABORTED.value))
# Version 1 has no sequence numbers, so after a rollback an intent that looked aborted can commit.
_MARK_COMMITTED = defer_statement(
    _UPDATE.where(
        writes.c.state != CommitState.SETTLED.value, writes.c.state != CommitState.COMMITTED.value
    ).values(state=CommitState.COMMITTED.value)
)
_ABORT_IF_BASE_IS_STALE = _ABORT.where(
    sa.exists().where(
        _later.c.table_uuid == writes.c.table_uuid,
        _later.c.position >= writes.c.position,
        _later.c.state == CommitState.COMMITTED.value,
    )
)
_LOCK_PENDING = (
    sa.select(writes.c.snapshot).where(_THIS_COMMIT, _IS_PENDING).with_for_update(skip_locked=True)
)


def _has_acknowledgement(*values: Acknowledgement) -> sa.ColumnElement[bool]:
    return sa.or_(*(writes.c.acknowledgement == value.value for value in values))


_REVOKE = _UPDATE.where(
    _has_acknowledgement(Acknowledgement.PENDING, Acknowledgement.REVOKED)
).values(acknowledgement=Acknowledgement.REVOKED.value)
_ACKNOWLEDGE = _UPDATE.where(~_has_acknowledgement(Acknowledgement.REVOKED)).values(
    acknowledgement=sa.case(
        (_has_acknowledgement(Acknowledgement.PENDING), Acknowledgement.ACKNOWLEDGED.value),
        else_=writes.c.acknowledgement,
    )
)
_COMPLETE = defer_statement(writes.update().values(acknowledgement=Acknowledgement.COMPLETED.value))
_COMPLETE_STEP = _COMPLETE.where(
    _has_acknowledgement(Acknowledgement.ACKNOWLEDGED),
    writes.c.attempt.in_(
        sa.select(attempts.c.id).where(
            attempts.c.step == sa.bindparam("step"), attempts.c.number <= sa.bindparam("number")
        )
    ),
)
_COMPLETE_COMMIT = _COMPLETE.where(_THIS_COMMIT, ~_has_acknowledgement(Acknowledgement.REVOKED))
_SELECT_WRITER = sa.select(writes.c.attempt).where(_THIS_COMMIT)
_SELECT_WRITER_STATUS = (
    sa.select(attempts.c.outcome, IS_FRESH, leases.c.heartbeat, attempts.c.external_id)
    .join_from(writes, attempts, attempts.c.id == writes.c.attempt)
    .outerjoin(leases, leases.c.id == attempts.c.lease)
    .where(_THIS_COMMIT)
)
_INSERT_COMMIT = insert_if_absent(commits)
_INSERT_SKIPPED_WRITE = insert_if_absent(skipped_writes)
_INSERT_SNAPSHOT = insert_if_absent(snapshots).values(
    expired=False,
    timestamp_ms=sa.func.coalesce(
        sa.bindparam("committed_at_ms", type_=sa.BigInteger), sa.cast(NOW * 1000, sa.BigInteger)
    ),
)

_SELECT_ALL = sa.select(writes).where(_OF_TABLE, writes.c.state != CommitState.ABORTED.value)
_IN_RUN_GROUP = _SELECT_ALL.where(writes.c.family == sa.bindparam("run_group"))
_INCOMPLETE_APPENDS = _SELECT_ALL.where(
    writes.c.acknowledgement.in_(
        sa.literal(value.value)
        for value in (
            Acknowledgement.PENDING,
            Acknowledgement.REVOKED,
            Acknowledgement.ACKNOWLEDGED,
        )
    ),
    # Concatenation keeps the planner from searching all of the table's appends.
    writes.c.kind + "" == OperationType.APPEND.value,
    writes.c.family != sa.bindparam("run_group"),
    writes.c.retired_by.is_(None),
)
_RELATED_TO_ANY_KEY = [
    _SELECT_ALL.where(_IS_PENDING),
    *(
        _SELECT_ALL.where(
            writes.c.kind == operation_type.value, writes.c.started >= sa.bindparam("started")
        )
        for operation_type in OperationType
        if operation_type.is_ordered
    ),
]
_RELATED = sa.union_all(_IN_RUN_GROUP, _INCOMPLETE_APPENDS, *_RELATED_TO_ANY_KEY)
_RELATED_TO_ONE_KEY = sa.union_all(
    *(
        query.where(writes.c.key_id == key_id)
        for query in (_IN_RUN_GROUP, _INCOMPLETE_APPENDS)
        for key_id in (sa.literal(""), sa.bindparam("key_id", type_=sa.Text))
    ),
    *_RELATED_TO_ANY_KEY,
)


def record_intent(db: sa.Connection, attempt_id: str, record: CommitRecord) -> None:
    snapshot, summary = record.snapshot, record.summary
    detail = {
        "location": snapshot.table,
        "sequence": snapshot.sequence,
        "timestamp_ms": snapshot.timestamp_ms,
        "parent": record.parent_id,
        "summary": {**summary.to_properties(), _ROW_COUNT_KEY: str(record.row_count)},
        "files": record.output_paths,
        "removed": record.removed_paths,
        "added_deletes": record.added_delete_paths,
        "removed_deletes": record.removed_delete_paths,
        "carried": record.source_keys_by_file,
        "key_rows": record.key_rows,
    }
    row = {
        "table_uuid": snapshot.table_uuid,
        "snapshot": snapshot.snapshot_id,
        "dataset": snapshot.dataset,
        "attempt": attempt_id,
        "family": summary.run_group_id,
        "key_id": compute_key_id(summary.keys),
        "kind": summary.operation_type.value,
        "started": summary.started_at_us,
        "state": CommitState.PENDING.value,
        "position": snapshot.position,
        "cell": range_index.compute_index_key(summary.rows),
        "detail": detail,
        "acknowledgement": record.acknowledgement.value,
    }
    db.execute(_INSERT_INTENT, {**row, "uuid": snapshot.table_uuid, "parent": record.parent_id})


def mark_committed(db: sa.Connection, record: CommitRecord, attempt_id: str | None = None) -> None:
    """Records an intent as a commit of the attempt that requested it, which may have died.

    It also becomes a commit of `attempt_id`, which has made or recognised it.
    """
    key = _get_key(record)
    writer_id = db.scalar(_SELECT_WRITER, key)
    if writer_id is None and attempt_id:
        # The database was restored from an older copy.
        record_intent(db, attempt_id, record)
    db.execute(_MARK_COMMITTED, key)
    for committer_id in dict.fromkeys(filter(None, [writer_id, attempt_id])):
        add_commit(db, committer_id, record.snapshot)
    for snapshot_id in record.summary.invalidates:
        db.execute(_UPDATE, {**key, "id": snapshot_id, "retired_by": record.snapshot_id})


def resolve_intents(
    db: sa.Connection, committed: Collection[CommitRecord], aborted: Collection[CommitRecord]
) -> None:
    """Many writers see the same intents at once, so each skips those that another has locked."""
    for records, resolve_intent in ((committed, mark_committed), (aborted, abort_intent)):
        for record in records:
            if db.scalar(_LOCK_PENDING, _get_key(record)) is not None:
                resolve_intent(db, record)


def abort_intent(db: sa.Connection, record: CommitRecord) -> None:
    db.execute(_ABORT, _get_key(record))


def abort_if_base_is_stale(db: sa.Connection, record: CommitRecord) -> None:
    """For an unsent intent. The snapshots that would show its conflict may have expired."""
    db.execute(_ABORT_IF_BASE_IS_STALE, _get_key(record))


def revoke_commit(db: sa.Connection, record: CommitRecord) -> bool:
    """Returns False if the commit has been acknowledged."""
    return db.execute(_REVOKE, _get_key(record)).rowcount == 1


def acknowledge_commit(db: sa.Connection, record: CommitRecord) -> bool:
    """Returns False if the commit has been revoked."""
    return db.execute(_ACKNOWLEDGE, _get_key(record)).rowcount == 1


def complete_commits(
    db: sa.Connection, step_id: str, attempt_number: int, others: Collection[TableSnapshot]
) -> None:
    """Records an attempt's success, for the step's commits so far and `others` of earlier runs."""
    db.execute(_COMPLETE_STEP, {"step": step_id, "number": attempt_number})
    for snapshot in others:
        db.execute(_COMPLETE_COMMIT, {"uuid": snapshot.table_uuid, "id": snapshot.snapshot_id})


def settle_commit(db: sa.Connection, dataset: str, snapshot_id: int, is_committed: bool) -> None:
    """Records the user's answer to `CannotTell`. A table outside the warehouse has dataset ""."""
    row = db.execute(
        sa.select(writes).where(writes.c.dataset == dataset, writes.c.snapshot == snapshot_id)
    ).first()
    if row is None:
        raise InvalidOption(
            f"Orca never wrote snapshot {snapshot_id} of {dataset}. Copy both from the error."
        )
    record = to_commit_record(row)
    if is_committed:
        mark_committed(db, record)
    state = CommitState.SETTLED if is_committed else CommitState.ABORTED
    db.execute(_UPDATE, {**_get_key(record), "state": state.value})


def add_commit(db: sa.Connection, attempt_id: str, snapshot: TableSnapshot) -> None:
    add_snapshot(db, snapshot)
    row = {"location": snapshot.table, "dataset": snapshot.dataset, "attempt": attempt_id}
    db.execute(_INSERT_COMMIT, {**row, "snapshot": snapshot.snapshot_id})


def add_snapshot(db: sa.Connection, snapshot: TableSnapshot) -> None:
    if snapshot.dataset and snapshot.snapshot_id != EMPTY_SNAPSHOT_ID:
        row = {
            "dataset": snapshot.dataset,
            "snapshot": snapshot.snapshot_id,
            "table_uuid": snapshot.table_uuid,
            "sequence": snapshot.sequence,
            "committed_at_ms": snapshot.timestamp_ms,
        }
        db.execute(_INSERT_SNAPSHOT, row)
        add_rollbacks(db, snapshot)


def add_rollbacks(db: sa.Connection, snapshot: TableSnapshot) -> None:
    """Records the ancestry gaps that contain a recorded commit."""
    for position, parent_position in snapshot.ancestry_gaps:
        query = sa.select(writes.c.snapshot).where(
            writes.c.table_uuid == snapshot.table_uuid,
            writes.c.position.between(parent_position + 1, position - 1),
        )
        if db.execute(query.limit(1)).first():
            row = {"position": position, "parent_position": parent_position}
            db.execute(insert_if_absent(rollbacks), {"table_uuid": snapshot.table_uuid, **row})


def add_skipped_write(
    db: sa.Connection, attempt_id: str, winners: Collection[CommitRecord], keys: Sequence[str]
) -> None:
    rows = [
        {
            "table_uuid": winner.snapshot.table_uuid,
            "winning_snapshot": winner.snapshot_id,
            "attempt": attempt_id,
            "dataset": winner.snapshot.dataset,
            "partitions": encode_list([key for key in keys if key in winner.summary.keys] or keys),
        }
        for winner in winners
    ]
    db.execute(_INSERT_SKIPPED_WRITE, rows)


def find_related_commits(
    db: sa.Connection, table_uuid: str, identity: AttemptIdentity
) -> list[CommitRecord]:
    """Returns the records that can affect an attempt's next write.

    They are its run group's commits and incomplete steps' appends, where those may have its keys;
    the replaces and upserts of steps that started later; and pending intents.
    """
    key_id = compute_key_id(identity.keys)
    parameters = {
        "uuid": table_uuid,
        "run_group": identity.run_group,
        "key_id": key_id,
        "started": identity.started_at_us,
    }
    rows = db.execute(_RELATED_TO_ONE_KEY if key_id else _RELATED, parameters)
    return [to_commit_record(row) for row in {row.snapshot: row for row in rows}.values()]


def find_commits(
    db: sa.Connection, table_uuid: str, snapshot_ids: Collection[int]
) -> list[CommitRecord]:
    query = _SELECT_ALL
    if len(snapshot_ids) <= _MAX_PARAMETERS:
        query = query.where(writes.c.snapshot.in_(snapshot_ids))
    rows = db.execute(query, {"uuid": table_uuid})
    return [to_commit_record(row) for row in rows if row.snapshot in snapshot_ids]


def find_compactions(db: sa.Connection, table_uuid: str) -> list[CommitRecord]:
    query = _SELECT_ALL.where(writes.c.kind == OperationType.COMPACT.value)
    rows = db.execute(query.order_by(writes.c.intended.desc()), {"uuid": table_uuid})
    return [to_commit_record(row) for row in rows]


def get_writer_status(db: sa.Connection, record: CommitRecord) -> WriterStatus | None:
    if (row := db.execute(_SELECT_WRITER_STATUS, _get_key(record)).first()) is None:
        return None
    outcome, is_fresh, heartbeat, external_id = row
    return WriterStatus(outcome == "running" and bool(is_fresh), heartbeat, external_id)


def to_commit_record(row: sa.Row[Any]) -> CommitRecord:
    detail = row.detail
    snapshot = TableSnapshot(
        detail["location"],
        row.snapshot,
        row.dataset,
        row.table_uuid,
        sequence=detail["sequence"],
        timestamp_ms=detail["timestamp_ms"],
    )
    summary = CommitSummary.parse_properties(detail["summary"])
    assert summary is not None
    return CommitRecord(
        snapshot=snapshot,
        parent_id=detail["parent"],
        summary=summary,
        row_count=int(detail["summary"].get(_ROW_COUNT_KEY, 0)),
        output_paths=None if detail["files"] is None else tuple(detail["files"]),
        removed_paths=tuple(detail["removed"]),
        added_delete_paths=tuple(detail.get("added_deletes", ())),
        removed_delete_paths=tuple(detail.get("removed_deletes", ())),
        source_keys_by_file=detail["carried"],
        key_rows=detail["key_rows"],
        state=CommitState(row.state),
        invalidated_by=row.retired_by,
        acknowledgement=Acknowledgement(row.acknowledgement),
    )


def compute_key_id(keys: Sequence[str]) -> str:
    return compute_digest(keys[0]) if len(keys) == 1 else ""


def _get_key(record: CommitRecord) -> dict[str, object]:
    return {"uuid": record.snapshot.table_uuid, "id": record.snapshot_id}
