"""Chooses a data file's row group length, and the columns that get a dictionary."""

import math
import random
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.table import TableProperties

from orca_core.iceberg.arrow.constants import to_int64_array
from orca_core.iceberg.file_io import get_local_path
from orca_core.iceberg.parquet.partitioner import PartitionBatch
from orca_core.iceberg.table_config import TableConfig

_SAMPLE_ROW_COUNT = 2048
"""A file of fewer rows is smaller, and quicker to write, without dictionaries."""
_MIN_ROW_GROUP_LENGTH, _MAX_ROW_GROUP_LENGTH = 1 << 15, 1 << 17
_LOCAL_ROW_GROUP_BYTES = 4 << 20
"""A filtered read decodes whole row groups. On an object store, its requests cost more."""
_MIN_PRIMITIVE_REPEATS, _MIN_BINARY_REPEATS = 5, 2
"""How often a row group must have each value, on average, for a dictionary to beat zstd alone."""


@dataclass(frozen=True)
class Encoding:
    row_group_length: int
    options: dict[str, Any]
    """Arguments of `ParquetWriter`."""


class EncodingPlanner:
    """Plans the files of one write. Those of similar length share one sample."""

    def __init__(self, config: TableConfig, file_schema: pa.Schema) -> None:
        self._config, self._file_schema = config, file_schema
        self._dictionary_columns: dict[int, list[str]] = {}

    def plan_encoding(self, batch: PartitionBatch, is_whole_file: bool) -> Encoding:
        row_count, group_length = batch.rows.num_rows, self._get_row_group_length(batch)
        if row_count < _SAMPLE_ROW_COUNT:
            options = dict.fromkeys(["use_dictionary", "write_page_index"], not is_whole_file)
            return Encoding(group_length, options)
        group = batch.rows[: max(group_length, _SAMPLE_ROW_COUNT)]
        if (size_class := group.num_rows.bit_length()) not in self._dictionary_columns:
            self._dictionary_columns[size_class] = self._select_dictionary_columns(group)
        columns = self._dictionary_columns[size_class]
        return Encoding(group_length, {"use_dictionary": columns, "write_page_index": True})

    def _get_row_group_length(self, batch: PartitionBatch) -> int:
        length = _MAX_ROW_GROUP_LENGTH
        if get_local_path(self._config.location):
            fitting_length = int(_LOCAL_ROW_GROUP_BYTES * batch.rows.num_rows / max(1, batch.size))
            length = min(length, max(_MIN_ROW_GROUP_LENGTH, fitting_length))
        return self._config.get_int_property(TableProperties.PARQUET_ROW_GROUP_LIMIT, length)

    def _select_dictionary_columns(self, group: pa.Table) -> list[str]:
        """Returns all Parquet columns except those in which `group` has few repeated values."""
        indexes = to_int64_array(
            sorted(random.Random(0).sample(range(group.num_rows), _SAMPLE_ROW_COUNT))
        )
        plain_names = {
            field.name
            for field, column in zip(self._file_schema, group.columns, strict=True)
            if not field.type.num_fields
            and field.type != pa.uuid()
            and len(column.take(indexes).unique()) > _compute_distinct_limit(column)
        }
        return [path for path in list_column_paths(self._file_schema) if path not in plain_names]


def list_column_paths(schema: pa.Schema) -> list[str]:
    pq.write_metadata(schema, output := pa.BufferOutputStream())
    return [column.path for column in pq.read_metadata(pa.BufferReader(output.getvalue())).schema]


def _compute_distinct_limit(column: pa.ChunkedArray) -> float:
    """The distinct values that a sample should have, if a dictionary only just pays for itself."""
    is_primitive = pa.types.is_primitive(column.type)
    distinct_count = len(column) / (_MIN_PRIMITIVE_REPEATS if is_primitive else _MIN_BINARY_REPEATS)
    return distinct_count * -math.expm1(-_SAMPLE_ROW_COUNT / distinct_count)
