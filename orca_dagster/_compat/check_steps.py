"""Finds the steps of an asset's blocking checks, and executes them inside the asset's step."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dagster as dg
from dagster._core.definitions.scoped_resources_builder import ScopedResourcesBuilder
from dagster._core.errors import DagsterAssetCheckFailedError, DagsterUserCodeExecutionError
from dagster._core.execution.context.system import StepExecutionContext
from dagster._core.execution.plan.execute_step import core_dagster_event_sequence_for_step
from dagster._core.execution.plan.plan import ExecutionPlan
from dagster._core.execution.plan.step import ExecutionStep
from dagster._core.execution.resources_init import (
    get_required_resource_keys_for_step,
    get_transitive_required_resource_keys,
    resource_initialization_manager,
)
from dagster._core.log_manager import has_log_record_event

from orca_dagster._compat.step_context import StepView


@dataclass(frozen=True)
class CheckStep:
    """A step that evaluates checks, and needs no step that runs after the asset's."""

    key: str
    op: dg.OpDefinition
    checks: frozenset[dg.AssetCheckKey]
    dependencies: frozenset[dg.AssetKey]
    """The outputs of the asset's step that it depends on."""
    input_manager_keys: frozenset[str]
    """The IO managers through which it loads those outputs."""


@dataclass(frozen=True)
class CheckStepResult:
    evaluations: list[dg.AssetCheckEvaluation]
    error: BaseException | None
    """What the check's code, or the loading of its inputs, raised."""


class _NestedStepContext(StepExecutionContext):
    scope: object


def get_nested_scope(context: dg.OpExecutionContext) -> object:
    """Returns the `scope` that `execute_step` was given, or None for any other step."""
    step = context.get_step_execution_context()
    return step.scope if isinstance(step, _NestedStepContext) else None


class StepChecks:
    """The blocking checks of a step's assets that the run has selected."""

    def __init__(self, step: StepView) -> None:
        self._context = context = step._context
        graph, assets = context.job_def.asset_layer.asset_graph, step.output_names
        # `selected_asset_check_keys` omits the checks that are ops of their own.
        definition_assets = step.assets.keys if step.assets else ()
        keys = {
            key
            for key in graph.asset_check_keys
            if key.asset_key in definition_assets and graph.get(key).blocking
        }
        self.keys = frozenset(key for key in keys if key.asset_key in assets)
        self.sibling_keys = keys - self.keys
        """The checks of the assets that another op of the step's graph produces."""
        self._inline_outputs = {
            key: output.name
            for output in context.step.step_outputs
            if (key := output.properties.asset_check_key) in self.keys
        }
        self.inline_keys = frozenset(self._inline_outputs)
        """The checks whose results the step yields itself."""

    def is_partitioned(self, key: dg.AssetCheckKey) -> bool:
        return self._context.job_def.asset_layer.asset_graph.get(key).partitions_def is not None

    def load_inline_evaluations(self) -> list[dg.AssetCheckEvaluation]:
        """Returns the blocking results that this attempt has yielded so far, from the event log."""
        context = self._context
        keys = {key for key, name in self._inline_outputs.items() if context.has_seen_output(name)}
        if not keys:
            return []
        event_type = dg.DagsterEventType.ASSET_CHECK_EVALUATION
        entries = context.instance.all_logs(context.run_id, event_type)
        stored: list[Any] = [entry.get_dagster_event().event_specific_data for entry in entries]
        latest = {evaluation.asset_check_key: evaluation for evaluation in stored}
        return [latest[key] for key in sorted(keys & latest.keys())]

    def find_steps(self) -> list[CheckStep]:
        """Returns the steps of the other checks that could start as soon as this step ends."""
        if not (keys := self.keys - self.inline_keys):
            return []
        own_key, plan = self._context.step.key, self._plan
        dependencies = plan.get_all_step_deps()
        available, pending = {own_key}, [own_key]
        while pending:
            parents = dependencies.get(pending.pop(), set()) - available
            available |= parents
            pending += parents
        if selected_steps := self._context.dagster_run.step_keys_to_execute:
            available |= dependencies.keys() - set(selected_steps)
        return [
            self._build_check_step(step, checks)
            for step in plan.steps
            if isinstance(step, ExecutionStep)
            and (checks := keys & {out.properties.asset_check_key for out in step.step_outputs})
            and dependencies[step.key] <= available
            and not any(output.properties.asset_key for output in step.step_outputs)
        ]

    def execute_step(self, check_step: CheckStep, scope: object) -> CheckStepResult:
        """Executes a step with its config, resources and retry policy, and records no events."""
        step: Any = self._plan.get_step_by_key(check_step.key)
        with self._open_resources(step) as resources:
            retry_count = 0
            while True:
                result = self._execute_attempt(step, resources, scope)
                request = result.error
                if not isinstance(request, dg.RetryRequested):
                    return result
                if retry_count >= request.max_retries or self._context.retry_mode.disabled:
                    return CheckStepResult(result.evaluations, request.__cause__ or request)
                retry_count += 1
                time.sleep(request.seconds_to_wait or 0)

    def _execute_attempt(
        self, step: ExecutionStep, resources: ScopedResourcesBuilder, scope: object
    ) -> CheckStepResult:
        outer = self._context
        log = outer.log.with_tags()
        log.addFilter(_is_message)
        context = _NestedStepContext(
            outer.plan_data._replace(execution_plan=self._plan),
            outer._execution_data._replace(scoped_resources_builder=resources),
            log,
            step,
            None,
            outer.get_known_state(),
            outer.event_loop,
        )
        context.scope = scope
        evaluations = []
        try:
            for event in core_dagster_event_sequence_for_step(context):
                if isinstance(event.event_specific_data, dg.AssetCheckEvaluation):
                    evaluations.append(event.event_specific_data)
        except DagsterAssetCheckFailedError:
            pass
        except DagsterUserCodeExecutionError as error:
            return CheckStepResult(evaluations, error.user_exception)
        except Exception as error:
            return CheckStepResult(evaluations, error)
        return CheckStepResult(evaluations, None)

    @contextmanager
    def _open_resources(self, step: ExecutionStep) -> Iterator[ScopedResourcesBuilder]:
        """Sets up only the resources that this process doesn't have already."""
        outer, job = self._context, self._context.job_def
        instances = outer._execution_data.scoped_resources_builder.resource_instance_dict
        definitions = {
            **job.resource_defs,
            **{key: dg.ResourceDefinition.hardcoded_resource(v) for key, v in instances.items()},
        }
        keys = get_required_resource_keys_for_step(job, step, self._plan)
        keys = get_transitive_required_resource_keys(keys, definitions)
        manager = resource_initialization_manager(
            resource_defs={key: definitions[key] for key in keys},
            resource_configs=outer.resolved_run_config.resources,
            log_manager=outer.log,
            execution_plan=None,
            dagster_run=outer.dagster_run,
            resource_keys_to_init=keys,
            instance=outer.instance,
            emit_persistent_events=False,
            event_loop=outer.event_loop,
        )
        try:
            list(manager.generate_setup_events())
            created: Mapping[str, object] = manager.get_object().resource_instance_dict
            yield ScopedResourcesBuilder({**instances, **created})
        finally:
            list(manager.generate_teardown_events())

    def _build_check_step(
        self, step: ExecutionStep, checks: Collection[dg.AssetCheckKey]
    ) -> CheckStep:
        job, own_key = self._context.job_def, self._context.step.key
        op = job.get_op(step.node_handle).definition
        dependencies, manager_keys = set(), set()
        for step_input in step.step_inputs:
            definition = op.input_def_named(step_input.name)
            for handle in step_input.get_step_output_handle_dependencies():
                asset = self._plan.get_step_output(handle).properties.asset_key
                if handle.step_key != own_key or asset is None:
                    continue
                dependencies.add(asset)
                if not definition.dagster_type.is_nothing:
                    default_key = self._plan.get_manager_key(handle, job)
                    manager_keys.add(definition.input_manager_key or default_key)
        return CheckStep(
            step.key, op, frozenset(checks), frozenset(dependencies), frozenset(manager_keys)
        )

    @cached_property
    def _plan(self) -> ExecutionPlan:
        """The plan of the whole job. In a step's own process, Dagster's has only that step."""
        context = self._context
        return ExecutionPlan.build(
            context.job_def,
            context.resolved_run_config,
            known_state=context.get_known_state(),
            tags=context.dagster_run.tags,
        )


def _is_message(record: logging.LogRecord) -> bool:
    return not has_log_record_event(record)
