"""Writing data files on workers, which have neither the catalog nor the state database."""

from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.manifest import DataFile
from pyiceberg.table import Table

from orca_core.commit.sources import PartitionScope, add_table_to_errors, stage_table
from orca_core.iceberg import table_update
from orca_core.iceberg.arrow import frames, schema_evolution
from orca_core.iceberg.arrow.cast import validate_column_names
from orca_core.iceberg.arrow.type_hints import TypeHints
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.parquet import writer
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import TableWriteOptions

_PLACEHOLDER_SCHEMA = pa.schema({"placeholder": pa.int32()})


@dataclass(frozen=True)
class WrittenFile:
    """A file that `tables.write_files` wrote, for `tables.append_files` to commit."""

    dataset: str
    file: DataFile = field(repr=False)
    config: TableConfig = field(repr=False, compare=False)
    """Defines the file's field ids and partition values."""
    input_schema: pa.Schema = field(repr=False, compare=False)

    @property
    def location(self) -> str:
        return self.file.file_path

    @property
    def row_count(self) -> int:
        return self.file.record_count

    @property
    def copy_suffix(self) -> str:
        return writer.compute_copy_suffix(self.location.encode())


@dataclass(frozen=True)
class Target:
    """Where and how a step's workers write a table's files. It can be pickled."""

    dataset: str
    options: TableWriteOptions = field(repr=False)
    config: TableConfig = field(repr=False)
    exists: bool
    """If not, `config` has only the table's location and properties, and rows define the rest."""

    @classmethod
    def from_handle(cls, handle: TableHandle, options: TableWriteOptions) -> Self:
        unpartitioned = options.without_layout()
        if table := handle.load_table():
            config = table_update.stage_table_changes(table, pa.schema([]), unpartitioned).config
        else:
            config = stage_table(handle, _PLACEHOLDER_SCHEMA, unpartitioned).config
        if options.partitions:
            # It may be a closure over the orchestrator. The commit still calls it.
            options = replace(options, partitions=replace(options.partitions, all_keys=None))
        return cls(str(handle), options, config, exists=table is not None)

    def write_rows(self, frame: object) -> list[WrittenFile]:
        rows = frames.to_arrow(
            frame, TypeHints(lambda: self.config.schema if self.exists else None)
        )
        tables = frames.iter_nonempty_tables(rows)
        if tables is None:
            return []
        table_fields = self.config.schema.fields if self.exists else ()
        known_indexes = schema_evolution.match_columns(rows.schema.names, table_fields).values()
        # Another worker's rows may determine the type of a new column that is all null here.
        typed_schema = pa.schema(
            column
            for index, column in enumerate(rows.schema)
            if column.type != pa.null() or index in known_indexes
        )
        with add_table_to_errors(self.dataset):
            if self.exists and self.options.schema_update_mode == "error":
                validate_column_names(rows.schema.names, self.config.schema)
            config = self._build_config(typed_schema)
        scope = PartitionScope.from_options(self.dataset, config, self.options)
        uncommitted_files = UncommittedFiles()
        try:
            validated = scope.iter_validated_rows(t.select(typed_schema.names) for t in tables)
            files = writer.write_data_files(validated, config, uncommitted_files)
        except BaseException:
            uncommitted_files.delete_all()
            raise
        input_schema = rows.schema.remove_metadata()
        return [WrittenFile(self.dataset, file, config, input_schema) for file in files]

    def _build_config(self, input_schema: pa.Schema) -> TableConfig:
        metadata, io = self.config.metadata, self.config.io
        if self.exists:
            table = Table((self.dataset,), metadata, "", io, NoopCatalog("worker"))
            return table_update.stage_table_changes(table, input_schema, self.options).config
        return table_update.build_new_config(self.config, input_schema, self.options)
