"""Range partitioning of a stream that may be larger than memory."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc

MAX_BUCKET_SIZE = 1 << 20
"""The number of rows that are held in memory at once."""
MAX_HASH = (1 << 64) - 1


def iter_buckets(
    tables: Iterable[pa.Table], schema: pa.Schema, row_count: int, max_key: int = MAX_HASH
) -> Iterator[pa.Table]:
    """Yields the rows by ascending ranges of their first column, spilling to temporary files.

    That column is a uint64, uniformly distributed up to `max_key`. `row_count` is an upper bound.
    """
    bucket_count = math.ceil(row_count / MAX_BUCKET_SIZE)
    if bucket_count <= 1:
        yield pa.concat_tables([schema.empty_table(), *tables])
        return
    bucket_width = pa.scalar(max_key // bucket_count + 1, pa.uint64())
    with TemporaryDirectory(prefix="orca-") as directory:
        paths = [str(Path(directory, str(index))) for index in range(bucket_count)]
        with ExitStack() as stack:
            writers = [stack.enter_context(pa.ipc.new_stream(path, schema)) for path in paths]
            for table in tables:
                ordered, offset = table.sort_by(schema.names[0]), 0
                for bucket in pc.value_counts(pc.divide(ordered[0], bucket_width)).to_pylist():
                    writers[bucket["values"]].write_table(ordered.slice(offset, bucket["counts"]))
                    offset += bucket["counts"]
        for path in paths:
            with pa.OSFile(path) as file:
                yield pa.ipc.open_stream(file).read_all()
