"""Builds partition specs and sort orders from terms such as `bucket(16, id)` and `ts desc`."""

import itertools
import re
from collections.abc import Sequence

from pyiceberg import transforms
from pyiceberg.partitioning import PARTITION_FIELD_ID_START, PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.sorting import NullOrder, SortDirection, SortField
from pyiceberg.types import NestedField

from orca_core.errors import InvalidOption
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.terms import PartitionTerm
from orca_core.validation import suggest_name

_TRANSFORM_CALL = re.compile(r"(\w+)\s*\((.*)\)", re.DOTALL)
_WIDTH_FIRST = re.compile(r"\s*(?P<width>[0-9]{1,10})\s*,(?P<column>.+)", re.DOTALL)
_WIDTH_LAST = re.compile(r"(?P<column>.+),\s*(?P<width>[0-9]{1,10})\s*", re.DOTALL)
_SORT_FIELD = re.compile(
    r"(.*?)(?:\s+(asc|desc))?(?:\s+nulls\s+(first|last))?", re.IGNORECASE | re.DOTALL
)
_TRANSFORM_NAMES = ("identity", "year", "month", "day", "hour", "bucket", "truncate")
_MAX_WIDTH = 2**31 - 1


def parse_partition_terms(texts: Sequence[str], schema: Schema) -> list[PartitionTerm]:
    terms = [_parse_term(text, schema, "partition_spec") for text in texts]
    # Java rejects a spec with two time transforms of one column.
    texts_by_key: dict[tuple[int, str], str] = {}
    for text, term in zip(texts, terms, strict=True):
        is_time = isinstance(term.transform, transforms.TimeTransform)
        key = term.field_id, "time" if is_time else str(term.transform)
        if key in texts_by_key:
            raise InvalidOption(
                f'partition_spec has the redundant fields "{texts_by_key[key]}" and "{text}". '
                "Remove one."
            )
        texts_by_key[key] = text
    return terms


def parse_sort_fields(texts: Sequence[str], schema: Schema) -> list[SortField]:
    fields = []
    for text in texts:
        match = _SORT_FIELD.fullmatch(text.strip())
        assert match
        term_text, direction, nulls = (
            (text, None, None) if text in schema.column_names else match.groups()
        )
        term = _parse_term(term_text, schema, "sort_order")
        fields.append(
            SortField(
                term.field_id,
                term.transform,
                SortDirection((direction or "asc").lower()),
                NullOrder(f"nulls-{nulls.lower()}") if nulls else None,
            )
        )
    return fields


def format_term(term: PartitionTerm, schema: Schema) -> str:
    """Returns `term` in the syntax of `partition_spec`."""
    column = schema.find_column_name(term.field_id)
    name, _, width = str(term.transform).rstrip("]").partition("[")
    return str(column) if term.is_identity else f"{name}({width and width + ', '}{column})"


def get_partition_terms(spec: PartitionSpec) -> list[PartitionTerm]:
    return [
        PartitionTerm.from_field(field)
        for field in spec.fields
        if not isinstance(field.transform, transforms.VoidTransform)
    ]


def build_partition_spec(
    terms: Sequence[PartitionTerm], schema: Schema, metadata: TableMetadata | None = None
) -> PartitionSpec:
    """Returns the spec of `terms` for a new table, or for the table that has `metadata`."""
    specs = metadata.partition_specs if metadata else []
    old_fields = [field for spec in specs for field in spec.fields]
    used_names = {*schema.column_names, *(field.name for field in old_fields)}
    # Only a partition field's own source column may have its name.
    column_ids = {field.name: field.field_id for field in schema.fields}
    reusable_fields = [f for f in old_fields if column_ids.get(f.name) in (None, f.source_id)]
    last_id = (metadata and metadata.last_partition_id) or PARTITION_FIELD_ID_START - 1
    field_ids = itertools.count(last_id + 1)
    missing_terms = {str(term): term for term in terms}
    fields: list[PartitionField] = []
    if metadata and metadata.format_version == 1:
        # Format version 1 identifies partition fields by position, so removed ones become void.
        reusable_fields = []
        void: dict[str, object] = {"transform": transforms.VoidTransform()}
        fields = [
            field if missing_terms.pop(_get_key(field), None) else field.model_copy(update=void)
            for field in metadata.spec().fields
        ]
    fields_by_key = {_get_key(field): field for field in reusable_fields}
    for key, term in missing_terms.items():
        field = fields_by_key.get(key)
        if field is None or any(field.name == other.name for other in fields):
            name = _choose_partition_name(term, schema, used_names)
            used_names.add(name)
            field = PartitionField(term.field_id, next(field_ids), term.transform, name)
        fields.append(field)
    new_id = 1 + max((spec.spec_id for spec in specs), default=-1)
    new_spec = PartitionSpec(*fields, spec_id=new_id)
    return next((spec for spec in specs if spec.compatible_with(new_spec)), new_spec)


def _get_key(field: PartitionField) -> str:
    return str(PartitionTerm.from_field(field))


def _choose_partition_name(term: PartitionTerm, schema: Schema, used_names: set[str]) -> str:
    """Returns dagster-iceberg's partition field name, restricted to valid Avro names."""
    source = schema.find_field(term.field_id)
    is_identifier = source.name.isascii() and source.name.isidentifier()
    name = f"part_{source.name if is_identifier else source.field_id}"
    if name in used_names and name not in schema.column_names:
        name += "_" + str(term.transform).replace("[", "_").rstrip("]")
    while name in used_names:
        name += "_"
    return name


def _parse_term(text: str, schema: Schema, option: str) -> PartitionTerm:
    name, column = "identity", text
    if text not in schema.column_names and (call := _TRANSFORM_CALL.fullmatch(text.strip())):
        name, column = call[1].lower().removesuffix("s"), call[2]
    if name not in _TRANSFORM_NAMES:
        raise InvalidOption(
            f'"{text}" in {option} has an unknown transform.{suggest_name(name, _TRANSFORM_NAMES)} '
            f"The transforms are: {', '.join(_TRANSFORM_NAMES)}."
        )
    if name in ("bucket", "truncate"):
        arguments = _WIDTH_FIRST.fullmatch(column) or _WIDTH_LAST.fullmatch(column)
        if not arguments or not 1 <= int(arguments["width"]) <= _MAX_WIDTH:
            raise InvalidOption(
                f'"{text}" in {option} must have the form {name}(N, column), '
                f"with N from 1 to {_MAX_WIDTH}."
            )
        name, column = f"{name}[{int(arguments['width'])}]", arguments["column"]
    source, transform = _find_source_field(column, schema, option), transforms.parse_transform(name)
    if not transform.can_transform(source.field_type):
        raise InvalidOption(
            f'"{text}" in {option} is invalid: the transform {name} does not accept the type '
            f"{source.field_type}. Use another transform or column."
        )
    return PartitionTerm(source.field_id, transform)


def _find_source_field(name: str, schema: Schema, option: str) -> NestedField:
    if name not in schema.column_names:
        name = re.sub(r'^(["`])(.*)\1$', r"\2", name.strip())
    field = schema_evolution.find_field(schema, name, f"for {option}")
    try:
        schema.accessor_for_field(field.field_id)
    except ValueError:
        raise InvalidOption(
            f'"{name}" in {option} is inside a list or map. Use a column or a struct field.'
        ) from None
    return field
