"""A multi-asset's outputs are one transaction."""

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import CheckFailed
from orca_dagster import OrcaResource
from tests.plugin.checks.event_log import (
    get_check_results,
    get_latest_record,
    get_materializations,
    get_materialized_names,
)
from tests.support.dagster import create_resources, get_materialization, materialize_assets
from tests.support.rows import get_snapshots, read_column

NAMES = ["orders", "items"]
ROWS = pa.table({"v": [1]})
DAYS = dg.StaticPartitionsDefinition(["mon", "tue"])


def define_pair(writer, after_first=lambda: None, **options):
    """`items` depends on `orders`."""

    def with_io_manager():
        yield dg.Output(ROWS, "orders")
        after_first()
        yield dg.Output(ROWS, "items")

    def with_resource(context, orca: OrcaResource):
        tables.replace(ctx := orca.ctx(context), "lake.orders", ROWS)
        yield dg.MaterializeResult(asset_key="orders")
        after_first()
        tables.replace(ctx, "lake.items", tables.read(ctx, "lake.orders"))
        yield dg.MaterializeResult(asset_key="items")

    if writer == "resource":
        specs = [dg.AssetSpec("orders"), dg.AssetSpec("items", deps=["orders"])]
        return dg.multi_asset(specs=specs, **options)(with_resource)
    outs = {name: dg.AssetOut() for name in NAMES}
    deps = {"orders": set(), "items": {dg.AssetKey("orders")}}
    return dg.multi_asset(outs=outs, internal_asset_deps=deps, **options)(with_io_manager)


def raise_error():
    raise RuntimeError


def list_tables(lake):
    return [name for name in NAMES if lake.catalog.table_exists(f"lake.{name}")]


@pytest.mark.parametrize("writer", ["io", "resource"])
@pytest.mark.parametrize(("can_subset", "expected"), [(False, []), (True, ["orders"])])
def test_a_failure_halfway_commits_nothing_unless_it_can_subset(
    lake, instance, writer, can_subset, expected
):
    pair = define_pair(writer, raise_error, can_subset=can_subset)
    result = materialize_assets(pair, instance=instance, raise_on_error=False)
    assert list_tables(lake) == get_materialized_names(instance, result.run_id) == expected


@pytest.mark.parametrize("writer", ["io", "resource"])
def test_deferred_materializations_name_their_commits_and_their_parents(lake, instance, writer):
    materialize_assets(dg.asset(name="orders")(lambda: pa.table({"v": [0]})), instance=instance)
    result = materialize_assets(define_pair(writer), instance=instance)
    assert get_materialized_names(instance, result.run_id) == NAMES
    records = {name: get_latest_record(instance, name) for name in NAMES}
    versions = {name: str(get_snapshots(lake, f"lake.{name}")[-1].snapshot_id) for name in NAMES}
    for name, record in records.items():
        assert record.asset_materialization.tags["dagster/data_version"] == versions[name]
        assert record.asset_materialization.metadata["orca/snapshot"].value == versions[name]
        assert record.asset_materialization == get_materialization(result, name)
    tags = records["items"].asset_materialization.tags
    assert tags["dagster/input_data_version/orders"] == versions["orders"]
    assert tags["dagster/input_event_pointer/orders"] == str(records["orders"].storage_id)
    assert [entry for entry in instance.all_logs(result.run_id) if entry.level >= 30] == []


def test_a_data_version_and_metadata_from_the_code_are_kept(instance):
    @dg.multi_asset(outs={name: dg.AssetOut() for name in NAMES})
    def pair():
        yield dg.Output(ROWS, "orders", {"owner": "sales"}, dg.DataVersion("v7"), tags={"a": "b"})
        yield dg.Output(ROWS, "items")

    materialize_assets(pair, instance=instance)
    event = get_latest_record(instance, "orders").asset_materialization
    assert (event.tags["dagster/data_version"], event.tags["a"]) == ("v7", "b")
    assert (event.metadata["owner"].value, event.metadata["orca/commit"].value) == ("sales", "made")


@pytest.mark.parametrize("should_fail", [False, True])
def test_outputs_of_another_io_manager_wait_only_for_their_parents(lake, instance, should_fail):
    outs = {name: dg.AssetOut(io_manager_key="memory") for name in ("independent", "derived")}
    deps = {"orders": set(), "independent": set(), "derived": {dg.AssetKey("orders")}}

    @dg.multi_asset(outs={"orders": dg.AssetOut(), **outs}, internal_asset_deps=deps)
    def mixed():
        yield dg.Output(ROWS, "orders")
        yield dg.Output("text", "independent")
        yield dg.Output("text", "derived")

    @dg.asset_check(asset="orders", blocking=True, additional_ins={"derived": dg.AssetIn()})
    def is_valid(orders, derived):
        return dg.AssetCheckResult(passed=derived == "text" and not should_fail)

    resources = create_resources() | {"memory": dg.InMemoryIOManager()}
    result = materialize_assets(
        mixed, is_valid, using=resources, instance=instance, raise_on_error=False
    )
    names = get_materialized_names(instance, result.run_id)
    if should_fail:
        assert (names, list_tables(lake)) == (["independent"], [])
        return
    assert names == ["independent", "orders", "derived"]
    tags = get_latest_record(instance, "derived").asset_materialization.tags
    (snapshot,) = get_snapshots(lake, "lake.orders")
    assert tags["dagster/input_data_version/orders"] == str(snapshot.snapshot_id)
    assert "dagster/data_version_is_user_provided" not in tags


def test_an_omitted_optional_output_skips_its_checks_and_the_rest_commits(lake, instance):
    @dg.multi_asset(outs={name: dg.AssetOut(is_required=False) for name in NAMES})
    def pair():
        yield dg.Output(ROWS, "orders")

    @dg.asset_check(asset="items", blocking=True)
    def is_valid(items):
        return dg.AssetCheckResult(passed=False)

    result = materialize_assets(pair, is_valid, instance=instance)
    assert list_tables(lake) == get_materialized_names(instance, result.run_id) == ["orders"]


@pytest.mark.parametrize("can_subset", [False, True])
def test_a_check_across_outputs_sees_both_and_rejects_both(lake, instance, can_subset):
    @dg.asset_check(asset="orders", blocking=True, additional_ins={"items": dg.AssetIn()})
    def has_more_items(orders, items):
        return dg.AssetCheckResult(passed=len(items) > len(orders))

    @dg.multi_asset(outs={name: dg.AssetOut() for name in NAMES}, can_subset=can_subset)
    def pair():
        yield dg.Output(ROWS, "orders")
        yield dg.Output(ROWS, "items")

    with pytest.raises(CheckFailed, match=r"lake\.items, lake\.orders"):
        materialize_assets(pair, has_more_items, instance=instance)
    (run,) = instance.get_runs()
    assert list_tables(lake) == get_materialized_names(instance, run.run_id) == []
    assert get_check_results(instance, run.run_id) == [("has_more_items", False)]


@pytest.mark.parametrize(("can_subset", "expected"), [(False, []), (True, ["orders"])])
def test_a_failed_inline_result_rejects_its_transaction(lake, instance, can_subset, expected):
    specs = [dg.AssetCheckSpec("is_valid", asset=name, blocking=True) for name in NAMES]

    @dg.multi_asset(
        outs={name: dg.AssetOut() for name in NAMES}, check_specs=specs, can_subset=can_subset
    )
    def pair():
        for name in NAMES:
            yield dg.Output(ROWS, name)
            yield dg.AssetCheckResult(passed=name == "orders", asset_key=name)

    with pytest.raises(CheckFailed, match="items:is_valid"):
        materialize_assets(pair, instance=instance)
    (run,) = instance.get_runs()
    assert list_tables(lake) == get_materialized_names(instance, run.run_id) == expected
    passed = [("is_valid", True)] * len(expected)
    assert get_check_results(instance, run.run_id) == [*passed, ("is_valid", False)]


def test_a_range_has_a_materialization_for_each_partition_of_each_output(
    lake, instance, monkeypatch
):
    monkeypatch.setenv("DAGSTER_EVENT_BATCH_SIZE", "100")
    outs = {name: dg.AssetOut(metadata={"partition_expr": "v"}) for name in NAMES}

    @dg.multi_asset(outs=outs, partitions_def=DAYS)
    def pair(context):
        return (pa.table({"v": context.partition_keys}),) * 2

    result = materialize_assets(pair, keys=["mon", "tue"], instance=instance)
    events = get_materializations(instance, result.run_id)
    assert sorted(
        (event.asset_key.path[0], event.partition, event.tags["dagster/data_version"])
        for event in events
    ) == sorted(
        (name, day, str(get_snapshots(lake, f"lake.{name}")[0].snapshot_id))
        for name in NAMES
        for day in ("mon", "tue")
    )


def test_an_op_output_beside_a_checked_asset_reaches_the_next_op(lake, instance):
    @dg.op(out={"orders": dg.Out(), "remainder": dg.Out()})
    def split():
        yield dg.Output(pa.table({"v": [2]}), "remainder")
        yield dg.Output(ROWS, "orders")

    @dg.op
    def copy(remainder):
        return remainder

    @dg.graph_multi_asset(outs={name: dg.AssetOut() for name in NAMES})
    def pair():
        orders, remainder = split()
        return {"orders": orders, "items": copy(remainder)}

    @dg.asset_check(asset="orders", blocking=True)
    def is_valid(orders):
        return dg.AssetCheckResult(passed=orders["v"].to_pylist() == [1])

    materialize_assets(pair, is_valid, instance=instance)
    assert [read_column(lake, f"lake.{name}") for name in NAMES] == [[1], [2]]


def test_a_failed_result_for_another_io_managers_output_rejects_the_tables(lake, instance):
    @dg.multi_asset(
        outs={"orders": dg.AssetOut(), "summary": dg.AssetOut(io_manager_key="memory")},
        check_specs=[dg.AssetCheckSpec("is_valid", asset="summary", blocking=True)],
    )
    def mixed():
        yield dg.Output(ROWS, "orders")
        yield dg.Output("text", "summary")
        yield dg.AssetCheckResult(passed=False)

    resources = create_resources() | {"memory": dg.InMemoryIOManager()}
    with pytest.raises(CheckFailed, match="summary:is_valid"):
        materialize_assets(mixed, using=resources, instance=instance)
    (run,) = instance.get_runs()
    assert (get_materialized_names(instance, run.run_id), list_tables(lake)) == (["summary"], [])
    assert get_check_results(instance, run.run_id) == [("is_valid", False)]
