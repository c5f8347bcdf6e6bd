"""A FileIO for the temporary storage credentials that a REST catalog vends with a table."""

import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any, Self, override

from cachetools import LRUCache
from pyiceberg.io import FileIO, InputFile, OutputFile, load_file_io

type Credentials = Mapping[str, Mapping[str, str]]
"""FileIO properties by the location prefix that they apply to."""
type CredentialLoader = Callable[[], Credentials]

_EXPIRY_PROPERTY = re.compile(
    r"s3\.session-token-expires-at-ms|gcs\.oauth2\.token-expires-at"
    r"|adls\.sas-token-expires-at-ms(?:\..+)?"
)
_TOKEN_PROPERTY = re.compile(r"s3\.session-token|gcs\.oauth2\.token|adls\.sas-token(?:\..+)?")
_DEFAULT_LIFETIME_SECONDS = 900
"""The shortest that AWS grants. It applies if the catalog states no expiry."""
_MIN_REFRESH_INTERVAL_SECONDS = 1

_loaders: LRUCache[tuple[int, str], CredentialLoader] = LRUCache(1024)
"""By process and FileIO id. A FileIO that returns from a worker finds its loader here."""
_loaders_lock = threading.Lock()


def has_temporary_token(properties: Mapping[str, str]) -> bool:
    return any(map(_TOKEN_PROPERTY.fullmatch, properties))


class VendedFileIO(FileIO):
    """Uses the credentials with the longest matching prefix, and refreshes them at half-life."""

    refresh_at: float

    def __init__(
        self,
        base_properties: Mapping[str, Any],
        table_location: str,
        credentials: Credentials,
        load_credentials: CredentialLoader | None,
    ) -> None:
        self._base_properties, self._table_location = base_properties, table_location
        self._load_credentials = load_credentials
        self.io_id = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._set_credentials(credentials)

    @property
    def properties(self) -> dict[str, Any]:  # type: ignore[override]
        """Those for the table's own location, which other libraries read."""
        return self.get_file_io(f"{self._table_location}/").properties

    @override
    def new_input(self, location: str) -> InputFile:
        return self.get_file_io(location).new_input(location)

    @override
    def new_output(self, location: str) -> OutputFile:
        return self.get_file_io(location).new_output(location)

    @override
    def delete(self, location: str | InputFile | OutputFile) -> None:
        path = location if isinstance(location, str) else location.location
        self.get_file_io(path).delete(path)

    def get_file_io(self, location: str) -> FileIO:
        """Returns a FileIO whose fixed credentials are valid now for `location`."""
        with self._lock:
            self._refresh_credentials()
            # A prefix may be a bare scheme, such as "s3".
            path = re.sub(r"^s3[an]:", "s3:", location)
            prefixes = (
                p for p in self._credentials if location.startswith(p) or path.startswith(p)
            )
            prefix = max(prefixes, key=len, default="")
            if prefix not in self._file_ios:
                properties = {**self._base_properties, **self._credentials.get(prefix, {})}
                self._file_ios[prefix] = load_file_io(properties, self._table_location)
            return self._file_ios[prefix]

    def copy_with_properties(
        self, select_properties: Callable[[Mapping[str, Any]], dict[str, Any]]
    ) -> Self:
        """Returns a copy with current credentials, and `select_properties` applied to them."""
        with self._lock:
            if self._load_credentials:
                self._refresh_credentials()
            credentials = {p: select_properties(c) for p, c in self._credentials.items()}
        base_properties = select_properties(self._base_properties)
        copy = type(self)(
            base_properties, self._table_location, credentials, self._load_credentials
        )
        copy.io_id, copy.refresh_at = self.io_id, self.refresh_at
        return copy

    def __getstate__(self) -> tuple[Any, ...]:
        """Omits the loader, which holds the catalog's credentials."""
        if self._load_credentials:
            with _loaders_lock:
                _loaders[os.getpid(), self.io_id] = self._load_credentials
        arguments = self._base_properties, self._table_location, self._credentials
        return arguments, self.io_id, self.refresh_at

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (base_properties, table_location, credentials), io_id, refresh_at = state
        with _loaders_lock:
            loader = _loaders.get((os.getpid(), io_id))
        VendedFileIO.__init__(self, base_properties, table_location, credentials, loader)
        self.io_id, self.refresh_at = io_id, refresh_at

    def _set_credentials(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._file_ios: dict[str, FileIO] = {}
        expiry_times = (
            int(value) / 1000
            for properties in credentials.values()
            for name, value in properties.items()
            if _EXPIRY_PROPERTY.fullmatch(name) and str(value).isdecimal()
        )
        self._expires_at = min(expiry_times, default=None)
        self._schedule_refresh()

    def _schedule_refresh(self) -> None:
        now = time.time()
        lifetime = _DEFAULT_LIFETIME_SECONDS if self._expires_at is None else self._expires_at - now
        # An open file keeps its credentials, so each starts with much of their lifetime left.
        self.refresh_at = now + max(lifetime / 2, _MIN_REFRESH_INTERVAL_SECONDS)

    def _refresh_credentials(self) -> None:
        now = time.time()
        is_expired = self._expires_at is not None and now >= self._expires_at
        if self._load_credentials is None:
            if is_expired:
                raise PermissionError(
                    f"the credentials that the catalog vended for {self._table_location} have "
                    "expired, and a worker has no access to the catalog to refresh them. Use "
                    "shorter tasks, or let the catalog vend credentials with a longer lifetime"
                )
        elif now >= self.refresh_at:
            try:
                self._set_credentials(self._load_credentials())
            except OSError:
                if is_expired:
                    raise
                self._schedule_refresh()
