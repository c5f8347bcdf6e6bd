"""Stores an output."""

import dagster as dg

from orca_core import Partitions
from orca_core.errors import InvalidPartition, SchemaMismatch
from orca_dagster import lifecycle, op_outputs, table_names
from orca_dagster._compat.step_context import get_current_context
from orca_dagster.asset_options import AssetOptions
from orca_dagster.lifecycle import Attempt, LakeProvider
from orca_dagster.partitions import PartitionKeys
from orca_dagster.step_transaction import suspend_transaction
from orca_dagster.writes import write_rows


def store_output(
    output: dg.OutputContext, rows: object, provider: LakeProvider, namespace: str | None
) -> None:
    dataset = table_names.build_output_table_name(output, namespace)
    context, options = get_current_context(), AssetOptions.from_output(output)
    if "partition_field_name_prefix" in output.definition_metadata and context:
        context.log.warning(
            f"{options.owner} has partition_field_name_prefix, which has no effect. Partition "
            "fields keep their names, and new ones are part_<column>."
        )
    if context is None:
        partitions = Partitions()
        if output.has_asset_partitions:
            keys = PartitionKeys(output.asset_partitions_def, output.asset_partition_keys)
            partitions = keys.resolve_partition_expr(dataset, output.definition_metadata)
        write_rows(lifecycle.create_direct_ctx(provider), dataset, rows, options, partitions)
        return
    attempt = lifecycle.get_attempt(context, provider)
    if output.has_asset_key:
        _store_asset(output, rows, dataset, options, attempt)
    else:
        with suspend_transaction(attempt.ctx):
            op_outputs.store_output(output, rows, dataset, options, attempt)


def _store_asset(
    output: dg.OutputContext, rows: object, dataset: str, options: AssetOptions, attempt: Attempt
) -> None:
    owner, keys = options.owner, attempt.hooks.partition_keys
    if rows is None:
        session = attempt.ctx.session
        is_written = session.get_outcomes(dataset) or dataset in session.staged_datasets
        if is_written or options.checkpoint is not None:
            return
        raise SchemaMismatch(
            f"{owner} returned None. Return a frame, or annotate it with -> None if it stores none."
        )
    if keys is None and attempt.hooks.step.partitions_def:
        raise InvalidPartition(f"{owner} is partitioned, and its run isn't. Choose its partitions.")
    metadata, partitions = output.definition_metadata, None
    if "partition_expr" in metadata or options.write_mode == "overwrite":
        partitions = keys.resolve_partition_expr(owner, metadata) if keys else Partitions()
    attempt.hooks.register_output(attempt.ctx, dataset, options)
    write_rows(attempt.ctx, dataset, rows, options, partitions)
