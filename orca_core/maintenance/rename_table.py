"""Renames a table in the catalog, and then in the state database."""

from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from pyiceberg.table import update as u

from orca_core.errors import InvalidOption, StorageError, UnsupportedTable
from orca_core.iceberg import catalog_client
from orca_core.iceberg.environment_catalog import EnvironmentCatalog
from orca_core.iceberg.reserved_locations import reserve_location
from orca_core.iceberg.table_lookup import build_missing_table_error, find_table
from orca_core.maintenance.runner import validate_lake_is_original
from orca_core.run import LakeResources
from orca_core.state.dataset_store import DatasetStore

PREVIOUS_NAME_PROPERTY = "orca.previous-name"


def rename_table(resources: LakeResources, dataset: str, new_dataset: str) -> None:
    """Each stage is idempotent, and `PREVIOUS_NAME_PROPERTY` identifies an interrupted rename."""
    catalog = resources.catalog
    if isinstance(catalog, EnvironmentCatalog):
        raise UnsupportedTable(
            f'The environment "{catalog.environment.name}" can\'t rename {dataset}: it uses '
            "production's table names. Nothing was changed. Rename the table in production."
        )
    source, target = find_table(catalog, dataset), find_table(catalog, new_dataset)
    catalog_client.validate_dataset_name(new_dataset)
    if target is not None:
        store = DatasetStore(resources.state, dataset, str(target.metadata.table_uuid))
        is_renamed = dataset != new_dataset and (
            (source is None and target.properties.get(PREVIOUS_NAME_PROPERTY) == dataset)
            or store.has_records()
        )
        if is_renamed and not _is_same_table(source, target):
            store.rename_records(new_dataset, target.location(), is_name_free=source is None)
            return
    if source is None:
        raise build_missing_table_error(catalog, dataset)
    if target is not None:
        raise _build_name_conflict_error(dataset, new_dataset)

    validate_lake_is_original(source, dataset)
    store = DatasetStore(resources.state, dataset, str(source.metadata.table_uuid))
    store.validate_table_is_idle("rename")
    _complete_previous_rename(resources, source, dataset)
    reserve_location(source)
    _rename_in_catalog(catalog, source, dataset, new_dataset)
    store.rename_records(new_dataset, source.location(), is_name_free=True)


def _is_same_table(source: Table | None, target: Table) -> bool:
    return source is not None and source.metadata.table_uuid == target.metadata.table_uuid


def _complete_previous_rename(resources: LakeResources, table: Table, dataset: str) -> None:
    previous_name = table.properties.get(PREVIOUS_NAME_PROPERTY, dataset)
    store = DatasetStore(resources.state, previous_name, str(table.metadata.table_uuid))
    if previous_name != dataset and store.has_records():
        is_name_free = find_table(resources.catalog, previous_name) is None
        store.rename_records(dataset, table.location(), is_name_free=is_name_free)


def _rename_in_catalog(catalog: Catalog, table: Table, dataset: str, new_dataset: str) -> None:
    try:
        catalog_client.commit_table(
            table,
            [u.AssertTableUUID(uuid=table.metadata.table_uuid)],
            [u.SetPropertiesUpdate(updates={PREVIOUS_NAME_PROPERTY: dataset})],
        )
        with catalog_client.translate_catalog_errors(catalog, f"rename {dataset}"):
            catalog_client.create_namespaces(catalog, Catalog.namespace_from(new_dataset))
            catalog.rename_table(dataset, new_dataset)
    except iceberg.TableAlreadyExistsError:
        raise _build_name_conflict_error(dataset, new_dataset) from None
    except (
        catalog_client.CommitConflictError,
        catalog_client.CommitStateUnknownError,
        iceberg.NoSuchTableError,
    ) as error:
        raise StorageError(
            f'Catalog "{catalog.name}" failed to rename {dataset}: {error}. Repeat the rename.'
        ) from error


def _build_name_conflict_error(dataset: str, new_dataset: str) -> InvalidOption:
    return InvalidOption(
        f"{dataset} can't be renamed to {new_dataset}, which exists. Choose another name, or drop "
        "that table first."
    )
