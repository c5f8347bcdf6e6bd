"""Traversals that follow rows instead of whole snapshots."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, islice

from orca_core.lineage.provenance import LakeProvenance, TableProvenance
from orca_core.model.lineage import Graph, Input, SnapshotRef
from orca_core.model.provenance import RecordedCommit, RecordedRead
from orca_core.model.read_filter import format_filter
from orca_core.model.row_set import ALL_ROWS, RowSet
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.state.provenance_store import ProvenanceStore

type Node = tuple[RecordedCommit, list[str]]
"""A commit and a subset of its keys, which is empty for a commit without keys."""


def traverse_upstream(store: ProvenanceStore, start: SnapshotRef, key: str, depth: int) -> Graph:
    lake = LakeProvenance(store)
    external_edges: set[tuple[SnapshotRef, SnapshotRef]] = set()

    def find_sources(commit: RecordedCommit, keys: list[str]) -> Iterator[Node]:
        for read in store.find_attempt_reads(commit.attempt_id):
            table, rows = lake.get_table(read.snapshot), read.get_input_rows(commit, keys)
            for source, source_rows in table.find_read_sources(read, rows):
                yield source, source.find_keys(source_rows)
            snapshot_id = read.snapshot.snapshot_id
            if rows and snapshot_id != EMPTY_SNAPSHOT_ID and not table.find_commit(snapshot_id):
                external_edges.add((read.ref, commit.ref))

    _, _, sources = _resolve_partition(lake, start, key)
    roots = [(commit, commit.find_keys(rows)) for commit, rows in sources]
    roots = [(commit, [key] if key in keys else keys) for commit, keys in roots]
    graph = _traverse_breadth_first(store, roots, find_sources, 0, depth)
    edges = {(source, target) for target, source in graph.edges}
    return Graph(graph.made, edges | external_edges, graph.cut)


def traverse_downstream(store: ProvenanceStore, start: SnapshotRef, key: str, depth: int) -> Graph:
    lake = LakeProvenance(store)

    def find_outputs(
        table: TableProvenance, rows: RowSet, source: RecordedCommit | None
    ) -> list[Node]:
        return [
            node
            for reader in table.find_readers(rows, source)
            for node in lake.find_outputs(*reader)
        ]

    def find_targets(commit: RecordedCommit, keys: list[str]) -> list[Node]:
        rows = commit.get_rows(keys) if commit.is_source else RowSet()
        return find_outputs(lake.get_table(commit.record.snapshot), rows, commit)

    table, key_rows, sources = _resolve_partition(lake, start, key)
    targets = {commit.ref: find_outputs(table, rows, commit) for commit, rows in sources}
    if not sources and (key_rows != ALL_ROWS or not table.find_commit(start.snapshot)):
        targets[start] = find_outputs(table, key_rows, None)
    roots = [node for nodes in targets.values() for node in nodes]
    graph = _traverse_breadth_first(store, roots, find_targets, 1, depth)
    root_edges = {
        (ref, commit.ref) for ref, nodes in targets.items() for commit, _ in nodes if depth
    }
    return Graph(graph.made, graph.edges | root_edges, graph.cut)


def find_attempt_inputs(
    store: ProvenanceStore, attempt_id: str, limit: int, keys: Iterable[str] = ("",)
) -> dict[str, list[Input]]:
    """Returns the inputs of each of the attempt's `keys`, where "" stands for all of them."""
    lake, reads = LakeProvenance(store), store.find_attempt_reads(attempt_id)
    groups = [tuple(group) for _, group in groupby(reads, key=lambda read: read.ref)]
    build_input = cache(partial(_build_input, lake, limit))
    return {
        key: [
            build_input(group, key if any(key in read.key_rows for read in group) else "")
            for group in groups
        ]
        for key in keys
    }


def _build_input(
    lake: LakeProvenance, limit: int, reads: Sequence[RecordedRead], key: str
) -> Input:
    widest = min(reads, key=lambda read: read.start_position)
    rows = RowSet.union(read.get_key_rows(key) for read in reads)
    table = lake.get_table(widest.snapshot)
    sources = list(islice(table.find_read_sources(widest, rows), limit + 1))
    key_lists = [read.keys for read in reads]
    keys = (
        None if None in key_lists else sorted({name for keys in key_lists for name in keys or ()})
    )
    if keys and key:
        source_keys = {name for commit, part in sources for name in commit.find_keys(part)}
        keys = sorted(source_keys.intersection(keys)) or ([key] if key in keys else None)
    filters = {read.encoded_filter for read in reads}
    where = " or ".join(sorted(map(format_filter, filters))) if all(filters) else ""
    commits = [
        commit.attempt.to_commit(commit.ref.snapshot, commit.keys, commit.is_expired)
        for commit, _ in sources[:limit]
    ]
    is_incremental = all(read.snapshot_range for read in reads)
    after = widest.snapshot_range.start_id if widest.snapshot_range and is_incremental else None
    return Input(widest.ref, keys, where, commits, len(sources) > limit, after)


def _resolve_partition(
    lake: LakeProvenance, start: SnapshotRef, key: str
) -> tuple[TableProvenance, RowSet, list[tuple[RecordedCommit, RowSet]]]:
    """Returns the table, the rows of `key`, and the commits that may have produced them."""
    if (snapshot := lake.store.find_snapshot(start)) is None:
        return TableProvenance(lake.store, start.dataset, ""), RowSet(), []
    table = lake.get_table(snapshot)
    key_rows = table.find_key_rows(key) if key else None
    sources = [
        (commit, rows)
        for commit, rows in table.find_source_commits(key_rows or ALL_ROWS, snapshot.position)
        # Keys distinguish the commits that row sets can't.
        if not key
        or key in commit.keys
        or not commit.keys
        or (key_rows and commit.rows != ALL_ROWS)
    ]
    return table, key_rows or ALL_ROWS, sources


def _traverse_breadth_first(
    store: ProvenanceStore,
    frontier: list[Node],
    find_adjacent: Callable[[RecordedCommit, list[str]], Iterable[Node]],
    level: int,
    depth: int,
) -> Graph:
    """Visits each key of each commit once. The edges point away from the start."""
    levels: dict[RecordedCommit, int] = {}
    visited_keys: defaultdict[RecordedCommit, set[str]] = defaultdict(set)
    edges = set()
    while True:
        unvisited: dict[RecordedCommit, set[str]] = {}
        for commit, keys in frontier:
            if (new_keys := set(keys) - visited_keys[commit]) or commit not in levels:
                unvisited.setdefault(commit, set()).update(new_keys)
        if not unvisited or level > depth:
            break
        frontier = []
        store.prefetch_reads(commit.attempt_id for commit in unvisited)
        for commit, new_keys in unvisited.items():
            levels.setdefault(commit, level)
            visited_keys[commit] |= new_keys
            adjacent = list(find_adjacent(commit, sorted(new_keys)))
            edges |= {(commit, other) for other, _ in adjacent}
            frontier += adjacent
        level += 1
    inputs = store.find_inputs(commit.attempt_id for commit in levels)
    nodes = [
        commit.attempt.to_made(
            commit.ref,
            levels[commit],
            inputs[commit.attempt_id],
            sorted(visited_keys[commit]),
            commit.is_expired,
        )
        for commit in sorted(levels, key=lambda commit: (levels[commit], commit.timestamp_ms))
    ]
    return Graph(
        nodes, {(left.ref, right.ref) for left, right in edges if right in levels}, bool(unvisited)
    )
