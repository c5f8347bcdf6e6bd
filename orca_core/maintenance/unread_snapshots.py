"""Finds the snapshots that incremental consumers have yet to read."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise

from pyiceberg.table import Table

from orca_core.commit.checkpoints import load_offsets
from orca_core.errors import CannotTell
from orca_core.iceberg.snapshot_log import get_ancestors
from orca_core.maintenance.catalog_index import CatalogIndex
from orca_core.maintenance.maintained_table import MaintainedTable
from orca_core.model.environment import parse_namespace


def find_unread_snapshots(
    target: MaintainedTable, table: Table, index: CatalogIndex, hold_unread: timedelta
) -> dict[int, str]:
    """Maps each offset, and every snapshot after it, to a consumer that needs it.

    An offset is released when the first commit after it is older than `hold_unread`.
    """
    if not hold_unread:
        return {}
    cutoff_ms = (time.time() - hold_unread.total_seconds()) * 1000
    consumer_by_offset = dict(_iter_offsets(target, index))
    snapshots = list(reversed(get_ancestors(table).values()))
    consumer_by_snapshot, consumer = {}, None
    for snapshot, child in pairwise(snapshots):
        if consumer is None and child.timestamp_ms > cutoff_ms:
            consumer = consumer_by_offset.get(snapshot.snapshot_id, consumer_by_offset.get(None))
        if consumer is not None:
            consumer_by_snapshot[snapshot.snapshot_id] = consumer
    # A rollback or an earlier expiry may have detached an offset from the main branch.
    ancestor_ids = {snapshot.snapshot_id for snapshot in snapshots}
    later_snapshots = sorted(table.snapshots(), key=lambda snapshot: snapshot.timestamp_ms)
    for snapshot, successor in zip(later_snapshots, [*later_snapshots[1:], None], strict=False):
        is_detached = snapshot.snapshot_id not in ancestor_ids
        is_recent = (successor or snapshot).timestamp_ms > cutoff_ms
        if is_detached and is_recent and snapshot.snapshot_id in consumer_by_offset:
            consumer_by_snapshot[snapshot.snapshot_id] = consumer_by_offset[snapshot.snapshot_id]
    return consumer_by_snapshot


def _iter_offsets(target: MaintainedTable, index: CatalogIndex) -> Iterator[tuple[int | None, str]]:
    """Yields snapshot ids with their consumers. The id is None if a consumer can't be loaded."""
    # The state also knows of a consumer whose first offset is newer than its index entry.
    recorded_consumers = {name.lower() for name in target.store.find_consumer_datasets()}
    entries = list(index.iter_entries())
    # Those environments read their clone instead.
    cloning_ids = {
        parse_namespace(name[0])[0]
        for name, entry in entries
        if entry.cloned_uuid == target.table_uuid
    } - {None}
    for name, entry in entries:
        dataset = ".".join(name)
        is_consumer = (
            target.table_uuid in entry.consumed_uuids or dataset.lower() in recorded_consumers
        )
        if not is_consumer or parse_namespace(name[0])[0] in cloning_ids:
            continue
        if consumer := index.reload_table(name):
            with suppress(CannotTell):
                for offset in load_offsets(consumer):
                    if offset.snapshot.table_uuid == target.table_uuid:
                        yield offset.snapshot.snapshot_id, dataset
        elif name in index.load_errors:
            yield None, dataset
