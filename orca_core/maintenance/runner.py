"""Runs the maintenance actions on tables, in order."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import tenacity
from pyiceberg.table import Table

from orca_core.errors import InvalidOption, NoSuchDataset, OrcaError, UnsupportedTable
from orca_core.iceberg import catalog_client
from orca_core.iceberg.catalog_client import load_table_or_raise
from orca_core.iceberg.environment_catalog import EnvironmentCatalog, is_production_table
from orca_core.iceberg.file_io import get_local_path
from orca_core.iceberg.table_config import TableConfig
from orca_core.maintenance.colocated_tables import ColocatedTables
from orca_core.maintenance.delete_orphan_files import delete_unreferenced_files
from orca_core.maintenance.delete_rejected_files import delete_rejected_files
from orca_core.maintenance.expire_snapshots import (
    expire_snapshots,
    find_retained_snapshot_ids,
    get_retention,
    is_gc_enabled,
)
from orca_core.maintenance.formatting import format_names
from orca_core.maintenance.locations import get_file_name, normalize_location
from orca_core.maintenance.maintained_table import MaintainedTable
from orca_core.maintenance.options import MaintenanceOptions, MaintenanceReport
from orca_core.maintenance.prune_history import prune_history
from orca_core.maintenance.reachable_files import get_metadata_files
from orca_core.maintenance.redact_paths import redact_removed_partitions
from orca_core.maintenance.redact_reads import redact_read_filters
from orca_core.maintenance.rewrite_data_files import compact_data_files, repair_readded_files
from orca_core.run import LakeResources
from orca_core.state.erasure_store import remove_old_pages
from orca_core.state.rejected_store import RejectedStore
from orca_core.state.snapshot_store import list_written_datasets
from orca_core.validation import suggest_name

_MAX_ATTEMPTS = 5


class MaintenanceRunner:
    """One round of maintenance, for one table or many."""

    def __init__(self, resources: LakeResources, options: MaintenanceOptions) -> None:
        self._resources, self._options = resources, options
        self._colocated_tables = ColocatedTables(resources.catalog)

    def maintain_tables(self, datasets: Sequence[str] = ()) -> Iterator[MaintenanceReport]:
        """Yields a report for each dataset. A table's failure is in its report's `error`.

        Args:
            datasets: By default those that Orca has written, since a catalog may be shared.
        """
        runs_pruned = prune_history(self._resources, self._options)
        for dataset in dict.fromkeys(datasets or self._find_written_datasets()):
            try:
                report = self._maintain_table(dataset)
            except OrcaError as error:
                report = MaintenanceReport(dataset, self._options.dry_run, error=str(error))
            yield self._add_pruned_runs(report, runs_pruned)
            runs_pruned = 0

    def maintain(self, dataset: str) -> MaintenanceReport:
        """Repairs and compacts a table, expires its snapshots, and deletes unreferenced files.

        Raises:
            NoSuchDataset: The table doesn't exist.
            InvalidOption: A catalog property or a retention property is invalid.
            UnsupportedTable: The table can't be maintained safely.
        """
        report = self._maintain_table(dataset)
        return self._add_pruned_runs(report, prune_history(self._resources, self._options))

    def _add_pruned_runs(self, report: MaintenanceReport, run_count: int) -> MaintenanceReport:
        if run_count:
            report.runs_pruned = run_count
            verb = "Would prune" if report.dry_run else "Pruned"
            report.notes.append(f"{verb} {run_count:,} of the lake's runs from the state database.")
        return report

    def _maintain_table(self, dataset: str) -> MaintenanceReport:
        table = self._load_valid_table(dataset)
        report = MaintenanceReport(dataset, self._options.dry_run)
        if table and is_production_table(table):
            report.notes.append("This environment hasn't written the table, so it is production's.")
            return report
        report.rejected_files = delete_rejected_files(
            self._resources, dataset, table, self._options
        )
        if table is None:
            report.notes.append("The table doesn't exist: a check rejected its first rows.")
            return report
        target = MaintainedTable(self._resources, dataset, str(table.metadata.table_uuid))
        # Concurrent maintenance may expire a snapshot while this process is reading it.
        tenacity.Retrying(
            retry=tenacity.retry_if_exception_cause_type(FileNotFoundError),
            stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
            reraise=True,
        )(self._run_actions, target, table, report)
        if errors := self._colocated_tables.index.load_errors:
            names = format_names(sorted(map(".".join, errors)))
            first_error = errors[min(errors)].splitlines()[0]
            report.notes.append(f"Other tables ({names}) couldn't be loaded. {first_error}")
        return report

    def _run_actions(
        self, target: MaintainedTable, table: Table, report: MaintenanceReport
    ) -> None:
        options = self._options
        report.notes.clear()
        if not options.dry_run:
            target.resolve_intents()
        try:
            repair_readded_files(target, options, report)
            if options.compact and not report.compacted.count:
                compact_data_files(target, options, report)
        except UnsupportedTable as error:
            report.notes.append(f"Nothing was compacted. {error}")
        if not is_gc_enabled(table):
            report.snapshots_kept = len(target.load_table().snapshots())
            report.notes.append("gc.enabled is false, so nothing was expired or deleted.")
            return
        table, expired = expire_snapshots(target, options, report, self._colocated_tables.index)
        delete_unreferenced_files(target, options, report, self._colocated_tables, table, expired)
        if not options.dry_run and not get_retention(table, options):
            has_redacted_paths = redact_removed_partitions(target)
            if redact_read_filters(target) or has_redacted_paths:
                remove_old_pages(self._resources.state)

    def _load_valid_table(self, dataset: str) -> Table | None:
        """Returns None if only rejected rows exist for `dataset`."""
        catalog = self._resources.catalog
        if not isinstance(dataset, str):
            raise InvalidOption(f'dataset must be a "namespace.table" string, got {dataset!r}.')
        if catalog.properties.get("snapshot-loading-mode") == "refs":
            raise InvalidOption(
                f'snapshot-loading-mode of catalog "{catalog.name}" must be "all", got "refs". '
                "Maintenance would delete the files of the omitted snapshots as orphans."
            )
        if (table := load_table_or_raise(catalog, dataset)) is None:
            if RejectedStore(self._resources.state).find_expired(0, dataset):
                return None
            hint = suggest_name(dataset, self._list_datasets())
            raise NoSuchDataset(f"There is no table {dataset} to maintain.{hint}")
        # These reject an unknown format version and invalid properties before anything changes.
        TableConfig.from_table(table)
        find_retained_snapshot_ids(table, self._options)
        validate_lake_is_original(table, dataset)
        return table

    def _find_written_datasets(self) -> list[str]:
        """Returns the names that steps use, which Glue and Hive list in lower case."""
        catalog, state = self._resources.catalog, self._resources.state
        listed = set(self._list_datasets())
        folded = {name.lower() for name in listed}

        def is_in_catalog(name: str) -> bool:
            try:
                return name.lower() in folded and load_table_or_raise(catalog, name) is not None
            except OrcaError:
                return True

        written = {
            name for name in list_written_datasets(state) if name in listed or is_in_catalog(name)
        }
        return sorted(written | {write.dataset for write in RejectedStore(state).find_expired(0)})

    def _list_datasets(self) -> list[str]:
        return [".".join(name) for name in catalog_client.list_tables(self._resources.catalog)]


def validate_lake_is_original(table: Table, dataset: str) -> None:
    if _is_in_copied_lake(table):
        raise UnsupportedTable(
            f"This lake's directory is a copy, and its {dataset} still points to the original's "
            f"files at {table.location()}. Use the original."
        )


def _is_in_copied_lake(table: Table) -> bool:
    """Locations are absolute, so a copied warehouse contains only unreferenced duplicates."""
    catalog, name = table.catalog, table.name()
    if isinstance(catalog, EnvironmentCatalog) and not is_production_table(table):
        name = catalog.environment.to_physical(name)
    if not (warehouse := get_local_path(catalog.properties.get("warehouse", ""))):
        return False
    for location in get_metadata_files(table):
        path = Path(warehouse, *name, "metadata", get_file_name(location))
        if path.exists() and normalize_location(str(path)) != normalize_location(location):
            return True
    return False
