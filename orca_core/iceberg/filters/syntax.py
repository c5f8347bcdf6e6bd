"""The syntax tree of a filter, and the parser of its SQL text.

PyIceberg's parser takes exponential time on nested parentheses, and lacks NULL, typed literals and
most LIKE patterns.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

MAX_DEPTH = 256
"""The limit on alternating levels of AND, OR and NOT, which are evaluated recursively."""
MIRRORED_COMPARISONS = {"=": "=", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
"""The operator that gives the same result with its operands swapped."""

_TOKEN = re.compile(
    r"""(?P<comment>\s+|--[^\n]*|/\*.*?\*/)
    |(?P<string>'[^']*(?:''[^']*)*')
    |(?P<quoted>"[^"]*(?:""[^"]*)*")
    |(?P<number>(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
    |(?P<word>[^\W\d][\w$]*)
    |(?P<symbol><=|>=|<>|!=|==|::|.)""",
    re.VERBOSE | re.DOTALL,
)
_OPERATOR_ALIASES = {"==": "=", "<>": "!="}
_CAST_TYPES = ("date", "time", "timestamp", "timestamptz", "uuid", "blob", "double")


class FilterError(ValueError):
    """The reason why a filter can't be used."""


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]
    """The names that are separated by dots."""


@dataclass(frozen=True)
class Literal:
    type: str
    """`null`, `number`, `cast` or one of the literal types of `model.read_filter`."""
    value: Any = None
    """For a `cast`, the type's name and the literal to convert."""


type Operand = Column | Literal


@dataclass(frozen=True)
class Condition:
    operator: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Junction[T]:
    """`and`, `or` or `not`. With no children, `and` is true and `or` is false."""

    operator: str
    children: tuple[T, ...] = ()
    depth: int = 0


type Node = Condition | Junction[Node]


def join_nodes(operator: str, children: list[Node]) -> Node:
    """Returns the junction of `children`, with nested uses of the same operator flattened."""
    flattened: list[Node] = []
    for child in children:
        if isinstance(child, Junction) and child.operator == operator:
            if operator == "not":
                return child.children[0]
            flattened += child.children
        else:
            flattened.append(child)
    if len(flattened) == 1 and operator != "not":
        return flattened[0]
    depth = 1 + max((node.depth for node in flattened if isinstance(node, Junction)), default=0)
    validate_depth(depth)
    return Junction(operator, tuple(flattened), depth)


def validate_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise FilterError(f"it has more than {MAX_DEPTH} nested levels of AND, OR and NOT")


def parse_filter(text: str) -> Node:
    return _Parser(text).parse_filter()


def _negate_node(node: Node, is_negated: bool = True) -> Node:
    return join_nodes("not", [node]) if is_negated else node


class _Parser:
    def __init__(self, text: str) -> None:
        matches = (match for match in _TOKEN.finditer(text) if match.lastgroup != "comment")
        self._tokens = [(match.lastgroup, match[0]) for match in matches] + [("end", "")] * 3
        self._index = 0

    def parse_filter(self) -> Node:
        """Keeps open parentheses on a stack, so that their number isn't limited by recursion."""
        stack: list[tuple[bool, list[list[Node]]]] = []
        conjunctions: list[list[Node]] = [[]]
        while True:
            is_negated = False
            while self._accept_token("not"):
                is_negated = not is_negated
            if self._accept_token("("):
                stack.append((is_negated, conjunctions))
                conjunctions = [[]]
                continue
            node = self._parse_condition()
            while True:
                conjunctions[-1].append(_negate_node(node, is_negated))
                if self._accept_token("and"):
                    break
                if self._accept_token("or"):
                    conjunctions.append([])
                    break
                node = join_nodes("or", [join_nodes("and", nodes) for nodes in conjunctions])
                if not stack:
                    self._expect_token("", "AND, OR or the end")
                    return node
                self._expect_token(")", "AND, OR or )")
                is_negated, conjunctions = stack.pop()

    def _parse_condition(self) -> Node:
        left = self._parse_operand()
        if operator := self._accept_token(*MIRRORED_COMPARISONS, *_OPERATOR_ALIASES):
            operator = _OPERATOR_ALIASES.get(operator, operator)
            return Condition(operator, (left, self._parse_operand()))
        if self._accept_token("is"):
            is_negated = bool(self._accept_token("not"))
            return _negate_node(self._parse_is_test(left), is_negated)
        is_negated = bool(self._accept_token("not"))
        if self._accept_token("in"):
            self._expect_token("(")
            operands = [left, self._parse_operand()]
            while self._accept_token(","):
                operands.append(self._parse_operand())
            self._expect_token(")", "a comma or )")
            return _negate_node(Condition("in", tuple(operands)), is_negated)
        if self._accept_token("between"):
            low = self._parse_operand()
            self._expect_token("and")
            return _negate_node(
                Condition("between", (left, low, self._parse_operand())), is_negated
            )
        if operator := self._accept_token("like", "ilike"):
            operands = [left, self._parse_operand()]
            if self._accept_token("escape"):
                operands.append(self._parse_operand())
            return _negate_node(Condition(operator, tuple(operands)), is_negated)
        if is_negated:
            raise self._build_error("IN, BETWEEN or LIKE")
        if self._peek_token() not in ("and", "or", ")", ""):
            raise self._build_error("a comparison (functions and arithmetic aren't supported)")
        return Condition("=", (left, Literal("boolean", True)))

    def _parse_is_test(self, left: Operand) -> Node:
        if keyword := self._accept_token("null", "nan"):
            return Condition(f"is {keyword}", (left,))
        if self._peek_token() not in ("true", "false"):
            self._expect_token("distinct", "NULL, NAN, TRUE, FALSE or DISTINCT FROM")
            self._expect_token("from")
            return _negate_node(self._parse_null_safe_equality(left))
        return self._parse_null_safe_equality(left)

    def _parse_null_safe_equality(self, left: Operand) -> Node:
        right = self._parse_operand()
        is_null: list[Node] = [Condition("is null", (operand,)) for operand in (left, right)]
        is_equal = join_nodes("and", [Condition("=", (left, right)), *map(_negate_node, is_null)])
        return join_nodes("or", [is_equal, join_nodes("and", is_null)])

    def _parse_operand(self) -> Operand:
        keyword, (kind, _) = self._peek_token(), self._tokens[self._index]
        is_keyword = keyword in ("null", "true", "false") or (keyword, self._peek_token(1)) == (
            "cast",
            "(",
        )
        has_type_prefix = keyword in _CAST_TYPES and self._peek_token(1).startswith(("'", "with"))
        if kind not in ("word", "quoted") or is_keyword or has_type_prefix:
            return self._parse_literal()
        names = [self._parse_name()]
        while self._accept_token("."):
            names.append(self._parse_name())
        return Column(tuple(names))

    def _parse_name(self) -> str:
        kind, text = self._tokens[self._index]
        if kind not in ("word", "quoted"):
            raise self._build_error("a column name")
        self._index += 1
        return text if kind == "word" else text[1:-1].replace('""', '"')

    def _parse_literal(self) -> Literal:
        if self._accept_token("cast"):
            self._expect_token("(")
            literal = self._parse_constant()
            self._expect_token("as")
            literal = Literal("cast", (self._parse_type(), literal))
            self._expect_token(")")
            return literal
        if self._peek_token() in _CAST_TYPES:
            return Literal("cast", (self._parse_type(), self._parse_constant()))
        literal = self._parse_constant()
        return (
            Literal("cast", (self._parse_type(), literal)) if self._accept_token("::") else literal
        )

    def _parse_constant(self) -> Literal:
        if keyword := self._accept_token("null", "true", "false"):
            return Literal("null") if keyword == "null" else Literal("boolean", keyword == "true")
        sign = self._accept_token("-", "+")
        kind, text = self._tokens[self._index]
        if kind != "number" and (sign or kind != "string"):
            raise self._build_error("a column or a literal")
        self._index += 1
        if kind == "string":
            return Literal("string", text[1:-1].replace("''", "'"))
        if "e" in text.lower():
            return Literal("cast", ("double", Literal("string", sign + text)))
        return Literal("number", Decimal(sign + text))

    def _parse_type(self) -> str:
        if not (name := self._accept_token(*_CAST_TYPES)):
            raise self._build_error(f"one of the types {', '.join(_CAST_TYPES)}")
        if name == "timestamp" and (keyword := self._accept_token("with", "without")):
            self._expect_token("time")
            self._expect_token("zone")
            return "timestamptz" if keyword == "with" else name
        return name

    def _peek_token(self, offset: int = 0) -> str:
        return self._tokens[self._index + offset][1].lower()

    def _accept_token(self, *keywords: str) -> str:
        """Consumes and returns the next token if it is one of `keywords`."""
        if (keyword := self._peek_token()) not in keywords:
            return ""
        self._index += 1
        return keyword

    def _expect_token(self, keyword: str, description: str = "") -> None:
        if self._peek_token() != keyword:
            raise self._build_error(description or keyword.upper())
        self._index += 1

    def _build_error(self, expected: str) -> FilterError:
        text = self._tokens[self._index][1]
        return FilterError(f"expected {expected}, got {repr(text[:40]) if text else 'the end'}")
