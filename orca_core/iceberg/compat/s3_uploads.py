"""Uploads a small S3 object in one request, where PyIceberg's default takes three in sequence."""

from collections.abc import Callable
from functools import cache

from pyarrow.fs import FileSystem
from pyiceberg.io import S3_RETRY_STRATEGY_IMPL, FileIO
from pyiceberg.io.pyarrow import PyArrowFileIO

type _FileSystemFactory = Callable[..., FileSystem]


class _DelayedOpenFactory:
    """PyIceberg has no property for PyArrow's `allow_delayed_open`."""

    def __init__(self, get_file_system: _FileSystemFactory) -> None:
        self._get_file_system = cache(lambda *key: _enable_delayed_open(get_file_system(*key)))

    def __call__(self, scheme: str, netloc: str | None = None) -> FileSystem:
        return self._get_file_system(scheme, netloc)


def enable_single_request_uploads(io: FileIO) -> FileIO:
    """Modifies and returns `io`. An upload's errors are then raised on a write or on close."""
    if (
        type(io) is PyArrowFileIO
        and not isinstance(io.fs_by_scheme, _DelayedOpenFactory)
        # A copy of the file system would lose its retry strategy.
        and S3_RETRY_STRATEGY_IMPL not in io.properties
    ):
        io.fs_by_scheme = _DelayedOpenFactory(io.fs_by_scheme)
    return io


def _enable_delayed_open(file_system: FileSystem) -> FileSystem:
    if file_system.type_name != "s3":
        return file_system
    create_copy, (options,) = file_system.__reduce__()
    return create_copy(options | {"allow_delayed_open": True})
