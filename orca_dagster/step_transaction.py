"""Commits a step's outputs when their checks allow it, and only then reports them to Dagster."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, override

import dagster as dg

from orca_core import Ctx, tables
from orca_core.errors import CheckFailed, OrcaError
from orca_core.orchestrator import Outcome
from orca_dagster._compat.checks import REJECTED_KEY
from orca_dagster._compat.event_buffer import AssetEvent, EventBuffer
from orca_dagster._compat.step_context import StepView
from orca_dagster.errors import translate_errors
from orca_dagster.hooks import DagsterHooks
from orca_dagster.pre_commit_checks import PreCommitChecks
from orca_dagster.table_names import get_asset_table

if TYPE_CHECKING:
    from orca_core.run import OrchestratedAttempt


@contextmanager
def suspend_transaction(ctx: Ctx) -> Iterator[None]:
    """Commits writes at once. An op's output needs that, as its event names the snapshot."""
    session = ctx.session
    with session.lock:
        transaction, session.transaction = session.transaction, None
        try:
            yield
        finally:
            session.transaction = transaction


class TransactionHooks(DagsterHooks):
    """Connects an attempt's commits to its `StepTransaction`."""

    transaction: StepTransaction

    @override
    def get_validator(self, datasets: Sequence[str]) -> Callable[[Ctx], None] | None:
        return self.transaction.get_validator(datasets)

    @override
    def on_commit(self, ctx: Ctx, dataset: str, outcome: Outcome) -> None:
        super().on_commit(ctx, dataset, outcome)
        self.transaction.record_outcome(dataset, outcome)


class StepTransaction:
    """Stages the writes of a multi-asset, or of an asset with blocking checks.

    Dagster builds a materialization as soon as an output is stored. While the output's rows are
    only staged, the event is deferred, so the event log never names rows that aren't committed.
    """

    def __init__(self, step: StepView, scope: OrchestratedAttempt, checks: PreCommitChecks) -> None:
        self._step, self._scope, self._checks = step, scope, checks
        self._datasets = {key: get_asset_table(step.job, key) for key in step.output_names}
        self._is_atomic = bool(
            len(self._datasets) > 1
            and not (step.assets and step.assets.can_subset)
            and not step.starts_downstream_early
        )
        self._stored_assets: set[dg.AssetKey] = set()
        self._exit_stack = ExitStack()
        self._buffer = EventBuffer(step)
        self._rejection: CheckFailed | None = None
        self._buffer.intercept_events(self._should_defer, self._handle_event)
        self._begin_transaction()

    def get_validator(self, datasets: Sequence[str]) -> Callable[[Ctx], None] | None:
        if check := self._checks.find_sibling_check(datasets):
            return partial(self._checks.reject_write, check)
        assets = {
            key for key in self._datasets if self._is_atomic or self._datasets[key] in datasets
        }
        return (
            partial(self._validate_rows, datasets, assets) if assets & self._checks.assets else None
        )

    def record_outcome(self, dataset: str, outcome: Outcome) -> None:
        for asset in (key for key in self._datasets if self._datasets[key] == dataset):
            if metadata := self._checks.build_metadata(asset, outcome.status == "recognised"):
                self._step.add_asset_metadata(asset, metadata)

    def handle_output(self, asset: dg.AssetKey) -> None:
        """Call it when the step yields `asset`, before an IO manager stores it."""
        if not self._is_staged(asset):
            self._scope.finalize_table(get_asset_table(self._step.job, asset))
        elif self._step.starts_downstream_early:
            self._stored_assets.add(asset)
            self._commit_if_ready()

    def commit_remaining_writes(self) -> None:
        """Call it when the step's code has succeeded."""
        self._stored_assets.update(self._datasets)
        self._commit_writes()
        self._flush_events()

    def abort_transaction(self) -> str | None:
        """Call it when the step has failed. Returns a note for its error, if there is one."""
        note = None
        if self._get_failed_assets():
            # A result failed, and the step ended before its other outputs or results.
            with suppress(OrcaError):
                self._exit_stack.close()
            note = str(self._rejection) if self._rejection else None
        self._exit_stack.__exit__(OrcaError, OrcaError("The step has failed."), None)
        self._report_rejections()
        return note

    def _begin_transaction(self) -> None:
        if self._is_atomic or self._checks.assets:
            self._exit_stack.enter_context(tables.transaction(self._scope.ctx))

    def _should_defer(self, event: AssetEvent) -> bool:
        asset = event.asset_key
        is_evaluation = isinstance(event, dg.AssetCheckEvaluation)
        if is_evaluation and asset in self._checks.assets and asset not in self._stored_assets:
            return True
        return self._is_pending(asset)

    def _is_pending(self, asset: dg.AssetKey) -> bool:
        """Whether the asset's rows, or those of a parent in this step, are not yet committed."""
        parents = self._step.job.get_asset(asset).parent_keys - {asset}
        return self._is_staged(asset) or any(map(self._buffer.has_materialization, parents))

    def _handle_event(self, event: AssetEvent) -> None:
        if isinstance(event, dg.AssetCheckEvaluation):
            self._checks.record_inline_evaluation(event)
        elif self._step.has_yielded(event.asset_key):
            self._stored_assets.add(event.asset_key)
        if self._buffer.get_assets():
            with self._step.open_error_boundary(), translate_errors():
                self._commit_if_ready()
                self._flush_events()

    def _commit_if_ready(self) -> None:
        if not (staged := self._get_staged_assets()):
            return
        required = (
            self._datasets if self._is_atomic else staged | self._checks.get_dependencies(staged)
        )
        is_complete = all(
            key in self._stored_assets and self._checks.has_inline_results(key) for key in required
        )
        # A multi-asset commits when its code has succeeded, but Dagster would fail the step first.
        if is_complete and (not self._is_atomic or self._get_failed_assets()):
            self._commit_writes()
            self._begin_transaction()

    def _commit_writes(self) -> None:
        staged = self._get_staged_assets()
        self._exit_stack.close()
        for asset in staged & self._stored_assets:
            self._scope.finalize_table(self._datasets[asset])

    def _flush_events(self) -> None:
        for asset in self._buffer.get_assets():
            if asset in self._stored_assets and not self._is_pending(asset):
                self._buffer.flush_events(asset)

    def _is_staged(self, asset: dg.AssetKey) -> bool:
        return self._datasets.get(asset) in self._scope.ctx.session.staged_datasets

    def _get_staged_assets(self) -> set[dg.AssetKey]:
        return set(filter(self._is_staged, self._datasets))

    def _get_failed_assets(self) -> set[dg.AssetKey]:
        """Returns the assets whose failed results reject the staged writes."""
        staged = self._get_staged_assets()
        assets = self._datasets if staged and self._is_atomic else staged
        return {evaluation.asset_key for evaluation in self._checks.get_failures(assets)}

    def _validate_rows(
        self, datasets: Sequence[str], assets: Collection[dg.AssetKey], ctx: Ctx
    ) -> None:
        try:
            self._checks.validate_rows(ctx, datasets, assets)
        except CheckFailed as error:
            self._rejection = error
            raise

    def _report_rejections(self) -> None:
        """A passed result is dropped, or a re-execution from asset failure would omit its check."""
        evaluations = [*self._buffer.discard_events(), *self._checks.rejections]
        failures = {e.asset_check_key: e for e in evaluations if not e.passed}
        note = self._checks.rejection_note or "The step failed, so its rows were not committed."
        for evaluation in failures.values():
            self._buffer.emit_rejection(evaluation, {REJECTED_KEY: note})
