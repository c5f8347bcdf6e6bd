"""Runs, attempts, heartbeats and the fence, on both kinds of state database."""

import importlib
import pkgutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import sqlalchemy as sa

import orca_core
from orca_core import Fenced, Lake, OrcaError, RunBusy, UndeclaredDataset, tables
from orca_core.errors import InvalidOption
from orca_core.state import schema
from orca_core.testing import InjectedCrash, Point
from tests.support.lakes import reopen_lake
from tests.support.rows import get_snapshots, read_column
from tests.support.steps import (
    SOURCE,
    TABLE,
    ExternalEngine,
    InjectedError,
    age_heartbeats,
    append_values,
    begin_attempt,
    get_attempt_outcomes,
    make_rows,
    read_values,
    run_at_failpoint,
    run_attempt,
)


def select_rows(lake, *columns):
    return lake.state.read(lambda db: db.execute(sa.select(*columns)).all())


def run_failing_step(lake, pipeline="nightly", key="k"):
    with suppress(InjectedError), lake.run(pipeline, key) as run, run.step("step"):
        raise InjectedError("at postgresql://me:hunter2@db")
    return run


def test_a_key_resumes_the_unfinished_run_and_no_other(any_lake):
    failed = run_failing_step(any_lake)
    others = [
        run_failing_step(any_lake, key="x"),
        run_failing_step(any_lake, "weekly"),
        *(run_failing_step(any_lake, key=None) for _ in "12"),
    ]
    assert [run.number for run in (failed, *others)] == [1, 2, 3, 4, 5]
    with any_lake.run("nightly", "k") as run, run.step("step") as ctx:
        assert (run.number, ctx.run, ctx.token, ctx.attempt) == (1, 1, failed.token, 2)
    with any_lake.run("nightly", "k") as run, run.step("step") as ctx:
        assert (run.number, ctx.attempt) == (6, 1)
        assert ctx.token not in ("", failed.token)


def test_a_run_whose_failed_step_was_not_retried_stays_open(any_lake):
    with any_lake.run("nightly", "k") as run, suppress(InjectedError), run.step("step"):
        raise InjectedError
    assert run_failing_step(any_lake).number == run.number


def test_attempts_are_counted_for_each_step_and_partition(any_lake):
    numbers = []
    with any_lake.run("nightly") as run:
        for step, partition in [("a", "1"), ("a", "2"), ("b", "1"), ("a", "1")]:
            with run.step(step, partition) as ctx:
                numbers.append(ctx.attempt)
    assert numbers == [1, 1, 1, 2]


def test_a_mapped_step_holds_its_key_and_a_gather_step_the_runs(any_lake):
    with any_lake.run("nightly", code="v3", partitions=["a", "b,c"]) as run:
        with run.step("map", "a", reads=[SOURCE], replaces=[TABLE]) as ctx:
            assert (ctx.partition, ctx.partitions, ctx.code) == ("a", "a", "v3")
            assert (ctx.declared_reads, ctx.declared_writes) == ([SOURCE], [TABLE])
        with run.step("gather") as ctx:
            assert (ctx.partition, ctx.partitions, ctx.keys) == ("", "a,b%2Cc", ["a", "b,c"])


def test_the_runs_executor_is_its_steps_runtime(lake):
    with ThreadPoolExecutor() as pool, lake.run("nightly", tasks=pool) as run, run.step("s") as ctx:
        assert (ctx.runtime, ctx.runtime_tasks) == (pool, "ThreadPoolExecutor")


def test_append_replaces_only_what_the_step_declared_so(any_lake):
    for value, declared in [(1, "writes"), (2, "replaces"), (3, "writes")]:
        with any_lake.run("nightly") as run, run.step("step", **{declared: [TABLE]}) as ctx:
            append_values(ctx, value)
    assert read_column(any_lake, TABLE) == [2, 3]


def test_only_a_table_outside_the_warehouse_needs_no_declaration(any_lake):
    outside = ExternalEngine(any_lake).create()
    with any_lake.run("nightly") as run, run.step("step") as ctx:
        for touch in (lambda: append_values(ctx, 1), lambda: read_values(ctx, TABLE)):
            with pytest.raises(UndeclaredDataset):
                touch()
        tables.append(ctx, outside.table, make_rows(2))
        assert read_values(ctx, outside.table) == [2]


def test_an_in_memory_run_records_and_recognises_nothing(any_lake):
    for _ in range(2):
        with (
            any_lake.run("nightly", "k", in_memory=True) as run,
            run.step("step", writes=[TABLE]) as ctx,
        ):
            append_values(ctx, 1)
    assert (run.number, ctx.log_path, read_column(any_lake, TABLE)) == (0, "", [1, 1])
    recorded = schema.runs, schema.attempts, schema.pins, schema.writes, schema.commits
    assert not any(select_rows(any_lake, table) for table in recorded)


def test_reads_and_commits_are_recorded_as_they_happen(any_lake):
    source = ExternalEngine(any_lake, SOURCE).create().append(1)
    with run_attempt(any_lake, "run") as ctx:
        read_values(ctx)
        assert select_rows(any_lake, schema.reads.c.snapshot) == [(source,)]
        made = append_values(ctx, 1).snapshot_id
        assert select_rows(any_lake, schema.commits.c.snapshot) == [(made,)]


def test_a_later_attempt_is_given_the_pins(any_lake):
    with any_lake.run("nightly") as run:
        for current, pinned in [(5, {}), (6, {"s3://t": 5})]:
            with run.step("step") as ctx:
                assert ctx.pinned == pinned
                assert ctx.pin("s3://t", current) == 5
                ctx.committed("s3://u", current, "lake.u")
    assert sorted(select_rows(any_lake, schema.commits.c.snapshot)) == [(5,), (6,)]


def test_a_live_run_is_busy(any_lake):
    with any_lake.run("nightly", "k"):
        age_heartbeats(any_lake, 20)
        with pytest.raises(RunBusy, match='Run 1 of pipeline "nightly" with key "k"'):
            run_failing_step(any_lake)


def test_a_stale_run_is_taken_over_and_its_owner_fenced(any_lake):
    with any_lake.run("nightly", "k") as old:
        with old.step("step", writes=[TABLE]) as ctx:
            age_heartbeats(any_lake, 31)
            assert run_failing_step(any_lake).number == old.number
            with pytest.raises(Fenced, match="Another process took the run over"):
                append_values(ctx, 1)
        with pytest.raises(Fenced, match="can't start"), old.step("next"):
            pass
    assert not any_lake.catalog.table_exists(TABLE)
    assert get_attempt_outcomes(any_lake) == ["lost", "failed"]
    assert select_rows(any_lake, schema.runs.c.status) == [("failed",)]


def test_of_many_claims_on_one_key_exactly_one_wins(any_lake):
    barrier = threading.Barrier(6)

    def acquire_run(_):
        barrier.wait()
        try:
            with any_lake.run("nightly", "k") as run:
                barrier.wait()
                return run.number
        except RunBusy:
            barrier.wait()
            return 0

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(acquire_run, range(6))) == [0, 0, 0, 0, 0, 1]


def test_the_fence_needs_a_heartbeat_younger_than_half_the_stale_limit(tmp_path, state_url):
    with (
        Lake(tmp_path / "lake", state=state_url, stale_after=1000) as lake,
        run_attempt(lake, "run") as ctx,
    ):
        age_heartbeats(lake, 400)
        ctx.fence()
        age_heartbeats(lake, 101)
        with pytest.raises(Fenced, match=r"heartbeat is 5\d\d"):
            ctx.fence()


def test_a_slow_step_that_nobody_replaced_goes_through(any_lake):
    with (
        run_attempt(any_lake, "run") as ctx,
        run_at_failpoint(Point.PLANNED, lambda: age_heartbeats(any_lake, 3600)),
    ):
        append_values(ctx, 1)
    assert read_column(any_lake, TABLE) == [1]


def test_a_ctx_that_outlives_its_step_cannot_commit(any_lake):
    with any_lake.run("nightly") as run:
        with run.step("step", writes=[TABLE]) as ctx:
            append_values(ctx, 1)
        with pytest.raises(Fenced, match="It has ended"):
            append_values(ctx, 2)
    assert len(get_snapshots(any_lake, TABLE)) == 1


def test_the_heartbeat_beats_while_the_run_lasts_and_no_longer(any_lake):
    before = set(threading.enumerate())
    short_timeout_lake = reopen_lake(any_lake, state=any_lake.state.url, stale_after=2)
    with short_timeout_lake, short_timeout_lake.run("nightly"):
        first, deadline = (
            select_rows(short_timeout_lake, schema.leases.c.heartbeat),
            time.monotonic() + 60,
        )
        while select_rows(short_timeout_lake, schema.leases.c.heartbeat) == first:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    # The timer that closes an idle Postgres connection ends by itself.
    assert {t for t in threading.enumerate() if not isinstance(t, threading.Timer)} <= before
    assert select_rows(any_lake, schema.leases) == []


def test_an_orchestrated_run_ends_with_its_last_attempt(any_lake):
    def status():
        return select_rows(any_lake, schema.runs.c.status)[0].status

    first, second = begin_attempt(any_lake, "run"), begin_attempt(any_lake, "run", step="other")
    first.end("failed", "no luck")
    assert status() == "running"
    second.end("succeeded")
    assert status() == "failed"
    with run_attempt(any_lake, "run"):
        assert status() == "running"
    assert status() == "finished"


def test_an_attempt_that_its_run_leaves_behind_is_lost(any_lake):
    with any_lake.run("nightly") as run:
        left_open = run.step("step")
        left_open.__enter__()
    assert get_attempt_outcomes(any_lake) == ["lost"]


def test_a_failure_is_recorded_and_logged_without_its_password(any_lake):
    run_failing_step(any_lake)
    assert get_attempt_outcomes(any_lake) == ["failed"]
    log = (any_lake.home / "logs/nightly/1/step/_run/1.log").read_text()
    for text in (log, select_rows(any_lake, schema.attempts.c.error)[0].error):
        assert "InjectedError: at postgresql://me:***@db" in text


def test_orca_logs_moves_the_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCA_LOGS", str(tmp_path / "logs"))
    with Lake() as lake, lake.run("nightly") as run, run.step("step", "a") as ctx:
        ctx.log("hello")
    assert Path(tmp_path, "logs/nightly/1/step/a/1.log").read_text().endswith(" hello\n")


@pytest.mark.parametrize("name", ["a\0b", "\ud800"])
def test_a_name_that_no_database_can_hold_is_rejected(any_lake, name):
    for pipeline, key, step in [(name, "k", "s"), ("p", name, "s"), ("p", "k", name)]:
        with pytest.raises(InvalidOption), any_lake.run(pipeline, key) as run, run.step(step):
            pass


def test_a_pipeline_name_too_long_to_index_is_rejected(any_lake):
    with pytest.raises(InvalidOption, match="at most 200"):
        run_failing_step(any_lake, "n" * 201)


def test_names_stay_text_in_sql(any_lake):
    name = "O'Hare; --%s :x ? " + "".join(map(str, range(3000)))
    with any_lake.run(name[:100], name) as run:
        for _ in range(2):
            with run.step(name, name, writes=[TABLE]) as ctx:
                append_values(ctx, 1)
    assert read_column(any_lake, TABLE) == [1]


def test_every_error_that_a_caller_can_get_is_an_orca_error():
    modules = pkgutil.walk_packages(orca_core.__path__, "orca_core.")
    for module in modules:
        if "migrations" not in module.name and not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    error_classes = {
        error_class
        for name, module in list(sys.modules.items())
        if name.startswith("orca_core")
        for error_class in vars(module).values()
        if isinstance(error_class, type)
        and issubclass(error_class, Exception)
        and error_class.__module__ == name
        and not error_class.__name__.startswith("_")
    }
    assert {Fenced, InjectedCrash} <= error_classes
    # These only pass between Orca's own functions.
    internal_names = {c.__name__ for c in error_classes if not issubclass(c, OrcaError)}
    assert internal_names == {
        "CommitConflictError",
        "CommitStateUnknownError",
        "CommitThrottledError",
        "FilterError",
        "NothingToCommitError",
        "SnapshotExpiringError",
        "UnknownKeysError",
    }


def test_the_core_loads_no_dagster():
    program = "import sys; from orca_core import Lake, tables; assert 'dagster' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_step_on_an_existing_table_imports_no_unused_library():
    """These imports would take as long as the rest of a small step in a new process."""
    program = """
import sys
import pyarrow as pa, pyarrow.csv
from tests.support.lakes import reopen_lake
from orca_core import Lake, tables
rows = pa.csv.read_csv(pa.BufferReader(b"k,v,f\\na,1,0.5\\na,2,1.5"))
for _ in range(2):
    with Lake().run("p") as run, run.step("s", "a", reads=["n.t"], writes=["n.t"]) as ctx:
        tables.replace(ctx, "n.t", rows, partition_by="k")
        assert tables.read(ctx, "n.t", partition_by="k").num_rows == 2
    with Lake().run("p") as run, run.step("s", reads=["n.t"], writes=["n.t"]) as ctx:
        tables.upsert(ctx, "n.t", rows[:1], join_cols=["k", "v"])
    assert Lake().read("n.t").num_rows == 2
slow_modules = {"pandas", "pyparsing", "sqlalchemy.orm", "strictyaml"}
print(*slow_modules & sys.modules.keys(), file=sys.stderr)
"""
    for expected_modules in (b"sqlalchemy.orm", b""):
        result = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
        assert result.stderr.strip() == expected_modules
