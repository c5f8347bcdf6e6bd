"""Isolation and order: no step overwrites a change that it did not see, or a later run's keys."""

from datetime import timedelta

import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import CannotTell, ConcurrentWrite, RerunMismatch
from orca_core.testing import Point
from tests.support.rows import find_orphan_files, read_column, read_rows
from tests.support.steps import (
    OTHER,
    SOURCE,
    TABLE,
    ExternalEngine,
    append_values,
    crash_at_failpoint,
    make_keyed_rows,
    make_rows,
    read_values,
    replace_values,
    run_at_failpoint,
    run_attempt,
    run_single_write,
    upsert_values,
)


def upsert_keys(ctx, **values):
    return tables.upsert(ctx, TABLE, make_keyed_rows(**values), "k")


def replace_table(ctx, **values):
    return tables.replace(ctx, TABLE, make_keyed_rows(**values), partition_by=[])


def write_keys(lake, run, write=upsert_keys, **values):
    with run_attempt(lake, run, keys=[]) as ctx:
        return write(ctx, **values)


def read_keys(lake):
    rows = read_rows(lake, TABLE)
    assert len({row["k"] for row in rows}) == len(rows)
    return {row["k"]: row["v"] for row in rows}


def increment_counter(lake, run, write=upsert_keys, increment=1, **options):
    with run_attempt(lake, run, keys=[], **options) as ctx:
        return write(ctx, a=sum(read_values(ctx, TABLE)) + increment)


def ingest_by_watermark(lake, run, last_id, **options):
    with run_attempt(lake, run, **options) as ctx:
        watermark = max(read_values(ctx, TABLE), default=0)
        return append_values(ctx, *range(watermark + 1, last_id + 1))


parametrize_overwrites = pytest.mark.parametrize("write", [upsert_keys, replace_table])


@pytest.mark.parametrize("table_exists", [True, False])
def test_overlapping_watermark_runs_conflict_and_the_retry_adds_each_id_once(
    any_lake, table_exists
):
    if table_exists:
        ingest_by_watermark(any_lake, "before", 1)
    with (
        run_at_failpoint(Point.FENCED, lambda: ingest_by_watermark(any_lake, "other", 3)),
        pytest.raises(ConcurrentWrite, match=TABLE) as raised,
    ):
        ingest_by_watermark(any_lake, "run", 3)
    assert raised.value.retryable
    ingest_by_watermark(any_lake, "run", 4)
    assert read_column(any_lake, TABLE) == [1, 2, 3, 4]


def test_re_executing_a_successful_watermark_run_reads_the_current_table(lake):
    ingest_by_watermark(lake, "run", 2)
    ingest_by_watermark(lake, "later", 4)
    ingest_by_watermark(lake, "again", 5, run_group="run")
    assert read_column(lake, TABLE) == [1, 2, 3, 4, 5]


def test_a_watermark_retry_keeps_the_rows_that_a_later_run_built_on(lake):
    with crash_at_failpoint(Point.COMMITTED):
        ingest_by_watermark(lake, "run", 2)
    ingest_by_watermark(lake, "later", 4)
    with pytest.raises(ConcurrentWrite):
        ingest_by_watermark(lake, "run", 5)
    ingest_by_watermark(lake, "run", 5)
    assert read_column(lake, TABLE) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("other_write", ["append", "upsert", "external append", "external delete"])
def test_a_replace_conflicts_with_any_change_to_what_it_read(lake, other_write):
    write_keys(lake, "before", a=1, b=2)
    with run_attempt(lake, "run", keys=[]) as ctx:
        read_values(ctx, TABLE)
        match other_write:
            case "append":
                run_single_write(lake, "other", append_values, 3, keys=["c"])
            case "upsert":
                write_keys(lake, "other", b=3)
            case "external append":
                ExternalEngine(lake).append(3)
            case "external delete":
                ExternalEngine(lake).table.delete("k = 'b'")
        expected = read_keys(lake)
        for _ in range(2):
            with pytest.raises(ConcurrentWrite):
                replace_table(ctx, a=9)
        assert read_keys(lake) == expected
        assert read_values(ctx, TABLE) == sorted(expected.values())
        replace_table(ctx, a=9)
    assert read_keys(lake) == {"a": 9}


def test_a_conflict_releases_only_the_pin_of_that_table(any_lake):
    source = ExternalEngine(any_lake, SOURCE).create()
    source.append(1)
    with pytest.raises(ConcurrentWrite), run_attempt(any_lake, "run") as ctx:  # noqa: PT012
        assert (read_values(ctx), read_values(ctx, TABLE)) == ([1], [])
        source.append(2)
        run_single_write(any_lake, "other", append_values, 7)
        append_values(ctx, 1)
    with run_attempt(any_lake, "run") as ctx:
        assert (read_values(ctx), read_values(ctx, TABLE)) == ([1], [7])
    assert find_orphan_files(any_lake, TABLE) == []


@pytest.mark.parametrize("change", ["compaction", "external rewrite", "other keys", "other table"])
def test_a_commit_that_changes_none_of_the_rows_read_is_no_conflict(lake, change):
    write_keys(lake, "first", a=1, b=2)
    write_keys(lake, "second", c=3)
    with run_attempt(lake, "run", keys=[]) as ctx:
        (value,) = tables.read(ctx, TABLE, where="k = 'a'")["v"].to_pylist()
        match change:
            case "compaction":
                assert lake.maintain(TABLE, keep=timedelta(0)).compacted.count == 2
            case "external rewrite":
                ExternalEngine(lake).compact()
            case "other keys":
                write_keys(lake, "other", b=2, d=4)
            case "other table":
                run_single_write(lake, "other", append_values, 1, to=OTHER)
        upsert_keys(ctx, a=value + 1)
    assert read_keys(lake)["a"] == 2


def test_a_rollback_past_the_pin_is_a_conflict(lake):
    first_id = write_keys(lake, "first", a=1).snapshot_id
    write_keys(lake, "second", a=2)
    with (
        run_at_failpoint(Point.FENCED, lambda: ExternalEngine(lake).roll_back(first_id)),
        pytest.raises(ConcurrentWrite),
    ):
        increment_counter(lake, "run")
    increment_counter(lake, "run")
    assert read_keys(lake) == {"a": 2}


@parametrize_overwrites
@pytest.mark.parametrize("rerun", [{"run": "run"}, {"run": "again", "run_group": "run"}], ids=str)
def test_a_counter_that_was_incremented_is_not_incremented_again(any_lake, write, rerun):
    with crash_at_failpoint(Point.COMMITTED):
        increment_counter(any_lake, "run", write)
    increment_counter(any_lake, "other", write)
    assert increment_counter(any_lake, **rerun, write=write).status == "recognised"
    assert read_keys(any_lake) == {"a": 2}


@parametrize_overwrites
@pytest.mark.parametrize(("on_rerun", "expected"), [(None, 11), ("replace", 10)])
def test_re_executing_a_successful_increment_is_a_new_run(lake, write, on_rerun, expected):
    increment_counter(lake, "run", write)
    increment_counter(lake, "again", write, 10, run_group="run", on_rerun=on_rerun)
    assert read_keys(lake) == {"a": expected}


@parametrize_overwrites
@pytest.mark.parametrize(("on_rerun", "expected"), [("skip", 2), ("append", 12)])
def test_a_differing_increment_that_another_run_built_on_needs_a_choice(
    lake, write, on_rerun, expected
):
    with crash_at_failpoint(Point.RECORDED):
        increment_counter(lake, "run", write)
    increment_counter(lake, "other", write)
    with pytest.raises(RerunMismatch, match="on_rerun"):
        increment_counter(lake, "run", write, 10)
    if on_rerun == "append":
        with pytest.raises(ConcurrentWrite):
            increment_counter(lake, "run", write, 10, on_rerun=on_rerun)
    increment_counter(lake, "run", write, 10, on_rerun=on_rerun)
    assert read_keys(lake) == {"a": expected}


def test_a_step_that_read_its_table_is_never_skipped(lake):
    with run_attempt(lake, "older", keys=[]) as ctx:
        write_keys(lake, "later", replace_table, a=1)
        assert replace_table(ctx, a=sum(read_values(ctx, TABLE)) + 1).status == "made"
    assert read_keys(lake) == {"a": 2}


@pytest.mark.parametrize("load", [append_values, replace_values, upsert_values])
def test_a_replace_removes_the_rows_of_its_own_run_that_it_has_read(lake, load):
    run_single_write(lake, "run", load, 1, 2, 3, step="load")
    for _ in range(2):
        with run_attempt(lake, "run", step="filter") as ctx:
            rows = tables.read(ctx, TABLE, where="v != 2")
            tables.replace(ctx, TABLE, rows, partition_by="k")
        assert read_column(lake, TABLE) == [1, 3]
    run_single_write(lake, "run", replace_values, 4, step="add")
    assert read_column(lake, TABLE) == [1, 3, 4]


@parametrize_overwrites
def test_an_older_run_leaves_alone_the_keys_that_a_later_upsert_wrote(any_lake, write):
    write_keys(any_lake, "before", a=0, b=0)
    with crash_at_failpoint(Point.LOADED):
        write_keys(any_lake, "older", write, a=1, b=1)
    write_keys(any_lake, "later", a=2, c=2)
    for _ in range(2):
        write_keys(any_lake, "older", write, a=1, b=1)
        assert read_keys(any_lake) == {"a": 2, "b": 1, "c": 2}
    assert find_orphan_files(any_lake, TABLE) == []


@parametrize_overwrites
def test_an_upsert_whose_keys_a_later_run_has_all_written_is_skipped(lake, write):
    with run_attempt(lake, "older", keys=[]) as ctx:
        write_keys(lake, "later", write, a=2)
        assert upsert_keys(ctx, a=1).status == "skipped"
    assert read_keys(lake) == {"a": 2}


def test_a_later_upsert_that_was_undone_no_longer_wins(lake):
    with run_attempt(lake, "older", keys=[]) as ctx:
        write_keys(lake, "later", a=2)
        lake.undo(2)
        upsert_keys(ctx, a=1)
    assert read_keys(lake) == {"a": 1}


@parametrize_overwrites
def test_an_older_run_stops_if_it_cannot_determine_the_later_keys(lake, write):
    engine = ExternalEngine(lake)
    with run_attempt(lake, "older", keys=[]) as ctx:
        later_id = write_keys(lake, "later", a=2).snapshot_id
        engine.compact()
        engine.expire()
        with pytest.raises(CannotTell, match=str(later_id)):
            write(ctx, a=1)
    assert read_keys(lake) == {"a": 2}


def test_an_upsert_of_some_columns_is_recognised(lake):
    with run_attempt(lake, "before") as ctx:
        tables.append(ctx, TABLE, make_rows(1).append_column("note", pa.array(["x"])))

    def upsert_some_columns(ctx, a):
        return tables.upsert(ctx, TABLE, make_rows(a), "k", schema_update_mode="update")

    with crash_at_failpoint(Point.COMMITTED):
        increment_counter(lake, "run", upsert_some_columns)
    assert increment_counter(lake, "run", upsert_some_columns).status == "recognised"
    assert read_rows(lake, TABLE) == [{"k": "a", "v": 2, "note": "x"}]
