"""The partitions whose inputs have changed since they were produced."""

import gc
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain, takewhile
from operator import attrgetter
from typing import NamedTuple

from pyiceberg.catalog import Catalog
from pyiceberg.table import Table

from orca_core.lineage.dependency_index import DependencyIndex, TableOutline
from orca_core.lineage.external_changes import MainBranch, UnrecordedCommit
from orca_core.lineage.provenance import LakeProvenance, RecordedAncestry, TableProvenance
from orca_core.lineage.table_loader import collect_table_error, load_dataset
from orca_core.lineage.topology import compute_levels
from orca_core.model import visibility
from orca_core.model.lineage import Cause, SnapshotRef, Stale
from orca_core.model.operation_type import OperationType
from orca_core.model.provenance import (
    MAX_POSITION,
    MIN_POSITION,
    CommitOutline,
    RecordedCommit,
    RecordedRead,
    SkippedWrite,
)
from orca_core.model.range_index import RowSetIndex
from orca_core.model.row_set import ALL_ROWS, RowSet
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.state import State, lineage_store
from orca_core.state.provenance_store import ProvenanceStore, read_provenance

type Causes = dict[_Output, tuple[Cause, SnapshotRef]]


@dataclass(frozen=True, eq=False)
class _Output:
    """Keys of a table that one step produced together, from the same input rows."""

    commit: RecordedCommit
    """For a skipped write, the commit for which it was skipped."""
    step: str
    keys: list[str]
    rows: RowSet
    inputs: list[tuple[RecordedRead, RowSet]] = field(default_factory=list)


class _Dependency(NamedTuple):
    output: _Output
    read: RecordedRead
    rows: RowSet


class _Change(NamedTuple):
    """It affects the reads that are pinned at `min_pin` or later, and before `max_pin`."""

    commit: RecordedCommit
    rows: RowSet
    min_pin: int = MIN_POSITION
    max_pin: int = MAX_POSITION


class Scope(NamedTuple):
    """The datasets that an analysis covers. Each set contains the one before."""

    outputs: set[str]
    """Those whose stale partitions are listed. Their other inputs must have none."""
    inputs: set[str]
    """Those whose changes are checked."""
    tables: set[str]
    """Those whose undone and rolled-back snapshots are traced."""


class StalenessResult(NamedTuple):
    partitions: list[Stale]
    errors: dict[str, str]
    """The error message of each table that could not be checked."""
    invalid_sources: set[str]
    """The datasets that have undone or rolled-back snapshots."""

    def report_errors(self, on_error: Callable[[str, str], None]) -> None:
        for dataset, message in sorted(self.errors.items()):
            on_error(dataset, message)


def find_stale_partitions(
    state: State, catalog: Catalog, among: Callable[[str, str], bool]
) -> StalenessResult:
    datasets = set(state.read(lineage_store.list_dataset_names))
    scope = Scope(datasets, datasets, datasets)
    return analyse_staleness(state, catalog, among, scope, partial(load_dataset, catalog))


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The outlines are many live tuples, and rescanning them takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_pause_garbage_collection()
def analyse_staleness(
    state: State,
    catalog: Catalog,
    among: Callable[[str, str], bool],
    scope: Scope,
    load_table: Callable[[str], Table | None],
) -> StalenessResult:
    def is_included(dataset: str, step: str) -> bool:
        return dataset in scope.outputs and among(dataset, step)

    branches, errors = {}, dict[str, str]()
    # Tables and manifests are loaded outside the transaction, so that it stays short.
    for dataset in sorted(scope.tables):
        with collect_table_error(catalog, dataset, errors):
            if table := load_table(dataset):
                branches[dataset] = MainBranch(table, dataset)
    analysis = read_provenance(
        state, lambda store: _StalenessAnalysis(store, branches, scope.inputs, is_included)
    )
    causes = analysis.skipped_outputs
    for dataset in sorted((analysis.dependencies.keys() & scope.inputs) - errors.keys()):
        with collect_table_error(catalog, dataset, errors):
            causes = analysis.find_direct_causes(dataset) | causes
    # A skipped write takes precedence over the older commit that holds its partition.
    causes = analysis.skipped_outputs | causes
    if causes or analysis.invalid_outputs:
        analysis.load_downstream_outputs(state, [*causes, *analysis.invalid_outputs])
    invalid_sources = {ref.dataset for ref in analysis.invalid_snapshots}
    return StalenessResult(_list_stale_partitions(analysis, causes), errors, invalid_sources)


def sort_partitions(partitions: Iterable[Stale]) -> list[Stale]:
    return sorted(partitions, key=attrgetter("wave", "dataset", "partition", "step"))


def _list_stale_partitions(analysis: _StalenessAnalysis, causes: Causes) -> list[Stale]:
    stale_inputs = _propagate_causes(causes, analysis.dependencies)
    # An ordinary run still brings these outputs the changes of their inputs.
    runnable = set(causes)
    if analysis.invalid_outputs:
        causes |= analysis.invalid_outputs
        stale_inputs = _propagate_causes(causes, analysis.dependencies) | stale_inputs
    waves = compute_levels(stale_inputs, lambda output: output.commit.timestamp_ms)
    partitions: dict[tuple[str, str, str], Stale] = {}
    for output, (cause, source) in causes.items():
        dataset, snapshot_id = output.commit.ref.dataset, output.commit.ref.snapshot
        for key in output.keys or [""]:
            stale = Stale(
                dataset,
                key,
                EMPTY_SNAPSHOT_ID if cause == "skipped" else snapshot_id,
                output.step,
                cause,
                source,
                waves[output],
                output not in runnable,
            )
            partitions.setdefault((dataset, key, output.step), stale)
    return sort_partitions(partitions.values())


class _StalenessAnalysis:
    """Loads the outputs that may be stale. `find_direct_causes` needs no connection."""

    def __init__(
        self,
        store: ProvenanceStore,
        branches: Mapping[str, MainBranch],
        inputs: Collection[str],
        among: Callable[[str, str], bool],
    ) -> None:
        self._store, self._branches, self._among = store, branches, cache(among)
        self._tables = {
            dataset: TableProvenance(store, dataset, branch.table_uuid, branch.is_rolled_back)
            for dataset, branch in branches.items()
        }
        self._index = DependencyIndex(
            {dataset: self._load_outline(dataset) for dataset in sorted(inputs)}
        )
        self._loaded_ids: defaultdict[str, set[int]] = defaultdict(set)
        self.dependencies: defaultdict[str, list[_Dependency]] = defaultdict(list)
        self.skipped_outputs: Causes = {
            output: ("skipped", output.commit.ref)
            for dataset, table in self._tables.items()
            for output in self._find_skipped_outputs(table)
            if among(dataset, output.step)
        }
        self._add_dependencies(self.skipped_outputs)
        self._load_outputs(chain.from_iterable(map(self._find_candidates, self._index.tables)))
        self._changes = {
            dataset: _TableChanges(store, table, branches[dataset], self._index, dependencies)
            for dataset, dependencies in self.dependencies.items()
            if dataset in inputs and (table := self._tables.get(dataset))
        }
        self.invalid_snapshots = [
            ref for table in self._tables.values() for ref in self._find_invalid_snapshots(table)
        ]
        self.invalid_outputs = self._find_invalid_outputs()
        """The appended or upserted rows that were derived from undone or rolled-back rows."""

    def load_downstream_outputs(self, state: State, sources: Iterable[_Output]) -> None:
        rows = {(output.commit.ref.dataset, output.rows.dumps()) for output in sources}
        outputs = list(self._index.find_downstream_outputs(rows))
        self._store.resume_query(state, lambda: self._load_outputs(outputs))

    def find_direct_causes(self, dataset: str) -> Causes:
        """Returns the outputs whose rows of the input `dataset` have changed."""
        if changes := self._changes.get(dataset):
            return changes.find_causes()
        return {
            output: ("dropped", read.ref)
            for output, read, _ in self.dependencies[dataset]
            if read.snapshot.snapshot_id != EMPTY_SNAPSHOT_ID
        }

    def _load_outline(self, dataset: str) -> TableOutline:
        if (table := self._tables.get(dataset)) is None:
            reads = self._store.list_read_outlines(dataset, "", [])
            return TableOutline([], reads, lambda position: False)
        commits = self._store.list_commit_outlines(table.table_uuid)
        reads = self._store.list_read_outlines(dataset, table.table_uuid, commits)
        return TableOutline(commits, reads, table.is_ancestor)

    def _find_candidates(self, dataset: str) -> Iterator[tuple[str, CommitOutline]]:
        """Yields the outputs whose rows of the input `dataset` may have changed."""
        if (branch := self._branches.get(dataset)) is None:
            return self._index.find_outdated_outputs(dataset, "", MAX_POSITION)
        position = branch.find_last_unrecorded_position(self._index.tables[dataset].commits)
        return self._index.find_outdated_outputs(dataset, branch.table_uuid, position)

    def _load_outputs(self, commits: Iterable[tuple[str, CommitOutline]]) -> None:
        snapshot_ids = defaultdict(set)
        for dataset, commit in commits:
            is_loaded = commit.snapshot_id in self._loaded_ids[dataset]
            if not is_loaded and self._among(dataset, commit.step):
                snapshot_ids[dataset].add(commit.snapshot_id)
        for dataset, ids in sorted(snapshot_ids.items()):
            sources = self._find_sources(dataset, ids)
            self._store.prefetch_reads(commit.attempt_id for commit, _ in sources)
            self._add_dependencies(list(self._find_current_outputs(sources, ids)))
            self._loaded_ids[dataset] |= ids

    def _add_dependencies(self, outputs: Iterable[_Output]) -> None:
        for output in outputs:
            for read, rows in output.inputs:
                self.dependencies[read.snapshot.dataset].append(_Dependency(output, read, rows))

    def _find_sources(
        self, dataset: str, snapshot_ids: Collection[int]
    ) -> list[tuple[RecordedCommit, RowSet]]:
        """Returns the current rows of these commits and of their successors, newest first."""
        table = self._tables[dataset]
        successor_ids = self._index.find_successors(dataset, snapshot_ids)
        commits = self._store.find_commits(table.table_uuid, successor_ids)
        return list(
            table.select_source_commits(commits, ALL_ROWS, MAX_POSITION, include_empty=True)
        )

    def _find_current_outputs(
        self, sources: Iterable[tuple[RecordedCommit, RowSet]], snapshot_ids: Collection[int]
    ) -> Iterator[_Output]:
        """A step's last commit to a partition represents all of them: appends are never redone."""
        visited: set[tuple[str, str]] = set()
        for commit, rows in sources:
            step = commit.attempt.step
            keys = [
                key
                for key in (commit.find_keys(rows) if commit.keys else [""])
                if (step, key) not in visited
            ]
            visited.update((step, key) for key in keys)
            if not keys or commit.ref.snapshot not in snapshot_ids:
                continue
            reads = self._store.find_attempt_reads(commit.attempt_id)
            is_paired = any(read.is_paired_with(commit) for read in reads)
            for group in [[key] for key in keys] if is_paired else [keys if commit.keys else []]:
                inputs = [
                    (read, input_rows)
                    for read in reads
                    if (input_rows := read.get_input_rows(commit, group))
                ]
                yield _Output(commit, step, group, commit.get_rows(group) & rows, inputs)

    def _find_skipped_outputs(self, table: TableProvenance) -> Iterator[_Output]:
        writes = self._store.find_skipped_writes(table.table_uuid)
        winner_ids = defaultdict(set)
        for write in writes:
            winner_ids[write.attempt_id].add(write.winning_snapshot_id)
        for write in writes:
            winner = table.find_commit(write.winning_snapshot_id)
            if winner and _is_write_missing(table, write, winner, winner_ids[write.attempt_id]):
                keys = [write.key] if write.key else []
                inputs = [
                    (read, read.get_key_rows(write.key))
                    for read in self._store.find_attempt_reads(write.attempt_id)
                    if read.snapshot.dataset != table.dataset
                ]
                yield _Output(winner, write.step, keys, winner.get_rows(keys), inputs)

    def _find_invalid_outputs(self) -> Causes:
        operation_types = {
            commit.operation_type
            for table in self._index.tables.values()
            for commit in table.commits
        }
        is_incremental = any(OperationType(name).is_incremental for name in operation_types)
        origins = self._trace_invalid_rows() if is_incremental else {}
        snapshot_ids = defaultdict(set)
        for commit, _ in origins:
            dataset = commit.ref.dataset
            is_affected = commit.is_incremental and commit.changes_rows
            if (
                is_affected
                and dataset in self._tables
                and self._among(dataset, commit.attempt.step)
            ):
                snapshot_ids[dataset].add(commit.ref.snapshot)
        sources = [
            (commit, rows)
            for dataset, ids in sorted(snapshot_ids.items())
            for commit, rows in self._find_sources(dataset, ids)
            if commit.ref.snapshot in ids
        ]
        outputs: Causes = {}
        for commit, rows in sources:
            for key in commit.find_keys(rows) or [""]:
                if origin := origins.get((commit, key)):
                    keys = [key] if key else []
                    output = _Output(
                        commit, commit.attempt.step, keys, commit.get_rows(keys) & rows
                    )
                    outputs[output] = "needs full refresh", origin
        return outputs

    def _trace_invalid_rows(self) -> dict[tuple[RecordedCommit, str], SnapshotRef]:
        """Maps each (commit, key) downstream of an undone or rolled-back snapshot to that."""
        lake = LakeProvenance(self._store)
        origins: dict[tuple[RecordedCommit, str], SnapshotRef] = {}
        queue: deque[tuple[SnapshotRef, RecordedCommit | None, list[str]]] = deque(
            (ref, self._tables[ref.dataset].find_commit(ref.snapshot), [])
            for ref in self.invalid_snapshots
        )
        while queue:
            origin, source, source_keys = queue.popleft()
            readers: Iterable[tuple[RecordedRead, RowSet]] = ()
            if source is None:
                readers = [(read, read.rows) for read in self._store.find_snapshot_reads(origin)]
            elif source.is_source:
                readers = lake.get_table(source.record.snapshot).find_readers(
                    source.get_rows(source_keys), source
                )
            for read, rows in readers:
                # The next incremental read either delivers the deletes, or fails.
                if read.snapshot_range:
                    continue
                for output, keys in lake.find_outputs(read, rows):
                    new_keys = [key for key in keys or [""] if (output, key) not in origins]
                    if new_keys and (source is None or read.is_dependency(source, output)):
                        origins.update({(output, key): origin for key in new_keys})
                        queue.append((origin, output, new_keys))
        return origins

    def _find_invalid_snapshots(self, table: TableProvenance) -> list[SnapshotRef]:
        since_ms = 0 if table.rollbacks else self._branches[table.dataset].oldest_timestamp_ms
        positions = self._store.find_snapshot_positions(table.dataset, table.table_uuid, since_ms)
        rolled_back_ids = [
            snapshot_id
            for snapshot_id, position in positions.items()
            if not table.is_ancestor(position)
        ]
        undone_ids = [
            snapshot_id
            for undo in self._store.find_undos(table.table_uuid)
            if table.is_in_effect(undo)
            for snapshot_id in undo.record.summary.undoes
        ]
        return [
            SnapshotRef(table.dataset, snapshot_id)
            for snapshot_id in (*rolled_back_ids, *undone_ids)
        ]


def _is_write_missing(
    table: TableProvenance, write: SkippedWrite, winner: RecordedCommit, winner_ids: set[int]
) -> bool:
    """Returns whether `winner` is no longer in effect, and no commit has made up for `write`."""
    if table.is_in_effect(winner):
        return False
    invalidators = visibility.find_effective_invalidators(winner.record, RecordedAncestry(table))
    invalidated_at = max(
        (record.snapshot.position for record in invalidators), default=winner.position
    )
    rows = winner.get_rows([write.key])
    for commit in table.iter_commits(rows):
        if commit.attempt_id == write.attempt_id or not table.is_in_effect(commit):
            continue
        is_same_partition = commit.attempt.step == write.step and write.key in (commit.keys or [""])
        if commit.operation_type.replaces_scope:
            is_later = commit.position > winner.position or commit.ref.snapshot in winner_ids
            if is_later and (is_same_partition or not rows - commit.rows):
                return False
        elif is_same_partition and commit.position >= invalidated_at:
            return False
    return True


class _TableChanges:
    """The changes to a table since the reads of `dependencies`."""

    def __init__(
        self,
        store: ProvenanceStore,
        table: TableProvenance,
        branch: MainBranch,
        index: DependencyIndex,
        dependencies: Sequence[_Dependency],
    ) -> None:
        self._table, self._branch = table, branch
        since_by_rows: dict[str, int] = {}
        for _, read, _ in sorted(dependencies, key=lambda dependency: dependency.read.position):
            since_by_rows.setdefault(read.encoded_rows, read.position + 1)
        self._since = min(since_by_rows.values()) - 1
        outlines = index.tables[table.dataset].commits
        snapshot_ids = index.find_overlapping_commits(table.dataset, since_by_rows)
        snapshot_ids.update(filter(None, (outline.invalidated_by for outline in outlines)))
        self._history = branch.load_recorded_history(store, outlines, self._since)
        changes = RowSetIndex(
            (change, change.rows)
            for commit in store.find_commits(table.table_uuid, snapshot_ids)
            if commit.position > self._since
            for change in self._iter_changes(commit)
        )
        self._find_changes = cache(lambda rows: changes.find_overlapping(RowSet.loads(rows)))
        self._dependencies = [
            (dependency, table.is_ancestor(dependency.read.position)) for dependency in dependencies
        ]

    def find_causes(self) -> Causes:
        causes: Causes = {}
        for dependency, is_ancestor in self._dependencies:
            if dependency.output not in causes and (
                cause := self._find_cause(dependency, is_ancestor)
            ):
                causes[dependency.output] = cause
        return causes

    def _find_cause(
        self, dependency: _Dependency, is_ancestor: bool
    ) -> tuple[Cause, SnapshotRef] | None:
        """Returns the cause and the snapshot of the newest change to the dependency's rows."""
        output, read, rows = dependency
        if read.snapshot.table_uuid not in ("", self._branch.table_uuid):
            return "dropped", read.ref
        if not is_ancestor:
            return "rolled back", read.ref
        pin = read.position
        changes = takewhile(
            lambda change: change.commit.position > pin, self._find_changes(rows.dumps())
        )
        commits = (change.commit for change in changes if change.min_pin <= pin < change.max_pin)
        commit = next(
            (commit for commit in commits if read.is_dependency(commit, output.commit)), None
        )
        since = commit.position if commit else pin
        if external := self._branch.find_overlapping_commit(self._unrecorded_commits, rows, since):
            return "foreign", SnapshotRef(self._table.dataset, external.snapshot_id)
        if commit is None:
            return None
        return "undone" if commit.operation_type is OperationType.UNDO else "changed", commit.ref

    @cached_property
    def _unrecorded_commits(self) -> list[UnrecordedCommit]:
        return self._branch.find_unrecorded_commits(self._history)

    def _iter_changes(self, commit: RecordedCommit) -> Iterator[_Change]:
        table = self._table
        if not table.is_in_effect(commit) or commit.record.summary.is_unchanged:
            return
        is_retracted_append = commit.operation_type is OperationType.APPEND and table.is_retracted(
            commit
        )
        if commit.changes_rows and not is_retracted_append:
            yield _Change(commit, commit.rows, max_pin=self._get_first_position(commit))
        if commit.adopted_snapshot_id is not None:
            return
        for snapshot_id in commit.record.summary.invalidates:
            prior = table.find_commit(snapshot_id)
            if prior is None:
                yield _Change(commit, commit.rows)
            elif prior.changes_rows or (
                prior.record.summary.invalidates and not prior.record.summary.is_unchanged
            ):
                # Removing rows changes nothing for a read that predates them.
                yield _Change(commit, prior.rows, min_pin=self._get_first_position(prior))

    def _get_first_position(self, commit: RecordedCommit) -> int:
        """Returns the position at which the commit's rows entered the table."""
        while commit.adopted_snapshot_id is not None and (
            prior := self._table.find_commit(commit.adopted_snapshot_id)
        ):
            commit = prior
        return commit.position


def _propagate_causes(
    causes: Causes, dependencies: Mapping[str, list[_Dependency]]
) -> dict[_Output, set[_Output]]:
    """Adds every downstream output to `causes`, and returns each stale output's stale inputs."""
    get_index = cache(
        lambda dataset: RowSetIndex(
            (dependency, dependency.rows) for dependency in dependencies.get(dataset, ())
        )
    )
    stale_inputs: dict[_Output, set[_Output]] = {output: set() for output in causes}
    queue = deque(causes)
    while queue:
        source = queue.popleft()
        for output, read, _ in get_index(source.commit.ref.dataset).find_overlapping(source.rows):
            if read.is_dependency(source.commit, output.commit):
                if output not in causes:
                    causes[output] = "upstream", source.commit.ref
                    queue.append(output)
                stale_inputs.setdefault(output, set()).add(source)
    return stale_inputs
