"""Loads the tables of a lake so that one unreadable table doesn't stop the rest."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import ForbiddenError
from pyiceberg.table import Table

from orca_core.errors import InvalidOption, StorageError, UnsupportedTable
from orca_core.iceberg import catalog_client
from orca_core.redaction import redact_secrets


def load_dataset(catalog: Catalog, name: str) -> Table | None:
    """Also returns None for an invalid dataset name, which a catalog or `Ctx.pin` may allow."""
    try:
        return catalog_client.load_table_or_raise(catalog, name)
    except InvalidOption:
        return None


@contextmanager
def collect_table_error(catalog: Catalog, dataset: str, errors: dict[str, str]) -> Iterator[None]:
    """Stores a failure to read `dataset` in `errors`. An outage of the catalog is raised."""
    try:
        yield
    except (StorageError, UnsupportedTable) as error:
        with (
            catalog_client.translate_catalog_errors(catalog, "list its namespaces"),
            suppress(ForbiddenError),
        ):
            catalog.list_namespaces()
        errors[dataset] = redact_secrets(" ".join(str(error).split()))
