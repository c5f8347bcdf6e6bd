"""Format version 3: deletion vectors, row lineage and new types."""

import json
import pickle
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.schema import Schema
from pyiceberg.table import update as u
from pyiceberg.transforms import parse_transform
from pyiceberg.types import NestedField

from orca_core import Lake, tables
from orca_core.errors import StorageError, UnsupportedTable
from orca_core.iceberg.compat.manifest_records import copy_file_record, get_field
from orca_core.iceberg.file_io import get_local_path
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.testing import Point, watch
from tests.core.tables.snapshots import commit_files, delete_by_position, load_manifests
from tests.core.tables.steps import (
    T,
    append,
    create,
    edit_metadata,
    files,
    load_table,
    read,
    replace,
    scan,
    step,
)
from tests.support.duckdb import query_iceberg

VERSION_3 = {"format-version": "3"}


def create_rows(ids):
    return pa.table({"id": ids, "part": [str(value % 2) for value in ids]})


def read_lineage(lake):
    """Returns the row id and last updated sequence number by id, after DuckDB has agreed."""
    manifests = load_manifests(lake)
    reader = DataFileReader(manifests.config.with_row_lineage())
    names = ["id", "_row_id", "_last_updated_sequence_number"]
    rows = pa.concat_tables(reader.read_files(manifests.find_files())).select(names).sort_by("id")
    other_rows = query_iceberg(load_table(lake), ", ".join(names)).sort_by("id")
    assert other_rows.to_pylist() == rows.to_pylist()
    lineage = {row["id"]: (row[names[1]], row[names[2]]) for row in rows.to_pylist()}
    row_ids = {row_id for row_id, _ in lineage.values()}
    assert len(row_ids) == len(lineage)
    assert max(row_ids) < load_table(lake).metadata.next_row_id
    return lineage


def upgrade_table(lake):
    updates = (u.UpgradeFormatVersionUpdate(format_version=3),)
    lake.catalog.commit_table(load_table(lake), (), updates)


@pytest.fixture(params=["sql", "rest"])
def catalog_lake(request, tmp_path, lake):
    if request.param == "sql":
        yield lake
        return
    catalog = RestCatalog("rest", **request.getfixturevalue("java_rest_properties"))
    with Lake(tmp_path / "rest", catalog=catalog) as rest_lake:
        yield rest_lake


def test_deletes_are_one_vector_per_data_file_that_other_engines_read(catalog_lake):
    lake = catalog_lake
    append(lake, create_rows(range(70_000)), table_properties=VERSION_3)
    deleted = [3, 69_999, *range(100, 9000)]
    delete_by_position(lake, deleted[:2])
    delete_by_position(lake, deleted[2:])
    table = load_table(lake)
    for rows in (read(lake), table.scan().to_arrow(), query_iceberg(table)):
        assert sorted(rows["id"].to_pylist()) == sorted(set(range(70_000)) - set(deleted))
    (vector,) = load_manifests(lake).find_delete_files()
    assert (vector.file_format, vector.record_count) == ("PUFFIN", len(deleted))
    summary = table.current_snapshot().summary
    assert (summary["added-dvs"], summary["removed-dvs"]) == ("1", "1")
    assert table.metadata.next_row_id == 70_000


def test_rows_keep_their_lineage_when_manifests_and_files_are_rewritten(lake):
    for start in range(0, 40, 4):
        append(lake, create_rows(range(start, start + 4)), table_properties=VERSION_3)
    expected = read_lineage(lake)
    assert [expected[value][1] for value in range(40)] == [1 + value // 4 for value in range(40)]
    delete_by_position(lake, [0, 1])
    replace(lake, create_rows([101]), keys=["1"], partition_by="part")
    expected = {value: expected[value] for value in range(2, 40, 2)}
    expected[101] = read_lineage(lake)[101]
    assert read_lineage(lake) == expected
    assert lake.maintain(T).compacted_into == 1
    assert read_lineage(lake) == expected
    assert load_manifests(lake).find_delete_files() == []


@pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])
def test_other_rows_keep_their_ids_through_an_upsert_and_its_undo(lake, mode):
    append(lake, create_rows(range(6)), table_properties=VERSION_3 | {"write.merge.mode": mode})
    before = read_lineage(lake)
    with lake.run("edit") as run, run.step("edit", writes=[T]) as ctx:
        tables.upsert(ctx, T, pa.table({"id": [2], "part": ["new"]}), ["id"])
    after = read_lineage(lake)
    assert after.pop(2)[1] == 2
    assert after == {value: before[value] for value in (0, 1, 3, 4, 5)}
    lake.undo(2)
    assert read(lake).sort_by("id") == create_rows(range(6))
    assert [row_id for row_id, _ in read_lineage(lake).values()] == list(range(6))


def test_a_transaction_that_rewrites_its_own_rows_assigns_unique_ids(lake):
    properties = VERSION_3 | {"write.delete.mode": "copy-on-write"}
    append(lake, create_rows([0, 1]), table_properties=properties)
    with step(lake) as ctx, tables.transaction(ctx):
        tables.append(ctx, T, create_rows(range(2, 8)))
        tables.delete(ctx, T, where="id in (1, 2)")
        tables.append(ctx, T, create_rows(range(8, 14)))
    lineage = read_lineage(lake)
    assert lineage.pop(0) == (0, 1)
    assert {value: sequence for value, (_, sequence) in lineage.items()} == dict.fromkeys(
        range(3, 14), 2
    )


def test_a_retried_commit_is_assigned_new_row_ids(lake):
    append(lake, create_rows([0]), table_properties=VERSION_3)
    pending = [create_rows([1, 2])]

    def append_concurrently(point, *_):
        if point == Point.PLANNED and pending:
            append(lake, pending.pop())

    with watch(append_concurrently):
        append(lake, create_rows([3]))
    assert read_lineage(lake) == {0: (0, 1), 1: (1, 2), 2: (2, 2), 3: (3, 3)}


def test_after_an_upgrade_rows_get_ids_and_a_vector_includes_position_deletes(lake):
    append(lake, create_rows(range(5)))
    delete_by_position(lake, [0])
    upgrade_table(lake)
    delete_by_position(lake, [2])
    assert read_lineage(lake) == {1: (1, 1), 3: (3, 1), 4: (4, 1)}
    assert [file.file_format for file in load_manifests(lake).find_delete_files()] == ["PUFFIN"]


def test_vectors_that_share_a_puffin_file_are_replaced_separately(lake, tmp_path):
    for ids in ([0, 1, 2], [3, 4, 5]):
        append(lake, create_rows(ids), table_properties=VERSION_3)
    delete_by_position(lake, [0, 4])
    parent, content, shared = load_manifests(lake), b"", []
    for vector in parent.find_delete_files():
        offset = len(content) + get_field(vector, "content_offset")
        shared.append(copy_file_record(vector, file_path=f"{tmp_path}/dv", content_offset=offset))
        content += Path(get_local_path(vector.file_path)).read_bytes()
    (tmp_path / "dv").write_bytes(content)
    commit_files(lake, shared, parent.find_delete_files(), parent)
    delete_by_position(lake, [1])
    assert sorted(read(lake)["id"].to_pylist()) == [2, 3, 5]
    (tmp_path / "dv").write_bytes(content.replace(bytes.fromhex("3a30"), b"\0\0"))
    with pytest.raises(StorageError, match="corrupt"):
        read(lake)


@pytest.mark.parametrize("transform", ["identity", "hour", "day", "month", "bucket[4]"])
def test_nanosecond_timestamps_round_trip_under_each_transform(lake, transform):
    values = [-1, 0, 1_700_000_000_123_456_789]
    schema = Schema(NestedField(1, "ts", "timestamptz_ns"), NestedField(2, "blank", "unknown"))
    create(lake, schema, ("ts", parse_transform(transform)), **VERSION_3)
    rows = pa.table({"ts": pa.array(values, pa.timestamp("ns", "UTC")), "blank": pa.nulls(3)})
    append(lake, rows)
    assert read(lake).sort_by("ts") == rows
    apply_transform = parse_transform(transform).transform(schema.find_type("ts"))
    for live_file in load_manifests(lake).find_files():
        stored = pq.ParquetFile(get_local_path(live_file.path)).read()
        assert stored.column_names == ["ts"]
        partitions = set(map(apply_transform, stored["ts"].cast(pa.int64()).to_pylist()))
        assert partitions == {live_file.file.partition[0]}


def add_columns(lake, *fields):
    table = load_table(lake)
    last = table.schema().fields[-1].model_dump_json()
    edit_metadata(lake, last, ",".join([last, *map(json.dumps, fields)]))


@pytest.mark.usefixtures("embedded_catalog")
def test_a_nanosecond_default_is_read_and_survives_a_commit(lake):
    append(lake, create_rows([1]), table_properties=VERSION_3)
    default = "1969-12-31T23:59:59.000000001"
    field = {"id": 3, "name": "ts", "type": "timestamp_ns", "required": False}
    add_columns(lake, field | {"initial-default": default, "write-default": default})
    append(lake, create_rows([2]))
    assert read(lake)["ts"].cast(pa.int64()).to_pylist() == [-999_999_999] * 2
    assert default in Path(get_local_path(load_table(lake).metadata_location)).read_text()


@pytest.mark.parametrize(
    "column_type",
    [
        "variant",
        "geometry(srid:4326)",
        {"type": "list", "element-id": 4, "element": "variant", "element-required": False},
    ],
)
@pytest.mark.usefixtures("embedded_catalog")
def test_an_unsupported_type_is_rejected_only_when_its_column_is_used(lake, column_type):
    append(lake, create_rows([1]), table_properties=VERSION_3)
    add_columns(lake, {"id": 3, "name": "payload", "type": column_type, "required": False})
    load_table(lake).transaction().set_properties(owner="me").commit_transaction()
    metadata = json.loads(Path(get_local_path(load_table(lake).metadata_location)).read_text())
    assert metadata["schemas"][0]["fields"][-1]["type"] == column_type
    selection = pickle.loads(pickle.dumps(scan(lake, columns=["id"], where="part = '1'")))
    assert selection.to_arrow().to_pydict() == {"id": [1]}
    with pytest.raises(UnsupportedTable, match="payload"):
        read(lake)
    with pytest.raises(UnsupportedTable, match="payload"):
        append(lake, create_rows([2]), schema_update_mode="update")
    assert len(files(lake)) == 1
