"""Finds the output of a run, which a replace in the same run adds to instead of removing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from orca_core.commit.history import CommitHistory
from orca_core.commit.planning import PlanningContext
from orca_core.commit.prior_commits import find_prior_commits
from orca_core.errors import UnsafeReplace
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.restored_files import get_file_id
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import RowSet
from orca_core.model.visibility import CommitStatus


@dataclass(frozen=True)
class RunOutputs:
    file_ids: set[str]
    replaced_rows: RowSet
    """The attempt has replaced these already, and a rewrite has since mixed up their files."""


def find_run_outputs(context: PlanningContext, rows: RowSet) -> RunOutputs:
    """A commit that the step has read is its input, and is replaced like any other."""
    session, history = context.session, context.history
    own_ids, prior_commits = session.get_commit_ids(), find_prior_commits(session, history).commits
    live_files = context.find_files(rows)
    adding_ids = {f.added_snapshot_id for f in live_files if f.added_snapshot_id is not None}
    records = history.related_commits | history.find_commits(
        adding_ids - history.related_commits.keys()
    )
    run_commits = []
    for record in records.values():
        if record.snapshot_id in own_ids:
            is_run_output = True
        elif session.identity.is_same_step(record.summary):
            # The attempt may yet recognise an append that this replace doesn't supersede.
            is_run_output = (
                record.operation_type is OperationType.APPEND
                and record in prior_commits
                and record.snapshot_id not in context.superseded_ids
            )
        else:
            is_run_output = session.identity.is_same_run(record.summary)
        if is_run_output and not record.operation_type.is_maintenance and record.rows & rows:
            run_commits.append(record)

    live_ids = {get_file_id(live_file.path) for live_file in live_files}
    file_ids: set[str] = set()
    rewritten_commits = []
    for record in run_commits:
        if session.has_read_commit(record):
            continue
        output_ids = set(map(get_file_id, history.get_output_paths(record) or ()))
        file_ids |= output_ids
        if (
            record.operation_type.is_retractable
            and not output_ids <= live_ids
            and not _is_replaced_by_run(record, run_commits, rows)
            and _is_rewritten(record, history, rows, live_ids)
        ):
            rewritten_commits.append(record)
    for record in rewritten_commits:
        # Where this attempt has replaced, nothing older is left. Elsewhere, old rows can't be
        # distinguished from the run's.
        is_own_replace = (
            record.snapshot_id in own_ids
            and record.operation_type.replaces_scope
            and history.get_commit_status(record) is CommitStatus.APPLIED
        )
        if not is_own_replace or prior_commits:
            raise UnsafeReplace(
                f"{session.identity} adds to the rows of its run's {record} in {history.name}, "
                "but those files have been rewritten since. Nothing was written. Start a fresh "
                "run, which writes them all again."
            )
    return RunOutputs(file_ids, RowSet.union(record.rows for record in rewritten_commits))


def _is_replaced_by_run(
    record: CommitRecord, run_commits: Sequence[CommitRecord], rows: RowSet
) -> bool:
    return any(
        other.operation_type.replaces_scope
        and other.snapshot.position > record.snapshot.position
        and record.snapshot.table in other.summary.reads
        and not (record.rows & rows) - other.rows
        for other in run_commits
    )


def _is_rewritten(
    record: CommitRecord, history: CommitHistory, rows: RowSet, live_ids: Collection[str]
) -> bool:
    evaluator, files = RowSetEvaluator(rows, history.config), history.find_output_files(record)
    has_missing_file = files is None or any(
        evaluator.evaluate_file(file) and get_file_id(file.file_path) not in live_ids
        for file in files
    )
    return has_missing_file and history.may_be_applied(record)
