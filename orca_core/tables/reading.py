"""The functions that read a table."""

from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack

import pyarrow as pa
from pyiceberg.expressions import BooleanExpression
from pyiceberg.table import Table

from orca_core.ctx import Ctx
from orca_core.errors import InvalidOption
from orca_core.reads import open_pinned_scan
from orca_core.scan import Scan, Selection
from orca_core.tables.common import PartitionBy, resolve_partitions, resolve_table, step_function
from orca_core.tables.incremental import open_incremental_scan, parse_incremental_mode
from orca_core.validation import validate_option_names, validate_snapshot_id, validate_string_list


class ReadOptions(TypedDict, total=False):
    """The keyword arguments of `scan`, `read` and `batches`."""

    columns: Sequence[str] | None
    """The columns to read. By default, all."""
    where: str | BooleanExpression | None
    """A row filter, as SQL text or as a PyIceberg expression."""
    partition_by: PartitionBy
    """The columns that hold the step's partition keys. Only those partitions are read."""
    snapshot_id: int | None
    """The snapshot to pin if the step has no pin on the table. By default, the current one."""
    incremental: bool | Literal["changes"]
    """`True` reads the rows added since the snapshot that the step's output last consumed.
    `"changes"` reads the rows added and removed, with a column `_change_type`."""


@step_function
def scan(ctx: Ctx, table: str | Table, **options: Unpack[ReadOptions]) -> Scan:
    """Pins the table, so that every attempt of the step reads the same snapshot.

    Args:
        ctx: The step's context.
        table: The dataset name, or a PyIceberg table.
        **options: See `ReadOptions`.

    Returns:
        The selected rows, which can be read in any form, here or on other machines.

    Raises:
        UndeclaredDataset: The step didn't declare that it reads the dataset.
        NoSuchDataset: The table doesn't exist, and the step doesn't write it.
        PinGone: The pinned snapshot has been expired, or its table has been dropped.
        SchemaMismatch: `columns` or `where` names a column that the table lacks.
        CannotReadChanges: With `incremental=True`, rows were removed. With either mode, the
            offset's snapshot has been expired, or its table has been dropped.
    """
    validate_option_names(options, ReadOptions)
    columns = options.get("columns")
    if columns is not None and not (columns := validate_string_list("columns", columns)):
        raise InvalidOption("columns= is empty. Name some columns, or omit it to read all.")
    if (snapshot_id := options.get("snapshot_id")) is not None:
        snapshot_id = validate_snapshot_id("snapshot_id", snapshot_id)
    handle = resolve_table(ctx, table, write=False)
    partitions = resolve_partitions(ctx, handle, options.get("partition_by"))
    selection = Selection(columns, options.get("where"), partitions)
    if mode := parse_incremental_mode(options.get("incremental", False)):
        return open_incremental_scan(ctx, handle, selection, snapshot_id, mode)
    return open_pinned_scan(ctx, handle, selection, snapshot_id)


def read(ctx: Ctx, table: str | Table, **options: Unpack[ReadOptions]) -> pa.Table:
    """Returns the rows of `scan`, which has the same arguments and errors, as an Arrow table."""
    return scan(ctx, table, **options).to_arrow()


def batches(ctx: Ctx, table: str | Table, **options: Unpack[ReadOptions]) -> pa.RecordBatchReader:
    """Returns the rows of `scan`, which has the same arguments and errors, as an Arrow stream."""
    return scan(ctx, table, **options).to_batches()


def read_changes(ctx: Ctx, table: str | Table, **options: Unpack[ReadOptions]) -> pa.Table:
    """Returns the net changes since the snapshot that the step's output last consumed.

    It is `read` with `incremental="changes"`. The last column, `_change_type`, is `DELETE` or
    `INSERT`. Deletes come first, and an update is one of each.
    """
    if parse_incremental_mode(options.setdefault("incremental", "changes")) != "changes":
        raise InvalidOption(
            f"read_changes takes no incremental={options['incremental']!r}. Use tables.read."
        )
    return read(ctx, table, **options)
