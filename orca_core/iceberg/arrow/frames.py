"""Converts any input of a write to Arrow, and Arrow to pandas or Polars."""

import itertools
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow import pandas_frames, polars_frames, schema_evolution
from orca_core.iceberg.arrow.pandas_frames import to_pandas as to_pandas
from orca_core.iceberg.arrow.polars_frames import (
    scan_parquet_with_polars as scan_parquet_with_polars,
)
from orca_core.iceberg.arrow.polars_frames import to_lazy_polars as to_lazy_polars
from orca_core.iceberg.arrow.polars_frames import to_polars as to_polars
from orca_core.iceberg.arrow.type_hints import TypeHints

type Rows = pa.Table | pa.RecordBatchReader


@dataclass(frozen=True)
class DocumentedRows:
    """Any input of a write, with descriptions by column name."""

    rows: object
    docs: Mapping[str, str]


def to_arrow(frame: object, hints: TypeHints | None = None) -> Rows:
    """A table for a frame that is in memory, and a reader for one that streams."""
    if isinstance(frame, DocumentedRows):
        return _add_docs(to_arrow(frame.rows, hints), frame.docs)
    try:
        rows = _convert_frame(frame, hints or TypeHints())
    except pa.ArrowException as error:
        raise SchemaMismatch(
            f"The {type(frame).__name__} can't be converted to Arrow: {error}. Cast its columns to "
            f"Iceberg's types, nested at most {schema_evolution.MAX_NESTING_DEPTH} levels deep."
        ) from error
    if rows is None:
        raise SchemaMismatch(
            f"Orca can't store a {type(frame).__name__}. Pass an Arrow table or stream, a "
            "DuckDB relation, or a pandas, Polars, Daft or Spark frame."
        )
    schema_evolution.validate_unique_names(rows.schema.names)
    return rows


def is_spark_frame(frame: object) -> bool:
    if isinstance(frame, DocumentedRows):
        return is_spark_frame(frame.rows)
    spark = sys.modules.get("pyspark.sql")
    return spark is not None and isinstance(frame, spark.DataFrame)


def _convert_frame(frame: object, hints: TypeHints) -> Rows | None:
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if isinstance(frame, pa.Table | pa.RecordBatchReader):
        return frame
    if isinstance(frame, pa.RecordBatch):
        return pa.Table.from_batches([frame])
    if pandas and isinstance(frame, pandas.DataFrame):
        return pandas_frames.from_pandas(frame, hints)
    if polars and isinstance(frame, polars.DataFrame):
        return polars_frames.from_polars(frame, hints)
    if polars and isinstance(frame, polars.LazyFrame):
        return polars_frames.from_lazy_polars(frame, hints)
    if (duckdb := sys.modules.get("duckdb")) and isinstance(frame, duckdb.DuckDBPyRelation):
        from orca_core.iceberg.arrow.duckdb_frames import from_duckdb

        return from_duckdb(frame, hints)
    if (daft := sys.modules.get("daft")) and isinstance(frame, daft.DataFrame):
        from orca_core.iceberg.arrow.daft_frames import from_daft

        return from_daft(frame, hints)
    if is_spark_frame(frame):
        raise SchemaMismatch(
            "A Spark DataFrame isn't converted to Arrow, because its rows would pass through the "
            "driver. Pass it to append, replace or upsert, or call its toArrow()."
        )
    try:
        return pa.RecordBatchReader.from_stream(frame)
    except TypeError, pa.ArrowInvalid:
        # `frame` exports no Arrow stream, or a stream of a single column.
        return None


def add_schema_docs(schema: pa.Schema, docs: Mapping[str, str]) -> pa.Schema:
    return pa.schema(
        field.with_metadata({**(field.metadata or {}), schema_evolution.DOC_KEY: docs[field.name]})
        if docs.get(field.name)
        else field
        for field in schema
    )


def _add_docs(rows: Rows, docs: Mapping[str, str]) -> Rows:
    schema = add_schema_docs(rows.schema, docs)
    if isinstance(rows, pa.Table):
        return pa.Table.from_arrays(rows.columns, schema=schema)
    return pa.RecordBatchReader.from_batches(schema, rows)


def create_empty_table(schema: pa.Schema) -> pa.Table:
    """Unlike `Schema.empty_table`, supports a UUID inside a struct, list or map."""
    return pa.table([pa.nulls(0, data_type) for data_type in schema.types], schema=schema)


def iter_nonempty_tables(rows: Rows) -> Iterable[pa.Table] | None:
    """The rows as tables, or None if there are none. A stream is read up to its first row."""
    if isinstance(rows, pa.Table):
        return [rows] if rows.num_rows else None
    tables = (pa.Table.from_batches([batch]) for batch in rows if batch.num_rows)
    first = list(itertools.islice(tables, 1))
    return itertools.chain(iter(first), tables) if first else None
