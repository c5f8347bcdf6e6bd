"""Cancels the rows that were both deleted and inserted, as multisets and in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.iceberg.arrow.buckets import iter_buckets
from orca_core.iceberg.arrow.checksum import iter_row_hashes
from orca_core.iceberg.arrow.constants import repeat_constant

_POSITIONS_SCHEMA = pa.schema(
    {"ordinal": pa.uint64(), "file_index": pa.int32(), "position": pa.int64()}
)
_HASHES_SCHEMA = pa.schema([("hash", pa.uint64()), ("sign", pa.int8()), *_POSITIONS_SCHEMA])


class ChangeBatch(NamedTuple):
    file_index: int
    is_insert: bool
    rows: pa.Table
    positions: pa.Int64Array | pa.ChunkedArray

    def filter(self, mask: pa.BooleanArray | pa.ChunkedArray) -> ChangeBatch:
        return self._replace(rows=self.rows.filter(mask), positions=self.positions.filter(mask))


def find_net_positions(
    batches: Iterable[ChangeBatch], max_row_count: int
) -> Iterator[tuple[int, pa.ChunkedArray]]:
    """Yields each file index with the positions of its rows that nothing cancels, if it has any.

    `batches` must be ordered by file index.
    """
    buckets = iter_buckets(_iter_hashes(batches), _HASHES_SCHEMA, max_row_count)
    net_rows = map(_select_net_rows, buckets)
    ordered = iter_buckets(net_rows, _POSITIONS_SCHEMA, max_row_count, max_key=max_row_count)
    parts = (part for bucket in ordered for part in _split_by_file(bucket))
    for file_index, group in groupby(parts, key=itemgetter(0)):
        yield file_index, pa.chunked_array([positions for _, positions in group])


def _iter_hashes(batches: Iterable[ChangeBatch]) -> Iterator[pa.Table]:
    ordinal = 0
    for file_index, is_insert, rows, positions in batches:
        offset = 0
        for hashes in iter_row_hashes([rows]):
            row_count = len(hashes)
            columns = [
                hashes,
                repeat_constant(1 if is_insert else -1, row_count),
                pa.arange(ordinal, ordinal + row_count),
                repeat_constant(file_index, row_count),
                positions.slice(offset, row_count),
            ]
            yield pa.table(columns, schema=_HASHES_SCHEMA)
            ordinal, offset = ordinal + row_count, offset + row_count


def _select_net_rows(bucket: pa.Table) -> pa.Table:
    """Of n inserts and m deletes with one hash, selects n - m inserts or m - n deletes."""
    totals = bucket.group_by("hash", use_threads=False).aggregate([("sign", "sum")])
    totals = totals.filter(pc.not_equal(totals["sign_sum"], 0))
    net_counts = totals["sign_sum"].take(pc.index_in(bucket["hash"], totals["hash"]))
    rows = bucket.append_column("surplus", pc.multiply(net_counts, bucket["sign"]))
    rows = rows.filter(pc.greater(rows["surplus"], 0)).sort_by("hash")
    ranks = pc.subtract(pa.arange(0, rows.num_rows), pc.index_in(rows["hash"], rows["hash"]))
    return rows.filter(pc.less(ranks, rows["surplus"])).select(_POSITIONS_SCHEMA.names)


def _split_by_file(bucket: pa.Table) -> Iterator[tuple[int, pa.Int64Array]]:
    ordered, offset = bucket.sort_by("ordinal"), 0
    positions = ordered["position"].combine_chunks()
    for file in pc.value_counts(ordered["file_index"]).to_pylist():
        yield file["values"], positions.slice(offset, file["counts"])
        offset += file["counts"]
