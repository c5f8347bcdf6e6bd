"""The input of an upsert: validated rows and delete events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import override

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.expressions import BooleanExpression
from pyiceberg.io import load_file_io
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.types import NestedField

from orca_core.commit.change_batch import ChangeBatch, ChangeBuffer
from orca_core.commit.planning import PlanningContext
from orca_core.commit.sources import FrameSource, PartitionScope, add_table_to_errors
from orca_core.errors import InvalidOption, InvalidUpsert
from orca_core.iceberg.arrow import frames, schema_evolution
from orca_core.iceberg.arrow.cast import cast_to_schema, validate_column_names
from orca_core.iceberg.arrow.constants import repeat_constant
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.filters import RowFilter
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import TableWriteOptions


@dataclass(frozen=True, kw_only=True)
class MergeOptions:
    join_columns: Sequence[str] = ()
    """Empty for the table's identifier fields."""
    sequence_column: str | None = None
    delete_when: str | BooleanExpression | None = None
    update_matched: bool = True
    insert_unmatched: bool = True

    def resolve_key_fields(self, scope: PartitionScope) -> list[NestedField]:
        schema = scope.config.schema
        names = self.join_columns or [
            ".".join(scope.config.paths[field_id]) for field_id in schema.identifier_field_ids
        ]
        if not names:
            raise InvalidOption(
                f"The upsert to {scope.dataset} has no join_cols, and the table has no identifier "
                "fields. Name the columns that identify a row."
            )
        return [_resolve_field(scope, name, "Key", "to upsert on") for name in names]

    def resolve_sequence_field(self, scope: PartitionScope) -> NestedField | None:
        if self.sequence_column is None:
            return None
        return _resolve_field(scope, self.sequence_column, "Sequence", "for sequence_by")


class ChangeSource(FrameSource):
    """Writes no files, because which rows an upsert writes depends on the snapshot."""

    def __init__(
        self, rows: frames.Rows, options: TableWriteOptions, merge_options: MergeOptions
    ) -> None:
        super().__init__(rows, options)
        self.merge_options = merge_options
        self._delete_filter: _DeleteFilter | None = None
        self._stored_columns: list[str] = []
        self._required_schema: Schema | None = None
        self._buffer: tuple[ChangeBuffer, TableConfig] | None = None

    def iter_batches(self, context: PlanningContext) -> Iterator[ChangeBatch]:
        """Consumes the input, and returns it in the table's schema. It can be called repeatedly."""
        scope = self.get_scope(context)
        if self._buffer is None:
            key_columns = [field.name for field in self.merge_options.resolve_key_fields(scope)]
            batches = (self._parse_changes(rows, scope) for rows in self._tables)
            self._buffer = ChangeBuffer(batches, key_columns), scope.config
        buffer, config = self._buffer
        if config.is_write_compatible(scope.config):
            return iter(buffer)
        field_ids = schema_evolution.match_columns(self._stored_columns, config.schema.fields)
        names = [config.paths[field_id][0] for field_id in field_ids]
        return (self._cast_changes(b.rows.select(names), b.is_delete, scope) for b in buffer)

    @override
    def iter_rows(self, context: PlanningContext) -> Iterator[pa.Table]:
        """Omits the delete events."""
        return (b.filter(pc.invert(b.is_delete)).rows for b in self.iter_batches(context))

    @override
    def _inspect_input(self, handle: TableHandle, table: Table | None) -> pa.Schema | None:
        if (schema := super()._inspect_input(handle, None)) is None:
            return None
        options, names = self.merge_options, schema.names
        if options.delete_when is not None:
            self._delete_filter = _DeleteFilter(options.delete_when, schema)
        if table and self._delete_filter:
            indexes = schema_evolution.match_columns(names, table.schema().fields).values()
            stored = {*(names[i] for i in indexes), *options.join_columns, options.sequence_column}
            names = [n for n in names if n in stored or n not in self._delete_filter.columns]
        if table and self.options.schema_update_mode == "error":
            self._required_schema = table.schema()
        self._stored_columns = names
        return pa.schema(map(schema.field, names))

    def _parse_changes(self, rows: pa.Table, scope: PartitionScope) -> ChangeBatch:
        with add_table_to_errors(scope.dataset):
            if self._delete_filter:
                is_delete = self._delete_filter.compute_mask(rows)
            else:
                is_delete = repeat_constant(False, rows.num_rows)
            if self._required_schema and is_delete.false_count:
                validate_column_names(self._stored_columns, self._required_schema)
                self._required_schema = None
        return self._cast_changes(rows.select(self._stored_columns), is_delete, scope)

    def _cast_changes(
        self, rows: pa.Table, is_delete: pa.BooleanArray, scope: PartitionScope
    ) -> ChangeBatch:
        key_fields = self.merge_options.resolve_key_fields(scope)
        sequence_fields = list(filter(None, [self.merge_options.resolve_sequence_field(scope)]))
        batches = []
        if is_delete.false_count:
            upserts = rows.filter(pc.invert(is_delete)) if is_delete.true_count else rows
            (upserts,) = scope.iter_validated_rows([upserts])
            batches.append(ChangeBatch(upserts, repeat_constant(False, upserts.num_rows)))
        if is_delete.true_count:
            deletes = _cast_deletes(rows.filter(is_delete), [*key_fields, *sequence_fields], scope)
            batches.append(ChangeBatch(deletes, repeat_constant(True, deletes.num_rows)))
        batch = ChangeBatch.from_batches(batches)
        for role, fields in (("Key", key_fields), ("Sequence", sequence_fields)):
            for field in fields:
                _validate_values(batch.rows, field.name, role, scope.dataset)
        return batch


class _DeleteFilter:
    """Evaluates `delete_when` on the input's own columns, which the table may lack."""

    def __init__(self, delete_when: str | BooleanExpression, input_schema: pa.Schema) -> None:
        typed_fields = (
            field.with_type(pa.string())
            if schema_evolution.contains_null_type(field.type)
            else field
            for field in input_schema
        )
        schema = schema_evolution.create_schema(pa.schema(typed_fields))
        metadata = new_table_metadata(schema, UNPARTITIONED_PARTITION_SPEC, UNSORTED_SORT_ORDER, "")
        config = TableConfig(metadata, load_file_io())
        self._filter = RowFilter.from_expression(delete_when, config)
        self._schema = Schema(*(f for f in config.schema.fields if f.name in self._filter.columns))
        self.columns = [field.name for field in self._schema.fields]

    def compute_mask(self, rows: pa.Table) -> pa.BooleanArray:
        if self.columns:
            rows = cast_to_schema(rows.select(self.columns), self._schema)
        return self._filter.compute_mask(rows).combine_chunks()


def _cast_deletes(rows: pa.Table, fields: Sequence[NestedField], scope: PartitionScope) -> pa.Table:
    """A delete event often has nulls in its other columns, even in required ones."""
    config = scope.config
    names = {*(field.name for field in fields), *RowSetEvaluator(scope.rows, config).columns}
    indexes = schema_evolution.match_columns(rows.column_names, config.schema.fields)
    schema = Schema(*(field for field in config.schema.fields if field.name in names))
    present = [indexes[field.field_id] for field in schema.fields if field.field_id in indexes]
    with add_table_to_errors(scope.dataset):
        values = cast_to_schema(rows.select(present), schema)
    columns = [
        values[field.name] if field.name in names else pa.nulls(rows.num_rows, field.type)
        for field in config.arrow_schema
    ]
    deletes = pa.table(columns, schema=config.arrow_schema)
    scope.validate_rows(deletes)
    return deletes


def _resolve_field(scope: PartitionScope, name: str, role: str, purpose: str) -> NestedField:
    field = schema_evolution.find_field(scope.config.schema, name, purpose)
    if not field.field_type.is_primitive or scope.config.paths[field.field_id] != (field.name,):
        raise InvalidUpsert(
            f'{role} column "{field.name}" of {scope.dataset} is nested. Use a top-level column '
            "of a primitive type."
        )
    return field


def _validate_values(rows: pa.Table, name: str, role: str, dataset: str) -> None:
    column = rows[name]
    nan_count = pc.sum(pc.is_nan(column)).as_py() if pa.types.is_floating(column.type) else 0
    for value, count in (("null", column.null_count), ("NaN", nan_count)):
        if count:
            raise InvalidUpsert(
                f'{role} column "{name}" is {value} in {count} of the rows for {dataset}. Nothing '
                "was written. Drop those rows, or give them a value."
            )
