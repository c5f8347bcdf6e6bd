"""Handles a transaction that was committed in turn, and whose checkpoint is still missing.

Its source rows will be read again, so the step's next commit reverts its other tables. The
transaction may only be paused, so a fence in the checkpoint's table first stops its completion.

Any commit can move the checkpoint, so the transaction's last one also changes a completion entry
for each of its other tables.
"""

from collections.abc import Iterable, Sequence
from typing import override
from urllib.parse import quote

from pyiceberg.table import Table

from orca_core.commit.history import CommitHistory
from orca_core.commit.planning import FileChanges, PlanningContext, TableWrite, WriteOperation
from orca_core.commit.session import CommitSession
from orca_core.errors import ConcurrentWrite
from orca_core.iceberg import catalog_client
from orca_core.iceberg.checkpoint_log import CheckpointLog
from orca_core.iceberg.snapshot_log import get_summary_properties
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate
from orca_core.model.checkpoint import COMPLETION_PREFIX, CheckpointEntry
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import RowSet
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.model.summary import CommitSummary, get_property_key

_FENCE_PREFIX = "fence:"


def find_partial_commits(session: CommitSession, history: CommitHistory) -> list[CommitRecord]:
    """Returns the step's partial commit and those that it superseded, newest first."""
    key, identity = get_property_key("pending_checkpoint"), session.identity
    for snapshot in history.ancestors.values():
        record = key in get_summary_properties(snapshot) and history.parse_commit(snapshot)
        if not record or record.summary.step != identity.step:
            continue
        if identity.shares_keys(record.summary) and history.may_be_applied(record):
            if not _is_checkpoint_pending(session, history, record.summary):
                return []
            chain, frontier = [], {record.snapshot_id}
            while records := history.find_commits(frontier).values():
                chain += [r for r in records if r.summary.pending_checkpoint]
                frontier = {superseded for r in records for superseded in r.summary.supersedes}
            return chain
    return []


def get_base_snapshot_id(partial_commits: Sequence[CommitRecord]) -> int:
    """Returns the snapshot that a step reads, so that it doesn't apply their changes twice."""
    return partial_commits[-1].parent_id or EMPTY_SNAPSHOT_ID


def completes_transaction(later: CommitSummary, dataset: str, summary: CommitSummary) -> bool:
    """Returns whether a `later` commit to `dataset` adds its part of `summary`'s transaction."""
    if summary.pending_checkpoint[:1] == (dataset,):
        *_, completion_name, _ = summary.pending_checkpoint
        return completion_name in later.checkpoints and not later.undoes
    is_fence = any(name.startswith(_FENCE_PREFIX) for name in later.checkpoints)
    return later.step == summary.step and not is_fence


def is_incomplete(summary: CommitSummary, table: Table | None) -> bool:
    """Returns whether `table`, that of the `pending_checkpoint`, lacks the commit's transaction."""
    _, name, version, completion_name, completion_version = summary.pending_checkpoint
    if _get_version(table, name) == version:
        return True
    # A table that has been dropped since has lost its completion entry.
    member_uuids = {member.table_uuid for member in summary.transaction_members}
    is_dropped = bool(version) and not (table and str(table.metadata.table_uuid) in member_uuids)
    return not is_dropped and _get_version(table, completion_name) == completion_version


class CheckpointFence(WriteOperation):
    """A commit without rows, after which no transaction that began earlier sets the checkpoint."""

    operation_type = OperationType.APPEND

    def __init__(self, session: CommitSession, checkpoint_write: TableWrite) -> None:
        self._session, self._checkpoint_write = session, checkpoint_write
        self._checkpoint_name = min(checkpoint_write.checkpoints)
        self._name = _FENCE_PREFIX + self._checkpoint_name
        self._version: str | None = None
        self.fenced_ids: set[int] = set()
        """The partial commits that were found before the last fence."""

    def build_write(self) -> TableWrite:
        return TableWrite(self._checkpoint_write.handle, self, checkpoints={self._name: ""})

    def build_pending_checkpoint(self, table: Table, member: str) -> tuple[str, ...]:
        """`table` is the checkpoint's, and `member` is another of the transaction."""
        names = self._checkpoint_name, self._get_completion_name(member)
        pairs = ((name, _get_version(table, name)) for name in names)
        return self._checkpoint_write.handle.dataset, *(text for pair in pairs for text in pair)

    def build_completions(self, table: Table, members: Iterable[str]) -> dict[str, CheckpointEntry]:
        names = map(self._get_completion_name, members)
        return CheckpointLog(table).build_entries(dict.fromkeys(names))

    def validate_table(self, table: Table | None) -> None:
        """Raises if another transaction has committed a fence since the first call."""
        version = _get_version(table, self._name)
        if self._version not in (None, version):
            self._session.recorder.fence()
            raise ConcurrentWrite(
                f"Another run has taken over the checkpoint of {self._checkpoint_write.handle} "
                f"from {self._session.identity}, and reverts its transaction. Run the step again."
            )
        self._version = version

    def record_commit(self, record: CommitRecord, fenced_ids: set[int]) -> None:
        self._version = record.summary.checkpoints[self._name].version
        self.fenced_ids |= fenced_ids

    @override
    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        if table is None:
            return self._checkpoint_write.operation.prepare_table(handle, None)
        return super().prepare_table(handle, table)

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        self.validate_table(context.history.table)
        return FileChanges(rows=RowSet(), summary={"is_unchanged": True})

    def _get_completion_name(self, member: str) -> str:
        parts = (quote(part, safe="") for part in (member, self._session.identity.step))
        return f"{COMPLETION_PREFIX}{':'.join(parts)}:{self._checkpoint_name}"


def _get_version(table: Table | None, name: str) -> str:
    return CheckpointLog(table).get_entry_to_overwrite(name).version if table else ""


def _is_checkpoint_pending(
    session: CommitSession, history: CommitHistory, summary: CommitSummary
) -> bool:
    dataset, name, version, *_ = summary.pending_checkpoint
    # A commit validates the version that its step read, which a second load might not match.
    return session.checkpoint_versions.get(dataset, {}).get(name) == version or is_incomplete(
        summary, catalog_client.load_table(history.table.catalog, dataset)
    )
