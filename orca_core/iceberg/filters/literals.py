"""Converts a filter's literals to the values of a column's type, by DuckDB's rules."""

import math
import re
import struct
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pyiceberg import types as iceberg
from pyiceberg.types import IcebergType
from pyiceberg.utils.datetime import datetime_to_micros, time_to_micros

from orca_core.iceberg.filters.syntax import FilterError, Literal
from orca_core.iceberg.terms import MICROSECONDS_PER_DAY, NANOSECOND_TYPES, TIMESTAMP_TYPES

FLOAT_TYPES = (iceberg.FloatType, iceberg.DoubleType)
EXACT_NUMERIC_TYPES = (
    iceberg.BooleanType,
    iceberg.IntegerType,
    iceberg.LongType,
    iceberg.DecimalType,
)
_BINARY_TYPES = (iceberg.BinaryType, iceberg.UUIDType)
_CAST_TYPES: dict[str, IcebergType] = {
    "date": iceberg.DateType(),
    "time": iceberg.TimeType(),
    "timestamp": iceberg.TimestampType(),
    "timestamptz": iceberg.TimestamptzType(),
    "uuid": iceberg.UUIDType(),
    "blob": iceberg.BinaryType(),
    "double": iceberg.DoubleType(),
}
_NUMERIC_LITERALS = ("number", "long", "decimal", "float", "double", "boolean", "binary64")
_BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), 1),
    **dict.fromkeys(("false", "f", "no", "n", "0"), 0),
}
_TIME = r"(\d\d?)(?::(\d\d?)(?::(\d\d?)(?:\.(\d+))?)?)?\s*(Z|[-+][\d:]+|[A-Za-z][\w/+-]+)?"
_TIME_PATTERN = re.compile(_TIME)
_TIMESTAMP_PATTERN = re.compile(rf"(\d{{4}})[-/](\d\d?)[-/](\d\d?)(?:[T ]{_TIME})?")
_DECIMAL_CONTEXT = Context(prec=80, rounding=ROUND_HALF_UP)
_MAX_MAGNITUDE = Decimal(10**39)
"""Greater than every value of an exact numeric type."""


def evaluate_cast(literal: Literal) -> Literal:
    """Returns the value of a `cast` literal. A double, unlike a Python float, is a `binary64`."""
    if literal.type != "cast":
        return literal
    type_name, operand = literal.value
    if operand.type == "null":
        return Literal("null")
    value, _ = convert_literal(operand, _CAST_TYPES[type_name])
    if isinstance(value, float):
        return Literal("binary64", value)
    return Literal({"timestamptz": "timestamp", "blob": "binary"}.get(type_name, type_name), value)


def convert_literal(literal: Literal, column_type: IcebergType) -> tuple[Any, int]:
    """Returns the column value nearest to `literal`, and the sign of `literal` minus that value.

    No value of the type lies between the two. Temporal values and booleans are Iceberg's integers,
    and UUIDs are bytes.
    """
    with suppress(ValueError, ArithmeticError, LookupError, OSError):
        converted = (
            _parse_string(literal.value, column_type) if literal.type == "string" else literal
        )
        if (result := _convert_value(converted, column_type)) is not None:
            return result
    shown = repr(literal.value) if literal.type == "string" else literal.value
    raise FilterError(f"the {literal.type} {shown} can't be converted to {column_type}")


def _convert_value(literal: Literal, column_type: IcebergType) -> tuple[Any, int] | None:
    literal_type, value = literal.type, literal.value
    if isinstance(column_type, EXACT_NUMERIC_TYPES) and literal_type in _NUMERIC_LITERALS:
        number = Decimal(repr(value) if isinstance(value, float) else value)
        return _round_number(_MAX_MAGNITUDE if number.is_nan() else number, column_type)
    if isinstance(column_type, FLOAT_TYPES) and literal_type in _NUMERIC_LITERALS:
        exact = float(Decimal(value))
        nearest = _to_float32(exact) if isinstance(column_type, iceberg.FloatType) else exact
        # SQL converts an exact literal to the column's type, and a float column to a double.
        is_double = literal_type == "binary64" or math.isinf(nearest)
        return nearest, _compare_values(exact, nearest) if is_double else 0
    if isinstance(column_type, NANOSECOND_TYPES):
        unit = {"date": MICROSECONDS_PER_DAY * 1000, "timestamp": 1000, "long": 1}[literal_type]
        return _round_number(Decimal(value * unit), iceberg.LongType())
    match column_type, literal_type:
        case iceberg.DateType(), "timestamp":
            days, remainder = divmod(value, MICROSECONDS_PER_DAY)
            return days, _compare_values(remainder, 0)
        case _, "date" if isinstance(column_type, TIMESTAMP_TYPES):
            return value * MICROSECONDS_PER_DAY, 0
        case _, "timestamp" | "long" if isinstance(column_type, TIMESTAMP_TYPES):
            return _round_number(Decimal(value), iceberg.LongType())
        case iceberg.DateType(), "date" | "long":
            return _round_number(Decimal(value), iceberg.IntegerType())
        case iceberg.TimeType(), "time" | "long":
            return _round_number(Decimal(value), iceberg.LongType())
        case iceberg.StringType(), "string":
            # An unpaired surrogate raises here.
            return value.encode().decode(), 0
        case iceberg.FixedType(root=length), "binary" | "fixed" | "uuid":
            return value[:length].ljust(length, b"\0"), _compare_values(len(value), length)
        case _, "binary" | "fixed" | "uuid" if isinstance(column_type, _BINARY_TYPES):
            return value, 0
    return None


def _parse_string(text: str, column_type: IcebergType) -> Literal:
    """A string literal has no type of its own, so it is cast to that of the column."""
    stripped = text.strip()
    match column_type:
        case iceberg.BooleanType():
            return Literal("boolean", _BOOLEAN_WORDS[stripped.lower()])
        case iceberg.IntegerType() | iceberg.LongType() | iceberg.DecimalType():
            if (number := Decimal(stripped)).is_finite():
                return Literal("number", _round_to_scale(number, column_type))
        case iceberg.FloatType() | iceberg.DoubleType():
            return Literal("double", float(stripped))
        case iceberg.TimeType() if match := _TIME_PATTERN.fullmatch(stripped):
            return Literal("time", time_to_micros(_build_time(*match.groups()[:4])))
        case iceberg.DateType():
            return Literal("date", _parse_timestamp(stripped, False) // MICROSECONDS_PER_DAY)
        case iceberg.TimestampType() | iceberg.TimestamptzType():
            has_zone = isinstance(column_type, iceberg.TimestamptzType)
            return Literal("timestamp", _parse_timestamp(stripped, has_zone))
        case iceberg.TimestampNanoType() | iceberg.TimestamptzNanoType():
            has_zone = isinstance(column_type, iceberg.TimestamptzNanoType)
            nanoseconds = "".join(re.findall(r"\.\d{6}(\d{1,3})", stripped)).ljust(3, "0")
            return Literal("long", _parse_timestamp(stripped, has_zone) * 1000 + int(nanoseconds))
        case iceberg.UUIDType():
            return Literal("uuid", UUID(stripped).bytes)
        case iceberg.BinaryType() | iceberg.FixedType():
            data = re.sub(
                rb"\\x([0-9a-fA-F]{2})", lambda match: bytes([int(match[1], 16)]), text.encode()
            )
            return Literal("binary", data)
    return Literal("string", text)


def _parse_timestamp(text: str, applies_zone: bool) -> int:
    """Returns microseconds since 1970. A text without a zone is in UTC."""
    if not (match := _TIMESTAMP_PATTERN.fullmatch(text)):
        return _parse_timestamp(datetime.fromisoformat(text).isoformat(), applies_zone)
    year, month, day, *time_parts, zone = match.groups()
    midnight = datetime(int(year), int(month), int(day), tzinfo=UTC)
    local = datetime.combine(midnight, _build_time(*time_parts))
    offset = None
    if zone and zone[0] in "+-":
        offset = time.fromisoformat(f"00:00{zone}").utcoffset()
    elif zone and zone != "Z":
        offset = ZoneInfo(zone).utcoffset(local)
    return datetime_to_micros(local) - (
        offset // timedelta(microseconds=1) if offset and applies_zone else 0
    )


def _build_time(*parts: str | None) -> time:
    hour, minute, second = (int(part or 0) for part in parts[:3])
    return time(hour, minute, second, int((parts[3] or "").ljust(6, "0")[:6]))


def _round_number(number: Decimal, column_type: IcebergType) -> tuple[Any, int]:
    low: Decimal | int
    high: Decimal | int
    match column_type:
        case iceberg.DecimalType(precision=precision, scale=scale):
            high = Decimal(10**precision - 1).scaleb(-scale, _DECIMAL_CONTEXT)
            low = high.copy_negate()
        case iceberg.IntegerType() | iceberg.LongType():
            low, high = column_type.min, column_type.max
        case _:
            low, high = 0, 1
    nearest = _round_to_scale(Decimal(min(max(number, low), high)), column_type)
    is_decimal = isinstance(column_type, iceberg.DecimalType)
    return nearest if is_decimal else int(nearest), _compare_values(number, nearest)


def _round_to_scale(number: Decimal, column_type: IcebergType) -> Decimal:
    scale = column_type.scale if isinstance(column_type, iceberg.DecimalType) else 0
    return number.quantize(Decimal((0, (1,), -scale)), context=_DECIMAL_CONTEXT)


def _to_float32(value: float) -> float:
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def _compare_values(left: Any, right: Any) -> int:
    return int(left > right) - int(left < right)
