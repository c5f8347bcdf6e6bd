"""The walks over whole snapshots, and the listings."""

import random
import subprocess
import sys
from dataclasses import FrozenInstanceError
from datetime import UTC, datetime

import pytest

from orca_core import OrcaError, lineage, tables
from orca_core.lineage import Dataset, Flow, SnapshotRef
from orca_core.state.schema import leases
from orca_core.testing import InjectedCrash, crash_after_commit
from tests.core.lineage.steps import foreign, frame, get_depths, make, record

SOURCE = SnapshotRef("raw.flights", 2**63 - 1)


@pytest.fixture
def run(any_lake):
    with any_lake.run("nightly", code="v3") as started:
        yield started


@pytest.fixture
def state(any_lake):
    return any_lake.state


def test_a_snapshot_ref_is_a_value():
    at = SnapshotRef("lake.a", 7)
    assert at == SnapshotRef("lake.a", 7)
    assert at not in (SnapshotRef("lake.a", 8), SnapshotRef("lake.b", 7))
    assert str(at) == "lake.a@7"
    with pytest.raises(FrozenInstanceError):
        at.snapshot = 8


def test_back_says_who_made_each_snapshot_and_stops_at_sources(state, run):
    clean = record(run, "clean", [SOURCE], ["lake.clean"], "2013-01")
    report = record(run, "report", [clean], ["lake.report"])
    record(run, "unrelated", [SOURCE], ["lake.other"])

    first, second = lineage.back(state, report)

    assert (first.at, first.depth, first.inputs) == (report, 0, [clean])
    assert (second.at, second.depth, second.inputs) == (clean, 1, [SOURCE])
    who = second.pipeline, second.run, second.step, second.partition, second.attempt, second.code
    assert who == ("nightly", run.number, "clean", "2013-01", 1, "v3")
    assert datetime.fromisoformat(second.ended) <= datetime.fromisoformat(first.ended)
    assert datetime.fromisoformat(first.ended).tzinfo == UTC
    assert lineage.back(state, SOURCE) == []
    assert get_depths(lineage.forward(state, clean)) == {report: 1}
    assert lineage.forward(state, report) == []


def test_empty_inputs_and_tables_outside_the_warehouse_take_no_part(state, run):
    outside = record(run, "outside", [SOURCE], [""])
    made = record(run, "inside", [outside, SnapshotRef("lake.empty", -1)], ["lake.a"])

    assert [(item.at, item.inputs) for item in lineage.back(state, made)] == [(made, [])]
    assert lineage.forward(state, SOURCE) == []
    assert "" not in [item.name for item in lineage.datasets(state)]


def test_walks_stop_at_their_depth_and_know_that_they_did(state, run):
    chain = [SOURCE]
    for number in range(22):
        chain.append(record(run, f"s{number}", [chain[-1]], ["lake.a"]))

    assert lineage.DEPTH == 20
    assert [made.at for made in lineage.back(state, chain[22])] == chain[22:1:-1]
    assert [made.at for made in lineage.forward(state, SOURCE)] == chain[1:21]
    assert get_depths(lineage.back(state, chain[22], depth=0)) == {chain[22]: 0}
    assert lineage.forward(state, SOURCE, depth=0) == []
    assert [lineage.graph(state, chain[22], depth).cut for depth in (20, 21)] == [True, False]
    cuts = [lineage.graph(state, SOURCE, depth, forward=True).cut for depth in (21, 22)]
    assert cuts == [True, False]


def test_a_snapshot_that_two_attempts_recorded_is_listed_as_the_nearer_and_earlier(state, run):
    middle = record(run, "middle", [SOURCE], ["lake.middle"])
    made = record(run, "last", [middle], ["lake.last"])
    record(run, "last", [middle, SOURCE], [made])

    def get_visible_state(walk):
        return [(item.depth, item.attempt) for item in walk if item.at == made]

    assert get_visible_state(lineage.back(state, made)) == [(0, 1)]
    assert get_visible_state(lineage.forward(state, middle)) == [(1, 1)]
    assert get_visible_state(lineage.forward(state, SOURCE)) == [(1, 2)]
    assert len(lineage.commits(state, "lake.last")) == 1
    assert lineage.datasets(state, "lake.last")[0].commits == 1


def test_a_retry_that_recognises_a_commit_leaves_it_to_the_attempt_that_made_it(any_lake, run):
    source = make(any_lake, "lake.a")

    def attempt():
        with run.step("b", reads=["lake.a"], writes=["lake.b"]) as ctx:
            return tables.append(ctx, "lake.b", tables.read(ctx, "lake.a")).snapshot_id

    with crash_after_commit():
        with pytest.raises(InjectedCrash):
            attempt()
        made = SnapshotRef("lake.b", attempt())

    walk = lineage.back(any_lake.state, made)
    assert [(item.at, item.attempt) for item in walk] == [(made, 1), (source, 1)]
    location = any_lake.catalog.load_table("lake.a").location()
    summary = any_lake.catalog.load_table("lake.b").current_snapshot().summary
    assert summary["orca.reads"] == f"{location}@{walk[0].inputs[0].snapshot}"


def test_stacked_diamonds_are_walked_by_edge_and_not_by_path(state, run):
    ends = [SOURCE]
    for level in range(20):
        sides = [record(run, f"{side}{level}", ends[-1:], [f"lake.{side}"]) for side in "abc"]
        ends.append(record(run, f"join{level}", sides, ["lake.join"]))

    # There are 3**20 paths.
    assert len(lineage.back(state, ends[-1], depth=40)) == 80
    assert get_depths(lineage.forward(state, SOURCE, depth=40))[ends[-1]] == 40


def test_a_step_that_reads_its_own_commit_is_listed_once(state, run):
    made = SnapshotRef("lake.a", 5)
    record(run, "a", [made], [made])

    assert get_depths(lineage.back(state, made)) == {made: 0}
    assert lineage.forward(state, made) == []


@pytest.mark.parametrize("seed", range(2))
def test_walks_agree_with_a_search_of_a_random_graph(state, run, seed):
    chance, inputs = random.Random(seed), {SOURCE: []}
    for number in range(18):
        picked = {at.dataset: at for at in chance.choices(list(inputs), k=chance.randint(0, 3))}
        outputs = record(
            run, f"s{number}", picked.values(), chance.sample(["l.a", "l.b", "l.c"], 2)
        )
        inputs |= dict.fromkeys(outputs, sorted(picked.values()))

    def search_breadth_first(start, adjacent, depth):
        results = {start: 0}
        for level in range(1, depth + 1):
            results = {other: level for at in results for other in adjacent(at)} | results
        return {at: level for at, level in results.items() if at != SOURCE}

    for start in inputs:
        depth = chance.choice([1, 2, 20])
        back = lineage.back(state, start, depth)
        assert get_depths(back) == search_breadth_first(start, inputs.get, depth)
        assert all(made.inputs == inputs[made.at] for made in back)
        ahead = search_breadth_first(
            start, lambda at: [to for to in inputs if at in inputs[to]], depth
        )
        ahead.pop(start, None)
        assert get_depths(lineage.forward(state, start, depth)) == ahead


def test_latest_is_the_newest_snapshot_committed_or_read(any_lake, state):
    assert lineage.latest(state, "lake.a") == -1
    orca_ref = make(any_lake, "lake.a")
    external_ref = foreign(any_lake, "lake.a", "x")
    assert lineage.latest(state, "lake.a") == orca_ref.snapshot

    make(any_lake, "lake.b", reads={"lake.a": {}})

    assert lineage.latest(state, "lake.a") == external_ref.snapshot
    assert lineage.datasets(state, "lake.a")[0].latest == orca_ref.snapshot
    any_lake.catalog.drop_table("lake.a")
    anew = make(any_lake, "lake.a")
    assert lineage.latest(state, "lake.a") == anew.snapshot


def test_datasets_and_flows_know_what_is_declared_or_touched(any_lake, state, run):
    record(run, "one", [SOURCE], ["lake.a"])
    with any_lake.run("weekly") as other:
        newest = record(other, "two", [], ["lake.a"])
        with other.step("idle", reads=["lake.a"], replaces=["lake.never"]) as ctx:
            ctx.pin("file:///undeclared", -1, "raw.undeclared")

    assert lineage.datasets(state) == [
        Dataset("lake.a", ["nightly", "weekly"], ["weekly"], 2, newest.snapshot, other.number),
        Dataset("lake.never", ["weekly"], [], 0, -1, 0),
        Dataset("raw.flights", [], ["nightly"], 0, -1, 0),
        Dataset("raw.undeclared", [], [], 0, -1, 0),
    ]
    assert [item.name for item in lineage.datasets(state, "lake.never")] == ["lake.never"]
    assert lineage.datasets(state, "lake.nothing") == []
    assert lineage.flows(state) == [
        Flow("nightly", "raw.flights", False),
        Flow("nightly", "lake.a", True),
        Flow("weekly", "lake.a", False),
        Flow("weekly", "lake.a", True),
        Flow("weekly", "lake.never", True),
    ]


def test_commits_are_newest_first_and_fifty_by_default(state, run):
    made = record(run, "load", [SnapshotRef("lake.a", 0)], ["lake.a"] * 52, "2013-01")

    results = lineage.commits(state, "lake.a")

    assert [item.snapshot for item in results] == [at.snapshot for at in made[:1:-1]]
    who = results[0].pipeline, results[0].run, results[0].step, results[0].partition
    assert who == ("nightly", run.number, "load", "2013-01")
    assert results[0].ended
    assert len(lineage.commits(state, "lake.a", limit=100)) == 52


def test_an_attempt_whose_heartbeat_stopped_is_not_shown_as_running(state, run):
    def render_output():
        return lineage.runs(state)[0].status, lineage.attempts(state, run.number)[0].outcome

    with run.step("s"):
        assert render_output() == ("running", "running")
        state.write(lambda db: db.execute(leases.update().values(stale_after=0)))
        assert render_output() == ("failed", "lost")


def test_an_in_memory_run_leaves_no_lineage(lake):
    with lake.run("try", in_memory=True) as run, run.step("a", writes=["lake.a"]) as ctx:
        tables.append(ctx, "lake.a", frame("x"))
        assert lineage.made_from(ctx) == []
    assert lineage.datasets(lake.state) == []


@pytest.mark.parametrize(("snapshot", "depth"), [("7", 1), (2**63, 1), (7, -1)])
def test_a_traversal_rejects_an_invalid_snapshot_or_depth(lake, snapshot, depth):
    with pytest.raises(
        OrcaError, match=f"depth.*{depth}" if depth < 0 else f"snapshot.*{snapshot}"
    ):
        lineage.back(lake.state, SnapshotRef("lake.a", snapshot), depth)


def test_lineage_loads_neither_pyiceberg_nor_pyarrow():
    check = (
        "import sys, orca_core.lineage; sys.exit(bool({'pyiceberg', 'pyarrow'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
