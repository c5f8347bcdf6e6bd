"""An attempt ends with its step, and its record has the outcome."""

import gc
import os
import signal
import threading

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import Ctx, testing
from orca_core.lineage import queries as history
from tests.plugin.reruns.fault_plan import wait_until
from tests.support.dagster import materialize_assets
from tests.support.rows import read_column


def launch_shorter_retry(deployment, *assets, on_rerun="replace", **options):
    """Fails a run after three commits, and launches a re-execution that repeats only two."""
    deployment.update_sources(external="xyz")
    deployment.faults.add_failure("log", "done")
    first = deployment.launch_and_execute(*assets, expected_status="FAILURE", **options)
    deployment.update_sources(external="xy")
    second = deployment.launch_reexecution(first, "FROM_FAILURE")
    deployment.set_on_rerun(second, on_rerun)
    return second


def test_acknowledged_appends_that_a_retry_omits_stay_by_default(create_deployment):
    deployment = create_deployment(scenario="batches")
    deployment.execute_run(launch_shorter_retry(deployment, job="letters", on_rerun=None))
    assert deployment.read_values("log") == deployment.read_values("copied") == ["x", "y", "z"]


@pytest.mark.parametrize("job", ["__ASSET_JOB", "letters"])
def test_obsolete_commits_are_removed_before_dagster_reports_the_output(
    create_deployment, executor, job
):
    deployment = create_deployment(scenario="batches", executor=executor)
    assets, reader = ([], "copied") if job == "letters" else (["log", "report"], "report")
    second = launch_shorter_retry(deployment, *assets, job=job)
    pause = deployment.faults.add_pause("log", "fenced")
    deployment.start_worker(second)
    pause.wait_until_paused()
    ready = {dg.DagsterEventType.STEP_SUCCESS, dg.DagsterEventType.ASSET_MATERIALIZATION}
    assert deployment.instance.all_logs(second, ready) == []
    pause.resume_step()
    deployment.wait_for_run(second)
    assert deployment.read_values("log") == deployment.read_values(reader) == ["x", "y"]
    if assets:
        assert deployment.get_metadata(second, "log")["dagster/row_count"] == 2


def test_a_failure_to_remove_obsolete_commits_fails_the_step_and_is_retried(create_deployment):
    deployment = create_deployment(scenario="batches")
    second = launch_shorter_retry(deployment, job="letters")
    deployment.faults.add_failure("log", "fenced")
    deployment.execute_run(second, expected_status="FAILURE")
    deployment.load_definitions(max_retries=1)
    deployment.faults.add_failure("log", "fenced")
    deployment.reexecute_run(second, on_rerun="replace")
    assert deployment.read_values("log") == deployment.read_values("copied") == ["x", "y"]
    assert deployment.get_outcomes(second, "write") == ["failed", "failed", "failed", "succeeded"]


@pytest.mark.parametrize(
    ("integration", "executor"), [("io", "in_process"), ("resource", "multiprocess")]
)
def test_an_interrupted_step_has_failed(create_deployment, integration, executor):
    deployment = create_deployment(integration=integration, executor=executor)
    pause, stopped = deployment.faults.add_pause("log", "read"), deployment.launch_run("log")
    worker = deployment.start_worker(stopped)
    pause.wait_until_paused()
    deployment.instance.report_run_canceling(deployment.instance.get_run_by_id(stopped))
    os.kill(worker.pid, signal.SIGINT)
    deployment.wait_for_run(stopped, "CANCELED")
    (attempt,) = deployment.get_attempts(stopped)
    assert attempt.outcome == "failed"
    assert "Interrupt" in attempt.error


def test_a_killed_step_that_is_never_retried_is_lost_once_its_heartbeat_is_stale(create_deployment):
    deployment = create_deployment(executor="multiprocess", stale_after=2)
    deployment.faults.add_failure("log", "read", action="kill")
    killed = deployment.launch_and_execute("log", expected_status="FAILURE")
    wait_until(lambda: deployment.get_outcomes(killed, "log") == ["lost"])
    assert history.runs(deployment.lake.state)[0].status == "failed"


def test_a_blocking_check_after_the_commit_fails_the_attempt(lake):
    @dg.asset(
        check_specs=[dg.AssetCheckSpec("sane", asset="checked", blocking=True)],
        metadata={"pre_commit_checks": False},
    )
    def checked():
        yield dg.Output(pa.table({"v": [1]}))
        yield dg.AssetCheckResult(passed=False)

    (attempt,) = history.attempts(
        lake.state, materialize_assets(checked, raise_on_error=False).run_id
    )
    assert (attempt.outcome, len(attempt.outputs)) == ("failed", 1)
    assert "blocking asset check failed" in attempt.error
    assert read_column(lake, "lake.checked") == [1]


def test_no_heartbeat_outlives_its_step_and_no_attempt_its_run():
    def count_heartbeat_threads():
        return sum(thread.name == "orca-heartbeat" for thread in threading.enumerate())

    def count_live_contexts():
        # The first pass frees Dagster's contexts, which are the weak keys of the attempts.
        gc.collect()
        gc.collect()
        return sum(type(value) is Ctx and value.step == "second" for value in gc.get_objects())

    @dg.asset(retry_policy=dg.RetryPolicy())
    def first():
        assert count_heartbeat_threads() == 0
        return pa.table({"v": [1]})

    @dg.asset
    def second(first):
        assert count_heartbeat_threads() == 1
        return first

    @dg.asset
    def warm_up(first):
        return first

    # Dagster's record classes keep the local variables of their first caller in a process.
    materialize_assets(first, warm_up)
    for _ in range(3):
        with testing.crash_after_commit("lake.first"):
            materialize_assets(first, second)
    assert (count_live_contexts(), count_heartbeat_threads()) == (0, 0)
