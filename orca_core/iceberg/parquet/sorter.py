"""Sorts rows by partition and then by the table's sort order, with an external merge sort."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.table.sorting import NullOrder, SortDirection, SortField

from orca_core.iceberg.parquet.spill_file import Extent, SpillFile
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import PartitionTerm

_BLOCK_BYTES = 256 << 10
"""The unit in which runs are read back. The merge holds at most one more block per run."""


def sort_buffers(
    buffers: Iterable[tuple[pa.Table, bool]], config: TableConfig, buffer_bytes: int
) -> Iterator[tuple[pa.Table, bool]]:
    """Yields all rows in order. Each buffer, in or out, comes with whether it is the last."""
    with ExitStack() as exit_stack:
        spill_file = SpillFile(config.arrow_schema, exit_stack)
        extents: list[Extent] = []
        first_rows = []
        for rows, is_last in buffers:
            rows = _take_rows(rows, _compute_sort_indices(rows, config))
            if is_last and not extents:
                yield rows, True
                return
            block_length = max(1, _BLOCK_BYTES * rows.num_rows // max(1, rows.nbytes))
            starts = []
            for start in range(0, rows.num_rows, block_length):
                for block in rows.slice(start, block_length).combine_chunks().to_batches():
                    extents.append(spill_file.write_batch(block))
                    starts.append(start)
                    start += block.num_rows
            first_rows.append(rows.take(starts))
            del rows
        if extents:
            yield from _merge_runs(
                spill_file, extents, pa.concat_tables(first_rows), config, buffer_bytes
            )


def _merge_runs(
    spill_file: SpillFile,
    extents: list[Extent],
    first_rows: pa.Table,
    config: TableConfig,
    buffer_bytes: int,
) -> Iterator[tuple[pa.Table, bool]]:
    """Reads blocks in the order of their first rows, the next of which bounds all unread rows."""
    order = _compute_sort_indices(first_rows, config).to_pylist()
    groups = list(itertools.batched(order, max(1, buffer_bytes // _BLOCK_BYTES), strict=False))
    pending = first_rows[:0]
    for group, next_group in zip(groups, [*groups[1:], None], strict=True):
        blocks = pa.Table.from_batches([spill_file.read_batch(extents[index]) for index in group])
        sentinel = first_rows.slice(next_group[0], 1) if next_group else first_rows[:0]
        rows = pa.concat_tables([pending, blocks, sentinel])
        del blocks
        indices = _compute_sort_indices(rows, config)
        # The sort is stable, so the sentinel follows the rows that equal it.
        end = indices.index(rows.num_rows - 1).as_py() if next_group else rows.num_rows
        pending, rows = rows.take(indices[end + 1 :]), rows.take(indices[:end])
        yield rows, next_group is None
        del rows


def _take_rows(rows: pa.Table, indices: pa.Array) -> pa.Table:
    is_sorted = indices.cast(pa.int64()).equals(pa.arange(0, rows.num_rows))
    return rows if is_sorted else rows.take(indices)


def _compute_sort_indices(rows: pa.Table, config: TableConfig) -> pa.Array:
    partition_fields = [SortField(field.source_id, field.transform) for field in config.spec.fields]
    keys: dict[str, pa.ChunkedArray] = {}
    sort_keys = []
    for field in (*partition_fields, *config.sort_order.fields):
        values = PartitionTerm(field.source_id, field.transform).compute_values(rows, config)
        # Arrow has one null placement for all keys.
        field_keys = [(_to_total_order(values), field.direction == SortDirection.ASC)]
        if values.null_count:
            field_keys.insert(0, (values.is_valid(), field.null_order == NullOrder.NULLS_FIRST))
        for column, is_ascending in field_keys:
            keys[name := f"key_{len(keys)}"] = column
            sort_keys.append((name, "ascending" if is_ascending else "descending"))
    return pc.sort_indices(pa.table(keys), sort_keys)


def _to_total_order(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Maps floats to integers in Iceberg's order, where -0.0 precedes 0.0 and NaN is greatest."""
    if not pa.types.is_floating(values.type):
        return values
    maximum = 2**63 - 1
    bits = values.cast(pa.float64()).combine_chunks().view(pa.int64())
    ordered = pc.if_else(pc.less(bits, 0), pc.bit_wise_xor(bits, maximum), bits)
    return pc.if_else(pc.is_nan(values), maximum, ordered)
