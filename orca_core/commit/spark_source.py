"""The input of a write that is a Spark DataFrame. Executors write its rows to files."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import override

import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyiceberg.table import Table
from pyspark.sql import DataFrame

from orca_core.commit.file_source import validate_worker_file_exists
from orca_core.commit.sources import FrameSource, PartitionScope, add_table_to_errors
from orca_core.commit.worker import Target
from orca_core.errors import OrcaError, SchemaMismatch
from orca_core.iceberg.arrow import frames, spark_frames
from orca_core.iceberg.file_io import UncommittedFiles, map_concurrently, translate_storage_errors
from orca_core.iceberg.parquet.writer import write_data_files
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate, TableWriteOptions

type _FileWriter[T] = Callable[[pa.RecordBatchReader, UncommittedFiles], list[T]]


class SparkSource(FrameSource):
    """Runs one Spark job. If the table's layout then changes, the driver rewrites the files."""

    def __init__(self, rows: object, options: TableWriteOptions) -> None:
        self._frame, schema = _unwrap_frame(rows)
        super().__init__(pa.RecordBatchReader.from_batches(schema, []), options)
        self._has_run_job = False
        self._job_config: TableConfig | None = None

    @override
    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        if self._has_run_job:
            return super().prepare_table(handle, table)
        try:
            update = super().prepare_table(handle, table)
            options = self.options if self.is_scoped else TableWriteOptions()
            scope = PartitionScope.from_options(str(handle), update.config, options)
        except SchemaMismatch:
            if not self._frame.isEmpty():
                raise
        else:
            write = partial(_write_data_files, scope)
            self._files = _run_job(self._frame, self._rows.schema, scope.config, write)
            if self._files:
                self._has_run_job, self._job_config = True, scope.config
                return update
        # The columns of an empty frame change no table, and only the job shows that it is empty.
        self.schema, self._is_inspected, self._has_run_job = None, True, True
        return super().prepare_table(handle, table)

    @override
    def _inspect_input(self, handle: TableHandle, table: Table | None) -> pa.Schema | None:
        self._validate_columns(self._rows.schema, table)
        return self._rows.schema

    @override
    def _write_files(
        self, scope: PartitionScope, uncommitted_files: UncommittedFiles
    ) -> list[DataFile]:
        if self._job_config and self._written_config is None:
            for file in self._files:
                uncommitted_files.register_file(scope.config.io, file.file_path)
            self._written_config = self._job_config
            if self._job_config.is_write_compatible(scope.config):
                return list(self._files)
        return super()._write_files(scope, uncommitted_files)


def stream_through_files(
    rows: object, handle: TableHandle, options: TableWriteOptions
) -> pa.RecordBatchReader:
    """Streams a frame from temporary files that the executors write in the table's location."""
    frame, schema = _unwrap_frame(rows)

    def iter_batches() -> Iterator[pa.RecordBatch]:
        config, temporary_files = Target.from_handle(handle, options).config, UncommittedFiles()
        locations = _run_job(frame, schema, config, partial(_write_temporary_file, config))
        for location in locations:
            temporary_files.register_file(config.io, location)
        try:
            for location in locations:
                with translate_storage_errors(location), config.io.new_input(location).open() as f:
                    yield from pa.ipc.open_stream(f)
        finally:
            temporary_files.delete_all()

    return pa.RecordBatchReader.from_batches(schema, iter_batches())


def _unwrap_frame(rows: object) -> tuple[DataFrame, pa.Schema]:
    if isinstance(rows, frames.DocumentedRows):
        frame, schema = _unwrap_frame(rows.rows)
        return frame, frames.add_schema_docs(schema, rows.docs)
    assert isinstance(rows, DataFrame)
    if rows.isStreaming:
        raise SchemaMismatch(
            "Orca can't store a streaming DataFrame. Write each batch from foreachBatch."
        )
    return rows, spark_frames.get_arrow_schema(rows)


def _run_job[T: (DataFile, str)](
    frame: DataFrame, schema: pa.Schema, config: TableConfig, write: _FileWriter[T]
) -> list[T]:
    """Returns the files of the task attempts that Spark accepted. Any others are orphans."""
    results = spark_frames.map_partitions(frame, schema, partial(_run_task, write))
    files = [file for result in results if isinstance(result, list) for file in result]
    locations: Sequence[str] = [f if isinstance(f, str) else f.file_path for f in files]
    if errors := [result for result in results if isinstance(result, OrcaError)]:
        uncommitted_files = UncommittedFiles()
        for location in locations:
            uncommitted_files.register_file(config.io, location)
        uncommitted_files.delete_all()
        raise errors[0]
    if locations:
        map_concurrently(partial(validate_worker_file_exists, config.io), locations, locations[0])
    return files


def _run_task[T](write: _FileWriter[T], rows: pa.RecordBatchReader) -> list[T] | OrcaError:
    """Returns an error that no retry would fix, so that the driver raises it with its class."""
    uncommitted_files = UncommittedFiles()
    try:
        return write(rows, uncommitted_files)
    except BaseException as error:
        uncommitted_files.delete_all()
        if isinstance(error, OrcaError) and not error.retryable:
            return error
        raise


def _write_data_files(
    scope: PartitionScope, rows: pa.RecordBatchReader, uncommitted_files: UncommittedFiles
) -> list[DataFile]:
    with add_table_to_errors(scope.dataset):
        validated = scope.iter_validated_rows(frames.iter_nonempty_tables(rows) or ())
        return write_data_files(validated, scope.config, uncommitted_files)


def _write_temporary_file(
    config: TableConfig, rows: pa.RecordBatchReader, uncommitted_files: UncommittedFiles
) -> list[str]:
    """Uses Arrow's format, since an upsert's input may have columns that the table lacks."""
    if (tables := frames.iter_nonempty_tables(rows)) is None:
        return []
    location = config.locations.new_data_location(f"{uuid.uuid4()}.arrows")
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with (
        uncommitted_files.open_output(config.io, location) as stream,
        pa.ipc.new_stream(stream, rows.schema, options=options) as writer,
    ):
        for table in tables:
            writer.write_table(table)
    return [location]
