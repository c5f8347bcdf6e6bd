"""Converts the primitive values in columns, at any depth, for engines that lack their types."""

from collections.abc import Callable

import pyarrow as pa

from orca_core.errors import SchemaMismatch

type LeafConverter = Callable[[pa.Array], pa.Array]


def convert_leaves(rows: pa.RecordBatch, convert: LeafConverter) -> pa.RecordBatch:
    """Applies `convert` to each primitive array. `rows` must have the types that reads return."""
    columns = []
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        try:
            columns.append(_convert_array(column, convert))
        except pa.ArrowInvalid as error:
            raise SchemaMismatch(
                f'Column "{name}" ({column.type}) has a value that the engine can\'t represent: '
                f"{error}. Omit it from columns=, or read it with to_arrow()."
            ) from error
    return pa.record_batch(columns, names=rows.schema.names)


def convert_schema(schema: pa.Schema, convert: LeafConverter) -> pa.Schema:
    """Returns the schema that `convert_leaves` gives to rows with `schema`."""
    return pa.schema(
        (field.name, _convert_array(pa.nulls(0, field.type), convert).type) for field in schema
    )


def cast_to_microseconds(values: pa.Array) -> pa.Array:
    """Raises `ArrowInvalid` if a timestamp would be truncated."""
    return values.cast(pa.timestamp("us", values.type.tz))


def _convert_array(values: pa.Array, convert: LeafConverter) -> pa.Array:
    if pa.types.is_struct(values.type):
        children = [_convert_array(child, convert) for child in values.flatten()]
        return pa.StructArray.from_arrays(children, values.type.names, mask=values.is_null())
    if not (pa.types.is_list(values.type) or pa.types.is_map(values.type)):
        return convert(values)
    # A slice shares the child array of its parent, whose other values must not be converted.
    values = pa.concat_arrays([values])
    if pa.types.is_list(values.type):
        elements = _convert_array(values.values, convert)
        return pa.ListArray.from_arrays(values.offsets, elements, mask=values.is_null())
    keys, items = _convert_array(values.keys, convert), _convert_array(values.items, convert)
    return pa.MapArray.from_arrays(values.offsets, keys, items, mask=values.is_null())
