import pyarrow as pa
import pytest

from orca_core.iceberg.parquet import partitioner
from tests.core.tables.engines import assert_metadata_is_true
from tests.core.tables.steps import T, append, files, load_table, scan
from tests.support.rows import find_orphan_files, read_column


@pytest.fixture(autouse=True)
def _small_buffers(monkeypatch):
    monkeypatch.setattr(partitioner, "_STREAM_BUFFER_BYTES", 16_000)
    monkeypatch.setattr(partitioner, "MIN_OPEN_FILE_BYTES", 4_000)


@pytest.mark.parametrize(
    "key",
    [lambda v: v % 40, lambda v: v // 500, lambda v: v % 2 and v % 39],
    ids=["scattered", "sorted", "skewed"],
)
def test_a_long_stream_leaves_about_one_file_in_each_partition(lake, key):
    keys = [key(value) for value in range(20_000)]
    append(lake, pa.table({"k": keys, "v": range(20_000)}).to_reader(100), partition_by="k")
    assert read_column(lake, T) == list(range(20_000))
    assert len(files(lake)) < 2 * len(set(keys))
    assert_metadata_is_true(load_table(lake))


def test_a_stream_that_fails_late_raises_its_own_error_and_leaves_no_file(lake):
    append(lake, {"v": [1]})

    def batches():
        yield from pa.table({"v": range(20_000)}).to_batches(100)
        raise ConnectionResetError("the source went away")

    with pytest.raises(ConnectionResetError):
        append(lake, pa.RecordBatchReader.from_batches(pa.schema({"v": pa.int64()}), batches()))
    assert (read_column(lake, T), find_orphan_files(lake, T)) == ([1], [])


def test_a_lazy_frame_filters_and_limits_the_rows_of_its_scan(lake):
    append(lake, {"k": ["a", "b"] * 5, "v": range(10)})
    lazy = scan(lake, keys=["b"], partition_by="k").to_lazy_polars()
    assert lazy.head(2).select("v").collect().rows() == [(1,), (3,)]
    assert lazy.filter(v=7).head(1).select("k").collect().rows() == [("b",)]
    assert lazy.head(2).filter(v=7).collect().is_empty()
    assert lazy.count().collect().rows() == [(5, 5)]
