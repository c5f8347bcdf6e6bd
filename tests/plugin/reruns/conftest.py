import multiprocessing
import threading
from contextlib import ExitStack
from functools import partial
from multiprocessing import forkserver

import dagster as dg
import pytest

from tests.plugin.reruns.deployment import Deployment
from tests.plugin.reruns.in_process import InProcessJob
from tests.plugin.reruns.pipelines import PRELOAD_MODULES
from tests.plugin.reruns.worker import INSTANCE_SETTINGS


@pytest.fixture(scope="session")
def instance(tmp_path_factory):
    # A process has one fork server, and other tests may have started it without Dagster.
    forkserver._forkserver._stop()
    multiprocessing.set_forkserver_preload(PRELOAD_MODULES)
    directory = str(tmp_path_factory.mktemp("dagster"))
    overrides = {
        **INSTANCE_SETTINGS,
        "event_log_storage": {
            "module": "dagster._core.storage.event_log",
            "class": "ConsolidatedSqliteEventLogStorage",
            "config": {"base_dir": directory},
        },
    }
    with dg.DagsterInstance.local_temp(directory, overrides) as dagster_instance:
        yield dagster_instance


@pytest.fixture
def create_deployment(instance, tmp_path):
    """Takes the options of `pipelines.create_definitions`."""
    with ExitStack() as stack:

        def start_deployment(**options):
            deployment = stack.enter_context(Deployment(instance, tmp_path, **options))
            stack.callback(assert_clean_exit, deployment)
            return deployment

        yield start_deployment


def assert_clean_exit(deployment):
    assert deployment.faults.list_pending_faults() == []
    assert "orca-heartbeat" not in [thread.name for thread in threading.enumerate()]


@pytest.fixture(params=["in_process", "multiprocess"])
def executor(request):
    return request.param


@pytest.fixture(params=["io", "resource"])
def integration(request):
    """Whether an asset writes through the IO manager or through the resource."""
    return request.param


@pytest.fixture
def create_job(instance):
    instance.wipe_assets([dg.AssetKey("events")])
    return partial(InProcessJob, instance)
