"""Walks that follow rows, and what a running attempt was made from."""

from datetime import date, timedelta

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_core import Partitions, lineage, tables
from orca_core.lineage import SnapshotRef, fallback_index
from orca_core.model.mutable_row_set import MutableRowSet
from orca_core.model.range_index import RowSetIndex, compute_index_key, compute_index_ranges
from orca_core.model.row_set import IntervalSet, RowSet
from tests.core.lineage.steps import SAME_DAY, foreign, frame, get_depths, get_latest_ref, make


def back(lake, dataset, key):
    return get_depths(lineage.back(lake.state, get_latest_ref(lake, dataset), partition=key))


def test_a_partition_comes_from_the_commit_that_made_its_rows(lake):
    third, ninth = make(lake, "l.a", "03"), make(lake, "l.a", "09")
    made = make(lake, "l.b", "03", reads={"l.a": SAME_DAY})
    make(lake, "l.b", "09", reads={"l.a": SAME_DAY})
    newer = make(lake, "l.a", "03")

    assert get_depths(lineage.back(lake.state, made)) == {made: 0, ninth: 1}
    assert back(lake, "l.b", "03") == {made: 0, third: 1}
    assert get_depths(lineage.forward(lake.state, ninth, partition="03")) == {made: 1}
    assert lineage.forward(lake.state, newer, partition="03") == []
    assert back(lake, "l.b", "no such day") == {}


def test_the_keys_of_a_range_are_followed_one_by_one(lake):
    first, second = make(lake, "l.a", "1"), make(lake, "l.a", "2")
    both = make(lake, "l.b", "1", "2", reads={"l.a": SAME_DAY})
    mixed = make(lake, "l.c", "1", "2", reads={"l.a": {}})
    last = make(lake, "l.d", "2", reads={"l.b": SAME_DAY})

    walk = lineage.back(lake.state, last, partition="2")
    assert [(made.at, made.keys) for made in walk] == [(at, ["2"]) for at in (last, both, second)]
    assert back(lake, "l.c", "2") == {mixed: 0, first: 1, second: 1}
    assert get_depths(lineage.forward(lake.state, second, partition="1")) == {both: 1, mixed: 1}


def test_a_filter_that_says_nothing_of_the_keys_counts_every_commit(lake):
    days = [make(lake, "l.a", day) for day in "12"]
    made = make(lake, "l.b", reads={"l.a": {"where": "v = 1"}})

    assert back(lake, "l.b", "") == {made: 0, **dict.fromkeys(days, 1)}


def test_upserts_add_to_a_partitions_makers_and_empty_appends_do_not(lake):
    first = make(lake, "l.a", "1")
    with lake.run("fix") as run, run.step("fix", "1", writes=["l.a"]) as ctx:
        done = tables.upsert(ctx, "l.a", frame("1", 9), "v", partition_by="day")
    make(lake, "l.a", "1", append=True, empty=True)

    assert back(lake, "l.a", "1") == {first: 0, SnapshotRef("l.a", done.snapshot_id): 0}


def test_appends_that_name_no_column_are_told_apart_by_their_keys(lake):
    with lake.run("load") as run:
        for day in "12":
            with run.step("load", day, writes=["l.a"]) as ctx:
                tables.append(ctx, "l.a", frame(day))

    (made,) = lineage.back(lake.state, get_latest_ref(lake, "l.a"), partition="1")
    assert made.partition == "1"


def test_a_chain_of_days_is_cut_at_the_depth(lake):
    days = [make(lake, "l.a", "0")]
    for day in range(1, 4):
        days.append(make(lake, "l.a", str(day), reads={"l.a": {"where": f"day = '{day - 1}'"}}))

    short, whole = (lineage.graph(lake.state, days[3], depth, partition="3") for depth in (2, 3))
    assert ([made.at for made in short.made], short.cut) == (days[:0:-1], True)
    assert ([made.at for made in whole.made], whole.cut) == (days[::-1], False)


def test_a_source_table_leads_to_the_steps_that_read_that_key(any_lake):
    source = foreign(any_lake, "l.raw", "1", "2")
    made = [make(any_lake, "l.a", day, reads={"l.raw": SAME_DAY}) for day in "12"]
    whole = make(any_lake, "l.b", reads={"l.raw": {}})

    state = any_lake.state
    assert get_depths(lineage.forward(state, source, partition="1")) == {made[0]: 1, whole: 1}
    assert lineage.graph(state, made[1], partition="2").edges == {(source, made[1])}


@pytest.mark.parametrize("version", [1, 2])
def test_commits_that_were_rolled_back_made_nothing_after(lake, version):
    kept = make(lake, "l.a", "1", table_properties={"format-version": version})
    lost = make(lake, "l.a", "1")
    early = make(lake, "l.early", "1", reads={"l.a": SAME_DAY})
    lake.catalog.load_table("l.a").manage_snapshots().rollback_to_snapshot(kept.snapshot).commit()
    make(lake, "l.a", "2")
    late = make(lake, "l.late", "1", reads={"l.a": SAME_DAY})

    assert back(lake, "l.early", "1") == {early: 0, lost: 1}
    assert back(lake, "l.late", "1") == {late: 0, kept: 1}
    assert get_depths(lineage.forward(lake.state, lost, partition="1")) == {early: 1}


def test_keys_are_values_whatever_they_hold(any_lake):
    keys = ["O'Hare", "a,b", "100%", "a_b", "a/b", "é\\"]
    both = make(any_lake, "l.a", *keys[:3])
    single = {key: make(any_lake, "l.a", key) for key in keys[3:]}

    for key in keys:
        assert back(any_lake, "l.a", key) == {single.get(key, both): 0}
    assert back(any_lake, "l.a", "a") == back(any_lake, "l.a", "%") == {}


def test_a_month_comes_from_the_commits_of_its_days(any_lake):
    commits = {}
    with any_lake.run("load") as run:
        for day in (date(2024, 1, 30) + timedelta(days) for days in range(4)):
            with run.step("load", str(day), replaces=["l.a"]) as ctx:
                done = tables.append(ctx, "l.a", pa.table({"day": [day]}), partition_by="day")
            commits[SnapshotRef("l.a", done.snapshot_id)] = day.month
    made = make(any_lake, "l.b", "02", reads={"l.a": {"where": "day >= '2024-02-01'"}})

    february = {at: 1 for at, month in commits.items() if month == 2}
    assert back(any_lake, "l.b", "02") == {made: 0, **february}


def test_a_running_attempt_knows_what_its_rows_were_made_from(any_lake):
    days = [make(any_lake, "l.a", day) for day in "1234567"]
    source = foreign(any_lake, "l.raw", "1")
    with any_lake.run("p") as run, run.step("s", reads=["l.a", "l.raw"]) as ctx:
        assert lineage.made_from(ctx) == []
        tables.read(ctx, "l.a", partition_by=Partitions.from_keys("day", list("123456")))
        tables.read(ctx, "l.raw", where="v < 0")
        orca_input, external_input = lineage.made_from(ctx, limit=5)
        assert not lineage.made_from(ctx, limit=6)[0].more

    assert (orca_input.at, orca_input.keys, orca_input.more) == (days[-1], list("123456"), True)
    assert [(item.snapshot, item.step, item.keys, item.run) for item in orca_input.commits] == [
        (days[run - 1].snapshot, "a", [str(run)], run) for run in (6, 5, 4, 3, 2)
    ]
    assert (
        external_input.at,
        external_input.keys,
        external_input.filter,
        external_input.commits,
    ) == (source, None, "v < 0", [])


def _build_interval_sets(points):
    spans = st.builds(IntervalSet.from_range, st.none() | points, st.none() | points)
    return spans | st.builds(
        IntervalSet.from_points, st.lists(st.none() | points, min_size=1, max_size=2)
    )


_NUMBERS = _build_interval_sets(st.integers(-20, 20) | st.integers(-(2**63), 2**63 - 1))
_TEXTS = _build_interval_sets(
    st.builds("{}{}".format, st.sampled_from(["", "x" * 23]), st.text("ab\0é", max_size=3))
)
_BOXES = st.fixed_dictionaries({}, optional={"1": _NUMBERS, "10": _NUMBERS, "2": _TEXTS})
_ROWS = st.lists(_BOXES.map(RowSet.from_conjunction), min_size=1, max_size=2).map(RowSet.union)


@given(st.lists(_ROWS, min_size=4, max_size=8))
def test_the_index_of_rows_misses_no_overlap(sets):
    index = RowSetIndex(enumerate(sets))
    for rows in sets:
        assert index.find_overlapping(rows) == [at for at, other in enumerate(sets) if other & rows]
        keys, ranges = compute_index_ranges(rows)
        for key in (compute_index_key(other) for other in sets if other & rows):
            assert key in keys or any(low <= key < high for low, high in ranges)


@given(st.lists(st.tuples(st.booleans(), _ROWS), max_size=5), _ROWS)
def test_a_mutable_row_set_has_the_rows_of_an_immutable_one(updates, query):
    actual, expected = MutableRowSet(), RowSet()
    for is_addition, rows in updates:
        (actual.add_rows if is_addition else actual.remove_rows)(rows)
        expected = RowSet.union([expected, rows]) if is_addition else expected - rows

    assert bool(actual) == bool(expected)
    assert not (actual & query) - (expected & query)
    assert not (expected & query) - (actual & query)


def test_keys_that_the_database_index_cannot_tell_apart_are_followed(lake, monkeypatch):
    monkeypatch.setattr(fallback_index, "_MIN_COST", 1)
    keys = [f"{'x' * 30}{number}" for number in range(3)]
    sources = [make(lake, "l.a", key) for key in keys]
    outputs = [make(lake, "l.b", key, reads={"l.a": SAME_DAY}) for key in keys]
    make(lake, "l.a", keys[0])
    expected = set(zip(sources, outputs, strict=True))

    assert lineage.graph(lake.state, outputs[-1], partition="").edges == expected
    assert lineage.graph(lake.state, sources[-1], partition="", forward=True).edges == expected
