"""Calls the write function that an output's `write_mode` selects."""

from typing import Any

from orca_core import Ctx, Partitions, tables
from orca_core.orchestrator import Outcome
from orca_dagster.asset_options import AssetOptions


def write_rows(
    ctx: Ctx, dataset: str, rows: object, options: AssetOptions, partitions: Partitions | None
) -> Outcome:
    arguments: dict[str, Any] = {
        **options.table_options,
        "partition_by": partitions,
        "on_rerun": options.on_rerun,
    }
    if options.checkpoint is not None:
        arguments["checkpoint"] = options.checkpoint
    match options.write_mode:
        case "overwrite":
            return tables.replace(ctx, dataset, rows, **arguments)
        case "overwrite_dynamic":
            return tables.replace(ctx, dataset, rows, dynamic=True, **arguments)
        case "upsert":
            return tables.upsert(ctx, dataset, rows, **options.upsert_options, **arguments)
        case _:
            # Run-time metadata can select "append" for an output that is declared as a replace.
            return tables.append(ctx, dataset, rows, always_append=True, **arguments)
