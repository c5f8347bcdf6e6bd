"""Dagster's private API is used in one package. Most of what it relies on has a behaviour test."""

import ast
from pathlib import Path

import dagster as dg
import pyarrow as pa
import pytest

import orca_dagster
from orca_dagster._compat.check_steps import StepChecks, get_nested_scope
from orca_dagster._compat.event_buffer import EventBuffer
from orca_dagster._compat.step_context import StepView, get_current_context
from tests.plugin.checks.event_log import get_evaluations, get_latest_record, get_materializations
from tests.support.dagster import QUIET, materialize_assets


def iter_private_names(source):
    """Private imports from Dagster, and private attributes of anything but an object's own self."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                continue
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                yield name
                continue
            case _:
                continue
        yield from (path for path in paths if path.startswith("dagster") and "._" in path)


def test_only_compat_uses_private_names():
    modules = Path(orca_dagster.__file__).parent.rglob("*.py")
    packages = {
        module.parent.name for module in modules if list(iter_private_names(module.read_text()))
    }
    assert packages == {"_compat"}


@pytest.mark.parametrize(
    "source",
    [
        "import dagster._check",
        "from dagster import _check",
        "def late():\n    from dagster._core.storage import tags",
        "dg._core.errors",
        "context.instance._subscribers",
    ],
)
def test_each_way_to_reach_a_private_name_is_found(source):
    assert list(iter_private_names(source))


def test_a_step_receives_its_own_attempts_events_before_they_are_stored():
    received = []

    @dg.asset(retry_policy=dg.RetryPolicy())
    def events():
        step = StepView(get_current_context())

        def record_event(event):
            stored = step.instance.all_logs(step.run.run_id, event.event_type)
            received.append((step.retry_number, event.event_type_value, len(stored)))

        step.add_event_filter(record_event)
        if not step.retry_number:
            raise RuntimeError
        return pa.table({"v": [1]})

    materialize_assets(events)
    assert [entry for entry in received if entry[1].startswith("STEP_")] == [
        (0, "STEP_UP_FOR_RETRY", 0),
        (1, "STEP_OUTPUT", 0),
        (1, "STEP_SUCCESS", 0),
    ]


def test_a_steps_start_is_found_behind_those_of_many_later_steps():
    views = []

    @dg.op
    def look() -> None:
        views.append(StepView(get_current_context()))

    @dg.job
    def many():
        for number in range(12):
            look.alias(f"look_{number}")()

    with dg.DagsterInstance.ephemeral() as instance:
        result = many.execute_in_process(instance=instance)
        first = instance.all_logs(result.run_id, dg.DagsterEventType.STEP_START)[0]
        assert views[0].find_latest_start() == (first.timestamp, first.dagster_event.pid)


def test_a_check_step_runs_inside_its_assets_step_and_stores_no_events():
    results, scopes = [], []

    @dg.asset
    def orders() -> None:
        checks = StepChecks(StepView(get_current_context()))
        results.extend(checks.execute_step(step, "nested") for step in checks.find_steps())

    @dg.asset_check(asset=orders, blocking=True)
    def is_valid():
        scopes.append(get_nested_scope(get_current_context()))
        return dg.AssetCheckResult(passed=scopes[-1] is None)

    with dg.DagsterInstance.ephemeral() as instance:
        run_id = dg.materialize([orders, is_valid], instance=instance, run_config=QUIET).run_id
        assert [evaluation.passed for evaluation in get_evaluations(instance, run_id)] == [True]
        assert len(instance.all_logs(run_id, dg.DagsterEventType.STEP_START)) == 2
    ((evaluation,),) = (result.evaluations for result in results)
    assert (scopes, evaluation.passed, results[0].error) == (["nested", None], False, None)


def test_a_deferred_materialization_is_stored_as_dagster_would_have_built_it():
    def materialize_pair(is_deferred):
        specs = [dg.AssetSpec("parent"), dg.AssetSpec("child", deps=["parent"])]

        @dg.multi_asset(specs=specs, code_version="1")
        def pair(context):
            buffer = EventBuffer(StepView(get_current_context()))
            buffer.intercept_events(lambda event: is_deferred, lambda event: None)
            yield from (dg.MaterializeResult(asset_key=spec.key) for spec in specs)
            assert len(get_materializations(instance, context.run.run_id)) == 2 * (not is_deferred)
            for asset in buffer.get_assets():
                buffer.flush_events(asset)

        with dg.DagsterInstance.ephemeral() as instance:
            result = dg.materialize([pair], instance=instance, run_config=QUIET)
            parent, child = get_materializations(instance, result.run_id)
            pointer = child.tags.pop("dagster/input_event_pointer/parent")
            assert pointer == str(get_latest_record(instance, "parent").storage_id)
            return parent, child

    assert materialize_pair(is_deferred=True) == materialize_pair(is_deferred=False)


@pytest.mark.parametrize("requires_success", [True, False])
def test_a_step_knows_whether_downstream_steps_wait_for_its_success(requires_success):
    config = {"step_dependency_config": {"require_upstream_step_success": requires_success}}
    with dg.instance_for_test() as instance:
        job = dg.build_reconstructable_job(__name__, "build_probe_job")
        run_config = QUIET | {"execution": {"config": {"in_process": config}}}
        with dg.execute_job(job, instance, run_config) as result:
            assert result.output_for_node("probe") is not requires_success


def build_probe_job():
    probe = dg.op(name="probe")(lambda: StepView(get_current_context()).starts_downstream_early)
    return dg.job(name="probing")(lambda: probe() and None)
