"""Where tables are committed in turn, a transaction whose checkpoint is missing is reverted."""

import pytest

from orca_core import tables, testing
from orca_core.errors import CannotSupersede, ConcurrentWrite, Fenced
from orca_core.iceberg.compat import multi_table
from orca_core.testing import Point
from tests.core.guarantees.actors import END, Actor
from tests.support.rows import read_column
from tests.support.steps import (
    OTHER,
    SOURCE,
    TABLE,
    ExternalEngine,
    append_values,
    crash_at_failpoint,
    make_rows,
    read_values,
    run_attempt,
    run_single_write,
)


@pytest.fixture(autouse=True)
def _commit_in_turn(monkeypatch):
    monkeypatch.setattr(multi_table, "supports_transactions", lambda _: False)


def ingest_and_count(lake, run, size, *, counts_rows=True, **options):
    """TABLE has the rows and the checkpoint, and OTHER is a read-modify-write row count."""
    with run_attempt(lake, run, keys=(), **options) as ctx, tables.transaction(ctx):
        count = sum(read_values(ctx, OTHER))
        since = tables.get_checkpoint(ctx, TABLE) or 0
        tables.append(ctx, TABLE, make_rows(*range(since, size)), checkpoint=size)
        if counts_rows:
            tables.upsert(ctx, OTHER, make_rows(count + size - since), "k")


def assert_row_count(lake, size):
    assert read_column(lake, TABLE) == list(range(size))
    assert read_column(lake, OTHER) == [size]


@pytest.mark.parametrize(("has_tables", "run"), [(True, "first"), (True, "next"), (False, "next")])
def test_a_rerun_does_not_count_a_partial_commit_twice(lake, has_tables, run):
    if has_tables:
        ingest_and_count(lake, "initial", 1)
    with crash_at_failpoint(Point.COMMITTED):
        ingest_and_count(lake, "first", 3)
    ingest_and_count(lake, run, 4)
    assert_row_count(lake, 4)


@pytest.mark.parametrize("successor_run", ["first", "next"])
def test_a_paused_transaction_cannot_complete_once_it_is_reverted(lake, successor_run):
    def advance_to_last_request(actor):
        while (actor.point, actor.dataset) != (Point.COMMITTED, OTHER):
            actor.run_to_next_point()
        while actor.point != Point.FENCED:
            actor.run_to_next_point()

    ingest_and_count(lake, "initial", 1)
    paused = Actor(lambda: ingest_and_count(lake, "first", 2))
    successor = Actor(lambda: ingest_and_count(lake, successor_run, 4))
    with testing.watch(Actor.pause_at):
        for actor in (paused, successor):
            advance_to_last_request(actor)
        for actor in (paused, successor):
            while actor.point != END:
                actor.run_to_next_point()
    assert isinstance(paused.error, Fenced if successor_run == "first" else ConcurrentWrite)
    assert successor.error is None
    assert_row_count(lake, 4)


def test_a_partial_commit_is_reverted_in_a_table_that_the_next_run_does_not_write(lake):
    ingest_and_count(lake, "initial", 1)
    with crash_at_failpoint(Point.COMMITTED):
        ingest_and_count(lake, "first", 3)
    ingest_and_count(lake, "next", 2, counts_rows=False)
    assert read_column(lake, OTHER) == [1]


def test_a_step_does_not_read_a_partial_commit_that_an_undo_has_restored(lake):
    ingest_and_count(lake, "initial", 1)
    with crash_at_failpoint(Point.COMMITTED):
        ingest_and_count(lake, "first", 3)
    ingest_and_count(lake, "next", 4)
    lake.undo(3)
    with lake.run("report") as run, run.step("report", reads=[TABLE, OTHER]) as ctx:
        assert (read_values(ctx, TABLE), read_values(ctx, OTHER)) == ([0], [1])
    ingest_and_count(lake, "last", 5)
    assert_row_count(lake, 5)


def test_a_partial_commit_under_another_writers_change_requires_a_full_refresh(lake):
    ingest_and_count(lake, "initial", 1)
    with crash_at_failpoint(Point.COMMITTED):
        ingest_and_count(lake, "first", 3)
    run_single_write(lake, "other", append_values, 100, to=OTHER, step="other", keys=())
    with pytest.raises(CannotSupersede, match="full refresh"):
        ingest_and_count(lake, "next", 4)
    ingest_and_count(lake, "refresh", 4, full_refresh=True)
    assert_row_count(lake, 4)


def set_checkpoint_by_hand(lake):
    lake.set_checkpoint(TABLE, 2)


def set_checkpoint_in_the_step(lake):
    with run_attempt(lake, "reset", keys=()) as ctx:
        tables.set_checkpoint(ctx, TABLE, 2)


def advance_without_declaring_the_table(lake):
    with (
        lake.run("nightly") as run,
        run.step("step", writes=[TABLE, SOURCE]) as ctx,
        tables.transaction(ctx),
    ):
        tables.get_checkpoint(ctx, TABLE)
        tables.append(ctx, SOURCE, make_rows(1))
        tables.append(ctx, TABLE, make_rows(), checkpoint=2)


@pytest.mark.parametrize(
    "skip_row",
    [set_checkpoint_by_hand, set_checkpoint_in_the_step, advance_without_declaring_the_table],
)
def test_moving_the_checkpoint_does_not_complete_a_partial_commit(lake, skip_row):
    ingest_and_count(lake, "initial", 1)
    with crash_at_failpoint(Point.COMMITTED):
        ingest_and_count(lake, "first", 3)
    skip_row(lake)
    with lake.run("report") as run, run.step("report", reads=[TABLE, OTHER]) as ctx:
        assert (read_values(ctx, TABLE), read_values(ctx, OTHER)) == ([0], [1])
    ingest_and_count(lake, "next", 4)
    assert (read_column(lake, TABLE), read_column(lake, OTHER)) == ([0, 2, 3], [3])


def test_moving_the_checkpoint_back_does_not_revert_a_complete_transaction(lake):
    ingest_and_count(lake, "initial", 2)
    lake.set_checkpoint(TABLE, None)
    ingest_and_count(lake, "next", 1)
    assert (read_column(lake, TABLE), read_column(lake, OTHER)) == ([0, 0, 1], [3])


def test_dropping_the_checkpoints_table_does_not_revert_a_complete_transaction(lake):
    with run_attempt(lake, "initial", keys=()) as ctx:
        tables.append(ctx, TABLE, make_rows(), checkpoint=tables.get_checkpoint(ctx, TABLE) or 0)
    ingest_and_count(lake, "first", 2)
    lake.drop(TABLE, purge=True)
    ingest_and_count(lake, "next", 1)
    assert read_column(lake, OTHER) == [3]


@pytest.mark.parametrize("is_complete", [True, False])
def test_a_step_reads_whole_transactions_after_their_snapshots_have_expired(lake, is_complete):
    ingest_and_count(lake, "initial", 1)
    if not is_complete:
        with crash_at_failpoint(Point.COMMITTED):
            ingest_and_count(lake, "first", 3)
    engine = ExternalEngine(lake)
    engine.append(100)
    engine.append(101)
    engine.expire()
    with lake.run("report") as run, run.step("report", reads=[TABLE, OTHER]) as ctx:
        assert (read_values(ctx, TABLE), read_values(ctx, OTHER)) == ([0, 100, 101], [1])
