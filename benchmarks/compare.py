"""Orca against delta-rs, DuckLake and dagster-iceberg: `python -m benchmarks.compare`.

Prints one Markdown table, and fails if a library returns other rows than were written.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import data, synthetic
from benchmarks.data import DAYS
from benchmarks.implementations import DagsterIceberg, IOManager, NoOpImplementation
from benchmarks.latency import start_remote_servers
from benchmarks.libraries import LIBRARIES, PyIceberg
from benchmarks.timing import NO_OP, Timer, cpu_option, print_header, print_row
from orca_core.iceberg.compat.metadata_files import clear_metadata_cache

UPSERT_COUNT = 10
ROUND_TRIP_SECONDS = 0.010


@dataclass(frozen=True)
class Comparison:
    directory: Path
    timer: Timer
    shape: str
    rows: pa.Table
    libraries: dict

    def generate_rows(self, ids, seed):
        return synthetic.SHAPES[self.shape](ids, seed)

    def measure(self, operation, implementations, repeat_factor=1, **timer_options):
        timer_options.setdefault("repeat_count", 1 + (self.timer.repeat_count - 1) * repeat_factor)
        return replace(self.timer, **timer_options).measure_each(operation, implementations)

    def measure_read(self, libraries, table, expected, where=None, repeat_factor=1):
        verify_rows(libraries, lambda library: library.read_rows(table, where), expected)
        return self.measure(
            lambda library, _: library.read_rows(table, where), libraries, repeat_factor
        )

    def measure_sizes(self, table):
        return {name: library.measure_size(table) / 1e6 for name, library in self.libraries.items()}


def verify_rows(implementations, read_rows, expected):
    expected_digest = synthetic.compute_digest(expected, expected.schema)
    for name, implementation in implementations.items():
        if name != NO_OP:
            digest = synthetic.compute_digest(read_rows(implementation), expected.schema)
            if digest != expected_digest:
                raise click.ClickException(
                    f"{name} returned the row count and hash {digest}, not {expected_digest}."
                )


def measure_unpartitioned(comparison):
    rows, libraries = comparison.rows, comparison.libraries
    yield (
        f"Write {len(rows):,} rows of {rows.num_columns} columns",
        comparison.measure(
            lambda library, index: library.create_table(f"flat_{index}", rows), libraries
        ),
    )
    yield "Size of those files", comparison.measure_sizes("flat_0")
    yield "Read them all", comparison.measure_read(libraries, "flat_0", rows)

    start, length = len(rows) * 2 // 5, min(10_000, len(rows) // 2)
    expected = rows.filter((pc.field("id") >= start) & (pc.field("id") < start + length))
    where = f"id >= {start} and id < {start + length}"
    yield (
        f"Read a range of {length:,} rows",
        comparison.measure_read(libraries, "flat_0", expected, where, repeat_factor=3),
    )
    yield from measure_upserts(comparison, "flat_0")


def measure_upserts(comparison, table):
    rows, applied_changes = comparison.rows, {}
    libraries = {
        name: library
        for name, library in comparison.libraries.items()
        if not isinstance(library, PyIceberg)
    }

    def measure_batches(row_count, repeat_count):
        seeds = range(len(applied_changes) + 1, len(applied_changes) + 1 + repeat_count)
        for seed in seeds:
            ids = synthetic.sample_ids(len(rows), row_count, seed)
            applied_changes[seed] = comparison.generate_rows(ids, seed)
        times = comparison.measure(
            lambda library, index: library.upsert_rows(table, applied_changes[seeds[index]]),
            libraries,
            repeat_count=repeat_count,
            timeout_seconds=float("inf"),
        )
        return f"Upsert {row_count:,} scattered rows", times | {"dagster-iceberg": "takes minutes"}

    def compute_expected_rows():
        all_rows = pa.concat_tables([rows, *applied_changes.values()])
        last_indexes = np.empty(len(rows), np.int64)
        last_indexes[all_rows["id"].to_numpy()] = np.arange(len(all_rows))
        is_current = np.zeros(len(all_rows), bool)
        is_current[last_indexes] = True
        return all_rows.filter(is_current)

    yield measure_batches(min(1000, len(rows) // 10), UPSERT_COUNT)
    yield (
        "Read them all after ten such upserts",
        comparison.measure_read(libraries, table, compute_expected_rows()),
    )
    yield measure_batches(len(rows) // 100, comparison.timer.repeat_count)
    verify_rows(libraries, lambda library: library.read_rows(table), compute_expected_rows())


def measure_partitioned(comparison):
    rows, libraries = comparison.rows, comparison.libraries
    times = comparison.measure(
        lambda library, index: library.create_table(f"months_{index}", rows, "month"), libraries
    )
    verify_rows(libraries, lambda library: library.read_rows("months_0"), rows)
    yield f"Write them in {synthetic.MONTH_COUNT} interleaved partitions", times
    yield "Size of those files", comparison.measure_sizes("months_0")


def measure_append(comparison):
    batches, libraries = [], comparison.libraries
    for index in range(1 + 7 * comparison.timer.repeat_count):
        batches.append(comparison.generate_rows(np.arange(1000) + 1000 * index, index))
    for library in libraries.values():
        library.create_table("small", batches[-1])
    times = comparison.measure(
        lambda library, index: library.append_rows("small", batches[index]),
        libraries,
        repeat_count=len(batches) - 1,
        timeout_seconds=float("inf"),
    )
    verify_rows(libraries, lambda library: library.read_rows("small"), pa.concat_tables(batches))
    yield "Append 1,000 rows", times


def create_io_managers(directory):
    return {
        NO_OP: NoOpImplementation(directory),
        "Orca": IOManager(directory / "orca"),
        "dagster-iceberg": DagsterIceberg(directory / "dagster-iceberg"),
    }


def measure_new_process(comparison):
    io_managers = create_io_managers(comparison.directory)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    script, first_ids = Path(__file__).with_name("small_step.py"), {}

    def run_step(name, index):
        first_ids[name] = 1000 * index
        command = [sys.executable, "-P", script, name, io_managers[name].home, str(1000 * index)]
        subprocess.run(command, env=environment, check=True, capture_output=True)

    # Creates the tables, and compiles the modules.
    for name in io_managers.keys() - {NO_OP}:
        run_step(name, -1)
    # The no-op takes most of each time, so the difference needs many samples.
    times = comparison.measure(
        run_step, {name: name for name in io_managers}, repeat_factor=7, timeout_seconds=150
    )
    expected = pa.table({"id": np.arange(1000) + first_ids["Orca"]})
    verify_rows(io_managers, lambda io_manager: io_manager.read_table("small"), expected)
    yield "IO manager: a small step in a new process", times


def measure_remote(comparison):
    days, written_days = data.split_by_day(data.load_flights()), {}

    def add_day(io_manager, _):
        # A step's process has no cached metadata.
        clear_metadata_cache()
        keys = written_days.setdefault(io_manager, [])
        keys.append(DAYS[len(keys)])
        io_manager.write_table("days", days[keys[-1]], keys[-1:])

    with start_remote_servers() as servers:
        properties = {"uri": servers.database_url, **servers.s3_properties}
        io_managers = {
            NO_OP: NoOpImplementation(comparison.directory),
            "Orca": IOManager(comparison.directory, properties, servers.database_url),
            "dagster-iceberg": DagsterIceberg(comparison.directory, properties),
        }
        comparison.measure(add_day, io_managers, repeat_factor=2)
        servers.round_trip_seconds.value = ROUND_TRIP_SECONDS
        times = comparison.measure(add_day, io_managers, repeat_factor=2)
        servers.round_trip_seconds.value = 0
        keys = written_days[io_managers["Orca"]]
        expected = pa.concat_tables(days[key] for key in keys)
        verify_rows(io_managers, lambda io_manager: io_manager.read_table("days", keys), expected)
    yield "IO manager: add a day on Postgres and S3, 10 ms away", times


def measure_year(comparison):
    days = data.split_by_day(data.load_flights()[: len(comparison.rows)])
    rows, keys = pa.concat_tables(days.values()).combine_chunks(), list(days)
    io_managers = create_io_managers(comparison.directory)

    def write_year(io_manager, index):
        io_manager.write_table("year", data.offset_ids(rows, index), keys)

    comparison.measure(write_year, io_managers, repeat_count=1)
    times = comparison.measure(
        lambda value, index: write_year(value, index + 1),
        io_managers,
        repeat_factor=3,
        timeout_seconds=90,
    )
    expected = rows.drop_columns("id")
    verify_rows(io_managers, lambda io_manager: io_manager.read_table("year", keys), expected)
    yield f"IO manager: {len(keys)} daily partitions in one run", times


JOBS = {
    "unpartitioned": measure_unpartitioned,
    "partitioned": measure_partitioned,
    "append": measure_append,
    "new-process": measure_new_process,
    "remote": measure_remote,
    "year": measure_year,
}


def print_result(title, results):
    unit = "MB" if title.startswith("Size") else "ms"
    values = [results.get(name, "") for name in LIBRARIES]
    cells = [
        value if isinstance(value, str) else f"{value:,.{1 if value < 100 else 0}f} {unit}"
        for value in values
    ]
    peer_values = [value for value in values[1:] if not isinstance(value, str)]
    print_row(title, *cells, f"{min(peer_values) / values[0]:.2f}" if peer_values else "")


@click.command(help=__doc__)
@click.option("--rows", "row_count", type=click.IntRange(2000), default=6_000_000)
@click.option("--shape", type=click.Choice(synthetic.SHAPES), default="line-items")
@click.option("--job", "jobs", type=click.Choice(JOBS), multiple=True, default=list(JOBS))
@click.option("--without", type=click.Choice(list(LIBRARIES)[1:]), multiple=True)
@click.option("--repeats", "repeat_count", default=3, help="Short jobs repeat more often.")
@click.option(
    "--timeout", "timeout_seconds", default=25, help="Seconds until a job stops repeating."
)
@cpu_option
def main(row_count, shape, jobs, without, **timer_options):
    rows = synthetic.SHAPES[shape](np.arange(row_count), 0)
    print_header("Job", *LIBRARIES, "Best peer / Orca")
    for job in jobs:
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            libraries = {
                name: stack.enter_context(closing(library(Path(directory, "libraries", name))))
                for name, library in LIBRARIES.items()
                if name not in without
            }
            for library in libraries.values():
                library.create_table("warm_up", rows[:1000])
            comparison = Comparison(Path(directory), Timer(**timer_options), shape, rows, libraries)
            for title, results in JOBS[job](comparison):
                print_result(title, results)


if __name__ == "__main__":
    main()
