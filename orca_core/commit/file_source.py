"""An input that is already in files: those of workers, or the user's Parquet files."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import override

import pyarrow as pa
from pyiceberg.io import FileIO, load_file_io
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema
from pyiceberg.table import Table

from orca_core.commit.history import is_rewritten_file
from orca_core.commit.planning import PlanningContext
from orca_core.commit.sources import (
    DataSource,
    PartitionScope,
    add_table_to_errors,
    read_data_files,
)
from orca_core.commit.worker import WrittenFile
from orca_core.errors import InvalidOption, StorageError
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.arrow.cast import cast_to_schema, validate_column_names
from orca_core.iceberg.arrow.checksum import contains_rows
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.file_io import (
    UncommittedFiles,
    copy_file,
    map_concurrently,
    sync_local_files,
    translate_storage_errors,
)
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet import partitioner
from orca_core.iceberg.parquet.external_files import (
    ExternalParquetFile,
    add_path_values,
    resolve_location,
)
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.parquet.writer import write_data_files
from orca_core.iceberg.restored_files import copy_data_files, find_deleted_paths, get_file_id
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate, TableWriteOptions, add_name_mapping
from orca_core.model.row_set import ALL_ROWS, MatchResult

type AnyFile = WrittenFile | str | os.PathLike[str]
type AnyFiles = AnyFile | Iterable[AnyFiles]


class FileSource(DataSource):
    """Without `copy`, a user's file is registered in place if it can be. None is ever deleted."""

    def __init__(self, files: AnyFiles, options: TableWriteOptions, copy: bool) -> None:
        super().__init__(options)
        by_location = {_get_location(file): file for file in _flatten_files(files)}
        self._copy = copy
        self._locations = set(by_location)
        self._worker_files = [f for f in by_location.values() if isinstance(f, WrittenFile)]
        self._external_locations = [
            location for location, f in by_location.items() if not isinstance(f, WrittenFile)
        ]
        self._external_files: list[ExternalParquetFile] = []

    @override
    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        update = super().prepare_table(handle, table)
        needs_name_mapping = any(
            not file.has_field_ids and file.is_schema_compatible(update.config)
            for file in self._external_files
        )
        return add_name_mapping(update) if needs_name_mapping else update

    @override
    def get_files_to_add(
        self, context: PlanningContext, removed_files: Sequence[LiveDataFile] = ()
    ) -> Sequence[DataFile]:
        files = self.write_files(context)
        self._validate_files_are_new(context, {live_file.path for live_file in removed_files})
        registered_paths = self._locations.intersection(file.file_path for file in files)
        since_ms = 0
        if self._worker_files and not self._external_files:
            since_ms = min(file.config.metadata.last_updated_ms for file in self._worker_files)
        # A deleted path must not become live again, and a retained file would keep its deletes.
        to_copy = find_deleted_paths(context.history.table, registered_paths, since_ms) | {
            live_file.path
            for live_file in (*removed_files, *context.base_changes.removed_data_files)
            if live_file.deletes
        }
        originals = [file for file in files if file.file_path in to_copy]
        copies = copy_data_files(originals, context.config, context.uncommitted_files)
        return [*(file for file in files if file.file_path not in to_copy), *copies]

    def _validate_files_are_new(self, context: PlanningContext, removed_paths: set[str]) -> None:
        inputs: list[WrittenFile | ExternalParquetFile] = [
            *self._worker_files,
            *self._external_files,
        ]
        by_suffix = {file.copy_suffix: file.location for file in inputs}
        by_id = {get_file_id(file.location): file.location for file in inputs}

        def find_input(path: str) -> str | None:
            location = by_suffix.get(path[path.rfind("-") :]) or by_id.get(get_file_id(path))
            if self._external_files:
                location = location or by_id.get(get_file_id(resolve_location(path)))
            return location

        # Only a user's file can have been copied into partitions outside the step's.
        rows = ALL_ROWS if self._external_files else self.get_scope(context).rows
        candidates = context.find_files(rows) if inputs else ()
        live_files = [file for file in candidates if file.path not in removed_paths]
        duplicates = chain(
            filter(None, (find_input(live_file.path) for live_file in live_files)),
            self._iter_compacted_inputs(context, live_files, find_input),
        )
        if duplicate := next(duplicates, None):
            raise InvalidOption(
                f"The rows of {duplicate} are in {context.history.name} already. Nothing was "
                "written. Omit that file, or make the step a replace."
            )

    def _iter_compacted_inputs(
        self,
        context: PlanningContext,
        live_files: Sequence[LiveDataFile],
        find_input: Callable[[str], str | None],
    ) -> Iterator[str]:
        """Yields the user's files that Orca has compacted, and whose rows are all still there."""
        rewritten = [live_file for live_file in live_files if is_rewritten_file(live_file.file)]
        if not (rewritten and self._external_files):
            return
        history, reader = context.history, DataFileReader(context.config)
        compactions = history.commit_log.find_compactions(history.table_uuid)
        locations = {find_input(path) for record in compactions for path in record.removed_paths}
        for location in sorted(filter(None, locations)):
            files = [f for f in self.write_files(context) if find_input(f.file_path) == location]
            row_count = sum(f.record_count for f in (*files, *(live.file for live in rewritten)))
            table_rows = chain.from_iterable(map(reader.stream_file, rewritten))
            if contains_rows(table_rows, read_data_files(files, context.config), row_count):
                yield location

    @override
    def _inspect_input(self, handle: TableHandle, table: Table | None) -> pa.Schema | None:
        def open_file(location: str) -> ExternalParquetFile:
            io = table.io if table else load_file_io(handle.catalog.properties, location)
            return ExternalParquetFile.open(location, io)

        if locations := self._external_locations:
            opened = map_concurrently(open_file, locations, locations[0])
            self._external_files = add_path_values(
                [file for file in opened if file.footer.num_rows],
                table.schema() if table else None,
                adds_columns=not table or self.options.schema_update_mode != "error",
            )
        if worker_files := self._worker_files:
            map_concurrently(_validate_file_exists, worker_files, worker_files[0].location)
        for worker_file in worker_files:
            if worker_file.dataset != str(handle):
                raise InvalidOption(
                    f"{worker_file.location} was written for {worker_file.dataset}, not for "
                    f"{handle}. Nothing was written. Pass each table the files of its own target."
                )
        schemas = [file.input_schema for file in worker_files]
        schemas += [file.input_schema for file in self._external_files]
        if table and self.options.schema_update_mode == "error":
            for file in self._external_files:
                with add_table_to_errors(f"{handle} from {file.location}"):
                    validate_column_names(file.input_schema.names, table.schema())
            # The table's schema applies, so the files' types needn't agree with each other.
            del schemas[1:]
        return schema_evolution.unify_schemas(schemas) if schemas else None

    @override
    def _write_files(
        self, scope: PartitionScope, uncommitted_files: UncommittedFiles
    ) -> list[DataFile]:
        files = []
        for worker_file in self._worker_files:
            files += _add_worker_file(worker_file, scope, uncommitted_files)
        for external_file in self._external_files:
            files += self._add_external_file(external_file, scope, uncommitted_files)
        return files

    def _add_external_file(
        self, file: ExternalParquetFile, scope: PartitionScope, uncommitted_files: UncommittedFiles
    ) -> list[DataFile]:
        config = scope.config
        partition = (
            _find_single_partition(file, scope) if file.is_schema_compatible(config) else None
        )
        if partition is None:
            rows = file.iter_batches(file.input_schema.names)
            return _rewrite_rows(rows, file.copy_suffix, scope, uncommitted_files)
        if not self._copy:
            sync_local_files([file.location])
            return [file.build_data_file(config, partition)]
        location = config.locations.new_data_location(uuid.uuid4().hex + file.copy_suffix)
        copy_file(config.io, file.location, location, uncommitted_files)
        copy = ExternalParquetFile.open(location, config.io)
        if not copy.footer.equals(file.footer):
            raise StorageError(
                f"{file.location} changed while it was being copied. Nothing was written. "
                "Call append_files once the file is complete."
            )
        return [copy.build_data_file(config, partition)]


def _add_worker_file(
    worker_file: WrittenFile, scope: PartitionScope, uncommitted_files: UncommittedFiles
) -> list[DataFile]:
    file, config = worker_file.file, scope.config
    if not worker_file.config.is_write_compatible(config):
        rows = read_data_files([file], worker_file.config, worker_file.input_schema.names)
        return _rewrite_rows(rows, worker_file.copy_suffix, scope, uncommitted_files)
    evaluator = RowSetEvaluator(scope.rows, config)
    if evaluator.evaluate_file(file) != MatchResult.ALL:
        for batch in read_data_files([file], config, sorted(evaluator.columns) or None):
            scope.validate_rows(batch)
    return [file]


def _flatten_files(files: object) -> Iterator[AnyFile]:
    """Each worker returns a list, so nested lists are accepted."""
    if isinstance(files, WrittenFile | str | os.PathLike):
        yield files
    elif (
        isinstance(files, Iterable) and not isinstance(files, bytes) and not hasattr(files, "shape")
    ):
        for item in files:
            yield from _flatten_files(item)
    else:
        raise InvalidOption(
            "files must be what write_files returned, or the paths of Parquet files, "
            f"got a {type(files).__name__}."
        )


def _get_location(file: AnyFile) -> str:
    return file.location if isinstance(file, WrittenFile) else resolve_location(file)


def validate_worker_file_exists(io: FileIO, location: str) -> None:
    with translate_storage_errors(location):
        try:
            len(io.new_input(location))
        except FileNotFoundError:
            raise StorageError(
                f"{location}, which a worker wrote, doesn't exist. Nothing was written. "
                "Workers on other machines need the table to be in a shared store."
            ) from None


def _validate_file_exists(file: WrittenFile) -> None:
    validate_worker_file_exists(file.config.io, file.location)


def _rewrite_rows(
    rows: Iterable[pa.Table],
    file_suffix: str,
    scope: PartitionScope,
    uncommitted_files: UncommittedFiles,
) -> list[DataFile]:
    validated = scope.iter_validated_rows(rows)
    return write_data_files(validated, scope.config, uncommitted_files, file_suffix=file_suffix)


def _find_single_partition(
    file: ExternalParquetFile, scope: PartitionScope
) -> partitioner.Partition | None:
    """Validates a file's rows, and returns their table partition if they all have the same."""
    config = scope.config
    columns = _get_constrained_columns(config) | RowSetEvaluator(scope.rows, config).columns
    fields = [field for field in config.schema.fields if field.name in columns]
    partitions: dict[str, partitioner.Partition] = {}
    for batch in file.iter_batches([field.name for field in fields or config.schema.fields[:1]]):
        with add_table_to_errors(f"{scope.dataset} from {file.location}"):
            rows = cast_to_schema(batch, Schema(*fields)) if fields else batch
        scope.validate_rows(rows)
        for partition_batch in partitioner.split_by_partition(rows, config):
            partitions[partition_batch.key] = partition_batch.partition
        if len(partitions) > 1:
            return None
    return next(iter(partitions.values()))


def _get_constrained_columns(config: TableConfig) -> set[str]:
    """Returns the columns that the table is partitioned by, and those that may forbid nulls."""
    source_paths = (config.paths.get(field.source_id) for field in config.spec.fields)
    fields = (f for f in config.schema.fields if f.required or not f.field_type.is_primitive)
    return {path[0] for path in source_paths if path} | {field.name for field in fields}
