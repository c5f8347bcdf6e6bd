"""`on_rerun` in tags, options and metadata, and what an asset may do to its own table."""

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import tables
from orca_dagster import OrcaResource, declare
from tests.support.dagster import get_rejection_message, materialize_assets, run_job
from tests.support.rows import read_column

RETRY = dg.RetryPolicy()
APPEND = {"write_mode": "append"}


def build_rows(*values):
    return pa.table({"v": list(values)})


def build_failing_append(metadata, retry_policy=RETRY, **options):
    """Appends 1 and fails, and then appends 2."""

    @dg.asset(metadata=APPEND | metadata, retry_policy=retry_policy)
    def events(context, orca: OrcaResource) -> None:
        rows = build_rows(context.retry_number + 1)
        tables.append(orca.ctx(context), "lake.events", rows, **options)
        if not context.retry_number:
            raise RuntimeError

    return events


@pytest.mark.parametrize(
    ("tags", "options", "expected"),
    [
        ({}, {}, [1]),
        ({}, {"on_rerun": "append"}, [1, 2]),
        ({"orca/on_rerun": "replace"}, {"on_rerun": "append"}, [2]),
    ],
)
def test_the_tag_overrides_the_option_which_overrides_metadata(lake, tags, options, expected):
    materialize_assets(build_failing_append({"on_rerun": "skip"}, **options), tags=tags)
    assert read_column(lake, "lake.events") == expected


def test_a_rerun_mismatch_is_not_retried(lake):
    result = materialize_assets(build_failing_append({}, dg.RetryPolicy(3)), raise_on_error=False)
    assert sum(event.is_step_up_for_retry for event in result.all_events) == 1
    assert "RerunMismatch" in result.failure_data_for_node("events").error.to_string()
    assert read_column(lake, "lake.events") == [1]


@pytest.mark.parametrize("in_definition", [True, False])
def test_an_ops_output_takes_on_rerun_from_its_metadata(lake, in_definition):
    option = {"on_rerun": "append"}

    @dg.op(out=dg.Out(metadata=APPEND | (option if in_definition else {})), retry_policy=RETRY)
    def events(context):
        yield dg.Output(build_rows(context.retry_number), metadata={} if in_definition else option)
        if not context.retry_number:
            raise RuntimeError

    @dg.job
    def ingest():
        events()

    run_job(ingest)
    assert read_column(lake, "lake.events") == [0, 1]


@pytest.mark.parametrize(
    ("metadata", "tags", "expected_names"),
    [
        ({"on_rerun": "replce"}, {}, ["replce", "replace"]),
        ({"on_re_run": "skip"}, {}, ["on_re_run", "on_rerun"]),
        ({}, {"orca/on_rerun": "keep"}, ["orca/on_rerun", "keep"]),
        ({}, {"orca/on-rerun": "skip"}, ["orca/on-rerun", "orca/on_rerun"]),
        ({}, {"orca/refresh_inputs": "yes"}, ["orca/refresh_inputs", "yes"]),
    ],
)
def test_an_invalid_rerun_option_is_rejected(lake, metadata, tags, expected_names):
    message = get_rejection_message(build_failing_append(metadata), tags=tags)
    assert all(name in message for name in ["InvalidOption", *expected_names])
    assert not lake.catalog.table_exists("lake.events")


def build_own_append(value, **arguments):
    @dg.asset(**arguments)
    def events(context, orca: OrcaResource) -> None:
        tables.append(orca.ctx(context), "lake.events", build_rows(value))

    return events


@pytest.mark.parametrize(
    "arguments",
    [{"metadata": {"write_mode": "overwrite"}}, {"op_tags": declare(replaces=["lake.events"])}],
)
def test_an_append_replaces_an_assets_table_only_if_that_is_stated(lake, arguments):
    materialize_assets(build_own_append(1, **arguments))
    message = get_rejection_message(build_own_append(2))
    assert all(name in message for name in ["InvalidOption", "write_mode", "tables.replace"])
    assert read_column(lake, "lake.events") == [1]
    materialize_assets(build_own_append(3, **arguments))
    assert read_column(lake, "lake.events") == [3]


def test_an_asset_reads_its_own_table_and_retries_a_concurrent_write(lake):
    @dg.asset(retry_policy=RETRY)
    def counter(context, orca: OrcaResource):
        rows = tables.read(orca.ctx(context), "lake.counter").to_pylist()
        if rows and not context.retry_number:
            lake.catalog.load_table("lake.counter").append(build_rows(10))
        return build_rows(sum(row["v"] for row in rows) + 1)

    materialize_assets(counter)
    materialize_assets(counter)
    assert read_column(lake, "lake.counter") == [12]


def build_orders(form, prefix, value, metadata=None):
    key = dg.AssetKey([prefix, "orders"])

    def compute_orders():
        return build_rows(value)

    if form == "asset":
        return dg.asset(key=key, metadata=metadata)(compute_orders)
    if form == "multi_asset":
        outputs = {"orders": dg.AssetOut(key=key, metadata=metadata)}
        return dg.multi_asset(outs=outputs)(compute_orders)

    @dg.graph_asset(key=key, metadata=metadata)
    def orders():
        return dg.op(compute_orders)()

    return orders


@pytest.mark.parametrize("form", ["asset", "multi_asset", "graph_asset"])
def test_a_table_rejects_another_code_locations_asset_until_it_is_transferred(lake, form):
    materialize_assets(build_orders(form, "marketing", 1))
    message = get_rejection_message(build_orders(form, "finance", 2))
    assert all(name in message for name in ["marketing/orders", "finance/orders", "orca.asset"])
    assert read_column(lake, "lake.orders") == [1]
    materialize_assets(
        build_orders(form, "finance", 3, {"table_properties": {"orca.asset": "finance/orders"}})
    )
    materialize_assets(build_orders(form, "finance", 4))
    assert "finance/orders" in get_rejection_message(build_orders(form, "marketing", 5))
    assert read_column(lake, "lake.orders") == [4]
