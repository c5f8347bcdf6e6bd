"""Converts a Parquet file's column statistics to Iceberg metrics.

Engines prune files by these metrics, so a bound is omitted unless every row group has one.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import types as iceberg
from pyiceberg.conversions import to_bytes
from pyiceberg.io.pyarrow import MetricModeTypes, StatisticsCollector, compute_statistics_plan
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.typedef import Record
from pyiceberg.types import NestedField, PrimitiveType
from pyiceberg.utils.decimal import unscaled_to_decimal
from pyiceberg.utils.truncate import truncate_upper_bound_binary_string

from orca_core.errors import UnsupportedTable
from orca_core.iceberg.table_config import TableConfig

_SURROGATES = range(0xD800, 0xE000)
_FLOAT_TYPES = (iceberg.FloatType, iceberg.DoubleType)


@dataclass(frozen=True)
class LeafColumn:
    """A Parquet column and its metrics mode."""

    field_id: int
    iceberg_type: PrimitiveType
    has_counts: bool
    has_bounds: bool
    length: int | None


def plan_leaf_columns(config: TableConfig, order: Sequence[str] | None = None) -> list[LeafColumn]:
    """Returns the table's leaf columns, with the top-level columns in `order` if given."""
    by_name = {field.name: field for field in config.schema.fields}
    fields = tuple(by_name[name] for name in order) if order else config.schema.fields
    try:
        plan = _compute_statistics_plan(fields, tuple(config.metadata.properties.items()))
    except ValueError as error:
        raise UnsupportedTable(
            f"A write.metadata.metrics property of the table can't be used: {error}. "
            "Set it to none, counts, truncate(16) or full."
        ) from error
    bound_modes = (MetricModeTypes.TRUNCATE, MetricModeTypes.FULL)
    return [
        LeafColumn(
            field_id,
            collector.iceberg_type,
            collector.mode.type != MetricModeTypes.NONE,
            collector.mode.type in bound_modes and field_id in config.paths,
            collector.mode.length,
        )
        for field_id, collector in plan.items()
    ]


@functools.lru_cache(maxsize=64)
def _compute_statistics_plan(
    fields: tuple[NestedField, ...], properties: tuple[tuple[str, str], ...]
) -> dict[int, StatisticsCollector]:
    return compute_statistics_plan(Schema(*fields), dict(properties))


def select_float_columns(config: TableConfig, columns: Sequence[LeafColumn]) -> list[NestedField]:
    """The top-level columns that are or contain a float whose NaNs must be counted."""
    float_ids = {
        leaf.field_id
        for leaf in columns
        if leaf.has_counts and isinstance(leaf.iceberg_type, _FLOAT_TYPES)
    }
    return [
        field
        for field in (config.schema.fields if float_ids else ())
        if field.field_id in float_ids
        or (not field.field_type.is_primitive and float_ids & index_by_id(field.field_type).keys())
    ]


def count_nans(rows: pa.Table, fields: Iterable[NestedField]) -> Counter[int]:
    """The number of NaNs under `fields`, by field id. Parquet's footer doesn't record it."""
    nan_counts: Counter[int] = Counter()
    for field in fields:
        for field_id, values in _iter_float_leaves(rows.column(field.name), field):
            nan_counts[field_id] += sum(chunk.true_count for chunk in pc.is_nan(values).chunks)
    return nan_counts


def _iter_float_leaves(
    values: pa.ChunkedArray, field: NestedField
) -> Iterator[tuple[int, pa.ChunkedArray]]:
    field_type = field.field_type
    if isinstance(field_type, _FLOAT_TYPES):
        yield field.field_id, values
    elif isinstance(field_type, iceberg.ListType):
        yield from _iter_float_leaves(pc.list_flatten(values), field_type.element_field)
    elif isinstance(field_type, iceberg.MapType):
        keys, items = pc.list_flatten(values.cast(pa.list_(values.type.field(0)))).flatten()
        yield from _iter_float_leaves(keys, field_type.key_field)
        yield from _iter_float_leaves(items, field_type.value_field)
    elif isinstance(field_type, iceberg.StructType):
        for child_values, child in zip(values.flatten(), field_type.fields, strict=True):
            yield from _iter_float_leaves(child_values, child)


def build_data_file(
    location: str,
    size: int,
    footer: pq.FileMetaData,
    columns: Sequence[LeafColumn],
    partition: Sequence[object],
    spec_id: int,
    nan_counts: Mapping[int, int],
    sort_order_id: int | None = None,
) -> DataFile:
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    sizes, value_counts, null_counts, file_nan_counts, lower, upper = {}, {}, {}, {}, {}, {}
    for position, leaf in enumerate(columns):
        chunks = [group.column(position) for group in groups]
        sizes[leaf.field_id] = sum(chunk.total_compressed_size for chunk in chunks)
        if not leaf.has_counts:
            continue
        value_counts[leaf.field_id] = sum(chunk.num_values for chunk in chunks)
        if is_float := isinstance(leaf.iceberg_type, _FLOAT_TYPES):
            file_nan_counts[leaf.field_id] = nan_counts[leaf.field_id]
        statistics = [chunk.statistics for chunk in chunks]
        if any(chunk_stats is None or not chunk_stats.has_null_count for chunk_stats in statistics):
            continue
        null_counts[leaf.field_id] = sum(chunk_stats.null_count for chunk_stats in statistics)
        nonempty = [chunk_stats for chunk_stats in statistics if chunk_stats.num_values]
        # Some writers include NaN in the statistics, which invalidates the bounds.
        if is_float and any(map(_has_nan_bound, nonempty)):
            continue
        if (
            leaf.has_bounds
            and nonempty
            and all(chunk_stats.has_min_max for chunk_stats in nonempty)
        ):
            low = min(
                _decode_statistic(chunk_stats.min_raw, leaf.iceberg_type)
                for chunk_stats in nonempty
            )
            high = max(
                _decode_statistic(chunk_stats.max_raw, leaf.iceberg_type)
                for chunk_stats in nonempty
            )
            lower[leaf.field_id] = _encode_bound(
                low[: leaf.length] if leaf.length else low, leaf.iceberg_type
            )
            if (
                high := _truncate_upper_bound(high, leaf.length) if leaf.length else high
            ) is not None:
                upper[leaf.field_id] = _encode_bound(high, leaf.iceberg_type)
    first_chunks = [group.column(0) for group in groups]
    file = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=location,
        file_format=FileFormat.PARQUET,
        partition=Record(*partition),
        record_count=footer.num_rows,
        file_size_in_bytes=size,
        column_sizes=sizes,
        value_counts=value_counts,
        null_value_counts=null_counts,
        nan_value_counts=file_nan_counts,
        lower_bounds=lower,
        upper_bounds=upper,
        sort_order_id=sort_order_id,
        split_offsets=[
            chunk.dictionary_page_offset or chunk.data_page_offset for chunk in first_chunks
        ],
    )
    file.spec_id = spec_id
    return file


def _has_nan_bound(statistics: pq.Statistics) -> bool:
    return bool(statistics.has_min_max) and (
        math.isnan(statistics.min_raw) or math.isnan(statistics.max_raw)
    )


def _decode_statistic(raw: Any, iceberg_type: PrimitiveType) -> Any:
    if type(iceberg_type) is iceberg.DecimalType:
        return unscaled_to_decimal(
            raw if isinstance(raw, int) else int.from_bytes(raw, signed=True), iceberg_type.scale
        )
    return raw.decode() if type(iceberg_type) is iceberg.StringType else raw


def _encode_bound(value: bytes | str | float | Decimal, iceberg_type: PrimitiveType) -> bytes:
    return (
        value if isinstance(value, bytes) else _get_encoder(type(iceberg_type))(iceberg_type, value)
    )


_get_encoder = functools.cache(to_bytes.dispatch)


def _truncate_upper_bound(value: Any, length: int) -> Any:
    """Returns an upper bound of `value` with at most `length` elements, or None if none exists."""
    if len(value) <= length:
        return value
    if isinstance(value, bytes):
        return truncate_upper_bound_binary_string(value, length)
    for end in reversed(range(length)):
        code_point = ord(value[end]) + 1
        if code_point <= 0x10FFFF:
            return value[:end] + chr(_SURROGATES.stop if code_point in _SURROGATES else code_point)
    return None
