"""Steps in real processes, which a test can stop or kill at any point of a commit."""

import multiprocessing
import os
import signal

from orca_core import Lake, testing
from orca_core.iceberg import catalogs

# Forking a process that has done the imports saves a second each time.
CONTEXT = multiprocessing.get_context("forkserver")
_PRELOAD = [
    "orca_core",
    "tests.support.steps",
    "orca_core.lake",
    "orca_core.iceberg.catalogs",
    "orca_core.iceberg.compat.rest_catalog",
    "psycopg",
    "pandas",
]
_TIMEOUT_SECONDS = 120


def _run_job(pipe, catalog_properties, lake_options, point, job, arguments):
    waiting = [point]

    def hook(reached, ctx, dataset):
        if reached in waiting:
            waiting.clear()
            pipe.send("paused")
            pipe.recv()

    try:
        catalog = catalog_properties and catalogs.named("orca", catalog_properties)
        with testing.watch(hook), Lake(catalog=catalog, **lake_options) as lake:
            pipe.send(job(lake, *arguments))
    except Exception as error:
        pipe.send(error)


class Worker:
    """Runs `job(lake, *arguments)` in a process, and waits until it pauses at `until`, if given.

    `lake` is an open lake, or the home and the state URL of one that has the embedded catalog.
    """

    def __init__(self, lake, job, *arguments, until=None, stale_after=30):
        is_open = isinstance(lake, Lake)
        home, state = (lake.home, lake.state.url) if is_open else lake
        properties = lake.catalog.properties if is_open and not lake.has_embedded_catalog else None
        options = {"home": home, "state": state, "stale_after": stale_after}
        CONTEXT.set_forkserver_preload(_PRELOAD)
        self._pipe, child_pipe = CONTEXT.Pipe()
        self.process = CONTEXT.Process(
            target=_run_job, args=(child_pipe, properties, options, until, job, arguments)
        )
        self.process.start()
        child_pipe.close()
        if until:
            assert self.result() == "paused"

    def stop(self, lake):
        # Holding SQLite's lock, so that the worker isn't stopped with it in the middle of a beat.
        lake.state.write(lambda _: os.kill(self.process.pid, signal.SIGSTOP))

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)
        self._pipe.send("go on")
        return self

    def kill(self):
        self.process.kill()
        self.process.join()

    def result(self):
        assert self._pipe.poll(_TIMEOUT_SECONDS), "the worker hung"
        if isinstance(answer := self._pipe.recv(), Exception):
            raise answer
        return answer
