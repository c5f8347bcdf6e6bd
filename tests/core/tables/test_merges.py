"""Upserts with `sequence_by` and `delete_when`."""

import random
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest
from pyiceberg.schema import Schema
from pyiceberg.types import LongType, NestedField, StringType

from orca_core import tables
from orca_core.commit import change_batch
from orca_core.errors import InvalidOption, InvalidUpsert, SchemaMismatch, UnsupportedTable
from orca_core.testing import InjectedCrash, Point, crash_after_commit
from tests.core.tables.steps import (
    T,
    append,
    create,
    delete,
    get_data_paths,
    load_table,
    replace,
    upsert,
)
from tests.support.duckdb import query_iceberg
from tests.support.merges import (
    CDC_OPTIONS,
    NO_RETENTION,
    create_state_table,
    make_events,
    merge_events,
    parametrize_modes,
    read_state,
)
from tests.support.rows import find_orphan_files, get_snapshots, read_rows
from tests.support.steps import run_at_failpoint


@parametrize_modes
@pytest.mark.parametrize("seed", range(4))
def test_shuffled_and_repeated_events_give_the_state_of_the_ordered_log(
    lake, mode, seed, monkeypatch
):
    generator = random.Random(seed)
    log = [
        (generator.randrange(12), lsn, generator.choice([None, f"v{lsn}", f"v{lsn}"]))
        for lsn in range(60)
    ]
    deliveries = log + generator.choices(log, k=40)
    generator.shuffle(deliveries)
    if seed % 2:
        monkeypatch.setattr(change_batch, "MAX_BATCH_BYTES", 60)
    create_state_table(lake, mode)
    delivered, row_count = set(), 0
    for start in range(0, len(deliveries), 10):
        events = deliveries[start : start + 10]
        outcome = upsert(lake, make_events(*events).to_reader(3), "id", **CDC_OPTIONS)
        if generator.random() < 0.25:
            lake.maintain(T, **NO_RETENTION)
        delivered.update(events)
        newest = {key: value for key, _, value in sorted(delivered, key=lambda event: event[1])}
        expected = {key: value for key, value in newest.items() if value}
        assert read_state(lake) == expected
        row_count += outcome.rows_inserted - outcome.rows_deleted
        assert row_count == len(expected)
    rows = query_iceberg(load_table(lake)).to_pylist()
    assert sorted((row["id"], row["v"]) for row in rows) == sorted(expected.items())


@parametrize_modes
def test_format_version_3_is_merged_undone_and_compacted(lake, mode):
    properties = {"format-version": 3, "write.merge.mode": mode}
    rows = make_events(*((key, 0, "a") for key in range(4))).drop_columns("op")
    append(lake, rows, table_properties=properties)
    merge_events(lake, (0, 1, None), (1, 1, "b"))
    with lake.run("p") as run, run.step("s", writes=[T]) as ctx:
        tables.upsert(ctx, T, make_events((2, 2, None), (3, 2, "c")), "id", **CDC_OPTIONS)
    lake.undo(ctx.run)
    assert read_state(lake) == {1: "b", 2: "a", 3: "a"}
    lake.maintain(T, **NO_RETENTION)
    assert read_state(lake) == {1: "b", 2: "a", 3: "a"}


@parametrize_modes
def test_outcome_counts_the_rows_that_changed(lake, mode):
    create_state_table(lake, mode)
    merge_events(lake, *((key, 10, "a") for key in range(5)))
    paths = get_data_paths(lake)
    events = (0, 11, "b"), (1, 11, "b"), (2, 11, None), (3, 9, "old"), (7, 1, "c"), (8, 1, None)
    outcome = merge_events(lake, *events)
    assert (outcome.rows_inserted, outcome.rows_updated, outcome.rows_deleted) == (1, 2, 1)
    assert read_state(lake) == {0: "b", 1: "b", 3: "a", 4: "a", 7: "c"}
    assert (paths <= get_data_paths(lake)) == (mode == "merge-on-read")


@pytest.mark.parametrize(("properties", "keeps_file"), [({}, True), ({"format-version": 1}, False)])
def test_new_tables_merge_on_read_where_the_format_allows(lake, properties, keeps_file):
    upsert(lake, {"id": [1, 2], "v": ["a", "a"]}, "id", table_properties=properties)
    paths = get_data_paths(lake)
    upsert(lake, {"id": [1], "v": ["b"]}, "id")
    assert (paths <= get_data_paths(lake)) == keeps_file
    assert read_state(lake) == {1: "b", 2: "a"}


def test_rows_keep_their_positions_when_row_groups_are_skipped(lake):
    properties = {"write.parquet.row-group-limit": 10}
    append(lake, {"id": range(50), "v": ["a"] * 50}, table_properties=properties)
    upsert(lake, {"id": [23, 47], "v": ["b", "b"]}, "id")
    delete(lake, "id = 35")
    assert read_state(lake) == {key: "ab"[key in (23, 47)] for key in range(50) if key != 35}


def test_unknown_write_mode_is_rejected(lake):
    create_state_table(lake, "merge-on-write")
    with pytest.raises(UnsupportedTable, match="merge-on-write"):
        merge_events(lake, (1, 1, "a"))


def test_identifier_fields_are_the_default_key_and_deletes_need_no_other_column(lake):
    with pytest.raises(InvalidOption, match="join_cols"):
        upsert(lake, {"id": [1], "v": ["a"]})
    fields = [
        NestedField(1, "id", LongType(), required=True),
        NestedField(2, "v", StringType(), required=True),
    ]
    create(lake, Schema(*fields, identifier_field_ids=[1]))
    upsert(lake, {"id": [1, 2, 3], "v": ["a", "a", "a"]})
    upsert(
        lake,
        {"id": [1, 2], "v": ["b", None], "is_gone": [None, True]},
        delete_when="is_gone = true",
    )
    upsert(lake, {"id": [3], "op": ["D"]}, delete_when="op = 'D'")
    with pytest.raises(SchemaMismatch, match="column v"):
        upsert(lake, {"id": [1], "op": ["U"]}, delete_when="op = 'D'")
    assert read_rows(lake, T) == [{"id": 1, "v": "b"}]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([(3, None, "a")], '"lsn" is null in 1'),
        ([(3, 7, "a"), (3, 8, "c"), (3, 7, "b")], 'id=3.*lsn=7.*"v"'),
        ([(3, 7, "a"), (3, 7, None)], "id=3.*lsn=7.*delete"),
        ([(3, 1, "a"), (1, 5, "b")], 'id=1.*lsn=5.*"v"'),
        ([(1, 5, None)], "id=1.*lsn=5.*delete"),
        ([(2, 6, "a")], "id=2.*lsn=6.*delete"),
    ],
)
def test_events_without_an_order_are_rejected(lake, events, message):
    create_state_table(lake)
    merge_events(lake, (1, 5, "a"), (2, 6, None))
    orphans = find_orphan_files(lake, T)
    with pytest.raises(InvalidUpsert, match=message):
        merge_events(lake, *events)
    assert len(get_snapshots(lake, T)) == 1
    assert find_orphan_files(lake, T) == orphans


def test_float_keys_that_compare_equal_are_one_key(lake):
    upsert(lake, {"id": [0.0, 1.0], "v": ["a", "a"]}, "id")
    upsert(lake, {"id": [-0.0], "v": ["b"]}, "id")
    for keys, message in ([0.0, -0.0], "2 rows"), ([2.0, float("nan")], '"id" is NaN'):
        with pytest.raises(InvalidUpsert, match=message):
            upsert(lake, {"id": keys, "v": ["c", "c"]}, "id")
    assert read_state(lake) == {0.0: "b", 1.0: "a"}


@pytest.mark.parametrize(
    "values",
    [
        ["0/0A", "0/0B", "0/1A"],
        [-0.5, 0.0, 1e20],
        [b"\x00", b"\x7f", b"\xff"],
        [Decimal("-1.5"), Decimal("0.0"), Decimal("2.5")],
        [date(1969, 1, day) for day in (1, 2, 3)],
        [datetime(2024, 1, day, tzinfo=UTC) for day in (1, 2, 3)],
        pa.array([UUID(int=number).bytes for number in (1, 2, 3)], pa.uuid()),
    ],
)
def test_keys_and_sequence_values_may_have_any_primitive_type(lake, values):
    values = pa.array(values)

    def merge_event(index, operation):
        rows = {"id": values[:1], "lsn": values[index : index + 1], "op": [operation]}
        upsert(lake, rows, "id", **CDC_OPTIONS)
        return len(read_rows(lake, T))

    steps = (1, "D"), (0, "I"), (2, "I"), (1, "D"), (2, "I")
    assert [merge_event(*step) for step in steps] == [0, 0, 1, 1, 1]


@pytest.mark.usefixtures("embedded_catalog")
def test_tombstones_last_for_their_retention(lake, monkeypatch):
    create_state_table(lake)
    merge_events(lake, (1, 5, None))
    now = time.time()
    for days, expected in (29, {}), (31, {1: "late"}):
        monkeypatch.setattr(time, "time", lambda days=days: now + timedelta(days).total_seconds())
        merge_events(lake, (1, 4, "late"))
        assert read_state(lake) == expected


def test_tombstones_are_kept_for_each_partition(lake):
    options = {"keys": ["a", "b"], "partition_by": "k", **CDC_OPTIONS}
    upsert(lake, {"k": ["a"], "id": [1], "lsn": [5], "op": ["D"]}, "id", **options)
    upsert(lake, {"k": ["a", "b"], "id": [1, 1], "lsn": [4, 4], "op": ["I", "I"]}, "id", **options)
    assert [row["k"] for row in read_rows(lake, T)] == ["b"]


def test_replacing_the_table_clears_its_tombstones(lake):
    create_state_table(lake)
    merge_events(lake, (1, 500, None))
    replace(lake, make_events((2, 1, "a")).drop_columns("op"))
    merge_events(lake, (1, 2, "b"))
    assert read_state(lake) == {1: "b", 2: "a"}


def test_upserts_in_one_transaction_see_each_others_tombstones(lake):
    create_state_table(lake)
    with lake.run("p") as run, run.step("s", writes=[T]) as ctx, tables.transaction(ctx):
        for events in (
            [(1, 5, None), (3, 1, "a"), (4, 1, "a")],
            [(2, 5, None), (1, 4, "late"), (3, 2, "b")],
        ):
            tables.upsert(ctx, T, make_events(*events), "id", **CDC_OPTIONS)
    merge_events(lake, (1, 3, "late"), (2, 3, "late"))
    assert read_state(lake) == {3: "b", 4: "a"}


def test_sequence_values_decide_instead_of_run_order(lake):
    create_state_table(lake)
    with lake.run("p") as run, run.step("s", writes=[T]) as ctx:
        merge_events(lake, (1, 5, "later run"), (2, 5, "later run"))
        tables.upsert(ctx, T, make_events((1, 6, "a"), (2, 4, "a")), "id", **CDC_OPTIONS)
    assert read_state(lake) == {1: "a", 2: "later run"}


@parametrize_modes
def test_retry_may_change_the_rows_of_its_prior_commit(lake, mode):
    create_state_table(lake, mode)
    with lake.run("p") as run:

        def attempt(value):
            with run.step("s", writes=[T]) as ctx:
                events = make_events((1, 5, value), (2, 5, value), (3, 5, None))
                tables.upsert(ctx, T, events, "id", **CDC_OPTIONS)

        with crash_after_commit(), pytest.raises(InjectedCrash):
            attempt("first")
        merge_events(lake, (2, 6, "newer"), (3, 6, "newer"))
        attempt("second")
    assert read_state(lake) == {1: "second", 2: "newer", 3: "newer"}


@pytest.mark.parametrize(("key", "status"), [(2, "recognised"), (3, "made")])
def test_retry_with_the_same_delete_events_is_recognised(lake, key, status):
    create_state_table(lake)
    with lake.run("p") as run:

        def attempt(deleted_key):
            with run.step("s", writes=[T]) as ctx, crash_after_commit():
                events = make_events((1, 0, "a"), (deleted_key, 0, None))
                return tables.upsert(ctx, T, events, "id", delete_when="op = 'D'")

        with pytest.raises(InjectedCrash):
            attempt(2)
        append(lake, {"id": [2, 3], "lsn": [0, 0], "v": ["new", "new"]})
        assert attempt(key).status == status
    assert sorted(read_state(lake)) == ([1, 2, 3] if status == "recognised" else [1, 2])


def test_spilled_stream_is_merged_again_after_a_schema_change(lake, monkeypatch):
    monkeypatch.setattr(change_batch, "MAX_BATCH_BYTES", 1000)
    create_state_table(lake)
    merge_events(lake, *((key, 0, "old") for key in range(100)))
    events = [(lsn % 200, lsn, f"v{lsn}" if lsn % 2 else None) for lsn in range(1, 601)]

    def add_column():
        append(lake, {"id": [101], "lsn": [0], "extra": [7]}, schema_update_mode="update")

    with run_at_failpoint(Point.FENCED, add_column):
        upsert(lake, make_events(*events).to_reader(50), "id", **CDC_OPTIONS)
    assert read_state(lake) == {key: f"v{key + 400}" for key in range(1, 200, 2)}
    assert [row["id"] for row in read_rows(lake, T) if row["extra"] == 7] == [101]


def test_duplicate_keys_are_found_across_a_spilled_stream(lake, monkeypatch):
    monkeypatch.setattr(change_batch, "MAX_BATCH_BYTES", 100)
    with pytest.raises(InvalidUpsert, match="id=3"):
        upsert(lake, pa.table({"id": [*range(100), 3]}).to_reader(10), "id")
