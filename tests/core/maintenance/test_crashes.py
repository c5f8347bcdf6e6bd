"""Real processes, killed at each point or racing each other."""

import signal

import pytest

from orca_core.errors import Fenced
from orca_core.state import schema
from orca_core.testing import Point
from tests.core.guarantees.processes import Worker
from tests.core.maintenance import steps
from tests.core.maintenance.steps import NO_RETENTION, ZERO, T, append, history, replace, write
from tests.support.rows import find_orphan_files, read_column

U = "lake.u"


def start_worker(lake, job, *arguments, **options):
    return Worker(lake, job, *arguments, **options)


def expire_leases(lake):
    lake.state.write(lambda db: db.execute(schema.leases.update().values(heartbeat=0)))


@pytest.fixture
def fragmented_table(lake):
    for value in (0, 1):
        replace(lake, "a", value)
    for value in (2, 3):
        append(lake, "b", value)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    "stage",
    ["Expiring snapshots", *(f"Deleting expired {item}" for item in ("data files", "manifests"))],
)
def test_the_next_maintenance_finishes_a_killed_expiry(lake, fragmented_table, stage, after):
    process = start_worker(lake, steps.maintain_until_killed, stage, after).process
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert history(lake)[-1] == [1, 2, 3]
    # With the default orphan age, so that the files are found as expired ones.
    lake.maintain(T, keep=ZERO)
    assert (history(lake), find_orphan_files(lake, T)) == ([[1, 2, 3]], [])


@pytest.mark.parametrize("point", Point)
def test_the_next_maintenance_finishes_a_killed_compaction(lake, fragmented_table, point):
    start_worker(lake, steps.maintain, until=point).kill()
    assert history(lake)[-1] == [1, 2, 3]
    lake.maintain(T, **NO_RETENTION)
    assert (history(lake), len(steps.list_live_files(lake))) == ([[1, 2, 3]], 2)
    expire_leases(lake)
    lake.maintain(T, **NO_RETENTION)
    assert find_orphan_files(lake, T) == []


@pytest.mark.parametrize("point", Point)
def test_a_killed_undo_can_be_repeated(lake, point):
    for value in (1, 666):
        with lake.run("p") as run, run.step("s", "a", replaces=[T, U]) as ctx:
            write(ctx, [value])
            write(ctx, [value], U)
    start_worker(lake, steps.undo, run.number, until=point).kill()
    for dataset in (T, U):
        lake.maintain(dataset, orphan_age=ZERO)
    lake.undo(run.number)
    assert history(lake) == history(lake, U) == [[1], [666], [1]]


@pytest.mark.parametrize("point", [Point.PLANNED, Point.FENCED, Point.COMMITTED])
def test_a_paused_run_leaves_nothing_once_it_is_undone(lake, point):
    append(lake, "a", 1)
    paused = start_worker(lake, append, "a", 666, until=point, stale_after=3600)
    expire_leases(lake)
    lake.undo(2)
    try:
        paused.resume().result()
    except Fenced:
        assert point is not Point.COMMITTED
    assert read_column(lake, T) == [1]


def test_writers_and_two_maintainers_at_once_lose_no_row(any_lake):
    lake = any_lake
    append(lake, "a", -1)
    writers = [start_worker(lake, steps.append_and_check, key, 8) for key in "ab"]
    upkeep = start_worker(lake, steps.maintain, 6)
    steps.maintain(lake, 6)
    for item in (*writers, upkeep):
        item.result()
    assert history(lake)[-1] == sorted([-1, *range(8), *range(8)])
