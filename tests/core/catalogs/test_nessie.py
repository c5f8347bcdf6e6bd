"""A catalog that shows only a table's current snapshot."""

import pytest

from orca_core import tables
from orca_core.errors import CannotReadChanges, ConcurrentWrite, PinGone
from orca_core.testing import Point
from tests.support.rows import read_column
from tests.support.steps import (
    SOURCE,
    TABLE,
    append_values,
    crash_at_failpoint,
    make_rows,
    read_values,
    run_attempt,
    run_single_write,
)


@pytest.fixture
def nessie(open_service):
    return open_service("nessie")


def append_to_source(lake, value):
    run_single_write(lake, f"source {value}", append_values, value, to=SOURCE)


def copy_new_rows(lake):
    with lake.run("copy") as run, run.step("copy", reads=[SOURCE], writes=[TABLE]) as ctx:
        tables.append(ctx, TABLE, tables.read(ctx, SOURCE, incremental=True))


@pytest.mark.parametrize("clock_offset_seconds", [0, -90, 90])
def test_retry_reads_its_pin_and_recognises_its_commit(nessie, clock_offset_seconds):
    lake, server = nessie
    server.clock_offset_seconds = clock_offset_seconds
    append_to_source(lake, 1)
    append_to_source(lake, 2)
    with crash_at_failpoint(Point.COMMITTED), run_attempt(lake, "run") as ctx:
        append_values(ctx, *read_values(ctx))
    append_to_source(lake, 3)
    run_single_write(lake, "other", append_values, 9, keys=["b"])
    with run_attempt(lake, "run") as ctx:
        assert append_values(ctx, *read_values(ctx)).status == "recognised"
    assert read_column(lake, TABLE) == [1, 2, 9]


def test_incremental_read_resumes_at_its_offset(nessie):
    lake, _ = nessie
    for value in (1, 3):
        append_to_source(lake, value)
        append_to_source(lake, value + 1)
        copy_new_rows(lake)
        run_single_write(lake, f"other {value}", append_values, -value)
    assert read_column(lake, TABLE) == [-3, -1, 1, 2, 3, 4]


def test_checkpoint_outlasts_later_commits(nessie):
    lake, _ = nessie
    for expected in (None, 1, 2):
        with run_attempt(lake, f"run {expected}") as ctx:
            assert tables.get_checkpoint(ctx, TABLE) == expected
            tables.append(ctx, TABLE, make_rows(0), checkpoint=(expected or 0) + 1)
        run_single_write(lake, f"other {expected}", append_values, 9, step="other")


def test_snapshot_that_the_commit_log_lacks_is_not_called_expired(nessie):
    lake, server = nessie
    append_to_source(lake, 1)
    copy_new_rows(lake)
    with run_attempt(lake, "pinned") as ctx:
        read_values(ctx)
        append_to_source(lake, 2)
        server.commit_log.clear()
        with pytest.raises(PinGone, match="Nessie"):
            read_values(ctx)
    with pytest.raises(CannotReadChanges, match="Nessie"):
        copy_new_rows(lake)


def test_write_after_a_concurrent_commit_to_the_read_table_is_rejected(nessie):
    lake, _ = nessie
    run_single_write(lake, "first", append_values, 1)
    with run_attempt(lake, "second") as ctx:
        (value,) = read_values(ctx, TABLE)
        run_single_write(lake, "other", append_values, 9, step="other")
        with pytest.raises(ConcurrentWrite):
            append_values(ctx, value + 1)
    assert read_column(lake, TABLE) == [1, 9]


@pytest.mark.parametrize(("initial", "clock_offset_seconds"), [([], 0), ([1], 0), ([1], -90)])
def test_step_that_reads_and_writes_a_table_does_not_conflict_with_itself(
    nessie, initial, clock_offset_seconds
):
    lake, server = nessie
    server.clock_offset_seconds = clock_offset_seconds
    for value in initial:
        run_single_write(lake, "first", append_values, value)
    with run_attempt(lake, "second") as ctx:
        assert tables.read(ctx, TABLE, columns=["v"])["v"].to_pylist() == initial
        for value in (2, 3, 4):
            append_values(ctx, value)
    assert read_column(lake, TABLE) == [*initial, 2, 3, 4]


def test_only_a_hidden_commit_that_changed_the_read_rows_conflicts(nessie):
    lake, _ = nessie
    run_single_write(lake, "first", append_values, 1)
    with run_attempt(lake, "second") as ctx:
        tables.read(ctx, TABLE, partition_by="k")
        run_single_write(lake, "unrelated", append_values, 7, keys=["b"])
        append_values(ctx, 2)
        run_single_write(lake, "conflicting", append_values, 8, step="other")
        run_single_write(lake, "latest", append_values, 9, keys=["b"])
        with pytest.raises(ConcurrentWrite):
            append_values(ctx, 3)
    assert read_column(lake, TABLE) == [1, 2, 7, 8, 9]
