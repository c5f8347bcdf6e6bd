"""Groups rows by partition in bounded memory, spilling to disk if necessary."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.iceberg.arrow.constants import to_scalar
from orca_core.iceberg.file_io import map_on_cores
from orca_core.iceberg.parquet.sorter import sort_buffers
from orca_core.iceberg.parquet.spill_file import Extent, SpillFile
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import PartitionTerm

_STREAM_BUFFER_BYTES = 48 << 20
_SORT_BUFFER_BYTES = 1 << 30
_SORT_BATCH_BYTES = 256 << 20
_MIN_BLOCK_ROW_COUNT = 1 << 17
_BLOCK_ROWS_PER_PARTITION = 2048
MIN_OPEN_FILE_BYTES = 2 << 20
"""The minimum share of one buffer for which a partition's data file stays open."""

type Partition = tuple[Any, ...]


@dataclass(frozen=True)
class PartitionBatch:
    """Some rows of one partition."""

    partition: Partition
    rows: pa.Table
    size: float
    """The estimated size of `rows` in bytes."""

    @property
    def key(self) -> str:
        """A hashable key that distinguishes 0.0 from -0.0 and treats NaN as equal to NaN."""
        return repr(self.partition)


def iter_partition_batches(
    tables: Iterable[pa.Table], config: TableConfig
) -> Iterator[tuple[list[PartitionBatch], bool]]:
    """Yields the batches to write concurrently, and whether they are final for their partitions.

    A stream that spans many partitions would produce a small file per partition and buffer, so
    small batches are spilled to disk until the stream ends.
    """
    if not config.sort_order.is_unsorted:
        yield from _iter_ordered_batches(tables, config)
        return
    with ExitStack() as exit_stack:
        spill = _PartitionSpill(config.arrow_schema, exit_stack)
        for rows, is_last in _buffer_tables(tables):
            if is_last and not spill.extents_by_key:
                yield from (
                    (partition_batches, True)
                    for partition_batches in _iter_sorted_batches(rows, config, _SORT_BATCH_BYTES)
                )
                return
            partition_batches = split_by_partition(rows, config)
            del rows
            spill.write_batches(
                partition_batch
                for partition_batch in partition_batches
                if partition_batch.size < MIN_OPEN_FILE_BYTES
            )
            yield (
                [
                    partition_batch
                    for partition_batch in partition_batches
                    if partition_batch.size >= MIN_OPEN_FILE_BYTES
                ],
                False,
            )
            del partition_batches
        yield from ((partition_batches, False) for partition_batches in spill.read_batches())


def split_by_partition(rows: pa.Table, config: TableConfig) -> list[PartitionBatch]:
    """The rows of each partition of the table's spec, for the cost of at most one sort."""
    return next(_iter_sorted_batches(rows, config, math.inf))


def _iter_ordered_batches(
    tables: Iterable[pa.Table], config: TableConfig
) -> Iterator[tuple[list[PartitionBatch], bool]]:
    """Partitions are contiguous after the sort, so only a buffer's last one can continue."""
    for rows, is_last in sort_buffers(_buffer_tables(tables), config, _STREAM_BUFFER_BYTES):
        batches = split_by_partition(rows, config) if rows.num_rows else []
        del rows
        if len(batches) > 1 and not is_last:
            yield batches[:-1], True
            del batches[:-1]
        if batches:
            yield batches, is_last
        del batches


def _iter_sorted_batches(
    rows: pa.Table, config: TableConfig, max_bytes: float
) -> Iterator[list[PartitionBatch]]:
    """Yields complete partitions in groups of about `max_bytes`, to avoid a full sorted copy."""
    row_bytes = rows.nbytes / rows.num_rows
    columns = [
        PartitionTerm.from_field(field).compute_values(rows, config) for field in config.spec.fields
    ]
    if not columns:
        yield [PartitionBatch((), rows, rows.num_rows * row_bytes)]
        return
    # Codes ascend in order of first appearance, so grouped input needs no sort.
    codes = _encode_values(columns[0])
    for column in columns[1:]:
        codes = _encode_values(
            pc.add(
                pc.multiply(codes.cast(pa.int64()), to_scalar(rows.num_rows)),
                _encode_values(column),
            )
        )
    counts = pc.value_counts(codes).field("counts").to_pylist()
    starts = [0, *itertools.accumulate(counts[:-1])]
    is_grouped = len(counts) == 1 or pc.all(pc.less_equal(codes[:-1], codes[1:])).as_py()
    if is_grouped:
        blocks = [_Block(rows, None, list(range(len(counts))), [*starts, rows.num_rows])]
    else:
        # Rows are gathered far faster from a block that stays in the CPU's cache.
        length = max(_MIN_BLOCK_ROW_COUNT, _BLOCK_ROWS_PER_PARTITION * len(counts))
        blocks = map_on_cores(
            lambda start: _Block.from_codes(rows.slice(start, length), codes.slice(start, length)),
            range(0, rows.num_rows, length),
        )
    row_indexes = pc.inverse_permutation(codes, max_index=len(counts) - 1, output_type=pa.int64())
    values = list(zip(*(column.take(row_indexes).to_pylist() for column in columns), strict=True))
    for _, group in itertools.groupby(
        range(len(counts)), lambda code: starts[code] * row_bytes // max_bytes
    ):
        group_codes = list(group)
        take_group = partial(_Block.take_partitions, low=group_codes[0], high=group_codes[-1])
        parts = map_on_cores(take_group, blocks)
        yield [
            PartitionBatch(
                values[code],
                pa.concat_tables(part[code] for part in parts if code in part),
                counts[code] * row_bytes,
            )
            for code in group_codes
        ]
        del parts


@dataclass(frozen=True)
class _Block:
    """Consecutive rows, indexed by the codes of their partitions."""

    rows: pa.Table
    order: pa.Array | None
    """The row indexes in order of their codes. None if the rows are in that order."""
    codes: list[int]
    """The distinct codes, ascending."""
    offsets: list[int]
    """Where each code starts in `order`, and where the last one ends."""

    @classmethod
    def from_codes(cls, rows: pa.Table, codes: pa.Array) -> Self:
        order = pc.sort_indices(codes)
        distinct_codes, counts = pc.value_counts(codes.take(order)).flatten()
        offsets = [0, *itertools.accumulate(counts.to_pylist())]
        return cls(rows, order, distinct_codes.to_pylist(), offsets)

    def take_partitions(self, low: int, high: int) -> dict[int, pa.Table]:
        """Returns the rows of each code from `low` to `high`, inclusive."""
        first, end = bisect.bisect_left(self.codes, low), bisect.bisect_right(self.codes, high)
        start, stop = self.offsets[first], self.offsets[end]
        rows = (
            self.rows[start:stop] if self.order is None else self.rows.take(self.order[start:stop])
        )
        return {
            self.codes[index]: rows[self.offsets[index] - start : self.offsets[index + 1] - start]
            for index in range(first, end)
        }


def _encode_values(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.dictionary_encode(null_encoding="encode").indices


def _buffer_tables(tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, bool]]:
    """Concatenates small tables, and yields each result with whether it is the last."""
    buffered: list[pa.Table] = []
    size = 0
    for table in tables:
        table_bytes = table.nbytes
        slice_count = max(1, math.ceil(table_bytes / _SORT_BUFFER_BYTES))
        slice_length = math.ceil(table.num_rows / slice_count)
        for start in range(0, table.num_rows, slice_length or 1):
            if size >= _STREAM_BUFFER_BYTES:
                yield _drain_buffer(buffered), False
                size = 0
            buffered.append(table.slice(start, slice_length))
            size += table_bytes // slice_count
    if buffered:
        yield _drain_buffer(buffered), True


def _drain_buffer(buffered: list[pa.Table]) -> pa.Table:
    """Concatenates and clears `buffered`, so that the rows can be freed after sorting."""
    rows = pa.concat_tables(buffered)
    buffered.clear()
    return rows


class _PartitionSpill:
    """Partition batches in a temporary file."""

    def __init__(self, schema: pa.Schema, exit_stack: ExitStack) -> None:
        self._file = SpillFile(schema, exit_stack)
        self.extents_by_key: dict[str, list[tuple[Partition, Extent]]] = {}
        """The partition and extent of each record batch, by partition key."""

    def write_batches(self, partition_batches: Iterable[PartitionBatch]) -> None:
        for partition_batch in partition_batches:
            for batch in partition_batch.rows.combine_chunks().to_batches():
                entry = partition_batch.partition, self._file.write_batch(batch)
                self.extents_by_key.setdefault(partition_batch.key, []).append(entry)

    def read_batches(self) -> Iterator[list[PartitionBatch]]:
        """Yields the spilled batches one buffer at a time, grouped by partition."""
        buffered: dict[str, PartitionBatch] = {}
        size = 0
        for key, extents in self.extents_by_key.items():
            for partition, extent in extents:
                batch, length = self._file.read_batch(extent), extent[1]
                partition_batch = PartitionBatch(partition, pa.Table.from_batches([batch]), length)
                if previous := buffered.get(key):
                    rows = pa.concat_tables([previous.rows, partition_batch.rows])
                    partition_batch = replace(
                        partition_batch, rows=rows, size=previous.size + length
                    )
                buffered[key] = partition_batch
                if (size := size + length) >= _STREAM_BUFFER_BYTES:
                    yield list(buffered.values())
                    buffered, size = {}, 0
        yield list(buffered.values())
