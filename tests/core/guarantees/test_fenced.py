"""Fenced: an attempt that has lost its run never commits over its successor."""

import pytest

from orca_core import Fenced
from orca_core.testing import Point
from tests.support.rows import find_orphan_files, get_snapshots, read_column
from tests.support.steps import (
    TABLE,
    age_heartbeats,
    append_values,
    get_attempt_outcomes,
    parametrize_writes,
    replace_values,
    run_at_failpoint,
    run_attempt,
    run_single_write,
)


def run_load_step(lake, write, value):
    with (
        lake.run("nightly", "k", code=f"v{value}") as run,
        run.step("step", "a", writes=[TABLE]) as ctx,
    ):
        return write(ctx, value)


@pytest.mark.parametrize("write", [append_values, replace_values])
@pytest.mark.parametrize("point", [Point.PLANNED, Point.FENCED])
def test_a_stopped_process_never_commits_over_its_successor(any_lake, spawn, write, point):
    run_single_write(any_lake, "before", write, 9, step="other", keys=["z"])
    zombie = spawn(any_lake, run_load_step, write, 1, until=point)
    zombie.stop(any_lake)
    age_heartbeats(any_lake, 31)
    run_load_step(any_lake, write, 2)
    with pytest.raises(Fenced, match="took the run over"):
        zombie.resume().result()
    assert (read_column(any_lake, TABLE), find_orphan_files(any_lake, TABLE)) == ([2, 9], [])
    assert get_attempt_outcomes(any_lake) == ["lost", "succeeded"]


@parametrize_writes
def test_an_attempt_that_wakes_to_its_successors_commit_is_rejected(lake, write):
    with (
        run_at_failpoint(Point.FENCED, lambda: run_single_write(lake, "run", write, 1)),
        pytest.raises(Fenced),
    ):
        run_single_write(lake, "run", write, 1)
    assert (read_column(lake, TABLE), len(get_snapshots(lake, TABLE))) == ([1], 1)


def test_a_newer_attempt_takes_the_step_over_at_once(any_lake):
    with (
        run_attempt(any_lake, "run") as old,
        run_attempt(any_lake, "run"),
        pytest.raises(Fenced, match="Attempt 2 took the step over"),
    ):
        append_values(old, 1)
    assert not any_lake.catalog.table_exists(TABLE)
    assert get_attempt_outcomes(any_lake) == ["lost", "succeeded"]


def test_a_paused_attempt_that_commits_first_is_recognised_by_its_successor(lake, spawn):
    zombie = spawn(lake, run_single_write, "run", append_values, 1, until=Point.FENCED)
    with run_at_failpoint(Point.FENCED, lambda: zombie.resume().result()):
        assert run_single_write(lake, "run", append_values, 1).status == "recognised"
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([1], [])


def test_a_paused_attempt_cannot_supersede_what_its_successor_would_recognise(lake):
    run_single_write(lake, "run", append_values, 1, code="good")
    with (
        run_at_failpoint(
            Point.FENCED, lambda: run_single_write(lake, "run", append_values, 1, code="good")
        ),
        pytest.raises(Fenced),
    ):
        run_single_write(lake, "run", append_values, 2, code="bad", on_rerun="replace")
    assert read_column(lake, TABLE) == [1]


def test_a_paused_attempt_cannot_add_a_commit_that_its_successor_did_not_make(lake):
    with run_attempt(lake, "run") as old:
        append_values(old, 1)
        with (
            run_at_failpoint(Point.FENCED, lambda: run_single_write(lake, "run", append_values, 1)),
            pytest.raises(Fenced),
        ):
            append_values(old, 2)
    assert read_column(lake, TABLE) == [1]


def test_a_step_is_rejected_once_its_run_is_marked_failed(any_lake):
    marks = []
    with run_attempt(any_lake, "run", get_cancellation_reason=lambda: "".join(marks)) as ctx:
        append_values(ctx, 1)
        marks.append("Its run was marked failed.")
        with pytest.raises(Fenced, match="marked failed"):
            append_values(ctx, 2)
    assert (read_column(any_lake, TABLE), find_orphan_files(any_lake, TABLE)) == ([1], [])
