"""A checkpoint is committed with its rows, so any rerun continues where the table ends."""

from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import CannotUndo, ConcurrentWrite, InvalidOption
from orca_core.failpoints import Point
from tests.support.rows import get_snapshots, read_column
from tests.support.steps import (
    OTHER,
    TABLE,
    ExternalEngine,
    begin_attempt,
    crash_at_failpoint,
    make_rows,
    read_values,
    run_attempt,
)


def ingest_pages(ctx, source_size, page_size=2):
    since = tables.get_checkpoint(ctx, TABLE) or 0
    for start in range(since, source_size, page_size):
        end = min(start + page_size, source_size)
        tables.append(ctx, TABLE, make_rows(*range(start, end)), checkpoint=end)


def run_ingestion(lake, run, source_size, **options):
    with run_attempt(lake, run, **options) as ctx:
        ingest_pages(ctx, source_size)
    return ctx.run


def load_checkpoint(lake, key="a"):
    with run_attempt(lake, "reader", step="reader", keys=(key,)) as ctx:
        return tables.get_checkpoint(ctx, TABLE)


@pytest.mark.parametrize("point", list(Point))
@pytest.mark.parametrize(("run", "run_group"), [("first", ""), ("second", "first"), ("new", "")])
def test_any_rerun_after_a_crash_loads_each_row_once(lake, point, run, run_group):
    with crash_at_failpoint(point):
        run_ingestion(lake, "first", 3)
    run_ingestion(lake, run, 7, run_group=run_group)
    assert read_column(lake, TABLE) == list(range(7))
    assert load_checkpoint(lake) == 7


@pytest.mark.parametrize("run", ["first", "new"])
def test_equal_rows_at_a_later_checkpoint_are_new_rows(any_lake, run):
    def ingest_reading(ctx):
        count = tables.get_checkpoint(ctx, TABLE) or 0
        tables.append(ctx, TABLE, make_rows(5), checkpoint=count + 1)

    with crash_at_failpoint(Point.COMMITTED), run_attempt(any_lake, "first") as ctx:
        ingest_reading(ctx)
    with run_attempt(any_lake, run) as ctx:
        ingest_reading(ctx)
    assert read_column(any_lake, TABLE) == [5, 5]


def test_a_retry_reads_its_table_as_of_the_checkpoint(lake):
    def add_to_total(ctx):
        total = sum(read_values(ctx, TABLE))
        count = tables.get_checkpoint(ctx, TABLE) or 0
        tables.upsert(ctx, TABLE, make_rows(total + 10), "k", checkpoint=count + 1)

    with run_attempt(lake, "first") as ctx:
        add_to_total(ctx)
    with crash_at_failpoint(Point.COMMITTED), run_attempt(lake, "second") as ctx:
        add_to_total(ctx)
    with run_attempt(lake, "second") as ctx:
        add_to_total(ctx)
    assert (read_column(lake, TABLE), load_checkpoint(lake)) == ([30], 3)


def test_of_two_overlapping_runs_only_one_commits(any_lake):
    slow = begin_attempt(any_lake, "slow")
    assert tables.get_checkpoint(slow.ctx, TABLE) is None
    run_ingestion(any_lake, "fast", 2)
    with pytest.raises(ConcurrentWrite):
        tables.append(slow.ctx, TABLE, make_rows(0, 1, 2), checkpoint=3)
    slow.end("failed")
    run_ingestion(any_lake, "slow", 3)
    assert read_column(any_lake, TABLE) == [0, 1, 2]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, 0),
        ("", ""),
        ({"page": [1, 2.5, None], "é": True},) * 2,
        (date(2026, 3, 1),) * 2,
        (datetime(2026, 3, 1, 2, 3, 4, 5),) * 2,
        (datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),) * 2,
        (np.int64(7), 7),
        (pa.scalar(date(2026, 3, 1)), date(2026, 3, 1)),
        (np.datetime64("2026-03-01T00:00:01", "ns"), datetime(2026, 3, 1, 0, 0, 1)),
    ],
    ids=repr,
)
def test_a_checkpoint_keeps_its_type(lake, value, expected):
    with run_attempt(lake, "first") as ctx:
        tables.get_checkpoint(ctx, TABLE)
        tables.append(ctx, TABLE, make_rows(1), checkpoint=value)
    assert repr(load_checkpoint(lake)) == repr(expected)


@pytest.mark.parametrize(
    "value",
    [{1, 2}, (1, 2), {1: 2}, float("nan"), b"x", "x" * 5000, [datetime.now(UTC)]],
    ids=lambda value: type(value).__name__,
)
def test_an_invalid_checkpoint_writes_nothing(lake, value):
    with run_attempt(lake, "first") as ctx:
        tables.get_checkpoint(ctx, TABLE)
        with pytest.raises(InvalidOption, match="checkpoint"):
            tables.append(ctx, TABLE, make_rows(1), checkpoint=value)
    assert not lake.catalog.table_exists(TABLE)


def test_a_checkpoint_must_be_read_before_it_is_set(lake):
    with run_attempt(lake, "first") as ctx, pytest.raises(InvalidOption, match="get_checkpoint"):
        tables.append(ctx, TABLE, make_rows(1), checkpoint=1)


def test_each_partition_has_its_own_checkpoint(lake):
    run_ingestion(lake, "first", 2)
    run_ingestion(lake, "second", 3, keys=("b",))
    assert [load_checkpoint(lake, key) for key in "abc"] == [2, 3, None]
    with pytest.raises(InvalidOption, match="differ"):
        run_ingestion(lake, "both", 4, keys=("a", "b"))


def test_no_rows_make_a_snapshot_only_with_a_new_checkpoint(lake):
    run_ingestion(lake, "first", 2)
    with run_attempt(lake, "second") as ctx:
        since = tables.get_checkpoint(ctx, TABLE)
        assert tables.append(ctx, TABLE, make_rows(), checkpoint=since).status == "skipped"
        assert len(get_snapshots(lake, TABLE)) == 1
        assert tables.append(ctx, TABLE, make_rows(), checkpoint=9).status == "made"
    assert load_checkpoint(lake) == 9


def test_undo_restores_the_checkpoint_unless_a_later_run_continued(lake):
    first, second = run_ingestion(lake, "first", 3), run_ingestion(lake, "second", 8)
    with pytest.raises(CannotUndo, match="checkpoint"):
        lake.undo(first)
    lake.undo(second)
    assert load_checkpoint(lake) == 3
    lake.undo(first)
    assert load_checkpoint(lake) is None
    run_ingestion(lake, "third", 4)
    assert read_column(lake, TABLE) == [0, 1, 2, 3]


@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_it_is_right_after_other_commits_and_an_expiry(lake, is_rolled_back):
    run_ingestion(lake, "first", 4)
    engine = ExternalEngine(lake)
    if is_rolled_back:
        engine.roll_back(get_snapshots(lake, TABLE)[0].snapshot_id)
    for value in (100, 101, 102):
        engine.append(value)
    engine.expire()
    # This commit must record the rollback for the other partition too.
    run_ingestion(lake, "other", 1, keys=("b",))
    run_ingestion(lake, "second", 5)
    assert read_column(lake, TABLE) == [0, *range(5), 100, 101, 102]


@pytest.mark.parametrize("expire", [False, True])
def test_it_follows_a_rollback(lake, expire):
    run_ingestion(lake, "first", 4)
    engine = ExternalEngine(lake)
    engine.roll_back(get_snapshots(lake, TABLE)[0].snapshot_id)
    if expire:
        engine.expire()
    run_ingestion(lake, "second", 5)
    assert read_column(lake, TABLE) == list(range(5))


def test_it_survives_compaction_and_expiry_by_another_engine(lake):
    run_ingestion(lake, "first", 4)
    engine = ExternalEngine(lake)
    engine.compact()
    engine.expire()
    assert load_checkpoint(lake) == 4


def test_set_checkpoint_overwrites_and_clears(lake):
    run_ingestion(lake, "first", 2)
    for value in ("x", None):
        with run_attempt(lake, f"set {value}") as ctx:
            tables.set_checkpoint(ctx, TABLE, value)
        assert load_checkpoint(lake) == value
    assert read_column(lake, TABLE) == [0, 1]


@pytest.mark.parametrize("point", [Point.FENCED, Point.COMMITTED, Point.RECORDED])
def test_a_full_refresh_replaces_what_the_step_wrote(lake, point):
    run_ingestion(lake, "first", 9, keys=())
    with crash_at_failpoint(point):
        run_ingestion(lake, "refresh", 3, keys=(), full_refresh=True)
    run_ingestion(lake, "refresh", 5, keys=(), full_refresh=True)
    assert read_column(lake, TABLE) == list(range(5))
    run_ingestion(lake, "later", 6, keys=())
    assert read_column(lake, TABLE) == list(range(6))


def test_a_write_before_the_checkpointed_one_is_not_repeated(lake):
    def ingest_rows(ctx):
        since = tables.get_checkpoint(ctx, TABLE) or 0
        tables.append(ctx, OTHER, make_rows(since))
        if ctx.attempt == 1:
            raise OSError
        tables.append(ctx, TABLE, make_rows(since), checkpoint=since + 1)

    with pytest.raises(OSError), run_attempt(lake, "first") as ctx:  # noqa: PT011
        ingest_rows(ctx)
    for _ in range(2):
        with run_attempt(lake, "first") as ctx:
            ingest_rows(ctx)
    assert read_column(lake, OTHER) == read_column(lake, TABLE) == [0, 1]
