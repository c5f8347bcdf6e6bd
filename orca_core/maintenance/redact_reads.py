"""Erases the literals of read filters from the state database, and keeps lineage conservative."""

import re

from pyiceberg.schema import index_name_by_id
from pyiceberg.table import Table

from orca_core.maintenance.maintained_table import MaintainedTable
from orca_core.model.provenance import RecordedRead
from orca_core.model.read_filter import format_filter
from orca_core.model.row_set import RowSet
from orca_core.state import erasure_store


def redact_read_filters(target: MaintainedTable) -> bool:
    """Widens the filtered reads whose pin has been expired. Returns whether there were any."""
    state = target.resources.state
    # The reads are listed first, so that the table has every pin that hasn't been expired.
    reads = erasure_store.find_filtered_reads(state, target.dataset)
    if not reads:
        return False
    table = target.load_table()
    retained_ids = {snapshot.snapshot_id for snapshot in table.snapshots()}
    columns = _list_column_words(table)
    widened_rows = {
        read: _widen_rows(read, columns if read.snapshot.table_uuid == target.table_uuid else [])
        for read in reads
        if read.snapshot.snapshot_id not in retained_ids
    }
    erasure_store.remove_read_filters(state, widened_rows)
    return bool(widened_rows)


def _list_column_words(table: Table) -> list[tuple[str, set[str]]]:
    """Returns each field id with the words of each name that the field has had."""
    return [
        (str(field_id), _split_words(name))
        for schema in table.metadata.schemas
        for field_id, name in index_name_by_id(schema).items()
    ]


def _widen_rows(read: RecordedRead, columns: list[tuple[str, set[str]]]) -> RowSet:
    """Keeps only the bounds of the partition keys, on the columns that the filter doesn't name."""
    filter_words = _split_words(format_filter(read.encoded_filter))
    key_field_ids = {field_id for field_id, _ in columns if read.keys is not None} - {
        field_id for field_id, words in columns if words <= filter_words
    }
    return read.rows.remove_bounds(key_field_ids)


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
