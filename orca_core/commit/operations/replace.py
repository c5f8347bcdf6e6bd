"""Replaces a step's partitions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, override

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile
from pyiceberg.transforms import VoidTransform

from orca_core.commit.copy_on_write import (
    RewriteResult,
    RowPredicate,
    delete_rows_from_files,
    get_source_keys,
    map_source_keys,
)
from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.ordering import build_later_predicates, find_later_commits
from orca_core.commit.planning import FileChanges, NothingToCommitError, PlanningContext
from orca_core.commit.run_outputs import find_run_outputs
from orca_core.commit.sources import DataSource, FrameSource
from orca_core.commit.tombstones import Tombstones
from orca_core.commit.unchanged_rows import has_equal_rows, is_table_unchanged
from orca_core.errors import UnsafeReplace
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.key_formats import validate_key_formats
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.restored_files import get_file_id
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import PartitionTerm, to_comparable_value
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.partitions import format_partition_keys
from orca_core.model.rerun import OnRerun
from orca_core.model.row_set import ALL_ROWS, IntervalSet, MatchResult, RowSet


class Replace(InputOperation):
    """With `dynamic`, it replaces the Iceberg partitions of its rows, whatever the step's keys."""

    operation_type = OperationType.REPLACE

    def __init__(
        self, source: DataSource, on_rerun: OnRerun | None, *, dynamic: bool = False
    ) -> None:
        super().__init__(source, on_rerun)
        self._is_dynamic = dynamic
        source.is_scoped = not dynamic

    @override
    def get_scope(self, context: PlanningContext) -> RowSet:
        if self.source.options.partitions is not None and not self._is_dynamic:
            return super().get_scope(context)
        if self.source.options.replaces_whole_table and not self._is_dynamic:
            return ALL_ROWS
        files = self.source.write_files(context)
        if self._is_dynamic and not files:
            return RowSet()
        return _get_table_partitions(files, context.config)

    @override
    def get_overwritten_rows(self, context: PlanningContext) -> RowSet:
        return self.get_scope(context)

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        config, history = context.config, context.history
        rows, key_rows = self.get_scope(context), self.source.get_scope(context).key_rows
        summary: dict[str, Any] = {}
        if partitions := self.source.options.partitions:
            validate_key_formats(partitions, self.source.get_scope(context).rows, history.current)
        winners = find_later_commits(context, rows)
        later_replaces = [record for record in winners if record.operation_type.replaces_scope]
        skipped_rows = RowSet.union(record.rows for record in later_replaces)
        note = _format_winner(winners[0]) if winners else ""
        if later_replaces:
            rows -= skipped_rows
            if not rows:
                raise NothingToCommitError(_format_winner(later_replaces[0]), winners)
            remaining = {key: left for key, own in key_rows.items() if (left := own - skipped_rows)}
            if skipped_keys := key_rows.keys() - remaining.keys():
                keys = context.session.identity.keys
                summary["keys"] = tuple(key for key in keys if key not in skipped_keys)
                summary["skipped_keys"] = tuple(key for key in keys if key in skipped_keys)
            key_rows = remaining
        later_keys = [
            predicate
            for record in winners
            if record not in later_replaces
            for predicate in build_later_predicates(context, record)
        ]

        run_outputs = find_run_outputs(context, rows)
        rows_to_delete = rows - run_outputs.replaced_rows
        files = context.find_files(rows_to_delete)
        deletion = _Predicate(RowSetEvaluator(rows_to_delete, config), later_keys, is_deletion=True)
        result = delete_rows_from_files(
            [
                deletion.refine_match(live_file)
                for live_file in files
                if get_file_id(live_file.path) not in run_outputs.file_ids
            ],
            deletion,
            config,
            context.uncommitted_files,
        )
        if rows == ALL_ROWS if self._is_dynamic else self.source.options.partitions is None:
            run_files = [f for f in files if get_file_id(f.path) in run_outputs.file_ids]
            _validate_keys_are_own(context, [*result.removed_files, *run_files])

        outputs = self.source.get_files_to_add(context, result.removed_files)
        if winners:
            omission = _Predicate(RowSetEvaluator(skipped_rows, config), later_keys, False)
            outputs = _omit_rows(outputs, omission, context)
        summary["replaced_file_count"] = len(result.removed_files)
        summary["replaced_row_count"] = result.deleted_row_count
        if is_table_unchanged(context) and has_equal_rows(outputs, result, deletion, context):
            summary["is_unchanged"] = True
            if self._can_retain_files(result, context):
                outputs = [live_file.file for live_file in result.removed_files]
        else:
            summary["inserted_row_count"] = sum(file.record_count for file in outputs)
            summary["deleted_row_count"] = result.deleted_row_count
        changes = FileChanges(
            added_data_files=outputs,
            rewritten_data_files=result.rewritten_files,
            removed_data_files=result.removed_files,
            source_keys_by_file=map_source_keys(
                result.partially_matching_files, result.rewritten_files, history, key_rows
            ),
            rows=rows,
            key_rows=key_rows,
            summary=summary,
            winning_commits=winners,
            note=note,
        )
        if rows_to_delete == ALL_ROWS and not (winners or run_outputs.file_ids):
            # A reloaded source may have restarted its sequence values.
            return changes.apply_after(Tombstones.clear_entries(context))
        return changes

    def _can_retain_files(self, deletion: RewriteResult, context: PlanningContext) -> bool:
        """A commit's output must be whole files, in the layout that the step asked for."""
        config, old_config = context.config, context.history.config
        return (
            isinstance(self.source, FrameSource)
            and deletion.removes_whole_files
            and all(f.file.spec_id == config.spec.spec_id for f in deletion.removed_files)
            and config.metadata.default_sort_order_id == old_config.metadata.default_sort_order_id
        )


@dataclass(frozen=True)
class _Predicate:
    """Matches a row set without the keys of later commits if `is_deletion`, or else with them."""

    evaluator: RowSetEvaluator
    later_keys: Sequence[RowPredicate]
    is_deletion: bool

    @property
    def columns(self) -> set[str]:
        return self.evaluator.columns.union(*(keys.columns for keys in self.later_keys))

    def compute_mask(self, rows: pa.Table) -> pa.ChunkedArray:
        mask, combine = (
            self.evaluator.compute_mask(rows),
            pc.and_not if self.is_deletion else pc.or_,
        )
        for keys in self.later_keys:
            mask = combine(mask, keys.compute_mask(rows))
        return mask

    def refine_match(self, live_file: LiveDataFile) -> LiveDataFile:
        """File metrics can't show whether a file holds one of the keys."""
        return replace(live_file, match=MatchResult.SOME) if self.later_keys else live_file


def _get_table_partitions(files: Sequence[DataFile], config: TableConfig) -> RowSet:
    """Returns the Iceberg partitions that the files are in, or all of an unpartitioned table."""
    terms = {
        index: str(PartitionTerm.from_field(field))
        for index, field in enumerate(config.spec.fields)
        if not isinstance(field.transform, VoidTransform)
    }
    if not terms:
        return ALL_ROWS
    return RowSet.union(
        RowSet.from_conjunction(
            {
                term: IntervalSet.from_points([to_comparable_value(file.partition[index])])
                for index, term in terms.items()
            }
        )
        for file in files
    )


def _omit_rows(
    outputs: Sequence[DataFile], predicate: _Predicate, context: PlanningContext
) -> list[DataFile]:
    files = [
        predicate.refine_match(LiveDataFile(file, match=predicate.evaluator.evaluate_file(file)))
        for file in outputs
    ]
    result = delete_rows_from_files(
        files, predicate, context.config, context.uncommitted_files, is_step_output=True
    )
    removed_paths = {live_file.path for live_file in result.removed_files}
    return [*(f for f in outputs if f.file_path not in removed_paths), *result.rewritten_files]


def _format_winner(record: CommitRecord) -> str:
    if not record.operation_type.replaces_scope:
        return f"A run that started later has upserted or deleted rows in {record}, which stands."
    scope = format_partition_keys(record.keys) if record.keys else "these rows"
    return f"A run that started later has replaced {scope} in {record}."


def _validate_keys_are_own(context: PlanningContext, files: Sequence[LiveDataFile]) -> None:
    identity, history = context.session.identity, context.history
    source_keys = {key for keys in get_source_keys(files, history).values() for key in keys}
    if other_keys := sorted(source_keys - set(identity.keys)):
        raise UnsafeReplace(
            f"{identity} would replace rows of {history.name} that were written for "
            f"{format_partition_keys(other_keys)}, and it holds "
            f"{format_partition_keys(sorted(identity.keys))}. Nothing was written. Name the column "
            "that holds the keys with partition_by=, or pass partition_by=[] to replace the whole "
            "table."
        )
