"""Deletes rows by their positions, with merge-on-read or copy-on-write."""

from collections.abc import Iterable, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.commit.copy_on_write import map_source_keys
from orca_core.commit.planning import FileChanges, PlanningContext
from orca_core.errors import UnsupportedTable
from orca_core.iceberg.arrow.masks import mark_indexes
from orca_core.iceberg.delete_index import is_equality_delete
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.deletes import write_position_deletes
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.parquet.writer import write_data_files
from orca_core.iceberg.table_config import TableConfig

DELETE_MODE_PROPERTY, MERGE_MODE_PROPERTY = "write.delete.mode", "write.merge.mode"
_MERGE_ON_READ, _COPY_ON_WRITE = "merge-on-read", "copy-on-write"

type Positions = pa.Array | pa.ChunkedArray


def delete_positions(
    file_positions: Iterable[tuple[LiveDataFile, Positions]],
    mode_property: str,
    context: PlanningContext,
) -> FileChanges:
    """Returns the changes that delete distinct, live rows. An emptied file is removed."""
    config, uncommitted_files = context.config, context.uncommitted_files
    is_merge_on_read, reader = _is_merge_on_read(config, mode_property), DataFileReader(config)
    emptied_files, partial_deletes = [], {}
    for live_file, positions in file_positions:
        if not len(positions):
            continue
        if _may_be_emptied(live_file, positions) and len(positions) == reader.count_rows(live_file):
            emptied_files.append(live_file)
        else:
            partial_deletes[live_file] = positions
    if is_merge_on_read and partial_deletes:
        added, replaced = write_position_deletes(partial_deletes, config, uncommitted_files)
        return FileChanges(
            removed_data_files=emptied_files,
            added_delete_files=added,
            removed_delete_files=replaced,
        )
    rewritten_files = write_data_files(
        iter_remaining_rows(partial_deletes, config), config, uncommitted_files, is_rewrite=True
    )
    return FileChanges(
        rewritten_data_files=rewritten_files,
        removed_data_files=[*emptied_files, *partial_deletes],
        source_keys_by_file=map_source_keys(
            list(partial_deletes), rewritten_files, context.history
        ),
    )


def iter_remaining_rows(
    deleted_positions: Mapping[LiveDataFile, Positions], config: TableConfig
) -> Iterator[pa.Table]:
    reader = DataFileReader(config.with_row_lineage())
    for live_file, deleted in deleted_positions.items():
        is_deleted = mark_indexes(deleted, live_file.file.record_count)
        yield from reader.stream_file(live_file, pc.invert(is_deleted))


def _may_be_emptied(live_file: LiveDataFile, positions: Positions) -> bool:
    """A position delete hides at most one row, so the counts usually save reading the deletes."""
    deleted_count = len(positions) + sum(file.record_count for file in live_file.deletes)
    return deleted_count >= live_file.file.record_count or any(
        map(is_equality_delete, live_file.deletes)
    )


def _is_merge_on_read(config: TableConfig, mode_property: str) -> bool:
    """Copy-on-write is Iceberg's default, and all that format version 1 supports."""
    mode = config.metadata.properties.get(mode_property, _COPY_ON_WRITE)
    if mode.lower() not in (_MERGE_ON_READ, _COPY_ON_WRITE):
        raise UnsupportedTable(
            f'Table property {mode_property} must be "{_MERGE_ON_READ}" or "{_COPY_ON_WRITE}", '
            f'got "{mode}".'
        )
    return mode.lower() == _MERGE_ON_READ and config.metadata.format_version > 1
