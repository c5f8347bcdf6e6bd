"""Lists a table's directories, and normalizes locations for comparison."""

import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from pyarrow import fs
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.table import Table
from pyiceberg.table.locations import SimpleLocationProvider

from orca_core.iceberg.directories import TOMBSTONE_DIRECTORY
from orca_core.iceberg.file_io import get_local_path, translate_storage_errors
from orca_core.iceberg.vended_credentials import VendedFileIO

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*):(/.*)", re.DOTALL)
_SCHEME_ALIASES = {
    "s3a": "s3",
    "s3n": "s3",
    "gcs": "gs",
    "abfss": "abfs",
    "wasb": "abfs",
    "wasbs": "abfs",
}


@dataclass(frozen=True)
class FileInfo:
    location: str
    size: int
    modified_at: float


def normalize_location(location: str) -> str:
    """Returns one form for all locations of a file. It can be compared, but not opened."""
    url = _URL.fullmatch(location)
    scheme, path = (url[1].lower(), url[2]) if url else ("file", location)
    if scheme == "file":
        return os.path.realpath(path.removeprefix("//localhost") if url else path)
    return f"{_SCHEME_ALIASES.get(scheme, scheme)}://{posixpath.normpath(path.lstrip('/'))}"


def get_file_name(location: str) -> str:
    return unquote(location.rpartition("/")[2])


def is_within(path: str, directories: Iterable[str]) -> bool:
    """Returns whether `path` is in or equal to any of `directories`. All must be normalized."""
    return any(f"{path}/".startswith(f"{directory.rstrip('/')}/") for directory in directories)


def get_write_directories(table: Table) -> list[str]:
    """Returns the directories for the table's new data files and metadata files."""
    provider = SimpleLocationProvider(table.location(), table.properties)
    return [provider.data_path, provider.metadata_path]


def get_default_directories(table: Table) -> list[str]:
    names = "data", "metadata", TOMBSTONE_DIRECTORY
    return [get_subdirectory(table.location(), name) for name in names]


def get_directories(table: Table) -> dict[str, str]:
    """Maps each of the table's normalized directories to its location."""
    locations = get_default_directories(table) + get_write_directories(table)
    return {normalize_location(location): location for location in locations}


def get_subdirectory(table_location: str, name: str) -> str:
    return f"{table_location.rstrip('/')}/{name}"


def remove_empty_directories(location: str, *, keep_root: bool = False) -> None:
    """Removes the empty directories in a local `location`, which is one of them by default."""
    if root := get_local_path(location):
        for directory, _, _ in Path(root).walk(top_down=False):
            if not keep_root or directory != Path(root):
                with suppress(OSError):
                    directory.rmdir()


def index_files(io: FileIO, directories: Iterable[str]) -> dict[str, FileInfo]:
    """Returns the files in `directories`, by normalized location."""
    locations = {normalize_location(directory): directory for directory in directories}
    return {
        path: file
        for directory in locations.values()
        for file in list_files(io, directory)
        # A symbolic link may point outside the directories.
        if is_within(path := normalize_location(file.location), locations)
    }


def list_files(io: FileIO, directory: str) -> list[FileInfo]:
    """Lists `directory` recursively."""
    with translate_storage_errors(directory):
        filesystem, path = _open_filesystem(io, directory)
        entries = filesystem.get_file_info(
            fs.FileSelector(path, allow_not_found=True, recursive=True)
        )
    return [
        FileInfo(directory + info.path[len(path) :], info.size, info.mtime.timestamp())
        for info in entries
        if info.type == fs.FileType.File and info.mtime and info.path.startswith(f"{path}/")
    ]


def _open_filesystem(io: FileIO, directory: str) -> tuple[fs.FileSystem, str]:
    """PyIceberg's `FileIO` can't list, but the libraries under it can."""
    if isinstance(io, VendedFileIO):
        io = io.get_file_io(f"{directory}/")
    scheme, host, path = PyArrowFileIO.parse_location(directory, io.properties)
    if get_fs := getattr(io, "get_fs", None):
        filesystem = get_fs(scheme)
        return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), filesystem._strip_protocol(directory)
    arrow = io if isinstance(io, PyArrowFileIO) else PyArrowFileIO(io.properties)
    return arrow.fs_by_scheme(scheme, host), path
