"""The identity of a Dagster step in Orca: its name, keys, code version and run group."""

import functools
import hashlib
import inspect
import time
from types import CodeType

import dagster as dg

from orca_core.errors import InvalidOption
from orca_core.orchestrator import StepDefinition
from orca_dagster._compat.definitions import (
    get_node_name,
    get_output_definitions,
    get_output_keys,
    get_source_function,
    get_target_keys,
)
from orca_dagster._compat.instance import find_node_in_run, find_step_start
from orca_dagster._compat.step_context import StepView
from orca_dagster.declarations import Declarations, collect_step_declarations, get_pipeline_name
from orca_dagster.run_identity import RunIdentity
from orca_dagster.run_options import RunOptions


def build_step_definition(
    step: StepView, run: RunIdentity, keys: list[str], started_at: float, options: RunOptions
) -> StepDefinition:
    declarations = collect_step_declarations(step)
    return StepDefinition(
        pipeline=get_pipeline_name(step.job, step.assets),
        name=_get_step_name(step),
        partition=keys[0] if len(keys) == 1 else "",
        keys=keys,
        code=_get_code_version(step),
        reads=declarations.reads,
        writes=declarations.writes,
        replaces=declarations.replaces,
        external_id=step.run.run_id,
        min_attempt=step.retry_number + 1,
        subset=_get_subset_name(step, run.token),
        elapsed_seconds=_compute_elapsed_seconds(step, run, started_at),
        refresh_inputs=options.refresh_inputs,
        full_refresh=options.full_refresh,
    )


def get_partition_keys(context: dg.OpExecutionContext, step: StepView) -> list[str]:
    key_range = step.run_range
    if key_range is None or (step.assets and step.partitions_def is None):
        return []
    keys = [key_range.start] if key_range.start == key_range.end else context.partition_keys
    return [str(key) for key in keys]


def get_run_group(step: StepView, run: RunIdentity, keys: list[str]) -> str:
    if run.backfill_id is None:
        return run.root_run_id
    # Each run of a job's backfill repeats its unpartitioned steps, and none supersedes another.
    if not keys and step.run_range:
        return f"{run.backfill_id}:{step.run_range.start}"
    return run.backfill_id


def _compute_elapsed_seconds(step: StepView, run: RunIdentity, started_at: float) -> float:
    """Counts from the step's first start, which may be hours before its first use of Orca."""
    if step.retry_number or len(run.run_ids) > 1:
        starts = (find_step_start(step.instance, run_id, step.key) for run_id in run.run_ids)
        started_at = next(filter(None, starts), started_at)
    return max(0, time.time() - started_at)


def _get_step_name(step: StepView) -> str:
    """A name that doesn't change with the selection, as an asset's step key does."""
    if step.assets is None:
        return step.key
    name = get_node_name(step.assets)
    if sum(get_node_name(other) == name for other in step.job.assets_defs) > 1:
        # Several assets were made from one op or graph.
        name += f"({get_target_keys(step.assets)[0].to_user_string()})"
    return name + step.path_in_asset


def _get_subset_name(step: StepView, first_run_id: str) -> str:
    """Dagster splits a multi-asset into several steps where another asset lies between its own."""
    if step.assets is None or not step.assets.can_subset:
        return ""
    _validate_no_shared_writes(step, step.assets)
    if first_run_id == step.run.run_id:
        return step.node
    return find_node_in_run(step.instance, first_run_id, step.assets)


def _validate_no_shared_writes(step: StepView, assets: dg.AssetsDefinition) -> None:
    """The parts share a name, so each would treat the other's commit as an earlier attempt's."""
    declared, target_keys = Declarations.from_tags(step.op.tags), get_target_keys(assets)
    parts = (get_target_keys(other) == target_keys for other in step.job.selected_assets_defs)
    if (shared_datasets := declared.writes + declared.replaces) and sum(parts) > 1:
        raise InvalidOption(
            f'Dagster runs "{get_node_name(assets)}" as several steps, since other assets lie '
            f"between its own, and each of them may write {shared_datasets[0]}. Make that table "
            "one of its assets, or split the multi-asset yourself."
        )


def _get_code_version(step: StepView) -> str:
    """Returns the code versions of the step's outputs, or else a hash of its function."""
    keys = get_output_keys(step.assets) if step.assets else []
    versions = [step.job.get_asset(key).code_version for key in keys]
    if not any(versions):
        versions = [output.code_version for output in get_output_definitions(step.op)] or [None]
    code = getattr(inspect.unwrap(get_source_function(step.op)), "__code__", None)
    return ",".join(sorted({version or (_hash_code(code) if code else "") for version in versions}))


@functools.lru_cache(maxsize=256)
def _hash_code(code: CodeType) -> str:
    """Hashes the loaded code, since its source file may have changed."""
    constants = [
        _hash_code(constant)
        if isinstance(constant, CodeType)
        else sorted(map(repr, constant))
        if isinstance(constant, frozenset)
        else repr(constant)
        for constant in code.co_consts
    ]
    components = (code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants)
    return hashlib.sha256(repr(components).encode()).hexdigest()[:16]
