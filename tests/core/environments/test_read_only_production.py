"""Nothing in an environment attempts to change a production table or file."""

from contextlib import suppress

import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from orca_core import tables
from orca_core.errors import OrcaError, UnsupportedTable
from tests.core.environments.guard import reject_production_writes
from tests.core.maintenance.steps import NO_RETENTION, ZERO, T, append, history, replace, upsert
from tests.support.rows import read_column
from tests.support.steps import make_rows


def test_guard_detects_a_production_write(lake):
    append(lake, "a", 1)
    with (
        pytest.raises(AssertionError),
        reject_production_writes(lake.catalog),
        suppress(OrcaError),
    ):
        append(lake, "a", 2)
    assert read_column(lake, T) == [1]


def test_writes_undo_maintenance_and_drop_leave_production_alone(production, development, tmp_path):
    paths = {f"write.{name}.path": f"file://{tmp_path}/own/{name}" for name in ("data", "metadata")}
    for key, value in [("a", 1), ("a", 2), ("b", 3), ("c", 4)]:
        append(production, key, value, table_properties=paths)
    append(production, "a", 5, dataset="lake.unwritten")
    expected_history = history(production)
    pq.write_table(make_rows(7, key="d"), tmp_path / "external.parquet")

    with reject_production_writes(production.catalog, tmp_path / "own"):
        development.maintain(T, **NO_RETENTION)
        development.undo(replace(development, "a", 666, table_properties=paths))
        assert read_column(development, T) == [1, 2, 3, 4]
        upsert(development, b=30)
        append(development, "a", 6, dataset="new.nested.t", table_properties=paths)
        with development.run("p") as run, run.step("s", writes=[T, "new.nested.t"]) as ctx:
            tables.append_files(ctx, T, [str(tmp_path / "external.parquet")])
            with tables.transaction(ctx):
                tables.delete(ctx, T, where="k = 'c'")
                tables.append(ctx, "new.nested.t", make_rows(8))
        for dataset in (T, "new.nested.t", "lake.unwritten"):
            development.maintain(dataset, **NO_RETENTION, hold_failed=ZERO)
        assert history(development) == [[1, 2, 7, 30]]
        assert read_column(development, "new.nested.t") == [6, 8]
        assert development.drop_environment("pr-12").datasets == (T, "new.nested.t")
    assert history(production) == expected_history


def test_table_object_of_production_resolves_to_the_environments_table(production, development):
    append(production, "a", 1)
    table = production.catalog.load_table(T)
    with reject_production_writes(production.catalog):
        for value in (2, 3):
            with development.run("p") as run, run.step("s") as ctx:
                row_count = tables.read(ctx, table).num_rows
                tables.append(ctx, table, make_rows(value * 10 + row_count))
    assert (read_column(production, T), read_column(development, T)) == ([1], [1, 21, 32])


def test_table_object_of_another_catalog_is_read_and_not_written(branch, tmp_path):
    location = f"file://{tmp_path}/other"
    with SqlCatalog("other", uri=f"sqlite:///{tmp_path}/other.db", warehouse=location) as catalog:
        catalog.create_namespace("lake")
        table = catalog.create_table(T, make_rows().schema)
        table.append(make_rows(1))
        with reject_production_writes(catalog), branch.run("p") as run, run.step("s") as ctx:
            assert tables.read(ctx, table)["v"].to_pylist() == [1]
            with pytest.raises(UnsupportedTable, match=location):
                tables.append(ctx, table, make_rows(2))


def test_pyiceberg_calls_on_the_environments_catalog_leave_production_alone(lake, branch):
    append(lake, "a", 1)
    catalog = branch.catalog
    with reject_production_writes(lake.catalog):
        for call in [
            lambda: catalog.drop_table(T),
            lambda: catalog.purge_table(T),
            lambda: catalog.rename_table(T, "lake.renamed"),
            lambda: catalog.register_table("lake.copy", catalog.load_table(T).metadata_location),
            lambda: catalog.load_table(T).update_schema().rename_column("v", "w").commit(),
        ]:
            with pytest.raises(UnsupportedTable):
                call()
        catalog.load_table(T).append(make_rows(2))
        assert read_column(branch, T) == [1, 2]
        catalog.drop_table(T)
    assert read_column(branch, T) == [1]
