"""Which of Dagster's steps are the same step to Orca, and which code is the same code."""

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import tables, testing
from orca_core.lineage import queries as history
from orca_dagster import OrcaResource, declare
from tests.plugin.reruns.in_process import RETRY
from tests.plugin.reruns.pipelines import APPEND
from tests.support.dagster import get_rejection_message, materialize_assets
from tests.support.rows import get_snapshots, read_column


def make_row(value):
    return pa.table({"v": [value]})


def list_attempts(lake, result):
    attempts = history.attempts(lake.state, result.run_id)
    return sorted((a.step, a.attempt, a.outcome) for a in attempts)


def test_each_op_of_a_graph_asset_is_retried_by_itself(lake):
    @dg.op(retry_policy=RETRY)
    def fetch():
        return make_row(1)

    @dg.op(retry_policy=RETRY)
    def clean(rows):
        return rows

    @dg.graph_asset(metadata=APPEND)
    def events():
        return clean(fetch())

    with testing.crash_after_commit():
        result = materialize_assets(events)
    assert read_column(lake, "lake.events") == [1]
    assert list_attempts(lake, result) == [
        ("events.clean", 1, "failed"),
        ("events.clean", 2, "succeeded"),
        ("events.fetch", 1, "failed"),
        ("events.fetch", 2, "succeeded"),
    ]


def test_a_retried_check_sees_the_rows_that_it_first_saw(lake):
    checked_values = []

    @dg.asset
    def events():
        return make_row(1)

    @dg.asset_check(asset=events, retry_policy=RETRY)
    def sane(context, events):
        checked_values.append(events["v"].to_pylist())
        if len(checked_values) == 1:
            lake.catalog.load_table("lake.events").append(make_row(2))
            raise RuntimeError
        return dg.AssetCheckResult(passed=True)

    materialize_assets(events, sane)
    assert checked_values == [[1], [1]]


def test_assets_that_are_made_from_one_op_are_steps_of_their_own(lake):
    @dg.op(tags=declare(writes=["lake.audit"]))
    def load(context, orca: OrcaResource) -> None:
        tables.append(orca.ctx(context), "lake.audit", make_row(context.asset_key.to_user_string()))

    keys = ({"result": dg.AssetKey(name)} for name in "ab")
    assets = [dg.AssetsDefinition.from_op(load, keys_by_output_name=mapping) for mapping in keys]
    assert list_attempts(lake, materialize_assets(*assets)) == [
        ("load(a)", 1, "succeeded"),
        ("load(b)", 1, "succeeded"),
    ]
    assert read_column(lake, "lake.audit") == ["a", "b"]
    assert list_attempts(lake, materialize_assets(*assets, only="b")) == [
        ("load(b)", 1, "succeeded")
    ]


def test_the_parts_of_a_split_multi_asset_have_their_own_attempts_and_pins(create_deployment):
    deployment = create_deployment(scenario="split")
    deployment.faults.add_failure("last")
    pause, first = (
        deployment.faults.add_pause("middle", "read"),
        deployment.launch_run("first", "middle", "last"),
    )
    deployment.start_worker(first)
    pause.wait_until_paused()
    deployment.update_sources(source="b")
    pause.resume_step()
    deployment.wait_for_run(first, "FAILURE")
    deployment.update_sources(source="c")
    deployment.reexecute_run(first, "FROM_ASSET_FAILURE")
    assert (deployment.read_values("first"), deployment.read_values("last")) == (["a"], ["b"])
    ends = [(a.attempt, a.outcome) for a in deployment.get_attempts(first) if a.step == "ends"]
    assert sorted(ends) == [(1, "failed"), (1, "succeeded"), (2, "succeeded")]


def test_the_parts_of_a_split_multi_asset_may_not_share_a_table(lake):
    specs = [dg.AssetSpec("first"), dg.AssetSpec("last", deps=["middle"])]

    @dg.multi_asset(specs=specs, can_subset=True, op_tags=declare(writes=["lake.audit"]))
    def ends(context, orca: OrcaResource):
        tables.append(orca.ctx(context), "lake.audit", make_row(1))

    @dg.asset(deps=["first"])
    def middle() -> None: ...

    assert "each of them may write lake.audit" in get_rejection_message(ends, middle)
    assert not lake.catalog.table_exists("lake.audit")


@pytest.mark.parametrize(
    ("body", "is_same_code"),
    [("return make_row(1)  # A remark.", True), ("return make_row(2)", False)],
)
def test_code_without_a_version_is_known_by_what_it_does(lake, body, is_same_code):
    for source in ("def events(): return make_row(1)", f"\n\ndef events():\n    {body}"):
        scope = {"make_row": make_row}
        exec(source, scope)
        materialize_assets(dg.asset(scope["events"]))
    before, after = (s.summary["orca.code"] for s in get_snapshots(lake, "lake.events"))
    assert (before == after) == is_same_code
