"""PyIceberg's REST catalog, with timeouts, storage credentials and the limits of some servers."""

import json
import threading
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, cast, override

import requests
from pydantic import BaseModel, Field
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.rest import RestCatalog, TableResponse
from pyiceberg.catalog.rest.auth import OAuth2AuthManager
from pyiceberg.io import PY_IO_IMPL, S3_ACCESS_KEY_ID, S3_SIGNER, FileIO
from pyiceberg.table import StagedTable, Table
from pyiceberg.typedef import EMPTY_DICT, Identifier, Properties

from orca_core.errors import InvalidOption
from orca_core.iceberg.compat.rest_timeouts import TimeoutTokenProvider, parse_timeouts
from orca_core.iceberg.vended_credentials import Credentials, VendedFileIO, has_temporary_token

_SIGNING_FILE_IO = "orca_core.iceberg.compat.remote_signing.SigningFileIO"
_STATUS_BY_ERROR_TYPE = {
    # Another writer has staged the same table, which replaced this writer's staged one.
    b'"AssignUuidNotAllowed"': HTTPStatus.CONFLICT,
    b'"FailedToSetProperties"': HTTPStatus.BAD_REQUEST,
}
"""Lakekeeper gives a conflict the status 400, and an unsupported property 409."""
_latest = threading.local()
"""Its `response` is the thread's last. PyIceberg discards the field `storage-credentials`."""


class _StorageCredential(BaseModel):
    prefix: str
    config: dict[str, Any]


class _CredentialFields(BaseModel):
    """The fields of a LoadTableResult or LoadCredentialsResponse that hold credentials."""

    config: dict[str, Any] | None = None
    storage_credentials: list[_StorageCredential] | None = Field(None, alias="storage-credentials")


class ExtendedRestCatalog(RestCatalog):
    @classmethod
    def extend_catalog(cls, catalog: Catalog) -> None:
        """Converts an instance of PyIceberg's own class in place, so its tables convert too."""
        catalog.__class__ = cls
        assert isinstance(catalog, cls)
        catalog._configure_session(catalog._session)
        catalog._set_token_timeouts()

    @override
    def _config_headers(self, session: requests.Session) -> None:
        # This precedes the session's first request, which may be for an OAuth2 token.
        super()._config_headers(session)
        self._configure_session(session)

    @override
    def _create_session(self) -> requests.Session:
        session = super()._create_session()
        self._set_token_timeouts()
        return session

    def _configure_session(self, session: requests.Session) -> None:
        vars(session)["request"] = partial(session.request, timeout=parse_timeouts(self.properties))
        session.hooks["response"] += [_store_response, _correct_status]

    def _set_token_timeouts(self) -> None:
        if type(manager := self._auth_manager) is OAuth2AuthManager:
            timeouts = parse_timeouts(self.properties)
            manager.token_provider = TimeoutTokenProvider(manager.token_provider, timeouts)

    @override
    def list_namespaces(self, namespace: str | Identifier = ()) -> list[Identifier]:
        try:
            return list(super().list_namespaces(namespace))
        except iceberg.BadRequestError as error:
            # S3 Tables and Glue have one level of namespaces, and reject the parameter `parent`.
            if namespace and "multipart namespace" in str(error).lower():
                return []
            raise

    @override
    def _create_table(  # type: ignore[override]
        self, *, identifier: str | Identifier, location: str | None, **options: Any
    ) -> TableResponse:
        create_table = partial(super()._create_table, identifier, **options)
        try:
            return create_table(location=location)
        except iceberg.BadRequestError as error:
            # Glue doesn't derive a table's location from its database's.
            if location or "location information cannot be null" not in str(error).lower():
                raise
        *namespace, name = self.identifier_to_tuple(identifier)
        properties = self.load_namespace_properties(tuple(namespace))
        if not (directory := properties.get("location") or properties.get("locationUri")):
            raise InvalidOption(
                f'Catalog "{self.name}" needs a location for the table {name}, and the namespace '
                f'{".".join(namespace)} has none. Set the namespace\'s property "location".'
            )
        return create_table(location=f"{directory.rstrip('/')}/{name}")

    @override
    def _load_file_io(
        self, properties: Properties = EMPTY_DICT, location: str | None = None
    ) -> FileIO:
        merged = {**self.properties, **properties}
        is_enabled = str(merged.get("s3.remote-signing-enabled")).lower() == "true"
        is_requested = merged.get(S3_SIGNER) == "S3V4RestSigner" or (
            is_enabled and not merged.get(S3_SIGNER) and S3_ACCESS_KEY_ID not in merged
        )
        if is_requested and merged.get(PY_IO_IMPL, "pyiceberg.").startswith("pyiceberg."):
            properties = {**properties, PY_IO_IMPL: _SIGNING_FILE_IO}
        return super()._load_file_io(properties, location)

    @override
    def _response_to_table(
        self, identifier_tuple: tuple[str, ...], table_response: TableResponse
    ) -> Table:
        return self._add_credentials(super()._response_to_table(identifier_tuple, table_response))

    @override
    def _response_to_staged_table(
        self, identifier_tuple: tuple[str, ...], table_response: TableResponse
    ) -> StagedTable:
        table = super()._response_to_staged_table(identifier_tuple, table_response)
        return self._add_credentials(table)

    def _add_credentials[T: Table](self, table: T) -> T:
        response: requests.Response | None = vars(_latest).pop("response", None)
        # Most responses have no credentials, and needn't be parsed again.
        markers = (b'"storage-credentials"', b'session-token"', b"sas-token", b"oauth2.token")
        if response is None or not any(marker in response.content for marker in markers):
            return table
        if credentials := _parse_credentials(response):
            creation = None
            if isinstance(table, StagedTable):
                creation = json.loads(cast("bytes", response.request.body)) | {
                    "location": table.location()
                }
            loader = partial(self._load_credentials, table.name(), creation)
            table.io = VendedFileIO(table.io.properties, table.location(), credentials, loader)
        return table

    def _load_credentials(
        self, identifier: Identifier, creation: Mapping[str, Any] | None
    ) -> Credentials:
        """`creation` is the request that staged the table, if the catalog may not have it yet."""
        path = self._split_identifier_for_path(identifier)
        tables_url = self.url("namespaces/{namespace}/tables", **path)
        senders = [partial(self._session.get, f"{tables_url}/{path['table']}")]
        if any(endpoint.path.endswith("/credentials") for endpoint in self._supported_endpoints):
            url = f"{tables_url}/{path['table']}/credentials"
            senders.insert(0, partial(self._session.get, url))
        if creation:
            senders.append(partial(self._session.post, tables_url, json=creation))
        for send_request in senders:
            response = send_request()
            if response.status_code in (HTTPStatus.UNAUTHORIZED, 419):
                try:
                    self._refresh_token()
                except iceberg.RESTError as error:
                    raise PermissionError(f"the catalog's token has expired: {error}") from error
                response = send_request()
            if response.ok and (credentials := _parse_credentials(response)):
                return credentials
        raise PermissionError(
            f'catalog "{self.name}" answered {response.status_code}, with no credentials, to the '
            f"refresh of the storage credentials of {'.'.join(identifier)}"
        )


def _store_response(response: requests.Response, **_: object) -> None:
    _latest.response = response


def _correct_status(response: requests.Response, **_: object) -> None:
    if response.status_code in _STATUS_BY_ERROR_TYPE.values():
        for error_type, status in _STATUS_BY_ERROR_TYPE.items():
            if error_type in response.content:
                response.status_code = status


def _parse_credentials(response: requests.Response) -> Credentials:
    """The specification gives `storage-credentials` precedence over `config`."""
    fields = _CredentialFields.model_validate_json(response.content)
    credentials = {item.prefix: item.config for item in fields.storage_credentials or ()}
    if fields.config and has_temporary_token(fields.config):
        credentials.setdefault("", fields.config)
    return credentials
