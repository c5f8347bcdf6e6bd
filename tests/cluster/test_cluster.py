import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.cluster.harness.processes import wait_until
from tests.cluster.harness.runner import run_cluster_test
from tests.support.postgres import find_binary_directory

pytestmark = pytest.mark.skipif(
    not (find_binary_directory() and shutil.which("redis-server")),
    reason="Postgres or Redis isn't installed",
)


def test_the_example_survives_a_killed_step_and_a_killed_worker_on_celery(tmp_path):
    result = run_cluster_test(tmp_path, month_count=1)
    assert {
        name: (table.row_count, table.attempt_count) for name, table in result.tables.items()
    } == {
        "lake.airlines": (16, 1),
        "lake.audit": (1, 2),
        "lake.delays": (564, 2),
        "lake.flights": (27_004, 1),
        "lake.report": (1, 1),
        "lake.weather": (2_226, 1),
    }
    assert all(table.is_equal and table.snapshot_count == 1 for table in result.tables.values())
    assert result.local_files == []


def test_an_interrupt_leaves_no_process_and_no_file(pytestconfig):
    def get_process_names():
        processes = psutil.process_iter(["cwd", "name"])
        return {p.info["name"] for p in processes if (p.info["cwd"] or "").startswith(directory)}

    def has_worker_started():
        return any(log.stat().st_size for log in Path(directory).glob("*/worker-*.log"))

    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)  # Postgres may run as another user.
        with subprocess.Popen(
            [sys.executable, "-m", "tests.cluster.harness"],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TMPDIR": directory},
        ) as script:
            try:
                wait_until(lambda: script.poll() or has_worker_started(), "a worker")
                assert {"postgres", "redis-server"} < get_process_names()
            finally:
                script.send_signal(signal.SIGTERM)
        assert script.returncode == 1
        wait_until(lambda: not get_process_names(), "the killed processes to exit")
        assert not list(Path(directory).iterdir())
