"""Backfills and their retries, through the daemon's own code."""


def assert_backfill_failed(backfill):
    assert backfill.status.value == "COMPLETED_FAILED"
    return backfill


def assert_runs_failed(deployment, backfill, error, run_count):
    runs = deployment.get_backfill_runs(assert_backfill_failed(backfill))
    assert [error in deployment.get_error_text(run.run_id) for run in runs] == [True] * run_count


def test_a_retried_asset_backfill_reads_current_data_and_duplicates_no_partition(
    create_deployment, integration
):
    deployment = create_deployment(scenario="daily", integration=integration)
    deployment.faults.add_failure("daystue")
    first = assert_backfill_failed(deployment.execute_backfill(["mon", "tue"], asset="days"))
    deployment.update_sources(source="b")
    second = deployment.retry_backfill(first)
    assert deployment.read_values("days") == ["mon a", "tue b"]
    deployment.update_sources(source="c")
    third = deployment.retry_backfill(second, "ALL_STEPS")
    assert_runs_failed(deployment, third, "RerunMismatch", run_count=1)
    assert deployment.read_values("days") == ["mon a", "tue b"]
    deployment.retry_backfill(third, on_rerun="replace")
    assert deployment.read_values("days") == ["mon a", "tue c"]


def test_another_backfill_appends(create_deployment):
    deployment = create_deployment(scenario="daily")
    for _ in range(2):
        deployment.execute_backfill(["mon"], asset="days")
    assert deployment.read_values("days") == ["mon a", "mon a"]


def test_a_job_backfill_resumes_from_failure_and_restarts_for_all_steps(
    create_deployment, integration
):
    deployment = create_deployment(scenario="daily", integration=integration)
    deployment.faults.add_failure("daystue")
    first = assert_backfill_failed(deployment.execute_backfill(["mon", "tue"], job="nightly"))
    deployment.update_sources(source="b")
    second = deployment.retry_backfill(first)
    assert (deployment.read_values("days"), deployment.read_values("log")) == (
        ["mon a", "tue a"],
        ["a", "a"],
    )
    (retried,) = deployment.get_backfill_runs(second)
    assert deployment.get_outcomes(retried.run_id, "days") == ["failed", "succeeded"]
    third = deployment.retry_backfill(second, "ALL_STEPS")
    assert_runs_failed(deployment, third, "RerunMismatch", run_count=2)
    assert (deployment.read_values("days"), deployment.read_values("log")) == (
        ["mon a", "tue a"],
        ["a", "a"],
    )
    deployment.retry_backfill(third, "ALL_STEPS", on_rerun="replace")
    assert (deployment.read_values("days"), deployment.read_values("log")) == (
        ["mon b", "tue b"],
        ["b", "b"],
    )


def test_a_range_is_superseded_whole_or_not_at_all(create_deployment, integration):
    deployment = create_deployment(scenario="daily", integration=integration, single_run=True)
    deployment.faults.add_failure("days")
    first = assert_backfill_failed(deployment.execute_backfill(["mon", "tue"], asset="days"))
    deployment.update_sources(source="b")

    deployment.load_definitions(single_run=False)
    per_partition = deployment.retry_backfill(first)
    assert_runs_failed(deployment, per_partition, "CannotSupersede", run_count=2)
    assert deployment.read_values("days") == ["mon a", "tue a"]

    deployment.load_definitions(single_run=True)
    deployment.retry_backfill(per_partition)
    assert deployment.read_values("days") == ["mon b", "tue b"]
