"""The schema of a read that selects columns and nested fields."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType

from orca_core.iceberg.arrow import field_ids, schema_evolution
from orca_core.iceberg.table_config import to_arrow_type


def select_fields(schema: Schema, names: Sequence[str]) -> pa.Schema:
    """Returns the columns of `names` in that order. A struct keeps only the fields named in it."""
    selected_ids = [
        schema_evolution.find_field(schema, name, "to read", in_collections=True).field_id
        for name in names
    ]
    columns_by_id = {
        field_id: column for column in schema.fields for field_id in _find_field_ids(column)
    }
    columns = (columns_by_id[field_id] for field_id in selected_ids)
    return pa.schema({column.name: _prune_field(column, set(selected_ids)) for column in columns})


def find_leaf_names(schema: pa.Schema) -> tuple[str, ...]:
    """Returns the dotted names of the primitive fields, as PyIceberg selects them."""

    def iter_names(field: pa.Field, prefix: str) -> Iterator[str]:
        for child in field_ids.get_child_fields(field.type):
            yield from iter_names(child, f"{prefix}{field.name}.")
        if not field.type.num_fields:
            yield prefix + field.name

    return tuple(name for field in schema for name in iter_names(field, ""))


def _find_field_ids(field: NestedField) -> set[int]:
    field_type: IcebergType = field.field_type
    return {field.field_id, *(() if field_type.is_primitive else index_by_id(field_type))}


def _prune_field(field: NestedField, selected_ids: set[int]) -> pa.DataType:
    field_type = field.field_type
    if field.field_id in selected_ids or selected_ids.isdisjoint(_find_field_ids(field)):
        return to_arrow_type(field_type)
    if isinstance(field_type, ListType):
        return pa.list_(_prune_field(field_type.element_field, selected_ids))
    if isinstance(field_type, MapType):
        value_type = _prune_field(field_type.value_field, selected_ids)
        return pa.map_(to_arrow_type(field_type.key_type), value_type)
    assert isinstance(field_type, StructType)
    return pa.struct(
        (child.name, _prune_field(child, selected_ids))
        for child in field_type.fields
        if selected_ids & _find_field_ids(child)
    )
