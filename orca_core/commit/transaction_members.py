"""Keeps a step that reads several tables from pinning half of a transaction."""

from collections.abc import Collection

from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from orca_core.commit.history import CommitHistory
from orca_core.commit.partial_commits import completes_transaction, is_incomplete
from orca_core.commit.session import CommitSession
from orca_core.errors import ConcurrentWrite
from orca_core.iceberg import catalog_client
from orca_core.iceberg.snapshot_log import (
    build_table_snapshot,
    get_ancestors,
    get_position,
    get_summary_properties,
    parse_commit,
)
from orca_core.model.commits import CommitRecord
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, TableSnapshot
from orca_core.model.summary import TransactionMember, get_property_key

_BEFORE_ANY_SNAPSHOT = -(2**63)


def build_member(history: CommitHistory) -> TransactionMember:
    head = history.current.snapshot
    position = build_table_snapshot(history.table, "", head).position if head else None
    return TransactionMember(
        history.dataset, history.table_uuid, _BEFORE_ANY_SNAPSHOT if position is None else position
    )


def find_consistent_snapshot(
    session: CommitSession, table: Table, dataset: str, other_reads: Collection[str]
) -> int | None:
    """Returns the snapshot before the oldest transaction that the step's other reads lack.

    Returns None if there is none, so that the current snapshot can be pinned.
    """
    key, unresolved = get_property_key("transaction_members"), set(other_reads)
    snapshot_id, conflicting_pins, included_pins = None, [], list[TableSnapshot]()
    undone_ids = set[int]()
    for snapshot in get_ancestors(table).values() if unresolved else ():
        if key not in get_summary_properties(snapshot) or snapshot.snapshot_id in undone_ids:
            continue
        record = parse_commit(table, dataset, snapshot)
        if record is None or snapshot.snapshot_id in session.get_commit_ids():
            continue
        for member in record.summary.transaction_members:
            if member.dataset not in unresolved:
                continue
            pin = session.get_pin(member.dataset, member.dataset)
            is_included = _is_included(member, pin, record, table.catalog)
            if is_included and record.summary.undoes and record.summary.is_non_atomic:
                # An undo restores the partial commit that its run had reverted.
                undone_ids.update(record.summary.undoes)
            elif is_included:
                # Older transactions with that table are included too.
                unresolved.discard(member.dataset)
                included_pins += [pin] if pin else []
            else:
                snapshot_id = snapshot.parent_snapshot_id or EMPTY_SNAPSHOT_ID
                conflicting_pins = list(included_pins)
        if not unresolved:
            break
    if conflicting_pins:
        for other in other_reads:
            if pin := session.get_pin(other, other):
                session.release_pin(pin)
        raise ConcurrentWrite(
            f"{session.identity} can't read {dataset} at a snapshot that is consistent with its "
            "other inputs, because transactions changed them between its reads. Run it again."
        )
    return snapshot_id


def _is_included(
    member: TransactionMember, pin: TableSnapshot | None, record: CommitRecord, catalog: Catalog
) -> bool:
    """Returns whether the member's pin, or else its current snapshot, has the transaction."""
    if pin and pin.table_uuid not in ("", member.table_uuid):
        return True
    if pin and (pin.snapshot_id == EMPTY_SNAPSHOT_ID or pin.position <= member.parent_position):
        return False
    if not record.summary.is_non_atomic:
        return True
    # Its commit may still be missing. A later transaction of the same step also completes it.
    if (table := catalog_client.load_table(catalog, member.dataset)) is None:
        return False
    snapshot, undone_ids = None, set[int]()
    for snapshot in get_ancestors(table).values():
        if (position := get_position(snapshot)) <= member.parent_position:
            return False
        commit = parse_commit(table, "", snapshot)
        is_visible = pin is None or position <= pin.position
        if commit is None or not is_visible or snapshot.snapshot_id in undone_ids:
            continue
        undone_ids.update(commit.summary.undoes)
        if completes_transaction(commit.summary, member.dataset, record.summary):
            return True
    if record.summary.pending_checkpoint[:1] == (member.dataset,) and is_incomplete(
        record.summary, table
    ):
        return False
    # Expiry may have removed the evidence, which it doesn't do to the commits of unfinished runs.
    return snapshot is not None and _has_expired_ancestors(snapshot, member.parent_position)


def _has_expired_ancestors(oldest: Snapshot, after_position: int) -> bool:
    """Without sequence numbers, as in format version 1, any parent may follow that position."""
    if oldest.sequence_number:
        return oldest.sequence_number > max(after_position, 0) + 1
    return after_position != _BEFORE_ANY_SNAPSHOT or oldest.parent_snapshot_id is not None
