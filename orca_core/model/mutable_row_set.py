"""A row set for many small updates, each of which would take a `RowSet` linear time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orca_core.model.row_set import ALL_VALUES, Conjunction, IntervalSet, RowSet

_NULL_VALUE = IntervalSet(includes_null=True)

type _Tree = _Node | bool
"""A decision tree, whose leaves say whether a row is in the set."""


@dataclass(slots=True)
class _Node:
    term: str
    boundaries: list[Any]
    children: list[_Tree]
    """One for each interval between `boundaries`, from the unbounded one below them."""
    null_child: _Tree

    def split_at(self, boundary: Any) -> int:
        """Returns the index of the child that begins at `boundary`."""
        index = bisect_left(self.boundaries, boundary)
        if self.boundaries[index : index + 1] != [boundary]:
            self.boundaries.insert(index, boundary)
            self.children.insert(index, _copy_tree(self.children[index]))
        return index + 1

    def merge_equal_leaves(self, start: int, end: int) -> None:
        for index in reversed(range(max(start - 1, 0), min(end, len(self.boundaries)))):
            if self.children[index] is self.children[index + 1]:
                del self.children[index], self.boundaries[index]


class MutableRowSet:
    def __init__(self) -> None:
        self._root: _Tree = False

    def __bool__(self) -> bool:
        return self._root is not False

    def __and__(self, rows: RowSet) -> RowSet:
        parts = [part for item in rows.conjunctions for part in _intersect_tree(self._root, item)]
        return RowSet.union([RowSet(tuple(parts))]) if len(parts) > 1 else RowSet(tuple(parts))

    def add_rows(self, rows: RowSet) -> None:
        for conjunction in rows.conjunctions:
            self._root = _assign_leaves(self._root, conjunction, True)

    def remove_rows(self, rows: RowSet) -> None:
        for conjunction in rows.conjunctions:
            self._root = _assign_leaves(self._root, conjunction, False)


def _copy_tree(tree: _Tree) -> _Tree:
    if isinstance(tree, bool):
        return tree
    children = list(map(_copy_tree, tree.children))
    return _Node(tree.term, tree.boundaries.copy(), children, _copy_tree(tree.null_child))


def _assign_leaves(tree: _Tree, conjunction: Conjunction, is_member: bool) -> _Tree:
    """Updates `tree` in place, and returns its new root."""
    if not conjunction or tree is is_member:
        return is_member
    node = _Node(min(conjunction), [], [tree], tree) if isinstance(tree, bool) else tree
    others = dict(conjunction)
    values = others.pop(node.term, ALL_VALUES)
    if values.includes_null:
        node.null_child = _assign_leaves(node.null_child, others, is_member)
    for low, high in values.get_intervals():
        start = 0 if low is None else node.split_at(low)
        end = len(node.children) if high is None else node.split_at(high)
        for index in range(start, end):
            node.children[index] = _assign_leaves(node.children[index], others, is_member)
        node.merge_equal_leaves(start, end)
    return node.null_child if not node.boundaries and node.children[0] is node.null_child else node


def _intersect_tree(tree: _Tree, conjunction: Conjunction) -> Iterator[Conjunction]:
    if isinstance(tree, bool):
        if tree:
            yield conjunction
        return
    values, boundaries = conjunction.get(tree.term, ALL_VALUES), tree.boundaries
    if values.includes_null:
        yield from _intersect_tree(tree.null_child, {**conjunction, tree.term: _NULL_VALUE})
    for low, high in values.get_intervals():
        start = 0 if low is None else bisect_right(boundaries, low)
        end = len(boundaries) if high is None else bisect_left(boundaries, high)
        limits = [low, *boundaries[start:end], high]
        for offset, child in enumerate(tree.children[start : end + 1]):
            if child is not False:
                interval = IntervalSet.from_range(limits[offset], limits[offset + 1])
                yield from _intersect_tree(child, {**conjunction, tree.term: interval})
