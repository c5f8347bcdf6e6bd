"""The host and path that last used each local component of a lake."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from orca_core.state import schema
from orca_core.state.database import acquire_lock

_TABLE = schema.metadata.tables["orca_folders"]


@dataclass(frozen=True)
class SqlLocationRegistry:
    db: sa.Connection

    def acquire_lock(self) -> None:
        acquire_lock(self.db, "folders")

    def get_locations(self, names: Sequence[str]) -> dict[str, str]:
        rows = self.db.execute(_TABLE.select())
        return {row.part: row.place for row in rows if row.part in names}

    def set_locations(self, locations: Mapping[str, str]) -> None:
        for name, location in locations.items():
            self.db.execute(_TABLE.delete().where(_TABLE.c.part == name))
            self.db.execute(_TABLE.insert(), {"part": name, "place": location})
