"""What Dagster is told of a step's pins, and which attempt may use them."""

import time
import uuid

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import Lake, tables
from orca_dagster import OrcaResource
from tests.support.dagster import (
    create_resources,
    get_materialization,
    get_rejection_message,
    materialize_assets,
)
from tests.support.rows import read_column

DAYS = dg.StaticPartitionsDefinition(["mon", "tue"])
VERSION_TAG = "dagster/input_data_version/source"


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


def build_source(value, partitions_def=None):
    @dg.asset(
        partitions_def=partitions_def, metadata={"partition_expr": "day"} if partitions_def else {}
    )
    def source():
        return pa.table({"day": ["mon"], "v": [value]})

    return source


@pytest.mark.parametrize("partitions_def", [None, DAYS])
def test_a_retry_records_the_data_version_of_its_pin(lake, instance, partitions_def):
    options = {"instance": instance, "key": partitions_def and "mon"}
    new_values = []

    @dg.asset(
        partitions_def=partitions_def,
        metadata={"partition_expr": "day"} if partitions_def else {},
        retry_policy=dg.RetryPolicy(),
    )
    def copy(source):
        if new_values:
            materialize_assets(build_source(new_values.pop(), partitions_def), **options)
            raise RuntimeError
        return source

    def materialize_copy():
        result = materialize_assets(build_source(0, partitions_def), copy, only=[copy], **options)
        tags = get_materialization(result, "copy").tags
        return tags[VERSION_TAG], tags["dagster/input_event_pointer/source"]

    materialize_assets(build_source(1, partitions_def), **options)
    expected = materialize_copy()
    new_values.append(2)
    assert materialize_copy() == expected
    assert read_column(lake, "lake.copy") == [1]
    assert materialize_copy()[0] != expected[0]


def test_a_failure_on_an_outdated_pin_names_the_refresh_tag(lake, instance):
    @dg.asset(retry_policy=dg.RetryPolicy())
    def copy(context, source):
        if not context.retry_number:
            materialize_assets(build_source(2))
        raise ValueError

    materialize_assets(build_source(1))
    result = materialize_assets(
        build_source(0), copy, only=[copy], instance=instance, raise_on_error=False
    )
    retry, failure = (
        instance.all_logs(result.run_id, event_type)[0].dagster_event.event_specific_data.error
        for event_type in (dg.DagsterEventType.STEP_UP_FOR_RETRY, dg.DagsterEventType.STEP_FAILURE)
    )
    assert "orca/refresh_inputs" not in retry.to_string()
    assert "orca/refresh_inputs" in failure.message
    assert "lake.source" in failure.message
    assert "orca/refresh_inputs" in result.failure_data_for_node("copy").error.to_string()


def test_an_attempt_is_fenced_by_a_newer_one_with_the_same_process_id(lake, instance):
    @dg.asset
    def events(context):
        (start,) = instance.all_logs(context.run.run_id, dg.DagsterEventType.STEP_START)
        instance.event_log_storage.store_event(start._replace(timestamp=time.time()))
        return pa.table({"v": [1]})

    assert "Fenced" in get_rejection_message(events, instance=instance)
    assert not lake.catalog.table_exists("lake.events")


def test_a_subsettable_multi_asset_keeps_its_pins_after_a_rebuild(lake, tmp_path):
    errors = [RuntimeError()]

    @dg.multi_asset(
        specs=[dg.AssetSpec(name, deps=["source"]) for name in ("first", "second")], can_subset=True
    )
    def copies(context, orca: OrcaResource):
        ctx = orca.ctx(context)
        rows = tables.read(ctx, "lake.source")
        tables.replace(ctx, "lake.first", rows)
        if errors:
            raise errors.pop()
        tables.replace(ctx, "lake.second", rows)
        yield from (dg.MaterializeResult(asset_key=name) for name in ("first", "second"))

    def execute_copies(**options):
        job = dg.define_asset_job("copy", [copies])
        definitions = dg.Definitions(
            [build_source(0), copies], jobs=[job], resources=create_resources(**options)
        )
        return definitions.resolve_job_def("copy").execute_in_process(
            run_id=run_id, raise_on_error=False
        )

    run_id, state_url = str(uuid.uuid4()), f"sqlite:///{tmp_path}/rebuilt.db"
    materialize_assets(build_source(1))
    assert not execute_copies().success
    materialize_assets(build_source(2))
    with Lake(state=state_url) as rebuilt_lake:
        rebuilt_lake.rebuild()
    assert execute_copies(state_url=state_url).success
    assert read_column(lake, "lake.first") == read_column(lake, "lake.second") == [1]
