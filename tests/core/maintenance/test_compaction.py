import random

import pyarrow as pa
import pytest
from pyiceberg.table.snapshots import Operation
from pyiceberg.types import StringType

from orca_core import tables, testing
from orca_core.errors import CannotSupersede, RerunMismatch, UnsafeReplace
from orca_core.testing import Point
from tests.core.maintenance.steps import (
    NO_RETENTION,
    T,
    append,
    build_frame,
    delete_by_position,
    fail_attempt,
    history,
    list_live_files,
    read,
    replace,
    run_orchestrated_step,
    write,
)
from tests.support.rows import find_orphan_files, get_snapshots, read_column, read_rows


@pytest.fixture
def small_files(lake):
    for value in range(4):
        append(lake, "ab"[value % 2], value)


def while_compacting(action):
    pending = [action]

    def hook(point, ctx, _):
        if point is Point.FENCED and ctx.step == "compact" and pending:
            pending.pop()()

    return testing.watch(hook)


def test_each_partitions_small_files_become_one_in_a_replace_snapshot(lake, small_files):
    append(lake, "c", 4)
    before, alone = read_rows(lake, T), list_live_files(lake)[-1]
    report = lake.maintain(T)
    assert read_rows(lake, T) == before
    assert (len(list_live_files(lake)), list_live_files(lake)[-1]) == (3, alone)
    assert (report.compacted.count, report.compacted_into) == (4, 2)
    summary = get_snapshots(lake, T)[-1].summary
    assert (summary.operation, summary["total-records"]) == (Operation.REPLACE, "5")
    assert lake.maintain(T).compacted.count == 0
    assert len(get_snapshots(lake, T)) == 6


@pytest.mark.parametrize("options", [{"compact": False}, {"dry_run": True}])
def test_it_can_be_left_out(lake, small_files, options):
    lake.maintain(T, **options)
    assert len(list_live_files(lake)) == 4


def test_a_large_file_is_not_rewritten_for_a_few_new_rows(lake):
    numbers = random.Random(0)
    append(lake, "a", *(numbers.getrandbits(62) for _ in range(200_000)))
    (large,) = list_live_files(lake)
    append(lake, "a", 1)
    append(lake, "a", 2)
    assert lake.maintain(T).compacted.count == 2
    assert large in list_live_files(lake)


def test_a_pin_reads_the_same_rows_afterwards(lake, small_files):
    with fail_attempt(lake, reads=[T]) as ctx:
        read(ctx)
    append(lake, "a", 4)
    assert lake.maintain(T, **NO_RETENTION).compacted.count == 5
    with fail_attempt(lake, reads=[T]) as ctx:
        assert read(ctx) == [0, 1, 2, 3]


def test_a_failed_runs_files_are_left_for_its_retry(lake, small_files):
    with fail_attempt(lake, writes=[T]) as ctx:
        write(ctx, [4])
    assert lake.maintain(T, **NO_RETENTION).compacted.count == 4
    with fail_attempt(lake, writes=[T]) as ctx:
        assert write(ctx, [4]).status == "recognised"
    assert read_column(lake, T) == [0, 1, 2, 3, 4]


def test_a_compacted_append_can_still_be_superseded(lake, small_files):
    with run_orchestrated_step(lake, "first", writes=[T]) as ctx:
        write(ctx, [4])
    lake.maintain(T)
    append(lake, "a", 5)
    lake.maintain(T)
    for token, value in (("second", 6), ("third", 7)):
        with run_orchestrated_step(lake, token, run_group="first", writes=[T]) as ctx:
            with pytest.raises(RerunMismatch):
                write(ctx, [value])
            write(ctx, [value], on_rerun="replace")
        assert read_column(lake, T) == [0, 1, 2, 3, 5, value]
    lake.maintain(T, **NO_RETENTION)
    with (
        pytest.raises(CannotSupersede),
        run_orchestrated_step(lake, "late", run_group="first", writes=[T]) as ctx,
    ):
        write(ctx, [8], on_rerun="replace")
    assert history(lake) == [[0, 1, 2, 3, 5, 7]]


def test_a_runs_compacted_rows_are_never_silently_replaced_by_its_next_step(lake, small_files):
    with run_orchestrated_step(lake, "run", "one", writes=[T]) as ctx:
        write(ctx, [4])
    lake.maintain(T)
    with (
        run_orchestrated_step(lake, "run", "two", replaces=[T]) as ctx,
        pytest.raises(UnsafeReplace),
    ):
        write(ctx, [5])


def test_a_merged_file_still_knows_whose_keys_it_holds(lake):
    append(lake, "a", 1, partition_by=None)
    append(lake, "b", 2, partition_by=None)
    assert lake.maintain(T, **NO_RETENTION).compacted_into == 1
    with pytest.raises(UnsafeReplace, match="partition b"):
        replace(lake, "a", 3, partition_by=None)
    replace(lake, "a", 3)
    assert read_column(lake, T) == [2, 3]


@pytest.mark.parametrize(
    ("writer", "values", "compacted"),
    [
        (lambda lake: append(lake, "a", 9), [0, 1, 2, 3, 9], 4),
        (lambda lake: replace(lake, "a", 9), [1, 3, 9], 2),
        (lambda lake: delete_by_position(lake, 2), [0, 1, 3], 2),
        (lambda lake: lake.catalog.load_table(T).overwrite(build_frame("a", [9])), [9], 0),
        (lambda lake: lake.maintain(T), [0, 1, 2, 3], 0),
    ],
)
def test_a_concurrent_writer_loses_nothing(lake, small_files, writer, values, compacted):
    with while_compacting(lambda: writer(lake)):
        assert lake.maintain(T).compacted.count == compacted
    assert read_column(lake, T) == values
    assert find_orphan_files(lake, T) == []


def test_a_column_added_meanwhile_keeps_its_values(lake, small_files):
    def widen_column():
        with lake.run("p") as run, run.step("s", writes=[T]) as ctx:
            wider = build_frame("a", [4]).append_column("note", pa.array(["new"]))
            tables.append(ctx, T, wider, schema_update_mode="update")

    with while_compacting(widen_column):
        assert lake.maintain(T).compacted.count == 5
    assert {row["v"]: row["note"] for row in read_rows(lake, T)} == dict.fromkeys(range(4)) | {
        4: "new"
    }


def test_deleted_rows_stay_deleted_and_renamed_columns_keep_their_values(lake, small_files):
    delete_by_position(lake, 2)
    with lake.catalog.load_table(T).update_schema() as schema:
        schema.rename_column("v", "w").add_column("note", StringType())
    assert lake.maintain(T, **NO_RETENTION).compacted.count == 4
    assert read_column(lake, T, "w") == [0, 1, 3]


def test_files_of_an_older_partition_spec_are_left(lake, small_files):
    old = list_live_files(lake)
    lake.catalog.load_table(T).update_spec().remove_field("part_k").commit()
    append(lake, "a", 4)
    append(lake, "b", 5)
    assert lake.maintain(T, **NO_RETENTION).compacted.count == 2
    assert set(old) < set(list_live_files(lake))
    assert read_column(lake, T) == list(range(6))
