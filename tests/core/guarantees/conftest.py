import threading

import pytest

from tests.core.guarantees.processes import Worker


@pytest.fixture
def spawn():
    """Starts a `Worker` with each call, and ends them with the test."""
    workers = []

    def start(lake, job, *arguments, **options):
        workers.append(Worker(lake, job, *arguments, **options))
        return workers[-1]

    yield start
    for worker in workers:
        worker.kill()


@pytest.fixture(autouse=True)
def _no_heartbeat_outlives_its_step():
    before = set(threading.enumerate())
    yield
    assert "orca-heartbeat" not in {thread.name for thread in set(threading.enumerate()) - before}
