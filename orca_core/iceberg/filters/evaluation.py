"""Evaluates a bound filter on Arrow rows, and bounds it by a `RowSet` for file pruning."""

from functools import reduce
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.types import NestedField

from orca_core.iceberg.arrow.constants import repeat_constant, to_scalar
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.filters.binding import BoundNode, ColumnComparison, Predicate
from orca_core.iceberg.filters.syntax import Junction
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import ORDERED_TYPES, to_physical_values
from orca_core.model.row_set import ALL_ROWS, IntervalSet, RowSet, get_successor

_MAX_CONJUNCTIONS = 256
_MAX_CODE_POINT = "\U0010ffff"
_COMPARISON_KERNELS = {
    "=": pc.equal,
    "!=": pc.not_equal,
    "<": pc.less,
    "<=": pc.less_equal,
    ">": pc.greater,
    ">=": pc.greater_equal,
}


def find_field_ids(root: BoundNode) -> set[int]:
    field_ids, pending = set(), [root]
    while pending:
        match pending.pop():
            case Junction(children=children):
                pending += children
            case Predicate(field=field):
                field_ids.add(field.field_id)
            case ColumnComparison(left=left, right=right):
                field_ids |= {left.field_id, right.field_id}
            case RowSet(terms=terms):
                field_ids |= {int(term.partition(":")[0]) for term in terms}
    return field_ids


def compute_mask(node: BoundNode, rows: pa.Table, config: TableConfig) -> pa.ChunkedArray:
    """Returns whether each row matches `node`, without nulls."""
    if isinstance(node, RowSet):
        return RowSetEvaluator(node, config).compute_mask(rows)
    if isinstance(node, Predicate):
        mask = _evaluate_predicate(node, _get_column(node.field, rows, config))
        return (pc.invert(mask) if node.is_negated else mask).fill_null(to_scalar(False))
    if isinstance(node, ColumnComparison):
        left, right = (_get_column(field, rows, config) for field in (node.left, node.right))
        return _compare_columns(node.operator, left, right).fill_null(to_scalar(False))
    is_conjunction = node.operator == "and"
    mask = pa.chunked_array([repeat_constant(is_conjunction, rows.num_rows)])
    for child in node.children:
        mask = (pc.and_ if is_conjunction else pc.or_)(mask, compute_mask(child, rows, config))
    return mask


def _get_column(field: NestedField, rows: pa.Table, config: TableConfig) -> pa.ChunkedArray:
    name, *nested_names = config.paths[field.field_id]
    column = rows[name]
    for nested_name in nested_names:
        column = pc.struct_field(column, [column.type.get_field_index(nested_name)])
    return column


def _evaluate_predicate(predicate: Predicate, column: pa.ChunkedArray) -> pa.ChunkedArray:
    name, value = predicate.operator, predicate.value
    if name == "is null":
        return column.is_null()
    if name == "is nan":
        return pc.is_nan(column)
    if name == "starts with":
        return pc.starts_with(column, value)
    if name == "like":
        return pc.match_like(column, value)
    if name == "ilike":
        return pc.match_like(pc.utf8_lower(column), pc.utf8_lower(value).as_py())
    column = to_physical_values(column)
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.int8())
    elif pa.types.is_fixed_size_binary(column.type):
        column = column.cast(pa.binary())
    if name == "in":
        return pc.if_else(column.is_valid(), pc.is_in(column, pa.array(value, column.type)), None)
    if pa.types.is_integer(column.type) or isinstance(value, str):
        return _COMPARISON_KERNELS[name](column, to_scalar(value).cast(column.type))
    return _COMPARISON_KERNELS[name](column, pa.scalar(value, column.type))


def _compare_columns(name: str, *columns: pa.ChunkedArray) -> pa.ChunkedArray:
    compare, types = _COMPARISON_KERNELS[name], [column.type for column in columns]
    if any(map(pa.types.is_floating, types)):
        float_type = pa.float64() if pa.float64() in types else pa.float32()
        # Arrow's direct cast of a decimal doesn't give the nearest float.
        columns = tuple(c.cast(pa.string()) if pa.types.is_decimal(c.type) else c for c in columns)
        left, right = (column.cast(float_type, safe=False) for column in columns)
        # NaN equals itself, and is greater than every other value.
        left_nan, right_nan = pc.is_nan(left), pc.is_nan(right)
        return pc.if_else(
            pc.or_(left_nan, right_nan), compare(left_nan, right_nan), compare(left, right)
        )
    if types[0] == types[1]:
        return compare(*map(to_physical_values, columns))
    common_type = pa.timestamp("us") if pa.types.is_temporal(types[0]) else pa.decimal256(76, 38)
    return compare(*(column.cast(common_type) for column in columns))


def compute_candidate_rows(node: BoundNode) -> RowSet:
    """Returns a superset of the rows that match `node`."""
    if isinstance(node, RowSet):
        return node
    if isinstance(node, Junction):
        row_sets = [compute_candidate_rows(child) for child in node.children]
        if node.operator == "or":
            rows = RowSet.union(row_sets)
            is_too_large = len(rows.conjunctions) > _MAX_CONJUNCTIONS
            return _compute_bounding_conjunction(rows) if is_too_large else rows
        # In pairs, because each intersection takes time in proportion to both of its operands.
        while len(row_sets) > 1:
            row_sets = [
                reduce(_intersect_row_sets, pair) for pair in batched(row_sets, 2, strict=False)
            ]
        return row_sets[0] if row_sets else ALL_ROWS
    if (
        isinstance(node, Predicate)
        and isinstance(node.field.field_type, ORDERED_TYPES)
        and (values := _compute_matching_values(node)) is not None
    ):
        return RowSet.from_conjunction({str(node.field.field_id): values})
    return ALL_ROWS


def _intersect_row_sets(left: RowSet, right: RowSet) -> RowSet:
    smaller, larger = sorted((left, right), key=lambda rows: len(rows.conjunctions))
    if len(smaller.conjunctions) * len(larger.conjunctions) > _MAX_CONJUNCTIONS:
        return smaller & _compute_bounding_conjunction(larger)
    return left & right


def _compute_bounding_conjunction(rows: RowSet) -> RowSet:
    return RowSet.from_conjunction(
        {
            term: IntervalSet.union([conjunction[term] for conjunction in rows.conjunctions])
            for term in sorted(rows.terms)
            if all(term in conjunction for conjunction in rows.conjunctions)
        }
    )


def _compute_matching_values(predicate: Predicate) -> IntervalSet | None:
    value = predicate.value
    match predicate.operator:
        case "is null":
            nulls = IntervalSet(includes_null=True)
            return ~nulls if predicate.is_negated else nulls
        case "=" | "in":
            values = IntervalSet.from_points(value if isinstance(value, tuple) else [value])
        case "<" | "<=" as name:
            values = IntervalSet.from_range(None, value if name == "<" else get_successor(value))
        case ">" | ">=" as name:
            values = IntervalSet.from_range(value if name == ">=" else get_successor(value), None)
        case "starts with":
            values = IntervalSet.from_range(value, _get_prefix_end(value))
        case _:
            return None
    return IntervalSet(values.boundaries, values.is_unbounded_below != predicate.is_negated)


def _get_prefix_end(prefix: str) -> str | None:
    """Returns the least string above all those that start with `prefix`, if there is one."""
    if not (prefix := prefix.rstrip(_MAX_CODE_POINT)):
        return None
    # The surrogates after U+D7FF have no UTF-8 encoding.
    return prefix[:-1] + ("\ue000" if prefix[-1] == "\ud7ff" else chr(ord(prefix[-1]) + 1))
