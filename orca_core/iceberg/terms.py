"""Partition terms: the source field and transform behind each dimension of a `RowSet`."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Self
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg import transforms
from pyiceberg import types as iceberg
from pyiceberg.partitioning import PartitionField
from pyiceberg.transforms import Transform
from pyiceberg.types import IcebergType
from pyiceberg.utils.decimal import decimal_to_unscaled

from orca_core.errors import UnsupportedTable
from orca_core.iceberg.table_config import TableConfig

MICROSECONDS_PER_DAY = 86_400_000_000
"""Iceberg's timestamps are in microseconds."""
TIMESTAMP_TYPES = (iceberg.TimestampType, iceberg.TimestamptzType)
NANOSECOND_TYPES = (iceberg.TimestampNanoType, iceberg.TimestamptzNanoType)
ORDERED_TYPES = (
    iceberg.BooleanType,
    iceberg.IntegerType,
    iceberg.LongType,
    iceberg.DateType,
    iceberg.TimeType,
    iceberg.StringType,
    *TIMESTAMP_TYPES,
    *NANOSECOND_TYPES,
)
"""The types for which a `RowSet` supports ranges. For other types it supports only equality."""


def to_comparable_value(value: Any) -> Any:
    """Converts a value from Iceberg metadata to its representation in a `RowSet`."""
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, UUID):
        return value.hex
    return str(value) if isinstance(value, float | Decimal) else value


def get_units_per_day(source_type: IcebergType) -> int:
    """Returns the length of a day in the physical values of a timestamp type, or else 1."""
    if isinstance(source_type, NANOSECOND_TYPES):
        return MICROSECONDS_PER_DAY * 1000
    return MICROSECONDS_PER_DAY if isinstance(source_type, TIMESTAMP_TYPES) else 1


def to_physical_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Casts `column` to Iceberg's physical values: temporal types to integers, UUIDs to bytes."""
    if pa.types.is_temporal(column.type):
        return column.cast(pa.int32() if pa.types.is_date32(column.type) else pa.int64())
    return column.cast(pa.binary(16)) if column.type == pa.uuid() else column


@dataclass(frozen=True)
class PartitionTerm:
    field_id: int
    transform: Transform[Any, Any]

    @classmethod
    def from_name(cls, name: str) -> Self:
        field_id, _, transform = name.partition(":")
        return cls(int(field_id), transforms.parse_transform(transform or "identity"))

    @classmethod
    def from_field(cls, field: PartitionField) -> Self:
        return cls(field.source_id, field.transform)

    def __str__(self) -> str:
        return str(self.field_id) if self.is_identity else f"{self.field_id}:{self.transform}"

    @property
    def is_identity(self) -> bool:
        return isinstance(self.transform, transforms.IdentityTransform)

    def compute_values(self, rows: pa.Table, config: TableConfig) -> pa.ChunkedArray:
        """Returns the term's value for each row, in the form of `to_physical_values`."""
        if (
            isinstance(self.transform, transforms.VoidTransform)
            or self.field_id not in config.paths
        ):
            return pa.chunked_array([pa.nulls(rows.num_rows, pa.int32())])
        if isinstance(self.transform, transforms.UnknownTransform):
            raise UnsupportedTable(
                f"The table at {config.location} is partitioned by {self.transform!r}, which "
                "PyIceberg doesn't know. Write to it with the engine that created it."
            )
        name, *nested = config.paths[self.field_id]
        column = pc.struct_field(rows[name], nested) if nested else rows[name]
        if self.is_identity:
            return to_physical_values(column)
        source_type = config.schema.find_type(self.field_id)
        if isinstance(self.transform, transforms.TimeTransform):
            return _apply_time_transform(column, self.transform)
        if (
            isinstance(source_type, iceberg.IntegerType | iceberg.LongType | iceberg.StringType)
            and rows.num_rows
        ):
            return self.transform.pyarrow_transform(source_type)(column)
        # PyIceberg's fast transforms don't cover the other types.
        column = to_physical_values(column)
        distinct = column.unique()
        values, result_type = distinct.to_pylist(), column.type
        if isinstance(self.transform, transforms.BucketTransform):
            result_type = pa.int32()
            if isinstance(source_type, iceberg.DecimalType):
                values, source_type = list(map(_encode_decimal, values)), iceberg.BinaryType()
        results = list(map(self.transform.transform(source_type), values))
        return pa.chunked_array([pa.array(results, result_type)]).take(
            pc.index_in(column, distinct)
        )

    def get_source_range(self, value: int, source_type: IcebergType) -> tuple[int, int] | None:
        """Returns the minimum and maximum source value that a time transform maps to `value`."""
        units_per_day = get_units_per_day(source_type)
        match self.transform:
            case transforms.HourTransform():
                low, high = (
                    value * units_per_day // 24,
                    (value + 1) * units_per_day // 24,
                )
            case transforms.DayTransform():
                low, high = value * units_per_day, (value + 1) * units_per_day
            case transforms.MonthTransform() if -23_000 < value < 96_000:
                low, high = (
                    _months_to_days(value) * units_per_day,
                    _months_to_days(value + 1) * units_per_day,
                )
            case transforms.YearTransform() if -1900 < value < 8000:
                low, high = (
                    _months_to_days(value * 12) * units_per_day,
                    _months_to_days(value * 12 + 12) * units_per_day,
                )
            case _:
                return None
        return low, high - 1


def _encode_decimal(value: Decimal | None) -> bytes | None:
    """Returns the minimal two's complement. PyIceberg's has an extra byte for -128, -32768, ..."""
    if value is None:
        return None
    unscaled = decimal_to_unscaled(value)
    return unscaled.to_bytes(max(unscaled, ~unscaled).bit_length() // 8 + 1, signed=True)


def _months_to_days(months: int) -> int:
    return math.floor(
        datetime(1970 + months // 12, months % 12 + 1, 1, tzinfo=UTC).timestamp() / 86_400
    )


def _apply_time_transform(
    column: pa.ChunkedArray, transform: Transform[Any, Any]
) -> pa.ChunkedArray:
    """Whole years, months, days or hours since 1970, rounded down."""
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp(column.type.unit))
        if column.type.unit == "ns":
            column = pc.floor_temporal(column, unit="microsecond")
        column = column.cast(pa.timestamp("us"))
    if isinstance(transform, transforms.DayTransform):
        units = to_physical_values(column.cast(pa.date32()))
    elif isinstance(transform, transforms.HourTransform):
        units = pc.divide(
            to_physical_values(pc.floor_temporal(column, unit="hour")), MICROSECONDS_PER_DAY // 24
        )
    else:
        units = pc.subtract(pc.year(column), 1970)
        if isinstance(transform, transforms.MonthTransform):
            units = pc.add(pc.multiply(units, 12), pc.subtract(pc.month(column), 1))
    return units.cast(pa.int32())
