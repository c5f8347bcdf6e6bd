"""Which properties may be pickled. PyIceberg merges a catalog's own into each FileIO's."""

import re
from collections.abc import Mapping
from typing import Any

from pyiceberg.io import PY_IO_IMPL, S3_ACCESS_KEY_ID, S3_SIGNER, FileIO, load_file_io
from pyiceberg.table import TableProperties

from orca_core.errors import InvalidOption
from orca_core.iceberg.vended_credentials import VendedFileIO
from orca_core.redaction import redact_secrets

_FILE_STORE_PROPERTY = re.compile(
    r"(?:s3|client|adls|gcs|hdfs|hf|oss)\..+|py-io-impl|buffer-size|DEFAULT_(?:SCHEME|NETLOC)"
)
_FILE_FORMAT_PREFIXES = ("write.", "read.", "schema.")
_CATALOG_PROPERTY = re.compile(
    r"^(?:header|auth|rest|ssl|glue|dynamodb|hive|gcp|jdbc)\b|^(?:uri|ugi)$"
    r"|oauth|password|secret|token|credential",
    re.IGNORECASE,
)


def remove_catalog_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """For code whose property names are unknown: drops catalog settings and credentials."""
    return {
        name: value
        for name, value in properties.items()
        if _FILE_STORE_PROPERTY.fullmatch(name)
        or name.startswith(_FILE_FORMAT_PREFIXES)
        or not (_CATALOG_PROPERTY.search(name) or redact_secrets(str(value)) != str(value))
    }


def select_file_properties(table_properties: Mapping[str, str]) -> dict[str, str]:
    """The table properties that reading and writing its files depend on."""
    if TableProperties.WRITE_PY_LOCATION_PROVIDER_IMPL in table_properties:
        return remove_catalog_properties(table_properties)
    return {
        name: value
        for name, value in table_properties.items()
        if name.startswith(_FILE_FORMAT_PREFIXES)
    }


def create_worker_file_io(io: FileIO) -> FileIO:
    """A FileIO of the same class, with no catalog property and no cached file system."""
    if isinstance(io, VendedFileIO):
        return io.copy_with_properties(_select_worker_properties)
    if hasattr(io, "get_fs") and io.properties.get(S3_SIGNER):
        if S3_ACCESS_KEY_ID not in io.properties:
            raise InvalidOption(
                f"A table with {S3_SIGNER} set can't be pickled for workers: remote signing needs "
                "the catalog's credentials, which stay in this process. Let the catalog vend "
                f"credentials, or set {S3_ACCESS_KEY_ID} and its secret for the workers to use."
            )
        return load_file_io(_select_worker_properties(io.properties), "s3://")
    if not type(io).__module__.startswith("pyiceberg."):
        return type(io)(remove_catalog_properties(io.properties))
    return type(io)(_select_store_properties(io.properties))


def _select_store_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in properties.items() if _FILE_STORE_PROPERTY.fullmatch(name)
    }


def _select_worker_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Also drops the signer, whose endpoint may contain a token."""
    selected = _select_store_properties(properties)
    if selected.get(S3_SIGNER):
        selected.pop(PY_IO_IMPL, None)
    elif not selected.get(PY_IO_IMPL, "pyiceberg.").startswith("pyiceberg."):
        selected = remove_catalog_properties(properties)
    return {name: value for name, value in selected.items() if not name.startswith(S3_SIGNER)}
