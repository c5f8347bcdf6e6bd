"""Drops a table from the catalog, and reports what depends on it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from pyiceberg.exceptions import BadRequestError, NoSuchTableError
from pyiceberg.io import load_file_io
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import Table

from orca_core import lineage
from orca_core.commit.ownership import OWNER_PROPERTY
from orca_core.errors import InvalidOption
from orca_core.iceberg import catalog_client
from orca_core.iceberg.environment_catalog import (
    EnvironmentCatalog,
    is_production_table,
    validate_table_is_own,
)
from orca_core.iceberg.file_io import translate_storage_errors
from orca_core.iceberg.table_lookup import build_missing_table_error, find_table
from orca_core.maintenance.options import FileStats
from orca_core.maintenance.purge_files import purge_files, validate_purge
from orca_core.run import LakeResources
from orca_core.state.dataset_store import DatasetStore, find_dropped_tables


@dataclass(frozen=True, kw_only=True)
class DropReport:
    """What a drop did or, in a dry run, what it would do."""

    dataset: str
    dry_run: bool
    location: str = ""
    owner: str = ""
    """The asset that the table stores."""
    derived_datasets: tuple[str, ...] = ()
    """The existing tables that were written by a step that read this one."""
    readers: tuple[str, ...] = ()
    """The pipelines that declare that they read it."""
    writers: tuple[str, ...] = ()
    deleted_files: FileStats = field(default_factory=FileStats)
    retained_file_count: int = 0
    """The data files that a purge leaves, because a user or another table owns them."""


def drop_table(resources: LakeResources, dataset: str, purge: bool, dry_run: bool) -> DropReport:
    """The catalog's drop comes before any deletion, so no reader sees a partly deleted table."""
    catalog = resources.catalog
    table = find_table(catalog, dataset)
    if (table is None or is_production_table(table)) and (
        records := find_dropped_tables(resources.state, dataset)
    ):
        reports = [_resume_drop(resources, dataset, *record, purge, dry_run) for record in records]
        return replace(
            reports[0],
            deleted_files=sum((report.deleted_files for report in reports), FileStats()),
            retained_file_count=sum(report.retained_file_count for report in reports),
        )
    if table is None:
        raise build_missing_table_error(catalog, dataset)
    validate_table_is_own(table, "drop")
    store = DatasetStore(resources.state, dataset, str(table.metadata.table_uuid))
    store.validate_table_is_idle("drop")
    if purge:
        validate_purge(table, dataset)
    report = _build_report(resources, store, table, dry_run)
    if not dry_run:
        store.record_drop(table.metadata_location)
        with (
            catalog_client.translate_catalog_errors(catalog, f"drop {dataset}"),
            suppress(NoSuchTableError),
        ):
            try:
                catalog.drop_table(dataset)
            except BadRequestError as error:
                # S3 Tables deletes a table's files itself, and drops no table without them.
                if "purge enabled" not in str(error):
                    raise
                if purge:
                    catalog.purge_table(dataset)
                store.delete_drop_record()
                if purge:
                    return report
                raise InvalidOption(
                    f'Catalog "{catalog.name}" drops {dataset} only with its files. Nothing was '
                    "changed. Pass purge=True, or --purge."
                ) from error
    return _purge_table(resources, store, table, report) if purge else report


def _resume_drop(
    resources: LakeResources,
    dataset: str,
    table_uuid: str,
    location: str,
    purge: bool,
    dry_run: bool,
) -> DropReport:
    catalog = resources.catalog
    store = DatasetStore(resources.state, dataset, table_uuid)
    io = load_file_io(catalog.properties, location)
    with translate_storage_errors(location):
        try:
            metadata = FromInputFile.table_metadata(io.new_input(location))
        except FileNotFoundError:
            # A purge deletes this file last.
            if not dry_run:
                store.delete_drop_record()
            return DropReport(dataset=dataset, dry_run=dry_run)
    if isinstance(catalog, EnvironmentCatalog):
        metadata = catalog.to_logical_metadata(metadata)
    table = Table(tuple(dataset.split(".")), metadata, location, io, catalog)
    report = _build_report(resources, store, table, dry_run)
    if not purge:
        return report
    validate_purge(table, dataset)
    return _purge_table(resources, store, table, report)


def _build_report(
    resources: LakeResources, store: DatasetStore, table: Table, dry_run: bool
) -> DropReport:
    flows = [flow for flow in lineage.flows(resources.state) if flow.dataset == store.dataset]
    derived = store.find_derived_datasets()
    return DropReport(
        dataset=store.dataset,
        dry_run=dry_run,
        location=table.location(),
        owner=table.properties.get(OWNER_PROPERTY, ""),
        derived_datasets=tuple(name for name in derived if find_table(resources.catalog, name)),
        readers=tuple(flow.pipeline for flow in flows if not flow.writes),
        writers=tuple(flow.pipeline for flow in flows if flow.writes),
    )


def _purge_table(
    resources: LakeResources, store: DatasetStore, table: Table, report: DropReport
) -> DropReport:
    result = purge_files(resources, store.dataset, table, report.dry_run)
    if result.is_complete and not report.dry_run:
        store.delete_drop_record()
    return replace(report, deleted_files=result.deleted, retained_file_count=result.retained_count)
