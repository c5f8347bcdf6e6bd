"""Runs the example's pipelines, and prints their results."""

import argparse
import calendar
import os
from pathlib import Path
from typing import Any

import dagster as dg
import polars as pl

from example_repo.definitions import defs, orca
from orca_core import lineage
from orca_core.errors import CheckFailed

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def open_instance() -> dg.DagsterInstance:
    """Opens the instance that `dagster dev` uses, so that its UI has these runs."""
    if os.environ.get("DAGSTER_HOME"):
        return dg.DagsterInstance.get()
    text = (Path(__file__).parents[1] / "dagster.yaml").read_text()
    return dg.DagsterInstance.local_temp(overrides=dict(dg.config_from_yaml_strings([text])))


def materialize_assets(names: list[str], run_config: Any = QUIET, **options: Any) -> None:
    defs.resolve_implicit_global_asset_job_def().execute_in_process(
        run_config, asset_selection=[dg.AssetKey(name) for name in names], **options
    )


def materialize_range(instance: dg.DagsterInstance, names: list[str], last_key: str) -> None:
    tags = {
        "dagster/asset_partition_range_start": "2013-01-01",
        "dagster/asset_partition_range_end": last_key,
    }
    materialize_assets(names, instance=instance, tags=tags)


def run_job(instance: dg.DagsterInstance, name: str) -> None:
    defs.resolve_job_def(name).execute_in_process(QUIET, instance=instance)


def read_table(dataset: str) -> pl.DataFrame:
    return pl.DataFrame(orca.lake.read(dataset))


def run_example(instance: dg.DagsterInstance, month_count: int) -> None:
    last_month = f"2013-{month_count:02}"
    last_day = f"{last_month}-{calendar.monthrange(2013, month_count)[1]}"
    print(f"Loading New York's flights from 2013-01-01 to {last_day}")
    materialize_range(instance, ["airlines", "flights", "weather", "delays"], last_day)
    materialize_range(instance, ["report"], f"{last_month}-01")
    with pl.Config(tbl_rows=12, float_precision=2, tbl_hide_dataframe_shape=True):
        print(read_table("lake.report").sort("month"))

    print("\nWhere January's report came from:")
    lineage.show(orca.lake.state, "lake.report", partition="2013-01-01")

    print("\nRunning the audit, which fails once after its commit and is retried")
    run_job(instance, "audit")
    print(f"Rows in lake.audit: {len(read_table('lake.audit'))}, one for each run.")

    print("\nApplying the next events of a change feed, from its checkpoint")
    run_job(instance, "apply_changes")
    event_count, flight_count = (len(read_table(f"lake.flight_{n}")) for n in ("events", "status"))
    print(f"{event_count} events so far, merged into {flight_count} flights.")

    print("\nLoading 2013-01-01 again, with each flight twice")
    config = QUIET | {"ops": {"flights": {"config": {"duplicate_rows": True}}}}
    try:
        materialize_assets(["flights"], config, instance=instance, partition_key="2013-01-01")
    except CheckFailed as error:
        print(error)


parser = argparse.ArgumentParser(prog="python -m example_repo", description=__doc__)
parser.add_argument("--months", type=int, choices=range(1, 13), default=2, help="months to load")
arguments = parser.parse_args()
with open_instance() as dagster_instance:
    run_example(dagster_instance, arguments.months)
