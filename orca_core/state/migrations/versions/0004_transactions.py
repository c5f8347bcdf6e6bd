"""Adds rejected writes and the ranges of incremental reads."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column(
        "orca_reads", sa.Column("incremental", sa.Text(), nullable=False, server_default="")
    )
    op.add_column("orca_reads", sa.Column("start_snapshot", sa.BigInteger(), nullable=True))
    op.create_table(
        "orca_rejected_writes",
        sa.Column("attempt", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("location", sa.Text(), nullable=False),
        sa.Column("paths", sa.JSON(), nullable=False),
        sa.Column("rejected", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("attempt", "dataset"),
    )
    op.create_table(
        "orca_dropped_tables",
        sa.Column("table_uuid", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("metadata_location", sa.Text(), nullable=False),
        sa.Column("dropped", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("table_uuid"),
    )
    op.create_table(
        "orca_rollbacks",
        sa.Column("table_uuid", sa.Text(), nullable=False),
        sa.Column("position", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("parent_position", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("table_uuid", "position"),
    )
