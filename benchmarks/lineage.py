"""Times lineage's questions as the record grows: `python -m benchmarks.lineage`.

The record is a chain of four hourly tables, each made from the same hour of the one before. It is
loaded straight into the state database, as a million real commits would take hours.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import batched
from typing import Any

import psutil
import sqlalchemy as sa
from rich.console import Console
from rich.table import Table

from orca_core import Lake, TableSnapshot, lineage
from orca_core.lineage import SnapshotRef
from orca_core.model import range_index
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import IntervalSet, RowSet
from orca_core.model.snapshots import ReadCoverage
from orca_core.model.summary import CommitSummary, get_property_key
from orca_core.state import State, schema
from orca_core.state.commit_store import compute_key_id
from tests.support.postgres import Postgres

CHAIN = ("lake.a", "lake.b", "lake.c", "lake.d")
HOUR = 3_600_000_000
DIAMONDS = 20

type Row = dict[str, Any]


def get_snapshot_ref(dataset: str, index: int) -> SnapshotRef:
    """The ids are scattered, as Iceberg's are."""
    seed = zlib.crc32(dataset.encode()) * 2**24 + index
    return SnapshotRef(dataset, seed * 0x9E3779B97F4A7C15 % 2**63)


def iter_run_rows(
    table_uuids: Mapping[str, str], index: int, key: str, row_set: RowSet
) -> Iterator[tuple[sa.Table, Row]]:
    """Yields the records of a run that replaces `key` in each table of a chain of datasets."""
    rows, cell = row_set.dumps(), range_index.compute_index_key(row_set)
    run, seconds, hashed_key = index + 1000, index * 3600.0, compute_key_id([key])
    summary = CommitSummary(
        run=run, operation_type=OperationType.REPLACE, keys=(key,), rows=row_set
    ).to_properties()
    source: Row = {}
    for dataset, table_uuid in table_uuids.items():
        ref = vars(get_snapshot_ref(dataset, index))
        name = f"{ref['snapshot']:016x}" * 2
        order = {"sequence": index + 1, "timestamp_ms": index * 3_600_000}
        step = {"run": run, "pipeline": "hourly", "name": dataset, "partition": key}
        yield schema.steps, {"id": name, "started": seconds, **step}
        attempt = {"id": name, "step": name, "number": 1, "code": "v1", "partitions": key}
        outcome = {"outcome": "succeeded", "error": "", "started": seconds, "ended": seconds}
        yield schema.attempts, {**attempt, "external_id": name, "lease": name, **outcome}
        yield schema.snapshots, {**ref, "table_uuid": table_uuid, **order, "expired": False}
        yield schema.commits, {**ref, "attempt": name, "location": dataset}
        detail = {"location": dataset, **order, "parent": None}
        detail |= {"summary": {**summary, get_property_key("step"): dataset}}
        detail |= {"files": [], "removed": [], "carried": {}, "key_rows": {key: rows}}
        write = {"table_uuid": table_uuid, "attempt": name, "family": name, "key_id": hashed_key}
        write |= {"kind": "replace", "started": index, "state": "made", "intended": seconds}
        yield (
            schema.writes,
            {**ref, **write, "position": index + 1, "cell": cell, "detail": json.dumps(detail)},
        )
        if source:
            covered = {"rows": rows, "keys": key, "filter": "", "cell": cell, "key_rows": "{}"}
            yield schema.reads, {"attempt": name, "id": name, **source, **covered}
        source = {**ref, "location": dataset}


def get_hour_rows(hour: int) -> RowSet:
    return RowSet.from_conjunction({"1": IntervalSet.from_range(hour * HOUR, (hour + 1) * HOUR)})


def iter_hourly_rows(hours: range) -> Iterator[tuple[sa.Table, Row]]:
    for hour in hours:
        yield from iter_run_rows(
            {name: name for name in CHAIN}, hour, str(hour), get_hour_rows(hour)
        )


def insert_rows(db: sa.Connection, table: sa.Table, rows: list[Row]) -> None:
    into = f"{table.name} ({', '.join(map(json.dumps, rows[0]))})"
    values = [tuple(row.values()) for row in rows]
    if db.dialect.name == "sqlite":
        db.exec_driver_sql(f"INSERT INTO {into} VALUES ({', '.join('?' * len(rows[0]))})", values)
        return
    with db.connection.cursor().copy(f"COPY {into} FROM STDIN") as copy:
        for row in values:
            copy.write_row(row)


def populate_state(state: State, records: Iterable[tuple[sa.Table, Row]]) -> None:
    indexes = [index for table in schema.metadata.sorted_tables for index in table.indexes]
    with state.engine.begin() as db:
        if state.is_embedded:
            db.exec_driver_sql("PRAGMA cache_size = -1000000")
            db.exec_driver_sql("BEGIN")
        for index in indexes:
            index.drop(db)
        for batch in batched(records, 100_000, strict=False):
            results = defaultdict(list)
            for table, row in batch:
                results[table].append(row)
            for table, rows in results.items():
                insert_rows(db, table, rows)
        for index in indexes:
            index.create(db)
        if not state.is_embedded:
            # As autovacuum would have. Nothing ever does this for SQLite.
            db.exec_driver_sql("ANALYZE")
    state.close()


def stack_diamonds(lake: Lake) -> tuple[SnapshotRef, SnapshotRef]:
    """The first and the last snapshot, between which there are 2**20 paths."""
    with lake.run("diamonds") as run:

        def step(dataset: str, number: int, *inputs: SnapshotRef) -> SnapshotRef:
            with run.step(dataset, str(number)) as ctx:
                for at in inputs:
                    ctx.pin(at.dataset, at.snapshot, at.dataset)
                ctx.committed(dataset, number, dataset)
            return SnapshotRef(dataset, number)

        first = last = step("d.join", 0)
        for number in range(1, DIAMONDS + 1):
            last = step(
                "d.join", number, step("d.left", number, last), step("d.right", number, last)
            )
    return first, last


def measure_duration(
    ask: Callable[[], object], processes: list[psutil.Process], repeats: int = 40
) -> str:
    """The best wall time and the mean CPU time, which other work on the machine disturbs least."""

    def get_cpu_seconds() -> float:
        # Postgres serves each connection in a child, whose time counts once it has ended.
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    before, times = get_cpu_seconds(), []
    for _ in range(repeats):
        began = time.perf_counter()
        ask()
        times.append(time.perf_counter() - began)
    time.sleep(0.2)
    return f"{min(times) * 1000:.1f} ({(get_cpu_seconds() - before) / repeats * 1000:.1f})"


def measure_queries(
    lake: Lake,
    hours: int,
    diamonds: tuple[SnapshotRef, SnapshotRef],
    processes: list[psutil.Process],
) -> dict[str, str]:
    """Each question is about an old hour, and is checked for the size of its answer."""
    state, hour = lake.state, hours // 3
    key, top, bottom = (
        str(hour),
        get_snapshot_ref(CHAIN[0], hours - 1),
        get_snapshot_ref(CHAIN[3], hours - 1),
    )
    with lake.run("probe") as run, run.step("probe") as ctx:
        newest = TableSnapshot("lake.d", bottom.snapshot, "lake.d", "lake.d", sequence=hours)
        ctx.session.record_read(newest, ReadCoverage(get_hour_rows(hour), (key,)))
        questions: dict[str, tuple[int, Callable[[], list[Any]]]] = {
            "back": (4, lambda: lineage.back(state, get_snapshot_ref(CHAIN[3], hour))),
            "forward": (3, lambda: lineage.forward(state, get_snapshot_ref(CHAIN[0], hour))),
            "latest": (1, lambda: [lineage.latest(state, "lake.d")]),
            "commits": (50, lambda: lineage.commits(state, "lake.d")),
            "back, by partition": (4, lambda: lineage.back(state, bottom, partition=key)),
            "forward, by partition": (3, lambda: lineage.forward(state, top, partition=key)),
            "made_from": (1, lambda: lineage.made_from(ctx)[0].commits),
            "back, 20 diamonds": (61, lambda: lineage.back(state, diamonds[1], depth=40)),
            "forward, 20 diamonds": (60, lambda: lineage.forward(state, diamonds[0], depth=40)),
        }
        for name, (size, ask) in questions.items():
            if len(ask()) != size:
                raise SystemExit(f"{name} gave {len(ask())} answers, not {size}.")
        return {name: measure_duration(ask, processes) for name, (_, ask) in questions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commits", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--databases", nargs="+", default=["sqlite", "postgres"], choices=["sqlite", "postgres"]
    )
    arguments = parser.parse_args()
    columns = {}
    for database in arguments.databases:
        with ExitStack() as stack:
            home = stack.enter_context(tempfile.TemporaryDirectory())
            url, processes = None, [psutil.Process()]
            if database == "postgres":
                server = stack.enter_context(Postgres())
                url = server.create_database()
                pid = (server.directory / "data" / "postmaster.pid").read_text().split()[0]
                processes.append(psutil.Process(int(pid)))
            lake = stack.enter_context(Lake(home, state=url))
            diamonds, hours = stack_diamonds(lake), 0
            for commits in sorted(arguments.commits):
                print(f"Loading {commits:,} commits into {database}", file=sys.stderr)
                populate_state(
                    lake.state, iter_hourly_rows(range(hours, hours := commits // len(CHAIN)))
                )
                columns[f"{database} {commits:,}"] = measure_queries(
                    lake, hours, diamonds, processes
                )
    table = Table("Best wall ms (mean CPU ms)", *columns)
    for name in next(iter(columns.values())):
        table.add_row(name, *(column[name] for column in columns.values()))
    Console().print(table)
    command = [sys.executable, "-m", "orca_core.cli", "--help"]
    took = measure_duration(
        lambda: subprocess.run(command, check=True, capture_output=True), [psutil.Process()]
    )
    print(f"orca --help: {took}")


if __name__ == "__main__":
    main()
