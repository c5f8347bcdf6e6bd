"""Commits several tables atomically, which PyIceberg's SQL and REST catalogs don't offer."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.table import CommitTableRequest, Table, TableIdentifier

from orca_core.iceberg.compat import sql_tables
from orca_core.iceberg.compat.sql_tables import TableRequest

if TYPE_CHECKING:
    from pyiceberg.catalog.rest import RestCatalog

_TRANSACTION_ENDPOINT = "transactions/commit"


def supports_transactions(catalog: Catalog) -> bool:
    if sql_tables.get_engine(catalog):
        return True
    endpoints = getattr(catalog, "_supported_endpoints", ())
    return any(endpoint.path.endswith(_TRANSACTION_ENDPOINT) for endpoint in endpoints)


def commit_tables(catalog: Catalog, requests: Sequence[TableRequest]) -> list[Table] | None:
    """Returns the new metadata, or None for a REST catalog, whose response has none."""
    if engine := sql_tables.get_engine(catalog):
        return sql_tables.commit_tables(engine, cast(MetastoreCatalog, catalog), requests)
    _commit_rest_tables(cast("RestCatalog", catalog), requests)
    return None


def _commit_rest_tables(catalog: RestCatalog, requests: Sequence[TableRequest]) -> None:
    # Importing the REST client takes longer than a small commit.
    from pyiceberg.catalog.rest.response import _handle_non_200_response
    from requests import HTTPError

    changes = []
    for request in requests:
        *namespace, name = request.table.name()
        change = CommitTableRequest(
            identifier=TableIdentifier(namespace=namespace, name=name),  # type: ignore[arg-type]
            requirements=request.requirements,
            updates=request.updates,
        )
        changes.append(json.loads(change.model_dump_json()))
    body = json.dumps({"table-changes": changes}).encode()
    response = catalog._session.post(catalog.url(_TRANSACTION_ENDPOINT), data=body)
    try:
        response.raise_for_status()
    except HTTPError as error:
        errors_by_status = {404: iceberg.NoSuchTableError, 409: iceberg.CommitFailedException}
        _handle_non_200_response(error, errors_by_status)
