"""partition_spec, sort_order and schema_update_mode="overwrite"."""

import math
import pickle
import random
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.transforms import IdentityTransform

from orca_core import errors, tables
from orca_core.iceberg.parquet import partitioner, sorter
from tests.core.tables.engines import assert_metadata_is_true
from tests.core.tables.steps import (
    T,
    append,
    append_files,
    files,
    get_data_paths,
    load_table,
    read,
    replace,
    step,
)
from tests.support.duckdb import query_iceberg

EVENTS = {"id": [3, 1, 2, 1], "ts": [datetime(2024, 1, day) for day in (1, 1, 1, 2)]}


def get_spec(lake):
    table = load_table(lake)
    return [
        f"{field.transform}({table.schema().find_column_name(field.source_id)})"
        for field in table.spec().fields
    ]


def read_file(lake, file):
    with load_table(lake).io.new_input(file.file_path).open() as stream:
        return pq.read_table(stream)


def test_a_new_table_has_the_requested_layout(lake):
    append(lake, EVENTS, partition_spec=["day(ts)", "bucket(1, id)"], sort_order=["id DESC"])
    assert get_spec(lake) == ["day(ts)", "bucket[1](id)"]
    assert_metadata_is_true(load_table(lake))
    assert sorted(read_file(lake, file)["id"].to_pylist() for file in files(lake)) == [
        [1],
        [3, 2, 1],
    ]
    assert {file.sort_order_id for file in files(lake)} == {load_table(lake).sort_order().order_id}


def test_the_layout_changes_neither_the_scope_of_a_key_nor_of_a_whole_replace(lake):
    options = {"partition_by": "id", "partition_spec": ["day(ts)"]}
    replace(lake, EVENTS, keys=["1", "2", "3"], **options)
    replace(lake, {"id": [1], "ts": [datetime(2024, 1, 9)]}, keys=["1"], **options)
    assert get_spec(lake) == ["day(ts)"]
    assert sorted(read(lake)["id"].to_pylist()) == [1, 2, 3]
    replace(lake, EVENTS, table="lake.whole", partition_spec=["day(ts)"])
    rows = {"id": [7], "ts": [datetime(2024, 1, 9)]}
    replace(lake, rows, table="lake.whole", partition_spec=["day(ts)"])
    assert read(lake, table="lake.whole")["id"].to_pylist() == [7]


@pytest.mark.parametrize("version", [1, 2])
def test_another_spec_is_rejected_unless_the_mode_is_update(lake, version):
    append(lake, EVENTS, partition_spec=["day(ts)"], table_properties={"format-version": version})
    for mode in (None, "error"):
        with pytest.raises(errors.InvalidPartition, match=r"day\(ts\).*bucket\(4, id\)"):
            append(lake, EVENTS, partition_spec=["bucket(4, id)"], partition_spec_update_mode=mode)
    for spec in (["bucket(id, 4)"], ["days(ts)"]):
        append(lake, EVENTS, partition_spec=spec, partition_spec_update_mode="update")
    assert [term for term in get_spec(lake) if "void" not in term] == ["day(ts)"]
    assert len(load_table(lake).specs()) == (3 if version == 1 else 2)
    assert read(lake).num_rows == load_table(lake).scan().to_arrow().num_rows == 12


def test_a_sort_order_can_be_set_changed_and_removed(lake):
    append(lake, EVENTS, sort_order=["id"])
    with pytest.raises(errors.InvalidPartition, match="ts desc"):
        append(lake, EVENTS, sort_order=["ts desc"], partition_spec_update_mode="error")
    for sort_order, order_id in ((["ts desc"], 2), (None, 2), ([], None), (["id asc"], 1)):
        replace(lake, {**EVENTS, "id": [order_id or 0, 9, 8, 7]}, sort_order=sort_order)
        assert [file.sort_order_id for file in files(lake)] == [order_id]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"partition_spec": ["week(ts)"]}, "week"),
        ({"partition_spec": ["day(id)"]}, "long"),
        ({"partition_spec": ["bucket(0, id)"]}, r"bucket\(0, id\)"),
        ({"partition_spec": ["bucket(id)"]}, r"bucket\(id\)"),
        ({"partition_spec": ["day(ts)", "hour(ts)"]}, r"hour\(ts\)"),
        ({"partition_spec": 4}, "4"),
        ({"sort_order": ["idd desc"]}, "idd"),
        ({"sort_order": ["tags"]}, "list"),
        ({"sort_order": ["tags.element"]}, "tags.element"),
    ],
)
def test_an_invalid_layout_is_named_and_creates_no_table(lake, options, named):
    with pytest.raises((errors.InvalidOption, errors.SchemaMismatch), match=named):
        append(lake, {**EVENTS, "tags": [["a"]] * 4}, **options)
    assert not lake.catalog.table_exists(T)


def compute_sort_key(row):
    """The order ["name nulls last", "value desc"]."""
    name, value = row["name"], row["value"]
    if value is None:
        return name is None, name or "", 2
    if math.isnan(value):
        return name is None, name or "", 0
    return name is None, name or "", 1, -value, -math.copysign(1, value)


@pytest.mark.parametrize("target_size", [2**29, 4000])
def test_a_stream_that_exceeds_the_buffer_is_sorted_across_files(lake, monkeypatch, target_size):
    monkeypatch.setattr(partitioner, "_STREAM_BUFFER_BYTES", 8000)
    monkeypatch.setattr(sorter, "_BLOCK_BYTES", 700)
    choose = random.Random(0).choice
    values = [None, math.nan, -math.inf, -0.0, 0.0, *range(-20, 20)]
    rows = pa.Table.from_pylist(
        [
            {"id": i, "part": i % 3, "name": choose([None, "a", "é"]), "value": choose(values)}
            for i in range(3000)
        ]
    )
    append(
        lake,
        rows.to_reader(100),
        partition_spec=["part"],
        sort_order=["name nulls last", "value desc"],
        table_properties={"write.target-file-size-bytes": target_size},
    )
    assert sorted(read(lake)["id"].to_pylist()) == list(range(3000))
    assert (len(files(lake)) == 3) == (target_size == 2**29)
    for part in range(3):
        file_keys = sorted(
            list(map(compute_sort_key, read_file(lake, file).to_pylist()))
            for file in files(lake)
            if file.partition[0] == part
        )
        keys = [key for group in file_keys for key in group]
        assert keys == sorted(keys)


@pytest.mark.parametrize("exists", [False, True])
def test_workers_write_files_in_the_requested_layout(lake, exists):
    if exists:
        append(lake, pa.table(EVENTS)[:0])
    options = {"partition_spec": ["day(ts)"], "sort_order": ["id"]}
    options["partition_spec_update_mode"] = "update"
    with step(lake) as ctx:
        target = pickle.loads(pickle.dumps(tables.target(ctx, T, **options)))
        written = tables.write_files(target, pa.table(EVENTS))
        tables.append_files(ctx, T, written, **options)
    assert get_data_paths(lake) == {file.location for file in written}
    assert sorted(read_file(lake, file)["id"].to_pylist() for file in files(lake)) == [
        [1],
        [1, 2, 3],
    ]


def test_compaction_sorts_by_another_engines_sort_order(lake):
    schema = pa.schema({"id": pa.int64()})
    lake.catalog.create_namespace("lake")
    table = lake.catalog.create_table(T, schema)
    for ids in ([5, 1], [4, 2]):
        table.append(pa.table({"id": ids}))
    table.update_sort_order().asc("id", IdentityTransform()).commit()
    lake.maintain(T)
    (file,) = files(lake)
    assert read_file(lake, file)["id"].to_pylist() == [1, 2, 4, 5]
    assert file.sort_order_id == load_table(lake).sort_order().order_id == 1


def test_an_overwrite_keeps_earlier_snapshots_of_files_without_field_ids_readable(lake, tmp_path):
    pq.write_table(pa.table({"id": [1], "old": ["x"]}), path := tmp_path / "rows.parquet")
    first = append_files(lake, [path])
    replace(lake, {"id": [2], "new": [True]}, schema_update_mode="overwrite")
    pq.write_table(pa.table({"id": [3], "new": [False]}), path)
    append_files(lake, [path])
    assert read(lake).to_pydict() == {"id": [2, 3], "new": [True, False]}
    earlier = load_table(lake).scan(snapshot_id=first.snapshot_id).to_arrow()
    assert earlier.to_pydict() == {"id": [1], "old": ["x"]}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.usefixtures("embedded_catalog")
def test_an_overwrite_replaces_the_schema_and_the_layout_of_dropped_columns(lake, version):
    old = {**EVENTS, "code": [1, 2, 3, 4], "size": pa.array([1] * 4, pa.int32())}
    layout = {"partition_spec": ["day(ts)", "code"], "sort_order": ["ts", "id"]}
    first = replace(lake, old, table_properties={"format-version": version}, **layout)
    new = {"note": ["x", "y"], "code": ["a", "a"], "size": [2**40, 0], "id": [9, 8]}
    replace(lake, new, schema_update_mode="overwrite")
    table = load_table(lake)
    assert [field.field_id for field in table.schema().fields] == [5, 6, 4, 1]
    assert [term for term in get_spec(lake) if "void" not in term] == ["identity(code)"]
    assert [field.source_id for field in table.sort_order().fields] == [1]
    expected = pa.table(new).sort_by("id").to_pydict()
    assert read(lake).to_pydict() == table.scan().to_arrow().to_pydict() == expected
    if version == 2:
        assert query_iceberg(table).to_pydict() == expected
    assert table.scan(snapshot_id=first.snapshot_id).to_arrow().column_names == list(old)
    append(lake, new)
    lake.maintain(T)
    assert read(lake, where="code = 'a'").num_rows == 4
