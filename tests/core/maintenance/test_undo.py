from pathlib import Path

import pytest

from orca_core import lineage, tables, testing
from orca_core.errors import CannotUndo, InvalidOption, RerunMismatch
from orca_core.state import schema
from orca_core.testing import Point
from tests.core.maintenance.steps import (
    NO_RETENTION,
    T,
    advance_clock_days,
    append,
    build_frame,
    delete_by_position,
    fail_attempt,
    history,
    read,
    replace,
    run_orchestrated_step,
    upsert,
    write,
    write_orphan_file,
)
from tests.support.rows import find_orphan_files, get_snapshots, read_column

U = "lake.u"


def replace_both(lake, value):
    with lake.run("p") as run, run.step("s", "a", replaces=[T, U]) as ctx:
        write(ctx, [value])
        write(ctx, [value], U)
    return run.number


def run_during_undo(action, dataset=T):
    pending = [action]

    def hook(point, ctx, written):
        if (point, ctx.pipeline, written) == (Point.FENCED, "orca.undo", dataset) and pending:
            pending.pop()()

    return testing.watch(hook)


def test_it_restores_what_the_run_replaced_and_spares_later_partitions(any_lake):
    lake = any_lake
    replace(lake, "a", 1, 2)
    bad = replace(lake, "a", 666)
    replace(lake, "b", 3)
    (planned,) = lake.undo(bad, dry_run=True).tables
    assert (planned.partitions, planned.rows_removed, planned.rows_restored) == (("a",), 1, 2)
    assert read_column(lake, T) == [3, 666]
    (done,) = lake.undo(bad).tables
    assert history(lake)[2:] == [[3, 666], [1, 2, 3]]
    assert done.snapshot == get_snapshots(lake, T)[-1].snapshot_id
    assert get_snapshots(lake, T)[-1].summary["total-records"] == "3"
    assert lake.undo(bad).tables == ()
    undone = schema.runs.select().where(schema.runs.c.status == "undone")
    assert lake.state.read(lambda db: db.scalars(undone).all()) == [bad]
    lake.maintain(T, **NO_RETENTION)
    assert (history(lake), find_orphan_files(lake, T)) == ([[1, 2, 3]], [])


def test_all_of_a_runs_commits_to_a_table_go_in_one_snapshot(lake):
    replace(lake, "a", 1)
    with lake.run("p") as run:
        for key in "ab":
            with run.step("s", key, replaces=[T]) as ctx:
                write(ctx, [666])
                write(ctx, [667])
            append(lake, "c", 2)
    lake.undo(run.number)
    assert history(lake)[7:] == [[1, 2, 2]]


def test_a_run_that_superseded_its_own_commit_leaves_neither(lake):
    append(lake, "a", 1)
    for code in ("v1", "v2"):
        with fail_attempt(lake, writes=[T]) as ctx:
            ctx.code = code
            write(ctx, [666])
    lake.undo(ctx.run)
    assert read_column(lake, T) == [1]
    with fail_attempt(lake, writes=[T]) as again:
        assert again.run != ctx.run


def test_undoing_a_reexecution_brings_back_the_append_that_it_superseded(lake):
    for token, value in (("first-run", 1), ("second-run", 2)):
        with run_orchestrated_step(lake, token, run_group="first-run", writes=[T]) as ctx:
            write(ctx, [value], on_rerun="replace")
    assert read_column(lake, T) == [2]
    lake.undo("second-run")
    assert read_column(lake, T) == [1]
    with run_orchestrated_step(lake, "third-run", run_group="first-run", writes=[T]) as ctx:
        with pytest.raises(RerunMismatch):
            write(ctx, [3])
        write(ctx, [3], on_rerun="replace")
    assert read_column(lake, T) == [3]


def test_runs_can_be_undone_one_after_another_newest_first(lake):
    runs = [upsert(lake, x=1, y=2), upsert(lake, y=3, z=4), upsert(lake, x=5, z=6)]
    with pytest.raises(CannotUndo, match=f"run {runs[2]} "):
        lake.undo(runs[1])
    assert lake.undo(runs[2], dry_run=True).tables[0].rows_restored == 2
    for run in reversed(runs):
        lake.undo(run)
    assert history(lake)[3:] == [[1, 3, 4], [1, 2], []]


def test_a_partition_that_shared_a_file_is_restored(lake):
    upsert(lake, a=1, b=2)
    lake.undo(replace(lake, "a", 666))
    assert read_column(lake, T) == [1, 2]


def test_it_sees_through_compactions(lake):
    runs = []
    for value in range(5):
        runs.append(append(lake, "a", value))
        lake.maintain(T)
    lake.undo(runs[1])
    lake.maintain(T)
    lake.undo(runs[3])
    lake.maintain(T, **NO_RETENTION)
    assert history(lake) == [[0, 2, 4]]


@pytest.mark.usefixtures("embedded_catalog")
def test_a_run_within_the_retention_can_be_undone_however_old_the_rows_it_replaced(lake):
    replace(lake, "a", 1)
    with advance_clock_days(100):
        bad = replace(lake, "a", 666)
        lake.maintain(T)
        lake.undo(bad)
    assert read_column(lake, T) == [1]


def test_an_append_can_be_undone_after_its_snapshot_has_expired(lake):
    bad = append(lake, "a", 666)
    append(lake, "b", 1)
    lake.maintain(T, **NO_RETENTION)
    lake.undo(bad)
    assert read_column(lake, T) == [1]


def test_rows_that_position_deletes_had_removed_stay_out(lake):
    replace(lake, "a", 1, 2, 3)
    delete_by_position(lake, 2)
    (done,) = lake.undo(replace(lake, "a", 666)).tables
    assert (read_column(lake, T), done.rows_restored) == ([1, 3], 2)


@pytest.mark.parametrize(
    ("bad_rows", "later", "named"),
    [
        ([666], lambda lake: replace(lake, "a", 3), 'run 3 \\(step "s"\\)'),
        ([], lambda lake: replace(lake, "a", 3), "run 3"),
        ([], lambda lake: replace(lake, "a"), "run 3"),
        ([666], lambda lake: append(lake, "a", 3), "run 3"),
        ([666], lambda lake: upsert(lake, a=3), "run 3"),
        ([666, 7], lambda lake: delete_by_position(lake, 7), "another engine"),
        ([666], lambda lake: lake.catalog.load_table(T).delete("v = 666"), "another engine"),
        ([666], lambda lake: lake.maintain(T, **NO_RETENTION), "have been expired"),
    ],
)
def test_every_table_is_checked_before_any_is_changed(lake, bad_rows, later, named):
    replace_both(lake, 1)
    with lake.run("p") as run, run.step("s", "a", replaces=[U, T]) as ctx:
        write(ctx, [666], U)
        write(ctx, bad_rows)
    later(lake)
    before = history(lake), history(lake, U)
    with pytest.raises(CannotUndo, match=f"partition a of lake.t, .*{named}"):
        lake.undo(run.number)
    assert (history(lake), history(lake, U)) == before


def test_it_rejects_when_an_old_file_is_missing(lake, tmp_path):
    with lake.run("p") as run, run.step("s", writes=[T]) as ctx:
        tables.append_files(ctx, T, [str(write_orphan_file(tmp_path / "raw.parquet"))], copy=False)
    bad = replace(lake, "a", 666)
    Path(tmp_path / "raw.parquet").unlink()
    with pytest.raises(CannotUndo, match=r"raw\.parquet"):
        lake.undo(bad)


def test_it_rejects_a_table_that_was_dropped_and_made_again(lake):
    bad = append(lake, "a", 666)
    lake.catalog.drop_table(T)
    append(lake, "a", 1)
    with pytest.raises(CannotUndo, match=r"lake\.t has been dropped"):
        lake.undo(bad)


def test_a_commit_that_was_rolled_back_needs_nothing(lake):
    replace(lake, "a", 1)
    bad = replace(lake, "a", 666)
    first = get_snapshots(lake, T)[0].snapshot_id
    lake.catalog.load_table(T).manage_snapshots().rollback_to_snapshot(first).commit()
    assert lake.undo(bad).tables == ()
    assert read_column(lake, T) == [1]


def test_it_rejects_a_run_that_is_still_running(any_lake):
    with any_lake.run("p") as run, pytest.raises(CannotUndo, match="still running"):
        any_lake.undo(run.number)
    with (
        run_orchestrated_step(any_lake, "dagster-1"),
        pytest.raises(CannotUndo, match="still running"),
    ):
        any_lake.undo("dagster-1")


def test_a_writer_of_another_partition_may_get_in_first(lake):
    replace(lake, "a", 1)
    bad = replace(lake, "a", 666)
    with run_during_undo(lambda: lake.catalog.load_table(T).append(build_frame("b", [2]))):
        lake.undo(bad)
    assert read_column(lake, T) == [1, 2]


def test_a_writer_of_the_same_partition_stops_it_and_no_table_is_changed(lake):
    replace_both(lake, 1)
    bad, later = replace_both(lake, 666), []
    with (
        run_during_undo(lambda: later.append(replace(lake, "a", 2, dataset=U)), U),
        pytest.raises(CannotUndo, match=r"lake\.u"),
    ):
        lake.undo(bad)
    assert (read_column(lake, T), read_column(lake, U)) == ([666], [2])
    lake.undo(*later)
    lake.undo(bad)
    assert (read_column(lake, T), read_column(lake, U)) == ([1], [1])


def test_maintenance_meanwhile_spares_the_files_that_are_coming_back(any_lake):
    lake = any_lake
    replace_both(lake, 1)
    bad = replace_both(lake, 666)
    with run_during_undo(lambda: [lake.maintain(name, **NO_RETENTION) for name in (T, U)]):
        lake.undo(bad)
    assert (read_column(lake, T), read_column(lake, U)) == ([1], [1])


def test_it_is_in_the_lineage_and_what_was_made_from_the_rows_is_stale(lake):
    def copy_partition(key):
        with lake.run("q") as run, run.step("copy", key, reads=[T], replaces=[U]) as ctx:
            tables.append(ctx, U, tables.read(ctx, T, partition_by="k"), partition_by="k")

    append(lake, "a", 1)
    bad = append(lake, "a", 666)
    append(lake, "b", 2)
    copy_partition("a")
    copy_partition("b")
    assert lake.maintain(T).compacted.count == 2
    assert lineage.stale(lake) == []
    (done,) = lake.undo(bad).tables
    newest = lineage.commits(lake.state, T)[0]
    assert (newest.snapshot, newest.step) == (done.snapshot, f"undo run {bad}")
    assert [(stale.dataset, stale.partition) for stale in lineage.stale(lake)] == [(U, "a")]
    with pytest.raises(CannotUndo, match=r"orca\.undo"):
        lake.undo(newest.run)


def test_a_pin_from_before_the_undo_reads_the_same_rows(lake):
    bad = append(lake, "a", 666)
    with fail_attempt(lake, reads=[T]) as ctx:
        read(ctx)
    lake.undo(bad)
    lake.maintain(T, **NO_RETENTION)
    with fail_attempt(lake, reads=[T]) as ctx:
        assert read(ctx) == [666]


@pytest.mark.parametrize("run", [99, -1, 2**70, "nonsense", "%" * 8, "", None, True, 1.0])
def test_an_unknown_run_is_named(lake, run):
    with run_orchestrated_step(lake, "dagster-1", writes=[T]) as ctx:
        write(ctx, [1])
    with pytest.raises(InvalidOption, match="no run"):
        lake.undo(run)


def test_an_ambiguous_id_is_rejected(lake):
    for token in ("dagster-1", "dagster-2"):
        with run_orchestrated_step(lake, token):
            pass
    with pytest.raises(InvalidOption, match="any of the runs 1, 2"):
        lake.undo("dagster-")
