"""The functions that change existing rows."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from pyiceberg.expressions import BooleanExpression
from pyiceberg.table import Table

from orca_core.commit.change_source import ChangeSource, MergeOptions
from orca_core.commit.operations.delete import Delete
from orca_core.commit.operations.upsert import Upsert
from orca_core.ctx import Ctx
from orca_core.errors import InvalidOption, InvalidPartition
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import TableWriteOptions
from orca_core.model.commits import Outcome
from orca_core.tables.common import (
    WriteOptions,
    resolve_table,
    resolve_write_options,
    step_function,
    submit_write,
)
from orca_core.tables.conversion import convert_rows
from orca_core.validation import validate_string_list


@step_function
def upsert(
    ctx: Ctx,
    table: str | Table,
    rows: object,
    join_cols: str | Sequence[str] | None = None,
    *,
    sequence_by: str | None = None,
    delete_when: str | BooleanExpression | None = None,
    when_matched_update_all: bool | None = None,
    when_not_matched_insert_all: bool | None = None,
    **options: Unpack[WriteOptions],
) -> Outcome:
    """Updates the rows that have the same key, and inserts the others.

    In Dagster, an argument that is None has its value from the asset's `upsert_options`.

    Args:
        ctx: The step's context.
        table: The dataset name, or a PyIceberg table.
        rows: An Arrow table or stream, a DuckDB relation, or a pandas, Polars, Daft or Spark frame.
        join_cols: The columns of the key. By default, the table's identifier fields.
        sequence_by: The column that orders a key's changes. Keys may then repeat, and the
            highest value wins, within `rows` and against the table.
        delete_when: A filter on `rows`. A row that matches deletes its key.
        when_matched_update_all: Whether to update the rows whose key is in the table. True by
            default.
        when_not_matched_insert_all: Whether to insert the rows whose key isn't. True by default.
        **options: See `WriteOptions`.

    Returns:
        Whether the commit was made, recognised as an earlier attempt's, or skipped, and the
        numbers of inserted, updated and deleted rows.

    Raises:
        InvalidUpsert: A key or sequence value is null or NaN, or different rows have one key
            and, with `sequence_by`, one sequence value.
        ConcurrentWrite: The step read this table, and those rows have changed since.
        CannotTell: A later run has changed keys that can no longer be determined.
    """
    handle = resolve_table(ctx, table, write=True)
    arguments = {
        "join_cols": join_cols,
        "sequence_by": sequence_by,
        "delete_when": delete_when,
        "when_matched_update_all": when_matched_update_all,
        "when_not_matched_insert_all": when_not_matched_insert_all,
    }
    given_arguments = {name: value for name, value in arguments.items() if value is not None}
    defaults = ctx.session.hooks.get_upsert_options(handle.dataset)
    merge_options = _parse_merge_options(handle, {**defaults, **given_arguments})
    table_options, on_rerun = resolve_write_options(ctx, handle, options)
    changes = convert_rows(ctx, handle, rows, table_options)
    source = ChangeSource(changes, table_options, merge_options)
    return submit_write(ctx, handle, Upsert(source, on_rerun), options)


@step_function
def delete(
    ctx: Ctx, table: str | Table, where: str | BooleanExpression, **options: Unpack[WriteOptions]
) -> Outcome:
    """Deletes the rows that match a filter. Neither the filter nor its values are recorded.

    Args:
        ctx: The step's context.
        table: The dataset name, or a PyIceberg table.
        where: A filter, as for `read`. `"true"` matches every row.
        **options: See `WriteOptions`. `partition_by` limits it to the step's partitions.

    Returns:
        Whether the commit was made or recognised as an earlier attempt's, and `rows_deleted`.

    Raises:
        NoSuchDataset: The table doesn't exist.
        InvalidOption: `where` isn't a valid filter on the table's columns.
        ConcurrentWrite: The step read this table, and those rows have changed since.
    """
    handle = resolve_table(ctx, table, write=True)
    _validate_filter("where", where)
    table_options, on_rerun = resolve_write_options(ctx, handle, options)
    partitions = table_options.partitions
    if partitions and partitions.columns and not partitions.keys:
        raise InvalidPartition(
            f"{ctx} deletes from {handle} by {', '.join(partitions.columns)}, and has no partition "
            "keys. Give the step its keys, or omit partition_by to delete from the whole table."
        )
    table_options = TableWriteOptions(partitions, table_properties=table_options.table_properties)
    return submit_write(ctx, handle, Delete(where, table_options, on_rerun), options)


def _parse_merge_options(handle: TableHandle, arguments: Mapping[str, Any]) -> MergeOptions:
    join_columns = arguments.get("join_cols")
    options = MergeOptions(
        join_columns=validate_string_list(
            "join_cols", () if join_columns is None else join_columns
        ),
        sequence_column=arguments.get("sequence_by"),
        delete_when=arguments.get("delete_when"),
        update_matched=bool(arguments.get("when_matched_update_all", True)),
        insert_unmatched=bool(arguments.get("when_not_matched_insert_all", True)),
    )
    if join_columns is not None and not options.join_columns:
        raise InvalidOption(
            f"The upsert to {handle} has no join_cols. Name the columns that identify a row."
        )
    if not isinstance(options.sequence_column, str | None):
        raise InvalidOption(
            f"sequence_by must be the name of one column, got {options.sequence_column!r}. To "
            "order by several, combine them into one."
        )
    if options.delete_when is not None:
        _validate_filter("delete_when", options.delete_when)
    elif not (options.update_matched or options.insert_unmatched):
        raise InvalidOption(
            f"The upsert to {handle} may neither update nor insert. Set when_matched_update_all "
            "or when_not_matched_insert_all to True."
        )
    return options


def _validate_filter(name: str, value: object) -> None:
    if not isinstance(value, str | BooleanExpression) or not str(value).strip():
        raise InvalidOption(
            f'{name} must be a filter such as "id = 7", or a PyIceberg expression, got {value!r}.'
        )
