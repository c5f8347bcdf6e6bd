"""Checkpoints, incremental inputs and merges, through the resource and the IO manager."""

from datetime import UTC, date, datetime

import dagster as dg
import polars as pl
import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.testing import crash_after_commit
from orca_dagster import OrcaResource, encode_checkpoint
from tests.plugin.reruns.in_process import InProcessJob
from tests.support.dagster import (
    get_materialization,
    get_materialization_metadata,
    get_rejection_message,
    materialize_assets,
)
from tests.support.rows import get_snapshots, read_column, read_rows

APPEND = {"write_mode": "append"}
FULL_REFRESH = {"orca/full_refresh": "true"}
COUNT_NAMES = ["orca/rows_inserted", "orca/rows_updated", "orca/rows_deleted"]


def build_ingestion(fetch_source, result_class=dg.Output, **options):
    @dg.asset(metadata=APPEND, **options)
    def events(context: dg.AssetExecutionContext, orca: OrcaResource):
        since, source = orca.get_checkpoint(context) or 0, fetch_source()
        rows = pa.table({"v": pa.array(source[since:], pa.int64())})
        return result_class(value=rows, metadata={"orca/checkpoint": len(source)})

    return events


def build_table(columns, **metadata):
    return dg.asset(lambda: pa.table(columns), name="source", metadata=metadata)


def get_data_version(result, asset):
    return get_materialization(result, asset).tags["dagster/data_version"]


@pytest.mark.parametrize("result_class", [dg.Output, dg.MaterializeResult])
def test_a_retry_continues_from_the_committed_checkpoint(lake, result_class):
    sources = iter([[1, 2, 3], [1, 2, 3, 4, 5], [6]])
    events = build_ingestion(lambda: next(sources), result_class, retry_policy=dg.RetryPolicy())
    with crash_after_commit():
        result = materialize_assets(events)
    assert read_column(lake, "lake.events") == [1, 2, 3, 4, 5]
    assert get_materialization_metadata(result, "events")["orca/checkpoint"] == 5
    materialize_assets(events, tags=FULL_REFRESH)
    assert read_column(lake, "lake.events") == [6]


def test_a_write_that_changes_nothing_keeps_the_data_version():
    source = [1]
    events = build_ingestion(lambda: source)
    versions = [get_data_version(materialize_assets(events), "events") for _ in range(2)]
    source.append(2)
    assert versions[0] == versions[1] != get_data_version(materialize_assets(events), "events")


def test_a_replace_with_the_same_rows_keeps_the_data_version():
    results = [materialize_assets(build_table({"v": values})) for values in ([1, 2], [2, 1], [3])]
    first, second, third = (get_data_version(result, "source") for result in results)
    assert first == second != third


@pytest.mark.parametrize(
    "checkpoint",
    [0, False, "2024-01-01", {"page": [1]}, date(2024, 1, 1), datetime(2024, 1, 1, 5, tzinfo=UTC)],
)
def test_a_checkpoint_comes_back_with_its_type_also_without_rows(lake, checkpoint):
    received = []

    @dg.asset(metadata=APPEND)
    def events(context: dg.AssetExecutionContext, orca: OrcaResource):
        received.append(orca.get_checkpoint(context))
        if len(received) == 1:
            return dg.Output(pa.table({"v": [1]}), metadata={"orca/checkpoint": "first"})
        return dg.MaterializeResult(metadata={"orca/checkpoint": encode_checkpoint(checkpoint)})

    results = [materialize_assets(events) for _ in range(2)]
    events(dg.build_asset_context(), OrcaResource())
    assert list(map(repr, received)) == list(map(repr, [None, "first", checkpoint]))
    assert get_data_version(results[0], "events") == get_data_version(results[1], "events")
    assert read_column(lake, "lake.events") == [1]


def test_a_checkpoint_that_would_follow_its_rows_is_refused():
    @dg.asset(metadata=APPEND)
    def events(context: dg.AssetExecutionContext, orca: OrcaResource):
        orca.get_checkpoint(context)
        tables.append(orca.ctx(context), "lake.events", pa.table({"v": [1]}))
        return dg.MaterializeResult(metadata={"orca/checkpoint": 1})

    assert "checkpoint=" in get_rejection_message(events)


def test_the_checkpoint_of_a_result_joins_a_multi_assets_staged_rows(lake):
    received = []

    @dg.multi_asset(specs=[dg.AssetSpec(name, metadata=APPEND) for name in "ab"])
    def pair(context: dg.AssetExecutionContext, orca: OrcaResource):
        for name in "ab":
            received.append(orca.get_checkpoint(context, name))
            if name == "a" or len(received) == 2:
                tables.append(orca.ctx(context), f"lake.{name}", pa.table({"v": [1]}))
            yield dg.MaterializeResult(asset_key=name, metadata={"orca/checkpoint": len(received)})

    for _ in range(3):
        materialize_assets(pair)
    assert received == [None, None, 1, 2, 3, 4]
    assert len(get_snapshots(lake, "lake.a")) == 3


def test_each_asset_and_partition_has_its_own_checkpoint():
    received = []

    @dg.multi_asset(
        outs={name: dg.AssetOut(metadata=APPEND) for name in "ab"},
        partitions_def=dg.StaticPartitionsDefinition(["x", "y"]),
    )
    def pair(context: dg.AssetExecutionContext, orca: OrcaResource):
        with pytest.raises(dg.Failure, match="asset_key"):
            orca.get_checkpoint(context)
        received.append([orca.get_checkpoint(context, name) for name in "ab"])
        for name in "ab":
            metadata = {"orca/checkpoint": name + context.partition_key}
            yield dg.Output(pa.table({"v": [1]}), name, metadata)

    for key in "xyx":
        materialize_assets(pair, key=key)
    assert received == [[None, None], [None, None], ["ax", "bx"]]


def test_an_incremental_input_has_each_row_once(lake):
    received = []

    @dg.asset(ins={"source": dg.AssetIn(metadata={"incremental": True})}, metadata=APPEND)
    def copy(source: pl.DataFrame):
        received.append(sorted(source["v"]))
        return source

    for values in ([1, 2], [3]):
        materialize_assets(build_table({"v": values}, **APPEND), copy)
    for tags in ({}, FULL_REFRESH):
        materialize_assets(build_table({}), copy, only=["copy"], tags=tags)
        assert read_column(lake, "lake.copy") == [1, 2, 3]
    assert received == [[1, 2], [3], [], [1, 2, 3]]


def test_a_changes_input_has_inserts_and_deletes(lake):
    @dg.asset(ins={"source": dg.AssetIn(metadata={"incremental": "changes"})}, metadata=APPEND)
    def log(source: pl.DataFrame):
        return source.select(v=pl.format("{} {}", "_change_type", "v"))

    for values in ([1, 2], [2, 3]):
        materialize_assets(build_table({"v": values}), log)
    assert read_column(lake, "lake.log") == ["DELETE 1", "INSERT 1", "INSERT 2", "INSERT 3"]


@pytest.mark.parametrize(
    ("metadata", "at_run_time"),
    [({}, {}), ({"write_mode": "overwrite_dynamic"}, {}), (APPEND, {"write_mode": "overwrite"})],
)
@pytest.mark.parametrize("is_input", [True, False])
def test_an_incremental_read_by_an_asset_that_overwrites_is_refused(
    lake, metadata, at_run_time, is_input
):
    @dg.asset(ins={"source": dg.AssetIn(metadata={"incremental": is_input})}, metadata=metadata)
    def copy(context: dg.AssetExecutionContext, orca: OrcaResource, source):
        rows = source if is_input else tables.read_changes(orca.ctx(context), "lake.source")
        return dg.Output(rows, metadata=at_run_time)

    assert "write_mode" in get_rejection_message(build_table({"v": [1]}), copy)
    assert not lake.catalog.table_exists("lake.copy")


@pytest.mark.parametrize("uses_resource", [True, False])
def test_upsert_options_order_and_delete_events(lake, uses_resource):
    options = {"join_cols": ["id"], "sequence_by": "lsn", "delete_when": "op = 'D'"}

    def merge_events(*events):
        rows = pa.table(list(zip(*events, strict=True)), names=["id", "lsn", "op"])

        @dg.asset(metadata={"write_mode": "upsert", "upsert_options": options})
        def state(context: dg.AssetExecutionContext, orca: OrcaResource):
            if not uses_resource:
                return rows
            tables.upsert(orca.ctx(context), "lake.state", rows)
            return None

        return get_materialization_metadata(materialize_assets(state), "state")

    merge_events((1, 1, "I"), (2, 2, "I"), (3, 9, "I"))
    metadata = merge_events((1, 4, "U"), (1, 3, "U"), (2, 5, "D"), (3, 6, "U"), (4, 7, "I"))
    assert [(row["id"], row["lsn"]) for row in read_rows(lake, "lake.state")] == [
        (1, 4),
        (3, 9),
        (4, 7),
    ]
    assert [metadata[name] for name in COUNT_NAMES] == [1, 1, 1]


def test_a_dynamic_overwrite_replaces_the_partitions_of_its_rows(lake):
    options = {"write_mode": "overwrite_dynamic", "partition_spec": ["k"], "sort_order": ["v desc"]}
    materialize_assets(build_table({"k": ["a", "b"], "v": [1, 2]}, **options))
    materialize_assets(build_table({"k": ["b", "c"], "v": [3, 4]}, **options))
    assert read_column(lake, "lake.source") == [1, 3, 4]
    (sort_field,) = lake.catalog.load_table("lake.source").sort_order().fields
    assert (sort_field.source_id, sort_field.direction.value) == (2, "desc")


def test_an_overwrite_may_replace_the_schema(lake):
    materialize_assets(build_table({"v": [1], "w": [2]}))
    materialize_assets(build_table({"v": ["a"]}, schema_update_mode="overwrite"))
    assert read_rows(lake, "lake.source") == [{"v": "a"}]


def test_a_full_refresh_applies_to_its_continuation_and_not_to_a_later_reexecution(lake):
    sources = iter([[1], None, [2], [None, 3]])
    with dg.instance_for_test() as instance:
        job = InProcessJob(instance, build_ingestion(lambda: next(sources)))
        job.execute_run()
        failed = job.execute_run("TypeError", tags=FULL_REFRESH)
        continued = job.reexecute_from_failure(failed, tags=FULL_REFRESH)
        assert read_column(lake, "lake.events") == [2]
        repeated = job.reexecute_all(continued, tags=FULL_REFRESH)
        messages = [entry.user_message for entry in instance.all_logs(repeated.run_id)]
    assert read_column(lake, "lake.events") == [2, 3]
    assert any("orca/full_refresh" in message for message in messages)


def test_on_rerun_applies_only_to_the_reexecution_that_it_was_set_for(lake):
    values, tags = iter([1, 2, 3]), {"orca/on_rerun": "replace"}
    events = dg.asset(lambda: pa.table({"v": [next(values)]}), name="events", metadata=APPEND)
    with dg.instance_for_test() as instance:
        job = InProcessJob(instance, events)
        replaced = job.reexecute_all(job.execute_run(), tags=tags)
        job.reexecute_all(replaced, tags=tags, error="RerunMismatch")
    assert read_column(lake, "lake.events") == [2]
    assert len(get_snapshots(lake, "lake.events")) == 2
