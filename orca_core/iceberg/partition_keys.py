"""Maps partition keys to row sets, for reads, validation and replaces."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pyiceberg import transforms
from pyiceberg import types as iceberg
from pyiceberg.schema import Schema
from pyiceberg.transforms import Transform
from pyiceberg.types import NestedField
from pyiceberg.utils.datetime import date_to_days, datetime_to_micros, time_to_micros

from orca_core.errors import InvalidPartition
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.terms import TIMESTAMP_TYPES, to_comparable_value
from orca_core.model.partitions import Partitions, Window
from orca_core.model.row_set import IntervalSet, RowSet

_INTEGER_TYPES = (iceberg.IntegerType, iceberg.LongType)
_ISO_PERIOD = re.compile(r"(\d{4})(?:-(\d\d)(?:-(\d\d)(?:[-T ](\d\d)(?::(\d\d)(?::(\d\d))?)?)?)?)?")
_FIXED_PERIODS = ("days", "hours", "minutes", "seconds")
_VARIABLE_WIDTH_DIRECTIVE = re.compile(r"%[^YymdjHMSGVUWuwfF]")
_MIN_DAY_DURATION = timedelta(hours=22)


def compute_key_rows(partitions: Partitions, schema: Schema) -> dict[str, RowSet]:
    """Returns the row set of each partition key."""
    columns = []
    for index, name in enumerate(partitions.columns):
        field = schema_evolution.find_field(schema, name, "to partition by")
        key_values = dict.fromkeys(values[index] for values in partitions.keys.values())
        intervals_by_key = {
            value: _compute_intervals(value, field, partitions.column_timezone)
            for value in key_values
        }
        if not isinstance(field.field_type, iceberg.StringType) and not any(
            isinstance(value, Window) for value in key_values
        ):
            other_keys = partitions.all_keys(name) if partitions.all_keys else ()
            _validate_distinct_keys(intervals_by_key, other_keys, field, partitions.column_timezone)
        columns.append((str(field.field_id), intervals_by_key))
    return {
        key: RowSet.from_conjunction(
            {
                term: intervals_by_key[value]
                for (term, intervals_by_key), value in zip(columns, values, strict=True)
            }
        )
        for key, values in partitions.keys.items()
    }


def choose_transforms(
    partitions: Partitions, schema: Schema
) -> list[tuple[NestedField, Transform[Any, Any]]]:
    """Returns the source fields and transforms that separate the keys' data files."""
    partition_fields: list[tuple[NestedField, Transform[Any, Any]]] = []
    sample_values = next(iter(partitions.keys.values()), None)
    for index, name in enumerate(partitions.columns):
        field = schema_evolution.find_field(schema, name, "to partition by")
        if not field.field_type.is_primitive:
            raise _build_column_error(field, "it is nested")
        transform: Transform[Any, Any] = transforms.IdentityTransform()
        if isinstance(field.field_type, (iceberg.DateType, *TIMESTAMP_TYPES)):
            window = _parse_window(sample_values[index], field) if sample_values else None
            days = (window.end - window.start) / timedelta(days=1) if window else 1
            if days > 360:
                transform = transforms.YearTransform()
            elif days > 27:
                transform = transforms.MonthTransform()
            # A server would reject hours of a date before the keys are validated.
            elif days > 0.9 or isinstance(field.field_type, iceberg.DateType):
                transform = transforms.DayTransform()
            else:
                transform = transforms.HourTransform()
        partition_fields.append((field, transform))
    return partition_fields


def infer_key_format(key: str) -> str | None:
    """Returns the `strftime` format of a key that is an ISO 8601 period."""
    if not _ISO_PERIOD.fullmatch(key):
        return None
    directives = iter(("%Y", "%m", "%d", "%H", "%M", "%S"))
    return re.sub(r"\d+", lambda _: next(directives), key)


def _compute_intervals(key: str | Window, field: NestedField, zone: str | None) -> IntervalSet:
    field_type = field.field_type
    if isinstance(field_type, iceberg.DateType):
        window = _parse_window(key, field)
        _validate_whole_days(window, field)
        return IntervalSet.from_range(
            date_to_days(window.start.date()), date_to_days(window.end.date())
        )
    if isinstance(field_type, TIMESTAMP_TYPES):
        window = _parse_window(key, field)
        start, end = window.start, window.end
        if isinstance(field_type, iceberg.TimestampType) and isinstance(key, Window):
            start, end = _to_local_bounds(window, field, zone)
        return IntervalSet.from_range(datetime_to_micros(start), datetime_to_micros(end))
    if isinstance(key, Window):
        return _compute_formatted_values(key, field)
    try:
        return IntervalSet.from_points([_parse_key(key, field)])
    except ValueError, KeyError, ArithmeticError:
        raise InvalidPartition(
            f'Partition key "{key}" is not a value of column "{field.name}" ({field_type}). '
            "Partition by another column, or change its type."
        ) from None


def _parse_key(key: str, field: NestedField) -> Any:
    match field.field_type:
        case iceberg.StringType():
            return key
        case iceberg.IntegerType() | iceberg.LongType():
            return int(re.sub(r"\D", "", key) if _ISO_PERIOD.fullmatch(key) else key)
        case iceberg.BooleanType():
            return {"false": 0, "true": 1}[key.lower()]
        case iceberg.TimeType():
            return time_to_micros(time.fromisoformat(key))
        case iceberg.UUIDType():
            return to_comparable_value(UUID(key))
        case iceberg.DecimalType(scale=scale) if (
            exact := Decimal(f"{Decimal(key):.{scale}f}")
        ) == Decimal(key):
            return to_comparable_value(exact)
        case iceberg.DecimalType():
            raise ValueError(key)
    raise _build_column_error(field, "a key cannot represent its values exactly")


def _parse_window(key: str | Window, field: NestedField) -> Window:
    """Parses a string key as an ISO 8601 period (year, month, day, hour and so on) in UTC."""
    if isinstance(key, Window):
        return key
    try:
        period = _ISO_PERIOD.fullmatch(key) or _ISO_PERIOD.fullmatch(
            date.fromisoformat(key).isoformat()
        )
        assert period
        parts = [int(part) for part in period.groups() if part]
        year, month, day, hour, minute, second = parts + [1, 1, 1, 0, 0, 0][len(parts) :]
        start = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
        if len(parts) <= 2:
            end = (start + timedelta(days=366 if len(parts) == 1 else 31)).replace(day=1)
        else:
            end = start + timedelta(**{_FIXED_PERIODS[len(parts) - 3]: 1})
    except ValueError, OverflowError:
        raise InvalidPartition(
            f'Partition key "{key}" is not a time, and column "{field.name}" is a '
            f"{field.field_type}. "
            "Format keys as 2024, 2024-01, 2024-01-31 or 2024-01-31T09."
        ) from None
    return Window(key, start, end)


def _to_local_bounds(
    window: Window, field: NestedField, zone: str | None
) -> tuple[datetime, datetime]:
    """Returns the bounds of `window` as naive datetimes in `zone`."""
    if zone is None and str(window.start.tzinfo).removeprefix("Etc/").upper() != "UTC":
        raise InvalidPartition(
            f'Column "{field.name}" has no time zone, and the partitions are in '
            f"{window.start.tzinfo}. "
            'Declare the time zone of its values with column_timezone="UTC" or '
            f'"{window.start.tzinfo}", '
            "or store it with a zone."
        )
    try:
        start, end = (
            bound.astimezone(ZoneInfo(zone or "UTC")) for bound in (window.start, window.end)
        )
    except ZoneInfoNotFoundError, ValueError:
        raise InvalidPartition(
            f'column_timezone must be an IANA time zone such as Europe/Berlin, got "{zone}".'
        ) from None
    # A bound at the start of a repeated DST hour is unambiguous. Any other bound in it is not.
    for bound in (start, end):
        previous_instant = (bound.astimezone(UTC) - timedelta(microseconds=1)).astimezone(
            bound.tzinfo
        )
        if _is_repeated(previous_instant):
            raise InvalidPartition(
                f"Partition {window.key} is in an hour that {zone} repeats, and column "
                f'"{field.name}" has no time zone to distinguish them. Use timestamptz.'
            )
    return start.replace(tzinfo=None), end.replace(tzinfo=None)


def _is_repeated(timestamp: datetime) -> bool:
    return timestamp.replace(fold=0).utcoffset() != timestamp.replace(fold=1).utcoffset()


def _compute_formatted_values(window: Window, field: NestedField) -> IntervalSet:
    """Returns the values of a string or integer column in `window`: its key and inner days."""
    days = (window.end.date() - window.start.date()).days
    daily_keys = [
        (window.start + timedelta(day)).strftime(window.format) for day in range(days + 1)
    ]
    # If the format is coarser than a day, the last days may format as the next key.
    formatted_keys = {
        window.key,
        *(daily_keys[1:-1] if len(set(daily_keys)) == len(daily_keys) else ()),
    }
    if isinstance(field.field_type, iceberg.StringType):
        return IntervalSet.from_points(formatted_keys)
    if not isinstance(field.field_type, _INTEGER_TYPES):
        raise _build_column_error(field, "it cannot represent a time window")
    if _VARIABLE_WIDTH_DIRECTIVE.search(window.format):
        raise _build_column_error(
            field, f"the key format {window.format} is ambiguous as an integer"
        )
    if window.key != window.start.strftime(window.format):
        raise InvalidPartition(
            f'Partition {window.key} is an hour that is repeated, and column "{field.name}" '
            "cannot distinguish them. Partition by a timestamp that has a time zone."
        )
    return IntervalSet.from_points(int(re.sub(r"\D", "", text) or 0) for text in formatted_keys)


def _validate_whole_days(window: Window, field: NestedField) -> None:
    if window.end - window.start < _MIN_DAY_DURATION:
        raise InvalidPartition(
            f'Partition {window.key} is shorter than a day, and column "{field.name}" is a date. '
            "Partition by a timestamp."
        )


def _validate_distinct_keys(
    intervals_by_key: dict[str | Window, IntervalSet],
    other_keys: Iterable[str],
    field: NestedField,
    zone: str | None,
) -> None:
    key_by_intervals = {values: key for key, values in intervals_by_key.items()}
    for key in (*intervals_by_key, *other_keys):
        try:
            equivalent_key = key_by_intervals.get(
                intervals_by_key.get(key) or _compute_intervals(key, field, zone), key
            )
        except InvalidPartition:
            continue
        if equivalent_key != key:
            raise InvalidPartition(
                f'Keys "{equivalent_key}" and "{key}" mean the same rows, since column '
                f'"{field.name}" is {field.field_type}. Make the column a string, or drop one key.'
            )


def _build_column_error(field: NestedField, reason: str) -> InvalidPartition:
    return InvalidPartition(
        f'Column "{field.name}" ({field.field_type}) cannot be used in partition_by: '
        f"{reason}. "
        "Use a string, integer, date or timestamp."
    )
