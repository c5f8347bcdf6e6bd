"""Which commits produced the rows of a snapshot, and which reads saw a commit's rows."""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from orca_core.lineage.fallback_index import FallbackIndex
from orca_core.model import visibility
from orca_core.model.commits import CommitRecord
from orca_core.model.lineage import SnapshotRef
from orca_core.model.mutable_row_set import MutableRowSet
from orca_core.model.provenance import MAX_POSITION, MIN_POSITION, RecordedCommit, RecordedRead
from orca_core.model.row_set import ALL_ROWS, RowSet
from orca_core.model.snapshots import TableSnapshot
from orca_core.state.provenance_store import ProvenanceStore

_FIRST_PAGE_SIZE, _PAGE_GROWTH_FACTOR = 10, 8


class TableProvenance:
    """A table's recorded commits. Results are as of the position `upto`."""

    def __init__(
        self,
        store: ProvenanceStore,
        dataset: str,
        table_uuid: str,
        is_rolled_back: Callable[[int], bool] = lambda position: False,
    ) -> None:
        """`is_rolled_back` tests a position against the loaded table, as of `MAX_POSITION`."""
        self._store, self.dataset, self.table_uuid = store, dataset, table_uuid
        self._is_rolled_back = is_rolled_back
        self._invalidating_commits: dict[int, list[CommitRecord]] = {}
        self._reads: dict[str, list[RecordedRead]] = {}
        self._commit_index = FallbackIndex(
            lambda: store.count_commits(table_uuid),
            lambda: store.list_commits(table_uuid),
        )
        self._read_index = FallbackIndex(
            lambda: store.count_reads(dataset),
            lambda: filter(self._is_same_table, store.find_overlapping_reads(dataset, ALL_ROWS)),
        )

    def find_commit(self, snapshot_id: int) -> RecordedCommit | None:
        return self._store.find_commit(self.table_uuid, snapshot_id)

    def iter_commits(
        self, rows: RowSet, since: int = MIN_POSITION, upto: int = MAX_POSITION
    ) -> Iterator[RecordedCommit]:
        """Yields the commits that overlap `rows`, newest first, fetching them in pages."""
        if (groups := self._commit_index.find_overlapping(rows)) is not None:
            ranges = (_slice_by_position(group, since, upto) for group in groups)
            commits = heapq.merge(*ranges, key=_get_sort_key)
            yield from (commit for commit in commits if commit.is_committed)
            return
        limit, visited = _FIRST_PAGE_SIZE, set()
        while rows:
            page = self._store.find_commit_page(self.table_uuid, rows, since, upto, limit)
            self._commit_index.add_query_cost(limit)
            commit_count = 0
            for commit in page:
                commit_count += 1
                if commit not in visited and commit.is_committed and commit.rows & rows:
                    yield commit
                visited.add(commit)
            if commit_count < limit:
                return
            limit *= _PAGE_GROWTH_FACTOR

    def find_source_commits(
        self, rows: RowSet, upto: int, since: int = MIN_POSITION, *, include_empty: bool = False
    ) -> Iterator[tuple[RecordedCommit, RowSet]]:
        """Yields the commits that produced `rows`, newest first, each with its part of them."""
        commits = self.iter_commits(rows, since, upto)
        return self.select_source_commits(commits, rows, upto, include_empty=include_empty)

    def select_source_commits(
        self,
        commits: Iterable[RecordedCommit],
        rows: RowSet,
        upto: int,
        *,
        include_empty: bool = False,
    ) -> Iterator[tuple[RecordedCommit, RowSet]]:
        """Like `find_source_commits`, among `commits`, which are ordered newest first.

        With `include_empty`, also the appends, upserts and deletes that changed no rows.
        """
        # A replace retains the output of its own run that its step has not read. So rows have no
        # older source once a second run has replaced them, or once the replace had read them.
        unreplaced, replaced_once = MutableRowSet(), MutableRowSet()
        unreplaced.add_rows(rows)
        replaced_by_run: defaultdict[int, MutableRowSet] = defaultdict(MutableRowSet)
        own_reads: defaultdict[int, list[tuple[RecordedRead, RowSet]]] = defaultdict(list)
        for commit in commits:
            if not self.is_in_effect(commit, upto):
                continue
            new_rows = unreplaced & commit.rows
            own_run_rows = replaced_by_run[commit.attempt.run] & commit.rows
            produced = RowSet.union([new_rows, replaced_once & own_run_rows])
            for read, replaced_rows in own_reads[commit.attempt.run]:
                if visibility.is_commit_read(commit.record, read.position, read.rows):
                    produced -= replaced_rows
                    replaced_once.remove_rows(replaced_rows & read.rows)
            is_source = commit.is_source or (include_empty and commit.is_incremental)
            if produced and is_source and not self.is_retracted(commit, upto):
                yield commit, produced
            if commit.operation_type.replaces_scope:
                unreplaced.remove_rows(commit.rows)
                replaced_once.remove_rows(commit.rows - own_run_rows)
                replaced_once.add_rows(new_rows)
                replaced_by_run[commit.attempt.run].add_rows(new_rows)
                own_reads[commit.attempt.run] += [
                    (read, commit.rows) for read in self._find_own_reads(commit)
                ]
            if not unreplaced and not replaced_once:
                return

    def find_read_sources(
        self, read: RecordedRead, rows: RowSet
    ) -> Iterator[tuple[RecordedCommit, RowSet]]:
        """Yields the source commits of `rows` of a read, only within its range if it has one."""
        return self.find_source_commits(rows, read.position, read.start_position + 1)

    def find_readers(
        self, rows: RowSet, source: RecordedCommit | None
    ) -> Iterator[tuple[RecordedRead, RowSet]]:
        """Yields the reads that saw any of `rows` of `source`, each with those that it saw.

        If `source` is None, the rows are those that predate every recorded commit.
        """
        since = source.position if source else MIN_POSITION + 1
        if (key := rows.dumps()) not in self._reads:
            self._reads[key] = self._find_overlapping_reads(rows)
        reads = [read for read in self._reads[key] if read.start_position < since <= read.position]
        if not reads:
            return
        replaces = [
            commit
            for commit in self.iter_commits(rows, since)
            if commit.operation_type.replaces_scope and self._is_replaced_by(source, commit)
        ][::-1]
        for read in reads:
            upto = read.position
            if source and (not self.is_in_effect(source, upto) or self.is_retracted(source, upto)):
                continue
            visible_rows = rows & read.rows
            for commit in replaces:
                if not visible_rows or commit.position > upto:
                    break
                if self.is_in_effect(commit, upto):
                    visible_rows -= commit.rows
            if visible_rows:
                yield read, visible_rows

    def find_key_rows(self, key: str) -> RowSet | None:
        """Returns a superset of the rows of `key`, or None if no commit or read defines it."""
        if commit := self._store.find_commit_with_key(self.table_uuid, key):
            return commit.get_rows([key])
        rows = ALL_ROWS
        for read in self._store.find_reads_with_key(self.dataset, key):
            if not read.encoded_filter:
                rows &= RowSet.loads(read.key_rows.get(key, read.encoded_rows))
        return None if rows == ALL_ROWS else rows

    def is_ancestor(self, position: int, upto: int = MAX_POSITION) -> bool:
        """Returns whether the snapshot at `position` is that at `upto` or an ancestor of it."""
        if upto == MAX_POSITION and self._is_rolled_back(position):
            return False
        for child_position, parent_position in self.rollbacks:
            if position < child_position <= upto:
                upto = parent_position
        return position <= upto

    def is_in_effect(self, commit: RecordedCommit, upto: int = MAX_POSITION) -> bool:
        return visibility.is_in_effect(commit.record, RecordedAncestry(self, upto))

    def is_retracted(self, commit: RecordedCommit, upto: int = MAX_POSITION) -> bool:
        return visibility.is_retracted(commit.record, RecordedAncestry(self, upto))

    def find_invalidating_commits(self, record: CommitRecord) -> list[CommitRecord]:
        """Returns the commits that superseded or undid `record`, which names only the last."""
        if record.invalidated_by is None or not (last := self.find_commit(record.invalidated_by)):
            return []
        if record.snapshot_id not in self._invalidating_commits:
            between = self.iter_commits(
                record.rows, record.snapshot.position + 1, last.position - 1
            )
            self._invalidating_commits[record.snapshot_id] = [
                commit.record
                for commit in (last, *between)
                if record.snapshot_id in commit.record.summary.invalidates
            ]
        return self._invalidating_commits[record.snapshot_id]

    @cached_property
    def rollbacks(self) -> list[tuple[int, int]]:
        return self._store.find_rollbacks(self.table_uuid)

    def _find_overlapping_reads(self, rows: RowSet) -> list[RecordedRead]:
        if (groups := self._read_index.find_overlapping(rows)) is not None:
            return [read for group in groups for read in group]
        candidates = self._store.find_overlapping_reads(self.dataset, rows)
        self._read_index.add_query_cost(len(candidates))
        return list(filter(self._is_same_table, candidates))

    def _is_same_table(self, read: RecordedRead) -> bool:
        return read.snapshot.table_uuid == self.table_uuid

    def _find_own_reads(self, commit: RecordedCommit) -> list[RecordedRead]:
        """Returns the reads of this table that the commit's attempt had made by then."""
        pin_id = commit.record.summary.reads.get(commit.record.snapshot.table)
        reads = [] if pin_id is None else self._store.find_attempt_reads(commit.attempt_id)
        return [read for read in reads if read.ref == SnapshotRef(self.dataset, pin_id or 0)]

    def _is_replaced_by(self, source: RecordedCommit | None, commit: RecordedCommit) -> bool:
        if source is None or source.attempt.run != commit.attempt.run:
            return True
        return any(
            visibility.is_commit_read(source.record, read.position, read.rows)
            for read in self._find_own_reads(commit)
        )


def _get_sort_key(commit: RecordedCommit) -> int:
    return -commit.position


def _slice_by_position(
    commits: list[RecordedCommit], since: int, upto: int
) -> Iterator[RecordedCommit]:
    """`commits` are ordered newest first. Both bounds are inclusive."""
    start = bisect_left(commits, -upto, key=_get_sort_key)
    return map(commits.__getitem__, range(start, bisect_right(commits, -since, key=_get_sort_key)))


class RecordedAncestry(NamedTuple):
    """The `visibility.Ancestry` of the snapshot at the position `upto`."""

    table: TableProvenance
    upto: int = MAX_POSITION

    def is_ancestor(self, record: CommitRecord) -> bool:
        return self.table.is_ancestor(record.snapshot.position, self.upto)

    def find_invalidating_commits(self, record: CommitRecord) -> list[CommitRecord]:
        return self.table.find_invalidating_commits(record)


class LakeProvenance:
    """The provenance of every table, cached for the duration of one query."""

    def __init__(self, store: ProvenanceStore) -> None:
        self.store = store
        self._tables: dict[tuple[str, str], TableProvenance] = {}
        self._outputs: dict[str, list[RecordedCommit]] = {}

    def get_table(self, snapshot: TableSnapshot) -> TableProvenance:
        key = snapshot.dataset, snapshot.table_uuid
        if key not in self._tables:
            self._tables[key] = TableProvenance(self.store, *key)
        return self._tables[key]

    def find_outputs(
        self, read: RecordedRead, rows: RowSet
    ) -> Iterator[tuple[RecordedCommit, list[str]]]:
        """Yields the commits derived from `rows` of a read, each with the keys that were."""
        if read.attempt_id not in self._outputs:
            self._outputs[read.attempt_id] = self.store.find_attempt_commits(read.attempt_id)
        for output in self._outputs[read.attempt_id]:
            if (keys := read.find_output_keys(output, rows)) or not output.keys:
                yield output, keys
