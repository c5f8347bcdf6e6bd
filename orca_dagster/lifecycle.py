"""Begins an attempt when a Dagster step first uses Orca, and ends it with the step."""

import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

import dagster as dg

from orca_core import Ctx, Lake
from orca_core.errors import Fenced, OrcaError
from orca_dagster import input_versions, materializations, step_identity
from orca_dagster._compat import definitions, events
from orca_dagster._compat.step_context import StepView
from orca_dagster.declarations import collect_pipeline_declarations
from orca_dagster.errors import translate_errors
from orca_dagster.hooks import DagsterHooks, DirectCallHooks
from orca_dagster.pre_commit_checks import CheckScope, PreCommitChecks, find_check_scope
from orca_dagster.result_checkpoints import ResultCheckpoints
from orca_dagster.run_identity import RunIdentity
from orca_dagster.step_transaction import StepTransaction, TransactionHooks
from orca_dagster.table_names import get_asset_table

if TYPE_CHECKING:
    from orca_core.run import OrchestratedAttempt

_FAILURE_EVENTS = (dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.STEP_UP_FOR_RETRY)


class LakeProvider(Protocol):
    """What an attempt needs of `OrcaResource`."""

    @property
    def lake(self) -> Lake: ...

    @property
    def address(self) -> object: ...

    @property
    def pre_commit_checks(self) -> bool: ...

    def get_runtime(self) -> Executor | None: ...

    def get_step_start(self, step_key: str) -> float | None: ...


@dataclass(frozen=True)
class Attempt:
    ctx: Ctx
    hooks: DagsterHooks


_attempts: WeakKeyDictionary[dg.OpExecutionContext, dict[object, Attempt]] = WeakKeyDictionary()
_last_declared_run_ids: WeakKeyDictionary[Lake, str] = WeakKeyDictionary()
_attempts_lock = threading.Lock()


def get_attempt(context: dg.OpExecutionContext, provider: LakeProvider) -> Attempt:
    """Returns the step's current attempt, which all copies of a resource share."""
    if check_scope := find_check_scope(context):
        return _join_check_scope(context, provider, check_scope)
    with _attempts_lock:
        attempts_by_lake = _attempts.setdefault(context, {})
        if provider.address not in attempts_by_lake:
            attempts_by_lake[provider.address] = _begin_attempt(context, provider)
        return attempts_by_lake[provider.address]


def create_direct_ctx(provider: LakeProvider, replaces: Sequence[str] = ()) -> Ctx:
    """For `load_asset_value` and unit tests: it records nothing, and needs no declarations."""
    hooks, catalog = DirectCallHooks(provider.get_runtime), provider.lake.catalog
    return Ctx("dagster", 0, "direct", "", declared_replaces=replaces, catalog=catalog, hooks=hooks)


def _join_check_scope(
    context: dg.OpExecutionContext, provider: LakeProvider, scope: CheckScope
) -> Attempt:
    """A check that runs before the commit records nothing, or it would pin its own later step."""
    step = StepView(context)
    hooks = DagsterHooks(
        step, step_identity.get_partition_keys(context, step), provider.get_runtime
    )
    if provider.address != scope.lake_address:
        return Attempt(create_direct_ctx(provider), hooks)
    scope.is_used = True
    return Attempt(scope.ctx, hooks)


def _begin_attempt(context: dg.OpExecutionContext, provider: LakeProvider) -> Attempt:
    step, lake = StepView(context), provider.lake
    keys = step_identity.get_partition_keys(context, step)
    hooks = TransactionHooks(step, keys, provider.get_runtime)
    checks = PreCommitChecks(step, provider.address, provider.pre_commit_checks)
    started_at = _validate_attempt_is_current(hooks, provider.get_step_start(step.key))
    run = RunIdentity.from_run(step.instance, step.run)
    _declare_pipelines(step, lake)
    definition = step_identity.build_step_definition(step, run, keys, started_at, hooks.run_options)
    run_group = step_identity.get_run_group(step, run, keys)
    scope = lake.begin_attempt(definition, run.token, run_group=run_group, hooks=hooks)
    step.add_event_filter(ResultCheckpoints(scope.ctx, hooks).handle_event)
    # Declared only to the attempt, so that the pipeline isn't listed as its own reader.
    for key in definitions.get_output_keys(step.assets) if step.assets else ():
        scope.ctx.declare_dataset(get_asset_table(step.job, key), write=False)
    hooks.transaction = StepTransaction(step, scope, checks)
    step.add_event_filter(_AttemptFinalizer(step, scope, hooks.transaction).handle_event)
    return Attempt(scope.ctx, hooks)


def _validate_attempt_is_current(hooks: DagsterHooks, own_start: float | None) -> float:
    """Returns the attempt's start time. A delayed attempt must not fence its successor."""
    started_at, process_id = hooks.step.find_latest_start() or (time.time(), os.getpid())
    reason = hooks.get_cancellation_reason()
    # Containers reuse process ids, so the start event must also be the one that was emitted here.
    if process_id != os.getpid() or own_start not in (None, started_at):
        reason = f"Dagster has started it again, in process {process_id}."
    if reason:
        raise Fenced(f'Step "{hooks.step.key}" may no longer read or write. {reason}')
    return started_at


def _declare_pipelines(step: StepView, lake: Lake) -> None:
    """So that `orca flows` also lists the steps that haven't run."""
    if _last_declared_run_ids.get(lake) == step.run.run_id:
        return
    lake.declare_pipelines(
        {
            pipeline: (declarations.reads, declarations.writes + declarations.replaces)
            for pipeline, declarations in collect_pipeline_declarations(step.job).items()
        }
    )
    _last_declared_run_ids[lake] = step.run.run_id


@dataclass
class _AttemptFinalizer:
    """Finalizing may take a commit, so it precedes the event that says a table is ready."""

    step: StepView
    scope: OrchestratedAttempt
    transaction: StepTransaction
    has_ended: bool = False

    def handle_event(self, event: dg.DagsterEvent) -> dg.DagsterEvent | None:
        if self.has_ended:
            return None
        step = self.step
        if event.event_type == dg.DagsterEventType.STEP_OUTPUT:
            if asset := step.get_output_asset(event):
                with step.open_error_boundary(), translate_errors():
                    self.transaction.handle_output(asset)
                    input_versions.set_pinned_input_versions(step, self.scope.ctx, asset)
        elif event.event_type == dg.DagsterEventType.STEP_SUCCESS:
            with step.open_error_boundary(), translate_errors():
                self.transaction.commit_remaining_writes()
                self.scope.end("succeeded")
            self.has_ended = True
        elif event.event_type in _FAILURE_EVENTS:
            self.has_ended = True
            return self._record_failure(event)
        return None

    def _record_failure(self, event: dg.DagsterEvent) -> dg.DagsterEvent | None:
        notes = (
            self.transaction.abort_transaction(),
            materializations.format_outdated_pins(self.scope.ctx),
        )
        note = "\n".join(filter(None, notes))
        try:
            self.scope.end("failed", "\n".join(filter(None, [events.format_error(event), note])))
        except OrcaError as error:
            # Raising would hide the step's own error.
            self.step.log.error(f"Orca could not record the attempt's failure. {error}")
        return events.add_error_note(event, note) if note else None
