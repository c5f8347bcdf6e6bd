"""Lineage comes back from the snapshots' summaries."""

import shutil
from dataclasses import replace
from datetime import timedelta

from orca_core import lineage, tables
from tests.core.lineage.steps import (
    SAME_DAY,
    foreign,
    frame,
    get_depths,
    get_latest_ref,
    make,
    stale,
)
from tests.support.lakes import reopen_lake
from tests.support.rows import read_column


def populate_lake(lake):
    foreign(lake, "raw.deep.er", "1", "2")
    for day in "12":
        make(lake, "l.a", day, reads={"raw.deep.er": SAME_DAY})
    for day in "12":
        make(lake, "l.b,c", day, reads={"l.a": SAME_DAY, "l.b,c": {"where": "day = '0'"}})
    make(lake, "l.report", reads={"l.b,c": {}})
    make(lake, "l.a", "2")
    lake.undo(lineage.runs(lake.state)[0].number)
    make(lake, "l.a", "1", reads={"raw.deep.er": SAME_DAY})


def query_lineage(lake):
    walks = [
        [
            replace(made, ended="")
            for made in walk(lake.state, get_latest_ref(lake, item.name), partition=key)
        ]
        for item in lineage.datasets(lake.state)
        for walk in (lineage.back, lineage.forward)
        for key in (None, "", *([] if item.name.startswith("raw") else ["2"]))
    ]
    return walks, lineage.datasets(lake.state), lineage.flows(lake.state), lineage.stale(lake)


def test_a_lost_database_gets_the_same_answers_back(lake, state_url, tmp_path):
    populate_lake(lake)
    before = query_lineage(lake)

    with reopen_lake(lake, state=state_url.replace("state.db", "new.db")) as new:
        first, second = new.rebuild(), new.rebuild()

        assert (first.tables, first.found, first.restored) == (4, 8, 8)
        assert (second.found, second.restored) == (8, 0)
        assert query_lineage(new) == before
        assert stale(new) == [("l.b,c", "1", "changed"), ("l.report", "", "upstream")]
        make(new, "l.b,c", "1", reads={"l.a": SAME_DAY})
        assert lineage.runs(new.state)[0].number == 9
        assert read_column(new, "l.b,c") == [4, 9]


def test_a_database_that_lacks_nothing_is_left_alone(lake):
    populate_lake(lake)
    before = query_lineage(lake), lineage.runs(lake.state)

    assert lake.rebuild().restored == 0
    assert (query_lineage(lake), lineage.runs(lake.state)) == before


def test_a_run_whose_number_was_given_out_again_gets_a_new_one(lake, tmp_path):
    first = make(lake, "l.a")
    lake.close()
    shutil.copy(lake.home / "state.db", tmp_path / "backup.db")
    lost = make(lake, "l.b", reads={"l.a": {}})

    with reopen_lake(lake, state=f"sqlite:///{tmp_path}/backup.db") as restored:
        last = make(restored, "l.c", reads={"l.b": {}})
        assert restored.rebuild().restored == 1

        walk = lineage.back(restored.state, last)
        assert [(made.at, made.run) for made in walk] == [(last, 2), (lost, 3), (first, 1)]


def test_a_commit_whose_snapshot_has_expired_becomes_a_source(lake, tmp_path):
    expired = make(lake, "l.a")
    made = make(lake, "l.b", reads={"l.a": {}})
    newest = make(lake, "l.a")
    lake.maintain("l.a", keep=timedelta(0), compact=False)
    with lake.run("trial", in_memory=True) as run, run.step("s", writes=["l.trial"]) as ctx:
        tables.append(ctx, "l.trial", frame("1"))

    with reopen_lake(lake, state=f"sqlite:///{tmp_path}/new.db") as new:
        assert new.rebuild().restored == 2

        assert [(item.at, item.inputs) for item in lineage.back(new.state, made)] == [
            (made, [expired])
        ]
        assert get_depths(lineage.forward(new.state, expired)) == {made: 1}
        assert get_latest_ref(new, "l.a") == newest
        assert stale(new) == [("l.b", "", "changed")]


def test_an_incremental_read_is_restored_with_its_consumed_range(lake, tmp_path):
    outputs = []
    for is_full_refresh in (False, False, True):
        make(lake, "l.events", append=True)
        with (
            lake.run("copy", full_refresh=is_full_refresh) as run,
            run.step("copy", reads=["l.events"], writes=["l.copy"]) as ctx,
        ):
            rows = tables.read_changes(ctx, "l.events").select(["day", "v"])
            outputs.append(
                lineage.SnapshotRef("l.copy", tables.append(ctx, "l.copy", rows).snapshot_id)
            )

    def query_ranges(state):
        sources = [get_depths(lineage.back(state, ref, partition="")) for ref in outputs]
        return set(lineage.find_consumed_ranges(state, outputs)), sources

    expected = query_ranges(lake.state)
    assert len(expected[0]) == 3
    with reopen_lake(lake, state=f"sqlite:///{tmp_path}/new.db") as new:
        new.rebuild()
        assert query_ranges(new.state) == expected
