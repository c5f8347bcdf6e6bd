"""Processes that simulate hosts, each with a separate working directory."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from tests.support.postgres import find_free_port

_PROJECT_ROOT = Path(__file__).parents[3]
_CELERY_CONFIG_DIRECTORY = _PROJECT_ROOT / "example_repo" / "deployment"
_TIMEOUT_SECONDS = 900
_EXCLUDED_VARIABLE_PREFIXES = ("AWS_", "CELERY_", "DAGSTER_", "ORCA_", "PYICEBERG_")


class ManagedProcess:
    """Runs a command in `directory`, and kills its process group when the block exits."""

    def __init__(
        self, directory: Path, command: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        self.directory, self.log_path = directory, directory.with_suffix(".log")
        (directory / "dagster").mkdir(parents=True, exist_ok=True)
        self._command = command
        self._environment = {
            **{
                k: v for k, v in os.environ.items() if not k.startswith(_EXCLUDED_VARIABLE_PREFIXES)
            },
            "PYTHONPATH": os.pathsep.join([str(_PROJECT_ROOT), str(_CELERY_CONFIG_DIRECTORY)]),
            "HOME": str(directory),
            "ORCA_HOME": str(directory / "orca"),
            "DAGSTER_HOME": str(directory / "dagster"),
            "DAGSTER_DISABLE_TELEMETRY": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **variables,
        }

    @classmethod
    def create_worker(cls, directory: Path, variables: Mapping[str, str]) -> Self:
        celery = [sys.executable, "-m", "celery", "--app=dagster_celery.app", "worker"]
        options = [
            f"--hostname={directory.name}",
            "--concurrency=1",
            "--include=tests.cluster.harness.faults",
        ]
        return cls(directory, [*celery, *options, "--loglevel=INFO"], variables)

    @classmethod
    def create_launcher(
        cls, directory: Path, month_count: int, variables: Mapping[str, str]
    ) -> Self:
        code = f"from tests.cluster.harness.launcher import launch_runs; launch_runs({month_count})"
        return cls(directory, [sys.executable, "-c", code], variables)

    def __enter__(self) -> Self:
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self.directory,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def wait_for_exit(self, expected_status: int) -> None:
        wait_until(lambda: self.has_exited, f"{self.directory.name} to exit")
        if self.process.returncode != expected_status:
            raise RuntimeError(
                f"{self.directory.name} exited with status {self.process.returncode}:\n"
                + self.log_path.read_text(errors="replace")[-6000:]
            )


@contextmanager
def start_redis(directory: Path) -> Iterator[str]:
    """Starts a Redis server and yields its URL."""
    port = find_free_port()

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with ManagedProcess(directory, command, {}) as server:
        wait_until(lambda: server.has_exited or is_listening(), "Redis to start")
        if server.has_exited:
            server.wait_for_exit(0)
        yield f"redis://127.0.0.1:{port}/0"


def wait_until(condition: Callable[[], bool], description: str) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {_TIMEOUT_SECONDS} s waiting for {description}.")
        time.sleep(0.1)
