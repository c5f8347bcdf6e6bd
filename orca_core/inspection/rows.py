"""Reads a table's rows outside a step, so that nothing is pinned or recorded."""

from collections.abc import Sequence
from numbers import Integral

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.expressions import BooleanExpression
from pyiceberg.table import Table

from orca_core.errors import InvalidOption
from orca_core.iceberg.table_lookup import load_existing_table
from orca_core.inspection.rejected_rows import open_rejected_rows
from orca_core.inspection.time_travel import AsOf, resolve_snapshot_id
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, TableSnapshot
from orca_core.reads import open_scan
from orca_core.scan import Scan, Selection
from orca_core.state import State
from orca_core.validation import validate_string_list


def read_rows(
    catalog: Catalog,
    state: State,
    dataset: str,
    columns: Sequence[str] | None,
    where: str | BooleanExpression | None,
    limit: int | None,
    as_of: AsOf | None,
    rejected: int | str | None,
) -> pa.Table:
    """See `Lake.read`."""
    if columns is not None and not (columns := validate_string_list("columns", columns)):
        raise InvalidOption("columns must name at least one column, or be None to read all.")
    if limit is not None:
        validate_limit(limit)
    selection = Selection(columns, where)
    if rejected is not None:
        if as_of is not None:
            raise InvalidOption("Rejected rows are in no snapshot. Pass as_of or rejected.")
        reader = open_rejected_rows(catalog, state, dataset, selection, rejected)
        return reader.read_all() if limit is None else _read_first_rows(reader, int(limit))
    scan = open_scan_as_of(state, load_existing_table(catalog, dataset), dataset, selection, as_of)
    return scan.to_arrow() if limit is None else _read_first_rows(scan.to_batches(), int(limit))


def validate_limit(limit: object) -> None:
    if isinstance(limit, bool) or not isinstance(limit, Integral) or int(limit) < 0:
        raise InvalidOption(f"limit must be an integer >= 0, got {limit!r}.")


def open_scan_as_of(
    state: State,
    table: Table,
    dataset: str,
    selection: Selection,
    as_of: AsOf | None,
    parameter: str = "as_of",
) -> Scan:
    """A past snapshot has the schema that it was written with, as in Iceberg's time travel."""
    if as_of is None:
        snapshot_id = table.metadata.current_snapshot_id or EMPTY_SNAPSHOT_ID
    else:
        snapshot_id = resolve_snapshot_id(state, table, dataset, as_of, parameter)
    pin = TableSnapshot(table.location(), snapshot_id, dataset)
    return open_scan(table, pin, selection, "The read")


def _read_first_rows(reader: pa.RecordBatchReader, limit: int) -> pa.Table:
    schema, batches, row_count = reader.schema, [], 0
    with reader:
        while row_count < limit and (batch := next(reader, None)) is not None:
            batches.append(batch.slice(0, limit - row_count))
            row_count += batches[-1].num_rows
    return pa.Table.from_batches(batches, schema)
