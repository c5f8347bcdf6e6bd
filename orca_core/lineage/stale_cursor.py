"""Staleness for a caller that polls: only the datasets that a change can affect are analysed."""

import base64
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from functools import cache, cached_property, partial
from typing import Self

from pyiceberg.catalog import Catalog
from pyiceberg.table import Table

from orca_core.iceberg import catalog_client
from orca_core.iceberg.compat.sql_tables import list_metadata_locations
from orca_core.lineage.staleness import Scope, StalenessResult, analyse_staleness, sort_partitions
from orca_core.lineage.table_loader import collect_table_error, load_dataset
from orca_core.model.identity import compute_digest
from orca_core.model.lineage import SnapshotRef, Stale
from orca_core.state import State, lineage_store, version_store

_CURSOR_VERSION = "1"
"""Increase it when the encoding or the rules of staleness change."""
_MAX_STORED_PARTITIONS = 5000
"""Dagster stores the cursor with each tick. Datasets with more are analysed again instead."""


@dataclass(frozen=True)
class _Cursor:
    global_version: str
    versions: dict[str, str] = field(default_factory=dict)
    """The version of each dataset at which `partitions` had all of its stale partitions."""
    invalid_sources: list[str] = field(default_factory=list)
    partitions: list[Stale] = field(default_factory=list)

    @cached_property
    def stale_datasets(self) -> set[str]:
        return {stale.dataset for stale in self.partitions}

    @classmethod
    def loads(cls, text: str | None, global_version: str) -> Self:
        """Returns an empty cursor if `text` is invalid, or is of another `global_version`."""
        with suppress(ValueError, TypeError, zlib.error):
            stored_version, versions, invalid_sources, rows = json.loads(
                zlib.decompress(base64.b64decode(text or ""))
            )
            if stored_version == global_version:
                partitions = [
                    Stale(dataset, key, snapshot_id, step, cause, SnapshotRef(*source), *others)
                    for dataset, key, snapshot_id, step, cause, source, *others in rows
                ]
                return cls(global_version, versions, invalid_sources, partitions)
        return cls(global_version)

    def dumps(self) -> str:
        omitted = {stale.dataset for stale in self.partitions[_MAX_STORED_PARTITIONS:]}
        versions = {name: value for name, value in self.versions.items() if name not in omitted}
        rows = [astuple(stale) for stale in self.partitions if stale.dataset not in omitted]
        text = json.dumps([self.global_version, versions, self.invalid_sources, rows])
        return base64.b64encode(zlib.compress(text.encode())).decode()


def poll_stale_partitions(
    state: State,
    catalog: Catalog,
    cursor: str | None,
    among: Callable[[str, str], bool],
    among_version: str,
) -> tuple[StalenessResult, str]:
    """Returns the result of analysing the whole lake, and the next call's `cursor`."""
    # Versions are read first, so that the next call detects a change made during this one.
    state_version = state.read(version_store.load_global_version)
    previous = _Cursor.loads(cursor, compute_digest(_CURSOR_VERSION, among_version, state_version))
    datasets = state.read(lineage_store.list_dataset_names)
    load_table = cache(partial(load_dataset, catalog))
    versions = _load_versions(state, catalog, datasets, load_table)
    changed = {
        name
        for name in datasets
        if name not in versions or versions[name] != previous.versions.get(name)
    }
    for scope in _iter_scopes(state, previous, changed, set(datasets)):
        result = analyse_staleness(state, catalog, among, scope, load_table)
        # Datasets that were and are up to date pass no change downstream.
        is_clean = not (result.partitions or result.errors or result.invalid_sources)
        if is_clean and previous.stale_datasets.isdisjoint(scope.outputs):
            break
    reused = set(datasets) - scope.outputs
    partitions = sort_partitions(
        [*result.partitions, *(stale for stale in previous.partitions if stale.dataset in reused)]
    )
    next_cursor = _Cursor(
        previous.global_version,
        {name: version for name, version in versions.items() if name not in result.errors},
        sorted(result.invalid_sources | (set(previous.invalid_sources) - scope.tables)),
        partitions,
    )
    return result._replace(partitions=partitions), next_cursor.dumps()


def _load_versions(
    state: State,
    catalog: Catalog,
    datasets: Sequence[str],
    load_table: Callable[[str], Table | None],
) -> dict[str, str]:
    """Omits the datasets whose table can't be loaded."""
    state_versions = state.read(version_store.load_dataset_versions)
    locations = catalog_client.call_with_retry(
        catalog, "list its tables", lambda: list_metadata_locations(catalog)
    )
    versions = {}
    for name in datasets:
        with collect_table_error(catalog, name, {}):
            table_version = locations.get(name) or _get_table_version(load_table(name))
            versions[name] = compute_digest(table_version, state_versions.get(name, ""))
    return versions


def _get_table_version(table: Table | None) -> str:
    """A REST catalog need not return a metadata location."""
    if table is None:
        return ""
    metadata = table.metadata
    identity = metadata.table_uuid, metadata.current_snapshot_id, metadata.last_updated_ms
    return f"{table.metadata_location}{identity}"


def _iter_scopes(
    state: State, previous: _Cursor, changed: set[str], datasets: set[str]
) -> Iterator[Scope]:
    """Yields the changed datasets with their consumers, and then with everything downstream."""
    if not changed or changed == datasets:
        yield Scope(changed, changed, changed)
        return

    @cache
    def find_consumers(dataset: str) -> set[str]:
        return state.read(lambda db: version_store.find_consumer_datasets(db, dataset))

    @cache
    def find_inputs(dataset: str) -> set[str]:
        return state.read(lambda db: version_store.find_input_datasets(db, dataset))

    def build_scope(affected: set[str]) -> Scope:
        # An unchanged input affects the result only if it is stale, or holds invalid snapshots.
        outputs = _compute_closure(
            affected, lambda name: find_inputs(name) & previous.stale_datasets
        )
        inputs = outputs.union(*map(find_inputs, outputs))
        return Scope(outputs, inputs, inputs.union(previous.invalid_sources))

    affected = None
    if changed <= previous.versions.keys() and not previous.invalid_sources:
        affected = changed.union(*map(find_consumers, changed))
        yield build_scope(affected)
    if (downstream := _compute_closure(changed, find_consumers)) != affected:
        yield build_scope(downstream)


def _compute_closure(start: Iterable[str], find_adjacent: Callable[[str], set[str]]) -> set[str]:
    visited = set(start)
    stack = list(visited)
    while stack:
        adjacent = find_adjacent(stack.pop()) - visited
        visited |= adjacent
        stack += adjacent
    return visited
