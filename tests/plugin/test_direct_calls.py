"""An asset that a unit test calls directly writes what it would in a run."""

from datetime import date

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import InvalidOption, InvalidPartition, RowsOutsidePartition
from orca_dagster import OrcaResource
from tests.support.dagster import materialize_assets
from tests.support.rows import read_column

DAILY = dg.DailyPartitionsDefinition("2024-01-01")
FIRST, SECOND = "2024-01-01", "2024-01-02"


def build_days(write, value, **metadata):
    @dg.asset(partitions_def=DAILY, metadata={"partition_expr": "d", **metadata})
    def days(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        for key in context.partition_keys:
            rows = pa.table({"d": [date.fromisoformat(key)], "v": [value]})
            write(orca.ctx(context), "lake.days", rows)

    return days


def call_directly(asset, first, last=None):
    key_range = dg.PartitionKeyRange(first, last) if last else None
    context = dg.build_asset_context(
        partition_key=None if last else first, partition_key_range=key_range
    )
    asset(context, OrcaResource())


def run_asset(asset, first, last=None):
    materialize_assets(asset, keys=(first, last or first))


@pytest.mark.parametrize("execute", [call_directly, run_asset])
@pytest.mark.parametrize(
    ("write", "metadata", "expected"),
    [
        (tables.append, {"write_mode": "overwrite"}, [1, 2]),
        (tables.append, {"write_mode": "append"}, [1, 1, 2]),
        (tables.replace, {}, [1, 2]),
    ],
)
def test_a_call_and_a_run_write_the_same_rows(lake, execute, write, metadata, expected):
    execute(build_days(write, 1, **metadata), FIRST, SECOND)
    execute(build_days(write, 2, **metadata), SECOND)
    assert read_column(lake, "lake.days") == expected


def test_a_call_is_refused_where_a_run_is(lake):
    def write_first_day(ctx, dataset, rows):
        tables.replace(ctx, dataset, pa.table({"d": [date(2024, 1, 1)]}))

    with pytest.raises(InvalidOption, match="write_mode"):
        call_directly(build_days(tables.append, 1), FIRST)
    with pytest.raises(RowsOutsidePartition):
        call_directly(build_days(write_first_day, 1), SECOND)
    assert not lake.catalog.table_exists("lake.days")


def test_a_partitioned_asset_needs_a_partition_key():
    @dg.asset(partitions_def=DAILY, metadata={"partition_expr": "d"})
    def days(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        tables.replace(orca.ctx(context), "lake.days", pa.table({"d": [date(2024, 1, 1)]}))

    with pytest.raises(InvalidPartition, match="partition_key"):
        days(dg.build_asset_context(), OrcaResource())


@pytest.mark.parametrize("is_direct", [True, False])
def test_an_asset_reads_its_own_table_before_it_exists(lake, is_direct):
    @dg.asset(metadata={"write_mode": "append"})
    def counter(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        ctx = orca.ctx(context)
        existing = tables.scan(ctx, "lake.counter", columns=["v"], where="v >= 0").to_pandas()
        tables.append(ctx, "lake.counter", pa.table({"v": [len(existing["v"])]}))

    context = dg.build_asset_context()
    for _ in range(2):
        counter(context, OrcaResource()) if is_direct else materialize_assets(counter)
    assert read_column(lake, "lake.counter") == [0, 1]


def test_an_asset_takes_its_previous_partition_before_its_table_exists(lake):
    previous_day = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)

    @dg.asset(
        partitions_def=DAILY,
        metadata={"partition_expr": "d"},
        ins={"total": dg.AssetIn(partition_mapping=previous_day, metadata={"columns": ["v"]})},
    )
    def total(context: dg.AssetExecutionContext, total: pa.Table):
        day = date.fromisoformat(context.partition_key)
        return pa.table({"d": [day], "v": [1 + sum(total["v"].to_pylist())]})

    for key in (SECOND, "2024-01-03"):
        materialize_assets(total, key=key)
    assert read_column(lake, "lake.total") == [1, 2]
