"""Builds the schema that replaces a table's under `schema_update_mode="overwrite"`."""

import pyarrow as pa
from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.schema import Schema
from pyiceberg.table.name_mapping import NameMapping, create_mapping_from_schema
from pyiceberg.table.sorting import SortField, SortOrder
from pyiceberg.transforms import VoidTransform
from pyiceberg.utils.properties import property_as_bool

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.catalog_view import get_production_catalog
from orca_core.iceberg.compat.sort_order_replacement import ReplaceSortOrder
from orca_core.iceberg.table_config import TableConfig, to_arrow_type
from orca_core.iceberg.terms import PartitionTerm

ALLOW_DROP_PROPERTY = "orca.sort-orders.allow-dropped-columns"


def replace_schema(old: Schema, input_schema: pa.Schema, last_column_id: int) -> Schema:
    """Returns the input's columns, in its order and with its types.

    A column keeps its field id if Iceberg allows its type change, and is a new column otherwise.
    """
    old_fields = {field.name: field for field in old.fields}
    # The table's type applies where the input's is unknown, or equals it.
    retained_names = {
        column.name
        for column in input_schema
        if column.name in old_fields
        and column.type in (pa.null(), to_arrow_type(old_fields[column.name].field_type))
    }
    # This rejects duplicate names. Retained columns may have types that creation doesn't produce.
    created = schema_evolution.create_schema(
        pa.schema(
            column.with_type(pa.int32()) if column.name in retained_names else column
            for column in input_schema
        )
    )
    fields = []
    for column, new_field in zip(input_schema, created.fields, strict=True):
        field = old_fields.get(column.name)
        column_schema = pa.schema([column])
        if field:
            (field,) = schema_evolution.evolve_schema(Schema(field), column_schema, last_column_id)
        if field is None or (
            column.name not in retained_names
            and to_arrow_type(field.field_type) != to_arrow_type(new_field.field_type)
        ):
            (field,) = schema_evolution.evolve_schema(Schema(), column_schema, last_column_id)
        last_column_id = max(last_column_id, Schema(field).highest_field_id)
        fields.append(field)
    identifier_ids = set(old.identifier_field_ids)
    has_identifiers = identifier_ids <= Schema(*fields).field_ids
    return Schema(*fields, identifier_field_ids=old.identifier_field_ids if has_identifiers else [])


def replace_name_mapping(mapping: NameMapping, schema: Schema) -> NameMapping:
    """Maps the columns of `schema`, and keeps the entries of other names for earlier snapshots."""
    new_fields = create_mapping_from_schema(schema)
    names = {name for field in new_fields for name in field.names}
    aliases = {field.field_id: [n for n in field.names if n not in names] for field in mapping}
    return NameMapping(
        [
            *(
                field.model_copy(update={"names": field.names + aliases.get(field.field_id, [])})
                for field in new_fields
            ),
            *(
                field.model_copy(update={"names": aliases[field.field_id]})
                for field in mapping
                if field.field_id not in schema.field_ids and aliases[field.field_id]
            ),
        ]
    )


def rebind_term(term: PartitionTerm, old: Schema, new: Schema) -> PartitionTerm | None:
    """Returns `term` on the column of the same name in `new`, if its transform accepts one."""
    if term.field_id in new.field_ids:
        return term
    name = old.find_column_name(term.field_id)
    if name not in new.column_names:
        return None
    field = new.find_field(name)
    is_valid = term.transform.can_transform(field.field_type)
    return PartitionTerm(field.field_id, term.transform) if is_valid else None


def plan_sort_order_repairs(
    catalog: Catalog, config: TableConfig, schema: Schema
) -> list[ReplaceSortOrder]:
    """Returns the updates that remove the columns which `schema` lacks from every sort order.

    Iceberg 1.11.0 binds even unused sort orders to the current schema, so Spark can't write a
    table in which one has a dropped column.
    """
    dropped_ids = config.schema.field_ids - schema.field_ids
    source_ids = {
        order.order_id: ids
        for order in config.metadata.sort_orders
        if (ids := dropped_ids & {field.source_id for field in order.fields})
    }
    if not source_ids or property_as_bool(config.metadata.properties, ALLOW_DROP_PROPERTY, False):
        return []
    # A worker has no catalog, and its updates are never committed.
    is_in_process = isinstance(get_production_catalog(catalog), MetastoreCatalog | NoopCatalog)
    primitive_ids = [field.field_id for field in schema.fields if field.field_type.is_primitive]
    if not is_in_process or not primitive_ids:
        names = sorted(
            str(config.schema.find_column_name(i)) for i in set().union(*source_ids.values())
        )
        raise SchemaMismatch(
            f"The new schema drops or retypes the columns {names}, which a current or earlier sort "
            f'order uses, and catalog "{catalog.name}" can\'t remove a sort order. Spark with '
            "Iceberg 1.11.0 could then no longer write the table. Nothing was written. Keep those "
            f"columns, or set the table property {ALLOW_DROP_PROPERTY} to true if no such engine "
            "writes it."
        )
    # Data files name their order by id, so the id stays, with an order that all rows have.
    constant = SortField(primitive_ids[0], VoidTransform())
    return [
        ReplaceSortOrder.model_validate({"sort-order": SortOrder(constant, order_id=order_id)})
        for order_id in source_ids
    ]
