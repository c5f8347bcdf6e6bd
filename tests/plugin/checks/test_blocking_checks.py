"""Rows that fail a blocking check are never visible."""

from contextlib import contextmanager

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orca_core import tables, testing
from orca_core.errors import CheckFailed, StateUnavailable
from orca_core.iceberg.file_io import get_local_path
from orca_core.lineage import queries as history
from orca_core.state.rejected_store import RejectedStore
from orca_dagster import OrcaResource, declare
from tests.plugin.checks.definitions import (
    SPEC,
    check_values,
    define_check,
    define_inline,
    define_orders,
)
from tests.plugin.checks.event_log import (
    get_check_results,
    get_error_text,
    get_evaluations,
    get_latest_metadata,
    get_latest_record,
    get_materializations,
    get_materialized_names,
)
from tests.support.dagster import (
    QUIET,
    create_resources,
    get_materialization_metadata,
    materialize_assets,
)
from tests.support.rows import get_snapshots, read_column

BEFORE, AFTER = "orca/checks_before_commit", "orca/checks_after_commit"
DAYS = dg.StaticPartitionsDefinition(["mon", "tue", "wed"])


@dg.asset
def report(orders):
    return orders


def read_rejected_values(lake, dataset, run_id):
    paths = RejectedStore(lake.state).find_paths(dataset, history.find_run(lake.state, run_id))
    return sorted(v for path in paths for v in pq.read_table(get_local_path(path))["v"].to_pylist())


def assert_only_valid_rows_commit(lake, instance, values, assets):
    def materialize_values(*new_values):
        values[:] = new_values
        return materialize_assets(*assets, report, instance=instance, raise_on_error=False)

    assert not materialize_values(1, -1).success
    assert not lake.catalog.table_exists("lake.orders")

    result = materialize_values(1, 2)
    assert result.success, get_error_text(instance, result.run_id)
    (snapshot,) = get_snapshots(lake, "lake.orders")
    record, metadata = (
        get_latest_record(instance, "orders"),
        get_latest_metadata(instance, "orders"),
    )
    assert (metadata[BEFORE], metadata["orca/commit"]) == ("is_positive", "made")
    assert AFTER not in metadata
    assert metadata["orca/snapshot"] == str(snapshot.snapshot_id)
    assert record.asset_materialization.tags["dagster/data_version"] == str(snapshot.snapshot_id)
    assert get_materialization_metadata(result, "orders") == metadata
    assert get_check_results(instance, result.run_id) == [("is_positive", True)]

    run_id = materialize_values(3, -4).run_id
    assert get_snapshots(lake, "lake.orders") == [snapshot]
    assert read_column(lake, "lake.orders") == read_column(lake, "lake.report") == [1, 2]
    assert get_materializations(instance, run_id) == []
    assert read_rejected_values(lake, "lake.orders", run_id) == [-4, 3]
    evaluation = get_evaluations(instance, run_id)[-1]
    assert (evaluation.passed, evaluation.metadata["rows"].value) == (False, 2)
    assert evaluation.target_materialization_data is None
    command = f"orca show lake.orders --rejected {history.find_run(lake.state, run_id)}"
    assert command in evaluation.metadata["orca/rejected"].value
    for expected in ("CheckFailed", "orders:is_positive", command):
        assert expected in get_error_text(instance, run_id)


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ("io", "input"),
        ("io", "resource"),
        ("resource", "resource"),
        ("two_writes", "input"),
        ("graph", "input"),
    ],
)
def test_a_separate_check_decides_whether_rows_commit(lake, instance, writer, reader):
    values = []
    assets = [define_orders(values, writer), define_check(reader)]
    assert_only_valid_rows_commit(lake, instance, values, assets)


@pytest.mark.parametrize("form", ["result_last", "result_first", "value", "resource", "graph"])
def test_an_inline_check_decides_whether_rows_commit(lake, instance, form):
    values = []
    assert_only_valid_rows_commit(lake, instance, values, [define_inline(values, form)])


def test_a_passed_inline_result_targets_the_new_materialization(instance):
    result = materialize_assets(define_inline([1], "result_last"), instance=instance)
    (evaluation,) = get_evaluations(instance, result.run_id)
    expected = get_latest_record(instance, "orders").storage_id
    assert evaluation.target_materialization_data.storage_id == expected


def test_a_step_that_stops_after_a_failed_result_keeps_the_rejected_rows(lake, instance):
    @dg.asset(check_specs=[SPEC, dg.AssetCheckSpec("other", asset="orders", blocking=True)])
    def orders():
        yield dg.Output(rows := pa.table({"v": [-1]}))
        yield check_values(rows, check_name="is_positive")
        raise ValueError

    run_id = materialize_assets(orders, instance=instance, raise_on_error=False).run_id
    assert not lake.catalog.table_exists("lake.orders")
    assert read_rejected_values(lake, "lake.orders", run_id) == [-1]
    assert get_check_results(instance, run_id) == [("is_positive", False)]
    assert "orca show lake.orders --rejected" in get_error_text(instance, run_id)


def test_a_rejection_raises_check_failed_and_is_not_retried(instance):
    orders = define_orders([-1], retry_policy=dg.RetryPolicy(max_retries=3))
    with pytest.raises(CheckFailed, match="orders:is_positive"):
        materialize_assets(orders, define_check(), instance=instance)
    (run,) = instance.get_runs()
    assert instance.all_logs(run.run_id, dg.DagsterEventType.STEP_UP_FOR_RETRY) == []


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_warning_does_not_block(lake, instance, is_inline):
    result = dg.AssetCheckResult(passed=False, severity=dg.AssetCheckSeverity.WARN)

    @dg.asset(check_specs=[SPEC] if is_inline else [])
    def orders():
        yield dg.Output(pa.table({"v": [-1]}))
        yield from [result] if is_inline else []

    @dg.asset_check(asset=orders, blocking=True)
    def is_positive(orders):
        return result

    run = materialize_assets(orders, *([] if is_inline else [is_positive]), instance=instance)
    assert read_column(lake, "lake.orders") == [-1]
    assert get_check_results(instance, run.run_id) == [("is_positive", False)]


def test_an_asset_without_selected_blocking_checks_commits_each_write_at_once(lake, instance):
    statuses, calls = [], []

    @dg.asset
    def orders(context, orca: OrcaResource) -> None:
        rows = pa.table({"v": [len(statuses) - 5]})
        statuses.append(tables.replace(orca.ctx(context), "lake.orders", rows).status)

    @dg.asset_check(asset=orders)
    def is_advisory(context, orca: OrcaResource):
        calls.append(read_column(lake, "lake.orders"))
        return dg.AssetCheckResult(passed=False)

    materialize_assets(orders, is_advisory, instance=instance)
    selection = dg.AssetSelection.assets(orders).without_checks()
    materialize_assets(orders, define_check("resource"), only=selection, instance=instance)
    assert (statuses, calls) == (["made", "made"], [[-5]])
    assert not {BEFORE, AFTER} & get_latest_metadata(instance, "orders").keys()


@pytest.mark.parametrize(
    ("on_resource", "on_asset", "is_committed"),
    [(False, None, True), (True, False, True), (False, True, False)],
)
def test_the_option_turns_pre_commit_checks_off(
    lake, instance, on_resource, on_asset, is_committed
):
    metadata = {} if on_asset is None else {"pre_commit_checks": on_asset}
    assets = define_orders([-1], metadata=metadata), define_check()
    resources = create_resources(pre_commit_checks=on_resource)
    assert not materialize_assets(
        *assets, using=resources, instance=instance, raise_on_error=False
    ).success
    assert lake.catalog.table_exists("lake.orders") == is_committed
    if is_committed:
        assert get_latest_metadata(instance, "orders")[AFTER] == "is_positive"


def test_an_option_that_is_not_a_boolean_is_rejected(instance):
    orders = define_orders([1], metadata={"pre_commit_checks": "no"})
    run_id = materialize_assets(orders, instance=instance, raise_on_error=False).run_id
    assert "InvalidOption" in get_error_text(instance, run_id)
    assert "pre_commit_checks='no'" in get_error_text(instance, run_id)


def test_checks_that_cannot_see_staged_rows_run_after_the_commit_and_are_listed(lake, instance):
    orders = define_orders([1])

    @dg.asset
    def sibling():
        return pa.table({"v": [1]})

    @dg.asset_check(asset=orders, blocking=True)
    def by_other_engine():
        return dg.AssetCheckResult(passed=read_column(lake, "lake.orders") == [1])

    @dg.asset_check(asset=orders, blocking=True)
    def by_catalog(orca: OrcaResource):
        return dg.AssetCheckResult(passed=orca.lake.catalog.table_exists("lake.orders"))

    @dg.asset_check(asset=orders, blocking=True, additional_ins={"sibling": dg.AssetIn()})
    def with_sibling(orders, sibling):
        return dg.AssetCheckResult(passed=orders == sibling)

    @dg.asset_check(asset=orders, blocking=True, op_tags=declare(writes=["lake.results"]))
    def with_write(context, orca: OrcaResource, orders):
        tables.append(orca.ctx(context), "lake.results", orders)
        return dg.AssetCheckResult(passed=True)

    checks = by_other_engine, by_catalog, with_sibling, with_write, define_check()
    materialize_assets(orders, sibling, *checks, instance=instance)
    metadata = get_latest_metadata(instance, "orders")
    assert metadata[BEFORE] == "is_positive"
    assert metadata[AFTER] == "by_catalog, by_other_engine, with_sibling, with_write"


def test_a_check_compares_staged_rows_with_an_upstream_asset(lake, instance):
    @dg.asset
    def raw():
        return pa.table({"v": [1, 2]})

    @dg.asset
    def orders(raw):
        return raw.slice(1)

    @dg.asset_check(asset=orders, blocking=True, additional_ins={"raw": dg.AssetIn()})
    def loses_no_rows(orders, raw):
        return dg.AssetCheckResult(passed=len(orders) == len(raw), description="1 of 2 rows")

    with pytest.raises(CheckFailed, match="1 of 2 rows"):
        materialize_assets(raw, orders, loses_no_rows, instance=instance)
    assert lake.catalog.list_tables("lake") == [("lake", "raw")]


def test_a_multi_asset_check_reports_each_failure(lake, instance):
    specs = [dg.AssetCheckSpec(name, asset="orders", blocking=True) for name in "abc"]

    @dg.multi_asset_check(specs=specs, ins={"orders": dg.AssetIn()})
    def checks(orders):
        for name in "abc":
            yield dg.AssetCheckResult(passed=name == "b" and len(orders) == 1, check_name=name)

    result = materialize_assets(define_orders([1]), checks, instance=instance, raise_on_error=False)
    assert get_check_results(instance, result.run_id) == [("a", False), ("c", False)]
    assert not lake.catalog.table_exists("lake.orders")


def test_a_check_gets_its_config_and_resources(lake, instance):
    calls = []

    class Limits(dg.Config):
        maximum: int

    class Connection(dg.ConfigurableResource):
        @contextmanager
        def yield_for_execution(self, context):
            calls.append("setup")
            yield self

    @dg.asset_check(asset="orders", blocking=True)
    async def is_small(config: Limits, connection: Connection, orders):
        return dg.AssetCheckResult(passed=orders["v"][0].as_py() <= config.maximum)

    def materialize_with(maximum):
        return dg.materialize(
            [define_orders([5]), is_small],
            resources=create_resources() | {"connection": Connection()},
            run_config=QUIET | {"ops": {"orders_is_small": {"config": {"maximum": maximum}}}},
            raise_on_error=False,
        )

    assert not materialize_with(4).success
    assert not lake.catalog.table_exists("lake.orders")
    assert materialize_with(5).success
    assert calls == ["setup", "setup"]


def test_a_check_that_raises_rejects_the_rows(lake, instance):
    @dg.asset_check(asset="orders", blocking=True)
    def has_amounts(orders):
        return dg.AssetCheckResult(passed=orders["amount"].null_count == 0)

    with pytest.raises(CheckFailed, match=r"orders:has_amounts.*KeyError") as raised:
        materialize_assets(define_orders([1]), has_amounts, instance=instance)
    assert isinstance(raised.value.__cause__, KeyError)
    assert not lake.catalog.table_exists("lake.orders")


@pytest.mark.parametrize("policy_owner", ["check", "asset"])
def test_a_transient_error_in_a_check_is_retried(lake, policy_owner):
    errors = [ConnectionError() if policy_owner == "check" else StateUnavailable("down")]
    policies = {policy_owner: dg.RetryPolicy()}

    @dg.asset_check(asset="orders", blocking=True, retry_policy=policies.get("check"))
    def is_positive(orders):
        if errors:
            raise errors.pop()
        return check_values(orders)

    materialize_assets(define_orders([1], retry_policy=policies.get("asset")), is_positive)
    assert (errors, read_column(lake, "lake.orders")) == ([], [1])


def test_a_concurrent_duplicate_is_rejected_by_a_second_evaluation(lake, instance):
    pending = [2]

    def append_externally(point, ctx, dataset):
        if point is testing.Point.FENCED and pending:
            lake.catalog.load_table(dataset).append(pa.table({"v": [pending.pop()]}))

    @dg.asset_check(asset="orders", blocking=True)
    def is_unique(orders):
        return dg.AssetCheckResult(passed=len(orders["v"].unique()) == len(orders))

    options = {"metadata": {"write_mode": "append"}}
    materialize_assets(define_orders([1], **options), is_unique)
    with testing.watch(append_externally), pytest.raises(CheckFailed):
        materialize_assets(define_orders([2], **options), is_unique)
    assert read_column(lake, "lake.orders") == [1, 2]


def test_a_retry_records_the_checked_commit_that_it_recognises(lake, instance):
    orders = define_orders([1], metadata={"write_mode": "append"}, retry_policy=dg.RetryPolicy())
    with testing.crash_after_commit():
        result = materialize_assets(orders, define_check(), instance=instance)
    assert get_materialized_names(instance, result.run_id) == ["orders"]
    metadata = get_latest_metadata(instance, "orders")
    assert (metadata["orca/commit"], metadata[BEFORE]) == ("recognised", "is_positive")
    assert read_column(lake, "lake.orders") == [1]


def test_an_empty_frame_without_columns_passes(lake, instance):
    @dg.asset
    def orders():
        return pa.table({})

    @dg.asset_check(asset=orders, blocking=True)
    def is_empty(orders):
        return dg.AssetCheckResult(passed=len(orders) == 0)

    result = materialize_assets(orders, is_empty, instance=instance)
    assert get_materialized_names(instance, result.run_id) == ["orders"]


def define_daily_orders(values_by_day):
    @dg.asset(partitions_def=DAYS, metadata={"partition_expr": "day"})
    def orders(context):
        days = context.partition_keys
        return pa.table({"day": days, "v": [values_by_day[day] for day in days]})

    return orders


@pytest.mark.parametrize("reader", ["input", "resource"])
def test_a_partitioned_check_sees_only_the_partitions_of_its_run(lake, instance, reader):
    values, seen_days = {"mon": -1, "tue": 2, "wed": -3}, []
    orders = define_daily_orders(values)
    materialize_assets(orders, key="mon")

    @dg.asset_check(asset=orders, blocking=True, partitions_def=DAYS)
    def is_positive(context, orca: OrcaResource, orders):
        if reader == "resource":
            orders = tables.read(orca.ctx(context), "lake.orders", partition_by="day")
        seen_days.append(sorted(orders["day"].to_pylist()))
        return check_values(orders)

    options = {"instance": instance, "raise_on_error": False}
    rejected = materialize_assets(orders, is_positive, key="wed", **options)
    assert [event.partition for event in get_evaluations(instance, rejected.run_id)] == ["wed"]
    rejected = materialize_assets(orders, is_positive, keys=["tue", "wed"], **options)
    assert get_materializations(instance, rejected.run_id) == []
    assert rejected.get_asset_materialization_events() == []
    assert "partitions_def" not in get_error_text(instance, rejected.run_id)
    assert read_column(lake, "lake.orders") == [-1]
    values["wed"] = 3
    accepted = materialize_assets(orders, is_positive, keys=["tue", "wed"], **options)
    assert seen_days == [["wed"], *[["tue", "wed"]] * 3]
    snapshot_id = str(get_snapshots(lake, "lake.orders")[-1].snapshot_id)
    assert sorted(
        (event.partition, event.tags["dagster/data_version"], event.metadata[BEFORE].value)
        for event in get_materializations(instance, accepted.run_id)
    ) == [("tue", snapshot_id, "is_positive"), ("wed", snapshot_id, "is_positive")]


def test_the_error_says_how_to_repair_two_bad_partitions(lake):
    values = {"mon": -1, "tue": -2}
    orders = define_daily_orders(values)
    materialize_assets(orders, keys=["mon", "tue"])
    values.update(mon=1, tue=2)
    with pytest.raises(CheckFailed, match=r"(?s)partitions_def.*range"):
        materialize_assets(orders, define_check(), key="mon")
    materialize_assets(orders, define_check(), keys=["mon", "tue"])
    assert read_column(lake, "lake.orders") == [1, 2]


def test_a_rejected_load_leaves_the_checkpoint_where_it_was(lake):
    pages, positions = [[1], [-2]], []

    @dg.asset(metadata={"write_mode": "append"})
    def orders(context, orca: OrcaResource) -> None:
        ctx = orca.ctx(context)
        positions.append(start := tables.get_checkpoint(ctx, "lake.orders") or 0)
        for index, page in enumerate(pages[start:], start + 1):
            tables.append(ctx, "lake.orders", pa.table({"v": page}), checkpoint=index)

    with pytest.raises(CheckFailed):
        materialize_assets(orders, define_check("resource"))
    pages[1] = [2]
    materialize_assets(orders, define_check("resource"))
    pages.append([3])
    materialize_assets(orders, define_check("resource"))
    assert (positions, read_column(lake, "lake.orders")) == ([0, 0, 2], [1, 2, 3])


def test_a_check_sees_an_upsert_merged_with_the_table(lake):
    batch = {"id": [1, 2], "v": [-1, 2]}

    @dg.asset(metadata={"write_mode": "upsert", "upsert_options": {"join_cols": ["id"]}})
    def orders():
        return pa.table(batch)

    materialize_assets(orders)
    batch = {"id": [3], "v": [3]}
    with pytest.raises(CheckFailed):
        materialize_assets(orders, define_check())
    batch = {"id": [1], "v": [1]}
    materialize_assets(orders, define_check())
    assert read_column(lake, "lake.orders") == [1, 2]


@pytest.mark.parametrize(("write_mode", "row_count"), [("append", 0), ("overwrite", 1)])
def test_a_failed_result_for_a_write_that_changes_nothing_has_no_materialization(
    instance, write_mode, row_count
):
    rows = pa.table({"v": [1]})
    materialize_assets(define_orders([1], metadata={"write_mode": write_mode}))

    @dg.asset(check_specs=[SPEC], metadata={"write_mode": write_mode})
    def orders():
        yield dg.Output(rows.slice(0, row_count))
        yield dg.AssetCheckResult(passed=False)

    with pytest.raises(CheckFailed, match="orders:is_positive"):
        materialize_assets(orders, instance=instance)
    (run,) = instance.get_runs()
    assert get_materializations(instance, run.run_id) == []
    assert get_check_results(instance, run.run_id) == [("is_positive", False)]
