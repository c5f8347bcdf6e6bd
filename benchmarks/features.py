"""The same small change on a table and on one ten times as long: `python -m benchmarks.features`.

A ratio near 1 means that the cost follows the change. Times include the Dagster run, or the start
of the `orca` command.
"""

import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import dagster as dg
import numpy as np
import pyarrow as pa

from benchmarks.implementations import QUIET_RUN_CONFIG, IOManager
from benchmarks.synthetic import generate_line_items
from benchmarks.timing import Timer, cpu_option, print_header, print_row
from orca_core import Lake, tables
from orca_dagster import OrcaResource

TABLE, OTHER_TABLE = "lake.items", "lake.other"
CHANGED_ROW_COUNT = 100
CDC_OPTIONS = {"join_cols": ["id"], "sequence_by": "version", "delete_when": "status = 'F'"}
APPEND_METADATA = {"write_mode": "append"}


class Deployment:
    """A lake with one table. Each iteration changes other rows of it."""

    def __init__(self, home, row_count):
        self.home, self.environment = home, ""
        self._first_ids = itertools.count(0, CHANGED_ROW_COUNT)
        self.rows = _generate_rows(np.arange(row_count), version=0)
        self.run_step("core", lambda ctx: tables.append(ctx, TABLE, self.rows))

    def prepare_iteration(self):
        first_id = next(self._first_ids)
        self.rows = _generate_rows(np.arange(CHANGED_ROW_COUNT) + first_id, version=first_id + 1)
        self.where = f"id >= {first_id} and id < {first_id + CHANGED_ROW_COUNT}"

    def run_step(self, interface, function, reads=(), writes=(TABLE,)):
        """Calls `function(ctx)` in a step of the core, or of a Dagster asset with the resource."""
        if interface == "core":
            with (
                Lake(self.home, environment=self.environment) as lake,
                lake.run("bench") as run,
                run.step("step", reads=reads, writes=writes) as ctx,
            ):
                function(ctx)
            self.run_number = run.number
            return

        @dg.multi_asset(
            specs=[
                dg.AssetSpec(_get_name(name), deps=map(_get_name, reads), metadata=APPEND_METADATA)
                for name in writes
            ]
        )
        def step(context: dg.AssetExecutionContext, orca: OrcaResource):
            function(orca.ctx(context))
            for name in writes:
                yield dg.MaterializeResult(asset_key=_get_name(name))

        self.materialize_assets(step)

    def materialize_assets(self, *assets):
        resources = IOManager(self.home).build_resources(pa.Table, environment=self.environment)
        dg.materialize(assets, resources=resources, run_config=QUIET_RUN_CONFIG)

    def build_asset(self, metadata):
        return dg.asset(lambda: self.rows, name=_get_name(TABLE), metadata=metadata)


def _generate_rows(ids, version):
    return generate_line_items(ids, version).append_column("version", pa.repeat(version, len(ids)))


def _get_name(dataset):
    return dataset.partition(".")[2]


def append_rows(deployment, interface="core"):
    if interface == "IO manager":
        deployment.materialize_assets(deployment.build_asset(APPEND_METADATA))
    else:
        deployment.run_step(interface, lambda ctx: tables.append(ctx, TABLE, deployment.rows))


def read_increment(deployment, interface):
    def copy_ids(ctx):
        tables.append(ctx, OTHER_TABLE, tables.read(ctx, TABLE, incremental=True, columns=["id"]))

    @dg.asset(
        ins={"items": dg.AssetIn(metadata={"incremental": True, "columns": ["id"]})},
        metadata=APPEND_METADATA,
    )
    def other(items: pa.Table):
        return items

    if interface == "IO manager":
        deployment.materialize_assets(dg.AssetSpec("items"), other)
    else:
        deployment.run_step(interface, copy_ids, [TABLE], [OTHER_TABLE])


def read_changes(deployment, interface):
    def count_changes(ctx):
        changes = tables.read_changes(ctx, TABLE)
        tables.append(ctx, OTHER_TABLE, pa.table({"count": [changes.num_rows]}))

    deployment.run_step(interface, count_changes, [TABLE], [OTHER_TABLE])


def upsert_events(deployment, interface):
    if interface == "IO manager":
        metadata = {"write_mode": "upsert", "upsert_options": CDC_OPTIONS}
        deployment.materialize_assets(deployment.build_asset(metadata))
    else:
        deployment.run_step(
            interface, lambda ctx: tables.upsert(ctx, TABLE, deployment.rows, **CDC_OPTIONS)
        )


def delete_rows(deployment, interface):
    deployment.run_step(interface, lambda ctx: tables.delete(ctx, TABLE, deployment.where))


def commit_transaction(deployment, interface):
    datasets = TABLE, OTHER_TABLE

    def append_to_both(ctx):
        with tables.transaction(ctx):
            for dataset in datasets:
                tables.append(ctx, dataset, deployment.rows)

    @dg.multi_asset(
        outs={_get_name(name): dg.AssetOut(metadata=APPEND_METADATA) for name in datasets}
    )
    def both():
        return deployment.rows, deployment.rows

    if interface == "IO manager":
        deployment.materialize_assets(both)
    else:
        deployment.run_step(interface, append_to_both, writes=datasets)


def append_checked_rows(deployment, _):
    asset = deployment.build_asset(APPEND_METADATA)

    @dg.asset_check(asset=asset, blocking=True)
    def has_rows(context: dg.AssetCheckExecutionContext, orca: OrcaResource):
        rows = tables.read(orca.ctx(context), TABLE, where=deployment.where)
        return dg.AssetCheckResult(passed=len(rows) > 0)

    deployment.materialize_assets(asset, has_rows)


def diff_last_commit(deployment, interface):
    version = f"run:{deployment.run_number - 1}"
    if interface == "CLI":
        arguments = "diff", TABLE, "--from", version, "--key", "id", "--home", deployment.home
        command = [sys.executable, "-m", "orca_core.cli", *arguments]
        subprocess.run(command, check=True, capture_output=True)
    else:
        with Lake(deployment.home) as lake:
            assert lake.diff(TABLE, from_=version, key=["id"]).rows_changed == CHANGED_ROW_COUNT


def upsert_rows(deployment):
    deployment.run_step("core", lambda ctx: tables.upsert(ctx, TABLE, deployment.rows, "id"))


def create_environment(deployment, interface):
    deployment.environment = f"branch-{deployment.rows['id'][0]}"
    append_rows(deployment, interface)


STEP_INTERFACES = "core", "IO manager", "resource"
FEATURES = {
    "append": (append_rows, STEP_INTERFACES, None),
    "incremental-read": (read_increment, STEP_INTERFACES, append_rows),
    "change-read": (read_changes, ("core", "resource"), upsert_rows),
    "cdc-upsert": (upsert_events, STEP_INTERFACES, None),
    "delete": (delete_rows, ("core", "resource"), None),
    "transaction": (commit_transaction, STEP_INTERFACES, None),
    "blocking-check": (append_checked_rows, ("IO manager",), None),
    "diff": (diff_last_commit, ("core", "CLI"), upsert_rows),
    "new-environment": (create_environment, STEP_INTERFACES, None),
}
"""Each feature's operation, its interfaces, and the untimed change that precedes the operation."""


def measure_feature(feature, deployments, timer):
    operation, interfaces, change_table = FEATURES[feature]

    def prepare_iteration(deployment, _):
        deployment.prepare_iteration()
        if change_table:
            change_table(deployment)

    def run_operation(deployment, interface, _):
        operation(deployment, interface)

    for interface in interfaces:
        operations = {}
        for index, deployment in enumerate(deployments):
            operations["prepare", index] = partial(prepare_iteration, deployment)
            operations[index] = partial(run_operation, deployment, interface)
        # The median omits the first iteration, which creates a table or reads a whole one.
        times = timer.measure(operations)
        small, large = times[0], times[1]
        print_row(
            feature, interface, f"{small:,.0f} ms", f"{large:,.0f} ms", f"{large / small:.1f}"
        )


@click.command(help=__doc__)
@click.option("--rows", "row_count", type=click.IntRange(5000), default=300_000)
@click.option(
    "--feature", "features", type=click.Choice(FEATURES), multiple=True, default=list(FEATURES)
)
@click.option("--repeats", "repeat_count", type=click.IntRange(1, 15), default=3)
@cpu_option
def main(row_count, features, **timer_options):
    row_counts = row_count, 10 * row_count
    print_header("Feature", "Interface", *(f"{count:,} rows" for count in row_counts), "Ratio")
    for feature in features:
        with tempfile.TemporaryDirectory() as directory:
            deployments = [Deployment(Path(directory, str(count)), count) for count in row_counts]
            measure_feature(feature, deployments, Timer(**timer_options))


if __name__ == "__main__":
    main()
