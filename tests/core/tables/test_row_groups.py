"""Filtered reads skip the row groups that can't match."""

import random
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from orca_core import tables
from orca_core.errors import StorageError
from orca_core.iceberg.file_io import get_local_path
from orca_core.iceberg.filters import RowFilter
from orca_core.iceberg.parquet.reader import DataFileReader
from tests.core.tables.snapshots import delete_by_position, load_manifests
from tests.core.tables.steps import T, append, files, read, upsert

GROUPS_OF_10 = {"write.parquet.row-group-limit": 10}


def read_candidates(lake, where):
    """Returns the rows of the selected row groups with their positions, and the filter."""
    manifests = load_manifests(lake)
    row_filter = RowFilter.from_expression(where, manifests.config)
    reader = DataFileReader(manifests.config, rows=row_filter.rows)
    (file,) = manifests.find_files()
    rows, parts = reader.read_file(file), list(reader.stream_with_positions(file))
    assert pa.concat_tables([rows[:0], *(part for part, _ in parts)]) == rows
    return rows, pa.chunked_array([positions for _, positions in parts], pa.int64()), row_filter


def test_only_matching_row_groups_are_read_and_deletes_keep_their_positions(lake):
    append(lake, {"id": range(100)}, table_properties=GROUPS_OF_10)
    delete_by_position(lake, [5, 21, 75])
    rows, positions, _ = read_candidates(lake, "id in (22, 35, 70)")
    expected = [value for value in (*range(20, 40), *range(70, 80)) if value not in (21, 75)]
    assert rows["id"].to_pylist() == positions.to_pylist() == expected


def test_changes_are_read_from_the_row_groups_that_hold_them(lake):
    append(lake, {"id": range(100), "v": [0] * 100, "w": range(100)}, table_properties=GROUPS_OF_10)
    (file,) = files(lake)
    path = Path(get_local_path(file.file_path))
    content, footer = bytearray(path.read_bytes()), pq.read_metadata(path)
    for index in set(range(10)) - {4}:
        chunk = footer.row_group(index).column(2)
        start, length = chunk.data_page_offset, chunk.total_compressed_size
        content[start : start + length] = bytes(length)

    def read_changes():
        with lake.run("copy") as run, run.step("copy", reads=[T], writes=["lake.copy"]) as ctx:
            changes = tables.read_changes(ctx, T)
            tables.append(ctx, "lake.copy", changes.select(["id"]))
            return changes

    read_changes()
    path.write_bytes(content)
    upsert(lake, {"id": [42], "v": [1]}, "id", schema_update_mode="update")

    old, new = {"id": 42, "v": 0, "w": 42}, {"id": 42, "v": 1, "w": 42}
    (sample,) = lake.diff(T, from_="run:1", key=["id"]).samples
    assert (sample.old.to_pylist(), sample.new.to_pylist()) == ([old], [new])
    assert read_changes().drop_columns("_change_type").to_pylist() == [old, new]
    with pytest.raises(StorageError):
        read(lake)


def test_no_filter_skips_a_row_group_that_has_a_matching_row(lake):
    generator = random.Random(0)
    columns = {
        "id": range(-40, 40),
        "name": [f"{'aé🐋'[index // 27]}{index:02}" for index in range(80)],
        "day": [date(1969, 12, 1) + timedelta(index) for index in range(80)],
        "flag": [index > 33 for index in range(80)],
    }
    all_rows = pa.table(
        {
            name: [None if generator.random() < 0.05 else value for value in values]
            for name, values in columns.items()
        }
    )
    append(lake, all_rows, table_properties=GROUPS_OF_10)

    def choose_predicate():
        name = generator.choice(list(columns))
        value = generator.choice(columns[name])
        literal = value if isinstance(value, int) else f"'{value}'"
        operators = ["=", "!="] if name == "flag" else ["=", "!=", "<", ">="]
        return generator.choice(
            [f"{name} is null", *(f"{name} {op} {literal}" for op in operators)]
        )

    row_counts = set()
    for _ in range(60):
        where = f"{choose_predicate()} {generator.choice(['and', 'or'])} {choose_predicate()}"
        rows, _, row_filter = read_candidates(lake, where)
        assert row_filter.select_rows(rows) == row_filter.select_rows(all_rows), where
        row_counts.add(rows.num_rows)
    assert {10, 80} <= row_counts
    assert read_candidates(lake, "id > 40")[0].num_rows == 0


def test_a_large_file_has_small_row_groups_and_a_page_index(lake):
    append(lake, {"id": range(300_000)})
    (file,) = files(lake)
    footer = pq.read_metadata(get_local_path(file.file_path))
    assert footer.num_row_groups == 3
    assert footer.row_group(0).column(0).has_column_index
    assert read(lake, where="id = 200000")["id"].to_pylist() == [200_000]


def test_repetitive_strings_keep_their_values_nulls_and_types_under_deletes(lake):
    ids = range(140_000)
    labels = [None if i % 7 == 0 else "é" * (i % 3 + i // 100_000) for i in ids]
    rows = pa.table({"id": ids, "a.b": labels, "code": [bytes([i % 5]) for i in ids]})
    append(lake, rows)
    assert read(lake).equals(rows)
    delete_by_position(lake, [0, 1, 135_000])
    assert read(lake).equals(pa.concat_tables([rows[2:135_000], rows[135_001:]]))


def test_filters_and_deletes_apply_to_each_part_of_a_large_file(lake):
    ids, deleted = pa.arange(0, 600_000), [7, 262_143, 262_144, 599_999]
    append(lake, {"id": ids, "parity": pc.bit_wise_and(ids, 1)})
    delete_by_position(lake, deleted)
    remaining = ids.filter(pc.invert(pc.is_in(ids, pa.array(deleted))))
    assert read(lake)["id"].combine_chunks() == remaining
    odd_ids = read(lake, where="parity = 1 and id > 140000", columns=["id"])["id"]
    assert odd_ids.to_pylist() == [i for i in range(140_001, 600_000, 2) if i not in deleted]


def test_interleaved_rows_reach_their_partitions_in_order(lake):
    # The keys differ from one block of rows to the next.
    keys = [i % 3 + 2 * (i // 140_000) if i % 11 else None for i in range(300_000)]
    rows = pa.table({"id": range(len(keys)), "k": keys})
    append(lake, rows, partition_spec=["k"])
    expected = {key: [] for key in keys}
    for index, key in enumerate(keys):
        expected[key].append(index)
    assert {
        file.partition[0]: pq.ParquetFile(get_local_path(file.file_path)).read()["id"].to_pylist()
        for file in files(lake)
    } == expected
