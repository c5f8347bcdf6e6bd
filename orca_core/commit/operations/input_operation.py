"""The base of the operations that write a step's rows."""

from collections.abc import Iterator
from typing import override

import pyarrow as pa
from pyiceberg.table import Table

from orca_core.commit.planning import PlanningContext, WriteOperation
from orca_core.commit.sources import DataSource
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.rerun import OnRerun
from orca_core.model.row_set import RowSet


class InputOperation(WriteOperation):
    """A rerun compares its input with the step's prior commits."""

    def __init__(self, source: DataSource, on_rerun: OnRerun | None) -> None:
        self.source = source
        self.on_rerun = on_rerun

    @property
    def has_input_rows(self) -> bool:
        """Valid once the table is prepared. A delete counts as having some."""
        return self.source.schema is not None or self.operation_type is OperationType.DELETE

    @property
    def overwrites_schema(self) -> bool:
        return self.source.options.schema_update_mode == "overwrite"

    @property
    def appends_rows(self) -> bool:
        return self.operation_type is OperationType.APPEND

    @override
    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        return self.source.prepare_table(handle, table)

    @override
    def write_files(self, context: PlanningContext) -> None:
        self.source.write_files(context)

    def resolve_operation_type(self, context: PlanningContext) -> None:
        """Sets `operation_type`, if that depends on the table."""

    def is_repeat_of(self, record: CommitRecord, context: PlanningContext) -> bool | None:
        """Returns None if comparing the input with the commit's output files decides it."""
        return None

    def get_scope(self, context: PlanningContext) -> RowSet:
        """Returns the rows that the operation can change."""
        return self.source.get_scope(context).rows

    def get_overwritten_rows(self, context: PlanningContext) -> RowSet:
        """Returns a set that includes every existing row which the operation overwrites."""
        return RowSet()

    def get_written_columns(self, context: PlanningContext) -> list[str]:
        return list(context.config.arrow_schema.names)

    def iter_input_rows(self, context: PlanningContext) -> Iterator[pa.Table]:
        """Yields the written columns of the input, with the table's types."""
        columns = self.get_written_columns(context)
        return (rows.select(columns) for rows in self.source.iter_rows(context))
