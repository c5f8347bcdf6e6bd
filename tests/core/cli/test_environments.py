"""The `orca` command in a development environment."""

import click
import pytest

from orca_core import tables
from orca_core.cli import main
from tests.core.cli.commands import invoke_orca, load_json_output, read_ids, write_rows
from tests.support.steps import OTHER, TABLE

OPTION = "--environment pr-12"


def read_production_files(lake):
    paths = (lake.home / "warehouse" / "lake").rglob("*")
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture
def environment(lake):
    """It has changed `TABLE`, and reads production's `OTHER`."""
    write_rows(lake, TABLE, {"id": [1, 2], "plan": ["free", "free"]})
    write_rows(lake, OTHER, {"id": [1]})
    with lake.open_environment("pr-12", create=True) as opened:
        rows = {"id": [2, 3], "plan": ["paid", "free"]}
        write_rows(opened, TABLE, rows, tables.upsert, join_cols=["id"])
        yield opened


def test_every_command_accepts_an_environment():
    context = click.Context(main)
    for name in main.list_commands(context):
        parameters = main.get_command(context, name).params
        assert "ORCA_ENVIRONMENT" in [parameter.envvar for parameter in parameters], name


def test_option_and_variable_select_the_environment(environment, monkeypatch):
    assert len(load_json_output(f"show {TABLE}")) == 2
    assert len(load_json_output(f"show {TABLE} {OPTION}")) == 3
    assert "pr-21" in invoke_orca(f"show {TABLE} --environment pr-21", code=1).stderr
    monkeypatch.setenv("ORCA_ENVIRONMENT", "pr-12")
    assert load_json_output(f"describe {TABLE}")["row_count"] == 3
    assert len(load_json_output("runs")) == 1
    assert len(load_json_output(f"show {TABLE} --environment ''")) == 2


def test_diff_compares_an_environment_with_production(environment):
    write_rows(environment, "lake.new", {"id": [1, 2]})
    for dataset, expected in {TABLE: [1, 0, 1], OTHER: [0, 0, 0], "lake.new": [2, 0, 0]}.items():
        diff = load_json_output(f"diff {dataset} {OPTION} --key id")
        assert [diff[f"rows_{change}"] for change in ("added", "removed", "changed")] == expected
    assert "`pr-12`" in invoke_orca(f"diff {TABLE} {OPTION} --format markdown").stdout


def test_columns_that_each_side_added_are_not_a_rename(lake, environment):
    for target, name in (lake, "region"), (environment, "country"):
        rows = {"id": [9], "plan": ["free"], name: ["x"]}
        write_rows(target, TABLE, rows, schema_update_mode="update")
    changes = [(change.column, change.change) for change in environment.diff(TABLE).columns]
    assert changes == [("region", "removed"), ("country", "added")]


def test_no_command_in_an_environment_changes_production(lake, environment):
    files = read_production_files(lake)
    assert files
    for line in (
        f"rename {OTHER} lake.renamed",
        f"rename {TABLE} lake.renamed",
        f"drop {OTHER} --yes",
        f"drop {OTHER} --yes --purge",
    ):
        invoke_orca(f"{line} {OPTION}", code=1)
    invoke_orca(f"checkpoint {OTHER} --set page-2 {OPTION}")
    assert (environment.describe(OTHER).checkpoints, lake.describe(OTHER).checkpoints) == (
        {"": "page-2"},
        {},
    )
    invoke_orca(f"drop {OTHER} --yes --purge {OPTION}")
    invoke_orca(f"drop {TABLE} --yes {OPTION}")
    invoke_orca(f"drop {TABLE} --yes --purge {OPTION}")
    invoke_orca(f"drop {TABLE} --yes --purge {OPTION}", code=1)
    assert read_production_files(lake) == files
    assert {path for path in (lake.home / "warehouse").rglob("*") if path.is_file()} == files.keys()
    assert read_ids(environment, TABLE) == [1, 2]


def test_purge_in_production_keeps_a_clones_files_until_it_is_dropped(lake, environment):
    write_rows(environment, OTHER, {"id": [2]})
    assert lake.drop(OTHER, purge=True).retained_file_count == 1
    assert read_ids(environment, OTHER) == [1, 2]
    lake.drop_environment("pr-12")
    lake.drop(OTHER, purge=True)
    assert not (lake.home / "warehouse" / "lake" / "other").exists()


def test_environments_are_listed_and_dropped_after_a_confirmation(lake, environment):
    files = read_production_files(lake)
    invoke_orca("environments drop pr-12", code=1, answer="n\n")
    assert load_json_output("environments drop pr-12 --dry-run")["datasets"] == [TABLE]
    invoke_orca("environments drop", code=2)
    [record] = load_json_output("environments")
    assert (record["name"], record["datasets"]) == ("pr-12", [TABLE])
    invoke_orca("environments drop pr-12", answer="y\n", ORCA_ENVIRONMENT="pr-12")
    assert load_json_output(f"environments {OPTION}") == []
    assert read_production_files(lake) == files
