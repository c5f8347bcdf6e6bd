"""Adds external changes, and converts recorded filters to encoding version 1."""

import ast
import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_LOGICAL_OPERATORS = {
    "AlwaysTrue": "true",
    "AlwaysFalse": "false",
    "And": "and",
    "Or": "or",
    "Not": "not",
}
_COMPARISONS = {
    "IsNull": "is null",
    "NotNull": "is not null",
    "IsNaN": "is nan",
    "NotNaN": "is not nan",
    "EqualTo": "=",
    "NotEqualTo": "!=",
    "LessThan": "<",
    "LessThanOrEqual": "<=",
    "GreaterThan": ">",
    "GreaterThanOrEqual": ">=",
    "In": "in",
    "NotIn": "not in",
    "StartsWith": "starts with",
    "NotStartsWith": "not starts with",
}


def upgrade() -> None:
    op.create_table(
        "orca_external_changes",
        sa.Column("table_uuid", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("rows", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("table_uuid", "snapshot"),
    )
    db = op.get_bind()
    reads = sa.table("orca_reads", sa.column("attempt"), sa.column("id"), sa.column("filter"))
    update = reads.update().where(
        reads.c.attempt == sa.bindparam("attempt_id"), reads.c.id == sa.bindparam("read_id")
    )
    rows = [
        {"attempt_id": attempt_id, "read_id": read_id, "filter": _convert_filter(text)}
        for attempt_id, read_id, text in db.execute(sa.select(reads).where(reads.c.filter != ""))
    ]
    if rows:
        db.execute(update, rows)


def _convert_filter(text: str) -> str:
    """Format 1 has a filter's text, or the `repr` of a PyIceberg expression."""
    try:
        where = _convert_node(ast.parse(text, mode="eval").body)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        where = text
    return json.dumps({"version": 1, "where": where}, separators=(",", ":"))


def _convert_node(node: ast.expr) -> Any:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise ValueError("Not a constructor call")
    name, arguments = node.func.id, [*node.args, *(keyword.value for keyword in node.keywords)]
    if arguments and isinstance(arguments[-1], ast.Set):
        arguments = [*arguments[:-1], *arguments[-1].elts]
    if operator := (_LOGICAL_OPERATORS | _COMPARISONS).get(name):
        return [operator, *map(_convert_node, arguments)]
    (argument,) = arguments
    if name == "Reference":
        return ast.literal_eval(argument)
    if name == "literal":
        return ["string", ast.literal_eval(argument)]
    if not name.endswith("Literal"):
        raise ValueError(f"Unknown constructor {name}")
    type_name = name.removesuffix("Literal").lower()
    if type_name in ("float", "double"):
        return [type_name, ast.unparse(argument)]  # inf and nan are not Python literals
    value = ast.literal_eval(argument.args[0] if isinstance(argument, ast.Call) else argument)
    return [type_name, value.hex() if isinstance(value, bytes) else str(value)]
