"""Starts the cluster, runs the example on it and on one machine, and compares their tables."""

import shutil
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import kombu
import sqlalchemy as sa

from orca_core import Lake
from orca_core.iceberg import catalogs
from orca_core.state.schema import attempts, commits
from tests.cluster.harness.processes import ManagedProcess, start_redis, wait_until
from tests.support.postgres import Postgres
from tests.support.s3 import S3


@dataclass(frozen=True)
class TableComparison:
    row_count: int
    snapshot_count: int
    attempt_count: int
    is_equal: bool


@dataclass(frozen=True)
class ClusterTestResult:
    tables: dict[str, TableComparison]
    local_files: list[str]
    """The files that the workers and the launcher wrote to their local directories."""

    @property
    def is_successful(self) -> bool:
        return all(table.is_equal for table in self.tables.values()) and not self.local_files


def run_cluster_test(directory: Path, month_count: int) -> ClusterTestResult:
    with ExitStack() as stack:
        start = stack.enter_context
        print("Starting Postgres, Redis, S3 and two Celery workers", flush=True)
        postgres, broker, s3 = (
            start(Postgres()),
            start(start_redis(directory / "redis")),
            start(S3()),
        )
        state = postgres.create_database()
        # On a busy machine, moto can take longer to answer than the client's default of 3 s.
        timeouts = {"s3.connect-timeout": "120", "s3.request-timeout": "120"}
        catalog = {"type": "sql", "uri": state, **s3.create_warehouse(), **timeouts}
        variables = {
            "CELERY_BROKER": broker,
            "DAGSTER_POSTGRES": postgres.create_database().replace("+psycopg", ""),
            # dagster-postgres leaves a connection open for each materialization that it stores
            # on its own, and a year's partitions would use up the server's.
            "DAGSTER_EVENT_BATCH_SIZE": "1000",
            "ORCA_STATE": state,
            "ORCA_CATALOG": "prod",
            **_to_environment_variables("prod", catalog),
        }
        workers = [
            start(ManagedProcess.create_worker(directory / f"worker-{n}", variables))
            for n in (1, 2)
        ]

        print(f"Running {month_count} of 12 months on the cluster", flush=True)
        launcher = ManagedProcess.create_launcher(directory / "launcher", month_count, variables)
        shutil.copy(Path(__file__).with_name("dagster.yaml"), launcher.directory / "dagster")
        host_directories = [process.directory for process in (launcher, *workers)]
        initial_files = _list_files(host_directories)
        _recover_from_worker_kill(start(launcher), workers, broker)
        new_files = sorted(
            str(file.relative_to(directory))
            for file in _list_files(host_directories) - initial_files
        )

        print("Running the same on one machine, with a lake in a directory", flush=True)
        start(
            ManagedProcess.create_launcher(directory / "local_run", month_count, {})
        ).wait_for_exit(0)
        local = start(Lake(directory / "local_run" / "orca", create=False))
        remote = start(Lake(catalog=catalogs.named("prod", catalog), state=state, create=False))
        names = {*local.catalog.list_tables("lake"), *remote.catalog.list_tables("lake")}
        datasets = sorted(map(".".join, names))
        return ClusterTestResult(
            {name: _compare_table(name, remote, local) for name in datasets}, new_files
        )


def _recover_from_worker_kill(
    launcher: ManagedProcess, workers: Sequence[ManagedProcess], broker: str
) -> None:
    wait_until(
        lambda: any(process.has_exited for process in (launcher, *workers)), "a worker to be killed"
    )
    for worker in filter(lambda worker: worker.has_exited, workers):
        worker.wait_for_exit(-signal.SIGKILL)
        print(f"{worker.directory.name} was killed after its commit to lake.audit", flush=True)
        # The other worker would redeliver the task like this after the visibility timeout.
        with kombu.Connection(broker, transport_options={"visibility_timeout": 0}) as connection:
            connection.default_channel.qos.restore_visible()
    launcher.wait_for_exit(0)


def _compare_table(dataset: str, remote: Lake, local: Lake) -> TableComparison:
    remote_table, local_table = (lake.catalog.load_table(dataset) for lake in (remote, local))
    order = [(name, "ascending") for name in local_table.schema().column_names]
    rows, expected = (
        table.scan().to_arrow().sort_by(order) for table in (remote_table, local_table)
    )
    last_attempt = (
        sa.select(sa.func.max(attempts.c.number))
        .join_from(commits, attempts, attempts.c.id == commits.c.attempt)
        .where(commits.c.dataset == dataset)
    )
    return TableComparison(
        rows.num_rows,
        len(remote_table.snapshots()),
        remote.state.read(lambda db: db.execute(last_attempt).scalar_one()),
        rows.equals(expected) and len(remote_table.snapshots()) == len(local_table.snapshots()),
    )


def _to_environment_variables(catalog: str, properties: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables from which PyIceberg configures `catalog`."""
    return {
        f"PYICEBERG_CATALOG__{catalog}__{name}".upper().replace(".", "__").replace("-", "_"): value
        for name, value in properties.items()
    }


def _list_files(directories: Sequence[Path]) -> set[Path]:
    return {path for directory in directories for path in directory.rglob("*") if path.is_file()}
