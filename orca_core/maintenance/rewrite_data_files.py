"""Commits that change files but no rows: compaction, and the repair of re-added paths."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import override

from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.table import Table

from orca_core.commit.copy_on_write import get_source_keys, map_source_keys
from orca_core.commit.history import CommitHistory
from orca_core.commit.planning import (
    FileChanges,
    NothingToCommitError,
    PlanningContext,
    WriteOperation,
)
from orca_core.commit.protocol import commit_operation
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.parquet.writer import REWRITTEN_FILE_SUFFIX, write_data_files
from orca_core.iceberg.restored_files import (
    copy_data_files,
    find_deleted_paths,
    get_file_id,
    is_restored_copy,
)
from orca_core.iceberg.table_config import TableConfig
from orca_core.maintenance.expire_snapshots import get_retention, is_gc_enabled
from orca_core.maintenance.maintained_table import MaintainedTable
from orca_core.maintenance.options import FileStats, MaintenanceOptions, MaintenanceReport
from orca_core.model.operation_type import OperationType
from orca_core.orchestrator import SilentHooks
from orca_core.run import open_run

PIPELINE = "orca.upkeep"
_ALWAYS_REWRITE_BYTES = 1 << 20
_MIN_DELETED_SHARE = 0.2
"""A file of any size is rewritten once this share of its rows is deleted."""

type _RewriteGroup = tuple[LiveDataFile, ...]


def compact_data_files(
    target: MaintainedTable, options: MaintenanceOptions, report: MaintenanceReport
) -> None:
    """Rewrites the small files of each partition into fewer files, and applies their deletes."""
    history = target.load_history()
    groups = _plan_rewrite_groups(target, history, options)
    if groups or history.current.find_dangling_deletes():
        _rewrite_groups(target, groups, history.config, options, report)
    is_erasure = is_gc_enabled(history.table) and not get_retention(history.table, options)
    if is_erasure and not options.dry_run:
        _purge_deleted_rows(target, report)


def _rewrite_groups(
    target: MaintainedTable,
    groups: Sequence[_RewriteGroup],
    config: TableConfig,
    options: MaintenanceOptions,
    report: MaintenanceReport,
) -> None:
    if options.dry_run:
        target_size = config.target_file_size
        output_count = sum(math.ceil(sum(map(_get_size, group)) / target_size) for group in groups)
    else:
        compaction = _Compaction(target, options)
        if not _commit_rewrite(target, "compact", compaction):
            return
        groups = list(compaction.outputs)
        output_count = sum(map(len, compaction.outputs.values()))
    report.compacted = FileStats.from_sizes([_get_size(file) for group in groups for file in group])
    report.compacted_into = output_count


def _purge_deleted_rows(target: MaintainedTable, report: MaintenanceReport) -> None:
    """Makes the current snapshot free of deleted values, so that expiry erases them."""
    current = target.load_history().current
    if any(manifest.deleted_files_count for manifest in current.manifests):
        _commit_rewrite(target, "purge", _ManifestPurge(target))
    if file_count := sum(bool(live_file.deletes) for live_file in current.find_files()):
        report.notes.append(
            f"Deleted rows are still stored in {file_count} of the data files, which a run that "
            "may be resumed wrote, or another writer changed meanwhile. Maintain the table again, "
            "with hold_failed=0 if that run won't be resumed."
        )


def repair_readded_files(
    target: MaintainedTable, options: MaintenanceOptions, report: MaintenanceReport
) -> None:
    """Replaces each live file that an ancestor snapshot has marked as deleted with a copy.

    Release 0.1.0 restored files under their old paths, which Java's snapshot expiry deletes.
    """
    if not (files := _find_readded_files(target.load_history())):
        return
    if options.dry_run or _commit_rewrite(target, "repair", _Repair(target)):
        stats = FileStats.from_sizes(list(map(_get_size, files)))
        report.notes.append(
            f"{'Would copy' if options.dry_run else 'Copied'} {stats} to new paths, because an "
            "earlier snapshot marks the old paths as deleted."
        )


def _commit_rewrite(target: MaintainedTable, step: str, operation: WriteOperation) -> bool:
    with (
        open_run(target.resources, PIPELINE, hooks=SilentHooks()) as run,
        run.step(step, writes=[target.dataset]) as ctx,
    ):
        return commit_operation(ctx, target.handle, operation).status != "skipped"


class _ManifestPurge(WriteOperation):
    """An empty compaction drops the entries of removed files, with their bounds and partitions."""

    operation_type = OperationType.COMPACT

    def __init__(self, target: MaintainedTable) -> None:
        self._target = target

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        self._target.validate_table(context.history.table)
        return FileChanges()


class _Repair(WriteOperation):
    operation_type = OperationType.COMPACT

    def __init__(self, target: MaintainedTable) -> None:
        self._target = target
        self._copies: dict[str, DataFile] = {}

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        history, config = context.history, context.config
        self._target.validate_table(history.table)
        if not (files := _find_readded_files(history)):
            raise NothingToCommitError("Another writer has removed the files to repair.")
        intact_files = [file for file in files if not file.deletes]
        uncopied = [file.file for file in intact_files if file.path not in self._copies]
        copies = copy_data_files(uncopied, config, context.uncommitted_files)
        self._copies.update(zip((file.file_path for file in uncopied), copies, strict=True))
        # Position deletes reference the old path, so they must be applied.
        files_with_deletes = [file for file in files if file.deletes]
        rewritten_files = _rewrite_files(config, context.uncommitted_files, files_with_deletes)
        source_keys = map_source_keys(files_with_deletes, rewritten_files, history)
        for path, keys in get_source_keys(intact_files, history).items():
            source_keys[self._copies[path].file_path] = keys
        return FileChanges(
            rewritten_data_files=[*(self._copies[f.path] for f in intact_files), *rewritten_files],
            removed_data_files=files,
            source_keys_by_file=source_keys,
        )


def _find_readded_files(history: CommitHistory) -> list[LiveDataFile]:
    table, current = history.table, history.current
    live_paths = {e.data_file.file_path for e in current.read_live_entries(current.manifests)}
    # A deletion on another branch, or one that was rolled back, never applied to the main branch.
    metadata = table.metadata.model_copy(update={"snapshots": list(history.ancestors.values())})
    main_branch = Table(table.name(), metadata, table.metadata_location, table.io, table.catalog)
    paths = find_deleted_paths(main_branch, live_paths)
    return [file for file in current.find_files() if file.path in paths] if paths else []


class _Compaction(WriteOperation):
    operation_type = OperationType.COMPACT

    def __init__(self, target: MaintainedTable, options: MaintenanceOptions) -> None:
        self._target, self._options = target, options
        self._config: TableConfig | None = None
        self.outputs: dict[_RewriteGroup, list[DataFile]] = {}

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        history = context.history
        self._target.validate_table(history.table)
        if self._config is None or not self._config.is_write_compatible(context.config):
            self._config, self.outputs = context.config, {}
            groups = _plan_rewrite_groups(self._target, history, self._options)
            if tasks := self._target.resources.tasks:
                results = tasks.map(partial(_rewrite_in_worker, context.config), groups)
            else:
                results = map(
                    partial(_rewrite_files, context.config, context.uncommitted_files), groups
                )
            for (group,) in self._options.iter_batches("Compacting partitions", groups, 1):
                self.outputs[group] = next(results)
        # Rewriting after each conflict could starve behind a busy writer. So new files are left
        # for the next compaction, and groups with removed files or new deletes are dropped.
        live_files = set(history.current.find_files())
        self.outputs = {
            group: files for group, files in self.outputs.items() if live_files.issuperset(group)
        }
        dangling_deletes = history.current.find_dangling_deletes()
        if not self.outputs and not dangling_deletes:
            raise NothingToCommitError("Other writers have changed the files to compact.")
        removed_files = [file for group in self.outputs for file in group]
        rewritten_files = [file for files in self.outputs.values() for file in files]
        return FileChanges(
            rewritten_data_files=rewritten_files,
            removed_data_files=removed_files,
            removed_delete_files=dangling_deletes,
            source_keys_by_file=map_source_keys(removed_files, rewritten_files, history),
        )


def _rewrite_in_worker(config: TableConfig, files: Sequence[LiveDataFile]) -> list[DataFile]:
    """If they aren't committed, the files are left to orphan deletion."""
    return _rewrite_files(config, UncommittedFiles(), files)


def _rewrite_files(
    config: TableConfig, uncommitted_files: UncommittedFiles, files: Sequence[LiveDataFile]
) -> list[DataFile]:
    reader = DataFileReader(config.with_row_lineage())
    rows = (batch for file in files for batch in reader.stream_file(file))
    return write_data_files(rows, config, uncommitted_files, is_rewrite=True)


def _plan_rewrite_groups(
    target: MaintainedTable, history: CommitHistory, options: MaintenanceOptions
) -> list[_RewriteGroup]:
    """Returns the files to compact, oldest first within each partition."""
    references = target.store.find_run_references(options.hold_failed, options.unfinished)
    # A retry identifies its run's commits by their files, or by restored copies of those.
    excluded_ids = {
        get_file_id(path) for _, record in references.commits for path in record.output_paths or ()
    }
    config, reader = history.config, DataFileReader(history.config)
    min_deleted_share = _MIN_DELETED_SHARE if get_retention(history.table, options) else 0
    files_by_partition: defaultdict[str, list[LiveDataFile]] = defaultdict(list)
    for live_file in history.current.find_files():
        if get_file_id(live_file.path) not in excluded_ids:
            file = live_file.file
            files_by_partition[f"{file.spec_id}{file.partition!r}"].append(live_file)

    def select_group(files: Sequence[LiveDataFile]) -> _RewriteGroup:
        small_files = _select_small_files([f for f in files if _is_small(f.file, config)])
        return tuple(
            f
            for f in files
            if f in small_files
            or (f.deletes and reader.count_rows(f) <= (1 - min_deleted_share) * f.file.record_count)
        )

    return list(filter(None, map(select_group, files_by_partition.values())))


def _is_small(file: DataFile, config: TableConfig) -> bool:
    return (
        file.spec_id == config.spec.spec_id
        and file.file_format == FileFormat.PARQUET
        and file.file_size_in_bytes < config.target_file_size / 2
    )


def _select_small_files(files: Sequence[LiveDataFile]) -> set[LiveDataFile]:
    """Selects a file only if the rewrite at least doubles its size.

    Retained snapshots reference every version of a file, so adding each day's rows to one growing
    file would store it thirty times.
    """
    sizes = sorted(map(_get_size, files))
    total_size = sum(sizes)
    while sizes and sizes[-1] > max(_ALWAYS_REWRITE_BYTES, total_size - sizes[-1]):
        total_size -= sizes.pop()
    group = {file for file in files if sizes and _get_size(file) <= sizes[-1]}
    # Rewriting the output of one compaction would produce the same files again.
    is_compacted = len({file.added_snapshot_id for file in group}) == 1 and all(
        file.path.endswith(REWRITTEN_FILE_SUFFIX) and not is_restored_copy(file.path)
        for file in group
    )
    return group if len(group) > 1 and not is_compacted else set()


def _get_size(live_file: LiveDataFile) -> int:
    return live_file.file.file_size_in_bytes
