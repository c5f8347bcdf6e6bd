"""Converts between Arrow streams and Daft frames."""

import asyncio
import datetime
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, override

import daft
import pyarrow as pa
from daft.expressions.visitor import ExpressionVisitor
from daft.io.pushdowns import Pushdowns
from daft.io.source import DataSource, DataSourceTask
from daft.recordbatch import RecordBatch

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow import leaves
from orca_core.iceberg.arrow.type_hints import TypeHints, cast_batches, refine_binary_types

type SplitReader = Callable[[], Iterator[pa.RecordBatch]]
type SplitPlanner = Callable[[Sequence[str], str | None], Iterable[SplitReader]]
"""Takes the columns to read, and a filter that every row of the query's result matches."""

_COMPARISONS = {
    "equal": "=",
    "less_than": "<",
    "less_than_or_equal": "<=",
    "greater_than": ">",
    "greater_than_or_equal": ">=",
}


def to_daft(plan_splits: SplitPlanner, schema: pa.Schema) -> daft.DataFrame:
    """Returns a frame that calls `plan_splits` each time that it is evaluated."""
    return _Source(plan_splits, schema).read()


def from_daft(frame: daft.DataFrame, hints: TypeHints) -> pa.RecordBatchReader:
    """Streams the rows. Daft's own Arrow stream would collect them first."""
    for field in frame.schema():
        if field.dtype.is_python():
            raise SchemaMismatch(
                f'Column "{field.name}" holds Python objects, which Iceberg can\'t store. Cast it.'
            )
    schema = refine_binary_types(frame.schema().to_pyarrow_schema(), hints)
    return cast_batches(frame.to_arrow_iter(), schema)


def _convert_leaf(values: pa.Array) -> pa.Array:
    """Daft fails to import Arrow's UUID type."""
    return values.storage if values.type == pa.uuid() else values


def _convert_schema(schema: pa.Schema) -> daft.Schema:
    return daft.Schema.from_pyarrow_schema(leaves.convert_schema(schema, _convert_leaf))


@dataclass(frozen=True)
class _Source(DataSource):
    plan_splits: SplitPlanner
    arrow_schema: pa.Schema

    @property
    @override
    def name(self) -> str:
        return "Orca"

    @property
    @override
    def schema(self) -> daft.Schema:
        return _convert_schema(self.arrow_schema)

    @override
    async def get_tasks(self, pushdowns: Pushdowns) -> AsyncIterator[DataSourceTask]:
        """Daft applies the pushdowns to the tasks' rows itself, so they only reduce the reading."""
        names = self.arrow_schema.names
        if pushdowns.columns:
            required = {*pushdowns.columns, *pushdowns.filter_required_column_names()}
            names = [name for name in names if name in required]
        where = None
        if pushdowns.filters is not None:
            where = _FilterTranslator(self.arrow_schema).translate_filter(pushdowns.filters)
        schema = pa.schema(map(self.arrow_schema.field, names))
        for read_split in self.plan_splits(names, where):
            yield _Task(read_split, schema)


@dataclass(frozen=True)
class _Task(DataSourceTask):
    read_split: SplitReader
    arrow_schema: pa.Schema

    @property
    @override
    def schema(self) -> daft.Schema:
        return _convert_schema(self.arrow_schema)

    @override
    async def read(self) -> AsyncIterator[RecordBatch]:
        batches = self.read_split()
        # All tasks share one event loop, which a read must not block.
        while (batch := await asyncio.to_thread(next, batches, None)) is not None:
            rows = pa.Table.from_batches([leaves.convert_leaves(batch, _convert_leaf)])
            yield RecordBatch.from_arrow_table(rows)


class _FilterTranslator(ExpressionVisitor[Any]):
    """Visits a column as its field, a literal as a `_Literal`, and a predicate as SQL or None."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema

    def translate_filter(self, expression: daft.Expression) -> str | None:
        """Returns a filter that matches at least the rows that `expression` matches."""
        result = self.visit(expression)
        return result if isinstance(result, str) else None

    @override
    def visit_col(self, name: str) -> pa.Field:
        return self._schema.field(name)

    @override
    def visit_lit(self, value: Any) -> _Literal:
        return _Literal(value)

    @override
    def visit_function(self, name: str, args: list[daft.Expression]) -> str | None:
        if name in ("and", "or"):
            operands = [f"({text})" for text in map(self.translate_filter, args) if text]
            is_translated = name == "and" or len(operands) == len(args)
            return f" {name} ".join(operands) if operands and is_translated else None
        if name in _COMPARISONS:
            field, literal = map(self.visit, args)
            is_simple = isinstance(field, pa.Field) and isinstance(literal, _Literal)
            if is_simple and (value := literal.format_for_type(field.type)):
                return '"{}" {} {}'.format(field.name.replace('"', '""'), _COMPARISONS[name], value)
        return None

    def _skip_expression(self, *_: Any, **__: Any) -> None:
        return None

    visit_alias = visit_cast = visit_try_cast = visit_coalesce = _skip_expression


@dataclass(frozen=True)
class _Literal:
    value: object

    def format_for_type(self, data_type: pa.DataType) -> str | None:
        """Returns SQL only for the types that Daft and Orca compare in the same way."""
        if type(self.value) is int and pa.types.is_integer(data_type):
            return str(self.value)
        is_text = isinstance(self.value, str) and pa.types.is_string(data_type)
        if is_text or (type(self.value) is datetime.date and pa.types.is_date(data_type)):
            return "'{}'".format(str(self.value).replace("'", "''"))
        return None
