"""A process that runs one attempt of a job, and reports when it reaches its fault's failpoint."""

import ctypes
import faulthandler
import itertools
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, replace

from orca_core import OrcaError, testing

# A forked process has nothing to import, which makes a kill cheap.
_FORK = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1
_MAX_OUTPUT_LENGTH = 4000


@dataclass(frozen=True)
class Fault:
    action: str
    failpoint_index: int
    delay_seconds: float
    """The time from the failpoint to the injection. If 0, the worker blocks at the failpoint."""
    duration_seconds: float


class Worker:
    def __init__(self, environment, job, fault):
        self.job, self.fault = job, fault
        self._output_path = environment.journal.directory / f"{job.name}.output"
        self._was_killed = False
        self.connection, child_connection = _FORK.Pipe()
        self.process = _FORK.Process(target=self._run_job, args=(environment, child_connection))
        self.process.start()
        child_connection.close()

    def kill_process(self):
        self._was_killed = True
        self.process.kill()

    def suspend_process(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def resume_process(self):
        if self.process.is_alive():
            os.kill(self.process.pid, signal.SIGCONT)
            with suppress(OSError):
                self.connection.send("resume")

    def join_process(self):
        """Waits for the exit, and returns its cause unless it was normal or `kill_process`."""
        self.process.join()
        self.connection.close()
        exit_code = self.process.exitcode
        if exit_code == 0 or (self._was_killed and exit_code == -signal.SIGKILL):
            return None
        path = self._get_output_path(self.process.pid)
        return {
            "job": self.job.name,
            "signal": signal.Signals(-exit_code).name if exit_code < 0 else None,
            "exit code": exit_code if exit_code > 0 else None,
            "stderr": path.read_text(errors="replace")[-_MAX_OUTPUT_LENGTH:]
            if path.exists()
            else "",
        }

    def _get_output_path(self, pid):
        return self._output_path.with_suffix(f".{pid}.log")

    def _detach_process(self):
        # When a process group with a stopped member becomes orphaned, as when the launching shell
        # exits, all of its members get SIGHUP. In its own session, a worker shares no group.
        os.setsid()
        if sys.platform == "linux":
            # Signals to the supervisor's group no longer reach the worker, so it dies with it.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdout = sys.stderr = self._get_output_path(os.getpid()).open("w", buffering=1)
        os.dup2(sys.stderr.fileno(), 2)
        faulthandler.enable()

    def _run_job(self, environment, connection):
        self._detach_process()
        failpoint_indexes = itertools.count()

        def trigger_failpoint(*_):
            if self.fault and next(failpoint_indexes) == self.fault.failpoint_index:
                connection.send(("failpoint", None))
                if not self.fault.delay_seconds:
                    connection.recv()

        try:
            trigger_failpoint()
            with testing.watch(trigger_failpoint):
                self.job.run_attempt(replace(environment, trigger_failpoint=trigger_failpoint))
            connection.send(("returned", None))
        except OrcaError as error:
            connection.send(("raised", error))
