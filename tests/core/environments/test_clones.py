"""A table's first write starts from a clone, whose files production's maintenance keeps."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pyarrow as pa
import pytest
from pyiceberg.exceptions import ForbiddenError
from pyiceberg.table.update import UpgradeFormatVersionUpdate
from pyiceberg.transforms import IdentityTransform

from orca_core import tables
from orca_core.errors import CannotReadChanges
from orca_core.iceberg import catalog_client
from tests.core.maintenance.steps import (
    NO_RETENTION,
    T,
    append,
    fail_attempt,
    files,
    get_table_directory,
    history,
    list_live_files,
    read,
    replace,
    upsert,
    write,
)
from tests.support.rows import find_orphan_files, read_column, read_rows
from tests.support.steps import InjectedError, make_rows

COPY = "lake.copy"


def copy_new_rows(lake, **options):
    with lake.run("copy", **options) as run, run.step("s", reads=[T], writes=[COPY]) as ctx:
        tables.append(ctx, COPY, tables.read(ctx, T, incremental=True))


def ingest_next_value(lake):
    with lake.run("ingest") as run, run.step("s", writes=[T]) as ctx:
        value = (tables.get_checkpoint(ctx, T) or 0) + 1
        tables.append(ctx, T, make_rows(value), checkpoint=value)


def patch_commits(before_commit):
    """Calls `before_commit` with the index of each single-table request to an environment."""
    commit_table, indexes = catalog_client.commit_table, iter(range(100))

    def call_commit(table, *arguments):
        if table.name()[0].startswith("orca_env_"):
            before_commit(next(indexes))
        return commit_table(table, *arguments)

    return patch.object(catalog_client, "commit_table", call_commit)


def interrupt_completion(index):
    if index == 1:
        raise InjectedError


def test_reads_follow_production_until_the_first_write(production, development):
    append(production, "a", 1)
    append(production, "b", 2)
    assert read_column(development, T) == [1, 2]
    append(production, "c", 3)
    replace(development, "b", 20)
    append(production, "d", 4)
    assert read_column(development, T) == [1, 3, 20]
    assert read_column(production, T) == [1, 2, 3, 4]
    written = [
        path for path in files(get_table_directory(development)) if path.suffix == ".parquet"
    ]
    assert len(written) == 1


@pytest.mark.parametrize("version", [1, 2])
def test_clone_keeps_field_ids_specs_and_deletes(production, development, version):
    append(production, "a", 1, table_properties={"format-version": version})
    append(production, "b", 2)
    upsert(production, b=20)
    table = production.catalog.load_table(T)
    table.update_schema().rename_column("v", "old").commit()
    table.update_schema().delete_column("old").commit()
    table.update_schema().union_by_name(pa.schema({"v": pa.int64()})).commit()
    table.update_spec().add_field("v", IdentityTransform(), "by_v").commit()
    append(production, "c", 3)
    append(development, "d", 4)
    expected = [("a", None), ("b", None), ("c", 3), ("d", 4)]
    assert [(row["k"], row["v"]) for row in read_rows(development, T)] == expected
    assert development.catalog.load_table(T).specs() == table.specs()


def test_table_without_snapshots_is_cloned(production, development):
    production.catalog.create_namespace("lake")
    production.catalog.create_table(T, make_rows().schema, properties={"owner": "sales"})
    append(development, "a", 1)
    assert development.catalog.load_table(T).properties["owner"] == "sales"
    assert (history(development), history(production)) == ([[1]], [])


def test_checkpoint_continues_from_productions(production, development):
    for lake in (production, production, development, production, production, development):
        ingest_next_value(lake)
    assert read_column(production, T) == read_column(development, T) == [1, 2, 3, 4]
    development.undo(2)
    ingest_next_value(development)
    assert read_column(development, T) == [1, 2, 3, 4]


def test_step_reads_productions_table_and_then_writes_it(production, development):
    append(production, "a", 1)
    with development.run("p") as run, run.step("s", "a", reads=[T], writes=[T]) as ctx:
        values = read(ctx)
        append(production, "a", 100)
        tables.replace(ctx, T, make_rows(*(value + 1 for value in values)))
    assert read_column(development, T) == [2]


def test_pin_on_productions_table_outlasts_its_cloning(lake, branch):
    append(lake, "a", 1)
    results = []
    for value in (2, 3):
        with fail_attempt(branch, reads=[T]) as ctx:
            results.append(read(ctx))
        append(lake, "a", value)
        append(branch, "b", value * 10)
    lake.maintain(T, **NO_RETENTION)
    with fail_attempt(branch, reads=[T]) as ctx:
        results.append(read(ctx))
    assert results == [[1], [1], [1]]


def test_incremental_consumer_continues_when_its_source_is_cloned(production, development):
    append(production, "a", 1)
    copy_new_rows(production)
    append(production, "a", 2)
    copy_new_rows(development)
    append(production, "a", 3)
    copy_new_rows(production)
    append(production, "a", 4)
    production.maintain(T, **NO_RETENTION)
    append(development, "a", 50)
    copy_new_rows(development)
    assert read_column(development, COPY) == [1, 2, 3, 4, 50]
    assert read_column(production, COPY) == [1, 2, 3]


def test_consumer_that_is_ahead_of_its_cloned_source_needs_a_full_refresh(lake, branch):
    append(lake, "a", 1)
    append(branch, "a", 20)
    append(lake, "a", 2)
    copy_new_rows(lake)
    with pytest.raises(CannotReadChanges):
        copy_new_rows(branch)
    copy_new_rows(branch, full_refresh=True)
    assert read_column(branch, COPY) == [1, 20]


def test_productions_runs_are_unrelated_to_the_environments(lake, branch):
    """Both have the number 1, and production's starts later."""
    with branch.run("p") as run, run.step("s", "a", replaces=[T]) as ctx:
        assert replace(lake, "a", 1) == run.number
        assert write(ctx, [2]).status == "made"
    assert read_column(branch, T) == [2]


def test_production_maintenance_keeps_the_clones_files_until_the_drop(production, development):
    append(production, "a", 1)
    append(development, "b", 2)
    replace(production, "a", 10)
    report = production.maintain(T, **NO_RETENTION)
    assert (history(production), history(development)) == ([[10]], [[1], [1, 2]])
    assert any("orca_env_pr_12" in note for note in report.notes)
    production.drop_environment("pr-12")
    production.maintain(T, keep=NO_RETENTION["keep"])
    assert find_orphan_files(production, T) == []


def test_production_maintenance_keeps_the_files_of_a_renamed_tables_clone(lake, branch):
    append(lake, "a", 1)
    append(branch, "b", 2)
    lake.catalog.rename_table(T, "lake.renamed")
    replace(lake, "a", 10, dataset="lake.renamed")
    lake.maintain("lake.renamed", **NO_RETENTION)
    assert read_column(branch, T) == [1, 2]


def test_production_deletes_nothing_if_it_cannot_load_a_clone(lake, branch):
    append(lake, "a", 1)
    append(branch, "b", 2)
    replace(lake, "a", 10)
    load_table = lake.catalog.load_table

    def deny_clones(identifier):
        if identifier[0].startswith("orca_env_"):
            raise ForbiddenError("access denied")
        return load_table(identifier)

    with patch.object(lake.catalog, "load_table", deny_clones):
        report = lake.maintain(T, **NO_RETENTION)
    assert report.freed.count == 0
    assert any("orca_env_pr_12" in note for note in report.notes)
    assert read_column(branch, T) == [1, 2]


@pytest.mark.parametrize(("commit_index", "expected"), [(0, [[10], [2, 10]]), (1, [[1], [1, 2]])])
def test_cloning_races_with_productions_maintenance(
    production, development, commit_index, expected
):
    append(production, "a", 1)

    def replace_and_maintain(index):
        if index == commit_index:
            replace(production, "a", 10)
            production.maintain(T, **NO_RETENTION)

    with patch_commits(replace_and_maintain):
        append(development, "b", 2)
    production.maintain(T, **NO_RETENTION)
    assert history(development) == expected


@pytest.mark.parametrize("is_recreated", [False, True])
def test_interrupted_clone_is_invisible_and_is_completed(lake, branch, is_recreated):
    append(lake, "a", 1)

    with patch_commits(interrupt_completion), pytest.raises(InjectedError):
        append(branch, "b", 2)
    if is_recreated:
        lake.catalog.drop_table(T)
    replace(lake, "a", 10)
    lake.maintain(T, **NO_RETENTION)
    assert list_live_files(branch) == list_live_files(lake)
    append(branch, "b", 2)
    assert read_column(branch, T) == [2, 10]


def test_interrupted_clone_of_a_dropped_table_is_discarded(lake, branch):
    append(lake, "a", 1)
    with patch_commits(interrupt_completion), pytest.raises(InjectedError):
        append(branch, "b", 2)
    lake.catalog.drop_table(T)
    append(branch, "b", 2)
    assert history(branch) == [[2]]


@pytest.mark.parametrize("catalog_type", ["sql", "rest"])
def test_clone_of_format_version_3_assigns_new_row_ids(lake, branch):
    for value in (1, 2, 3):
        append(lake, "a", value, table_properties={"format-version": 3})
    lake.maintain(T, **NO_RETENTION, compact=False)
    upsert(branch, b=4)
    assert branch.catalog.load_table(T).current_snapshot().first_row_id == 3
    assert sorted(branch.read(T)["v"].to_pylist()) == [1, 2, 3, 4]


def test_table_that_was_upgraded_to_format_version_3_is_cloned(lake, branch):
    append(lake, "a", 1)
    upgrade = UpgradeFormatVersionUpdate(format_version=3)
    catalog_client.commit_table(lake.catalog.load_table(T), [], [upgrade])
    append(lake, "a", 2)
    append(branch, "a", 3)
    assert sorted(branch.read(T)["v"].to_pylist()) == [1, 2, 3]


def test_concurrent_first_writes_share_one_clone(production, development):
    append(production, "a", 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda value: append(development, "a", value), range(1, 5)))
    assert read_column(development, T) == [0, 1, 2, 3, 4]


def test_transaction_is_one_request(production, development):
    datasets = [T, COPY, "lake.new"]
    for dataset in (T, COPY):
        append(production, "a", 1, dataset=dataset)
        development.catalog.clone_table(dataset)
    development.catalog.create_table("lake.new", make_rows().schema)
    with (
        patch.object(development.production_catalog, "commit_table", side_effect=InjectedError),
        development.run("p") as run,
        run.step("s", writes=datasets) as ctx,
        tables.transaction(ctx),
    ):
        for dataset in datasets:
            tables.append(ctx, dataset, make_rows(2))
    assert [read_column(development, dataset) for dataset in datasets] == [[1, 2], [1, 2], [2]]
