"""The artifacts of tests/java/pom.xml, and Iceberg's reference REST catalog server."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

BUILD_DIRECTORY = Path(__file__).parents[1] / "java" / "target"
JVM_OPTIONS = [
    # A test's JVM is short-lived, so the optimising compiler costs more CPU than it saves.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    # Verifying the pinned jars' classes takes about a quarter of Spark's start.
    "-XX:-PrintWarnings",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    "-Djava.net.preferIPv4Stack=true",
]


def _locate_java():
    java_home = os.environ.get("JAVA_HOME")
    return shutil.which("java", path=java_home and str(Path(java_home, "bin")))


def find_skip_reason():
    """Returns why Java can't be used, or None if it and the artifacts are installed."""
    if not _locate_java():
        return "Java isn't installed"
    if not (BUILD_DIRECTORY / "classes" / "LoopbackRestServer.class").exists():
        return "Iceberg's jars are missing: run `mvn -f tests/java/pom.xml compile`"
    return None


def find_java():
    """Returns the `java` executable, or skips the test if it or the artifacts are missing."""
    if reason := find_skip_reason():
        pytest.skip(reason)
    return _locate_java()


def list_jars(component):
    """Returns the jars of `component`, which is "spark" or "rest-server"."""
    return sorted(str(path) for path in (BUILD_DIRECTORY / component).glob("*.jar"))


class JavaRestServer:
    """One JVM that serves any number of independent catalogs, each on its own loopback port."""

    def __enter__(self):
        class_path = os.pathsep.join([str(BUILD_DIRECTORY / "classes"), *list_jars("rest-server")])
        self.process = subprocess.Popen(
            [find_java(), *JVM_OPTIONS, "-Xmx256m", "-cp", class_path, "LoopbackRestServer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)

    @contextmanager
    def serve_catalog(self, directory):
        """Yields the properties of an empty catalog whose files are in `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        port = int(self._send_command(f"start {directory}"))
        try:
            yield {"type": "rest", "uri": f"http://127.0.0.1:{port}"}
        finally:
            self._send_command(f"stop {directory}")

    def _send_command(self, command):
        print(command, file=self.process.stdin, flush=True)
        response = self.process.stdout.readline()
        assert response, f"the REST server exited on {command!r}"
        return response
