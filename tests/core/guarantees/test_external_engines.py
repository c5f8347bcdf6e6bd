"""Plain Iceberg: what other engines do between two attempts, or in the middle of a commit."""

import pyarrow as pa
import pytest
from pyiceberg.types import LongType

from orca_core import tables
from orca_core.errors import CannotTell, Fenced, InvalidOption
from orca_core.testing import Point, watch
from tests.support.rows import find_orphan_files, get_snapshots, read_column, read_rows
from tests.support.steps import (
    TABLE,
    ExternalEngine,
    append_values,
    crash_at_failpoint,
    make_rows,
    replace_values,
    run_at_failpoint,
    run_attempt,
    run_single_write,
)


@pytest.fixture(params=["1", "2"], ids="version {}".format)
def engine(request, lake):
    other = ExternalEngine(lake).create(**{"format-version": request.param})
    other.append(8)
    return other


def crash_write(lake, point, write=append_values):
    with crash_at_failpoint(point):
        run_single_write(lake, "run", write, 1)


@pytest.mark.parametrize("point", [Point.COMMITTED, Point.RECORDED])
@pytest.mark.parametrize("meanwhile", [None, "compact", "expire"])
def test_a_commit_is_recognised_after_another_engines_work(lake, engine, point, meanwhile):
    crash_write(lake, point)
    engine.append(9)
    if meanwhile:
        getattr(engine, meanwhile)()
    assert run_single_write(lake, "run", append_values, 1).status == "recognised"
    assert read_column(lake, TABLE) == [1, 8, 9]


def test_a_commit_that_was_rolled_back_is_made_again(lake, engine):
    crash_write(lake, Point.RECORDED)
    engine.roll_back(get_snapshots(lake, TABLE)[0].snapshot_id)
    assert run_single_write(lake, "run", append_values, 1).status == "made"
    assert read_column(lake, TABLE) == [1, 8]


def test_a_commit_that_was_rolled_back_and_expired_is_made_again(lake, engine):
    crash_write(lake, Point.RECORDED)
    engine.roll_back(get_snapshots(lake, TABLE)[0].snapshot_id)
    engine.expire()
    assert run_single_write(lake, "run", append_values, 1).status == "made"
    assert read_column(lake, TABLE) == [1, 8]


@pytest.mark.parametrize("made", [True, False])
def test_across_a_gap_with_no_live_files_the_user_settles_it(any_lake, made):
    engine = ExternalEngine(any_lake).create()
    before = engine.append(8)
    snapshot = run_single_write(any_lake, "run", append_values, 1).snapshot_id
    if not made:
        engine.roll_back(before)
    engine.compact()
    engine.expire()
    with pytest.raises(CannotTell, match=rf'lake.settle\("{TABLE}", {snapshot}, made=True\)'):
        run_single_write(any_lake, "run", append_values, 1)
    with pytest.raises(InvalidOption, match="never wrote"):
        any_lake.settle(TABLE, snapshot - 1, made=made)
    any_lake.settle(TABLE, snapshot, made=made)
    assert run_single_write(any_lake, "run", append_values, 1).status == (
        "recognised" if made else "made"
    )
    assert read_column(any_lake, TABLE) == [1, 8]


def test_a_replace_that_cannot_be_found_is_simply_made_again(lake, engine):
    crash_write(lake, Point.RECORDED, replace_values)
    engine.compact()
    engine.expire()
    run_single_write(lake, "run", replace_values, 1)
    assert read_column(lake, TABLE) == [1, 8]


def test_an_intent_that_was_never_sent_causes_no_doubt_after_an_expiry(lake, engine):
    crash_write(lake, Point.FENCED)
    engine.append(9)
    engine.append(10)
    engine.expire()
    assert run_single_write(lake, "run", append_values, 1).status == "made"


def test_an_intent_that_came_too_late_causes_no_doubt_after_an_expiry(any_lake):
    def move_on():
        for value in (8, 9):
            run_single_write(any_lake, f"other {value}", append_values, value)
        engine.expire()

    def retry_step(point, ctx, _):
        if point == Point.INTENDED and (ctx.token, ctx.attempt) == ("run", 1):
            assert run_single_write(any_lake, "run", append_values, 1).status == "made"

    engine = ExternalEngine(any_lake).create()
    with run_at_failpoint(Point.PLANNED, move_on), watch(retry_step), pytest.raises(Fenced):
        run_single_write(any_lake, "run", append_values, 1)
    assert read_column(any_lake, TABLE) == [1, 8, 9]


def test_an_append_can_be_superseded_after_its_snapshot_has_expired(lake, engine):
    run_single_write(lake, "run", append_values, 1)
    engine.append(9)
    engine.expire()
    run_single_write(lake, "run", append_values, 2, on_rerun="replace")
    assert read_column(lake, TABLE) == [2, 8, 9]


def test_an_append_during_the_commit_is_kept(lake, engine):
    with run_at_failpoint(Point.FENCED, lambda: engine.append(9)):
        run_single_write(lake, "run", replace_values, 1)
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([1, 8, 9], [])


def test_a_write_to_a_branch_is_only_a_conflict(lake):
    engine = ExternalEngine(lake).create()
    first = engine.append(8)
    engine.table.manage_snapshots().create_branch(first, "audit").commit()
    with run_at_failpoint(Point.FENCED, lambda: engine.table.append(make_rows(9), branch="audit")):
        run_single_write(lake, "run", append_values, 1)
    assert read_column(lake, TABLE) == [1, 8]


def test_two_new_columns_at_once_never_share_a_field_id(lake, engine):
    def add_external_column():
        engine.table.update_schema().add_column("theirs", LongType()).commit()

    with run_at_failpoint(Point.FENCED, add_external_column), run_attempt(lake, "run") as ctx:
        input_rows = make_rows(1).append_column("mine", pa.array([7]))
        tables.append(ctx, TABLE, input_rows, schema_update_mode="update")
    assert read_rows(lake, TABLE)[0] == {"k": "a", "v": 1, "theirs": None, "mine": 7}
    assert (len(get_snapshots(lake, TABLE)), find_orphan_files(lake, TABLE)) == (2, [])


def test_a_table_that_is_recreated_during_the_commit_gets_the_rows_under_its_own_ids(lake):
    def recreate_table():
        lake.catalog.drop_table(TABLE)
        lake.catalog.create_table(TABLE, make_rows().select(["v", "k"]).schema)

    ExternalEngine(lake).create()
    with run_at_failpoint(Point.FENCED, recreate_table):
        run_single_write(lake, "run", append_values, 1)
    assert read_rows(lake, TABLE) == [{"v": 1, "k": "a"}]


def test_a_new_partition_spec_during_the_commit_is_used(lake, engine):
    with run_at_failpoint(
        Point.FENCED, lambda: engine.table.update_spec().add_identity("k").commit()
    ):
        run_single_write(lake, "run", append_values, 1)
    [task] = engine.table.scan("v = 1").plan_files()
    assert (task.file.spec_id, task.file.partition[0]) == (1, "a")
