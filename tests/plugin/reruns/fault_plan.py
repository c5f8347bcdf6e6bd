"""Faults that a test schedules for steps. They are files, so that every process sees them."""

import os
import signal
import time
from pathlib import Path

import dagster as dg

_TIMEOUT_SECONDS = 600


def wait_until(condition, interval_seconds=0.05):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was false for {_TIMEOUT_SECONDS} s"
        time.sleep(interval_seconds)
    return value


class FaultPlan:
    """A `point` is a `testing.Point`, or "start", "read" or "done" in a step's function."""

    def __init__(self, directory):
        self._directory = Path(directory)

    def add_failure(self, name, point="committed", action="raise"):
        """`action` is "raise", "request_retry" or "kill", for the next time `name` hits `point`."""
        (self._directory / f"{name}.{point}.fault").write_text(action)

    def add_pause(self, name, point, next_action=""):
        self.add_failure(name, point, f"pause {next_action}")
        return Pause(self._directory / f"{name}.{point}")

    def trigger_fault(self, name, point):
        fault_file = self._directory / f"{name}.{point}.fault"
        if not fault_file.exists():
            return
        actions = fault_file.read_text().split()
        fault_file.unlink()
        for action in actions:
            match action:
                case "pause":
                    Pause(self._directory / f"{name}.{point}").block_step()
                case "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "request_retry":
                    raise dg.RetryRequested
                case _:
                    raise RuntimeError(f"Injected failure in {name}")

    def list_pending_faults(self):
        return [fault_file.name for fault_file in self._directory.glob("*.fault")]

    def resume_all_steps(self):
        for marker_file in self._directory.glob("*.paused"):
            marker_file.unlink()


class Pause:
    def __init__(self, path_stem):
        self._marker_file = Path(f"{path_stem}.paused")

    def block_step(self):
        self._marker_file.touch()
        wait_until(lambda: not self._marker_file.exists())

    def wait_until_paused(self):
        wait_until(self._marker_file.exists)

    def resume_step(self):
        self._marker_file.unlink()
