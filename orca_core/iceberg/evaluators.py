"""Evaluates a `RowSet` against rows, data files and manifests."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.conversions import from_bytes
from pyiceberg.manifest import DataFile, ManifestFile
from pyiceberg.partitioning import PartitionField
from pyiceberg.transforms import BucketTransform
from pyiceberg.types import LongType

from orca_core.iceberg.arrow.constants import repeat_constant, to_scalar
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import (
    ORDERED_TYPES,
    PartitionTerm,
    get_units_per_day,
    to_comparable_value,
)
from orca_core.model.row_set import IntervalSet, MatchResult, RowSet, get_successor

_MAX_COMPARISONS = 4
_MAX_HASHED_POINTS = 64

type ValueRange = tuple[Any, Any, bool]
"""A column's lower and upper bounds, and whether it may contain a null."""


class RowSetEvaluator:
    def __init__(self, rows: RowSet, config: TableConfig) -> None:
        self._conjunctions = rows.conjunctions
        self._config = config
        self._terms = {name: PartitionTerm.from_name(name) for name in rows.terms}
        self._types = {
            term.field_id: config.schema.find_type(term.field_id)
            for term in self._terms.values()
            if term.field_id in config.paths
        }

    @property
    def columns(self) -> set[str]:
        """The top-level columns that `compute_mask` requires."""
        return {self._config.paths[field_id][0] for field_id in self._types}

    def compute_mask(self, rows: pa.Table) -> pa.ChunkedArray:
        """For each row, whether it is in the set. Never null."""
        columns = {
            name: term.compute_values(rows, self._config) for name, term in self._terms.items()
        }
        masks = [
            [_compute_interval_mask(columns[name], values) for name, values in conjunction.items()]
            for conjunction in self._conjunctions
        ]
        if not masks or [] in masks:
            return pa.chunked_array([repeat_constant(bool(masks), rows.num_rows)])
        return reduce(pc.or_, (reduce(pc.and_, conjunction) for conjunction in masks))

    def evaluate_file(self, file: DataFile) -> MatchResult:
        def evaluate_term(term: PartitionTerm, values: IntervalSet) -> Iterator[MatchResult]:
            for position, field in self._find_partition_fields(file.spec_id, term):
                value = file.partition[position]
                yield self._evaluate_partition_range(
                    term, values, field, value, value, value is None
                )
            if term.is_identity and isinstance(self._types[term.field_id], ORDERED_TYPES):
                null_count = (file.null_value_counts or {}).get(term.field_id)
                if null_count == file.record_count:
                    yield MatchResult.ALL if values.includes_null else MatchResult.NONE
                elif bounds := get_value_range(file, term.field_id, self._config):
                    yield values.match_range(*bounds, null_count != 0)

        return self._combine_results(evaluate_term)

    def evaluate_ranges(self, get_range: Callable[[int], ValueRange | None]) -> MatchResult:
        """Evaluates the rows for which `get_range` gives bounds by field id, where it has any."""

        def evaluate_term(term: PartitionTerm, values: IntervalSet) -> Iterator[MatchResult]:
            is_ordered = term.is_identity and isinstance(self._types[term.field_id], ORDERED_TYPES)
            if is_ordered and (value_range := get_range(term.field_id)):
                yield values.match_range(*value_range)

        return self._combine_results(evaluate_term)

    def evaluate_manifest(self, manifest: ManifestFile) -> MatchResult:
        def evaluate_term(term: PartitionTerm, values: IntervalSet) -> Iterator[MatchResult]:
            for position, field in self._find_partition_fields(manifest.partition_spec_id, term):
                field_type = field.transform.result_type(self._types[term.field_id])
                summary = manifest.partitions[position] if manifest.partitions else None
                if (
                    summary
                    and summary.lower_bound is not None
                    and summary.upper_bound is not None
                    and isinstance(field_type, ORDERED_TYPES)
                ):
                    low, high = (
                        decode_bound(field_type, summary.lower_bound),
                        decode_bound(field_type, summary.upper_bound),
                    )
                    yield self._evaluate_partition_range(
                        term, values, field, low, high, summary.contains_null
                    )

        return self._combine_results(evaluate_term)

    def _combine_results(
        self, evaluate_term: Callable[[PartitionTerm, IntervalSet], Iterator[MatchResult]]
    ) -> MatchResult:
        overall = MatchResult.NONE
        for conjunction in self._conjunctions:
            match = MatchResult.ALL
            for name, values in conjunction.items():
                term = self._terms[name]
                # A dropped column has no usable metrics.
                results = evaluate_term(term, values) if term.field_id in self._types else iter(())
                match = min(
                    match,
                    next(
                        (result for result in results if result != MatchResult.SOME),
                        MatchResult.SOME,
                    ),
                )
                if match == MatchResult.NONE:
                    break
            overall = max(overall, match)
            if overall == MatchResult.ALL:
                break
        return overall

    def _find_partition_fields(
        self, spec_id: int, term: PartitionTerm
    ) -> list[tuple[int, PartitionField]]:
        fields = enumerate(self._config.specs[spec_id].fields)
        return [(position, field) for position, field in fields if field.source_id == term.field_id]

    def _evaluate_partition_range(
        self,
        term: PartitionTerm,
        values: IntervalSet,
        field: PartitionField,
        low: Any,
        high: Any,
        contains_null: bool,
    ) -> MatchResult:
        """Evaluates `term` against the values of `field` from `low` to `high`."""
        if type(field.transform) is type(term.transform) and field.transform == term.transform:
            if low is None:
                return MatchResult.ALL if values.includes_null else MatchResult.NONE
            return values.match_range(
                to_comparable_value(low), to_comparable_value(high), contains_null
            )
        if not term.is_identity or low is None:
            return MatchResult.SOME
        field_type, source = self._types[term.field_id], PartitionTerm.from_field(field)
        if isinstance(field.transform, BucketTransform):
            intervals = (
                values.get_intervals()
                if len(values.boundaries) <= 2 * _MAX_HASHED_POINTS
                else [(None, None)]
            )
            has_only_points = isinstance(field_type, ORDERED_TYPES) and all(
                start is not None and end == get_successor(start) for start, end in intervals
            )
            if has_only_points and not values.includes_null:
                bucket = field.transform.transform(field_type)
                return (
                    MatchResult.SOME
                    if any(low <= bucket(point) <= high for point, _ in intervals)
                    else MatchResult.NONE
                )
        elif (first := source.get_source_range(low, field_type)) and (
            last := source.get_source_range(high, field_type)
        ):
            return values.match_range(first[0], last[1], contains_null)
        return MatchResult.SOME


def compute_partition_indexes(
    row_sets: Sequence[RowSet], rows: pa.Table, config: TableConfig
) -> list[pa.ChunkedArray]:
    """Returns, for each term on which `row_sets` differ, the index of each row's interval set."""
    index_columns = []
    for name in sorted({term for row_set in row_sets for term in row_set.terms}):
        distinct = dict.fromkeys(
            conjunction[name] for row_set in row_sets for conjunction in row_set.conjunctions
        )
        if len(distinct) > 1:
            starts = sorted(
                (low, index)
                for index, values in enumerate(distinct)
                for low, _ in values.get_intervals()
            )
            lows = [low for low, _ in starts]
            column = PartitionTerm.from_name(name).compute_values(rows, config)
            distinct_values = column.unique().drop_null()
            indexes = [
                starts[bisect_right(lows, to_comparable_value(value)) - 1][1]
                for value in distinct_values.to_pylist()
            ]
            index_columns.append(
                pc.take(pa.array(indexes, pa.int32()), pc.index_in(column, distinct_values))
            )
    return index_columns


def get_value_range(file: DataFile, field_id: int, config: TableConfig) -> tuple[Any, Any] | None:
    """Returns the file's bounds for a field of an ordered type, if it has both."""
    low, high = (file.lower_bounds or {}).get(field_id), (file.upper_bounds or {}).get(field_id)
    if low is None or high is None or field_id not in config.paths:
        return None
    field_type = config.schema.find_type(field_id)
    if not isinstance(field_type, ORDERED_TYPES):
        return None
    return decode_bound(field_type, low), decode_bound(field_type, high)


def decode_bound(field_type: Any, raw: bytes) -> Any:
    if len(raw) == 4 and (units_per_day := get_units_per_day(field_type)) > 1:
        # The column was a date when the file was written.
        return int.from_bytes(raw, "little", signed=True) * units_per_day
    if isinstance(field_type, LongType):
        # It has four bytes if the column was an int when the file was written.
        return int.from_bytes(raw, "little", signed=True)
    return from_bytes(field_type, raw)


def _compute_interval_mask(column: pa.ChunkedArray, values: IntervalSet) -> pa.ChunkedArray:
    is_ordered = pa.types.is_integer(column.type) or pa.types.is_string(column.type)
    is_in_int64_range = all(
        isinstance(boundary, str) or abs(boundary) < 2**63 for boundary in values.boundaries
    )
    if is_ordered and is_in_int64_range and 0 < len(values.boundaries) <= _MAX_COMPARISONS:
        parity = reduce(
            pc.xor,
            (pc.greater_equal(column, to_scalar(boundary)) for boundary in values.boundaries),
        )
        return (pc.invert(parity) if values.is_unbounded_below else parity).fill_null(
            to_scalar(values.includes_null)
        )
    distinct = column.unique()
    is_member = pa.array(
        [to_comparable_value(value) in values for value in distinct.to_pylist()], pa.bool_()
    )
    return pc.is_in(column, distinct.filter(is_member))
