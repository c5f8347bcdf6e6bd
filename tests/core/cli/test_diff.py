"""`orca diff` and `Lake.diff`."""

import pickle
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

import pyarrow as pa
import pytest
from markdown_it import MarkdownIt
from pyiceberg.types import LongType, StringType

from orca_core import tables
from orca_core.errors import InvalidOption, SchemaMismatch
from orca_core.iceberg.arrow import buckets
from orca_core.iceberg.file_io import get_local_path
from orca_core.inspection.table_diff import PartitionDiff
from tests.core.cli.commands import invoke_orca, load_json_output, write_rows
from tests.support.steps import TABLE

SCHEMA = pa.schema({"id": pa.int64(), "region": pa.string(), "value": pa.string()})


def build_table(rows):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def replace_rows(lake, rows):
    write_rows(lake, TABLE, build_table(rows), tables.replace, partition_spec=["region"])


def get_counts(diff):
    return diff.rows_added, diff.rows_removed, diff.rows_changed


def get_sample_rows(diff, change):
    return [
        tuple(row and tuple(row.to_pylist()[0].values()) for row in (sample.old, sample.new))
        for sample in diff.samples
        if sample.change == change
    ]


class PicklingExecutor(ThreadPoolExecutor):
    task_count = 0

    def submit(self, *call):
        self.task_count += 1
        return super().submit(*pickle.loads(pickle.dumps(call)))


@pytest.fixture
def two_versions(lake):
    replace_rows(lake, [(1, "eu", "a"), (2, "eu", "b"), (3, "us", "c"), (4, "us", "d")])
    replace_rows(lake, [(1, "eu", "a"), (2, "us", "b"), (3, "us", None), (5, "eu", "e")])


def test_key_matches_rows_across_partitions(lake, two_versions):
    diff = lake.diff(TABLE, from_=1, to=2, key="id")
    assert diff.partitions == [
        PartitionDiff("region=eu", 2, 2, 1, 0, 0),
        PartitionDiff("region=us", 2, 2, 0, 1, 2),
    ]
    assert sorted(get_sample_rows(diff, "changed")) == [
        ((2, "eu", "b"), (2, "us", "b")),
        ((3, "us", "c"), (3, "us", None)),
    ]
    assert get_sample_rows(diff, "added") == [(None, (5, "eu", "e"))]
    assert get_counts(lake.diff(TABLE, from_=1)) == (3, 3, 0)
    assert lake.diff(TABLE, from_=2).is_empty


@pytest.mark.parametrize("seed", range(6))
def test_counts_equal_those_of_a_comparison_in_memory(lake, monkeypatch, seed):
    monkeypatch.setattr(buckets, "MAX_BUCKET_SIZE", 16)
    generator = random.Random(seed)
    ids, regions, values = [None, *range(25)], ["eu", "us", None], ["a", "", None]
    old, new = (
        Counter(tuple(map(generator.choice, (ids, regions, values))) for _ in range(row_count))
        for row_count in generator.sample(range(60), 2)
    )
    for rows in old, new:
        replace_rows(lake, rows.elements())
    removed, added = old - new, new - old
    removed_ids, added_ids = (Counter(row[0] for row in r.elements()) for r in (removed, added))

    assert get_counts(lake.diff(TABLE, from_=1)) == (added.total(), removed.total(), 0)
    with PicklingExecutor(2) as executor:
        diff = lake.diff(TABLE, from_=1, key=["id"], tasks=executor)
    assert executor.task_count > 1
    expected = added_ids - removed_ids, removed_ids - added_ids, added_ids & removed_ids
    assert get_counts(diff) == tuple(counts.total() for counts in expected)
    for old_row, new_row in get_sample_rows(diff, "changed"):
        assert (old_row in removed, new_row in added, old_row[0]) == (True, True, new_row[0])


@pytest.mark.parametrize("seed", range(2))
def test_any_two_snapshots_of_merges_and_compactions_differ_as_their_rows_do(lake, seed):
    generator, options = random.Random(seed), {"partition_spec": ["region"], "join_cols": "id"}
    for index in range(6):
        ids = generator.sample(range(16), 6)
        rows = [(i, generator.choice(["eu", "us"]), generator.choice("abx")) for i in ids]
        write_rows(
            lake, TABLE, build_table(rows), tables.upsert, delete_when="value = 'x'", **options
        )
        if index % 3 == 2:
            assert lake.maintain(TABLE).compacted.count
    versions = {
        snapshot.snapshot_id: {
            row["id"]: row for row in lake.read(TABLE, as_of=snapshot.snapshot_id).to_pylist()
        }
        for snapshot in lake.catalog.load_table(TABLE).snapshots()
    }
    for old_id, new_id in generator.sample(list(permutations(versions, 2)), 20):
        old, new = versions[old_id], versions[new_id]
        changed_count = sum(old[key] != new[key] for key in old.keys() & new.keys())
        expected = len(new.keys() - old.keys()), len(old.keys() - new.keys()), changed_count
        assert get_counts(lake.diff(TABLE, from_=old_id, to=new_id, key="id", limit=0)) == expected


def test_common_files_are_not_read_and_compaction_is_no_change(lake):
    replace_rows(lake, [(1, "eu", "a"), (2, "us", "b")])
    write_rows(lake, TABLE, build_table([(3, "us", "c")]))
    assert lake.maintain(TABLE).compacted.count == 2
    for task in lake.catalog.load_table(TABLE).scan("region = 'eu'").plan_files():
        Path(get_local_path(task.file.file_path)).unlink()
    assert lake.diff(TABLE, from_=2).is_empty
    assert lake.diff(TABLE, from_=1).partitions == [PartitionDiff("region=us", 1, 2, 1, 0, 0)]


def test_schema_changes_are_reported_and_change_no_row(lake):
    write_rows(lake, TABLE, {"id": pa.array([1], pa.int32()), "a": ["x"], "b": ["y"], "c": ["z"]})
    with lake.catalog.load_table(TABLE).update_schema() as update:
        update.update_column("id", LongType()).rename_column("a", "renamed")
        update.delete_column("b").add_column("d", StringType())
    write_rows(lake, TABLE, {"id": [2], "renamed": ["x"], "c": ["z"], "d": ["w"]})
    lake.maintain(TABLE)
    diff = lake.diff(TABLE, from_=1, key="id")
    assert [tuple(vars(change).values()) for change in diff.columns] == [
        ("b", "removed", "string", ""),
        ("id", "retyped", "int", "long"),
        ("renamed", "renamed", "a", "renamed"),
        ("d", "added", "", "string"),
    ]
    assert (get_counts(diff), diff.ignored_columns) == ((1, 0, 0), ["b", "d"])
    with pytest.raises(SchemaMismatch, match='"d"'):
        lake.diff(TABLE, from_=1, key="d")


def test_diff_needs_something_to_compare_with(lake, two_versions):
    with pytest.raises(InvalidOption, match="--from"):
        lake.diff(TABLE)


def test_command_gives_the_same_result_on_worker_processes(lake, two_versions):
    line = f"diff {TABLE} --from 1 --to 2 --key id"
    result = load_json_output(line)
    assert [result[f"rows_{change}"] for change in ("added", "removed", "changed")] == [1, 1, 2]
    assert result["new_snapshot"] == str(lake.describe(TABLE).snapshot)
    assert {"change": "added", "old": None, "new": {"id": 5, "region": "eu", "value": "e"}} in (
        result["samples"]
    )
    text = invoke_orca(f"{line} --check", code=3).stdout
    assert ["3", "value", "c", "NULL"] in [row.split() for row in text.splitlines()]
    command = [sys.executable, "-m", "orca_core.cli", *line.split(), "--workers=1"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == text


def test_markdown_keeps_names_and_values_as_text(lake):
    values = ["a|b", "a\\|b", "`x` ``", "<img src=x>", "[a](b) *c* @user", " ", "|", "\\", " a "]
    write_rows(lake, TABLE, {"<b>|": ["first"]})
    write_rows(lake, TABLE, {"<b>|": values})
    markdown = invoke_orca(f"diff {TABLE} --from 1 --limit 20 --format markdown").stdout
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown)
    children = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in children} == {"text", "code_inline"}
    spans = [child.content for child in children if child.type == "code_inline"]
    assert sorted(spans) == sorted([TABLE, "<b>|", *values])
