"""Replaces of the partitions that the rows fall in, and replaces that change no rows."""

import pyarrow as pa
import pytest

from orca_core import lineage, tables
from orca_core.errors import CannotSupersede, UnsafeReplace
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.testing import InjectedCrash, crash_after_commit
from tests.core.tables.steps import T, append, delete, get_data_paths, load_table, replace
from tests.support.rows import find_orphan_files, read_column


def is_last_commit_unchanged(lake):
    return load_table(lake).current_snapshot().summary["orca.unchanged"] == "true"


@pytest.mark.parametrize("layout", [{"partition_by": "k"}, {"partition_spec": ["k"]}])
def test_dynamic_replace_ignores_the_steps_keys(lake, layout):
    replace(lake, {"k": ["a", "b", "c"], "v": [1, 2, 3]}, keys=["a"], dynamic=True, **layout)
    replace(lake, {"k": ["b", "d"], "v": [20, 40]}, keys=["c"], dynamic=True, **layout)
    replace(lake, pa.table({"k": ["a"], "v": [1]})[:0], keys=["a"], dynamic=True, **layout)
    assert read_column(lake, T) == [1, 3, 20, 40]


def test_dynamic_replace_keeps_a_later_runs_partition(lake):
    options = {"dynamic": True, "partition_spec": ["k"]}
    with lake.run("p") as run, run.step("s", writes=[T]) as ctx:
        replace(lake, {"k": ["a"], "v": [2]}, **options)
        tables.replace(ctx, T, pa.table({"k": ["a", "b"], "v": [1, 1]}), **options)
    assert read_column(lake, T) == [1, 2]


def test_dynamic_replace_of_an_unpartitioned_table_keeps_other_keys(lake):
    append(lake, {"k": ["a"], "v": [1]}, keys=["a"])
    with pytest.raises(UnsafeReplace):
        replace(lake, {"k": ["b"], "v": [2]}, keys=["b"], dynamic=True)
    assert read_column(lake, T) == [1]


def test_equal_replace_keeps_the_files_and_makes_nothing_stale(lake):
    replace(lake, {"k": ["a", "b", "b"], "v": [1, 2, None]})
    with lake.run("report") as run, run.step("copy", reads=[T], writes=["lake.copy"]) as ctx:
        tables.replace(ctx, "lake.copy", tables.read(ctx, T))
    paths = get_data_paths(lake)
    assert replace(lake, {"k": ["b", "a", "b"], "v": [None, 1, 2]}).rows == 3
    assert get_data_paths(lake) == paths
    assert find_orphan_files(lake, T) == []
    assert not lineage.stale(lake)
    # Each column has the same values, but the rows differ.
    replace(lake, {"k": ["b", "a", "b"], "v": [1, None, 2]})
    assert [stale.dataset for stale in lineage.stale(lake)] == ["lake.copy"]


def test_replace_of_several_partitions_is_unchanged_only_if_all_are(lake):
    keys, values = ["a"] * 500 + ["b"] * 500, [index * index % 97 for index in range(1000)]
    reordered = [*sorted(values[:500]), *values[500:]]
    replace(lake, {"k": keys, "v": values}, partition_spec=["k"])
    for rows, is_unchanged in [
        (reordered, True),
        ([*reordered[:-1], -1], False),
        ([-1, *reordered[1:]], False),
    ]:
        replace(lake, {"k": keys, "v": rows})
        assert is_last_commit_unchanged(lake) == is_unchanged
        assert read_column(lake, T) == sorted(rows)


def test_retry_does_not_remove_files_that_an_equal_replace_retains(lake):
    with lake.run("p") as run:

        def attempt(value):
            with run.step("s", writes=[T]) as ctx:
                tables.append(ctx, T, pa.table({"v": [value]}))

        with crash_after_commit(), pytest.raises(InjectedCrash):
            attempt(1)
        replace(lake, {"v": [1]})
        with pytest.raises(CannotSupersede):
            attempt(2)
    assert read_column(lake, T) == [1]


def test_equal_replace_is_still_ordered(lake):
    replace(lake, {"v": [1]})
    with lake.run("p") as run, run.step("s", writes=[T]) as ctx:
        replace(lake, {"v": [1]})
        assert tables.replace(ctx, T, pa.table({"v": [2]})).status == "skipped"
    assert read_column(lake, T) == [1]


@pytest.mark.parametrize(("values", "is_unchanged"), [([1], True), ([2], False), ([3], False)])
def test_replace_compares_only_the_live_rows_of_its_partition(lake, values, is_unchanged):
    append(lake, {"k": ["a", "a", "b"], "v": [1, 2, 3]})
    delete(lake, "v = 2")
    replace(lake, {"k": ["a"], "v": values}, keys=["a"], partition_by="k")
    assert is_last_commit_unchanged(lake) == is_unchanged
    assert read_column(lake, T) == [*values, 3]


@pytest.mark.parametrize(
    ("values", "expected"), [([1, 2], set()), ([1, 2, None], set()), ([1, 2, 4], {"v"})]
)
def test_different_rows_are_detected_from_metrics_or_one_column(
    lake, monkeypatch, values, expected
):
    replace(lake, {"k": ["a"] * 3, "v": [1, 2, 3]})
    read_columns, stream_file = set(), DataFileReader.stream_file

    def record_columns(reader, live_file):
        read_columns.update(reader.schema.names)
        return stream_file(reader, live_file)

    monkeypatch.setattr(DataFileReader, "stream_file", record_columns)
    replace(lake, {"k": ["a"] * len(values), "v": values})
    assert read_columns == expected
    assert not is_last_commit_unchanged(lake)
