"""The column values in Hive-style paths, such as `day=2024-01-31/part-0.parquet`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa
from pyiceberg.schema import Schema

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.table_config import to_arrow_type

_DIRECTORY = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")
_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"

type PathValues = Mapping[str, str | None]


def parse_path_values(location: str, file_columns: Iterable[str]) -> PathValues:
    """Returns the values in `location` of the columns that the file itself lacks."""
    excluded_names = {name.lower() for name in file_columns}
    return {
        unquote(name): None if text == _NULL_VALUE else unquote(text)
        for name, text in _DIRECTORY.findall(location)
        if unquote(name).lower() not in excluded_names
    }


def convert_path_values(
    paths: Sequence[PathValues], schema: Schema | None, adds_columns: bool
) -> list[dict[str, pa.Scalar]]:
    """Returns each path's values with the types in `schema`.

    If `adds_columns`, the types of other columns are inferred. Otherwise those are omitted.
    """
    types = {}
    for name in dict.fromkeys(name for values in paths for name in values):
        if schema and (field_ids := schema_evolution.match_columns([name], schema.fields)):
            types[name] = to_arrow_type(schema.find_type(next(iter(field_ids))))
        elif adds_columns:
            types[name] = _infer_type(pa.array([values.get(name) for values in paths], pa.string()))
    return [
        {name: _parse_value(name, values[name], types[name]) for name in values if name in types}
        for values in paths
    ]


def _infer_type(texts: pa.Array) -> pa.DataType:
    """Returns a type that keeps every value's spelling, so that `007` stays a string."""
    for data_type in (pa.int64(), pa.date32()) if texts.null_count < len(texts) else ():
        with suppress(pa.ArrowInvalid):
            if texts.cast(data_type).cast(pa.string()) == texts:
                return data_type
    return pa.string()


def _parse_value(name: str, text: str | None, data_type: pa.DataType) -> pa.Scalar:
    value = pa.scalar(text, pa.string())
    try:
        if data_type == pa.uuid():
            return value
        if pa.types.is_timestamp(data_type) and data_type.tz:
            # A time without an offset is in UTC.
            with suppress(pa.ArrowInvalid):
                value = value.cast(pa.timestamp(data_type.unit))
        return value.cast(data_type)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise SchemaMismatch(
            f'The directory {name}={text} holds no value of column "{name}" ({data_type}). '
            "Rename the directory, or store the column in the files."
        ) from None
