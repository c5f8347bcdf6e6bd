"""A catalog as one environment sees it: its own tables, and production's as read-only."""

# mypy: disable-error-code="call-arg"

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, override
from uuid import UUID

import pyarrow as pa
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog, MetastoreCatalog, PropertiesUpdateSummary
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import (
    CommitTableResponse,
    CreateTableTransaction,
    StagedTable,
    Table,
    TableProperties,
    Transaction,
)
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER, SortOrder
from pyiceberg.typedef import EMPTY_DICT, Identifier, Properties

from orca_core.errors import UnsupportedTable
from orca_core.iceberg import catalog_client, clones
from orca_core.iceberg.catalog_view import CatalogView
from orca_core.iceberg.compat import private_api
from orca_core.iceberg.compat.sql_tables import TableRequest, get_creation_identifier
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.environment import Environment, parse_namespace, to_logical

NAME_PROPERTY = "orca.environment"
_LOCATION_PROPERTY = "location"
_READ_ONLY_LOCATION = "read-only://production"
"""No FileIO has this scheme."""
_READ_ONLY_PROPERTIES = {
    TableProperties.WRITE_DATA_PATH: _READ_ONLY_LOCATION,
    TableProperties.WRITE_METADATA_PATH: _READ_ONLY_LOCATION,
    clones.GC_PROPERTY: "false",
}

type _Requirements = tuple[u.TableRequirement, ...]
type _Updates = tuple[u.TableUpdate, ...]


class EnvironmentCatalog(CatalogView):
    """Tables keep production's names. Every change goes to a namespace of the environment.

    A clone has its source's UUID here, so pins and offsets from before the cloning stay valid.
    """

    def __init__(self, production: Catalog, environment: Environment) -> None:
        super().__init__(production.name, **production.properties)
        self.production, self.environment = production, environment
        self._is_registered = False

    def register_environment(self) -> None:
        """Creates the namespace that records the environment's name, unless it exists."""

        namespace, properties = (self.environment.id,), {NAME_PROPERTY: self.environment.name}

        def create_namespace() -> None:
            if not self.production.namespace_exists(namespace):
                catalog_client.create_namespaces(self.production, namespace, properties)

        if not self._is_registered:
            action = f"create the namespace {self.environment.id}"
            catalog_client.call_with_retry(self, action, create_namespace)
            self._is_registered = True

    def clone_table(self, identifier: str | Identifier) -> None:
        """Clones production's table, unless the environment has its own or there is none."""
        name = self.identifier_to_tuple(identifier)
        table = catalog_client.load_table(self, name)
        if table and not is_production_table(table):
            return
        if table:
            catalog_client.call_with_retry(
                self,
                f"create the namespace of {'.'.join(self._to_physical(name))}",
                lambda: catalog_client.create_namespaces(self, name[:-1]),
            )
        # Without a source, this drops any pending clone, which would block the table's creation.
        clones.clone_table(self.production, name, self._to_physical(name))

    def load_own_table(self, identifier: str | Identifier) -> Table | None:
        """Returns None unless the environment has cloned or created the table."""
        table = catalog_client.load_table(self, self.identifier_to_tuple(identifier))
        return None if table is None or is_production_table(table) else table

    def list_own_tables(self) -> list[Identifier]:
        physical_names = clones.list_environment_tables(self.production, self.environment.id)
        return sorted(map(to_logical, physical_names))

    @override
    def to_physical_request(self, request: TableRequest) -> TableRequest:
        table, requirements, updates = request.table, request.requirements, request.updates
        name = ".".join(table.name())
        creates = any(isinstance(requirement, u.AssertCreate) for requirement in requirements)
        validate_table_is_own(table, "commit to")
        for update in updates:
            if isinstance(update, u.SetLocationUpdate) and not creates:
                raise self._build_unsupported_error(f"change the location of {name}")
        if clone_uuid := table.properties.get(clones.CLONE_UUID_PROPERTY):
            requirements = tuple(
                requirement.model_copy(update={"uuid": UUID(clone_uuid)})
                if isinstance(requirement, u.AssertTableUUID)
                else requirement
                for requirement in requirements
            )
        updates = tuple(
            u.SetPropertiesUpdate(updates=clones.remove_file_ownership_properties(update.updates))
            if isinstance(update, u.SetPropertiesUpdate)
            else update
            for update in updates
        )
        physical_name = self._to_physical(table.name())
        physical = _copy_table(table, Table, physical_name, table.metadata, self.production)
        return TableRequest(physical, requirements, updates)

    @override
    def to_logical_metadata(self, metadata: TableMetadata) -> TableMetadata:
        update: dict[str, Any] = {
            "properties": clones.remove_file_ownership_properties(metadata.properties)
        }
        if source_uuid := metadata.properties.get(clones.SOURCE_UUID_PROPERTY):
            update["table_uuid"] = UUID(source_uuid)
        return metadata.model_copy(update=update)

    @override
    def load_table(self, identifier: str | Identifier) -> Table:
        with suppress(iceberg.NoSuchTableError, iceberg.NoSuchNamespaceError):
            table = self.production.load_table(self._to_physical(identifier))
            if not clones.is_pending_clone(table):
                return self._to_logical_table(table)
        table = self.production.load_table(identifier)
        update = {
            "snapshots": list(map(clones.remove_run_identity, table.snapshots())),
            "properties": clones.remove_file_ownership_properties(table.properties)
            | _READ_ONLY_PROPERTIES,
        }
        metadata = table.metadata.model_copy(update=update)
        return _copy_table(table, _ProductionTable, table.name(), metadata, self)

    @override
    def commit_table(
        self, table: Table, requirements: _Requirements, updates: _Updates
    ) -> CommitTableResponse:
        request = self.to_physical_request(TableRequest(table, requirements, updates))
        response = self.production.commit_table(
            request.table, request.requirements, request.updates
        )
        return response.model_copy(update={"metadata": self.to_logical_metadata(response.metadata)})

    @override
    def create_table_transaction(
        self,
        identifier: str | Identifier,
        schema: Schema | pa.Schema,
        location: str | None = None,
        partition_spec: PartitionSpec = UNPARTITIONED_PARTITION_SPEC,
        sort_order: SortOrder = UNSORTED_SORT_ORDER,
        properties: Properties = EMPTY_DICT,
    ) -> CreateTableTransaction:
        create = self.production.create_table_transaction
        name = get_creation_identifier(self.production, self._to_physical(identifier))
        transaction = self._call_creation(
            create, name, schema, location, partition_spec, sort_order, properties
        )
        staged, name = (
            private_api.get_staged_table(transaction),
            self.identifier_to_tuple(identifier),
        )
        return CreateTableTransaction(_copy_table(staged, StagedTable, name, staged.metadata, self))

    @override
    def create_table(
        self,
        identifier: str | Identifier,
        schema: Schema | pa.Schema,
        location: str | None = None,
        partition_spec: PartitionSpec = UNPARTITIONED_PARTITION_SPEC,
        sort_order: SortOrder = UNSORTED_SORT_ORDER,
        properties: Properties = EMPTY_DICT,
    ) -> Table:
        if self.production.table_exists(identifier):
            raise iceberg.TableAlreadyExistsError(f"Table {identifier} already exists")
        catalog_client.create_namespaces(self, self.namespace_from(identifier))
        create, name = self.production.create_table, self._to_physical(identifier)
        return self._to_logical_table(
            self._call_creation(
                create, name, schema, location, partition_spec, sort_order, properties
            )
        )

    @override
    def register_table(self, identifier: str | Identifier, metadata_location: str) -> Table:
        raise self._build_unsupported_error(
            f"register {metadata_location}, whose files it doesn't own"
        )

    @override
    def table_exists(self, identifier: str | Identifier) -> bool:
        return catalog_client.load_table(self, self.identifier_to_tuple(identifier)) is not None

    @override
    def drop_table(self, identifier: str | Identifier) -> None:
        validate_table_is_own(self.load_table(identifier), "drop")
        self.production.drop_table(self._to_physical(identifier))

    @override
    def purge_table(self, identifier: str | Identifier) -> None:
        raise self._build_unsupported_error(f"purge {identifier}, whose files may be production's")

    @override
    def rename_table(
        self, from_identifier: str | Identifier, to_identifier: str | Identifier
    ) -> Table:
        validate_table_is_own(self.load_table(from_identifier), "rename")
        names = map(self._to_physical, (from_identifier, to_identifier))
        return self._to_logical_table(self.production.rename_table(*names))

    @override
    def list_tables(self, namespace: str | Identifier) -> list[Identifier]:
        return self._list_union(self.production.list_tables, namespace)

    @override
    def list_namespaces(self, namespace: str | Identifier = ()) -> list[Identifier]:
        if namespace:
            return self._list_union(self.production.list_namespaces, namespace)
        parsed = (parse_namespace(levels[0]) for levels in self.production.list_namespaces())
        return sorted(
            {
                (name,)
                for owner_id, name in parsed
                if name and owner_id in (None, self.environment.id)
            }
        )

    @override
    def namespace_exists(self, namespace: str | Identifier) -> bool:
        return any(map(self.production.namespace_exists, (self._to_physical(namespace), namespace)))

    @override
    def create_namespace(
        self, namespace: str | Identifier, properties: Properties = EMPTY_DICT
    ) -> None:
        self.register_environment()
        name = self._to_physical(namespace)
        properties = {key: value for key, value in properties.items() if key != _LOCATION_PROPERTY}
        self.production.create_namespace(name, properties | self._choose_namespace_location(name))

    @override
    def drop_namespace(self, namespace: str | Identifier) -> None:
        self.production.drop_namespace(self._to_physical(namespace))

    @override
    def load_namespace_properties(self, namespace: str | Identifier) -> Properties:
        return self.production.load_namespace_properties(self._to_physical(namespace))

    @override
    def update_namespace_properties(
        self,
        namespace: str | Identifier,
        removals: set[str] | None = None,
        updates: Properties = EMPTY_DICT,
    ) -> PropertiesUpdateSummary:
        if _LOCATION_PROPERTY in updates:
            raise self._build_unsupported_error(f"change the location of the namespace {namespace}")
        name = self._to_physical(namespace)
        return self.production.update_namespace_properties(name, removals, updates)

    @override
    def list_views(self, namespace: str | Identifier) -> list[Identifier]:
        return self.production.list_views(namespace)

    @override
    def view_exists(self, identifier: str | Identifier) -> bool:
        return self.production.view_exists(identifier)

    @override
    def drop_view(self, identifier: str | Identifier) -> None:
        raise self._build_unsupported_error(f"drop production's view {identifier}")

    def _to_physical(self, identifier: str | Identifier) -> Identifier:
        return self.environment.to_physical(self.identifier_to_tuple(identifier))

    def _to_logical_table(self, table: Table) -> Table:
        """Returns one of the environment's physical tables under its dataset name."""
        metadata = self.to_logical_metadata(table.metadata)
        return _copy_table(table, Table, to_logical(table.name()), metadata, self)

    def _call_creation[T](
        self,
        create: Callable[..., T],
        physical_name: Identifier,
        schema: Schema | pa.Schema,
        location: str | None,
        partition_spec: PartitionSpec,
        sort_order: SortOrder,
        properties: Properties,
    ) -> T:
        location = location if location and self.environment.id in location else None
        properties = clones.remove_file_ownership_properties(properties)
        return create(physical_name, schema, location, partition_spec, sort_order, properties)

    def _choose_namespace_location(self, physical_name: Identifier) -> dict[str, str]:
        """Without a warehouse, a namespace needs a location. It gets one beside production's."""
        if isinstance(self.production, MetastoreCatalog) and not self.properties.get("warehouse"):
            with suppress(iceberg.NoSuchNamespaceError):
                properties = self.production.load_namespace_properties(to_logical(physical_name))
                if location := properties.get(_LOCATION_PROPERTY, "").rstrip("/"):
                    parent = location.rpartition("/")[0]
                    # A bucket's root has no parent.
                    root = location if parent.endswith("/") else parent
                    return {_LOCATION_PROPERTY: f"{root}/{'.'.join(physical_name)}"}
        return {}

    def _list_union(
        self, list_names: Callable[[Identifier], list[Identifier]], namespace: str | Identifier
    ) -> list[Identifier]:
        listings = []
        for name in (self._to_physical(namespace), self.identifier_to_tuple(namespace)):
            with suppress(iceberg.NoSuchNamespaceError):
                listings.append(list_names(name))
        if not listings:
            raise iceberg.NoSuchNamespaceError(f"Namespace does not exist: {namespace}")
        return sorted({to_logical(name) for listing in listings for name in listing})

    def _build_unsupported_error(self, action: str) -> UnsupportedTable:
        return UnsupportedTable(
            f'The environment "{self.environment.name}" can\'t {action}. Nothing was changed. '
            "Use Orca's table functions, or do this in production."
        )


class _ProductionTable(Table):
    """A table that the environment hasn't cloned. No file can be written through it."""

    catalog: EnvironmentCatalog

    @override
    def transaction(self) -> Transaction:
        self.catalog.clone_table(self.name())
        return self.catalog.load_table(self.name()).transaction()


def is_production_table(table: Table) -> bool:
    """Returns whether an environment has loaded `table` from production, as read-only."""
    return table.properties.get(TableProperties.WRITE_METADATA_PATH) == _READ_ONLY_LOCATION


def validate_table_is_own(table: Table, action: str) -> None:
    if is_production_table(table):
        raise UnsupportedTable(
            f"{'.'.join(table.name())} is production's table, which an environment can't {action}. "
            "Nothing was changed. Write to it first, to get a clone."
        )


def open_table_handle(catalog: Catalog, dataset: str, *, will_write: bool) -> TableHandle:
    """In an environment, a table that will be written is cloned first."""
    if will_write and isinstance(catalog, EnvironmentCatalog):
        catalog_client.validate_dataset_name(dataset)
        catalog.clone_table(dataset)
    return TableHandle(catalog, dataset)


def open_object_handle(catalog: Catalog | None, table: Table, *, will_write: bool) -> TableHandle:
    """In an environment, a PyIceberg table of the lake's `catalog` stands for its dataset."""
    if not isinstance(catalog, EnvironmentCatalog):
        catalog = table.catalog
    if isinstance(catalog, EnvironmentCatalog):
        name, table_uuid = table.name(), table.metadata.table_uuid
        # Names and properties can't tell whether two catalog objects are one catalog.
        counterparts = (catalog_client.load_table(c, name) for c in (catalog, catalog.production))
        if any(other and other.metadata.table_uuid == table_uuid for other in counterparts):
            return open_table_handle(catalog, ".".join(name), will_write=will_write)
        if will_write:
            raise UnsupportedTable(
                f'The environment "{catalog.environment.name}" can\'t write the table at '
                f"{table.location()}, which isn't in the lake's catalog \"{catalog.name}\". "
                "Nothing was written. Pass a dataset name or a table of that catalog."
            )
    return TableHandle(table.catalog, table.name())


def select_table_properties[V](catalog: Catalog, properties: Mapping[str, V]) -> Mapping[str, V]:
    """Returns those of a write's `table_properties` that apply in `catalog`."""
    is_environment = isinstance(catalog, EnvironmentCatalog) and isinstance(properties, Mapping)
    return clones.remove_file_ownership_properties(properties) if is_environment else properties


def _copy_table[T: Table](
    table: Table, cls: type[T], name: Identifier, metadata: TableMetadata, catalog: Catalog
) -> T:
    return cls(name, metadata, table.metadata_location, table.io, catalog, table.config)
