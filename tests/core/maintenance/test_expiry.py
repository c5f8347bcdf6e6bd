import time
from datetime import timedelta

import pytest
import sqlalchemy as sa

from orca_core import lineage, testing
from orca_core.errors import InvalidOption, NoSuchDataset, PinGone
from orca_core.state import schema
from orca_core.testing import InjectedCrash, Point
from tests.core.maintenance.steps import (
    NO_RETENTION,
    ZERO,
    T,
    advance_clock_days,
    append,
    build_frame,
    fail_attempt,
    files,
    get_table_directory,
    history,
    read,
    replace,
    run_at_stage,
    run_orchestrated_step,
    set_properties,
    write,
)
from tests.support.rows import find_orphan_files, get_snapshots, read_column


def replace_in_turn(lake, *values):
    for value in values:
        replace(lake, "a", value)


def replace_on_days(lake, *days):
    """Needs the embedded catalog, since a server rejects snapshots that are ahead of its clock."""
    for day in days:
        with advance_clock_days(day):
            replace(lake, "a", day)


def get_marked_ids(lake):
    query = sa.select(schema.snapshots.c.snapshot).where(schema.snapshots.c.expired)
    return lake.state.read(lambda db: set(db.scalars(query)))


def get_snapshot_ids(lake):
    return [snapshot.snapshot_id for snapshot in get_snapshots(lake, T)]


def test_old_snapshots_go_with_the_files_that_only_they_used(any_lake):
    lake = any_lake
    append(lake, "b", 0)
    replace_in_turn(lake, 1, 2, 3)
    before = files(get_table_directory(lake))
    report = lake.maintain(T, keep=ZERO, compact=False)
    assert history(lake) == [[0, 3]]
    assert find_orphan_files(lake, T) == []
    expired_id = [before[path] for path in before.keys() - files(get_table_directory(lake)).keys()]
    assert (report.snapshots_expired, report.snapshots_kept) == (3, 1)
    assert (report.freed.count, report.freed.bytes) == (len(expired_id), sum(expired_id))


@pytest.mark.parametrize(
    ("properties", "options", "kept"),
    [
        ({}, {}, [10, 25, 45]),
        ({}, {"keep": timedelta(days=10)}, [25, 45]),
        ({"history.expire.max-snapshot-age-ms": 86_400_000}, {}, [45]),
        ({"history.expire.max-snapshot-age-ms": 1}, {"keep": timedelta(days=10)}, [25, 45]),
        ({"history.expire.min-snapshots-to-keep": 4}, {"keep": ZERO}, [5, 10, 25, 45]),
        ({}, {"keep": timedelta.max, "hold_failed": timedelta.max}, [0, 5, 10, 25, 45]),
    ],
)
@pytest.mark.usefixtures("embedded_catalog")
def test_time_travel_reaches_back_as_far_as_the_retention(lake, properties, options, kept):
    replace_on_days(lake, 0, 5, 10, 25, 45)
    set_properties(lake, properties)
    with advance_clock_days(50):
        lake.maintain(T, compact=False, **options)
    assert history(lake) == [[day] for day in kept]


@pytest.mark.usefixtures("embedded_catalog")
def test_every_branch_and_tag_stays(lake):
    replace_on_days(lake, 0, 1, 2, 3, 4)
    table, old = lake.catalog.load_table(T), get_snapshot_ids(lake)
    with table.manage_snapshots() as refs:
        refs.create_tag(old[0], "audit").create_branch(old[2], "trial", min_snapshots_to_keep=2)
    table.manage_snapshots().create_branch(old[4], "next").commit()
    table.append(build_frame("a", [7]), branch="next")
    with advance_clock_days(100):
        lake.maintain(T)
    assert history(lake) == [[0], [1], [2], [4], [4, 7]]
    assert set(lake.catalog.load_table(T).refs()) == {"main", "audit", "trial", "next"}


def test_a_tag_made_while_maintenance_runs_stays(any_lake):
    lake = any_lake
    replace_in_turn(lake, 0, 1, 2)
    tagging = (
        lake.catalog.load_table(T).manage_snapshots().create_tag(get_snapshot_ids(lake)[0], "late")
    )
    lake.maintain(T, **NO_RETENTION, progress=run_at_stage("Expiring snapshots", tagging.commit))
    assert history(lake) == [[0], [2]]
    assert get_marked_ids(lake).isdisjoint(get_snapshot_ids(lake))


def test_a_rollback_made_while_maintenance_runs_stays(lake):
    for value in range(3):
        replace(lake, "a", value)
    first = get_snapshot_ids(lake)[0]

    def roll_back():
        lake.catalog.load_table(T).manage_snapshots().rollback_to_snapshot(first).commit()

    lake.maintain(T, **NO_RETENTION, progress=run_at_stage("Expiring snapshots", roll_back))
    assert first in get_snapshot_ids(lake)
    assert read_column(lake, T) == [0]


def test_an_old_snapshot_that_was_just_rolled_back_stays(lake):
    replace(lake, "a", 1)
    replace(lake, "a", 2)
    rollback = (
        lake.catalog.load_table(T)
        .manage_snapshots()
        .rollback_to_snapshot(get_snapshot_ids(lake)[0])
    )
    newest = get_snapshots(lake, T)[-1].timestamp_ms / 1000
    time.sleep(0.01)
    rollback.commit()
    now = lake.catalog.load_table(T).history()[-1].timestamp_ms / 1000
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(time, "time", lambda: now)
        lake.maintain(T, keep=timedelta(seconds=(now - newest) / 2))
    assert history(lake) == [[1], [2]]


def test_a_failed_run_holds_its_pin_until_its_time_is_up(any_lake):
    lake = any_lake
    replace(lake, "a", 1)
    with fail_attempt(lake, reads=[T]) as ctx:
        read(ctx)
    replace_in_turn(lake, 0, 0)
    report = lake.maintain(T, **NO_RETENTION)
    assert history(lake) == [[1], [0]]
    assert report.notes == ["Unfinished or failed runs (2) hold 1 of the old snapshots."]
    with fail_attempt(lake, reads=[T]) as ctx:
        assert read(ctx) == [1]
    lake.maintain(T, **NO_RETENTION, hold_failed=ZERO)
    with fail_attempt(lake, reads=[T]) as ctx, pytest.raises(PinGone):
        read(ctx)


@pytest.mark.parametrize(("days", "kept"), [(6, [[1], [2]]), (8, [[2]])])
def test_the_hold_lasts_seven_days_by_default(lake, days, kept):
    replace(lake, "a", 1)
    with fail_attempt(lake, reads=[T]) as ctx:
        read(ctx)
    replace(lake, "a", 2)
    for table in (schema.runs, schema.attempts):
        earlier = table.update().values(ended=table.c.ended - days * 86400)
        lake.state.write(lambda db, earlier=earlier: db.execute(earlier))
    lake.maintain(T, keep=ZERO)
    assert history(lake) == kept


def test_a_live_run_holds_its_pin_whatever_the_options(any_lake):
    lake = any_lake
    replace(lake, "a", 1)
    with lake.run("reader") as run, run.step("s", reads=[T]) as ctx:
        read(ctx)
        replace(lake, "a", 2)
        lake.maintain(T, **NO_RETENTION, hold_failed=ZERO)
        assert read(ctx) == [1]
    lake.maintain(T, **NO_RETENTION)
    assert history(lake) == [[2]]


def test_an_orchestrators_run_holds_its_pins_between_steps(any_lake):
    lake = any_lake
    replace(lake, "a", 1)
    with run_orchestrated_step(lake, "dagster-1", reads=[T]) as ctx:
        read(ctx)
    replace(lake, "a", 2)
    lake.maintain(T, **NO_RETENTION, unfinished=["dagster-1"])
    with run_orchestrated_step(lake, "dagster-1", reads=[T]) as ctx:
        assert read(ctx) == [1]


@pytest.mark.parametrize("hold", [timedelta(days=7), ZERO])
def test_a_commit_that_succeeded_unrecorded_is_still_recognised(lake, hold):
    append(lake, "a", 1)
    with (
        testing.crash_after_commit(),
        pytest.raises(InjectedCrash),
        fail_attempt(lake, writes=[T]) as ctx,
    ):
        write(ctx, [2])
    append(lake, "a", 3)
    lake.maintain(T, **NO_RETENTION, hold_failed=hold)
    with fail_attempt(lake, writes=[T]) as ctx:
        assert write(ctx, [2]).status == "recognised"
    assert read_column(lake, T) == [1, 2, 3]


def test_a_failed_run_holds_the_line_back_to_its_commit(lake):
    replace_in_turn(lake, 0, 1)
    with fail_attempt(lake, replaces=[T]) as ctx:
        write(ctx, [2])
    replace_in_turn(lake, 3, 4)
    lake.maintain(T, compact=False, **NO_RETENTION)
    assert history(lake) == [[1], [2], [3], [4]]


@pytest.mark.parametrize("races", [1, 2])
def test_a_step_that_pins_while_maintenance_runs_keeps_its_snapshot(lake, monkeypatch, races):
    replace(lake, "a", 0)
    load, left = lake.catalog.load_table, list(range(races, 0, -1))

    def load_then_lose_the_snapshot(name):
        table = load(name)
        if left:
            monkeypatch.setattr(lake.catalog, "load_table", load)
            # By another engine, so that the state database has never heard of the snapshot.
            load(T).overwrite(build_frame("a", [left.pop()]))
            lake.maintain(T, **NO_RETENTION)
            monkeypatch.setattr(lake.catalog, "load_table", load_then_lose_the_snapshot)
        return table

    with lake.run("reader") as run, run.step("s", reads=[T]) as ctx:
        monkeypatch.setattr(lake.catalog, "load_table", load_then_lose_the_snapshot)
        assert read(ctx) == [races]


@pytest.mark.parametrize("at", [Point.LOADED, Point.FENCED])
def test_a_writer_that_is_about_to_commit_loses_nothing(lake, at):
    append(lake, "a", 1)
    append(lake, "a", 2)
    pending = [lambda: lake.maintain(T, **NO_RETENTION, hold_failed=ZERO)]
    with testing.watch(lambda point, *_: point is at and pending and pending.pop()()):
        append(lake, "a", 3)
    assert history(lake)[-1] == [1, 2, 3]


def test_two_maintainers_at_once_both_finish(lake):
    replace_in_turn(lake, 0, 1, 2)
    other = run_at_stage("Reading kept snapshots", lambda: lake.maintain(T, **NO_RETENTION))
    lake.maintain(T, progress=other)
    assert history(lake) == [[2]]


def test_time_travel_into_an_expired_gap_finds_nothing(lake):
    replace_in_turn(lake, 0, 1, 2)
    first, second, _ = get_snapshots(lake, T)
    lake.catalog.load_table(T).manage_snapshots().create_tag(first.snapshot_id, "old").commit()
    lake.maintain(T, keep=ZERO)
    assert lake.catalog.load_table(T).snapshot_as_of_timestamp(second.timestamp_ms) is None


def test_lineage_outlives_the_snapshots_and_shows_which_have_expired(any_lake):
    lake = any_lake
    replace(lake, "a", 1)
    with lake.run("q") as run, run.step("copy", "a", reads=[T], writes=["lake.copy"]) as ctx:
        copy = write(ctx, read(ctx), "lake.copy").snapshot_id
    replace_in_turn(lake, 0, 0)
    first, second, _ = get_snapshot_ids(lake)
    lake.catalog.load_table(T).maintenance.expire_snapshots().by_id(second).commit()
    lake.maintain(T, keep=ZERO, compact=False)
    assert get_marked_ids(lake) == {first, second}
    made = lineage.back(lake.state, lineage.SnapshotRef("lake.copy", copy))
    assert [(snapshot.at.snapshot, snapshot.expired) for snapshot in made] == [
        (copy, False),
        (first, True),
    ]
    assert find_orphan_files(lake, T) == []


def test_a_dry_run_changes_nothing_and_foretells_the_real_one(lake):
    replace_in_turn(lake, 0, 1, 2)
    before = files(get_table_directory(lake))
    foretold = lake.maintain(T, **NO_RETENTION, compact=False, dry_run=True)
    assert (files(get_table_directory(lake)), get_marked_ids(lake)) == (before, set())
    done = lake.maintain(T, **NO_RETENTION, compact=False)
    assert done.freed.count > 0
    assert vars(foretold) == vars(done) | {"dry_run": True}


def test_a_table_of_format_version_1_is_maintained(lake):
    for value in range(3):
        append(lake, "a", value, table_properties={"format-version": 1})
    lake.maintain(T, **NO_RETENTION)
    assert (history(lake), find_orphan_files(lake, T)) == ([[0, 1, 2]], [])


def test_a_table_with_no_snapshot_is_left_as_it_is(lake):
    lake.catalog.create_namespace("lake")
    lake.catalog.create_table(T, build_frame("a", []).schema)
    assert lake.maintain(T, **NO_RETENTION).freed.count == 0
    assert read_column(lake, T) == []


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        ("lake.tt", {}, NoSuchDataset, 'Did you mean "lake.t"'),
        (None, {}, InvalidOption, "dataset .*None"),
        (T, {"keep": 30}, InvalidOption, "keep .*timedelta.*30"),
        (T, {"orphan_age": -timedelta(1)}, InvalidOption, "orphan_age .*days=-1"),
        (T, {"unfinished": "id"}, InvalidOption, "list of run ids"),
        (T, {"dryrun": True}, InvalidOption, 'Did you mean "dry_run"'),
        (T, {}, InvalidOption, "max-snapshot-age-ms of lake.t .*30d"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(lake, dataset, options, error, message):
    append(lake, "a", 1)
    append(lake, "a", 2, table_properties={"history.expire.max-snapshot-age-ms": "30d"})
    before = files(get_table_directory(lake))
    with pytest.raises(error, match=message):
        lake.maintain(dataset, **options)
    assert files(get_table_directory(lake)) == before
