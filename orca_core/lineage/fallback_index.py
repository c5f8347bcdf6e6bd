"""Replaces the database's range index for a table that a traversal queries many times."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property

from orca_core.model.provenance import RecordedCommit, RecordedRead
from orca_core.model.range_index import RowSetIndex
from orca_core.model.row_set import ALL_ROWS, RowSet

_QUERY_COST = 10
"""The cost of one query, in fetched records."""
_MIN_COST = 200


class FallbackIndex[T: (RecordedCommit, RecordedRead)]:
    """Loads all of a table's records once the queries so far have cost as much as that does.

    The database indexes only a prefix of one term, such as the day of a two-dimensional key, so
    each of its queries can return a fixed share of the table.
    """

    def __init__(
        self, count_records: Callable[[], int], load_records: Callable[[], Iterable[T]]
    ) -> None:
        self._count_records = cache(count_records)
        self._load_records: Callable[[], Iterable[T]] = load_records
        self._cost = 0

    def add_query_cost(self, record_count: int) -> None:
        self._cost += _QUERY_COST + record_count

    def find_overlapping(self, rows: RowSet) -> list[list[T]] | None:
        """Returns the records grouped by their rows, or None if the database should be queried."""
        if rows == ALL_ROWS or self._cost < _MIN_COST or self._cost < self._count_records():
            return None
        return self._index.find_overlapping(rows)

    @cached_property
    def _index(self) -> RowSetIndex[list[T]]:
        groups: defaultdict[str, list[T]] = defaultdict(list)
        for record in self._load_records():
            groups[record.rows.dumps()].append(record)
        return RowSetIndex((group, group[0].rows) for group in groups.values())
