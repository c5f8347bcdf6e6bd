"""Position deletes, as Orca and other engines read them."""

import random

import pyarrow as pa
from pyiceberg.manifest import ManifestContent
from pyiceberg.transforms import IdentityTransform

from tests.core.tables.snapshots import commit_files, delete_by_position, load_manifests
from tests.core.tables.steps import append, create, load_table, read
from tests.support.duckdb import query_iceberg


def create_rows(ids):
    return pa.table({"id": ids, "part": [value % 3 for value in ids]})


def assert_ids(lake, expected):
    table = load_table(lake)
    for rows in (read(lake), table.scan().to_arrow(), query_iceberg(table)):
        assert sorted(rows["id"].to_pylist()) == sorted(expected)


def test_repeated_deletes_leave_one_delete_file_per_data_file_across_specs(lake):
    table = create(lake, create_rows([0]).schema)
    append(lake, create_rows(range(60)))
    table.refresh().update_spec().add_field("part", IdentityTransform()).commit()
    append(lake, create_rows(range(60, 120)))
    ids = random.Random(0).sample(range(120), 120)
    for start in range(0, 60, 5):
        delete_by_position(lake, ids[start : start + 5])
    assert_ids(lake, ids[60:])
    manifests = load_manifests(lake)
    for live_file in manifests.find_files():
        (delete_file,) = live_file.deletes
        assert delete_file.spec_id == live_file.file.spec_id
        assert delete_file.partition == live_file.file.partition
    summary = load_table(lake).current_snapshot().summary
    assert (summary["total-delete-files"], summary["total-position-deletes"]) == ("4", "60")


def test_removing_a_data_file_removes_its_delete_file(lake):
    create(lake, create_rows([0]).schema, ("part", IdentityTransform()))
    append(lake, create_rows(range(9)))
    delete_by_position(lake, [0, 1])
    parent = load_manifests(lake)
    removed = [file.file for file in parent.find_files() if file.file.partition[0] == 0]
    commit_files(lake, removed=removed, parent=parent)
    assert_ids(lake, [2, 4, 5, 7, 8])
    assert [file.partition[0] for file in load_manifests(lake).find_delete_files()] == [1]
    assert load_table(lake).current_snapshot().summary["total-delete-files"] == "1"


def test_small_delete_manifests_are_merged(lake):
    create(lake, create_rows([0]).schema, ("id", IdentityTransform()))
    append(lake, create_rows(range(14)))
    for value in range(12):
        delete_by_position(lake, [value])
    assert_ids(lake, [12, 13])
    contents = [manifest.content for manifest in load_manifests(lake).manifests]
    assert contents.count(ManifestContent.DELETES) < 9
