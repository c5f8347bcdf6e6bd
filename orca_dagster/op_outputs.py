"""Passes an op's output to the next op, which must get exactly what that run's op returned."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

import dagster as dg
import pyarrow as pa

from orca_core import Partitions, tables
from orca_core.errors import Fenced, InvalidOption, SchemaMismatch
from orca_core.orchestrator import EMPTY_SNAPSHOT_ID, Outcome
from orca_core.scan import Scan
from orca_core.tables.statistics import scan_snapshot
from orca_dagster import materializations, table_names
from orca_dagster._compat.annotations import get_input_types
from orca_dagster.asset_options import AssetOptions, get_option, has_table_options
from orca_dagster.frame_types import FrameType, resolve_frame_type
from orca_dagster.lifecycle import Attempt
from orca_dagster.op_values import StoredValue
from orca_dagster.partitions import validate_no_partition_expr
from orca_dagster.writes import write_rows

_PARTITION_COLUMN = "orca_partition"
"""Separates partitions in the table of an output that names no column for its keys."""
_OUTPUT_KEY = "orca/output"
"""The metadata entry that tells the next op how to load the output."""
_NONE_STATUS = "none"


def store_output(
    output: dg.OutputContext, value: Any, dataset: str, options: AssetOptions, attempt: Attempt
) -> None:
    """A frame is stored as a table, and is pickled if that table wouldn't reproduce it."""
    ctx, frame_type = attempt.ctx, FrameType.from_class(type(value))
    description: dict[str, Any] = {"mapping_key": output.mapping_key}
    metadata: dict[str, Any] = {materializations.STATUS_KEY: _NONE_STATUS}
    if value is None:
        output.add_output_metadata(metadata | {_OUTPUT_KEY: description})
        return
    is_required = has_table_options({**output.definition_metadata, **output.output_metadata})
    is_stream = frame_type is not None and frame_type.is_stream
    is_exact, metadata = False, {}
    if is_required or frame_type or _is_arrow_stream(value):
        try:
            outcome, columns = _store_table(output, value, dataset, options, attempt)
        except (SchemaMismatch, table_names.TableConflictError) as error:
            if is_required or is_stream:
                raise
            ctx.log(f"{options.owner} is pickled, and isn't stored as a table. {error}")
        else:
            metadata = materializations.build_metadata(ctx, dataset, options)
            if options.write_mode == "overwrite":
                description["columns"] = columns
            is_exact = is_required or _is_reproduced(value, outcome, output, dataset, attempt)
    description["frame_type"] = frame_type and frame_type.name
    if not is_exact:
        values_table = table_names.build_value_table_name(output, dataset)
        key_range = table_names.format_key_range(ctx.keys)
        key = "/".join(filter(None, [key_range, output.step_key, output.mapping_key]))
        stored_value = StoredValue.from_value(ctx, values_table, key, output, value)
        description["pickle"] = dataclasses.asdict(stored_value)
    output.add_output_metadata(metadata | {_OUTPUT_KEY: description})


def load_output(
    context: dg.InputContext,
    dataset: str,
    attempt: Attempt,
    options: Mapping[str, Any],
    default_frame_type: str,
) -> object:
    output: Any = context.upstream_output
    metadata = _find_stored_metadata(output, dataset, attempt)
    if metadata.get(materializations.STATUS_KEY) == _NONE_STATUS:
        return None
    description = metadata.get(_OUTPUT_KEY, {})
    returned_type = description.get("frame_type") or default_frame_type
    # Each output that fans in is loaded on its own.
    annotations = [
        typing.get_args(annotation)[0] if typing.get_origin(annotation) is list else annotation
        for annotation in get_input_types(context)
    ]
    if "pickle" in description:
        requested_type = FrameType.from_annotations(annotations, returned_type)
        is_converted = options or (requested_type and requested_type.name != returned_type)
        if metadata.get(materializations.STATUS_KEY, "skipped") == "skipped" or not is_converted:
            if "where" in options:
                raise InvalidOption(
                    f'Input "{context.name}" has "where" metadata, but its value was pickled, and '
                    "only a table can be filtered. Remove it, and filter the value in the op."
                )
            value = StoredValue(**description["pickle"]).load_value(attempt.ctx)
            return _select_columns(context, value, options.get("columns"))
    frame_type = resolve_frame_type(context.name, annotations, returned_type)
    return frame_type.convert_scan(_scan_table(output, dataset, attempt, metadata, options))


def _store_table(
    output: dg.OutputContext, value: Any, dataset: str, options: AssetOptions, attempt: Attempt
) -> tuple[Outcome, list[str]]:
    ctx, step = attempt.ctx, attempt.hooks.step
    if "table" not in output.definition_metadata:
        table_names.validate_unique_op_table(step.job, step.key, dataset)
        table_names.validate_no_asset_owns(ctx, step.key, dataset)
    # A dynamic output's table isn't known until the op gives its mapping key.
    ctx.declare_dataset(dataset, write=True)
    attempt.hooks.register_output(ctx, dataset, options)
    if not ctx.keys:
        validate_no_partition_expr(options.owner, output.definition_metadata)
    partitions, frame_type = _resolve_partitions(output, attempt), FrameType.from_class(type(value))
    if frame_type and frame_type.name in ("pandas", "polars"):
        # The write converts the frame itself, with the types that these libraries can't hold.
        columns = tables.to_arrow(value.head(0)).schema.names
    elif frame_type and frame_type.name == "spark":
        columns = value.columns
    else:
        value = tables.to_arrow(value)
        columns = value.schema.names
    if options.write_mode == "overwrite":
        defaults = {"schema_update_mode": "update" if partitions.columns else "overwrite"}
        options = dataclasses.replace(options, table_options=defaults | dict(options.table_options))
    rows = _add_partition_column(value, partitions)
    return write_rows(ctx, dataset, rows, options, partitions), columns


def _is_arrow_stream(value: object) -> bool:
    """A series or an array exports the interface too, but has a single column and a type."""
    is_column = any(hasattr(type(value), name) for name in ("dtype", "type"))
    return hasattr(value, "__arrow_c_stream__") and not is_column


def _is_reproduced(
    value: Any, outcome: Outcome, output: dg.OutputContext, dataset: str, attempt: Attempt
) -> bool:
    """Whether loading the table gives `value`. A stream has no other form to compare with."""
    frame_type = FrameType.from_class(type(value))
    if frame_type is None or frame_type.is_stream:
        return True
    if frame_type.subclass or outcome.status == "skipped":
        return False
    if frame_type.name == "polars_lazy":
        return True
    partitions = _resolve_partitions(output, attempt)
    scan = scan_snapshot(attempt.ctx, dataset, outcome.snapshot_id, partitions)
    columns = _get_column_names(value)
    if not (columns and set(columns) <= set(scan.columns)):
        return False
    scan = dataclasses.replace(scan, columns=columns)
    # A write of the rows that the table has keeps its files, whose order may differ.
    if not outcome.rows_inserted and not frame_type.convert_scan(scan).equals(value):
        return False
    empty = frame_type.convert_scan(dataclasses.replace(scan, file_scan_tasks=()))
    if frame_type.name != "pandas":
        return bool(empty.schema == value.schema)
    return (
        list(empty.dtypes) == list(value.dtypes)
        and "object" not in map(str, value.dtypes)
        and value.index.names == [None] == value.columns.names
        and value.index.equals(value.reset_index(drop=True).index)
    )


def _select_columns(context: dg.InputContext, value: Any, columns: Any) -> object:
    if columns is None:
        return value
    frame_type = FrameType.from_class(type(value))
    columns = [columns] if isinstance(columns, str) else list(columns)
    if frame_type is None or not set(columns) <= set(_get_column_names(value)):
        raise SchemaMismatch(
            f'Input "{context.name}" selects the columns {columns}, which its '
            f'{type(value).__name__} doesn\'t have. Correct its "columns" metadata, or remove it.'
        )
    return value[columns] if frame_type.name == "pandas" else value.select(columns)


def _get_column_names(frame: Any) -> list[Any]:
    return list(frame.column_names if isinstance(frame, pa.Table) else frame.columns)


def _resolve_partitions(output: dg.OutputContext, attempt: Attempt) -> Partitions:
    metadata, keys = output.definition_metadata, attempt.ctx.keys
    if not keys:
        return Partitions()
    if "partition_expr" not in metadata:
        return Partitions.from_keys(_PARTITION_COLUMN, [table_names.format_key_range(keys)])
    if attempt.hooks.partition_keys is None:
        return Partitions.from_keys(get_option(metadata, "partition_expr"), keys)
    return attempt.hooks.partition_keys.resolve_partition_expr(
        f'Output "{output.name}" of {output.step_key}', metadata
    )


def _add_partition_column(value: Any, partitions: Partitions) -> object:
    if partitions.columns != (_PARTITION_COLUMN,):
        return value
    (partition_key,), frame_type = partitions.keys, FrameType.from_class(type(value))
    if frame_type and frame_type.name == "spark":
        from pyspark.sql import functions

        return value.withColumn(_PARTITION_COLUMN, functions.lit(partition_key))
    rows = tables.to_arrow(value)
    if isinstance(rows, pa.Table):
        return rows.append_column(_PARTITION_COLUMN, pa.repeat(partition_key, rows.num_rows))
    schema = rows.schema.append(pa.field(_PARTITION_COLUMN, pa.string()))
    batches = (
        batch.append_column(_PARTITION_COLUMN, pa.repeat(partition_key, batch.num_rows))
        for batch in rows
    )
    return pa.RecordBatchReader.from_batches(schema, batches)


def _scan_table(
    output: dg.OutputContext,
    dataset: str,
    attempt: Attempt,
    metadata: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Scan:
    if "table" in output.definition_metadata and (output.mapping_key or "[" in output.step_key):
        raise InvalidOption(
            f"The mapped outputs of {output.step_key} share the table {dataset}, so one of them "
            'can\'t be loaded. Omit their "table" metadata, or read it through the resource.'
        )
    returned_columns, snapshot_id = metadata.get(_OUTPUT_KEY, {}).get("columns"), None
    if metadata:
        snapshot_id = int(metadata[materializations.SNAPSHOT_KEY])
        if snapshot_id == EMPTY_SNAPSHOT_ID:
            return Scan(columns=returned_columns or ())
        if metadata[materializations.STATUS_KEY] == "skipped":
            raise Fenced(
                f"{output.step_key} didn't store its output, because a later run had replaced "
                f"{dataset}. Use that run's results, or start a fresh run."
            )
    # Under input_manager_key=, the op's own IO manager may name the table differently.
    attempt.ctx.declare_dataset(dataset, write=False)
    partitions = _resolve_partitions(output, attempt)
    scan = tables.scan(
        attempt.ctx, dataset, partition_by=partitions, snapshot_id=snapshot_id, **options
    )
    if "columns" in options:
        return scan
    columns = [name for name in scan.columns if name != _PARTITION_COLUMN]
    # The table keeps the columns of other runs' partitions.
    if returned_columns and set(returned_columns) <= set(columns):
        columns = returned_columns
    return dataclasses.replace(scan, columns=columns)


def _find_stored_metadata(
    output: dg.OutputContext, dataset: str, attempt: Attempt
) -> Mapping[str, Any]:
    """The metadata that the output was last stored with. Empty if another IO manager stored it."""
    for entries in reversed(attempt.hooks.get_stored_metadata(output)):
        if _OUTPUT_KEY in entries:
            is_match = entries[_OUTPUT_KEY].value["mapping_key"] == output.mapping_key
        else:
            is_none = get_option(entries, materializations.STATUS_KEY) == _NONE_STATUS
            is_match = is_none or get_option(entries, materializations.TABLE_KEY) == dataset
        if is_match:
            return {name: entry.value for name, entry in entries.items()}
    return {}
