"""Converts row indexes to a boolean mask."""

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.iceberg.arrow.constants import repeat_constant


def mark_indexes(indexes: pa.Array | pa.ChunkedArray, length: int) -> pa.BooleanArray:
    """Returns whether each number below `length` is in `indexes`."""
    if not len(indexes):
        return repeat_constant(False, length)
    if isinstance(indexes, pa.ChunkedArray):
        indexes = indexes.combine_chunks()
    # Only the result's validity is used, so its values take the narrowest type that holds them.
    output_type = next(
        data_type
        for data_type in (pa.int16(), pa.int32(), pa.int64())
        if len(indexes) < 1 << (data_type.bit_width - 1)
    )
    return pc.inverse_permutation(indexes, max_index=length - 1, output_type=output_type).is_valid()
