from datetime import UTC, date, datetime, timedelta

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from orca_core import tables
from orca_dagster import OrcaResource
from tests.support.dagster import (
    get_materialization_metadata,
    get_rejection_message,
    materialize_assets,
)
from tests.support.rows import get_snapshots, read_column, read_rows

BERLIN = "Europe/Berlin"
DAILY = dg.DailyPartitionsDefinition("2024-01-01", "2024-03-01")
REGIONS = dg.StaticPartitionsDefinition(["eu", "us"])
GRID = dg.MultiPartitionsDefinition({"region": REGIONS, "day": DAILY})


def build_partitioned_asset(definition, make, name="part", expr="k", **metadata):
    @dg.asset(
        name=name,
        partitions_def=definition,
        metadata={"partition_expr": expr, **metadata},
        retry_policy=dg.RetryPolicy(),
    )
    def asset(context: dg.AssetExecutionContext):
        return make(context)

    return asset


def by_key(value):
    return lambda context: pa.table(
        {"k": list(context.partition_keys), "v": [value] * len(context.partition_keys)}
    )


def every_quarter_hour(context):
    start, end = (bound.astimezone(UTC) for bound in context.partition_time_window)
    step = timedelta(minutes=15)
    return pa.table({"k": [start + step * count for count in range((end - start) // step)]})


@pytest.mark.parametrize(
    ("definition", "keys"),
    [
        (DAILY, ["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04"]),
        (dg.StaticPartitionsDefinition(["O'Hare", "a,b", "c|d", "e/f"]), None),
    ],
)
def test_a_range_is_replaced_in_one_snapshot(lake, definition, keys):
    keys = keys or definition.get_partition_keys()
    materialize_assets(build_partitioned_asset(definition, by_key("old")), keys=(keys[0], keys[3]))
    materialize_assets(build_partitioned_asset(definition, by_key("new")), keys=(keys[0], keys[2]))
    assert len(get_snapshots(lake, "lake.part")) == 2
    assert read_rows(lake, "lake.part") == sorted(
        ({"k": key, "v": "old" if key == keys[3] else "new"} for key in keys), key=repr
    )


def test_two_dimensions_are_written_and_read_by_their_own_columns(lake):
    def build_grid_rows(value):
        return lambda context: pl.DataFrame(
            {"d": date.fromisoformat(key.keys_by_dimension["day"]), "v": value}
            | {"r": key.keys_by_dimension["region"]}
            for key in context.partition_keys
        )

    def build_grid_asset(value):
        return build_partitioned_asset(
            GRID, build_grid_rows(value), expr={"region": "r", "day": "d"}
        )

    @dg.asset(partitions_def=DAILY, metadata={"partition_expr": "d"})
    def of_day(part):
        return part

    materialize_assets(build_grid_asset(1), keys=("2024-01-01|eu", "2024-01-03|us"))
    materialize_assets(
        build_grid_asset(2), key=dg.MultiPartitionKey({"day": "2024-01-02", "region": "us"})
    )
    materialize_assets(build_grid_asset(2), of_day, only=["of_day"], key="2024-01-02")
    assert read_column(lake, "lake.part") == [1, 1, 1, 1, 1, 2]
    assert [(row["r"], row["v"]) for row in read_rows(lake, "lake.of_day")] == [
        ("eu", 1),
        ("us", 2),
    ]
    lacking = build_partitioned_asset(GRID, build_grid_rows(3), expr="d")
    assert "'region': '<column>'" in get_rejection_message(lacking, key="2024-01-01|eu")


@pytest.mark.parametrize(
    ("definition", "first", "count"),
    [
        (dg.DailyPartitionsDefinition("2024-03-01", timezone=BERLIN), "2024-03-30", 3),
        (dg.DailyPartitionsDefinition("2024-10-01", timezone=BERLIN), "2024-10-26", 3),
        (dg.HourlyPartitionsDefinition("2024-10-27-00:00", timezone=BERLIN), "2024-10-27-01:00", 4),
        (dg.DailyPartitionsDefinition("2024-01-01", hour_offset=7), "2024-01-01", 2),
        (dg.WeeklyPartitionsDefinition("2024-01-07", timezone=BERLIN), "2024-01-07", 2),
        (dg.MonthlyPartitionsDefinition("2024-01-01", timezone=BERLIN), "2024-02-01", 2),
        (
            dg.TimeWindowPartitionsDefinition("2023", fmt="%Y", cron_schedule="0 0 1 1 *"),
            "2023",
            2,
        ),
        (
            dg.TimeWindowPartitionsDefinition(
                "2024-01-01 00:00", "%Y-%m-%d %H:%M", cron_schedule="*/15 * * * *"
            ),
            "2024-01-01 00:30",
            3,
        ),
    ],
)
def test_every_row_of_any_schedule_lands_once(lake, definition, first, count):
    keys = [first]
    while len(keys) < count:
        keys.append(definition.get_next_partition_key(keys[-1]))
    asset = build_partitioned_asset(definition, every_quarter_hour)
    materialize_assets(asset, keys=(keys[0], keys[-1]))
    whole = read_column(lake, "lake.part", "k")
    for key in keys[:2]:
        materialize_assets(asset, key=key)
    assert read_column(lake, "lake.part", "k") == whole
    start = definition.time_window_for_partition_key(keys[0]).start
    end = definition.time_window_for_partition_key(keys[-1]).end
    assert len(set(whole)) == len(whole) == (end.timestamp() - start.timestamp()) / 900


def test_a_naive_timestamp_needs_its_zone_named(lake):
    days = dg.DailyPartitionsDefinition("2024-01-01", timezone=BERLIN)

    def build_late_rows(_):
        return pa.table({"k": [datetime(2024, 1, 1, 23, 30)]})

    assert "column_timezone" in get_rejection_message(
        build_partitioned_asset(days, build_late_rows), key="2024-01-01"
    )
    assert "outside" in get_rejection_message(
        build_partitioned_asset(days, build_late_rows, column_timezone="UTC"), key="2024-01-01"
    )
    materialize_assets(
        build_partitioned_asset(days, build_late_rows, column_timezone=BERLIN), key="2024-01-01"
    )
    assert len(read_rows(lake, "lake.part")) == 1


def test_rows_outside_the_partition_are_refused_without_a_retry(lake):
    stray = build_partitioned_asset(DAILY, lambda _: pa.table({"k": [date(2024, 1, 1), None]}))
    assert "1 of 2 rows" in get_rejection_message(stray, key="2024-01-01")


def test_a_partitioned_asset_needs_its_partition_expr(lake):
    @dg.asset(partitions_def=DAILY)
    def unsaid():
        return pa.table({"v": [1]})

    assert "no partition_expr" in get_rejection_message(unsaid, key="2024-01-01")


def test_an_empty_output_empties_its_partition(lake):
    materialize_assets(build_partitioned_asset(REGIONS, by_key(1)), keys=("eu", "us"))
    result = materialize_assets(
        build_partitioned_asset(REGIONS, lambda _: pd.DataFrame()), key="eu"
    )
    assert read_rows(lake, "lake.part") == [{"k": "us", "v": 1}]
    assert get_materialization_metadata(result, "part")["dagster/partition_row_count"] == 0


def test_two_keys_for_the_same_integer_are_refused(lake):
    def as_integer(context):
        return pa.table({"k": [int(context.partition_key)]})

    twins = dg.StaticPartitionsDefinition(["007", "7", "8"])
    materialize_assets(build_partitioned_asset(twins, as_integer), key="8")
    assert "mean the same rows" in get_rejection_message(
        build_partitioned_asset(twins, as_integer), key="7"
    )


def test_dynamic_partitions_are_written_and_read(lake):
    shops, instance = dg.DynamicPartitionsDefinition(name="shops"), dg.DagsterInstance.ephemeral()
    instance.add_dynamic_partitions("shops", ["1", "2", "3"])
    part = build_partitioned_asset(
        shops, lambda context: pa.table({"k": map(int, context.partition_keys)})
    )

    @dg.asset
    def everything(part):
        return part

    materialize_assets(part, keys=("1", "3"), instance=instance)
    instance.delete_dynamic_partition("shops", "2")
    materialize_assets(part, everything, only=["everything"], instance=instance)
    assert read_column(lake, "lake.everything", "k") == [1, 3]


def test_an_asset_reads_its_own_previous_day(lake):
    yesterday = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)

    @dg.asset(
        partitions_def=DAILY,
        metadata={"partition_expr": "k"},
        ins={"running": dg.AssetIn(partition_mapping=yesterday)},
    )
    def running(context: dg.AssetExecutionContext, running: pl.DataFrame):
        before = running["v"].sum() if running.height else 0
        return pl.DataFrame({"k": [context.partition_key], "v": [before + 1]})

    for key in ["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-01", "2024-01-03"]:
        materialize_assets(running, key=key)
    assert read_column(lake, "lake.running") == [1, 2, 3]


@pytest.mark.parametrize(
    ("mapping", "days"),
    [
        (None, 29),
        (dg.AllPartitionMapping(), 60),
        (dg.LastPartitionMapping(), 1),
        (dg.SpecificPartitionsPartitionMapping(["2024-01-02", "2024-02-20"]), 2),
        (dg.SpecificPartitionsPartitionMapping([]), 0),
    ],
)
def test_an_input_is_exactly_the_mapped_partitions(lake, mapping, days):
    part = build_partitioned_asset(DAILY, by_key(1))

    @dg.asset(
        partitions_def=dg.MonthlyPartitionsDefinition("2024-01-01", "2024-03-01"),
        metadata={"partition_expr": "k"},
        ins={"part": dg.AssetIn(partition_mapping=mapping, metadata={"columns": ["v"]})},
    )
    def month(context: dg.AssetExecutionContext, part):
        assert part.column_names == ["v"]
        return pa.table({"k": [context.partition_key], "v": [part.num_rows]})

    with lake.run("fill") as fill, fill.step("fill", writes=["lake.part"]) as ctx:
        keys = DAILY.get_partition_keys()
        tables.append(ctx, "lake.part", pa.table({"k": keys, "v": [1] * 60}))
    materialize_assets(part, month, only=["month"], key="2024-02-01")
    assert read_column(lake, "lake.month") == [days]


def test_an_input_may_name_the_column_of_an_unpartitioned_source(lake):
    @dg.asset
    def source():
        return pa.table({"day": [date(2024, 1, 1), date(2024, 1, 2)]})

    @dg.asset(
        partitions_def=DAILY,
        metadata={"partition_expr": "day"},
        ins={"source": dg.AssetIn(metadata={"partition_expr": "day"})},
    )
    def of_day(source):
        return source

    materialize_assets(source, of_day, key="2024-01-02")
    assert read_column(lake, "lake.of_day", "day") == [date(2024, 1, 2)]


def test_the_resource_takes_keys_as_the_assets_time_windows(lake):
    days = dg.DailyPartitionsDefinition("2024-01-01", timezone=BERLIN)
    part = build_partitioned_asset(days, every_quarter_hour)

    @dg.asset(partitions_def=days, metadata={"partition_expr": "k"}, deps=[part])
    def copy(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        ctx = orca.ctx(context)
        tables.replace(ctx, "lake.copy", tables.read(ctx, "lake.part", partition_by="k"))

    for key in ["2024-01-01", "2024-01-02", "2024-01-01"]:
        materialize_assets(part, copy, key=key)
    assert read_rows(lake, "lake.copy") == read_rows(lake, "lake.part")
    assert len(read_rows(lake, "lake.copy")) == 192


def test_a_partitioned_graph_asset_passes_each_partition_between_its_ops(lake):
    @dg.op
    def first(context: dg.OpExecutionContext):
        return by_key(1)(context)

    @dg.op
    def second(frame):
        return frame

    @dg.graph_asset(partitions_def=REGIONS, metadata={"partition_expr": "k"})
    def graph():
        return second(first())

    materialize_assets(graph, keys=("eu", "us"))
    materialize_assets(graph, key="eu")
    assert read_rows(lake, "lake.graph") == [{"k": "eu", "v": 1}, {"k": "us", "v": 1}]
