"""Loads the table that a user has named."""

from pyiceberg.catalog import Catalog
from pyiceberg.table import Table

from orca_core.errors import InvalidOption, NoSuchDataset
from orca_core.iceberg import catalog_client
from orca_core.validation import suggest_name


def find_table(catalog: Catalog, dataset: str) -> Table | None:
    """Returns None if the table doesn't exist, or if `dataset` lacks a namespace."""
    if not isinstance(dataset, str):
        raise InvalidOption(f'dataset must be a "namespace.table" string, got {dataset!r}.')
    return catalog_client.load_table(catalog, dataset) if "." in dataset else None


def load_existing_table(catalog: Catalog, dataset: str) -> Table:
    if (table := find_table(catalog, dataset)) is None:
        raise build_missing_table_error(catalog, dataset)
    return table


def build_missing_table_error(catalog: Catalog, dataset: str) -> NoSuchDataset:
    names = [".".join(name) for name in catalog_client.list_tables(catalog)]
    qualified_names = (name for name in names if name.lower().endswith(f".{dataset.lower()}"))
    hint = suggest_name(next(qualified_names, dataset), names) or " `orca datasets` lists them."
    return NoSuchDataset(f"There is no table {dataset!r}.{hint}")
