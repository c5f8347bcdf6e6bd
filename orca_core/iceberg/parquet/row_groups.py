"""Selects the row groups of a Parquet file by their column statistics and rows' positions."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from orca_core.iceberg.evaluators import RowSetEvaluator, ValueRange


@dataclass(frozen=True)
class RowGroupRange:
    """Consecutive row groups."""

    indexes: list[int]
    start: int
    """The file position of their first row."""


def select_row_groups(
    footer: pq.FileMetaData,
    evaluator: RowSetEvaluator,
    names_by_id: Mapping[int, str],
    mask: pa.BooleanArray | None,
) -> list[RowGroupRange]:
    """Omits the row groups in which `mask`, or the statistics of `names_by_id`, select no row."""
    if (not names_by_id and mask is None) or footer.num_row_groups == 1:
        return [RowGroupRange(list(range(footer.num_row_groups)), 0)]
    indexes_by_name = {
        column.name: index
        for index, column in enumerate(footer.schema)
        if column.name == column.path
    }
    column_indexes = {field_id: indexes_by_name[name] for field_id, name in names_by_id.items()}
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
    ranges: list[RowGroupRange] = []
    for index, group in enumerate(groups):
        if mask is not None and not mask.slice(starts[index], group.num_rows).true_count:
            continue
        if evaluator.evaluate_ranges(partial(_get_value_range, group, column_indexes)):
            if not ranges or ranges[-1].indexes[-1] < index - 1:
                ranges.append(RowGroupRange([], starts[index]))
            ranges[-1].indexes.append(index)
    return ranges


def _get_value_range(
    group: pq.RowGroupMetaData, column_indexes: Mapping[int, int], field_id: int
) -> ValueRange | None:
    if field_id not in column_indexes:
        return None
    statistics = group.column(column_indexes[field_id]).statistics
    if statistics is None or not statistics.has_min_max or statistics.physical_type == "INT96":
        return None
    low, high = statistics.min_raw, statistics.max_raw
    if isinstance(low, bytes):
        try:
            low, high = low.decode(), high.decode()
        except UnicodeDecodeError:
            # Some writers truncate a bound inside a character.
            return None
    return low, high, not statistics.has_null_count or statistics.null_count > 0
