"""Converts the values of a table's rows to JSON and to text."""

import json
import math
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import pyarrow as pa

NULL_TEXT = "NULL"


def to_json_rows(rows: pa.Table) -> list[dict[str, Any]]:
    """A value that JSON lacks, such as a decimal, a date, bytes or NaN, becomes a string."""
    columns = [list(map(to_json_value, _to_python_values(column))) for column in rows.columns]
    return [dict(zip(rows.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def to_json_value(value: object) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | str() | int() | float():
            return value
        case dict():
            return {name: to_json_value(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(to_json_value, value))
        case bytes():
            return f"0x{value.hex()}"
        case date() | datetime() | time():
            return value.isoformat()
        case Decimal():
            return f"{value:f}"
    return str(value)


def format_value(json_value: object) -> str:
    if json_value is None:
        return NULL_TEXT
    return json_value if isinstance(json_value, str) else json.dumps(json_value, ensure_ascii=False)


def _to_python_values(column: pa.ChunkedArray) -> list[Any]:
    try:
        return list(column.to_pylist())
    except OverflowError, ValueError:
        return list(map(_to_python_value, column))


def _to_python_value(scalar: pa.Scalar) -> object:
    try:
        return scalar.as_py()
    except OverflowError, ValueError:
        # Python's dates end with the year 9999.
        return pa.repeat(scalar, 1).to_string(skip_new_lines=True, indent=0)[1:-1]
