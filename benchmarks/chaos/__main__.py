"""python -m benchmarks.chaos --faults 1000 --seed 1"""

import argparse
import faulthandler
import json
import signal
import sys
import tempfile
import time
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from pyiceberg.catalog.sql import SqlCatalog
from sqlalchemy import NullPool, create_engine

from benchmarks.chaos.jobs import JOB_TYPES
from benchmarks.chaos.jobs.base import NAMESPACES, Environment
from benchmarks.chaos.journal import Journal
from benchmarks.chaos.supervisor import Supervisor
from orca_core import Lake
from orca_core.iceberg import catalogs
from tests.support.postgres import Postgres

WORKER_LEASE_TIMEOUT_SECONDS = 2


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos")
    parser.add_argument("--faults", type=int, default=1000, help="start no job after this many")
    parser.add_argument("--seconds", type=float, default=3600, help="or after this long")
    parser.add_argument(
        "--drain-seconds", type=float, default=300, help="timeout for the last jobs"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=5, help="how many run concurrently")
    parser.add_argument("--directory", help="a new directory that keeps the warehouse and journal")
    return parser.parse_args()


def build_report(environment, supervisor):
    audits, violations = {}, {}
    for job_type, jobs in supervisor.jobs_by_type.items():
        unfinished_jobs = [job for job in supervisor.unfinished_jobs if job in jobs]
        audit = audits[job_type.__name__] = {"jobs": len(jobs)}
        if result := job_type.audit_tables(environment, jobs, unfinished_jobs):
            audit["rows checked"] = result.checked_row_count
            audit["rows of unfinished or failed runs"] = result.optional_row_count
            if result.violations:
                violations[job_type.__name__] = result.violations
    return {
        "faults": supervisor.fault_counts,
        "reruns": supervisor.rerun_counts,
        "worker errors": supervisor.error_counts,
        "job types": audits,
        "unfinished jobs": [job.name for job in supervisor.unfinished_jobs],
        "violations": violations,
        "worker deaths": supervisor.worker_deaths,
        "problems": supervisor.problems,
    }


def run_chaos(options, postgres, directory):
    # With the catalog in the same server, a restart also interrupts commits and their replies.
    properties = {"uri": postgres.create_database(), "warehouse": f"file://{directory}/warehouse"}
    lake_options = {
        "catalog": catalogs.named("chaos", {"type": "sql", **properties}),
        "state": postgres.create_database(),
    }
    catalog = SqlCatalog("chaos", **properties)
    # A pooled connection would survive neither a fork nor a restart.
    catalog.engine.dispose()
    catalog.engine = create_engine(properties["uri"], poolclass=NullPool)
    for namespace in NAMESPACES:
        catalog.create_namespace(namespace)
    journal = Journal(directory / "journal")
    journal.directory.mkdir(parents=True)
    environment = Environment(Lake(**lake_options), catalog, journal)
    worker_lake = Lake(**lake_options, stale_after=WORKER_LEASE_TIMEOUT_SECONDS)
    supervisor = Supervisor(environment, worker_lake, postgres, JOB_TYPES.values(), options.seed)
    supervisor.warm_up()
    supervisor.run_jobs(options.faults, options.jobs, options.seconds, options.drain_seconds)
    supervisor.catch_up()
    return build_report(environment, supervisor)


def main():
    options = parse_arguments()
    faulthandler.enable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start_time = time.monotonic()
    with (
        redirect_stdout(sys.stderr),
        Postgres() as postgres,
        nullcontext(options.directory)
        if options.directory
        else tempfile.TemporaryDirectory() as path,
    ):
        report = run_chaos(options, postgres, Path(path).resolve())
    print(json.dumps({**report, "seconds": round(time.monotonic() - start_time)}, indent=2))
    return int(any(report[key] for key in ("violations", "worker deaths", "problems")))


if __name__ == "__main__":
    sys.exit(main())
