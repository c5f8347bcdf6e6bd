"""What maintenance must know of a catalog's other tables, loaded once per round."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from pyiceberg.typedef import Identifier

from orca_core.commit.checkpoints import load_offsets
from orca_core.errors import CannotTell, OrcaError
from orca_core.iceberg import catalog_client, clones
from orca_core.iceberg.catalog_client import load_table_or_raise
from orca_core.iceberg.environment_catalog import EnvironmentCatalog
from orca_core.maintenance.locations import get_directories


@dataclass(frozen=True)
class TableEntry:
    """Empty for a table that doesn't exist or can't be loaded."""

    directories: Collection[str] = ()
    cloned_uuid: str = ""
    """For a clone, the UUID of production's table."""
    consumed_uuids: Collection[str] = ()
    """The tables that it has offsets in."""


class CatalogIndex:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._entries: dict[Identifier, TableEntry] = {}
        self.load_errors: dict[Identifier, str] = {}

    def iter_entries(self) -> Iterator[tuple[Identifier, TableEntry]]:
        """Lists the tables again, and loads the new ones. In production it includes clones."""
        names = catalog_client.list_tables(self._catalog)
        if not isinstance(self._catalog, EnvironmentCatalog):
            names += clones.list_environment_tables(self._catalog)
        for name in dict.fromkeys(names):
            if name not in self._entries:
                self.reload_table(name)
            yield name, self._entries[name]

    def reload_table(self, name: Identifier) -> Table | None:
        """Returns None if it doesn't exist, and also if it can't be loaded: see `load_errors`."""
        table = None
        self.load_errors.pop(name, None)
        try:
            table = load_table_or_raise(self._catalog, name)
        except OrcaError as error:
            self.load_errors[name] = str(error)
        if table:
            self._entries[name] = _build_entry(table)
        self._entries.setdefault(name, TableEntry())
        return table


def _build_entry(table: Table) -> TableEntry:
    consumed_uuids = set()
    # Such a consumer needs a full refresh, which uses no offset.
    with suppress(CannotTell):
        consumed_uuids = {offset.snapshot.table_uuid for offset in load_offsets(table)}
    cloned_uuid = table.properties.get(clones.SOURCE_UUID_PROPERTY, "")
    return TableEntry(get_directories(table).keys(), cloned_uuid, consumed_uuids)
