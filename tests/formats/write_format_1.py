"""Writes a lake. It runs under the release that defined format 1, so it uses only that API."""

import sys
from contextlib import suppress

import pyarrow as pa
from pyiceberg.expressions import And, GreaterThan, In

import orca_core
from orca_core import Lake, tables, testing

release_directory, home, state_url = sys.argv[1:]
assert orca_core.__file__.startswith(release_directory)
lake = Lake(home, state=state_url)


def make_rows(*values, key="a"):
    return pa.table({"k": [key] * len(values), "v": values})


# Runs 1 to 3 append, and run 4 compacts their files.
for value in (1, 2, 3):
    with lake.run("ingest") as run, run.step("load", writes=["lake.events"]) as ctx:
        tables.append(ctx, "lake.events", make_rows(value))
assert lake.maintain("lake.events").compacted.count == 3

# Runs 5 and 6 replace one partition, and run 7 undoes run 6.
for value in (10, 20):
    with lake.run("daily") as run, run.step("copy", "a", replaces=["lake.days"]) as ctx:
        tables.replace(ctx, "lake.days", make_rows(value), partition_by="k")
lake.undo(6)

# Run 8 upserts.
with lake.run("merge") as run, run.step("merge", writes=["lake.current"]) as ctx:
    tables.upsert(ctx, "lake.current", make_rows(7, 8), "v")

# Run 9 reads through a filter object, commits, and fails before it records the commit.
with (
    suppress(testing.InjectedCrash),
    testing.crash_after_commit(),
    lake.run("report", key="monday") as run,
    run.step("filter", reads=["lake.events"], writes=["lake.report"]) as ctx,
):
    row_filter = And(GreaterThan("v", 1), In("k", ["a", "b"]))
    tables.append(ctx, "lake.report", tables.read(ctx, "lake.events", where=row_filter))

# Run 10 moves the table past the pin of run 9.
with lake.run("ingest") as run, run.step("load", writes=["lake.events"]) as ctx:
    tables.append(ctx, "lake.events", make_rows(4))
