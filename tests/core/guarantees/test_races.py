"""Many processes at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from orca_core import Lake, lineage, tables
from orca_core.commit import request_tracker
from orca_core.errors import CommitFailed
from orca_core.testing import Point, watch
from tests.core.guarantees.processes import CONTEXT
from tests.support.rows import find_orphan_files, get_snapshots, read_column, read_rows
from tests.support.steps import (
    TABLE,
    ExternalEngine,
    append_values,
    replace_values,
    run_attempt,
    run_single_write,
)


def four_commits(lake, number, barrier):
    with lake.run("nightly") as run:
        barrier.wait()
        for value in range(4 * number, 4 * number + 4):
            with run.step("step", str(value), writes=[TABLE]) as ctx:
                replace_values(ctx, value)
    return run.number


def test_eight_processes_on_an_empty_lake_complete_all_their_commits(tmp_path, state_url, spawn):
    barrier = CONTEXT.Barrier(8)
    workers = [spawn((tmp_path / "lake", state_url), four_commits, n, barrier) for n in range(8)]
    assert sorted(worker.result() for worker in workers) == list(range(1, 9))
    with Lake(tmp_path / "lake", state=state_url) as lake:
        assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == (list(range(32)), [])
        recorded = [commit.snapshot for commit in lineage.commits(lake.state, TABLE)]
        assert recorded == [
            snapshot.snapshot_id for snapshot in reversed(get_snapshots(lake, TABLE))
        ]


def start_together(bystander, state, barrier):
    barrier.wait()
    with Lake(bystander.home / "new", state=state) as lake, lake.run("nightly") as run:
        return run.number


def test_processes_that_all_find_no_state_migrate_it_once(tmp_path, state_url, spawn):
    barrier = CONTEXT.Barrier(6)
    workers = [
        spawn((tmp_path / "old", None), start_together, state_url, barrier) for _ in range(6)
    ]
    assert sorted(worker.result() for worker in workers) == list(range(1, 7))


def create(lake, run, columns):
    with run_attempt(lake, run) as ctx:
        tables.append(ctx, TABLE, pa.table(columns))


@pytest.mark.usefixtures("embedded_catalog")
def test_two_processes_that_create_a_table_in_different_column_orders_both_commit(lake, spawn):
    first = spawn(lake, create, "one", {"x": [1], "y": [2]}, until=Point.FENCED)
    other = spawn(lake, create, "other", {"y": [20], "x": [10]}, until=Point.FENCED)
    for worker in (first.resume(), other.resume()):
        worker.result()
    assert sorted((row["x"], row["y"]) for row in read_rows(lake, TABLE)) == [(1, 2), (10, 20)]
    assert find_orphan_files(lake, TABLE) == []


def test_a_writer_that_always_loses_gives_up_and_leaves_no_files(lake, monkeypatch):
    monkeypatch.setattr(request_tracker, "COMMIT_TIMEOUT_SECONDS", 0.2)
    engine = ExternalEngine(lake).create()
    with (
        watch(lambda point, *_: point == Point.FENCED and engine.append(9)),
        pytest.raises(CommitFailed, match="committed nothing"),
    ):
        run_single_write(lake, "run", append_values, 1)
    assert (set(read_column(lake, TABLE)), find_orphan_files(lake, TABLE)) == ({9}, [])


def write_first_rows(lake, value, barrier):
    with lake.run("nightly") as run, run.step("step", str(value), writes=[TABLE]) as ctx:
        barrier.wait()
        (replace_values if value % 2 else append_values)(ctx, value)


def test_sixteen_first_writers_on_a_version_1_table_all_commit(lake):
    ExternalEngine(lake).create(**{"format-version": "1"})
    barrier = threading.Barrier(16)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda value: write_first_rows(lake, value, barrier), range(16)))
    assert read_column(lake, TABLE) == list(range(16))


def test_a_first_writer_on_a_version_1_table_knows_that_a_paused_one_lost(lake, spawn):
    ExternalEngine(lake).create(**{"format-version": "1"})
    with run_attempt(lake, "oldest") as ctx:
        paused = spawn(lake, run_single_write, "paused", replace_values, 1, until=Point.FENCED)
        ExternalEngine(lake).append(9)
        paused.kill()
        replace_values(ctx, 2)
    assert read_column(lake, TABLE) == [2, 9]
