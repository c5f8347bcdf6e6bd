"""Describes a table's schema, layout, size and health, from its metadata."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyiceberg.catalog import Catalog
from pyiceberg.table import Table
from pyiceberg.table.sorting import SortDirection
from pyiceberg.types import IcebergType, ListType, MapType, StructType

from orca_core.commit.checkpoints import load_checkpoints, load_offsets
from orca_core.commit.ownership import OWNER_PROPERTY
from orca_core.iceberg.manifests import LiveDataFile, ManifestIndex
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.properties import remove_catalog_properties
from orca_core.iceberg.snapshot_log import (
    get_ancestors,
    get_summary_properties,
    is_compaction,
    parse_commit,
)
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_lookup import load_existing_table
from orca_core.iceberg.terms import PartitionTerm
from orca_core.inspection.partition_labels import format_partition_field, format_term
from orca_core.model.lineage import format_timestamp
from orca_core.state import State
from orca_core.state.dataset_store import find_current_name

_MAX_SMALL_FILES_PER_PARTITION = 10
_MAX_DELETED_ROW_FRACTION = 0.1
_MAX_SNAPSHOT_COUNT = 1000
"""Every load of the table parses every snapshot."""


@dataclass(frozen=True)
class ColumnDescription:
    name: str
    type: str
    is_required: bool
    is_identifier: bool
    doc: str


@dataclass(frozen=True, kw_only=True)
class CommitDescription:
    """The newest commit, other than a compaction. A count is None if it wasn't recorded."""

    snapshot: int
    committed: str
    operation: str
    run: int | None = None
    """None for another engine's commit."""
    step: str = ""
    rows_inserted: int | None = None
    rows_updated: int | None = None
    rows_deleted: int | None = None


@dataclass(frozen=True)
class OffsetDescription:
    """The last snapshot of `source` that an incremental step has consumed."""

    source: str
    partition: str
    snapshot: int


@dataclass(frozen=True, kw_only=True)
class TableDescription:
    """The result of `Lake.describe`. Times are ISO 8601 in UTC."""

    dataset: str
    location: str
    format_version: int
    owner: str
    """The asset that the table stores, if any."""
    columns: list[ColumnDescription]
    partition_spec: list[str]
    sort_order: list[str]
    properties: dict[str, str]
    """Without credentials and Orca's own properties."""
    snapshot: int | None
    row_count: int
    size_bytes: int
    """Of the current snapshot's data files."""
    data_file_count: int
    partition_count: int
    small_file_count: int
    """The files below half of the target size that share their partition with another such file."""
    delete_file_count: int
    deleted_row_count: int
    """The rows that delete files hide, which every read must skip."""
    manifest_count: int
    snapshot_count: int
    oldest_snapshot_time: str
    warnings: list[str]
    """Empty if the table is healthy."""
    last_commit: CommitDescription | None
    checkpoints: dict[str, object]
    """By partition key, which is "" for a step without one."""
    offsets: list[OffsetDescription]


def describe_table(catalog: Catalog, state: State, dataset: str) -> TableDescription:
    table = load_existing_table(catalog, dataset)
    config, snapshots = TableConfig.from_table(table), table.metadata.snapshots
    index = ManifestIndex(config, table.current_snapshot())
    files = index.find_files()
    row_count = sum(map(DataFileReader(config).count_rows, files))
    deleted_row_count = sum(live_file.file.record_count for live_file in files) - row_count
    small_file_counts = _count_files_by_partition(
        [f for f in files if f.file.file_size_in_bytes < config.target_file_size / 2]
    )
    oldest_ms = min((snapshot.timestamp_ms for snapshot in snapshots), default=None)
    return TableDescription(
        dataset=dataset,
        location=table.location(),
        format_version=table.metadata.format_version,
        owner=table.properties.get(OWNER_PROPERTY, ""),
        columns=_describe_columns(config),
        partition_spec=[
            format_partition_field(field, config)
            for field in config.spec.fields
            if str(field.transform) != "void"
        ],
        sort_order=[
            format_term(PartitionTerm(field.source_id, field.transform), config)
            + " desc" * (field.direction == SortDirection.DESC)
            for field in table.sort_order().fields
        ],
        properties={
            name: value
            for name, value in sorted(table.properties.items())
            if _is_public_property(name, value)
        },
        snapshot=table.metadata.current_snapshot_id,
        row_count=row_count,
        size_bytes=sum(live_file.file.file_size_in_bytes for live_file in files),
        data_file_count=len(files),
        partition_count=len(_count_files_by_partition(files)),
        small_file_count=sum(count for count in small_file_counts if count > 1),
        delete_file_count=len(index.find_delete_files()),
        deleted_row_count=deleted_row_count,
        manifest_count=len(index.manifests),
        snapshot_count=len(snapshots),
        oldest_snapshot_time=format_timestamp(oldest_ms and oldest_ms / 1000),
        warnings=_find_warnings(small_file_counts, row_count, deleted_row_count, len(snapshots)),
        last_commit=_describe_last_commit(table, dataset),
        checkpoints=load_checkpoints(table),
        offsets=_describe_offsets(state, table),
    )


def _is_public_property(name: str, value: str) -> bool:
    # A file store's properties, which workers are given, may be credentials too.
    is_secret = any(word in name.lower() for word in ("secret", "token", "key", "password", "sas"))
    return not (is_secret or name.startswith("orca.")) and bool(
        remove_catalog_properties({name: value})
    )


def _describe_columns(config: TableConfig) -> list[ColumnDescription]:
    identifier_ids = config.schema.identifier_field_ids
    return [
        ColumnDescription(
            field.name,
            format_type(field.field_type),
            field.required,
            field.field_id in identifier_ids,
            field.doc or "",
        )
        for field in config.schema.fields
    ]


def format_type(iceberg_type: IcebergType) -> str:
    """PyIceberg's own text for a struct includes its field ids."""
    match iceberg_type:
        case StructType():
            fields = (f"{f.name}: {format_type(f.field_type)}" for f in iceberg_type.fields)
            return f"struct<{', '.join(fields)}>"
        case ListType():
            return f"list<{format_type(iceberg_type.element_type)}>"
        case MapType():
            key, value = iceberg_type.key_type, iceberg_type.value_type
            return f"map<{format_type(key)}, {format_type(value)}>"
    return str(iceberg_type)


def _count_files_by_partition(files: Sequence[LiveDataFile]) -> list[int]:
    return list(Counter((f.file.spec_id, repr(f.file.partition)) for f in files).values())


def _find_warnings(
    small_file_counts: Sequence[int], row_count: int, deleted_row_count: int, snapshot_count: int
) -> list[str]:
    warnings = []
    if (count := max(small_file_counts, default=0)) > _MAX_SMALL_FILES_PER_PARTITION:
        warnings.append(f"One partition has {count:,} small files. `orca maintain` compacts them.")
    if deleted_row_count > _MAX_DELETED_ROW_FRACTION * (row_count + deleted_row_count):
        warnings.append(
            f"Reads skip {deleted_row_count:,} of {row_count + deleted_row_count:,} stored rows. "
            "`orca maintain` applies the delete files."
        )
    if snapshot_count > _MAX_SNAPSHOT_COUNT:
        warnings.append(
            f"{snapshot_count:,} snapshots slow down each commit. `orca maintain --keep AGE` "
            "expires the older ones."
        )
    return warnings


def _describe_offsets(state: State, table: Table) -> list[OffsetDescription]:
    """An offset keeps its source's former name until the step runs again."""
    offsets = sorted(load_offsets(table), key=lambda offset: (offset.source, offset.partition))
    sources = {(offset.source, offset.snapshot.table_uuid) for offset in offsets}
    names = {source: find_current_name(state, *source) for source in sources}
    return [
        OffsetDescription(
            names[offset.source, offset.snapshot.table_uuid],
            offset.partition,
            offset.snapshot.snapshot_id,
        )
        for offset in offsets
    ]


def _describe_last_commit(table: Table, dataset: str) -> CommitDescription | None:
    ancestors = list(get_ancestors(table).values())
    if not ancestors:
        return None
    snapshot = next((s for s in ancestors if not is_compaction(s)), ancestors[0])
    operation = snapshot.summary.operation.value if snapshot.summary else ""
    commit = CommitDescription(
        snapshot=snapshot.snapshot_id,
        committed=format_timestamp(snapshot.timestamp_ms / 1000),
        operation=operation,
    )
    if operation == "append":
        added_count = int(get_summary_properties(snapshot).get("added-records", 0))
        commit = replace(commit, rows_inserted=added_count, rows_updated=0, rows_deleted=0)
    if (record := parse_commit(table, dataset, snapshot)) is None:
        return commit
    summary = record.summary
    commit = replace(
        commit, operation=summary.operation_type.value, run=summary.run, step=summary.step
    )
    counts = summary.inserted_row_count, summary.updated_row_count, summary.deleted_row_count
    if summary.is_unchanged:
        counts = 0, 0, 0
    elif counts == (None, None, None):
        return commit
    inserted, updated, deleted = (count or 0 for count in counts)
    return replace(commit, rows_inserted=inserted, rows_updated=updated, rows_deleted=deleted)
