"""Row-level lineage in SQL: the commits and reads that overlap a row set."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import sqlalchemy as sa

from orca_core.model import range_index
from orca_core.model.commits import CommitState
from orca_core.model.lineage import SnapshotRef
from orca_core.model.operation_type import OperationType
from orca_core.model.provenance import (
    MIN_POSITION,
    CommitOutline,
    ExternalChange,
    ReadOutline,
    RecordedCommit,
    RecordedRead,
    SkippedWrite,
)
from orca_core.model.row_set import ALL_ROWS, RowSet
from orca_core.model.snapshots import (
    EMPTY_SNAPSHOT_ID,
    SnapshotRange,
    TableSnapshot,
    compute_position,
)
from orca_core.model.summary import decode_list, encode_list, get_property_key
from orca_core.state import lineage_store
from orca_core.state.commit_store import compute_key_id, to_commit_record
from orca_core.state.database import State, insert_if_absent
from orca_core.state.lineage_store import (
    execute_in_batches,
    join_attempt,
    select_is_expired,
    to_attempt_info,
)
from orca_core.state.schema import (
    attempts,
    commits,
    external_changes,
    pins,
    reads,
    rollbacks,
    runs,
    skipped_writes,
    snapshots,
    steps,
    writes,
)

_COMMITTED_STATES = (CommitState.COMMITTED.value, CommitState.SETTLED.value)
_COMMITS = join_attempt(sa.select(writes, select_is_expired(writes)), writes.c.attempt)
# Joining "" keeps SQLite from searching all of the dataset's commits for the attempt.
_OWN_TABLE = sa.exists().where(
    commits.c.attempt == reads.c.attempt, commits.c.dataset + "" == reads.c.dataset
)
_IS_READ_SNAPSHOT = (snapshots.c.dataset == reads.c.dataset) & (
    snapshots.c.snapshot == reads.c.snapshot
)
_START = snapshots.alias("start")
_READS = (
    sa.select(reads, snapshots.c.table_uuid, snapshots.c.sequence, snapshots.c.timestamp_ms)
    .add_columns(_OWN_TABLE.label("own_table"))
    .add_columns(_START.c.sequence.label("start_sequence"), _START.c.timestamp_ms.label("start_ms"))
    .outerjoin_from(reads, snapshots, _IS_READ_SNAPSHOT)
    .outerjoin(
        _START,
        (_START.c.dataset == reads.c.dataset) & (_START.c.snapshot == reads.c.start_snapshot),
    )
    .where(reads.c.dataset != "")
)
_READS_OF_ATTEMPTS = _READS.where(reads.c.attempt.in_(sa.bindparam("ids", expanding=True)))
_READ_OUTLINES = sa.select(reads.c.attempt, reads.c.rows, reads.c.snapshot).where(
    reads.c.dataset == sa.bindparam("dataset")
)
_OF_TABLE = writes.c.table_uuid == sa.bindparam("uuid")
_COMMIT = _COMMITS.where(_OF_TABLE, writes.c.snapshot == sa.bindparam("snapshot"))
_WITH_KEY = _COMMITS.where(
    _OF_TABLE,
    writes.c.key_id == sa.bindparam("key_id"),
    attempts.c.partitions.contains(sa.bindparam("text"), escape="/"),
).order_by(writes.c.position.desc())
_REWINDS = sa.select(writes.c.rewinds_to, writes.c.position, writes.c.state).where(
    _OF_TABLE, writes.c.rewinds_to.is_not(None), writes.c.rewinds_to > MIN_POSITION
)
_SNAPSHOTS = sa.select(snapshots).where(snapshots.c.dataset == sa.bindparam("dataset"))
_SNAPSHOT = _SNAPSHOTS.where(snapshots.c.snapshot == sa.bindparam("snapshot"))
_COMMITS_OF_ATTEMPT = _COMMITS.where(writes.c.attempt == sa.bindparam("attempt"))
_UNDOS = _COMMITS.where(_OF_TABLE, writes.c.kind == OperationType.UNDO.value)
_SKIPPED_WRITES = (
    sa.select(skipped_writes, steps.c.name)
    .join_from(skipped_writes, attempts, attempts.c.id == skipped_writes.c.attempt)
    .join(steps, steps.c.id == attempts.c.step)
    .join(runs, runs.c.number == steps.c.run)
    .where(skipped_writes.c.table_uuid == sa.bindparam("uuid"), runs.c.status != "undone")
    .order_by(attempts.c.started, skipped_writes.c.winning_snapshot)
)


def _select_summary_field(name: str, default: str = "") -> sa.ColumnElement[str]:
    return sa.func.coalesce(writes.c.detail["summary", get_property_key(name)].as_string(), default)


_COMMIT_OUTLINES = (
    sa.select(writes.c.snapshot, writes.c.position, writes.c.attempt, writes.c.kind)
    .add_columns(writes.c.retired_by, writes.c.state != CommitState.PENDING.value)
    .add_columns(_select_summary_field("step"), _select_summary_field("keys"))
    .add_columns(_select_summary_field("rows", ALL_ROWS.dumps()))
    .where(_OF_TABLE, writes.c.state != CommitState.ABORTED.value)
    .order_by(writes.c.position.desc())
)


def _build_range_conditions(
    column: sa.Column[bytes], range_count: int
) -> list[sa.ColumnElement[bool]]:
    """Returns one condition per index range, for `_build_range_parameters`."""
    return [
        column.in_(sa.bindparam("cells", expanding=True)),
        *(
            (column >= sa.bindparam(f"low{index}")) & (column < sa.bindparam(f"high{index}"))
            for index in range(range_count)
        ),
    ]


def _build_range_parameters(rows: RowSet) -> tuple[int, dict[str, Any]]:
    """Returns the range count and the parameters, which exclude the empty index key."""
    exact, ranges = range_index.compute_index_ranges(rows)
    parameters: dict[str, Any] = {"cells": exact}
    for index, (low, high) in enumerate(ranges):
        parameters |= {f"low{index}": low or b"\0", f"high{index}": high}
    return len(ranges), parameters


@cache
def _build_commit_page_query(range_count: int) -> sa.Select[Any]:
    def select_newest(
        position: sa.ColumnElement[int], *where: sa.ColumnElement[bool]
    ) -> sa.Select[Any]:
        within = position.between(sa.bindparam("since"), sa.bindparam("upto"))
        query = sa.select(writes.c.snapshot, position.label("sort_key")).where(
            _OF_TABLE, within, *where
        )
        return sa.select(query.order_by(position.desc()).limit(sa.bindparam("limit")).subquery())

    if range_count == 1:
        page = select_newest(writes.c.position).subquery()
    else:
        # Adding 0 keeps the planner from reading the whole table in order, to save a small sort.
        unindexed = writes.c.position + sa.literal_column("0")
        candidates = [
            select_newest(unindexed, condition)
            for condition in _build_range_conditions(writes.c.cell, range_count)
        ]
        union = sa.union_all(
            select_newest(writes.c.position, writes.c.cell == b""), *candidates
        ).subquery()
        page = (
            sa.select(union)
            .order_by(union.c.sort_key.desc())
            .limit(sa.bindparam("limit"))
            .subquery()
        )
    is_same_commit = _OF_TABLE & (writes.c.snapshot == page.c.snapshot)
    query = sa.select(writes, select_is_expired(writes)).outerjoin_from(
        page, writes, is_same_commit
    )
    return join_attempt(query, writes.c.attempt).order_by(page.c.sort_key.desc())


@cache
def _build_reads_query(range_count: int) -> sa.CompoundSelect[Any]:
    of_dataset = _READS.where(reads.c.dataset == sa.bindparam("dataset"))
    return sa.union_all(
        *map(
            of_dataset.where,
            [reads.c.cell == b"", *_build_range_conditions(reads.c.cell, range_count)],
        )
    )


def _escape_key(key: str) -> str:
    """Returns the LIKE pattern for `key` in an encoded list."""
    return encode_list([key]).replace("/", "//").replace("%", "/%").replace("_", "/_")


class ProvenanceStore:
    """Queries within one read transaction. It returns one object per commit."""

    def __init__(self, db: sa.Connection) -> None:
        self._db = db
        self._commits: dict[tuple[str, int], RecordedCommit] = {}
        self._reads: dict[str, list[RecordedRead]] = {}

    def resume_query[T](self, state: State, query: Callable[[], T]) -> T:
        """Calls `query`, which uses this store and its cached objects, in a new transaction."""

        def run_query(db: sa.Connection) -> T:
            self._db = db
            return query()

        return state.read(run_query)

    def count_commits(self, table_uuid: str) -> int:
        query = sa.select(sa.func.count()).where(writes.c.table_uuid == table_uuid)
        return self._db.execute(query).scalar_one()

    def count_reads(self, dataset: str) -> int:
        query = sa.select(sa.func.count()).where(reads.c.dataset == dataset)
        return self._db.execute(query).scalar_one()

    def list_commits(self, table_uuid: str) -> list[RecordedCommit]:
        """Returns the table's commits and intents, newest first."""
        query = _COMMITS.where(_OF_TABLE).order_by(writes.c.position.desc())
        return list(map(self._to_commit, self._db.execute(query, {"uuid": table_uuid})))

    def list_commit_outlines(self, table_uuid: str) -> list[CommitOutline]:
        """Returns the table's commits and pending intents, newest first."""
        rows = self._db.execute(_COMMIT_OUTLINES, {"uuid": table_uuid}).all()
        return list(map(CommitOutline._make, rows))

    def list_read_outlines(
        self, dataset: str, table_uuid: str, outlines: Iterable[CommitOutline]
    ) -> list[ReadOutline]:
        """`outlines` are the commits of `table_uuid`, which saves looking up their snapshots."""
        rows = self._db.execute(_READ_OUTLINES, {"dataset": dataset}).all()
        positions: dict[int, tuple[str | None, int]] = {
            commit.snapshot_id: (table_uuid, commit.position) for commit in outlines
        }
        other_ids = {row[2] for row in rows} - positions.keys()
        positions |= dict.fromkeys(other_ids, (None, compute_position(None, None)))
        query = sa.select(snapshots).where(
            snapshots.c.dataset == dataset,
            snapshots.c.snapshot.in_(sa.bindparam("ids", expanding=True)),
        )
        for row in execute_in_batches(self._db, query, other_ids):
            positions[row.snapshot] = (
                row.table_uuid,
                compute_position(row.sequence, row.timestamp_ms),
            )
        return [
            ReadOutline(attempt_id, encoded_rows, *positions[snapshot_id])
            for attempt_id, encoded_rows, snapshot_id in rows
        ]

    def find_commits(self, table_uuid: str, snapshot_ids: Collection[int]) -> list[RecordedCommit]:
        """Returns those of `snapshot_ids` that were committed, newest first."""
        keys = [(table_uuid, snapshot_id) for snapshot_id in snapshot_ids]
        query = _COMMITS.where(
            writes.c.table_uuid == table_uuid,
            writes.c.snapshot.in_(sa.bindparam("ids", expanding=True)),
        )
        uncached_ids = [key[1] for key in keys if key not in self._commits]
        for row in execute_in_batches(self._db, query, uncached_ids):
            self._to_commit(row)
        commits = (
            commit for commit in map(self._commits.get, keys) if commit and commit.is_committed
        )
        return sorted(commits, key=lambda commit: -commit.position)

    def find_commit(self, table_uuid: str, snapshot_id: int) -> RecordedCommit | None:
        if commit := self._commits.get((table_uuid, snapshot_id)):
            return commit
        row = self._db.execute(_COMMIT, {"uuid": table_uuid, "snapshot": snapshot_id}).first()
        return None if row is None else self._to_commit(row)

    def find_commit_page(
        self, table_uuid: str, rows: RowSet, since: int, upto: int, limit: int
    ) -> Iterator[RecordedCommit]:
        """Returns the newest commits and intents in a position range that may overlap `rows`."""
        range_count, parameters = _build_range_parameters(rows)
        parameters |= {"uuid": table_uuid, "since": since, "upto": upto, "limit": limit}
        page = self._db.execute(_build_commit_page_query(range_count), parameters).all()
        # Most callers stop early, so summaries are parsed on demand.
        return map(self._to_commit, page)

    def find_commit_with_key(self, table_uuid: str, key: str) -> RecordedCommit | None:
        for key_id in (compute_key_id([key]), ""):
            parameters = {"uuid": table_uuid, "key_id": key_id, "text": _escape_key(key)}
            with self._db.execute(_WITH_KEY, parameters) as result:
                for commit in map(self._to_commit, result):
                    if commit.is_source and key in commit.keys:
                        return commit
        return None

    def find_attempt_commits(self, attempt_id: str) -> list[RecordedCommit]:
        result = self._db.execute(_COMMITS_OF_ATTEMPT, {"attempt": attempt_id})
        return [
            commit
            for commit in map(self._to_commit, result)
            if commit.is_committed and commit.ref.dataset
        ]

    def find_undos(self, table_uuid: str) -> list[RecordedCommit]:
        result = self._db.execute(_UNDOS, {"uuid": table_uuid})
        return [commit for commit in map(self._to_commit, result) if commit.is_committed]

    def find_rollbacks(self, table_uuid: str) -> list[tuple[int, int]]:
        """Returns (position, parent position) of each commit after a rollback, newest first."""
        result = self._db.execute(_REWINDS, {"uuid": table_uuid})
        gaps = {(child, parent) for parent, child, state in result if state in _COMMITTED_STATES}
        query = sa.select(rollbacks.c.position, rollbacks.c.parent_position)
        gaps.update(self._db.execute(query.where(rollbacks.c.table_uuid == table_uuid)).tuples())
        return sorted(((child, parent) for child, parent in gaps), reverse=True)

    def find_snapshot(self, ref: SnapshotRef) -> TableSnapshot | None:
        row = self._db.execute(_SNAPSHOT, vars(ref)).first()
        return None if row is None else _to_snapshot(row)

    def find_snapshot_positions(
        self, dataset: str, table_uuid: str, since_ms: int
    ) -> dict[int, int]:
        query = _SNAPSHOTS.with_only_columns(
            snapshots.c.snapshot, snapshots.c.sequence, snapshots.c.timestamp_ms
        ).where(snapshots.c.timestamp_ms >= since_ms, snapshots.c.table_uuid == table_uuid)
        rows = self._db.execute(query, {"dataset": dataset}).all()
        return {
            snapshot_id: compute_position(sequence, timestamp_ms)
            for snapshot_id, sequence, timestamp_ms in rows
        }

    def find_attempt_reads(self, attempt_id: str) -> list[RecordedRead]:
        if attempt_id not in self._reads:
            self.prefetch_reads([attempt_id])
        return self._reads[attempt_id]

    def prefetch_reads(self, attempt_ids: Iterable[str]) -> None:
        new_reads: dict[str, list[RecordedRead]] = {
            attempt_id: [] for attempt_id in attempt_ids if attempt_id not in self._reads
        }
        rows = execute_in_batches(self._db, _READS_OF_ATTEMPTS, new_reads)
        for row in sorted(rows, key=lambda row: (row.dataset, row.id)):
            new_reads[row.attempt].append(_to_read(row))
        self._reads |= new_reads

    def find_overlapping_reads(self, dataset: str, rows: RowSet) -> list[RecordedRead]:
        """Returns a superset of the reads that overlap `rows`."""
        range_count, parameters = _build_range_parameters(rows)
        result = self._db.execute(
            _build_reads_query(range_count), {**parameters, "dataset": dataset}
        )
        return list(map(_to_read, result))

    def find_snapshot_reads(self, ref: SnapshotRef) -> list[RecordedRead]:
        query = _READS.where(reads.c.dataset == ref.dataset, reads.c.snapshot == ref.snapshot)
        return list(map(_to_read, self._db.execute(query)))

    def find_filtered_reads(self, dataset: str) -> list[RecordedRead]:
        query = _READS.where(reads.c.dataset == dataset, reads.c.filter != "")
        return list(map(_to_read, self._db.execute(query)))

    def find_reads_with_key(self, dataset: str, key: str) -> list[RecordedRead]:
        query = _READS.where(
            reads.c["keys"].contains(_escape_key(key), escape="/"), reads.c.dataset == dataset
        )
        return [read for read in map(_to_read, self._db.execute(query)) if key in (read.keys or ())]

    def find_inputs(self, attempt_ids: Iterable[str]) -> Mapping[str, set[SnapshotRef]]:
        return lineage_store.find_inputs(self._db, attempt_ids)

    def find_pinned_schemas(self, attempt_id: str) -> dict[SnapshotRef, int | None]:
        query = sa.select(pins).where(pins.c.step == attempts.c.step, attempts.c.id == attempt_id)
        return {
            SnapshotRef(row.dataset, row.snapshot): row.schema_id for row in self._db.execute(query)
        }

    def find_skipped_writes(self, table_uuid: str) -> list[SkippedWrite]:
        return [
            SkippedWrite(row.attempt, row.name, key, row.winning_snapshot)
            for row in self._db.execute(_SKIPPED_WRITES, {"uuid": table_uuid})
            for key in decode_list(row.partitions) or [""]
        ]

    def find_external_changes(self, table_uuid: str, since: int) -> list[ExternalChange]:
        query = sa.select(external_changes).where(
            external_changes.c.table_uuid == table_uuid, external_changes.c.position > since
        )
        return [
            ExternalChange(row.position, row.snapshot, RowSet.loads(row.rows))
            for row in self._db.execute(query)
        ]

    def find_recorded_snapshots(self, table_uuid: str, since: int) -> set[int]:
        """Returns the ids of the commits and external changes after the position `since`."""
        queries = [
            sa.select(table.c.snapshot).where(
                table.c.table_uuid == table_uuid, table.c.position > since
            )
            for table in (writes, external_changes)
        ]
        query = sa.union(queries[0].where(writes.c.state.in_(_COMMITTED_STATES)), queries[1])
        return set(self._db.scalars(query))

    def _to_commit(self, row: sa.Row[Any]) -> RecordedCommit:
        key = row.table_uuid, row.snapshot
        if key not in self._commits:
            # A pending intent whose writer died has been committed if anyone has read it.
            was_read = row.state == CommitState.PENDING and row.expired is not None
            self._commits[key] = RecordedCommit(
                to_commit_record(row),
                SnapshotRef(row.dataset, row.snapshot),
                row.position,
                row.attempt,
                to_attempt_info(row),
                was_read or row.state in _COMMITTED_STATES,
                bool(row.expired),
            )
        return self._commits[key]


def read_provenance[T](state: State, query: Callable[[ProvenanceStore], T]) -> T:
    return state.read(lambda db: query(ProvenanceStore(db)))


def add_external_changes(
    db: sa.Connection, table_uuid: str, changes: Collection[ExternalChange]
) -> None:
    rows = [
        {
            "table_uuid": table_uuid,
            "snapshot": change.snapshot_id,
            "position": change.position,
            "rows": change.rows.dumps(),
        }
        for change in changes
    ]
    db.execute(insert_if_absent(external_changes), rows)


def _to_snapshot(row: sa.Row[Any], location: str = "") -> TableSnapshot:
    return TableSnapshot(
        location,
        row.snapshot,
        row.dataset,
        row.table_uuid or "",
        None,
        row.sequence,
        row.timestamp_ms,
    )


def _to_read(row: sa.Row[Any]) -> RecordedRead:
    snapshot = _to_snapshot(row, row.location)
    position = MIN_POSITION if snapshot.snapshot_id == EMPTY_SNAPSHOT_ID else snapshot.position
    snapshot_range, start_position = None, MIN_POSITION
    if row.incremental:
        snapshot_range = SnapshotRange(row.incremental, row.start_snapshot, row.snapshot)
        if row.start_sequence is not None and row.start_snapshot != EMPTY_SNAPSHOT_ID:
            start_position = compute_position(row.start_sequence, row.start_ms)
    return RecordedRead(
        row.attempt,
        snapshot,
        position,
        bool(row.own_table),
        row.filter,
        row.rows,
        row.keys,
        row.key_rows,
        snapshot_range,
        start_position,
    )
