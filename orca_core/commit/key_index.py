"""A hash index on the key columns of some rows, and the table's rows that it matches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.types import NestedField

from orca_core.commit.sources import PartitionScope
from orca_core.errors import InvalidUpsert
from orca_core.iceberg.arrow import frames
from orca_core.iceberg.arrow.constants import to_scalar
from orca_core.iceberg.arrow.masks import mark_indexes
from orca_core.iceberg.evaluators import RowSetEvaluator, compute_partition_indexes
from orca_core.iceberg.file_io import map_concurrently
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import ORDERED_TYPES, to_physical_values
from orca_core.model.row_set import ALL_ROWS, IntervalSet, RowSet, get_successor

_MAX_POINTS = 1000
"""With more distinct values than this, files are pruned by the range of the keys alone."""
_BITMAP_BITS_PER_KEY = 32
_MAX_BITMAP_BITS = 1 << 23
_MIN_PROBE_ROW_COUNT = 100_000
_PROBED_ROWS_PER_KEY = 8
"""The keys are hashed once for each group of files, so a group must outweigh them."""


@dataclass(frozen=True)
class KeyMatches:
    """The table's rows that have an indexed key, in the order of their files and positions."""

    by_file: Mapping[LiveDataFile, pa.Table]
    """Each row's `position` in its file, the `index` of its key, and optionally its `sequence`."""

    def get_column(self, name: str, data_type: pa.DataType) -> pa.Array:
        chunks = [chunk for matches in self.by_file.values() for chunk in matches[name].chunks]
        return pa.concat_arrays([pa.nulls(0, data_type), *chunks])

    @cached_property
    def indexes(self) -> pa.Array:
        return self.get_column("index", pa.int32())

    def select_keys(self, key_mask: pa.BooleanArray) -> Self:
        """Returns the matches of the indexed rows for which `key_mask` is true."""
        selected = (
            (live_file, matches.filter(key_mask.take(matches["index"])))
            for live_file, matches in self.by_file.items()
        )
        return type(self)({file: matches for file, matches in selected if matches.num_rows})

    def read_rows(self, config: TableConfig, columns: Sequence[str]) -> pa.Table:
        reader = DataFileReader(config, columns)
        tables = (
            rows
            for live_file, matches in self.by_file.items()
            for rows in reader.stream_file(
                live_file, mark_indexes(matches["position"], live_file.file.record_count)
            )
        )
        return pa.concat_tables([frames.create_empty_table(reader.schema), *tables])


class KeyIndex:
    """Finds, for rows of the table, the indexed row that has the same key."""

    def __init__(
        self, rows: pa.Table, fields: Sequence[NestedField], scope: PartitionScope
    ) -> None:
        self._rows, self._fields, self._scope = rows, fields, scope
        self._names = [field.name for field in fields]
        self._evaluator = RowSetEvaluator(scope.rows, scope.config)
        self._key_columns = [column.combine_chunks() for column in self._get_key_columns(rows)]

    @property
    def columns(self) -> set[str]:
        return {*self._names, *self._evaluator.columns}

    @cached_property
    def key_rows(self) -> RowSet:
        """Every row that could have one of the keys."""
        if not self._rows.num_rows:
            return RowSet()
        conjunction = {
            str(field.field_id): _to_interval_set(column)
            for field, column in zip(self._fields, self._key_columns, strict=False)
            if isinstance(field.field_type, ORDERED_TYPES)
        }
        return self._scope.rows & RowSet.from_conjunction(conjunction)

    def find_indexes(self, rows: pa.Table) -> pa.ChunkedArray:
        """Returns, for each of `rows`, the index of the first row with its key, or null."""
        columns = self._get_key_columns(rows)
        indexed, probed = self._key_columns[0], columns[0]
        for own_column, column in zip(self._key_columns[1:], columns[1:], strict=True):
            indexed, probed = (
                _pair_indexes(
                    pc.index_in(first, indexed), pc.index_in(second, own_column), len(indexed)
                )
                for first, second in ((indexed, own_column), (probed, column))
            )
        indexes = pc.index_in(probed, indexed)
        if self._scope.rows == ALL_ROWS:
            return indexes
        return pc.if_else(self._evaluator.compute_mask(rows), indexes, pa.nulls(1)[0])

    def compute_mask(self, rows: pa.Table) -> pa.ChunkedArray:
        return self.find_indexes(rows).is_valid()

    def probe_files(
        self, files: Sequence[LiveDataFile], sequence_field: NestedField | None = None
    ) -> KeyMatches:
        """Reads only the files' key columns, and `sequence_field`."""
        config = self._scope.config
        extra_columns = [sequence_field.name] if sequence_field else []
        reader = DataFileReader(config, sorted({*self.columns, *extra_columns}), self.key_rows)

        def probe_group(group: Sequence[LiveDataFile]) -> dict[LiveDataFile, pa.Table]:
            contents = [self._read_candidates(reader, live_file) for live_file in group]
            all_indexes = self.find_indexes(pa.concat_tables(rows for rows, _ in contents))
            by_file, offset = {}, 0
            for live_file, (rows, positions) in zip(group, contents, strict=True):
                indexes = all_indexes.slice(offset, rows.num_rows)
                offset += rows.num_rows
                if indexes.null_count == len(indexes):
                    continue
                columns = {"position": positions, "index": indexes}
                if sequence_field:
                    columns["sequence"] = to_key_values(rows[sequence_field.name])
                matches = pa.table(columns).filter(indexes.is_valid())
                if (live_row_mask := reader.get_live_row_mask(live_file)) is not None:
                    matches = matches.filter(live_row_mask.take(matches["position"]))
                if matches.num_rows:
                    by_file[live_file] = matches
            return by_file

        min_row_count = max(_MIN_PROBE_ROW_COUNT, _PROBED_ROWS_PER_KEY * self._rows.num_rows)
        groups = list(_iter_file_groups(files, min_row_count))
        results = map_concurrently(probe_group, groups, config.location)
        return KeyMatches({file: rows for result in results for file, rows in result.items()})

    def validate_unique(self, indexes: pa.ChunkedArray, description: str, remedy: str) -> None:
        counts = pc.value_counts(indexes)
        is_repeated = pc.greater(counts.field("counts"), to_scalar(1))
        if duplicates := counts.filter(is_repeated)[:1].to_pylist():
            raise InvalidUpsert(
                f"{duplicates[0]['counts']} {description} {self._scope.dataset} have the key "
                f"{format_values(self._rows, self._names, duplicates[0]['values'])}. Nothing was "
                f"written. {remedy}"
            )

    @cached_property
    def _bitmap(self) -> pa.BooleanArray | None:
        """Marks the low bits of an integer key, to reject most rows without hashing them."""
        keys = self._key_columns[0]
        size = 1 << (_BITMAP_BITS_PER_KEY * len(keys)).bit_length()
        if not pa.types.is_integer(keys.type) or keys.null_count or size > _MAX_BITMAP_BITS:
            return None
        return mark_indexes(_get_low_bits(keys, size), size)

    def _read_candidates(
        self, reader: DataFileReader, live_file: LiveDataFile
    ) -> tuple[pa.Table, pa.ChunkedArray]:
        """Returns the rows that may have one of the keys, deleted or not, and their positions."""
        tables, chunks, bitmap = [frames.create_empty_table(reader.schema)], [], self._bitmap
        for rows, positions in reader.stream_with_positions(LiveDataFile(live_file.file)):
            if bitmap is not None:
                keys = to_key_values(rows[self._names[0]])
                mask = pc.take(bitmap, _get_low_bits(keys, len(bitmap)), boundscheck=False)
                indexes = pc.indices_nonzero(mask)
                rows, positions = rows.take(indexes), positions.take(indexes)
            tables.append(rows)
            chunks.append(positions)
        return pa.concat_tables(tables), pa.chunked_array(chunks, pa.int64())

    def _get_key_columns(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        """Includes each row's partition, so that a backfill equals one run for each key."""
        scope = self._scope
        partitions = compute_partition_indexes(list(scope.key_rows.values()), rows, scope.config)
        return [to_key_values(rows[name]) for name in self._names] + partitions


def to_key_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns physical values that hash equally if they compare equally: -0.0 becomes 0.0."""
    if pa.types.is_floating(column.type):
        return pc.add(column, to_scalar(0).cast(column.type))
    return to_physical_values(column)


def format_values(rows: pa.Table, names: Sequence[str], index: int) -> str:
    return ", ".join(f"{name}={rows[name][index].as_py()}" for name in names)


def _get_low_bits(values: pa.Array, bitmap_size: int) -> pa.Array:
    return pc.bit_wise_and(values, to_scalar(bitmap_size - 1).cast(values.type))


def _pair_indexes(first: pa.Array, second: pa.Array, row_count: int) -> pa.Array:
    return pc.add(pc.multiply(first.cast(pa.int64()), to_scalar(row_count)), second)


def _to_interval_set(column: pa.Array) -> IntervalSet:
    # A prefix usually shows that there are too many values.
    distinct = column[: 2 * _MAX_POINTS].unique()
    if len(distinct) <= _MAX_POINTS and len(distinct := column.unique()) <= _MAX_POINTS:
        values = distinct.cast(pa.int8()) if pa.types.is_boolean(distinct.type) else distinct
        return IntervalSet.from_points(values.to_pylist())
    bounds = pc.min_max(column).as_py()
    return IntervalSet.from_range(bounds["min"], get_successor(bounds["max"]))


def _iter_file_groups(
    files: Sequence[LiveDataFile], min_row_count: int
) -> Iterator[list[LiveDataFile]]:
    group: list[LiveDataFile] = []
    row_count = 0
    for live_file in files:
        group.append(live_file)
        if (row_count := row_count + live_file.file.record_count) >= min_row_count:
            yield group
            group, row_count = [], 0
    if group:
        yield group
