"""Writes rows that have the table's schema as Parquet data files."""

import hashlib
import itertools
import math
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile
from pyiceberg.partitioning import PartitionKey
from pyiceberg.table import TableProperties as Properties
from pyiceberg.types import UnknownType, UUIDType

from orca_core.errors import UnsupportedTable
from orca_core.iceberg.arrow.field_ids import build_file_schema, rename_nested_fields
from orca_core.iceberg.file_io import (
    CPU_COUNT,
    UncommittedFiles,
    map_concurrently,
    sync_local_files,
    translate_storage_errors,
)
from orca_core.iceberg.parquet import encoding, metrics, partitioner
from orca_core.iceberg.parquet.partitioner import Partition, PartitionBatch
from orca_core.iceberg.table_config import ROW_ID_FIELD, TableConfig

REWRITTEN_FILE_SUFFIX = "-kept.parquet"
"""The suffix of a rewritten file, which contains other commits' rows and is no step's output."""

_BYTES_PER_CORE = 16 << 20
"""The minimum data size for which a partition gets an additional file and thread."""

type _WriterSlot = tuple[str, int]
"""A partition key and the index of one of its concurrently written files."""


def write_data_files(
    tables: Iterable[pa.Table],
    config: TableConfig,
    uncommitted_files: UncommittedFiles,
    *,
    is_rewrite: bool = False,
    file_suffix: str = ".parquet",
) -> list[DataFile]:
    """Writes and syncs the rows' files, holding only a bounded part of a stream in memory."""
    if config.metadata.format_version >= 3:
        tables, config = _prepare_version_3(tables, config, is_rewrite)
    # A rewrite uses one thread per partition, to minimize the file count.
    writer = _Writer(
        config,
        uncommitted_files,
        REWRITTEN_FILE_SUFFIX if is_rewrite else file_suffix,
        1 if is_rewrite else CPU_COUNT,
    )
    try:
        for batches, is_last in partitioner.iter_partition_batches(tables, config):
            writer.write_batches(batches, is_last)
            del batches
        writer.write_batches([], is_last=True)
    except BaseException:
        writer.abort_files()
        raise
    sync_local_files((file.file_path for file in writer.files), config.location)
    return sorted(writer.files, key=lambda file: file.file_path.rpartition("/")[2])


def _prepare_version_3(
    tables: Iterable[pa.Table], config: TableConfig, is_rewrite: bool
) -> tuple[Iterable[pa.Table], TableConfig]:
    """Adds the row lineage columns if the rows have them, and omits columns of unknown type."""
    config.validate_types(config.schema.fields, "Write to the table with another engine.")
    remaining = iter(tables)
    if (first := next(remaining, None)) is not None:
        tables = itertools.chain([first], remaining)
        if ROW_ID_FIELD.name in first.column_names:
            config = config.with_row_lineage()
        elif is_rewrite:
            raise UnsupportedTable(
                f"This rewrite would lose the row ids of the table at {config.location}, which "
                "has format version 3. Nothing was written. Use another engine for it."
            )
    fields = [field for field in config.schema.fields if field.field_type != UnknownType()]
    names = [field.name for field in fields]
    return (rows.select(names) for rows in tables), config.with_fields(fields)


def compute_copy_suffix(original: bytes) -> str:
    """Returns the file name suffix that identifies the copies of `original` in a table."""
    return f"-{hashlib.sha256(original).hexdigest()[:24]}.parquet"


@dataclass(frozen=True)
class _PartitionPath:
    """Replaces PyIceberg's `PartitionKey`, whose directory names can exceed file system limits."""

    path: str

    def to_path(self) -> str:
        return self.path


@dataclass(frozen=True)
class _OpenFile:
    location: str
    partition: Partition
    stream: Any
    parquet: pq.ParquetWriter
    nan_counts: Counter[int]


class _Writer:
    def __init__(
        self,
        config: TableConfig,
        uncommitted_files: UncommittedFiles,
        file_suffix: str,
        thread_count: int,
    ) -> None:
        self.files: list[DataFile] = []
        self._config = config
        self._uncommitted_files = uncommitted_files
        self._thread_count = thread_count
        self._name_template = f"{uuid.uuid4().hex}-{{:05}}{file_suffix}"
        self._file_numbers = itertools.count()
        self._open_files: dict[_WriterSlot, _OpenFile] = {}
        self._locations = config.locations
        self._leaf_columns = metrics.plan_leaf_columns(config)
        self._float_columns = metrics.select_float_columns(config, self._leaf_columns)
        self._schema = build_file_schema(config)
        self._has_nested_columns = any(data_type.num_fields for data_type in self._schema.types)
        self._options = _build_parquet_options(config)
        self._options["write_statistics"] = _select_statistics_columns(
            self._schema, self._leaf_columns
        )
        self._sort_order_id = config.sort_order.order_id or None
        self._target_size = config.target_file_size
        self._encoding_planner = encoding.EncodingPlanner(config, self._schema)

    def write_batches(self, batches: Sequence[PartitionBatch], is_last: bool) -> None:
        """Appends `batches` to their partitions' open files, and closes all other open files."""
        total_bytes = sum(batch.size for batch in batches) or 1
        batch_by_slot: dict[_WriterSlot, PartitionBatch] = {}
        for batch in batches:
            thread_share = math.ceil(self._thread_count * batch.size / total_bytes)
            parallel_count = min(thread_share, int(batch.size // _BYTES_PER_CORE))
            if self._sort_order_id and not is_last:
                parallel_count = 1
            slot_count = max(1, parallel_count, math.ceil(batch.size / self._target_size))
            # Appending to several sorted files would make their key ranges overlap.
            is_last = is_last or (slot_count > 1 and self._sort_order_id is not None)
            slice_length = math.ceil(batch.rows.num_rows / slot_count)
            for slot, start in enumerate(range(0, batch.rows.num_rows, slice_length)):
                rows = batch.rows.slice(start, slice_length)
                batch_by_slot[batch.key, slot] = replace(
                    batch, rows=rows, size=batch.size / slot_count
                )
        for idle_slot in [slot for slot in self._open_files if slot not in batch_by_slot]:
            self._close_file(idle_slot)
        jobs = [
            (slot, batch, next(self._file_numbers), *self._plan_write(batch, is_last))
            for slot, batch in batch_by_slot.items()
        ]
        map_concurrently(lambda job: self._write_batch(*job), jobs, self._config.location)

    def abort_files(self) -> None:
        for file in self._open_files.values():
            for resource in (file.parquet, file.stream):
                with suppress(Exception):
                    resource.close()
            file.parquet.is_open = False

    def _plan_write(self, batch: PartitionBatch, is_last: bool) -> tuple[encoding.Encoding, bool]:
        """Returns the encoding, and whether the file is closed after `batch`."""
        is_small = batch.size < partitioner.MIN_OPEN_FILE_BYTES and not self._sort_order_id
        should_close = is_last or is_small
        return self._encoding_planner.plan_encoding(batch, should_close), should_close

    def _write_batch(
        self,
        slot: _WriterSlot,
        batch: PartitionBatch,
        file_number: int,
        file_encoding: encoding.Encoding,
        should_close: bool,
    ) -> None:
        rows = batch.rows
        if self._has_nested_columns or rows.schema != self._schema:
            columns = list(map(rename_nested_fields, rows.columns, self._schema.types, strict=True))
            rows = pa.Table.from_arrays(columns, schema=self._schema)
        if (file := self._open_files.get(slot)) is None:
            file = self._open_file(slot, batch.partition, file_number, file_encoding.options)
        file.nan_counts.update(metrics.count_nans(batch.rows, self._float_columns))
        with translate_storage_errors(file.location):
            start_offset = file.stream.tell()
            file.parquet.write_table(rows, file_encoding.row_group_length)
            is_full = 2 * file.stream.tell() - start_offset > self._target_size
        if should_close or is_full:
            self._close_file(slot)

    def _open_file(
        self,
        slot: _WriterSlot,
        partition: Partition,
        file_number: int,
        options: dict[str, Any],
    ) -> _OpenFile:
        location = self._locations.new_data_location(
            self._name_template.format(file_number), self._build_partition_path(partition)
        )
        with translate_storage_errors(location):
            stream = self._uncommitted_files.create(self._config.io, location)
            parquet = pq.ParquetWriter(stream, self._schema, **options, **self._options)
        self._open_files[slot] = _OpenFile(location, partition, stream, parquet, Counter())
        return self._open_files[slot]

    def _close_file(self, slot: _WriterSlot) -> None:
        file = self._open_files[slot]
        with translate_storage_errors(file.location):
            file.parquet.close()
            size = file.stream.tell()
            file.stream.close()
        del self._open_files[slot]
        footer, spec_id = file.parquet.writer.metadata, self._config.spec.spec_id
        self.files.append(
            metrics.build_data_file(
                file.location,
                size,
                footer,
                self._leaf_columns,
                file.partition,
                spec_id,
                file.nan_counts,
                self._sort_order_id,
            )
        )

    def _build_partition_path(self, partition: Partition) -> PartitionKey | None:
        # The names are informational. Some engines percent-decode them, so they avoid escapes.
        names = []
        for field, value in zip(self._config.spec.fields, partition, strict=True):
            text = "null"
            if value is not None:
                data_type = self._config.schema.find_type(field.source_id)
                text = field.transform.to_human_string(data_type, value)
            names.append(re.sub(r"[^\w=.-]", "_", f"{field.name}={text}", flags=re.ASCII)[:100])
        return cast(PartitionKey, _PartitionPath("/".join(names))) if names else None


def _select_statistics_columns(
    schema: pa.Schema, leaf_columns: Sequence[metrics.LeafColumn]
) -> list[str] | bool:
    """Returns the Parquet columns that aren't UUIDs, or True if that is all of them.

    Iceberg's Java library compares UUIDs as signed numbers, so with the unsigned bounds that the
    specification requires, it skips files and row groups that hold matching rows.
    """
    has_statistics = [not isinstance(leaf.iceberg_type, UUIDType) for leaf in leaf_columns]
    return all(has_statistics) or list(
        itertools.compress(encoding.list_column_paths(schema), has_statistics)
    )


def _build_parquet_options(config: TableConfig) -> dict[str, Any]:
    properties = config.metadata.properties
    codec = properties.get(Properties.PARQUET_COMPRESSION, Properties.PARQUET_COMPRESSION_DEFAULT)
    codec = {"uncompressed": "none", "lz4_raw": "lz4"}.get(codec.lower(), codec.lower())
    if codec not in ("none", "zstd", "snappy", "gzip", "brotli", "lz4"):
        raise UnsupportedTable(
            f'{Properties.PARQUET_COMPRESSION} is "{codec}". '
            "Use zstd, snappy, gzip, brotli, lz4 or uncompressed."
        )
    options: dict[str, Any] = {
        "compression": codec,
        "data_page_size": config.get_int_property(
            Properties.PARQUET_PAGE_SIZE_BYTES, Properties.PARQUET_PAGE_SIZE_BYTES_DEFAULT
        ),
        "dictionary_pagesize_limit": config.get_int_property(
            Properties.PARQUET_DICT_SIZE_BYTES, Properties.PARQUET_DICT_SIZE_BYTES_DEFAULT
        ),
        "max_rows_per_page": config.get_int_property(
            Properties.PARQUET_PAGE_ROW_LIMIT, Properties.PARQUET_PAGE_ROW_LIMIT_DEFAULT
        ),
        "store_decimal_as_integer": True,
        "store_schema": False,
    }
    if Properties.PARQUET_COMPRESSION_LEVEL in properties and codec not in ("none", "snappy"):
        level_range = (
            pa.Codec.minimum_compression_level(codec),
            pa.Codec.maximum_compression_level(codec),
        )
        options["compression_level"] = config.get_int_property(
            Properties.PARQUET_COMPRESSION_LEVEL, 1, *level_range
        )
    return options
