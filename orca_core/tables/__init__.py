"""Reads and writes Iceberg tables from a step.

Each function takes the step's `Ctx` and a table: a dataset name that the step declared, or a
PyIceberg `Table` for one outside the warehouse.
"""

import orca_core.iceberg  # noqa: F401 (it must be the first to import PyIceberg)
from orca_core.tables.common import WriteOptions
from orca_core.tables.conversion import add_column_docs
from orca_core.tables.merging import delete, upsert
from orca_core.tables.reading import ReadOptions, batches, read, read_changes, scan
from orca_core.tables.transactions import get_checkpoint, set_checkpoint, transaction
from orca_core.tables.writing import append, append_files, replace, target, to_arrow, write_files

__all__ = [
    "ReadOptions",
    "WriteOptions",
    "add_column_docs",
    "append",
    "append_files",
    "batches",
    "delete",
    "get_checkpoint",
    "read",
    "read_changes",
    "replace",
    "scan",
    "set_checkpoint",
    "target",
    "to_arrow",
    "transaction",
    "upsert",
    "write_files",
]
