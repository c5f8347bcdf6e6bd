"""Binds a filter's syntax tree to a schema.

The result has no `not` and no null literal, and each value has its column's type. A predicate
matches a row only if SQL evaluates it to true.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyiceberg import types as iceberg
from pyiceberg.types import NestedField

from orca_core.iceberg.arrow.schema_evolution import match_columns
from orca_core.iceberg.filters import literals
from orca_core.iceberg.filters.syntax import (
    MIRRORED_COMPARISONS,
    Column,
    Condition,
    FilterError,
    Junction,
    Literal,
    Node,
    Operand,
)
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import TIMESTAMP_TYPES
from orca_core.model.row_set import RowSet
from orca_core.validation import suggest_name


@dataclass(frozen=True)
class Predicate:
    operator: str
    """A comparison, `in`, `like`, `ilike`, `starts with`, `is null` or `is nan`."""
    field: NestedField
    value: Any = None
    """A tuple for `in`. A LIKE pattern escapes with a backslash."""
    is_negated: bool = False


@dataclass(frozen=True)
class ColumnComparison:
    operator: str
    left: NestedField
    right: NestedField


type BoundNode = Predicate | ColumnComparison | RowSet | Junction[BoundNode]

_NEGATED_COMPARISONS = {"=": "!=", "!=": "=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_COMPARISON_FUNCTIONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_COMPARABLE_TYPES = (
    (*literals.EXACT_NUMERIC_TYPES[1:], *literals.FLOAT_TYPES),
    (iceberg.DateType, *TIMESTAMP_TYPES),
)
_FALSE: BoundNode = Junction("or")


def bind_node(node: Node, config: TableConfig, is_negated: bool = False) -> BoundNode:
    if isinstance(node, Condition):
        operands = [_bind_operand(operand, config) for operand in node.operands]
        return _bind_condition(node.operator, operands, is_negated)
    if node.operator == "not":
        return bind_node(node.children[0], config, not is_negated)
    children = [bind_node(child, config, is_negated) for child in node.children]
    return _join_children(node.operator, children, is_negated)


def _join_children(
    junction: str, children: Sequence[BoundNode], is_negated: bool = False
) -> BoundNode:
    """Applies De Morgan's laws to a junction whose children are already negated."""
    return Junction("and" if (junction == "and") != is_negated else "or", tuple(children))


def _to_constant(value: bool) -> BoundNode:
    return Junction("and" if value else "or")


def _bind_operand(operand: Operand, config: TableConfig) -> NestedField | Literal:
    if isinstance(operand, Literal):
        return literals.evaluate_cast(operand)
    if field := _find_field(operand, config):
        return field
    name, names = ".".join(operand.names), config.arrow_schema.names
    raise FilterError(
        f'there is no column "{name}".{suggest_name(name, config.schema.column_names)} '
        f"The columns are: {', '.join(names)}"
    )


def _find_field(column: Column, config: TableConfig) -> NestedField | None:
    fields: Sequence[NestedField] = config.schema.fields
    field = None
    for name in column.names:
        matches = match_columns([name], fields)
        field = next((candidate for candidate in fields if candidate.field_id in matches), None)
        is_struct = field and isinstance(field.field_type, iceberg.StructType)
        fields = field.field_type.fields if is_struct else ()  # type: ignore[union-attr]
    if field is None:
        # A PyIceberg reference is one string, in which a dot may also be part of a name.
        dotted_name = ".".join(column.names).lower()
        ids = [key for key, path in config.paths.items() if ".".join(path).lower() == dotted_name]
        return config.schema.find_field(ids[0]) if len(ids) == 1 else None
    return field


def _bind_condition(
    name: str, operands: Sequence[NestedField | Literal], is_negated: bool
) -> BoundNode:
    left, *rest = operands
    if any(isinstance(item, Literal) and item.type == "binary64" for item in rest):
        # The operands of IN and BETWEEN have one common type.
        rest = [_promote_to_double(item) for item in rest] if _is_float(left) else rest
    if name == "between":
        bounds = [_bind_comparison(">=", left, rest[0], is_negated)]
        return _join_children(
            "and", [*bounds, _bind_comparison("<=", left, rest[1], is_negated)], is_negated
        )
    if name == "in":
        return _bind_membership(left, rest, is_negated)
    if name in _NEGATED_COMPARISONS:
        return _bind_comparison(name, left, rest[0], is_negated)
    if isinstance(left, Literal):
        if name == "is null":
            return _to_constant((left.type == "null") != is_negated)
        raise FilterError(f"{name.upper()} requires a column on its left")
    if name == "is null":
        return Predicate(name, left, is_negated=is_negated)
    if name == "is nan":
        if _is_float(left):
            return Predicate(name, left, is_negated=is_negated)
        _validate_type(left, literals.EXACT_NUMERIC_TYPES, "IS NAN")
        return _match_non_null(left, is_negated)
    return _bind_pattern(name, left, rest, is_negated)


def _bind_comparison(
    name: str, left: NestedField | Literal, right: NestedField | Literal, is_negated: bool
) -> BoundNode:
    name = _NEGATED_COMPARISONS[name] if is_negated else name
    if any(isinstance(item, Literal) and item.type == "null" for item in (left, right)):
        return _FALSE
    if isinstance(left, Literal):
        if isinstance(right, Literal):
            return _compare_literals(name, left, right)
        return _bind_comparison(MIRRORED_COMPARISONS[name], right, left, False)
    if isinstance(right, NestedField):
        _validate_comparable(left, right)
        return ColumnComparison(name, left, right)
    value, sign = _convert_literal(right, left)
    if isinstance(value, float) and math.isnan(value):
        # NaN equals itself, and is greater than every other value.
        if name in ("<=", ">"):
            return _match_non_null(left, name == "<=")
        return Predicate("is nan", left, is_negated=name in ("<", "!="))
    if sign and name in ("=", "!="):
        return _match_non_null(left, name == "!=")
    if sign:
        name = name[0] + ("=" if (name[0] == "<") == (sign > 0) else "")
    if name == "!=":
        return Predicate("=", left, value, is_negated=True)
    predicate = Predicate(name, left, value)
    if _is_float(left) and name[0] == ">":
        return _join_children("or", [predicate, Predicate("is nan", left)])
    return predicate


def _bind_membership(
    left: NestedField | Literal, items: Sequence[NestedField | Literal], is_negated: bool
) -> BoundNode:
    children = []
    values: dict[Any, None] = {}
    for item in items:
        if isinstance(left, NestedField) and isinstance(item, Literal) and item.type != "null":
            value, sign = _convert_literal(item, left)
            # A hash lookup would miss a NaN with other bits, and a zero with the other sign.
            if not sign and not (isinstance(value, float) and not abs(value) > 0):
                values[value] = None
                continue
        children.append(_bind_comparison("=", left, item, is_negated))
    if isinstance(left, NestedField) and values:
        children.append(Predicate("in", left, tuple(values), is_negated))
    return _join_children("or", list(dict.fromkeys(children)), is_negated)


def _bind_pattern(
    name: str, field: NestedField, operands: Sequence[NestedField | Literal], is_negated: bool
) -> BoundNode:
    _validate_type(field, (iceberg.StringType,), name.upper())
    texts = []
    for operand in operands:
        if not isinstance(operand, Literal):
            raise FilterError(f"the pattern of {name.upper()} must be a string literal")
        if operand.type == "null":
            return _FALSE
        texts.append(_convert_literal(operand, field)[0])
    if name == "starts with":
        return Predicate(name, field, texts[0], is_negated)
    pattern, escape = (*texts, "")[:2]
    if len(escape) > 1:
        raise FilterError(f"ESCAPE must be one character, got {escape!r}")
    # Each item is a character, and whether it is a wildcard.
    items, characters = [], iter(pattern)
    for character in characters:
        if character != escape:
            items.append((character, character in "%_"))
        elif escaped := next(characters, ""):
            items.append((escaped, False))
        else:
            raise FilterError(f"the pattern {pattern!r} ends with its ESCAPE character")
    wildcards = [item for item in items if item[1]]
    text = "".join(character for character, is_wildcard in items if not is_wildcard)
    if name == "like" and not wildcards:
        return Predicate("=", field, text, is_negated)
    if name == "like" and wildcards == items[-1:] == [("%", True)]:
        return Predicate("starts with", field, text, is_negated)
    pattern = "".join(
        f"\\{character}" if character in "%_\\" and not is_wildcard else character
        for character, is_wildcard in items
    )
    return Predicate(name, field, pattern, is_negated)


def _compare_literals(name: str, left: Literal, right: Literal) -> BoundNode:
    if left.type != right.type:
        raise FilterError(f"a {left.type} can't be compared with a {right.type}")
    return _to_constant(_COMPARISON_FUNCTIONS[name](left.value, right.value))


def _convert_literal(literal: Literal, field: NestedField) -> tuple[Any, int]:
    try:
        return literals.convert_literal(literal, field.field_type)
    except FilterError as error:
        raise FilterError(f'{error}, the type of column "{field.name}"') from None


def _promote_to_double(operand: NestedField | Literal) -> NestedField | Literal:
    if isinstance(operand, Literal) and operand.type in ("number", "string"):
        return literals.evaluate_cast(Literal("cast", ("double", operand)))
    return operand


def _match_non_null(field: NestedField, is_true: bool) -> BoundNode:
    """Returns the node for a condition that has the same result for every non-null value."""
    return Predicate("is null", field, is_negated=True) if is_true else _FALSE


def _is_float(operand: NestedField | Literal) -> bool:
    return isinstance(operand, NestedField) and isinstance(operand.field_type, literals.FLOAT_TYPES)


def _validate_type(field: NestedField, types: tuple[type, ...], operation: str) -> None:
    if not isinstance(field.field_type, types):
        raise FilterError(
            f'{operation} doesn\'t apply to column "{field.name}" ({field.field_type})'
        )


def _validate_comparable(left: NestedField, right: NestedField) -> None:
    left_type, right_type = left.field_type, right.field_type
    if not (left_type.is_primitive and left_type == right_type) and not any(
        isinstance(left_type, types) and isinstance(right_type, types)
        for types in _COMPARABLE_TYPES
    ):
        raise FilterError(
            f'column "{left.name}" ({left_type}) can\'t be compared with column "{right.name}" '
            f"({right_type})"
        )
