"""Manual re-executions: from failure resumes the run, and any other joins its run group."""

import signal

import dagster as dg
import pytest

from tests.support.rows import get_snapshots


def fail_after_commit(deployment, *assets):
    """The commit is unacknowledged, and the source changes afterwards."""
    deployment.faults.add_failure("log")
    run = deployment.launch_and_execute("log", *assets, expected_status="FAILURE")
    deployment.update_sources(source="b")
    return run


@pytest.mark.parametrize("strategy", ["FROM_FAILURE", "FROM_ASSET_FAILURE"])
def test_from_failure_recognises_the_same_rows(create_deployment, integration, strategy):
    deployment = create_deployment(integration=integration)
    second = deployment.reexecute_run(fail_after_commit(deployment), strategy)
    assert deployment.read_values("log") == ["a"]
    assert len(get_snapshots(deployment.lake, "lake.log")) == 1
    assert deployment.get_outcomes(second, "log") == ["failed", "succeeded"]


@pytest.mark.parametrize(
    ("integration", "strategy"), [("io", "FROM_FAILURE"), ("resource", "FROM_ASSET_FAILURE")]
)
def test_from_failure_supersedes_other_rows(create_deployment, integration, strategy):
    deployment = create_deployment(integration=integration)
    first = fail_after_commit(deployment, "report")
    deployment.update_sources(external="!")
    deployment.reexecute_run(first, strategy)
    assert (deployment.read_values("log"), deployment.read_values("report")) == (["a!"], ["a!!"])


def test_from_failure_after_a_kill_adds_no_rows(create_deployment, integration):
    deployment = create_deployment(integration=integration, executor="multiprocess")
    deployment.faults.add_failure("log", action="kill")
    second = deployment.reexecute_run(
        deployment.launch_and_execute("log", expected_status="FAILURE")
    )
    assert deployment.read_values("log") == ["a"]
    assert deployment.get_outcomes(second, "log") == ["lost", "succeeded"]


def test_new_code_recognises_the_same_rows(create_deployment, integration):
    deployment = create_deployment(integration=integration)
    first = fail_after_commit(deployment)
    deployment.load_definitions(version="2")
    second = deployment.reexecute_run(first)
    assert deployment.read_values("log") == ["a"]
    assert deployment.get_metadata(second, "log")["orca/commit"] == "recognised"
    assert [attempt.code for attempt in deployment.get_attempts(second)] == ["1", "2"]


def test_the_rest_of_a_multi_asset_is_made_from_the_same_input(create_deployment, integration):
    deployment = create_deployment(scenario="two_outputs", integration=integration)
    deployment.faults.add_failure("right", "read")
    first = deployment.launch_and_execute("left", "right", expected_status="FAILURE")
    deployment.update_sources(source="b")
    deployment.reexecute_run(first, "FROM_ASSET_FAILURE")
    assert (deployment.read_values("left"), deployment.read_values("right")) == (["a"], ["a"])


def test_from_failure_repeats_only_the_mapped_op_that_failed(create_deployment):
    deployment = create_deployment(scenario="fanned_out")
    deployment.faults.add_failure("y", "done")
    first = deployment.launch_and_execute(job="fan", expected_status="FAILURE")
    deployment.update_sources(source="b")
    deployment.reexecute_run(first)
    assert (
        deployment.read_values("log") == deployment.read_values("gathered") == ["x a", "y a", "z a"]
    )


def test_reexecuting_all_reads_current_data_and_duplicates_nothing(create_deployment, integration):
    deployment = create_deployment(integration=integration)
    first = deployment.launch_and_execute("log", "latest", "report")
    deployment.update_sources(source="b")
    deployment.assert_mismatch(deployment.launch_reexecution(first, "ALL_STEPS"))
    assert (
        deployment.read_values("log"),
        deployment.read_values("latest"),
        deployment.read_values("report"),
    ) == (["a"], ["b"], ["a"])
    second = deployment.reexecute_run(first, "ALL_STEPS", on_rerun="replace")
    assert (
        deployment.read_values("log")
        == deployment.read_values("latest")
        == deployment.read_values("report")
        == ["b"]
    )
    assert deployment.get_orca_run_id(second) != deployment.get_orca_run_id(first)


def test_reexecuting_just_the_failed_step_reads_current_data(create_deployment, integration):
    deployment = create_deployment(integration=integration)
    deployment.execute_run(deployment.launch_step_reexecution(fail_after_commit(deployment), "log"))
    assert deployment.read_values("log") == ["b"]


@pytest.mark.parametrize("strategy", ["FROM_FAILURE", "FROM_ASSET_FAILURE"])
def test_a_tag_inherited_from_a_run_from_failure_pins_nothing(create_deployment, strategy):
    deployment = create_deployment()
    first = fail_after_commit(deployment, "report")
    deployment.faults.add_failure("report")
    second = deployment.reexecute_run(first, strategy, expected_status="FAILURE")
    deployment.reexecute_run(second, "ALL_STEPS", on_rerun="replace")
    assert deployment.read_values("log") == deployment.read_values("report") == ["b"]
    deployment.update_sources(source="c")
    deployment.execute_run(deployment.launch_step_reexecution(second, "log"), on_rerun="replace")
    assert deployment.read_values("log") == ["c"]


def test_from_asset_failure_twice_over_is_still_the_first_run(create_deployment):
    deployment = create_deployment()
    first = fail_after_commit(deployment)
    deployment.faults.add_failure("log", "read")
    second = deployment.reexecute_run(first, "FROM_ASSET_FAILURE", expected_status="FAILURE")
    third = deployment.reexecute_run(second, "FROM_ASSET_FAILURE")
    assert deployment.read_values("log") == ["a"]
    assert deployment.get_outcomes(third, "log") == ["failed", "failed", "succeeded"]


def test_going_back_to_a_failed_run_leaves_its_replacement_alone(create_deployment):
    deployment = create_deployment()
    first = fail_after_commit(deployment)
    deployment.reexecute_run(first, "ALL_STEPS")
    deployment.assert_mismatch(deployment.launch_reexecution(first, "FROM_FAILURE"))
    assert deployment.read_values("log") == ["b"]
    late = deployment.reexecute_run(first, on_rerun="replace")
    assert deployment.read_values("log") == ["b"]
    assert deployment.get_metadata(late, "log")["orca/commit"] == "skipped"


def test_a_new_materialization_after_a_kill_adds_no_rows(create_deployment, integration):
    deployment = create_deployment(scenario="daily", integration=integration, stale_after=2)
    deployment.faults.add_failure("daysmon", action="kill")
    tags = {"dagster/partition": "mon"}
    worker = deployment.start_worker(deployment.launch_run("days", tags=tags))
    worker.join()
    assert (worker.exitcode, deployment.read_values("days")) == (-signal.SIGKILL, ["mon a"])
    deployment.launch_and_execute("days", tags=tags)
    assert deployment.read_values("days") == ["mon a"]


def test_a_fresh_materialization_appends_or_replaces(create_deployment, integration):
    deployment = create_deployment(integration=integration)
    fail_after_commit(deployment, "latest")
    deployment.launch_and_execute("log", "latest")
    assert (deployment.read_values("log"), deployment.read_values("latest")) == (["a", "b"], ["b"])


@pytest.mark.parametrize(
    ("steps", "external", "expected_value"),
    [(None, "", "a"), (None, "!", "a!"), ([], "", "b"), (["log"], "", "b")],
    ids=["from failure", "from failure, other rows", "all", "selected"],
)
def test_reexecuting_from_python(create_deployment, steps, external, expected_value):
    deployment = create_deployment()
    job = dg.build_reconstructable_job(
        "tests.plugin.reruns.pipelines", "get_job", (str(deployment.directory),)
    )
    deployment.faults.add_failure("log")
    first = dg.execute_job(job, deployment.instance)
    assert not first.success
    deployment.update_sources(source="b", external=external)
    if steps is None:
        options = dg.ReexecutionOptions.from_failure(first.run_id, deployment.instance)
    else:
        options = dg.ReexecutionOptions(first.run_id, steps)
    assert dg.execute_job(job, deployment.instance, reexecution_options=options).success
    assert deployment.read_values("log") == [expected_value]
