"""Removes the prior commits that a finished attempt did not repeat."""

from typing import override

from orca_core.commit.planning import (
    FileChanges,
    NothingToCommitError,
    PlanningContext,
    WriteOperation,
)
from orca_core.commit.prior_commits import PriorCommits
from orca_core.commit.supersession import Supersession
from orca_core.model.operation_type import OperationType
from orca_core.model.rerun import OnRerun
from orca_core.model.row_set import RowSet
from orca_core.model.visibility import CommitStatus


class Retract(WriteOperation):
    """An append of no rows that supersedes them."""

    operation_type = OperationType.APPEND

    def __init__(self, on_rerun: OnRerun | None, replaced_rows: RowSet) -> None:
        self._on_rerun, self._replaced_rows = on_rerun, replaced_rows

    def plan_supersession(self, context: PlanningContext, prior: PriorCommits) -> Supersession:
        identity, history = context.session.identity, context.history
        retracted, reverted = [], []
        for record in prior.commits:
            if identity.started_before(record.summary) or not set(identity.keys) >= set(
                record.keys
            ):
                continue
            is_append = record.operation_type is OperationType.APPEND
            if is_append and not record.row_count and record.output_paths is not None:
                continue
            if record.operation_type.replaces_scope and not record.rows - self._replaced_rows:
                retracted.append(record)
            elif self._on_rerun == "replace":
                reverted.append(record)
            elif is_append and not record.is_acknowledged and not self._on_rerun:
                retracted.append(record)
        for record in (*retracted, *reverted):
            if history.get_commit_status(record) is CommitStatus.UNKNOWN:
                raise history.build_unknown_status_error(record)
        # Any new snapshot makes the request of a paused attempt fail.
        has_paused_attempt = any(identity.is_same_run(i.summary) for i in prior.pending_intents)
        if not (retracted or reverted or has_paused_attempt):
            raise NothingToCommitError("No prior commit has to be removed.")
        return Supersession(retracted=retracted, reverted=reverted)

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        return FileChanges()
