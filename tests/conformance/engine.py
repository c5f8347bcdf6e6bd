"""Spark and Iceberg's Java library, as another engine on a lake's catalog."""

import time

import pyarrow as pa
import pytest

from orca_core import tables
from tests.support.spark import connect_catalog
from tests.support.steps import TABLE, run_attempt

MERGE_ON_READ, COPY_ON_WRITE = "merge-on-read", "copy-on-write"
SCHEMA = pa.schema({"k": pa.string(), "id": pa.int64(), "v": pa.int64()})
"""The columns of most tests' tables: a partition key, a row key and a value."""

parametrize_catalogs = pytest.mark.parametrize("catalog_type", ["sql", "rest"])
use_rest_catalog = pytest.mark.parametrize("catalog_type", ["rest"])


def build_properties(version, mode):
    modes = {f"write.{command}.mode": mode for command in ("merge", "update", "delete")}
    return {"format-version": str(version), **modes}


def build_rows(*rows):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def to_tuples(rows):
    """Returns an Arrow table's rows in a fixed order."""
    return sort_rows(tuple(row.values()) for row in rows.to_pylist())


def sort_rows(rows):
    return sorted(rows, key=lambda row: [(value is not None, value) for value in row])


def run_write(lake, function, *arguments, table=TABLE, keys=(), run=None, **options):
    """Calls a function of `tables` in a new run, or in the next attempt of the run `run`."""
    with run_attempt(lake, run or f"run {time.monotonic_ns()}", keys=keys) as ctx:
        if "checkpoint" in options:
            tables.get_checkpoint(ctx, table)
        return function(ctx, table, *arguments, **options)


def append_rows(lake, *rows, **options):
    return run_write(lake, tables.append, build_rows(*rows), **options)


def upsert_rows(lake, *rows, **options):
    return run_write(lake, tables.upsert, build_rows(*rows), "id", **options)


def undo_last_commit(lake):
    lake.undo(lake.catalog.load_table(TABLE).current_snapshot().summary["orca.run"])


class SparkEngine:
    def __init__(self, spark, lake):
        self.session = connect_catalog(spark, lake.catalog)
        self.java = spark._jvm.org.apache.iceberg
        self._lake = lake

    def run_sql(self, statement):
        """Returns the statement's rows, in a fixed order."""
        return sort_rows(map(tuple, self.session.sql(statement).collect()))

    def read_rows(self, table=TABLE, **options):
        rows = self.session.read.options(**options).table(table).collect()
        return sort_rows(map(tuple, rows))

    def assert_rows(self, expected, table=TABLE):
        """Asserts that both Spark and Orca read `expected`."""
        assert self.read_rows(table) == sort_rows(expected)
        assert to_tuples(self._lake.read(table)) == sort_rows(expected)

    def create_table(self, version=2, mode=MERGE_ON_READ, table=TABLE):
        properties = ", ".join(f"{k!r}={v!r}" for k, v in build_properties(version, mode).items())
        self.run_sql(f"CREATE NAMESPACE IF NOT EXISTS {table.partition('.')[0]}")
        self.run_sql(
            f"CREATE TABLE {table} (k string, id bigint, v bigint) USING iceberg "
            f"PARTITIONED BY (k) TBLPROPERTIES ({properties})"
        )

    def insert_rows(self, *rows, table=TABLE):
        self.run_sql(f"INSERT INTO {table} VALUES {', '.join(map(repr, rows))}")

    def merge_rows(self, *rows, table=TABLE):
        self.run_sql(
            f"MERGE INTO {table} t USING (VALUES {', '.join(map(repr, rows))} s(k, id, v)) s "
            "ON t.id = s.id WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        )

    def delete_rows(self, condition, table=TABLE):
        self.run_sql(f"DELETE FROM {table} WHERE {condition}")

    def call_procedure(self, name, *arguments, table=TABLE):
        argument_list = ", ".join([f"table => '{table}'", *arguments])
        return self.session.sql(f"CALL system.{name}({argument_list})").collect()

    def rewrite_data_files(self, table=TABLE):
        self.call_procedure(
            "rewrite_data_files", "options => map('rewrite-all', 'true')", table=table
        )

    def rewrite_position_deletes(self, table=TABLE):
        self.call_procedure(
            "rewrite_position_delete_files", "options => map('rewrite-all', 'true')", table=table
        )

    def rewrite_manifests(self, table=TABLE):
        self.call_procedure("rewrite_manifests", table=table)

    def roll_back(self, snapshot_id, table=TABLE):
        self.call_procedure("rollback_to_snapshot", f"snapshot_id => {snapshot_id}", table=table)

    def expire_by_procedure(self, table=TABLE):
        """Keeps only the current snapshot, and deletes the files that it can't reach."""
        self.call_procedure("expire_snapshots", "older_than => TIMESTAMP '2999-01-01'", table=table)

    def expire_by_api(self, table=TABLE):
        """As Trino and Flink do. It deletes every file that an expired snapshot marked deleted."""
        self.load_table(table).expireSnapshots().expireOlderThan(2**62).commit()

    def remove_orphan_files(self, table=TABLE, prefix_listing=False):
        """Returns the deleted locations. Unlike the procedure, the action accepts new files."""
        actions = self.java.spark.actions.SparkActions.get(self.session._jsparkSession)
        action = actions.deleteOrphanFiles(self.load_table(table)).olderThan(2**62)
        return list(action.usePrefixListing(prefix_listing).execute().orphanFileLocations())

    def load_table(self, table=TABLE):
        """Returns the Java library's `Table`."""
        return self.java.spark.Spark3Util.loadIcebergTable(self.session._jsparkSession, table)

    def get_snapshot_id(self, table=TABLE):
        return self.load_table(table).currentSnapshot().snapshotId()
