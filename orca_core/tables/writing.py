"""The functions that append and replace rows."""

from collections.abc import Mapping
from typing import Unpack

import pyarrow as pa
from pyiceberg.table import Table

from orca_core.commit.file_source import AnyFiles, FileSource
from orca_core.commit.operations.append import Append
from orca_core.commit.operations.replace import Replace
from orca_core.commit.sources import DataSource
from orca_core.commit.worker import Target, WrittenFile
from orca_core.ctx import Ctx
from orca_core.errors import InvalidOption, InvalidPartition
from orca_core.iceberg.arrow import frames
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.commits import Outcome
from orca_core.model.rerun import OnRerun
from orca_core.tables.common import (
    WriteOptions,
    resolve_table,
    resolve_write_options,
    step_function,
    submit_write,
)
from orca_core.tables.conversion import create_source


@step_function
def append(
    ctx: Ctx,
    table: str | Table,
    rows: object,
    *,
    always_append: bool = False,
    **options: Unpack[WriteOptions],
) -> Outcome:
    """Adds rows exactly once, and creates the table if needed.

    Args:
        ctx: The step's context.
        table: The dataset name, or a PyIceberg table.
        rows: An Arrow table or stream, a DuckDB relation, or a pandas, Polars, Daft or Spark frame.
        always_append: If False, and the step declared the dataset in `replaces=`, this is
            `replace`.
        **options: See `WriteOptions`.

    Returns:
        Whether the commit was made, recognised as an earlier attempt's, or skipped.

    Raises:
        RerunMismatch: A prior commit has other rows, and `on_rerun` isn't set.
        ConcurrentWrite: The step read this table, and those rows have changed since.
        SchemaMismatch: The rows don't fit the table's schema.
        RowsOutsidePartition: Some rows belong to none of the step's partitions.
        Fenced: The attempt may no longer commit.
    """
    handle = resolve_table(ctx, table, write=True)
    table_options, on_rerun = resolve_write_options(ctx, handle, options)
    source = create_source(ctx, handle, rows, table_options)
    if always_append:
        return submit_write(ctx, handle, Append(source, on_rerun), options)
    return _append_source(ctx, handle, source, on_rerun, options)


@step_function
def replace(
    ctx: Ctx,
    table: str | Table,
    rows: object,
    *,
    dynamic: bool = False,
    **options: Unpack[WriteOptions],
) -> Outcome:
    """Replaces the step's partitions atomically. The arguments and result are those of `append`.

    With `dynamic=True`, it replaces the Iceberg partitions that the rows fall in instead.

    Raises:
        UnsafeReplace: Without `partition_by`, it would remove rows of other partition keys.
        ConcurrentWrite: The step read this table, and those rows have changed since.
    """
    handle = resolve_table(ctx, table, write=True)
    table_options, on_rerun = resolve_write_options(ctx, handle, options)
    source = create_source(ctx, handle, rows, table_options)
    if dynamic:
        return submit_write(ctx, handle, Replace(source, on_rerun, dynamic=True), options)
    return _replace_source(ctx, handle, source, on_rerun, options)


@step_function
def target(ctx: Ctx, table: str | Table, **options: Unpack[WriteOptions]) -> Target:
    """Returns what workers need for `write_files`. `append_files` inherits its options."""
    handle = resolve_table(ctx, table, write=True)
    worker_target = Target.from_handle(handle, resolve_write_options(ctx, handle, options)[0])
    ctx.session.get_table_state(handle).target_options = dict(options)
    return worker_target


def to_arrow(rows: object) -> pa.Table | pa.RecordBatchReader:
    """Converts any input that the write functions accept to an Arrow table or stream."""
    return frames.to_arrow(rows)


def write_files(target: Target, rows: object) -> list[WrittenFile]:
    """Writes rows as data files, on any machine. Only `append_files` adds them to the table.

    Args:
        target: The result of `tables.target`.
        rows: An Arrow table or stream, a DuckDB relation, or a pandas, Polars or Daft frame.

    Returns:
        The files, which can be pickled.

    Raises:
        SchemaMismatch: The rows don't fit the table's schema.
        RowsOutsidePartition: Some rows belong to none of the step's partitions.
    """
    if not isinstance(target, Target):
        raise InvalidOption(
            f"target must be what tables.target(ctx, dataset) returns, got a "
            f"{type(target).__name__}."
        )
    return target.write_rows(rows)


@step_function
def append_files(
    ctx: Ctx,
    table: str | Table,
    files: AnyFiles,
    *,
    copy: bool = True,
    **options: Unpack[WriteOptions],
) -> Outcome:
    """Commits files as `append` commits rows, with the same result and errors.

    Args:
        ctx: The step's context.
        table: The dataset name, or a PyIceberg table.
        files: Results of `write_files`, and paths of Parquet files.
        copy: If False, a Parquet file that fits the table is registered in place, and must never
            be changed or deleted afterwards.
        **options: See `WriteOptions`.
    """
    handle = resolve_table(ctx, table, write=True)
    inherited_options = ctx.session.get_table_state(handle).target_options
    table_options, on_rerun = resolve_write_options(ctx, handle, {**inherited_options, **options})
    return _append_source(ctx, handle, FileSource(files, table_options, copy), on_rerun, options)


def _append_source(
    ctx: Ctx,
    handle: TableHandle,
    source: DataSource,
    on_rerun: OnRerun | None,
    options: Mapping[str, object],
) -> Outcome:
    if ctx.replaces(handle.dataset):
        ctx.session.hooks.validate_replacing_append(handle.dataset)
        return _replace_source(ctx, handle, source, on_rerun, options)
    return submit_write(ctx, handle, Append(source, on_rerun), options)


def _replace_source(
    ctx: Ctx,
    handle: TableHandle,
    source: DataSource,
    on_rerun: OnRerun | None,
    options: Mapping[str, object],
) -> Outcome:
    partitions = source.options.partitions
    if partitions and partitions.columns and not partitions.keys:
        raise InvalidPartition(
            f"{ctx} replaces {handle} by {', '.join(partitions.columns)}, and has no partition "
            "keys. Give the step a partition= or the run partitions=, or pass partition_by=[] to "
            "replace the whole table."
        )
    return submit_write(ctx, handle, Replace(source, on_rerun), options)
