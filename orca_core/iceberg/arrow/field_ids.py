"""Maps between a data file's fields and a table's fields by field id."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.schema import make_compatible_name
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.types import NestedField, StructType

from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.table_config import FIELD_ID_KEY, TableConfig, to_arrow_type


def build_file_schema(config: TableConfig) -> pa.Schema:
    """Returns the Arrow schema of new data files, with field ids and sanitized names."""
    return _build_file_schema(config.schema.fields)


@lru_cache(maxsize=64)
def _build_file_schema(fields: tuple[NestedField, ...]) -> pa.Schema:
    struct = StructType(*fields)
    return pa.schema(_assign_field_ids(to_arrow_type(struct), schema_to_pyarrow(struct)))


def get_field_id(field: pa.Field) -> int | None:
    encoded_id = (field.metadata or {}).get(FIELD_ID_KEY)
    return None if encoded_id is None else int(encoded_id)


def get_child_fields(data_type: pa.DataType) -> list[pa.Field]:
    """A type's inner fields, named as Iceberg names them."""
    if pa.types.is_map(data_type):
        return [data_type.key_field.with_name("key"), data_type.item_field.with_name("value")]
    if schema_evolution.is_list(data_type):
        return [data_type.value_field.with_name("element")]
    return [data_type.field(index) for index in range(data_type.num_fields)]


def apply_name_mapping(
    fields: Iterable[pa.Field], mapping: Iterable[MappedField]
) -> list[pa.Field]:
    """A file's fields, with ids from the table's name mapping for those that have none."""
    by_name = {name: mapped for mapped in mapping for name in mapped.names}
    mapped_fields = []
    for field in fields:
        mapped = by_name.get(field.name)
        if mapped is not None and mapped.field_id is not None and get_field_id(field) is None:
            field = _replace_children(
                field, apply_name_mapping(get_child_fields(field.type), mapped.fields)
            )
            field = field.with_metadata({FIELD_ID_KEY: str(mapped.field_id)})
        mapped_fields.append(field)
    return mapped_fields


def rename_field(field: pa.Field, names: Mapping[int, str]) -> pa.Field:
    """Renames `field` and its nested fields to `names`, by field id."""
    children = [rename_field(child, names) for child in get_child_fields(field.type)]
    # A dropped field must not match a newer field of the same name.
    name = names.get(get_field_id(field) or -1, f"\0{field.name}")
    return _replace_children(field, children).with_name(name)


def normalize_arrow_type(data_type: pa.DataType) -> pa.DataType:
    """Maps large Arrow types to their 32-bit equivalents, which Parquet stores identically."""
    if pa.types.is_large_list(data_type):
        return pa.list_(data_type.value_field)
    if pa.types.is_large_string(data_type):
        return pa.string()
    return pa.binary() if pa.types.is_large_binary(data_type) else data_type


def rename_nested_fields(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
    """The same values under other nested names. A cast would match struct fields by name."""
    if not data_type.num_fields:
        return column
    return pa.chunked_array([_rename_array(chunk, data_type) for chunk in column.chunks], data_type)


def _assign_field_ids(fields: Iterable[pa.Field], id_fields: Iterable[pa.Field]) -> list[pa.Field]:
    """Returns `fields` with the ids and nullability of `id_fields`, and Avro-compatible names."""
    fields_by_name: dict[str, pa.Field] = {}
    for field, id_field in zip(fields, id_fields, strict=True):
        name = make_compatible_name(id_field.name or "_")
        while name in fields_by_name:
            name += "_"
        children = _assign_field_ids(get_child_fields(field.type), get_child_fields(id_field.type))
        fields_by_name[name] = _replace_children(
            id_field.with_name(name).with_type(field.type), children
        )
    return list(fields_by_name.values())


def _replace_children(field: pa.Field, children: Sequence[pa.Field]) -> pa.Field:
    if pa.types.is_map(field.type):
        return field.with_type(pa.map_(*children))
    if schema_evolution.is_list(field.type):
        return field.with_type(pa.list_(*children))
    return field.with_type(pa.struct(children)) if children else field


def _rename_array(values: pa.Array, data_type: pa.DataType, nullable: bool = True) -> pa.Array:
    # The Parquet writer rejects nulls in a required field, even under a null struct.
    if not data_type.num_fields:
        if nullable or not values.null_count:
            return values
        buffers = [None, *values.buffers()[1:]]
        return pa.Array.from_buffers(data_type, len(values), buffers, offset=values.offset)
    null_mask = values.is_null() if nullable and values.null_count else None
    if pa.types.is_struct(data_type):
        children = [
            _rename_array(values.field(index), field.type, field.nullable)
            for index, field in enumerate(data_type)
        ]
        return pa.StructArray.from_arrays(children, fields=list(data_type), mask=null_mask)
    if pa.types.is_fixed_size_list(values.type):
        values = values.cast(pa.list_(values.type.value_field))
    # Arrow rejects a null mask with sliced offsets, so the offsets are copied.
    offsets = values.offsets if len(values) else pa.array([0])
    start, end = offsets[0].as_py(), offsets[-1].as_py()
    offsets, items = pc.subtract(offsets, start).cast(pa.int32()), values.values[start:end]
    if pa.types.is_map(data_type):
        keys = _rename_array(items.field(0), data_type.key_type)
        items = _rename_array(items.field(1), data_type.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, data_type, mask=null_mask)
    return pa.ListArray.from_arrays(
        offsets, _rename_array(items, data_type.value_type), data_type, mask=null_mask
    )
