"""Catalogs that refuse stage-create."""

import pickle

import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import (
    CheckFailed,
    InvalidOption,
    NoSuchDataset,
    RowsOutsidePartition,
    UnsupportedTable,
)
from orca_core.iceberg.pending_tables import PENDING_PROPERTY
from orca_core.orchestrator import OrchestratorHooks
from orca_core.testing import Point
from tests.core.tables.steps import T, append, load_table, read, replace, step
from tests.support.rows import read_column, read_rows
from tests.support.steps import TABLE, append_values, read_values, run_at_failpoint, run_attempt

ROWS = pa.table({"k": ["a", "b"], "v": [1, 2]})


class NegativeValueCheck(OrchestratorHooks):
    def get_validator(self, datasets):
        def validate_rows(ctx):
            if min(read_values(ctx, TABLE)) < 0:
                raise CheckFailed("negative")

        return validate_rows


@pytest.fixture
def lake(open_service):
    return open_service("s3tables")[0]


def test_new_table_has_the_layout_and_properties_of_its_write(lake):
    options = {"sort_order": ["v"], "table_properties": {"owner": "sales"}}
    replace(lake, ROWS, keys=["a", "b"], partition_by="k", **options)
    table = load_table(lake)
    assert (len(table.schemas()), len(table.snapshots())) == (1, 1)
    assert [field.name for field in table.spec().fields] == ["part_k"]
    assert [field.source_id for field in table.sort_order().fields] == [2]
    assert table.properties["owner"] == "sales"
    assert PENDING_PROPERTY not in table.properties
    assert read_column(lake, T) == [1, 2]


def test_failed_first_write_leaves_no_rows_and_does_not_constrain_the_next(lake):
    with pytest.raises(RowsOutsidePartition):
        replace(lake, ROWS, keys=["a"], partition_by="k", table_properties={"owner": "sales"})
    assert read_rows(lake, T) == []
    with pytest.raises(NoSuchDataset), step(lake, reads=[T]) as ctx:
        tables.read(ctx, T)
    other_rows = pa.table({"v": ["text"], "w": [0.5]})
    append(lake, other_rows)
    assert read(lake) == other_rows
    assert read_rows(lake, T) == other_rows.to_pylist()
    assert load_table(lake).spec().is_unpartitioned()
    assert "owner" not in load_table(lake).properties


def test_first_write_is_committed_only_if_its_check_passes(lake):
    with pytest.raises(CheckFailed), run_attempt(lake, "bad", hooks=NegativeValueCheck()) as ctx:
        append_values(ctx, -1)
    assert read_rows(lake, TABLE) == []
    with run_attempt(lake, "good", hooks=NegativeValueCheck()) as ctx:
        append_values(ctx, 1)
    assert read_column(lake, TABLE) == [1]


def test_transaction_creates_a_table_with_several_writes(lake):
    with step(lake) as ctx, tables.transaction(ctx):
        tables.append(ctx, T, ROWS)
        tables.upsert(ctx, T, pa.table({"k": ["a"], "v": [3]}), "k")
        assert tables.read(ctx, T).num_rows == 2
    assert read_column(lake, T) == [2, 3]
    assert len(load_table(lake).snapshots()) == 1


def test_workers_create_a_table_with_only_their_columns(lake):
    with step(lake, ["a", "b"]) as ctx:
        target = pickle.loads(pickle.dumps(tables.target(ctx, T, partition_by="k")))
        tables.append_files(ctx, T, tables.write_files(target, ROWS))
    assert sorted(read_rows(lake, T), key=str) == ROWS.to_pylist()
    assert [field.name for field in load_table(lake).spec().fields] == ["part_k"]


def test_concurrent_creators_keep_their_columns_apart(lake):
    with run_at_failpoint(Point.FENCED, lambda: append(lake, {"b": [20], "a": [10]})):
        append(lake, {"a": [1], "b": [2]})
    assert sorted((row["a"], row["b"]) for row in read_rows(lake, T)) == [(1, 2), (10, 20)]


def test_table_is_dropped_only_with_purge(lake):
    append(lake, ROWS)
    with pytest.raises(InvalidOption, match="purge"):
        lake.drop(T)
    assert read(lake) == ROWS
    lake.drop(T, purge=True)
    assert not lake.catalog.table_exists(T)


def test_environment_creates_its_own_tables_but_clones_none(lake):
    append(lake, ROWS)
    with lake.open_environment("test", create=True) as environment:
        append(environment, ROWS, table="lake.own")
        assert read(environment, table="lake.own") == ROWS
        with pytest.raises(UnsupportedTable, match="stage-create"):
            append(environment, ROWS)
    assert (read(lake), lake.catalog.table_exists("lake.own")) == (ROWS, False)


def test_namespace_without_a_location_is_named(open_service):
    lake, _ = open_service("glue-rest")
    lake.catalog.create_namespace("bare")
    with pytest.raises(InvalidOption, match=r"bare.*location"):
        append(lake, ROWS, table="bare.t")
