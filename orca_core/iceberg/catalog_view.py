"""The interface of a catalog that maps its tables to those of another catalog."""

from abc import abstractmethod

from pyiceberg.catalog import Catalog
from pyiceberg.table.metadata import TableMetadata

from orca_core.iceberg.compat.sql_tables import TableRequest


class CatalogView(Catalog):
    production: Catalog

    @abstractmethod
    def to_physical_request(self, request: TableRequest) -> TableRequest: ...

    @abstractmethod
    def to_logical_metadata(self, metadata: TableMetadata) -> TableMetadata:
        """Idempotent."""


def get_production_catalog(catalog: Catalog) -> Catalog:
    return catalog.production if isinstance(catalog, CatalogView) else catalog
