"""A project for dagster-iceberg runs unchanged after the swap that the migration guide shows."""

from datetime import date
from typing import Any

import dagster as dg
import pandas as pd
import polars as pl
import pytest
from dagster_iceberg.config import IcebergCatalogConfig
from dagster_iceberg.io_manager.pandas import PandasIcebergIOManager
from dagster_iceberg.io_manager.polars import PolarsIcebergIOManager
from pyiceberg.catalog import load_catalog

from orca_dagster import OrcaIOManager, OrcaResource
from tests.support.dagster import materialize_assets, run_job

DAILY = dg.DailyPartitionsDefinition("2024-01-01")
REGIONS = dg.StaticPartitionsDefinition(["north", "south"])
UPSERT = {
    "join_cols": ["id"],
    "when_matched_update_all": True,
    "when_not_matched_insert_all": True,
}
LIBRARIES = {"pandas": (PandasIcebergIOManager, pd), "polars": (PolarsIcebergIOManager, pl)}


def run_project(library, resources, day_number):
    """Runs every asset and job of the project for one day."""
    frame_class, key = library.DataFrame, f"2024-01-0{day_number}"
    day = date.fromisoformat(key)
    # dagster-iceberg's Polars IO manager requires annotations.
    input_type = Any if library is pd else frame_class

    @dg.asset(key_prefix="shop", partitions_def=DAILY, metadata={"partition_expr": "day"})
    def orders() -> frame_class:
        return frame_class({"day": [day, day], "id": [1, 2], "amount": [5.0, 1.0 * day_number]})

    @dg.asset(
        partitions_def=DAILY,
        metadata={"partition_expr": "day", "table_properties": {"comment": "daily"}},
        ins={"rows": dg.AssetIn(orders.key, metadata={"columns": ["day", "amount"]})},
    )
    def revenue(rows: input_type):
        assert (type(rows), list(rows.columns)) == (frame_class, ["day", "amount"])
        return frame_class({"day": [day], "total": [float(rows["amount"].sum())]})

    @dg.asset(
        partitions_def=dg.MultiPartitionsDefinition({"day": DAILY, "region": REGIONS}),
        metadata={"partition_expr": {"day": "day", "region": "region"}},
    )
    def stock() -> frame_class:
        return frame_class({"day": [day], "region": ["north"], "units": [day_number]})

    @dg.asset(metadata={"schema_update_mode": "update"})
    def log(context: dg.AssetExecutionContext) -> frame_class:
        context.add_output_metadata({"write_mode": "append"})
        return frame_class({"v": [day_number]})

    @dg.asset(metadata={"write_mode": "upsert", "upsert_options": UPSERT})
    def customers() -> frame_class:
        return frame_class({"id": [0, day_number], "seen": [day_number] * 2})

    @dg.asset
    def summary(revenue: frame_class, customers: input_type, stock: input_type) -> frame_class:
        assert type(customers) is frame_class
        counts = [len(revenue), len(customers), len(stock)]
        return frame_class({"v": [*counts, int(revenue["total"].sum())]})

    @dg.op(out={"counts": dg.Out(metadata={"schema": "lake"})})
    def count_customers(customers: input_type) -> frame_class:
        return frame_class({"v": [len(customers)]})

    @dg.op(out=dg.Out(metadata={"table": "report"}))
    def double_counts(counts: input_type):
        return frame_class({"v": [2 * int(counts["v"].sum())]})

    @dg.job
    def nightly():
        double_counts(count_customers(customers.to_source_asset()))

    materialize_assets(orders, revenue, key=key, using=resources)
    stock_key = dg.MultiPartitionKey({"day": key, "region": "north"})
    materialize_assets(stock, key=stock_key, using=resources)
    assets = orders, revenue, stock, log, customers, summary
    materialize_assets(*assets, only=[log, customers, summary], using=resources)
    run_job(nightly, using=resources)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_project_gives_the_same_tables_after_the_swap(tmp_path, name):
    manager_class, library = LIBRARIES[name]

    def run_days(directory, swap_index):
        directory.mkdir()
        properties = {"uri": f"sqlite:///{directory}/catalog.db", "warehouse": directory.as_uri()}
        config = IcebergCatalogConfig(properties=properties)
        before = {"io_manager": manager_class(name="prod", config=config, namespace="lake")}
        orca = OrcaResource(catalog_name="prod", catalog_properties=properties)
        io_manager = OrcaIOManager(orca=orca, namespace="lake", default_frame_type=name)
        after = {"orca": orca, "io_manager": io_manager}
        with load_catalog("prod", **properties) as catalog:
            catalog.create_namespace("lake")
            for index, day_number in enumerate([1, 2, 1]):
                run_project(library, before if index < swap_index else after, day_number)
            return {
                table: sorted(catalog.load_table(table).scan().to_arrow().to_pylist(), key=repr)
                for table in catalog.list_tables("lake")
            }

    expected = run_days(tmp_path / "unchanged", 3)
    assert len(expected) == 8
    assert run_days(tmp_path / "swapped", 1) == expected
