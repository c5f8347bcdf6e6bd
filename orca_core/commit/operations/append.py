"""Appends rows."""

from typing import Self, override

import pyarrow as pa

from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.planning import FileChanges, PlanningContext
from orca_core.commit.sources import FrameSource
from orca_core.iceberg.table_update import TableWriteOptions
from orca_core.model.operation_type import OperationType
from orca_core.model.rerun import OnRerun


class Append(InputOperation):
    operation_type = OperationType.APPEND

    @classmethod
    def create_empty(cls, on_rerun: OnRerun | None = None) -> Self:
        """For a commit that only carries a checkpoint, or reverts a partial commit."""
        return cls(FrameSource(pa.table({}), TableWriteOptions()), on_rerun)

    @override
    def plan_changes(self, context: PlanningContext) -> FileChanges:
        scope = self.source.get_scope(context)
        files = self.source.get_files_to_add(context)
        return FileChanges(added_data_files=files, rows=scope.rows, key_rows=scope.key_rows)
