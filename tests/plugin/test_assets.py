import threading

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyiceberg.table import DataScan

from orca_core import lineage, tables
from orca_core.errors import InvalidOption, UndeclaredDataset
from orca_core.scan import Scan
from orca_core.testing import crash_after_commit
from orca_dagster import OrcaIOManager, OrcaResource, declare
from tests.support.dagster import (
    create_resources,
    get_materialization,
    get_materialization_metadata,
    get_rejection_message,
    materialize_assets,
)
from tests.support.rows import get_snapshots, read_column, read_rows

RETRY = dg.RetryPolicy(max_retries=2)


@dg.asset
def numbers() -> pa.Table:
    return pa.table({"v": [1, 2, 3], "w": ["a", "b", None]})


def summary(lake, dataset):
    return get_snapshots(lake, dataset)[-1].summary


@pytest.mark.parametrize(
    ("annotation", "kind", "to_arrow"),
    [
        (pa.Table, pa.Table, lambda frame: frame),
        (pd.DataFrame, pd.DataFrame, pa.Table.from_pandas),
        (pl.DataFrame, pl.DataFrame, pl.DataFrame.to_arrow),
        (pl.DataFrame | None, pl.DataFrame, pl.DataFrame.to_arrow),
        (pl.LazyFrame, pl.LazyFrame, lambda frame: frame.collect().to_arrow()),
        (pa.RecordBatchReader, pa.RecordBatchReader, pa.RecordBatchReader.read_all),
        (DataScan, DataScan, DataScan.to_arrow),
        (Scan, Scan, Scan.to_arrow),
    ],
)
def test_an_input_comes_in_the_form_that_its_annotation_asks_for(lake, annotation, kind, to_arrow):
    @dg.asset
    def copy(numbers: annotation):
        assert isinstance(numbers, kind)
        return to_arrow(numbers)

    materialize_assets(numbers, copy)
    assert read_rows(lake, "lake.copy") == read_rows(lake, "lake.numbers")


def test_frames_of_each_library_pass_through_one_io_manager(lake):
    @dg.asset
    def in_pandas(numbers) -> pd.DataFrame:
        assert isinstance(numbers, pa.Table)
        return numbers.to_pandas().set_index("v")

    @dg.asset
    def lazily(in_pandas: pl.LazyFrame) -> pl.LazyFrame:
        return in_pandas.filter(pl.col("v") > 1)

    @dg.asset
    def streamed(lazily: pa.RecordBatchReader) -> pa.RecordBatchReader:
        return lazily

    materialize_assets(numbers, in_pandas, lazily, streamed)
    assert read_rows(lake, "lake.streamed") == [{"v": 2, "w": "b"}, {"v": 3, "w": None}]


def test_what_is_no_frame_is_refused_without_a_retry(lake):
    @dg.asset(retry_policy=RETRY)
    def as_list(numbers: list):
        return numbers

    @dg.asset(retry_policy=RETRY)
    def a_number():
        return 7

    @dg.asset(retry_policy=RETRY)
    def forgot_to_return():
        pass

    assert "polars.DataFrame" in get_rejection_message(numbers, as_list)
    assert "can't store a int" in get_rejection_message(a_number).replace("an int", "a int")
    assert "-> None" in get_rejection_message(forgot_to_return)


def test_a_materialization_shows_its_table_snapshot_rows_schema_and_inputs(lake):
    @dg.asset
    def doubled(numbers):
        return pa.concat_tables([numbers, numbers])

    result = materialize_assets(numbers, doubled)
    metadata, snapshot = (
        get_materialization_metadata(result, "doubled"),
        get_snapshots(lake, "lake.doubled")[-1].snapshot_id,
    )
    assert metadata["dagster/table_name"] == "lake.doubled"
    assert metadata["dagster/uri"] == lake.catalog.load_table("lake.doubled").location()
    assert metadata["dagster/row_count"] == 6
    assert metadata["orca/snapshot"] == str(snapshot)
    assert metadata["orca/commit"] == "made"
    columns = metadata["dagster/column_schema"].columns
    assert [(column.name, column.type) for column in columns] == [("v", "long"), ("w", "string")]
    assert str(get_snapshots(lake, "lake.numbers")[-1].snapshot_id) in metadata["orca/made_from"]
    assert get_materialization(result, "doubled").tags["dagster/data_version"] == str(snapshot)


def test_a_recognised_commit_keeps_its_data_version(lake):
    @dg.asset(retry_policy=RETRY, metadata={"write_mode": "append"})
    def events():
        return pa.table({"v": [1]})

    with crash_after_commit():
        result = materialize_assets(events)
    (snapshot,) = get_snapshots(lake, "lake.events")
    assert get_materialization_metadata(result, "events")["orca/commit"] == "recognised"
    assert get_materialization_metadata(result, "events")["orca/attempt"] == 2
    assert get_materialization(result, "events").tags["dagster/data_version"] == str(
        snapshot.snapshot_id
    )


def test_an_asset_that_writes_through_the_resource_replaces_its_table_and_shows_it(lake):
    @dg.asset(deps=[numbers], metadata={"write_mode": "overwrite"})
    def total(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        ctx = orca.ctx(context)
        for value in tables.read(ctx, "lake.numbers")["v"].to_pylist():
            tables.append(ctx, "lake.total", pa.table({"v": [value]}))

    materialize_assets(numbers, total)
    result = materialize_assets(numbers, total)
    assert read_column(lake, "lake.total") == [1, 2, 3]
    assert get_materialization_metadata(result, "total")["orca/rows_written"] == 3
    assert get_materialization_metadata(result, "total")["dagster/row_count"] == 3


def test_a_materialize_result_stores_its_value_or_nothing(lake):
    @dg.asset
    def with_value():
        return dg.MaterializeResult(value=pa.table({"v": [1]}), metadata={"mine": 1})

    @dg.asset
    def without() -> dg.MaterializeResult:
        return dg.MaterializeResult(metadata={"mine": 2})

    result = materialize_assets(with_value, without)
    assert get_materialization_metadata(result, "with_value")["mine"] == 1
    assert lake.catalog.list_tables("lake") == [("lake", "with_value")]


def test_the_io_manager_and_the_resource_share_one_ctx_also_in_a_thread(lake):
    @dg.asset
    def both(context: dg.AssetExecutionContext, orca: OrcaResource, numbers):
        contexts = []
        thread = threading.Thread(target=lambda: contexts.append(orca.ctx(context)))
        thread.start()
        thread.join()
        assert contexts == [orca.ctx(context)]
        assert [pin.dataset for pin in contexts[0].reads] == ["lake.numbers"]
        return numbers

    materialize_assets(numbers, both)
    assert summary(lake, "lake.both")["orca.attempt"] == "1"


def test_an_undeclared_dataset_is_refused_with_how_to_declare_it(lake):
    def build_reader(**options):
        @dg.asset(**options)
        def peek(context: dg.AssetExecutionContext, orca: OrcaResource):
            return tables.read(orca.ctx(context), "lake.numbers")

        return peek

    materialize_assets(numbers)
    assert 'declare(reads=["lake.numbers"])' in get_rejection_message(build_reader())
    materialize_assets(build_reader(op_tags=declare(reads=["lake.numbers"])))
    assert read_column(lake, "lake.peek") == [1, 2, 3]


def test_bad_input_through_the_resource_is_not_retried_and_can_be_caught_by_its_kind(lake):
    @dg.asset(retry_policy=RETRY, metadata={"write_mode": "overwrite"})
    def careless(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        with pytest.raises(UndeclaredDataset):
            tables.read(orca.ctx(context), "lake.other")
        with pytest.raises(InvalidOption, match=r"orca\.ctx\(context\)"):
            tables.read(context, "lake.other")
        tables.append(orca.ctx(context), "lake.careless", pa.table({"v": [None]}))

    assert "SchemaMismatch" in get_rejection_message(careless)


def test_ctx_log_reaches_dagsters_log(lake):
    @dg.asset
    def chatty(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        orca.ctx(context).log("100% of %s")

    instance = dg.DagsterInstance.ephemeral()
    result = materialize_assets(chatty, instance=instance)
    assert "[chatty] 100% of %s" in [
        entry.user_message for entry in instance.all_logs(result.run_id)
    ]


def test_a_multi_asset_keeps_its_step_and_code_whatever_is_selected(lake):
    @dg.multi_asset(
        outs={name: dg.AssetOut(is_required=False, group_name="pair") for name in "ab"},
        can_subset=True,
    )
    def pair(context: dg.AssetExecutionContext, numbers):
        for name in sorted(context.op_execution_context.selected_output_names):
            yield dg.Output(numbers, name)

    materialize_assets(numbers, pair)
    first = summary(lake, "lake.a")
    materialize_assets(numbers, pair, only=["b"])
    second = summary(lake, "lake.b")
    assert len(get_snapshots(lake, "lake.a")) == 1
    assert (second["orca.pipeline"], second["orca.step"]) == ("pair", "pair")
    assert second["orca.code"] == first["orca.code"] != ""


def test_the_code_is_the_code_version_or_else_follows_the_function(lake):
    def first_version():
        return pa.table({"v": [1]})

    def second_version():
        return pa.table({"v": [2]})

    for function, version in [
        (first_version, None),
        (first_version, None),
        (second_version, None),
        (second_version, "v3"),
    ]:
        materialize_assets(dg.asset(function, name="a", code_version=version))
    codes = [snapshot.summary["orca.code"] for snapshot in get_snapshots(lake, "lake.a")]
    assert codes[0] == codes[1] != codes[2]
    assert codes[3] == "v3"


def test_a_graph_asset_stores_each_op_and_traces_through_them(lake):
    @dg.op
    def more(frame: pl.DataFrame) -> pl.DataFrame:
        return frame.with_columns(pl.col("v") + 1)

    @dg.graph_asset
    def twice_more(numbers):
        return more(more(numbers))

    materialize_assets(numbers, twice_more)
    assert read_column(lake, "lake.twice_more") == [3, 4, 5]
    start = lineage.SnapshotRef("lake.twice_more", lineage.latest(lake.state, "lake.twice_more"))
    made = sorted(lineage.back(lake.state, start), key=lambda node: node.depth)
    assert [node.step for node in made] == ["twice_more.more_2", "twice_more.more", "numbers"]


def test_a_check_reads_its_asset_as_an_input_or_through_the_resource(lake):
    @dg.asset_check(asset=numbers)
    def by_input(numbers: pd.DataFrame):
        return dg.AssetCheckResult(passed=len(numbers) == 3)

    @dg.asset_check(asset=numbers)
    def by_resource(context: dg.AssetCheckExecutionContext, orca: OrcaResource):
        return dg.AssetCheckResult(passed=len(tables.read(orca.ctx(context), "lake.numbers")) == 3)

    result = materialize_assets(numbers, by_input, by_resource)
    assert [evaluation.passed for evaluation in result.get_asset_check_evaluations()] == [
        True,
        True,
    ]


def test_the_namespace_is_the_metadatas_then_the_managers_then_the_prefix(lake):
    def named(*key, **metadata):
        return dg.asset(lambda: pa.table({"v": [1]}), key=key, metadata=metadata)

    materialize_assets(named("shop", "a", schema="own"), named("shop", "b"))
    materialize_assets(named("x", "shop", "c"), named("d"), using=create_resources(namespace=None))
    assert [dataset.name for dataset in lineage.datasets(lake.state)] == [
        "lake.b",
        "own.a",
        "public.d",
        "shop.c",
    ]


def test_two_assets_never_share_a_table_by_accident(lake, tmp_path):
    def build_orders(shop, **options):
        return dg.asset(lambda: pa.table({"v": [shop]}), key=[shop, "orders"], **options)

    message = get_rejection_message(
        build_orders("shop_a"), build_orders("shop_b"), only=["shop_a/orders"]
    )
    assert "shop_a/orders and shop_b/orders" in message
    assert not lake.catalog.list_namespaces()

    elsewhere = OrcaIOManager(orca=OrcaResource(home=tmp_path / "other"), namespace="lake")
    apart = (
        build_orders("shop_a", deps=[["postgres", "orders"]]),
        build_orders("shop_b", io_manager_key="far"),
    )
    materialize_assets(*apart, using=create_resources() | {"far": elsewhere})
    assert read_column(lake, "lake.orders") == ["shop_a"]


def test_an_asset_may_not_overwrite_its_own_source(lake):
    @dg.asset(key=["clean", "orders"], ins={"raw": dg.AssetIn(["raw", "orders"])})
    def clean(raw):
        return raw

    assert "would both be" in get_rejection_message(dg.AssetSpec(["raw", "orders"]), clean)


def test_a_dep_is_declared_under_the_namespace_of_its_own_io_manager(lake):
    @dg.asset(io_manager_key="raw_io")
    def source():
        return pa.table({"v": [1]})

    @dg.asset(deps=[source])
    def copy(context: dg.AssetExecutionContext, orca: OrcaResource):
        return tables.read(orca.ctx(context), "raw.source")

    using = create_resources() | {"raw_io": create_resources("raw")["io_manager"]}
    materialize_assets(source, copy, only=["source"], using=using)
    materialize_assets(source, copy, only=["copy"], using=using)
    assert read_column(lake, "lake.copy") == [1]


def test_flows_know_the_steps_that_have_not_run(lake):
    @dg.asset(group_name="later")
    def unrun(numbers):
        return numbers

    @dg.asset(deps=[numbers], group_name="no_tables")
    def email() -> None:
        pass

    materialize_assets(numbers, unrun, email, only=["numbers"])
    assert {(flow.pipeline, flow.dataset, flow.writes) for flow in lineage.flows(lake.state)} == {
        ("default", "lake.numbers", True),
        ("later", "lake.numbers", False),
        ("later", "lake.unrun", True),
    }


def test_load_asset_value_is_a_plain_unrecorded_read(lake):
    materialize_assets(numbers)
    defs = dg.Definitions([numbers], resources=create_resources())
    before = lineage.datasets(lake.state)
    assert defs.load_asset_value("numbers").num_rows == 3
    assert defs.load_asset_value("numbers", python_type=pd.DataFrame).shape == (3, 2)
    assert lineage.datasets(lake.state) == before


def test_an_asset_can_be_called_directly_in_a_unit_test(lake):
    @dg.asset(metadata={"write_mode": "append"})
    def direct(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        tables.append(orca.ctx(context), "lake.direct", pa.table({"v": [1]}))

    direct(dg.build_asset_context(), OrcaResource())
    assert read_column(lake, "lake.direct") == [1]


def test_an_asset_that_has_only_been_empty_is_an_empty_input(lake):
    @dg.asset
    def nothing():
        return pd.DataFrame()

    @dg.asset
    def counted(nothing: pd.DataFrame):
        return pa.table({"v": [len(nothing)]})

    assert "doesn't exist" in get_rejection_message(nothing, counted, only=["counted"])
    materialize_assets(nothing, counted)
    assert read_column(lake, "lake.counted") == [0]
