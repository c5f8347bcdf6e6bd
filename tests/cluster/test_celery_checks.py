import shutil
import sys

import dagster as dg
import pytest

from tests.cluster.harness.processes import ManagedProcess, start_redis
from tests.plugin.checks.event_log import get_check_results, get_error_text, get_materialized_names
from tests.support.rows import read_column

pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="Redis isn't installed")


def test_a_blocking_check_decides_a_multi_assets_commit_on_celery(lake, tmp_path):
    code = "from tests.cluster.harness.checked_job import launch_runs; launch_runs(1, -2)"
    with start_redis(tmp_path / "redis") as broker:
        variables = {"CELERY_BROKER": broker, "ORCA_HOME": str(tmp_path / "lake")}
        launcher = ManagedProcess(tmp_path / "launcher", [sys.executable, "-c", code], variables)
        dagster_home = launcher.directory / "dagster"
        (dagster_home / "dagster.yaml").write_text("telemetry:\n  enabled: false\n")
        with ManagedProcess.create_worker(tmp_path / "worker", variables), launcher:
            launcher.wait_for_exit(0)

    assert read_column(lake, "lake.orders") == read_column(lake, "lake.items") == [1]
    with dg.DagsterInstance.from_config(str(dagster_home)) as instance:
        rejected, accepted = (run.run_id for run in instance.get_runs())
        assert sorted(get_materialized_names(instance, accepted)) == ["items", "orders"]
        assert get_check_results(instance, accepted) == [("is_positive", True)]
        assert get_materialized_names(instance, rejected) == []
        assert get_check_results(instance, rejected) == [("is_positive", False)]
        assert "CheckFailed" in get_error_text(instance, rejected)
