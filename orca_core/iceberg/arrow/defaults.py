"""Values for the fields that a data file or an input lacks."""

from collections.abc import Collection, Mapping
from uuid import UUID

import pyarrow as pa
from pyiceberg.schema import index_by_id
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType

from orca_core.iceberg.table_config import to_arrow_type


def repeat_value(value: object, iceberg_type: IcebergType, row_count: int) -> pa.Array:
    """An array of a default or partition value, which may be None."""
    if value is None:
        return pa.nulls(row_count, to_arrow_type(iceberg_type))
    value = value.bytes if isinstance(value, UUID) else value
    return pa.array([value], to_arrow_type(iceberg_type)).take(pa.repeat(0, row_count))


def build_missing_field(
    field: NestedField, partition_values: Mapping[int, object], row_count: int
) -> pa.Array:
    """A field that a file lacks has its identity partition value, or else its initial default."""
    field_type = field.field_type
    if isinstance(field_type, StructType) and any(
        partition_values.get(field_id) is not None for field_id in index_by_id(field_type)
    ):
        children = [
            build_missing_field(child, partition_values, row_count) for child in field_type.fields
        ]
        return pa.StructArray.from_arrays(children, type=to_arrow_type(field_type))
    value = partition_values.get(field.field_id, field.initial_default)
    return repeat_value(value, field_type, row_count)


def fill_missing_fields(
    values: pa.Array,
    field: NestedField,
    missing_ids: Collection[int],
    partition_values: Mapping[int, object],
) -> pa.Array:
    """Fills the nested fields in `missing_ids`. `values` has the Arrow type of `field`."""
    if field.field_id in missing_ids:
        return build_missing_field(field, partition_values, len(values))

    def fill_child(child_values: pa.Array, child: NestedField) -> pa.Array:
        return fill_missing_fields(child_values, child, missing_ids, partition_values)

    field_type = field.field_type
    if isinstance(field_type, StructType):
        children = list(map(fill_child, values.flatten(), field_type.fields, strict=True))
        return pa.StructArray.from_arrays(children, type=values.type, mask=values.is_null())
    if isinstance(field_type, ListType):
        child = fill_child(values.values, field_type.element_field)
    elif isinstance(field_type, MapType):
        entry_fields = field_type.key_field, field_type.value_field
        children = list(map(fill_child, values.values.flatten(), entry_fields, strict=True))
        child = pa.StructArray.from_arrays(children, type=values.values.type)
    else:
        return values
    return pa.Array.from_buffers(
        values.type, len(values), values.buffers()[:2], offset=values.offset, children=[child]
    )
