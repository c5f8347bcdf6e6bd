"""A picklable read of one snapshot, with conversions to Arrow and to each engine's frames."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import pyarrow as pa
from pyiceberg.expressions import BooleanExpression
from pyiceberg.manifest import DataFile
from pyiceberg.table import DataScan, Table
from pyiceberg.table.snapshots import Snapshot

from orca_core.errors import InvalidOption, NoSuchDataset
from orca_core.iceberg import key_formats, partition_keys
from orca_core.iceberg.arrow import frames
from orca_core.iceberg.arrow.projection import find_leaf_names, select_fields
from orca_core.iceberg.evaluators import RowSetEvaluator, get_value_range
from orca_core.iceberg.file_io import get_local_path
from orca_core.iceberg.filters import RowFilter, expressions
from orca_core.iceberg.filters.post_filtered_scan import PostFilteredScan
from orca_core.iceberg.manifests import LiveDataFile, ManifestIndex
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.snapshot_log import get_summary_properties
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import NANOSECOND_TYPES
from orca_core.model.partitions import Partitions
from orca_core.model.row_set import ALL_ROWS, MatchResult, RowSet
from orca_core.model.snapshots import ReadCoverage
from orca_core.model.summary import get_property

if TYPE_CHECKING:
    import daft
    import duckdb
    import pandas as pd
    import polars as pl
    import pyspark.sql

    from orca_core.iceberg.arrow.duckdb_frames import ValueRanges

_SPLIT_BYTES = 64 << 20
"""The approximate size of the data files that one task of Spark or Daft reads."""
_FILE_OPEN_COST_BYTES = 4 << 20
"""What each file adds to the size of a split, as in Spark's own file sources."""


@dataclass(frozen=True)
class Selection:
    """The column projection, row filter and partitions of a read."""

    columns: Sequence[str] | None = None
    where: str | BooleanExpression | None = None
    partitions: Partitions | None = None


@dataclass(frozen=True)
class Scan:
    """Selected rows of one snapshot. Picklable, and independent of catalog and state database."""

    config: TableConfig | None = None
    """None for a table that doesn't exist yet, which reads as empty."""
    snapshot: Snapshot | None = None
    columns: Sequence[str] = ()
    rows: RowSet = ALL_ROWS
    """The rows of the requested partitions."""
    filter: RowFilter | None = None
    keys: tuple[str, ...] | None = None
    key_rows: Mapping[str, RowSet] = field(default_factory=dict)
    """The input rows of each partition key, for a step with several keys."""
    file_scan_tasks: Sequence[LiveDataFile] | None = None
    """The data files of a split. None means that they are planned from the manifests."""
    projection: pa.Schema | None = None
    """The schema of `columns` with only the selected nested fields, if any are omitted."""

    @classmethod
    def from_snapshot(
        cls, table: Table, snapshot: Snapshot | None, schema_id: int | None, selection: Selection
    ) -> Self:
        config, partitions = TableConfig.from_table(table, schema_id), selection.partitions
        columns, projection = config.arrow_schema.names, None
        if selection.columns is not None:
            schema = select_fields(config.schema, selection.columns)
            columns = schema.names
            if any(field != config.arrow_schema.field(field.name) for field in schema):
                projection = schema
        key_rows = partition_keys.compute_key_rows(partitions, config.schema) if partitions else {}
        rows = RowSet.union(key_rows.values()) if partitions and partitions.columns else ALL_ROWS
        if partitions:
            key_formats.validate_key_formats(partitions, rows, ManifestIndex(config, snapshot))
        where = (
            None if selection.where is None else RowFilter.from_expression(selection.where, config)
        )
        keys = tuple(partitions.keys) if partitions and partitions.columns else None
        rows_by_step_key = (
            dict(key_rows) if partitions and partitions.is_step_keys and len(key_rows) > 1 else {}
        )
        for key, upstream_keys in partitions.key_dependencies.items() if partitions else ():
            rows_by_step_key[key] = RowSet.union(
                key_rows[name] for name in upstream_keys if name in key_rows
            )
        return cls(
            config, snapshot, columns, rows, where, keys, rows_by_step_key, projection=projection
        )

    @property
    def coverage(self) -> ReadCoverage:
        """The partitions and row filter that lineage records for this scan."""
        if self.filter is None:
            return ReadCoverage(self.rows, self.keys, key_rows=self.key_rows)
        rows = self.rows & self.filter.rows
        # The columns of steps' partition keys are in summaries already.
        properties = get_summary_properties(self.snapshot) if self.snapshot else {}
        key_field_ids = RowSet.loads(get_property(properties, "rows") or "[]").terms
        redacted_rows = self.rows & self.filter.rows.remove_bounds(key_field_ids)
        return ReadCoverage(
            rows, self.keys, self.filter.text, self.key_rows, redacted_rows=redacted_rows
        )

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the selected columns, which have the null type without a table."""
        if self.config is None:
            return pa.schema(dict.fromkeys(self.columns, pa.null()))
        return self.projection or DataFileReader(self.config, self.columns).schema

    def split(self, count: int) -> list[Self]:
        """Splits the scan by data file, for parallel workers.

        Args:
            count: The number of splits, at least 1.

        Returns:
            `count` scans of similar size in bytes, which together contain each row exactly once.
            Some are empty if there are fewer than `count` data files.

        Raises:
            InvalidOption: `count` is not a positive integer.
            StorageError: A manifest cannot be read.
        """
        if not isinstance(count, int) or count < 1:
            raise InvalidOption(f"count must be an integer >= 1 to split a scan, got {count!r}.")
        splits: list[tuple[int, int, list[LiveDataFile]]] = [
            (0, index, []) for index in range(count)
        ]
        for live_file in sorted(
            self._plan_files(), key=lambda live_file: -live_file.file.file_size_in_bytes
        ):
            size, index, files = splits[0]
            files.append(live_file)
            heapq.heapreplace(splits, (size + live_file.file.file_size_in_bytes, index, files))
        return [replace(self, file_scan_tasks=files) for _, _, files in splits]

    def to_arrow(self) -> pa.Table:
        """Reads all rows into memory.

        Returns:
            An Arrow table with `schema`.

        Raises:
            StorageError: A manifest or data file cannot be read.
            UnsupportedTable: The snapshot has Avro data files.
        """
        return self._read_files(self._plan_files())

    def to_batches(self) -> pa.RecordBatchReader:
        """Streams the rows in bounded memory.

        Returns:
            A single-use reader with `schema`. Iterating it raises the errors of `to_arrow`.
        """
        return pa.RecordBatchReader.from_batches(
            self.schema, (batch for rows in self._iter_tables() for batch in rows.to_batches())
        )

    def to_pandas(self) -> pd.DataFrame:
        """Reads all rows into a pandas frame.

        Returns:
            A frame in which integer and boolean columns that contain nulls have nullable dtypes,
            and columns that the default dtypes can't represent, such as maps, have Arrow dtypes.

        Raises:
            StorageError: A manifest or data file cannot be read.
            UnsupportedTable: The snapshot has Avro data files.
        """
        return frames.to_pandas(self.to_arrow())

    def to_polars(self) -> pl.DataFrame:
        """Reads all rows into a Polars frame.

        Returns:
            A frame in which maps are lists of key-value structs.

        Raises:
            StorageError: A manifest or data file cannot be read.
            UnsupportedTable: The snapshot has Avro data files.
        """
        files = self._plan_files()
        if paths := self._get_directly_readable_paths(files):
            return frames.scan_parquet_with_polars(paths, self.schema).collect()
        return frames.to_polars(self._read_files(files))

    def to_lazy_polars(self) -> pl.LazyFrame:
        """Plans the data files now, and reads their rows when the frame is collected.

        Returns:
            A lazy frame with the types of `to_polars`. It can be collected repeatedly.

        Raises:
            StorageError: A manifest or a Parquet footer cannot be read.
        """
        files = self._plan_files()
        if paths := self._get_directly_readable_paths(files):
            return frames.scan_parquet_with_polars(paths, self.schema)
        return frames.to_lazy_polars(replace(self, file_scan_tasks=files)._iter_tables, self.schema)

    def to_duckdb(
        self, connection: duckdb.DuckDBPyConnection | None = None
    ) -> duckdb.DuckDBPyRelation:
        """Plans the data files now. Each query streams only the files and columns that it needs.

        Args:
            connection: The relation's connection. By default, the one that `duckdb.sql` uses.

        Returns:
            A relation that can be queried repeatedly.

        Raises:
            NoSuchDataset: The scan has no columns, because its table does not exist yet.
            StorageError: A manifest cannot be read.
        """
        from orca_core.iceberg.arrow.duckdb_frames import to_duckdb

        return to_duckdb(self._plan_for_engine()._iter_matching_batches, self.schema, connection)

    def to_daft(self) -> daft.DataFrame:
        """Plans the data files now. Each query reads only the files and columns that it needs.

        Returns:
            A lazy frame that can be evaluated repeatedly.

        Raises:
            NoSuchDataset: The scan has no columns, because its table does not exist yet.
            StorageError: A manifest cannot be read.
        """
        from orca_core.iceberg.arrow.daft_frames import to_daft

        return to_daft(self._plan_for_engine()._plan_split_readers, self.schema)

    def to_spark(
        self, session: pyspark.sql.SparkSession | None = None, split_count: int | None = None
    ) -> pyspark.sql.DataFrame:
        """Plans the data files now, for Spark's executors to read.

        Args:
            session: The frame's session. By default, the active one, or else a new one.
            split_count: The number of partitions. By default, one for each 64 MiB of files.

        Returns:
            A lazy frame that can be evaluated repeatedly. UUIDs are strings, and times are
            microseconds since midnight.

        Raises:
            InvalidOption: `split_count` is not a positive integer.
            NoSuchDataset: The scan has no columns, because its table does not exist yet.
            StorageError: A manifest cannot be read.
        """
        from orca_core.iceberg.arrow.spark_frames import to_spark

        readers = self._plan_for_engine()._plan_split_readers(self.schema.names, None, split_count)
        return to_spark(readers, self.schema, session)

    def to_iceberg(self) -> DataScan:
        """Converts the scan for engines that accept PyIceberg scans, such as Ray.

        Returns:
            A PyIceberg scan with the same snapshot, schema, columns and row filter.

        Raises:
            NoSuchDataset: The table does not exist yet.
            InvalidOption: The scan is a result of `split`, or PyIceberg can't express its filter.
        """
        if self.config is None:
            raise NoSuchDataset(
                "to_iceberg() requires an existing table. Use to_arrow(), which returns no rows."
            )
        if self.file_scan_tasks is not None:
            raise InvalidOption(
                "to_iceberg() does not support a result of split(). Use to_arrow() or to_batches()."
            )
        # With only this snapshot in the metadata, PyIceberg binds filters to the pinned schema.
        schema_id = self.config.schema.schema_id
        only = [self.snapshot.model_copy(update={"schema_id": schema_id})] if self.snapshot else []
        snapshot_id = self.snapshot.snapshot_id if self.snapshot else None
        metadata = self.config.metadata.model_copy(
            update={"snapshots": only, "current_snapshot_id": snapshot_id}
        )
        where = expressions.to_expression(self.rows, self.config)
        if self.filter:
            where &= expressions.to_expression(self.filter.root, self.config)
        scan_class = PostFilteredScan if self.filter and self.filter.has_float_column else DataScan
        return scan_class(
            metadata,
            self.config.io,
            where,
            find_leaf_names(self.projection) if self.projection else tuple(self.columns),
            case_sensitive=expressions.is_case_sensitive(self.config.schema),
            snapshot_id=snapshot_id,
        )

    def _plan_files(self) -> Sequence[LiveDataFile]:
        if self.file_scan_tasks is not None or self.config is None:
            return self.file_scan_tasks or ()
        return ManifestIndex(self.config, self.snapshot).find_files(self.coverage.rows)

    def _plan_for_engine(self) -> Self:
        if not self.schema.names:
            raise NoSuchDataset(
                "The scan has no columns, which DuckDB, Daft and Spark require. If its table "
                "doesn't exist yet, name them with columns=, or use to_arrow()."
            )
        return replace(self, file_scan_tasks=self._plan_files())

    def _plan_split_readers(
        self, columns: Sequence[str], where: str | None, split_count: int | None = None
    ) -> list[Callable[[], Iterator[pa.RecordBatch]]]:
        """Skips the files that have no row which matches `where`, and filters no rows by it."""
        scan = self
        if where and self.config:
            # The engine accepts some literals that Orca rejects, and evaluates the filter itself.
            with suppress(InvalidOption):
                rows = RowFilter.from_expression(where, self.config).rows
                evaluate_file = RowSetEvaluator(rows, self.config).evaluate_file
                scan = self._skip_files(lambda file: evaluate_file(file) != MatchResult.NONE)
        if split_count is None:
            sizes = [live_file.file.file_size_in_bytes for live_file in scan._plan_files()]
            total_bytes = sum(sizes) + len(sizes) * _FILE_OPEN_COST_BYTES
            split_count = max(1, min(len(sizes), math.ceil(total_bytes / _SPLIT_BYTES)))
        return [partial(split._iter_batches, columns) for split in scan.split(split_count)]

    def _iter_matching_batches(
        self, columns: Sequence[str], may_match: Callable[[ValueRanges], bool] | None
    ) -> Iterator[pa.RecordBatch]:
        """Skips the files whose bounds for `columns` fail `may_match`."""
        if may_match is None or (config := self.config) is None:
            return self._iter_batches(columns)
        # DuckDB gets a zoned nanosecond timestamp in microseconds, unlike its bounds.
        field_ids = {
            field.name: field.field_id
            for field in config.schema.fields
            if field.name in columns and not isinstance(field.field_type, NANOSECOND_TYPES)
        }

        def evaluate_file(file: DataFile) -> bool:
            ranges = {name: get_value_range(file, i, config) for name, i in field_ids.items()}
            return may_match({name: bounds for name, bounds in ranges.items() if bounds})

        return self._skip_files(evaluate_file)._iter_batches(columns)

    def _skip_files(self, may_match: Callable[[DataFile], bool]) -> Self:
        return replace(self, file_scan_tasks=[f for f in self._plan_files() if may_match(f.file)])

    def _iter_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        projection = self.projection and pa.schema(map(self.projection.field, columns))
        return iter(replace(self, columns=columns, projection=projection).to_batches())

    def _read_files(self, files: Sequence[LiveDataFile]) -> pa.Table:
        if self.config is None or not files:
            return frames.create_empty_table(self.schema)
        reader, evaluator = self._create_reader_and_evaluator(self.config, files)
        is_filtered = self.filter or any(live_file.match != MatchResult.ALL for live_file in files)
        if is_filtered:
            tables = reader.read_files(files, partial(self._select_rows, evaluator))
        else:
            tables = [self.filter_and_project(rows) for rows in reader.read_files(files)]
        return pa.concat_tables(tables) if tables else frames.create_empty_table(self.schema)

    def _iter_tables(self) -> Iterator[pa.Table]:
        if self.config is not None:
            files = self._plan_files()
            reader, evaluator = self._create_reader_and_evaluator(self.config, files)
            for live_file in files:
                for rows in reader.stream_file(live_file):
                    yield self._select_rows(evaluator, live_file, rows)

    def _create_reader_and_evaluator(
        self, config: TableConfig, files: Sequence[LiveDataFile]
    ) -> tuple[DataFileReader, RowSetEvaluator]:
        evaluator = RowSetEvaluator(self.rows, config)
        partition_columns = (
            evaluator.columns
            if any(live_file.match != MatchResult.ALL for live_file in files)
            else ()
        )
        columns = dict.fromkeys(
            [*self.columns, *partition_columns, *(self.filter.columns if self.filter else ())]
        )
        return DataFileReader(config, list(columns), self.coverage.rows), evaluator

    def _select_rows(
        self, evaluator: RowSetEvaluator, live_file: LiveDataFile, rows: pa.Table
    ) -> pa.Table:
        if live_file.match != MatchResult.ALL and self.rows != ALL_ROWS:
            rows = rows.filter(evaluator.compute_mask(rows))
        return self.filter_and_project(rows)

    def filter_and_project(self, rows: pa.Table) -> pa.Table:
        """Applies the scan's filter and columns to rows in the table's schema."""
        rows = self.filter.select_rows(rows) if self.filter else rows
        return self._prune_nested_fields(rows.select(self.columns))

    def _prune_nested_fields(self, rows: pa.Table) -> pa.Table:
        return rows.cast(self.projection) if self.projection else rows

    def _get_directly_readable_paths(self, files: Sequence[LiveDataFile]) -> list[str] | None:
        """Returns the local paths of `files` if a plain Parquet reader yields the scan's rows."""
        paths = [
            path
            for live_file in files
            if live_file.match == MatchResult.ALL and (path := get_local_path(live_file.path))
        ]
        if self.config is None or self.filter or len(paths) < len(files):
            return None
        return (
            paths
            if all(map(DataFileReader(self.config, self.columns).is_directly_readable, files))
            else None
        )
