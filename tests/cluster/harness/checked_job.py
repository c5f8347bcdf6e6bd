"""A multi-asset with a blocking check, on Celery. A run's tag gives the value that it loads."""

import dagster as dg
import pyarrow as pa
from dagster_celery import celery_executor

from orca_dagster import OrcaIOManager, OrcaResource


@dg.multi_asset(
    outs={name: dg.AssetOut(metadata={"write_mode": "append"}) for name in ("orders", "items")}
)
def load(context):
    rows = pa.table({"v": [int(context.run.tags["value"])]})
    return rows, rows


@dg.asset_check(asset="items", blocking=True)
def is_positive(items):
    return dg.AssetCheckResult(passed=min(items["v"].to_pylist()) > 0)


def get_job() -> dg.JobDefinition:
    broker = {"env": "CELERY_BROKER"}
    return dg.Definitions(
        [load, is_positive],
        jobs=[dg.define_asset_job("checked")],
        resources={"io_manager": OrcaIOManager(orca=OrcaResource(), namespace="lake")},
        executor=celery_executor.configured({"broker": broker, "backend": broker}),
    ).resolve_job_def("checked")


def launch_runs(*values: int) -> None:
    with dg.DagsterInstance.get() as instance:
        for value in values:
            job = dg.build_reconstructable_job(__name__, "get_job")
            dg.execute_job(job, instance, tags={"value": str(value)})
