"""What each kind of rerun does with the step's earlier commit."""

import pytest

from orca_core import lineage, tables
from orca_core.errors import CannotSupersede
from orca_core.testing import Point
from tests.support.rows import get_snapshots, read_column
from tests.support.steps import (
    SOURCE,
    TABLE,
    ExternalEngine,
    append_values,
    crash_at_failpoint,
    make_keyed_rows,
    parametrize_writes,
    read_values,
    replace_values,
    run_at_failpoint,
    run_attempt,
    run_single_write,
    upsert_values,
)

RERUNS = {
    "retry": ({"run": "run"}, [10], [10]),
    "retry with new code": ({"run": "run", "code": "v2"}, [10], [10]),
    "re-execution": ({"run": "again", "run_group": "run"}, [10, 20], [10, 20]),
    "fresh run": ({"run": "fresh"}, [1, 10, 20], [10, 20]),
}


@pytest.mark.parametrize("write", [append_values, replace_values])
@pytest.mark.parametrize("rerun", RERUNS)
def test_each_kind_of_rerun_of_a_step_that_now_gives_other_rows(any_lake, rerun, write):
    options, appended, replaced = RERUNS[rerun]
    source = ExternalEngine(any_lake, SOURCE).create()
    source.append(1)
    with crash_at_failpoint(Point.COMMITTED), run_attempt(any_lake, "run") as ctx:
        write(ctx, *read_values(ctx))
    source.append(2)
    with run_attempt(any_lake, **options) as ctx:
        assert write(ctx, *(10 * value for value in read_values(ctx))).status == "made"
    assert read_column(any_lake, TABLE) == (appended if write is append_values else replaced)


@parametrize_writes
def test_a_retry_recognises_the_same_rows_in_any_order(lake, write):
    first = run_single_write(lake, "run", write, 1, 2)
    again = run_single_write(lake, "run", write, 2, 1, code="v2")
    assert (again.status, again.snapshot_id) == ("recognised", first.snapshot_id)


@pytest.mark.parametrize("write", [append_values, replace_values])
@pytest.mark.parametrize(
    "rerun", [{"run": "run", "code": "v2"}, {"run": "again", "run_group": "run"}], ids=str
)
def test_one_snapshot_removes_all_earlier_commits_and_adds_the_new_rows(lake, write, rerun):
    run_single_write(lake, "run", write, 9, step="other")
    with run_attempt(lake, "run") as ctx:
        write(ctx, 1)
        write(ctx, 2)
    with run_attempt(lake, **rerun, on_rerun="replace") as ctx:
        write(ctx, 3)
        write(ctx, 4)
    others = [] if write is replace_values and "run_group" in rerun else [9]
    seen = [
        read_column(lake, TABLE, snapshot=snapshot.snapshot_id)
        for snapshot in get_snapshots(lake, TABLE)[2:]
    ]
    assert seen == [[1, 2, 9], [3, *others], [3, 4, *others]]


def test_an_upsert_is_applied_again(lake):
    run_single_write(lake, "run", upsert_values, 1, 2)
    assert run_single_write(lake, "run", upsert_values, 2, 3, code="v2").status == "made"
    assert read_column(lake, TABLE) == [1, 2, 3]


def test_a_superseded_commit_is_never_recognised(any_lake):
    for value, code in [(1, "v1"), (2, "v2"), (1, "v1")]:
        run_single_write(any_lake, "run", append_values, value, code=code, on_rerun="replace")
        assert read_column(any_lake, TABLE) == [value]


def test_an_append_whose_files_were_rewritten_cannot_be_superseded(lake):
    run_single_write(lake, "run", append_values, 1)
    ExternalEngine(lake).compact()
    with pytest.raises(CannotSupersede, match="rewritten"):
        run_single_write(lake, "run", append_values, 2, on_rerun="replace")
    assert read_column(lake, TABLE) == [1]


def test_a_run_that_was_re_executed_is_skipped_if_it_continues(any_lake):
    with run_at_failpoint(
        Point.FENCED, lambda: run_single_write(any_lake, "again", append_values, 2, run_group="run")
    ):
        assert (
            run_single_write(any_lake, "run", append_values, 1, on_rerun="replace").status
            == "skipped"
        )
    assert read_column(any_lake, TABLE) == [2]


def test_a_retried_backfill_supersedes_by_partition(any_lake):
    for key, value in [("a", 1), ("b", 2), ("c", 3)]:
        run_single_write(
            any_lake, f"run {key}", append_values, value, keys=[key], run_group="backfill"
        )
    run_single_write(
        any_lake,
        "retry",
        append_values,
        10,
        20,
        keys=["a", "b"],
        run_group="backfill",
        on_rerun="replace",
    )
    assert read_column(any_lake, TABLE) == [3, 10, 20]
    with pytest.raises(CannotSupersede, match="holds partitions a, b"):
        run_single_write(any_lake, "partly", append_values, 100, keys=["a"], run_group="backfill")
    assert read_column(any_lake, TABLE) == [3, 10, 20]


@pytest.mark.parametrize("partition_by", ["k", None])
def test_a_gather_step_that_is_resumed_with_more_keys_writes_them(lake, partition_by):
    for values in ({"a": 1}, {"a": 1, "b": 2}):
        with run_attempt(lake, "run", keys=["z", *values]) as ctx:
            tables.append(ctx, TABLE, make_keyed_rows(**values), partition_by=partition_by)
    assert read_column(lake, TABLE) == [1, 2]


def add_missing(ctx, expected=(1, 2)):
    append_values(ctx, *set(expected) - set(read_values(ctx, TABLE)))


@pytest.mark.parametrize("exists", [True, False])
def test_a_step_that_reads_what_it_appends_to_reads_from_before_its_own_rows(any_lake, exists):
    if exists:
        run_single_write(any_lake, "before", append_values, 1)
    for run, code in [("run", "v1"), ("run", "v2"), ("again", "v2"), ("once more", "v2")]:
        with run_attempt(any_lake, run, code=code, run_group="run") as ctx:
            add_missing(ctx)
        assert read_column(any_lake, TABLE) == [1, 2]


@pytest.mark.parametrize("write", [append_values, replace_values])
def test_a_pin_moves_to_the_commit_that_superseded_it(any_lake, write):
    for value in (1, 2, 3):
        made = run_single_write(
            any_lake, "run", write, value, to=SOURCE, step="upstream", on_rerun="replace"
        )
        with run_attempt(any_lake, "run", on_rerun="replace") as ctx:
            copy = append_values(ctx, *read_values(ctx))
        assert read_column(any_lake, TABLE) == [value]
    start = lineage.SnapshotRef(TABLE, copy.snapshot_id)
    assert lineage.back(any_lake.state, start)[0].inputs == [
        lineage.SnapshotRef(SOURCE, made.snapshot_id)
    ]


def test_a_pin_taken_while_its_commit_was_being_superseded_moves_too(lake):
    def read_downstream():
        with run_attempt(lake, "run") as ctx:
            return read_values(ctx)

    run_single_write(lake, "run", append_values, 1, to=SOURCE, step="upstream")
    with run_at_failpoint(Point.FENCED, read_downstream):
        run_single_write(
            lake, "run", append_values, 2, to=SOURCE, step="upstream", on_rerun="replace"
        )
    assert read_downstream() == [2]


def test_a_pin_stays_when_another_run_supersedes_it(lake):
    for run, value in [("run", 1), ("again", 2)]:
        run_single_write(
            lake,
            run,
            append_values,
            value,
            to=SOURCE,
            step="upstream",
            run_group="run",
            on_rerun="replace",
        )
        with run_attempt(lake, "run") as ctx:
            assert read_values(ctx) == [1]


def test_a_step_that_reads_back_its_own_commit_reads_the_new_one(any_lake):
    for value in (1, 2):
        with run_attempt(any_lake, "run", on_rerun="replace") as ctx:
            append_values(ctx, value)
            assert read_values(ctx, TABLE) == [value]


def test_a_pin_never_moves_past_the_steps_own_append(lake):
    for code in ("v1", "v2"):
        run_single_write(lake, "run", append_values, 1, step="upstream", code=code)
        with run_attempt(lake, "run") as ctx:
            add_missing(ctx)
        assert read_column(lake, TABLE) == [1, 2]
