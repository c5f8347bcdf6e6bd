"""Deletes old runs' logs, and the state of those that no remaining row derives from."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path

from orca_core.lineage.provenance import LakeProvenance, TableProvenance
from orca_core.logs import attempt_log
from orca_core.maintenance.options import MaintenanceOptions
from orca_core.model.operation_type import OperationType
from orca_core.model.provenance import MAX_POSITION, RecordedCommit
from orca_core.model.row_set import ALL_ROWS
from orca_core.run import LakeResources
from orca_core.state import Connection, prune_store
from orca_core.state.provenance_store import ProvenanceStore

_RUN_BATCH_SIZE = 200
"""Running steps wait for the database while a transaction lasts."""


def prune_history(resources: LakeResources, options: MaintenanceOptions) -> int:
    """Returns the number of runs whose state was deleted or, in a dry run, would be."""
    state, age = resources.state, options.keep_history
    old_runs = state.read(
        lambda db: prune_store.find_old_runs(db, age, options.hold_failed, options.unfinished)
    )
    if not old_runs:
        return 0
    groups = state.read(lambda db: _RunGraph(db).find_unreachable_groups(old_runs))
    if options.dry_run:
        return sum(map(len, groups))
    for run, pipeline in old_runs.items() if resources.logs else ():
        run_directory = Path(attempt_log(pipeline, run, "step", "", 1, resources.logs)).parents[2]
        shutil.rmtree(run_directory, ignore_errors=True)
    pruned_count = 0
    for batch in batched(groups, _RUN_BATCH_SIZE, strict=False):
        run_numbers = [run for group in batch for run in group]
        pruned_count += state.write(
            partial(prune_store.delete_runs, run_numbers=run_numbers, age=age)
        )
    if pruned_count:
        state.write(partial(prune_store.delete_unreferenced_snapshots, age=age))
    return pruned_count


class _RunGraph:
    """Which runs must be kept for which, within one read transaction."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._lake = LakeProvenance(ProvenanceStore(db))
        self._dependencies: defaultdict[int, set[int]] = defaultdict(set)
        self._attempt_ids: defaultdict[int, list[str]] = defaultdict(list)
        for run, dependency in prune_store.find_run_dependencies(db):
            self._dependencies[run].add(dependency)
        for attempt_id, run in prune_store.find_attempt_runs(db).items():
            self._attempt_ids[run].append(attempt_id)

    def find_unreachable_groups(self, old_runs: Collection[int]) -> list[list[int]]:
        """Groups the prunable runs, so that a commit is deleted with its undo or supersession."""
        roots = self._attempt_ids.keys() - set(old_runs) | prune_store.find_protected_runs(self._db)
        for dataset, table_uuid in prune_store.find_tables(self._db):
            roots.update(
                self._find_live_runs(TableProvenance(self._lake.store, dataset, table_uuid))
            )
        remaining = set(old_runs) - _find_closure(roots, self._iter_required_runs)
        groups = []
        while remaining:
            group = _find_closure([remaining.pop()], self._iter_mutual_dependencies)
            groups.append(sorted(group))
            remaining -= group
        return groups

    def _find_live_runs(self, table: TableProvenance) -> Iterator[int]:
        """Yields the runs with a commit that an unexpired snapshot has rows of, or follows."""
        commits = list(table.iter_commits(ALL_ROWS))
        oldest_position = min(
            (commit.position for commit in commits if not commit.is_expired), default=MAX_POSITION
        )
        live = [commit for commit in commits if commit.position >= oldest_position]
        # Another engine's snapshot, which has no record, may precede the oldest.
        for position in (oldest_position - (oldest_position < MAX_POSITION), MAX_POSITION):
            earlier = (commit for commit in commits if commit.position <= position)
            sources = table.select_source_commits(earlier, ALL_ROWS, position, include_empty=True)
            live += [commit for commit, _ in sources]
        yield from _get_runs(live)
        # A compaction's record says which commits' rows its files have.
        first_position = min((commit.position for commit in live), default=MAX_POSITION)
        yield from _get_runs(
            commit
            for commit in commits
            if commit.operation_type is OperationType.COMPACT and commit.position > first_position
        )

    def _iter_required_runs(self, run: int) -> Iterator[int]:
        yield from self._dependencies[run]
        store = self._lake.store
        for attempt_id in self._attempt_ids[run]:
            for read in store.find_attempt_reads(attempt_id):
                sources = self._lake.get_table(read.snapshot).find_read_sources(read, read.rows)
                yield from _get_runs(commit for commit, _ in sources)
            for commit in store.find_attempt_commits(attempt_id):
                # An equal replace makes nothing stale, so the commit that changed its rows must.
                if commit.record.summary.is_unchanged and commit.operation_type.replaces_scope:
                    table = self._lake.get_table(commit.record.snapshot)
                    sources = table.find_source_commits(commit.rows, commit.position - 1)
                    yield from _get_runs(source for source, _ in sources)

    def _iter_mutual_dependencies(self, run: int) -> Iterator[int]:
        return (other for other in self._dependencies[run] if run in self._dependencies[other])


def _get_runs(commits: Iterable[RecordedCommit]) -> set[int]:
    return {commit.attempt.run for commit in commits}


def _find_closure(
    roots: Iterable[int], iter_successors: Callable[[int], Iterable[int]]
) -> set[int]:
    reached = set(roots)
    frontier = list(reached)
    while frontier:
        successors = set(iter_successors(frontier.pop())) - reached
        reached |= successors
        frontier += successors
    return reached
