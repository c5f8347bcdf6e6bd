"""Opens the embedded catalog and configured catalogs."""

import sys
from collections.abc import Mapping
from pathlib import Path

import sqlalchemy as sa
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import (
    Catalog,
    CatalogType,
    MetastoreCatalog,
    infer_catalog_type,
    load_catalog,
)
from pyiceberg.utils.config import Config, merge_config
from sqlalchemy.exc import ArgumentError, DBAPIError

from orca_core.errors import InvalidOption, StorageError
from orca_core.iceberg import response_status
from orca_core.iceberg.compat.sql_catalog import CachingSqlCatalog
from orca_core.iceberg.file_io import parse_local_path, to_local_location

EMBEDDED_NAME = "orca"
_CONFIGURATION_ERRORS = (
    ValueError,
    ArgumentError,
    ImportError,
    iceberg.NoSuchPropertyException,
    iceberg.NotInstalledError,
    iceberg.UnauthorizedError,
    iceberg.ForbiddenError,
    iceberg.OAuthError,
    iceberg.BadRequestError,
)


def open_embedded_catalog(home: Path) -> Catalog:
    """Opens the SQLite catalog in the lake directory `home`."""
    warehouse = home / "warehouse"
    warehouse.mkdir(parents=True, exist_ok=True)
    return CachingSqlCatalog(
        EMBEDDED_NAME,
        uri=sa.URL.create("sqlite", database=str(home / "catalog.db")),  # type: ignore[arg-type]
        warehouse=to_local_location(warehouse),
    )


def normalize_warehouse(catalog: Catalog) -> None:
    """Rewrites a local `warehouse` property to the form in which PyIceberg finds its directory."""
    warehouse = catalog.properties.get("warehouse")
    # For a REST catalog it is a name, which only the server interprets.
    if isinstance(catalog, MetastoreCatalog) and (path := parse_local_path(str(warehouse or ""))):
        # Metadata stores absolute paths, independent of the working directory.
        directory = Path(path).expanduser().absolute()
        is_plain_path = path == str(warehouse) and not directory.drive
        location = str(directory) if is_plain_path else to_local_location(directory)
        catalog.properties["warehouse"] = location


def extend_catalog(catalog: Catalog) -> Catalog:
    """Gives an instance of PyIceberg's `RestCatalog` what `named` would have given it."""
    rest = sys.modules.get("pyiceberg.catalog.rest")
    if rest and type(catalog) is rest.RestCatalog:
        from orca_core.iceberg.compat.rest_catalog import ExtendedRestCatalog

        ExtendedRestCatalog.extend_catalog(catalog)
    return catalog


def named(name: str | None, properties: Mapping[str, str]) -> Catalog:
    """Opens a catalog from PyIceberg's configuration file and environment variables.

    Args:
        name: The catalog's name. None selects PyIceberg's default catalog.
        properties: Catalog properties, which override the configured ones.

    Returns:
        The catalog, to pass as `Lake(catalog=...)`.

    Raises:
        InvalidOption: A property is missing or invalid, a required package is not installed, or
            the catalog rejects the credentials.
        StorageError: The catalog is unreachable.
    """
    config = Config()
    name = name or config.get_default_catalog_name()
    merged = merge_config(config.get_catalog_config(name) or {}, dict(properties))
    try:
        catalog_type = (
            None
            if "py-catalog-impl" in merged
            else merged.get("type") or infer_catalog_type(name, merged)
        )
        type_name = str(getattr(catalog_type, "value", catalog_type)).lower()
        if type_name == CatalogType.REST.value:
            # Importing the REST client takes longer than a small commit.
            from orca_core.iceberg.compat.rest_catalog import ExtendedRestCatalog

            return ExtendedRestCatalog(name, **merged)  # type: ignore[arg-type]
        if type_name != CatalogType.SQL.value:
            return load_catalog(name, **merged)  # type: ignore[arg-type]
        catalog = CachingSqlCatalog(name, **merged)  # type: ignore[arg-type]
        normalize_warehouse(catalog)
        return catalog
    except (*_CONFIGURATION_ERRORS, OSError, DBAPIError, iceberg.RESTError) as error:
        if isinstance(error, _CONFIGURATION_ERRORS) or response_status.is_rejected(error):
            is_boto_missing = isinstance(error, ImportError) and "boto" in str(error)
            remedy = "Install orca-lake[s3]" if is_boto_missing else "Check its properties"
            raise InvalidOption(f'Catalog "{name}" can\'t be opened: {error}. {remedy}.') from None
        raise StorageError(
            f'Catalog "{name}" can\'t be reached: {error}. Check its uri and its server.'
        ) from None
