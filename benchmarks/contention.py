"""Processes make 4 commits each, to their own partitions: `python -m benchmarks.contention`."""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import click

from benchmarks import data
from benchmarks.data import DAYS
from benchmarks.implementations import IMPLEMENTATIONS

COMMITS_PER_PROCESS = 4


def run_writer(name, home, number, days, start, results):
    """Retries each write until it commits, and counts the runs that failed."""
    implementation, failure_count = IMPLEMENTATIONS[name](home), 0
    implementation.write_table(f"warm_up_{number}", days[DAYS[0]], DAYS[:1])
    start.wait()
    for key in list(days)[1:]:
        while True:
            try:
                implementation.write_table("days", days[key], [key])
                break
            except Exception:
                failure_count += 1
    results.put((time.time(), failure_count))


def measure_contention(name, home, process_count):
    processes, days = (
        multiprocessing.get_context("forkserver"),
        data.split_by_day(data.load_flights()),
    )
    processes.set_forkserver_preload(["benchmarks.implementations"])
    implementation = IMPLEMENTATIONS[name](home)
    implementation.write_table("days", days[DAYS[0]], DAYS[:1])
    start, results = processes.Barrier(process_count + 1), processes.Queue()
    writers = []
    for number in range(process_count):
        keys = [DAYS[0], *DAYS[1 + number * COMMITS_PER_PROCESS :][:COMMITS_PER_PROCESS]]
        # A slice would be pickled with the whole year behind it.
        writer_days = {key: days[key].take(list(range(len(days[key])))) for key in keys}
        writers.append(
            processes.Process(
                target=run_writer, args=(name, home, number, writer_days, start, results)
            )
        )
        writers[-1].start()
    start.wait()
    start_time = time.time()
    end_times, failure_count = zip(*(results.get() for _ in writers), strict=True)
    for writer in writers:
        writer.join()
    keys = DAYS[: 1 + process_count * COMMITS_PER_PROCESS]
    assert name == "no-op" or len(implementation.read_table("days", keys)) == sum(
        len(days[key]) for key in keys
    )
    return max(end_times) - start_time, sum(failure_count)


@click.command(help=__doc__)
@click.option("--processes", "process_count", default=8)
@click.option("--repeats", "repeat_count", default=3)
def main(process_count, repeat_count):
    measured = {name: [] for name in ("no-op", "dagster-iceberg", "IO manager")}
    for _ in range(repeat_count):
        for name, results in measured.items():
            with tempfile.TemporaryDirectory() as directory:
                results.append(measure_contention(name, Path(directory), process_count))
    overhead = statistics.median(seconds for seconds, _ in measured.pop("no-op"))
    for name, results in measured.items():
        cost = statistics.median(seconds for seconds, _ in results) - overhead
        print(
            f"{name}: {cost:.2f} s until all committed; "
            f"failed runs: {[failure_count for _, failure_count in results]}"
        )


if __name__ == "__main__":
    main()
