"""Validates that the rows which a step read from a table are unchanged when it writes there."""

from collections.abc import Collection

from pyiceberg.table.snapshots import Snapshot

from orca_core.commit.history import CommitHistory
from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.partial_commits import get_base_snapshot_id
from orca_core.commit.planning import PlanningContext
from orca_core.commit.prior_commits import PriorCommits, find_step_commits
from orca_core.commit.snapshot_comparison import have_rows_changed
from orca_core.errors import CannotSupersede, ConcurrentWrite, RerunMismatch
from orca_core.iceberg.nessie import add_hidden_ancestors
from orca_core.iceberg.snapshot_log import find_snapshot, is_compaction
from orca_core.model.commits import CommitRecord
from orca_core.model.row_set import RowSet
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, TableSnapshot


def validate_isolation(
    operation: InputOperation, context: PlanningContext, prior: PriorCommits
) -> CommitRecord | None:
    """Raises if another commit since the pin changed rows that the step read or overwrites.

    Returns the prior commit to keep instead, if `on_rerun="skip"` resolves the conflict.
    """
    session, history = context.session, context.history
    reads = []
    if pin := session.get_read(context.config.location, history.dataset):
        reads.append((pin, session.read_rows[pin.table]))
    if session.transaction and (staged := session.transaction.staged_reads.get(history.name)):
        reads.append((staged.base, staged.rows))
    for pin, rows in reads:
        is_current = pin.snapshot_id == history.table.metadata.current_snapshot_id
        if not is_current and (record := _validate_read(operation, context, prior, pin, rows)):
            return record
    return None


def _validate_read(
    operation: InputOperation,
    context: PlanningContext,
    prior: PriorCommits,
    pin: TableSnapshot,
    read_rows: RowSet,
) -> CommitRecord | None:
    session, history = context.session, context.history
    identity, on_rerun = session.identity, operation.on_rerun
    if (table := add_hidden_ancestors(history.table, pin)) is not history.table:
        history = CommitHistory(table, history.dataset, history.commit_log, identity)
    own_ids = session.get_commit_ids()
    # With on_rerun="append", a step builds on its acknowledged commits, so it has to read them.
    excluded_ids = own_ids | {
        record.snapshot_id
        for record in find_step_commits(session, history)
        if not identity.started_before(record.summary)
        and not (on_rerun == "append" and record.is_acknowledged and record in prior.commits)
    }
    excluded_ids |= {record.snapshot_id for record in prior.partial_commits}
    rows = RowSet.union([read_rows, operation.get_overwritten_rows(context)])
    conflict = find_conflicting_snapshot(history, pin, rows, excluded_ids)
    if conflict is None:
        return None
    # An attempt that was taken over must not release its successor's pin.
    session.recorder.fence()
    cause = (
        f"{identity} read {history.name} at snapshot {pin.snapshot_id}, but "
        f"{_format_snapshot(history, conflict)} has changed those rows since"
    )
    if prior.partial_commits and pin.snapshot_id == get_base_snapshot_id(prior.partial_commits):
        raise CannotSupersede(
            f"{cause}, so {prior.partial_commits[0]}, whose transaction never committed its "
            "checkpoint, can't be reverted. Nothing was written. Run a full refresh."
        )
    applied = [
        record
        for record in prior.commits
        if record.snapshot_id in excluded_ids
        and (record.operation_type.is_ordered or on_rerun == "replace")
        and record.rows & rows
    ]
    if applied and on_rerun != "append":
        commit_number = session.commit_counts[context.config.location]
        counterparts = [r for r in applied if r.summary.commit_number == commit_number]
        if on_rerun == "skip" and counterparts and not context.requires_snapshot:
            return counterparts[-1]
        raise RerunMismatch(
            f"{cause}. Its prior {applied[-1]} has other rows than this write, and can no longer "
            'be replaced. Nothing was written. Set on_rerun to "skip" to keep that commit, or '
            'to "append" to apply the step again to the current table.'
        )
    if pin in session.reads:
        session.release_pin(pin)
    raise ConcurrentWrite(
        f"{cause}. Nothing was written. Run the step again: it will read the current table."
    )


def find_conflicting_snapshot(
    history: CommitHistory, pin: TableSnapshot, rows: RowSet, excluded_ids: Collection[int]
) -> int | None:
    """Returns a snapshot after `pin` that changed any of `rows`, apart from the excluded ones."""
    head_id = history.table.metadata.current_snapshot_id or EMPTY_SNAPSHOT_ID
    if pin.table_uuid not in ("", history.table_uuid):
        return head_id
    # The newest snapshot of a series of other writers' commits, and the newest that is suspect.
    end: Snapshot | None = None
    suspect_id = None
    for snapshot in history.ancestors.values():
        is_pin = snapshot.snapshot_id == pin.snapshot_id
        if is_pin or snapshot.snapshot_id in excluded_ids:
            if suspect_id is not None and have_rows_changed(history.config, snapshot, end, rows):
                return suspect_id
            if is_pin:
                return None
            end = suspect_id = None
            continue
        end = end or snapshot
        if suspect_id is None and _may_change_rows(history, snapshot, rows):
            suspect_id = snapshot.snapshot_id
    # The table was empty at the pin, or a rollback or expiry has cut the pin from the ancestry.
    start = find_snapshot(history.table, pin.snapshot_id)
    if start is None and pin.snapshot_id != EMPTY_SNAPSHOT_ID:
        return head_id
    if end is None and history.ancestors:
        oldest = next(reversed(history.ancestors.values()))
        record = history.find_commits([oldest.snapshot_id]).get(oldest.snapshot_id)
        is_first = start is None and record is not None and record.parent_id is None
        return None if is_first else head_id
    return (suspect_id or head_id) if have_rows_changed(history.config, start, end, rows) else None


def _may_change_rows(history: CommitHistory, snapshot: Snapshot, rows: RowSet) -> bool:
    if is_compaction(snapshot):
        return False
    record = history.parse_commit(snapshot)
    return record is None or bool(record.summary.invalidates or record.rows & rows)


def _format_snapshot(history: CommitHistory, snapshot_id: int) -> str:
    snapshot = history.ancestors.get(snapshot_id)
    return str((snapshot and history.parse_commit(snapshot)) or f"snapshot {snapshot_id}")
