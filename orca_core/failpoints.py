"""Named failpoints between the commit protocol's steps, where tests crash or pause a writer."""

import json
import os
import signal
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING

from orca_core.errors import OrcaError

if TYPE_CHECKING:
    from orca_core.ctx import Ctx

CRASH_VARIABLE = "ORCA_CRASH_AFTER_COMMIT"
"""Set by `orca_core.testing`. In the environment, so that it reaches each step's process."""


class Point(StrEnum):
    """The failpoints of a commit, in order. Each is named after the step before it."""

    LOADED = "loaded"
    WRITTEN = "written"
    PLANNED = "planned"
    INTENDED = "intended"
    FENCED = "fenced"
    COMMITTED = "committed"
    RECORDED = "recorded"


class InjectedCrash(OrcaError):
    """The error that `testing.crash_after_commit` raises."""

    retryable = True


type Hook = Callable[[Point, Ctx, str], None]

hooks: list[Hook] = []


def trigger_failpoint(point: Point, ctx: Ctx, dataset: str) -> None:
    for hook in tuple(hooks):
        hook(point, ctx, dataset)
    if point is Point.COMMITTED and (crash_options := os.environ.get(CRASH_VARIABLE)):
        _crash_if_selected(ctx, dataset, **json.loads(crash_options))


def _crash_if_selected(
    ctx: Ctx, committed_dataset: str, dataset: str, step: str, kill: bool
) -> None:
    if ctx.attempt == 1 and dataset in ("", committed_dataset) and step in ("", ctx.step):
        if kill:
            os.kill(os.getpid(), signal.SIGKILL)
        raise InjectedCrash(
            f"{ctx} raised an injected error after its commit to {committed_dataset}."
        )
