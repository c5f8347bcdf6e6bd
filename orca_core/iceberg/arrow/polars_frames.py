"""Converts between Arrow and Polars, which is imported only on demand."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow.schema_evolution import contains_type
from orca_core.iceberg.arrow.type_hints import TypeHints, cast_column, refine_type

if TYPE_CHECKING:
    import polars as pl

_SCHEMA_ATTRIBUTE = "orca_schema"
"""The attribute of a frame that holds the Arrow schema from which it was converted."""
_DYNAMIC_PREDICATE = re.compile(r"\.dynamic_pred: [0-9a-f-]{36}\(\)$")


def to_polars(rows: pa.Table) -> pl.DataFrame:
    import polars as pl

    schema = rows.schema
    if any(contains_type(data_type, pa.types.is_map) for data_type in schema.types):
        # Polars represents maps as lists, and its own conversion turns a null map into an empty
        # one.
        rows = rows.cast(pa.schema(map(_replace_maps_with_lists, schema)))
    return _attach_schema(pl.DataFrame(rows), schema)


def scan_parquet_with_polars(paths: list[str], schema: pa.Schema) -> pl.LazyFrame:
    """Returns Polars' native scan of local files. It matches columns by name, not by field id."""
    import polars as pl

    return pl.scan_parquet(
        paths,
        schema=_to_polars_schema(schema),
        glob=False,
        hive_partitioning=False,
        extra_columns="ignore",
    )


def to_lazy_polars(
    iter_tables: Callable[[], Iterable[pa.Table]], schema: pa.Schema
) -> pl.LazyFrame:
    """Returns a frame that calls `iter_tables` each time it is collected."""
    import polars as pl
    from polars.io.plugins import register_io_source

    def iter_frames(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        conditions = [] if predicate is None else _split_static_conditions(predicate)
        for rows in iter_tables():
            frame = to_polars(rows if limit is None else rows[:limit])
            frame = frame.filter(conditions) if conditions else frame
            yield frame if columns is None else frame.select(pl.selectors.by_name(columns))
            if limit is not None and (limit := limit - rows.num_rows) <= 0:
                return

    return _attach_schema(register_io_source(iter_frames, schema=_to_polars_schema(schema)), schema)


def _split_static_conditions(predicate: pl.Expr) -> list[pl.Expr]:
    """Returns the conjuncts of `predicate`, without the hint that Polars adds for a top-k sort.

    Evaluating that hint in a Python source panics. It only skips rows that the sort would drop.
    """
    conditions, pending = [], [predicate]
    while pending:
        condition = pending.pop()
        operands = condition.meta.pop()
        if len(operands) == 2 and condition.meta.eq(operands[1] & operands[0]):
            pending += operands
        elif not _DYNAMIC_PREDICATE.search(str(condition)):
            conditions.append(condition)
    return conditions


def _to_polars_schema(schema: pa.Schema) -> pl.Schema:
    columns = [pa.nulls(0, data_type) for data_type in schema.types]
    return to_polars(pa.table(columns, schema=schema)).schema


def _attach_schema[T](frame: T, schema: pa.Schema) -> T:
    setattr(frame, _SCHEMA_ATTRIBUTE, schema)
    return frame


def _replace_maps_with_lists(field: pa.Field) -> pa.Field:
    children = [
        _replace_maps_with_lists(field.type.field(index)) for index in range(field.type.num_fields)
    ]
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct(children))
    return field.with_type(pa.list_(*children)) if children else field


def from_polars(frame: pl.DataFrame, hints: TypeHints) -> pa.Table:
    _validate_types(frame.schema)
    rows = _export_frame(frame)
    types, renamed_types = _find_original_types(frame, rows.schema, hints)
    return _cast_fitting_columns(rows, types | renamed_types)


def from_lazy_polars(frame: pl.LazyFrame, hints: TypeHints) -> pa.RecordBatchReader:
    import polars as pl

    _validate_types(schema := frame.collect_schema())
    empty = pl.DataFrame(schema=schema).to_arrow()
    types, renamed_types = _find_original_types(frame, empty.schema, hints)
    tables: Iterator[pa.Table] = map(_export_frame, frame.collect_batches(lazy=True))
    if renamed_types:
        # The column may be a new one instead, which its first values show.
        first_rows = next(tables, empty)
        tables = chain([first_rows], tables)
        fitted = _cast_fitting_columns(first_rows, renamed_types)
        types |= {
            name: data_type
            for name, data_type in renamed_types.items()
            if fitted[name].type != first_rows[name].type
        }
    batches = (batch for rows in tables for batch in _cast_columns(rows, types).to_batches())
    return pa.RecordBatchReader.from_batches(_cast_columns(empty, types).schema, batches)


def _export_frame(frame: pl.DataFrame) -> pa.Table:
    """Polars exports a sliced struct that has nulls with an invalid offset, so those are copied."""
    import polars as pl

    try:
        rows = frame.to_arrow()
        rows.validate()
    except pa.ArrowInvalid:
        return frame.select(pl.all().gather(pl.int_range(pl.len()))).to_arrow()
    return rows


def _find_original_types(
    frame: object, schema: pa.Schema, hints: TypeHints
) -> tuple[dict[str, pa.DataType], dict[str, pa.DataType]]:
    """Returns the types of the columns that had maps, UUIDs or fixed-length binary values.

    The first are found by name. The second are of the columns that seem to have been renamed.
    """

    def is_ambiguous(data_type: pa.DataType) -> bool:
        is_map_entry = pa.types.is_struct(data_type) and data_type.names == ["key", "value"]
        return bool(is_map_entry or data_type == pa.large_binary())

    source_schema = getattr(frame, _SCHEMA_ATTRIBUTE, pa.schema([]))
    types, renamed_types = dict[str, pa.DataType](), dict[str, pa.DataType]()
    for field in schema:
        if contains_type(field.type, is_ambiguous) and not contains_type(
            field.type, pa.types.is_null
        ):
            hint = hints.find_type(field.name, source_schema)
            target = renamed_types if hint is None else types
            hint = _find_renamed_type(field, schema, hints) if hint is None else hint
            if (refined := refine_type(field.type, hint, is_inferred=False)) != field.type:
                target[field.name] = refined
    return types, renamed_types


def _find_renamed_type(field: pa.Field, schema: pa.Schema, hints: TypeHints) -> pa.DataType | None:
    """Returns the type of the read columns that `schema` lacks and that Polars holds like `field`.

    Returns None unless they all have the same one.
    """
    names = set(schema.names)
    missing = {name: t for name, t in hints.read_types.items() if name not in names}
    dtypes = _to_polars_schema(pa.schema({**missing, field.name: field.type}))
    candidates = {t for name, t in missing.items() if dtypes[name] == dtypes[field.name]}
    return candidates.pop() if len(candidates) == 1 else None


def _cast_fitting_columns(rows: pa.Table, types: dict[str, pa.DataType]) -> pa.Table:
    for name, data_type in types.items():
        # The step may have changed the column so that the hint no longer fits.
        with suppress(SchemaMismatch):
            rows = _cast_columns(rows, {name: data_type})
    return rows


def _cast_columns(rows: pa.Table, types: dict[str, pa.DataType]) -> pa.Table:
    for name, data_type in types.items():
        column = cast_column(rows[name], name, data_type)
        rows = rows.set_column(rows.schema.get_field_index(name), name, column)
    return rows


def _validate_types(schema: pl.Schema) -> None:
    """Rejects the types that Arrow cannot import, or would import as object addresses."""
    import polars as pl

    def is_unsupported(data_type: Any) -> bool:
        if isinstance(data_type, pl.Struct):
            return any(is_unsupported(field.dtype) for field in data_type.fields)
        if isinstance(data_type, pl.List | pl.Array):
            return is_unsupported(data_type.inner)
        return data_type in (pl.Object, pl.Int128, pl.UInt128)

    for name, data_type in schema.items():
        if is_unsupported(data_type):
            raise SchemaMismatch(
                f'Column "{name}" has type {data_type}, which Iceberg lacks. '
                "Cast it to Int64, Decimal or String."
            )
