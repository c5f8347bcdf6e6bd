"""Undoes a run: every table is validated, and then all are changed in one transaction."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import override

from pyiceberg.table import Table

from orca_core.commit.checkpoints import plan_checkpoint_undo
from orca_core.commit.history import CommitHistory
from orca_core.commit.planning import (
    FileChanges,
    NothingToCommitError,
    PlanningContext,
    WriteOperation,
)
from orca_core.commit.protocol import commit_operations
from orca_core.errors import CannotUndo, NoSuchDataset, UnsupportedTable
from orca_core.iceberg.snapshot_log import build_table_snapshot, is_compaction
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate, stage_schema_restoration
from orca_core.lineage import find_run
from orca_core.maintenance import rewrite_data_files
from orca_core.maintenance.maintained_table import MaintainedTable
from orca_core.maintenance.options import SkippedWrite, TableUndo, UndoReport
from orca_core.maintenance.undo_plan import UndoPlan
from orca_core.model.commits import CommitRecord, CommitState
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import RowSet
from orca_core.orchestrator import SilentHooks
from orca_core.recorder import Recorder
from orca_core.run import LakeResources, open_run
from orca_core.state.undo_store import UndoStore

PIPELINE = "orca.undo"


def undo_run(resources: LakeResources, run: int | str, dry_run: bool) -> UndoReport:
    """Reverts a run's commits, or raises `CannotUndo`. A dry run only validates and reports."""
    store = UndoStore(resources.state, find_run(resources.state, run))
    pipeline = store.get_pipeline()
    if pipeline in (PIPELINE, rewrite_data_files.PIPELINE):
        raise CannotUndo(
            f"Run {store.run} belongs to the internal pipeline {pipeline}, and can't be undone. "
            "To restore the rows that an undo removed, run their pipeline again."
        )
    store.validate_run_is_inactive()
    operations = _plan_operations(resources, store)
    if dry_run:
        tables = [undo.plan.build_report() for undo in operations if undo.plan.commits]
    else:
        store.fence_run()
        # The run may have committed between the first plan and the fence.
        operations = _plan_operations(resources, store)
        for undo in operations:
            undo.target.resolve_intents()
        operations = [undo for undo in operations if undo.plan.requires_commit]
        tables = _commit_operations(resources, store.run, operations) if operations else []
        store.mark_undone()
    skipped_writes = (
        SkippedWrite(*write, tuple(sorted(keys)))
        for write, keys in sorted(store.find_skipped_writes().items())
    )
    return UndoReport(store.run, pipeline, tuple(tables), tuple(skipped_writes))


class _Undo(WriteOperation):
    operation_type = OperationType.UNDO
    plan: UndoPlan

    def __init__(
        self,
        target: MaintainedTable,
        store: UndoStore,
        records: Sequence[CommitRecord],
        undone_ids: Collection[int],
    ) -> None:
        self.target, self._store = target, store
        self._records, self._undone_ids = records, undone_ids

    def update_plan(self, history: CommitHistory) -> None:
        self.plan = UndoPlan(history, self._records)
        self.plan.revert_commits(self._store, self._undone_ids)
        self._validate_schema_is_restorable(history)
        commits = sorted(self.plan.commits, key=lambda record: record.snapshot.position)
        self._checkpoints = plan_checkpoint_undo(history.table, commits)

    def retain_snapshots(self, recorder: Recorder) -> None:
        """Prevents the expiry of the snapshots whose files are about to be restored."""
        table, dataset = self.plan.history.table, self.target.dataset
        snapshots = [build_table_snapshot(table, dataset, s) for s in self.plan.required_snapshots]
        if not recorder.retain_snapshots(snapshots):
            raise CannotUndo(f"In {dataset}, maintenance is expiring the snapshots that it needs.")

    @override
    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        record = self._find_schema_replacement()
        if table and record and record.summary.replaced_schema_id is not None:
            return stage_schema_restoration(table, record.summary.replaced_schema_id)
        return super().prepare_table(handle, table)

    def _find_schema_replacement(self) -> CommitRecord | None:
        records = (r for r in self.plan.commits if r.summary.replaced_schema_id is not None)
        return min(records, key=lambda record: record.snapshot.position, default=None)

    def _validate_schema_is_restorable(self, history: CommitHistory) -> None:
        if (replacement := self._find_schema_replacement()) is None:
            return
        undone_ids = {record.snapshot_id for record in self._records}
        for snapshot in history.ancestors.values():
            if snapshot.snapshot_id == replacement.snapshot_id:
                return
            record = history.parse_commit(snapshot)
            if record and record.operation_type.is_maintenance:
                undone_ids.update(record.summary.undoes)
            elif snapshot.snapshot_id not in undone_ids and not is_compaction(snapshot):
                raise CannotUndo(
                    f"In {history.name}, {replacement} replaced the schema, and snapshot "
                    f"{snapshot.snapshot_id} has rows in the new one."
                )

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        self.target.validate_table(context.history.table)
        self.update_plan(context.history)
        if not self.plan.requires_commit:
            raise NothingToCommitError("Another process has undone it.")
        self.retain_snapshots(context.session.recorder)
        commits = self.plan.commits
        return replace(
            self.plan.planner.write_changes(context.uncommitted_files),
            rows=RowSet.union(record.rows for record in commits),
            key_rows={
                key: RowSet.loads(text)
                for record in commits
                for key, text in record.key_rows.items()
            },
            summary={
                "undoes": tuple(record.snapshot_id for record in commits),
                "keys": self.plan.keys,
                "checkpoints": self._checkpoints,
            },
        )


def _plan_operations(resources: LakeResources, store: UndoStore) -> list[_Undo]:
    records_by_table: defaultdict[tuple[str, str], list[CommitRecord]] = defaultdict(list)
    for record in store.find_commits():
        records_by_table[record.snapshot.dataset, record.snapshot.table_uuid].append(record)
    undone_ids = store.find_undone_snapshot_ids()
    operations, errors = [], []
    for (dataset, table_uuid), records in records_by_table.items():
        undo = _Undo(MaintainedTable(resources, dataset, table_uuid), store, records, undone_ids)
        try:
            if not dataset:
                raise CannotUndo(f"The table at {records[0].snapshot.table} has no dataset name.")
            undo.update_plan(undo.target.load_history())
            operations.append(undo)
        except NoSuchDataset as error:
            # An uncommitted intent may have been the request that creates the table.
            if any(
                record.state is not CommitState.PENDING and record.snapshot_id not in undone_ids
                for record in records
            ):
                errors.append(str(error))
        except (CannotUndo, UnsupportedTable) as error:
            errors.append(str(error))
    if errors:
        raise CannotUndo(
            f"Run {store.run} can't be undone, and no table was changed. {' '.join(errors)} Undo "
            "any later runs first, or write the correct rows with a new run."
        )
    return operations


def _commit_operations(
    resources: LakeResources, run_number: int, operations: Sequence[_Undo]
) -> list[TableUndo]:
    datasets = [undo.target.dataset for undo in operations]
    with (
        open_run(resources, PIPELINE, hooks=SilentHooks()) as run,
        run.step(f"undo run {run_number}", writes=datasets) as ctx,
    ):
        try:
            for undo in operations:
                undo.retain_snapshots(ctx.recorder)
            outcomes = commit_operations(ctx, [(undo.target.handle, undo) for undo in operations])
        except CannotUndo as error:
            raise CannotUndo(
                f"A table changed while run {run_number} was being undone. {error} Undo the later "
                f"runs, then undo run {run_number} again."
            ) from None
    return [
        undo.plan.build_report(outcome.snapshot_id)
        for undo, outcome in zip(operations, outcomes, strict=True)
        if outcome.status != "skipped" and undo.plan.commits
    ]
