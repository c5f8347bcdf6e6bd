"""Sets of a table's rows, defined by intervals of column values.

Partition keys, read filters and replace scopes are all converted to a `RowSet`, so they can be
compared with each other and with file metrics.
"""

import json
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self


class MatchResult(IntEnum):
    """How many of a file's rows are in a set, according to its metadata."""

    NONE = 0
    SOME = 1
    ALL = 2


def get_successor(value: Any) -> Any:
    """Returns the least integer or string above `value`, which turns a point into an interval."""
    return value + "\0" if isinstance(value, str) else value + 1


@dataclass(frozen=True)
class IntervalSet:
    """A set of integers or of strings. Membership toggles at each boundary, inclusively."""

    boundaries: tuple[Any, ...] = ()
    is_unbounded_below: bool = False
    """Whether the values below the first boundary are in the set."""
    includes_null: bool = False

    @classmethod
    def from_range(cls, low: Any, high: Any) -> Self:
        """Returns the half-open interval from `low` to `high`. None is unbounded."""
        if low is not None and high is not None and low >= high:
            return cls()
        return cls(
            tuple(boundary for boundary in (low, high) if boundary is not None),
            is_unbounded_below=low is None,
        )

    @classmethod
    def from_points(cls, points: Iterable[Any]) -> Self:
        distinct = set(points)
        present = distinct - {None}
        boundaries = present ^ {get_successor(point) for point in present}
        return cls(tuple(sorted(boundaries)), includes_null=None in distinct)

    @classmethod
    def union(cls, sets: Sequence[Self]) -> Self:
        if len(sets) in (1, 2):
            return sets[0] if len(sets) == 1 else ~(~sets[0] & ~sets[1])
        depth_changes: Counter[Any] = Counter()
        for values in sets:
            for index, boundary in enumerate(values.boundaries):
                depth_changes[boundary] += 1 if index % 2 == values.is_unbounded_below else -1
        depth = sum(values.is_unbounded_below for values in sets)
        is_unbounded_below, boundaries = depth > 0, []
        for boundary in sorted(depth_changes):
            if (depth > 0) != (depth + depth_changes[boundary] > 0):
                boundaries.append(boundary)
            depth += depth_changes[boundary]
        return cls(
            tuple(boundaries),
            is_unbounded_below,
            any(values.includes_null for values in sets),
        )

    def __and__(self, other: Self) -> Self:
        """Bisects the larger set, so that accumulating n intervals takes n log n comparisons."""
        small, large = (
            (self, other) if len(self.boundaries) < len(other.boundaries) else (other, self)
        )
        boundaries = []
        for low, high in small.get_intervals():
            start = 0 if low is None else bisect_right(large.boundaries, low)
            end = len(large.boundaries) if high is None else bisect_left(large.boundaries, high)
            if low is not None and start % 2 != large.is_unbounded_below:
                boundaries.append(low)
            boundaries += large.boundaries[start:end]
            if high is not None and end % 2 != large.is_unbounded_below:
                boundaries.append(high)
        return type(self)(
            tuple(boundaries),
            self.is_unbounded_below and other.is_unbounded_below,
            self.includes_null and other.includes_null,
        )

    def __invert__(self) -> Self:
        return type(self)(self.boundaries, not self.is_unbounded_below, not self.includes_null)

    def __bool__(self) -> bool:
        return bool(self.boundaries) or self.is_unbounded_below or self.includes_null

    def __contains__(self, value: Any) -> bool:
        return (
            self.includes_null
            if value is None
            else bisect_right(self.boundaries, value) % 2 != self.is_unbounded_below
        )

    def get_intervals(self) -> list[tuple[Any, Any]]:
        boundaries = [None] * self.is_unbounded_below + list(self.boundaries)
        boundaries += [None] * (len(boundaries) % 2)
        return list(zip(boundaries[::2], boundaries[1::2], strict=True))

    def match_range(self, low: Any, high: Any, nulls: bool) -> MatchResult:
        """Returns how many values from `low` to `high` inclusive, and any nulls, are in the set."""
        if bisect_right(self.boundaries, low) != bisect_right(self.boundaries, high):
            return MatchResult.SOME
        inside = low in self
        if nulls and inside != self.includes_null:
            return MatchResult.SOME
        return MatchResult.ALL if inside else MatchResult.NONE


type Conjunction = Mapping[str, IntervalSet]
"""The rows whose value for each term is in that term's set.

A term is a field id, such as "3", or a transform of that field, such as "3:bucket[8]".
"""


@dataclass(frozen=True)
class RowSet:
    """The rows that are in any of the conjunctions."""

    conjunctions: tuple[Conjunction, ...] = ()

    @classmethod
    def from_conjunction(cls, conjunction: Conjunction) -> Self:
        return cls((conjunction,) if all(conjunction.values()) else ())

    @classmethod
    def union(cls, sets: Iterable[Self]) -> Self:
        conjunctions = [conjunction for rows in sets for conjunction in rows.conjunctions]
        if {} in conjunctions:
            return cls(({},))
        for term in sorted({term for conjunction in conjunctions for term in conjunction}):
            conjunctions = _merge_along_term(term, conjunctions)
        return cls(tuple(conjunctions))

    def __and__(self, other: Self) -> Self:
        intersections = (
            _intersect_conjunctions(left, right)
            for left in self.conjunctions
            for right in other.conjunctions
        )
        return type(self)(
            tuple(conjunction for conjunction in intersections if all(conjunction.values()))
        )

    def __sub__(self, other: Self) -> Self:
        conjunctions = self.conjunctions
        for subtrahend in other.conjunctions:
            conjunctions = tuple(
                difference
                for conjunction in conjunctions
                for difference in _subtract_conjunction(conjunction, subtrahend)
            )
        return type(self)(conjunctions)

    def __bool__(self) -> bool:
        return bool(self.conjunctions)

    def remove_bounds(self, kept_field_ids: Collection[str]) -> Self:
        """Returns a superset that has no value of any other field, and the same terms.

        An unbounded term still shows that a step selected rows of its own table by that column.
        """
        return self.union(
            self.from_conjunction(
                {
                    term: values if term.partition(":")[0] in kept_field_ids else ALL_VALUES
                    for term, values in conjunction.items()
                }
            )
            for conjunction in self.conjunctions
        )

    @property
    def terms(self) -> set[str]:
        return {term for conjunction in self.conjunctions for term in conjunction}

    def dumps(self) -> str:
        conjunctions = [
            {term: _encode_intervals(values) for term, values in conjunction.items()}
            for conjunction in self.conjunctions
        ]
        return json.dumps(conjunctions, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str) -> Self:
        conjunctions = json.loads(text)
        return cls(
            tuple(
                {term: _decode_intervals(items) for term, items in conjunction.items()}
                for conjunction in conjunctions
            )
        )


ALL_ROWS = RowSet(({},))
ALL_VALUES = ~IntervalSet()


def _intersect_conjunctions(left: Conjunction, other: Conjunction) -> Conjunction:
    return {**left, **other, **{term: left[term] & other[term] for term in left if term in other}}


def _subtract_conjunction(conjunction: Conjunction, subtrahend: Conjunction) -> list[Conjunction]:
    if not all(_intersect_conjunctions(conjunction, subtrahend).values()):
        return [conjunction]
    differences = []
    for term, values in subtrahend.items():
        differences.append(_intersect_conjunctions(conjunction, {term: ~values}))
        conjunction = _intersect_conjunctions(conjunction, {term: values})
    return [difference for difference in differences if all(difference.values())]


def _merge_along_term(term: str, conjunctions: list[Conjunction]) -> list[Conjunction]:
    """Merges the conjunctions that differ only in `term`, so that a grid of keys becomes one."""
    groups: defaultdict[tuple[tuple[str, IntervalSet], ...], list[IntervalSet]] = defaultdict(list)
    for conjunction in conjunctions:
        if term in conjunction:
            rest = tuple(
                (other, conjunction[other]) for other in sorted(conjunction) if other != term
            )
            groups[rest].append(conjunction[term])
    merged: list[Conjunction] = [
        {**dict(rest), term: IntervalSet.union(sets)} for rest, sets in groups.items()
    ]
    return merged + [conjunction for conjunction in conjunctions if term not in conjunction]


def _encode_intervals(values: IntervalSet) -> list[Any]:
    intervals = values.get_intervals()
    items = [
        low if low is not None and high == get_successor(low) else [low, high]
        for low, high in intervals
    ]
    return items + [None] * values.includes_null


def _decode_intervals(items: list[Any]) -> IntervalSet:
    intervals = [IntervalSet.from_range(*item) for item in items if isinstance(item, list)]
    return IntervalSet.union(
        [IntervalSet.from_points(item for item in items if not isinstance(item, list)), *intervals]
    )
