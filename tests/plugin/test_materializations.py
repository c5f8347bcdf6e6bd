"""A materialization describes its own rows, and nothing else."""

from datetime import date

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.testing import crash_after_commit
from orca_dagster import OrcaResource
from tests.support.dagster import (
    get_materialization,
    get_materialization_metadata,
    materialize_assets,
)
from tests.support.rows import read_column

DAILY = dg.DailyPartitionsDefinition("2024-01-01")
KEYS = ["2024-01-01", "2024-01-02", "2024-01-03"]


def build_days(*day_numbers, **metadata):
    @dg.asset(partitions_def=DAILY, metadata={"partition_expr": "d", **metadata})
    def days():
        return pa.table({"d": [date(2024, 1, number) for number in day_numbers]})

    return days


def get_partition_metadata(result, name):
    events = [event.materialization for event in result.get_asset_materialization_events()]
    entries = {event.partition: event.metadata.get(name) for event in events}
    return [entries[key] and entries[key].value for key in KEYS]


@pytest.mark.parametrize("is_table_partitioned", [True, False])
@pytest.mark.parametrize(
    ("write_mode", "expected"), [("overwrite", [2, 0, 1]), ("append", [3, 0, 1])]
)
def test_each_partition_of_a_range_shows_its_own_rows(
    lake, is_table_partitioned, write_mode, expected
):
    if not is_table_partitioned:
        lake.catalog.create_namespace("lake")
        lake.catalog.create_table("lake.days", pa.schema({"d": pa.date32()}))
    materialize_assets(build_days(1), key=KEYS[0])
    result = materialize_assets(build_days(1, 3, 1, write_mode=write_mode), keys=KEYS[::2])
    assert get_partition_metadata(result, "orca/rows_written") == [2, 0, 1]
    assert get_partition_metadata(result, "dagster/partition_row_count") == expected


def test_a_recognised_commit_has_written_no_rows():
    @dg.asset(retry_policy=dg.RetryPolicy(), metadata={"write_mode": "append"})
    def events():
        return pa.table({"v": [1, 2, 3]})

    with crash_after_commit():
        metadata = get_materialization_metadata(materialize_assets(events), "events")
    assert (metadata["orca/rows_written"], metadata["dagster/row_count"]) == (0, 3)


def test_a_write_that_is_skipped_for_a_later_run_shows_that_runs_provenance(lake):
    instance, results = dg.DagsterInstance.ephemeral(), []

    @dg.asset
    def source(context: dg.AssetExecutionContext):
        return pa.table({"v": [context.run.tags["name"]]})

    @dg.asset
    def copy(context: dg.AssetExecutionContext, source):
        if context.run.tags["name"] == "earlier":
            results.append(run_assets("later"))
        return source

    def run_assets(name):
        return materialize_assets(source, copy, instance=instance, tags={"name": name})

    skipped = get_materialization(run_assets("earlier"), "copy")
    assert read_column(lake, "lake.copy") == ["later"]
    assert "orca/made_from" not in skipped.metadata
    stored = instance.get_latest_materialization_event(copy.key).asset_materialization
    assert stored.tags == skipped.tags == get_materialization(results[0], "copy").tags


def test_sample_rows_are_shown_only_on_request():
    assert get_partition_metadata(
        materialize_assets(build_days(1, 1, 1, 3), keys=KEYS[::2]), "orca/sample"
    ) == [None] * len(KEYS)
    result = materialize_assets(build_days(1, 1, 1, 3, sample_rows=2), keys=KEYS[::2])
    samples = get_partition_metadata(result, "orca/sample")
    assert [sample and [record.data["d"] for record in sample.records] for sample in samples] == [
        [KEYS[0]] * 2,
        None,
        [KEYS[2]],
    ]


@pytest.mark.parametrize("source", ["definition", "output", "resource"])
def test_column_descriptions_are_kept(lake, source):
    column = dg.TableColumn("v", "int", "In euros", tags={"pii": "no"})
    metadata = {"dagster/column_schema": dg.TableSchema([column])}

    @dg.asset(metadata={} if source == "output" else metadata)
    def amounts(context: dg.AssetExecutionContext, orca: OrcaResource):
        rows = pa.table({"v": [1], "w": ["a"]})
        if source == "resource":
            tables.replace(orca.ctx(context), "lake.amounts", rows)
            return dg.MaterializeResult()
        return dg.Output(rows, metadata=metadata if source == "output" else {})

    schema = get_materialization_metadata(materialize_assets(amounts), "amounts")
    assert [
        (column.name, column.type, column.description, column.tags)
        for column in schema["dagster/column_schema"].columns
    ] == [("v", "long", "In euros", {"pii": "no"}), ("w", "string", None, {})]
    fields = lake.catalog.load_table("lake.amounts").schema().fields
    assert [field.doc for field in fields] == ["In euros", None]


def test_each_partition_of_a_range_shows_its_own_inputs():
    @dg.asset(partitions_def=DAILY, metadata={"partition_expr": "d"})
    def copy(days):
        return days

    run_ids = [materialize_assets(build_days(int(key[-1])), key=key).run_id for key in KEYS]
    result = materialize_assets(build_days(), copy, only=["copy"], keys=KEYS[::2])
    inputs = get_partition_metadata(result, "orca/made_from")
    assert [[run_id for run_id in run_ids if run_id in text] for text in inputs] == [
        [run_id] for run_id in run_ids
    ]
