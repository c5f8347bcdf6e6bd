"""External Parquet files, which were not written for an Iceberg table."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlparse

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.io import FileIO
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema
from pyiceberg.table.name_mapping import create_mapping_from_schema

from orca_core.errors import InvalidOption
from orca_core.iceberg.arrow import field_ids, schema_evolution
from orca_core.iceberg.file_io import (
    get_local_path,
    parse_local_path,
    to_local_location,
    translate_storage_errors,
)
from orca_core.iceberg.parquet import hive_paths, metrics, reader, writer
from orca_core.iceberg.parquet.partitioner import Partition
from orca_core.iceberg.table_config import TableConfig

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def resolve_location(path: str | os.PathLike[str]) -> str:
    """Returns the canonical location of `path`, with symbolic links resolved."""
    text = os.fspath(path)
    if "\0" in text:
        raise InvalidOption(f"A path can't contain a NUL character, got {text!r}.")
    local = parse_local_path(text)
    return to_local_location(Path(local).expanduser().resolve()) if local else text


@dataclass(frozen=True)
class ExternalParquetFile:
    location: str
    io: FileIO
    size: int
    footer: pq.FileMetaData
    schema: pa.Schema
    path_values: Mapping[str, pa.Scalar] = dataclasses.field(default_factory=dict)
    """The constant columns that its Hive-style path adds."""

    @classmethod
    def open(cls, location: str, io: FileIO) -> Self:
        with translate_storage_errors(location):
            try:
                if (path := get_local_path(location)) and Path(path).is_dir():
                    raise IsADirectoryError(path)
                file = io.new_input(location)
                with file.open() as stream:
                    parquet = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
                    size = len(file)
            except FileNotFoundError, IsADirectoryError, pa.ArrowInvalid:
                raise InvalidOption(
                    f"There is no Parquet file at {location}. Nothing was written. "
                    "Pass the path of each file, not a directory or a glob pattern."
                ) from None
        schema_evolution.validate_unique_names(parquet.schema_arrow.names)
        return cls(location, io, size, parquet.metadata, parquet.schema_arrow)

    @property
    def input_schema(self) -> pa.Schema:
        """Its columns, without the index that pandas stores for a filtered frame."""
        fields = [field for field in self.schema if not _UNNAMED_INDEX.fullmatch(field.name)]
        return pa.schema([*fields, *((name, v.type) for name, v in self.path_values.items())])

    @property
    def copy_suffix(self) -> str:
        """Depends on the footer too, because a path may be reused for other rows."""
        footer = pa.BufferOutputStream()
        self.footer.write_metadata_file(footer)
        return writer.compute_copy_suffix(self.location.encode() + footer.getvalue().to_pybytes())

    @property
    def has_field_ids(self) -> bool:
        return all(field_ids.get_field_id(field) is not None for field in self.schema)

    def iter_batches(self, names: Sequence[str]) -> Iterator[pa.Table]:
        with (
            translate_storage_errors(self.location),
            self.io.new_input(self.location).open() as stream,
        ):
            parquet = pq.ParquetFile(
                stream, coerce_int96_timestamp_unit="us", **reader.STREAMING_OPTIONS
            )
            file_names = [name for name in names if name not in self.path_values]
            for rows in reader.iter_parquet_batches(parquet, file_names):
                # Parquet reads a name with a dot as a path too, which adds the struct's field.
                rows = rows.select(file_names)
                for name, value in self.path_values.items():
                    if name in names:
                        rows = rows.append_column(name, pa.repeat(value, rows.num_rows))
                yield rows

    def is_schema_compatible(self, config: TableConfig) -> bool:
        """Returns whether every engine can read the file as a data file of the table."""
        mapping = config.metadata.name_mapping() or create_mapping_from_schema(config.schema)
        file_fields = {
            field.name: field for field in field_ids.apply_name_mapping(self.schema, mapping)
        }
        expected = dict(
            zip(config.arrow_schema.names, field_ids.build_file_schema(config), strict=True)
        )
        parquet_columns = map(self.footer.schema.column, range(self.footer.num_columns))
        return (
            not self.path_values
            and _get_scheme(self.location) == _get_scheme(config.location)
            and file_fields.keys() == expected.keys()
            and all(_is_same_field(file_fields[name], expected[name], config) for name in expected)
            and all(column.physical_type != "INT96" for column in parquet_columns)
            and not self._has_uuid_bounds()
        )

    def _has_uuid_bounds(self) -> bool:
        """Java compares UUIDs as signed numbers, so it would skip row groups that match."""
        footer = self.footer
        statistics = (
            footer.row_group(group).column(index).statistics
            for index in range(footer.num_columns)
            if footer.schema.column(index).logical_type.type == "UUID"
            for group in range(footer.num_row_groups)
        )
        return any(item is not None and item.has_min_max for item in statistics)

    def build_data_file(self, config: TableConfig, partition: Partition) -> DataFile:
        """Returns the `DataFile` for a file that satisfies `is_schema_compatible`."""
        leaf_columns = metrics.plan_leaf_columns(config, self.schema.names)
        nan_counts: Counter[int] = Counter()
        if float_columns := metrics.select_float_columns(config, leaf_columns):
            for rows in self.iter_batches([field.name for field in float_columns]):
                nan_counts.update(metrics.count_nans(rows, float_columns))
        return metrics.build_data_file(
            self.location,
            self.size,
            self.footer,
            leaf_columns,
            partition,
            config.spec.spec_id,
            nan_counts,
        )


def add_path_values(
    files: Sequence[ExternalParquetFile], schema: Schema | None, adds_columns: bool
) -> list[ExternalParquetFile]:
    """Returns `files` with the columns of their paths. See `hive_paths.convert_path_values`."""
    # The directories of an Iceberg data file are named after transforms, not columns.
    texts = [
        {} if file.has_field_ids else hive_paths.parse_path_values(file.location, file.schema.names)
        for file in files
    ]
    values = hive_paths.convert_path_values(texts, schema, adds_columns)
    return [
        dataclasses.replace(file, path_values=path_values)
        for file, path_values in zip(files, values, strict=True)
    ]


def _get_scheme(location: str) -> str:
    return "" if get_local_path(location) else urlparse(location).scheme


def _is_same_field(field: pa.Field, expected: pa.Field, config: TableConfig) -> bool:
    """Returns whether `field` has the id, name and type of `expected`, recursively and in order."""
    field_id = field_ids.get_field_id(expected)
    assert field_id is not None
    if (field_ids.get_field_id(field), field.name) != (
        field_id,
        config.schema.find_field(field_id).name,
    ):
        return False
    children, expected_children = (
        field_ids.get_child_fields(field.type),
        field_ids.get_child_fields(expected.type),
    )
    if not expected_children:
        return bool(field_ids.normalize_arrow_type(field.type) == expected.type)
    return (
        field_ids.normalize_arrow_type(field.type).id == expected.type.id
        and len(children) == len(expected_children)
        and all(
            _is_same_field(*pair, config) for pair in zip(children, expected_children, strict=True)
        )
    )
