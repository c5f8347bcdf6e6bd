"""Converts between Arrow and pandas, which is imported only on demand."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import TYPE_CHECKING, Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.arrow.schema_evolution import contains_type, validate_unique_names
from orca_core.iceberg.arrow.type_hints import TypeHints, cast_column, refine_type

if TYPE_CHECKING:
    import pandas as pd

_SCHEMA_ATTRIBUTE = "orca.schema"
"""The key in `DataFrame.attrs` of the object columns' Arrow schema. pandas needs JSON values."""
_NAN_ATTRIBUTE = "orca.nan_columns"
"""The key in `DataFrame.attrs` of the columns in which NaN doesn't stand for null."""


def to_pandas(rows: pa.Table) -> pd.DataFrame:
    """Uses pandas' default dtypes, except where they would lose precision or not round-trip."""
    import pandas as pd

    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    converted = {
        name: values
        for name, column in columns.items()
        if (values := _convert_special_column(column)) is not None
    }
    frame: pd.DataFrame = rows.drop_columns(list(converted)).to_pandas(integer_object_nulls=True)
    if converted:
        frame = pd.DataFrame(
            {name: converted[name] if name in converted else frame[name] for name in columns},
            copy=False,
        )
    dtypes = frame.dtypes.to_dict()
    if fields := [
        field for field in rows.schema if pd.api.types.is_object_dtype(dtypes[field.name])
    ]:
        frame.attrs[_SCHEMA_ATTRIBUTE] = pa.schema(fields).serialize().to_pybytes().hex()
    if names := [name for name in columns if name not in converted and _has_nan(columns[name])]:
        frame.attrs[_NAN_ATTRIBUTE] = names
    return frame


def _convert_special_column(column: pa.ChunkedArray) -> Any:
    """Returns None if the default conversion is lossless."""
    import pandas as pd

    nullable_dtypes = {
        pa.int32(): pd.Int32Dtype(),
        pa.int64(): pd.Int64Dtype(),
        pa.bool_(): pd.BooleanDtype(),
    }
    if column.type == pa.uuid():
        return pd.Series(column.to_pylist(), dtype=object)
    if column.type.num_fields:
        is_lossy = contains_type(column.type, pa.types.is_map) or any(
            leaf.type == pa.uuid()
            or _has_nan(leaf)
            # A list becomes a NumPy array, which has no time zones and no fixed-length bytes.
            or (
                is_in_list
                and isinstance(leaf.type, pa.TimestampType | pa.FixedSizeBinaryType)
                and not pa.types.is_decimal(leaf.type)
            )
            for leaf, is_in_list in _iter_leaves(column)
        )
    elif column.null_count and column.type in nullable_dtypes:
        return nullable_dtypes[column.type].__from_arrow__(column)
    else:
        is_lossy = column.null_count and _has_nan(column)
    return pd.arrays.ArrowExtensionArray(column) if is_lossy else None


def _iter_leaves(
    column: pa.ChunkedArray, is_in_list: bool = False
) -> Iterator[tuple[pa.ChunkedArray, bool]]:
    if pa.types.is_struct(column.type):
        for child in column.flatten():
            yield from _iter_leaves(child, is_in_list)
    elif column.type.num_fields:
        yield from _iter_leaves(pc.list_flatten(column), is_in_list=True)
    else:
        yield column, is_in_list


def _has_nan(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_floating(column.type) and pc.any(pc.is_nan(column)).as_py())


def from_pandas(frame: pd.DataFrame, hints: TypeHints) -> pa.Table:
    nan_columns = frame.attrs.get(_NAN_ATTRIBUTE, ())
    source_schema = pa.schema([])
    if encoded_schema := frame.attrs.get(_SCHEMA_ATTRIBUTE):
        source_schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(encoded_schema)))
    index_names = [name for name in frame.index.names if name is not None]
    for name in index_names:
        # set_index(drop=False) leaves the same values in the index and in a column.
        if name in frame.columns and not frame.index.get_level_values(name).equals(
            frame.set_index(name).index
        ):
            validate_unique_names([str(name)] * 2)
    validate_unique_names([str(name) for name in index_names])
    if levels := [name for name in index_names if name not in frame.columns]:
        frame = frame.reset_index(level=levels)
    validate_unique_names([str(name) for name in frame.columns])
    columns = {}
    for label, series in frame.items():
        name = str(label)
        try:
            columns[name] = (
                _convert_objects(series, name, hints, source_schema)
                if series.dtype == object
                else pa.array(series, from_pandas=name not in nan_columns)
            )
        except (pa.ArrowException, OverflowError, ValueError, TypeError) as error:
            raise SchemaMismatch(
                f'Column "{name}" has mixed types: {error}. Cast it to one type.'
            ) from error
    return pa.table(columns)


def _convert_objects(
    series: pd.Series, name: str, hints: TypeHints, source_schema: pa.Schema
) -> pa.Array | pa.ChunkedArray:
    present = series.dropna()
    is_unambiguous = len(present) and isinstance(present.iloc[0], str | date)
    hint = None if is_unambiguous else hints.find_type(name, source_schema)
    objects = series
    if hint is not None and contains_type(hint, lambda t: pa.types.is_map(t) or t == pa.uuid()):
        objects = [_normalize_object(value, hint) for value in series]
    values = pa.array(objects, from_pandas=True)
    if pa.types.is_temporal(values.type):
        _validate_temporal_values(present.to_list(), values.type)
    # The step may have changed the column so that the hint no longer fits.
    for candidate in (hint, None):
        with suppress(SchemaMismatch):
            return cast_column(values, name, refine_type(values.type, candidate, is_inferred=True))
    return values


def _normalize_object(value: Any, hint: pa.DataType) -> Any:
    """Converts maps to lists of entries, and UUIDs to bytes, whose types Arrow can infer."""
    if isinstance(value, UUID) and hint == pa.uuid():
        return value.bytes
    if isinstance(value, str) and hint == pa.uuid():
        with suppress(ValueError):
            return UUID(value).bytes
    if isinstance(value, Mapping) and pa.types.is_map(hint):
        value = list(value.items())
    if isinstance(value, tuple) and pa.types.is_struct(hint) and len(value) == hint.num_fields:
        value = dict(zip(hint.names, value, strict=True))
    if isinstance(value, Mapping) and pa.types.is_struct(hint):
        types = {child.name: child.type for child in hint}
        return {key: _normalize_object(value[key], types.get(key, pa.null())) for key in value}
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    if is_sequence and (pa.types.is_map(hint) or schema_evolution.is_list(hint)):
        return [_normalize_object(item, hint.field(0).type) for item in value]
    return value


def _validate_temporal_values(values: list[Any], data_type: pa.DataType) -> None:
    """Arrow infers the type from the first value, and would coerce the other values to it."""
    if pa.types.is_date(data_type):
        if any(issubclass(value_type, datetime) for value_type in set(map(type, values))):
            raise ValueError("it holds both dates and times")
    elif len({getattr(value, "tzinfo", None) is None for value in values}) > 1:
        raise ValueError("only some of its values have a time zone")
