"""Restores the column types that a library's frame can't represent."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
from pyiceberg.schema import Schema

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.arrow.cast import cast_to_schema
from orca_core.iceberg.table_config import to_arrow_type

_MAX_DECIMAL_PRECISION = 38


@dataclass(frozen=True)
class TypeHints:
    """The types that a frame's columns probably had, by name."""

    load_table_schema: Callable[[], Schema | None] = lambda: None
    """Returns the schema of the table that is written. It is called only if a hint is needed."""
    read_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    """The types of the columns that the step has read."""

    @cached_property
    def _table_schema(self) -> Schema | None:
        return self.load_table_schema()

    def find_type(self, name: str, source_schema: pa.Schema) -> pa.DataType | None:
        """`source_schema` is that of the scan which returned the frame, and may be empty."""
        if schema := self._table_schema:
            for field_id in schema_evolution.match_columns([name], schema.fields):
                return to_arrow_type(schema.find_type(field_id))
        if name in source_schema.names:
            return source_schema.field(name).type
        return self.read_types.get(name)


def refine_type(data_type: pa.DataType, hint: pa.DataType | None, is_inferred: bool) -> pa.DataType:
    """Returns `data_type` with those parts of `hint` that a frame could not have preserved.

    Args:
        data_type: The type of a frame's column.
        hint: The type that the column probably had.
        is_inferred: Whether `data_type` comes from Python objects, whose numbers have no width.
    """
    if is_inferred and pa.types.is_decimal(data_type):
        if hint is not None and pa.types.is_decimal(hint):
            return hint
        # The inferred precision fits only the values at hand.
        is_supported = data_type.precision <= _MAX_DECIMAL_PRECISION
        return pa.decimal128(_MAX_DECIMAL_PRECISION, data_type.scale) if is_supported else data_type
    hint = pa.null() if hint is None else hint
    if pa.types.is_null(data_type):
        return hint
    if pa.types.is_struct(data_type):
        hints = {child.name: child.type for child in hint} if pa.types.is_struct(hint) else {}
        return pa.struct(
            child.with_type(refine_type(child.type, hints.get(child.name), is_inferred))
            for child in data_type
        )
    if schema_evolution.is_list(data_type):
        is_map = pa.types.is_map(hint)
        element_hint = hint.field(0).type if is_map or schema_evolution.is_list(hint) else None
        element = refine_type(data_type.value_type, element_hint, is_inferred)
        if is_map and pa.types.is_struct(element) and element.names == ["key", "value"]:
            return pa.map_(element[0].type, element[1].type)
        return data_type if element == data_type.value_type else pa.list_(element)
    if pa.types.is_map(data_type) and pa.types.is_map(hint):
        key_type = refine_type(data_type.key_type, hint.key_type, is_inferred)
        return pa.map_(key_type, refine_type(data_type.item_type, hint.item_type, is_inferred))
    if (data_type, hint) == (pa.binary(16), pa.uuid()):
        return hint
    if data_type in (pa.binary(), pa.large_binary()):
        return hint if hint == pa.uuid() or pa.types.is_fixed_size_binary(hint) else data_type
    is_narrower = (data_type, hint) in ((pa.int64(), pa.int32()), (pa.float64(), pa.float32()))
    return hint if is_inferred and is_narrower else data_type


def refine_binary_types(schema: pa.Schema, hints: TypeHints) -> pa.Schema:
    """Restores the UUIDs and fixed-length values that an engine holds as plain binary."""
    binary_types = (pa.binary(), pa.large_binary(), pa.binary(16))
    return pa.schema(
        column.with_type(
            refine_type(column.type, hints.find_type(column.name, pa.schema([])), False)
        )
        if schema_evolution.contains_type(column.type, binary_types.__contains__)
        else column
        for column in schema
    )


def cast_column(
    values: pa.Array | pa.ChunkedArray, name: str, data_type: pa.DataType
) -> pa.ChunkedArray:
    """Raises `SchemaMismatch` if a value would change."""
    if values.type == data_type:
        return pa.chunked_array(values)
    schema = schema_evolution.create_schema(pa.schema({name: data_type}))
    return cast_to_schema(pa.table({name: values}), schema).column(0)


def cast_batches(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.RecordBatchReader:
    """Streams `batches` with the types of `schema`, which has the same columns."""

    def cast_values(values: pa.Array, target: pa.Field) -> pa.ChunkedArray:
        if values.type != target.type and schema_evolution.contains_type(
            target.type, pa.uuid().equals
        ):
            values = cast_column(values, target.name, target.type)
        try:
            return pa.chunked_array(values.cast(target.type))
        except pa.ArrowInvalid as error:
            raise SchemaMismatch(
                f'Column "{target.name}" ({values.type}) can\'t be cast to {target.type}: {error}. '
                "Correct its values, or give it another name."
            ) from error

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            columns = list(map(cast_values, batch.columns, schema, strict=True))
            yield from pa.table(columns, schema=schema).to_batches()

    return pa.RecordBatchReader.from_batches(schema, iter_batches())
