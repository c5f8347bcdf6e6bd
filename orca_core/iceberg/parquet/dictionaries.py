"""Reads repetitive string columns as dictionaries, which Arrow expands twice as fast as Parquet."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_MIN_ROW_COUNT = 4096
_MAX_BYTES_PER_VALUE = 3
"""A column chunk that is this small holds little but dictionary indexes."""
_MAX_CHUNK_BYTES = 1 << 30


def find_dictionary_columns(footer: pq.FileMetaData, names: Collection[str]) -> list[int]:
    """Returns the indexes of the top-level columns among `names` that have a small dictionary."""
    if not names or footer.num_rows < _MIN_ROW_COUNT:
        return []
    group = footer.row_group(0)
    return [
        index
        for index, column in enumerate(footer.schema)
        if column.name == column.path
        and column.name in names
        and (chunk := group.column(index)).has_dictionary_page
        and chunk.total_uncompressed_size <= _MAX_BYTES_PER_VALUE * group.num_rows
    ]


def is_encoded(column_type: pa.DataType, value_type: pa.DataType) -> bool:
    """Returns whether `decode_column` converts `column_type` to `value_type`."""
    return is_binary(value_type) and column_type == pa.dictionary(pa.int32(), value_type)


def is_binary(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(data_type) or pa.types.is_binary(data_type))


def decode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Expands a dictionary column, in chunks whose 32-bit offsets can't overflow."""
    if not pa.types.is_dictionary(column.type):
        return column
    chunks = []
    for chunk in column.chunks:
        value_bytes = pc.max(pc.binary_length(chunk.dictionary)).as_py() or 1
        length = max(1, _MAX_CHUNK_BYTES // value_bytes)
        chunks += [
            chunk.slice(start, length).dictionary_decode() for start in range(0, len(chunk), length)
        ]
    return pa.chunked_array(chunks, column.type.value_type)
