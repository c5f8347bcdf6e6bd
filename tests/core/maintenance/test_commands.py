import json

import pytest
from click.testing import CliRunner

from orca_core.cli import main
from tests.core.maintenance.steps import (
    T,
    build_frame,
    history,
    replace,
    run_orchestrated_step,
    write,
)
from tests.support.rows import read_column

RUN_ID = "0b7e52c4-33a1-4a7e-9d54-1f0c2f3f8a10"


def orca(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


@pytest.fixture
def bad_run(lake):
    replace(lake, "a", 1, 2)
    with run_orchestrated_step(lake, RUN_ID, replaces=[T]) as ctx:
        write(ctx, [666])


def test_maintain_says_what_it_would_free_and_then_frees_it(lake, bad_run):
    assert "Would free 3 files" in orca("maintain", T, "--keep", "0.001s", "--dry-run").output
    assert orca("maintain", T, "--keep", "1.5h").exit_code == 0
    assert len(history(lake)) == 2
    assert "Freed 3 files" in orca("maintain", T, "--keep", "0.001s").output
    assert history(lake) == [[666]]


def test_maintain_shows_progress_on_a_terminal_only(bad_run):
    assert orca("maintain").stderr == ""
    assert "Reading kept snapshots" in orca("maintain", env={"TTY_COMPATIBLE": "1"}).stderr


def test_maintain_takes_only_orcas_tables_by_default(lake, bad_run):
    lake.catalog.create_table("lake.theirs", build_frame("a", []).schema)
    reports = json.loads(orca("maintain", "--keep", "0.001s", "--format", "json").stdout)
    assert [(report["dataset"], report["snapshots_expired"]) for report in reports] == [(T, 1)]


def test_maintain_goes_on_past_a_table_that_fails(lake, bad_run):
    result = orca("maintain", "lake.tt", T, "--keep", "0")
    assert (result.exit_code, history(lake)) == (1, [[666]])
    assert "no table lake.tt" in result.stderr


@pytest.mark.parametrize("age", ["30", "-1d", "1 month", "d"])
def test_an_age_needs_a_unit(bad_run, age):
    result = orca("maintain", "--keep", age)
    assert (result.exit_code, "such as 30d" in result.stderr) == (2, True)


@pytest.mark.parametrize("run", ["2", RUN_ID, RUN_ID[:8]])
def test_undo_shows_its_plan_and_asks_first(lake, bad_run, run):
    declined = orca("undo", run, input="n\n")
    assert ["lake.t", "partition", "a", "1", "1", "2"] in map(
        str.split, declined.stdout.split("\n")
    )
    assert orca("undo", run, "--dry-run", "--yes").exit_code == 0
    assert (declined.exit_code, read_column(lake, T)) == (1, [666])
    assert "Undone in lake.t" in orca("undo", run, input="y\n").stdout
    assert read_column(lake, T) == [1, 2]
    assert "None of its commits is left" in orca("undo", run).stdout


def test_undo_rejects_by_name(bad_run):
    result = orca("undo", "1", "--yes")
    assert (result.exit_code, "partition a of lake.t, run 2" in result.stderr) == (1, True)
