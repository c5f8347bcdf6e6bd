"""Alembic's migrations of the state database."""

from pathlib import Path
from threading import Lock

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

# Alembic keeps the migration in progress in module globals.
_migration_lock = Lock()


def upgrade(db: sa.Connection) -> None:
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _migration_lock:
        command.upgrade(config, "head")
