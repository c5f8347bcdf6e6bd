"""Opens the changes to a table between the offset of a step's output and the step's pin."""

from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from orca_core.change_scan import ChangeScan
from orca_core.commit.checkpoints import read_offset, stage_offset
from orca_core.ctx import Ctx
from orca_core.errors import CannotReadChanges, InvalidOption
from orca_core.iceberg import nessie
from orca_core.iceberg.snapshot_log import find_snapshot, get_ancestors
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.snapshots import (
    EMPTY_SNAPSHOT_ID,
    IncrementalMode,
    SnapshotRange,
    TableSnapshot,
)
from orca_core.reads import open_pinned_scan
from orca_core.scan import Scan, Selection

_FULL_REFRESH = (
    "rebuild the output with a full refresh: lake.run(full_refresh=True), or the run tag "
    "orca/full_refresh=true"
)


def parse_incremental_mode(incremental: object) -> IncrementalMode | None:
    if isinstance(incremental, bool):
        return "inserts" if incremental else None
    if isinstance(incremental, str) and incremental == "changes":
        return "changes"
    raise InvalidOption(f'incremental must be True, False or "changes", got {incremental!r}.')


def open_incremental_scan(
    ctx: Ctx,
    handle: TableHandle,
    selection: Selection,
    snapshot_id: int | None,
    mode: IncrementalMode,
) -> ChangeScan:
    if not handle.dataset:
        raise InvalidOption(
            f"{ctx} reads the PyIceberg table {handle} incrementally, but an offset requires a "
            "dataset name. Declare the dataset and pass its name."
        )
    if (transaction := ctx.session.transaction) and transaction.get_writes(handle):
        raise InvalidOption(
            f"{ctx} reads {handle} incrementally after staging a write to it, but an offset "
            "requires a committed snapshot. Read it before that write."
        )
    # The offset is read before the table is loaded, so that the table contains its snapshot.
    read = _IncrementalRead(ctx, handle.dataset, mode, read_offset(ctx, handle.dataset))
    scan = open_pinned_scan(ctx, handle, selection, snapshot_id, read.resolve_range)
    return read.open_changes(scan)


class _IncrementalRead:
    def __init__(
        self, ctx: Ctx, dataset: str, mode: IncrementalMode, offset: TableSnapshot | None
    ) -> None:
        self._ctx, self._dataset, self._mode, self._offset = ctx, dataset, mode, offset
        self._table: Table | None = None
        self._start: Snapshot | None = None
        self._end: TableSnapshot | None = None
        """The pin, or None if the offset is past it."""

    def resolve_range(self, table: Table | None, pin: TableSnapshot) -> SnapshotRange:
        self._table, self._end = table, pin
        if (offset := self._offset) is None:
            return SnapshotRange(self._mode, EMPTY_SNAPSHOT_ID, pin.snapshot_id)
        table = table and nessie.add_hidden_snapshot(table, offset)
        self._start = find_snapshot(table, offset.snapshot_id) if table else None
        if table is None or self._start is None:
            cause = "is of a table that has been dropped"
            if table and str(table.metadata.table_uuid) == offset.table_uuid:
                cause = nessie.format_missing_snapshot_cause(table)
            raise CannotReadChanges(
                f"{self._ctx} has consumed {self._dataset} up to snapshot {offset.snapshot_id}, "
                f"which {cause}, so the changes since are unknown. Nothing was written. To "
                f"continue, {_FULL_REFRESH}."
            )
        if _is_past_pin(table, offset, pin):
            self._end = None
        return SnapshotRange(self._mode, offset.snapshot_id, (self._end or offset).snapshot_id)

    def open_changes(self, scan: Scan) -> ChangeScan:
        """Plans the resolved range, and stages its end as the next offset."""
        changes = ChangeScan.from_scan(
            scan,
            self._start if self._end else scan.snapshot,
            self._table.metadata.snapshots if self._table else (),
            has_change_type=self._mode == "changes",
        )
        if self._start and changes.has_deletes():
            self._validate_deletes(scan, self._start)
        if self._end:
            stage_offset(self._ctx, self._end)
        return changes

    def _validate_deletes(self, scan: Scan, start: Snapshot) -> None:
        problem = f"Rows of {self._dataset} were removed or updated since snapshot "
        problem += str(start.snapshot_id)
        if self._mode == "inserts":
            raise CannotReadChanges(
                f"{problem}, and {self._ctx} reads only added rows. Either read the changes, with "
                f'tables.read_changes or {{"incremental": "changes"}}, or {_FULL_REFRESH}.'
            )
        if names := _find_replaced_columns(scan, start):
            raise CannotReadChanges(
                f"{problem}, and the columns {', '.join(names)} were replaced, so the values that "
                f"{self._ctx} consumed can't be read. To continue, {_FULL_REFRESH}."
            )


def _is_past_pin(table: Table, offset: TableSnapshot, pin: TableSnapshot) -> bool:
    """A later offset is not past the pin if the table has been rolled back from it."""
    if pin.snapshot_id != EMPTY_SNAPSHOT_ID and offset.position <= pin.position:
        return False
    ancestors = get_ancestors(table)
    if offset.snapshot_id in ancestors:
        return True
    # Expiry can disconnect both from the branch, and then nothing shows a rollback.
    return bool(ancestors) and pin.snapshot_id not in ancestors


def _find_replaced_columns(scan: Scan, start: Snapshot) -> list[str]:
    """Returns the selected columns whose name belonged to another field at `start`."""
    if scan.config is None or start.schema_id is None:
        return []
    old_schema = scan.config.metadata.schema_by_id(start.schema_id)
    old_ids = {field.name: field.field_id for field in old_schema.fields} if old_schema else {}
    return [
        field.name
        for field in scan.config.schema.fields
        if field.name in scan.columns and old_ids.get(field.name, field.field_id) != field.field_id
    ]
