"""`poll_stale` returns what `stale` does, and analyses only what a change can affect."""

import pytest

from orca_core import lineage, tables
from orca_core.lineage import stale_cursor
from tests.core.lineage.steps import SAME_DAY, foreign, frame, make, record_listed_datasets


class Poller:
    def __init__(self, lake):
        self.lake, self.cursor = lake, None

    def poll_partitions(self):
        partitions, self.cursor = lineage.poll_stale(self.lake, self.cursor)
        return partitions

    def poll_causes(self):
        partitions = self.poll_partitions()
        assert partitions == lineage.stale(self.lake)
        return [(stale.dataset, stale.cause) for stale in partitions]


def create_chain(lake):
    """Returns a poller that has seen l.a, l.b and l.c up to date, and l.a's two snapshots."""
    refs = [make(lake, "l.a", "1") for _ in range(2)]
    make(lake, "l.b", "1", reads={"l.a": SAME_DAY})
    make(lake, "l.c", "1", reads={"l.b": SAME_DAY})
    poller = Poller(lake)
    assert poller.poll_causes() == []
    return poller, refs


def roll_back(lake, ref):
    table = lake.catalog.load_table(ref.dataset)
    table.manage_snapshots().rollback_to_snapshot(ref.snapshot).commit()


def test_only_the_affected_datasets_and_their_inputs_are_listed(any_lake, monkeypatch):
    poller, _ = create_chain(any_lake)
    make(any_lake, "l.sibling", "1", reads={"l.b": SAME_DAY})
    make(any_lake, "l.x")
    make(any_lake, "l.y", reads={"l.x": {}})
    make(any_lake, "l.x")
    expected = poller.poll_partitions()
    assert [stale.dataset for stale in expected] == ["l.y"]
    listed_datasets = record_listed_datasets(monkeypatch)

    assert poller.poll_partitions() == expected
    assert listed_datasets == []

    make(any_lake, "l.c", "2", reads={"l.b": SAME_DAY})
    assert poller.poll_partitions() == expected
    assert listed_datasets == ["l.b", "l.c"]


def test_a_change_that_makes_nothing_stale_is_not_followed_downstream(lake, monkeypatch):
    poller, _ = create_chain(lake)
    listed_datasets = record_listed_datasets(monkeypatch)
    make(lake, "l.a", "2")
    assert (poller.poll_partitions(), listed_datasets) == ([], ["l.a", "l.b"])


def test_a_dataset_that_is_up_to_date_again_clears_those_downstream(lake):
    poller, refs = create_chain(lake)
    foreign(lake, "l.a", "1")
    assert poller.poll_causes() == [("l.b", "foreign"), ("l.c", "upstream")]
    roll_back(lake, refs[1])
    assert poller.poll_causes() == []


@pytest.mark.parametrize("cause", ["changed", "foreign", "undone", "rolled back", "dropped"])
def test_each_type_of_change_is_detected(lake, cause):
    poller, refs = create_chain(lake)
    apply_change = {
        "changed": lambda: make(lake, "l.a", "1"),
        "foreign": lambda: foreign(lake, "l.a", "1"),
        "undone": lambda: lake.undo(2),
        "rolled back": lambda: roll_back(lake, refs[0]),
        "dropped": lambda: lake.catalog.drop_table("l.a"),
    }[cause]

    apply_change()

    assert poller.poll_causes() == [("l.b", cause), ("l.c", "upstream")]
    make(lake, "l.c", "1", reads={"l.b": SAME_DAY})
    assert poller.poll_causes() == [("l.b", cause), ("l.c", "upstream")]


def test_a_rollback_of_an_output_restores_its_staleness(lake):
    poller, _ = create_chain(lake)
    outdated = make(lake, "l.c", "1", reads={"l.b": SAME_DAY})
    make(lake, "l.b", "1", reads={"l.a": SAME_DAY})
    make(lake, "l.c", "1", reads={"l.b": SAME_DAY})
    assert poller.poll_causes() == []

    roll_back(lake, outdated)

    assert poller.poll_causes() == [("l.c", "changed")]


def test_a_rollback_outside_the_analysed_datasets_still_requires_a_full_refresh(lake):
    poller, refs = create_chain(lake)
    make(lake, "l.log", "1", reads={"l.c": SAME_DAY}, append=True)
    roll_back(lake, refs[0])
    make(lake, "l.b", "1", reads={"l.a": SAME_DAY})
    make(lake, "l.c", "1", reads={"l.b": SAME_DAY})
    poller.poll_causes()

    make(lake, "l.log", "1", reads={"l.c": SAME_DAY}, append=True)

    assert poller.poll_causes() == [("l.log", "needs full refresh")]


def test_a_read_after_the_commit_is_detected(any_lake):
    poller, refs = create_chain(any_lake)
    with any_lake.run("late") as run, run.step("d", reads=["l.a"], writes=["l.d"]) as ctx:
        tables.append(ctx, "l.d", frame("1"))
        assert poller.poll_causes() == []
        tables.read(ctx, "l.a", snapshot_id=refs[0].snapshot)
    assert poller.poll_causes() == [("l.d", "changed")]


def test_partitions_over_the_cursor_limit_are_analysed_again(lake, monkeypatch):
    monkeypatch.setattr(stale_cursor, "_MAX_STORED_PARTITIONS", 1)
    poller, _ = create_chain(lake)
    make(lake, "l.a", "1")
    for _ in range(2):
        assert poller.poll_causes() == [("l.b", "changed"), ("l.c", "upstream")]


@pytest.mark.parametrize("cursor", ["", "not a cursor", '{"a": 1}', "é"])
def test_an_invalid_cursor_is_ignored(lake, cursor):
    poller, _ = create_chain(lake)
    make(lake, "l.b", "1")
    poller.cursor = cursor
    assert poller.poll_causes() == [("l.c", "changed")]
