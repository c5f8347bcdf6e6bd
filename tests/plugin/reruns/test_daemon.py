"""Automatic run retries by a real daemon, with Dagster and Orca in one Postgres database."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
import pytest

from tests.plugin.reruns.deployment import LOCATION, Deployment
from tests.plugin.reruns.fault_plan import wait_until
from tests.plugin.reruns.worker import INSTANCE_SETTINGS

ROOT = Path(__file__).parents[3]


@contextmanager
def run_daemon(deployment):
    workspace = deployment.directory / "workspace.yaml"
    location = {
        "relative_path": str(deployment.file),
        "attribute": "defs",
        "location_name": LOCATION,
    }
    workspace.write_text(json.dumps({"load_from": [{"python_file": location}]}))
    command = [Path(sys.executable).with_name("dagster-daemon"), "run", "-w", workspace]
    with subprocess.Popen(command) as process:
        try:
            # It ignores failures that precede its first poll of the event log.
            wait_until(lambda: "EVENT_LOG_CONSUMER" in deployment.instance.get_daemon_heartbeats())
            yield
        finally:
            process.terminate()


@pytest.fixture
def deployment(postgres, tmp_path, monkeypatch):
    url = postgres.create_database()
    settings = {
        **INSTANCE_SETTINGS,
        "storage": {"postgres": {"postgres_url": url.replace("+psycopg", "")}},
        "run_retries": {"enabled": True, "max_retries": 1},
    }
    (tmp_path / "dagster.yaml").write_text(json.dumps(settings))
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with (
        dg.DagsterInstance.from_config(str(tmp_path)) as instance,
        Deployment(instance, tmp_path, scenario="both_integrations", state_url=url) as started,
        run_daemon(started),
    ):
        yield started


def wait_for_retry(deployment, run_id):
    """Returns the id of the retry that the daemon submits."""
    submitted = dg.RunsFilter(
        tags={"dagster/parent_run_id": run_id}, statuses=[dg.DagsterRunStatus.STARTING]
    )
    (retry,) = wait_until(lambda: deployment.instance.get_runs(submitted), interval_seconds=0.3)
    return retry.run_id


def test_an_automatic_retry_is_the_next_attempt_and_a_manual_reexecution_is_not(deployment):
    def read_both_tables():
        assert deployment.read_values("io") == deployment.read_values("resource")
        return deployment.read_values("io")

    failed_runs = []
    for source, strategy in [("a", "FROM_FAILURE"), ("b", "ALL_STEPS")]:
        deployment.update_sources(source)
        deployment.faults.add_failure("io")
        deployment.faults.add_failure("resource")
        tags = {"dagster/retry_strategy": strategy}
        failed_runs.append(
            deployment.launch_and_execute("io", "resource", tags=tags, expected_status="FAILURE")
        )
    deployment.update_sources(source="c", external="!")

    from_failure, all_steps = retries = [
        wait_for_retry(deployment, run_id) for run_id in failed_runs
    ]
    for retry in retries:
        deployment.execute_run(retry)
        assert deployment.get_outcomes(retry, "io") == ["failed", "succeeded"]
        assert deployment.get_outcomes(retry, "resource") == ["failed", "succeeded"]
    assert read_both_tables() == ["a!", "b!"]

    deployment.assert_mismatch(deployment.launch_reexecution(all_steps, "ALL_STEPS"))
    assert read_both_tables() == ["a!", "b!"]
    deployment.reexecute_run(all_steps, "ALL_STEPS", on_rerun="replace")
    assert read_both_tables() == ["a!", "c!"]
    deployment.update_sources(source="d")
    deployment.execute_run(
        deployment.launch_step_reexecution(from_failure, "io", "resource"), on_rerun="replace"
    )
    assert read_both_tables() == ["c!", "d!"]
    deployment.update_sources(source="e")
    deployment.execute_run(
        deployment.launch_step_reexecution(failed_runs[1], "io", "resource"), on_rerun="replace"
    )
    assert read_both_tables() == ["d!", "e!"]
