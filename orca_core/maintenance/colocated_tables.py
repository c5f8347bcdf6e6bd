"""Finds the other tables that use files in a table's directories."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from gzip import GzipFile
from typing import Any, cast

from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog
from pyiceberg.io import FileIO
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import Table
from pyiceberg.typedef import Identifier

from orca_core.errors import UnsupportedTable
from orca_core.iceberg.clones import CLONE_UUID_PROPERTY, is_clone
from orca_core.iceberg.file_io import map_concurrently, translate_storage_errors
from orca_core.maintenance.catalog_index import CatalogIndex
from orca_core.maintenance.locations import FileInfo, get_directories, is_within, normalize_location
from orca_core.maintenance.reachable_files import get_metadata_files
from orca_core.model.environment import parse_namespace, to_logical

_TABLE_UUID = re.compile(rb'"table-uuid"\s*:\s*"([^"]+)"')
_HEAD_BYTES = 4096


class ColocatedTables:
    def __init__(self, catalog: Catalog) -> None:
        self.index = CatalogIndex(catalog)

    def find_tables(self, table: Table, referencing_datasets: Collection[str]) -> list[Table]:
        """Returns `referencing_datasets`, the tables that share a directory, and all their clones.

        Raises:
            UnsupportedTable: One of those can't be loaded, so its files are unknown.
        """
        directories, entries = get_directories(table), dict(self.index.iter_entries())
        referencing = {dataset.lower() for dataset in referencing_datasets}
        tables = self._reload_tables(
            table,
            [
                name
                for name, entry in entries.items()
                if any(is_within(path, entry.directories) for path in directories)
                or any(is_within(path, directories) for path in entry.directories)
                or _fold_name(name) in referencing
            ],
        )
        uuids = {str(source.metadata.table_uuid) for source in (table, *tables)}
        # A clone that can't be loaded, or was re-created in this round, is known only by its name.
        names = {_fold_name(source.name()) for source in (table, *tables)}
        clone_names = [
            name
            for name, entry in entries.items()
            if parse_namespace(name[0])[0]
            and (entry.cloned_uuid in uuids or _fold_name(to_logical(name)) in names)
        ]
        return tables + list(filter(is_clone, self._reload_tables(table, clone_names)))

    def _reload_tables(self, table: Table, names: Sequence[Identifier]) -> list[Table]:
        tables = []
        for name in names:
            other = None if name == table.name() else self.index.reload_table(name)
            if name in self.index.load_errors and name != table.name():
                raise _build_load_error(table, ".".join(name), self.index.load_errors[name])
            if other and not _is_same_table(other, table):
                tables.append(other)
        return tables


def find_unregistered_tables(
    table: Table, other_tables: Sequence[Table], files: Mapping[str, FileInfo]
) -> list[Table]:
    """Returns dropped tables and other catalogs' tables, as of their newest metadata file."""
    tables = [table, *other_tables]
    referenced = {normalize_location(path) for t in tables for path in get_metadata_files(t)}
    candidates = [
        file
        for path, file in files.items()
        if path.endswith((".metadata.json", ".metadata.json.gz")) and path not in referenced
    ]
    locations = [file.location for file in candidates]
    uuids = map_concurrently(partial(_read_table_uuid, table.io), locations, table.location())
    ignored_uuids = {None, *(str(t.metadata.table_uuid) for t in tables)}
    ignored_uuids.add(table.properties.get(CLONE_UUID_PROPERTY))
    files_by_uuid = defaultdict(list)
    for file, uuid in zip(candidates, uuids, strict=True):
        if uuid not in ignored_uuids:
            files_by_uuid[uuid].append(file)
    unregistered = []
    for metadata_files in files_by_uuid.values():
        location = max(metadata_files, key=lambda file: file.modified_at).location
        name = (f"the table of {location}",)
        try:
            with translate_storage_errors(location):
                metadata = FromInputFile.table_metadata(table.io.new_input(location))
        except (ValueError, iceberg.ValidationError) as error:
            raise _build_load_error(table, name[0], str(error)) from error
        unregistered.append(Table(name, metadata, location, table.io, table.catalog))
    return unregistered


def _fold_name(name: Identifier) -> str:
    """Glue and Hive list a table in lower case, whatever name it was created with."""
    return ".".join(name).lower()


def _is_same_table(first: Table, second: Table) -> bool:
    has_same_uuid = first.metadata.table_uuid == second.metadata.table_uuid
    return has_same_uuid and _fold_name(first.name()) == _fold_name(second.name())


def _build_load_error(table: Table, other_name: str, cause: str) -> UnsupportedTable:
    return UnsupportedTable(
        f"No file of {'.'.join(table.name())} was deleted, because {other_name} may use them and "
        f"can't be loaded: {cause}"
    )


def _read_table_uuid(io: FileIO, location: str) -> str | None:
    """A metadata file can be large, and usually has the UUID at its start."""
    with (
        translate_storage_errors(location),
        suppress(FileNotFoundError, EOFError),
        io.new_input(location).open() as stream,
    ):
        is_compressed = location.endswith((".gz.metadata.json", ".gz"))
        text = GzipFile(fileobj=cast(Any, stream)) if is_compressed else stream
        head = text.read(_HEAD_BYTES)
        if match := _TABLE_UUID.search(head) or _TABLE_UUID.search(head + cast(Any, text).read()):
            return match[1].decode().lower()
    return None
