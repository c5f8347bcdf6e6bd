"""Compares the rows of two snapshots."""

from pyiceberg.table.snapshots import Snapshot

from orca_core.iceberg.arrow.checksum import compute_row_checksum
from orca_core.iceberg.change_reader import ChangeReader
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.row_set import RowSet


def have_rows_changed(
    config: TableConfig, start: Snapshot | None, end: Snapshot | None, rows: RowSet
) -> bool:
    """Compares the rows in the files that differ, since a rewrite can carry them over unchanged."""
    reader = ChangeReader(config, rows=rows)
    tasks = reader.plan_file_tasks(start, end)
    removed, added = ([task for task in tasks if task.is_insert == side] for side in (False, True))
    if not removed or not added:
        return next(reader.iter_batches(tasks), None) is not None
    old_checksum, new_checksum = (
        compute_row_checksum(batch.rows for batch in reader.iter_batches(side))
        for side in (removed, added)
    )
    return old_checksum != new_checksum
