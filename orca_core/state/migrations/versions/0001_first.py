"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "orca_attempts",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("code", sa.Text(), nullable=False),
        sa.Column("partitions", sa.Text(), nullable=False),
        sa.Column("external_id", sa.Text(), nullable=False),
        sa.Column("lease", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.Column("ended", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("orca_attempts_by_external_id", "orca_attempts", ["external_id"])
    op.create_index("orca_attempts_by_lease", "orca_attempts", ["lease"])
    op.create_index("orca_attempts_by_step", "orca_attempts", ["step", "number"], unique=True)
    op.create_table(
        "orca_commits",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("attempt", sa.Text(), nullable=False),
        sa.Column("location", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "orca_commits_by_attempt", "orca_commits", ["attempt", "location", "snapshot"], unique=True
    )
    op.create_index("orca_commits_by_snapshot", "orca_commits", ["dataset", "snapshot", "id"])
    op.create_table(
        "orca_declarations",
        sa.Column("pipeline", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("writes", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("pipeline", "dataset", "writes"),
    )
    op.create_table(
        "orca_folders",
        sa.Column("part", sa.Text(), nullable=False),
        sa.Column("place", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("part"),
    )
    op.create_table(
        "orca_leases",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("heartbeat", sa.Double(), nullable=False),
        sa.Column("stale_after", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "orca_pins",
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("location", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.BigInteger(), nullable=False),
        sa.Column("table_uuid", sa.Text(), nullable=False),
        sa.Column("schema_id", sa.Integer(), nullable=True),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("timestamp_ms", sa.BigInteger(), nullable=True),
        sa.Column("pinned", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("step", "location"),
    )
    op.create_table(
        "orca_reads",
        sa.Column("attempt", sa.Text(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("location", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.BigInteger(), nullable=False),
        sa.Column("rows", sa.Text(), nullable=False),
        sa.Column("keys", sa.Text(), nullable=True),
        sa.Column("filter", sa.Text(), nullable=False),
        sa.Column("cell", sa.LargeBinary(), nullable=False),
        sa.Column("key_rows", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("attempt", "id"),
    )
    op.create_index("orca_reads_by_cell", "orca_reads", ["dataset", "cell"])
    op.create_index("orca_reads_by_snapshot", "orca_reads", ["dataset", "snapshot"])
    op.create_table(
        "orca_runs",
        sa.Column("number", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("pipeline", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("key_id", sa.Text(), nullable=True),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("lease", sa.Text(), nullable=True),
        sa.Column("started", sa.Double(), nullable=False),
        sa.Column("ended", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("number"),
    )
    op.create_index("orca_runs_by_key", "orca_runs", ["key_id", "status"])
    op.create_index("orca_runs_by_status", "orca_runs", ["status"])
    op.create_index("orca_runs_by_token", "orca_runs", ["token"], unique=True)
    op.create_table(
        "orca_snapshots",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.BigInteger(), nullable=False),
        sa.Column("table_uuid", sa.Text(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("timestamp_ms", sa.BigInteger(), nullable=False),
        sa.Column("expired", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("orca_snapshots_by_id", "orca_snapshots", ["dataset", "snapshot"], unique=True)
    op.create_index("orca_snapshots_by_time", "orca_snapshots", ["dataset", "timestamp_ms", "id"])
    op.create_table(
        "orca_steps",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("run", sa.BigInteger(), nullable=False),
        sa.Column("pipeline", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("partition", sa.Text(), nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("orca_steps_by_run", "orca_steps", ["run"])
    op.create_table(
        "orca_writes",
        sa.Column("table_uuid", sa.Text(), nullable=False),
        sa.Column("snapshot", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("attempt", sa.Text(), nullable=False),
        sa.Column("family", sa.Text(), nullable=False),
        sa.Column("key_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("started", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("retired_by", sa.BigInteger(), nullable=True),
        sa.Column("intended", sa.Double(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("cell", sa.LargeBinary(), nullable=False),
        sa.Column("rewinds_to", sa.BigInteger(), nullable=True),
        sa.Column("detail", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("table_uuid", "snapshot"),
    )
    op.create_index("orca_writes_in_order", "orca_writes", ["table_uuid", "position"])
    op.create_index("orca_writes_by_cell", "orca_writes", ["table_uuid", "cell", "position"])
    op.create_index("orca_writes_by_key", "orca_writes", ["table_uuid", "key_id", "position"])
    rewinds = sa.text("rewinds_to IS NOT NULL")
    op.create_index(
        "orca_writes_that_rewind",
        "orca_writes",
        ["table_uuid", "rewinds_to"],
        sqlite_where=rewinds,
        postgresql_where=rewinds,
    )
    op.create_index("orca_writes_by_attempt", "orca_writes", ["attempt"])
    op.create_index("orca_writes_by_family", "orca_writes", ["table_uuid", "family", "key_id"])
    op.create_index("orca_writes_by_start", "orca_writes", ["table_uuid", "kind", "started"])
    op.create_index("orca_writes_by_state", "orca_writes", ["table_uuid", "state"])
