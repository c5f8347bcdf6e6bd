"""Compares two snapshots of a table, or an environment's table with production's."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.table.snapshots import Snapshot

from orca_core.errors import InvalidOption, SchemaMismatch
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.change_reader import ChangeReader, ChangeTask
from orca_core.iceberg.manifests import LiveDataFile, ManifestIndex
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_lookup import find_table, load_existing_table
from orca_core.inspection.partition_labels import format_partition
from orca_core.inspection.row_diff import DiffTask, RowChange, diff_rows
from orca_core.inspection.rows import open_scan_as_of, validate_limit
from orca_core.inspection.schema_diff import (
    ColumnChange,
    ColumnPair,
    find_column_changes,
    match_columns,
)
from orca_core.inspection.time_travel import AsOf
from orca_core.scan import Scan, Selection
from orca_core.state import State
from orca_core.validation import validate_string_list

_MAX_TASK_ROW_COUNT = 1 << 19
"""A task's hashes are returned at once. A larger file is a task of its own."""


@dataclass(frozen=True)
class PartitionDiff:
    partition: str
    """An Iceberg partition, such as `day(ts)=2026-07-01`, or "" in an unpartitioned table."""
    old_row_count: int
    new_row_count: int
    rows_added: int
    rows_removed: int
    rows_changed: int


@dataclass(frozen=True, kw_only=True)
class TableDiff:
    """The result of `Lake.diff`."""

    dataset: str
    is_against_production: bool
    old_snapshot: int | None
    """None if the table is empty or doesn't exist."""
    new_snapshot: int | None
    key: list[str]
    """Without a key, a changed row counts as one removed and one added."""
    columns: list[ColumnChange]
    ignored_columns: list[str]
    """Those whose values weren't compared: one side lacks them, or has an unrelated type."""
    old_row_count: int
    new_row_count: int
    rows_added: int
    rows_removed: int
    rows_changed: int
    partitions: list[PartitionDiff]
    """Only those that differ."""
    samples: list[RowChange]

    @property
    def is_empty(self) -> bool:
        """Whether the two sides have the same columns and rows."""
        return not (self.columns or self.rows_added or self.rows_removed or self.rows_changed)


@dataclass(frozen=True)
class _Side:
    config: TableConfig
    snapshot: Snapshot | None

    @classmethod
    def from_scan(cls, scan: Scan) -> _Side:
        assert scan.config is not None
        return cls(scan.config, scan.snapshot)

    @cached_property
    def files(self) -> list[LiveDataFile]:
        return ManifestIndex(self.config, self.snapshot).find_files()

    def count_partition_rows(self) -> Counter[str]:
        reader, counts = DataFileReader(self.config), Counter[str]()
        for live_file in self.files:
            counts[format_partition(live_file.file, self.config)] += reader.count_rows(live_file)
        return counts


def diff_table(
    catalog: Catalog,
    production_catalog: Catalog,
    state: State,
    dataset: str,
    from_: AsOf | None,
    to: AsOf | None,
    key: Sequence[str] | None,
    limit: int,
    executor: Executor | None,
) -> TableDiff:
    """See `Lake.diff`."""
    validate_limit(limit)
    table = load_existing_table(catalog, dataset)
    if from_ is None and production_catalog is catalog:
        raise InvalidOption(
            "Specify what to compare the table with: a snapshot, run or time in from_ (--from), or "
            "an environment (--environment), which is compared with production."
        )
    new = _Side.from_scan(open_scan_as_of(state, table, dataset, Selection(), to, "to"))
    old_table = table if from_ is not None else find_table(production_catalog, dataset)
    if old_table is None:
        old = _Side(new.config, None)
    else:
        old = _Side.from_scan(
            open_scan_as_of(state, old_table, dataset, Selection(), from_, "from")
        )
    pairs = match_columns(old.config, new.config, is_same_table=from_ is not None)
    changes = find_column_changes(
        old.config if old_table else None, new.config, pairs if old_table else []
    )
    types = {pair.new.name: pair.find_common_type() for pair in pairs}
    schema = pa.schema({name: value for name, value in types.items() if value is not None})
    pairs = [pair for pair in pairs if pair.new.name in schema.names]
    key_columns = _resolve_key(dataset, new.config, key, schema.names)

    old_counts, new_counts = old.count_partition_rows(), new.count_partition_rows()
    if pairs:
        files = _find_changed_files(old, new, pairs, table.snapshots() if from_ is not None else [])
        tasks = list(_plan_tasks(old, new, files, pairs, schema, key_columns))
        counts, samples = diff_rows(tasks, limit, executor)
    else:
        counts = Counter({(label, "removed"): count for label, count in old_counts.items()})
        counts.update({(label, "added"): count for label, count in new_counts.items()})
        samples = []
    partitions = [
        PartitionDiff(label, old_counts[label], new_counts[label], *changed_counts)
        for label in sorted(old_counts.keys() | new_counts.keys())
        for changed_counts in [
            (counts[label, "added"], counts[label, "removed"], counts[label, "changed"])
        ]
        if any(changed_counts) or old_counts[label] != new_counts[label]
    ]
    return TableDiff(
        dataset=dataset,
        is_against_production=from_ is None,
        old_snapshot=old.snapshot.snapshot_id if old.snapshot else None,
        new_snapshot=new.snapshot.snapshot_id if new.snapshot else None,
        key=key_columns,
        columns=changes,
        ignored_columns=[change.column for change in changes if change.column not in schema.names],
        old_row_count=old_counts.total(),
        new_row_count=new_counts.total(),
        rows_added=sum(partition.rows_added for partition in partitions),
        rows_removed=sum(partition.rows_removed for partition in partitions),
        rows_changed=sum(partition.rows_changed for partition in partitions),
        partitions=partitions,
        samples=samples,
    )


def _resolve_key(
    dataset: str, config: TableConfig, key: Sequence[str] | None, compared_columns: Sequence[str]
) -> list[str]:
    if key is None:
        names = list(config.schema.identifier_field_names())
        return names if set(names) <= set(compared_columns) else []
    names = [
        ".".join(config.paths[schema_evolution.find_field(config.schema, name, "in key").field_id])
        for name in validate_string_list("key", key)
    ]
    for name in names:
        if name not in compared_columns:
            raise SchemaMismatch(
                f'key must name top-level columns of both versions of {dataset}, got "{name}".'
            )
    return list(dict.fromkeys(names))


def _find_changed_files(
    old: _Side, new: _Side, pairs: Sequence[ColumnPair], history: Sequence[Snapshot]
) -> list[ChangeTask]:
    # A file reads differently if one of its columns has been dropped and added again.
    if any(pair.old.field_id != pair.new.field_id for pair in pairs):
        return [ChangeTask(file, side is new) for side in (old, new) for file in side.files]
    # Skipping a compaction reads files of the snapshots around it, whose schemas may differ.
    history = history if old.config.schema.fields == new.config.schema.fields else ()
    reader = ChangeReader(new.config, columns=())
    return reader.plan_file_tasks(old.snapshot, new.snapshot, history, old.config)


def _plan_tasks(
    old: _Side,
    new: _Side,
    changed_files: Sequence[ChangeTask],
    pairs: Sequence[ColumnPair],
    schema: pa.Schema,
    key: Sequence[str],
) -> Iterator[DiffTask]:
    for side in old, new:
        columns = [(pair.new if side is new else pair.old).name for pair in pairs]
        groups: defaultdict[str, list[list[ChangeTask]]] = defaultdict(lambda: [[]])
        row_counts = Counter[str]()
        for file in (file for file in changed_files if file.is_insert == (side is new)):
            partition = format_partition(file.live_file.file, side.config)
            if row_counts[partition] + file.max_row_count > _MAX_TASK_ROW_COUNT:
                groups[partition].append([])
                row_counts[partition] = 0
            groups[partition][-1].append(file)
            row_counts[partition] += file.max_row_count
        for partition in sorted(groups):
            for files in filter(None, groups[partition]):
                yield DiffTask(partition, side is new, side.config, files, columns, schema, key)
