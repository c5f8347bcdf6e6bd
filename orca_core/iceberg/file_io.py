"""File I/O: concurrency, error translation, fsync and cleanup of uncommitted files."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from urllib.parse import unquote

from pyiceberg.io import FileIO, OutputStream

from orca_core.errors import StorageError
from orca_core.iceberg.compat.s3_uploads import enable_single_request_uploads

CPU_COUNT = os.process_cpu_count() or 1
_MAX_CONCURRENT_REQUESTS = 16
_MAX_SERIAL_SYNCS = 4
_COPY_BUFFER_BYTES = 8 << 20
# Windows flushes only a file that is open for writing.
_FSYNC_OPEN_FLAGS = os.O_RDWR if os.name == "nt" else os.O_RDONLY
_FSYNC_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOTSUP, errno.EROFS)
_DRIVE_LOCATION = re.compile(r"(?:file:/*)?([A-Za-z]:[/\\].*)", re.DOTALL)
_LOCAL_URI_PREFIX = re.compile(r"file:(?://localhost(?=/))?", re.IGNORECASE)
_URI_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def get_local_path(location: str) -> str | None:
    """Returns the file system path of a location in metadata, or None if it is remote."""
    if match := _DRIVE_LOCATION.fullmatch(location):
        return match[1]
    if location.startswith("file:/"):
        return "/" + location.removeprefix("file:").lstrip("/")
    return location if location.startswith("/") else None


def parse_local_path(text: str) -> str | None:
    """Returns the path that a user's path or file URI denotes, or None if it is remote."""
    if not (prefix := _LOCAL_URI_PREFIX.match(text)):
        return None if _URI_SCHEME.match(text) else text
    remainder = text[prefix.end() :]
    path = get_local_path(f"file:{remainder}") or remainder
    # Iceberg's own file: locations aren't percent-encoded.
    is_literal = os.path.lexists(path) and not os.path.lexists(unquote(path))
    return path if is_literal else unquote(path)


def to_local_location(path: PurePath) -> str:
    """Returns the location of an absolute path, in a form that every reader resolves alike."""
    text = path.as_posix()
    # In a file: URI, readers disagree on these characters. PyIceberg takes a bare drive for a
    # scheme, and would keep the slash before the drive in file:///C:/.
    return text if set("#?%") & set(text) and not path.drive else f"file://{text}"


def map_on_cores[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps `function`, which releases the GIL, over `items` with a thread for each core."""
    return _map_in_threads(function, items, CPU_COUNT)


def map_concurrently[T, R](
    function: Callable[[T], R], items: Sequence[T], location: str
) -> list[R]:
    """Maps `function` over `items` in a thread pool sized for the store of `location`."""
    request_count = 0 if get_local_path(location) else _MAX_CONCURRENT_REQUESTS
    return _map_in_threads(function, items, max(CPU_COUNT, request_count))


def _map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], thread_count: int
) -> list[R]:
    if len(items) <= 1 or thread_count == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))


def map_remote_concurrently[T, R](
    function: Callable[[T], R], items: Sequence[T], location: str
) -> list[R]:
    """Like `map_concurrently`, but serial for a local `location`: `function` holds the GIL."""
    return (
        [function(item) for item in items]
        if get_local_path(location)
        else map_concurrently(function, items, location)
    )


def read_bytes(io: FileIO, location: str) -> bytes:
    with io.new_input(location).open() as stream:
        return stream.read()


@contextmanager
def translate_storage_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"The file store failed at {location}: {error}. Check its space and permissions, "
            "then run the step again."
        ) from error


def sync_local_files(locations: Iterable[str], durable_directory: str | None = None) -> None:
    """Flushes the local files among `locations` to disk, with the directories that lead to them.

    A directory that exists may still be unsynced, since another writer may have just created it.
    So every ancestor is synced, up to `durable_directory`, whose own entry is known to be on disk.
    """
    files = {Path(path) for path in map(get_local_path, locations) if path}
    root = Path(get_local_path(durable_directory or "") or "")
    directories: set[Path] = set()
    for directory in {file.parent for file in files}:
        # A directory outside `root` needs all of its ancestors, even those that it shares with it.
        while directory not in directories:
            directories.add(directory)
            if directory != root:
                directory = directory.parent
    paths = [*files, *directories]
    # Concurrent calls share one journal commit, which for a few is worth less than the threads.
    is_concurrent = len(paths) > _MAX_SERIAL_SYNCS
    _map_in_threads(_sync_path, paths, _MAX_CONCURRENT_REQUESTS if is_concurrent else 1)


def _sync_path(path: Path) -> None:
    with translate_storage_errors(str(path)):
        try:
            descriptor = os.open(path, _FSYNC_OPEN_FLAGS)
        except PermissionError:
            # An ancestor may allow traversal only.
            if path.is_dir():
                return
            raise
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _FSYNC_UNSUPPORTED_ERRNOS:
                raise
        finally:
            os.close(descriptor)


class UncommittedFiles:
    """The files that one write has created, so that those it doesn't commit can be deleted."""

    def __init__(self) -> None:
        self._created: dict[str, FileIO] = {}
        self._unsynced: set[str] = set()

    def create(self, io: FileIO, location: str) -> OutputStream:
        self._created[location] = io
        # File names are random, and an existence check would cost a request.
        return enable_single_request_uploads(io).new_output(location).create(overwrite=True)

    @contextmanager
    def open_output(self, io: FileIO, location: str) -> Iterator[OutputStream]:
        """Creates a file that is closed on exit, and that the next `sync_outputs` flushes."""
        with translate_storage_errors(location), self.create(io, location) as stream:
            yield stream
        self._unsynced.add(location)

    def sync_outputs(self, durable_directory: str | None = None) -> None:
        """Flushes the files of `open_output`. See `sync_local_files` for `durable_directory`."""
        locations = self._unsynced & self._created.keys()
        sync_local_files(locations, durable_directory)
        self._unsynced -= locations

    def register_file(self, io: FileIO, location: str) -> None:
        """Takes ownership of a file that a worker has written and synced."""
        self._created[location] = io

    def mark_committed(self, locations: Collection[str]) -> None:
        for location in locations:
            self._created.pop(location, None)

    def delete_all(self) -> None:
        while self._created:
            location, io = self._created.popitem()
            with suppress(OSError):
                io.delete(location)


def copy_file(
    io: FileIO, source_location: str, target_location: str, uncommitted_files: UncommittedFiles
) -> None:
    """Streams a file's bytes to a new file, which is synced when a snapshot is produced."""
    with (
        translate_storage_errors(source_location),
        io.new_input(source_location).open() as source,
        uncommitted_files.open_output(io, target_location) as target,
    ):
        shutil.copyfileobj(source, target, _COPY_BUFFER_BYTES)
