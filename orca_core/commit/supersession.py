"""What a commit does with prior commits, and the file changes that remove their rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orca_core.commit.planning import FileChanges, PlanningContext
from orca_core.commit.prior_commits import find_superseded_chain
from orca_core.commit.revert import RevertPlanner
from orca_core.errors import CannotSupersede
from orca_core.iceberg.restored_files import get_file_id
from orca_core.iceberg.snapshot_log import build_table_snapshot, get_summary_properties
from orca_core.model import visibility
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.summary import get_property
from orca_core.model.visibility import CommitStatus


@dataclass(frozen=True, kw_only=True)
class Supersession:
    recognised: Sequence[CommitRecord] = ()
    """These stand for the write, which makes no snapshot."""
    adopted: CommitRecord | None = None
    """It has the same rows but other provenance, so a new snapshot retains its files."""
    retracted: Sequence[CommitRecord] = ()
    """Their output files are removed."""
    reverted: Sequence[CommitRecord] = ()
    """Their output files are removed, and the files that they removed are restored."""
    overwritten: Sequence[CommitRecord] = ()
    """The operation itself overwrites their rows."""
    note: str = ""

    @property
    def superseded(self) -> list[CommitRecord]:
        return [*filter(None, [self.adopted]), *self.retracted, *self.reverted, *self.overwritten]


def plan_removal(supersession: Supersession, context: PlanningContext) -> FileChanges:
    """Returns the changes that remove the rows of the retracted and reverted commits."""
    history, live_files = context.history, []
    reverted = find_superseded_chain(history, supersession.reverted)
    records = sorted([*supersession.retracted, *reverted], key=lambda r: -r.snapshot.position)
    _validate_files_are_not_retained(records, context)
    if not supersession.reverted:
        for record in supersession.retracted:
            paths, files = history.get_output_paths(record), history.find_live_output_files(record)
            if paths is None or len(files) < len(paths) or any(f.deletes for f in files):
                break
            live_files += files
        else:
            return FileChanges(removed_data_files=live_files)
    planner = RevertPlanner(history)
    reverted_ids = [r.snapshot_id for r in reverted if r.operation_type is not OperationType.APPEND]
    for record in records:
        if record.snapshot_id in reverted_ids:
            is_removed = planner.revert_commit(record) is not None
        else:
            paths = history.get_output_paths(record)
            is_removed = paths is not None and planner.remove_files(paths)
        if not is_removed:
            raise _build_error(context, record)
    sources = [
        build_table_snapshot(history.table, history.dataset, snapshot)
        for snapshot in planner.source_snapshots.values()
    ]
    if not context.session.recorder.retain_snapshots(sources):
        raise _build_error(context, records[0])
    changes = planner.write_changes(context.uncommitted_files, apply_deletes=True)
    restored_count = len(changes.rewritten_data_files)
    return replace(
        changes, summary={"restored_file_count": restored_count, "reverts": tuple(reverted_ids)}
    )


def _validate_files_are_not_retained(
    records: Sequence[CommitRecord], context: PlanningContext
) -> None:
    """A later replace with equal rows has made their files its own output."""
    if not records:
        return
    history = context.history
    unchanged_ids = {
        snapshot_id
        for snapshot_id, snapshot in history.ancestors.items()
        if get_property(get_summary_properties(snapshot), "is_unchanged")
    }
    commits = history.find_commits(unchanged_ids) | history.related_commits
    removed_ids = {record.snapshot_id for record in records}
    for commit in commits.values():
        if not commit.summary.is_unchanged or commit.snapshot_id in removed_ids:
            continue
        retained_ids = set(map(get_file_id, commit.retained_paths))
        for record in records:
            if (
                record.snapshot.position < commit.snapshot.position
                and not retained_ids.isdisjoint(map(get_file_id, record.output_paths or ()))
                and not visibility.is_undone(commit, history)
                and history.get_commit_status(commit) is not CommitStatus.NOT_APPLIED
            ):
                raise _build_error(context, record)


def _build_error(context: PlanningContext, record: CommitRecord) -> CannotSupersede:
    return CannotSupersede(
        f"{context.session.identity} must remove {record} from {context.history.name}, but its "
        "files have been replaced, rewritten or had rows deleted since. Nothing was written. "
        "Delete its rows yourself and start a fresh run, or make the step a replace."
    )
