"""Casts rows losslessly to a table's schema, or raises an error that names the column."""

import math
from collections.abc import Sequence
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg import types as iceberg
from pyiceberg.schema import Schema
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.arrow.defaults import repeat_value
from orca_core.iceberg.table_config import to_arrow_type
from orca_core.validation import suggest_name

_UPDATE_OPTION = 'schema_update_mode="update"'
_INTEGER_TYPES = (iceberg.IntegerType, iceberg.LongType)
_NUMERIC_TYPES = (*_INTEGER_TYPES, iceberg.FloatType, iceberg.DoubleType)
_BINARY_TYPES = (iceberg.BinaryType, iceberg.FixedType, iceberg.UUIDType)
_NAIVE_TEMPORAL_TYPES = (iceberg.DateType, iceberg.TimestampType, iceberg.TimestampNanoType)
_ALLOWED_CASTS = (
    (_NUMERIC_TYPES, _NUMERIC_TYPES),
    ((*_INTEGER_TYPES, iceberg.DecimalType), (*_INTEGER_TYPES, iceberg.DecimalType)),
    (_BINARY_TYPES, _BINARY_TYPES),
    (_NAIVE_TEMPORAL_TYPES, _NAIVE_TEMPORAL_TYPES),
    ((iceberg.TimestamptzType,), (iceberg.TimestamptzNanoType,)),
    ((iceberg.StringType,), (iceberg.DateType, iceberg.UUIDType)),
)
"""Pairs of source and target types that may be cast, provided that no value changes."""
_MAX_SLICE_BYTES = 1 << 28
"""Arrow's 32-bit offsets limit an array to 2 GiB. The margin allows for uneven row sizes."""


def cast_to_schema(rows: pa.Table, schema: Schema) -> pa.Table:
    """`rows` with the schema's columns, names and types. A missing one has its write default."""
    slice_length = math.ceil(
        rows.num_rows / math.ceil(max(1, _estimate_decoded_bytes(rows)) / _MAX_SLICE_BYTES)
    )
    if slice_length >= rows.num_rows:
        return _cast_table(rows, schema)
    starts = range(0, rows.num_rows, slice_length)
    return pa.concat_tables(
        _cast_table(rows.slice(start, slice_length), schema) for start in starts
    )


def _cast_table(rows: pa.Table, schema: Schema) -> pa.Table:
    positions = _match_input_columns(rows.column_names, schema.fields, "")
    columns = []
    for field in schema.fields:
        index = positions.get(field.field_id)
        chunks = (
            [repeat_value(field.write_default, field.field_type, rows.num_rows)]
            if index is None
            else rows.column(index).chunks
        )
        cast_values = [_cast_array(chunk, field.field_type, field.name) for chunk in chunks]
        column = pa.chunked_array(cast_values, to_arrow_type(field.field_type))
        _validate_required(column.null_count, field, field.name)
        columns.append(column)
    return pa.table(columns, names=[field.name for field in schema.fields])


def validate_column_names(names: Sequence[str], schema: Schema) -> None:
    """Raises unless `names` are the schema's columns, less any that have a write default."""
    positions = _match_input_columns(names, schema.fields, "")
    expected = (field for field in schema.fields if field.write_default is None)
    if missing := [field.name for field in expected if field.field_id not in positions]:
        raise SchemaMismatch(
            f"The rows lack the table's column {', '.join(missing)}. "
            f"Add it, or allow nulls there with {_UPDATE_OPTION}."
        )


def _estimate_decoded_bytes(rows: pa.Table) -> float:
    """Returns the approximate size of `rows` after dictionary decoding."""
    total = 0.0
    for column in rows.columns:
        if pa.types.is_dictionary(column.type):
            encoded_chunks = (chunk for chunk in column.chunks if len(chunk.dictionary))
            total += sum(
                len(chunk) * chunk.dictionary.nbytes / len(chunk.dictionary)
                for chunk in encoded_chunks
            )
        else:
            total += column.nbytes
    return total


def _match_input_columns(
    names: Sequence[str], fields: Sequence[NestedField], parent: str
) -> dict[int, int]:
    positions = schema_evolution.match_columns(names, fields)
    matched_indexes = set(positions.values())
    if unknown_names := [
        parent + name for index, name in enumerate(names) if index not in matched_indexes
    ]:
        unmatched_names = [
            parent + field.name for field in fields if field.field_id not in positions
        ]
        raise SchemaMismatch(
            f"The table has no column {', '.join(unknown_names)}."
            f"{suggest_name(unknown_names[0], unmatched_names)} "
            f"Drop it, or let it be added with {_UPDATE_OPTION}."
        )
    return positions


def _validate_required(null_count: int, field: NestedField, path: str) -> None:
    if field.required and null_count > 0:
        raise SchemaMismatch(
            f'Column "{path}" is required, and has {null_count} nulls. '
            "Fill them in, or drop those rows."
        )


def _cast_array(values: pa.Array, iceberg_type: IcebergType, path: str) -> pa.Array:
    target_type = to_arrow_type(iceberg_type)
    if iceberg_type.is_primitive and values.type == target_type:
        return values
    input_type, values = schema_evolution.get_storage_type(values.type), _decode_array(values)
    if values.null_count == len(values):
        return pa.nulls(len(values), target_type)
    if isinstance(iceberg_type, StructType) and pa.types.is_struct(values.type):
        return _cast_struct(values, iceberg_type, path)
    if isinstance(iceberg_type, ListType) and schema_evolution.is_list(values.type):
        elements = _cast_child(values.flatten(), iceberg_type.element_field, path)
        return pa.ListArray.from_arrays(
            _compute_offsets(values), elements, target_type, mask=values.is_null()
        )
    if isinstance(iceberg_type, MapType) and values.type == pa.list_(pa.null()):
        # Arrow infers this type if every map is empty.
        values = values.cast(pa.list_(pa.struct({"key": pa.null(), "value": pa.null()})))
    if isinstance(iceberg_type, MapType) and _is_map_like(values.type):
        return _cast_map(values, iceberg_type, path)
    if iceberg_type.is_primitive and _is_cast_allowed(
        schema_evolution.to_iceberg_primitive(input_type), iceberg_type
    ):
        return _cast_primitive(values, iceberg_type, path)
    is_zone_mismatch = pa.types.is_timestamp(values.type) and "timestamp" in str(iceberg_type)
    remedy = "Add or remove the time zone explicitly." if is_zone_mismatch else "Cast it."
    raise SchemaMismatch(
        f'Column "{path}" is {input_type}, and the table has {iceberg_type}. {remedy}'
    )


def _decode_array(values: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        return _decode_array(values.dictionary).take(values.indices)
    if pa.types.is_run_end_encoded(values.type):
        return _decode_array(pc.run_end_decode(values))
    if isinstance(values.type, pa.BaseExtensionType):
        return (
            values.storage.cast(pa.bool_())
            if isinstance(values.type, pa.Bool8Type)
            else _decode_array(values.storage)
        )
    if values.type in (pa.string_view(), pa.binary_view()):
        return values.cast(
            pa.large_string() if values.type == pa.string_view() else pa.large_binary()
        )
    return values


def _cast_child(
    values: pa.Array, field: NestedField, parent: str, parent_null_count: int = 0
) -> pa.Array:
    path = f"{parent}.{field.name}"
    cast_values = _cast_array(values, field.field_type, path)
    _validate_required(cast_values.null_count - parent_null_count, field, path)
    return cast_values


def _cast_struct(values: pa.StructArray, iceberg_type: StructType, path: str) -> pa.Array:
    positions = _match_input_columns(values.type.names, iceberg_type.fields, f"{path}.")
    children = values.flatten()
    input_children = (
        children[positions[field.field_id]]
        if field.field_id in positions
        else repeat_value(field.write_default, field.field_type, len(values))
        for field in iceberg_type.fields
    )
    cast_values = [
        _cast_child(child, field, path, values.null_count)
        for child, field in zip(input_children, iceberg_type.fields, strict=True)
    ]
    return pa.StructArray.from_arrays(
        cast_values, [field.name for field in iceberg_type.fields], mask=values.is_null()
    )


def _is_map_like(data_type: pa.DataType) -> bool:
    """Includes lists of two-field structs, which is how Polars represents maps."""
    is_list_of_pairs = (
        schema_evolution.is_list(data_type)
        and pa.types.is_struct(data_type.value_type)
        and data_type.value_type.num_fields == 2
    )
    return bool(is_list_of_pairs or pa.types.is_map(data_type))


def _cast_map(values: pa.Array, iceberg_type: MapType, path: str) -> pa.Array:
    if pa.types.is_map(values.type):
        values = values.cast(pa.list_(values.type.field(0)))
    keys, items = values.flatten().flatten()
    keys, items = (
        _cast_child(keys, iceberg_type.key_field, path),
        _cast_child(items, iceberg_type.value_field, path),
    )
    return pa.MapArray.from_arrays(
        _compute_offsets(values), keys, items, to_arrow_type(iceberg_type), mask=values.is_null()
    )


def _compute_offsets(lists: pa.Array) -> pa.Array:
    """Returns offsets into `lists.flatten()`, which omits null and sliced-off elements."""
    lengths = pc.list_value_length(lists).fill_null(0).cast(pa.int32())
    return pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])


def _is_cast_allowed(input_type: IcebergType | None, iceberg_type: IcebergType) -> bool:
    pairs = (
        isinstance(input_type, sources) and isinstance(iceberg_type, targets)
        for sources, targets in _ALLOWED_CASTS
    )
    return input_type == iceberg_type or any(pairs)


def _parse_uuid(text: str | None) -> bytes | None:
    try:
        return None if text is None else UUID(text).bytes
    except ValueError:
        raise pa.ArrowInvalid(f"{text!r} is not a UUID") from None


def _cast_primitive(values: pa.Array, iceberg_type: IcebergType, path: str) -> pa.Array:
    target_type = to_arrow_type(iceberg_type)
    try:
        if target_type == pa.uuid():
            if values.type in (pa.string(), pa.large_string()):
                values = pa.array(map(_parse_uuid, values.to_pylist()), pa.binary(16))
            return pa.ExtensionArray.from_storage(
                target_type, values.cast(target_type.storage_type)
            )
        if pa.types.is_decimal(target_type) and pa.types.is_integer(values.type):
            values = values.cast(pa.decimal128(20, 0))
        if pa.types.is_floating(values.type) and pa.types.is_integer(target_type):
            # pandas and NumPy represent a missing integer as NaN.
            values = values.cast(pa.float64())
            values = pc.if_else(pc.is_nan(values), None, values)
            if pc.any(pc.greater(pc.abs(values), 2.0**53)).as_py():
                raise pa.ArrowInvalid("floats this large have already lost digits")
        if pa.types.is_large_string(values.type) or pa.types.is_large_binary(values.type):
            # Arrow can't narrow the offsets of a slice that starts past 2 GiB.
            values = pa.concat_arrays([values]) if values.offset else values
        result = values.cast(target_type)
        # Arrow's safe cast rounds silently in these two cases.
        is_narrowing = pa.types.is_float64(values.type) and pa.types.is_float32(target_type)
        if is_narrowing or (pa.types.is_timestamp(values.type) and pa.types.is_date(target_type)):
            changed = pc.and_(
                pc.not_equal(result.cast(values.type), values), pc.equal(values, values)
            )
            if pc.any(changed).as_py():
                raise pa.ArrowInvalid(f"{values.filter(changed)[0]} would be rounded")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        widening_hint = (
            f", or widen the column with {_UPDATE_OPTION}"
            if isinstance(iceberg_type, iceberg.IntegerType | iceberg.FloatType)
            else ""
        )
        raise SchemaMismatch(
            f'Column "{path}" ({values.type}) can\'t be cast to {iceberg_type}: {error}. '
            f"Round or cast it{widening_hint}."
        ) from error
    return result
