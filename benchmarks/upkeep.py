"""A table after a simulated year of hourly appends, with and without maintenance.

python -m benchmarks.upkeep [--hours 8760] [--rows 2000] [--every 24] [--only with|without]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa

from orca_core import Lake, tables
from orca_core.iceberg.compat.metadata_files import clear_metadata_cache
from orca_core.iceberg.file_io import get_local_path
from orca_core.maintenance.options import MaintenanceOptions
from orca_core.maintenance.reachable_files import find_reachable_files

TABLE = "lake.events"
SAMPLES = 15
REAL_TIME = time.time


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float

    @classmethod
    def measure_call(cls, operation: Callable[[], object]) -> Cost:
        cpu, wall = time.process_time(), time.perf_counter()
        operation()
        return cls(time.process_time() - cpu, time.perf_counter() - wall)

    @classmethod
    def compute_median(cls, costs: list[Cost]) -> Cost:
        return cls(
            *(statistics.median(getattr(cost, name) for cost in costs) for name in ("cpu", "wall"))
        )

    def __str__(self) -> str:
        return f"{self.cpu * 1000:,.0f} ms CPU, {self.wall * 1000:,.0f} ms wall"


class Simulation:
    """A lake whose clock advances an hour at each commit, so that default retention applies."""

    def __init__(self, home: Path, rows: int) -> None:
        self.home, self.rows, self.hour = home, rows, 0
        self.lake = Lake(home)
        self.clock = patch("time.time", lambda: REAL_TIME() + 3600 * self.hour)

    def append_hour(self, lake: Lake | None = None) -> Cost:
        day = date(2025, 1, 1) + timedelta(hours=self.hour)
        random = np.random.default_rng(self.hour)
        events = pa.table(
            {
                "day": pa.repeat(day, self.rows),
                "id": np.arange(self.rows) + self.hour * self.rows,
                "user": random.integers(1 << 40, size=self.rows),
                "amount": random.random(self.rows),
                "latency": random.random(self.rows),
            }
        )

        def write_events() -> None:
            with (
                (lake or self.lake).run("hourly") as run,
                run.step("load", str(day), writes=[TABLE]) as ctx,
            ):
                tables.append(ctx, TABLE, events, partition_by="day")

        self.hour += 1
        with self.clock:
            return Cost.measure_call(write_events)

    def append_hour_cold(self) -> Cost:
        """As a new process would make it, with none of the table's metadata parsed yet."""
        clear_metadata_cache()
        with Lake(self.home) as lake:
            lake.catalog.list_namespaces()
            return self.append_hour(lake)

    def maintain(self) -> Cost:
        with self.clock:
            return Cost.measure_call(partial(self.lake.maintain, TABLE))

    def read_table(self) -> None:
        with (
            Lake(self.home) as lake,
            lake.run("reader", in_memory=True) as run,
            run.step("read", reads=[TABLE]) as ctx,
        ):
            assert tables.read(ctx, TABLE).num_rows == self.hour * self.rows

    def report_storage(self) -> None:
        table = self.lake.catalog.load_table(TABLE)
        lists = {snapshot.manifest_list for snapshot in table.snapshots()}
        data = find_reachable_files(table.io, lists, MaintenanceOptions()).contents
        needed = sum(Path(get_local_path(location) or "").stat().st_size for location in data)
        stored = [path for path in (self.home / "warehouse").rglob("*") if path.is_file()]
        size = sum(path.stat().st_size for path in stored)
        live = table.snapshots()[-1].summary["total-data-files"]
        print(f"  snapshots    {len(lists):,}; {live} live data files, {len(stored):,} in all")
        print(f"  storage      {size / 1e6:,.1f} MB, for {needed / 1e6:,.1f} MB of needed data")
        print(f"               {size / needed - 1:.1%} over (goal with maintenance: at most 20%)")


def run_simulation(directory: Path, hours: int, rows: int, every: int | None) -> None:
    year, maintenance_costs = Simulation(directory / "year", rows), []
    for hour in range(1, hours + 1):
        year.append_hour()
        if every and (hour % every == 0 or hour == hours):
            maintenance_costs.append(year.maintain())
    print(f"With maintenance every {every} hours" if every else "Without maintenance")
    year.report_storage()
    read_costs = [Cost.measure_call(year.read_table) for _ in range(3)]
    print(f"  read all     {Cost.compute_median(read_costs)}")
    if maintenance_costs:
        print(f"  maintenance  {Cost.compute_median(maintenance_costs[-5:])}")

    # Interleaved, so that other load on the machine affects both tables equally.
    new_table = Simulation(directory / "young", rows)
    for _ in range(100 - SAMPLES):
        new_table.append_hour()
    for name, append_hour in (
        ("same process", Simulation.append_hour),
        ("new process", Simulation.append_hour_cold),
    ):
        pairs = [(append_hour(new_table), append_hour(year)) for _ in range(SAMPLES)]
        hundredth, last = (Cost.compute_median(list(costs)) for costs in zip(*pairs, strict=True))
        print(f"  commit, {name}: the hundredth {hundredth}; the last {last}")
        print(f"               {last.cpu / hundredth.cpu:.2f} times the CPU (goal: at most 2)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=8760, help="how many commits")
    parser.add_argument("--rows", type=int, default=2000, help="rows in each commit")
    parser.add_argument("--every", type=int, default=24, help="hours between maintenance runs")
    parser.add_argument("--only", choices=["with", "without"])
    args = parser.parse_args()
    for variant, every in (("with", args.every), ("without", None)):
        if args.only in (None, variant):
            with tempfile.TemporaryDirectory() as directory:
                run_simulation(Path(directory), args.hours, args.rows, every)


if __name__ == "__main__":
    main()
