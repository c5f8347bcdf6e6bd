"""Asset metadata, with the meaning that dagster-iceberg gives it."""

from datetime import date

import dagster as dg
import pyarrow as pa
import pytest
from dagster_iceberg._utils.io import UpsertOptions, WriteMode
from dagster_iceberg.config import IcebergCatalogConfig
from dagster_iceberg.io_manager.arrow import PyArrowIcebergIOManager

from tests.support.dagster import get_rejection_message, materialize_assets
from tests.support.rows import read_column, read_rows

DAILY = dg.DailyPartitionsDefinition("2024-01-01")
UPSERT = {"write_mode": "upsert", "upsert_options": {"join_cols": ["id"]}}


def table(columns, metadata=None, at_run_time=None, **options):
    @dg.asset(metadata=metadata, retry_policy=dg.RetryPolicy(), **options)
    def t():
        return dg.Output(pa.table(columns), metadata=at_run_time)

    return t


@pytest.mark.parametrize(
    ("metadata", "at_run_time", "expected"),
    [
        (None, None, ["new", "new"]),
        ({"write_mode": "append"}, None, ["new", "new", "old", "old"]),
        ({"write_mode": WriteMode.append}, None, ["new", "new", "old", "old"]),
        ({"write_mode": dg.MetadataValue.text("Append")}, None, ["new", "new", "old", "old"]),
        (None, {"write_mode": "append"}, ["new", "new", "old", "old"]),
        ({"write_mode": "append"}, {"write_mode": "overwrite"}, ["new", "new"]),
        (UPSERT, None, ["new", "new", "old"]),
        (None, UPSERT, ["new", "new", "old"]),
        (UPSERT, {"upsert_options": {"when_matched_update_all": False}}, ["new", "old", "old"]),
        (UPSERT, {"upsert_options": {"when_not_matched_insert_all": False}}, ["new", "old"]),
        (UPSERT | {"upsert_options": UpsertOptions(join_cols=["id"])}, None, ["new", "new", "old"]),
        ({"mode": "fast", "owner": "data", "schema": dg.TableSchema([])}, None, ["new", "new"]),
    ],
)
def test_the_outputs_metadata_comes_before_the_definitions(lake, metadata, at_run_time, expected):
    materialize_assets(table({"id": [1, 2], "v": ["old", "old"]}))
    materialize_assets(table({"id": [2, 3], "v": ["new", "new"]}, metadata, at_run_time))
    assert read_column(lake, "lake.t") == expected


@pytest.mark.parametrize(
    ("metadata", "at_run_time", "hint"),
    [
        ({"write_mode": "apend"}, None, 'Did you mean "append"'),
        (None, {"write_mode": "apend"}, 'Did you mean "append"'),
        ({"mode": "append"}, None, 'Did you mean "write_mode"'),
        (None, {"mode": "append"}, 'Did you mean "write_mode"'),
        ({"writeMode": "append"}, None, 'Did you mean "write_mode"'),
        ({"write_mod": "append"}, None, 'Did you mean "write_mode"'),
        ({"schema_update_mode": "updat"}, None, 'Did you mean "update"'),
        ({"schema-update-mode": "update"}, None, 'Did you mean "schema_update_mode"'),
        ({"write_mode": "upsert"}, None, "join_cols"),
        (UPSERT | {"upsert_options": {"join_col": ["id"]}}, None, 'Did you mean "join_cols"'),
        (UPSERT | {"upsert_options": ["id"]}, None, "upsert_options=['id']"),
    ],
)
def test_a_misspelt_option_is_refused_rather_than_overwriting(lake, metadata, at_run_time, hint):
    materialize_assets(table({"id": [1]}))
    assert hint in get_rejection_message(table({"id": [2]}, metadata, at_run_time))
    assert read_column(lake, "lake.t", "id") == [1]


def test_a_new_column_needs_schema_update_mode(lake):
    materialize_assets(table({"v": [1]}))
    assert "schema_update_mode" in get_rejection_message(table({"v": [2], "w": [3]}))
    materialize_assets(table({"v": [2], "w": [3]}, {"schema_update_mode": "update"}))
    assert read_rows(lake, "lake.t") == [{"v": 2, "w": 3}]


def test_table_properties_are_set_and_others_stay(lake):
    materialize_assets(table({"v": [1]}, {"table_properties": {"comment": "kept"}}))
    materialize_assets(
        table({"v": [1]}, {"table_properties": {"write.parquet.compression-codec": "gzip"}})
    )
    properties = lake.catalog.load_table("lake.t").properties
    assert (properties["comment"], properties["write.parquet.compression-codec"]) == (
        "kept",
        "gzip",
    )


def test_the_partition_spec_changes_only_when_asked(lake):
    def build_daily_asset(**metadata):
        columns = {"d": [date(2024, 1, 1)], "v": ["new"]}
        return table(columns, {"partition_expr": "d", **metadata}, partitions_def=DAILY)

    def spec():
        return [str(field.transform) for field in lake.catalog.load_table("lake.t").spec().fields]

    materialize_assets(table({"d": [date(2024, 1, 1), date(2024, 1, 2)], "v": ["old", "old"]}))
    assert "day(d)" in get_rejection_message(
        build_daily_asset(partition_spec_update_mode="error"), key="2024-01-01"
    )
    materialize_assets(build_daily_asset(), key="2024-01-01")
    assert spec() == []
    materialize_assets(build_daily_asset(partition_spec_update_mode="update"), key="2024-01-01")
    assert spec() == ["day"]
    assert read_column(lake, "lake.t") == ["new", "old"]


@pytest.mark.filterwarnings("ignore")
def test_assets_and_tables_move_over_from_dagster_iceberg_unchanged(lake):
    def assets(value):
        @dg.asset(partitions_def=DAILY, metadata={"partition_expr": "d"})
        def days(context: dg.AssetExecutionContext) -> pa.Table:
            return pa.table({"d": [date.fromisoformat(context.partition_key)], "v": [value]})

        @dg.asset(partitions_def=DAILY, metadata={"partition_expr": "d"})
        def copy(days: pa.Table) -> pa.Table:
            return days

        return days, copy

    lake.catalog.create_namespace("lake")
    config = IcebergCatalogConfig(properties={"type": "sql", **lake.catalog.properties})
    before = {"io_manager": PyArrowIcebergIOManager(name="orca", config=config, namespace="lake")}
    for key in ("2024-01-01", "2024-01-02"):
        materialize_assets(*assets("old"), key=key, using=before)
    materialize_assets(*assets("old"), key="2024-01-01", only=["copy"])
    materialize_assets(*assets("new"), key="2024-01-02")
    assert read_column(lake, "lake.days") == read_column(lake, "lake.copy") == ["new", "old"]


@pytest.mark.parametrize(
    ("metadata", "at_run_time", "expected_name"),
    [
        ({"table": "other"}, None, "other"),
        ({"partition_expr": "id"}, None, "partitions_def"),
        ({"partition_expr": "id", "write_mode": "append"}, None, "partitions_def"),
        (None, {"partition_expr": "id"}, "partition_expr"),
        ({"upsert_options": {"join_cols": ["id"]}}, None, "write_mode"),
        ({"write_mode": "upsert", "sequence_by": "id"}, None, "upsert_options"),
        ({"orca/checkpoint": 1}, None, "orca/checkpoint"),
        ({"sample_rows": "all"}, None, "sample_rows"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(lake, metadata, at_run_time, expected_name):
    materialize_assets(table({"id": [1]}, {"table": "t"}))
    assert expected_name in get_rejection_message(table({"id": [2]}, metadata, at_run_time))
    assert read_column(lake, "lake.t", "id") == [1]


def test_table_options_may_be_set_at_run_time(lake):
    materialize_assets(table({"v": [1]}))
    materialize_assets(table({"v": [2], "w": [3]}, None, {"schema_update_mode": "update"}))
    assert read_rows(lake, "lake.t") == [{"v": 2, "w": 3}]


@pytest.mark.parametrize(
    ("metadata", "expected_name"),
    [
        ({"column": ["v"]}, '"columns"'),
        ({"incremntal": True}, '"incremental"'),
        ({"partition_expr": "v"}, "partitions_def"),
    ],
)
def test_an_inputs_option_that_cannot_be_honoured_is_refused(metadata, expected_name):
    @dg.asset(ins={"t": dg.AssetIn(metadata=metadata)})
    def copy(t):
        return t

    assert expected_name in get_rejection_message(table({"v": [1]}), copy)
