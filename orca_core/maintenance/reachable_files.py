"""Finds the files that are reachable from snapshots."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from pyiceberg.io import FileIO
from pyiceberg.table import Table

from orca_core.iceberg.file_io import map_remote_concurrently, translate_storage_errors
from orca_core.iceberg.manifests import read_manifest_entries, read_manifest_list
from orca_core.maintenance.options import MaintenanceOptions


@dataclass
class ReachableFiles:
    """Locations as the metadata has them. Each field's files are referenced by the next's."""

    contents: set[str] = field(default_factory=set)
    """Data files and delete files."""
    manifests: set[str] = field(default_factory=set)
    manifest_lists: set[str] = field(default_factory=set)


def find_reachable_files(
    io: FileIO,
    manifest_lists: Collection[str],
    options: MaintenanceOptions,
    *,
    is_expired: bool = False,
    excluded_manifests: Collection[str] = (),
    may_be_missing: Callable[[str], bool] = lambda _: False,
) -> ReachableFiles:
    """Returns the files reachable from `manifest_lists`, except through `excluded_manifests`.

    A missing file is an error, unless it `may_be_missing`, or `is_expired`: an earlier deletion
    may be incomplete.
    """

    def read_file[T](reader: Callable[[str], Iterable[T]], location: str) -> list[T]:
        with translate_storage_errors(location):
            try:
                return list(reader(location))
            except FileNotFoundError:
                if is_expired or may_be_missing(location):
                    return []
                raise

    def read_files[T](
        file_type: str, reader: Callable[[str], Iterable[T]], paths: Sequence[str]
    ) -> Iterable[T]:
        for batch in options.iter_batches(f"Reading {status} {file_type}", paths):
            for items in map_remote_concurrently(partial(read_file, reader), batch, batch[0]):
                yield from items

    def read_content_paths(location: str) -> Iterable[str]:
        return (
            entry.data_file.file_path for entry in read_manifest_entries(io, manifests[location])
        )

    status = "expired" if is_expired else "kept"
    manifests = {
        manifest.manifest_path: manifest
        for manifest in read_files(
            "snapshots", partial(read_manifest_list, io), list(manifest_lists)
        )
        if manifest.manifest_path not in excluded_manifests
    }
    return ReachableFiles(
        set(read_files("manifests", read_content_paths, list(manifests))),
        set(manifests),
        set(manifest_lists),
    )


def get_statistics_files(table: Table, snapshot_ids: Collection[int]) -> set[str]:
    files = (*table.metadata.statistics, *table.metadata.partition_statistics)
    return {file.statistics_path for file in files if file.snapshot_id in snapshot_ids}


def get_metadata_files(table: Table) -> set[str]:
    return {
        table.metadata_location,
        *(entry.metadata_file for entry in table.metadata.metadata_log),
    }
