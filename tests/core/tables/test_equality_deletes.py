"""Equality deletes, as Flink and Debezium write them."""

import random
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.transforms import IdentityTransform

from orca_core.iceberg.arrow.field_ids import build_file_schema
from orca_core.iceberg.compat.manifest_records import copy_file_record
from orca_core.iceberg.file_io import UncommittedFiles, get_local_path
from orca_core.iceberg.parquet import metrics
from orca_core.iceberg.parquet.writer import write_data_files
from tests.core.tables.snapshots import commit_files, delete_by_position, load_manifests
from tests.core.tables.steps import T, append, create, load_table, read, replace, scan, upsert

SCHEMA = pa.schema({"id": pa.int64(), "part": pa.string(), "name": pa.string()})


def create_rows(*rows):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def write_deletes(lake, keys, *partition, spec_id=None):
    config = load_manifests(lake).config
    config = config.with_fields([config.schema.find_field(name) for name in keys])
    path = f"{get_local_path(config.location)}/{uuid.uuid4()}.parquet"
    pq.write_table(pa.table(keys, build_file_schema(config)), path)
    file = metrics.build_data_file(
        path,
        len(config.io.new_input(path)),
        pq.read_metadata(path),
        metrics.plan_leaf_columns(config),
        partition,
        config.spec.spec_id if spec_id is None else spec_id,
        {},
    )
    field_ids = [field.field_id for field in config.schema.fields]
    return copy_file_record(file, content=2, equality_ids=field_ids)


def read_ids(lake, **options):
    return sorted(read(lake, **options)["id"].to_pylist())


def test_a_delete_applies_to_earlier_rows_of_its_partition_or_of_all(lake):
    create(lake, SCHEMA, ("part", IdentityTransform()))
    append(lake, create_rows((1, "a", "old"), (1, "b", "old"), (2, "a", "x"), (2, "b", "x")))
    config = load_manifests(lake).config
    added = write_data_files([create_rows((1, "a", "new"))], config, UncommittedFiles())
    commit_files(lake, [*added, write_deletes(lake, {"id": [1]}, "a")])
    commit_files(lake, [write_deletes(lake, {"id": [2]}, spec_id=0)])
    expected = create_rows((1, "a", "new"), (1, "b", "old"))
    assert read(lake).sort_by("part") == expected
    assert sorted(read(lake, columns=["name"])["name"].to_pylist()) == ["new", "old"]
    assert scan(lake).to_batches().read_all().sort_by("part") == expected


def test_random_keys_with_nulls_delete_exactly_the_equal_earlier_rows(lake):
    create(lake, SCHEMA)
    choose, expected = random.Random(1).choice, []

    def choose_key():
        return choose([None, "a", "b", "c"]), choose([None, "", "x", "y"])

    for start in range(0, 120, 30):
        rows = [(row_id, *choose_key()) for row_id in range(start, start + 30)]
        append(lake, create_rows(*rows))
        parts, names = zip(*(keys := [choose_key() for _ in range(3)]), strict=True)
        commit_files(lake, [write_deletes(lake, {"part": parts, "name": names})])
        delete_by_position(lake, [start])
        expected = [row for row in expected + rows if row[1:] not in keys and row[0] != start]
        assert read_ids(lake) == [row[0] for row in expected]


def test_a_delete_on_a_dropped_column_still_applies(lake):
    append(lake, create_rows((1, "a", "x"), (2, "a", "y")))
    commit_files(lake, [write_deletes(lake, {"name": ["x"]})])
    load_table(lake).update_schema().delete_column("name").commit()
    assert read_ids(lake) == [2]


@pytest.mark.parametrize("operation", ["replace", "upsert", "compaction"])
def test_a_rewrite_never_restores_a_deleted_row(lake, operation):
    table = create(lake, SCHEMA)
    table.append(create_rows((1, "a", "x"), (2, "a", "x"), (3, "b", "x")))
    table.append(create_rows((4, "c", "x")))
    commit_files(lake, [write_deletes(lake, {"id": [1]})])
    if operation == "replace":
        replace(lake, create_rows((3, "b", "y")), keys=["b"], partition_by="part")
    elif operation == "upsert":
        upsert(lake, create_rows((3, "b", "y")), ["id"])
    else:
        lake.maintain(T)
    assert read_ids(lake) == [2, 3, 4]
    assert load_manifests(lake).find_delete_files() == []
    assert sorted(load_table(lake).scan().to_arrow()["id"].to_pylist()) == [2, 3, 4]


def test_a_dangling_delete_changes_no_row_and_is_dropped(lake):
    create(lake, SCHEMA)
    commit_files(lake, [write_deletes(lake, {"id": [1]})])
    append(lake, create_rows((1, "a", "x")))
    append(lake, create_rows((2, "b", "x")))
    assert read_ids(lake) == [1, 2]
    replace(lake, create_rows((3, "b", "y")), keys=["b"], partition_by="part")
    assert read_ids(lake) == [1, 3]
    assert load_table(lake).current_snapshot().summary["total-equality-deletes"] == "0"
