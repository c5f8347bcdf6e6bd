"""Catalog requests, with retries and one classification of every catalog's errors."""

# mypy sees only the aliases of PyIceberg's pydantic fields, which are not valid identifiers.
# mypy: disable-error-code="call-arg"

import errno
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING

import tenacity
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.io import FileIO
from pyiceberg.table import CommitTableResponse, Table, TableProperties
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.typedef import EMPTY_DICT, Identifier, Properties
from pyiceberg.utils.properties import property_as_bool
from sqlalchemy.exc import IntegrityError, InterfaceError, OperationalError

from orca_core.errors import InvalidOption, StorageError, UnsupportedTable
from orca_core.iceberg import response_status
from orca_core.iceberg.catalog_view import CatalogView, get_production_catalog
from orca_core.iceberg.compat import multi_table, private_api
from orca_core.iceberg.compat.sql_tables import TableRequest
from orca_core.iceberg.file_io import sync_local_files
from orca_core.iceberg.staged_table import build_staged_table
from orca_core.model.environment import parse_namespace

if TYPE_CHECKING:
    from orca_core.iceberg.table_update import PendingTableUpdate

RETRY_TIMEOUT_SECONDS = 15

_TRANSIENT_ERRORS = (
    OSError,
    iceberg.ServerError,
    iceberg.ServiceUnavailableError,
    OperationalError,
    InterfaceError,
)
_REJECTION_ERRORS = (
    iceberg.ForbiddenError,
    iceberg.UnauthorizedError,
    iceberg.BadRequestError,
    iceberg.ValidationError,
    iceberg.OAuthError,
    NotImplementedError,
)
_NAME_PART = re.compile(r"[^./\\?#\x00-\x1f]+")
_MAX_NAME_PART_BYTES = 200


class CommitConflictError(Exception):
    """A concurrent commit changed the table, and this commit was rejected."""


class CommitThrottledError(CommitConflictError):
    """The catalog didn't process this commit, and accepts it again after a delay."""


class CommitStateUnknownError(Exception):
    """The commit may have been applied, or may still be applied."""


def load_table(catalog: Catalog, name: str | tuple[str, ...]) -> Table | None:
    """Returns the current table, or None if it does not exist."""
    if isinstance(name, str):
        validate_dataset_name(name)
    action = f"load {name if isinstance(name, str) else '.'.join(name)}"
    try:
        return call_with_retry(catalog, action, lambda: catalog.load_table(name))
    except iceberg.NoSuchTableError, iceberg.NoSuchNamespaceError:
        return None


def load_table_or_raise(catalog: Catalog, name: str | Identifier) -> Table | None:
    """Raises an `OrcaError` for whatever a catalog lists as a table and can't load as one."""
    try:
        return load_table(catalog, name)
    except (
        ValueError,
        KeyError,
        iceberg.NoSuchIcebergTableError,
        iceberg.NoSuchPropertyException,
    ) as error:
        raise UnsupportedTable(
            f"{name if isinstance(name, str) else '.'.join(name)} isn't an Iceberg table that "
            f"PyIceberg can load: {error}"
        ) from error


def list_tables(catalog: Catalog) -> list[Identifier]:
    """Returns all tables that the credentials permit listing, except other environments'."""

    def iter_tables(namespaces: Iterable[Identifier]) -> Iterator[Identifier]:
        for namespace in namespaces:
            yield from list_names(catalog.list_tables, namespace)
            # A catalog with flat namespaces returns the requested namespace itself.
            children = list_names(catalog.list_namespaces, namespace)
            yield from iter_tables(child for child in children if len(child) > len(namespace))

    def list_names(
        request: Callable[[Identifier], list[Identifier]], namespace: Identifier
    ) -> list[Identifier]:
        try:
            return call_with_retry(catalog, action, lambda: request(namespace))
        except iceberg.NoSuchNamespaceError:
            return []
        except StorageError as error:
            if error.__cause__ and _is_forbidden(error.__cause__):
                return []
            raise

    action = "list its tables"
    namespaces = call_with_retry(catalog, action, catalog.list_namespaces)
    return sorted(set(iter_tables(name for name in namespaces if not parse_namespace(name[0])[0])))


def _is_forbidden(error: BaseException) -> bool:
    status = response_status.get_status(error)
    return isinstance(error, iceberg.ForbiddenError) or status == HTTPStatus.FORBIDDEN


def create_namespaces(
    catalog: Catalog, namespace: Identifier, properties: Properties = EMPTY_DICT
) -> None:
    """Creates `namespace` and its parents with `properties`, unless they exist."""
    for depth in range(len(namespace)):
        # The SQL catalog reports a concurrent creation as an IntegrityError.
        with suppress(iceberg.NamespaceAlreadyExistsError, IntegrityError):
            catalog.create_namespace(namespace[: depth + 1], properties)


def call_with_retry[T](catalog: Catalog, action: str, request: Callable[[], T]) -> T:
    """Calls the idempotent `request`, and retries transient errors until the timeout."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=compute_retry_delay,
        stop=_should_stop_retrying,
        reraise=True,
    )
    with translate_catalog_errors(catalog, action):
        return retrying(request)


def _is_transient(error: BaseException) -> bool:
    if (status := response_status.get_status(error)) is not None:
        return status >= HTTPStatus.BAD_REQUEST and not response_status.is_rejected(error)
    return response_status.is_aws_connection_error(error) or (
        isinstance(error, _TRANSIENT_ERRORS) and not isinstance(error, PermissionError)
    )


def compute_retry_delay(state: tenacity.RetryCallState) -> float:
    """Exponential backoff, or the delay that the catalog requested if that is longer."""
    error = state.outcome.exception() if state.outcome else None
    requested_seconds = response_status.get_retry_after_seconds(error) if error else 0
    backoff_seconds = tenacity.wait_random_exponential(0.05, 2)(state)
    return max(backoff_seconds, min(requested_seconds, RETRY_TIMEOUT_SECONDS))


def _should_stop_retrying(state: tenacity.RetryCallState) -> bool:
    # A missing metadata file was either just deleted by a newer commit, or is permanently lost.
    if state.outcome and isinstance(state.outcome.exception(), FileNotFoundError):
        return state.attempt_number >= 3
    # One request that hangs outlasts the timeout, and a new connection may succeed.
    return state.attempt_number > 1 and (state.seconds_since_start or 0) >= RETRY_TIMEOUT_SECONDS


def validate_dataset_name(dataset: str) -> None:
    """Catalogs build a table's location from its name, so `dataset` must be safe in a path."""
    parts = dataset.split(".")
    valid_parts = (
        _NAME_PART.fullmatch(part) and len(part.encode()) <= _MAX_NAME_PART_BYTES for part in parts
    )
    if len(parts) < 2 or not all(valid_parts):
        raise InvalidOption(
            f'The dataset name {dataset!r} must have the form "namespace.table", '
            f"without / \\ ? or #, and with at most {_MAX_NAME_PART_BYTES} bytes in each part."
        )


@contextmanager
def translate_catalog_errors(catalog: Catalog, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _is_catalog_failure(error):
            raise
        raise StorageError(
            f'Catalog "{catalog.name}" failed to {action}: {error}. '
            "Check that it is reachable, and that the credentials permit the request."
        ) from error


def _is_catalog_failure(error: Exception) -> bool:
    """It is false for the errors that callers handle, such as `NoSuchTableError`."""
    is_aws_error = isinstance(getattr(error, "response", None), Mapping)
    return (
        isinstance(error, (*_TRANSIENT_ERRORS, *_REJECTION_ERRORS, iceberg.RESTError))
        or is_aws_error
        or response_status.is_aws_connection_error(error)
    )


@dataclass(frozen=True)
class SnapshotRequest:
    """A table's `update`, with `snapshot` as the head of the main branch."""

    update: PendingTableUpdate
    snapshot: Snapshot
    properties: Mapping[str, str] = field(default_factory=dict)

    def to_table_request(self) -> TableRequest:
        update, snapshot = self.update, self.snapshot
        main = update.table.metadata.refs.get(MAIN_BRANCH)
        retention_fields = {"max_ref_age_ms", "max_snapshot_age_ms", "min_snapshots_to_keep"}
        head = u.SetSnapshotRefUpdate(
            ref_name=MAIN_BRANCH,
            type=SnapshotRefType.BRANCH,
            snapshot_id=snapshot.snapshot_id,
            **(main.model_dump(include=retention_fields) if main else {}),
        )
        updates = [*update.updates, u.AddSnapshotUpdate(snapshot=snapshot), head]
        if self.properties:
            updates.append(u.SetPropertiesUpdate(updates=dict(self.properties)))
        return TableRequest(update.table, update.requirements, tuple(updates))


def can_commit_atomically(catalogs: Sequence[Catalog]) -> bool:
    """`catalogs` has the catalog of each table."""
    catalog, *others = catalogs
    return not others or (
        all(other is catalog for other in others)
        and multi_table.supports_transactions(get_production_catalog(catalog))
    )


def commit_snapshots(requests: Sequence[SnapshotRequest]) -> list[Table]:
    """Commits all or none. Several tables need `can_commit_atomically`."""
    view = requests[0].update.table.catalog
    catalog = get_production_catalog(view)
    if len(requests) == 1:
        request = requests[0].to_table_request()
        return [commit_table(request.table, request.requirements, request.updates)]
    if not isinstance(catalog, MetastoreCatalog):
        requests = [_create_table(r) if r.update.creates else r for r in requests]
    table_requests = [request.to_table_request() for request in requests]
    tables = [request.table for request in table_requests]
    if isinstance(view, CatalogView):
        table_requests = list(map(view.to_physical_request, table_requests))
    with _translate_commit_errors(catalog, tables):
        responses = multi_table.commit_tables(catalog, table_requests)
    if responses is None:
        return [build_staged_table(r.update, r.snapshot, r.properties) for r in requests]
    return list(map(_apply_response, tables, responses, strict=True))


def commit_table(
    table: Table, requirements: Sequence[u.TableRequirement], updates: Sequence[u.TableUpdate]
) -> Table:
    """Sends one commit request, and returns the table as committed."""
    catalog = table.catalog
    send_request = partial(catalog.commit_table, table, tuple(requirements), tuple(updates))
    creates = any(isinstance(requirement, u.AssertCreate) for requirement in requirements)
    with _translate_commit_errors(catalog, [table]):
        try:
            response = send_request()
        except iceberg.RESTError as error:
            if response_status.get_status(error) != HTTPStatus.NOT_FOUND:
                raise
            if not creates:
                raise iceberg.NoSuchTableError(str(error)) from error
            # Java's server stages a table in a missing namespace, and rejects only the commit.
            create_namespaces(catalog, table.name()[:-1])
            response = send_request()
    return _apply_response(table, response)


def _create_table(request: SnapshotRequest) -> SnapshotRequest:
    """REST servers create no table in a transaction, so it is first created without rows."""
    update = request.update
    table = commit_table(update.table, update.requirements, update.updates)
    return replace(request, update=update.from_table(table))


@contextmanager
def _translate_commit_errors(catalog: Catalog, tables: Sequence[Table]) -> Iterator[None]:
    _enable_metadata_sync(get_production_catalog(catalog))
    try:
        yield
    except (
        iceberg.CommitFailedException,
        iceberg.TableAlreadyExistsError,
        iceberg.NoSuchTableError,
    ) as error:
        raise CommitConflictError(str(error)) from error
    except _MetadataSyncError as error:
        raise StorageError(str(error)) from error
    except Exception as error:
        # A commit to another branch takes the sequence number and fails no requirement.
        if isinstance(error, ValueError | iceberg.BadRequestError) and "sequence number" in str(
            error
        ):
            raise CommitConflictError(str(error)) from error
        if response_status.is_throttled(error):
            raise CommitThrottledError(str(error)) from error
        if (
            isinstance(error, _REJECTION_ERRORS)
            or response_status.is_rejected(error)
            or (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG))
        ):
            names = ", ".join(".".join(table.name()) for table in tables)
            with translate_catalog_errors(catalog, f"commit to {names}"):
                raise
        raise CommitStateUnknownError(f"{type(error).__name__}: {error}") from error


def _apply_response(table: Table, response: CommitTableResponse | Table) -> Table:
    _delete_old_metadata(table, metadata := response.metadata)
    if isinstance(table.catalog, CatalogView):
        metadata = table.catalog.to_logical_metadata(metadata)
    return Table(
        table.name(),
        metadata,
        response.metadata_location,
        table.io,
        table.catalog,
        table.config,
    )


class _MetadataSyncError(Exception):
    """The new metadata file couldn't be synced, so the catalog was never updated."""


@dataclass(frozen=True)
class _SyncingMetadataWriter:
    write_metadata: private_api.MetadataWriter

    def __call__(self, metadata: TableMetadata, io: FileIO, metadata_path: str) -> None:
        self.write_metadata(metadata, io, metadata_path)
        previous = metadata.metadata_log[-1].metadata_file if metadata.metadata_log else ""
        try:
            sync_local_files([metadata_path], previous.rpartition("/")[0])
        except StorageError as error:
            with suppress(OSError):
                io.delete(metadata_path)
            raise _MetadataSyncError(str(error)) from error


def _enable_metadata_sync(catalog: Catalog) -> None:
    """PyIceberg has no hook between writing a metadata file and pointing the catalog at it."""
    if isinstance(catalog, MetastoreCatalog):
        write_metadata = private_api.get_metadata_writer(catalog)
        if not isinstance(write_metadata, _SyncingMetadataWriter):
            private_api.set_metadata_writer(catalog, _SyncingMetadataWriter(write_metadata))


def _delete_old_metadata(old: Table, new: TableMetadata) -> None:
    """Deletes the files dropped from the metadata log, which `Catalog.commit_table` does not."""
    if property_as_bool(
        new.properties, TableProperties.METADATA_DELETE_AFTER_COMMIT_ENABLED, False
    ):
        retained_locations = {entry.metadata_file for entry in new.metadata_log}
        for location in {
            entry.metadata_file for entry in old.metadata.metadata_log
        } - retained_locations:
            with suppress(OSError):
                old.io.delete(location)
