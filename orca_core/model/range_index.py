"""Index keys with which a B-tree finds the reads and writes that may share rows.

The key of a row set is a term, then the leading digits of its lower bound on that term. The wider
the set, the fewer the digits. So if it overlaps another set, its key is between the other's
bounds, or is one of a few coarse keys at the other's lower bound, or is on another term.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from os.path import commonprefix
from typing import Any

from orca_core.model.row_set import ALL_VALUES, IntervalSet, RowSet

type _Range = tuple[Any, Any]
_get_low, _get_end = itemgetter(0), itemgetter(1)

_TEXT_BYTES = 24
_NUMBER_DIGITS = 32
"""In base 4, so that a key covers at most four partitions of the width that it indexes."""
_BASE_4 = str.maketrans({f"{digit:x}": f"{digit // 4}{digit % 4}" for digit in range(16)})
_AFTER_DIGITS = "g"


@dataclass(frozen=True)
class _TextRange:
    """The digits are hexadecimal. The key is the common prefix of the bounds."""

    term: str
    low: str
    high: str

    def get_key(self) -> str:
        return commonprefix([self.low, self.high])

    def get_bounds(self) -> tuple[str, str]:
        return self.low, self.high

    def get_coarse_keys(self) -> list[str]:
        return [self.low[:length] for length in range(len(self.low))]


@dataclass(frozen=True)
class _NumberRange:
    """A key covers more than the range's width, so the range ends within the next key."""

    term: str
    low: int
    high: int

    def get_key(self) -> str:
        return _encode_number(
            self.low, dropped_digits=((self.high - self.low).bit_length() + 1) // 2
        )

    def get_bounds(self) -> tuple[str, str]:
        return _encode_number(self.low), _encode_number(self.high)

    def get_coarse_keys(self) -> list[str]:
        return [
            _encode_number(start, dropped_digits)
            for dropped_digits in range(1, _NUMBER_DIGITS + 1)
            for start in (self.low, max(self.low - 4**dropped_digits, 0))
        ]


def compute_index_key(rows: RowSet) -> bytes:
    """Returns an empty key if no term bounds `rows`."""
    return next(
        (term_range.term + term_range.get_key() for term_range in _get_term_ranges(rows)), ""
    ).encode()


def compute_index_ranges(rows: RowSet) -> tuple[list[bytes], list[tuple[bytes, bytes]]]:
    """Returns the keys, and half-open key ranges, of every set that may overlap `rows`."""
    keys, ranges, start = set(), [], ""
    for term_range in _get_term_ranges(rows):
        low, high = term_range.get_bounds()
        keys |= {(term_range.term + digits).encode() for digits in term_range.get_coarse_keys()}
        ranges += [(start, term_range.term), (term_range.term + low, f"{term_range.term}{high}\0")]
        start = term_range.term + _AFTER_DIGITS
    return sorted(keys), [(low.encode(), high.encode()) for low, high in (*ranges, (start, "~"))]


def _encode_number(number: int, dropped_digits: int = 0) -> str:
    return f"{number:016x}".translate(_BASE_4)[: _NUMBER_DIGITS - dropped_digits]


def _iter_bounds(rows: RowSet) -> Iterator[tuple[str, Any, Any]]:
    """Yields each term that bounds every conjunction, with its half-open range."""
    for name in sorted(rows.terms):
        values = IntervalSet.union(
            [conjunction.get(name, ALL_VALUES) for conjunction in rows.conjunctions]
        )
        is_unbounded = values.is_unbounded_below or len(values.boundaries) % 2
        if values.boundaries and not is_unbounded and not values.includes_null:
            yield name, values.boundaries[0], values.boundaries[-1]


def _get_term_ranges(rows: RowSet) -> list[_NumberRange | _TextRange]:
    """Returns the terms that bound every conjunction, the more selective numeric ones first."""
    term_ranges: list[_NumberRange | _TextRange] = []
    for name, low, end in _iter_bounds(rows):
        if isinstance(low, str):
            bounds = (text.encode(errors="surrogatepass") for text in (low, end.removesuffix("\0")))
            term_ranges.append(
                _TextRange(f"text {name}=", *(text[:_TEXT_BYTES].hex() for text in bounds))
            )
        else:
            unsigned = (min(max(number + 2**63, 0), 2**64 - 1) for number in (low, end - 1))
            term_ranges.append(_NumberRange(f"number {name}=", *unsigned))
    return sorted(term_ranges, key=lambda term_range: term_range.term)


class RowSetIndex[T]:
    """An in-memory index of values by their row sets, on every term that bounds them."""

    def __init__(self, items: Iterable[tuple[T, RowSet]]) -> None:
        self._items = list(items)
        self._root = _IndexNode()
        for index, (_, rows) in enumerate(self._items):
            node = self._root
            for term, low, end in _iter_bounds(rows):
                node = node.children[term, type(low)][low, end]
            node.indexes.append(index)

    def find_overlapping(self, rows: RowSet) -> list[T]:
        """Returns the values that share rows with `rows`, in insertion order."""
        bounds = {term: (low, end) for term, low, end in _iter_bounds(rows)}
        candidates, nodes = [], [self._root]
        while nodes:
            node = nodes.pop()
            candidates += node.indexes
            if node.children:
                nodes += node.find_children(bounds)
        items = (self._items[index] for index in sorted(candidates))
        return [value for value, other in items if (other is rows and rows) or other & rows]


class _IndexNode:
    """The items that have the same ranges on a prefix of their terms."""

    def __init__(self) -> None:
        self.indexes: list[int] = []
        self.children: defaultdict[tuple[str, type], defaultdict[_Range, _IndexNode]] = defaultdict(
            _create_children
        )

    def find_children(self, bounds: Mapping[str, _Range]) -> Iterator[_IndexNode]:
        for (term, value_type), children in self.children.items():
            if term not in bounds:
                yield from children.values()
                continue
            low, end = bounds[term]
            # A table that was dropped and recreated can have another type for a field id.
            for ranges in self._layers[term, value_type] if type(low) is value_type else ():
                start = bisect_right(ranges, low, key=_get_end)
                stop = bisect_left(ranges, end, key=_get_low)
                yield from map(children.__getitem__, ranges[start:stop])

    @cached_property
    def _layers(self) -> dict[tuple[str, type], list[list[_Range]]]:
        return {key: _split_into_layers(ranges) for key, ranges in self.children.items()}


def _create_children() -> defaultdict[_Range, _IndexNode]:
    return defaultdict(_IndexNode)


def _split_into_layers(ranges: Iterable[_Range]) -> list[list[_Range]]:
    """Both bounds ascend within a layer, so the ranges that overlap another are consecutive."""
    layers: list[list[_Range]] = []
    for low, end in sorted(ranges):
        if layer := next((layer for layer in layers if layer[-1][1] <= end), None):
            layer.append((low, end))
        else:
            layers.append([(low, end)])
    return layers
