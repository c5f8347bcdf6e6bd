"""Deletes the rows that match a filter. No value of the filter or the rows is recorded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import override

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.expressions import BooleanExpression
from pyiceberg.table import Table

from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.ordering import build_later_predicates, find_later_commits
from orca_core.commit.planning import FileChanges, PlanningContext
from orca_core.commit.row_deletion import DELETE_MODE_PROPERTY, Positions, delete_positions
from orca_core.commit.sources import FrameSource, PartitionScope
from orca_core.commit.tombstones import Tombstones
from orca_core.commit.unchanged_rows import is_table_unchanged
from orca_core.errors import NoSuchDataset
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.filters import RowFilter
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate, TableWriteOptions
from orca_core.model.commits import CommitRecord
from orca_core.model.identity import compute_digest
from orca_core.model.operation_type import OperationType
from orca_core.model.rerun import OnRerun
from orca_core.model.row_set import RowSet


class Delete(InputOperation):
    operation_type = OperationType.DELETE

    def __init__(
        self,
        where: str | BooleanExpression,
        options: TableWriteOptions,
        on_rerun: OnRerun | None,
    ) -> None:
        super().__init__(FrameSource(pa.table({}), options), on_rerun)
        self._where = where

    @override
    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        if table is None:
            raise NoSuchDataset(f"There is no table {handle} to delete from. Check its name.")
        return super().prepare_table(handle, table)

    @override
    def get_overwritten_rows(self, context: PlanningContext) -> RowSet:
        return self.get_scope(context) & self._bind_filter(context).rows

    @override
    def is_repeat_of(self, record: CommitRecord, context: PlanningContext) -> bool:
        return record.summary.input_digest == self._compute_digest(context, record.summary.token)

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        scope, row_filter = self.source.get_scope(context), self._bind_filter(context)
        # A delete is never skipped, so it applies to the rows of a later replace.
        later_upserts = [
            record
            for record in find_later_commits(context, scope.rows & row_filter.rows)
            if record.operation_type is OperationType.UPSERT
        ]
        finder = _RowFinder(row_filter, scope, later_upserts, context)
        files = self._find_candidate_files(context, scope.rows & row_filter.rows)
        changes = delete_positions(finder.iter_positions(files), DELETE_MODE_PROPERTY, context)
        winners, note = list(finder.winners.values()), ""
        if winners:
            note = (
                f"A run that started later has upserted {finder.retained_count} of the matching "
                f"rows in {winners[-1]}, which were kept."
            )
        filter_fields = (f for f in context.config.schema.fields if f.name in row_filter.columns)
        return replace(
            changes.apply_after(finder.write_tombstones()),
            rows=scope.rows,
            key_rows=scope.key_rows,
            summary={
                "join_field_ids": tuple(field.field_id for field in filter_fields),
                "input_digest": self._compute_digest(context, context.session.identity.token),
                "deleted_row_count": finder.deleted_count,
                "is_unchanged": not finder.deleted_count and is_table_unchanged(context),
            },
            winning_commits=winners,
            note=note,
        )

    def _find_candidate_files(self, context: PlanningContext, rows: RowSet) -> list[LiveDataFile]:
        """A retry that repeats its delete applies it only to the rows of its own run."""
        history, identity = context.history, context.session.identity
        files = context.find_files(rows)
        if not any(
            identity.is_same_run(record.summary)
            and record.summary.commit_number == context.session.commit_counts[record.snapshot.table]
            and self.is_repeat_of(record, context)
            for record in history.find_commits(context.superseded_ids).values()
        ):
            return files
        commits = history.find_commits({file.added_snapshot_id or 0 for file in files})
        run_ids = {i for i, record in commits.items() if identity.is_same_run(record.summary)}
        # A file that this snapshot restores has no snapshot id yet.
        return [file for file in files if file.added_snapshot_id in {None, *run_ids}]

    def _bind_filter(self, context: PlanningContext) -> RowFilter:
        return RowFilter.from_expression(self._where, context.config)

    def _compute_digest(self, context: PlanningContext, salt: str) -> str:
        scope = self.get_scope(context)
        return compute_digest(salt, self._bind_filter(context).text, scope.dumps())


class _RowFinder:
    """Finds the positions to delete, and builds the tombstones of a table with sequence values."""

    def __init__(
        self,
        row_filter: RowFilter,
        scope: PartitionScope,
        later_upserts: Sequence[CommitRecord],
        context: PlanningContext,
    ) -> None:
        config = context.config
        self._filter, self._scope, self._context = row_filter, scope, context
        self._evaluator = RowSetEvaluator(scope.rows, config)
        self._later_keys = [
            (record, predicate)
            for record in later_upserts
            for predicate in build_later_predicates(context, record)
        ]
        self._tombstones = Tombstones.from_context(context)
        self._key_fields = self._tombstones.key_fields
        self._entries: list[pa.Table] = []
        columns = {*row_filter.columns, *self._evaluator.columns}
        columns.update(*(predicate.columns for _, predicate in self._later_keys))
        if self._key_fields and (sequence_field := self._tombstones.sequence_field):
            columns.update(field.name for field in (*self._key_fields, sequence_field))
        names = sorted(columns) or config.arrow_schema.names[:1]
        self._reader = DataFileReader(config, names, scope.rows & row_filter.rows)
        self.deleted_count = self.retained_count = 0
        self.winners: dict[int, CommitRecord] = {}

    def iter_positions(
        self, files: Sequence[LiveDataFile]
    ) -> Iterator[tuple[LiveDataFile, Positions]]:
        for live_file in files:
            batches = self._reader.stream_with_positions(live_file)
            chunks = [self._select_positions(rows, positions) for rows, positions in batches]
            yield live_file, pa.chunked_array(chunks, pa.int64())

    def write_tombstones(self) -> FileChanges:
        if not self._entries:
            return FileChanges()
        return self._tombstones.add_entries(self._entries, self._context.uncommitted_files)

    def _select_positions(self, rows: pa.Table, positions: pa.Array) -> pa.Array:
        mask = pc.and_(self._filter.compute_mask(rows), self._evaluator.compute_mask(rows))
        rows, positions = rows.filter(mask), positions.filter(mask.combine_chunks())
        for record, predicate in self._later_keys:
            is_deleted = pc.invert(predicate.compute_mask(rows)).combine_chunks()
            if is_deleted.false_count:
                self.winners[record.snapshot_id] = record
                self.retained_count += is_deleted.false_count
                rows, positions = rows.filter(is_deleted), positions.filter(is_deleted)
        self.deleted_count += rows.num_rows
        if self._key_fields and rows.num_rows:
            summary = self._context.session.build_summary(self._context.config.location)
            entries = self._tombstones.build_entries(
                rows, self._key_fields, self._scope, summary, is_event=False, is_sequenced=True
            )
            self._entries.append(entries)
        return positions
