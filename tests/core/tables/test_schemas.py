from decimal import Decimal

import pyarrow as pa
import pytest
from pyiceberg.types import LongType, StringType

from orca_core import OrcaError, tables
from orca_core.errors import InvalidOption, RowsOutsidePartition, SchemaMismatch
from orca_core.testing import Point, watch
from tests.core.tables.steps import T, append, create, load_table, read, replace, step
from tests.support.rows import find_orphan_files, get_snapshots, read_column, read_rows

UPDATE = {"schema_update_mode": "update"}


@pytest.mark.parametrize(
    ("input_rows", "named"),
    [
        ({"v": [2], "s": [{"a": 1}], "extra": [1]}, "extra"),
        ({"v": [2], "s": [{"a": 1, "extra": 1}]}, "s.extra"),
        ({"s": [{"a": 1}]}, "column v"),
    ],
)
def test_other_columns_are_rejected_with_the_option_that_allows_them(lake, input_rows, named):
    append(lake, {"v": [1], "s": [{"a": 1}]})
    with pytest.raises(SchemaMismatch, match=f"{named}.*schema_update_mode") as error_info:
        append(lake, input_rows)
    assert not error_info.value.retryable
    assert read_column(lake, T) == [1]


def test_columns_and_fields_are_matched_by_name_in_any_order_and_case(lake):
    append(lake, {"v": [1], "s": [{"a": 1, "b": "x"}]})
    append(lake, {"S": [{"b": "y", "A": 2}], "V": [2]})
    assert read_rows(lake, T)[1] == {"v": 2, "s": {"a": 2, "b": "y"}}


def test_the_schema_grows_in_the_same_commit_as_the_rows(lake):
    narrow = {"k": pa.int32(), "f": pa.float32(), "m": pa.decimal128(3, 1)}
    narrow |= {"l": pa.list_(pa.struct({"a": pa.int32()}))}
    old = {"k": 1, "f": 0.5, "m": Decimal("1.5"), "l": [{"a": 1}]}
    replace(lake, pa.Table.from_pylist([old], pa.schema(narrow)), keys=["1"], partition_by="k")
    versions = len(load_table(lake).metadata.metadata_log)
    new = {"k": 2**40, "f": 0.1, "m": Decimal("1000.5"), "l": [{"a": 2**40, "b": "x"}], "n": "y"}
    replace(lake, pa.Table.from_pylist([new]), keys=[str(2**40)], partition_by="k", **UPDATE)
    assert len(load_table(lake).metadata.metadata_log) == versions + 1
    grown = {**old, "l": [{"a": 1, "b": None}], "n": None}
    assert read(lake).to_pylist() == read_rows(lake, T) == [grown, new]
    assert read(lake, keys=["1"], partition_by="k").to_pylist() == [grown]
    replace(lake, {"k": [1]}, keys=["1"], partition_by="k", **UPDATE)
    assert read(lake).to_pylist() == [new, dict.fromkeys(new) | {"k": 1}]


def test_a_write_that_fails_leaves_no_table_schema_or_file(lake):
    def iter_batches():
        yield pa.record_batch({"k": ["a"], "new": [1]})
        yield pa.record_batch({"k": ["stray"], "new": [2]})

    def assert_append_fails():
        batches = pa.RecordBatchReader.from_batches(next(iter_batches()).schema, iter_batches())
        with pytest.raises(RowsOutsidePartition):
            replace(lake, batches, keys=["a"], partition_by="k", **UPDATE)

    assert_append_fails()
    assert not lake.catalog.table_exists(T)
    replace(lake, {"k": ["a"]}, keys=["a"], partition_by="k")
    assert_append_fails()
    assert read_rows(lake, T) == [{"k": "a"}]
    assert find_orphan_files(lake, T) == []


def test_properties_that_others_set_stay(lake):
    codec = {"write.parquet.compression-codec": "zstd"}  # Java adds this to every new table.
    external_properties = {"comment": "added", "gc.enabled": "false", **codec}
    create(lake, pa.schema({"v": pa.int64()}), **external_properties)
    replace(lake, {"v": [1]}, table_properties={"owner": "me", "flag": True})
    replace(lake, {"v": [2]})
    assert load_table(lake).properties == external_properties | {"owner": "me", "flag": "true"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema_update_mode": "updaet"}, 'Did you mean "update"'),
        ({"partition_spec_update_mode": "eror"}, 'Did you mean "error"'),
        ({"partitionby": "v"}, 'Did you mean "partition_by"'),
        ({"table_properties": "a=b"}, "table_properties"),
        ({"table_properties": {"format-version": 4}}, "format-version"),
        ({"table_properties": {"write.parquet.compression-codec": "zip"}}, "compression-codec"),
        (
            {
                "table_properties": {
                    "write.parquet.compression-codec": "gzip",
                    "write.parquet.compression-level": 99,
                }
            },
            "compression-level",
        ),
        ({"table_properties": {"write.target-file-size-bytes": "128MB"}}, "target-file-size"),
        ({"table_properties": {"write.metadata.metrics.default": "all"}}, "metrics"),
        ({"table_properties": {"write.metadata.previous-versions-max": "few"}}, "versions-max"),
    ],
)
def test_a_bad_option_is_rejected_by_name_and_changes_nothing(lake, options, message):
    append(lake, {"v": [1]})
    with pytest.raises(OrcaError, match=message) as error_info:
        replace(lake, {"v": [2]}, **options)
    assert not error_info.value.retryable
    assert read_column(lake, T) == [1]


@pytest.mark.parametrize("name", ["t", "a/b.t", "../...t", "a.", "a.b#c", "a." + "é" * 150])
def test_a_name_that_would_be_unsafe_in_a_path_is_rejected(lake, name):
    with pytest.raises(InvalidOption, match=r"namespace\.table"):
        append(lake, {"v": [1]}, table=name)


def test_required_columns_and_fields_take_no_nulls(lake):
    inner = pa.struct([pa.field("a", pa.int64(), nullable=False)])
    create(lake, pa.schema([pa.field("v", pa.int64(), nullable=False), ("s", inner)]))
    append(lake, {"v": [1, 2], "s": [{"a": 1}, None]})
    assert read(lake)["s"].to_pylist() == [{"a": 1}, None]
    with pytest.raises(SchemaMismatch, match='"v" is required'):
        append(lake, {"v": [None], "s": [{"a": 1}]})
    with pytest.raises(SchemaMismatch, match=r'"s\.a" is required'):
        append(lake, {"v": [1, 2], "s": [{"a": 1}, {"a": None}]})


def test_renamed_and_recreated_columns_are_read_by_id(lake):
    append(lake, {"a": [1], "b": [2], "c": [3], "l": [[{"x": 1, "y": 2}, None]]})
    with load_table(lake).update_schema() as schema:
        schema.rename_column("a", "tmp").delete_column("c").delete_column("l.element.y")
    load_table(lake).update_schema().rename_column("b", "a").rename_column(
        "l.element.x", "z"
    ).commit()
    with load_table(lake).update_schema() as schema:
        schema.add_column("c", LongType()).add_column(("l", "element", "y"), StringType())
    expected = {"tmp": 1, "a": 2, "l": [{"z": 1, "y": None}, None], "c": None}
    assert read(lake).to_pylist() == [expected]
    with step(lake) as ctx:
        assert tables.scan(ctx, T, columns=["a", "c"]).to_polars().rows() == [(2, None)]
        assert tables.scan(ctx, T, columns=["a"]).to_polars().rows() == [(2,)]
        assert tables.read(ctx, T, columns=["c"]).to_pylist() == [{"c": None}]


def test_a_pin_keeps_its_column_names_for_rows_and_filters_alike(lake):
    append(lake, {"a": [1, 2], "b": [2, 1]})
    with lake.run("p") as run:
        with run.step("s", reads=[T]) as ctx:
            tables.read(ctx, T)
        for old, new in (("a", "c"), ("b", "a")):
            load_table(lake).update_schema().rename_column(old, new).commit()
        with run.step("s", reads=[T]) as ctx:
            table_scan = tables.scan(ctx, T, where="a = 1")
    assert table_scan.to_arrow().to_pylist() == [{"a": 1, "b": 2}]
    assert table_scan.to_iceberg().to_arrow().to_pylist() == [{"a": 1, "b": 2}]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_column_that_another_engine_adds_meanwhile_gets_none_of_our_values(lake, streamed):
    append(lake, {"v": [1]})

    def commit_concurrently(point, *_):
        if point is Point.FENCED and "external" not in load_table(lake).schema().column_names:
            load_table(lake).update_schema().add_column("external", LongType()).commit()

    input_rows = pa.table({"v": [2], "added": [7]})
    with watch(commit_concurrently):
        append(lake, input_rows.to_reader() if streamed else input_rows, **UPDATE)
    assert read_rows(lake, T)[1] == {"v": 2, "external": None, "added": 7}
    assert len(get_snapshots(lake, T)) == 2
    assert find_orphan_files(lake, T) == []
