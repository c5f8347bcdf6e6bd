"""Launches the example's runs: on Celery if `$CELERY_BROKER` is set, and else in this process."""

import calendar
import os

import dagster as dg
from dagster_celery import celery_executor

from example_repo.definitions import defs as example_defs

_broker = {"env": "CELERY_BROKER"}
_celery = celery_executor.configured({"broker": _broker, "backend": _broker})
_executor = _celery if "CELERY_BROKER" in os.environ else dg.in_process_executor
_jobs = [
    dg.define_asset_job("days", ["airlines", "flights", "weather", "delays"]),
    dg.define_asset_job("months", ["report"]),
]
defs = dg.Definitions.merge(example_defs, dg.Definitions(jobs=_jobs, executor=_executor))


def get_job(name: str) -> dg.JobDefinition:
    return defs.resolve_job_def(name)


def launch_runs(month_count: int) -> None:
    def build_range_tags(last_day: int) -> dict[str, str]:
        return {
            "dagster/asset_partition_range_start": "2013-01-01",
            "dagster/asset_partition_range_end": f"2013-{month_count:02}-{last_day:02}",
        }

    tags_by_job = {
        "days": build_range_tags(calendar.monthrange(2013, month_count)[1]),
        "months": build_range_tags(1),
        "audit": {},
    }
    with dg.DagsterInstance.get() as instance:
        for name, tags in tags_by_job.items():
            job = dg.build_reconstructable_job(__name__, "get_job", (name,))
            if not dg.execute_job(job, instance, tags=tags).success:
                raise SystemExit(f"The run of {name} failed.")
