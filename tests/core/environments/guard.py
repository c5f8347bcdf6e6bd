"""A catalog and a file store that reject every write to production, and record the attempts."""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from pyiceberg.catalog import Catalog
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.table import Table

from orca_core.iceberg import catalog_client
from orca_core.iceberg.file_io import get_local_path

CATALOG_WRITES = [
    "commit_table",
    "create_table",
    "create_table_transaction",
    "register_table",
    "rename_table",
    "drop_table",
    "purge_table",
    "create_namespace",
    "update_namespace_properties",
    "drop_namespace",
]


@contextmanager
def reject_production_writes(catalog, *extra_directories):
    """Fails on any attempt, even one whose error is suppressed, and on any change."""
    directories = [*extra_directories]
    directories += [get_local_path(table.location()) for table in load_production_tables(catalog)]
    attempts = []

    def reject_attempt(*description):
        attempts.append(description)
        raise PermissionError(f"production is read-only: {description}")

    def guard_catalog_method(name, method):
        def call_method(target, *arguments, **options):
            identifier = target.name() if isinstance(target, Table) else target
            if not Catalog.identifier_to_tuple(identifier)[0].startswith("orca_env_"):
                reject_attempt(name, identifier)
            return method(target, *arguments, **options)

        return call_method

    def guard_file_method(name, method):
        def call_method(io, file):
            path = Path(get_local_path(getattr(file, "location", file)))
            if any(map(path.is_relative_to, directories)):
                reject_attempt(name, path)
            return method(io, file)

        return call_method

    def capture_production():
        paths = (path for directory in directories for path in Path(directory).rglob("*"))
        locations = [table.metadata_location for table in load_production_tables(catalog)]
        return locations, {path: path.is_file() and path.read_bytes() for path in paths}

    before = capture_production()
    with ExitStack() as stack:
        for name in CATALOG_WRITES:
            guarded = guard_catalog_method(name, getattr(catalog, name))
            stack.enter_context(patch.object(catalog, name, guarded))
        for name in ("new_output", "delete"):
            guarded = guard_file_method(name, getattr(PyArrowFileIO, name))
            stack.enter_context(patch.object(PyArrowFileIO, name, guarded))
        yield
    assert attempts == []
    assert capture_production() == before


def load_production_tables(catalog):
    return [catalog.load_table(name) for name in catalog_client.list_tables(catalog)]
