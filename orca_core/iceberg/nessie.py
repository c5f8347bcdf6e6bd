"""Earlier snapshots in Nessie, whose table metadata has only the current one."""

import time
from datetime import UTC, datetime, timedelta

from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from orca_core.errors import StorageError
from orca_core.iceberg import catalog_client
from orca_core.iceberg.response_status import is_rejected
from orca_core.iceberg.snapshot_log import find_snapshot, get_position
from orca_core.model.snapshots import TableSnapshot

_COMMIT_PROPERTY = "nessie.commit.id"
_CONTENT_PROPERTY = "nessie.catalog.content-id"
_MAX_CLOCK_SKEW_MS = 3_600_000
_MAX_ANCESTOR_COUNT = 100
"""Each ancestor takes at least one request."""
_EPOCH = datetime.fromtimestamp(0, UTC)


def hides_history(table: Table) -> bool:
    return _COMMIT_PROPERTY in table.properties and _CONTENT_PROPERTY in table.properties


def format_missing_snapshot_cause(table: Table) -> str:
    """Returns the predicate of a sentence about a snapshot that `table` doesn't have."""
    if hides_history(table):
        return "isn't available: Nessie shows only a table's current snapshot"
    return "has been expired"


def add_hidden_snapshot(table: Table, pin: TableSnapshot) -> Table:
    """Returns `table` with the snapshot of `pin`, if Nessie hides it and its commit log has it."""
    if not hides_history(table) or find_snapshot(table, pin.snapshot_id):
        return table
    if pin.timestamp_ms is None:
        return table
    # A commit usually follows its snapshot's timestamp within seconds.
    guesses_ms = [pin.timestamp_ms + offset_ms for offset_ms in (0, 1000, 60_000)]
    snapshot = _search_commit_log(table, pin.position, pin.timestamp_ms, guesses_ms)
    if snapshot is None or snapshot.snapshot_id != pin.snapshot_id:
        return table
    return _replace_snapshots(table, [snapshot, *table.snapshots()])


def add_hidden_ancestors(table: Table, pin: TableSnapshot) -> Table:
    """Returns `table` with its ancestry back to `pin`, if Nessie's commit log has all of it."""
    if not hides_history(table) or not (child := table.current_snapshot()):
        return table
    # Only consecutive sequence numbers prove that no snapshot is missing.
    sequences = range((child.sequence_number or 0) - 1, max(pin.sequence, 1) - 1, -1)
    if not 0 < len(sequences) <= _MAX_ANCESTOR_COUNT:
        return table
    descendants = []
    for sequence in sequences:
        guesses_ms = [child.timestamp_ms]
        parent = _search_commit_log(table, sequence, pin.timestamp_ms or 0, guesses_ms)
        if parent is None:
            return table
        descendants.append(child.model_copy(update={"parent_snapshot_id": parent.snapshot_id}))
        child = parent
    return _replace_snapshots(table, [child, *reversed(descendants)])


def _replace_snapshots(table: Table, snapshots: list[Snapshot]) -> Table:
    metadata = table.metadata.model_copy(update={"snapshots": snapshots})
    return type(table)(
        table.name(), metadata, table.metadata_location, table.io, table.catalog, table.config
    )


def _search_commit_log(
    table: Table, position: int, since_ms: int, guesses_ms: list[int]
) -> Snapshot | None:
    """Bisects on Nessie's commit time, which is not the time that the writer gave the snapshot."""
    low_ms = max(since_ms - _MAX_CLOCK_SKEW_MS, 0)
    high_ms = time.time_ns() // 1_000_000 + _MAX_CLOCK_SKEW_MS
    while low_ms <= high_ms:
        guesses_in_range = (guess_ms for guess_ms in guesses_ms if low_ms <= guess_ms <= high_ms)
        time_ms = next(guesses_in_range, (low_ms + high_ms) // 2)
        snapshot = _load_snapshot_at(table, time_ms)
        if snapshot and get_position(snapshot) == position:
            return snapshot
        if snapshot is None or get_position(snapshot) < position:
            low_ms = time_ms + 1
        else:
            high_ms = time_ms - 1
    return None


def _load_snapshot_at(table: Table, time_ms: int) -> Snapshot | None:
    *namespace, name = table.name()
    instant = (_EPOCH + timedelta(milliseconds=time_ms)).isoformat(timespec="milliseconds")
    identifier = (*namespace, f"{name}#{instant.replace('+00:00', 'Z')}")
    try:
        earlier = catalog_client.load_table(table.catalog, identifier)
    except StorageError as error:
        # The branch has no commit at that time.
        if error.__cause__ and is_rejected(error.__cause__):
            return None
        raise
    if earlier is None or earlier.metadata.table_uuid != table.metadata.table_uuid:
        return None
    return earlier.current_snapshot()
