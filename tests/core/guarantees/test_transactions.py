"""A transaction's tables change together, exactly once, and only after their checks pass."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.catalog.sql import SqlCatalog

from orca_core import Lake, tables, testing
from orca_core.errors import (
    CheckFailed,
    ConcurrentWrite,
    InvalidOption,
    RerunMismatch,
    SchemaMismatch,
)
from orca_core.failpoints import Point
from orca_core.orchestrator import OrchestratorHooks
from orca_core.state.rejected_store import RejectedStore
from tests.support.rest import Fault, RestServer
from tests.support.rows import find_orphan_files, get_snapshots, read_column
from tests.support.steps import (
    OTHER,
    TABLE,
    ExternalEngine,
    InjectedError,
    append_values,
    crash_at_failpoint,
    make_keyed_rows,
    make_rows,
    parametrize_writes,
    read_values,
    run_at_failpoint,
    run_attempt,
    run_single_write,
)

RERUNS = [("first", ""), ("second", "first")]


@pytest.fixture
def server(request, tmp_path):
    has_transactions = getattr(request, "param", True)
    with RestServer(f"file://{tmp_path}/warehouse", transactions=has_transactions) as running:
        yield running


@pytest.fixture
def rest_lake(tmp_path, server):
    with Lake(tmp_path / "lake", catalog=RestCatalog("rest", **server.properties)) as opened:
        yield opened


@pytest.fixture(params=["sqlite", "postgres", "rest"])
def atomic_lake(request, tmp_path):
    if request.param != "postgres":
        yield request.getfixturevalue("lake" if request.param == "sqlite" else "rest_lake")
        return
    url = request.getfixturevalue("postgres").create_schema()
    catalog = SqlCatalog("sql", uri=url, warehouse=f"file://{tmp_path}/warehouse")
    with Lake(tmp_path / "lake", state=url, catalog=catalog) as opened:
        yield opened


def read_both(lake):
    exists = [lake.catalog.table_exists(name) for name in (TABLE, OTHER)]
    names = zip((TABLE, OTHER), exists, strict=True)
    return [read_column(lake, name) if exists else [] for name, exists in names]


def write_both(lake, run, *values, **options):
    with run_attempt(lake, run, **options) as ctx, tables.transaction(ctx) as transaction:
        append_values(ctx, *values)
        append_values(ctx, *values, to=OTHER)
    return [outcome.status for outcome in transaction.outcomes.values()]


def test_no_reader_sees_half_of_a_transaction(atomic_lake):
    seen = []
    with testing.watch(lambda *_: seen.append(read_both(atomic_lake))):
        assert write_both(atomic_lake, "first", 1) == ["made", "made"]
        write_both(atomic_lake, "second", 2)
    assert {tuple(map(tuple, state)) for state in seen} == {
        ((), ()),
        ((1,), (1,)),
        ((1, 2), (1, 2)),
    }


def test_a_conflict_on_one_table_changes_neither(atomic_lake):
    write_both(atomic_lake, "first", 1)
    engine = ExternalEngine(atomic_lake, OTHER)
    with run_at_failpoint(Point.FENCED, lambda: engine.append(9)):
        write_both(atomic_lake, "second", 2)
    assert read_both(atomic_lake) == [[1, 2], [1, 2, 9]]


@pytest.mark.parametrize("point", list(Point))
@pytest.mark.parametrize(("run", "run_group"), [*RERUNS, ("new", "")])
def test_a_rerun_after_a_crash_commits_it_once(lake, point, run, run_group):
    with crash_at_failpoint(point):
        write_both(lake, "first", 1)
    assert read_both(lake) in ([[], []], [[1], [1]])
    write_both(lake, run, 1, run_group=run_group)
    assert read_both(lake) == [[1], [1]]


@pytest.mark.parametrize("timing", ["never", "before", "late"])
def test_a_lost_response_commits_it_once(rest_lake, server, timing):
    write_both(rest_lake, "first", 1)
    server.faults.append(Fault("commit", 504, timing))
    write_both(rest_lake, "second", 2)
    assert read_both(rest_lake) == [[1, 2], [1, 2]]


@pytest.mark.parametrize("server", [False], indirect=True)
@pytest.mark.parametrize(("run", "run_group"), [*RERUNS, ("new", "")])
def test_without_atomic_requests_a_rerun_completes_the_rest(rest_lake, run, run_group):
    def ingest_rows(run, size, **options):
        with run_attempt(rest_lake, run, **options) as ctx, tables.transaction(ctx):
            since = tables.get_checkpoint(ctx, TABLE) or 0
            tables.append(ctx, TABLE, make_rows(*range(since, size)), checkpoint=size)
            tables.append(ctx, OTHER, make_rows(*range(since, size), key=run))

    ingest_rows("initial", 1)
    with crash_at_failpoint(Point.COMMITTED):
        ingest_rows("first", 2)
    assert read_both(rest_lake) == [[0], [0, 1]]
    with run_attempt(rest_lake, "reader", step="reader") as ctx:
        ctx.declared_writes.clear()
        assert read_values(ctx, OTHER) == read_values(ctx, TABLE) == [0]
    ingest_rows(run, 3, run_group=run_group)
    assert read_both(rest_lake) == [[0, 1, 2], [0, 1, 2]]


def test_a_step_never_pins_half_of_a_transaction(lake):
    write_both(lake, "first", 1)
    with lake.run("report") as run, run.step("report", reads=[TABLE, OTHER]) as ctx:
        assert read_values(ctx, TABLE) == [1]
        write_both(lake, "second", 2)
        assert read_values(ctx, OTHER) == [1]


@parametrize_writes
def test_an_error_leaves_nothing(lake, write):
    run_single_write(lake, "first", write, 1)

    def fail_in_transaction(ctx):
        with tables.transaction(ctx):
            write(ctx, 2)
            assert 2 in read_values(ctx, TABLE)
            raise InjectedError

    with pytest.raises(InjectedError), run_attempt(lake, "second") as ctx:
        fail_in_transaction(ctx)
    assert read_column(lake, TABLE) == [1]
    assert not find_orphan_files(lake, TABLE)


def test_a_failed_write_or_nested_block_drops_only_its_own_rows(lake):
    def fail_in_nested_block(ctx):
        with tables.transaction(ctx):
            append_values(ctx, 2)
            raise InjectedError

    with run_attempt(lake, "first") as ctx, tables.transaction(ctx):
        append_values(ctx, 1)
        with pytest.raises(InjectedError):
            fail_in_nested_block(ctx)
        with pytest.raises(SchemaMismatch):
            tables.append(ctx, TABLE, pa.table({"unknown": [1]}))
        append_values(ctx, 3)
    assert read_column(lake, TABLE) == [1, 3]


def write_mixed(lake, run, last_value=30, **options):
    with run_attempt(lake, run, **options) as ctx, tables.transaction(ctx):
        tables.append(ctx, TABLE, make_keyed_rows(b=2, c=3).to_reader())
        assert read_values(ctx, TABLE) == [1, 2, 3]
        tables.upsert(ctx, TABLE, make_keyed_rows(a=10, c=last_value), "k")
        assert read_values(ctx, TABLE) == [2, 10, last_value]
        tables.append(ctx, TABLE, make_keyed_rows(d=4))


@pytest.mark.parametrize(("run", "run_group"), RERUNS)
def test_several_writes_to_a_table_are_one_snapshot(lake, run, run_group):
    run_single_write(lake, "initial", append_values, 1)
    write_mixed(lake, "first")
    assert len(get_snapshots(lake, TABLE)) == 2
    assert not find_orphan_files(lake, TABLE)
    write_mixed(lake, run, run_group=run_group)
    assert read_column(lake, TABLE) == [2, 4, 10, 30]
    with pytest.raises(RerunMismatch):
        write_mixed(lake, run, 31, run_group=run_group)
    write_mixed(lake, run, 31, run_group=run_group, on_rerun="replace")
    assert read_column(lake, TABLE) == [2, 4, 10, 31]


def test_a_staged_read_conflicts_with_a_concurrent_write(lake):
    run_single_write(lake, "initial", append_values, 1)

    def count_rows(ctx):
        with tables.transaction(ctx):
            append_values(ctx, 2)
            append_values(ctx, len(read_values(ctx, TABLE)), to=OTHER)
            ExternalEngine(lake).append(9)

    with pytest.raises(ConcurrentWrite), run_attempt(lake, "first") as ctx:
        count_rows(ctx)
    assert read_both(lake) == [[1, 9], []]


def test_later_writes_may_add_columns(lake):
    with run_attempt(lake, "first") as ctx, tables.transaction(ctx):
        append_values(ctx, 1)
        rows = make_rows(2).append_column("extra", pa.array(["x"]))
        tables.append(ctx, TABLE, rows.to_reader(), schema_update_mode="update")
    rows = lake.catalog.load_table(TABLE).scan().to_arrow().sort_by("v")
    assert rows["extra"].to_pylist() == [None, "x"]


def test_undo_reverts_both_tables_together(lake):
    write_both(lake, "first", 1)
    write_both(lake, "second", 2)
    seen = []
    with testing.watch(lambda *_: seen.append(read_both(lake))):
        lake.undo(2)
    assert all(left == right for left, right in seen)
    assert read_both(lake) == [[1], [1]]


class CheckingHooks(OrchestratorHooks):
    def __init__(self, check):
        self._check = check

    def get_validator(self, datasets):
        return self._check


def reject_negative_values(ctx):
    if min(read_values(ctx, TABLE)) < 0:
        raise CheckFailed("A value is negative.")


def test_rejected_rows_are_kept_outside_the_table(lake):
    hooks = CheckingHooks(reject_negative_values)
    write_both(lake, "first", 1, hooks=hooks)
    with pytest.raises(CheckFailed):
        write_both(lake, "second", -2, hooks=hooks)
    assert read_both(lake) == [[1], [1]]
    (path,) = RejectedStore(lake.state).find_paths(TABLE, 2)
    assert pq.read_table(path)["v"].to_pylist() == [-2]


def test_a_check_runs_again_if_its_rows_have_changed(lake):
    write_both(lake, "first", 1)
    with (
        run_at_failpoint(Point.FENCED, lambda: ExternalEngine(lake).append(-1)),
        pytest.raises(CheckFailed),
    ):
        write_both(lake, "second", 2, hooks=CheckingHooks(reject_negative_values))


def test_a_check_cannot_write(lake):
    with pytest.raises(InvalidOption, match="only read"):
        write_both(lake, "first", 1, hooks=CheckingHooks(lambda ctx: append_values(ctx, 5)))
