"""Adds acknowledgements, released pins and skipped writes."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column(
        "orca_writes", sa.Column("acknowledgement", sa.Text(), nullable=False, server_default="")
    )
    op.create_index(
        "orca_writes_by_acknowledgement", "orca_writes", ["table_uuid", "acknowledgement", "key_id"]
    )
    op.add_column(
        "orca_pins", sa.Column("released", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_table(
        "orca_skipped_writes",
        sa.Column("table_uuid", sa.Text(), nullable=False),
        sa.Column("winning_snapshot", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("attempt", sa.Text(), nullable=False),
        sa.Column("dataset", sa.Text(), nullable=False),
        sa.Column("partitions", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("table_uuid", "winning_snapshot", "attempt"),
    )
