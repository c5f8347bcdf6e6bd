"""Deletes rows by rewriting files, and tracks the partition keys of the remaining rows."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile

from orca_core.commit.history import CommitHistory
from orca_core.iceberg.compat.avro import get_partition_values
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.parquet.writer import write_data_files
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.row_set import MatchResult


class RowPredicate(Protocol):
    @property
    def columns(self) -> set[str]:
        """The top-level columns that `compute_mask` needs."""

    def compute_mask(self, rows: pa.Table) -> pa.ChunkedArray:
        """Returns whether each row matches, with no nulls."""


@dataclass(frozen=True)
class RewriteResult:
    removed_files: list[LiveDataFile]
    """The files that held a matching row."""
    partially_matching_files: list[LiveDataFile]
    """Those of them that held other rows too."""
    rewritten_files: list[DataFile]
    deleted_row_count: int

    @property
    def removes_whole_files(self) -> bool:
        """Whether the deleted rows are all that the removed files store."""
        return self.deleted_row_count == sum(f.file.record_count for f in self.removed_files)


def delete_rows_from_files(
    files: Sequence[LiveDataFile],
    predicate: RowPredicate,
    config: TableConfig,
    uncommitted_files: UncommittedFiles,
    *,
    is_step_output: bool = False,
) -> RewriteResult:
    """Deletes the matching rows. Only the files whose `match` is `SOME` are read."""
    reader = DataFileReader(config if is_step_output else config.with_row_lineage())
    removed_files = [live_file for live_file in files if live_file.match == MatchResult.ALL]
    deleted_row_count = sum(map(reader.count_rows, removed_files))
    partially_matching_files = []
    if candidates := [live_file for live_file in files if live_file.match == MatchResult.SOME]:
        probe = DataFileReader(config, sorted(predicate.columns) or None)
        for live_file in candidates:
            matching_count = row_count = 0
            for rows in probe.stream_file(live_file):
                matching_count += predicate.compute_mask(rows).combine_chunks().true_count
                row_count += rows.num_rows
            if matching_count:
                deleted_row_count += matching_count
                removed_files.append(live_file)
                if matching_count < row_count:
                    partially_matching_files.append(live_file)
    rewritten_files = []
    if partially_matching_files:
        remaining_rows = (
            rows.filter(pc.invert(predicate.compute_mask(rows)))
            for live_file in partially_matching_files
            for rows in reader.stream_file(live_file)
        )
        rewritten_files = write_data_files(
            remaining_rows, config, uncommitted_files, is_rewrite=not is_step_output
        )
    return RewriteResult(
        removed_files, partially_matching_files, rewritten_files, deleted_row_count
    )


def get_source_keys(files: Sequence[LiveDataFile], history: CommitHistory) -> dict[str, list[str]]:
    """Returns, for each file's path, the partition keys of the commits that wrote its rows."""
    commits = history.find_commits(
        {f.added_snapshot_id for f in files if f.added_snapshot_id is not None}
    )
    keys_by_file = {}
    for live_file in files:
        record = commits.get(live_file.added_snapshot_id or 0)
        keys = record.source_keys_by_file.get(live_file.path, record.keys) if record else []
        keys_by_file[live_file.path] = keys
    return keys_by_file


def map_source_keys(
    source_files: Sequence[LiveDataFile],
    rewritten_files: Sequence[DataFile],
    history: CommitHistory,
    excluded_keys: Collection[str] = (),
) -> dict[str, list[str]]:
    """Returns, for each rewritten file, the keys of the source files in its table partition."""
    if not rewritten_files:
        return {}
    keys_by_file, spec_id = get_source_keys(source_files, history), rewritten_files[0].spec_id
    keys_by_partition: defaultdict[tuple[object, ...] | None, set[str]] = defaultdict(set)
    for source in source_files:
        # The rows of a file with another spec can be in any partition.
        partition = get_partition_values(source.file) if source.file.spec_id == spec_id else None
        keys_by_partition[partition].update(keys_by_file[source.path])
    return {
        file.file_path: sorted(
            (keys_by_partition[get_partition_values(file)] | keys_by_partition[None])
            - set(excluded_keys)
        )
        for file in rewritten_files
    }
