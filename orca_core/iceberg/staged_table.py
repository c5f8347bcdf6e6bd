"""Tables that exist only in memory, for planning against and reading uncommitted snapshots."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

if TYPE_CHECKING:
    from orca_core.iceberg.table_update import PendingTableUpdate

_HISTORY_FIELDS = ("snapshots", "snapshot_log", "metadata_log", "refs", "current_snapshot_id")


def build_staged_table(
    update: PendingTableUpdate,
    snapshot: Snapshot | None = None,
    properties: Mapping[str, str] | None = None,
) -> Table:
    """Returns the table as it would be after `update`, with `snapshot` as its head if given."""
    table = update.table
    fields = {name: getattr(table.metadata, name) for name in _HISTORY_FIELDS}
    fields["properties"] = {**update.config.metadata.properties, **(properties or {})}
    if snapshot:
        fields |= {
            "snapshots": [*table.metadata.snapshots, snapshot],
            "current_snapshot_id": snapshot.snapshot_id,
            "last_updated_ms": snapshot.timestamp_ms,
        }
        if snapshot.sequence_number:
            fields["last_sequence_number"] = snapshot.sequence_number
    metadata = update.config.metadata.model_copy(update=fields)
    return Table(table.name(), metadata, table.metadata_location, table.io, table.catalog)


def build_table_at_snapshot(table: Table, snapshot_id: int | None) -> Table:
    """Returns the table as it would be after a rollback to `snapshot_id`."""
    metadata = table.metadata.model_copy(update={"current_snapshot_id": snapshot_id})
    return Table(table.name(), metadata, table.metadata_location, table.io, table.catalog)
