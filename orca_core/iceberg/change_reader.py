"""Reads the net difference between two snapshots, from the data files that differ."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.table.snapshots import Snapshot

from orca_core.iceberg.arrow.constants import repeat_constant
from orca_core.iceberg.arrow.masks import mark_indexes
from orca_core.iceberg.arrow.net_rows import ChangeBatch, find_net_positions
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.filters import RowFilter
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.snapshot_diff import FileChange, diff_files, split_at_compactions
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.row_set import ALL_ROWS, MatchResult, RowSet


class ChangeTask(NamedTuple):
    """Rows of one data file that were inserted, or deleted. Picklable."""

    live_file: LiveDataFile
    is_insert: bool
    mask: pa.BooleanArray | None = None
    """A bit for each position in the file. None selects every live row."""

    @property
    def max_row_count(self) -> int:
        return self.live_file.file.record_count if self.mask is None else self.mask.true_count


class ChangeReader:
    """Compares `columns` of the rows that are in `rows` and match `row_filter`."""

    def __init__(
        self,
        config: TableConfig,
        columns: Sequence[str] | None = None,
        rows: RowSet = ALL_ROWS,
        row_filter: RowFilter | None = None,
        projection: pa.Schema | None = None,
    ) -> None:
        """`projection` is the schema of `columns` with only some of their nested fields."""
        self._projection = projection
        self._config, self._rows, self._filter = config, rows, row_filter
        self._columns = config.arrow_schema.names if columns is None else columns
        self._evaluator = RowSetEvaluator(rows, config)
        filter_columns = row_filter.columns if row_filter else ()
        required_columns = [*self._columns, *self._evaluator.columns, *filter_columns]
        self._covered_rows = rows & row_filter.rows if row_filter else rows
        self._reader = DataFileReader(
            config, list(dict.fromkeys(required_columns)), self._covered_rows
        )

    def plan_tasks(
        self, old: Snapshot | None, new: Snapshot | None, history: Iterable[Snapshot] = ()
    ) -> list[ChangeTask]:
        """Returns the net changes from `old` to `new`, deletes first.

        If rows were both added and removed, it reads them to cancel those that were carried over.
        It skips the compactions among `history`, the table's snapshots.
        """
        tasks = self.plan_file_tasks(old, new, history)
        tasks.sort(key=lambda task: task.is_insert)
        if not tasks or tasks[0].is_insert == tasks[-1].is_insert:
            return tasks
        return list(self._cancel_carried_rows(tasks))

    def plan_file_tasks(
        self,
        old: Snapshot | None,
        new: Snapshot | None,
        history: Iterable[Snapshot] = (),
        old_config: TableConfig | None = None,
    ) -> list[ChangeTask]:
        """Reads no rows, so one may be both deleted and inserted. `old` can be another table's."""
        return [
            task
            for pair in reversed(list(split_at_compactions(history, old, new)))
            for change in diff_files(self._config, *pair, self._covered_rows, old_config)
            for task in self._iter_tasks(change)
        ]

    def iter_batches(self, tasks: Sequence[ChangeTask]) -> Iterator[ChangeBatch]:
        """Yields the selected rows of `tasks`, in batches that are not empty."""
        for index, (live_file, is_insert, file_mask) in enumerate(tasks):
            for rows, positions in self._reader.stream_with_positions(live_file, file_mask):
                batch = ChangeBatch(index, is_insert, rows, positions)
                if live_file.match != MatchResult.ALL and self._rows != ALL_ROWS:
                    batch = batch.filter(self._evaluator.compute_mask(batch.rows))
                if self._filter and batch.rows.num_rows:
                    batch = batch.filter(self._filter.compute_mask(batch.rows))
                if batch.rows.num_rows:
                    selected = batch.rows.select(self._columns)
                    yield batch._replace(
                        rows=selected.cast(self._projection) if self._projection else selected
                    )

    def _iter_tasks(self, change: FileChange) -> Iterator[ChangeTask]:
        old, new = change
        if old is None or new is None:
            yield from (ChangeTask(file, file is new) for file in change if file)
            return
        old_mask, new_mask = (
            repeat_constant(True, new.file.record_count) if mask is None else mask
            for mask in map(self._reader.get_live_row_mask, (old, new))
        )
        for is_insert, mask in (
            (False, pc.and_not(old_mask, new_mask)),
            (True, pc.and_not(new_mask, old_mask)),
        ):
            if mask.true_count:
                yield ChangeTask(replace(new, deletes=frozenset()), is_insert, mask)

    def _cancel_carried_rows(self, tasks: Sequence[ChangeTask]) -> Iterator[ChangeTask]:
        max_row_count = sum(task.max_row_count for task in tasks)
        for index, positions in find_net_positions(self.iter_batches(tasks), max_row_count):
            live_file, is_insert, _ = tasks[index]
            mask = mark_indexes(positions, live_file.file.record_count)
            yield ChangeTask(replace(live_file, deletes=frozenset()), is_insert, mask)
