"""Runs the example on Celery, Postgres and S3, kills a worker, and compares with a local run."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.cluster.harness.runner import run_cluster_test
from tests.support.postgres import find_binary_directory

parser = argparse.ArgumentParser("python -m tests.cluster.harness", description=__doc__)
parser.add_argument("--months", type=int, choices=range(1, 13), default=12, metavar="1..12")
month_count = parser.parse_args().months
if not (find_binary_directory() and shutil.which("redis-server")):
    sys.exit("Postgres and Redis are required. On Debian: apt-get install postgresql redis-server")

# These signals must stop the servers, as SIGINT does.
for signal_number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(signal_number, signal.default_int_handler)

try:
    with tempfile.TemporaryDirectory(prefix="orca-cluster-") as directory:
        result = run_cluster_test(Path(directory), month_count)
except KeyboardInterrupt:
    sys.exit("Interrupted. Everything has been stopped.")

print(f"\n{'Table':<15}{'Rows':>8}{'Snapshots':>11}{'Attempts':>10}  Equal to the local run's")
for name, table in result.tables.items():
    counts = f"{table.row_count:>8,}{table.snapshot_count:>11}{table.attempt_count:>10}"
    print(f"{name:<15}{counts}  {'yes' if table.is_equal else 'NO'}")
print(f"\nFiles on the cluster's own disks: {', '.join(result.local_files) or 'none'}")
sys.exit(0 if result.is_successful else 1)
