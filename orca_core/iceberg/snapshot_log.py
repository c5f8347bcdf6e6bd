"""A table's snapshots: lookup, ancestry and summaries."""

from dataclasses import replace

from pyiceberg.table import Table
from pyiceberg.table.snapshots import Operation, Snapshot

from orca_core.iceberg.compat.private_api import get_summary_properties as get_summary_properties
from orca_core.model.commits import CommitRecord
from orca_core.model.snapshots import TableSnapshot, compute_position
from orca_core.model.summary import CommitSummary, get_property


def is_compaction(snapshot: Snapshot) -> bool:
    """Iceberg's `replace` operation rewrites files and changes no rows."""
    return snapshot.summary is not None and snapshot.summary.operation == Operation.REPLACE


def find_snapshot(table: Table, snapshot_id: int) -> Snapshot | None:
    """Searches from the newest snapshot, where PyIceberg starts at the oldest."""
    snapshots = reversed(table.metadata.snapshots)
    return next((snapshot for snapshot in snapshots if snapshot.snapshot_id == snapshot_id), None)


def build_table_snapshot(table: Table, dataset: str, snapshot: Snapshot) -> TableSnapshot:
    metadata = table.metadata
    return TableSnapshot(
        metadata.location,
        snapshot.snapshot_id,
        dataset,
        str(metadata.table_uuid),
        metadata.current_schema_id,
        snapshot.sequence_number or 0,
        snapshot.timestamp_ms,
    )


def build_traced_snapshot(table: Table, dataset: str, snapshot: Snapshot) -> TableSnapshot:
    """Like `build_table_snapshot`, with the ancestry gaps back to Orca's previous commit."""
    gaps, child, has_skipped = [], snapshot, False
    position = get_position(child)
    for other in reversed(table.metadata.snapshots):
        if other.snapshot_id != child.parent_snapshot_id:
            has_skipped |= get_position(other) < position
            continue
        # A gap in the sequence numbers is a commit that has been expired.
        if has_skipped or (position > 0 and position > get_position(other) + 1):
            gaps.append((position, get_position(other)))
        if get_property(get_summary_properties(other), "step") is not None:
            break
        child, position, has_skipped = other, get_position(other), False
    return replace(build_table_snapshot(table, dataset, snapshot), ancestry_gaps=tuple(gaps))


def get_position(snapshot: Snapshot) -> int:
    return compute_position(snapshot.sequence_number, snapshot.timestamp_ms)


def get_ancestors(table: Table) -> dict[int, Snapshot]:
    """Returns the main branch, newest first, as far back as its parent links are intact."""
    by_id = {snapshot.snapshot_id: snapshot for snapshot in table.metadata.snapshots}
    ancestors = {}
    snapshot_id = table.metadata.current_snapshot_id
    while snapshot_id in by_id:
        ancestors[snapshot_id] = by_id.pop(snapshot_id)
        snapshot_id = ancestors[snapshot_id].parent_snapshot_id
    return ancestors


def parse_commit(table: Table, dataset: str, snapshot: Snapshot) -> CommitRecord | None:
    """Returns what a snapshot's summary records, or None for another engine's snapshot."""
    properties = get_summary_properties(snapshot)
    if (summary := CommitSummary.parse_properties(properties)) is None:
        return None
    return CommitRecord(
        snapshot=build_table_snapshot(table, dataset, snapshot),
        parent_id=snapshot.parent_snapshot_id,
        summary=summary,
        row_count=int(properties.get("added-records", 0)),
    )
