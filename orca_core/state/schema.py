"""The state database's tables. Times are seconds since 1970 on the database's clock.

Rows refer to each other by ids that don't repeat after a restore from backup, as counters would.
"""

from typing import Any

import sqlalchemy as sa

REVISION = "0004"
"""The newest migration. Knowing it saves importing Alembic on each start."""
VERSION_TABLE = "orca_version"

metadata = sa.MetaData()


def _define_column(name: str, column_type: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, column_type, **{"nullable": False, **options})


_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_REWINDS = sa.text("rewinds_to IS NOT NULL")

# A live process's lease on a run or an attempt. Taking either over deletes the lease.
leases = sa.Table(
    "orca_leases",
    metadata,
    _define_column("id", sa.Text, primary_key=True),
    _define_column("host", sa.Text),
    _define_column("heartbeat", sa.Double),
    _define_column("stale_after", sa.Double),
)

runs = sa.Table(
    "orca_runs",
    metadata,
    _define_column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    _define_column("token", sa.Text),
    _define_column("pipeline", sa.Text),
    _define_column("key", sa.Text, nullable=True),
    _define_column("key_id", sa.Text, nullable=True),
    _define_column("status", sa.Text),  # running, failed, finished or undone
    _define_column("lease", sa.Text, nullable=True),
    _define_column("started", sa.Double),
    _define_column("ended", sa.Double, nullable=True),
    sa.Index("orca_runs_by_token", "token", unique=True),
    sa.Index("orca_runs_by_key", "key_id", "status"),
    sa.Index("orca_runs_by_status", "status"),
)

steps = sa.Table(
    "orca_steps",
    metadata,
    _define_column("id", sa.Text, primary_key=True),
    _define_column("run", sa.BigInteger),
    _define_column("pipeline", sa.Text),
    _define_column("name", sa.Text),
    _define_column("partition", sa.Text),
    _define_column("started", sa.Double),
    sa.Index("orca_steps_by_run", "run"),
)

attempts = sa.Table(
    "orca_attempts",
    metadata,
    _define_column("id", sa.Text, primary_key=True),
    _define_column("step", sa.Text),
    _define_column("number", sa.Integer),
    _define_column("code", sa.Text),
    _define_column("partitions", sa.Text),
    _define_column("external_id", sa.Text),  # the orchestrator's id for the run that it was part of
    _define_column("lease", sa.Text),
    _define_column("outcome", sa.Text),  # running, succeeded, failed or lost
    _define_column("error", sa.Text),
    _define_column("started", sa.Double),
    _define_column("ended", sa.Double, nullable=True),
    sa.Index("orca_attempts_by_step", "step", "number", unique=True),
    sa.Index("orca_attempts_by_external_id", "external_id"),
    sa.Index("orca_attempts_by_lease", "lease"),
)

declarations = sa.Table(
    "orca_declarations",
    metadata,
    _define_column("pipeline", sa.Text, primary_key=True),
    _define_column("dataset", sa.Text, primary_key=True),
    _define_column("writes", sa.Boolean, primary_key=True),
)

# For each component of a lake that is in a local directory, the host and path that last used it.
locations = sa.Table(
    "orca_folders",
    metadata,
    _define_column("part", sa.Text, primary_key=True),
    _define_column("place", sa.Text),
)

pins = sa.Table(
    "orca_pins",
    metadata,
    _define_column("step", sa.Text, primary_key=True),
    _define_column("location", sa.Text, primary_key=True),
    _define_column("dataset", sa.Text),
    _define_column("snapshot", sa.BigInteger),
    _define_column("table_uuid", sa.Text),
    _define_column("schema_id", sa.Integer, nullable=True),
    _define_column("sequence", sa.BigInteger),
    _define_column("timestamp_ms", sa.BigInteger, nullable=True),
    _define_column("pinned", sa.Double),
    _define_column("released", sa.Boolean, server_default=sa.false()),
)

# One row for each different read by an attempt.
reads = sa.Table(
    "orca_reads",
    metadata,
    _define_column("attempt", sa.Text, primary_key=True),
    _define_column("id", sa.Text, primary_key=True),
    _define_column("location", sa.Text),
    _define_column("dataset", sa.Text),
    _define_column("snapshot", sa.BigInteger),
    _define_column("rows", sa.Text),
    _define_column("keys", sa.Text, nullable=True),
    _define_column("filter", sa.Text),
    _define_column("cell", sa.LargeBinary),
    _define_column("key_rows", sa.Text),
    _define_column("incremental", sa.Text, server_default=""),  # empty, inserts or changes
    _define_column("start_snapshot", sa.BigInteger, nullable=True),  # an incremental read's offset
    sa.Index("orca_reads_by_cell", "dataset", "cell"),
    sa.Index("orca_reads_by_snapshot", "dataset", "snapshot"),
)

# Each snapshot of a dataset that was read or committed. Sequence, then time, is a table's order.
snapshots = sa.Table(
    "orca_snapshots",
    metadata,
    _define_column("id", _SERIAL, primary_key=True),
    _define_column("dataset", sa.Text),
    _define_column("snapshot", sa.BigInteger),
    _define_column("table_uuid", sa.Text),
    _define_column("sequence", sa.BigInteger),
    _define_column("timestamp_ms", sa.BigInteger),
    _define_column("expired", sa.Boolean),
    sa.Index("orca_snapshots_by_id", "dataset", "snapshot", unique=True),
    sa.Index("orca_snapshots_by_time", "dataset", "timestamp_ms", "id"),
)

# One row for the attempt that made a snapshot, and one for each that recognised it.
commits = sa.Table(
    "orca_commits",
    metadata,
    _define_column("id", _SERIAL, primary_key=True),
    _define_column("attempt", sa.Text),
    _define_column("location", sa.Text),
    _define_column("dataset", sa.Text),
    _define_column("snapshot", sa.BigInteger),
    sa.Index("orca_commits_by_attempt", "attempt", "location", "snapshot", unique=True),
    sa.Index("orca_commits_by_snapshot", "dataset", "snapshot", "id"),
)

# A commit's intent, which becomes its record. The columns before `detail` are there to search by.
writes = sa.Table(
    "orca_writes",
    metadata,
    _define_column("table_uuid", sa.Text, primary_key=True),
    _define_column("snapshot", sa.BigInteger, primary_key=True, autoincrement=False),
    _define_column("dataset", sa.Text),
    _define_column("attempt", sa.Text),
    _define_column("family", sa.Text),
    _define_column("key_id", sa.Text),  # empty unless it holds exactly one key
    _define_column("kind", sa.Text),
    _define_column("started", sa.BigInteger),
    _define_column("state", sa.Text),
    _define_column("retired_by", sa.BigInteger, nullable=True),
    _define_column("intended", sa.Double),
    _define_column("position", sa.BigInteger),
    _define_column("cell", sa.LargeBinary),
    _define_column(
        "rewinds_to", sa.BigInteger, nullable=True
    ),  # its parent's position, after a rollback
    _define_column("detail", sa.JSON),
    _define_column("acknowledgement", sa.Text, server_default=""),
    sa.Index("orca_writes_by_acknowledgement", "table_uuid", "acknowledgement", "key_id"),
    sa.Index("orca_writes_in_order", "table_uuid", "position"),
    sa.Index("orca_writes_by_cell", "table_uuid", "cell", "position"),
    sa.Index("orca_writes_by_key", "table_uuid", "key_id", "position"),
    sa.Index(
        "orca_writes_that_rewind",
        "table_uuid",
        "rewinds_to",
        sqlite_where=_REWINDS,
        postgresql_where=_REWINDS,
    ),
    sa.Index("orca_writes_by_family", "table_uuid", "family", "key_id"),
    sa.Index("orca_writes_by_start", "table_uuid", "kind", "started"),
    sa.Index("orca_writes_by_state", "table_uuid", "state"),
    sa.Index("orca_writes_by_attempt", "attempt"),
)

# A write that omitted some or all of its rows in favour of a later run's commit.
skipped_writes = sa.Table(
    "orca_skipped_writes",
    metadata,
    _define_column("table_uuid", sa.Text, primary_key=True),
    _define_column("winning_snapshot", sa.BigInteger, primary_key=True, autoincrement=False),
    _define_column("attempt", sa.Text, primary_key=True),
    _define_column("dataset", sa.Text),
    _define_column("partitions", sa.Text),
)

# The changes of commits that have no record, saved before expiry deletes their manifests.
external_changes = sa.Table(
    "orca_external_changes",
    metadata,
    _define_column("table_uuid", sa.Text, primary_key=True),
    _define_column("snapshot", sa.BigInteger, primary_key=True, autoincrement=False),
    _define_column("position", sa.BigInteger),
    _define_column("rows", sa.Text),  # every row that it may have changed; none for a compaction
)

# The Parquet files of rows that failed a pre-commit check.
rejected_writes = sa.Table(
    "orca_rejected_writes",
    metadata,
    _define_column("attempt", sa.Text, primary_key=True),
    _define_column("dataset", sa.Text, primary_key=True),
    _define_column("location", sa.Text),
    _define_column("paths", sa.JSON),
    _define_column("rejected", sa.Double),
)

# A dropped table whose files remain. The catalog no longer knows where they are.
dropped_tables = sa.Table(
    "orca_dropped_tables",
    metadata,
    _define_column("table_uuid", sa.Text, primary_key=True),
    _define_column("dataset", sa.Text),
    _define_column("metadata_location", sa.Text),
    _define_column("dropped", sa.Double),
)

# A snapshot committed after a rollback. No commit between it and its parent is an ancestor.
rollbacks = sa.Table(
    "orca_rollbacks",
    metadata,
    _define_column("table_uuid", sa.Text, primary_key=True),
    _define_column("position", sa.BigInteger, primary_key=True, autoincrement=False),
    _define_column("parent_position", sa.BigInteger),
)
