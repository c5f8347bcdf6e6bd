"""Counts the rows that differ between two sets of data files, in bounded memory.

Tasks reduce their rows to hashes. A row can move to any other file, so the hashes are then matched
across all tasks: by row, to cancel equal rows, and then by key. Each pass aggregates before it
spills, so that a frequent row or key can't overfill a bucket.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from orca_core.iceberg.arrow.buckets import iter_buckets
from orca_core.iceberg.arrow.checksum import iter_row_hashes
from orca_core.iceberg.change_reader import ChangeTask
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.table_config import TableConfig

type ChangeType = Literal["added", "removed", "changed"]
type ChangeCounts = Counter[tuple[str, ChangeType]]
"""By partition. A changed row counts in its new partition."""

_MAX_PENDING_TASKS = 16
_HASH_SCHEMA = pa.schema(
    {"row": pa.uint64(), "key": pa.uint64(), "count": pa.int64(), "task": pa.int32()}
)
"""`count` is negative for old rows."""
_KEY_SCHEMA = pa.schema(
    {"key": pa.uint64()}
    | {
        f"{side}_{name}": _HASH_SCHEMA.field(name).type
        for side in ("old", "new")
        for name in ("count", "row", "task")
    }
)
"""For each side, the number of a key's differing rows, and where to find one of them."""
_SIDES: dict[ChangeType, tuple[str, ...]] = {
    "changed": ("old", "new"),
    "added": ("new",),
    "removed": ("old",),
}


@dataclass(frozen=True)
class DiffTask:
    """Some files of one partition, on one side of the comparison. Picklable."""

    partition: str
    is_new: bool
    config: TableConfig
    files: Sequence[ChangeTask]
    columns: Sequence[str]
    schema: pa.Schema
    """The names and types that both sides give to `columns`."""
    key: Sequence[str]

    def iter_rows(self) -> Iterator[pa.Table]:
        reader = DataFileReader(self.config, self.columns)
        for live_file, _, mask in self.files:
            for batch in filter(len, reader.stream_file(live_file, mask)):
                rows = batch.rename_columns(self.schema.names)
                yield rows if rows.schema == self.schema else rows.cast(self.schema, safe=False)

    def iter_hashes(self, task_index: int) -> Iterator[pa.Table]:
        for rows in self.iter_rows():
            row_hashes = _compute_hashes(rows)
            key_hashes = _compute_hashes(rows.select(self.key)) if self.key else row_hashes
            hashes = pa.table({"row": row_hashes, "key": key_hashes})
            counts = hashes.group_by(["row", "key"]).aggregate([([], "count_all")])
            columns = [
                counts["row"],
                counts["key"],
                pc.multiply(counts["count_all"], 1 if self.is_new else -1),
                pa.repeat(pa.scalar(task_index, pa.int32()), len(counts)),
            ]
            yield pa.table(columns, schema=_HASH_SCHEMA)


@dataclass(frozen=True)
class RowChange:
    """One differing row. `old` is None if it was added, and `new` is None if it was removed."""

    change: ChangeType
    old: pa.Table | None
    """A table of one row."""
    new: pa.Table | None


def diff_rows(
    tasks: Sequence[DiffTask], sample_size: int, executor: Executor | None
) -> tuple[ChangeCounts, list[RowChange]]:
    """Returns the counts, and up to `sample_size` rows for each type of change."""
    counts: ChangeCounts = Counter()
    samples: dict[ChangeType, list[dict[str, Any]]] = {change: [] for change in _SIDES}
    row_count = sum(file.max_row_count for task in tasks for file in task.files)
    row_buckets = iter_buckets(_run_tasks(tasks, executor), _HASH_SCHEMA, row_count)
    for bucket in iter_buckets(map(_cancel_equal_rows, row_buckets), _KEY_SCHEMA, row_count):
        for change, keys in _match_keys(bucket).items():
            task_column = f"{_SIDES[change][-1]}_task"
            for total in keys.group_by(task_column).aggregate([("count", "sum")]).to_pylist():
                counts[tasks[total[task_column]].partition, change] += total["count_sum"]
            if (missing_count := sample_size - len(samples[change])) > 0:
                # The first tasks' rows, so that few files are read again.
                first_keys = keys.sort_by([(task_column, "ascending"), ("key", "ascending")])
                samples[change] += first_keys.slice(0, missing_count).to_pylist()
    return counts, _read_samples(tasks, samples)


def _compute_hashes(rows: pa.Table) -> pa.ChunkedArray:
    batches = (pa.table({"hash": hashes}) for hashes in iter_row_hashes([rows]))
    return pa.concat_tables(batches)["hash"]


def _list_hashes(task: DiffTask, task_index: int) -> list[pa.Table]:
    return list(task.iter_hashes(task_index))


def _run_tasks(tasks: Sequence[DiffTask], executor: Executor | None) -> Iterator[pa.Table]:
    pending: deque[Future[list[pa.Table]]] = deque()
    for task_index, task in enumerate(tasks):
        if executor is None:
            yield from task.iter_hashes(task_index)
            continue
        pending.append(executor.submit(_list_hashes, task, task_index))
        if len(pending) >= _MAX_PENDING_TASKS:
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()


def _cancel_equal_rows(hashes: pa.Table) -> pa.Table:
    """Returns the remaining rows, with `_KEY_SCHEMA`."""
    is_new = pc.greater(hashes["count"], 0)
    rows = (
        hashes.append_column("old_task", pc.if_else(is_new, None, hashes["task"]))
        .append_column("new_task", pc.if_else(is_new, hashes["task"], None))
        .group_by(["row", "key"])
        .aggregate([("count", "sum"), ("old_task", "min"), ("new_task", "min")])
    )
    rows = rows.filter(pc.not_equal(rows["count_sum"], 0)).sort_by("row")
    columns = [rows["key"]]
    for side, sign in (("old", -1), ("new", 1)):
        counts = pc.multiply(rows["count_sum"], sign)
        side_columns = counts, rows["row"], rows[f"{side}_task_min"]
        columns += [pc.if_else(pc.greater(counts, 0), column, None) for column in side_columns]
    return _group_by_key(pa.table(columns, schema=_KEY_SCHEMA))


def _group_by_key(keys: pa.Table) -> pa.Table:
    functions = {name: "sum" if "count" in name else "first" for name in _KEY_SCHEMA.names[1:]}
    groups = keys.group_by("key", use_threads=False).aggregate(list(functions.items()))
    columns = (groups[f"{name}_{function}"] for name, function in functions.items())
    return pa.table([groups["key"], *columns], schema=_KEY_SCHEMA)


def _match_keys(bucket: pa.Table) -> dict[ChangeType, pa.Table]:
    """Pairs each old row with a new row of the same key."""
    keys = _group_by_key(bucket)
    old_counts, new_counts = keys["old_count"].fill_null(0), keys["new_count"].fill_null(0)
    counts_by_change: dict[ChangeType, pa.ChunkedArray] = {
        "changed": pc.min_element_wise(old_counts, new_counts),
        "added": pc.subtract(new_counts, old_counts),
        "removed": pc.subtract(old_counts, new_counts),
    }
    return {
        change: keys.append_column("count", counts).filter(pc.greater(counts, 0))
        for change, counts in counts_by_change.items()
    }


def _read_samples(
    tasks: Sequence[DiffTask], samples: dict[ChangeType, list[dict[str, Any]]]
) -> list[RowChange]:
    hashes_by_task: defaultdict[int, set[int]] = defaultdict(set)
    for change, keys in samples.items():
        for key in keys:
            for side in _SIDES[change]:
                hashes_by_task[key[f"{side}_task"]].add(key[f"{side}_row"])
    rows_by_hash: dict[int, pa.Table] = {}
    for task_index, missing_hashes in hashes_by_task.items():
        for rows in tasks[task_index].iter_rows():
            hashes = _compute_hashes(rows)
            indexes = pc.index_in(pa.array(list(missing_hashes), pa.uint64()), hashes).drop_null()
            for index in indexes.to_pylist():
                # A slice would keep the whole batch in memory.
                rows_by_hash[hashes[index].as_py()] = rows.take([index])
            missing_hashes.difference_update(rows_by_hash)
            if not missing_hashes:
                break
    return [
        RowChange(
            change,
            rows_by_hash[key["old_row"]] if change != "added" else None,
            rows_by_hash[key["new_row"]] if change != "removed" else None,
        )
        for change, keys in samples.items()
        for key in keys
    ]
