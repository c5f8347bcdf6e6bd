"""What is stale, and why. test_model.py has the combinations."""

from datetime import timedelta

import pyarrow as pa
import pytest
from pyiceberg.table.snapshots import Operation, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate

from orca_core import lineage, tables
from orca_core.lineage import SnapshotRef, Stale
from tests.core.lineage.steps import SAME_DAY, foreign, make, stale

FROM_A = {"reads": {"l.a": SAME_DAY}}


@pytest.fixture
def days(lake):
    """Two days of l.a, and of l.b from them."""
    made = [make(lake, "l.a", day) for day in "12"]
    for day in "12":
        make(lake, "l.b", day, **FROM_A)
    return made


def expire_all(lake, dataset):
    table = lake.catalog.load_table(dataset)
    old = [item.snapshot_id for item in table.snapshots() if item != table.current_snapshot()]
    table.maintenance.expire_snapshots().by_ids(old).commit()


def test_a_change_makes_its_partition_stale_and_all_downstream(any_lake):
    lake = any_lake
    make(lake, "l.a", "1", "2")
    middle = make(lake, "l.b", "1", "2", **FROM_A)
    report = make(lake, "l.c", reads={"l.b": {}})
    make(lake, "l.a", "3")
    assert lineage.stale(lake) == []

    change = make(lake, "l.a", "2")

    assert lineage.stale(lake) == [
        Stale("l.b", "2", middle.snapshot, "b", "changed", change, 0),
        Stale("l.c", "", report.snapshot, "c", "upstream", middle, 1),
    ]
    make(lake, "l.b", "2", **FROM_A)
    assert stale(lake) == [("l.c", "", "changed")]
    make(lake, "l.c", reads={"l.b": {}})
    assert stale(lake) == []


@pytest.mark.parametrize("version", [1, 2])
def test_another_engine_makes_stale_the_partitions_that_it_touches(lake, version):
    foreign(lake, "l.a", "1", properties={"format-version": str(version)})
    foreign(lake, "l.a", "2")
    for day in "123":
        make(lake, "l.b", day, **FROM_A)
    change = foreign(lake, "l.a", "3")
    assert [(item.partition, item.source) for item in lineage.stale(lake)] == [("3", change)]

    lake.catalog.load_table("l.a").delete("day = '1'")
    assert stale(lake) == [("l.b", "1", "foreign"), ("l.b", "3", "foreign")]


def test_upkeep_changes_nothing_that_is_stale(lake):
    for day in "1122":
        make(lake, "l.a", day, append=True)
    for day in "123":
        make(lake, "l.b", day, **FROM_A)
    make(lake, "l.a", "3", append=True)
    before = lake.catalog.load_table("l.a").current_snapshot()

    for dataset in ("l.a", "l.b"):
        lake.maintain(dataset, keep=timedelta(0))

    (compaction,) = lake.catalog.load_table("l.a").snapshots()
    assert compaction != before
    assert stale(lake) == [("l.b", "3", "changed")]


def test_another_engines_compaction_makes_nothing_stale(lake, days):
    lake.catalog.load_table("l.a").manage_snapshots().create_branch(
        days[1].snapshot, "work"
    ).commit()
    table = lake.catalog.load_table("l.a")
    table.overwrite(table.scan().to_arrow(), branch="work")
    # PyIceberg can't compact, so the rewritten files are committed under a compaction's name.
    rewritten = table.snapshot_by_name("work")
    compaction = rewritten.model_copy(
        update={
            "parent_snapshot_id": days[1].snapshot,
            "summary": Summary(Operation.REPLACE),
        }
    )
    table.manage_snapshots().remove_branch("work").commit()
    table.maintenance.expire_snapshots().by_id(rewritten.snapshot_id).commit()
    compaction = compaction.model_copy(update={"sequence_number": rewritten.sequence_number + 1})
    main = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=compaction.snapshot_id)
    lake.catalog.commit_table(table, (), (AddSnapshotUpdate(snapshot=compaction), main))

    assert stale(lake) == []
    assert lineage.foreign_commits(lake, "l.a") == []


@pytest.mark.parametrize("compacted", [False, True])
def test_another_engines_write_still_counts_when_its_snapshot_has_expired(lake, days, compacted):
    foreign(lake, "l.a", "2")
    make(lake, "l.a", "3")
    if compacted:
        lake.maintain("l.a")
    expire_all(lake, "l.a")

    assert stale(lake) == [("l.b", "2", "foreign")]


def test_what_was_made_from_undone_rows_is_stale(lake, days):
    make(lake, "l.a", "1")
    bad = lineage.runs(lake.state)[0].number
    make(lake, "l.c", "1", **FROM_A)
    assert stale(lake) == [("l.b", "1", "changed")]

    lake.undo(bad)

    assert stale(lake) == [("l.c", "1", "undone")]
    undo = SnapshotRef("l.a", lineage.latest(lake.state, "l.a"))
    assert [made.at for made in lineage.back(lake.state, undo, partition="1")] == [days[0]]
    assert {flow.pipeline for flow in lineage.flows(lake.state)} == {"nightly"}


def test_a_rollback_makes_stale_what_read_the_lost_snapshots(lake, days):
    make(lake, "l.a", "1")
    make(lake, "l.c", "1", **FROM_A)

    table = lake.catalog.load_table("l.a")
    table.manage_snapshots().rollback_to_snapshot(days[1].snapshot).commit()

    assert stale(lake) == [("l.c", "1", "rolled back")]


def test_a_dropped_input_makes_stale_and_a_dropped_output_is_not(lake, days):
    dropped = [("l.b", "1", "dropped"), ("l.b", "2", "dropped")]
    lake.catalog.drop_table("l.a")
    assert stale(lake) == dropped
    make(lake, "l.a", "1")
    assert stale(lake) == dropped
    lake.catalog.drop_table("l.b")
    assert stale(lake) == []


def test_an_append_is_up_to_date_once_it_has_run_again_even_with_nothing_to_add(lake, days):
    make(lake, "l.log", reads={"l.a": {}}, append=True)
    make(lake, "l.a", "3")
    assert stale(lake) == [("l.log", "", "changed")]

    make(lake, "l.c", reads={"l.log": {}})
    make(lake, "l.log", reads={"l.a": {}}, append=True, empty=True)
    assert stale(lake) == []


def test_a_step_that_looks_at_its_own_table_does_not_outdate_itself(lake):
    for day in "121":
        make(lake, "l.a", day, reads={"l.a": {}}, append=True)
    assert stale(lake) == []


def test_a_day_that_needs_the_day_before_is_stale_after_it(lake):
    for day in (1, 2, 3, 4, 2):
        make(lake, "l.a", str(day), reads={"l.a": {"where": f"day = '{day - 1}'"}})

    assert [(item.partition, item.wave) for item in lineage.stale(lake)] == [("3", 0), ("4", 1)]


def test_tables_that_are_made_from_each_other_still_have_an_order(lake):
    make(lake, "l.b")
    make(lake, "l.a", reads={"l.b": {}})
    make(lake, "l.b", reads={"l.a": {}})

    assert [(item.dataset, item.wave) for item in lineage.stale(lake)] == [("l.a", 0), ("l.b", 1)]


def test_tables_whose_partition_columns_have_different_types_are_independent(lake):
    with lake.run("years") as run, run.step("load", "2024", writes=["l.years"]) as ctx:
        tables.replace(ctx, "l.years", pa.table({"year": [2024]}), partition_by="year")
    make(lake, "l.a", "1")
    make(lake, "l.b", "1", reads={"l.a": SAME_DAY})
    make(lake, "l.a", "1")

    assert stale(lake) == [("l.b", "1", "changed")]


def test_steps_that_only_share_a_name_feed_each_other(lake):
    make(lake, "l.a", step="load")
    make(lake, "l.b", step="load", reads={"l.a": {}})
    make(lake, "l.a", step="load")

    assert stale(lake) == [("l.b", "", "changed")]
