"""Several writes to one table, as one snapshot."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, override

import pyarrow as pa
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from orca_core.commit.history import CommitHistory
from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.planning import (
    FileChanges,
    NothingToCommitError,
    PlanningContext,
    TableWrite,
)
from orca_core.commit.prepared_commit import prepare_commit
from orca_core.commit.prior_commits import find_superseded_chain
from orca_core.commit.snapshot_comparison import have_rows_changed
from orca_core.commit.supersession import Supersession
from orca_core.iceberg.snapshot_log import find_snapshot
from orca_core.iceberg.staged_table import build_staged_table, build_table_at_snapshot
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate
from orca_core.model.checkpoint import CheckpointEntry
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import ALL_ROWS, RowSet

_ROW_COUNT_FIELDS = (
    "inserted_row_count",
    "updated_row_count",
    "deleted_row_count",
    "replaced_row_count",
    "replaced_file_count",
)


class CompositeOperation(InputOperation):
    """Each write is planned against an uncommitted snapshot of the ones before it."""

    def __init__(self, writes: Sequence[TableWrite]) -> None:
        self._all_writes = self._writes = writes
        operations = self._operations
        on_rerun = next((op.on_rerun for op in operations if op.on_rerun), None)
        super().__init__(operations[0].source, on_rerun)
        types = {operation.operation_type for operation in operations}
        self.operation_type = min(types) if len(types) == 1 else OperationType.UPSERT
        self._is_concatenation = all(operation_type.is_retractable for operation_type in types)

    @property
    def _operations(self) -> list[InputOperation]:
        return [w.operation for w in self._writes if isinstance(w.operation, InputOperation)]

    @property
    @override
    def has_input_rows(self) -> bool:
        return any(operation.has_input_rows for operation in self._operations)

    @property
    @override
    def overwrites_schema(self) -> bool:
        return any(operation.overwrites_schema for operation in self._operations)

    @property
    @override
    def appends_rows(self) -> bool:
        return any(operation.appends_rows for operation in self._operations)

    @override
    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        update, self._writes, reason = None, [], None
        for write in self._all_writes:
            try:
                step = write.operation.prepare_table(
                    handle, build_staged_table(update) if update else table
                )
            except NothingToCommitError as error:
                reason = error
                continue
            self._writes = [*self._writes, write]
            if update:
                step = replace(update, config=step.config, updates=(*update.updates, *step.updates))
            update = step
        if update is None:
            raise reason or NothingToCommitError(f"{handle} doesn't exist.")
        return update

    @override
    def resolve_operation_type(self, context: PlanningContext) -> None:
        """Writes that all lie inside a leading replace are a replace together."""
        first = self._operations[0]
        if first.operation_type.replaces_scope and not (
            self.get_scope(context) - first.get_scope(context)
        ):
            self.operation_type = OperationType.REPLACE

    @override
    def write_files(self, context: PlanningContext) -> None:
        for operation in self._operations:
            operation.write_files(context)

    @override
    def get_scope(self, context: PlanningContext) -> RowSet:
        first, *others = self._operations
        # An append to the partitions that the first write replaces needn't name their columns.
        if first.operation_type.replaces_scope:
            others = [
                op
                for op in others
                if op.source.options.partitions is not None
                or (op.operation_type is not OperationType.APPEND)
            ]
        return RowSet.union(operation.get_scope(context) for operation in (first, *others))

    @override
    def get_overwritten_rows(self, context: PlanningContext) -> RowSet:
        return RowSet.union(op.get_overwritten_rows(context) for op in self._operations)

    @override
    def iter_input_rows(self, context: PlanningContext) -> Iterator[pa.Table]:
        return (rows for op in self._operations for rows in op.iter_input_rows(context))

    @override
    def is_repeat_of(self, record: CommitRecord, context: PlanningContext) -> bool | None:
        if self._is_concatenation:
            return None
        table = context.update.table
        snapshot = find_snapshot(table, record.snapshot_id)
        base_id = find_superseded_chain(context.history, [record])[0].parent_id
        if snapshot is None or (base_id and not find_snapshot(table, base_id)):
            return False
        base = build_table_at_snapshot(build_staged_table(context.update), base_id)
        with suppress(NothingToCommitError):
            head = self._plan_writes(_move_context(context, base), stage_last=True)[1]
            return not have_rows_changed(context.config, snapshot, head, ALL_ROWS)
        return False

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        changes = self._plan_writes(context, stage_last=False)[0]
        if changes.removed_data_files or changes.removed_delete_files:
            # Loads the manifests that list them, which the new snapshot rewrites.
            context.history.current.find_files(changes.rows)
        return changes

    def _plan_writes(
        self, context: PlanningContext, *, stage_last: bool
    ) -> tuple[FileChanges, Snapshot | None]:
        """Returns the net changes, and the last snapshot that was staged on the way."""
        session, planned, reason = context.session, list[FileChanges](), None
        unstaged = [context.base_changes]
        staged_context = replace(context, base_changes=FileChanges())
        try:
            for index, write in enumerate(self._writes):
                # An append depends on no rows, so it needs no snapshot of the earlier writes.
                if write.operation.operation_type is not OperationType.APPEND or not index:
                    staged_context = _stage_changes(staged_context, unstaged)
                    unstaged = []
                with session.treat_as_read(write.staged_read_rows):
                    try:
                        changes = write.operation.plan_changes(
                            replace(staged_context, depends_on_read=write.depends_on_read)
                        )
                    except NothingToCommitError as error:
                        reason = error
                        continue
                planned.append(changes)
                unstaged.append(changes)
            if not planned:
                raise reason or NothingToCommitError("The transaction changes no rows.")
            net = _combine_changes(planned)
            if stage_last or net.added_delete_files:
                staged_context = _stage_changes(staged_context, unstaged)
            if net.added_delete_files:
                live_files = staged_context.history.current.find_files(net.rows)
                live_paths = {d.file_path for live_file in live_files for d in live_file.deletes}
                deletes = [file for file in net.added_delete_files if file.file_path in live_paths]
                net = replace(net, added_delete_files=deletes)
            if self.operation_type.replaces_scope:
                net = replace(net, rows=planned[0].rows)
            if reason:
                net = replace(net, winning_commits=[*net.winning_commits, *reason.winning_commits])
            return net, staged_context.history.current.snapshot
        finally:
            session.staged_snapshot_ids.clear()


def _move_context(context: PlanningContext, table: Table) -> PlanningContext:
    session, dataset = context.session, context.history.dataset
    history = CommitHistory(table, dataset, context.history.commit_log, session.identity)
    return replace(context, update=PendingTableUpdate(table, context.config), history=history)


def _stage_changes(context: PlanningContext, changes: Sequence[FileChanges]) -> PlanningContext:
    """Returns the context after a snapshot of `changes` that is never committed."""
    if not changes or changes == [FileChanges()]:
        return context
    net = _combine_changes(changes)
    if net.removed_data_files or net.removed_delete_files:
        context.history.current.find_files(net.rows)
    # A later write finds the values that an earlier one set.
    entries = {name: CheckpointEntry(text) for name, text in net.checkpoints.items()}
    net = replace(net, summary={"checkpoints": entries})
    commit = prepare_commit(
        OperationType.APPEND, net, Supersession(), context, assign_row_ids=False
    )
    context.session.staged_snapshot_ids.add(commit.record.snapshot_id)
    return _move_context(context, commit.build_staged_table())


def _combine_changes(steps: Sequence[FileChanges]) -> FileChanges:
    """Returns the net effect of changes that each apply to the result of the one before."""
    removed_paths = {f.path for step in steps for f in step.removed_data_files}
    removed_paths |= {f.file_path for step in steps for f in step.removed_delete_files}
    new_paths = {
        file.file_path
        for step in steps
        for file in (*step.added_data_files, *step.rewritten_data_files, *step.added_delete_files)
        if not any(file.file_path == live_file.path for live_file in step.removed_data_files)
    }
    transient_paths = removed_paths & new_paths

    def collect_files(attribute: str) -> list[Any]:
        files = (file for step in steps for file in getattr(step, attribute))
        return [f for f in files if getattr(f, "file", f).file_path not in transient_paths]

    summary = {name: value for step in steps for name, value in step.summary.items()}
    for name in summary.keys() & _ROW_COUNT_FIELDS:
        summary[name] = sum(step.summary.get(name) or 0 for step in steps)
    for step in steps:
        # A delete's join fields are only the columns of its filter.
        if "updated_row_count" in step.summary and "join_field_ids" in step.summary:
            summary["join_field_ids"] = step.summary["join_field_ids"]
    if "is_unchanged" in summary:
        summary["is_unchanged"] = all(step.summary.get("is_unchanged") for step in steps)
    return FileChanges(
        added_data_files=collect_files("added_data_files"),
        rewritten_data_files=collect_files("rewritten_data_files"),
        removed_data_files=collect_files("removed_data_files"),
        added_delete_files=collect_files("added_delete_files"),
        removed_delete_files=collect_files("removed_delete_files"),
        checkpoints={name: text for step in steps for name, text in step.checkpoints.items()},
        auxiliary_paths=[path for step in steps for path in step.auxiliary_paths],
        source_keys_by_file={
            path: keys
            for step in steps
            for path, keys in step.source_keys_by_file.items()
            if path not in transient_paths
        },
        rows=RowSet.union(step.rows for step in steps),
        key_rows={key: rows for step in steps for key, rows in step.key_rows.items()},
        summary=summary,
        winning_commits=[record for step in steps for record in step.winning_commits],
        note=" ".join(filter(None, (step.note for step in steps))),
    )
