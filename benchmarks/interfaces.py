"""Each of Orca's interfaces against dagster-iceberg: `python -m benchmarks.interfaces`.

A cost is the time of a Dagster run, less that of the same run with a no-op IO manager.
"""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import click
import polars as pl

from benchmarks import data
from benchmarks.data import DAYS
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.timing import Timer, cpu_option, print_header, print_row
from orca_core.iceberg.compat.metadata_files import clear_metadata_cache

BASELINE = "dagster-iceberg"


class Comparison:
    def __init__(self, directory, names, timer):
        self.implementations = {
            name: IMPLEMENTATIONS[name](directory / name.replace(" ", "-")) for name in names
        }
        self.timer = timer

    def measure_costs(self, operation):
        """Each implementation's cost in ms for `operation`, after a warm-up iteration."""
        self.run_on_all(lambda implementation: operation(implementation, self.timer.repeat_count))
        return self.timer.measure_each(operation, self.implementations)

    def run_on_all(self, operation):
        for implementation in self.implementations.values():
            operation(implementation)

    def measure_read(self, table, expected, **options):
        def read_rows(implementation, _):
            rows = implementation.read_table(table, **options)
            assert len(rows) == expected or implementation is self.implementations["no-op"], len(
                rows
            )

        return self.measure_costs(read_rows)

    def measure_sizes(self, table):
        """Each implementation's bytes of Parquet in a table."""
        return {
            name: sum(
                path.stat().st_size
                for path in implementation.home.glob(f"**/lake/{table}/**/*.parquet")
            )
            for name, implementation in self.implementations.items()
            if name != "no-op"
        }


def measure_daily(comparison, rows):
    days = data.split_by_day(rows)
    keys = list(days)

    def write_day(implementation, index, id_offset=0):
        key = keys[index % len(keys)]
        implementation.write_table("daily", data.offset_ids(days[key], id_offset), [key])

    def replace_day(implementation, iteration):
        write_day(implementation, iteration * 37, iteration + 1)

    def replace_uncached_day(implementation, iteration):
        clear_metadata_cache()
        write_day(implementation, iteration * 37 + 11, -iteration - 1)

    comparison.run_on_all(
        lambda implementation: implementation.write_table("warm_up", days[DAYS[0]], DAYS[:1])
    )
    timer = replace(comparison.timer, repeat_count=len(keys))
    yield (
        f"{len(keys)} daily partitions, one run each",
        timer.measure_each(write_day, comparison.implementations, statistics.mean),
    )
    yield "Bytes in those files", comparison.measure_sizes("daily")
    yield "Replace one day of those", comparison.measure_costs(replace_day)
    yield "The same, with no metadata cached", comparison.measure_costs(replace_uncached_day)
    yield "Read one day", comparison.measure_read("daily", len(days[keys[-1]]), days=keys[-1:])
    yield "Read every day", comparison.measure_read("daily", len(rows), days=keys)


def measure_large(comparison, rows):
    rows = data.repeat_rows(rows, 10)
    comparison.run_on_all(lambda implementation: implementation.write_table("large", rows))
    sizes = comparison.measure_sizes("large")
    yield (
        "Write ten times the rows",
        comparison.measure_costs(
            lambda implementation, index: implementation.write_table(
                "large", data.offset_ids(rows, index + 1)
            )
        ),
    )
    yield "Bytes in those files", sizes
    yield "Read them as Arrow", comparison.measure_read("large", len(rows))
    yield (
        "Read them as Polars",
        comparison.measure_read("large", len(rows), frame_type=pl.DataFrame),
    )


def measure_small(comparison, rows):
    yield (
        "Write 1,000 rows",
        comparison.measure_costs(
            lambda implementation, index: implementation.write_table(
                "small", data.offset_ids(rows[:1000], index)
            )
        ),
    )
    yield "Read them", comparison.measure_read("small", len(rows[:1000]))


def measure_upsert(comparison, rows):
    comparison.run_on_all(lambda implementation: implementation.write_table("merged", rows))
    row_count, seeds = min(5000, len(rows) // 4), range(comparison.timer.repeat_count + 1)
    changes = [data.generate_changes(rows, row_count, seed) for seed in seeds]

    def write_rows(implementation, iteration):
        implementation.write_table("merged", changes[iteration], upsert=True)

    yield f"Upsert {row_count:,} rows", comparison.measure_costs(write_rows)


JOBS = {
    job.__name__.removeprefix("measure_"): job
    for job in (measure_daily, measure_large, measure_small, measure_upsert)
}


def print_costs(job, costs):
    unit, scale = ("MB", 1e6) if job.startswith("Bytes") else ("ms", 1)
    cells = []
    for name, cost in costs.items():
        ratio = (
            f" ({costs[BASELINE] / cost:.2f}x)" if name != BASELINE and BASELINE in costs else ""
        )
        cells.append(f"{cost / scale:,.1f} {unit}{ratio}")
    print_row(job, *cells)


@click.command(help=__doc__)
@click.option(
    "--data",
    "dataset_names",
    type=click.Choice(data.DATASETS),
    multiple=True,
    default=list(data.DATASETS),
)
@click.option("--job", "jobs", type=click.Choice(JOBS), multiple=True, default=list(JOBS))
@click.option("--without", type=click.Choice(list(IMPLEMENTATIONS)[1:]), multiple=True)
@click.option("--days", "day_count", type=click.IntRange(1, len(DAYS)), default=len(DAYS))
@click.option("--repeats", "repeat_count", default=3, help="Iterations for each median.")
@cpu_option
def main(dataset_names, jobs, without, day_count, **timer_options):
    names = [name for name in IMPLEMENTATIONS if name not in without]
    for name in dataset_names:
        rows = data.select_days(data.DATASETS[name](), day_count)
        print_header(name, *names[1:])
        for job in jobs:
            with tempfile.TemporaryDirectory() as directory:
                comparison = Comparison(Path(directory), names, Timer(**timer_options))
                for title, costs in JOBS[job](comparison, rows):
                    print_costs(title, costs)
        print()


if __name__ == "__main__":
    main()
