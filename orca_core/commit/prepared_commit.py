"""A planned change as a snapshot that is ready to submit, with its intent."""

from dataclasses import dataclass, replace

from pyiceberg.table import Table
from pyiceberg.table.snapshots import Operation

from orca_core.commit.planning import FileChanges, PlanningContext
from orca_core.commit.supersession import Supersession
from orca_core.iceberg.catalog_client import SnapshotRequest
from orca_core.iceberg.checkpoint_log import build_checkpoint_properties
from orca_core.iceberg.snapshot_log import build_traced_snapshot
from orca_core.iceberg.snapshot_producer import StagedSnapshot, produce_snapshot
from orca_core.iceberg.staged_table import build_staged_table
from orca_core.iceberg.table_update import PendingTableUpdate
from orca_core.model.commits import Acknowledgement, CommitRecord, CommitState, OutcomeStatus
from orca_core.model.operation_type import OperationType


@dataclass(frozen=True)
class PreparedCommit:
    """All that one table contributes to a commit request."""

    update: PendingTableUpdate
    staged: StagedSnapshot
    record: CommitRecord
    revoked: list[CommitRecord]
    """The unacknowledged commits that it supersedes, which must stay unacknowledged."""
    status: OutcomeStatus
    note: str

    def build_request(self) -> SnapshotRequest:
        properties = build_checkpoint_properties(self.record)
        return SnapshotRequest(self.update, self.staged.snapshot, properties)

    def build_staged_table(self) -> Table:
        properties = build_checkpoint_properties(self.record)
        return build_staged_table(self.update, self.staged.snapshot, properties)


def prepare_commit(
    operation_type: OperationType,
    changes: FileChanges,
    supersession: Supersession,
    context: PlanningContext,
    *,
    assign_row_ids: bool = True,
) -> PreparedCommit:
    """Writes the snapshot's manifests and manifest list. See `produce_snapshot`."""
    history, superseded, adopted = context.history, supersession.superseded, supersession.adopted
    removed_files = {live_file.path: live_file.file for live_file in changes.removed_data_files}
    output_paths = [file.file_path for file in changes.added_data_files]
    retained_paths = removed_files.keys() & set(output_paths)
    row_count = sum(file.record_count for file in changes.added_data_files)
    removed_paths = list(removed_files)
    if adopted:
        output_paths = removed_paths = list(history.get_output_paths(adopted) or ())
        retained_paths, row_count = set(output_paths), adopted.row_count
    summary = replace(
        context.session.build_summary(context.config.location),
        operation_type=operation_type,
        rows=changes.rows,
        supersedes=tuple(record.snapshot_id for record in superseded),
        retained_file_count=len(retained_paths),
        **changes.summary,
    )
    # A file that is removed and added again stays as it is.
    all_added = (*changes.added_data_files, *changes.rewritten_data_files)
    added = [file for file in all_added if file.file_path not in retained_paths]
    removed = [file for path, file in removed_files.items() if path not in retained_paths]
    added += changes.added_delete_files
    removed += changes.removed_delete_files
    operation = Operation.OVERWRITE if removed or changes.added_delete_files else Operation.APPEND
    if operation_type is OperationType.COMPACT:
        operation = Operation.REPLACE
    staged = produce_snapshot(
        context.update,
        history.current,
        added,
        removed,
        operation,
        summary.to_properties(),
        context.uncommitted_files,
        assign_row_ids=assign_row_ids,
    )
    staged = replace(staged, files=[*staged.files, *changes.auxiliary_paths])
    appends = [record for record in superseded if record.operation_type is OperationType.APPEND]
    # A commit that takes over acknowledged rows may hold their only copy.
    inherits_rows = any(record.is_acknowledged and record.row_count for record in appends)
    record = CommitRecord(
        snapshot=build_traced_snapshot(context.update.table, history.dataset, staged.snapshot),
        parent_id=staged.snapshot.parent_snapshot_id,
        summary=summary,
        row_count=row_count,
        output_paths=tuple(output_paths),
        removed_paths=tuple(removed_paths),
        added_delete_paths=tuple(file.file_path for file in changes.added_delete_files),
        removed_delete_paths=tuple(file.file_path for file in changes.removed_delete_files),
        source_keys_by_file=changes.source_keys_by_file,
        key_rows={key: rows.dumps() for key, rows in changes.key_rows.items()},
        state=CommitState.PENDING,
        acknowledgement=Acknowledgement.ACKNOWLEDGED if inherits_rows else Acknowledgement.PENDING,
    )
    notes = [changes.note, supersession.note]
    if superseded:
        notes.append(f"It supersedes {', '.join(map(str, superseded))}.")
    return PreparedCommit(
        context.update,
        staged,
        record,
        [
            r
            for r in superseded
            if not r.is_acknowledged and r in (*appends, *supersession.reverted)
        ],
        "recognised" if adopted else "made",
        " ".join(filter(None, notes)),
    )
