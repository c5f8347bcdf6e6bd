"""Once: however a step is retried or killed, the table holds its output exactly once."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tenacity

from orca_core import RunBusy, lineage, tables, testing
from orca_core.errors import CommitUnknown
from orca_core.testing import InjectedCrash, Point
from tests.support.lakes import reopen_lake
from tests.support.rows import find_orphan_files, get_snapshots, read_column
from tests.support.steps import (
    OTHER,
    TABLE,
    ExternalEngine,
    age_heartbeats,
    append_values,
    crash_at_failpoint,
    get_attempt_outcomes,
    make_rows,
    parametrize_writes,
    replace_values,
    run_attempt,
    run_single_write,
)

POINTS_AFTER_COMMIT = (Point.COMMITTED, Point.RECORDED)


def run_load_step(lake):
    with lake.run("nightly", "k") as run, run.step("step", "a", writes=[TABLE]) as ctx:
        return append_values(ctx, 1, 2)


@parametrize_writes
@pytest.mark.parametrize("point", Point)
def test_a_retry_after_an_error_at_any_point_leaves_the_rows_once(lake, write, point):
    run_single_write(lake, "before", write, 9, keys=["z"])
    with crash_at_failpoint(point):
        run_single_write(lake, "run", write, 1, 2)
    outcome = run_single_write(lake, "run", write, 1, 2)
    assert outcome.status == ("recognised" if point in POINTS_AFTER_COMMIT else "made")
    assert (read_column(lake, TABLE), len(get_snapshots(lake, TABLE))) == ([1, 2, 9], 2)
    assert find_orphan_files(lake, TABLE) == []


@pytest.mark.parametrize("point", Point)
def test_a_retry_after_a_kill_at_any_point_leaves_the_rows_once(any_lake, spawn, point):
    spawn(any_lake, run_load_step, until=point).kill()
    with pytest.raises(RunBusy):
        run_load_step(any_lake)
    age_heartbeats(any_lake, 31)
    outcome = run_load_step(any_lake)
    assert (read_column(any_lake, TABLE), len(get_snapshots(any_lake, TABLE))) == ([1, 2], 1)
    assert get_attempt_outcomes(any_lake) == ["lost", "succeeded"]
    [made] = lineage.back(any_lake.state, lineage.SnapshotRef(TABLE, outcome.snapshot_id))
    assert made.attempt == (1 if point in POINTS_AFTER_COMMIT else 2)


def test_a_recognised_commit_writes_no_data_and_says_so_once(lake, capsys):
    def two_commits():
        with run_attempt(lake, "run") as ctx:
            append_values(ctx, 1)
            if ctx.attempt > 1:
                append_values(ctx, 2)

    two_commits()
    seen = []
    with testing.watch(lambda point, *_: seen.append(point)):
        two_commits()
    assert seen.count(Point.WRITTEN) == 1
    assert capsys.readouterr().out.count("an earlier attempt had committed") == 1
    assert read_column(lake, TABLE) == [1, 2]


def test_an_empty_write_commits_so_that_numbers_line_up(lake):
    for _ in range(2):
        with run_attempt(lake, "run") as ctx:
            append_values(ctx)
            append_values(ctx, 1)
    summaries = [snapshot.summary for snapshot in get_snapshots(lake, TABLE)]
    assert [(summary["orca.commit"], summary["total-records"]) for summary in summaries] == [
        ("0", "0"),
        ("1", "1"),
    ]


@pytest.mark.parametrize("write", [append_values, replace_values])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], [2, 1]),
        ([1, 2], [2, 1]),
        ([1, 2, 3], [1, 3, 2]),
        ([1, 2], [1, 2, 3]),
        ([1, 2, 3], [1]),
        ([1, 1], [1, 1]),
    ],
    ids=str,
)
def test_a_retry_that_makes_other_commits_leaves_exactly_its_own(lake, write, first, second):
    for batches in (first, second, second):
        with run_attempt(lake, "run", on_rerun="replace") as ctx:
            for value in batches:
                write(ctx, value)
        assert read_column(lake, TABLE) == sorted(batches)


def test_a_streamed_output_is_compared_before_it_is_recognised(lake):
    for batches in ([1], [2, 1]):
        with run_attempt(lake, "run", on_rerun="replace") as ctx:
            for value in batches:
                tables.append(ctx, TABLE, make_rows(value).to_reader())
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([1, 2], [])


def test_the_threads_of_a_step_commit_once_each_in_any_order(lake):
    for values in (range(5), reversed(range(5))):
        with run_attempt(lake, "run") as ctx, ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda value, ctx=ctx: append_values(ctx, value), values))
    assert read_column(lake, TABLE) == [0, 1, 2, 3, 4]


def test_a_step_that_carries_on_after_a_failed_write_loses_no_other_rows(lake):
    with run_attempt(lake, "run") as ctx:
        with crash_at_failpoint(Point.COMMITTED):
            append_values(ctx, 1)
        append_values(ctx, 2)
    assert read_column(lake, TABLE) == [2]


class FaultyCatalogProxy:
    """Delays or repeats the next commit requests, or drops their responses."""

    def __init__(self, lake, monkeypatch, *request_outcomes):
        self._request_outcomes, self._commit, self._delayed_requests = (
            list(request_outcomes),
            lake.catalog.commit_table,
            [],
        )
        monkeypatch.setattr(lake.catalog, "commit_table", self._send_request)

    def _send_request(self, *request):
        match self._request_outcomes.pop(0) if self._request_outcomes else "delivered":
            case "delivered":
                return self._commit(*request)
            case "sent twice":
                self._commit(*request)
                return self._commit(*request)
            case "reply lost":
                self._commit(*request)
            case "delayed":
                self._delayed_requests.append(request)
        raise TimeoutError("no reply")

    def deliver_delayed_request(self):
        self._commit(*self._delayed_requests.pop(0))


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("request_outcome", ["reply lost", "delayed", "sent twice"])
def test_a_lost_request_or_reply_leaves_one_snapshot(lake, monkeypatch, request_outcome, exists):
    if exists:
        ExternalEngine(lake).create()
    FaultyCatalogProxy(lake, monkeypatch, request_outcome)
    assert run_single_write(lake, "run", append_values, 1).status == "made"
    assert (read_column(lake, TABLE), len(get_snapshots(lake, TABLE))) == ([1], 1)


@parametrize_writes
@pytest.mark.parametrize("exists", [True, False])
def test_a_request_that_commits_after_the_reload_is_not_doubled(lake, monkeypatch, write, exists):
    if exists:
        ExternalEngine(lake).create()
    proxy, fenced = FaultyCatalogProxy(lake, monkeypatch, "delayed"), []

    def deliver_at_the_second_try(point, *_):
        fenced.append(point == Point.FENCED)
        if fenced[-1] and sum(fenced) == 2:
            proxy.deliver_delayed_request()

    with testing.watch(deliver_at_the_second_try):
        run_single_write(lake, "run", write, 1)
    assert (read_column(lake, TABLE), len(get_snapshots(lake, TABLE))) == ([1], 1)


def test_a_request_that_commits_after_its_step_gave_up_has_its_files(lake, monkeypatch):
    ExternalEngine(lake).create()
    proxy = FaultyCatalogProxy(lake, monkeypatch, *["delayed"] * 6)
    with pytest.raises(CommitUnknown, match="Run the step again"):
        run_single_write(lake, "run", append_values, 1)
    proxy.deliver_delayed_request()
    assert run_single_write(lake, "run", append_values, 1).status == "recognised"
    assert read_column(lake, TABLE) == [1]


def test_crash_after_commit_fails_only_the_chosen_first_attempt(lake):
    with testing.crash_after_commit(TABLE, step="step"):
        run_single_write(lake, "run", append_values, 1, step="another")
        run_single_write(lake, "other run", append_values, 1, to=OTHER)
        with pytest.raises(InjectedCrash):
            run_single_write(lake, "run", append_values, 2)
        assert read_column(lake, TABLE) == [1, 2]
        assert run_single_write(lake, "run", append_values, 2).status == "recognised"
    assert run_single_write(lake, "afterwards", append_values, 3).status == "made"


def load_and_die(lake):
    with (
        testing.crash_after_commit(kill=True),
        reopen_lake(lake, stale_after=2) as short_timeout_lake,
    ):
        run_load_step(short_timeout_lake)


def test_a_killed_run_is_taken_over_once_its_heartbeat_has_expired(lake, spawn):
    process = spawn(lake, load_and_die).process
    process.join()
    assert process.exitcode == -signal.SIGKILL
    retry_while_busy = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(RunBusy),
        wait=tenacity.wait_fixed(0.2),
        stop=tenacity.stop_after_delay(60),
    )
    assert retry_while_busy(run_load_step, lake).status == "recognised"
    assert read_column(lake, TABLE) == [1, 2]
