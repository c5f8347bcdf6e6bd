"""The rows that a step writes, and the validated data files that they become."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self, override

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile
from pyiceberg.table import Table

from orca_core.commit.planning import NothingToCommitError, PlanningContext
from orca_core.errors import NoSuchDataset, RowsOutsidePartition, SchemaMismatch
from orca_core.iceberg import catalog_client, partition_keys, table_update
from orca_core.iceberg.arrow import frames, schema_evolution
from orca_core.iceberg.arrow.cast import cast_to_schema, validate_column_names
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.parquet.writer import write_data_files
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate, TableWriteOptions
from orca_core.model.partitions import format_partition_keys
from orca_core.model.row_set import ALL_ROWS, RowSet


@dataclass(frozen=True)
class PartitionScope:
    """The rows of a table that a step's partition keys cover."""

    dataset: str
    config: TableConfig
    key_rows: dict[str, RowSet]
    rows: RowSet

    @classmethod
    def from_options(cls, dataset: str, config: TableConfig, options: TableWriteOptions) -> Self:
        key_rows = {}
        if options.partitions:
            with add_table_to_errors(dataset):
                key_rows = partition_keys.compute_key_rows(options.partitions, config.schema)
        rows = RowSet.union(key_rows.values()) if key_rows else ALL_ROWS
        return cls(dataset, config, key_rows, rows)

    def iter_validated_rows(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yields the rows in the table's schema, after checking that they are in scope."""
        for table in tables:
            with add_table_to_errors(self.dataset):
                rows = cast_to_schema(table, self.config.schema)
            self.validate_rows(rows)
            yield rows

    def validate_rows(self, rows: pa.Table) -> None:
        if self.rows == ALL_ROWS or not rows.num_rows:
            return
        evaluator = RowSetEvaluator(self.rows, self.config)
        is_inside = evaluator.compute_mask(rows)
        if not pc.all(is_inside).as_py():
            outside = rows.select(sorted(evaluator.columns)).filter(pc.invert(is_inside))
            first_row = ", ".join(
                f"{name}={'null' if value is None else value}"
                for name, value in outside[:1].to_pylist()[0].items()
            )
            raise RowsOutsidePartition(
                f"{outside.num_rows} of {rows.num_rows} rows for {self.dataset} are outside "
                f"{format_partition_keys(self.key_rows)} (first: {first_row}). Nothing was "
                "written. Filter the output, or check the partition column."
            )


class DataSource(ABC):
    """It is written to files once, and again only if the table's field ids or spec change."""

    is_scoped = True
    """Whether the rows must be in the step's partitions."""

    def __init__(self, options: TableWriteOptions) -> None:
        self.options = options
        self.schema: pa.Schema | None = None
        """The input's columns, once the table is prepared. None if it has no rows."""
        self._is_inspected = False
        self._scope: PartitionScope | None = None
        self._written_config: TableConfig | None = None
        self._files: Sequence[DataFile] = ()

    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        with add_table_to_errors(str(handle)):
            # Only once: a column that another writer adds meanwhile is no fault of this input.
            if not self._is_inspected:
                self.schema, self._is_inspected = self._inspect_input(handle, table), True
            if table is None:
                schema = self.schema or self._get_schema_without_rows()
                return stage_table(handle, schema, self.options)
            return table_update.stage_table_changes(
                table, self.schema or pa.schema([]), self.options
            )

    def get_scope(self, context: PlanningContext) -> PartitionScope:
        if self._scope is None or self._scope.config is not context.config:
            name = context.history.dataset or ".".join(context.update.table.name())
            options = self.options if self.is_scoped else TableWriteOptions()
            self._scope = PartitionScope.from_options(name, context.config, options)
        return self._scope

    def write_files(self, context: PlanningContext) -> Sequence[DataFile]:
        """Returns the input as data files that fit the table."""
        if not (self._written_config and self._written_config.is_write_compatible(context.config)):
            self._files = self._write_files(self.get_scope(context), context.uncommitted_files)
            self._written_config = context.config
        return self._files

    def get_files_to_add(
        self, context: PlanningContext, removed_files: Sequence[LiveDataFile] = ()
    ) -> Sequence[DataFile]:
        """Returns the files for a snapshot that also removes `removed_files`."""
        return self.write_files(context)

    def iter_rows(self, context: PlanningContext) -> Iterator[pa.Table]:
        """Yields the input in the table's schema. It can be called repeatedly."""
        return read_data_files(self.write_files(context), context.config)

    def _validate_columns(self, schema: pa.Schema, table: Table | None) -> None:
        if table and self.options.schema_update_mode == "error":
            validate_column_names(schema.names, table.schema())

    @abstractmethod
    def _inspect_input(self, handle: TableHandle, table: Table | None) -> pa.Schema | None:
        """Returns the input's schema, after validating its column names."""

    @abstractmethod
    def _write_files(
        self, scope: PartitionScope, uncommitted_files: UncommittedFiles
    ) -> list[DataFile]: ...

    def _get_schema_without_rows(self) -> pa.Schema:
        raise NothingToCommitError(
            "The output is empty and has no column types to create the table with."
        )


class FrameSource(DataSource):
    """Rows in memory, or a stream of them."""

    def __init__(self, rows: frames.Rows, options: TableWriteOptions) -> None:
        super().__init__(options)
        self._rows = rows
        self._is_stream = not isinstance(rows, pa.Table)
        self._tables: Iterable[pa.Table] = ()

    @override
    def iter_rows(self, context: PlanningContext) -> Iterator[pa.Table]:
        if self._is_stream:
            return super().iter_rows(context)
        return self.get_scope(context).iter_validated_rows(self._tables)

    @override
    def _inspect_input(self, handle: TableHandle, table: Table | None) -> pa.Schema | None:
        # The columns of an empty frame are often missing or mistyped, and change no table.
        if (tables := frames.iter_nonempty_tables(self._rows)) is None:
            return None
        self._tables = tables
        self._validate_columns(self._rows.schema, table)
        return self._rows.schema

    @override
    def _write_files(
        self, scope: PartitionScope, uncommitted_files: UncommittedFiles
    ) -> list[DataFile]:
        tables = self._tables
        if self._written_config and self._is_stream:
            tables = read_data_files(self._files, self._written_config, self._rows.schema.names)
        return write_data_files(scope.iter_validated_rows(tables), scope.config, uncommitted_files)

    @override
    def _get_schema_without_rows(self) -> pa.Schema:
        schema = self._rows.schema
        if schema.names and not any(map(schema_evolution.contains_null_type, schema.types)):
            return schema
        return super()._get_schema_without_rows()


def stage_table(
    handle: TableHandle, input_schema: pa.Schema, options: TableWriteOptions
) -> PendingTableUpdate:
    """Returns a table that doesn't exist yet, as its catalog would create it."""
    if not handle.dataset:
        raise NoSuchDataset(f"The table {handle} no longer exists. Create it again.")
    request = partial(
        table_update.stage_table_creation, handle.catalog, handle.dataset, input_schema, options
    )
    return catalog_client.call_with_retry(handle.catalog, f"create {handle}", request)


def read_data_files(
    files: Iterable[DataFile], config: TableConfig, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """Streams the files' rows, in those of `columns` that the table has, or else in all."""
    if columns is not None:
        field_ids = schema_evolution.match_columns(columns, config.schema.fields)
        columns = [config.paths[field_id][0] for field_id in field_ids]
    reader = DataFileReader(config, columns)
    return (rows for file in files for rows in reader.stream_file(LiveDataFile(file)))


@contextmanager
def add_table_to_errors(dataset: str) -> Iterator[None]:
    """Names the table in errors from code that sees only columns."""
    try:
        yield
    except SchemaMismatch as error:
        if str(error).startswith("Nothing was written"):
            raise
        raise SchemaMismatch(f"Nothing was written to {dataset}. {error}") from error.__cause__
