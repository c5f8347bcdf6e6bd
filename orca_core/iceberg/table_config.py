"""The table metadata needed to read and write data files, without catalog or snapshots."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Self

import pyarrow as pa
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table, TableProperties
from pyiceberg.table.locations import LocationProvider, load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER, SortOrder
from pyiceberg.transforms import UnknownTransform
from pyiceberg.types import (
    BinaryType,
    IcebergType,
    ListType,
    LongType,
    MapType,
    NestedField,
    StringType,
    StructType,
)

from orca_core.errors import UnsupportedTable
from orca_core.iceberg.compat.format_v3 import OpaqueType
from orca_core.iceberg.properties import create_worker_file_io, select_file_properties

FIELD_ID_KEY = b"PARQUET:field_id"
ROW_ID_FIELD = NestedField(2147483540, "_row_id", LongType())
LAST_UPDATED_FIELD = NestedField(2147483539, "_last_updated_sequence_number", LongType())
ROW_LINEAGE_FIELDS = ROW_ID_FIELD, LAST_UPDATED_FIELD


@dataclass(frozen=True)
class TableConfig:
    """A table's schema, partition specs, properties and FileIO. Picklable."""

    metadata: TableMetadata
    io: FileIO

    @classmethod
    def from_table(cls, table: Table, schema_id: int | None = None) -> Self:
        metadata = table.metadata
        if "encryption.key-id" in metadata.properties:
            raise UnsupportedTable(
                f"{'.'.join(table.name())} is encrypted (encryption.key-id is set), which Orca "
                "doesn't support. Use the engine that created it."
            )
        no_history: dict[str, object] = {
            "snapshots": [],
            "snapshot_log": [],
            "metadata_log": [],
            "refs": {},
        }
        schema = metadata.current_schema_id if schema_id is None else schema_id
        update = {**no_history, "current_snapshot_id": None, "current_schema_id": schema}
        return cls(metadata.model_copy(update=update), table.io)

    def __getstate__(self) -> dict[str, object]:
        """Omits catalog properties, because pickles are sent to workers and may be stored."""
        properties = select_file_properties(self.metadata.properties)
        return {
            "metadata": self.metadata.model_copy(update={"properties": properties}),
            "io": create_worker_file_io(self.io),
        }

    @cached_property
    def schema(self) -> Schema:
        return self.metadata.schema()

    @cached_property
    def specs(self) -> dict[int, PartitionSpec]:
        return self.metadata.specs()

    @property
    def spec(self) -> PartitionSpec:
        return self.specs[self.metadata.default_spec_id]

    @cached_property
    def sort_order(self) -> SortOrder:
        """The order of new data files: the table's, unless Orca can't evaluate it."""
        order = self.metadata.sort_order()
        is_supported = all(
            field.source_id in self.paths and not isinstance(field.transform, UnknownTransform)
            for field in order.fields
        )
        return order if order.fields and is_supported else UNSORTED_SORT_ORDER

    @property
    def location(self) -> str:
        return self.metadata.location

    @property
    def locations(self) -> LocationProvider:
        return load_location_provider(self.location, self.metadata.properties)

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        """The Arrow schema that reads return."""
        return _build_arrow_schema(self.schema.fields)

    @cached_property
    def paths(self) -> dict[int, tuple[str, ...]]:
        """The name path of each column and struct field, by field id. A name may contain a dot."""
        paths: dict[int, tuple[str, ...]] = {}

        def collect_paths(struct: Schema | StructType, prefix: tuple[str, ...]) -> None:
            for field in struct.fields:
                paths[field.field_id] = (*prefix, field.name)
                if isinstance(field.field_type, StructType):
                    collect_paths(field.field_type, paths[field.field_id])

        collect_paths(self.schema, ())
        return paths

    @property
    def target_file_size(self) -> int:
        default = TableProperties.WRITE_TARGET_FILE_SIZE_BYTES_DEFAULT
        return self.get_int_property(TableProperties.WRITE_TARGET_FILE_SIZE_BYTES, default)

    def with_fields(self, fields: Sequence[NestedField]) -> Self:
        """Returns this configuration with `fields` as the columns of its schema."""
        schema = Schema(*fields, schema_id=self.schema.schema_id)
        schemas = [schema, *self.metadata.schemas]
        return type(self)(self.metadata.model_copy(update={"schemas": schemas}), self.io)

    def with_row_lineage(self) -> Self:
        """Appends the columns that a row must keep when it moves, if the format version has any."""
        if self.metadata.format_version < 3 or ROW_ID_FIELD in self.schema.fields:
            return self
        for field in ROW_LINEAGE_FIELDS:
            if field.name in self.schema.column_names:
                raise UnsupportedTable(
                    f'The table at {self.location} has a column "{field.name}", a name that '
                    "format version 3 reserves. Rename the column."
                )
        return self.with_fields([*self.schema.fields, *ROW_LINEAGE_FIELDS])

    def validate_types(self, fields: Sequence[NestedField], remedy: str) -> None:
        """Raises if any of `fields` is or contains a type that Arrow can't represent."""
        for field in fields if self.metadata.format_version >= 3 else ():
            for nested in (field, *index_by_id(field.field_type).values()):
                if isinstance(nested.field_type, OpaqueType):
                    raise UnsupportedTable(
                        f'Column "{field.name}" of the table at {self.location} has the type '
                        f"{nested.field_type}, which Orca doesn't support. {remedy}"
                    )

    def is_write_compatible(self, other: Self) -> bool:
        """Returns whether data files written with `other` are valid for this configuration."""
        same_fields = self.schema.fields == other.schema.fields
        same_layout = self.spec == other.spec and self.sort_order == other.sort_order
        # Delete files and rewritten files depend on the format version.
        same_version = self.metadata.format_version == other.metadata.format_version
        return same_fields and same_layout and same_version and self.location == other.location

    def get_int_property(
        self, name: str, default: int, minimum: int = 1, maximum: int = 2**63 - 1
    ) -> int:
        """Returns the table property `name`, an integer from `minimum` to `maximum`."""
        text = self.metadata.properties.get(name, str(default))
        with suppress(ValueError):
            if minimum <= int(text) <= maximum:
                return int(text)
        raise UnsupportedTable(
            f'Table property {name} must be an integer from {minimum} to {maximum}, got "{text}".'
        )


@lru_cache(maxsize=64)
def _build_arrow_schema(fields: tuple[NestedField, ...]) -> pa.Schema:
    return pa.schema([(field.name, to_arrow_type(field.field_type)) for field in fields])


def to_arrow_type(iceberg_type: IcebergType) -> pa.DataType:
    """Returns the Arrow type that the Parquet reader produces for `iceberg_type`."""
    if isinstance(iceberg_type, StructType):
        return pa.struct(
            [(field.name, to_arrow_type(field.field_type)) for field in iceberg_type.fields]
        )
    if isinstance(iceberg_type, ListType):
        return pa.list_(to_arrow_type(iceberg_type.element_type))
    if isinstance(iceberg_type, MapType):
        return pa.map_(to_arrow_type(iceberg_type.key_type), to_arrow_type(iceberg_type.value_type))
    if isinstance(iceberg_type, OpaqueType):
        # A placeholder: `validate_types` rejects a read or write of such a column.
        return pa.null()
    if isinstance(iceberg_type, StringType):
        return pa.string()
    return (
        pa.binary() if isinstance(iceberg_type, BinaryType) else _to_arrow_primitive(iceberg_type)
    )


_to_arrow_primitive = cache(schema_to_pyarrow)
