"""Converts between Arrow streams and DuckDB relations."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from orca_core.errors import SchemaMismatch, StorageError
from orca_core.iceberg.arrow import leaves, schema_evolution
from orca_core.iceberg.arrow.type_hints import TypeHints, cast_batches, refine_binary_types

type ValueRanges = Mapping[str, tuple[Any, Any]]
"""A file's lower and upper bounds by column, as Iceberg's physical values."""
type BatchReader = Callable[
    [Sequence[str], Callable[[ValueRanges], bool] | None], Iterator[pa.RecordBatch]
]
"""Takes the columns to read, and a test of whether a file may have rows that the query needs."""

_BATCH_ROW_COUNT = 122_880
"""The size of a DuckDB row group."""
_UNSUPPORTED_TYPE_IDS = ("bignum", "bit", "time with time zone", "uhugeint")
"""DuckDB exports these as its internal bytes, without their offset, or with an overflow."""
_NESTED_TYPE_IDS = ("array", "list", "map", "struct")


def to_duckdb(
    read_batches: BatchReader, schema: pa.Schema, connection: duckdb.DuckDBPyConnection | None
) -> duckdb.DuckDBPyRelation:
    """Returns a relation that calls `read_batches` for each query."""
    lowercase_names = Counter(name.lower() for name in schema.names)
    if ambiguous_names := [name for name in schema.names if lowercase_names[name.lower()] > 1]:
        raise SchemaMismatch(
            f"DuckDB ignores case, so it can't distinguish the columns {ambiguous_names}. Select "
            "one of them with columns=."
        )
    dataset = _StreamingDataset([], schema=leaves.convert_schema(schema, _convert_leaf))
    dataset.read_batches = read_batches
    relation = (connection or duckdb.default_connection()).from_arrow(dataset)
    return relation.project(", ".join(map(_build_projection, schema)))


def _convert_leaf(values: pa.Array) -> pa.Array:
    """DuckDB would silently truncate a timestamp that has both nanoseconds and a time zone."""
    is_zoned = pa.types.is_timestamp(values.type) and values.type.tz
    return leaves.cast_to_microseconds(values) if is_zoned else values


def _build_projection(field: pa.Field) -> str:
    """DuckDB delegates filters on plain columns to Arrow, which orders NaN differently."""
    name = '"{}"'.format(field.name.replace('"', '""'))
    has_floats = schema_evolution.contains_type(field.type, pa.types.is_floating)
    return f"[{name}][1] AS {name}" if has_floats else name


@dataclass(frozen=True)
class _Scanner:
    """Replaces Arrow's scanner, whose threads would read ahead of the query."""

    reader: pa.RecordBatchReader

    def to_reader(self) -> pa.RecordBatchReader:
        return self.reader


class _StreamingDataset(ds.InMemoryDataset):  # type: ignore[misc]
    """DuckDB passes a query's projection and filter only to an Arrow dataset."""

    read_batches: BatchReader

    def scanner(
        self, columns: Sequence[str] | None = None, filter: ds.Expression | None = None
    ) -> _Scanner:
        names = columns or self.schema.names
        schema = pa.schema(map(self.schema.field, names))
        may_match = None if filter is None else partial(_may_match, filter, schema)
        batches = (
            leaves.convert_leaves(batch, _convert_leaf)
            for batch in self.read_batches(names, may_match)
        )
        if filter is not None:
            tables = (pa.Table.from_batches([batch]).filter(filter) for batch in batches)
            batches = (batch for rows in tables for batch in rows.to_batches())
        return _Scanner(pa.RecordBatchReader.from_batches(schema, batches))


def _may_match(expression: ds.Expression, schema: pa.Schema, ranges: ValueRanges) -> bool:
    """An Arrow expression is opaque, but a dataset evaluates it against each fragment's bounds."""
    guarantee = pc.scalar(True)
    for name, (low, high) in ranges.items():
        column, data_type = pc.field(name), schema.field(name).type
        guarantee &= (column >= pa.scalar(low, data_type)) | column.is_null()
        guarantee &= (column <= pa.scalar(high, data_type)) | column.is_null()
    file_format = ds.IpcFileFormat()
    fragment = file_format.make_fragment(pa.py_buffer(b""), partition_expression=guarantee)
    dataset = ds.FileSystemDataset([fragment], schema, file_format)
    return bool(list(dataset.get_fragments(expression)))


def from_duckdb(relation: duckdb.DuckDBPyRelation, hints: TypeHints) -> pa.RecordBatchReader:
    """Streams all rows of `relation`, even if some have been fetched from it."""
    names = relation.columns
    schema_evolution.validate_unique_names(names)
    empty = relation.limit(0)
    types = [
        _restore_type(field.type, duckdb_type, field.name)
        for field, duckdb_type in zip(empty.to_arrow_table().schema, relation.types, strict=True)
    ]
    schema = refine_binary_types(pa.schema(zip(names, types, strict=True)), hints)
    # Another query on the connection ends the stream without an error. A last row detects that.
    sentinel = empty.aggregate("NULL, " * len(names) + "count(*) = 0")
    terminated = relation.project("*, false").union(sentinel)
    return cast_batches(_iter_batches(terminated, names), schema)


def _iter_batches(relation: duckdb.DuckDBPyRelation, names: list[str]) -> Iterator[pa.RecordBatch]:
    is_complete = False
    for batch in relation.to_arrow_reader(_BATCH_ROW_COUNT):
        is_sentinel = batch.columns[-1]
        if isinstance(is_sentinel, pa.ExtensionArray):
            is_sentinel = is_sentinel.storage.cast(pa.bool_())
        rows = pa.record_batch(batch.columns[:-1], names=names)
        if is_sentinel.true_count:
            is_complete, rows = True, rows.filter(pc.invert(is_sentinel))
        yield rows
    if not is_complete:
        raise StorageError(
            "Another query on the DuckDB relation's connection closed its result before the last "
            "row. Nothing was written. Give each thread its own connection."
        )


def _restore_type(data_type: pa.DataType, duckdb_type: Any, name: str) -> pa.DataType:
    """Returns `data_type` with UUIDs, which DuckDB exports as strings."""
    is_opaque = isinstance(data_type, pa.OpaqueType)
    if is_opaque or duckdb_type.id in _UNSUPPORTED_TYPE_IDS:
        raise SchemaMismatch(
            f'Column "{name}" has the DuckDB type {duckdb_type}, which Iceberg lacks. Cast it to '
            "DECIMAL, TIME or VARCHAR."
        )
    if duckdb_type.id not in _NESTED_TYPE_IDS:
        return pa.uuid() if duckdb_type.id == "uuid" else data_type
    children = [child for _, child in duckdb_type.children]
    if duckdb_type.id == "struct":
        return pa.struct(
            field.with_type(_restore_type(field.type, child, name))
            for field, child in zip(data_type, children, strict=True)
        )
    if duckdb_type.id == "map":
        key_type = _restore_type(data_type.key_type, children[0], name)
        return pa.map_(key_type, _restore_type(data_type.item_type, children[1], name))
    return pa.list_(_restore_type(data_type.value_type, children[0], name))
