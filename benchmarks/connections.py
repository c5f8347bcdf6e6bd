"""Many steps at once on one Postgres server, which holds the state and the catalog.

python -m benchmarks.connections [--steps 50] [--compute 20]
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import accumulate
from multiprocessing.synchronize import Barrier
from queue import Queue

from orca_core import Lake, tables  # isort: skip (loads sqlite3, which must come before PyArrow)

import pyarrow as pa
import sqlalchemy as sa

from orca_core.iceberg import catalogs
from orca_core.model.identity import StepDefinition
from tests.support.postgres import Postgres

PRELOADED = [
    *(f"orca_core.{name}" for name in ("run", "single_host", "iceberg.catalogs", "lake", "tables")),
    *("pandas", "psycopg", "sqlalchemy.dialects.postgresql"),
]

type Span = tuple[float, float]


@dataclass(frozen=True)
class LakeConfig:
    state: str
    catalog: dict[str, str]

    def run_step(self, source: str, target: str, key: str, compute_seconds: float) -> Span:
        """Opens a new Lake, as a Dagster step does. Returns the interval of its computation."""
        with Lake(catalog=catalogs.named("prod", self.catalog), state=self.state) as lake:
            step = StepDefinition("bench", target, key, [key], reads=[source], replaces=[target])
            run = target.partition(".")[0]
            attempt = lake.begin_attempt(step, run)
            rows = tables.read(attempt.ctx, source) if source else pa.table({"v": range(1000)})
            computing = time.monotonic(), time.monotonic() + compute_seconds
            time.sleep(compute_seconds)
            rows = rows.select(["v"]).append_column("key", pa.repeat(key, len(rows)))
            tables.append(attempt.ctx, target, rows, partition_by="key")
            attempt.end("succeeded")
        return computing


def run_instrumented_step(
    config: LakeConfig,
    target: str,
    key: str,
    compute_seconds: float,
    start: Barrier,
    results: Queue[object],
) -> None:
    """Reports when each of a step's connections was requested, and when it was closed."""
    spans: list[Span] = []

    @sa.event.listens_for(sa.Engine, "do_connect")
    def record_connect(_dialect, record, *_) -> None:
        record.info["opened"] = time.monotonic()

    @sa.event.listens_for(sa.Pool, "close")
    def record_close(_connection, record) -> None:
        spans.append((record.info["opened"], time.monotonic()))

    start.wait()
    try:
        results.put((config.run_step("seed.source", target, key, compute_seconds), spans))
    except Exception as error:
        print(f"Step {key} failed: {error!r}", file=sys.stderr)
        results.put((None, spans))


def compute_peak(spans: list[Span]) -> int:
    changes = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    return max(accumulate(change for _, change in changes))


def measure_connections(
    config: LakeConfig, name: str, targets: list[str], compute_seconds: float
) -> None:
    # A forked process starts with its imports done, so the steps really do start together.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(PRELOADED)
    start, results = processes.Barrier(len(targets)), processes.Queue()
    for key, target in enumerate(targets):
        arguments = config, target, str(key), compute_seconds, start, results
        processes.Process(target=run_instrumented_step, args=arguments, daemon=True).start()
    reports = [results.get() for _ in targets]
    finished = [(computing, step) for computing, step in reports if computing]
    steps = [step for _, step in reports]
    spans = [span for step in steps for span in step]
    durations_ms = sorted(1000 * (end - opened) for opened, end in spans)
    counts = [len(step) for step in steps]
    while_computing = sum(
        max(0, min(end, until) - max(opened, since))
        for (since, until), step in finished
        for opened, end in step
    )
    print(
        f"| {name} | {compute_peak(spans)} | {while_computing / compute_seconds:.2f} "
        f"| {max(map(compute_peak, steps))} "
        f"| {statistics.median(counts):.0f} ({max(counts)}) "
        f"| {statistics.median(durations_ms):,.0f} ({durations_ms[-1]:,.0f}) "
        f"| {len(steps) - len(finished)} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument(
        "--compute",
        dest="compute_seconds",
        type=float,
        default=20,
        help="seconds from read to write",
    )
    options = parser.parse_args()
    with Postgres() as postgres, tempfile.TemporaryDirectory() as warehouse:
        url = postgres.create_database()
        config = LakeConfig(url, {"uri": url, "warehouse": f"file://{warehouse}"})
        config.run_step("", "seed.source", "all", 0)
        print(
            "| Steps | Open at the peak | Open while computing, mean | Open per step, peak "
            "| Opened per step, median (most) | Held in ms, median (longest) | Failed |\n"
            + "|---" * 7
            + "|"
        )
        step_indexes = range(options.steps)
        for name, targets in {
            "1": ["alone.table"],
            f"{options.steps}, a table each": [f"apart.table_{n}" for n in step_indexes],
            f"{options.steps}, on one table": ["together.table" for _ in step_indexes],
        }.items():
            measure_connections(config, name, targets, options.compute_seconds)


if __name__ == "__main__":
    main()
