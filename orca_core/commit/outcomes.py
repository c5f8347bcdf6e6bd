"""Builds and logs the `Outcome` of a write."""

from collections.abc import Sequence
from dataclasses import replace

from pyiceberg.table import Table

from orca_core.commit.checkpoints import get_value_names
from orca_core.commit.planning import NothingToCommitError, TableWrite
from orca_core.commit.prepared_commit import PreparedCommit
from orca_core.commit.session import CommitSession
from orca_core.iceberg.snapshot_log import (
    find_snapshot,
    get_summary_properties,
    is_compaction,
    parse_commit,
)
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.checkpoint import decode_checkpoint
from orca_core.model.commits import CommitRecord, Outcome, OutcomeStatus
from orca_core.model.row_set import ALL_ROWS, RowSet
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID

_FILE_COUNTERS = ("added-data-files", "deleted-data-files", "added-delete-files")


def build_outcome(
    write: TableWrite, table: Table, records: Sequence[CommitRecord], commit: PreparedCommit | None
) -> Outcome:
    """`commit` is None if `records` were recognised without a snapshot."""
    record, summary = records[-1], records[-1].summary
    status = commit.status if commit else "recognised"
    outcome = replace(
        _describe_table(status, table, record.snapshot_id, record.rows, summary.keys),
        rows=sum(record.row_count for record in records),
        note=commit.note if commit else "",
        checkpoint=_get_checkpoint(write, summary.keys),
    )
    if status != "made" or summary.is_unchanged:
        return outcome
    is_merge = summary.updated_row_count is not None and not record.operation_type.replaces_scope
    return replace(
        outcome,
        rows_inserted=record.row_count - (summary.updated_row_count or 0) * is_merge,
        rows_updated=(summary.updated_row_count or 0) * is_merge,
        rows_deleted=summary.deleted_row_count or summary.replaced_row_count or 0,
    )


def build_skipped_outcome(
    write: TableWrite, table: Table | None, reason: NothingToCommitError, keys: Sequence[str]
) -> Outcome:
    if table is None:
        return Outcome(
            "skipped", EMPTY_SNAPSHOT_ID, note=str(reason), data_version=str(EMPTY_SNAPSHOT_ID)
        )
    snapshot_id = table.metadata.current_snapshot_id or EMPTY_SNAPSHOT_ID
    outcome = _describe_table("skipped", table, snapshot_id, ALL_ROWS, keys)
    checkpoint = None if reason.winning_commits else _get_checkpoint(write, keys)
    is_superseded = bool(reason.winning_commits)
    return replace(outcome, note=str(reason), checkpoint=checkpoint, is_superseded=is_superseded)


def log_outcome(session: CommitSession, handle: TableHandle, outcome: Outcome) -> None:
    logger = session.logger
    rows = f"{outcome.rows} row{'' if outcome.rows == 1 else 's'}"
    description = f"{rows} to {handle} as snapshot {outcome.snapshot_id}."
    if outcome.status == "skipped":
        logger.log_message(f"Nothing was written to {handle}. {outcome.note}")
    elif outcome.status == "recognised":
        logger.log_message(
            f"Nothing was added to {handle}: an earlier attempt had committed {rows} as snapshot "
            f"{outcome.snapshot_id}."
        )
    elif outcome.note:
        logger.log_message(f"Committed {description} {outcome.note}")
    else:
        logger.log_to_file(f"Committed {description}")
        session.hooks.log_commit(f"Committed {description}")


def _get_checkpoint(write: TableWrite, keys: Sequence[str]) -> object:
    return decode_checkpoint(write.checkpoints.get(get_value_names(keys)[0]))


def _describe_table(
    status: OutcomeStatus, table: Table, snapshot_id: int, rows: RowSet, keys: Sequence[str]
) -> Outcome:
    snapshot = find_snapshot(table, snapshot_id)
    counters = get_summary_properties(snapshot) if snapshot else {}
    row_count = None
    # Equality deletes don't say how many rows they delete.
    if "total-records" in counters and counters.get("total-equality-deletes", "0") == "0":
        row_count = int(counters["total-records"]) - int(counters.get("total-position-deletes", 0))
    return Outcome(
        status,
        snapshot_id,
        location=table.location(),
        columns=tuple((field.name, str(field.field_type)) for field in table.schema().fields),
        table_rows=row_count,
        data_version=str(_find_last_change(table, snapshot_id, rows or ALL_ROWS, keys)),
    )


def _find_last_change(table: Table, snapshot_id: int, rows: RowSet, keys: Sequence[str]) -> int:
    """Returns the newest snapshot up to `snapshot_id` that changed `rows`, or else the oldest."""
    for snapshot in reversed(table.metadata.snapshots):
        if snapshot.snapshot_id != snapshot_id:
            continue
        counters = get_summary_properties(snapshot)
        if not is_compaction(snapshot) and any(name in counters for name in _FILE_COUNTERS):
            record = parse_commit(table, "", snapshot)
            if record is None or (
                record.rows & rows
                and not (
                    rows == ALL_ROWS and keys and record.keys and set(keys).isdisjoint(record.keys)
                )
            ):
                break
        if snapshot.parent_snapshot_id is None:
            break
        snapshot_id = snapshot.parent_snapshot_id
    return snapshot_id
