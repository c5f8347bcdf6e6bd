"""Removes snapshots as Iceberg's Java library does, in catalogs that commit in this process."""

from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata


class RemoveUnreferencedSnapshots(u.RemoveSnapshotsUpdate):
    """A `remove-snapshots` update of snapshots that no branch or tag points to.

    PyIceberg's update takes quadratic time, and clears the parent id of each removed snapshot's
    child. Java's incremental scan needs that id to continue from the removed snapshot.
    """


@u._apply_table_update.register(RemoveUnreferencedSnapshots)
def _remove_snapshots(
    update: RemoveUnreferencedSnapshots, old: TableMetadata, context: u._TableMetadataUpdateContext
) -> TableMetadata:
    removed_ids = set(update.snapshot_ids)
    # Time travel into a gap in the log would find the snapshot before it, so the log starts after.
    gap_indexes = (
        index for index, entry in enumerate(old.snapshot_log, 1) if entry.snapshot_id in removed_ids
    )
    remaining = {
        "snapshots": [item for item in old.snapshots if item.snapshot_id not in removed_ids],
        "snapshot_log": old.snapshot_log[max(gap_indexes, default=0) :],
        "statistics": [file for file in old.statistics if file.snapshot_id not in removed_ids],
    }
    context.add_update(update)
    return old.model_copy(update=remaining)
