"""Reads a table's data files as Arrow, projected to one of its schemas.

PyIceberg's reader loads a whole file into memory, and converts null lists and maps of structs to
empty ones, which a rewrite would persist. It is therefore used for ORC only.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import FileScanTask
from pyiceberg.types import NestedField, StructType

from orca_core.errors import UnsupportedTable
from orca_core.iceberg.arrow import defaults, field_ids, frames
from orca_core.iceberg.arrow.cast import cast_to_schema
from orca_core.iceberg.arrow.constants import to_scalar
from orca_core.iceberg.arrow.masks import mark_indexes
from orca_core.iceberg.compat.manifest_records import get_field
from orca_core.iceberg.delete_index import is_equality_delete
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.file_io import (
    CPU_COUNT,
    get_local_path,
    map_concurrently,
    map_on_cores,
    translate_storage_errors,
)
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet import dictionaries, equality_deletes
from orca_core.iceberg.parquet.deletes import PositionDeleteReader
from orca_core.iceberg.parquet.row_groups import RowGroupRange, select_row_groups
from orca_core.iceberg.table_config import LAST_UPDATED_FIELD, ROW_ID_FIELD, TableConfig
from orca_core.iceberg.terms import PartitionTerm
from orca_core.model.row_set import ALL_ROWS, RowSet

_SMALL_FILE_BYTES = 4 << 20
"""Smaller files are fetched in one request, instead of the footer and columns separately."""
_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 1 << 17
_LOCAL_PART_ROWS, _REMOTE_PART_ROWS = 1 << 18, 1 << 21
_MIN_THREADED_ROW_COUNT = 1 << 17
_MAX_ROW_GROUP_BYTES = 1 << 30
STREAMING_OPTIONS: dict[str, Any] = {"buffer_size": 1 << 20, "pre_buffer": False}
"""The `ParquetFile` options that limit memory to one page per column."""


@dataclass(frozen=True)
class _FileColumn:
    """The column of a data file that corresponds to a table column."""

    name: str
    type: pa.DataType
    """The file's type, with nested fields renamed to the table's names by field id."""
    missing_ids: frozenset[int]
    """The nested fields that the table has and the file lacks."""


@dataclass(frozen=True)
class _Part:
    """The rows of a file from the position `start` on, less those that `mask` has removed."""

    start: int
    rows: pa.Table
    mask: pa.BooleanArray | None = None

    def compute_positions(self) -> pa.Int64Array:
        if self.mask is None:
            return pa.arange(self.start, self.start + self.rows.num_rows)
        return pa.arange(self.start, self.start + len(self.mask)).filter(self.mask)


type RowSelector = Callable[[LiveDataFile, pa.Table], pa.Table]
type _FileColumns = dict[int, _FileColumn]


class DataFileReader:
    def __init__(
        self, config: TableConfig, columns: Sequence[str] | None = None, rows: RowSet = ALL_ROWS
    ) -> None:
        """Reads may omit rows outside `rows`: they skip row groups by the bounds of `columns`."""
        self._config = config
        self._evaluator = RowSetEvaluator(rows, config)
        by_name = {field.name: field for field in config.schema.fields}
        self._fields = [by_name[name] for name in (by_name if columns is None else columns)]
        config.validate_types(self._fields, "Select other columns, or use another engine.")
        self.schema = pa.schema([config.arrow_schema.field(field.name) for field in self._fields])
        self._file_columns_by_schema: dict[str, _FileColumns] = {}
        self._position_deletes = PositionDeleteReader(config)
        self._key_readers: dict[tuple[int, ...], tuple[DataFileReader, TableConfig]] = {}
        self._deleted_keys: dict[DataFile, pa.Table] = {}

    def read_files(
        self, files: Sequence[LiveDataFile], select_rows: RowSelector | None = None
    ) -> list[pa.Table]:
        """Returns the files' rows in order. `select_rows` filters each part as it is read."""
        use_threads = len(files) < 2 * CPU_COUNT

        def read_tables(live_file: LiveDataFile) -> list[pa.Table]:
            parts = self._read_live_parts(live_file, use_threads, select_rows is not None)
            return [select_rows(live_file, p.rows) if select_rows else p.rows for p in parts]

        results = map_concurrently(read_tables, files, self._config.location)
        return [rows for tables in results for rows in tables]

    def read_file(self, live_file: LiveDataFile) -> pa.Table:
        return self._concatenate_tables(self.read_files([live_file]))

    def stream_file(
        self, live_file: LiveDataFile, mask: pa.BooleanArray | None = None
    ) -> Iterator[pa.Table]:
        """A file's rows, a few megabytes at a time. `mask` selects some of them by position."""
        return (part.rows for part in self._stream_live_parts(live_file, mask))

    def stream_with_positions(
        self, live_file: LiveDataFile, mask: pa.BooleanArray | None = None
    ) -> Iterator[tuple[pa.Table, pa.Int64Array]]:
        """Like `stream_file`, with the position of each row."""
        parts = self._stream_live_parts(live_file, mask)
        return ((part.rows, part.compute_positions()) for part in parts)

    def get_live_row_mask(self, live_file: LiveDataFile) -> pa.BooleanArray | None:
        """For each position, whether its row hasn't been deleted. None if there are no deletes."""
        if not live_file.deletes:
            return None
        position_files = [file for file in live_file.deletes if not is_equality_delete(file)]
        deleted = self._position_deletes.read_positions(live_file.path, position_files)
        mask = _build_position_mask(deleted, live_file.file.record_count)
        files_by_key: defaultdict[tuple[int, ...], list[DataFile]] = defaultdict(list)
        for file in filter(is_equality_delete, live_file.deletes):
            files_by_key[tuple(file.equality_ids or ())].append(file)
        for key_ids, files in files_by_key.items():
            mask = pc.and_(mask, self._apply_equality_deletes(live_file.file, key_ids, files))
        return mask

    def count_rows(self, live_file: LiveDataFile) -> int:
        """How many of a file's rows haven't been deleted."""
        live_row_mask = self.get_live_row_mask(live_file)
        return (
            live_file.file.record_count if live_row_mask is None else int(live_row_mask.true_count)
        )

    def is_directly_readable(self, live_file: LiveDataFile) -> bool:
        """Returns whether a Parquet reader that matches columns by name reads it correctly."""
        is_flat = not any(
            data_type.num_fields or data_type == pa.uuid() for data_type in self.schema.types
        )
        if live_file.deletes or live_file.file.file_format != FileFormat.PARQUET or not is_flat:
            return False
        with self._open_parquet(live_file.file, footer_only=True) as (_, file_columns):
            file_fields = [
                (source.name, field_ids.normalize_arrow_type(source.type))
                for source in file_columns.values()
            ]
            return file_fields == [(field.name, field.type) for field in self.schema]

    def _apply_equality_deletes(
        self, file: DataFile, key_ids: tuple[int, ...], delete_files: Sequence[DataFile]
    ) -> pa.BooleanArray:
        """Returns a mask of the rows that no key in `delete_files` matches."""
        if key_ids not in self._key_readers:
            key_config = equality_deletes.find_key_config(self._config, key_ids)
            self._key_readers[key_ids] = DataFileReader(key_config), key_config
        reader, key_config = self._key_readers[key_ids]
        for delete_file in delete_files:
            if delete_file not in self._deleted_keys:
                self._deleted_keys[delete_file] = reader.read_file(LiveDataFile(delete_file))
        keys = pa.concat_tables(self._deleted_keys[delete_file] for delete_file in delete_files)
        rows = reader.read_file(LiveDataFile(file))
        return equality_deletes.compute_retained_mask(rows, keys, key_ids, key_config)

    def _inherit_row_lineage(self, rows: pa.Table, live_file: LiveDataFile, start: int) -> pa.Table:
        """Fills the nulls of the selected lineage columns. `start` is the first row's position."""
        if (first_row_id := get_field(live_file.file, "first_row_id")) is None:
            return rows
        for index, field in enumerate(self._fields):
            if field.field_id == ROW_ID_FIELD.field_id:
                inherited = pa.arange(first_row_id + start, first_row_id + start + rows.num_rows)
            elif field.field_id == LAST_UPDATED_FIELD.field_id:
                inherited = live_file.sequence
            else:
                continue
            rows = rows.set_column(index, field.name, pc.coalesce(rows.column(index), inherited))
        return rows

    def _concatenate_tables(self, tables: Sequence[pa.Table]) -> pa.Table:
        return pa.concat_tables(tables) if tables else frames.create_empty_table(self.schema)

    def _iter_live_rows(
        self,
        live_file: LiveDataFile,
        parts: Iterator[_Part],
        file_mask: pa.BooleanArray | None,
        use_threads: bool = False,
    ) -> Iterator[_Part]:
        for part in parts:
            rows = self._inherit_row_lineage(part.rows, live_file, part.start)
            mask = None if file_mask is None else file_mask.slice(part.start, rows.num_rows)
            if mask is not None or rows.schema != self.schema:
                is_threaded = use_threads and rows.num_rows >= _MIN_THREADED_ROW_COUNT
                columns = (map_on_cores if is_threaded else map)(
                    partial(_decode_live_values, mask), rows.columns
                )
                rows = pa.Table.from_arrays(list(columns), schema=self.schema)
            yield _Part(part.start, rows, mask)

    def _read_live_parts(
        self, live_file: LiveDataFile, use_threads: bool, is_filtered: bool
    ) -> Iterator[_Part]:
        is_filtered = is_filtered or bool(live_file.deletes)
        parts = self._read_parts(live_file.file, use_threads, is_filtered)
        mask = self.get_live_row_mask(live_file)
        return self._iter_live_rows(live_file, parts, mask, use_threads)

    def _stream_live_parts(
        self, live_file: LiveDataFile, mask: pa.BooleanArray | None
    ) -> Iterator[_Part]:
        if (live_row_mask := self.get_live_row_mask(live_file)) is not None:
            mask = live_row_mask if mask is None else pc.and_(mask, live_row_mask)
        yield from self._iter_live_rows(live_file, self._stream_parts(live_file.file, mask), mask)

    def _read_parts(self, file: DataFile, use_threads: bool, is_filtered: bool) -> Iterator[_Part]:
        if file.file_format == FileFormat.PARQUET:
            with self._open_parquet(file, read_dictionaries=True, pre_buffer=True) as (
                parquet,
                file_columns,
            ):
                size, row_count = _get_largest_row_group(parquet.metadata)
                if size < _MAX_ROW_GROUP_BYTES:
                    names, group_count = _get_column_names(file_columns), parquet.num_row_groups
                    if is_filtered:
                        # A filter copies the rows, so each part can reuse the last one's memory.
                        is_local = get_local_path(file.file_path)
                        part_rows = _LOCAL_PART_ROWS if is_local else _REMOTE_PART_ROWS
                        group_count = part_rows // max(1, row_count)
                    for groups in self._select_row_groups(parquet, file_columns):
                        parts = (
                            parquet.read_row_groups(indexes, names, use_threads)
                            for indexes in batched(groups.indexes, group_count or 1, strict=False)
                        )
                        projected = (self._project_rows(rows, file_columns, file) for rows in parts)
                        yield from _number_rows(projected, groups.start)
                    return
        yield from self._stream_parts(file)

    def _stream_parts(self, file: DataFile, mask: pa.BooleanArray | None = None) -> Iterator[_Part]:
        if file.file_format != FileFormat.PARQUET:
            yield from _number_rows(self._read_with_pyiceberg(file), 0)
            return
        with self._open_parquet(file, **STREAMING_OPTIONS) as (parquet, file_columns):
            names = _get_column_names(file_columns)
            for groups in self._select_row_groups(parquet, file_columns, mask):
                batches = iter_parquet_batches(parquet, names, groups.indexes)
                projected = (self._project_rows(batch, file_columns, file) for batch in batches)
                yield from _number_rows(projected, groups.start)

    def _select_row_groups(
        self,
        parquet: pq.ParquetFile,
        file_columns: _FileColumns,
        mask: pa.BooleanArray | None = None,
    ) -> list[RowGroupRange]:
        # Statistics are in the file's physical type, which may have another unit or sign.
        filtered_names = self._evaluator.columns
        names_by_id = {
            field.field_id: source.name
            for field, data_type in zip(self._fields, self.schema.types, strict=True)
            if field.name in filtered_names
            and field.field_type.is_primitive
            and (source := file_columns.get(field.field_id))
            and field_ids.normalize_arrow_type(source.type) == data_type
        }
        return select_row_groups(parquet.metadata, self._evaluator, names_by_id, mask)

    @contextmanager
    def _open_parquet(
        self,
        file: DataFile,
        footer_only: bool = False,
        read_dictionaries: bool = False,
        **options: object,
    ) -> Iterator[tuple[pq.ParquetFile, _FileColumns]]:
        with (
            translate_storage_errors(file.file_path),
            self._config.io.new_input(file.file_path).open() as stream,
        ):
            is_small = file.file_size_in_bytes < _SMALL_FILE_BYTES and not footer_only
            source = pa.BufferReader(stream.read()) if is_small else stream
            # Nanoseconds, the default for Spark's INT96 timestamps, overflow outside 1677 to 2262.
            open_file = partial(pq.ParquetFile, source, coerce_int96_timestamp_unit="us", **options)
            parquet = open_file()
            # Schema equality ignores field ids, so the cache key is the schema's text.
            embedded_schema = (parquet.metadata.metadata or {}).get(b"ARROW:schema", b"")
            schema_key = repr(parquet.schema).partition("\n")[2] + embedded_schema.decode()
            if schema_key not in self._file_columns_by_schema:
                self._file_columns_by_schema[schema_key] = self._map_file_columns(
                    parquet.schema_arrow, file
                )
            file_columns = self._file_columns_by_schema[schema_key]
            names = [c.name for c in file_columns.values() if dictionaries.is_binary(c.type)]
            if read_dictionaries and (
                indexes := dictionaries.find_dictionary_columns(parquet.metadata, names)
            ):
                parquet = open_file(metadata=parquet.metadata, read_dictionary=indexes)
            yield parquet, file_columns

    def _map_file_columns(self, schema: pa.Schema, file: DataFile) -> _FileColumns:
        mapping = self._config.metadata.name_mapping()
        by_id = {
            field_ids.get_field_id(file_field): file_field
            for file_field in field_ids.apply_name_mapping(schema, mapping or ())
        }
        if mapping is None and by_id.keys() == {None}:
            raise UnsupportedTable(
                f"{file.file_path} has no field ids, and its table has no name mapping. "
                "Set the table property schema.name-mapping.default."
            )
        names = {key: field.name for key, field in index_by_id(self._config.schema).items()}
        return {
            field.field_id: _FileColumn(
                matching_field.name,
                field_ids.rename_field(matching_field, names).type,
                _find_missing_ids(field, matching_field),
            )
            for field in self._fields
            if (matching_field := by_id.get(field.field_id)) is not None
        }

    def _project_rows(self, rows: pa.Table, file_columns: _FileColumns, file: DataFile) -> pa.Table:
        """Dictionary columns are left for `_iter_live_rows` to decode."""
        columns, schema = [], self.schema
        for index, (field, data_type) in enumerate(zip(self._fields, schema.types, strict=True)):
            if (source := file_columns.get(field.field_id)) is None:
                values = self._get_identity_values(file)
                columns.append(defaults.build_missing_field(field, values, rows.num_rows))
                continue
            column = rows.column(source.name)
            if data_type.num_fields:
                column = field_ids.rename_nested_fields(column, source.type)
            if column.type != data_type and dictionaries.is_encoded(column.type, data_type):
                schema = schema.set(index, schema.field(index).with_type(column.type))
            elif column.type != data_type or data_type.num_fields:
                column = column.cast(options=pc.CastOptions(data_type, allow_time_truncate=True))
            if source.missing_ids:
                values = self._get_identity_values(file)
                chunks = [
                    defaults.fill_missing_fields(chunk, field, source.missing_ids, values)
                    for chunk in column.chunks
                ]
                column = pa.chunked_array(chunks, data_type)
            columns.append(column)
        return pa.Table.from_arrays(columns, schema=schema)

    def _get_identity_values(self, file: DataFile) -> dict[int, object]:
        """The file's identity partition values, by the id of their source field."""
        return {
            field.source_id: file.partition[position]
            for position, field in enumerate(self._config.specs[file.spec_id].fields)
            if PartitionTerm.from_field(field).is_identity
        }

    def _read_with_pyiceberg(self, file: DataFile) -> Iterator[pa.Table]:
        if file.file_format != FileFormat.ORC:
            raise UnsupportedTable(
                f"{file.file_path} is in Avro, which PyIceberg can't read rows from. Rewrite the "
                "table's files as Parquet, with the engine that wrote them."
            )
        projection = Schema(*self._fields)
        scan = ArrowScan(self._config.metadata, self._config.io, projection, AlwaysTrue())
        with translate_storage_errors(file.file_path):
            for batch in scan.to_record_batches([FileScanTask(file)]):
                yield cast_to_schema(pa.Table.from_batches([batch]), projection)


def _build_position_mask(deleted: pa.ChunkedArray, row_count: int) -> pa.BooleanArray:
    """Returns whether each position below `row_count` is absent from `deleted`."""
    in_range = deleted.filter(pc.less(deleted, to_scalar(row_count)))
    return pc.invert(mark_indexes(in_range, row_count))


def _number_rows(tables: Iterator[pa.Table], start: int) -> Iterator[_Part]:
    for rows in tables:
        yield _Part(start, rows)
        start += rows.num_rows


def iter_parquet_batches(
    parquet: pq.ParquetFile, names: Sequence[str], group_indexes: Sequence[int] | None = None
) -> Iterator[pa.Table]:
    size, row_count = _get_largest_row_group(parquet.metadata)
    batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * row_count // max(1, size)))
    indexes = range(parquet.num_row_groups) if group_indexes is None else group_indexes
    # A narrow read takes several row groups at once, unless a nested dictionary could span them.
    group_count = min(batch_rows // max(1, row_count), len(parquet.schema) // max(1, len(names)))
    if group_count < 1 or any(column.name != column.path for column in parquet.schema):
        group_count = 1
    for groups in batched(indexes, group_count, strict=False):
        for batch in parquet.iter_batches(batch_rows, groups, names, use_threads=len(names) > 1):
            yield pa.Table.from_batches([batch])


def _decode_live_values(mask: pa.BooleanArray | None, column: pa.ChunkedArray) -> pa.ChunkedArray:
    # `Table.filter` gathers by index, which is slower than copying runs of rows.
    has_deletes = mask is not None and mask.false_count
    return dictionaries.decode_column(column.filter(mask) if has_deletes else column)


def _find_missing_ids(field: NestedField, file_field: pa.Field) -> frozenset[int]:
    missing_ids = set(index_by_id(field.field_type))
    pending = field_ids.get_child_fields(file_field.type)
    while pending:
        child = pending.pop()
        missing_ids.discard(field_ids.get_field_id(child))
        pending += field_ids.get_child_fields(child.type)
    # The elements of a list and the entries of a map are matched by position, not by id.
    return frozenset(missing_ids & _find_struct_field_ids(field))


def _find_struct_field_ids(field: NestedField) -> set[int]:
    nested_types = (
        nested.field_type for nested in (field, *index_by_id(field.field_type).values())
    )
    structs = (nested for nested in nested_types if isinstance(nested, StructType))
    return {child.field_id for struct in structs for child in struct.fields}


def _get_column_names(file_columns: _FileColumns) -> list[str]:
    return [source.name for source in file_columns.values()]


def _get_largest_row_group(footer: pq.FileMetaData) -> tuple[int, int]:
    """The bytes and rows of the largest row group."""
    groups = (footer.row_group(index) for index in range(footer.num_row_groups))
    return max(((group.total_byte_size, group.num_rows) for group in groups), default=(0, 0))
