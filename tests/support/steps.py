"""Small steps, fault injection and an external engine, for all tests of the core."""

from contextlib import contextmanager

import pyarrow as pa
import pytest
import sqlalchemy as sa

from orca_core import tables, testing
from orca_core.model.identity import StepDefinition
from orca_core.orchestrator import OrchestratorHooks
from orca_core.state import schema

SOURCE, TABLE, OTHER = "raw.source", "lake.table", "lake.other"


class InjectedError(Exception):
    pass


def make_rows(*values, key="a"):
    return pa.table(
        {"k": pa.array([key] * len(values), pa.string()), "v": pa.array(values, pa.int64())}
    )


def make_keyed_rows(**values):
    return pa.concat_tables(make_rows(value, key=key) for key, value in values.items())


def append_values(ctx, *values, to=TABLE):
    return tables.append(ctx, to, make_rows(*values, key=ctx.partition or "a"))


def replace_values(ctx, *values, to=TABLE):
    return tables.replace(ctx, to, make_rows(*values, key=ctx.partition), partition_by="k")


def upsert_values(ctx, *values, to=TABLE):
    return tables.upsert(ctx, to, make_rows(*values, key=ctx.partition or "a"), "v")


parametrize_writes = pytest.mark.parametrize(
    "write", [append_values, replace_values, upsert_values]
)


def read_values(ctx, dataset=SOURCE):
    rows = tables.read(ctx, dataset)
    return sorted(rows["v"].to_pylist()) if rows.num_rows else []


class Hooks(OrchestratorHooks):
    """An orchestrator that may cancel the attempt, and that sets `on_rerun` for a whole run."""

    def __init__(self, get_cancellation_reason, on_rerun):
        self.get_cancellation_reason, self._on_rerun = get_cancellation_reason, on_rerun

    def resolve_on_rerun(self, dataset, write_option=None):
        return self._on_rerun or write_option


def begin_attempt(
    lake,
    run,
    *,
    step="step",
    keys=("a",),
    code="",
    run_group="",
    get_cancellation_reason=lambda: None,
    on_rerun=None,
    full_refresh=False,
    hooks=None,
):
    """Starts the next attempt of a step in the orchestrated run whose token is `run`."""
    partition = keys[0] if len(keys) == 1 else ""
    datasets = [SOURCE, TABLE, OTHER]
    definition = StepDefinition(
        "nightly", step, partition, keys, code, datasets, datasets, full_refresh=full_refresh
    )
    return lake.begin_attempt(
        definition,
        run,
        run_group=run_group,
        hooks=hooks or Hooks(get_cancellation_reason, on_rerun),
    )


def run_attempt(lake, run, **options):
    return run_step_attempt(begin_attempt(lake, run, **options))


@contextmanager
def run_step_attempt(attempt):
    try:
        yield attempt.ctx
    except BaseException as error:
        attempt.record_failure(error)
        raise
    attempt.end("succeeded")


def run_single_write(lake, run, write, *values, to=TABLE, **options):
    """Runs an attempt that makes one write."""
    with run_attempt(lake, run, **options) as ctx:
        return write(ctx, *values, to=to)


@contextmanager
def run_at_failpoint(point, action):
    """Runs `action` the first time that a commit reaches `point`, as if its writer had paused."""
    waiting = [action]

    def hook(point_reached, ctx, dataset):
        if point_reached == point and waiting:
            waiting.pop()()

    with testing.watch(hook):
        yield
    assert not waiting, f"no commit reached {point}"


@contextmanager
def crash_at_failpoint(point):
    def raise_error():
        raise InjectedError

    with run_at_failpoint(point, raise_error), pytest.raises(InjectedError):
        yield


def get_attempt_outcomes(lake, step="step"):
    """Returns the outcome of each attempt of the steps with this name, oldest first."""
    query = (
        sa.select(schema.attempts.c.outcome)
        .join(schema.steps, schema.steps.c.id == schema.attempts.c.step)
        .where(schema.steps.c.name == step)
        .order_by(schema.steps.c.run, schema.attempts.c.number)
    )
    return lake.state.read(lambda db: db.scalars(query).all())


def age_heartbeats(lake, seconds):
    """Moves every heartbeat into the past, so that a test need not wait."""
    older = schema.leases.update().values(heartbeat=schema.leases.c.heartbeat - seconds)
    lake.state.write(lambda db: db.execute(older))


class ExternalEngine:
    """Plain PyIceberg, which knows nothing of Orca."""

    def __init__(self, lake, dataset=TABLE):
        self._catalog, self._dataset = lake.catalog, dataset

    @property
    def table(self):
        return self._catalog.load_table(self._dataset)

    def create(self, **properties):
        self._catalog.create_namespace_if_not_exists(self._dataset.split(".")[0])
        self._catalog.create_table(self._dataset, make_rows().schema, properties=properties)
        return self

    def append(self, *values, key="z"):
        table = self.table
        table.append(make_rows(*values, key=key))
        return table.metadata.current_snapshot_id

    def compact(self):
        self.table.overwrite(self.table.scan().to_arrow())

    def roll_back(self, snapshot):
        self.table.manage_snapshots().rollback_to_snapshot(snapshot).commit()

    def expire(self):
        """Keeps only the current snapshot."""
        table = self.table
        old = {snapshot.snapshot_id for snapshot in table.snapshots()} - {
            table.metadata.current_snapshot_id
        }
        table.maintenance.expire_snapshots().by_ids(list(old)).commit()
