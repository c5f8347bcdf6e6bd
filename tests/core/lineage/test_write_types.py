"""Which commits make a partition stale, and which are the sources of its rows."""

import pytest

from orca_core import lineage, tables
from tests.core.lineage.steps import SAME_DAY, foreign, frame, get_latest_ref, make, stale
from tests.support.lakes import reopen_lake
from tests.support.steps import ExternalEngine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pyiceberg")


def write_day(lake, write, *arguments, **options):
    with lake.run("nightly") as run, run.step("a", "01", writes=["l.a"]) as ctx:
        write(ctx, "l.a", *arguments, partition_by="day", **options)


@pytest.fixture
def two_days(lake):
    write_day(lake, tables.append, frame(["01", "01"]).set_column(1, "v", [[1, 2]]))
    make(lake, "l.a", "02")
    for day in ("01", "02"):
        make(lake, "l.b", day, reads={"l.a": SAME_DAY})


@pytest.mark.parametrize(
    ("where", "expected"), [("v = 1", ["01"]), ("v > 0", ["01"]), ("v = 9", [])]
)
def test_a_delete_is_a_change_if_it_removes_rows(lake, two_days, where, expected):
    write_day(lake, tables.delete, where=where)

    assert stale(lake) == [("l.b", day, "changed") for day in expected]


def test_a_commit_that_only_moves_a_checkpoint_is_no_change(lake, two_days):
    with lake.run("nightly") as run, run.step("a", "01", writes=["l.a"]) as ctx:
        tables.get_checkpoint(ctx, "l.a")
        outcome = tables.append(ctx, "l.a", frame([]), partition_by="day", checkpoint=5)

    assert outcome.snapshot_id == get_latest_ref(lake, "l.a").snapshot
    assert stale(lake) == []


def test_an_equal_replace_refreshes_its_partition_and_changes_nothing_downstream(lake):
    def replace_with_constant():
        with lake.run("nightly") as run, run.step("b", reads=["l.a"], writes=["l.b"]) as ctx:
            tables.read(ctx, "l.a")
            tables.replace(ctx, "l.b", frame(["01"]))

    make(lake, "l.a")
    replace_with_constant()
    make(lake, "l.c", reads={"l.b": {}})
    source = make(lake, "l.a")
    assert stale(lake) == [("l.b", "", "changed"), ("l.c", "", "upstream")]

    replace_with_constant()

    assert stale(lake) == []
    start = get_latest_ref(lake, "l.b")
    assert [made.at for made in lineage.back(lake.state, start, partition="")] == [start, source]


def test_a_deletion_is_detected_after_its_engine_has_expired_it(lake, two_days):
    engine = ExternalEngine(lake, "l.a")
    engine.table.delete("day = '01'")
    foreign(lake, "l.a", "03")
    engine.expire()

    assert stale(lake) == [("l.b", "01", "foreign")]
    make(lake, "l.b", "01", reads={"l.a": SAME_DAY})
    assert stale(lake) == []


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_rolled_back_commit_is_no_source_after_an_external_commit(lake, tmp_path, is_rebuilt):
    retained = make(lake, "l.a", "01")
    make(lake, "l.a", "01")
    ExternalEngine(lake, "l.a").roll_back(retained.snapshot)
    foreign(lake, "l.a", "02")
    start = make(lake, "l.a", "03")

    with reopen_lake(lake, state=f"sqlite:///{tmp_path}/new.db" if is_rebuilt else None) as opened:
        if is_rebuilt:
            opened.rebuild()
        assert [made.at for made in lineage.back(opened.state, start, partition="01")] == [retained]
