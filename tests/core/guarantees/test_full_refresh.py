"""In a full refresh, a step doesn't build on the output that it is about to replace."""

import pytest

from orca_core import tables
from orca_core.errors import InvalidOption
from tests.support.rows import read_column
from tests.support.steps import (
    SOURCE,
    TABLE,
    append_values,
    make_rows,
    read_values,
    run_attempt,
    run_single_write,
)


def load_above_watermark(lake, run, size, key, **options):
    partition_by = "k" if key else None
    with run_attempt(lake, run, keys=(key,) if key else (), **options) as ctx:
        loaded = tables.read(ctx, TABLE, partition_by=partition_by).to_pylist()
        start = max((row["v"] + 1 for row in loaded), default=0)
        tables.append(ctx, TABLE, make_rows(*range(start, size)), partition_by=partition_by)


def keep_even_values(lake, run):
    with run_attempt(lake, run, step="clean", keys=(), full_refresh=True) as ctx:
        tables.replace(ctx, TABLE, make_rows(*(v for v in read_values(ctx, TABLE) if v % 2 == 0)))


@pytest.mark.parametrize("key", ["", "a"])
def test_a_watermark_step_loads_all_rows_again(lake, key):
    load_above_watermark(lake, "first", 2, key)
    load_above_watermark(lake, "refresh", 3, key, full_refresh=True)
    assert read_column(lake, TABLE) == [0, 1, 2]


def test_a_partitioned_step_cannot_build_on_its_old_rows(lake):
    load_above_watermark(lake, "first", 2, "a")
    with run_attempt(lake, "refresh", full_refresh=True) as ctx:
        rows = make_rows(max(read_values(ctx, TABLE)) + 1)
        with pytest.raises(InvalidOption, match="partition_by"):
            tables.append(ctx, TABLE, rows, partition_by="k")
    assert read_column(lake, TABLE) == [0, 1]


@pytest.mark.parametrize("write", [tables.replace, lambda *args: tables.upsert(*args, "k")])
def test_an_incremental_aggregate_starts_from_zero(lake, write):
    run_single_write(lake, "load", append_values, 1, 2, to=SOURCE, step="load")
    for run in ("first", "refresh"):
        with (
            lake.run("totals", full_refresh=run == "refresh") as opened_run,
            opened_run.step("sum", reads=[SOURCE, TABLE], writes=[TABLE]) as ctx,
        ):
            total = sum(read_values(ctx, TABLE))
            total += sum(tables.read(ctx, SOURCE, incremental=True)["v"].to_pylist())
            write(ctx, TABLE, make_rows(total))
        assert read_column(lake, TABLE) == [3]


def test_a_read_and_replace_needs_another_step_to_refresh_the_table(lake):
    load_above_watermark(lake, "first", 2, "")
    with pytest.raises(InvalidOption, match=TABLE):
        keep_even_values(lake, "alone")
    assert read_column(lake, TABLE) == [0, 1]
    load_above_watermark(lake, "refresh", 3, "", full_refresh=True)
    keep_even_values(lake, "refresh")
    assert read_column(lake, TABLE) == [0, 2]
