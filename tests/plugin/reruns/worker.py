"""Executes runs, as a run worker does."""

import multiprocessing
from unittest.mock import patch

import dagster as dg
from dagster._core.execution.api import execute_run_iterator
from dagster._core.launcher.sync_in_memory_run_launcher import SyncInMemoryRunLauncher
from dagster._utils.hosted_user_process import recon_job_from_origin


class Launcher(SyncInMemoryRunLauncher):
    """Launches nothing: the test chooses when, and in which process, a run executes."""

    def launch_run(self, context):
        pass


INSTANCE_SETTINGS = {
    "telemetry": {"enabled": False},
    "run_launcher": {"module": __name__, "class": "Launcher"},
    "run_coordinator": {
        "module": "dagster._core.run_coordinator",
        "class": "DefaultRunCoordinator",
    },
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    },
}


def execute_run(instance, run_id, resume=False):
    run = instance.get_run_by_id(run_id)
    list(execute_run_iterator(recon_job_from_origin(run.job_code_origin), run, instance, resume))


def execute_run_in_worker(instance_ref, run_id, resume):
    # This new process is as clean as a fork server, which would take seconds to start.
    fork_context = multiprocessing.get_context("fork")
    with (
        patch("multiprocessing.get_context", return_value=fork_context),
        dg.DagsterInstance.from_ref(instance_ref) as instance,
    ):
        execute_run(instance, run_id, resume)
