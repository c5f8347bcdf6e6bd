"""What Dagster retries by itself within a run is the next attempt, on the same inputs."""

import pytest

from tests.support.rows import get_snapshots, read_column


def test_a_retry_policy_after_the_commit_adds_no_rows(create_deployment, integration, executor):
    deployment = create_deployment(integration=integration, executor=executor, max_retries=1)
    deployment.faults.add_failure("log")
    run = deployment.launch_and_execute("log")
    assert deployment.read_values("log") == ["a"]
    assert len(get_snapshots(deployment.lake, "lake.log")) == 1
    assert deployment.get_outcomes(run, "log") == ["failed", "succeeded"]
    assert "Injected failure in log" in deployment.get_attempts(run)[0].error
    metadata = deployment.get_metadata(run, "log")
    assert (metadata["orca/commit"], metadata["orca/attempt"]) == ("recognised", 2)
    assert "orca/pinned" not in metadata


def test_a_requested_retry_supersedes_an_unacknowledged_commit_of_other_rows(
    create_deployment, integration
):
    deployment = create_deployment(integration=integration)
    pause, run = (
        deployment.faults.add_pause("log", "committed", next_action="request_retry"),
        deployment.launch_run("log"),
    )
    deployment.start_worker(run)
    pause.wait_until_paused()
    deployment.update_sources(external="!")
    pause.resume_step()
    deployment.wait_for_run(run)
    assert deployment.read_values("log") == ["a!"]
    assert deployment.get_outcomes(run, "log") == ["failed", "succeeded"]


def test_a_step_that_is_killed_after_its_commit_is_retried_and_adds_no_rows(
    create_deployment, integration
):
    deployment = create_deployment(integration=integration, executor="multiprocess", max_retries=1)
    deployment.faults.add_failure("log", action="kill")
    run = deployment.launch_and_execute("log")
    assert deployment.read_values("log") == ["a"]
    assert deployment.get_outcomes(run, "log") == ["lost", "succeeded"]


@pytest.mark.parametrize("point", ["read", "fenced", "committed"])
def test_a_resumed_run_reads_its_pins_and_leaves_the_rows_once(
    create_deployment, integration, point
):
    deployment = create_deployment(integration=integration)
    deployment.faults.add_failure("log", point, action="kill")
    run = deployment.launch_run("log")
    deployment.start_worker(run).join()
    deployment.update_sources(source="b")
    deployment.execute_run(run, resume=True)
    assert deployment.read_values("log") == ["a"]
    assert deployment.get_outcomes(run, "log") == ["lost", "succeeded"]


def test_both_outputs_come_from_the_input_that_the_first_attempt_read(
    create_deployment, integration, executor
):
    deployment = create_deployment(
        scenario="two_outputs", integration=integration, executor=executor, max_retries=1
    )
    pause, run = (
        deployment.faults.add_pause("right", "read", next_action="raise"),
        deployment.launch_run("left", "right"),
    )
    deployment.start_worker(run)
    pause.wait_until_paused()
    deployment.update_sources(source="b")
    pause.resume_step()
    deployment.wait_for_run(run)
    assert (deployment.read_values("left"), deployment.read_values("right")) == (["a"], ["a"])

    current_id = str(get_snapshots(deployment.lake, "lake.source")[-1].snapshot_id)
    pin_note = deployment.get_metadata(run, "right")["orca/pinned"]
    assert "lake.source" in pin_note
    assert current_id in pin_note
    messages = [entry.user_message for entry in deployment.instance.all_logs(run)]
    assert any(current_id in text and "orca/refresh_inputs" in text for text in messages)


def test_a_mapped_op_is_retried_apart_from_its_siblings(create_deployment):
    deployment = create_deployment(scenario="fanned_out", max_retries=1)
    deployment.faults.add_failure("y", "done")
    run = deployment.launch_and_execute(job="fan")
    assert (
        deployment.read_values("log") == deployment.read_values("gathered") == ["x a", "y a", "z a"]
    )
    assert deployment.get_outcomes(run, "append_part[x]") == ["succeeded"]
    assert deployment.get_outcomes(run, "append_part[y]") == ["failed", "succeeded"]


def test_an_automatic_retry_on_new_code_supersedes_from_the_same_input(create_deployment):
    deployment = create_deployment()
    deployment.faults.add_failure("log")
    first = deployment.launch_and_execute("log", expected_status="FAILURE")
    deployment.update_sources(source="b", external="!")
    deployment.load_definitions(version="2")
    retry = deployment.launch_reexecution(first, "ALL_STEPS")
    deployment.instance.add_run_tags(first, {"dagster/auto_retry_run_id": retry})
    deployment.execute_run(retry)
    assert deployment.read_values("log") == ["a!"]


def test_time_travel_into_a_retried_overwrite_never_finds_it_empty(create_deployment, integration):
    deployment = create_deployment(integration=integration, max_retries=1)
    deployment.launch_and_execute("latest")
    deployment.update_sources(source="b")
    deployment.faults.add_failure("latest")
    deployment.launch_and_execute("latest")
    snapshot_ids = (s.snapshot_id for s in get_snapshots(deployment.lake, "lake.latest"))
    assert [read_column(deployment.lake, "lake.latest", snapshot=id_) for id_ in snapshot_ids] == [
        ["a"],
        ["b"],
    ]
