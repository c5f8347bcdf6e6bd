"""Compares the input of a write with the rows of prior commits, as multisets."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa
from pyiceberg.manifest import DataFile

from orca_core.commit.operations.input_operation import InputOperation
from orca_core.commit.planning import PlanningContext
from orca_core.commit.sources import read_data_files
from orca_core.iceberg.arrow.checksum import compute_row_checksum, contains_rows
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.model.commits import CommitRecord


class RowComparison:
    def __init__(self, operation: InputOperation, context: PlanningContext) -> None:
        self._operation, self._context = operation, context
        self._files: dict[int, list[DataFile] | None] = {}

    @property
    def input_row_count(self) -> int:
        return self._input_checksum[0]

    def has_same_rows(self, record: CommitRecord) -> bool:
        if (is_repeat := self._operation.is_repeat_of(record, self._context)) is not None:
            return is_repeat
        if record.summary.skipped_keys:
            evaluator = RowSetEvaluator(record.rows, self._context.config)
            in_scope = (rows.filter(evaluator.compute_mask(rows)) for rows in self._iter_input())
            input_checksum = compute_row_checksum(in_scope)
        else:
            input_checksum = self._input_checksum
        if (files := self._find_files([record])) is None:
            return record.row_count == input_checksum[0] and self._is_input_in_table(record)
        if _count_rows(files) != input_checksum[0]:
            return False
        return compute_row_checksum(self._iter_file_rows(files)) == input_checksum

    def contains_prior_rows(self, records: Sequence[CommitRecord]) -> bool:
        files = self._find_files(records)
        if files is None or (row_count := _count_rows(files)) > self.input_row_count:
            return False
        total = row_count + self.input_row_count
        return not row_count or contains_rows(
            self._iter_input(), self._iter_file_rows(files), total
        )

    def is_contained_in(self, records: Sequence[CommitRecord]) -> bool:
        files = self._find_files(records)
        if files is None or (row_count := _count_rows(files)) < self.input_row_count:
            return False
        total = row_count + self.input_row_count
        return contains_rows(self._iter_file_rows(files), self._iter_input(), total)

    def find_differing_columns(self, records: Sequence[CommitRecord]) -> list[str] | None:
        """Returns the columns in which the commits have values that the input lacks.

        Returns None if their files are no longer available.
        """
        if (files := self._find_files(records)) is None:
            return None
        total = _count_rows(files) + self.input_row_count
        return [
            name
            for name in self._columns
            if not contains_rows(
                (rows.select([name]) for rows in self._iter_input()),
                read_data_files(files, self._context.config, [name]),
                total,
            )
        ]

    def _is_input_in_table(self, record: CommitRecord) -> bool:
        """The table's current rows are the only evidence once a commit's files are deleted."""
        files = self._context.history.current.find_files(record.rows)
        reader = DataFileReader(self._context.config, self._columns)
        table_rows = (rows for live_file in files for rows in reader.stream_file(live_file))
        total = _count_rows([live_file.file for live_file in files]) + self.input_row_count
        return contains_rows(table_rows, self._iter_input(), total)

    @cached_property
    def _columns(self) -> list[str]:
        return self._operation.get_written_columns(self._context)

    @cached_property
    def _input_checksum(self) -> tuple[int, int]:
        return compute_row_checksum(self._iter_input())

    def _iter_input(self) -> Iterator[pa.Table]:
        return self._operation.iter_input_rows(self._context)

    def _iter_file_rows(self, files: Sequence[DataFile]) -> Iterator[pa.Table]:
        return read_data_files(files, self._context.config, self._columns)

    def _find_files(self, records: Sequence[CommitRecord]) -> list[DataFile] | None:
        all_files = []
        for record in records:
            if record.snapshot_id not in self._files:
                self._files[record.snapshot_id] = self._context.history.find_output_files(record)
            if (files := self._files[record.snapshot_id]) is None:
                return None
            all_files += files
        return all_files


def _count_rows(files: Sequence[DataFile]) -> int:
    return sum(file.record_count for file in files)
