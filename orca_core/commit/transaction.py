"""Stages a step's writes, and commits them together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pyarrow as pa
from pyiceberg.table import Table

from orca_core.commit.checkpoints import get_value_names
from orca_core.commit.history import CommitHistory
from orca_core.commit.operations.append import Append
from orca_core.commit.operations.composite import CompositeOperation
from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.operations.replace import Replace
from orca_core.commit.partial_commits import find_partial_commits, get_base_snapshot_id
from orca_core.commit.planning import TableWrite
from orca_core.commit.prior_commits import find_base_snapshot
from orca_core.commit.protocol import commit_writes
from orca_core.commit.sources import FrameSource
from orca_core.commit.table_commit import PlannedChanges, TablePlanner
from orca_core.errors import InvalidOption, InvalidPartition
from orca_core.iceberg import catalog_client
from orca_core.iceberg.catalog_view import get_production_catalog
from orca_core.iceberg.compat import multi_table
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.snapshot_log import build_table_snapshot, find_snapshot
from orca_core.iceberg.staged_table import build_table_at_snapshot
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import TableWriteOptions
from orca_core.model.commits import Outcome
from orca_core.model.operation_type import OperationType
from orca_core.model.partitions import Partitions
from orca_core.model.row_set import ALL_ROWS, RowSet
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, ReadCoverage, TableSnapshot

if TYPE_CHECKING:
    from orca_core.ctx import Ctx


@dataclass
class StagedReads:
    """The reads of one table that saw the transaction's writes."""

    base: TableSnapshot
    """The committed snapshot under the first of them."""
    coverages: list[ReadCoverage] = field(default_factory=list)

    @property
    def rows(self) -> RowSet:
        return RowSet.union(coverage.rows for coverage in self.coverages)


class Transaction:
    """What `tables.transaction` yields.

    Attributes:
        outcomes: The outcome for each table, once the block has ended.
    """

    def __init__(self, ctx: Ctx) -> None:
        self._ctx, self._session = ctx, ctx.session
        self._writes: dict[str, list[TableWrite]] = {}
        self._uncommitted_files = UncommittedFiles()
        self._staged_tables: dict[str, tuple[Table | None, TableSnapshot]] = {}
        self._prepared_tables: dict[str, Table | None] = {}
        self.staged_reads: dict[str, StagedReads] = {}
        self.outcomes: dict[str, Outcome] = {}

    @property
    def table_names(self) -> list[str]:
        return list(self._writes)

    def get_writes(self, handle: TableHandle) -> list[TableWrite]:
        return self._writes.get(str(handle), [])

    def add_write(
        self,
        handle: TableHandle,
        operation: InputOperation,
        checkpoints: Mapping[str, str | None],
        *,
        write_files: bool,
    ) -> None:
        name = str(handle)
        reads = self.staged_reads.get(name)
        write = TableWrite(
            handle,
            operation,
            bool(self._session.checkpoint_versions) or reads is not None,
            checkpoints,
            staged_read_rows=reads.rows if reads else RowSet(),
        )
        writes = self._add_full_refresh(write, operation)
        if write_files:
            # A stream may not outlast the call, and bad rows should fail it.
            planner = TablePlanner(self._session, write, self._uncommitted_files)
            table = self._prepared_tables.get(name) or handle.load_table()
            self._prepared_tables[name] = planner.write_input_files(table)
        self._writes.setdefault(name, []).extend(writes)
        self._staged_tables.pop(name, None)

    def add_empty_write(self, handle: TableHandle) -> None:
        """Adds a write that only carries offsets."""
        write = TableWrite(handle, Append.create_empty(), depends_on_read=True)
        self._writes[str(handle)] = [write]

    @contextmanager
    def open_savepoint(self) -> Iterator[None]:
        """An error drops the writes that were staged inside the block."""
        earlier_writes = {name: list(writes) for name, writes in self._writes.items()}
        earlier_tables = dict(self._prepared_tables)
        try:
            yield
        except BaseException:
            self._writes, self._prepared_tables = earlier_writes, earlier_tables
            self._staged_tables.clear()
            raise

    def load_staged_table(self, handle: TableHandle) -> Table | None:
        """Returns the table as it would be if the transaction were committed now."""
        name = str(handle)
        if name not in self._staged_tables:
            planner = TablePlanner(self._session, self._merge_writes(name), self._uncommitted_files)
            table = self._load_base_table(planner)
            base = TableSnapshot(name, EMPTY_SNAPSHOT_ID, handle.dataset)
            if table and (head := table.current_snapshot()):
                base = build_table_snapshot(table, handle.dataset, head)
            history = planner.load_history(table) if table else None
            if isinstance(plan := planner.plan_write(history, lambda _: None), PlannedChanges):
                table = plan.prepare_commit().build_staged_table()
            self._staged_tables[name] = table, base
        return self._staged_tables[name][0]

    def _load_base_table(self, planner: TablePlanner) -> Table | None:
        """A rerun stages its writes on the snapshot from before the commit that it repeats."""
        table, operation = planner.handle.load_table(), planner.write.operation
        if not (table and isinstance(operation, InputOperation)):
            return table
        on_rerun = operation.on_rerun
        if operation.appends_rows and on_rerun != "append":
            on_rerun = "replace"
        history, base_id = planner.load_history(table), None
        if partial_commits := find_partial_commits(self._session, history):
            base_id = get_base_snapshot_id(partial_commits)
        elif self._session.identity.is_rerun:
            base_id = find_base_snapshot(self._session, history, ALL_ROWS, on_rerun)
        if base_id == EMPTY_SNAPSHOT_ID:
            return build_table_at_snapshot(table, None)
        is_available = base_id is not None and find_snapshot(table, base_id)
        return build_table_at_snapshot(table, base_id) if is_available else table

    def record_staged_read(self, handle: TableHandle, coverage: ReadCoverage) -> None:
        base = self._staged_tables[str(handle)][1]
        self.staged_reads.setdefault(str(handle), StagedReads(base)).coverages.append(coverage)

    def commit_writes(self, *, is_explicit: bool) -> None:
        if not self._writes:
            return
        self._add_writes_for_partial_commits()
        offset_holders = self._choose_offset_holders(is_explicit)
        writes = [self._merge_writes(name) for name in self._writes]
        offsets = self._session.staged_offsets
        writes = [
            replace(write, checkpoints={**write.checkpoints, **offsets})
            if str(write.handle) in offset_holders
            else write
            for write in writes
        ]
        # Without atomic transactions, a retry must not continue from a checkpoint too early.
        writes.sort(key=lambda write: bool(write.checkpoints))
        # From here on, only the protocol knows which files a request may still commit.
        files, self._uncommitted_files = self._uncommitted_files, UncommittedFiles()
        outcomes = commit_writes(self._ctx, writes, files)
        self.outcomes = {str(w.handle): o for w, o in zip(writes, outcomes, strict=True)}
        self._session.has_committed_offsets |= bool(offset_holders)
        self._record_lineage(writes)

    def delete_files(self) -> None:
        self._uncommitted_files.delete_all()

    @property
    def _is_atomic(self) -> bool:
        catalogs = [writes[0].handle.catalog for writes in self._writes.values()]
        return catalog_client.can_commit_atomically(catalogs)

    def _add_writes_for_partial_commits(self) -> None:
        """Once the checkpoint has advanced, a partial commit can't be identified any more."""
        ctx, session = self._ctx, self._session
        has_checkpoint = any(w.checkpoints for writes in self._writes.values() for w in writes)
        if not (has_checkpoint or session.staged_offsets) or ctx.catalog is None:
            return
        if multi_table.supports_transactions(get_production_catalog(ctx.catalog)):
            return
        for dataset in sorted(set(ctx.declared_writes) - self._writes.keys()):
            handle = TableHandle(ctx.catalog, dataset)
            if table := handle.load_table():
                history = CommitHistory(table, dataset, session.recorder.commit_log)
                if find_partial_commits(session, history):
                    self.add_empty_write(handle)

    def _merge_writes(self, name: str) -> TableWrite:
        writes = self._writes[name]
        if len(writes) == 1:
            return writes[0]
        return TableWrite(
            writes[0].handle,
            CompositeOperation(writes),
            any(write.depends_on_read for write in writes),
            {name: text for write in writes for name, text in write.checkpoints.items()},
            is_refresh=any(write.is_refresh for write in writes),
        )

    def _add_full_refresh(self, write: TableWrite, operation: InputOperation) -> list[TableWrite]:
        """In a full refresh, the first write of rows to a table empties the step's partitions."""
        session, handle = self._session, write.handle
        is_refreshed = session.is_refreshed(str(handle)) or any(
            staged.is_refresh for staged in self.get_writes(handle)
        )
        is_delete = operation.operation_type is OperationType.DELETE
        if not session.is_full_refresh or is_refreshed or is_delete:
            return [write]
        is_rewrite = operation.operation_type.replaces_scope and not session.checkpoint_versions
        if is_rewrite and str(handle) in session.tables_read_as_empty:
            raise InvalidOption(
                f"{session.identity} reads and replaces {handle}, and has no checkpoint or "
                "incremental input to rebuild it from, so a full refresh would lose its rows. "
                "Nothing was written. Run the step without a full refresh."
            )
        if not is_rewrite and str(handle) in session.tables_read_before_refresh:
            raise InvalidOption(
                f"{session.identity} has read rows of {handle} that its full refresh removes. "
                "Nothing was written. Read the step's own partitions separately, with "
                "partition_by=, so that they read as empty."
            )
        partitions = operation.source.options.partitions
        if partitions is None and session.identity.keys:
            raise InvalidPartition(
                f"{session.identity} is in a full refresh, and doesn't say which rows of {handle} "
                "belong to its partitions. Nothing was written. Pass partition_by=, or set the "
                "asset's partition_expr."
            )
        versions = session.checkpoint_versions.get(str(handle), {})
        cleared = dict.fromkeys(versions.keys() & get_value_names(session.identity.keys))
        write = replace(write, checkpoints={**cleared, **write.checkpoints}, is_refresh=True)
        options = TableWriteOptions(partitions or Partitions())
        truncation = Replace(FrameSource(pa.table({}), options), operation.on_rerun)
        return [replace(write, operation=truncation), write]

    def _choose_offset_holders(self, is_explicit: bool) -> list[str]:
        """Returns the tables that store the offsets of the step's incremental reads."""
        ctx, session = self._ctx, self._session
        if not session.staged_offsets:
            return []
        if session.has_committed_offsets:
            raise InvalidOption(
                f"{ctx} has committed the offset of its incremental read with an earlier write, "
                f"so a failure now would lose rows. This write to {', '.join(self._writes)} was "
                "not made. Put all of the step's writes in one `with tables.transaction(ctx):`, "
                f"and run `orca undo {ctx.run}` to read those rows again."
            )
        if len(ctx.declared_writes) > 1 and not is_explicit:
            raise InvalidOption(
                f"{ctx} reads incrementally and writes {', '.join(ctx.declared_writes)}, but one "
                "offset can't be committed separately with each. Nothing was written. Put all of "
                "its writes in one `with tables.transaction(ctx):`."
            )
        for dataset in ctx.declared_writes:
            versions = session.checkpoint_versions.get(dataset, {})
            holds_offset = any(versions.get(name) for name in session.staged_offsets)
            if holds_offset and dataset not in self._writes and ctx.catalog:
                self.add_empty_write(TableHandle(ctx.catalog, dataset))
        if self._is_atomic:
            return list(self._writes)

        def has_offset(name: str) -> bool:
            versions = session.checkpoint_versions.get(name, {})
            return any(map(versions.get, session.staged_offsets))

        return [max(self._writes, key=has_offset)]

    def _record_lineage(self, writes: Sequence[TableWrite]) -> None:
        """A staged table that was read is an input of the transaction's other tables."""
        session = self._session
        for write in writes if len(writes) > 1 else ():
            handle, reads = write.handle, self.staged_reads.get(str(write.handle))
            if reads is None or (table := handle.load_table()) is None:
                continue
            snapshot = find_snapshot(table, self.outcomes[str(handle)].snapshot_id)
            if snapshot and session.get_pin(table.location(), handle.dataset) is None:
                for coverage in reads.coverages:
                    session.record_read(
                        build_table_snapshot(table, handle.dataset, snapshot), coverage
                    )


def commit_remaining_offsets(ctx: Ctx) -> None:
    """A step that succeeds without a write has still consumed what it read incrementally."""
    session = ctx.session
    if not session.staged_offsets or session.has_committed_offsets or ctx.catalog is None:
        return
    transaction = Transaction(ctx)
    for dataset in ctx.declared_writes:
        transaction.add_empty_write(TableHandle(ctx.catalog, dataset))
    with session.lock:
        transaction.commit_writes(is_explicit=True)


@contextmanager
def open_transaction(ctx: Ctx) -> Iterator[Transaction]:
    """A nested transaction joins the outer one."""
    session = ctx.session
    if session.transaction:
        with session.transaction.open_savepoint():
            yield session.transaction
        return
    transaction = session.transaction = Transaction(ctx)
    try:
        yield transaction
        with session.lock, session.hooks.translate_errors():
            transaction.commit_writes(is_explicit=True)
    finally:
        session.transaction = None
        transaction.delete_files()


def submit_operation(
    ctx: Ctx, handle: TableHandle, operation: InputOperation, checkpoints: Mapping[str, str | None]
) -> Outcome:
    """Stages a step's write in its transaction, or commits it as a transaction of one."""
    session = ctx.session
    with session.lock:
        if session.transaction:
            session.transaction.add_write(handle, operation, checkpoints, write_files=True)
            return Outcome("staged", EMPTY_SNAPSHOT_ID)
        transaction = Transaction(ctx)
        transaction.add_write(handle, operation, checkpoints, write_files=False)
        transaction.commit_writes(is_explicit=False)
        return transaction.outcomes[str(handle)]
