"""Ops, graph assets and jobs that work with Dagster's default IO manager work with Orca's."""

import threading
from collections import Counter
from datetime import date, timedelta

import dagster as dg
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from orca_core import lineage
from orca_core.testing import crash_after_commit
from tests.support.dagster import (
    QUIET,
    create_resources,
    get_failure_message,
    materialize_assets,
    run_job,
)
from tests.support.rows import read_column

KEYS = dg.StaticPartitionsDefinition(["x", "y"])
DAILY = dg.DailyPartitionsDefinition("2024-01-01")
VALUES = {
    "text": "a.csv",
    "falsy": 0,
    "dict_of_frames": {"a": pa.table({"v": [1]})},
    "counter": Counter("aab"),
    "array": np.arange(3),
    "series": pd.Series([1, 2], name="v"),
    "polars_series": pl.Series("v", [{"a": 1}]),
    "arrow": pa.table({"a": [2, 1], "b": ["x", None]}),
    "arrow_other_order": pa.table({"a": [1, 2], "b": [None, "x"]}),
    "arrow_fewer_columns": pa.table({"a": [3]}),
    "arrow_other_type": pa.table({"a": ["now text"]}),
    "arrow_narrow": pa.table({"a": pa.array([1], pa.int8())}),
    "arrow_duration": pa.table({"a": [timedelta(1)]}),
    "arrow_empty": pa.table({"c": pa.array([], pa.float64())}),
    "pandas": pd.DataFrame({"b": [1.5], "a": ["x"]}),
    "pandas_filtered": pd.DataFrame({"a": [1, 2, 3]}).query("a > 1"),
    "pandas_indexed": pd.DataFrame({"k": ["x"], "a": [1]}).set_index("k"),
    "pandas_categorical": pd.DataFrame({"a": pd.Categorical(["x"])}),
    "pandas_mixed": pd.DataFrame({"a": [1, "x"]}),
    "pandas_numbered": pd.DataFrame([[1, 2]]),
    "pandas_empty": pd.DataFrame(),
    "polars": pl.DataFrame({"a": [1], "d": [date(2024, 1, 1)]}),
    "polars_unsigned": pl.DataFrame({"a": [1]}, schema={"a": pl.UInt32}),
}


def assert_same_value(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected)
    elif isinstance(expected, pl.DataFrame):
        assert (actual.schema, actual.rows()) == (expected.schema, expected.rows())
    elif isinstance(expected, np.ndarray | pd.Series | pl.Series):
        assert list(actual) == list(expected)
    else:
        assert actual == expected


def pass_value(value, partition_key=None, annotation=None, **input_options):
    received = []

    @dg.op
    def produce():
        return value

    @dg.op(ins={"value": dg.In(**({"dagster_type": annotation} if annotation else input_options))})
    def consume(value) -> None:
        received.append(value)

    @dg.job(partitions_def=KEYS if partition_key else None)
    def relay():
        consume(produce())

    run_job(relay, partition_key=partition_key)
    return received[0]


@pytest.mark.parametrize("keys", [[None], ["x", "y"]])
def test_an_op_gets_exactly_what_the_previous_op_returned_in_each_run(keys):
    for index, value in enumerate(VALUES.values()):
        assert_same_value(pass_value(value, keys[index % len(keys)]), value)


@pytest.mark.parametrize("name", ["arrow", "pandas", "polars"])
def test_a_frame_that_its_table_reproduces_is_not_pickled(lake, name):
    for _ in range(2):
        pass_value(VALUES[name])
    assert lake.catalog.list_tables("lake") == [("lake", "produce")]


def test_a_large_frame_keeps_its_row_order():
    frame = pl.DataFrame({"v": np.random.default_rng(0).permutation(3_000_000)})
    assert pass_value(frame).equals(frame)


def test_a_large_value_is_stored_in_chunks():
    value = np.random.default_rng(0).bytes(20 << 20)
    assert pass_value(value) == value


def test_an_annotation_or_columns_convert_a_pickled_frame():
    assert pass_value(VALUES["pandas_indexed"], annotation=pl.DataFrame).rows() == [("x", 1)]
    selected = pass_value(pd.DataFrame({"a": [1, "x"], "b": [1, 2]}), metadata={"columns": ["b"]})
    assert selected.to_dict("list") == {"b": [1, 2]}


@pytest.mark.parametrize(
    ("value", "metadata"), [(threading.Lock(), {}), ("a.csv", {"table": "names"})]
)
def test_a_value_that_cannot_be_stored_is_refused_by_its_type(value, metadata):
    @dg.op(out=dg.Out(metadata=metadata), retry_policy=dg.RetryPolicy())
    def produce():
        return value

    @dg.job
    def failing():
        produce()

    message = get_failure_message(run_job(failing, raise_on_error=False))
    assert "SchemaMismatch" in message
    assert type(value).__name__ in message


@pytest.mark.parametrize("wrap", [str, lambda text: pa.table({"v": [text]})])
@pytest.mark.parametrize("is_superseded", [True, False])
def test_overlapping_runs_each_get_their_own_value(wrap, is_superseded):
    received = {}

    def start_later_run(context):
        if context.run.tags["name"] == "earlier":
            run_job(overlapping, tags={"name": "later"})

    @dg.op
    def produce(context: dg.OpExecutionContext):
        if is_superseded:
            start_later_run(context)
        yield dg.Output(wrap(context.run.tags["name"]))
        if not is_superseded:
            start_later_run(context)

    @dg.op
    def consume(context: dg.OpExecutionContext, value) -> None:
        received[context.run.tags["name"]] = value

    @dg.job
    def overlapping():
        consume(produce())

    run_job(overlapping, tags={"name": "earlier"})
    assert received == {name: wrap(name) for name in ("earlier", "later")}


@dg.asset
def listing():
    return pa.table({"name": ["a", "bb"]})


@dg.op(out=dg.DynamicOut(str), retry_policy=dg.RetryPolicy(3))
def list_files(listing):
    for name in listing["name"].to_pylist():
        yield dg.DynamicOutput(f"{name}.csv", mapping_key=name)


@dg.op(retry_policy=dg.RetryPolicy())
def measure(name: str) -> int:
    return len(name)


@dg.op(retry_policy=dg.RetryPolicy())
def combine(sizes: list[int]) -> pd.DataFrame:
    return pd.DataFrame({"v": sizes})


@dg.graph_asset
def sizes(listing):
    return combine(list_files(listing).map(measure).collect())


def build_fan_out_job():
    jobs = [dg.define_asset_job("fan_out", [sizes])]
    definitions = dg.Definitions([listing, sizes], jobs=jobs, resources=create_resources())
    return definitions.resolve_job_def("fan_out")


def test_a_graph_asset_fans_out_over_file_names_and_is_traced_through_them(lake):
    materialize_assets(listing)
    with crash_after_commit():
        materialize_assets(listing, sizes, only=["sizes"])
    materialize_assets(listing, sizes)
    assert read_column(lake, "lake.sizes") == [5, 6]
    assert len(lake.catalog.list_tables("lake")) == 4
    assert lineage.stale(lake) == []
    start = lineage.SnapshotRef("lake.sizes", lineage.latest(lake.state, "lake.sizes"))
    assert "listing" in {node.step for node in lineage.back(lake.state, start)}


def test_values_pass_between_processes(lake):
    materialize_assets(listing)
    with dg.instance_for_test() as instance:
        result = dg.execute_job(dg.reconstructable(build_fan_out_job), instance, QUIET)
    assert len({event.pid for event in result.get_step_success_events()}) == 4
    assert read_column(lake, "lake.sizes") == [5, 6]


def test_an_op_never_overwrites_the_table_of_an_asset_with_its_name(lake):
    materialize_assets(dg.asset(lambda: pa.table({"v": [1]}), name="produce"))
    assert pass_value(VALUES["arrow"]) == VALUES["arrow"]
    assert read_column(lake, "lake.produce") == [1]


@pytest.mark.parametrize(
    ("partitions_def", "key", "expected"),
    [
        (None, None, [30, 31, 1]),
        (DAILY, "2024-01-31", [31]),
        (dg.MonthlyPartitionsDefinition("2024-01-01"), "2024-01-01", [30, 31]),
        (dg.StaticPartitionsDefinition(["2024-02-01"]), "2024-02-01", [1]),
    ],
)
def test_an_op_takes_the_runs_partition_of_an_asset(partitions_def, key, expected):
    received = []

    @dg.asset(partitions_def=DAILY, metadata={"partition_expr": "d"})
    def days():
        return pa.table({"d": [date(2024, 1, 30), date(2024, 1, 31), date(2024, 2, 1)]})

    @dg.op
    def consume(frame: pl.DataFrame) -> None:
        received.extend(frame["d"].sort().dt.day())

    @dg.job(partitions_def=partitions_def)
    def report():
        consume(days.to_source_asset())

    materialize_assets(days, keys=("2024-01-30", "2024-02-01"))
    run_job(report, partition_key=key)
    assert received == expected
