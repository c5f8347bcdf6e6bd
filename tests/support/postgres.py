"""A temporary Postgres server on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg


def find_binary_directory():
    """Returns the directory of the Postgres executables, or None if it isn't installed."""
    paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    return paths[-1] and Path(paths[-1]).resolve().parent


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    def __init__(self):
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="orca-postgres-"))
        # Postgres does not run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.directory, self.user)

    def __enter__(self):
        self._run_program(
            "initdb", "-D", "data", "-U", "orca", "-A", "trust", "-E", "UTF8", "--no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(check=False)
        shutil.rmtree(self.directory)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run_program("pg_ctl", "-D", "data", "-o", options, "-l", "log", "-w", "start")

    def stop(self, check=True):
        """Shuts down immediately, as in a crash."""
        self._run_program("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop", check=check)

    def create_database(self):
        """Returns the URL of an empty database."""
        name = self._create_object("DATABASE")
        return f"postgresql+psycopg://orca@127.0.0.1:{self.port}/{name}"

    def create_schema(self):
        """Returns the URL of an empty schema, which is much quicker to create and to delete."""
        options = f"-csearch_path%3D{self._create_object('SCHEMA')}"
        return f"postgresql+psycopg://orca@127.0.0.1:{self.port}/postgres?options={options}"

    def _create_object(self, object_type):
        name = f"db_{uuid.uuid4().hex}"
        url = f"postgresql://orca@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(url, autocommit=True) as db:
            db.execute(f"CREATE {object_type} {name}")
        return name

    def _run_program(self, program, *arguments, check=True):
        command = [find_binary_directory() / program, *arguments]
        subprocess.run(
            command, cwd=self.directory, user=self.user, check=check, capture_output=True
        )
