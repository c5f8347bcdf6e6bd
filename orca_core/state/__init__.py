"""The state database: runs, attempts, pins, intents and commits, on SQLite or Postgres."""

from sqlalchemy import Connection

from orca_core.state.database import State

__all__ = ["Connection", "State"]
"""Other layers only pass a `Connection` on to the stores, to combine them in one transaction."""
