"""Asset selections that the UI can display."""

from collections.abc import Set
from typing import Any, override

import dagster as dg


class SelectionWithNeighbors(dg.AssetSelection):
    """`child` and the other outputs of its multi-assets.

    The UI lists the keys of a user-defined selection, but prints the `repr` of Dagster's own
    `required_multi_asset_neighbors()`.
    """

    def __init__(self, child: dg.AssetSelection) -> None:
        self.child = child

    @override
    def resolve_inner(self, asset_graph: Any, allow_missing: bool) -> Set[dg.AssetKey]:
        return self.child.required_multi_asset_neighbors().resolve(asset_graph, allow_missing)
