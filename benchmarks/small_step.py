"""Materializes 1,000 rows, and imports only what the step's own process would.

python -P benchmarks/small_step.py IO_MANAGER DIRECTORY FIRST_ID
"""

import sqlite3  # noqa: F401 (on some Python builds it must be loaded before PyArrow)
import sys

import dagster as dg
import pyarrow as pa


def build_resources(name, directory):
    if name == "Orca":
        from orca_dagster import OrcaIOManager, OrcaResource

        orca = OrcaResource(home=directory)
        return {"orca": orca, "io_manager": OrcaIOManager(orca=orca, namespace="lake")}
    if name == "dagster-iceberg":
        from dagster_iceberg.config import IcebergCatalogConfig
        from dagster_iceberg.io_manager.arrow import PyArrowIcebergIOManager

        properties = {"uri": f"sqlite:///{directory}/catalog.db", "warehouse": directory}
        config = IcebergCatalogConfig(properties=properties)
        return {
            "io_manager": PyArrowIcebergIOManager(name="bench", config=config, namespace="lake")
        }
    return {"io_manager": dg.InMemoryIOManager()}


def materialize_rows(name, directory, first_id):
    @dg.asset
    def small() -> pa.Table:
        # Converting a Python list would import pandas.
        ids = pa.arange(int(first_id), int(first_id) + 1000)
        return pa.Table.from_arrays([ids, ids.cast(pa.string())], ["id", "name"])

    dg.materialize([small], resources=build_resources(name, directory))


if __name__ == "__main__":
    materialize_rows(*sys.argv[1:])
