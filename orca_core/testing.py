"""Helpers for checking that your own steps survive a retry."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from orca_core import failpoints
from orca_core.failpoints import Hook, InjectedCrash, Point

__all__ = ["InjectedCrash", "Point", "crash_after_commit", "watch"]


@contextmanager
def crash_after_commit(dataset: str = "", *, step: str = "", kill: bool = False) -> Iterator[None]:
    """Fails each step's first attempt after its commit, before that is acknowledged.

    Processes that start inside the block inherit it.

    Args:
        dataset: If given, only commits to this dataset fail.
        step: If given, only this step fails.
        kill: Whether to end the process with SIGKILL instead of raising `InjectedCrash`.
    """
    crash_options = json.dumps({"dataset": dataset, "step": step, "kill": kill})
    with patch.dict(os.environ, {failpoints.CRASH_VARIABLE: crash_options}):
        yield


@contextmanager
def watch(hook: Hook) -> Iterator[None]:
    """Calls `hook(point, ctx, dataset)` at each point of each commit in this process."""
    failpoints.hooks.append(hook)
    try:
        yield
    finally:
        failpoints.hooks.remove(hook)
