"""Provenance and staleness agree with what reruns, undo and expiry leave in a table."""

from datetime import timedelta

import pytest

from orca_core import lineage, tables
from orca_core.lineage import SnapshotRef
from orca_core.lineage.external_changes import record_external_changes
from orca_core.model.identity import StepDefinition
from tests.core.lineage.steps import SAME_DAY, foreign, frame, make, stale
from tests.support.lakes import reopen_lake
from tests.support.rows import read_column
from tests.support.steps import (
    OTHER,
    SOURCE,
    TABLE,
    ExternalEngine,
    append_values,
    begin_attempt,
    make_rows,
    read_values,
    replace_values,
    run_attempt,
    run_single_write,
    upsert_values,
)

FULL_REFRESH = "needs full refresh"


def load_source(lake, *values):
    return run_single_write(lake, f"load {values}", append_values, *values, to=SOURCE, step="load")


def copy_source(lake, run, write, source=SOURCE, to=TABLE, **options):
    with run_attempt(lake, run, step=to, **options) as ctx:
        return write(ctx, *read_values(ctx, source), to=to)


def replace_table(ctx, *values, to):
    return tables.replace(ctx, to, make_rows(*values), partition_by=[])


def undo_commit(lake, dataset, outcome):
    commits = lineage.commits(lake.state, dataset)
    lake.undo(next(commit.run for commit in commits if commit.snapshot == outcome.snapshot_id))


def get_source_ids(lake, outcome, dataset=TABLE):
    start = SnapshotRef(dataset, outcome.snapshot_id)
    return {made.at.snapshot for made in lineage.back(lake.state, start, 0, partition="")}


def get_causes(lake):
    return [
        (entry.dataset, entry.cause, entry.requires_full_refresh) for entry in lineage.stale(lake)
    ]


@pytest.mark.parametrize("write", [replace_values, upsert_values])
@pytest.mark.parametrize("is_undo", [True, False])
def test_a_skipped_write_is_stale_once_its_winner_is_removed(any_lake, write, is_undo):
    lake = any_lake
    first = run_single_write(lake, "first", write, 1)
    copy_source(lake, "report", replace_values, TABLE, OTHER)
    earlier = begin_attempt(lake, "earlier")
    winner = run_single_write(lake, "later", write, 2)
    assert write(earlier.ctx, 2).status == "skipped"
    earlier.end("succeeded")
    assert stale(lake) == [(OTHER, "a", "changed")]

    if is_undo:
        undo_commit(lake, TABLE, winner)
    else:
        ExternalEngine(lake).roll_back(first.snapshot_id)

    assert stale(lake) == [(TABLE, "a", "skipped"), (OTHER, "a", "upstream")]
    assert lineage.stale(lake)[0].source == SnapshotRef(TABLE, winner.snapshot_id)
    run_single_write(lake, "other key", write, 4, keys=("b",))
    assert (TABLE, "a", "skipped") in stale(lake)
    run_single_write(lake, "again", write, 2)
    assert stale(lake) == [(OTHER, "a", "changed")]


def test_only_the_skipped_partitions_of_a_write_are_stale(lake):
    earlier = begin_attempt(lake, "earlier", keys=("1", "2"))
    with run_attempt(lake, "later", keys=("2",)) as ctx:
        winner = tables.replace(ctx, TABLE, frame("2"), partition_by="day")
    tables.replace(earlier.ctx, TABLE, frame("12"), partition_by="day")
    earlier.end("succeeded")
    assert stale(lake) == []

    undo_commit(lake, TABLE, winner)

    assert stale(lake) == [(TABLE, "2", "skipped")]


@pytest.mark.parametrize("write", [append_values, upsert_values])
@pytest.mark.parametrize("is_undo", [True, False])
def test_copies_of_removed_rows_are_stale_until_they_are_replaced(any_lake, write, is_undo):
    lake = any_lake
    good, bad = load_source(lake, 1), load_source(lake, 666)
    copy_source(lake, "first", write)
    if is_undo:
        undo_commit(lake, SOURCE, bad)
    else:
        ExternalEngine(lake, SOURCE).roll_back(good.snapshot_id)
    assert get_causes(lake) == [(TABLE, "undone" if is_undo else "rolled back", False)]

    copy_source(lake, "second", write)

    assert 666 in read_column(lake, TABLE)
    assert get_causes(lake) == [(TABLE, FULL_REFRESH, True)]
    assert lineage.stale(lake)[0].source == SnapshotRef(SOURCE, bad.snapshot_id)
    assert "full refresh" in lineage.stale(lake)[0].reason
    load_source(lake, 2)
    assert get_causes(lake) == [(TABLE, "changed", False)]
    copy_source(lake, "third", write)
    assert get_causes(lake) == [(TABLE, FULL_REFRESH, True)]
    copy_source(lake, "refresh", replace_table)
    assert (read_column(lake, TABLE), get_causes(lake)) == ([1, 2], [])


def test_a_copy_of_a_copy_needs_its_own_full_refresh(lake):
    load_source(lake, 1)
    bad = load_source(lake, 666)
    copy_source(lake, "first", replace_values)
    copy_source(lake, "first", upsert_values, TABLE, OTHER)
    undo_commit(lake, SOURCE, bad)

    copy_source(lake, "second", replace_values)
    copy_source(lake, "second", upsert_values, TABLE, OTHER)

    assert read_column(lake, OTHER) == [1, 666]
    assert get_causes(lake) == [(OTHER, FULL_REFRESH, True)]


def test_an_ordinary_run_does_not_fix_what_is_downstream_of_invalid_rows(lake):
    load_source(lake, 1)
    bad = load_source(lake, 666)
    copy_source(lake, "first", upsert_values)
    undo_commit(lake, SOURCE, bad)
    copy_source(lake, "second", upsert_values)
    copy_source(lake, "second", replace_values, TABLE, OTHER)

    assert get_causes(lake) == [(TABLE, FULL_REFRESH, True), (OTHER, "upstream", True)]


@pytest.mark.parametrize("on_rerun", [None, "replace"])
def test_a_superseded_upsert_keeps_its_rows_unless_it_is_reverted(lake, on_rerun):
    load_source(lake, 1)
    bad = load_source(lake, 666)
    first = copy_source(lake, "first", upsert_values)
    undo_commit(lake, SOURCE, bad)

    second = copy_source(lake, "second", upsert_values, run_group="first", on_rerun=on_rerun)

    assert read_column(lake, TABLE) == ([1] if on_rerun else [1, 666])
    assert (first.snapshot_id in get_source_ids(lake, second)) == (not on_rerun)
    assert get_causes(lake) == ([] if on_rerun else [(TABLE, FULL_REFRESH, True)])


@pytest.mark.parametrize("where", [None, "k = 'a'", "k = 'z'", False])
def test_a_replace_retains_only_the_commits_of_its_run_that_it_has_not_read(lake, where):
    load = run_single_write(lake, "run", replace_values, 1, step="load")
    with run_attempt(lake, "run", step="filter") as ctx:
        if where is not False:
            tables.read(ctx, TABLE, where=where)
        last = replace_values(ctx, 2)
    report = copy_source(lake, "report", replace_values, TABLE, OTHER)

    is_retained = where in ("k = 'z'", False)
    assert (1 in read_column(lake, TABLE)) == is_retained
    assert (load.snapshot_id in get_source_ids(lake, last)) == is_retained
    downstream = lineage.forward(lake.state, SnapshotRef(TABLE, load.snapshot_id), 1, partition="a")
    assert (report.snapshot_id in {made.at.snapshot for made in downstream}) == is_retained


def test_a_commit_that_retains_files_is_their_source_and_no_change(lake, tmp_path):
    run_single_write(lake, "first", append_values, 1)
    copy_source(lake, "report", replace_values, TABLE, OTHER)

    second = run_single_write(lake, "second", append_values, 1, run_group="first")

    assert second.status == "recognised"
    with reopen_lake(lake, state=f"sqlite:///{tmp_path}/new.db") as rebuilt:
        assert rebuilt.rebuild().restored == 3
        for subject in (lake, rebuilt):
            assert get_source_ids(subject, second) == {second.snapshot_id}
            assert stale(subject) == []


def test_a_recognised_commit_belongs_to_the_attempt_that_made_it(lake):
    source = SnapshotRef(SOURCE, load_source(lake, 1).snapshot_id)
    first, second = (copy_source(lake, "run", append_values) for _ in range(2))

    assert (second.status, second.snapshot_id) == ("recognised", first.snapshot_id)
    for partition in (None, "a"):
        downstream = lineage.forward(lake.state, source, partition=partition)
        assert [(made.at.snapshot, made.attempt) for made in downstream] == [(first.snapshot_id, 1)]
    assert stale(lake) == []


def test_a_summary_with_an_unknown_kind_is_another_engines(lake):
    make(lake, "l.a", "1")
    make(lake, "l.b", "1", reads={"l.a": SAME_DAY})
    table = lake.catalog.load_table("l.a")
    table.append(frame("1"), {"orca.step": "a", "orca.run": "9", "orca.kind": "merge"})

    assert lake.rebuild().restored == 0
    assert [commit.snapshot for commit in lineage.foreign_commits(lake, "l.a")] == [
        table.current_snapshot().snapshot_id
    ]
    assert stale(lake) == [("l.b", "1", "foreign")]


@pytest.mark.parametrize("version", ["1", "2"])
def test_another_engines_deletion_is_stale_after_expiry(any_lake, version):
    lake = any_lake
    for day in "12":
        foreign(lake, "l.a", day, properties={"format-version": version})
    for day in "12":
        make(lake, "l.b", day, reads={"l.a": SAME_DAY})
    lake.catalog.load_table("l.a").delete("day = '1'")
    foreign(lake, "l.a", "3")
    expected = lineage.stale(lake)
    table = lake.catalog.load_table("l.a")

    for _ in range(2):
        record_external_changes(lake.state, table, "l.a", table.snapshots())
    # Without sequence numbers, a compacted file may hold rows of any expired commit.
    lake.maintain("l.a", keep=timedelta(0), compact=version == "2")

    assert len(lake.catalog.load_table("l.a").snapshots()) == 1
    assert stale(lake) == [("l.b", "1", "foreign")]
    assert lineage.stale(lake) == expected


def test_rebuild_keeps_the_pins_of_a_step_subset(lake, tmp_path):
    load_source(lake, 1)
    step = StepDefinition("nightly", "multi", "", (), "", [SOURCE], [TABLE], subset="table")
    first = lake.begin_attempt(step, "run")
    tables.append(first.ctx, TABLE, make_rows(*read_values(first.ctx)))
    first.end("failed")
    load_source(lake, 2)

    with reopen_lake(lake, state=f"sqlite:///{tmp_path}/new.db") as rebuilt:
        rebuilt.rebuild()
        retry = rebuilt.begin_attempt(step, "run")
        assert (retry.ctx.attempt, read_values(retry.ctx)) == (2, [1])
        retry.end("succeeded")
