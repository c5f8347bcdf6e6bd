"""Detects the writes that leave a table's rows as they are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.types import NestedField

from orca_core.commit.copy_on_write import RewriteResult, RowPredicate
from orca_core.commit.planning import PlanningContext
from orca_core.commit.sources import read_data_files
from orca_core.iceberg.arrow.checksum import compute_row_checksum
from orca_core.iceberg.compat.avro import get_partition_values
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.table_config import TableConfig


def is_table_unchanged(context: PlanningContext) -> bool:
    """Returns whether the commit changes no rows apart from those of the operation itself."""
    base = context.base_changes
    return (
        context.history.current.snapshot is not None
        and not (base.removed_data_files or base.rewritten_data_files)
        and context.config.schema.fields == context.history.config.schema.fields
    )


def has_equal_rows(
    outputs: Sequence[DataFile],
    deletion: RewriteResult,
    predicate: RowPredicate,
    context: PlanningContext,
) -> bool:
    """Returns whether `outputs` hold exactly the rows that `predicate` deleted.

    It compares row counts, null counts, and then single columns whose metrics differ, so it
    seldom reads much unless the rows are equal.
    """
    if sum(file.record_count for file in outputs) != deletion.deleted_row_count:
        return False
    config, old_files = context.config, [live_file.file for live_file in deletion.removed_files]
    if deletion.removes_whole_files and any(
        None not in counts and counts[0] != counts[1]
        for counts in (
            [_sum_null_counts(files, field) for files in (old_files, outputs)]
            for field in config.schema.fields
        )
    ):
        return False

    if deletion.removes_whole_files and _has_changed_partition(old_files, outputs, config):
        return False

    partial_files = set(deletion.partially_matching_files)

    def iter_old_rows(columns: Sequence[str]) -> Iterator[pa.Table]:
        for live_file in deletion.removed_files:
            is_partial = live_file in partial_files
            names = sorted({*columns, *predicate.columns}) if is_partial else columns
            for rows in DataFileReader(config, names).stream_file(live_file):
                yield (rows.filter(predicate.compute_mask(rows)) if is_partial else rows).select(
                    columns
                )

    def iter_new_rows(columns: Sequence[str]) -> Iterator[pa.Table]:
        return read_data_files(outputs, config, columns)

    @cache
    def has_equal_values(*columns: str) -> bool:
        checksum = compute_row_checksum(iter_new_rows(columns))
        return checksum == compute_row_checksum(iter_old_rows(columns))

    if not all(map(has_equal_values, _find_suspect_columns(old_files, outputs, config))):
        return False
    names = config.arrow_schema.names
    column = _find_differing_column(iter_old_rows(names), iter_new_rows(names))
    return column is None or (has_equal_values(column) and has_equal_values(*names))


def _has_changed_partition(
    old_files: Sequence[DataFile], new_files: Sequence[DataFile], config: TableConfig
) -> bool:
    """Compares one column of one partition, which spares a large replace from reading them all."""
    pairs: defaultdict[str, tuple[list[DataFile], list[DataFile]]] = defaultdict(lambda: ([], []))
    for side, files in enumerate((old_files, new_files)):
        for file in files:
            pairs[repr(get_partition_values(file))][side].append(file)
    if len(pairs) == 1 or len({file.spec_id for file in (*old_files, *new_files)}) > 1:
        return False
    for pair in filter(all, pairs.values()):
        if columns := _find_suspect_columns(*pair, config)[:1]:
            old_checksum, new_checksum = (
                compute_row_checksum(read_data_files(files, config, columns)) for files in pair
            )
            return old_checksum != new_checksum
    return False


def _find_suspect_columns(
    old_files: Sequence[DataFile], new_files: Sequence[DataFile], config: TableConfig
) -> list[str]:
    """Returns the columns whose metrics differ, the likeliest and then the smallest first."""
    # Bounds can be truncated and sizes depend on the row order, so they only guide the search.
    ranks = {}
    for field in config.schema.fields:
        old, new = _get_metrics(old_files, field), _get_metrics(new_files, field)
        if old != new:
            ranks[field.name] = old[:2] == new[:2], new[2]
    return sorted(ranks, key=ranks.__getitem__)


def _find_differing_column(left: Iterator[pa.Table], right: Iterator[pa.Table]) -> str | None:
    """Compares equally many rows in order, which is far cheaper than hashing them."""
    right_rows = None
    for left_rows in left:
        while left_rows.num_rows:
            if right_rows is None or not right_rows.num_rows:
                right_rows = next(right)
            count = min(left_rows.num_rows, right_rows.num_rows)
            for name in left_rows.column_names:
                if not left_rows[name][:count].equals(right_rows[name][:count]):
                    return str(name)
            left_rows, right_rows = left_rows[count:], right_rows[count:]
    return None


def _sum_null_counts(files: Sequence[DataFile], field: NestedField) -> int | None:
    counts = [(file.null_value_counts or {}).get(field.field_id) for file in files]
    return None if None in counts else sum(filter(None, counts))


def _get_metrics(
    files: Sequence[DataFile], field: NestedField
) -> tuple[set[bytes | None], set[bytes | None], int]:
    """Returns a column's lower bounds, upper bounds and size in bytes."""
    return (
        {(file.lower_bounds or {}).get(field.field_id) for file in files},
        {(file.upper_bounds or {}).get(field.field_id) for file in files},
        sum((file.column_sizes or {}).get(field.field_id, 0) for file in files),
    )
