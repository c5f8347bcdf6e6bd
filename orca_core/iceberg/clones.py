"""Zero-copy clones: tables in an environment's namespaces that share production's snapshots.

An environment writes nothing to production, so it can't tag the snapshots that it needs. Instead,
it adds them to a pending clone, and then checks that production still has them. Production's
maintenance expires snapshots, and then looks for clones before it deletes files. One of the two
sees the other.
"""

# mypy sees only the aliases of PyIceberg's pydantic fields, which are not valid identifiers.
# mypy: disable-error-code="call-arg"

from collections.abc import Mapping, Sequence
from contextlib import suppress

import tenacity
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table, TableProperties, Transaction
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Snapshot, Summary
from pyiceberg.typedef import Identifier

from orca_core.errors import CommitFailed, UnsupportedTable
from orca_core.iceberg import catalog_client
from orca_core.iceberg.catalog_client import CommitConflictError, CommitStateUnknownError
from orca_core.iceberg.checkpoint_log import CheckpointLog
from orca_core.iceberg.compat import private_api
from orca_core.iceberg.compat.sql_tables import get_creation_identifier
from orca_core.iceberg.pending_tables import is_staging_unsupported
from orca_core.iceberg.snapshot_log import get_ancestors, get_summary_properties
from orca_core.model.environment import parse_namespace
from orca_core.model.summary import get_property_key

SOURCE_UUID_PROPERTY = "orca.clone.source-uuid"
SOURCE_LOCATION_PROPERTY = "orca.clone.source-location"
CLONE_UUID_PROPERTY = "orca.clone.uuid"
_PENDING_PROPERTY = "orca.clone.pending"
GC_PROPERTY = "gc.enabled"
_LOCATION_PROPERTIES = {
    TableProperties.WRITE_DATA_PATH,
    TableProperties.WRITE_METADATA_PATH,
    TableProperties.WRITE_PY_LOCATION_PROVIDER_IMPL,
    "write.location-provider.impl",
    "write.object-storage.path",
    "write.folder-storage.path",
}
_RUN_IDENTITY_KEYS = frozenset(
    map(get_property_key, ("token", "run_group", "started_at_us", "state_directory"))
)
_ANONYMOUS_RUN = {get_property_key("pipeline"): "orca.production", get_property_key("run"): "0"}
_MAX_ATTEMPTS = 10


def remove_file_ownership_properties[V](properties: Mapping[str, V]) -> dict[str, V]:
    """Drops those that would let an environment write or delete files outside its location."""
    return {
        name: value
        for name, value in properties.items()
        if name not in _LOCATION_PROPERTIES and name != GC_PROPERTY
    }


def remove_run_identity(snapshot: Snapshot) -> Snapshot:
    """Detaches a production commit from its run, so no run of an environment is related to it."""
    properties = get_summary_properties(snapshot)
    if snapshot.summary is None or get_property_key("run") not in properties:
        return snapshot
    remaining = {key: value for key, value in properties.items() if key not in _RUN_IDENTITY_KEYS}
    summary = Summary(snapshot.summary.operation, **remaining | _ANONYMOUS_RUN)
    return snapshot.model_copy(update={"summary": summary})


def is_clone(table: Table) -> bool:
    return SOURCE_UUID_PROPERTY in table.properties


def is_pending_clone(table: Table) -> bool:
    return table.properties.get(_PENDING_PROPERTY) == "true"


def list_environment_tables(
    catalog: Catalog, environment_id: str | None = None
) -> list[Identifier]:
    """Returns the physical identifiers of one environment's tables, or of every environment's."""
    return [
        identifier
        for namespace in list_environment_namespaces(catalog, environment_id)
        for identifier in _list_namespace_tables(catalog, namespace)
    ]


def list_environment_namespaces(
    catalog: Catalog, environment_id: str | None = None
) -> list[Identifier]:
    """Returns them sorted, with parents first. A denied request is an error: it may hide clones."""

    def list_descendants(namespace: Identifier) -> list[Identifier]:
        with suppress(iceberg.NoSuchNamespaceError):
            children = [c for c in catalog.list_namespaces(namespace) if len(c) > len(namespace)]
            return [
                namespace,
                *(descendant for child in children for descendant in list_descendants(child)),
            ]
        return []

    def list_namespaces() -> list[Identifier]:
        return sorted(
            descendant
            for namespace in catalog.list_namespaces()
            if (owner_id := parse_namespace(namespace[0])[0]) and environment_id in (None, owner_id)
            for descendant in list_descendants(namespace)
        )

    return catalog_client.call_with_retry(catalog, "list its environments", list_namespaces)


def clone_table(catalog: Catalog, source_name: Identifier, clone_name: Identifier) -> None:
    """Creates or completes a clone, unless `clone_name` exists or `source_name` doesn't.

    The clone's namespace must exist. Concurrent and repeated calls are safe.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(
            (CommitConflictError, CommitStateUnknownError, iceberg.TableAlreadyExistsError)
        ),
        wait=tenacity.wait_random_exponential(0.02, 1),
        stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
    )
    try:
        retrying(_try_clone, catalog, source_name, clone_name)
    except tenacity.RetryError as error:
        cause = error.last_attempt.exception()
        raise CommitFailed(
            f"{'.'.join(source_name)} couldn't be cloned to {'.'.join(clone_name)} in "
            f"{_MAX_ATTEMPTS} attempts ({cause}). Nothing was written. Run the step again."
        ) from cause


def _try_clone(catalog: Catalog, source_name: Identifier, clone_name: Identifier) -> None:
    clone = catalog_client.load_table(catalog, clone_name)
    if clone and not is_pending_clone(clone):
        return
    source = catalog_client.load_table(catalog, source_name)
    source_uuid = str(source.metadata.table_uuid) if source else None
    if clone and clone.properties[SOURCE_UUID_PROPERTY] != source_uuid:
        # Production's table was dropped after an interrupted attempt.
        with (
            catalog_client.translate_catalog_errors(catalog, f"drop {'.'.join(clone_name)}"),
            suppress(iceberg.NoSuchTableError),
        ):
            catalog.drop_table(clone_name)
        clone = None
    if source is None:
        return
    if clone is None:
        clone = _create_pending_clone(source, clone_name)
    else:
        clone = _commit_if_pending(clone, _plan_history_updates(source, clone.metadata))
    _validate_clone(source, clone)
    reloaded = catalog_client.load_table(catalog, source_name)
    retained_ids = (
        {snapshot.snapshot_id for snapshot in reloaded.snapshots()} if reloaded else set()
    )
    if (head := source.current_snapshot()) and head.snapshot_id not in retained_ids:
        raise CommitConflictError(f"production expired snapshot {head.snapshot_id} meanwhile")
    _complete_clone(source, clone, retained_ids & get_ancestors(source).keys())


def _create_pending_clone(source: Table, clone_name: Identifier) -> Table:
    catalog, metadata = source.catalog, source.metadata

    def stage_creation() -> Transaction:
        try:
            return catalog.create_table_transaction(
                get_creation_identifier(catalog, clone_name),
                source.schema(),
                properties={TableProperties.FORMAT_VERSION: str(metadata.format_version)},
            )
        except (iceberg.RESTError, NotImplementedError) as error:
            if not is_staging_unsupported(error):
                raise
            raise UnsupportedTable(
                f"An environment can't write production's {'.'.join(source.name())}: its clone "
                f'needs stage-create, which catalog "{catalog.name}" refuses. Nothing was '
                "written. Write a table of another name, or use a separate catalog."
            ) from error

    action = f"create {'.'.join(clone_name)}"
    transaction = catalog_client.call_with_retry(catalog, action, stage_creation)
    # Staging renumbers the fields, so only the staged location and UUID are used.
    staged = private_api.get_staged_table(transaction)
    location, source_location = (f"{table.location().rstrip('/')}/" for table in (staged, source))
    if location.startswith(source_location) or source_location.startswith(location):
        raise UnsupportedTable(
            f'Catalog "{catalog.name}" locates {".".join(clone_name)} at {location}, which '
            f"overlaps production's {source_location}. Give that namespace its own location."
        )
    properties = {
        SOURCE_UUID_PROPERTY: str(metadata.table_uuid),
        SOURCE_LOCATION_PROPERTY: source.location(),
        CLONE_UUID_PROPERTY: str(staged.metadata.table_uuid),
        _PENDING_PROPERTY: "true",
        # Other engines then refuse to delete the clone's files, which are production's too.
        GC_PROPERTY: "false",
    }
    updates = [
        u.AssignUUIDUpdate(uuid=staged.metadata.table_uuid),
        u.UpgradeFormatVersionUpdate(format_version=metadata.format_version),
        u.SetLocationUpdate(location=staged.location()),
        u.SetPropertiesUpdate(updates=properties),
        *_plan_history_updates(source, None),
    ]
    return catalog_client.commit_table(staged, [u.AssertCreate()], updates)


def _plan_history_updates(source: Table, clone: TableMetadata | None) -> list[u.TableUpdate]:
    """Adds the schemas, specs, sort orders and main-branch snapshots that `clone` lacks."""
    metadata = source.metadata
    schema_ids = {schema.schema_id for schema in clone.schemas} if clone else set()
    spec_ids = set(clone.specs()) if clone else set()
    order_ids = {order.order_id for order in clone.sort_orders} if clone else set()
    snapshot_ids = {snapshot.snapshot_id for snapshot in clone.snapshots} if clone else set()
    schemas = [schema for schema in metadata.schemas if schema.schema_id not in schema_ids]
    specs = [spec for spec in metadata.partition_specs if spec.spec_id not in spec_ids]
    orders = [order for order in metadata.sort_orders if order.order_id not in order_ids]
    snapshots = [s for s in get_ancestors(source).values() if s.snapshot_id not in snapshot_ids]
    snapshots.reverse()
    if metadata.format_version >= 3:
        snapshots = _join_row_id_ranges(snapshots, getattr(clone, "next_row_id", None) or 0)
    set_schema, set_spec, set_order = _plan_default_updates(metadata)
    return [
        *(u.AddSchemaUpdate(schema=schema) for schema in schemas),
        set_schema,
        *(u.AddPartitionSpecUpdate(spec=spec) for spec in specs),
        set_spec,
        *(u.AddSortOrderUpdate(sort_order=order) for order in orders),
        set_order,
        *(u.AddSnapshotUpdate(snapshot=remove_run_identity(s)) for s in snapshots),
    ]


def _join_row_id_ranges(snapshots: list[Snapshot], next_row_id: int) -> list[Snapshot]:
    """Returns `snapshots`, which are oldest first, with no gap between their ranges of row ids.

    Java's `next-row-id` is the sum of their `added-rows`, so it would reuse as many ids as expired
    snapshots had. A snapshot from before an upgrade gets an empty range, which version 3 requires.
    """
    joined = []
    for snapshot in snapshots:
        end = max(next_row_id, (snapshot.first_row_id or 0) + (snapshot.added_rows or 0))
        row_ids = {"first_row_id": next_row_id, "added_rows": end - next_row_id}
        joined.append(snapshot.model_copy(update=row_ids))
        next_row_id = end
    return joined


def _plan_default_updates(metadata: TableMetadata) -> list[u.TableUpdate]:
    return [
        u.SetCurrentSchemaUpdate(schema_id=metadata.current_schema_id),
        u.SetDefaultSpecUpdate(spec_id=metadata.default_spec_id),
        u.SetDefaultSortOrderUpdate(sort_order_id=metadata.default_sort_order_id),
    ]


def _validate_clone(source: Table, clone: Table) -> None:
    """Manifests refer to schemas and specs by id, and a server may renumber those that it adds."""
    schemas, specs = clone.schemas(), clone.specs()
    if any(schemas.get(key) != schema for key, schema in source.schemas().items()) or any(
        specs.get(key) != spec for key, spec in source.specs().items()
    ):
        raise UnsupportedTable(
            f'Catalog "{source.catalog.name}" changed the ids of the schemas or partition specs of '
            f"{'.'.join(source.name())} in its clone, so an environment can't write that table."
        )


def _complete_clone(source: Table, clone: Table, retained_ids: set[int]) -> None:
    properties = remove_file_ownership_properties(source.properties)
    properties |= CheckpointLog(source).plan_repairs()
    updates = [
        *_plan_default_updates(source.metadata),
        u.SetPropertiesUpdate(updates={**properties, _PENDING_PROPERTY: "false"}),
        *(
            u.RemoveSnapshotsUpdate(snapshot_ids=[snapshot.snapshot_id])
            for snapshot in clone.snapshots()
            if snapshot.snapshot_id not in retained_ids
        ),
    ]
    if head := source.current_snapshot():
        updates.append(
            u.SetSnapshotRefUpdate(
                ref_name=MAIN_BRANCH, type=SnapshotRefType.BRANCH, snapshot_id=head.snapshot_id
            )
        )
    _commit_if_pending(clone, updates)


def _commit_if_pending(clone: Table, updates: Sequence[u.TableUpdate]) -> Table:
    """A pending clone has no main branch."""
    requirements: list[u.TableRequirement] = [
        u.AssertTableUUID(uuid=clone.metadata.table_uuid),
        u.AssertRefSnapshotId(ref=MAIN_BRANCH, snapshot_id=None),
    ]
    return catalog_client.commit_table(clone, requirements, updates)


def _list_namespace_tables(catalog: Catalog, namespace: Identifier) -> list[Identifier]:
    action = f"list the tables of {'.'.join(namespace)}"
    with suppress(iceberg.NoSuchNamespaceError):
        return catalog_client.call_with_retry(
            catalog, action, lambda: catalog.list_tables(namespace)
        )
    return []
