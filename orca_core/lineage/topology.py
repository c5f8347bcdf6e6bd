"""Topological levels of a graph that may have cycles."""

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any


def compute_levels[T](inputs: dict[T, set[T]], get_timestamp: Callable[[T], Any]) -> dict[T, int]:
    """Returns 0 for a node without inputs, and otherwise its inputs' maximum level plus 1.

    A cycle is broken at its oldest node, by removing an edge from `inputs`.
    """
    while True:
        try:
            order = list(TopologicalSorter(inputs).static_order())
            break
        except CycleError as error:
            source, target = min(pairwise(error.args[1]), key=lambda edge: get_timestamp(edge[1]))
            inputs[target].remove(source)
    levels: dict[T, int] = {}
    for node in order:
        levels[node] = max((levels[source] + 1 for source in inputs[node]), default=0)
    return levels
