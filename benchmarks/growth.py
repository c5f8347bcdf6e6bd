"""How costs grow at ten times the size: `python -m benchmarks.growth`."""

import itertools
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import click
import pyarrow as pa

from benchmarks import data
from benchmarks.implementations import Core
from benchmarks.timing import Timer, cpu_option
from orca_core import Lake, tables
from orca_core.iceberg.compat.metadata_files import clear_metadata_cache


def measure_interleaved(timer, *operations):
    return timer.measure(dict(enumerate(operations))).values()


def print_row(title, small, large, unit="ms"):
    print(
        f"| {title} | {small:,.1f} {unit} | {large:,.1f} {unit} | {large / small:.1f}x |",
        flush=True,
    )


def with_cold_cache(operation):
    """As in a new process, which has yet to parse the table's list of snapshots."""
    return lambda iteration: (clear_metadata_cache(), operation(iteration))


def get_date(number):
    return data.FIRST_DAY + timedelta(days=number)


def set_dates(rows, days):
    return rows.set_column(rows.column_names.index("date"), "date", pa.array(days, pa.date32()))


def measure_history(directory, day_count, timer):
    """One snapshot and one partition for each day, and then the same with the snapshots expired."""
    rows, cores = data.load_flights()[:1000], [Core(directory / "year"), Core(directory / "decade")]
    for core, count in zip(cores, (day_count, 10 * day_count), strict=True):
        with Lake(core.home) as lake:
            for number in range(count):
                with (
                    lake.run("fill") as run,
                    run.step("days", str(get_date(number)), replaces=["lake.days"]) as ctx,
                ):
                    of_day = set_dates(rows, [get_date(number)] * len(rows))
                    tables.append(ctx, "lake.days", of_day, partition_by="date")

    id_offsets = itertools.count(1)

    def build_replace(core):
        def replace_day(iteration):
            core.write_table(
                "days",
                set_dates(
                    data.offset_ids(rows, next(id_offsets)),
                    [get_date(iteration * 23 % day_count)] * len(rows),
                ),
                [str(get_date(iteration * 23 % day_count))],
            )

        return replace_day

    def build_read(core):
        return lambda iteration: core.read_table(
            "days", [str(get_date(iteration * 23 % day_count))]
        )

    sizes = f"{day_count:,} and {10 * day_count:,}"
    for title in (f"{sizes} snapshots", f"{sizes} partitions, snapshots expired"):
        print_row(
            f"Replace one day, {title}", *measure_interleaved(timer, *map(build_replace, cores))
        )
        print_row(
            "The same, with no metadata cached",
            *measure_interleaved(timer, *map(with_cold_cache, map(build_replace, cores))),
        )
        print_row(f"Read one day, {title}", *measure_interleaved(timer, *map(build_read, cores)))
        print_row(
            "The same, with no metadata cached",
            *measure_interleaved(timer, *map(with_cold_cache, map(build_read, cores))),
        )
        for core in cores:
            with Lake(core.home) as lake:
                lake.maintain("lake.days", keep=timedelta(0))


def measure_writes(directory, day_count, timer):
    core, rows = Core(directory), data.select_days(data.load_flights(), day_count)
    sizes = rows, data.repeat_rows(rows, 10)
    operations = [
        lambda index, value=value: core.write_table(f"rows_{len(value)}_{index}", value)
        for value in sizes
    ]
    print_row(
        f"Write {len(rows):,} and {10 * len(rows):,} rows", *measure_interleaved(timer, *operations)
    )

    def build_partitioned_write(count):
        days = [get_date(number) for number in range(count)]
        frame = set_dates(rows[: 80 * count], [value for value in days for _ in range(80)])
        return lambda iteration: core.write_table(
            f"days_{count}_{iteration}", frame, list(map(str, days))
        )

    print_row(
        f"Write {day_count:,} and {10 * day_count:,} partitions",
        *measure_interleaved(
            timer, build_partitioned_write(day_count), build_partitioned_write(10 * day_count)
        ),
    )


_PEAK_MEMORY_SCRIPT = """
import pathlib, re, sys, orca_core, pyarrow as pa
from benchmarks.implementations import Core
from benchmarks.data import DAYS
def read_megabytes(name):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(name + r":\\s*(\\d+)", status)[1]) / 1e3
rows = pa.ipc.open_file(pa.OSFile(sys.argv[1] + "/rows.arrow")).read_all()
before = read_megabytes("VmRSS")
Core(sys.argv[1]).write_table(sys.argv[2], rows, DAYS if sys.argv[2] == "by_day" else None)
print(rows.nbytes / 1e6, read_megabytes("VmHWM") - before)
"""


def measure_memory(directory, day_count, _):
    """In a fresh process, with the days shuffled so that the rows must be sorted."""
    rows = data.repeat_rows(data.select_days(data.load_flights(), day_count), 10).sort_by("flight")
    with pa.ipc.new_file(directory / "rows.arrow", rows.schema) as file:
        file.write(rows)
    for table, title in (("whole", "unpartitioned"), ("by_day", "partitioned by day")):
        printed = subprocess.check_output(
            [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, directory, table], text=True
        )
        frame, extra = map(float, printed.split())
        print_row(f"A frame, and the peak with its write, {title}", frame, frame + extra, "MB")


def measure_startup(_directory, _day_count, timer):
    def build_python_call(*arguments):
        return lambda _: subprocess.run(
            [sys.executable, *arguments], check=True, capture_output=True
        )

    imports = ("", ", dagster_iceberg.io_manager.arrow", ", orca_dagster")
    dagster_ms, baseline_ms, orca_ms = measure_interleaved(
        timer, *(build_python_call("-c", f"import dagster{value}") for value in imports)
    )
    print_row(
        "What dagster-iceberg and Orca add to `import dagster`",
        baseline_ms - dagster_ms,
        orca_ms - dagster_ms,
    )
    print_row(
        "`python` and `orca --help`",
        *measure_interleaved(
            timer, build_python_call("-c", ""), build_python_call("-m", "orca_core.cli", "--help")
        ),
    )


PARTS = {
    "history": measure_history,
    "writing": measure_writes,
    "memory": measure_memory,
    "starting": measure_startup,
}


@click.command(help=__doc__)
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=list(PARTS))
@click.option("--days", "day_count", type=click.IntRange(1, len(data.DAYS)), default=len(data.DAYS))
@click.option("--repeats", "repeat_count", default=5)
@cpu_option
def main(parts, day_count, **timer_options):
    print("| Measure | First | Second | Ratio |\n|---|---|---|---|")
    for part in parts:
        with tempfile.TemporaryDirectory() as directory:
            PARTS[part](Path(directory), day_count, Timer(**timer_options))


if __name__ == "__main__":
    main()
