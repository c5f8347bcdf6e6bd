"""Steps that keep running after their run has stopped, or after a newer run has committed."""

import pytest

from tests.plugin.reruns.fault_plan import wait_until
from tests.support.rows import find_orphan_files


def start_paused_run(deployment, asset, point):
    """Starts a run in a worker, and returns its id, its pause and the worker."""
    pause, run = deployment.faults.add_pause(asset, point), deployment.launch_run(asset)
    worker = deployment.start_worker(run)
    pause.wait_until_paused()
    return run, pause, worker


def stop_run(deployment, run_id, report_method="report_run_failed"):
    getattr(deployment.instance, report_method)(deployment.instance.get_run_by_id(run_id))


def test_a_writer_that_a_newer_run_has_passed_leaves_the_new_rows(
    create_deployment, integration, executor
):
    deployment = create_deployment(integration=integration, executor=executor)
    old, pause, _ = start_paused_run(deployment, "latest", "fenced")
    deployment.update_sources(source="b")
    deployment.launch_and_execute("latest")
    pause.resume_step()
    deployment.wait_for_run(old)
    assert deployment.read_values("latest") == ["b"]
    assert deployment.get_metadata(old, "latest")["orca/commit"] == "skipped"
    assert find_orphan_files(deployment.lake, "lake.latest") == []


def test_a_step_that_computed_before_it_touched_orca_started_when_dagster_started_it(
    create_deployment,
):
    deployment = create_deployment(integration="resource")
    old, pause, _ = start_paused_run(deployment, "latest", "start")
    deployment.update_sources(external=" new")
    deployment.launch_and_execute("latest")
    deployment.update_sources(external=" old")
    pause.resume_step()
    deployment.wait_for_run(old)
    assert deployment.read_values("latest") == ["a new"]


def test_an_attempt_that_never_touched_orca_still_dates_its_step(create_deployment):
    deployment = create_deployment(integration="resource")
    deployment.faults.add_failure("latest", "start")
    old = deployment.launch_and_execute("latest", expected_status="FAILURE")
    deployment.launch_and_execute("latest")
    deployment.update_sources(source="b")
    deployment.reexecute_run(old)
    assert deployment.read_values("latest") == ["a"]


@pytest.mark.parametrize(
    ("integration", "executor", "report_method", "reason"),
    [
        ("io", "in_process", "report_run_failed", "has been marked as failed"),
        ("resource", "multiprocess", "report_run_failed", "has been marked as failed"),
        ("io", "multiprocess", "report_run_canceling", "is being cancelled"),
        ("resource", "in_process", "report_run_canceled", "has been cancelled"),
    ],
)
def test_the_fence_rejects_a_step_of_a_stopped_run(
    create_deployment, integration, executor, report_method, reason
):
    deployment = create_deployment(integration=integration, executor=executor)
    run, pause, worker = start_paused_run(deployment, "log", "intended")
    stop_run(deployment, run, report_method)
    pause.resume_step()
    worker.join()
    assert not deployment.lake.catalog.table_exists("lake.log")
    (attempt,) = deployment.get_attempts(run)
    assert attempt.outcome == "failed"
    assert reason in attempt.error


def test_a_step_that_outlives_its_killed_worker_is_taken_over_at_once(
    create_deployment, integration
):
    deployment = create_deployment(
        integration=integration, executor="multiprocess", stale_after=3600
    )
    run, pause, worker = start_paused_run(deployment, "log", "intended")
    worker.kill()
    deployment.update_sources(source="b")
    deployment.execute_run(run, resume=True)
    pause.resume_step()
    wait_until(lambda: "Fenced" in deployment.get_error_text(run))
    assert deployment.read_values("log") == ["a"]
    assert deployment.get_outcomes(run, "log") == ["lost", "succeeded"]


def test_a_step_that_passed_the_fence_never_commits_over_its_successor(
    create_deployment, integration
):
    deployment = create_deployment(integration=integration)
    first, pause, worker = start_paused_run(deployment, "log", "fenced")
    stop_run(deployment, first)
    deployment.update_sources(external="!")
    deployment.reexecute_run(first)
    pause.resume_step()
    worker.join()
    assert deployment.read_values("log") == ["a!"]
    assert deployment.get_outcomes(first, "log") == ["lost", "succeeded"]


def test_a_step_of_a_failed_run_that_comes_late_takes_nothing_over(create_deployment):
    deployment = create_deployment(integration="resource", max_retries=1)
    first, zombie_pause, zombie = start_paused_run(deployment, "log", "start")
    stop_run(deployment, first)
    pause, second = (
        deployment.faults.add_pause("log", "read"),
        deployment.launch_reexecution(first, "FROM_FAILURE"),
    )
    deployment.start_worker(second)
    pause.wait_until_paused()
    zombie_pause.resume_step()
    zombie.join()
    pause.resume_step()
    deployment.wait_for_run(second)
    assert deployment.read_values("log") == ["a"]
    assert deployment.get_outcomes(second, "log") == ["succeeded"]


def test_a_step_that_its_own_run_has_started_again_takes_nothing_over(create_deployment):
    deployment = create_deployment(integration="resource")
    run, zombie_pause, zombie = start_paused_run(deployment, "log", "start")
    pause = deployment.faults.add_pause("log", "read")
    deployment.start_worker(run, resume=True)
    pause.wait_until_paused()
    zombie_pause.resume_step()
    zombie.join()
    assert "Dagster has started it again" in deployment.get_error_text(run)
    assert deployment.get_outcomes(run, "log") == ["running"]


def test_runs_that_create_one_table_at_once_all_commit_with_no_orphans(
    create_deployment, integration
):
    deployment, days = (
        create_deployment(scenario="daily", integration=integration),
        ["mon", "tue", "wed"],
    )
    pauses = [deployment.faults.add_pause(f"days{day}", "fenced") for day in days]
    runs = [deployment.launch_run("days", tags={"dagster/partition": day}) for day in days]
    for run in runs:
        deployment.start_worker(run)
    for pause in pauses:
        pause.wait_until_paused()
    deployment.faults.resume_all_steps()
    for run in runs:
        deployment.wait_for_run(run)
    assert deployment.read_values("days") == ["mon a", "tue a", "wed a"]
    assert find_orphan_files(deployment.lake, "lake.days") == []
