"""The commit protocol, which every change to a table's rows or files goes through."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from pyiceberg.exceptions import TableAlreadyExistsError
from pyiceberg.table import Table

from orca_core.commit.history import CommitHistory
from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.operations.retract import Retract
from orca_core.commit.outcomes import build_outcome, build_skipped_outcome, log_outcome
from orca_core.commit.partial_commits import CheckpointFence
from orca_core.commit.planning import NothingToCommitError, TableWrite, WriteOperation
from orca_core.commit.pre_commit_checks import PreCommitChecks
from orca_core.commit.prepared_commit import PreparedCommit
from orca_core.commit.request_tracker import CommitRequestTracker
from orca_core.commit.table_commit import PlannedChanges, Recognition, TablePlan, TablePlanner
from orca_core.commit.transaction_members import build_member
from orca_core.errors import Fenced, StorageError
from orca_core.failpoints import Point, trigger_failpoint
from orca_core.iceberg import catalog_client
from orca_core.iceberg.catalog_client import CommitConflictError, CommitStateUnknownError
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.commits import CommitRecord, Outcome
from orca_core.model.row_set import RowSet
from orca_core.model.summary import CHECKPOINT_ADVANCED

if TYPE_CHECKING:
    from orca_core.ctx import Ctx


def commit_operation(ctx: Ctx, handle: TableHandle, operation: WriteOperation) -> Outcome:
    """Commits an operation exactly once, however often its step is attempted."""
    return commit_operations(ctx, [(handle, operation)])[0]


def commit_operations(
    ctx: Ctx, operations: Sequence[tuple[TableHandle, WriteOperation]]
) -> list[Outcome]:
    """Commits one operation for each of several tables, as one transaction."""
    writes = [TableWrite(handle, operation) for handle, operation in operations]
    return commit_writes(ctx, writes, UncommittedFiles())


def commit_writes(
    ctx: Ctx, writes: Sequence[TableWrite], uncommitted_files: UncommittedFiles
) -> list[Outcome]:
    """Where the catalog has no atomic transactions, `writes` are committed in their order."""
    session = ctx.session
    with session.lock:
        for write in writes:
            if isinstance(write.operation, InputOperation):
                session.get_table_state(write.handle).on_rerun = write.operation.on_rerun
        outcomes = _CommitLoop(ctx, writes, uncommitted_files).run_until_committed()
        for write, outcome in zip(writes, outcomes, strict=True):
            if outcome.status != "skipped" or not isinstance(write.operation, Retract):
                log_outcome(session, write.handle, outcome)
                session.get_table_state(write.handle).outcomes.append(outcome)
                session.hooks.on_commit(ctx, str(write.handle), outcome)
        return outcomes


@dataclass(eq=False)
class _TableProgress:
    planner: TablePlanner
    table: Table | None = None
    """As it was last loaded or, once there is a `commit`, as it was committed."""
    history: CommitHistory | None = None
    plan: TablePlan | None = None
    commit: PreparedCommit | None = None

    @property
    def name(self) -> str:
        return str(self.planner.handle)

    @property
    def records(self) -> Sequence[CommitRecord]:
        """The commits that stand for the write."""
        if self.commit:
            return [self.commit.record]
        return self.plan.records if isinstance(self.plan, Recognition) else []


class _CommitLoop:
    def __init__(
        self, ctx: Ctx, writes: Sequence[TableWrite], uncommitted_files: UncommittedFiles
    ) -> None:
        self._ctx, self._session = ctx, ctx.session
        self._tables = [
            _TableProgress(TablePlanner(ctx.session, write, uncommitted_files)) for write in writes
        ]
        handles = [write.handle for write in writes]
        self._is_atomic = catalog_client.can_commit_atomically([h.catalog for h in handles])
        self._tracker = CommitRequestTracker(
            ctx.session, list(map(str, handles)), uncommitted_files
        )
        self._checks = PreCommitChecks(ctx, writes)
        self._fence = None
        if not self._is_atomic and writes[-1].checkpoints and writes[-1].handle.dataset:
            self._fence = CheckpointFence(ctx.session, writes[-1])

    def run_until_committed(self) -> list[Outcome]:
        with self._tracker:
            while True:
                try:
                    self._try_commit()
                    return self._record_results()
                except CommitConflictError, TableAlreadyExistsError, CommitStateUnknownError:
                    self._tracker.back_off()
                except StorageError as error:
                    if not any(_has_snapshot_expired(table, error) for table in self._tables):
                        raise
                    self._tracker.back_off()

    def _try_commit(self) -> None:
        session, tracker = self._session, self._tracker
        # 1. Load the tables. An earlier request may have succeeded without a response.
        for progress in self._get_uncommitted():
            self._load_table(progress)
        histories = {p.name: p.history for p in self._get_uncommitted() if p.history}
        successful_request = tracker.find_successful_request(histories)
        for progress in self._get_uncommitted():
            if commit := successful_request.get(progress.name):
                self._mark_committed(progress, commit, commit.build_staged_table())

        if self._fence and self._tables[-1].commit is None:
            self._fence.validate_table(self._tables[-1].table)

        # 2 to 4. Compare with prior commits, write the files, validate the reads, and plan.
        for progress in self._get_uncommitted():
            progress.plan = progress.planner.plan_write(
                progress.history, partial(self._trigger_failpoint, progress)
            )
        plans = {p: p.plan for p in self._get_uncommitted() if isinstance(p.plan, PlannedChanges)}
        if not plans:
            return
        tracker.check_deadline()
        commits = self._prepare_commits(plans)
        self._checks.validate_commits({p.name: (plans[p], commit) for p, commit in commits.items()})
        if self._fence:
            self._fence_partial_commits(self._fence, plans.values())

        for request in [list(commits)] if self._is_atomic else [[p] for p in commits]:
            # 5. Record the intents, and fence.
            for progress in request:
                self._record_intent(plans[progress], commits[progress])
                self._trigger_failpoint(progress, Point.INTENDED)
            session.recorder.fence()
            for progress in request:
                self._trigger_failpoint(progress, Point.FENCED)
            # 6. Commit if the tables are still at the loaded snapshots. Otherwise start again.
            tables = tracker.submit_request({p.name: commits[p] for p in request})
            for progress, table in zip(request, tables, strict=True):
                self._mark_committed(progress, commits[progress], table)

    def _fence_partial_commits(
        self, fence: CheckpointFence, plans: Iterable[PlannedChanges]
    ) -> None:
        superseded = (record for plan in plans for record in plan.supersession.superseded)
        partial_ids = {r.snapshot_id for r in superseded if r.summary.pending_checkpoint}
        if partial_ids - fence.fenced_ids:
            loop = _CommitLoop(self._ctx, [fence.build_write()], UncommittedFiles())
            loop.run_until_committed()
            fence.record_commit(loop.get_records()[0], partial_ids)
            raise CommitConflictError("The fence has changed the checkpoint's table.")

    def get_records(self) -> list[CommitRecord]:
        return [record for progress in self._tables for record in progress.records]

    def _get_uncommitted(self) -> list[_TableProgress]:
        return [progress for progress in self._tables if progress.commit is None]

    def _load_table(self, progress: _TableProgress) -> None:
        table = progress.table = progress.planner.handle.load_table()
        if table and (directory := self._session.state_directory):
            directory.validate_table_writers(table, self._session.identity.pipeline)
        self._trigger_failpoint(progress, Point.LOADED)
        progress.history = progress.planner.load_history(table) if table else None

    def _prepare_commits(
        self, plans: dict[_TableProgress, PlannedChanges]
    ) -> dict[_TableProgress, PreparedCommit]:
        members = {p: build_member(plan.context.history) for p, plan in plans.items()}
        commits = {}
        for progress, plan in plans.items():
            others = tuple(m for other, m in members.items() if other is not progress and m.dataset)
            fields: dict[str, object] = {
                "transaction_members": others,
                "is_non_atomic": bool(others) and not self._is_atomic,
            }
            if any(p.planner.write.checkpoints for p in (plans if self._is_atomic else [progress])):
                fields["checkpoint_position"] = CHECKPOINT_ADVANCED
            if self._fence and (last := self._tables[-1]) in plans:
                table = plans[last].context.history.table
                if progress is last:
                    names = [p.name for p in self._tables[:-1] if p.commit or p in plans]
                    completions = self._fence.build_completions(table, names)
                    fields["checkpoints"] = {**plan.changes.summary["checkpoints"], **completions}
                elif not progress.planner.write.checkpoints:
                    pending = self._fence.build_pending_checkpoint(table, progress.name)
                    fields["pending_checkpoint"] = pending
            commits[progress] = plan.prepare_commit(**fields)
            self._trigger_failpoint(progress, Point.PLANNED)
        return commits

    def _record_intent(self, plan: PlannedChanges, commit: PreparedCommit) -> None:
        history = plan.context.history
        committed, aborted = history.classify_intents(history.related_commits.values())
        if committed or aborted:
            self._session.recorder.resolve_intents(committed, aborted)
        self._record_skipped_rows(plan.changes.winning_commits)
        self._tracker.record_intent(commit)

    def _mark_committed(
        self, progress: _TableProgress, commit: PreparedCommit, table: Table
    ) -> None:
        progress.commit, progress.table = commit, table
        self._trigger_failpoint(progress, Point.COMMITTED)

    def _record_results(self) -> list[Outcome]:
        """7. Acknowledges the commits of all the tables together."""
        session = self._session
        records = self.get_records()
        is_new = any(progress.commit for progress in self._tables)
        if not is_new and not all(session.identity.is_same_run(r.summary) for r in records):
            session.recorder.fence()
        if records and not session.record_commits([(r.snapshot, r) for r in records]):
            if not is_new:
                raise CommitConflictError("Another attempt is superseding the prior commit.")
            raise Fenced(
                f"{session.identity} committed {records[0]} to {self._tables[0].name}, "
                "but a later attempt is superseding it. Use that attempt's result."
            )
        return [self._complete_write(progress) for progress in self._tables]

    def _complete_write(self, progress: _TableProgress) -> Outcome:
        session, write, table = self._session, progress.planner.write, progress.table
        if table:
            session.commit_counts[table.location()] += 1
        if not progress.records:
            assert isinstance(progress.plan, NothingToCommitError)
            self._record_skipped_rows(progress.plan.winning_commits)
            return build_skipped_outcome(write, table, progress.plan, session.identity.keys)
        assert table is not None
        record, state = progress.records[-1], session.get_table_state(write.handle)
        state.is_refreshed |= write.is_refresh
        if record.operation_type.replaces_scope:
            state.replaced_rows = RowSet.union([state.replaced_rows, record.rows])
        versions = session.checkpoint_versions.get(str(write.handle), {})
        for name in versions.keys() & record.summary.checkpoints.keys():
            versions[name] = record.summary.checkpoints[name].version
        self._trigger_failpoint(progress, Point.RECORDED)
        return build_outcome(write, table, progress.records, progress.commit)

    def _record_skipped_rows(self, winning_commits: Sequence[CommitRecord]) -> None:
        if winning_commits:
            session = self._session
            session.recorder.record_skipped_write(winning_commits, session.identity.keys)

    def _trigger_failpoint(self, progress: _TableProgress, point: Point) -> None:
        trigger_failpoint(point, self._ctx, progress.planner.handle.dataset)


def _has_snapshot_expired(progress: _TableProgress, error: StorageError) -> bool:
    """Maintenance may delete the loaded snapshot's files once the table has advanced."""
    if progress.table is None or not isinstance(error.__cause__, FileNotFoundError):
        return False
    current = progress.planner.handle.load_table()
    return current is not None and current.metadata_location != progress.table.metadata_location
