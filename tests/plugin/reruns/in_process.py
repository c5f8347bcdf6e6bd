"""Executes and re-executes a test's own definitions in the test's process."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pyarrow as pa

from orca_core import tables
from orca_dagster import OrcaIOManager, OrcaResource

RETRY = dg.RetryPolicy()
_jobs_by_id = {}


def get_job(job_id):
    """Dagster re-executes only a job that it can load from a module-level function."""
    return _jobs_by_id[job_id]


class InProcessJob:
    """A job of `assets`, or `op_job`, on the lake in `$ORCA_HOME`."""

    def __init__(self, instance, *assets, op_job=None, selection=None):
        orca, job_id = OrcaResource(), uuid.uuid4().hex
        job = op_job or dg.define_asset_job("ingest", selection)
        _jobs_by_id[job_id] = dg.Definitions(
            assets=assets,
            jobs=[job],
            executor=dg.in_process_executor,
            loggers={"console": dg.colored_console_logger.configured({"log_level": "CRITICAL"})},
            resources={"orca": orca, "io_manager": OrcaIOManager(orca=orca, namespace="lake")},
        ).resolve_job_def(job.name)
        self._instance = instance
        self._job = dg.build_reconstructable_job(__name__, "get_job", (job_id,))

    def execute_run(self, error=None, **options):
        """Asserts that the run succeeds, or that one step fails with the class named `error`."""
        result = dg.execute_job(self._job, self._instance, **options)
        failures = get_error_text(result)
        assert result.success == (error is None), failures
        assert error is None or error in failures, failures
        return result

    def execute_in_thread(self, **options):
        """Executes a whole run while the calling step is suspended."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.execute_run, **options).result()

    def reexecute_all(self, parent, **options):
        reexecution = dg.ReexecutionOptions(parent.run_id)
        return self.execute_run(reexecution_options=reexecution, **options)

    def reexecute_from_failure(self, parent, **options):
        reexecution = dg.ReexecutionOptions.from_failure(parent.run_id, self._instance)
        return self.execute_run(reexecution_options=reexecution, **options)


def get_error_text(result):
    return "".join(str(e.event_specific_data.error) for e in result.get_step_failure_events())


def get_retry_errors(result):
    retries = [event for event in result.all_events if event.is_step_up_for_retry]
    return [str(event.event_specific_data.error) for event in retries]


def make_id_rows(ids, **constants):
    columns = {name: pa.repeat(value, len(ids)) for name, value in constants.items()}
    return pa.table({"id": pa.array(ids, pa.int64()), **columns})


def define_asset(integration, compute_rows, write_mode, *, after_write=None, **options):
    """Defines `events`, which writes `compute_rows(context, orca)` through `integration`.

    `after_write(context, orca, rows)` runs once the rows are committed and materialized.
    """
    metadata = {"write_mode": write_mode, **options.pop("metadata", {})}
    if write_mode == "upsert":
        metadata["upsert_options"] = {"join_cols": ["id"]}

    @dg.asset(metadata=metadata, **options)
    def events(context: dg.AssetExecutionContext, orca: OrcaResource):
        rows = compute_rows(context, orca)
        cursor = {"cursor": max(rows["id"].to_pylist())} if rows.num_rows else {}
        if integration == "io":
            yield dg.Output(rows, metadata=cursor)
        else:
            write_rows(orca.ctx(context), write_mode, rows)
            yield dg.MaterializeResult(metadata=cursor)
        if after_write:
            after_write(context, orca, rows)

    return events


def write_rows(ctx, write_mode, rows):
    if write_mode == "upsert":
        tables.upsert(ctx, "lake.events", rows, "id")
    else:
        {"append": tables.append, "overwrite": tables.replace}[write_mode](ctx, "lake.events", rows)


def read_ids(ctx, dataset="lake.events"):
    return [row["id"] for row in tables.read(ctx, dataset, columns=["id"]).to_pylist()]
