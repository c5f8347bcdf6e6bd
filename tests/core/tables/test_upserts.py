from datetime import date, datetime
from decimal import Decimal
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import InvalidUpsert, RowsOutsidePartition
from orca_core.testing import InjectedCrash, Point, crash_after_commit, watch
from tests.core.tables.steps import T, append, get_data_paths, load_table, read, upsert
from tests.support.rows import find_orphan_files, get_snapshots, read_column, read_rows


def read_pairs(lake):
    return sorted((row["id"], row["v"]) for row in read_rows(lake, T))


def test_twenty_thousand_rows_on_a_key_of_two_columns(lake):
    def build_grid(numbers, value):
        keys = {"a": [n // 100 for n in numbers], "b": [str(n % 100) for n in numbers]}
        return {**keys, "v": [value] * len(numbers)}

    upsert(lake, build_grid(range(20_000), 0), ["a", "b"])
    upsert(lake, build_grid(range(10_050, 30_050), 1), ["a", "b"])
    assert read_column(lake, T) == [0] * 10_050 + [1] * 20_000
    assert len(get_snapshots(lake, T)) == 2


def test_only_the_files_that_hold_a_key_are_rewritten(lake):
    keys = [str(number) for number in range(600)]
    options = {"keys": keys, "partition_by": "k"}
    upsert(lake, {"k": keys, "id": [0] * 600, "v": [0] * 600}, ["k", "id"], **options)
    before = get_data_paths(lake)
    upsert(lake, {"k": ["7", "8"], "id": [0, 1], "v": [1, 2]}, ["k", "id"], **options)
    assert len(before - get_data_paths(lake)) == 1
    assert sorted(read(lake)["v"].to_pylist()) == [0] * 599 + [1, 2]


@pytest.mark.parametrize("partitioned", [True, False])
def test_an_upsert_stays_inside_its_partition(lake, partitioned):
    keys, days = ["2024-01-01", "2024-01-02"], [date(2024, 1, 1), date(2024, 1, 2)]
    first = {"d": days[:1], "id": [1], "v": [1]}
    append(lake, first, keys=keys[:1], partition_by="d" if partitioned else None)
    for value in (2, 3):
        upsert(
            lake, {"d": days[1:], "id": [1], "v": [value]}, "id", keys=keys[1:], partition_by="d"
        )
    assert read_pairs(lake) == [(1, 1), (1, 3)]
    with pytest.raises(RowsOutsidePartition):
        upsert(lake, first, "id", keys=keys[1:], partition_by="d")


def test_a_backfill_upserts_each_of_its_partitions_as_its_own_run_would(lake):
    options = {"keys": ["a", "b"], "partition_by": "k"}
    upsert(lake, {"k": ["a", "b"], "id": [1, 1], "v": [1, 2]}, "id", **options)
    upsert(lake, {"k": ["a", "a"], "id": [1, 2], "v": [10, 3]}, "id", **options)
    upsert(lake, {"k": ["b"], "id": [2], "v": [4]}, "id", **options)
    assert read_pairs(lake) == [(1, 2), (1, 10), (2, 3), (2, 4)]
    with pytest.raises(InvalidUpsert, match="id=5"):
        upsert(lake, {"k": ["a", "b", "b"], "id": [5, 5, 5], "v": [0, 0, 0]}, "id", **options)


@pytest.mark.parametrize(
    ("ids", "message"),
    [([1, None], '"id" is null in 1'), ([5, 5], "2 rows for.*id=5"), ([9, 3], "2 existing.*id=9")],
)
def test_keys_that_identify_no_one_row_are_rejected(lake, ids, message):
    append(lake, {"id": [1, 9, 9], "v": [0, 0, 0]})
    with pytest.raises(InvalidUpsert, match=message):
        upsert(lake, {"id": ids, "v": [1, 1]}, "id")
    assert read_column(lake, T) == [0, 0, 0]
    assert find_orphan_files(lake, T) == []


def test_columns_may_be_reordered_added_or_left_out(lake):
    upsert(lake, pd.DataFrame(), "id")
    upsert(lake, pa.table({"id": [1], "v": ["a"]})[:0], "id")
    upsert(lake, {"v": ["a", None], "id": [1, 2]}, "id")
    upsert(lake, pd.DataFrame(), "id")
    upsert(lake, {"v": ["b"], "id": [2], "new": [[1]]}, "id", schema_update_mode="update")
    upsert(lake, {"id": [3, 1], "new": [[3], [2]]}, "id", schema_update_mode="update")
    assert [tuple(row.values()) for row in read_rows(lake, T)] == [
        (1, "a", [2]),
        (2, "b", [1]),
        (3, None, [3]),
    ]


@pytest.mark.parametrize(
    ("option", "result"),
    [
        ("when_matched_update_all", [(1, 0), (2, 0), (3, 1)]),
        ("when_not_matched_insert_all", [(1, 0), (2, 1)]),
    ],
)
def test_updating_or_inserting_can_be_turned_off(lake, option, result):
    append(lake, {"id": [1, 2], "v": [0, 0]})
    upsert(lake, pa.table({"id": [3, 2], "v": [1, 1]}).to_reader(1), "id", **{option: False})
    assert read_pairs(lake) == result


@pytest.mark.parametrize(
    "keys",
    [
        [False, True],
        [1.5, 0.0],
        ["k" * 40 + "1", "k" * 40 + "2"],
        [b"\xff", b""],
        [Decimal("1.5"), Decimal("-1.5")],
        [datetime(1969, 1, 1), datetime(2024, 1, 1)],
        pa.array([UUID(int=1), UUID(int=2)], pa.uuid()),
        [-(2**63), 2**63 - 1],
    ],
)
def test_a_key_may_have_any_plain_type(lake, keys):
    upsert(lake, {"id": keys, "v": [1, 2]}, "id")
    upsert(lake, {"id": keys[1:], "v": [3]}, "id")
    assert read_column(lake, T) == [1, 3]


def test_a_retry_recognises_its_upsert_and_keeps_what_came_after(lake):
    append(lake, {"id": [1], "v": [0]})
    with lake.run("p") as run:

        def attempt():
            with run.step("s", writes=[T]) as ctx:
                return tables.upsert(ctx, T, pa.table({"id": [1, 2], "v": [1, 1]}), "id")

        with crash_after_commit(), pytest.raises(InjectedCrash):
            attempt()
        upsert(lake, {"id": [2], "v": [5]}, "id")
        assert attempt().status == "recognised"
    assert read_pairs(lake) == [(1, 1), (2, 5)]


def test_an_upsert_is_planned_again_when_another_writer_gets_in_first(lake):
    append(lake, {"id": [1], "v": [0]})

    def commit_concurrently(point, *_):
        if point is Point.FENCED and len(get_snapshots(lake, T)) == 1:
            load_table(lake).append(pa.table({"id": [2, 3], "v": [0, 0]}))

    with watch(commit_concurrently):
        upsert(lake, pa.table({"id": [1, 2], "v": [1, 1]}).to_reader(), "id")
    assert read_pairs(lake) == [(1, 1), (2, 1), (3, 0)]
    assert find_orphan_files(lake, T) == []
