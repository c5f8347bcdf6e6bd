"""The data files that differ between two snapshots."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

from pyiceberg.manifest import DataFile, ManifestContent
from pyiceberg.table.snapshots import Snapshot

from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.manifests import LiveDataFile, ManifestIndex
from orca_core.iceberg.restored_files import get_file_id
from orca_core.iceberg.snapshot_log import get_position, is_compaction
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import ORDERED_TYPES, PartitionTerm, to_comparable_value
from orca_core.model.row_set import ALL_ROWS, IntervalSet, RowSet

type SnapshotPair = tuple[Snapshot | None, Snapshot | None]


class FileChange(NamedTuple):
    """A data file that was added or removed or, with both sides, whose delete files differ."""

    old: LiveDataFile | None
    new: LiveDataFile | None


def diff_files(
    config: TableConfig,
    old: Snapshot | None,
    new: Snapshot | None,
    rows: RowSet = ALL_ROWS,
    old_config: TableConfig | None = None,
) -> list[FileChange]:
    """Returns the changes to the files that may contain any of `rows`, added files oldest first.

    Neither snapshot need descend from the other. A restored copy counts as its original. Data
    manifests that both snapshots share are read only where their delete files differ.
    """
    indexes = ManifestIndex(old_config or config, old), ManifestIndex(config, new)
    indexes[1].cached_entries = indexes[0].cached_entries
    shared = set(indexes[0].manifests).intersection(indexes[1].manifests)
    old_deletes, new_deletes = (
        {
            entry.data_file
            for entry in index.read_live_entries(
                manifest
                for manifest in index.manifests
                if manifest.content == ManifestContent.DELETES and manifest not in shared
            )
        }
        for index in indexes
    )
    affected_rows = RowSet.union(
        [
            _compute_partition_rows(old_deletes - new_deletes, indexes[0].config),
            _compute_partition_rows(new_deletes - old_deletes, config),
        ]
    )
    evaluator = RowSetEvaluator(affected_rows, config)
    unaffected = {
        manifest
        for manifest in shared
        if manifest.content == ManifestContent.DATA and not evaluator.evaluate_manifest(manifest)
    }
    files_by_id: defaultdict[str, tuple[list[LiveDataFile], ...]] = defaultdict(lambda: ([], []))
    for side in (1, 0):
        index = indexes[side]
        index.manifests = [manifest for manifest in index.manifests if manifest not in unaffected]
        for live_file in index.find_files(rows):
            files_by_id[get_file_id(live_file.path)][side].append(live_file)
    return [
        FileChange(old_file, new_file)
        for sides in files_by_id.values()
        for old_file, new_file in zip_longest(*sides)
        if old_file is None or new_file is None or old_file.deletes != new_file.deletes
    ]


def split_at_compactions(
    snapshots: Iterable[Snapshot], old: Snapshot | None, new: Snapshot | None
) -> Iterator[SnapshotPair]:
    """Yields pairs, newest first, whose differences add up to that from `old` to `new`.

    They omit the compactions that `snapshots` shows, so that compacted files are not read.
    """
    by_id = {snapshot.snapshot_id: snapshot for snapshot in snapshots} if old else {}
    end = child = new
    while old and child and get_position(child) > get_position(old):
        if (parent := by_id.pop(child.parent_snapshot_id or 0, None)) is None:
            break
        if is_compaction(child):
            if end is not child:
                yield child, end
            end = parent
        child = parent
    if end != old:
        yield old, end


def _compute_partition_rows(files: Iterable[DataFile], config: TableConfig) -> RowSet:
    """Returns a superset of the rows in the partitions of `files`."""
    files_by_spec = defaultdict(list)
    for file in files:
        files_by_spec[file.spec_id].append(file)
    return RowSet(
        tuple(
            {
                str(PartitionTerm.from_field(field)): IntervalSet.from_points(
                    [to_comparable_value(file.partition[index]) for file in spec_files]
                )
                for index, field in enumerate(config.specs[spec_id].fields)
                if field.source_id in config.paths
                and isinstance(
                    field.transform.result_type(config.schema.find_type(field.source_id)),
                    ORDERED_TYPES,
                )
            }
            for spec_id, spec_files in files_by_spec.items()
        )
    )
