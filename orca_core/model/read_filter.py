"""The encoding of `orca_reads.filter`, which is empty for a read without a filter.

Version 1 is the JSON object `{"version": 1, "where": ...}`. `where` is the filter's text, or an
expression: `[logical operator, *expressions]` or `[comparison, column, *literals]`. A literal is
`[Iceberg type, value as a string]`, with bytes in hexadecimal and times as Iceberg's integers.
"""

import json
from datetime import datetime, timedelta
from typing import Any

from orca_core.errors import InvalidOption

type ExpressionNode = list[Any]

LOGICAL_OPERATORS = ("true", "false", "and", "or", "not")
_VERSION = 1
_EPOCH = datetime.fromisoformat("1970-01-01")


def encode_filter(where: str | ExpressionNode) -> str:
    return json.dumps({"version": _VERSION, "where": where}, separators=(",", ":"))


def decode_filter(text: str) -> str | ExpressionNode:
    document = json.loads(text)
    if document["version"] != _VERSION:
        raise InvalidOption(
            f"A recorded filter has encoding version {document['version']}, but this release "
            f"reads version {_VERSION}. Upgrade Orca."
        )
    where: str | ExpressionNode = document["where"]
    return where


def format_filter(text: str) -> str:
    """Returns an encoded filter for display."""
    where = decode_filter(text)
    return where if isinstance(where, str) else _format_expression(where)


def _format_expression(node: ExpressionNode) -> str:
    operator, *operands = node
    if operator in LOGICAL_OPERATORS:
        children = [f"({_format_expression(operand)})" for operand in operands]
        return f" {operator} ".join(children) if children[1:] else " ".join([operator, *children])
    values = ", ".join(_format_literal(*literal) for literal in operands[1:])
    if operator in ("in", "not in"):
        values = f"({values})"
    return f"{operands[0]} {operator} {values}".rstrip()


def _format_literal(type_name: str, text: str) -> str:
    if type_name in ("boolean", "long", "float", "double", "decimal"):
        return text
    if type_name == "date":
        text = (_EPOCH + timedelta(days=int(text))).date().isoformat()
    elif type_name in ("time", "timestamp"):
        instant = _EPOCH + timedelta(microseconds=int(text))
        text = (instant.time() if type_name == "time" else instant).isoformat()
    return "'" + text.replace("'", "''") + "'"
