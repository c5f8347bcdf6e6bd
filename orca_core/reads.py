"""Opens a read at the step's pin, which its first read of the table creates."""

from collections.abc import Callable
from dataclasses import replace

from pyiceberg.table import Table

from orca_core.commit.history import CommitHistory
from orca_core.commit.partial_commits import find_partial_commits, get_base_snapshot_id
from orca_core.commit.prior_commits import find_base_snapshot, has_advanced_checkpoint
from orca_core.commit.transaction import Transaction
from orca_core.commit.transaction_members import find_consistent_snapshot
from orca_core.ctx import Ctx
from orca_core.errors import NoSuchDataset, PinGone, SchemaMismatch
from orca_core.iceberg import nessie
from orca_core.iceberg.snapshot_log import (
    build_table_snapshot,
    build_traced_snapshot,
    find_snapshot,
    get_ancestors,
    parse_commit,
)
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.rerun import parse_on_rerun
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, SnapshotRange, TableSnapshot
from orca_core.recorder import SnapshotExpiringError
from orca_core.scan import Scan, Selection

type RangeResolver = Callable[[Table | None, TableSnapshot], SnapshotRange]
"""Given the loaded table and the pin, returns the range that an incremental read records."""


def open_pinned_scan(
    ctx: Ctx,
    handle: TableHandle,
    selection: Selection,
    snapshot_id: int | None,
    resolve_range: RangeResolver | None = None,
) -> Scan:
    transaction = ctx.session.transaction
    if transaction and transaction.get_writes(handle) and snapshot_id is None:
        with ctx.session.lock:
            return _open_staged_scan(ctx, transaction, handle, selection)
    is_plain_read = snapshot_id is None and resolve_range is None
    if is_plain_read and (table := _load_table_to_refresh(ctx, handle)):
        keys, partitions = set(ctx.keys), selection.partitions
        selected_keys = set(partitions.keys) if partitions and partitions.columns else None
        if not keys or (selected_keys and selected_keys <= keys):
            # Otherwise a watermark would skip source rows, and an aggregate would count twice.
            ctx.session.tables_read_as_empty.add(str(handle))
            return Scan.from_snapshot(table, None, None, selection)
        if selected_keys is None or selected_keys & keys:
            ctx.session.tables_read_before_refresh.add(str(handle))
    expiring_id = None
    while True:
        try:
            return _try_open_scan(ctx, handle, selection, snapshot_id, expiring_id, resolve_range)
        except SnapshotExpiringError as error:
            # Maintenance never marks a current snapshot, so the table has advanced since its load.
            expiring_id = error.args[0]


def open_scan(
    table: Table | None, pin: TableSnapshot, selection: Selection, reader: object
) -> Scan:
    """Returns the selection at `pin`. The error for a missing pin names `reader`."""
    name = pin.dataset or pin.table
    if table is None and not pin.table_uuid and pin.snapshot_id == EMPTY_SNAPSHOT_ID:
        return Scan(columns=selection.columns or ())

    def build_error(pinned_object: str, cause: str) -> PinGone:
        return PinGone(
            f"{reader} is pinned to {pinned_object} of {name}, {cause}. "
            "Start a fresh run to read current data."
        )

    if table is None or pin.table_uuid not in ("", str(table.metadata.table_uuid)):
        raise build_error(f"snapshot {pin.snapshot_id}", "a table that has been dropped")
    table = nessie.add_hidden_snapshot(table, pin)
    snapshot = find_snapshot(table, pin.snapshot_id)
    if snapshot is None and pin.snapshot_id != EMPTY_SNAPSHOT_ID:
        cause = nessie.format_missing_snapshot_cause(table)
        raise build_error(f"snapshot {pin.snapshot_id}", f"which {cause}")
    schema_id = pin.schema_id
    if schema_id is None and snapshot and pin.snapshot_id != table.metadata.current_snapshot_id:
        schema_id = snapshot.schema_id
    if schema_id is not None and table.metadata.schema_by_id(schema_id) is None:
        raise build_error(f"schema {schema_id}", "which has been removed")
    try:
        return Scan.from_snapshot(table, snapshot, schema_id, selection)
    except SchemaMismatch as error:
        raise SchemaMismatch(f"{name} can't be read. {error}") from None


def _load_table_to_refresh(ctx: Ctx, handle: TableHandle) -> Table | None:
    """Returns the table if it is an output whose rows a full refresh has yet to replace."""
    session, identity = ctx.session, ctx.session.identity
    if (
        not session.is_full_refresh
        or session.checked_tables is not None
        or handle.dataset not in ctx.declared_writes
        or session.is_refreshed(str(handle))
        or (table := handle.load_table()) is None
        or table.current_snapshot() is None
    ):
        return None
    records = (parse_commit(table, "", snapshot) for snapshot in get_ancestors(table).values())
    is_refreshed_by_other_step = any(
        identity.is_same_run(record.summary) and record.summary.step != identity.step
        for record in filter(None, records)
    )
    return None if is_refreshed_by_other_step else table


def _open_staged_scan(
    ctx: Ctx, transaction: Transaction, handle: TableHandle, selection: Selection
) -> Scan:
    if table := transaction.load_staged_table(handle):
        head_id = table.metadata.current_snapshot_id or EMPTY_SNAPSHOT_ID
        pin = _build_pin(table, handle.dataset, head_id)
        pin = replace(pin, schema_id=table.metadata.current_schema_id)
    else:
        pin = TableSnapshot(str(handle), EMPTY_SNAPSHOT_ID, handle.dataset)
    scan = open_scan(table, pin, selection, ctx)
    transaction.record_staged_read(handle, scan.coverage)
    return scan


def _try_open_scan(
    ctx: Ctx,
    handle: TableHandle,
    selection: Selection,
    snapshot_id: int | None,
    expiring_id: int | None,
    resolve_range: RangeResolver | None,
) -> Scan:
    session = ctx.session
    table = (session.checked_tables or {}).get(str(handle)) or handle.load_table()
    pin = session.get_pin(table.location() if table else str(handle), handle.dataset)
    if pin and table and pin not in session.reads and handle.dataset in ctx.declared_writes:
        history = CommitHistory(table, pin.dataset, session.recorder.commit_log, session.identity)
        if has_advanced_checkpoint(session, history, pin):
            session.release_pin(pin)
            pin = None
    if pin is None and table and snapshot_id is not None:
        pin = replace(_build_pin(table, handle.dataset, snapshot_id), schema_id=None)
    elif pin is None:
        pin = _choose_pin(ctx, handle, table, selection)
    elif table and not pin.table_uuid and (snapshot := find_snapshot(table, pin.snapshot_id)):
        # `ctx.pinned` holds only the snapshot's id.
        pin = replace(build_table_snapshot(table, handle.dataset, snapshot), schema_id=None)
    scan = open_scan(table, pin, selection, ctx)

    # A snapshot that a rollback has made current again is safe: its expiry will be rejected.
    is_expiring = pin.snapshot_id == expiring_id
    if is_expiring and table and expiring_id != table.metadata.current_snapshot_id:
        raise PinGone(
            f"{ctx} needs snapshot {expiring_id} of {handle}, which is being expired. Start a "
            "fresh run to read current data."
        )
    snapshot_range = resolve_range(table, pin) if resolve_range else None
    coverage = replace(scan.coverage, snapshot_range=snapshot_range)
    recorded_pin = session.record_read(pin, coverage, allow_expiring_snapshot=is_expiring)
    if recorded_pin != pin:
        # Another attempt has just pinned it, perhaps to a snapshot newer than the loaded table.
        table = handle.load_table()
        scan = open_scan(table, recorded_pin, selection, ctx)
        if resolve_range:
            snapshot_range = resolve_range(table, recorded_pin)
            session.record_read(recorded_pin, replace(coverage, snapshot_range=snapshot_range))

    session.read_types.update(zip(scan.schema.names, scan.schema.types, strict=True))
    current_id = (table and table.metadata.current_snapshot_id) or EMPTY_SNAPSHOT_ID
    if current_id == recorded_pin.snapshot_id:
        session.outdated_pins.pop(str(handle), None)
    elif current_id not in (*session.get_commit_ids(), session.outdated_pins.get(str(handle))):
        session.outdated_pins[str(handle)] = current_id
        ctx.log(
            f"Reading {handle} at its pin, snapshot {recorded_pin.snapshot_id}, although the "
            f"table has advanced to {current_id}. {session.hooks.format_refresh_hint()}"
        )
    return scan


def _choose_pin(
    ctx: Ctx, handle: TableHandle, table: Table | None, selection: Selection
) -> TableSnapshot:
    session, dataset = ctx.session, handle.dataset
    is_written = dataset in ctx.declared_writes
    if table is None:
        partitions = selection.partitions
        if not is_written and not (partitions and partitions.columns and not partitions.keys):
            raise NoSuchDataset(
                f"{ctx} reads {handle}, which doesn't exist. Run the step that writes it first."
            )
        # The table has no location yet, so its name is used instead.
        return TableSnapshot(dataset, EMPTY_SNAPSHOT_ID, dataset)

    pin = _build_pin(table, dataset, table.metadata.current_snapshot_id or EMPTY_SNAPSHOT_ID)
    other_reads = {*ctx.declared_reads, *(read.dataset for read in session.reads)} - {dataset, ""}
    if not is_written and session.checked_tables is None:
        consistent_id = find_consistent_snapshot(session, table, dataset, other_reads)
        if consistent_id is not None:
            return _build_pin(table, dataset, consistent_id)
    if is_written and session.checked_tables is None:
        history = CommitHistory(table, dataset, session.recorder.commit_log)
        if partial_commits := find_partial_commits(session, history):
            return _build_pin(table, dataset, get_base_snapshot_id(partial_commits))
    may_have_prior_commits = (is_written or not dataset) and session.identity.is_rerun
    if not may_have_prior_commits or session.is_pin_released(table.location(), dataset):
        return pin
    history = CommitHistory(table, dataset, session.recorder.commit_log, session.identity)
    rows = open_scan(table, pin, selection, ctx).coverage.rows
    on_rerun = parse_on_rerun(session.hooks.resolve_on_rerun(dataset))
    base_id = find_base_snapshot(session, history, rows, on_rerun)
    return pin if base_id is None else _build_pin(table, dataset, base_id)


def _build_pin(table: Table, dataset: str, snapshot_id: int) -> TableSnapshot:
    if snapshot := find_snapshot(table, snapshot_id):
        return build_traced_snapshot(table, dataset, snapshot)
    metadata = table.metadata
    return TableSnapshot(
        metadata.location,
        snapshot_id,
        dataset,
        str(metadata.table_uuid),
        metadata.current_schema_id,
    )
