"""Finds the commits of later runs, which an older run must not overwrite."""

from collections.abc import Sequence

from pyiceberg.types import NestedField

from orca_core.commit.changed_keys import ChangedKeys, UnknownKeysError
from orca_core.commit.copy_on_write import RowPredicate
from orca_core.commit.planning import PlanningContext
from orca_core.errors import CannotTell
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.model import visibility
from orca_core.model.commits import CommitRecord, CommitState
from orca_core.model.row_set import RowSet
from orca_core.model.visibility import CommitStatus


def find_later_commits(context: PlanningContext, rows: RowSet) -> list[CommitRecord]:
    """Returns the replaces, upserts and deletes of of `rows` by steps that started after this one.

    A step that has read the table is ordered by its read instead.
    """
    history, identity = context.history, context.session.identity
    if context.has_read_table:
        return []
    commits = []
    for record in history.related_commits.values():
        is_later = record.operation_type.is_ordered and identity.started_before(record.summary)
        if not is_later or not record.rows & rows:
            continue
        status = history.get_commit_status(record)
        if status is CommitStatus.UNKNOWN and record.state is CommitState.PENDING:
            raise history.build_unknown_status_error(record)
        if status is CommitStatus.SUPERSEDED:
            is_in_effect = not record.operation_type.is_retractable and not visibility.is_retracted(
                record, history
            )
        else:
            # A recorded commit whose files are deleted was overwritten in turn, and is still later.
            is_in_effect = status in (CommitStatus.APPLIED, CommitStatus.UNKNOWN)
        if is_in_effect:
            commits.append(record)
    return sorted(commits, key=lambda record: record.snapshot.position)


def build_later_predicates(
    context: PlanningContext, record: CommitRecord, key_fields: Sequence[NestedField] = ()
) -> list[RowPredicate]:
    """Returns predicates for the rows that a later commit wrote or deleted.

    Rows are identified by `key_fields`, or else by that commit's own key.
    """
    if record.operation_type.replaces_scope:
        return [RowSetEvaluator(record.rows, context.config)]
    try:
        return ChangedKeys(context.history, context.config, record).build_predicates(key_fields)
    except UnknownKeysError:
        raise CannotTell(
            f"{context.session.identity} must not overwrite the keys that the later {record} "
            f"wrote to or deleted from {context.history.name}, but they can no longer be "
            "determined. Nothing was written. Start a fresh run."
        ) from None
