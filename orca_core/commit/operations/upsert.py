"""Merges rows and delete events into a table by key."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import override

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.commit.change_batch import ChangeBatch
from orca_core.commit.change_source import ChangeSource
from orca_core.commit.changed_keys import ChangedKeys, UnknownKeysError
from orca_core.commit.copy_on_write import RowPredicate
from orca_core.commit.key_index import KeyIndex, KeyMatches
from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.ordering import build_later_predicates, find_later_commits
from orca_core.commit.planning import FileChanges, NothingToCommitError, PlanningContext
from orca_core.commit.row_deletion import MERGE_MODE_PROPERTY, delete_positions
from orca_core.commit.sequencing import Sequencer
from orca_core.commit.tombstones import Tombstones
from orca_core.commit.unchanged_rows import is_table_unchanged
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.arrow.constants import repeat_constant, to_scalar
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.writer import write_data_files
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.rerun import OnRerun
from orca_core.model.row_set import RowSet


class Upsert(InputOperation):
    operation_type = OperationType.UPSERT
    source: ChangeSource

    def __init__(self, source: ChangeSource, on_rerun: OnRerun | None) -> None:
        super().__init__(source, on_rerun)

    @override
    def write_files(self, context: PlanningContext) -> None:
        """Only consumes the input, since which rows are written depends on the snapshot."""
        self.source.iter_batches(context)

    @override
    def get_written_columns(self, context: PlanningContext) -> list[str]:
        fields = context.config.schema.fields
        if self.source.schema is None:
            return super().get_written_columns(context)
        field_ids = schema_evolution.match_columns(self.source.schema.names, fields)
        return [field.name for field in fields if field.field_id in field_ids]

    @override
    def get_overwritten_rows(self, context: PlanningContext) -> RowSet:
        scope = self.source.get_scope(context)
        key_fields = self.source.merge_options.resolve_key_fields(scope)
        return RowSet.union(
            KeyIndex(batch.rows, key_fields, scope).key_rows
            for batch in self.source.iter_batches(context)
        )

    @override
    def is_repeat_of(self, record: CommitRecord, context: PlanningContext) -> bool | None:
        """Compares the delete events with the commit's tombstones. Its files decide the rest."""
        if self.source.merge_options.delete_when is None:
            return None
        # Applying sequenced events again changes nothing.
        if self.source.merge_options.sequence_column:
            return False
        try:
            keys = ChangedKeys(context.history, context.config, record).load_tombstoned_keys()
        except UnknownKeysError:
            return False
        event_count = 0
        for batch in self.source.iter_batches(context):
            events = batch.rows.filter(batch.is_delete)
            if events.num_rows and not (keys and pc.all(keys.compute_mask(events)).as_py()):
                return False
            event_count += events.num_rows
        return None if event_count == (keys.entries.num_rows if keys else 0) else False

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        return _MergePlanner(self.source, self.get_written_columns(context), context).plan_changes()


class _MergePlanner:
    """Plans one upsert against one snapshot, a batch at a time."""

    def __init__(
        self, source: ChangeSource, written_columns: list[str], context: PlanningContext
    ) -> None:
        self._source, self._written_columns, self._context = source, written_columns, context
        self._options, self._scope = source.merge_options, source.get_scope(context)
        self._key_fields = self._options.resolve_key_fields(self._scope)
        self._key_field_ids = tuple(field.field_id for field in self._key_fields)
        self._stored_tombstones = self._tombstones = Tombstones.from_context(context)
        self._sequencer = None
        if field := self._options.resolve_sequence_field(self._scope):
            self._tombstones = replace(
                self._tombstones,
                key_field_ids=self._key_field_ids,
                sequence_field_id=field.field_id,
            )
            prior_files = [
                LiveDataFile(file)
                for record in context.history.find_commits(context.superseded_ids).values()
                for file in context.history.find_output_files(record) or ()
            ]
            self._sequencer = Sequencer(
                self._key_fields,
                field,
                written_columns,
                self._scope,
                self._tombstones,
                prior_files,
            )
        self._counts: Counter[str] = Counter()
        self._deleted_positions: defaultdict[LiveDataFile, list[pa.Array]] = defaultdict(list)
        self._new_tombstones: list[pa.Table] = []
        self._later_predicates: dict[int, list[RowPredicate]] = {}
        self._winners: dict[int, CommitRecord] = {}

    def plan_changes(self) -> FileChanges:
        context, counts, note = self._context, self._counts, ""
        output_rows = map(self._merge_batch, self._source.iter_batches(context))
        outputs = write_data_files(output_rows, context.config, context.uncommitted_files)
        if winners := list(self._winners.values()):
            note = (
                f"A run that started later has written or deleted {counts['skipped']} of the "
                f"{counts['input']} keys in {winners[-1]}."
            )
            if counts["skipped"] == counts["input"]:
                raise NothingToCommitError(note, winners)
        positions = (
            (live_file, pa.chunked_array(chunks))
            for live_file, chunks in self._deleted_positions.items()
        )
        changes = delete_positions(positions, MERGE_MODE_PROPERTY, context)
        if self._new_tombstones or self._tombstones != self._stored_tombstones:
            tombstones = self._tombstones.add_entries(
                self._new_tombstones, context.uncommitted_files
            )
            changes = changes.apply_after(tombstones)
        has_changed_rows = bool(outputs or self._deleted_positions)
        return replace(
            changes,
            added_data_files=outputs,
            rows=self._scope.rows,
            key_rows=self._scope.key_rows,
            summary={
                "join_field_ids": self._key_field_ids,
                "sequence_field_id": self._sequencer.field.field_id if self._sequencer else None,
                "inserted_row_count": counts["inserted"],
                "updated_row_count": counts["updated"],
                "deleted_row_count": counts["deleted"],
                "is_unchanged": not has_changed_rows and is_table_unchanged(context),
            },
            winning_commits=winners,
            note=note,
        )

    def _merge_batch(self, batch: ChangeBatch) -> pa.Table:
        """Records the rows that the batch removes, and returns those that it adds."""
        options, sequencer = self._options, self._sequencer
        batch = sequencer.select_newest(batch) if sequencer else self._apply_run_order(batch)
        index = KeyIndex(batch.rows, self._key_fields, self._scope)
        matches = index.probe_files(
            self._context.find_files(index.key_rows), sequencer.field if sequencer else None
        )
        if options.update_matched or sequencer:
            remedy = "Remove the duplicates, or upsert on more columns."
            index.validate_unique(matches.indexes, "existing rows of", remedy)
        row_indexes = pa.arange(0, batch.rows.num_rows).cast(pa.int32())
        is_matched = pc.is_in(row_indexes, matches.indexes)
        is_applied = pc.or_(
            batch.is_delete,
            pc.if_else(
                is_matched, to_scalar(options.update_matched), to_scalar(options.insert_unmatched)
            ),
        )
        if sequencer:
            is_applied = pc.and_(is_applied, sequencer.compare_with_table(batch, index, matches))
        for live_file, file_matches in matches.select_keys(is_applied).by_file.items():
            self._deleted_positions[live_file] += file_matches["position"].chunks
        is_deleted = pc.and_(is_applied, batch.is_delete)
        is_written = pc.and_not(is_applied, batch.is_delete)
        is_updated = pc.and_(is_written, is_matched)
        self._counts.update(
            inserted=is_written.true_count - is_updated.true_count,
            updated=is_updated.true_count,
            deleted=is_deleted.take(matches.indexes).true_count,
        )
        if is_deleted.true_count:
            self._add_tombstones(batch.filter(is_deleted).rows)
        rows = self._fill_missing_columns(batch.rows, matches, is_updated)
        return replace(batch, rows=rows).filter(is_written).rows

    def _apply_run_order(self, batch: ChangeBatch) -> ChangeBatch:
        """Omits the keys that later runs have written or deleted."""
        context, rows = self._context, batch.rows
        index = KeyIndex(rows, self._key_fields, self._scope)
        remedy = "Remove the duplicates, upsert on more columns, or order them with sequence_by."
        index.validate_unique(index.find_indexes(rows), "rows for", remedy)
        is_skipped = repeat_constant(False, rows.num_rows)
        for record in find_later_commits(context, index.key_rows):
            if record.snapshot_id not in self._later_predicates:
                predicates = build_later_predicates(context, record, self._key_fields)
                self._later_predicates[record.snapshot_id] = predicates
            for predicate in self._later_predicates[record.snapshot_id]:
                if (mask := predicate.compute_mask(rows).combine_chunks()).true_count:
                    is_skipped = pc.or_(is_skipped, mask)
                    self._winners[record.snapshot_id] = record
        self._counts.update(input=rows.num_rows, skipped=is_skipped.true_count)
        return batch.filter(pc.invert(is_skipped))

    def _add_tombstones(self, events: pa.Table) -> None:
        summary = self._context.session.build_summary(self._context.config.location)
        entries = self._tombstones.build_entries(
            events,
            self._key_fields,
            self._scope,
            summary,
            is_event=True,
            is_sequenced=self._sequencer is not None,
        )
        self._new_tombstones.append(entries)

    def _fill_missing_columns(
        self, rows: pa.Table, matches: KeyMatches, is_updated: pa.BooleanArray
    ) -> pa.Table:
        """An updated row keeps its values in the columns that the input lacks."""
        names = [name for name in rows.column_names if name not in self._written_columns]
        if not names or not is_updated.true_count:
            return rows
        updates = matches.select_keys(is_updated)
        old_rows = updates.read_rows(self._context.config, names)
        row_indexes = pa.arange(0, rows.num_rows).cast(pa.int32())
        # `take` supports every nested type, and `if_else` doesn't.
        indexes = pc.coalesce(
            pc.index_in(row_indexes, updates.indexes), pc.add(row_indexes, old_rows.num_rows)
        )
        for name in names:
            old_values = old_rows[name]
            values = [*old_values.chunks, *rows[name].cast(old_values.type).chunks]
            column = pa.chunked_array(values).take(indexes)
            rows = rows.set_column(rows.column_names.index(name), name, column)
        return rows
