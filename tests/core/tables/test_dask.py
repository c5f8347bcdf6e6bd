"""One step on several processes, through Dask's distributed executor on loopback."""

import os
import signal
from functools import partial

import pyarrow.compute as pc
import pytest
from distributed import Client, LocalCluster

from orca_core import tables
from orca_core.testing import InjectedCrash, crash_after_commit
from tests.core.tables.steps import T, append
from tests.support.rows import find_orphan_files, get_snapshots, read_column

SOURCE = "lake.source"
KEYS = list("abcdef")


@pytest.fixture(scope="module")
def tasks():
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client.get_executor(pure=False)


@pytest.fixture(autouse=True)
def _source(lake):
    append(lake, {"k": KEYS * 2, "v": range(12)}, table=SOURCE, partition_by="k")


def negate_split(split, target, die_once=None):
    rows = split.to_arrow()
    files = tables.write_files(target, rows.set_column(1, "v", pc.negate(rows["v"])))
    if die_once:
        try:
            die_once.touch(exist_ok=False)
        except FileExistsError:
            return files
        os.kill(os.getpid(), signal.SIGKILL)
    return files


def attempt(run, die_once=None):
    with run.step("negate", reads=[SOURCE], writes=[T]) as ctx:
        splits = tables.scan(ctx, SOURCE, where="v > 0").split(4)
        target = tables.target(ctx, T, partition_by="k")
        written = ctx.runtime.map(partial(negate_split, target=target, die_once=die_once), splits)
        return tables.append_files(ctx, T, written)


def test_workers_read_shares_and_the_step_commits_once(lake, tasks):
    with lake.run("p", partitions=KEYS, tasks=tasks) as run:
        attempt(run)
    assert read_column(lake, T) == list(range(-11, 0))
    assert (len(get_snapshots(lake, T)), find_orphan_files(lake, T)) == (1, [])


def test_a_task_that_runs_again_after_its_worker_died_doubles_no_row(lake, tasks, tmp_path):
    with lake.run("p", partitions=KEYS, tasks=tasks) as run:
        attempt(run, die_once=tmp_path / "died")
    assert read_column(lake, T) == list(range(-11, 0))
    assert find_orphan_files(lake, T), "the dead worker had written its files"


def test_a_retry_of_the_step_reads_its_pin_and_recognises_its_commit(lake, tasks):
    with lake.run("p", partitions=KEYS, tasks=tasks) as run:
        with crash_after_commit(), pytest.raises(InjectedCrash):
            attempt(run)
        append(lake, {"k": ["a"], "v": [100]}, table=SOURCE)
        assert attempt(run).status == "recognised"
    assert read_column(lake, T) == list(range(-11, 0))
