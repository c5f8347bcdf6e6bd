"""Pending table changes: creation, or updates of the schema, partition spec and properties."""

# mypy sees only the aliases of PyIceberg's pydantic fields, which are not valid identifiers.
# mypy: disable-error-code="call-arg"

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import NoSuchNamespaceError, RESTError, TableAlreadyExistsError
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table import Table, TableProperties
from pyiceberg.table import update as u
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.name_mapping import create_mapping_from_schema, update_mapping
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER, SortField, SortOrder
from pyiceberg.types import NestedField

from orca_core.errors import InvalidOption, InvalidPartition
from orca_core.iceberg import layout, partition_keys
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.catalog_client import create_namespaces, load_table
from orca_core.iceberg.catalogs import normalize_warehouse
from orca_core.iceberg.compat import private_api
from orca_core.iceberg.compat.sql_tables import get_creation_identifier
from orca_core.iceberg.pending_tables import (
    PENDING_PROPERTY,
    is_pending_table,
    is_staging_unsupported,
)
from orca_core.iceberg.properties import remove_catalog_properties
from orca_core.iceberg.reserved_locations import choose_location
from orca_core.iceberg.schema_replacement import (
    plan_sort_order_repairs,
    rebind_term,
    replace_name_mapping,
    replace_schema,
)
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import PartitionTerm
from orca_core.model.partitions import Partitions
from orca_core.validation import suggest_name, validate_string_list

type UpdateMode = Literal["error", "update"]
type SchemaUpdateMode = Literal["error", "update", "overwrite"]

NEW_TABLE_PROPERTIES = {
    # Each metadata file lists every snapshot, so keeping them all takes quadratic space.
    TableProperties.METADATA_DELETE_AFTER_COMMIT_ENABLED: "true",
    TableProperties.METADATA_PREVIOUS_VERSIONS_MAX: "20",
}
_ROW_LEVEL_PROPERTIES = {"write.merge.mode": "merge-on-read", "write.delete.mode": "merge-on-read"}
"""The defaults of new tables whose format version has delete files."""


@dataclass(frozen=True)
class TableWriteOptions:
    """The partitioning and properties that a write requests, and the updates that it allows."""

    partitions: Partitions | None = None
    schema_update_mode: SchemaUpdateMode = "error"
    partition_spec_update_mode: UpdateMode | None = None
    """With None, an existing table keeps its spec, which must equal any `partition_spec`."""
    table_properties: Mapping[str, object] = field(default_factory=dict)
    partition_spec: Sequence[str] | None = None
    """The table's layout, such as `["day(ts)"]`. With None, it follows `partitions`."""
    sort_order: Sequence[str] | None = None

    def __post_init__(self) -> None:
        _validate_mode("schema_update_mode", self.schema_update_mode, "overwrite")
        _validate_mode("partition_spec_update_mode", self.partition_spec_update_mode or "error")
        for option in ("partition_spec", "sort_order"):
            if (texts := getattr(self, option)) is None:
                continue
            if not isinstance(texts, Sequence):
                raise InvalidOption(f"{option} must be a list of strings, got {texts!r}.")
            object.__setattr__(self, option, tuple(validate_string_list(option, texts)))
        if not isinstance(self.table_properties, Mapping):
            raise InvalidOption(
                f"table_properties must be a dict, got {type(self.table_properties).__name__}."
            )
        version = self.properties.get(TableProperties.FORMAT_VERSION, "2")
        if version not in ("1", "2", "3"):
            raise InvalidOption(
                f'format-version in table_properties must be 1, 2 or 3, got "{version}".'
            )

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "table_properties": remove_catalog_properties(self.table_properties)}

    @property
    def replaces_whole_table(self) -> bool:
        """Whether a replace with no `partitions` covers all rows, not only the input's."""
        return self.partition_spec is not None or self.schema_update_mode == "overwrite"

    def without_layout(self) -> Self:
        """Returns the options that apply before the input's columns are known."""
        return replace(self, partitions=None, partition_spec=None, sort_order=None)

    @property
    def properties(self) -> dict[str, str]:
        items = self.table_properties.items()
        return {
            str(name): str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in items
        }


@dataclass(frozen=True)
class PendingTableUpdate:
    table: Table
    """As it was loaded, or as the catalog has staged it."""
    config: TableConfig
    updates: tuple[u.TableUpdate, ...] = ()
    creates: bool = False

    def __post_init__(self) -> None:
        # Validate now: an error during the catalog's commit would leave the commit state unknown.
        self.config.get_int_property(TableProperties.METADATA_PREVIOUS_VERSIONS_MAX, 1, minimum=0)

    @classmethod
    def from_table(cls, table: Table) -> Self:
        return cls(table, TableConfig.from_table(table))

    @property
    def is_new_table(self) -> bool:
        return self.creates or is_pending_table(self.table)

    @property
    def requirements(self) -> tuple[u.TableRequirement, ...]:
        """The assertions that the table has not changed since it was loaded."""
        if self.creates:
            return (u.AssertCreate(),)
        metadata = self.table.metadata
        last_partition_id = metadata.last_partition_id
        return (
            u.AssertTableUUID(uuid=metadata.table_uuid),
            u.AssertRefSnapshotId(ref="main", snapshot_id=metadata.current_snapshot_id),
            u.AssertCurrentSchemaId(current_schema_id=metadata.current_schema_id),
            u.AssertLastAssignedFieldId(last_assigned_field_id=metadata.last_column_id),
            u.AssertDefaultSpecId(default_spec_id=metadata.default_spec_id),
            u.AssertDefaultSortOrderId(default_sort_order_id=metadata.default_sort_order_id),
            *(
                []
                if last_partition_id is None
                else [u.AssertLastAssignedPartitionId(last_assigned_partition_id=last_partition_id)]
            ),
        )

    def with_updates(self, *updates: u.TableUpdate) -> Self:
        config = TableConfig(u.update_table_metadata(self.config.metadata, updates), self.config.io)
        return replace(self, config=config, updates=(*self.updates, *updates))

    def with_properties(self, properties: Mapping[str, str]) -> Self:
        current = self.config.metadata.properties
        changed = {name: value for name, value in properties.items() if current.get(name) != value}
        changed.pop(TableProperties.FORMAT_VERSION, None)
        return self.with_updates(u.SetPropertiesUpdate(updates=changed)) if changed else self


def _validate_mode(option: str, mode: object, *extra_modes: str) -> None:
    modes = ["error", "update", *extra_modes]
    if mode not in modes:
        names = " or ".join(f'"{name}"' for name in modes)
        raise InvalidOption(
            f'{option} must be {names}, got "{mode}".{suggest_name(str(mode), modes)}'
        )


def build_new_config(
    base: TableConfig, input_schema: pa.Schema, write_options: TableWriteOptions
) -> TableConfig:
    """Returns the table that `stage_table_creation` would stage at the location of `base`."""
    schema = schema_evolution.create_schema(input_schema)
    version = {TableProperties.FORMAT_VERSION: str(base.metadata.format_version)}
    spec, sort_order = _create_layout(schema, write_options)
    properties = base.metadata.properties | version
    metadata = new_table_metadata(schema, spec, sort_order, base.location, properties)
    return TableConfig(metadata, base.io)


def _create_layout(
    schema: Schema, write_options: TableWriteOptions
) -> tuple[PartitionSpec, SortOrder]:
    spec = layout.build_partition_spec(_get_requested_terms(schema, write_options) or [], schema)
    fields = layout.parse_sort_fields(write_options.sort_order or (), schema)
    return spec, SortOrder(*fields) if fields else UNSORTED_SORT_ORDER


def _get_requested_terms(
    schema: Schema, write_options: TableWriteOptions
) -> list[PartitionTerm] | None:
    if write_options.partition_spec is not None:
        return layout.parse_partition_terms(write_options.partition_spec, schema)
    if write_options.partitions is None:
        return None
    pairs = partition_keys.choose_transforms(write_options.partitions, schema)
    return [PartitionTerm(source.field_id, transform) for source, transform in pairs]


def stage_table_creation(
    catalog: Catalog, dataset: str, input_schema: pa.Schema, write_options: TableWriteOptions
) -> PendingTableUpdate:
    """Stages a new table, which exists only after the commit."""
    schema = schema_evolution.create_schema(input_schema)
    is_version_1 = write_options.properties.get(TableProperties.FORMAT_VERSION) == "1"
    default_properties = NEW_TABLE_PROPERTIES | ({} if is_version_1 else _ROW_LEVEL_PROPERTIES)
    spec, sort_order = _create_layout(schema, write_options)
    properties = default_properties | write_options.properties
    options = {
        "partition_spec": spec,
        "sort_order": sort_order,
        "properties": properties,
    }
    try:
        return _stage_in_catalog(catalog, dataset, schema, options)
    except (RESTError, NotImplementedError, TableAlreadyExistsError) as error:
        if not isinstance(error, TableAlreadyExistsError) and not is_staging_unsupported(error):
            raise
        if is_staging_unsupported(error):
            _create_pending_table(catalog, dataset, schema, properties)
    table = load_table(catalog, dataset)
    if table is None or not is_pending_table(table):
        raise TableAlreadyExistsError(f"Another writer has created {dataset}.")
    return _stage_pending_table(table, input_schema, write_options, properties)


def _create_pending_table(
    catalog: Catalog, dataset: str, schema: Schema, properties: Mapping[str, str]
) -> None:
    """The commit sets the layout and the other `properties`, so a failed write leaves none."""
    version = properties.get(TableProperties.FORMAT_VERSION, "2")
    properties = {TableProperties.FORMAT_VERSION: version, PENDING_PROPERTY: "true"}
    create_table = partial(catalog.create_table, dataset, schema, properties=properties)
    with suppress(TableAlreadyExistsError):
        try:
            create_table()
        except NoSuchNamespaceError:
            create_namespaces(catalog, Catalog.namespace_from(dataset))
            create_table()


def _stage_pending_table(
    table: Table,
    input_schema: pa.Schema,
    write_options: TableWriteOptions,
    properties: Mapping[str, str],
) -> PendingTableUpdate:
    """Replaces the schema if it is a target's placeholder, or that of a write that failed."""
    version = table.metadata.format_version
    if properties.get(TableProperties.FORMAT_VERSION, "2") != str(version):
        raise InvalidOption(
            f"An earlier write left {'.'.join(table.name())} empty and in format version "
            f"{version}. Drop the table, or set that format-version in table_properties."
        )
    update = PendingTableUpdate.from_table(table).with_properties(properties)
    update = update.with_updates(u.RemovePropertiesUpdate(removals=[PENDING_PROPERTY]))
    schema = schema_evolution.create_schema(input_schema)
    if schema.fields != update.config.schema.fields:
        # Field ids are never reused, and none of the earlier columns has a row.
        schema = replace_schema(Schema(), input_schema, table.metadata.last_column_id)
    layout_options = replace(write_options, partition_spec_update_mode="update")
    return _update_layout(update, schema, layout_options)


def _stage_in_catalog(
    catalog: Catalog, dataset: str, schema: Schema, options: Mapping[str, Any]
) -> PendingTableUpdate:
    normalize_warehouse(catalog)
    namespace = Catalog.namespace_from(dataset)
    identifier = get_creation_identifier(catalog, Catalog.identifier_to_tuple(dataset))
    try:
        staged = catalog.create_table_transaction(identifier, schema, **options)
    except ValueError as error:
        raise InvalidOption(
            f'Catalog "{catalog.name}" can\'t create {dataset}: {error}.'
        ) from error
    except NoSuchNamespaceError:
        create_namespaces(catalog, namespace)
        staged = catalog.create_table_transaction(identifier, schema, **options)
    table = private_api.get_staged_table(staged)
    if (location := choose_location(table.io, table.location())) != table.location():
        staged = catalog.create_table_transaction(identifier, schema, location, **options)
    table, updates = private_api.get_staged_table(staged), private_api.get_staged_updates(staged)
    return PendingTableUpdate(table, TableConfig.from_table(table), updates, creates=True)


def stage_table_changes(
    table: Table, input_schema: pa.Schema, write_options: TableWriteOptions
) -> PendingTableUpdate:
    update = PendingTableUpdate.from_table(table).with_properties(write_options.properties)
    update = _update_schema(update, input_schema, write_options.schema_update_mode == "update")
    config = update.config
    schema = config.schema
    if write_options.schema_update_mode == "overwrite" and input_schema.names:
        schema = replace_schema(schema, input_schema, config.metadata.last_column_id)
    return _update_layout(update, schema, write_options)


def stage_schema_restoration(table: Table, schema_id: int) -> PendingTableUpdate:
    """Makes an earlier schema current, and rebinds the spec and the sort order to its columns."""
    update = PendingTableUpdate.from_table(table)
    schema = TableConfig.from_table(table, schema_id).schema
    return _update_layout(update, schema, TableWriteOptions())


def _update_schema(
    update: PendingTableUpdate, input_schema: pa.Schema, evolves: bool
) -> PendingTableUpdate:
    """Applies the input's column docs and, if `evolves`, its new columns and wider types."""
    old, metadata = update.config.schema, update.config.metadata
    fields = old.fields
    if evolves:
        fields = schema_evolution.evolve_schema(old, input_schema, metadata.last_column_id)
    fields = schema_evolution.update_docs(fields, list(input_schema))
    if fields == old.fields:
        return update
    schema_id = 1 + max(schema.schema_id for schema in metadata.schemas)
    new = Schema(*fields, schema_id=schema_id, identifier_field_ids=old.identifier_field_ids)
    update = update.with_updates(
        u.AddSchemaUpdate(schema=new), u.SetCurrentSchemaUpdate(schema_id=-1)
    )
    if mapping := metadata.name_mapping():
        added: dict[int, list[NestedField]] = {}
        for field_id, new_field in index_by_id(new).items():
            parent = private_api.get_parent_id(new, field_id)
            if field_id > metadata.last_column_id >= parent:
                added.setdefault(parent, []).append(new_field)
        update = update.with_properties(
            {
                TableProperties.DEFAULT_NAME_MAPPING: update_mapping(
                    mapping, {}, added
                ).model_dump_json()
            }
        )
    return update


def add_name_mapping(update: PendingTableUpdate) -> PendingTableUpdate:
    """Adds a name mapping, which data files without field ids require."""
    if update.config.metadata.name_mapping():
        return update
    mapping = create_mapping_from_schema(update.config.schema).model_dump_json()
    return update.with_properties({TableProperties.DEFAULT_NAME_MAPPING: mapping})


def _update_layout(
    update: PendingTableUpdate, schema: Schema, write_options: TableWriteOptions
) -> PendingTableUpdate:
    """Sets the schema, spec and sort order at once, since they must be valid together."""
    config = update.config
    updates = [
        *_plan_schema_change(config, schema),
        *_plan_spec_change(config, schema, write_options),
        *_plan_sort_order_change(config, schema, write_options),
        *plan_sort_order_repairs(update.table.catalog, config, schema),
    ]
    return update.with_updates(*updates) if updates else update


def _plan_schema_change(config: TableConfig, schema: Schema) -> list[u.TableUpdate]:
    if schema == config.schema:
        return []
    schemas = config.metadata.schemas
    if existing := next((other for other in schemas if other == schema), None):
        updates: list[u.TableUpdate] = [u.SetCurrentSchemaUpdate(schema_id=existing.schema_id)]
    else:
        schema_id = 1 + max(other.schema_id for other in schemas)
        new = schema.model_copy(update={"schema_id": schema_id})
        updates = [u.AddSchemaUpdate(schema=new), u.SetCurrentSchemaUpdate(schema_id=-1)]
    if mapping := config.metadata.name_mapping():
        text = replace_name_mapping(mapping, schema).model_dump_json()
        updates.append(u.SetPropertiesUpdate(updates={TableProperties.DEFAULT_NAME_MAPPING: text}))
    return updates


def _plan_spec_change(
    config: TableConfig, schema: Schema, write_options: TableWriteOptions
) -> list[u.TableUpdate]:
    current_terms = layout.get_partition_terms(config.spec)
    terms = [new for term in current_terms if (new := rebind_term(term, config.schema, schema))]
    mode, is_explicit = (
        write_options.partition_spec_update_mode,
        write_options.partition_spec is not None,
    )
    requested = _get_requested_terms(schema, write_options) if mode or is_explicit else None
    if requested is not None:
        # A column that the spec is on may be gone, and then the spec changes in any mode.
        if mode == "update" or (is_explicit and len(terms) < len(current_terms)):
            terms = requested
        else:
            _validate_terms(terms, requested, schema, is_explicit)
    if set(map(str, terms)) == set(map(str, current_terms)):
        return []
    spec = layout.build_partition_spec(terms, schema, config.metadata)
    if spec.spec_id in config.specs:
        return [u.SetDefaultSpecUpdate(spec_id=spec.spec_id)]
    return [u.AddPartitionSpecUpdate(spec=spec), u.SetDefaultSpecUpdate(spec_id=-1)]


def _validate_terms(
    terms: list[PartitionTerm], requested: list[PartitionTerm], schema: Schema, is_explicit: bool
) -> None:
    """Raises unless `terms` include those of the step's keys, or equal an explicit spec."""
    actual, expected = (
        [layout.format_term(term, schema) for term in group] for group in (terms, requested)
    )
    if set(actual) != set(expected) if is_explicit else not set(actual) >= set(expected):
        option = "partition_spec" if is_explicit else "that option"
        raise InvalidPartition(
            f"The table's partition spec is [{', '.join(actual)}], and the write requests "
            f'[{", ".join(expected)}]. Set partition_spec_update_mode="update" to change the '
            f"spec, or omit {option} to keep it."
        )


def _plan_sort_order_change(
    config: TableConfig, schema: Schema, write_options: TableWriteOptions
) -> list[u.TableUpdate]:
    current_fields, fields = config.metadata.sort_order().fields, []
    for old in current_fields:
        term = rebind_term(PartitionTerm(old.source_id, old.transform), config.schema, schema)
        if term:
            fields.append(SortField(term.field_id, old.transform, old.direction, old.null_order))
    if write_options.sort_order is not None:
        requested = layout.parse_sort_fields(write_options.sort_order, schema)
        if requested != fields and write_options.partition_spec_update_mode == "error":
            raise InvalidPartition(
                f"The table's sort order isn't [{', '.join(write_options.sort_order)}]. Set "
                'partition_spec_update_mode="update" to change it, or omit sort_order to keep it.'
            )
        fields = requested
    if fields == current_fields:
        return []
    orders = config.metadata.sort_orders
    if existing := next((order for order in orders if order.fields == fields), None):
        return [u.SetDefaultSortOrderUpdate(sort_order_id=existing.order_id)]
    order_id = 1 + max((order.order_id for order in orders), default=0) if fields else 0
    return [
        u.AddSortOrderUpdate(sort_order=SortOrder(*fields, order_id=order_id)),
        u.SetDefaultSortOrderUpdate(sort_order_id=order_id),
    ]
