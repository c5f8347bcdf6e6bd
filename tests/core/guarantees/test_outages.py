"""The state database goes away or goes back in time, or the disk fills up."""

import resource
import threading

import pytest
import sqlalchemy as sa

from orca_core import Fenced, Lake, OrcaError, lineage
from orca_core.errors import StateUnavailable
from orca_core.state import schema
from orca_core.testing import Point
from tests.support.rows import find_orphan_files, get_snapshots, read_column
from tests.support.steps import (
    TABLE,
    ExternalEngine,
    age_heartbeats,
    append_values,
    crash_at_failpoint,
    get_attempt_outcomes,
    replace_values,
    run_at_failpoint,
    run_attempt,
    run_single_write,
)


def run_load_step(lake, write=append_values, value=1):
    with lake.run("nightly", "k") as run, run.step("step", "a", writes=[TABLE]) as ctx:
        return write(ctx, value)


def test_a_step_survives_a_postgres_restart_at_any_point(tmp_path, own_postgres):
    def restart_postgres():
        own_postgres.stop()
        back.start()

    with Lake(tmp_path / "lake", state=own_postgres.create_database(), stale_after=120) as lake:
        for value, point in enumerate(
            [Point.LOADED, Point.PLANNED, Point.INTENDED, Point.COMMITTED, Point.RECORDED]
        ):
            back = threading.Timer(0.2, own_postgres.start)
            with run_at_failpoint(point, restart_postgres):
                run_load_step(lake, value=value)
            back.join()
        assert (read_column(lake, TABLE), get_attempt_outcomes(lake)) == (
            [0, 1, 2, 3, 4],
            ["succeeded"] * 5,
        )


@pytest.mark.parametrize(
    ("point", "error", "committed_values"),
    [
        (Point.PLANNED, StateUnavailable, []),
        (Point.INTENDED, Fenced, []),
        (Point.COMMITTED, StateUnavailable, [1]),
    ],
)
def test_a_long_outage_fails_the_attempt_and_the_next_completes_it(
    tmp_path, own_postgres, point, error, committed_values
):
    def go_down():
        own_postgres.stop()
        lake.state.stale_after = 0.2

    url = own_postgres.create_database()
    with Lake(tmp_path / "lake", state=url) as lake:
        ExternalEngine(lake).create()
        with (
            run_at_failpoint(point, go_down),
            pytest.raises(error, match="state database") as caught,
        ):
            run_load_step(lake)
        assert caught.value.retryable
        assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == (committed_values, [])
    own_postgres.start()
    with Lake(tmp_path / "lake", state=url) as lake:
        age_heartbeats(lake, 31)
        run_load_step(lake)
        assert (read_column(lake, TABLE), get_attempt_outcomes(lake)) == (
            [1],
            ["lost", "succeeded"],
        )


def test_a_step_waits_for_a_locked_sqlite_database(lake):
    held = threading.Event()
    # Longer than SQLite's own wait.
    holder = threading.Thread(
        target=lake.state.write, args=[lambda _: held.set() or threading.Event().wait(2.5)]
    )
    with run_at_failpoint(Point.PLANNED, lambda: holder.start() or held.wait()):
        run_load_step(lake)
    holder.join()
    assert read_column(lake, TABLE) == [1]


def back_up(lake):
    """Copies the state, and gives the function that restores the copy."""
    names = schema.metadata.tables.values()
    copy = {
        table: lake.state.read(lambda db, t=table: db.execute(sa.select(t)).mappings().all())
        for table in names
    }

    def restore_state(db):
        for table, rows in copy.items():
            db.execute(table.delete())
            if rows:
                db.execute(table.insert(), rows)

    return lambda: lake.state.write(restore_state)


@pytest.mark.parametrize(("write", "left"), [(append_values, [1, 2]), (replace_values, [2])])
def test_a_run_that_has_a_lost_runs_number_is_another_run(any_lake, write, left):
    restore_state = back_up(any_lake)
    run_load_step(any_lake, write, 1)
    restore_state()
    run_load_step(any_lake, write, 2)
    assert [snapshot.summary["orca.run"] for snapshot in get_snapshots(any_lake, TABLE)] == [
        "1",
        "1",
    ]
    assert read_column(any_lake, TABLE) == left


def test_a_commit_that_the_restored_state_lacks_is_recognised_and_recorded(any_lake):
    with crash_at_failpoint(Point.LOADED):
        run_load_step(any_lake)
    restore_state = back_up(any_lake)
    made = run_load_step(any_lake).snapshot_id
    restore_state()
    assert run_load_step(any_lake).status == "recognised"
    assert (read_column(any_lake, TABLE), lineage.latest(any_lake.state, TABLE)) == ([1], made)


def test_an_orchestrated_run_knows_its_commit_under_a_new_number(any_lake):
    restore_state = back_up(any_lake)
    run_single_write(any_lake, "run", append_values, 1)
    restore_state()
    run_single_write(any_lake, "takes the number", append_values, 2)
    assert run_single_write(any_lake, "run", append_values, 1).status == "recognised"
    assert read_column(any_lake, TABLE) == [1, 2]


def test_the_order_of_replaces_survives_a_restore(any_lake):
    with run_attempt(any_lake, "old") as old:
        restore_state = back_up(any_lake)
        run_single_write(any_lake, "new", replace_values, 2)
        restore_state()
        replace_values(old, 1)
    assert read_column(any_lake, TABLE) == [2]


def test_an_attempt_that_the_restored_state_lacks_is_fenced(any_lake):
    with run_at_failpoint(Point.PLANNED, back_up(any_lake)), pytest.raises(Fenced, match="restore"):
        run_load_step(any_lake)
    assert not any_lake.catalog.table_exists(TABLE)


def load_onto_a_full_disk(lake, point):
    # The kernel's limit on the size of a file fails each write as a full disk does.
    with run_at_failpoint(point, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))):
        run_single_write(lake, "run", append_values, 1)


@pytest.mark.parametrize("point", [Point.LOADED, Point.WRITTEN, Point.FENCED])
@pytest.mark.usefixtures("embedded_catalog")
def test_a_full_disk_fails_the_write_and_leaves_the_table_as_it_was(any_lake, spawn, point):
    run_single_write(any_lake, "before", append_values, 9, step="other")
    with pytest.raises(OrcaError, match=r"space|room|too large") as caught:
        spawn(any_lake, load_onto_a_full_disk, point, stale_after=4).result()
    assert caught.value.retryable
    assert (read_column(any_lake, TABLE), find_orphan_files(any_lake, TABLE)) == ([9], [])
    run_single_write(any_lake, "run", append_values, 1)
    assert read_column(any_lake, TABLE) == [1, 9]
