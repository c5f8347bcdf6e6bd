"""Detects which datasets' lineage records have changed, and finds the datasets next to them.

Versions are counts of index entries. A highest id would miss a transaction that commits late, and
a counter would be a row that every writer locks.
"""

from collections import defaultdict

import sqlalchemy as sa

from orca_core.state.schema import (
    attempts,
    external_changes,
    leases,
    reads,
    rollbacks,
    runs,
    skipped_writes,
    snapshots,
    writes,
)

_COUNT = sa.func.count()
_GLOBAL_VERSION = sa.select(
    *(
        query.scalar_subquery()
        for query in (
            sa.select(_COUNT).select_from(external_changes),
            sa.select(_COUNT).select_from(rollbacks),
            sa.select(_COUNT).where(runs.c.status == "undone"),
            # Runs are numbered consecutively, so this counts the pruned ones.
            sa.select(sa.func.coalesce(sa.func.max(runs.c.number), 0) - _COUNT),
        )
    )
)
_counts_by_state = (
    sa.select(writes.c.table_uuid, writes.c.state, _COUNT.label("row_count"))
    .group_by(writes.c.table_uuid, writes.c.state)
    .subquery()
)
_DATASET_OF_TABLE = (
    sa.select(writes.c.dataset)
    .where(writes.c.table_uuid == _counts_by_state.c.table_uuid)
    .order_by(writes.c.position.desc())
    .limit(1)
)
_RUNNING_ATTEMPTS = sa.select(attempts.c.id).where(
    attempts.c.lease.in_(sa.select(leases.c.id)), attempts.c.outcome == "running"
)
_READ_COUNT = sa.select(_COUNT).where(reads.c.attempt == writes.c.attempt)
_DATASET_VERSIONS = {
    "writes": sa.select(_DATASET_OF_TABLE.scalar_subquery(), _counts_by_state),
    # The first read of a snapshot can prove that a pending intent was committed.
    "snapshots": sa.select(snapshots.c.dataset, _COUNT).group_by(snapshots.c.dataset),
    "skipped": sa.select(skipped_writes.c.dataset, _COUNT).group_by(skipped_writes.c.dataset),
    # An attempt can read more after its commit.
    "running": sa.select(writes.c.dataset, writes.c.attempt, _READ_COUNT.scalar_subquery())
    .where(writes.c.attempt.in_(_RUNNING_ATTEMPTS))
    .distinct(),
}

_DATASET = sa.bindparam("dataset", type_=sa.Text)
_READERS = sa.select(reads.c.attempt).where(reads.c.dataset == _DATASET)
_CONSUMERS = sa.union(
    *(
        sa.select(table.c.dataset).where(table.c.attempt.in_(_READERS))
        for table in (writes, skipped_writes)
    )
)
_TABLE_UUIDS = sa.select(snapshots.c.table_uuid).where(snapshots.c.dataset == _DATASET)
_WRITERS = sa.union_all(
    sa.select(writes.c.attempt).where(writes.c.table_uuid.in_(_TABLE_UUIDS)),
    sa.select(skipped_writes.c.attempt).where(skipped_writes.c.dataset == _DATASET),
)
_INPUTS = sa.select(reads.c.dataset).where(reads.c.attempt.in_(_WRITERS)).distinct()


def load_global_version(db: sa.Connection) -> str:
    """Changes with the rare events that can affect any dataset: undo, rollback and pruning."""
    return str(tuple(db.execute(_GLOBAL_VERSION).one()))


def load_dataset_versions(db: sa.Connection) -> dict[str, str]:
    """A dataset's version changes with its commits, their states, and their attempts' reads."""
    parts = defaultdict(list)
    for name, query in _DATASET_VERSIONS.items():
        for dataset, *values in db.execute(query):
            parts[dataset].append(f"{name}{values}")
    return {dataset: "".join(sorted(values)) for dataset, values in parts.items()}


def find_consumer_datasets(db: sa.Connection, dataset: str) -> set[str]:
    return set(db.scalars(_CONSUMERS, {"dataset": dataset})) - {""}


def find_input_datasets(db: sa.Connection, dataset: str) -> set[str]:
    return set(db.scalars(_INPUTS, {"dataset": dataset})) - {""}
