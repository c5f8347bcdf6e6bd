"""Runs an orchestrator's checks on staged snapshots, and keeps the rows that they reject."""

import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pyiceberg.table import Table

from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.planning import TableWrite
from orca_core.commit.prepared_commit import PreparedCommit
from orca_core.commit.snapshot_comparison import have_rows_changed
from orca_core.commit.table_commit import PlannedChanges
from orca_core.errors import CheckFailed
from orca_core.iceberg.directories import REJECTED_DIRECTORY
from orca_core.iceberg.file_io import UncommittedFiles, copy_file
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.row_set import RowSet

if TYPE_CHECKING:
    from orca_core.ctx import Ctx


class PreCommitChecks:
    """The checks of one transaction, across its conflicts."""

    def __init__(self, ctx: Ctx, writes: Sequence[TableWrite]) -> None:
        self._ctx = ctx
        datasets = [str(w.handle) for w in writes if isinstance(w.operation, InputOperation)]
        self._validator = ctx.session.hooks.get_validator(datasets) if datasets else None
        self._checked_reads: dict[str, tuple[Table, RowSet]] | None = None

    def validate_commits(
        self, commits: Mapping[str, tuple[PlannedChanges, PreparedCommit]]
    ) -> None:
        if self._validator is None:
            return
        staged_tables = {name: commit.build_staged_table() for name, (_, commit) in commits.items()}
        if self._are_checked_rows_unchanged(staged_tables):
            return
        check_ctx = self._ctx.create_check_ctx(staged_tables)
        try:
            self._validator(check_ctx)
        except CheckFailed:
            for dataset, (plan, _) in commits.items():
                self._keep_rejected_rows(dataset, plan)
            raise
        session = check_ctx.session
        self._checked_reads = {
            pin.dataset: (staged_tables[pin.dataset], session.read_rows[pin.table])
            for pin in session.reads
            if pin.dataset in staged_tables
        }

    def _are_checked_rows_unchanged(self, staged_tables: Mapping[str, Table]) -> bool:
        if self._checked_reads is None:
            return False
        for dataset, (checked_table, rows) in self._checked_reads.items():
            table = staged_tables.get(dataset)
            if table is None or table.schema() != checked_table.schema():
                return False
            snapshots = checked_table.current_snapshot(), table.current_snapshot()
            if have_rows_changed(TableConfig.from_table(table), *snapshots, rows):
                return False
        return True

    def _keep_rejected_rows(self, dataset: str, plan: PlannedChanges) -> None:
        config, copies = plan.context.config, UncommittedFiles()
        directory = f"{config.location.rstrip('/')}/{REJECTED_DIRECTORY}/{uuid.uuid4().hex}"
        files = plan.changes.added_data_files
        paths = [f"{directory}/{index:05}.parquet" for index in range(len(files))]
        # Recorded first, so that maintenance finds the copies even after a crash.
        if self._ctx.recorder.record_rejected_write(dataset, config.location, paths):
            for file, path in zip(files, paths, strict=True):
                copy_file(config.io, file.file_path, path, copies)
