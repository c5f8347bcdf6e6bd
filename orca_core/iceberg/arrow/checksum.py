"""Compares rows as multisets, in bounded memory. Every process computes the same hashes."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.iceberg.arrow.buckets import MAX_HASH, iter_buckets
from orca_core.iceberg.arrow.constants import to_int64_array
from orca_core.iceberg.terms import to_physical_values

_MULTIPLIER, _SHIFT = to_int64_array([0x9E3779B97F4A7C15 - 2**64, 29]).view(pa.uint64())
_NAN = to_int64_array([0x7FF8 << 48]).view(pa.float64())[0]
_HASH_BATCH_SIZE = 1 << 17
_COUNTS_SCHEMA = pa.schema({"hash": pa.uint64(), "count": pa.int64()})


def compute_row_checksum(tables: Iterable[pa.Table]) -> tuple[int, int]:
    """Returns the row count and the sum of the row hashes, which ignore row order."""
    row_count = total = 0
    for hashes in iter_row_hashes(tables):
        row_count += len(hashes)
        total += pc.sum(hashes).as_py()
    return row_count, total & MAX_HASH


def contains_rows(
    superset: Iterable[pa.Table], subset: Iterable[pa.Table], total_row_count: int
) -> bool:
    """Returns whether each row occurs in `superset` at least as often as in `subset`."""
    counts = chain(_iter_hash_counts(superset, 1), _iter_hash_counts(subset, -1))
    return all(map(_has_no_deficit, iter_buckets(counts, _COUNTS_SCHEMA, total_row_count)))


def _has_no_deficit(counts: pa.Table) -> bool:
    totals = counts.group_by("hash", use_threads=False).aggregate([("count", "sum")])
    return bool((pc.min(totals["count_sum"]).as_py() or 0) >= 0)


def _iter_hash_counts(tables: Iterable[pa.Table], sign: int) -> Iterator[pa.Table]:
    for hashes in iter_row_hashes(tables):
        counts = pc.value_counts(hashes)
        columns = [counts.field("values"), pc.multiply(counts.field("counts"), sign)]
        yield pa.table(columns, schema=_COUNTS_SCHEMA)


def iter_row_hashes(tables: Iterable[pa.Table]) -> Iterator[pa.ChunkedArray]:
    """Yields a uint64 for each row, in row order and in batches of bounded size."""
    for table in tables:
        for offset in range(0, table.num_rows, _HASH_BATCH_SIZE):
            rows = table.slice(offset, _HASH_BATCH_SIZE)
            hashes = pa.repeat(_MULTIPLIER, rows.num_rows)
            for column in rows.columns:
                column_hashes = _hash_column(to_physical_values(column))
                hashes = _mix_bits(_mix_bits(pc.add(hashes, column_hashes)))
            yield hashes


def _hash_column(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    if pa.types.is_floating(column.type):
        # NaNs differ in their sign and payload.
        doubles = pc.if_else(pc.is_nan(column), _NAN, column.cast(pa.float64()))
        column = pa.chunked_array([chunk.view(pa.int64()) for chunk in doubles.chunks], pa.int64())
    if pa.types.is_integer(column.type):
        return _mix_bits(column.cast(pa.int64()).cast(pa.uint64(), safe=False)).fill_null(_SHIFT)
    if column.type.num_fields:
        return _hash_values(repr(value).encode() for value in column.to_pylist())
    distinct = column.unique().drop_null()
    if pa.types.is_decimal(column.type) or pa.types.is_boolean(column.type):
        values = distinct.cast(pa.string()).cast(pa.large_binary())
    else:
        values = distinct.cast(pa.large_binary())
    return _hash_values(values.to_pylist()).take(pc.index_in(column, distinct)).fill_null(_SHIFT)


def _hash_values(values: Iterable[bytes]) -> pa.Array:
    digests = [blake2b(value, digest_size=8).digest() for value in values]
    return pa.Array.from_buffers(pa.uint64(), len(digests), [None, pa.py_buffer(b"".join(digests))])


def _mix_bits(hashes: pa.ChunkedArray) -> pa.ChunkedArray:
    hashes = pc.multiply(hashes, _MULTIPLIER)
    return pc.bit_wise_xor(hashes, pc.shift_right(hashes, _SHIFT))
