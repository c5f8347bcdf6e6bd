"""Table management on Iceberg's reference REST server."""

from pathlib import Path

import pytest

from orca_core import Lake
from orca_core.iceberg.file_io import get_local_path
from tests.core.tables.steps import T, append, load_table, upsert
from tests.support.rows import read_column


@pytest.fixture
def lake(java_rest_catalog):
    with Lake(catalog=java_rest_catalog) as lake:
        append(lake, {"k": ["a"], "v": [1]}, partition_spec=["k"])
        yield lake


def test_renamed_table_is_independent_of_its_successor_and_is_purged(lake):
    directory = Path(get_local_path(load_table(lake).location()))
    lake.rename(T, "archive.old")
    append(lake, {"v": [2]})
    assert (read_column(lake, "archive.old"), read_column(lake, T)) == ([1], [2])
    lake.drop("archive.old", purge=True)
    assert not lake.catalog.table_exists("archive.old")
    assert (list(directory.rglob("*.parquet")), read_column(lake, T)) == ([], [2])


def test_environment_writes_a_clone_and_is_dropped(lake):
    append(lake, {"k": ["b"], "v": [2], "w": [0]}, schema_update_mode="update")
    with lake.open_environment("pr-1", create=True) as environment:
        upsert(environment, {"k": ["a"], "v": [10], "w": [1]}, "k")
        append(environment, {"v": [3]}, table="new.t")
        assert (read_column(environment, T), read_column(environment, "new.t")) == ([2, 10], [3])
    assert lake.drop_environment("pr-1").datasets == (T, "new.t")
    assert (lake.list_environments(), read_column(lake, T)) == ([], [1, 2])
    assert lake.catalog.list_namespaces() == [("lake",)]
