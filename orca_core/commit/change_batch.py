"""An upsert's rows in batches that each hold every row of their keys."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.commit.key_index import to_key_values
from orca_core.iceberg.arrow.checksum import iter_row_hashes
from orca_core.iceberg.parquet.spill_file import Extent, SpillFile

MAX_BATCH_BYTES = 64 << 20
"""A longer stream is spilled to a temporary file."""
_BUCKET_COUNT = 1024


@dataclass(frozen=True)
class ChangeBatch:
    rows: pa.Table
    """In the table's schema. A delete event has only its key, partition and sequence value."""
    is_delete: pa.BooleanArray

    @classmethod
    def from_batches(cls, batches: Sequence[Self]) -> Self:
        return cls(
            pa.concat_tables(batch.rows for batch in batches),
            pa.concat_arrays([batch.is_delete for batch in batches]),
        )

    def filter(self, mask: pa.BooleanArray) -> Self:
        if mask.true_count == len(mask):
            return self
        return type(self)(self.rows.filter(mask), self.is_delete.filter(mask))


class ChangeBuffer:
    """Consumes a stream, which can then be iterated repeatedly in bounded memory."""

    def __init__(self, stream: Iterable[ChangeBatch], key_columns: Sequence[str]) -> None:
        self._key_columns = key_columns
        self._extents: defaultdict[int, list[Extent]] = defaultdict(list)
        """The spilled record batches, by bucket of key hashes."""
        self._buffered: list[ChangeBatch] = []
        size = 0
        for batch in stream:
            if size >= MAX_BATCH_BYTES:
                self._spill_buffer()
                size = 0
            self._buffered.append(batch)
            size += batch.rows.nbytes
        if self._extents:
            self._spill_buffer()

    def __iter__(self) -> Iterator[ChangeBatch]:
        if self._buffered:
            yield ChangeBatch.from_batches(self._buffered)
        extents: list[Extent] = []
        size = 0
        for bucket_extents in self._extents.values():
            extents += bucket_extents
            if (size := size + sum(length for _, length in bucket_extents)) >= MAX_BATCH_BYTES:
                yield self._read_extents(extents)
                extents, size = [], 0
        if extents:
            yield self._read_extents(extents)

    def _spill_buffer(self) -> None:
        batch = ChangeBatch.from_batches(self._buffered)
        self._buffered.clear()
        keys = pa.table({name: to_key_values(batch.rows[name]) for name in self._key_columns})
        hashes = pa.concat_tables(pa.table({"hash": part}) for part in iter_row_hashes([keys]))
        buckets = pc.bit_wise_and(hashes["hash"], pa.scalar(_BUCKET_COUNT - 1, pa.uint64()))
        order = pc.sort_indices(buckets)
        rows = batch.rows.append_column("", batch.is_delete).take(order)
        counts = pc.value_counts(buckets.take(order)).to_pylist()
        starts = itertools.accumulate((bucket["counts"] for bucket in counts), initial=0)
        if not self._extents:
            exit_stack = ExitStack()
            self._file = SpillFile(rows.schema, exit_stack)
            weakref.finalize(self, exit_stack.close)
        for bucket, start in zip(counts, starts, strict=False):
            parts = rows.slice(start, bucket["counts"]).to_batches()
            self._extents[bucket["values"]] += map(self._file.write_batch, parts)

    def _read_extents(self, extents: Sequence[Extent]) -> ChangeBatch:
        rows = pa.Table.from_batches(map(self._file.read_batch, sorted(extents))).combine_chunks()
        flag_index = rows.num_columns - 1
        return ChangeBatch(rows.remove_column(flag_index), rows[flag_index].combine_chunks())
