"""Reads and writes metadata files, parsing and serializing each snapshot once in a process."""

import operator
import re
import threading
from dataclasses import dataclass

from cachetools import LRUCache
from pyiceberg.io import FileIO
from pyiceberg.serializers import Compressor, FromInputFile, ToOutputFile
from pyiceberg.table.metadata import TableMetadata

_HISTORY_FIELDS = {"snapshots", "snapshot_log"}
_UNIQUE_FILE_NAME = re.compile(r"/\d+-[0-9a-f-]{36}[.\w]*\.json$")


@dataclass(frozen=True)
class _CachedMetadata:
    location: str
    metadata: TableMetadata
    history_json: dict[str, bytes]
    """Each of `_HISTORY_FIELDS` as JSON without the brackets, if this process wrote the file."""


# The latest metadata file per directory. Each file is immutable, and lists every snapshot.
_metadata_cache: LRUCache[str, _CachedMetadata] = LRUCache(maxsize=16)
_metadata_cache_lock = threading.Lock()


def clear_metadata_cache() -> None:
    """Makes the next load of each table read its metadata file, as in a new process."""
    with _metadata_cache_lock:
        _metadata_cache.clear()


def read_metadata_file(io: FileIO, location: str) -> TableMetadata:
    cached = _get_cached_metadata(location)
    if cached is None or cached.location != location or not _UNIQUE_FILE_NAME.search(location):
        cached = _cache_metadata(location, FromInputFile.table_metadata(io.new_input(location)), {})
    return _copy_metadata(cached.metadata)


def write_metadata_file(io: FileIO, location: str, metadata: TableMetadata) -> None:
    if metadata.current_snapshot_id is None:
        # PyIceberg has a setting for how to serialize the absence of a current snapshot.
        ToOutputFile.table_metadata(metadata, io.new_output(location))
        return
    previous = _get_cached_metadata(location)
    history_json = {name: _serialize_history(name, metadata, previous) for name in _HISTORY_FIELDS}
    parts = [metadata.model_dump_json(exclude=_HISTORY_FIELDS).encode().removesuffix(b"}")]
    for name, items in history_json.items():
        parts += f',"{name.replace("_", "-")}":['.encode(), items, b"]"
    content = Compressor.get_compressor(location).bytes_compressor()(b"".join([*parts, b"}"]))
    with io.new_output(location).create(overwrite=True) as stream:
        stream.write(content)
    _cache_metadata(location, _copy_metadata(metadata), history_json)


def _serialize_history(
    name: str, metadata: TableMetadata, previous: _CachedMetadata | None
) -> bytes:
    """Serializes the list `name`, reusing the JSON of `previous` if its list is a prefix."""
    items, prefix = getattr(metadata, name), b""
    if previous and name in previous.history_json:
        old_items = getattr(previous.metadata, name)
        if len(old_items) <= len(items) and all(map(operator.is_, old_items, items, strict=False)):
            items, prefix = items[len(old_items) :], previous.history_json[name]
    suffix = metadata.model_copy(update={name: items}).model_dump_json(include={name}).encode()
    return b",".join(filter(None, [prefix, suffix.partition(b"[")[2].removesuffix(b"]}")]))


def _copy_metadata(metadata: TableMetadata) -> TableMetadata:
    """Copies `properties`, the only field that callers mutate."""
    return metadata.model_copy(update={"properties": dict(metadata.properties)})


def _get_cached_metadata(location: str) -> _CachedMetadata | None:
    """Returns the cache entry for the directory of `location`."""
    with _metadata_cache_lock:
        return _metadata_cache.get(location.rpartition("/")[0])


def _cache_metadata(
    location: str, metadata: TableMetadata, history_json: dict[str, bytes]
) -> _CachedMetadata:
    cached = _CachedMetadata(location, metadata, history_json)
    with _metadata_cache_lock:
        _metadata_cache[location.rpartition("/")[0]] = cached
    return cached
