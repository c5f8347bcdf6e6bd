"""Loads an input: an asset's partitions, or another op's output."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import dagster as dg

from orca_core import Partitions, tables
from orca_core.errors import InvalidOption, NoSuchDataset
from orca_core.orchestrator import EMPTY_SNAPSHOT_ID
from orca_core.scan import Scan
from orca_dagster import lifecycle, materializations, op_outputs, table_names
from orca_dagster._compat.annotations import get_input_types
from orca_dagster._compat.step_context import get_current_context
from orca_dagster.asset_options import get_option, parse_read_options
from orca_dagster.frame_types import resolve_frame_type
from orca_dagster.lifecycle import Attempt, LakeProvider
from orca_dagster.partitions import PartitionKeys


def load_input(
    context: dg.InputContext, provider: LakeProvider, namespace: str | None, default_frame_type: str
) -> object:
    upstream, op_context = context.upstream_output, get_current_context()
    attempt = lifecycle.get_attempt(op_context, provider) if op_context else None
    ctx = attempt.ctx if attempt else lifecycle.create_direct_ctx(provider)
    is_asset = context.has_asset_key or bool(upstream and upstream.has_asset_key)
    if not (is_asset or upstream):
        raise InvalidOption(
            f'Input "{context.name}" is neither an asset nor an op\'s output, so it has no table. '
            "Read the table through the resource."
        )
    name = context.name if context.has_input_name else "input"
    options = parse_read_options(name, context.definition_metadata or {})
    if options.get("incremental"):
        if not (attempt and is_asset):
            raise InvalidOption(f'Input "{name}" is incremental, so it must be an asset in a run.')
        attempt.hooks.register_incremental_input(name)
    if upstream and attempt and not is_asset:
        dataset = table_names.build_output_table_name(upstream, namespace)
        return op_outputs.load_output(context, dataset, attempt, options, default_frame_type)

    frame_type = resolve_frame_type(name, get_input_types(context), default_frame_type)
    if upstream and not is_asset:
        dataset, partitions = table_names.build_output_table_name(upstream, namespace), None
    else:
        dataset, partitions = _resolve_asset(context, attempt, namespace)

    def load_frame(partitions: Partitions | None) -> object:
        try:
            scan = tables.scan(ctx, dataset, partition_by=partitions, **options)
        except NoSuchDataset:
            if not (attempt and _is_latest_materialization_empty(attempt, _get_asset_key(context))):
                raise
            scan = Scan(columns=options.get("columns") or ())
        return frame_type.convert_scan(scan)

    if not frame_type.is_keyed:
        return load_frame(partitions)
    if partitions is None or options.get("incremental"):
        raise InvalidOption(
            f'Input "{name}" is annotated as a dict, which needs partitions of {dataset} and no '
            '"incremental" metadata. Annotate it as a frame.'
        )
    return {key: load_frame(_select_key(partitions, key)) for key in partitions.keys}


def _get_asset_key(context: dg.InputContext) -> dg.AssetKey:
    upstream: Any = context.upstream_output
    return context.asset_key if context.has_asset_key else upstream.asset_key


def _resolve_asset(
    context: dg.InputContext, attempt: Attempt | None, namespace: str | None
) -> tuple[str, Partitions | None]:
    key, upstream = _get_asset_key(context), context.upstream_output
    if attempt is None:
        metadata = upstream.definition_metadata if upstream else {}
    else:
        metadata = attempt.hooks.step.job.get_asset(key).metadata
    dataset = table_names.build_asset_table_name(key, metadata, namespace)
    table_names.validate_table_metadata(key, metadata, dataset)
    if attempt:
        table_names.validate_unique_asset_table(attempt.hooks.step.job, key, dataset)
        # An op takes the asset from its job or, in a graph asset, from the op that returns it.
        attempt.ctx.declare_dataset(dataset, write=False)
    return dataset, _resolve_partitions(context, key, metadata, attempt)


def _resolve_partitions(
    context: dg.InputContext, key: dg.AssetKey, metadata: Mapping[str, Any], attempt: Attempt | None
) -> Partitions | None:
    input_metadata, owner = context.definition_metadata or {}, f"Asset {key.to_user_string()}"
    metadata = {**metadata, **input_metadata}
    if attempt is None:
        if not context.has_asset_partitions:
            return None
        keys = PartitionKeys(context.asset_partitions_def, context.asset_partition_keys)
        return keys.resolve_partition_expr(owner, metadata)
    step, step_keys = attempt.hooks.step, attempt.hooks.partition_keys
    definition = step.job.get_asset(key).partitions_def
    if step.assets is None and definition and attempt.ctx.keys:
        keys = PartitionKeys.from_run(
            owner, definition, step.partitions_def, attempt.ctx.keys, step.instance
        )
        partitions = keys.resolve_partition_expr(owner, metadata)
        return dataclasses.replace(partitions, is_step_keys=keys.keys == attempt.ctx.keys)
    if not context.has_asset_partitions:
        if step_keys and ("partition_expr" in input_metadata or not context.has_asset_key):
            partitions = step_keys.resolve_partition_expr(owner, metadata)
            return dataclasses.replace(partitions, is_step_keys=True)
        if "partition_expr" in input_metadata and definition is None:
            raise InvalidOption(
                f'Input "{context.name}" has partition_expr, but neither {key.to_user_string()} '
                f'nor step "{step.key}" is partitioned. Remove it, or set partitions_def.'
            )
        return None
    keys = PartitionKeys(context.asset_partitions_def, context.asset_partition_keys, step.instance)
    partitions = keys.resolve_partition_expr(owner, metadata)
    # So that the partitions of a range become stale individually.
    if step.has_identity_mapping(key):
        return dataclasses.replace(partitions, is_step_keys=True)
    return dataclasses.replace(
        partitions, key_dependencies=step.map_time_partitions(key, attempt.ctx.keys)
    )


def _select_key(partitions: Partitions, key: str) -> Partitions:
    """Each of the step's keys keeps its dependency on `key`, or else depends on no row."""
    dependencies = partitions.key_dependencies
    if partitions.is_step_keys and len(partitions.keys) > 1:
        dependencies = {step_key: [step_key] for step_key in partitions.keys}
    return dataclasses.replace(
        partitions, keys={key: partitions.keys[key]}, key_dependencies=dependencies
    )


def _is_latest_materialization_empty(attempt: Attempt, key: dg.AssetKey) -> bool:
    """A frame with no rows and no column types creates no table."""
    event = attempt.hooks.step.instance.get_latest_materialization_event(key)
    materialization = event and event.asset_materialization
    return bool(
        materialization
        and get_option(materialization.metadata, materializations.SNAPSHOT_KEY)
        == str(EMPTY_SNAPSHOT_ID)
    )
