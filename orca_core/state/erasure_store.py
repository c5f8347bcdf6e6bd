"""Removes erased values from the file paths in commit records, and from recorded reads."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from orca_core.model.commits import CommitState
from orca_core.model.provenance import RecordedRead
from orca_core.model.row_set import RowSet
from orca_core.model.snapshots import ReadCoverage
from orca_core.model.summary import get_property_key
from orca_core.state import pin_store
from orca_core.state.database import State
from orca_core.state.provenance_store import read_provenance
from orca_core.state.schema import reads, writes

_PATH_LISTS = ("files", "removed", "added_deletes", "removed_deletes")


def redact_recorded_paths(
    state: State, table_uuid: str, retained_ids: Collection[int], redact: Callable[[str], str]
) -> bool:
    """Applies `redact` to the paths of a table's expired commits. Returns whether any changed."""
    is_resolved = writes.c.table_uuid == table_uuid, writes.c.state != CommitState.PENDING
    query = sa.select(writes.c.snapshot, writes.c.detail).where(*is_resolved)
    details = {
        row.snapshot: detail
        for row in state.read(lambda db: db.execute(query).all())
        if row.snapshot not in retained_ids
        and (detail := _redact_detail(row.detail, redact)) != row.detail
    }
    if not details:
        return False

    def update_details(db: sa.Connection) -> None:
        for snapshot_id, detail in details.items():
            update = writes.update().where(*is_resolved, writes.c.snapshot == snapshot_id)
            db.execute(update.values(detail=detail))

    state.write(update_details, durable=True)
    return True


def find_filtered_reads(state: State, dataset: str) -> list[RecordedRead]:
    return read_provenance(state, lambda store: store.find_filtered_reads(dataset))


def remove_read_filters(state: State, widened_rows: Mapping[RecordedRead, RowSet]) -> None:
    """Replaces each read by one of the given rows that has no filter."""

    def replace_reads(db: sa.Connection, batch: Sequence[RecordedRead]) -> None:
        for read in batch:
            # The row's id is a digest of the filter, so the row can't be updated in place.
            db.execute(
                reads.delete().where(
                    reads.c.attempt == read.attempt_id,
                    reads.c.location == read.snapshot.table,
                    reads.c.snapshot == read.snapshot.snapshot_id,
                    reads.c.filter == read.encoded_filter,
                )
            )
        for read in batch:
            keys = None if read.keys is None else tuple(read.keys)
            key_rows = {key: RowSet.loads(rows) for key, rows in read.key_rows.items()}
            coverage = ReadCoverage(widened_rows[read], keys, "", key_rows, read.snapshot_range)
            pin_store.add_read(db, read.attempt_id, read.snapshot, coverage)
        _remove_summary_read_rows(db, batch[0].attempt_id)

    reads_by_attempt = defaultdict(list)
    for read in widened_rows:
        reads_by_attempt[read.attempt_id].append(read)
    for attempt_reads in reads_by_attempt.values():
        state.write(partial(replace_reads, batch=attempt_reads))


def remove_old_pages(state: State) -> None:
    """SQLite keeps overwritten values in free pages and in its log."""

    def vacuum_database(db: sa.Connection) -> None:
        db.exec_driver_sql("VACUUM")
        db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()

    if state.is_embedded:
        # Neither statement can run in a write transaction.
        state.read(vacuum_database)


def _remove_summary_read_rows(db: sa.Connection, attempt_id: str) -> None:
    """The records' copy of the attempt's read coverage is redundant with `reads`."""
    query = sa.select(writes.c.table_uuid, writes.c.snapshot, writes.c.detail)
    for row in db.execute(query.where(writes.c.attempt == attempt_id)).all():
        if row.detail["summary"].pop(get_property_key("read_rows"), None):
            is_record = writes.c.table_uuid == row.table_uuid, writes.c.snapshot == row.snapshot
            db.execute(writes.update().where(*is_record).values(detail=row.detail))


def _redact_detail(detail: dict[str, Any], redact: Callable[[str], str]) -> dict[str, Any]:
    lists = {name: list(map(redact, detail[name])) for name in _PATH_LISTS if detail.get(name)}
    source_keys = {redact(path): keys for path, keys in detail["carried"].items()}
    return {**detail, **lists, "carried": source_keys}
