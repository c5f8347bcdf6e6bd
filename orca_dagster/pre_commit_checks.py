"""Evaluates an asset's blocking checks on its staged rows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from traceback import format_exception_only
from typing import Any

import dagster as dg

from orca_core import Ctx
from orca_core.errors import CheckFailed, InvalidOption, OrcaError
from orca_dagster._compat.check_steps import CheckStep, StepChecks, get_nested_scope
from orca_dagster._compat.step_context import StepView
from orca_dagster.asset_options import get_option
from orca_dagster.declarations import Declarations, ResourceMarker
from orca_dagster.table_names import find_io_manager, get_asset_table

BEFORE_COMMIT_KEY = "orca/checks_before_commit"
AFTER_COMMIT_KEY = "orca/checks_after_commit"
_OPTION = "pre_commit_checks"


@dataclass
class CheckScope:
    """What a check gets instead of an attempt, while it runs inside the asset's step."""

    ctx: Ctx
    lake_address: object
    is_used: bool = False


def find_check_scope(context: dg.OpExecutionContext) -> CheckScope | None:
    scope = get_nested_scope(context)
    return scope if isinstance(scope, CheckScope) else None


class PreCommitChecks:
    """The blocking checks of one attempt's assets, and their results."""

    def __init__(self, step: StepView, lake_address: object, enabled_by_default: bool) -> None:
        self._step, self._lake_address = step, lake_address
        self._checks = checks = StepChecks(step)
        self._enabled_assets = {
            asset for asset in step.output_names if self._is_enabled(asset, enabled_by_default)
        }
        keys = {key for key in checks.keys if key.asset_key in self._enabled_assets}
        self._sibling_checks = {
            get_asset_table(step.job, key.asset_key): key
            for key in sorted(checks.sibling_keys, reverse=True)
            if self._is_enabled(key.asset_key, enabled_by_default)
        }
        self._inline_keys = keys & checks.inline_keys
        self._check_steps = [
            check_step
            for check_step in (checks.find_steps() if keys else ())
            if check_step.checks & keys and self._can_read_staged_rows(check_step)
        ]
        self._early_keys = self._inline_keys.union(*(s.checks & keys for s in self._check_steps))
        self.assets = {key.asset_key for key in self._early_keys}
        """The assets whose commit depends on a check."""
        self._evaluations: dict[dg.AssetCheckKey, dg.AssetCheckEvaluation] = {}
        # The attempt begins when the step first uses Orca, which may be after it yields a result.
        for evaluation in checks.load_inline_evaluations():
            self.record_inline_evaluation(evaluation)
        self.rejections: list[dg.AssetCheckEvaluation] = []
        """The evaluations of staged rows that have caused `CheckFailed`."""
        self.rejection_note: str | None = None
        """Says which tables are untouched, and how to see the rejected rows."""

    def record_inline_evaluation(self, evaluation: dg.AssetCheckEvaluation) -> None:
        if evaluation.blocking and evaluation.asset_key in self._enabled_assets:
            self._evaluations[evaluation.asset_check_key] = evaluation

    def has_inline_results(self, asset: dg.AssetKey) -> bool:
        """Returns whether the step has yielded the results of all the asset's blocking checks."""
        return all(key in self._evaluations for key in self._inline_keys if key.asset_key == asset)

    def get_failures(self, assets: Collection[dg.AssetKey]) -> list[dg.AssetCheckEvaluation]:
        return [
            evaluation
            for evaluation in self._evaluations.values()
            if evaluation.asset_key in assets
            and not evaluation.passed
            and evaluation.severity == dg.AssetCheckSeverity.ERROR
        ]

    def get_dependencies(self, assets: Collection[dg.AssetKey]) -> set[dg.AssetKey]:
        """Returns the step's outputs that the checks of `assets` need."""
        return {key for step in self._find_steps(assets) for key in step.dependencies}

    def find_sibling_check(self, datasets: Collection[str]) -> dg.AssetCheckKey | None:
        """Returns a check of one of `datasets` that can only run in another op's step."""
        return next(filter(None, map(self._sibling_checks.get, datasets)), None)

    def reject_write(self, key: dg.AssetCheckKey, _: Ctx) -> None:
        """Staged rows don't outlast their step, so the check `key` could never reject them."""
        raise InvalidOption(
            f'Step "{self._step.key}" writes {get_asset_table(self._step.job, key.asset_key)}, but '
            f"the blocking check {key.to_user_string()} covers only the op that produces that "
            "asset. Nothing was written. Pass the rows, or the result of write_files, to that op "
            f"and write them there. To commit unchecked rows, set {_OPTION}=False in the asset's "
            "metadata."
        )

    def validate_rows(
        self, ctx: Ctx, datasets: Collection[str], assets: Collection[dg.AssetKey]
    ) -> None:
        """Raises `CheckFailed` if a check of `assets` rejects the staged rows that `ctx` reads."""
        step = self._step
        staged = {key for key in assets if get_asset_table(step.job, key) in datasets}
        # The step may have stopped early after a failed result, so other checks prove nothing.
        for check_step in () if self.get_failures(assets) else self._find_steps(staged):
            # Dagster skips a check that depends on an optional output which the step omitted.
            if all(key in staged or step.has_yielded(key) for key in check_step.dependencies):
                self._execute_step(check_step, ctx, datasets)
        if failures := self.get_failures(assets):
            self.rejections = self.get_failures(staged)
            reasons = " ".join(map(_format_failure, failures))
            keys = [evaluation.asset_check_key for evaluation in failures]
            raise self._build_error(ctx, datasets, reasons, keys)

    def build_metadata(self, asset: dg.AssetKey, is_recognised: bool) -> dict[str, Any]:
        """Says which of the asset's blocking checks ran before its commit, and which run after."""
        keys = {key for key in self._checks.keys if key.asset_key == asset}
        # An earlier attempt has checked a commit that this one recognises.
        before = keys & (self._early_keys if is_recognised else self._evaluations.keys())
        names = {BEFORE_COMMIT_KEY: before, AFTER_COMMIT_KEY: keys - before}
        return {
            name: ", ".join(sorted(key.name for key in checks))
            for name, checks in names.items()
            if checks
        }

    def _execute_step(self, check_step: CheckStep, ctx: Ctx, datasets: Collection[str]) -> None:
        scope = CheckScope(ctx, self._lake_address)
        result = self._checks.execute_step(check_step, scope)
        keys = check_step.checks & self._early_keys
        if isinstance(result.error, OrcaError) and result.error.retryable:
            raise result.error
        # A check that reads the table in another way has seen the old rows.
        if scope.is_used and any(pin.dataset in datasets for pin in ctx.reads):
            self._evaluations |= {
                evaluation.asset_check_key: evaluation
                for evaluation in result.evaluations
                if evaluation.asset_check_key in keys
            }
        if result.error and not self.get_failures({key.asset_key for key in keys}):
            names = ", ".join(sorted(key.to_user_string() for key in keys))
            cause = "".join(format_exception_only(result.error)).strip().rstrip(".")
            reason = f"The blocking check {names} raised {cause}."
            raise self._build_error(ctx, datasets, reason, keys) from result.error

    def _find_steps(self, assets: Collection[dg.AssetKey]) -> list[CheckStep]:
        return [
            check_step
            for check_step in self._check_steps
            if any(key.asset_key in assets for key in check_step.checks & self._early_keys)
        ]

    def _can_read_staged_rows(self, check_step: CheckStep) -> bool:
        job, declared = self._step.job, Declarations.from_tags(check_step.op.tags)
        if declared.writes or declared.replaces:
            return False
        resources = filter(None, map(job.get_resource, check_step.op.required_resource_keys))
        return any(find_io_manager(job, key) for key in check_step.input_manager_keys) or any(
            issubclass(resource.resource_class, ResourceMarker) or _contains_orca(resource.nested)
            for resource in resources
        )

    def _is_enabled(self, asset: dg.AssetKey, default: bool) -> bool:
        value = get_option(self._step.job.get_asset(asset).metadata, _OPTION)
        if value is not None and not isinstance(value, bool):
            raise InvalidOption(
                f"Asset {asset.to_user_string()} has {_OPTION}={value!r}, which must be True or "
                "False."
            )
        return default if value is None else value

    def _build_error(
        self, ctx: Ctx, datasets: Collection[str], reason: str, keys: Iterable[dg.AssetCheckKey]
    ) -> CheckFailed:
        job, keys = self._step.job, sorted(keys)
        checked_tables = {get_asset_table(job, key.asset_key) for key in keys}
        self.rejection_note = _format_rejection(ctx.run, datasets, checked_tables)
        lines = [reason, self.rejection_note]
        lines += (
            f"{key.to_user_string()} has no partitions_def, so it may be failing on another "
            "partition's rows. If bad partitions block each other's repair, materialize them in "
            "one run as a range, give the check the asset's partitions_def, or launch the repair "
            "without the check."
            for key in keys
            if job.get_asset(key.asset_key).partitions_def
            and key not in self._checks.inline_keys
            and not self._checks.is_partitioned(key)
        )
        return CheckFailed("\n".join(lines))


def _format_rejection(run: int, datasets: Collection[str], checked_tables: Collection[str]) -> str:
    """Says that `datasets` are untouched, and how to see the rows of those that were checked."""
    names = sorted(datasets)
    shown = [name for name in names if name in checked_tables] or names
    commands = " and ".join(f"`orca show {name} --rejected {run}`" for name in shown)
    return (
        f"Nothing was committed: {', '.join(names)} {'are' if names[1:] else 'is'} untouched. "
        f"To see the rejected rows, run {commands}."
    )


def _format_failure(evaluation: dg.AssetCheckEvaluation) -> str:
    partition = f" for partition {evaluation.partition}" if evaluation.partition else ""
    description = f": {evaluation.description.rstrip('. ')}" if evaluation.description else ""
    name = evaluation.asset_check_key.to_user_string()
    return f"The blocking check {name} failed{partition}{description}."


def _contains_orca(resources: Mapping[str, Any]) -> bool:
    return any(
        isinstance(resource, ResourceMarker)
        or _contains_orca(getattr(resource, "nested_resources", {}))
        for resource in resources.values()
    )
