"""Same inputs: every later attempt of a step reads the snapshots that its first attempt read."""

import pytest

from orca_core import tables
from orca_core.errors import PinGone
from orca_core.testing import Point
from tests.support.rows import get_snapshots, read_column
from tests.support.steps import (
    OTHER,
    SOURCE,
    TABLE,
    ExternalEngine,
    append_values,
    crash_at_failpoint,
    read_values,
    run_attempt,
    run_single_write,
)


@pytest.fixture
def source(any_lake):
    engine = ExternalEngine(any_lake, SOURCE).create()
    engine.append(1)
    return engine


def test_two_outputs_come_from_one_version_of_the_input(any_lake, source, capsys):
    def step():
        with run_attempt(any_lake, "run") as ctx:
            append_values(ctx, *read_values(ctx))
            append_values(ctx, *read_values(ctx), to=OTHER)

    with crash_at_failpoint(Point.COMMITTED):
        step()
    current = source.append(2)
    step()
    assert read_column(any_lake, TABLE) == read_column(any_lake, OTHER) == [1]
    assert str(current) in capsys.readouterr().out
    with run_attempt(any_lake, "fresh") as ctx:
        assert read_values(ctx) == [1, 2]


def test_a_pin_on_an_empty_table_stays_empty(any_lake):
    source = ExternalEngine(any_lake, SOURCE).create()
    for _ in range(2):
        with run_attempt(any_lake, "run") as ctx:
            assert read_values(ctx) == []
            append_values(ctx, 1)
        source.append(1)
    [snapshot] = get_snapshots(any_lake, TABLE)
    assert snapshot.summary["orca.reads"] == f"{source.table.location()}@-1"


@pytest.mark.parametrize("exists", [True, False])
def test_of_two_racing_pins_the_first_insert_wins(any_lake, exists):
    if exists:
        run_single_write(any_lake, "first", append_values, 1, to=SOURCE)
    with run_attempt(any_lake, "run") as old, run_attempt(any_lake, "run") as new:
        seen = read_values(old)
        run_single_write(any_lake, "second", append_values, 2, to=SOURCE)
        assert read_values(new) == seen == [1] * exists


def test_a_step_does_not_see_its_own_writes_to_a_pinned_table(any_lake, source):
    with run_attempt(any_lake, "run") as ctx:
        read_values(ctx)
        append_values(ctx, 2, to=SOURCE)
        assert read_values(ctx) == [1]


def test_an_expired_pin_is_an_error_that_names_it(any_lake, source):
    with run_attempt(any_lake, "run") as ctx:
        read_values(ctx)
    source.append(2)
    source.expire()
    expected_message = f"snapshot {ctx.reads[0].snapshot_id} of {SOURCE}, which has been expired"
    with pytest.raises(PinGone, match=expected_message), run_attempt(any_lake, "run") as ctx:
        read_values(ctx)


@pytest.mark.parametrize("recreated", [True, False])
def test_a_pin_on_a_dropped_table_is_an_error_even_if_another_has_its_location(any_lake, recreated):
    source = ExternalEngine(any_lake, SOURCE).create()
    with run_attempt(any_lake, "run") as ctx:
        read_values(ctx)
    any_lake.catalog.drop_table(SOURCE)
    if recreated:
        assert source.create().table.location() == ctx.reads[0].table
    with pytest.raises(PinGone, match=f"{SOURCE}.*dropped"), run_attempt(any_lake, "run") as ctx:
        read_values(ctx)


def test_a_commit_to_a_dropped_table_is_made_again_in_the_new_one(any_lake):
    run_single_write(any_lake, "run", append_values, 1)
    any_lake.catalog.drop_table(TABLE)
    assert run_single_write(any_lake, "run", append_values, 1).status == "made"
    assert read_column(any_lake, TABLE) == [1]


def test_a_snapshot_that_the_step_names_becomes_the_pin(any_lake, source):
    table = source.table
    source.append(2)
    with run_attempt(any_lake, "run") as ctx:
        rows = tables.read(ctx, SOURCE, snapshot_id=table.metadata.current_snapshot_id)
        assert rows["v"].to_pylist() == [1]
    with run_attempt(any_lake, "run") as ctx:
        assert tables.read(ctx, SOURCE).num_rows == 1
