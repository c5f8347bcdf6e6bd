"""A lake that release 0.1.0 wrote opens whole, and its runs can be resumed and undone."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from orca_core import Lake, lineage, tables
from tests.support.rows import read_column

FORMAT_1_COMMIT = "e271561"
TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    command = ["git", "archive", FORMAT_1_COMMIT, "orca_core"]
    archive = subprocess.run(command, cwd=TEST_DIRECTORY.parent.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"The checkout lacks commit {FORMAT_1_COMMIT}")
    subprocess.run(["tar", "-x"], cwd=directory, input=archive.stdout, check=True)
    return directory


@pytest.fixture
def format_1_lake(release_directory, tmp_path, state_url):
    home = tmp_path / "lake"
    subprocess.run(
        [sys.executable, TEST_DIRECTORY / "write_format_1.py", release_directory, home, state_url],
        env={**os.environ, "PYTHONPATH": str(release_directory)},
        check=True,
    )
    with Lake(home, state=state_url) as lake:
        yield lake


def test_format_1_lake_opens_resumes_and_undoes(format_1_lake):
    lake = format_1_lake
    statuses = {run.number: run.status for run in lineage.runs(lake.state)}
    assert statuses == dict.fromkeys(range(1, 11), "finished") | {6: "undone", 9: "failed"}
    assert read_column(lake, "lake.events") == [1, 2, 3, 4]
    assert read_column(lake, "lake.days") == [10]
    assert read_column(lake, "lake.current") == [7, 8]
    recorded_input = lineage.inputs(lake, 9, "filter")["lake.events"].to_arrow()
    assert sorted(recorded_input["v"].to_pylist()) == [2, 3]

    with (
        lake.run("report", key="monday") as run,
        run.step("filter", reads=["lake.events"], writes=["lake.report"]) as ctx,
    ):
        outcome = tables.append(ctx, "lake.report", tables.read(ctx, "lake.events", where="v > 1"))
    assert (run.number, ctx.attempt, outcome.status) == (9, 2, "recognised")
    assert read_column(lake, "lake.report") == [2, 3]
    assert [stale.dataset for stale in lineage.stale(lake)] == ["lake.report"]

    # The file of run 2 has been compacted, and that of run 5 has been restored by an undo.
    for run_number in (2, 5, 8, 9):
        lake.undo(run_number)
    for dataset, expected in [
        ("lake.events", [1, 3, 4]),
        ("lake.days", []),
        ("lake.current", []),
        ("lake.report", []),
    ]:
        lake.maintain(dataset, keep=timedelta(0))
        assert read_column(lake, dataset) == expected
