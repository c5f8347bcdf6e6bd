"""A `where=` filter: the rows that it may match, and the rows that it does."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa
from pyiceberg.expressions import BooleanExpression

from orca_core.errors import InvalidOption
from orca_core.iceberg.filters import evaluation, expressions
from orca_core.iceberg.filters.binding import BoundNode, bind_node
from orca_core.iceberg.filters.literals import FLOAT_TYPES
from orca_core.iceberg.filters.syntax import FilterError, Junction, parse_filter
from orca_core.iceberg.table_config import TableConfig
from orca_core.model import read_filter
from orca_core.model.row_set import RowSet

_TEXT_REPR = reprlib.Repr(maxstring=200)


@dataclass(frozen=True)
class RowFilter:
    text: str
    """The filter as it is recorded. See `model.read_filter`."""
    rows: RowSet
    """Every row that it may match."""
    columns: tuple[str, ...]
    """The top-level columns that it needs."""
    root: BoundNode = field(repr=False)
    config: TableConfig = field(repr=False, compare=False)

    @classmethod
    def from_expression(cls, where: str | BooleanExpression, config: TableConfig) -> Self:
        """Raises `InvalidOption` if `where` is invalid, or doesn't fit the table's schema."""
        text = ""
        try:
            encoded = where if isinstance(where, str) else expressions.encode_expression(where)
            text = read_filter.encode_filter(encoded)
            return cls._from_root(text, _bind_filter(encoded, config), config)
        except FilterError as error:
            shown = f" {_TEXT_REPR.repr(read_filter.format_filter(text))}" if text else ""
            raise InvalidOption(f"The filter{shown} can't be used: {error}.") from None

    @classmethod
    def from_recorded_reads(cls, reads: Iterable[tuple[RowSet, str]], config: TableConfig) -> Self:
        """Matches the rows of any read, given its row set and its `text`, which may be empty."""
        branches: list[BoundNode] = []
        descriptions = []
        for rows, text in reads:
            where = read_filter.decode_filter(text) if text else "true"
            branches.append(Junction("and", (rows, _bind_filter(where, config))))
            descriptions.append(read_filter.format_filter(text) if text else "true")
        text = read_filter.encode_filter(" or ".join(descriptions))
        return cls._from_root(text, Junction("or", tuple(branches)), config)

    @classmethod
    def _from_root(cls, text: str, root: BoundNode, config: TableConfig) -> Self:
        names = {config.paths[field_id][0] for field_id in evaluation.find_field_ids(root)}
        columns = tuple(name for name in config.arrow_schema.names if name in names)
        return cls(text, evaluation.compute_candidate_rows(root), columns, root, config)

    @property
    def has_float_column(self) -> bool:
        types = map(self.config.schema.find_type, evaluation.find_field_ids(self.root))
        return any(isinstance(field_type, FLOAT_TYPES) for field_type in types)

    def compute_mask(self, rows: pa.Table) -> pa.ChunkedArray:
        """Returns whether each row matches. A row for which the filter is null doesn't."""
        return evaluation.compute_mask(self.root, rows, self.config)

    def select_rows(self, rows: pa.Table) -> pa.Table:
        return rows.filter(self.compute_mask(rows))


def _bind_filter(where: str | read_filter.ExpressionNode, config: TableConfig) -> BoundNode:
    node = parse_filter(where) if isinstance(where, str) else expressions.decode_expression(where)
    return bind_node(node, config)
