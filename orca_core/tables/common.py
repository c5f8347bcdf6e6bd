"""The options and argument handling that the table functions share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate, TypedDict, cast

from pyiceberg.table import StaticTable, Table

from orca_core.commit.checkpoints import get_value_names
from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.transaction import submit_operation
from orca_core.ctx import Ctx
from orca_core.errors import InvalidOption, UnsupportedTable
from orca_core.iceberg.environment_catalog import (
    open_object_handle,
    open_table_handle,
    select_table_properties,
)
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import SchemaUpdateMode, TableWriteOptions, UpdateMode
from orca_core.model.checkpoint import encode_checkpoint
from orca_core.model.commits import Outcome
from orca_core.model.partitions import Partitions
from orca_core.model.rerun import OnRerun, parse_on_rerun
from orca_core.validation import validate_option_names, validate_string_list

type PartitionBy = str | Sequence[str] | Partitions | None


class WriteOptions(TypedDict, total=False):
    """The keyword arguments of every write function."""

    partition_by: PartitionBy
    """The columns that hold the step's partition keys. `[]` means the whole table."""
    schema_update_mode: SchemaUpdateMode
    """`"update"` adds and widens columns to fit the rows. The default is `"error"`."""
    partition_spec_update_mode: UpdateMode | None
    """What to do if the table isn't partitioned by `partition_by`. By default, nothing."""
    table_properties: Mapping[str, object]
    """Iceberg table properties to set in the same commit."""
    on_rerun: OnRerun | None
    """What an append does if a prior commit has other rows: `replace`, `append` or `skip`."""
    checkpoint: object
    """The position in the source after these rows, which `get_checkpoint` then returns."""
    partition_spec: Sequence[str] | None
    """The table's layout, such as `["day(ts)", "bucket(16, id)"]`."""
    sort_order: Sequence[str] | None
    """The order of rows in the table's files, such as `["ts desc", "id"]`."""


def step_function[**P, R](
    function: Callable[Concatenate[Ctx, P], R],
) -> Callable[Concatenate[Ctx, P], R]:
    """Validates `ctx`, and lets the orchestrator translate the function's errors."""

    @functools.wraps(function)
    def wrapper(ctx: Ctx, *arguments: P.args, **options: P.kwargs) -> R:
        if not isinstance(ctx, Ctx):
            raise InvalidOption(
                f"ctx of tables.{function.__name__} must be what run.step yields or, in Dagster, "
                f"orca.ctx(context), got a {type(ctx).__name__}."
            )
        with ctx.session.hooks.translate_errors():
            return function(ctx, *arguments, **options)

    return cast(Callable[Concatenate[Ctx, P], R], wrapper)


def resolve_table(ctx: Ctx, table: str | Table, write: bool) -> TableHandle:
    if write and ctx.session.checked_tables is not None:
        raise InvalidOption(
            f"A pre-commit check of {ctx} writes to a table, and checks can only read. Make the "
            "write in an asset, or set pre_commit_checks=False."
        )
    if isinstance(table, StaticTable):
        if write:
            raise UnsupportedTable(
                f"The table at {table.location()} has no catalog to commit to. Load it from one."
            )
        return TableHandle(table.catalog, table.name(), table)
    if isinstance(table, Table):
        return open_object_handle(ctx.catalog, table, will_write=write)
    if not isinstance(table, str) or not table:
        raise InvalidOption(f"table must be a dataset name or a PyIceberg table, got {table!r}.")
    ctx.check_declared(table, write)
    if ctx.catalog is None:
        raise InvalidOption(
            f"{ctx} has no catalog to find {table} in. "
            "Build the Ctx with catalog=, or pass a PyIceberg table."
        )
    # A step's read of its output must see the clone that its write will change.
    return open_table_handle(ctx.catalog, table, will_write=write or table in ctx.declared_writes)


def resolve_partitions(
    ctx: Ctx, handle: TableHandle, partition_by: PartitionBy
) -> Partitions | None:
    if partition_by is None or isinstance(partition_by, Partitions):
        return partition_by
    columns = validate_string_list("partition_by", partition_by)
    partitions = ctx.session.hooks.resolve_partitions(handle.dataset, columns, ctx.keys)
    return dataclasses.replace(partitions, is_step_keys=True)


def resolve_write_options(
    ctx: Ctx, handle: TableHandle, call_options: Mapping[str, object]
) -> tuple[TableWriteOptions, OnRerun | None]:
    validate_option_names(call_options, WriteOptions)
    hooks = ctx.session.hooks
    options = cast(WriteOptions, {**hooks.get_write_options(handle.dataset), **call_options})
    for name in ("schema_update_mode", "partition_spec_update_mode"):
        if not isinstance(mode := options.get(name), str | None):
            raise InvalidOption(f"{name} must be a string, got a {type(mode).__name__}.")
    properties = options.get("table_properties")
    table_options = TableWriteOptions(
        resolve_partitions(ctx, handle, options.get("partition_by")),
        options.get("schema_update_mode", "error"),
        options.get("partition_spec_update_mode"),
        select_table_properties(handle.catalog, {} if properties is None else properties),
        options.get("partition_spec"),
        options.get("sort_order"),
    )
    on_rerun = parse_on_rerun(options.get("on_rerun"))
    return table_options, parse_on_rerun(hooks.resolve_on_rerun(handle.dataset, on_rerun))


def submit_write(
    ctx: Ctx, handle: TableHandle, operation: InputOperation, options: Mapping[str, object]
) -> Outcome:
    """Stages or commits a write, with the checkpoint in its `options`."""
    source, checkpoints = operation.source, {}
    is_partial = not source.is_scoped or (source.options.partitions or Partitions()).columns
    if operation.overwrites_schema and (is_partial or not operation.operation_type.replaces_scope):
        raise InvalidOption(
            f'schema_update_mode="overwrite" needs a replace of all of {handle}, or the rows that '
            'remain would lose columns. Nothing was written. Use "update", or replace the table.'
        )
    if (value := options.get("checkpoint")) is not None:
        names = get_value_names(ctx.keys)
        if names[0] not in ctx.session.checkpoint_versions.get(str(handle), {}):
            raise InvalidOption(
                f"{ctx} sets the checkpoint of {handle} without having read it, so a retry would "
                "load the same rows again. Nothing was written. Call get_checkpoint first, and "
                "fetch from the value that it returns."
            )
        checkpoints = dict.fromkeys(names, encode_checkpoint(value))
    return submit_operation(ctx, handle, operation, checkpoints)
