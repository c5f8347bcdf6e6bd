"""Matches the columns of two schemas, and finds the types in which their values compare."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
from pyiceberg.types import NestedField

from orca_core.iceberg.table_config import TableConfig, to_arrow_type
from orca_core.inspection.description import format_type


@dataclass(frozen=True)
class ColumnChange:
    column: str
    change: Literal["added", "removed", "renamed", "retyped"]
    old: str
    """The former type, or the former name of a renamed column."""
    new: str


@dataclass(frozen=True)
class ColumnPair:
    old: NestedField
    new: NestedField

    def find_common_type(self) -> pa.DataType | None:
        """Returns None if the values can't be compared."""
        types = [to_arrow_type(field.field_type) for field in (self.old, self.new)]
        if types[0] == types[1]:
            return types[0]
        with suppress(pa.ArrowException):
            schemas = [pa.schema({"value": data_type}) for data_type in types]
            common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            for data_type in types:
                pa.nulls(1, data_type).cast(common)
            return common
        is_printable = not any(
            data_type.num_fields or data_type == pa.uuid() or "binary" in str(data_type)
            for data_type in types
        )
        return pa.string() if is_printable else None


def match_columns(old: TableConfig, new: TableConfig, is_same_table: bool) -> list[ColumnPair]:
    """Matches by field id within one table, and by name otherwise. The order is `new`'s."""
    by_id = {field.field_id: field for field in old.schema.fields if is_same_table}
    matches = {field.name: by_id.get(field.field_id) for field in new.schema.fields}
    matched_ids = {field.field_id for field in matches.values() if field}
    by_name = {f.name: f for f in old.schema.fields if f.field_id not in matched_ids}
    return [
        ColumnPair(match, field)
        for field in new.schema.fields
        if (match := matches[field.name] or by_name.get(field.name))
    ]


def find_column_changes(
    old: TableConfig | None, new: TableConfig, pairs: list[ColumnPair]
) -> list[ColumnChange]:
    old_names, new_names = {pair.old.name for pair in pairs}, {pair.new.name for pair in pairs}
    changes = [
        ColumnChange(field.name, "removed", _format_column_type(field), "")
        for field in (old.schema.fields if old else ())
        if field.name not in old_names
    ]
    for pair in pairs:
        if pair.old.name != pair.new.name:
            changes.append(ColumnChange(pair.new.name, "renamed", pair.old.name, pair.new.name))
        old_type, new_type = _format_column_type(pair.old), _format_column_type(pair.new)
        if old_type != new_type:
            changes.append(ColumnChange(pair.new.name, "retyped", old_type, new_type))
    return changes + [
        ColumnChange(field.name, "added", "", _format_column_type(field))
        for field in new.schema.fields
        if field.name not in new_names
    ]


def _format_column_type(field: NestedField) -> str:
    return format_type(field.field_type) + " not null" * field.required
