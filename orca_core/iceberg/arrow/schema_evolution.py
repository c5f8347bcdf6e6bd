"""Creates an Iceberg schema from an Arrow schema, or evolves a table's schema to accept it.

`UpdateSchema.union_by_name` rejects input that `cast_to_schema` casts losslessly, such as all-null
columns, nanosecond timestamps and integers for a decimal column.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
from pyiceberg import types as iceberg
from pyiceberg.schema import Schema, assign_fresh_schema_ids
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.table_config import to_arrow_type
from orca_core.validation import suggest_name

DOC_KEY = b"doc"
"""The key of a column's description in an Arrow field's metadata, as in PyIceberg."""
MAX_NESTING_DEPTH = 50
"""Arrow's IPC format and C interface stop at 64 levels."""
_SUGGESTED_TYPES = {
    "duration": "an integer count of seconds or microseconds",
    "decimal": "a decimal of up to 38 digits",
    "period": "a date or timestamp",
}
_SEMANTIC_EXTENSION_TYPES = ("arrow.uuid", "pandas.period")
"""Extension types that must not be replaced by their storage type."""


def create_schema(input_schema: pa.Schema) -> Schema:
    _validate_depth(input_schema)
    ids = itertools.count(1)
    fields = _validate_field_names([_create_field(field, "", ids) for field in input_schema])
    return assign_fresh_schema_ids(Schema(*fields))


def evolve_schema(
    schema: Schema, input_schema: pa.Schema, last_column_id: int
) -> tuple[NestedField, ...]:
    """Returns the fields of `schema` with allowed type promotions, and the new input fields."""
    _validate_depth(input_schema)
    ids = itertools.count(last_column_id + 1)
    fields = _evolve_fields(schema.fields, list(input_schema), "", ids)
    return _validate_field_names(fields, last_column_id)


def unify_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Returns a schema whose types can represent the values of all `schemas`."""

    def normalize_field(field: pa.Field) -> pa.Field:
        iceberg_type = to_iceberg_primitive(get_storage_type(field.type))
        return field.with_type(
            get_storage_type(field.type) if iceberg_type is None else to_arrow_type(iceberg_type)
        )

    distinct = [pa.schema(map(normalize_field, schema)) for schema in dict.fromkeys(schemas)]
    try:
        return pa.unify_schemas(distinct, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise SchemaMismatch(
            f"The files have incompatible types: {error}. Cast them to one type."
        ) from error


def update_docs(
    fields: Sequence[NestedField], input_fields: Sequence[pa.Field]
) -> tuple[NestedField, ...]:
    """Returns `fields` with the docs of the input's columns and struct fields that have one."""
    positions = match_columns([field.name for field in input_fields], fields)
    result = []
    for field in fields:
        if field.field_id in positions:
            input_field = input_fields[positions[field.field_id]]
            update: dict[str, object] = {"doc": doc} if (doc := _get_doc(input_field)) else {}
            if isinstance(field.field_type, StructType) and pa.types.is_struct(input_field.type):
                children = update_docs(field.field_type.fields, list(input_field.type))
                update["field_type"] = StructType(*children)
            field = field.model_copy(update=update) if update else field
        result.append(field)
    return tuple(result)


def contains_type(data_type: pa.DataType, predicate: Callable[[pa.DataType], object]) -> bool:
    """Returns whether `predicate` holds for `data_type`, or for any type nested in it."""
    return any(predicate(nested) for level in _iter_levels(data_type) for nested in level)


def contains_null_type(data_type: pa.DataType) -> bool:
    return contains_type(data_type, pa.types.is_null)


def _iter_levels(data_type: pa.DataType) -> Iterator[list[pa.DataType]]:
    level = [data_type]
    while level:
        yield level
        level = [parent.field(index).type for parent in level for index in range(parent.num_fields)]


def validate_unique_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise SchemaMismatch(
                f'The rows have {count} columns called "{name}". Rename or drop all but one.'
            )


def _validate_depth(input_schema: pa.Schema) -> None:
    for field in input_schema:
        if (depth := len(list(_iter_levels(field.type))) - 1) > MAX_NESTING_DEPTH:
            raise SchemaMismatch(
                f'Column "{field.name}" is nested {depth} levels deep, and the limit is '
                f"{MAX_NESTING_DEPTH}. Flatten it, or store it as JSON text."
            )


def match_columns(names: Sequence[str], fields: Sequence[NestedField]) -> dict[int, int]:
    """Returns the index in `names` by field id. An exact match precedes a case-insensitive one."""
    ids_by_name = {field.name: field.field_id for field in fields}
    positions = {
        ids_by_name[name]: position for position, name in enumerate(names) if name in ids_by_name
    }
    for position, name in enumerate(names):
        if name not in ids_by_name:
            candidate_ids = [
                field.field_id for field in fields if field.name.lower() == name.lower()
            ]
            if len(candidate_ids) == 1:
                positions.setdefault(candidate_ids[0], position)
    return positions


def find_field(
    schema: Schema, name: str, purpose: str, *, in_collections: bool = False
) -> NestedField:
    """The column or `struct.field` that a user named. Lists and maps need `in_collections`."""
    for field_id in match_columns([name], schema.fields):
        return schema.find_field(field_id)
    try:
        field = schema.find_field(name, case_sensitive=name in schema.column_names)
        if not in_collections:
            # It raises for a field that has no single value in a row.
            schema.accessor_for_field(field.field_id)
    except ValueError:
        names = [field.name for field in schema.fields]
        raise SchemaMismatch(
            f'There is no column "{name}" {purpose}.{suggest_name(name, names)} The columns are: '
            f"{', '.join(names)}."
        ) from None
    return field


def get_storage_type(data_type: pa.DataType) -> pa.DataType:
    """Returns `data_type` without dictionary, run-end or extension encoding."""
    if pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type):
        return get_storage_type(data_type.value_type)
    if (
        isinstance(data_type, pa.BaseExtensionType)
        and data_type.extension_name not in _SEMANTIC_EXTENSION_TYPES
    ):
        return (
            pa.bool_()
            if isinstance(data_type, pa.Bool8Type)
            else get_storage_type(data_type.storage_type)
        )
    return data_type


def is_list(data_type: pa.DataType) -> bool:
    list_types = (
        pa.ListType
        | pa.LargeListType
        | pa.FixedSizeListType
        | pa.ListViewType
        | pa.LargeListViewType
    )
    return isinstance(data_type, list_types) and not pa.types.is_map(data_type)


def to_iceberg_primitive(data_type: pa.DataType) -> IcebergType | None:
    """The narrowest Iceberg type for an Arrow type's values, if Iceberg has one."""
    if pa.types.is_integer(data_type):
        bits = data_type.bit_width + pa.types.is_unsigned_integer(data_type)
        return iceberg.IntegerType() if bits <= 32 else iceberg.LongType()
    if pa.types.is_floating(data_type):
        return iceberg.FloatType() if data_type.bit_width <= 32 else iceberg.DoubleType()
    if pa.types.is_decimal(data_type):
        is_supported = 0 <= data_type.scale <= data_type.precision <= 38
        return iceberg.DecimalType(data_type.precision, data_type.scale) if is_supported else None
    if pa.types.is_timestamp(data_type):
        return iceberg.TimestamptzType() if data_type.tz else iceberg.TimestampType()
    if pa.types.is_fixed_size_binary(data_type):
        return iceberg.FixedType(data_type.byte_width)
    if data_type in (pa.string(), pa.large_string(), pa.string_view()):
        return iceberg.StringType()
    if data_type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return iceberg.BinaryType()
    if pa.types.is_date(data_type):
        return iceberg.DateType()
    if pa.types.is_time(data_type):
        return iceberg.TimeType()
    if data_type == pa.uuid():
        return iceberg.UUIDType()
    return iceberg.BooleanType() if pa.types.is_boolean(data_type) else None


def _validate_field_names(
    fields: Sequence[NestedField], last_old_id: int = 0
) -> tuple[NestedField, ...]:
    """Rejects new fields whose dotted paths are equal ignoring case, as many engines compare."""

    def iter_paths(fields: Sequence[NestedField], parent: str) -> Iterator[tuple[str, NestedField]]:
        for field in fields:
            yield parent + field.name, field
            yield from iter_paths(_get_child_fields(field.field_type), f"{parent}{field.name}.")

    paths = list(iter_paths(fields, ""))
    counts = Counter(path.lower() for path, _ in paths)
    for path, field in paths:
        if field.field_id > last_old_id and (not field.name or counts[path.lower()] > 1):
            raise SchemaMismatch(
                f'Column name "{path}" is empty, or equals the dotted path of another field, '
                "ignoring case. Iceberg's libraries can't tell the two apart. Rename it."
            )
    return tuple(fields)


def _get_child_fields(field_type: IcebergType) -> Sequence[NestedField]:
    if isinstance(field_type, ListType):
        return [field_type.element_field]
    if isinstance(field_type, MapType):
        return [field_type.key_field, field_type.value_field]
    return field_type.fields if isinstance(field_type, StructType) else []


def _create_field(field: pa.Field, parent: str, ids: Iterator[int]) -> NestedField:
    # Always optional: a later frame may contain nulls even if this one does not.
    field_id = next(ids)
    field_type = _create_type(field.type, parent + field.name, ids)
    return NestedField(field_id, field.name, field_type, required=False, doc=_get_doc(field))


def _get_doc(field: pa.Field) -> str | None:
    doc: bytes = (field.metadata or {}).get(DOC_KEY, b"")
    return doc.decode(errors="replace") or None


def _create_type(data_type: pa.DataType, path: str, ids: Iterator[int]) -> IcebergType:
    data_type = get_storage_type(data_type)
    if pa.types.is_struct(data_type) and data_type.num_fields:
        return StructType(*(_create_field(field, f"{path}.", ids) for field in data_type))
    if pa.types.is_map(data_type):
        key, value = (
            _create_type(data_type.key_type, f"{path}.key", ids),
            _create_type(data_type.item_type, f"{path}.value", ids),
        )
        return MapType(next(ids), key, next(ids), value, value_required=False)
    if is_list(data_type):
        return ListType(
            next(ids),
            _create_type(data_type.value_type, f"{path}.element", ids),
            element_required=False,
        )
    if pa.types.is_null(data_type):
        raise SchemaMismatch(
            f'New column "{path}" holds only nulls, so its type is unknown. '
            "Cast it to the type it should have."
        )
    if (iceberg_type := to_iceberg_primitive(data_type)) is not None:
        return iceberg_type
    suggestion = next(
        (
            suggested_type
            for word, suggested_type in _SUGGESTED_TYPES.items()
            if word in str(data_type)
        ),
        "a string",
    )
    raise SchemaMismatch(
        f'Column "{path}" has type {data_type}, which Iceberg lacks. Cast it to {suggestion}.'
    )


def _evolve_fields(
    fields: Sequence[NestedField], input_fields: list[pa.Field], parent: str, ids: Iterator[int]
) -> tuple[NestedField, ...]:
    positions = match_columns([field.name for field in input_fields], fields)
    result = []
    for field in fields:
        if field.field_id in positions:
            field_type = _evolve_type(
                field.field_type,
                input_fields[positions[field.field_id]].type,
                parent + field.name,
                ids,
            )
            field = field.model_copy(update={"field_type": field_type})
        result.append(field)
    matched_indexes = set(positions.values())
    return (
        *result,
        *(
            _create_field(field, parent, ids)
            for index, field in enumerate(input_fields)
            if index not in matched_indexes
        ),
    )


def _evolve_type(
    field_type: IcebergType, input_type: pa.DataType, path: str, ids: Iterator[int]
) -> IcebergType:
    input_type = get_storage_type(input_type)
    if isinstance(field_type, StructType) and pa.types.is_struct(input_type):
        return StructType(*_evolve_fields(field_type.fields, list(input_type), f"{path}.", ids))
    if isinstance(field_type, ListType) and is_list(input_type):
        element = _evolve_type(
            field_type.element_type, input_type.value_type, f"{path}.element", ids
        )
        return ListType(field_type.element_id, element, field_type.element_required)
    if isinstance(field_type, MapType) and pa.types.is_map(input_type):
        value = _evolve_type(field_type.value_type, input_type.item_type, f"{path}.value", ids)
        return MapType(
            field_type.key_id,
            field_type.key_type,
            field_type.value_id,
            value,
            field_type.value_required,
        )
    match field_type, input_primitive := to_iceberg_primitive(input_type):
        case (iceberg.IntegerType(), iceberg.LongType()) | (
            iceberg.FloatType(),
            iceberg.DoubleType(),
        ):
            return input_primitive or field_type
        case iceberg.DecimalType() as old, iceberg.DecimalType() as new if new.scale == old.scale:
            return new if new.precision > old.precision else old
    return field_type
