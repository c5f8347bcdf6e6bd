"""Environments' names, their separate state, and listing and dropping them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_core import Lake, lineage, tables
from orca_core.errors import InvalidOption
from orca_core.iceberg import catalogs
from orca_core.maintenance.options import MaintenanceOptions
from orca_core.model.environment import Environment, parse_namespace, to_logical
from tests.core.maintenance.steps import T, append, files, get_table_directory, read, write
from tests.support.lakes import reopen_lake
from tests.support.rows import read_column
from tests.support.s3 import S3

REPORT = "lake.report"
NAMES = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=255)


def build_report(lake):
    with lake.run("report") as run, run.step("s", reads=[T], writes=[REPORT]) as ctx:
        tables.replace(ctx, REPORT, tables.read(ctx, T))


def get_stale_datasets(lake):
    return [stale.dataset for stale in lineage.stale(lake)]


@given(NAMES, st.sampled_from(["lake", "_lake", "a__b", "0123456789", "orca_env"]))
def test_any_name_gives_a_safe_identifier(name, namespace):
    environment = Environment.from_name(name)
    assert re.fullmatch("[a-z0-9_]{1,54}", environment.id)
    physical = environment.to_physical((namespace, "t"))
    assert parse_namespace(physical[0]) == (environment.id, namespace)
    assert to_logical(physical) == (namespace, "t")


@pytest.mark.parametrize("name", [" ", "a\nb", "x" * 256, 12])
def test_invalid_name_is_rejected(name):
    with pytest.raises(InvalidOption, match="environment"):
        Lake(environment=name)


def test_similar_branch_names_are_separate_environments(production):
    names = ["feature/a.b", "feature-a-b", "Feature/A.B", "../..", "x'; DROP--", "é" * 255]
    append(production, "a", 0)
    for value, name in enumerate(names, 1):
        with production.open_environment(name, create=True) as lake:
            assert append(lake, "a", value) == 1
            assert read_column(lake, T) == [0, value]
    listed = production.list_environments()
    assert [(info.name, info.datasets) for info in listed] == [(n, (T,)) for n in sorted(names)]


@pytest.mark.usefixtures("embedded_catalog")
def test_variable_selects_the_environment(lake, monkeypatch):
    append(lake, "a", 1)
    monkeypatch.setenv("ORCA_ENVIRONMENT", "pr-12")
    with Lake() as selected, Lake(environment="") as production:
        append(selected, "a", 2)
        assert (selected.environment, production.environment) == ("pr-12", None)
        assert (read_column(selected, T), read_column(production, T)) == ([1, 2], [1])


def test_staleness_runs_and_logs_are_separate(production, development):
    append(production, "a", 1)
    build_report(production)
    production_logs = files(production.logs)
    build_report(development)
    assert get_stale_datasets(development) == []
    append(production, "a", 2)
    assert get_stale_datasets(development) == [REPORT]
    build_report(production)
    build_report(development)
    assert append(development, "a", 3) == 3
    assert (get_stale_datasets(production), get_stale_datasets(development)) == ([], [REPORT])
    build_report(development)
    assert get_stale_datasets(development) == []
    assert len(files(development.logs)) == 4
    assert production_logs.items() <= files(production.logs).items()


def test_rebuild_and_maintenance_see_only_their_own_tables(production, development):
    append(production, "a", 1)
    append(production, "a", 1, dataset="lake.unwritten")
    append(development, "a", 2)
    append(development, "a", 2, dataset="lake.new")
    rebuilt = production.rebuild()
    assert (rebuilt.tables, rebuilt.found, rebuilt.restored) == (2, 2, 0)
    assert (development.rebuild().found, development.rebuild().restored) == (2, 0)
    maintained = [
        [report.dataset for report in lake.maintain_tables([], MaintenanceOptions())]
        for lake in (production, development)
    ]
    assert maintained == [[T, "lake.unwritten"], ["lake.new", T]]


def test_rebuilt_lineage_has_the_reads_from_before_a_cloning(lake, branch):
    append(lake, "a", 1)
    build_report(branch)
    append(branch, "a", 2)
    state = f"sqlite:///{lake.home}/new.db"
    with reopen_lake(lake, state=state, environment="pr-12") as restored:
        assert restored.rebuild().restored == 2
        assert get_stale_datasets(restored) == [REPORT]


def test_drop_deletes_tables_files_state_and_logs(production, development, tmp_path):
    append(production, "a", 1)
    with production.open_environment("other", create=True) as other:
        append(other, "a", 3)
        append(development, "a", 2)
        directory = get_table_directory(development)
        sizes = files(directory)
        expected = production.drop_environment("pr-12", dry_run=True)
        assert files(directory) == sizes
        assert production.drop_environment("pr-12") == expected
        assert (expected.files.count, expected.files.bytes) == (len(sizes), sum(sizes.values()))
        assert not directory.exists()
        assert list(tmp_path.rglob("*pr_12*")) == []
        assert [info.name for info in production.list_environments()] == ["other"]
        assert read_column(other, T) == [1, 3]
    for call in (production.drop_environment, production.open_environment):
        with pytest.raises(InvalidOption, match="pr-12"):
            call("pr-12")
    with production.open_environment("pr-12", create=True) as recreated:
        assert append(recreated, "a", 4) == 1
        assert read_column(recreated, T) == [1, 4]


def test_drop_is_refused_while_a_run_is_active(lake, branch):
    with branch.run("p") as run, run.step("s", "a", writes=[T]) as ctx:
        write(ctx, [1])
        with pytest.raises(InvalidOption, match="pr-12"):
            lake.drop_environment("pr-12")
    assert read_column(branch, T) == [1]


def test_namespace_location_is_used_without_a_warehouse(tmp_path):
    catalog = catalogs.named("test", {"uri": f"sqlite:///{tmp_path}/catalog.db"})
    catalog.create_namespace("lake", {"location": f"file://{tmp_path}/root/lake"})
    with Lake(catalog=catalog) as lake, Lake(catalog=catalog, environment="pr-12") as branch:
        append(lake, "a", 1)
        append(branch, "a", 2)
        assert get_table_directory(branch).parent.parent == tmp_path / "root"
        lake.drop_environment("pr-12")
        assert [path.name for path in (tmp_path / "root").iterdir()] == ["lake"]


def test_environment_on_an_object_store(tmp_path):
    with S3() as s3:
        properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", **s3.create_warehouse()}
        catalog = catalogs.named("test", properties)
        with Lake(catalog=catalog) as lake, Lake(catalog=catalog, environment="pr-12") as branch:
            append(lake, "a", 1)
            append(branch, "a", 2)
            with branch.run("p") as run, run.step("s", reads=[T]) as ctx:
                assert read(ctx) == [1, 2]
            table = branch.catalog.load_table(T)
            lake.drop_environment("pr-12")
            assert not table.io.new_input(table.metadata_location).exists()
            assert read_column(lake, T) == [1]
