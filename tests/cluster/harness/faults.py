"""Loaded by each worker, to kill one step's process and one worker right after a commit."""

import os
import signal
from contextlib import ExitStack

from orca_core import Ctx, testing


def _kill_worker(point: testing.Point, ctx: Ctx, dataset: str) -> None:
    if (point, dataset, ctx.attempt) == (testing.Point.COMMITTED, "lake.audit", 1):
        os.killpg(os.getpgrp(), signal.SIGKILL)


_process_lifetime = ExitStack()
_process_lifetime.enter_context(testing.crash_after_commit("lake.delays", kill=True))
_process_lifetime.enter_context(testing.watch(_kill_worker))
