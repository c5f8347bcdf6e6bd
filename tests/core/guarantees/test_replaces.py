"""In order, exact and whole: what a replace leaves, whoever else writes meanwhile."""

import pytest

from orca_core import tables
from orca_core.errors import UnsafeReplace
from orca_core.testing import Point
from tests.support.rows import find_orphan_files, get_snapshots, read_column
from tests.support.steps import (
    TABLE,
    ExternalEngine,
    append_values,
    crash_at_failpoint,
    make_keyed_rows,
    make_rows,
    replace_values,
    run_at_failpoint,
    run_attempt,
    run_single_write,
    upsert_values,
)


def replace_keys(ctx, **values):
    return tables.replace(ctx, TABLE, make_keyed_rows(**values), partition_by="k")


@pytest.fixture(params=["partitioned", "unpartitioned", "version 1"])
def engine(request, lake):
    """Another engine, on each kind of table. Orca creates the partitioned one."""
    if request.param == "partitioned":
        run_single_write(lake, "create", replace_values, keys=["z"])
        return ExternalEngine(lake)
    return ExternalEngine(lake).create(
        **{"format-version": "1" if request.param == "version 1" else "2"}
    )


@pytest.mark.parametrize("point", [Point.LOADED, Point.FENCED])
def test_a_stopped_writer_leaves_a_newer_runs_rows_alone(any_lake, spawn, point):
    old = spawn(any_lake, run_single_write, "old", replace_values, 1, until=point)
    old.stop(any_lake)
    run_single_write(any_lake, "new", replace_values, 2)
    outcome = old.resume().result()
    assert (outcome.status, read_column(any_lake, TABLE)) == ("skipped", [2])
    assert "A run that started later has replaced partition a" in outcome.note
    assert (len(get_snapshots(any_lake, TABLE)), find_orphan_files(any_lake, TABLE)) == (1, [])


def test_the_later_run_also_wins_when_it_commits_last(lake, engine):
    with (
        run_attempt(lake, "old") as old,
        run_at_failpoint(Point.FENCED, lambda: replace_values(old, 1)),
    ):
        run_single_write(lake, "new", replace_values, 2)
    assert read_column(lake, TABLE) == [2]


def test_a_retry_is_as_old_as_its_first_attempt_whichever_step_came_later(any_lake):
    with crash_at_failpoint(Point.LOADED):
        run_single_write(any_lake, "old", replace_values, 1)
    run_single_write(any_lake, "new", replace_values, 2, step="another job's step")
    assert run_single_write(any_lake, "old", replace_values, 1).status == "skipped"
    assert read_column(any_lake, TABLE) == [2]


def test_a_backfill_skips_only_the_partitions_that_a_later_run_replaced(lake, engine):
    with run_attempt(lake, "old", keys=["a", "b"]) as old:
        run_single_write(lake, "new", replace_values, 20, keys=["b"])
        replace_keys(old, a=1, b=2)
    summary = get_snapshots(lake, TABLE)[-1].summary
    assert (summary["orca.partitions"], summary["orca.spared"]) == ("a", "b")
    with run_attempt(lake, "old", keys=["a", "b"]) as retry:
        assert replace_keys(retry, a=1, b=2).status == "recognised"
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([1, 20], [])


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("later_rows", [[2], []])
def test_the_order_outlives_the_later_runs_snapshot(lake, engine, later_rows, compacted):
    with run_attempt(lake, "old") as old:
        run_single_write(lake, "new", replace_values, *later_rows)
        engine.append(9)
        if compacted:
            engine.compact()
        engine.expire()
        assert replace_values(old, 1).status == "skipped"
    assert read_column(lake, TABLE) == [*later_rows, 9]


def test_a_later_run_that_was_rolled_back_no_longer_wins(lake, engine):
    before = engine.append(9)
    with run_attempt(lake, "old") as old:
        run_single_write(lake, "new", replace_values, 2)
        engine.roll_back(before)
        replace_values(old, 1)
    assert read_column(lake, TABLE) == [1, 9]


def test_a_skipped_write_takes_its_commit_number(lake):
    with run_attempt(lake, "old") as old:
        run_single_write(lake, "new", replace_values, 2)
        replace_values(old, 1)
        append_values(old, 3)
    assert get_snapshots(lake, TABLE)[-1].summary["orca.commit"] == "1"


def test_what_the_same_run_has_put_in_a_partition_stays(lake, engine):
    run_single_write(lake, "old", replace_values, 0)
    with run_attempt(lake, "run") as ctx:
        replace_values(ctx, 1)
        replace_values(ctx, 2)
    run_single_write(lake, "run", replace_values, 3, step="other")
    assert read_column(lake, TABLE) == [1, 2, 3]


def test_the_remaining_rows_of_a_rewritten_file_are_not_the_runs_output(lake):
    ExternalEngine(lake).create().table.append(make_keyed_rows(a=1, b=2, c=3))
    run_single_write(lake, "run", replace_values, 10, keys=["a"])
    run_single_write(lake, "run", replace_values, 20, keys=["b"])
    assert read_column(lake, TABLE) == [3, 10, 20]


def test_a_rewrite_is_planned_again_after_a_conflict(lake):
    ExternalEngine(lake).create().table.append(make_keyed_rows(a=1, b=2, c=3))
    with run_at_failpoint(
        Point.FENCED, lambda: run_single_write(lake, "other", replace_values, 20, keys=["b"])
    ):
        run_single_write(lake, "run", replace_values, 10)
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([3, 10, 20], [])


def test_an_upsert_is_planned_again_after_a_conflict(lake):
    run_single_write(lake, "first", upsert_values, 1)
    with run_at_failpoint(
        Point.FENCED, lambda: run_single_write(lake, "other", upsert_values, 1, 2)
    ):
        run_single_write(lake, "run", upsert_values, 2, 3)
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([1, 2, 3], [])


def test_a_second_commit_adds_to_the_first_even_after_a_compaction(lake, engine):
    engine.append(0, key="a")
    with run_attempt(lake, "run") as ctx:
        replace_values(ctx, 1)
        engine.compact()
        replace_values(ctx, 2)
    with pytest.raises(UnsafeReplace, match="rewritten since"):
        run_single_write(lake, "run", replace_values, 3, step="other")
    assert read_column(lake, TABLE) == [1, 2]


def test_a_later_run_can_take_a_partition_between_two_commits(lake, engine):
    for number in (1, 2):
        with run_attempt(lake, "old", keys=["a", "b"]) as old:
            replace_keys(old, a=1, b=2)
            if number == 1:
                run_single_write(lake, "new", replace_values, 20, keys=["b"])
            second = replace_keys(old, a=3, b=4)
        assert read_column(lake, TABLE) == [1, 3, 20]
    assert second.status == "recognised"


def test_a_replace_without_a_column_refuses_rows_of_other_keys(lake):
    run_single_write(lake, "first", append_values, 1, keys=["b"])
    with (
        pytest.raises(UnsafeReplace, match="written for partition b"),
        run_attempt(lake, "run") as ctx,
    ):
        tables.replace(ctx, TABLE, make_rows(2))
    assert read_column(lake, TABLE) == [1]


def test_time_travel_never_shows_half_a_replace(lake):
    for number in range(5):
        run_single_write(lake, f"run {number}", replace_values, number, number)
    snapshots = get_snapshots(lake, TABLE)
    assert [read_column(lake, TABLE, snapshot=snapshot.snapshot_id) for snapshot in snapshots] == [
        [n, n] for n in range(5)
    ]
    keys = (
        "orca.replaced-files",
        "orca.replaced-records",
        "added-records",
        "deleted-records",
        "total-records",
    )
    assert [snapshots[-1].summary[key] for key in keys] == ["1", "2", "2", "2", "2"]
