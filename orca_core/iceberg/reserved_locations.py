"""Keeps a new table out of the directory of a table that had its name before a rename.

Most catalogs derive a location from the name, and a rename moves no file. Pins and commit summaries
identify a table by its location, so two tables must not share one. The marker is a file, so that it
outlasts the state database.
"""

from itertools import count

from pyiceberg.io import FileIO
from pyiceberg.table import Table

from orca_core.iceberg.file_io import sync_local_files, translate_storage_errors


def get_marker_location(table_location: str) -> str:
    # Engines' orphan deletion ignores names that start with an underscore.
    return f"{table_location.rstrip('/')}/metadata/_orca-reserved"


def reserve_location(table: Table) -> None:
    marker = get_marker_location(table.location())
    with translate_storage_errors(marker), table.io.new_output(marker).create(True) as stream:
        stream.write(str(table.metadata.table_uuid).encode())
    sync_local_files([marker])


def choose_location(io: FileIO, default_location: str) -> str:
    """Returns the first unreserved location, which is the same for concurrent creators."""
    location = default_location
    for index in count(2):
        if not _is_reserved(io, location):
            break
        # A dataset's table name has no dot, so this is no other table's default location.
        location = f"{default_location.rstrip('/')}.{index}"
    return location


def _is_reserved(io: FileIO, location: str) -> bool:
    marker = get_marker_location(location)
    with translate_storage_errors(marker):
        try:
            return io.new_input(marker).exists()
        except OSError as error:
            # S3 denies access to a missing key if the credentials can't list.
            if isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error):
                return False
            raise
