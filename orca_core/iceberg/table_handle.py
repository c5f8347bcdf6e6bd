"""A table's identifier in its catalog, whether or not the table exists."""

from dataclasses import dataclass

from pyiceberg.catalog import Catalog
from pyiceberg.schema import Schema
from pyiceberg.table import StaticTable, Table

from orca_core.iceberg import catalog_client
from orca_core.iceberg.pending_tables import is_pending_table


@dataclass(frozen=True)
class TableHandle:
    catalog: Catalog
    identifier: str | tuple[str, ...]
    """A dataset name, or the identifier of a table that the user passed as an object."""
    static_table: StaticTable | None = None

    @property
    def dataset(self) -> str:
        """Empty for a table outside the warehouse."""
        return self.identifier if isinstance(self.identifier, str) else ""

    def __str__(self) -> str:
        return self.dataset or ".".join(self.identifier)

    def load_schema(self) -> Schema | None:
        table = self.load_table()
        return table.schema() if table else None

    def load_table(self) -> Table | None:
        table = self.static_table or catalog_client.load_table(self.catalog, self.identifier)
        return None if table and self.dataset and is_pending_table(table) else table
