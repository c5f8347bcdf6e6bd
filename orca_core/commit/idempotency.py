"""Applies the rerun decision table to a write and its prior commits."""

from collections.abc import Sequence
from dataclasses import replace

from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.planning import NothingToCommitError, PlanningContext
from orca_core.commit.prior_commits import (
    PriorCommits,
    find_other_runs_appends,
    find_step_commits,
    has_writer_failed,
)
from orca_core.commit.row_comparison import RowComparison
from orca_core.commit.supersession import Supersession
from orca_core.errors import CannotSupersede, RerunMismatch
from orca_core.model.commits import Acknowledgement, CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.partitions import format_partition_keys
from orca_core.model.rerun import RerunDecision, decide_rerun
from orca_core.model.visibility import CommitStatus

_MAX_LISTED_ITEMS = 8


def plan_supersession(
    operation: InputOperation, context: PlanningContext, prior: PriorCommits
) -> Supersession:
    planner_class = (
        _AppendPlanner if operation.operation_type is OperationType.APPEND else _OverwritePlanner
    )
    return planner_class(operation, context, prior).plan_supersession()


class _SupersessionPlanner:
    def __init__(
        self, operation: InputOperation, context: PlanningContext, prior: PriorCommits
    ) -> None:
        self._operation, self._context, self._prior = operation, context, prior
        self._session, self._history = context.session, context.history
        self._identity = context.session.identity
        self._comparison = RowComparison(operation, context)
        self._commit_number = self._session.commit_counts[context.config.location]
        # Keeping other rows in place of this write's would move its checkpoint past lost rows.
        is_skip_unsafe = operation.on_rerun == "skip" and context.requires_snapshot
        self._on_rerun = None if is_skip_unsafe else operation.on_rerun
        if operation.on_rerun == "replace":
            self._validate_prior_commits_are_unread()

    def _validate_prior_commits_are_unread(self) -> None:
        for record in self._prior.read_commits:
            if not self._identity.started_before(record.summary):
                raise CannotSupersede(
                    f'{self._identity} has on_rerun="replace", but it has read {record} of '
                    f"{self._history.name}, which it would remove. Nothing was written. Omit "
                    "on_rerun, or set it in the asset's metadata or the run's tags, where it "
                    "applies before the read."
                )

    def _validate_status_is_known(self, records: Sequence[CommitRecord]) -> None:
        for record in records:
            if self._history.get_commit_status(record) is CommitStatus.UNKNOWN:
                raise self._history.build_unknown_status_error(record)

    def _has_same_provenance(self, record: CommitRecord) -> bool:
        """Returns whether the commit's lineage and order are right for this attempt too."""
        summary, session = record.summary, self._session
        pins = session.pinned | {pin.table: pin.snapshot_id for pin in session.reads}
        return (
            self._identity.is_same_run(summary)
            and {*summary.keys, *summary.skipped_keys} == set(self._identity.keys)
            and all(pins.get(table, pin) == pin for table, pin in summary.reads.items())
            and self._context.config.schema.fields == self._history.config.schema.fields
        )

    def _is_being_superseded(self, record: CommitRecord) -> bool:
        """Recognition makes no snapshot, so it would not stop a paused attempt's commit."""
        return record.acknowledgement is Acknowledgement.REVOKED or any(
            record.snapshot_id in intent.summary.supersedes
            for intent in self._prior.pending_intents
        )

    def _covers_keys(self, record: CommitRecord) -> bool:
        """An append's rows can't be separated by key, so superseding it needs all of its keys."""
        return set(self._identity.keys).issuperset(record.keys)

    def _is_later(self, record: CommitRecord) -> bool:
        return self._identity.started_before(record.summary)

    def _build_mismatch_error(self, commits: Sequence[CommitRecord]) -> RerunMismatch:
        identity, summary = self._identity, commits[-1].summary
        writer = f"attempt {summary.attempt}"
        if not identity.is_same_run(summary):
            writer += f" of run {summary.run}"
        columns = self._comparison.find_differing_columns(commits)
        if columns is None:
            difference = "whose files are no longer available to compare"
        else:
            difference = f"differing columns: {_format_items(columns) or 'none on its own'}"
        return RerunMismatch(
            f'Attempt {identity.attempt} of step "{identity.step}" appends '
            f"{self._comparison.input_row_count} rows to {self._history.name}, but {writer} "
            f"committed {sum(record.row_count for record in commits)} different rows (snapshot "
            f"{_format_items([record.snapshot_id for record in commits])}, {difference}). Nothing "
            'was written. Set on_rerun to "append" to keep both, "replace" to remove the earlier '
            'rows, or "skip" to keep only those.'
        )


class _OverwritePlanner(_SupersessionPlanner):
    """For a replace or an upsert."""

    def plan_supersession(self) -> Supersession:
        operation, identity = self._operation, self._identity
        commits = [record for record in self._prior.commits if not self._is_later(record)]
        if not commits:
            return Supersession()
        is_read_modify_write = self._context.has_read_table
        self._validate_status_is_known(
            [
                record
                for record in commits
                if record.operation_type is OperationType.APPEND
                or (is_read_modify_write and record.is_step_incomplete)
                or (
                    identity.is_same_run(record.summary)
                    and not record.operation_type.replaces_scope
                )
            ]
        )
        counterpart = self._find_counterpart(commits)
        decision = decide_rerun(
            operation.operation_type,
            operation.on_rerun,
            has_same_rows=counterpart is not None and self._comparison.has_same_rows(counterpart),
            contains_prior_rows=False,
            is_acknowledged=True,
        )
        if counterpart and decision is RerunDecision.RECOGNISE:
            return Supersession(recognised=[counterpart])
        overwritten, retracted, reverted = [], [], []
        scope = operation.get_scope(self._context)
        for record in commits:
            if operation.operation_type.replaces_scope and not record.rows - scope:
                overwritten.append(record)
            elif operation.on_rerun == "replace" and self._covers_keys(record):
                reverted.append(record)
            elif record.operation_type is OperationType.APPEND:
                if not record.is_acknowledged and self._covers_keys(record):
                    retracted.append(record)
            elif record.operation_type.replaces_scope or (
                record.operation_type is not operation.operation_type
            ):
                continue
            elif not operation.appends_rows:
                overwritten.append(record)
            elif record.summary.commit_number == self._commit_number:
                # A transaction that also appends would double those rows if it were applied again.
                if not record.is_acknowledged or self._comparison.has_same_rows(record):
                    reverted.append(record)
                elif self._on_rerun == "skip":
                    return Supersession(recognised=[record])
                elif self._on_rerun is None:
                    raise self._build_mismatch_error([record])
        return Supersession(overwritten=overwritten, retracted=retracted, reverted=reverted)

    def _find_counterpart(self, commits: Sequence[CommitRecord]) -> CommitRecord | None:
        """Returns the prior commit that can stand for this write if it has the same rows.

        The order of overwrites matters, so it must have this write's commit number, and no write
        that belongs before it may have been applied after it.
        """
        identity, table_state = self._identity, self._session.tables.get(self._history.name)
        candidates = [r for r in commits if r.summary.commit_number == self._commit_number]
        has_new_snapshot = table_state is not None and table_state.has_new_snapshot
        if not candidates or has_new_snapshot or self._context.requires_snapshot:
            return None
        record = candidates[-1]
        is_reordered = any(
            other.snapshot.position > record.snapshot.position
            and other.summary.commit_number <= self._commit_number
            and not self._is_later(other)
            and self._history.is_ancestor(other)
            for other in find_step_commits(self._session, self._history)
        )
        # Applying a read-modify-write again on a newer snapshot would repeat its effect.
        is_repeatable = self._context.has_read_table and (
            identity.is_same_run(record.summary) or record.is_step_incomplete
        )
        if (
            record.operation_type is self._operation.operation_type
            and (is_repeatable or self._has_same_provenance(record))
            and not (record.operation_type.replaces_scope and self._has_other_scope(record))
            and self._history.get_commit_status(record) is CommitStatus.APPLIED
            and not is_reordered
            and not self._is_being_superseded(record)
        ):
            return record
        return None

    def _has_other_scope(self, record: CommitRecord) -> bool:
        scope = self._operation.get_scope(self._context)
        return bool(
            record.rows - scope or (scope - record.rows and not record.summary.skipped_keys)
        )


class _AppendPlanner(_SupersessionPlanner):
    def plan_supersession(self) -> Supersession:
        commits = [record for record in self._prior.commits if self._is_comparable(record)]
        self._validate_status_is_known(commits)
        if (record := self._find_same_rows(commits)) is not None:
            return self._recognise_commit(record, can_adopt=not self._is_later(record))
        supersession = self._compare_with_prior_commits(commits) if commits else Supersession()
        return supersession if supersession.recognised else self._add_failed_runs(supersession)

    def _is_comparable(self, record: CommitRecord) -> bool:
        if record.operation_type is OperationType.APPEND:
            return True
        return record.summary.commit_number == self._commit_number

    def _find_same_rows(self, commits: Sequence[CommitRecord]) -> CommitRecord | None:
        """A retry may continue in mid-source, so a commit with any number can have the rows."""
        ordered = sorted(commits, key=lambda r: r.summary.commit_number != self._commit_number)
        for record in ordered:
            is_candidate = record.operation_type is OperationType.APPEND and (
                record.output_paths is None or record.row_count == self._comparison.input_row_count
            )
            if is_candidate and self._comparison.has_same_rows(record):
                return record
        return None

    def _recognise_commit(self, record: CommitRecord, *, can_adopt: bool) -> Supersession:
        can_adopt = (
            can_adopt
            and self._covers_keys(record)
            and self._history.get_output_paths(record) is not None
        )
        needs_snapshot = not self._has_same_provenance(record) and can_adopt
        if needs_snapshot or self._context.requires_snapshot or self._is_being_superseded(record):
            return Supersession(adopted=record)
        return Supersession(recognised=[record])

    def _compare_with_prior_commits(self, commits: Sequence[CommitRecord]) -> Supersession:
        on_rerun, comparison = self._on_rerun, self._comparison
        protected = [record for record in commits if self._is_protected(record)]
        is_separable = all(
            record.operation_type is OperationType.APPEND and self._covers_keys(record)
            for record in protected
        )
        decision = decide_rerun(
            OperationType.APPEND,
            on_rerun,
            has_same_rows=False,
            contains_prior_rows=(
                not on_rerun and is_separable and comparison.contains_prior_rows(protected)
            ),
            is_acknowledged=bool(protected),
        )
        later_commits = [record for record in commits if self._is_later(record)]
        if decision is RerunDecision.KEEP_BOTH:
            return Supersession()
        if decision is RerunDecision.KEEP_PRIOR:
            return self._keep_prior_commits(commits)
        if later_commits and self._is_covered_by(later_commits):
            is_redundant = decision is RerunDecision.MISMATCH and comparison.is_contained_in(
                commits
            )
            if on_rerun == "replace" or is_redundant:
                reason = f"A later run of this step has committed {later_commits[-1]}."
                raise NothingToCommitError(reason, later_commits)
        for record in commits:
            if not self._covers_keys(record):
                raise CannotSupersede(
                    f"{self._identity} writes {format_partition_keys(self._identity.keys)} to "
                    f"{self._history.name}, but the prior {record} holds "
                    f"{format_partition_keys(record.keys)}. Nothing was written. Run all of those "
                    "partitions in one run."
                )
        if decision is RerunDecision.MISMATCH:
            raise self._build_mismatch_error(protected)
        appends = [record for record in commits if record.operation_type is OperationType.APPEND]
        return Supersession(retracted=appends, reverted=[r for r in commits if r not in appends])

    def _is_protected(self, record: CommitRecord) -> bool:
        """Returns whether the commit may hold the only copy of its rows."""
        is_unacknowledged_append = (
            record.operation_type is OperationType.APPEND and not record.is_acknowledged
        )
        return self._is_later(record) or not (
            is_unacknowledged_append and self._covers_keys(record)
        )

    def _is_covered_by(self, commits: Sequence[CommitRecord]) -> bool:
        return {key for record in commits for key in record.keys}.issuperset(self._identity.keys)

    def _keep_prior_commits(self, commits: Sequence[CommitRecord]) -> Supersession:
        counterparts = [r for r in commits if r.summary.commit_number == self._commit_number]
        if not counterparts:
            return Supersession()
        if not self._is_covered_by(counterparts):
            raise self._build_mismatch_error(counterparts)
        if any(map(self._is_being_superseded, counterparts)):
            return Supersession(adopted=counterparts[-1])
        return Supersession(recognised=counterparts)

    def _add_failed_runs(self, supersession: Supersession) -> Supersession:
        """Handles the appends that aren't prior commits, but that the input may repeat.

        They are those of a failed run that this run follows, and those that the step has read.
        """
        session, comparison, notes = self._session, self._comparison, []
        failed = [
            record
            for record in self._prior.read_commits
            if record.operation_type is OperationType.APPEND
            and record.row_count
            and (record.is_step_incomplete or self._identity.is_same_run(record.summary))
            and not self._is_later(record)
        ]
        for record in find_other_runs_appends(session, self._history):
            if has_writer_failed(session, record) or (
                not record.is_acknowledged
                and comparison.contains_prior_rows([record])
                and has_writer_failed(session, record, wait=True)
            ):
                failed.append(record)
        candidates = [record for record in failed if self._covers_keys(record)]
        # A source can still redeliver an unacknowledged batch, or one from after this run's start.
        session.followed_commits.update(
            record.snapshot
            for record in candidates
            if record.is_acknowledged and not self._is_later(record)
        )
        if not supersession.superseded and (duplicate := self._find_same_rows(candidates)):
            return self._recognise_commit(duplicate, can_adopt=True)
        retracted = list(supersession.retracted)
        for record in failed:
            # Rows that the input has only once can't stand for two commits.
            counted = [*filter(self._is_protected, supersession.retracted)]
            counted += [r for r in retracted if r in failed]
            if (
                record in candidates
                and self._operation.on_rerun != "append"
                and comparison.contains_prior_rows([*counted, record])
            ):
                retracted.append(record)
            elif not session.has_read_commit(record):
                notes.append(
                    f"Run {record.summary.run} failed after it appended {record.row_count} rows "
                    f"in snapshot {record.snapshot_id}, which are in the table too. If they are "
                    f"unwanted, remove them with `orca undo {record.summary.run}`."
                )
        return replace(supersession, retracted=retracted, note=" ".join(notes))


def _format_items(items: Sequence[object]) -> str:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(map(str, items[:_MAX_LISTED_ITEMS])) + suffix
