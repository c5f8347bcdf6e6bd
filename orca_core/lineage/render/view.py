"""A snapshot's lineage in both directions, with similar snapshots grouped for display."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from orca_core.lineage.queries import DEPTH, find_consumed_ranges, graph
from orca_core.model.lineage import ConsumedRange, Graph, Made, SnapshotRef
from orca_core.model.partitions import format_partition_keys
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.state import State

_MAX_UNGROUPED_COUNT = 3
"""A step's snapshots of one dataset are shown as one group if there are more."""


def escape_unprintable(text: str) -> str:
    """Escapes control characters and line breaks in `text`."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@dataclass(frozen=True, eq=False)
class NodeGroup:
    """Snapshots of one dataset that one step made, or that no attempt did."""

    refs: list[SnapshotRef]
    made: list[Made]
    ranges: Sequence[ConsumedRange] = ()
    """Oldest first."""

    @property
    def dataset(self) -> str:
        return escape_unprintable(self.refs[0].dataset)

    @property
    def snapshots(self) -> str:
        count, expired = len(self.refs), sum(made.expired for made in self.made)
        if count == 1:
            return f"{self.refs[0].snapshot}{' (expired)' * expired}"
        return f"{count} snapshots" + (f" ({expired} expired)" if expired else "")

    @property
    def lines(self) -> list[str]:
        """The lines of the node's label."""
        return list(filter(None, [self.dataset, self.snapshots, self.partitions, self.producer]))

    @property
    def range_lines(self) -> list[str]:
        """A line for each incremental input, with the span of the group's ranges."""
        starts = {consumed.after.dataset: consumed.after for consumed in reversed(self.ranges)}
        lines = []
        for dataset, end in {item.until.dataset: item.until for item in self.ranges}.items():
            start_id = starts[dataset].snapshot
            start = "" if start_id == EMPTY_SNAPSHOT_ID else f" after {start_id}"
            lines.append(escape_unprintable(f"consumed {dataset}{start} up to {end.snapshot}"))
        return lines

    @property
    def partitions(self) -> str:
        keys = sorted({key for made in self.made for key in made.keys})
        return escape_unprintable(format_partition_keys(keys)) if keys else ""

    @property
    def ended(self) -> str:
        return min((made.ended for made in self.made), default="")

    @property
    def producer(self) -> str:
        if not self.made:
            return "source"
        runs = sorted({made.run for made in self.made})
        run_label = f"run {runs[0]}" if len(runs) == 1 else f"{len(runs)} runs"
        return escape_unprintable(f"step {self.made[0].step}, {run_label}")


@dataclass(frozen=True)
class GroupedGraph:
    groups: dict[SnapshotRef, NodeGroup]
    edges: list[tuple[NodeGroup, NodeGroup]]

    @classmethod
    def from_graphs(
        cls,
        graphs: Iterable[Graph],
        root: SnapshotRef | None,
        should_group: bool,
        ranges: Sequence[ConsumedRange],
    ) -> GroupedGraph:
        """`root` is in a group of its own."""
        made: dict[SnapshotRef, Made] = {}
        edges: set[tuple[SnapshotRef, SnapshotRef]] = set()
        for subgraph in graphs:
            made |= {node.at: node for node in subgraph.made if node.at not in made}
            edges |= subgraph.edges
        others = sorted({ref for edge in edges for ref in edge} - made.keys())
        refs_by_step = defaultdict(list)
        for ref in dict.fromkeys([*made, *others, *filter(None, [root])]):
            refs_by_step[ref.dataset, made[ref].step if ref in made else None, ref == root].append(
                ref
            )
        range_indexes = defaultdict(list)
        for index, consumed in enumerate(ranges):
            range_indexes[consumed.output].append(index)
        groups: dict[SnapshotRef, NodeGroup] = {}
        for refs in refs_by_step.values():
            for members in (
                [refs]
                if should_group and len(refs) > _MAX_UNGROUPED_COUNT
                else [[ref] for ref in refs]
            ):
                indexes = sorted(index for ref in members for index in range_indexes[ref])
                group = NodeGroup(
                    members,
                    [made[ref] for ref in members if ref in made],
                    [ranges[index] for index in indexes],
                )
                groups |= dict.fromkeys(members, group)
        order = {ref: number for number, ref in enumerate(groups)}
        ordered = sorted(edges, key=lambda edge: (order[edge[1]], order[edge[0]]))
        return cls(
            groups, list(dict.fromkeys((groups[ref], groups[target]) for ref, target in ordered))
        )

    @property
    def nodes(self) -> list[NodeGroup]:
        return list(dict.fromkeys(self.groups.values()))


@dataclass(frozen=True)
class LineageView:
    """What a snapshot, or one partition of it, was made from and what was made from it."""

    start: SnapshotRef
    partition: str | None
    depth: int
    back: Graph
    forward: Graph
    should_group: bool = True
    ranges: Sequence[ConsumedRange] = ()

    @classmethod
    def from_snapshot(
        cls,
        state: State,
        start: SnapshotRef,
        depth: int = DEPTH,
        partition: str | None = None,
        should_group: bool = True,
    ) -> LineageView:
        back = graph(state, start, depth, partition=partition)
        forward = graph(state, start, depth, partition=partition, forward=True)
        ranges = find_consumed_ranges(state, {made.at for made in (*back.made, *forward.made)})
        return cls(start, partition, depth, back, forward, should_group, ranges)

    @property
    def title(self) -> str:
        return escape_unprintable(
            f"{self.start}{f', partition {self.partition}' if self.partition else ''}"
        )

    @property
    def roots(self) -> list[SnapshotRef]:
        """The snapshot or, for a partition, the commits that made its rows."""
        return [made.at for made in self.back.made if made.depth == 0] or [self.start]

    @property
    def truncation_note(self) -> str:
        cut = self.back.cut or self.forward.cut
        return f"Cut at depth {self.depth}. A greater depth shows more." if cut else ""

    def is_root(self, group: NodeGroup) -> bool:
        return not self._roots.isdisjoint(group.refs)

    @cached_property
    def _roots(self) -> set[SnapshotRef]:
        return set(self.roots)

    @cached_property
    def combined_graph(self) -> GroupedGraph:
        return self.group_nodes(self.back, self.forward)

    def group_nodes(self, *graphs: Graph) -> GroupedGraph:
        roots = self.roots
        return GroupedGraph.from_graphs(
            graphs, roots[0] if len(roots) == 1 else None, self.should_group, self.ranges
        )
