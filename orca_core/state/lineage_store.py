"""Snapshot-level lineage in SQL: traversals and listings.

Queries are chains of index lookups, with subqueries where a planner without statistics would scan
a table for a join. Traversals are recursive CTEs, whose UNION keeps one row per commit and depth,
so their cost grows with the edges and not the paths.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import batched
from typing import Any

import sqlalchemy as sa

from orca_core.model.lineage import Commit, ConsumedRange, Flow, Made, SnapshotRef
from orca_core.model.provenance import AttemptInfo
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.model.summary import decode_list
from orca_core.state.schema import attempts, commits, declarations, reads, snapshots, steps

_MAX_PARAMETERS = 5000

ATTEMPT_COLUMNS = (
    steps.c.pipeline,
    steps.c.run,
    steps.c.name.label("step"),
    steps.c.partition,
    attempts.c.number,
    attempts.c.code,
    attempts.c.partitions,
    attempts.c.external_id,
    attempts.c.ended,
)
"""The columns that identify an attempt."""


def join_attempt(query: sa.Select[Any], attempt: sa.ColumnElement[str]) -> sa.Select[Any]:
    """Adds `ATTEMPT_COLUMNS` to a query. SQLite keeps outer joins in the order given."""
    joined = query.outerjoin(attempts, attempts.c.id == attempt)
    return joined.outerjoin(steps, steps.c.id == attempts.c.step).add_columns(*ATTEMPT_COLUMNS)


def select_first_commit(
    dataset: sa.ColumnElement[str], snapshot: sa.ColumnElement[int]
) -> sa.ScalarSelect[int]:
    """Selects a snapshot's first commit row. Later ones are of attempts that recognised it."""
    first = commits.alias()
    # Adding 0 keeps Postgres from scanning the primary key for the minimum.
    min_id = sa.select(sa.func.min(first.c.id + sa.literal_column("0")))
    min_id = min_id.where(first.c.dataset == dataset, first.c.snapshot == snapshot)
    return min_id.correlate_except(first).scalar_subquery()


def select_is_expired(table: sa.FromClause) -> sa.Label[bool]:
    query = sa.select(snapshots.c.expired).where(
        snapshots.c.dataset == table.c.dataset, snapshots.c.snapshot == table.c.snapshot
    )
    return query.correlate_except(snapshots).scalar_subquery().label("expired")


def execute_in_batches(
    db: sa.Connection, query: sa.Select[Any], ids: Collection[Any]
) -> Iterator[sa.Row[Any]]:
    """Executes a query that has the expanding parameter `ids`, for any number of them."""
    for batch in batched(ids, _MAX_PARAMETERS, strict=False):
        yield from db.execute(query, {"ids": batch})


_DATASET = sa.bindparam("dataset", type_=sa.Text)
_SNAPSHOT = sa.bindparam("snapshot", type_=sa.BigInteger)
_DEPTH = sa.bindparam("depth", type_=sa.BigInteger)
_ONE = sa.literal_column("1", sa.Integer)


def _select_commits(depth: sa.ColumnElement[int]) -> sa.Select[Any]:
    columns = commits.c.id, commits.c.attempt, commits.c.dataset, commits.c.snapshot
    return sa.select(*columns, depth.label("depth")).where(commits.c.dataset != "")


def _select_nearest(traversal: sa.CTE) -> sa.Select[Any]:
    """Selects each commit at its minimum depth, up to one past the limit to detect truncation."""
    columns = traversal.c.id, traversal.c.attempt, traversal.c.dataset, traversal.c.snapshot
    nearest = sa.select(*columns, sa.func.min(traversal.c.depth).label("depth")).group_by(*columns)
    subquery = nearest.subquery()
    query = join_attempt(
        sa.select(subquery, select_is_expired(subquery)).select_from(subquery), subquery.c.attempt
    )
    return query.order_by(subquery.c.depth, subquery.c.id)


def _build_upstream_query() -> sa.Select[Any]:
    first = _select_commits(sa.literal_column("0")).where(
        commits.c.id == select_first_commit(_DATASET, _SNAPSHOT)
    )
    traversal = first.cte("walk", recursive=True)
    inputs = (
        _select_commits(traversal.c.depth + _ONE)
        .join_from(traversal, reads, reads.c.attempt == traversal.c.attempt)
        .join(commits, commits.c.id == select_first_commit(reads.c.dataset, reads.c.snapshot))
        .where(traversal.c.depth <= _DEPTH)
    )
    return _select_nearest(traversal.union(inputs))


def _build_downstream_query() -> sa.Select[Any]:
    first = (
        _select_commits(_ONE)
        .join_from(reads, commits, commits.c.attempt == reads.c.attempt)
        .where(reads.c.dataset == _DATASET, reads.c.snapshot == _SNAPSHOT)
    )
    traversal = first.cte("walk", recursive=True)
    is_read = (reads.c.dataset == traversal.c.dataset) & (reads.c.snapshot == traversal.c.snapshot)
    outputs = (
        _select_commits(traversal.c.depth + _ONE)
        .join_from(traversal, reads, is_read)
        .join(commits, commits.c.attempt == reads.c.attempt)
        .where(traversal.c.depth <= _DEPTH)
    )
    return _select_nearest(traversal.union(outputs))


_UPSTREAM, _DOWNSTREAM = _build_upstream_query(), _build_downstream_query()
_INPUTS = sa.select(reads.c.attempt, reads.c.dataset, reads.c.snapshot).where(
    reads.c.attempt.in_(sa.bindparam("ids", expanding=True))
)
_RANGES = (
    sa.select(commits.c.snapshot, reads.c.dataset, reads.c.start_snapshot, reads.c.snapshot)
    .add_columns(reads.c.incremental)
    .outerjoin_from(commits, reads, reads.c.attempt == commits.c.attempt)
    .where(commits.c.snapshot.in_(sa.bindparam("ids", expanding=True)), reads.c.incremental != "")
    .order_by(commits.c.id, reads.c.dataset)
)


_CLOCK_SKEW_SNAPSHOT_COUNT = 100
"""Other engines' timestamps can be out of order, so this many are compared by sequence number."""

_NEWEST_FIRST = (
    sa.select(snapshots)
    .where(snapshots.c.dataset == sa.bindparam("dataset"))
    .order_by(snapshots.c.timestamp_ms.desc(), snapshots.c.id.desc())
    .limit(sa.bindparam("limit"))
)
_FIRST_COMMIT = select_first_commit(snapshots.c.dataset, snapshots.c.snapshot)
_WAS_READ = sa.exists().where(
    reads.c.dataset == snapshots.c.dataset, reads.c.snapshot == snapshots.c.snapshot
)
# Maintenance also lists other engines' snapshots, as it expires them.
_READ_OR_COMMITTED = _NEWEST_FIRST.where(_FIRST_COMMIT.is_not(None) | _WAS_READ)
_committed = (
    _NEWEST_FIRST.add_columns(_FIRST_COMMIT.label("commit_id"))
    .where(_FIRST_COMMIT.is_not(None))
    .subquery()
)
_COMMITS = join_attempt(
    sa.select(_committed).outerjoin(commits, commits.c.id == _committed.c.commit_id),
    commits.c.attempt,
).order_by(_committed.c.timestamp_ms.desc(), _committed.c.id.desc())
_COUNT = sa.select(sa.func.count(commits.c.snapshot.distinct())).where(
    commits.c.dataset == sa.bindparam("dataset")
)
_FLOWS = sa.select(declarations.c.pipeline, declarations.c.dataset, declarations.c.writes).where(
    declarations.c.pipeline.not_in(["orca.checkpoint", "orca.undo", "orca.upkeep"])
)


def _select_distinct_datasets(table: sa.Table) -> sa.Select[tuple[str]]:
    """Emulates an index skip scan."""
    minimum = sa.select(sa.func.min(table.c.dataset).label("name"))
    names = minimum.where(table.c.dataset > "").cte(f"{table.name}_names", recursive=True)
    following = minimum.where(table.c.dataset > names.c.name).scalar_subquery()
    names = names.union_all(sa.select(following).where(names.c.name.is_not(None)))
    return sa.select(names.c.name).where(names.c.name.is_not(None))


_DATASET_NAMES = sa.union(
    _select_distinct_datasets(snapshots),
    _select_distinct_datasets(reads),
    sa.select(declarations.c.dataset),
)


def traverse_snapshots(
    db: sa.Connection, start: SnapshotRef, depth: int, *, is_forward: bool
) -> tuple[list[Made], set[SnapshotRef]]:
    """Returns the snapshots within `depth`, and those at `depth + 1`."""
    nearest: dict[SnapshotRef, sa.Row[Any]] = {}
    parameters = {"dataset": start.dataset, "snapshot": start.snapshot, "depth": depth}
    for row in db.execute(_DOWNSTREAM if is_forward else _UPSTREAM, parameters):
        nearest.setdefault(SnapshotRef(row.dataset, row.snapshot), row)
    rows = {ref: row for ref, row in nearest.items() if row.depth <= depth}
    inputs = find_inputs(db, (row.attempt for row in rows.values()))
    nodes = [
        to_attempt_info(row).to_made(
            ref, row.depth, inputs[row.attempt], decode_list(row.partitions), bool(row.expired)
        )
        for ref, row in rows.items()
    ]
    return nodes, nearest.keys() - rows.keys()


def find_inputs(db: sa.Connection, attempt_ids: Iterable[str]) -> Mapping[str, set[SnapshotRef]]:
    inputs = defaultdict(set)
    for attempt_id, dataset, snapshot_id in execute_in_batches(db, _INPUTS, set(attempt_ids)):
        if dataset and snapshot_id != EMPTY_SNAPSHOT_ID:
            inputs[attempt_id].add(SnapshotRef(dataset, snapshot_id))
    return inputs


def find_consumed_ranges(db: sa.Connection, refs: Collection[SnapshotRef]) -> list[ConsumedRange]:
    snapshot_ids = defaultdict(list)
    for ref in refs:
        snapshot_ids[ref.dataset].append(ref.snapshot)
    ranges = (
        ConsumedRange(
            SnapshotRef(dataset, output_id),
            SnapshotRef(source, start_id),
            SnapshotRef(source, end_id),
            mode,
        )
        for dataset, ids in snapshot_ids.items()
        for output_id, source, start_id, end_id, mode in execute_in_batches(
            db, _RANGES.where(commits.c.dataset == dataset), ids
        )
    )
    return list(dict.fromkeys(ranges))


def find_locations(db: sa.Connection, attempt_ids: Collection[str]) -> dict[SnapshotRef, str]:
    """Returns the table location of each snapshot that the attempts read or committed."""
    return {
        SnapshotRef(dataset, snapshot_id): location
        for table in (reads, commits)
        for dataset, snapshot_id, location in execute_in_batches(
            db,
            sa.select(table.c.dataset, table.c.snapshot, table.c.location).where(
                table.c.attempt.in_(sa.bindparam("ids", expanding=True))
            ),
            attempt_ids,
        )
    }


def list_dataset_names(db: sa.Connection) -> list[str]:
    return sorted(db.scalars(_DATASET_NAMES))


def find_latest_snapshot(db: sa.Connection, dataset: str) -> int:
    parameters = {"dataset": dataset, "limit": _CLOCK_SKEW_SNAPSHOT_COUNT}
    if not (rows := db.execute(_READ_OR_COMMITTED, parameters).all()):
        return EMPTY_SNAPSHOT_ID
    same_table = (row for row in rows if row.table_uuid == rows[0].table_uuid)
    return int(max(same_table, key=lambda row: row.sequence).snapshot)


def is_snapshot_recorded(db: sa.Connection, ref: SnapshotRef) -> bool:
    query = _READ_OR_COMMITTED.where(snapshots.c.snapshot == ref.snapshot).order_by(None)
    return db.execute(query, {"dataset": ref.dataset, "limit": 1}).first() is not None


def list_commits(db: sa.Connection, dataset: str, limit: int) -> list[Commit]:
    return [
        to_attempt_info(row).to_commit(row.snapshot, decode_list(row.partitions), bool(row.expired))
        for row in db.execute(_COMMITS, {"dataset": dataset, "limit": limit})
    ]


def count_commits(db: sa.Connection, dataset: str) -> int:
    return db.execute(_COUNT, {"dataset": dataset}).scalar_one()


def list_flows(db: sa.Connection) -> list[Flow]:
    return [Flow(*row) for row in db.execute(_FLOWS)]


def to_attempt_info(row: sa.Row[Any]) -> AttemptInfo:
    """Converts a row that ends with `ATTEMPT_COLUMNS`."""
    pipeline, run, step, partition, number, code, _, external_id, ended = row[
        -len(ATTEMPT_COLUMNS) :
    ]
    return AttemptInfo(pipeline, run, step, partition, number, code, external_id, ended)
