"""No loss: a rerun's rows are compared, and acknowledged rows are never removed on a guess."""

import itertools
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orca_core import Fenced, tables, testing
from orca_core.errors import CannotUndo, InvalidOption, RerunMismatch
from orca_core.testing import Point
from tests.support.lakes import reopen_lake
from tests.support.rows import find_orphan_files, get_snapshots, read_column, read_rows
from tests.support.steps import (
    OTHER,
    TABLE,
    ExternalEngine,
    InjectedError,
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

RERUNS = {"retry": {"run": "run"}, "re-execution": {"run": "again", "run_group": "run"}}
parametrize_reruns = pytest.mark.parametrize("rerun", RERUNS.values(), ids=RERUNS)
_clock = itertools.count()


def add_load_time(rows):
    return rows.append_column("loaded_at", pa.repeat(next(_clock), rows.num_rows))


def append_with_load_time(ctx, *values, to=TABLE):
    return tables.append(ctx, to, add_load_time(make_rows(*values)))


def fail_after_writes(lake, *batches, write=append_values, run="run", **options):
    """Acknowledges each batch, and then fails the attempt."""
    with pytest.raises(InjectedError), run_attempt(lake, run, **options) as ctx:  # noqa: PT012
        for batch in batches:
            write(ctx, *batch)
        raise InjectedError


@pytest.fixture(params=["frame", "stream", "file", "worker files"])
def append_rows(request, tmp_path):
    def append_in_form(ctx, rows):
        match request.param:
            case "frame":
                return tables.append(ctx, TABLE, rows)
            case "stream":
                return tables.append(ctx, TABLE, rows.to_reader(max_chunksize=2))
            case "file":
                pq.write_table(rows, tmp_path / "export.parquet")
                return tables.append_files(ctx, TABLE, tmp_path / "export.parquet")
        return tables.append_files(ctx, TABLE, tables.write_files(tables.target(ctx, TABLE), rows))

    return append_in_form


@pytest.mark.parametrize(
    ("point", "values", "status", "expected"),
    [
        (Point.COMMITTED, [2, 1, 2], "recognised", [1, 2, 2]),
        (Point.COMMITTED, [1, 2, 2, 3], "made", [1, 2, 2, 3]),
        (Point.COMMITTED, [7], "made", [7]),
        (Point.RECORDED, [2, 1, 2], "recognised", [1, 2, 2]),
        (Point.RECORDED, [1, 2, 2, 3], "made", [1, 2, 2, 3]),
        (Point.RECORDED, [1, 2, 3, 4], "mismatch", [1, 2, 2]),
        (Point.RECORDED, [1, 1, 2], "mismatch", [1, 2, 2]),
        (Point.RECORDED, [], "mismatch", [1, 2, 2]),
    ],
    ids=str,
)
@parametrize_reruns
def test_the_decision_table_holds_for_every_form_of_input(
    lake, append_rows, rerun, point, values, status, expected
):
    with crash_at_failpoint(point), run_attempt(lake, "run") as ctx:
        append_rows(ctx, make_rows(1, 2, 2))
    try:
        with run_attempt(lake, **rerun) as ctx:
            actual_status = append_rows(ctx, make_rows(*values)).status
    except RerunMismatch:
        actual_status = "mismatch"
    assert (actual_status, read_column(lake, TABLE)) == (status, expected)


@parametrize_reruns
def test_unacknowledged_rows_with_a_load_time_are_superseded(any_lake, rerun):
    with crash_at_failpoint(Point.COMMITTED):
        run_single_write(any_lake, "run", append_with_load_time, 1, 2, 3)
    with run_attempt(any_lake, **rerun) as ctx:
        append_with_load_time(ctx, 1, 2, 3, 4, 5)
    assert read_column(any_lake, TABLE) == [1, 2, 3, 4, 5]


def test_a_mismatch_names_the_counts_the_columns_and_the_choices(lake):
    snapshot_id = run_single_write(lake, "run", append_with_load_time, 1, 2).snapshot_id
    with pytest.raises(RerunMismatch) as raised:
        run_single_write(lake, "run", append_with_load_time, 1, 2, 3)
    expected = ["3 rows", "2 different", str(snapshot_id), "columns: loaded_at)", TABLE]
    expected += ["on_rerun", '"append"', '"replace"', '"skip"']
    assert [value for value in expected if value not in str(raised.value)] == []
    assert not raised.value.retryable
    assert (len(get_snapshots(lake, TABLE)), find_orphan_files(lake, TABLE)) == (1, [])


@pytest.mark.parametrize(
    ("on_rerun", "expected"), [("append", [1, 2, 3]), ("replace", [3]), ("SKIP", [1, 2])]
)
@parametrize_reruns
def test_on_rerun_decides_a_retry_that_continues_in_mid_source(lake, rerun, on_rerun, expected):
    fail_after_writes(lake, [1], [2])
    with pytest.raises(RerunMismatch), run_attempt(lake, **rerun) as ctx:
        append_values(ctx, 3)
    with run_attempt(lake, **rerun) as ctx:
        tables.append(ctx, TABLE, make_rows(3), on_rerun=on_rerun)
    assert read_column(lake, TABLE) == expected


def test_a_redelivered_page_is_recognised_under_any_commit_number(lake):
    with crash_at_failpoint(Point.COMMITTED), run_attempt(lake, "run") as ctx:
        append_values(ctx, 1)
    fail_after_writes(lake, [1], [2])
    with run_attempt(lake, "run", on_rerun="append") as ctx:
        assert [append_values(ctx, page).status for page in (2, 3)] == ["recognised", "made"]
    assert read_column(lake, TABLE) == [1, 2, 3]


def test_an_invalid_on_rerun_is_rejected_before_anything_is_written(lake):
    with pytest.raises(InvalidOption, match=r"on_rerun.*'apend'"), run_attempt(lake, "run") as ctx:
        tables.append(ctx, TABLE, make_rows(1), on_rerun="apend")
    assert not lake.catalog.table_exists(TABLE)


def test_a_commit_that_took_over_acknowledged_rows_is_acknowledged(any_lake):
    fail_after_writes(any_lake, [1])
    with crash_at_failpoint(Point.COMMITTED):
        run_single_write(any_lake, "run", append_values, 1, 2)
    with pytest.raises(RerunMismatch):
        run_single_write(any_lake, "run", append_values, 2)
    assert read_column(any_lake, TABLE) == [1, 2]


def test_a_missing_record_does_not_prove_that_a_commit_is_unacknowledged(lake):
    with crash_at_failpoint(Point.COMMITTED):
        run_single_write(lake, "run", append_values, 1)
    with reopen_lake(lake, state=f"sqlite:///{lake.home}/new.db") as lake_without_state:
        for _ in range(2):
            with pytest.raises(RerunMismatch):
                run_single_write(lake_without_state, "run", append_values, 2)
            lake_without_state.rebuild()
    assert read_column(lake, TABLE) == [1]


@parametrize_reruns
def test_a_write_call_never_returns_once_its_commit_is_superseded(any_lake, rerun):
    def supersede_commit():
        with run_attempt(any_lake, **rerun) as ctx:
            append_values(ctx, 2)

    with run_at_failpoint(Point.COMMITTED, supersede_commit), pytest.raises(Fenced):
        run_single_write(any_lake, "run", append_values, 1)
    assert read_column(any_lake, TABLE) == [2]


def test_a_commit_that_is_acknowledged_during_the_rerun_stays(lake, spawn):
    paused = spawn(lake, run_single_write, "run", append_values, 1, until=Point.COMMITTED)
    with (
        run_at_failpoint(Point.PLANNED, lambda: paused.resume().result()),
        pytest.raises(RerunMismatch),
    ):
        run_single_write(lake, "again", append_values, 2, run_group="run")
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([1], [])


def test_only_unacknowledged_appends_go_if_a_retry_does_not_repeat_them(lake):
    with pytest.raises(InjectedError), run_attempt(lake, "run") as ctx:  # noqa: PT012
        append_values(ctx, 1)
        append_values(ctx, 2)
        with crash_at_failpoint(Point.COMMITTED):
            append_values(ctx, 3)
        raise InjectedError
    run_single_write(lake, "run", append_values, 1)
    assert read_column(lake, TABLE) == [1, 2]


@pytest.mark.parametrize(("on_rerun", "expected"), [(None, [1, 5, 9]), ("replace", [9])])
@pytest.mark.parametrize("write", [append_values, upsert_values])
def test_on_rerun_replace_reverts_commits_in_any_table(lake, write, on_rerun, expected):
    run_single_write(lake, "before", append_values, 9, to=OTHER)
    with run_attempt(lake, "run") as ctx:
        write(ctx, 1, 5, to=OTHER)
    with run_attempt(lake, "run") as ctx:
        tables.append(ctx, TABLE, make_rows(2), on_rerun=on_rerun)
    assert read_column(lake, OTHER) == expected


def test_on_rerun_replace_reverts_every_prior_upsert_in_one_snapshot(lake):
    def upsert_keys(run, on_rerun=None, **values):
        with run_attempt(lake, run) as ctx:
            tables.upsert(ctx, TABLE, make_keyed_rows(**values), "k", on_rerun=on_rerun)
        return {row["k"]: row["v"] for row in read_rows(lake, TABLE)}

    upsert_keys("before", a=0, b=0, c=0)
    assert upsert_keys("run", a=1, x=1) == {"a": 1, "b": 0, "c": 0, "x": 1}
    assert upsert_keys("run", b=2) == {"a": 1, "b": 2, "c": 0, "x": 1}
    assert upsert_keys("run", "replace", c=3) == {"a": 0, "b": 0, "c": 3}
    assert upsert_keys("run", "replace", y=4) == {"a": 0, "b": 0, "c": 0, "y": 4}
    assert len(get_snapshots(lake, TABLE)) == 5


def test_upserts_that_a_retry_reorders_are_applied_in_the_new_order(lake):
    for values in ([1, 2], [2, 1], [2, 1], [1, 2]):
        with run_attempt(lake, "run") as ctx:
            for value in values:
                tables.upsert(ctx, TABLE, make_rows(value), "k")
        assert read_column(lake, TABLE) == values[-1:]


def test_a_retry_that_replaces_other_partitions_keeps_the_earlier_ones(lake):
    ExternalEngine(lake).create().table.update_spec().add_identity("k").commit()
    for key, value in [("a", 1), ("b", 2)]:
        with run_attempt(lake, "run", keys=[]) as ctx:
            tables.replace(ctx, TABLE, make_rows(value, key=key))
    assert read_column(lake, TABLE) == [1, 2]


def test_a_replace_with_other_rows_is_applied_whatever_the_code_version(lake):
    for value in (1, 2):
        run_single_write(lake, "run", replace_values, value)
    assert read_column(lake, TABLE) == [2]


def test_two_tables_come_from_one_attempt_when_the_source_grows(any_lake):
    for values in ([1, 2], [1, 2, 3]):
        with (
            suppress(testing.InjectedCrash),
            testing.crash_after_commit(OTHER),
            run_attempt(any_lake, "run") as ctx,
        ):
            append_values(ctx, *values)
            append_values(ctx, *values, to=OTHER)
    assert read_column(any_lake, TABLE) == read_column(any_lake, OTHER) == [1, 2, 3]


def test_a_frame_that_is_mutated_gives_each_batch_once(lake):
    for _ in range(2):
        with (
            suppress(testing.InjectedCrash),
            testing.crash_after_commit(),
            run_attempt(lake, "run") as ctx,
        ):
            frame = pd.DataFrame({"v": [1, 2]})
            tables.append(ctx, TABLE, frame)
            frame.iloc[:, 0] = [3, 4]
            tables.append(ctx, TABLE, frame)
    assert read_column(lake, TABLE) == [1, 2, 3, 4]


@pytest.mark.parametrize("values", [[1, 2], [1, 2, 3]], ids=str)
@pytest.mark.parametrize("point", [Point.COMMITTED, Point.RECORDED])
def test_a_new_run_after_a_failure_does_not_double_its_rows(any_lake, point, values):
    with crash_at_failpoint(point):
        run_single_write(any_lake, "failed", append_values, 1, 2)
    run_single_write(any_lake, "new", append_values, *values)
    assert read_column(any_lake, TABLE) == values
    run_single_write(any_lake, "failed", append_values, 1, 2)
    assert read_column(any_lake, TABLE) == values
    run_single_write(any_lake, "next", append_values, 1, 2)
    assert read_column(any_lake, TABLE) == sorted([1, 2, *values])


@pytest.mark.parametrize("on_rerun", [None, "skip", "replace"])
def test_a_new_run_with_other_rows_reports_the_failed_runs_rows(lake, on_rerun):
    fail_after_writes(lake, [1])
    outcome = run_single_write(lake, "new", append_values, 2, on_rerun=on_rerun)
    assert "`orca undo 1`" in outcome.note
    assert run_single_write(lake, "next", append_values, 1).note == ""
    assert read_column(lake, TABLE) == [1, 1, 2]
    lake.undo(1)
    assert read_column(lake, TABLE) == [1, 2]


def test_undoing_a_failed_run_keeps_the_rows_that_a_new_run_took_over(lake):
    fail_after_writes(lake, [1])
    assert run_single_write(lake, "new", append_values, 1).status == "recognised"
    with pytest.raises(CannotUndo):
        lake.undo(1)
    assert read_column(lake, TABLE) == [1]


@pytest.mark.parametrize("other", [{"step": "other"}, {"keys": ["b"]}], ids=str)
def test_a_failed_run_of_another_step_or_key_is_unrelated(lake, other):
    with crash_at_failpoint(Point.COMMITTED), run_attempt(lake, "failed", **other) as ctx:
        tables.append(ctx, TABLE, make_rows(1))
    run_single_write(lake, "new", append_values, 1)
    assert read_column(lake, TABLE) == [1, 1]


def test_a_running_step_is_not_taken_for_a_failed_one(any_lake):
    with run_attempt(any_lake, "first") as ctx:
        append_values(ctx, 1)
        run_single_write(any_lake, "second", append_values, 1)
    assert read_column(any_lake, TABLE) == [1, 1]


def load_new_run(lake):
    with lake.run("nightly") as run, run.step("step", writes=[TABLE]) as ctx:
        return append_values(ctx, 1)


def test_a_new_run_waits_to_learn_whether_a_silent_writer_was_killed(lake, spawn):
    spawn(lake, load_new_run, until=Point.COMMITTED, stale_after=2).kill()
    assert load_new_run(lake).status == "recognised"
    assert read_column(lake, TABLE) == [1]


def test_an_older_run_never_drops_rows_that_its_re_execution_lacks(lake):
    fail_after_writes(lake, [1])
    run_single_write(lake, "again", append_values, 1, 2, run_group="run")
    with pytest.raises(RerunMismatch):
        run_single_write(lake, "run", append_values, 3)
    assert read_column(lake, TABLE) == [1, 2]


@pytest.mark.parametrize("values", [[1, 2], [1, 2, 3]], ids=str)
def test_resuming_the_older_of_two_failed_runs_does_not_double_rows(lake, values):
    with crash_at_failpoint(Point.LOADED):
        run_single_write(lake, "older", append_values, 1)
    with crash_at_failpoint(Point.COMMITTED):
        run_single_write(lake, "newer", append_values, 1, 2)
    for run in ("older", "newer"):
        run_single_write(lake, run, append_values, *values)
        assert read_column(lake, TABLE) == values


def test_a_taken_over_attempt_that_succeeds_does_not_complete_its_failed_successor(lake):
    with run_attempt(lake, "run") as ctx:
        append_values(ctx, 1)
        fail_after_writes(lake, [1, 2])
    run_single_write(lake, "new", append_values, 1, 2, 3)
    assert read_column(lake, TABLE) == [1, 2, 3]
