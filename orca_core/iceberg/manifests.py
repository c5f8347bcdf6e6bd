"""The files that are live in a snapshot, found through its manifests."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    DataFile,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
)
from pyiceberg.table.snapshots import Snapshot

from orca_core.iceberg.compat import avro
from orca_core.iceberg.delete_index import DeleteFileIndex, get_referenced_path
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.file_io import map_remote_concurrently, read_bytes, translate_storage_errors
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.row_set import ALL_ROWS, MatchResult, RowSet


@dataclass(frozen=True)
class LiveDataFile:
    file: DataFile
    deletes: frozenset[DataFile] = frozenset()
    match: MatchResult = MatchResult.ALL
    """Whether all or only some of its rows are in the `RowSet` passed to `find_files`."""
    added_snapshot_id: int | None = None
    """The snapshot that added it."""
    sequence: int = 0

    @property
    def path(self) -> str:
        return self.file.file_path


class ManifestIndex:
    """A snapshot's manifests. Each is fetched on demand, at most once."""

    def __init__(self, config: TableConfig, snapshot: Snapshot | None) -> None:
        self.config = config
        self.snapshot = snapshot
        self.cached_entries: dict[ManifestFile, list[ManifestEntry]] = {}

    @cached_property
    def manifests(self) -> list[ManifestFile]:
        if self.snapshot is None:
            return []
        with translate_storage_errors(self.snapshot.manifest_list):
            return read_manifest_list(self.config.io, self.snapshot.manifest_list)

    def read_live_entries(self, manifests: Iterable[ManifestFile]) -> list[ManifestEntry]:
        """Returns the entries of `manifests` whose status is not DELETED."""
        nonempty = [
            manifest
            for manifest in manifests
            if manifest.has_added_files() or manifest.has_existing_files()
        ]
        uncached = [manifest for manifest in nonempty if manifest not in self.cached_entries]
        self.cached_entries.update(
            zip(
                uncached,
                map_remote_concurrently(self._fetch_entries, uncached, self.config.location),
                strict=True,
            )
        )
        return [entry for manifest in nonempty for entry in self.cached_entries[manifest]]

    def find_files(self, rows: RowSet = ALL_ROWS, since: int = 0) -> list[LiveDataFile]:
        """Returns the data files that may contain any of `rows`, oldest first.

        Files with a sequence number below `since` may be omitted.
        """
        evaluator = RowSetEvaluator(rows, self.config)
        candidates = [
            manifest
            for manifest in self.manifests
            if manifest.sequence_number >= since and evaluator.evaluate_manifest(manifest)
        ]
        delete_entries = self._read_entries(candidates, ManifestContent.DELETES)
        deletes = DeleteFileIndex(delete_entries, self.config)
        live_files = []
        for entry in self._read_entries(candidates, ManifestContent.DATA):
            file, sequence = entry.data_file, entry.sequence_number or 0
            if match := evaluator.evaluate_file(file):
                delete_files = deletes.find_deletes(file, sequence)
                live_files.append(
                    LiveDataFile(file, delete_files, match, entry.snapshot_id, sequence)
                )
        return sorted(
            live_files,
            key=lambda live_file: (live_file.sequence, live_file.path.rpartition("/")[2]),
        )

    def find_delete_files(self) -> list[DataFile]:
        """Returns all live delete files, including those that apply to no data file."""
        entries = self._read_entries(self.manifests, ManifestContent.DELETES)
        return [entry.data_file for entry in entries]

    def find_dangling_deletes(self, removed_paths: Collection[str] = ()) -> list[DataFile]:
        """Returns the delete files that apply to no data file once `removed_paths` are removed.

        Data manifests are fetched only for delete files that reference several data files, so a
        file-scoped one that another engine left dangling is found only if all are cached.
        """
        delete_entries = self._read_entries(self.manifests, ManifestContent.DELETES)
        referenced_paths = [get_referenced_path(entry.data_file) for entry in delete_entries]
        is_cached = all(
            manifest in self.cached_entries
            for manifest in self.manifests
            if manifest.has_added_files() or manifest.has_existing_files()
        )
        if not delete_entries or (all(referenced_paths) and not is_cached):
            pairs = zip(delete_entries, referenced_paths, strict=True)
            return [entry.data_file for entry, path in pairs if path in removed_paths]
        index = DeleteFileIndex(delete_entries, self.config)
        applicable = {
            delete_file
            for entry in self._read_entries(self.manifests, ManifestContent.DATA)
            if entry.data_file.file_path not in removed_paths
            for delete_file in index.find_deletes(entry.data_file, entry.sequence_number or 0)
        }
        return [entry.data_file for entry in delete_entries if entry.data_file not in applicable]

    def get_added_files(self, content: ManifestContent = ManifestContent.DATA) -> list[DataFile]:
        """The data files, or the delete files, that this snapshot itself added."""
        snapshot_id = self.snapshot and self.snapshot.snapshot_id
        manifests = (
            manifest for manifest in self.manifests if manifest.added_snapshot_id == snapshot_id
        )
        return [
            entry.data_file
            for entry in self._read_entries(manifests, content)
            if entry.status == ManifestEntryStatus.ADDED
        ]

    def find_containing_manifests(self, paths: Collection[str]) -> list[ManifestFile]:
        """Returns the manifests that list any of `paths`, which must come from `find_files`."""
        return [
            manifest
            for manifest, entries in self.cached_entries.items()
            if any(entry.data_file.file_path in paths for entry in entries)
        ]

    def _read_entries(
        self, manifests: Iterable[ManifestFile], content: ManifestContent
    ) -> list[ManifestEntry]:
        return self.read_live_entries(
            manifest for manifest in manifests if manifest.content == content
        )

    def _fetch_entries(self, manifest: ManifestFile) -> list[ManifestEntry]:
        with translate_storage_errors(manifest.manifest_path):
            return read_manifest_entries(self.config.io, manifest)


def read_manifest_list(io: FileIO, location: str) -> list[ManifestFile]:
    return avro.decode_manifest_list(read_bytes(io, location))


def read_manifest_entries(
    io: FileIO, manifest: ManifestFile, deleted: bool = False
) -> list[ManifestEntry]:
    entries = avro.decode_manifest(read_bytes(io, manifest.manifest_path), manifest)
    return [entry for entry in entries if deleted or entry.status != ManifestEntryStatus.DELETED]
