"""Plans one table's part of a commit, against the table as it was loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pyiceberg.table import Table

from orca_core.commit.checkpoints import validate_checkpoints_are_unchanged
from orca_core.commit.history import CommitHistory
from orca_core.commit.idempotency import plan_supersession
from orca_core.commit.isolation import validate_isolation
from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.operations.retract import Retract
from orca_core.commit.ownership import record_table_owner
from orca_core.commit.planning import (
    FileChanges,
    NothingToCommitError,
    PlanningContext,
    TableWrite,
)
from orca_core.commit.prepared_commit import PreparedCommit, prepare_commit
from orca_core.commit.prior_commits import PriorCommits, find_prior_commits
from orca_core.commit.session import CommitSession
from orca_core.commit.supersession import Supersession, plan_removal
from orca_core.errors import UnsafeReplace
from orca_core.failpoints import Point
from orca_core.iceberg.checkpoint_log import CheckpointLog
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.staged_table import build_staged_table
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import RowSet


@dataclass(frozen=True)
class Recognition:
    """Prior commits stand for the write."""

    records: Sequence[CommitRecord]


@dataclass(frozen=True)
class PlannedChanges:
    operation_type: OperationType
    changes: FileChanges
    supersession: Supersession
    context: PlanningContext

    def prepare_commit(self, **summary_fields: object) -> PreparedCommit:
        changes = replace(self.changes, summary={**self.changes.summary, **summary_fields})
        return prepare_commit(self.operation_type, changes, self.supersession, self.context)


type TablePlan = PlannedChanges | Recognition | NothingToCommitError


class TablePlanner:
    def __init__(
        self, session: CommitSession, write: TableWrite, uncommitted_files: UncommittedFiles
    ) -> None:
        self.write, self.handle = write, write.handle
        self._session, self._uncommitted_files = session, uncommitted_files

    def load_history(self, table: Table) -> CommitHistory:
        session = self._session
        return CommitHistory(
            table, self.handle.dataset, session.recorder.commit_log, session.identity
        )

    def write_input_files(self, table: Table | None) -> Table | None:
        """Consumes and validates the input. Returns `table` with the write's schema changes."""
        try:
            update = self.write.operation.prepare_table(self.handle, table)
        except NothingToCommitError:
            return table
        history = self.load_history(update.table)
        self.write.operation.write_files(
            PlanningContext(self._session, update, history, self._uncommitted_files)
        )
        return build_staged_table(update)

    def plan_write(
        self, history: CommitHistory | None, trigger_failpoint: Callable[[Point], None]
    ) -> TablePlan:
        """`history` is None if the table doesn't exist."""
        try:
            return self._plan_write(history, trigger_failpoint)
        except NothingToCommitError as reason:
            return reason

    def _plan_write(
        self, history: CommitHistory | None, trigger_failpoint: Callable[[Point], None]
    ) -> PlannedChanges | Recognition:
        session, write, operation = self._session, self.write, self.write.operation
        update = operation.prepare_table(self.handle, history.table if history else None)
        update = record_table_owner(update, self.handle, session.hooks)
        history = history or self.load_history(update.table)
        log = CheckpointLog(history.table)
        if repairs := log.plan_commit_repairs():
            update = update.with_properties(repairs)
        context = PlanningContext(
            session,
            update,
            history,
            self._uncommitted_files,
            depends_on_read=write.depends_on_read,
            requires_snapshot=bool(write.checkpoints),
        )
        # After a conflict, a prior commit may be another attempt's.
        prior = find_prior_commits(session, history)
        if isinstance(operation, InputOperation):
            operation.resolve_operation_type(context)
            if not prior.partial_commits:
                self._validate_progress(operation, log, is_new_table=update.is_new_table)
            validate_checkpoints_are_unchanged(session, self.handle, log)

        supersession = self._plan_supersession(context, prior)
        if supersession.recognised:
            return Recognition(supersession.recognised)
        if not supersession.adopted:
            operation.write_files(context)
        trigger_failpoint(Point.WRITTEN)

        if (
            isinstance(operation, InputOperation)
            and not supersession.adopted
            and (record := validate_isolation(operation, context, prior))
        ):
            return Recognition([record])
        changes = self._plan_changes(context, supersession)
        if isinstance(operation, InputOperation) and operation.overwrites_schema:
            changes = _record_replaced_schema(changes, context)
        if texts := {**changes.checkpoints, **write.checkpoints}:
            entries = {**changes.summary.get("checkpoints", {}), **log.build_entries(texts)}
            changes = replace(changes, summary={**changes.summary, "checkpoints": entries})
        return PlannedChanges(operation.operation_type, changes, supersession, context)

    def _validate_progress(
        self, operation: InputOperation, log: CheckpointLog, *, is_new_table: bool
    ) -> None:
        """Skips a write of an incremental step that has no rows and no new checkpoint."""
        session, checkpoints = self._session, self.write.checkpoints
        is_incremental = bool(checkpoints) or (
            bool(session.checkpoint_versions) and not operation.operation_type.replaces_scope
        )
        if not is_incremental or operation.has_input_rows or is_new_table or self.write.is_refresh:
            return
        if all(log.has_text(name, text) for name, text in checkpoints.items()):
            raise NothingToCommitError("There are no new rows, and no new checkpoint.")

    def _plan_supersession(self, context: PlanningContext, prior: PriorCommits) -> Supersession:
        operation, session = self.write.operation, self._session
        if isinstance(operation, Retract):
            return operation.plan_supersession(context, prior)
        if not isinstance(operation, InputOperation):
            return Supersession()
        if any(record.summary.attempt > session.identity.attempt for record in prior.commits):
            # An attempt that was taken over must not take its successor's commit for its own.
            session.recorder.fence()
        supersession = plan_supersession(operation, context, prior)
        if prior.partial_commits:
            supersession = self._add_partial_commit(supersession, prior.partial_commits[0])
        handled = [*supersession.recognised, *supersession.superseded]
        session.get_table_state(self.handle).has_prior_commits = bool(
            any(record not in handled for record in prior.commits)
            or (supersession.recognised and prior.pending_intents)
        )
        session.followed_commits.update(
            record.snapshot
            for record in (*prior.commits, *prior.read_commits)
            if record.is_step_incomplete
            and not session.identity.is_same_run(record.summary)
            and not session.identity.started_before(record.summary)
        )
        return supersession

    def _add_partial_commit(self, supersession: Supersession, record: CommitRecord) -> Supersession:
        if self.write.is_refresh:
            return replace(supersession, overwritten=[*supersession.overwritten, record])
        if record.operation_type is OperationType.APPEND:
            return replace(supersession, retracted=[*supersession.retracted, record])
        return replace(supersession, reverted=[*supersession.reverted, record])

    def _plan_changes(self, context: PlanningContext, supersession: Supersession) -> FileChanges:
        operation = self.write.operation
        if supersession.adopted and isinstance(operation, InputOperation):
            key_rows = operation.source.get_scope(context).key_rows
            return FileChanges(rows=operation.get_scope(context), key_rows=key_rows)
        removal = plan_removal(supersession, context)
        superseded_ids = frozenset(record.snapshot_id for record in supersession.superseded)
        context = replace(context, base_changes=removal, superseded_ids=superseded_ids)
        try:
            return operation.plan_changes(context).apply_after(removal)
        except NothingToCommitError as reason:
            if any(record.summary.pending_checkpoint for record in supersession.superseded):
                return removal
            if not self.write.checkpoints or supersession.superseded:
                raise
            # The source has been consumed, although no row changes.
            return FileChanges(rows=RowSet(), summary={"is_unchanged": True}, note=str(reason))


def _record_replaced_schema(changes: FileChanges, context: PlanningContext) -> FileChanges:
    schema_id = context.history.table.metadata.current_schema_id
    if schema_id == context.config.schema.schema_id:
        return changes
    if changes.winning_commits:
        raise UnsafeReplace(
            f"{context.session.identity} replaces the schema of {context.history.name}, which "
            f"would drop columns from the rows of a later run's {changes.winning_commits[0]}. "
            "Nothing was written. Start a fresh run."
        )
    return replace(changes, summary={**changes.summary, "replaced_schema_id": schema_id})
