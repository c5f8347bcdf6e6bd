"""Converts filters from and to PyIceberg's expressions."""

# mypy takes PyIceberg's expressions for plain pydantic models, and misses their __init__.
# mypy: disable-error-code="call-arg, arg-type, misc"

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from pyiceberg import expressions as e
from pyiceberg import types as iceberg
from pyiceberg.expressions import literals
from pyiceberg.schema import Schema

from orca_core.errors import InvalidOption, UnsupportedTable
from orca_core.iceberg.filters import syntax
from orca_core.iceberg.filters.binding import BoundNode, Predicate
from orca_core.iceberg.filters.syntax import Column, Condition, FilterError, Junction, Literal, Node
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.read_filter import LOGICAL_OPERATORS, ExpressionNode
from orca_core.model.row_set import IntervalSet, RowSet, get_successor

_EXPRESSION_CLASSES: dict[str, Any] = {
    "true": e.AlwaysTrue,
    "false": e.AlwaysFalse,
    "and": e.And,
    "or": e.Or,
    "not": e.Not,
    "is null": e.IsNull,
    "is not null": e.NotNull,
    "is nan": e.IsNaN,
    "is not nan": e.NotNaN,
    "=": e.EqualTo,
    "!=": e.NotEqualTo,
    "<": e.LessThan,
    "<=": e.LessThanOrEqual,
    ">": e.GreaterThan,
    ">=": e.GreaterThanOrEqual,
    "in": e.In,
    "not in": e.NotIn,
    "starts with": e.StartsWith,
    "not starts with": e.NotStartsWith,
}
_LITERAL_CODECS: dict[str, tuple[Any, Any]] = {
    "boolean": (literals.BooleanLiteral, "True".__eq__),
    "long": (literals.LongLiteral, int),
    "float": (literals.FloatLiteral, float),
    "double": (literals.DoubleLiteral, float),
    "decimal": (literals.DecimalLiteral, Decimal),
    "date": (literals.DateLiteral, int),
    "time": (literals.TimeLiteral, int),
    "timestamp": (literals.TimestampLiteral, int),
    "string": (literals.StringLiteral, str),
    "uuid": (literals.UUIDLiteral, bytes.fromhex),
    "fixed": (literals.FixedLiteral, bytes.fromhex),
    "binary": (literals.BinaryLiteral, bytes.fromhex),
}
"""The class of each literal type, and the function that parses its recorded value."""
_OPERATORS = {expression_class: name for name, expression_class in _EXPRESSION_CLASSES.items()}
_LITERAL_TYPES = {literal_class: name for name, (literal_class, _) in _LITERAL_CODECS.items()}
_NEGATED_OPERATORS = {
    "is not null": "is null",
    "is not nan": "is nan",
    "not in": "in",
    "not starts with": "starts with",
}


def encode_expression(expression: object, depth: int = 0) -> ExpressionNode:
    """Returns a PyIceberg expression in the encoding of `model.read_filter`."""
    syntax.validate_depth(depth)
    if (operator := _OPERATORS.get(type(expression))) is None:
        raise FilterError(
            f"it must be SQL text or an unbound PyIceberg expression, got a "
            f"{type(expression).__name__}"
        )
    operands: list[Any] = []
    if isinstance(expression, e.And | e.Or):
        # A chain that was built in a loop is as deep as it is long.
        pending: list[Any] = [expression]
        while pending:
            if type(child := pending.pop()) is type(expression):
                pending += [child.right, child.left]
            else:
                operands.append(encode_expression(child, depth + 1))
    elif isinstance(expression, e.Not):
        operands = [encode_expression(expression.child, depth + 1)]
    elif isinstance(expression, e.UnboundPredicate):
        assert isinstance(expression.term, e.Reference)
        operands = [expression.term.name]
        if isinstance(expression, e.SetPredicate):
            operands += sorted(map(_encode_literal, expression.literals))
        elif isinstance(expression, e.LiteralPredicate):
            operands.append(_encode_literal(expression.literal))
    return [operator, *operands]


def _encode_literal(literal: literals.Literal[Any]) -> list[str]:
    value = literal.value
    return [_LITERAL_TYPES[type(literal)], value.hex() if isinstance(value, bytes) else str(value)]


def decode_expression(node: ExpressionNode) -> Node:
    operator, *operands = node
    if operator in LOGICAL_OPERATORS:
        operator = {"true": "and", "false": "or"}.get(operator, operator)
        return syntax.join_nodes(operator, [decode_expression(operand) for operand in operands])
    values = (Literal(name, _LITERAL_CODECS[name][1](text)) for name, text in operands[1:])
    condition = Condition(
        _NEGATED_OPERATORS.get(operator, operator), (Column((operands[0],)), *values)
    )
    return Junction("not", (condition,)) if operator in _NEGATED_OPERATORS else condition


def to_expression(node: BoundNode, config: TableConfig) -> e.BooleanExpression:
    """Returns the PyIceberg expression that matches the same rows as a filter or a row set."""
    if isinstance(node, RowSet):
        conjunctions = (
            [_build_column_predicate(int(term), values, config) for term, values in terms.items()]
            for terms in node.conjunctions
        )
        return _build_disjunction(map(_build_conjunction, conjunctions))
    if isinstance(node, Junction):
        children = [to_expression(child, config) for child in node.children]
        return (_build_conjunction if node.operator == "and" else _build_disjunction)(children)
    if not isinstance(node, Predicate) or node.operator not in _EXPRESSION_CLASSES:
        raise InvalidOption(
            "to_iceberg() supports no filter that compares two columns, and no LIKE pattern other "
            "than a prefix. Use to_arrow() or to_batches()."
        )
    name, arguments = _get_column_name(node.field.field_id, config), []
    if node.value is not None:
        convert = bool if isinstance(node.field.field_type, iceberg.BooleanType) else lambda v: v
        is_set = node.operator == "in"
        arguments = [list(map(convert, node.value)) if is_set else convert(node.value)]
    expression: e.BooleanExpression = _EXPRESSION_CLASSES[node.operator](name, *arguments)
    # PyIceberg lets nulls through some negated predicates.
    return e.And(~expression, e.NotNull(name)) if node.is_negated else expression


def _get_column_name(field_id: int, config: TableConfig) -> str:
    name = ".".join(config.paths[field_id])
    if isinstance(config.schema.find_type(field_id), iceberg.UUIDType):
        raise UnsupportedTable(
            f'PyIceberg would find no rows by the UUIDs in column "{name}". Read them as a frame.'
        )
    return name


def _build_column_predicate(
    field_id: int, values: IntervalSet, config: TableConfig
) -> e.BooleanExpression:
    name, field_type = _get_column_name(field_id, config), config.schema.find_type(field_id)
    predicates: list[e.BooleanExpression] = [e.IsNull(name)] if values.includes_null else []
    points: list[Any] = []
    if str(field_type) == "boolean":
        points = [value for value in (False, True) if int(value) in values]
        return _build_disjunction(
            [e.NotNull(name) if points[1:] else e.In(name, points), *predicates]
        )
    for low, high in values.get_intervals():
        if low is not None and high == get_successor(low):
            points.append(low)
        else:
            lower_bound = e.NotNull(name) if low is None else e.GreaterThanOrEqual(name, low)
            predicates.append(
                lower_bound if high is None else e.And(lower_bound, e.LessThan(name, high))
            )
    return _build_disjunction([e.In(name, points), *predicates])


def _build_conjunction(predicates: Iterable[e.BooleanExpression]) -> e.BooleanExpression:
    return e.And(e.AlwaysTrue(), e.AlwaysTrue(), *predicates)


def _build_disjunction(predicates: Iterable[e.BooleanExpression]) -> e.BooleanExpression:
    return e.Or(e.AlwaysFalse(), e.AlwaysFalse(), *predicates)


def is_case_sensitive(schema: Schema) -> bool:
    """Case matters only where the table has names that differ by nothing else."""
    return len({name.lower() for name in schema.column_names}) < len(schema.column_names)
