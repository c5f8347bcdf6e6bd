"""An outline of every table's commits and reads, from which staleness selects what to load.

Parsing a record costs far more than listing it, and most records are up to date or obsolete. Each
method returns a superset, which the exact rules then narrow.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache

from orca_core.model.provenance import MAX_POSITION, MIN_POSITION, CommitOutline, ReadOutline
from orca_core.model.range_index import RowSetIndex
from orca_core.model.row_set import RowSet
from orca_core.model.summary import decode_list


class TableOutline:
    def __init__(
        self,
        commits: list[CommitOutline],
        reads: list[ReadOutline],
        is_ancestor: Callable[[int], bool],
    ) -> None:
        """`commits` are ordered newest first. `is_ancestor` tests a position."""
        self.commits, self.is_ancestor = commits, is_ancestor
        self.commits_by_rows: defaultdict[str, list[CommitOutline]] = defaultdict(list)
        self.reads_by_rows: defaultdict[str, list[ReadOutline]] = defaultdict(list)
        for commit in commits:
            self.commits_by_rows[commit.encoded_rows].append(commit)
        for read in reads:
            self.reads_by_rows[read.encoded_rows].append(read)

    def compute_last_changes(self) -> dict[str, int]:
        """Returns the position at which each row set was last written or invalidated."""
        positions = {commit.snapshot_id: commit.position for commit in self.commits}
        changes = {rows: commits[0].position for rows, commits in self.commits_by_rows.items()}
        for commit in self.commits:
            if commit.invalidated_by is not None:
                position = positions.get(commit.invalidated_by, MAX_POSITION)
                changes[commit.encoded_rows] = max(position, changes[commit.encoded_rows])
        return changes

    def iter_latest_commits(self) -> Iterator[CommitOutline]:
        """Omits each commit whose step has made a later one to the same keys and rows."""
        repeated = set()
        for commit in self.commits:
            key = commit.step, commit.encoded_keys, commit.encoded_rows
            if key not in repeated:
                yield commit
                is_valid = commit.is_committed and commit.invalidated_by is None
                if is_valid and self.is_ancestor(commit.position):
                    repeated.add(key)


class DependencyIndex:
    def __init__(self, tables: Mapping[str, TableOutline]) -> None:
        self.tables = tables
        self._outputs: defaultdict[str, list[tuple[str, CommitOutline]]] = defaultdict(list)
        for dataset, table in tables.items():
            for commit in table.iter_latest_commits():
                self._outputs[commit.attempt_id].append((dataset, commit))
        self._find_overlapping = _build_overlap_finders(tables)

    def find_outdated_outputs(
        self, dataset: str, table_uuid: str, min_position: int
    ) -> Iterator[tuple[str, CommitOutline]]:
        """Yields the outputs that read `dataset` before a recorded change, or `min_position`."""
        table = self.tables[dataset]
        last_changes = table.compute_last_changes() if table.reads_by_rows else {}
        for rows, reads in table.reads_by_rows.items():
            changed_at = min_position
            for other_rows in self._find_overlapping[dataset](rows):
                changed_at = max(changed_at, last_changes.get(other_rows, MIN_POSITION))
            for attempt_id, _, read_uuid, position in reads:
                if (
                    position < changed_at
                    or read_uuid != table_uuid
                    or not table.is_ancestor(position)
                ):
                    yield from self._outputs.get(attempt_id, ())

    def find_downstream_outputs(
        self, sources: Iterable[tuple[str, str]]
    ) -> Iterator[tuple[str, CommitOutline]]:
        """Yields the outputs that derive from `sources`, which are datasets and encoded rows."""
        queue, visited = deque(sources), set()
        while queue:
            dataset, source_rows = queue.popleft()
            for rows in self._find_overlapping[dataset](source_rows):
                if (dataset, rows) in visited:
                    continue
                visited.add((dataset, rows))
                for read in self.tables[dataset].reads_by_rows.get(rows, ()):
                    outputs = self._outputs.get(read.attempt_id, ())
                    yield from outputs
                    queue += [(name, commit.encoded_rows) for name, commit in outputs]

    def find_overlapping_commits(self, dataset: str, since_by_rows: Mapping[str, int]) -> set[int]:
        """Returns the ids of the commits that overlap each row set, from its position on."""
        earliest: dict[str, int] = {}
        for rows, since in since_by_rows.items():
            for other_rows in self._find_overlapping[dataset](rows):
                earliest[other_rows] = min(since, earliest.get(other_rows, since))
        return {
            commit.snapshot_id
            for rows, since in earliest.items()
            for commit in self.tables[dataset].commits_by_rows.get(rows, ())
            if commit.position >= since
        }

    def find_successors(self, dataset: str, snapshot_ids: Collection[int]) -> set[int]:
        """Returns `snapshot_ids` and the later commits that share rows or keys with any."""
        since_by_rows: dict[str, int] = {}
        keys: set[str] = set()
        successor_ids = set()
        for commit in reversed(self.tables[dataset].commits):
            if commit.snapshot_id in snapshot_ids:
                since_by_rows.setdefault(commit.encoded_rows, commit.position)
                keys.update(_decode_keys(commit.encoded_keys))
            if keys and not keys.isdisjoint(_decode_keys(commit.encoded_keys)):
                successor_ids.add(commit.snapshot_id)
        return successor_ids | self.find_overlapping_commits(dataset, since_by_rows)


def _build_overlap_finders(
    tables: Mapping[str, TableOutline],
) -> dict[str, Callable[[str], list[str]]]:
    """Returns for each dataset a function that lists the encoded row sets overlapping another.

    Tables with the same terms share one, because they usually have the same partitions. Row sets
    on different terms always overlap, so a single index would take quadratic time.
    """
    decode_rows = cache(RowSet.loads)
    get_terms = cache(lambda text: _get_typed_terms(decode_rows(text)))

    def build_finder(texts: Iterable[str]) -> Callable[[str], list[str]]:
        index = RowSetIndex((text, decode_rows(text)) for text in texts)
        return cache(lambda text: index.find_overlapping(decode_rows(text)))

    texts_by_terms = defaultdict[frozenset[tuple[str, type]], set[str]](set)
    terms_by_dataset = {}
    for dataset, table in tables.items():
        texts = {*table.commits_by_rows, *table.reads_by_rows}
        terms = terms_by_dataset[dataset] = frozenset().union(*set(map(get_terms, texts)))
        texts_by_terms[terms] |= texts
    finders = {terms: build_finder(texts) for terms, texts in texts_by_terms.items()}
    return {dataset: finders[terms] for dataset, terms in terms_by_dataset.items()}


def _get_typed_terms(rows: RowSet) -> frozenset[tuple[str, type]]:
    return frozenset(
        (term, type(boundary))
        for conjunction in rows.conjunctions
        for term, values in conjunction.items()
        for boundary in values.boundaries[:1]
    )


def _decode_keys(text: str) -> list[str]:
    return decode_list(text) if "," in text or "%" in text else [text]
