"""Reads that describe a step's own commit, and so are neither pinned nor recorded."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.manifest import DataFile

from orca_core.ctx import Ctx
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.manifests import ManifestIndex
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.partitions import Partitions
from orca_core.model.row_set import MatchResult, RowSet
from orca_core.model.snapshots import TableSnapshot
from orca_core.reads import open_scan
from orca_core.scan import Scan, Selection


def scan_snapshot(
    ctx: Ctx, dataset: str, snapshot_id: int, partitions: Partitions | None = None
) -> Scan:
    """Returns the rows of `partitions` at a snapshot, with each key's in `Scan.key_rows`."""
    table = TableHandle(ctx.catalog, dataset).load_table() if ctx.catalog else None
    selection = Selection(partitions=partitions and replace(partitions, is_step_keys=True))
    return open_scan(table, TableSnapshot(dataset, snapshot_id, dataset), selection, ctx)


class KeyRowCounts(NamedTuple):
    total: Counter[str]
    added: Counter[str]
    """Those in the files that the scan's snapshot added."""


def count_rows_by_key(scan: Scan) -> KeyRowCounts:
    """Counts the rows of each key of `scan.key_rows`, from metadata where a file has one key."""
    counts = KeyRowCounts(Counter(), Counter())
    if scan.config is None or scan.snapshot is None or not scan.key_rows:
        return counts
    root = _KeyGroup(list(scan.key_rows), scan.key_rows, scan.config)
    reader = DataFileReader(scan.config, sorted(root.evaluator.columns))
    next_keys, key = dict(pairwise(root.keys)), None
    for live_file in ManifestIndex(scan.config, scan.snapshot).find_files(scan.rows):
        # A write's files are usually in the order of their keys.
        key = root.find_key(live_file.file, next_keys.get(key or ""))
        file_counts: Counter[str] = Counter()
        if key is not None and not live_file.deletes:
            file_counts[key] = live_file.file.record_count
        else:
            for rows in reader.stream_file(live_file):
                file_counts.update(dict(root.iter_row_counts(rows)))
        counts.total.update(file_counts)
        if live_file.added_snapshot_id == scan.snapshot.snapshot_id:
            counts.added.update(file_counts)
    return counts


class _KeyGroup:
    """A binary tree of keys, so that a file or a row is tested against few of them."""

    def __init__(
        self, keys: Sequence[str], key_rows: Mapping[str, RowSet], config: TableConfig
    ) -> None:
        self.keys, self._key_rows, self._config = keys, key_rows, config
        self.evaluator = RowSetEvaluator(RowSet.union(key_rows[key] for key in keys), config)

    @cached_property
    def halves(self) -> list[_KeyGroup]:
        middle = len(self.keys) // 2
        halves = (self.keys[:middle], self.keys[middle:]) if middle else ()
        return [_KeyGroup(half, self._key_rows, self._config) for half in halves]

    def find_key(self, file: DataFile, likely_key: str | None = None) -> str | None:
        """Returns the key of all of the file's rows, if its metadata shows one."""
        if likely_key is not None and (
            _KeyGroup([likely_key], self._key_rows, self._config).find_key(file) is not None
        ):
            return likely_key
        if self.evaluator.evaluate_file(file) != MatchResult.ALL:
            return None
        if len(self.keys) == 1:
            return self.keys[0]
        keys = (half.find_key(file) for half in self.halves)
        return next((key for key in keys if key is not None), None)

    def iter_row_counts(self, rows: pa.Table) -> Iterator[tuple[str, int]]:
        mask = self.evaluator.compute_mask(rows)
        if not (row_count := pc.sum(mask).as_py()):
            return
        if not self.halves:
            yield self.keys[0], row_count
            return
        matching_rows = rows.filter(mask)
        for half in self.halves:
            yield from half.iter_row_counts(matching_rows)
