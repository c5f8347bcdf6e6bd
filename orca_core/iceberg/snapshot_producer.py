"""Builds a snapshot from added and removed files: its manifests, manifest list and summary."""

# mypy sees only the aliases of PyIceberg's pydantic fields, which are not valid identifiers.
# mypy: disable-error-code="call-arg"

import math
import secrets
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
)
from pyiceberg.schema import Schema
from pyiceberg.table import TableProperties
from pyiceberg.table.snapshots import (
    Operation,
    Snapshot,
    Summary,
    UpdateMetrics,
    update_snapshot_summaries,
)
from pyiceberg.types import NestedField, StructType

from orca_core.iceberg.compat import avro, private_api
from orca_core.iceberg.compat.avro import get_partition_values
from orca_core.iceberg.compat.manifest_records import copy_file_record, get_field
from orca_core.iceberg.file_io import UncommittedFiles, map_remote_concurrently
from orca_core.iceberg.manifests import ManifestIndex
from orca_core.iceberg.restored_files import is_restored_copy
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_update import PendingTableUpdate
from orca_core.iceberg.terms import to_comparable_value

_MIN_MANIFEST_ENTRY_COUNT = 24
_MIN_MANIFEST_COUNT_TO_MERGE = 8
"""The number of small manifests of one partition spec that triggers a merge."""
_AVRO_CODECS = {
    "zstd": "zstandard",
    "zstandard": "zstandard",
    "uncompressed": "null",
    "null": "null",
}
"""Snappy would need another library, so those tables get the default."""


@dataclass(frozen=True)
class StagedSnapshot:
    snapshot: Snapshot
    files: list[str]
    """The files that only this snapshot refers to."""


def produce_snapshot(
    update: PendingTableUpdate,
    parent: ManifestIndex,
    added: Sequence[DataFile],
    removed: Sequence[DataFile],
    operation: Operation,
    summary: Mapping[str, str],
    uncommitted_files: UncommittedFiles,
    *,
    assign_row_ids: bool = True,
) -> StagedSnapshot:
    """Writes the metadata files of the snapshot that follows `parent`, and syncs them.

    `added` and `removed` contain data files and delete files. The delete files that apply to no
    remaining data file are removed too. A REPLACE of no files rewrites the manifests that have
    DELETED entries, whose bounds and partition values come from deleted rows.

    `assign_row_ids` must be false for a snapshot that is read but never committed, because a
    rewrite of its files would store row ids that the table hasn't reserved.
    """
    if removed:
        removed_paths = {file.file_path for file in removed}
        removed = list(dict.fromkeys([*removed, *parent.find_dangling_deletes(removed_paths)]))
    snapshot_id = secrets.randbelow((1 << 63) - 1) + 1
    sequence_number = update.table.metadata.next_sequence_number()
    parent_id = parent.snapshot.snapshot_id if parent.snapshot else None
    writer = _MetadataWriter(update.config, snapshot_id, sequence_number, uncommitted_files)
    metadata = update.config.metadata
    first_row_id = (metadata.next_row_id or 0) if metadata.format_version == 3 else None
    is_purge = operation == Operation.REPLACE and not (added or removed)
    groups, retained_manifests = _plan_manifests(parent, added, removed, snapshot_id, is_purge)
    written = list(map(writer.add_manifest, groups))
    manifest_list, row_id_count = writer.add_manifest_list(
        [*written, *retained_manifests], parent_id, first_row_id if assign_row_ids else None
    )
    writer.write_files()
    # The first snapshot syncs every ancestor, including those of the table's own directory.
    uncommitted_files.sync_outputs(
        parent.snapshot.manifest_list.rpartition("/")[0] if parent.snapshot else None
    )
    metadata_updated_ms = update.table.metadata.last_updated_ms
    parent_ms = parent.snapshot.timestamp_ms if parent.snapshot else 0
    snapshot = Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent_id,
        sequence_number=sequence_number,
        # Time travel needs the log in order, also when this machine's clock is behind another's.
        timestamp_ms=max(int(time.time() * 1000), metadata_updated_ms + 1, parent_ms + 1),
        manifest_list=manifest_list,
        summary=_build_summary(operation, added, removed, parent.snapshot, summary),
        schema_id=update.config.schema.schema_id,
        first_row_id=first_row_id,
        added_rows=None if first_row_id is None else row_id_count,
    )
    files = [
        manifest_list,
        *(manifest.manifest_path for manifest in written),
        *(file.file_path for file in added),
    ]
    return StagedSnapshot(snapshot, files)


def _plan_manifests(
    parent: ManifestIndex,
    added: Sequence[DataFile],
    removed: Sequence[DataFile],
    snapshot_id: int,
    purge_deleted_entries: bool,
) -> tuple[list[Sequence[ManifestEntry]], list[ManifestFile]]:
    """Returns the entries of each manifest to write, and the manifests to retain unchanged.

    A commit rewrites the manifest list and about one manifest, so the length of both is held near
    the square root of the table's file count.
    """
    entry_counts = {
        manifest: count for manifest in parent.manifests if (count := _count_live_entries(manifest))
    }
    target_entry_count = max(
        _MIN_MANIFEST_ENTRY_COUNT,
        math.isqrt(int(sum(filter(math.isfinite, entry_counts.values()))) + len(added)),
    )
    removed_files = set(removed)
    rewritten = set(parent.find_containing_manifests({file.file_path for file in removed}))
    if parent.config.metadata.format_version > 1:
        # A manifest from format version 1 may lack the counts that later versions require.
        rewritten.update(manifest for manifest, count in entry_counts.items() if count == math.inf)
    if purge_deleted_entries:
        rewritten.update(manifest for manifest in entry_counts if manifest.deleted_files_count != 0)
    small_manifests: defaultdict[tuple[int, int], list[ManifestFile]] = defaultdict(list)
    for manifest, count in entry_counts.items():
        if count < target_entry_count / 2:
            small_manifests[manifest.content, manifest.partition_spec_id].append(manifest)
    rewritten.update(
        manifest
        for group in small_manifests.values()
        if len(group) >= _MIN_MANIFEST_COUNT_TO_MERGE
        for manifest in group
    )

    old_entries = parent.read_live_entries(
        manifest for manifest in entry_counts if manifest in rewritten
    )
    live_paths = {e.data_file.file_path for e in old_entries if e.data_file not in removed_files}
    new_entries = []
    for old_entry in old_entries:
        is_removed = old_entry.data_file in removed_files
        # Java's expiry deletes the path of a DELETED entry, even if other vectors are live in it.
        if is_removed and old_entry.data_file.file_path in live_paths:
            continue
        status, entry_snapshot_id = (
            (ManifestEntryStatus.DELETED, snapshot_id)
            if is_removed
            else (ManifestEntryStatus.EXISTING, old_entry.snapshot_id)
        )
        new_entries.append(
            ManifestEntry(
                status,
                entry_snapshot_id,
                old_entry.sequence_number or 0,
                old_entry.file_sequence_number or 0,
                old_entry.data_file,
            )
        )
    for file in added:
        # A restored copy holds existing rows. Any other file inherits new row ids.
        if get_field(file, "first_row_id") is not None and not is_restored_copy(file.file_path):
            file = copy_file_record(file, first_row_id=None)
        new_entries.append(ManifestEntry(ManifestEntryStatus.ADDED, snapshot_id, None, None, file))
    by_spec: defaultdict[tuple[bool, int], list[ManifestEntry]] = defaultdict(list)
    for entry in new_entries:
        is_data = entry.data_file.content == DataFileContent.DATA
        by_spec[is_data, entry.data_file.spec_id].append(entry)

    groups: list[Sequence[ManifestEntry]] = []
    for entries in by_spec.values():
        # Adjacent partitions share a manifest, so that scans can prune it by its bounds.
        entries.sort(
            key=lambda entry: [
                (value is not None, to_comparable_value(value))
                for value in get_partition_values(entry.data_file)
            ]
        )
        groups += batched(
            entries,
            math.ceil(len(entries) / max(1, round(len(entries) / target_entry_count))),
            strict=False,
        )
    return groups, [manifest for manifest in entry_counts if manifest not in rewritten]


def _count_live_entries(manifest: ManifestFile) -> float:
    """Format version 1 may leave the counts out."""
    added, existing = manifest.added_files_count, manifest.existing_files_count
    return math.inf if added is None or existing is None else added + existing


def _build_summary(
    operation: Operation,
    added: Sequence[DataFile],
    removed: Sequence[DataFile],
    parent: Snapshot | None,
    extra: Mapping[str, str],
) -> Summary:
    metrics = UpdateMetrics()
    for file in added:
        metrics.add_file(_with_content_size(file))
    for file in removed:
        metrics.remove_file(_with_content_size(file))
    added_vectors, removed_vectors = (
        sum(file.file_format == FileFormat.PUFFIN for file in files) for files in (added, removed)
    )
    metrics.added_pos_delete_files -= added_vectors
    metrics.removed_pos_delete_files -= removed_vectors
    vector_counts = {"added-dvs": added_vectors, "removed-dvs": removed_vectors}
    partitions = {(file.spec_id, get_partition_values(file)) for file in (*added, *removed)}
    # PyIceberg rejects REPLACE here. Totals are omitted if the parent has none.
    counters = Summary(
        Operation.OVERWRITE,
        **metrics.to_dict(),
        **{name: str(count) for name, count in vector_counts.items() if count},
        **{"changed-partition-count": str(len(partitions))},
    )
    previous = None if parent is None else parent.summary or {"operation": ""}
    totals = update_snapshot_summaries(counters, previous)
    return Summary(operation, **totals.additional_properties, **extra)


def _with_content_size(file: DataFile) -> DataFile:
    """A deletion vector counts only its own bytes of a Puffin file."""
    size = get_field(file, "content_size_in_bytes")
    return file if size is None else copy_file_record(file, file_size_in_bytes=size)


class _MetadataWriter:
    def __init__(
        self,
        config: TableConfig,
        snapshot_id: int,
        sequence_number: int,
        uncommitted_files: UncommittedFiles,
    ) -> None:
        self._config, self._uncommitted_files = config, uncommitted_files
        self._contents: dict[str, bytes] = {}
        metadata = config.metadata
        codec_name = metadata.properties.get(TableProperties.WRITE_AVRO_COMPRESSION, "")
        codec = _AVRO_CODECS.get(codec_name.lower(), "deflate")
        self._encoder = avro.Encoder(metadata.format_version, snapshot_id, sequence_number, codec)

    def add_manifest(self, entries: Sequence[ManifestEntry]) -> ManifestFile:
        location = self._config.locations.new_metadata_location(f"{uuid.uuid4()}-m0.avro")
        spec = self._config.specs[entries[0].data_file.spec_id]
        partition_fields = []
        for field in spec.fields:
            source_type = self._find_schema({field.source_id}).find_type(field.source_id)
            result_type = field.transform.result_type(source_type)
            partition_fields.append(NestedField(field.field_id, field.name, result_type))
        schema = self._find_schema({field.source_id for field in spec.fields})
        manifest, content = self._encoder.encode_manifest(
            location, entries, spec, StructType(*partition_fields), schema
        )
        self._contents[location] = content
        return manifest

    def add_manifest_list(
        self, manifests: list[ManifestFile], parent_id: int | None, first_row_id: int | None
    ) -> tuple[str, int]:
        """Returns the file's location, and the number of row ids that it assigns."""
        name = f"snap-{self._encoder.snapshot_id}-0-{uuid.uuid4()}.avro"
        location = self._config.locations.new_metadata_location(name)
        content, row_id_count = self._encoder.encode_manifest_list(
            manifests, parent_id, first_row_id
        )
        self._contents[location] = content
        return location, row_id_count

    def write_files(self) -> None:
        """Nothing refers to the manifest list yet, so it is written along with the manifests."""
        map_remote_concurrently(self._write_file, list(self._contents), self._config.location)

    def _find_schema(self, field_ids: set[int]) -> Schema:
        """An old spec may be on a column that has been dropped since."""
        schemas = [self._config.schema, *reversed(self._config.metadata.schemas)]
        return next(
            (schema for schema in schemas if private_api.has_field_ids(schema, field_ids)),
            schemas[0],
        )

    def _write_file(self, location: str) -> None:
        with self._uncommitted_files.open_output(self._config.io, location) as stream:
            stream.write(self._contents[location])
