"""Committing files: those that workers wrote, and Parquet files that the user has."""

import pickle
import re
from datetime import date
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.types import LongType

from orca_core import Partitions, tables
from orca_core.errors import InvalidOption, RowsOutsidePartition, SchemaMismatch, StorageError
from orca_core.iceberg.file_io import get_local_path
from orca_core.testing import InjectedCrash, crash_after_commit
from tests.core.tables.engines import assert_metadata_is_true
from tests.core.tables.steps import (
    T,
    append,
    append_files,
    create,
    get_data_paths,
    load_table,
    read,
    step,
)
from tests.support.rows import find_orphan_files, get_snapshots, read_column, read_rows

ROWS = pa.table({"k": ["a", "b"], "v": [1, 2]})


def write_on_worker(target, rows):
    """Everything crosses a pickle, as it would between machines."""
    input_rows = pa.table(rows) if isinstance(rows, dict) else rows
    return pickle.loads(
        pickle.dumps(tables.write_files(pickle.loads(pickle.dumps(target)), input_rows))
    )


def get_locations(written):
    return {file.location for files in written for file in files}


@pytest.mark.parametrize("exists", [False, True])
def test_the_files_of_all_workers_are_committed_as_they_are_in_one_snapshot(lake, exists):
    if exists:
        append(lake, ROWS[:0], partition_by="k")
    with step(lake, ["a", "b"]) as ctx:
        target = tables.target(ctx, T, partition_by="k")
        written = [
            write_on_worker(target, part) for part in (ROWS, ROWS[1:], ROWS[:0], pd.DataFrame())
        ]
        assert lake.catalog.table_exists(T) == exists
        assert tables.append_files(ctx, T, written).rows == 3
    assert read_column(lake, T) == [1, 2, 2]
    assert get_data_paths(lake) == get_locations(written)
    assert len(get_snapshots(lake, T)) == 1 + exists
    assert_metadata_is_true(load_table(lake))


def test_workers_may_differ_in_column_order_types_and_nulls(lake):
    worker_rows = [
        {"k": ["a"], "v": pa.array([1], pa.int32()), "w": [None]},
        {"w": ["x"], "v": [2**40], "k": ["b"]},
        pl.DataFrame({"k": ["c"], "v": [3], "w": ["y"]}),
    ]
    with step(lake) as ctx:
        target = tables.target(ctx, T)
        tables.append_files(ctx, T, [write_on_worker(target, rows) for rows in worker_rows])
    assert [tuple(row.values()) for row in read_rows(lake, T)] == [
        ("a", 1, None),
        ("b", 2**40, "x"),
        ("c", 3, "y"),
    ]


def test_files_are_written_again_if_their_field_ids_have_been_taken(lake):
    append(lake, {"v": [1]})
    with step(lake) as ctx:
        target = tables.target(ctx, T, schema_update_mode="update")
        written = write_on_worker(target, {"v": [2], "added": [7]})
        load_table(lake).update_schema().add_column("external", LongType()).commit()
        tables.append_files(ctx, T, written)
        with pytest.raises(InvalidOption, match="already"):
            tables.append_files(ctx, T, written)
    assert read_rows(lake, T)[1] == {"v": 2, "external": None, "added": 7}


def test_no_files_empty_the_partition_that_the_target_named(lake):
    append(lake, ROWS)
    with step(lake, ["a"], replaces=[T]) as ctx:
        tables.target(ctx, T, partition_by="k")
        tables.append_files(ctx, T, [])
    assert read_column(lake, T) == [2]


def test_a_worker_rejects_bad_rows_and_leaves_no_file(lake):
    append(lake, ROWS)
    with step(lake) as ctx:
        only_a = Partitions(("k",), {"a": ("a",)}, all_keys=lambda _: ["a", "b"])
        target = tables.target(ctx, T, partition_by=only_a)
    with pytest.raises(RowsOutsidePartition):
        write_on_worker(target, ROWS)
    for bad in ({"k": ["a"]}, {"k": ["a"], "v": ["x"]}, {"k": ["a"], "v": [1], "w": [None]}):
        with pytest.raises(SchemaMismatch, match=T):
            write_on_worker(target, bad)
    assert find_orphan_files(lake, T) == []


def test_written_files_must_suit_the_step_that_commits_them(lake):
    with step(lake) as ctx:
        written = write_on_worker(tables.target(ctx, T), ROWS)
    with pytest.raises(InvalidOption, match=f"written for {T}"):
        append_files(lake, written, table="lake.other")
    append(lake, ROWS[:0])
    with pytest.raises(RowsOutsidePartition):
        append_files(lake, written, keys=["a"], partition_by="k")
    Path(get_local_path(written[0].location)).unlink()
    with pytest.raises(StorageError, match="shared store"):
        append_files(lake, written)
    assert read_rows(lake, T) == []


def test_a_written_file_given_twice_doubles_no_row(lake):
    with step(lake) as ctx:
        written = write_on_worker(tables.target(ctx, T), ROWS)
        tables.append_files(ctx, T, written + written)
    with pytest.raises(InvalidOption, match="already"):
        append_files(lake, written)
    assert read_column(lake, T) == [1, 2]


@pytest.fixture
def parquet(tmp_path):
    def write(rows, name="rows.parquet"):
        pq.write_table(pa.table(rows), tmp_path / name)
        return tmp_path / name

    return write


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_overwriting_or_deleting_an_appended_file_changes_no_row(lake, parquet, is_overwritten):
    path = parquet(ROWS)
    append_files(lake, path)
    if is_overwritten:
        parquet({"k": ["z"], "v": [9]})
    else:
        path.unlink()
    assert read_rows(lake, T) == read(lake).to_pylist() == ROWS.to_pylist()
    assert all(
        location.startswith(load_table(lake).location()) for location in get_data_paths(lake)
    )
    assert_metadata_is_true(load_table(lake))


def test_a_path_can_be_appended_again_with_other_rows(lake, parquet):
    append_files(lake, parquet(ROWS))
    append_files(lake, parquet({"k": ["z"], "v": [9]}))
    assert read_column(lake, T) == [1, 2, 9]


def test_a_compatible_file_is_registered_without_a_copy_with_copy_false(lake, parquet):
    nested = {"d": [date(2024, 1, 1)], "l": [[{"x": 1, "y": "a"}]], "v": [1]}
    first = parquet(nested, "first #1.parquet")
    second = lake.home / "second.parquet"
    pl.DataFrame({**nested, "v": [2]}).select("v", "l", "d").write_parquet(second)
    append_files(lake, [first, str(second)], keys=["2024-01-01"], partition_by="d", copy=False)
    assert set(map(get_local_path, get_data_paths(lake))) == {str(first), str(second)}
    assert (
        [row["l"] for row in read_rows(lake, T)] == read(lake)["l"].to_pylist() == nested["l"] * 2
    )
    assert load_table(lake).scan("v > 1").to_arrow()["v"].to_pylist() == [2]
    assert_metadata_is_true(load_table(lake))


def with_ids(**ids):
    fields = [ROWS.field(name).with_metadata({"PARQUET:field_id": str(ids[name])}) for name in "kv"]
    return ROWS[:1].cast(pa.schema(fields))


INCOMPATIBLE_ROWS = {
    "two partitions": ROWS,
    "narrower type": ROWS[:1].cast(pa.schema({"k": pa.string(), "v": pa.int8()})),
    "other case": ROWS[:1].rename_columns(["K", "V"]),
    "ids of another table": with_ids(k=2, v=1),
    "index of pandas": pa.Table.from_pandas(ROWS.to_pandas()[:1], preserve_index=True),
}


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("input_rows", INCOMPATIBLE_ROWS.values(), ids=INCOMPATIBLE_ROWS)
def test_an_incompatible_parquet_file_is_copied_exactly_once(lake, parquet, input_rows, copy):
    append(lake, ROWS[:0], partition_by="k")
    path = parquet(input_rows)
    append_files(lake, path, copy=copy)
    with pytest.raises(InvalidOption, match="already"):
        append_files(lake, path, copy=copy)
    path.unlink()
    assert read_rows(lake, T) == ROWS[: input_rows.num_rows].to_pylist()
    assert_metadata_is_true(load_table(lake))


@pytest.mark.parametrize("copy", [True, False])
def test_a_compacted_file_is_a_duplicate_until_its_rows_are_removed(lake, parquet, copy):
    path = parquet({"v": [1, 2]})
    append_files(lake, path, copy=copy)
    for value in (3, 4):
        append(lake, {"v": [value]})
        assert lake.maintain(T).compacted.count == 2
    with pytest.raises(InvalidOption, match="already"):
        append_files(lake, path, copy=copy)
    with step(lake) as ctx:
        tables.delete(ctx, T, where="v < 3")
    lake.maintain(T)
    append_files(lake, path, copy=copy)
    assert read_column(lake, T) == [1, 2, 3, 4]


def test_a_file_is_copied_if_the_name_mapping_would_misread_it(lake, parquet):
    append_files(lake, parquet({"a": [1], "b": [2]}), copy=False)
    for old, new in (("a", "c"), ("b", "a"), ("c", "b")):
        load_table(lake).update_schema().rename_column(old, new).commit()
    append_files(lake, parquet({"a": [20], "b": [10]}, "later.parquet"), copy=False)
    assert read(lake, where="b = 10").to_pylist() == [{"b": 10, "a": 20}]


@pytest.mark.parametrize("copy", [True, False])
def test_one_parquet_file_under_several_names_doubles_no_row(lake, parquet, monkeypatch, copy):
    path = parquet(ROWS)
    monkeypatch.chdir(path.parent)
    Path("link").symlink_to(path)
    append_files(lake, [path, f"file://{path}", path.name, "link"], copy=copy)
    with pytest.raises(InvalidOption, match="already"):
        append_files(lake, path.name, copy=copy)
    with step(lake, replaces=[T]) as ctx:
        tables.append_files(ctx, T, path, copy=copy)
    assert read_column(lake, T) == [1, 2]
    assert_metadata_is_true(load_table(lake))


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"k": ["b"], "v": [1]}, RowsOutsidePartition),
        ({"k": ["a"], "v": pa.array([None], pa.int64())}, SchemaMismatch),
        ({"k": ["a"], "v": ["text"]}, SchemaMismatch),
        ({"k": ["a"]}, SchemaMismatch),
    ],
)
def test_a_parquet_file_is_checked_like_any_output_and_never_deleted(lake, parquet, bad, error):
    create(lake, pa.schema([("k", pa.string()), pa.field("v", pa.int64(), nullable=False)]))
    given = [parquet(ROWS[:1], "good.parquet"), parquet(bad)]
    with pytest.raises(error):
        append_files(lake, given, keys=["a"], partition_by="k")
    assert all(path.exists() for path in given)
    assert (read_rows(lake, T), find_orphan_files(lake, T)) == ([], [])


def test_what_is_no_parquet_file_is_rejected_by_name(lake, tmp_path):
    (tmp_path / "rows.csv").write_text("k,v\na,1\n")
    for given in (tmp_path / "rows.csv", tmp_path / "*.parquet", tmp_path):
        with pytest.raises(InvalidOption, match=re.escape(str(given))):
            append_files(lake, given)
    for given in (ROWS, [None], pd.DataFrame({"v": [1]})):
        with pytest.raises(
            InvalidOption, match=type(given[0] if isinstance(given, list) else given).__name__
        ):
            append_files(lake, given)


@pytest.mark.parametrize("copy", [True, False])
def test_a_retry_recognises_its_commit_of_a_parquet_file(lake, parquet, copy):
    path = parquet(ROWS)
    with lake.run("p") as run:

        def attempt():
            with run.step("s", writes=[T]) as ctx:
                return tables.append_files(ctx, T, path, copy=copy)

        with crash_after_commit(), pytest.raises(InjectedCrash):
            attempt()
        assert attempt().status == "recognised"
    assert read_column(lake, T) == [1, 2]
