import json
import subprocess
import sys

import pytest

from tests.support.postgres import find_binary_directory

requires_postgres = pytest.mark.skipif(
    not find_binary_directory(), reason="Postgres isn't installed"
)


def run_python(pytestconfig, *arguments):
    """Runs in a new process, because the workers are forks and pytest has threads."""
    command = [sys.executable, *arguments]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert process.stdout, process.stderr
    return process.returncode, json.loads(process.stdout)


@requires_postgres
def test_a_short_chaos_run_leaves_no_row_lost_doubled_or_stale(pytestconfig):
    exit_code, report = run_python(pytestconfig, "-m", "benchmarks.chaos", "--faults", "20")
    assert exit_code == 0, json.dumps(report, indent=2)
    assert report["unfinished jobs"] == []
    assert sum(report["faults"].values()) >= 20
    row_counts = [audit.get("rows checked") for audit in report["job types"].values()]
    assert sum(map(bool, row_counts)) >= 7


@requires_postgres
def test_a_run_that_stops_early_audits_unfinished_jobs_separately(pytestconfig):
    arguments = "--faults", "3", "--drain-seconds", "0"
    exit_code, report = run_python(pytestconfig, "-m", "benchmarks.chaos", *arguments)
    assert exit_code == 1
    assert report["unfinished jobs"]
    assert report["violations"] == {}
    assert report["worker deaths"] == []


_DYING_WORKERS = """
import json, os, pathlib, signal, sys, types
from benchmarks.chaos.jobs.base import Environment
from benchmarks.chaos.journal import Journal
from benchmarks.chaos.worker import Worker

environment = Environment(None, None, Journal(pathlib.Path(sys.argv[1])))
attempts = [
    lambda _: 1 / 0,
    lambda _: signal.raise_signal(signal.SIGKILL),
    lambda _: sys.exit(0 if os.getsid(0) == os.getpid() else 3),
]
jobs = [types.SimpleNamespace(name="job", run_attempt=attempt) for attempt in attempts]
print(json.dumps([Worker(environment, job, None).join_process() for job in jobs]))
"""


def test_a_worker_has_its_own_session_and_its_death_is_reported_with_the_cause(
    pytestconfig, tmp_path
):
    _, (raised, killed, detached) = run_python(pytestconfig, "-c", _DYING_WORKERS, tmp_path)
    assert (raised["exit code"], raised["signal"]) == (1, None)
    assert "ZeroDivisionError" in raised["stderr"]
    assert (killed["exit code"], killed["signal"]) == (None, "SIGKILL")
    assert detached is None
