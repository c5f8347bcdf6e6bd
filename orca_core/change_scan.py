"""A picklable read of the net difference between two snapshots."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.table import DataScan
from pyiceberg.table.snapshots import Snapshot

from orca_core.errors import InvalidOption, SchemaMismatch
from orca_core.iceberg.arrow import frames
from orca_core.iceberg.arrow.constants import repeat_constant
from orca_core.iceberg.change_reader import ChangeReader, ChangeTask
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.table_config import TableConfig
from orca_core.scan import Scan

if TYPE_CHECKING:
    import polars as pl

CHANGE_TYPE_COLUMN = "_change_type"


@dataclass(frozen=True)
class ChangeScan(Scan):
    """The rows that one snapshot has and another lacks, or the reverse. Deletes come first."""

    tasks: Sequence[ChangeTask] = ()
    has_change_type: bool = True
    """Whether the rows end with the column `_change_type`."""

    @classmethod
    def from_scan(
        cls,
        scan: Scan,
        old: Snapshot | None,
        history: Iterable[Snapshot] = (),
        *,
        has_change_type: bool = True,
    ) -> Self:
        """Plans the net changes to the selected rows and columns of `scan` since `old`.

        If files were both added and removed, it reads them once to cancel carried-over rows.

        Args:
            scan: The scan of the new snapshot. Both snapshots are read with its schema.
            old: The old snapshot, or None for an empty table. It need not be an ancestor.
            history: The table's snapshots, which allow it to skip compactions.
            has_change_type: Whether to add the column `_change_type`.

        Returns:
            The changes.

        Raises:
            SchemaMismatch: `scan` already has a column `_change_type`.
            StorageError: A manifest or data file cannot be read.
        """
        if has_change_type and CHANGE_TYPE_COLUMN in scan.columns:
            raise SchemaMismatch(
                f"Changes are read with a column {CHANGE_TYPE_COLUMN}, but the table has one of "
                "that name. Rename it, or omit it from columns=."
            )
        changes = cls(**_get_scan_fields(scan), has_change_type=has_change_type)
        if scan.config is None:
            return changes
        tasks = changes._create_change_reader(scan.config).plan_tasks(old, scan.snapshot, history)
        return replace(changes, tasks=tasks)

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the selected columns and, if requested, `_change_type`."""
        schema = super().schema
        if self.has_change_type:
            return schema.append(pa.field(CHANGE_TYPE_COLUMN, pa.string()))
        return schema

    def has_changes(self) -> bool:
        """Returns whether there is any row. It stops reading at the first."""
        return any(rows.num_rows for rows in self._iter_tables())

    def has_deletes(self) -> bool:
        """Returns whether any row was deleted. It stops reading at the first."""
        deletes = [task for task in self.tasks if not task.is_insert]
        return replace(self, tasks=deletes).has_changes()

    def split(self, count: int) -> list[Self]:
        """Splits the changes by data file. See `Scan.split`."""
        # A task is identified by object, since one path can have both inserts and deletes.
        files = [replace(task.live_file) for task in self.tasks]
        indexes = {id(live_file): index for index, live_file in enumerate(files)}
        splits = (
            sorted(indexes[id(live_file)] for live_file in split.file_scan_tasks or ())
            for split in self._scan_files(files).split(count)
        )
        return [replace(self, tasks=[self.tasks[index] for index in split]) for split in splits]

    def to_arrow(self) -> pa.Table:
        """Reads all changes into memory. See `Scan.to_arrow`."""
        if all(task.is_insert and task.mask is None for task in self.tasks):
            rows = self._scan_files([task.live_file for task in self.tasks]).to_arrow()
            return self._add_change_type(rows, is_insert=True)
        return pa.concat_tables([frames.create_empty_table(self.schema), *self._iter_tables()])

    def to_polars(self) -> pl.DataFrame:
        """Reads all changes into a Polars frame. See `Scan.to_polars`."""
        return frames.to_polars(self.to_arrow())

    def to_lazy_polars(self) -> pl.LazyFrame:
        """Reads the changes when the frame is collected. See `Scan.to_lazy_polars`."""
        return frames.to_lazy_polars(self._iter_tables, self.schema)

    def to_iceberg(self) -> DataScan:
        """Always raises `InvalidOption`, because a PyIceberg scan reads a whole snapshot."""
        raise InvalidOption(
            "to_iceberg() does not support an incremental read. Use to_arrow() or to_batches()."
        )

    def _plan_files(self) -> Sequence[LiveDataFile]:
        return [task.live_file for task in self.tasks]

    def _plan_for_engine(self) -> Self:
        # The tasks are the plan, and each split would carry a copy of `file_scan_tasks`.
        return replace(super()._plan_for_engine(), file_scan_tasks=None)

    def _skip_files(self, may_match: Callable[[DataFile], bool]) -> Self:
        paths = {f.path for f in super()._skip_files(may_match).file_scan_tasks or ()}
        return replace(self, tasks=[task for task in self.tasks if task.live_file.path in paths])

    def _iter_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return (batch.select(columns) for batch in self.to_batches())

    def _iter_tables(self) -> Iterator[pa.Table]:
        if self.config:
            for batch in self._create_change_reader(self.config).iter_batches(self.tasks):
                yield self._add_change_type(self._prune_nested_fields(batch.rows), batch.is_insert)

    def _create_change_reader(self, config: TableConfig) -> ChangeReader:
        return ChangeReader(config, self.columns, self.rows, self.filter, self.projection)

    def _add_change_type(self, rows: pa.Table, is_insert: bool) -> pa.Table:
        if not self.has_change_type:
            return rows
        values = repeat_constant("INSERT" if is_insert else "DELETE", rows.num_rows)
        return rows.append_column(CHANGE_TYPE_COLUMN, values)

    def _scan_files(self, files: Sequence[LiveDataFile]) -> Scan:
        return replace(Scan(**_get_scan_fields(self)), file_scan_tasks=files)


def _get_scan_fields(scan: Scan) -> dict[str, Any]:
    return {field.name: getattr(scan, field.name) for field in fields(Scan)}
