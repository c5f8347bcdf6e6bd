"""The rules for which commits are in effect.

The commit protocol applies them to a table's snapshots, and lineage to the state database.
"""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Protocol

from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import RowSet


class CommitStatus(Enum):
    APPLIED = auto()
    SUPERSEDED = auto()
    UNDONE = auto()
    NOT_APPLIED = auto()
    """It was never committed, or it was rolled back."""
    UNKNOWN = auto()
    """Snapshot expiry has removed the evidence."""


class Ancestry(Protocol):
    """A table's history, as of one snapshot."""

    def is_ancestor(self, record: CommitRecord) -> bool:
        """Returns whether the commit is that snapshot or one of its ancestors."""

    def find_invalidating_commits(self, record: CommitRecord) -> Iterable[CommitRecord]:
        """Returns the commits that supersede or undo it, whether or not they are in effect."""


def get_commit_status(record: CommitRecord, ancestry: Ancestry) -> CommitStatus:
    if not ancestry.is_ancestor(record):
        return CommitStatus.NOT_APPLIED
    return get_invalidation_status(record, ancestry)


def get_invalidation_status(record: CommitRecord, ancestry: Ancestry) -> CommitStatus:
    """Returns the status of a commit that is known to have been applied."""
    invalidators = find_effective_invalidators(record, ancestry)
    if any(commit.operation_type is OperationType.UNDO for commit in invalidators):
        return CommitStatus.UNDONE
    return CommitStatus.SUPERSEDED if invalidators else CommitStatus.APPLIED


def find_effective_invalidators(record: CommitRecord, ancestry: Ancestry) -> list[CommitRecord]:
    """Undoing a commit reinstates those that it superseded. Superseding it doesn't."""
    return [
        commit
        for commit in ancestry.find_invalidating_commits(record)
        if ancestry.is_ancestor(commit) and not is_undone(commit, ancestry)
    ]


def is_undone(record: CommitRecord, ancestry: Ancestry) -> bool:
    return any(
        commit.operation_type is OperationType.UNDO
        and ancestry.is_ancestor(commit)
        and not is_undone(commit, ancestry)
        for commit in ancestry.find_invalidating_commits(record)
    )


def is_retracted(record: CommitRecord, ancestry: Ancestry) -> bool:
    """Returns whether its rows were removed. A superseded upsert's remain unless it is reverted."""
    return any(
        record.operation_type.is_retractable
        or record.snapshot_id in (*commit.summary.undoes, *commit.summary.reverts)
        for commit in find_effective_invalidators(record, ancestry)
    )


def is_commit_read(record: CommitRecord, pin_position: int, read_rows: RowSet) -> bool:
    """A replace retains the commits of its own run, except those that its step has read."""
    return pin_position >= record.snapshot.position and bool(read_rows & record.rows)


def is_in_effect(record: CommitRecord, ancestry: Ancestry) -> bool:
    """Returns whether it was applied, and neither undone nor reverted.

    The deletions of a superseded replace are still in effect, although its rows are retracted.
    """
    return ancestry.is_ancestor(record) and not any(
        record.snapshot_id in (*commit.summary.undoes, *commit.summary.reverts)
        for commit in find_effective_invalidators(record, ancestry)
    )
