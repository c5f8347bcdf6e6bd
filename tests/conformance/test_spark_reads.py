"""After each of Orca's operations, Spark reads the rows that Orca reads."""

from collections import Counter
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orca_core import tables
from orca_core.errors import SchemaMismatch
from orca_core.iceberg.schema_replacement import ALLOW_DROP_PROPERTY
from orca_core.testing import Point
from tests.conformance.engine import (
    COPY_ON_WRITE,
    MERGE_ON_READ,
    append_rows,
    build_properties,
    build_rows,
    parametrize_catalogs,
    run_write,
    sort_rows,
    undo_last_commit,
    upsert_rows,
    use_rest_catalog,
)
from tests.support.rows import get_snapshots
from tests.support.steps import OTHER, TABLE, crash_at_failpoint, run_attempt

NO_RETENTION = dict.fromkeys(["keep", "hold_failed", "orphan_age"], timedelta(0))


def run_operations(lake, properties):
    """Runs each kind of operation that makes a snapshot, and yields the rows after it."""
    a1, a2, b3, b4 = ("a", 1, 0), ("a", 2, 0), ("b", 3, 0), ("b", 4, 0)
    append_rows(lake, a1, a2, b3, partition_spec=["k"], table_properties=properties)
    yield [a1, a2, b3]

    run_write(lake, tables.replace, build_rows(b3, b4), keys=("b",), partition_by="k")
    yield [a1, a2, b3, b4]

    c5, c6, c7 = ("c", 5, 0), ("c", 6, 0), ("c", 7, 0)
    a0, a1, a2 = ("a", 0, 1), ("a", 1, 1), ("a", 2, 1)
    run_write(lake, tables.replace, build_rows(a0, a1, a2, c5), dynamic=True)
    yield [a0, a1, a2, b3, b4, c5]

    a1 = ("a", 1, 2)
    upsert_rows(lake, a1, c6)
    yield [a0, a1, a2, b3, b4, c5, c6]

    run_write(lake, tables.delete, where="id in (2, 5)")
    yield [a0, a1, b3, b4, c6]

    upsert_rows(lake, ("a", 0, 3), ("b", 3, 3))
    yield [("a", 0, 3), a1, ("b", 3, 3), b4, c6]

    undo_last_commit(lake)
    yield [a0, a1, b3, b4, c6]

    with crash_at_failpoint(Point.COMMITTED):
        append_rows(lake, ("c", 7, -1), run="retried run")
    yield [a0, a1, b3, b4, c6, ("c", 7, -1)]

    append_rows(lake, c7, run="retried run")
    yield [a0, a1, b3, b4, c6, c7]

    b8 = ("b", 8, 4)
    with run_attempt(lake, "transaction", keys=()) as ctx, tables.transaction(ctx):
        tables.append(ctx, TABLE, build_rows(("b", 8, 0), ("b", 9, 0)))
        tables.upsert(ctx, TABLE, build_rows(b8), "id")
        tables.delete(ctx, TABLE, where="id in (4, 9)")
        tables.append(ctx, OTHER, build_rows(b4), table_properties=properties)
    yield [a0, a1, b3, b8, c6, c7]

    lake.set_checkpoint(TABLE, 42)
    yield [a0, a1, b3, b8, c6, c7]

    lake.maintain(TABLE)
    assert get_snapshots(lake, TABLE)[-1].summary.operation.value == "replace"
    yield [a0, a1, b3, b8, c6, c7]


@pytest.mark.parametrize(
    ("catalog_type", "version", "mode"),
    [
        ("sql", 1, COPY_ON_WRITE),
        ("sql", 2, MERGE_ON_READ),
        ("rest", 2, COPY_ON_WRITE),
        ("rest", 3, MERGE_ON_READ),
    ],
)
def test_spark_reads_the_result_of_every_operation(lake, engine, version, mode):
    rows_by_snapshot = {}
    for expected in run_operations(lake, build_properties(version, mode)):
        engine.assert_rows(expected)
        rows_by_snapshot[engine.get_snapshot_id()] = sort_rows(expected)
    engine.assert_rows([("b", 4, 0)], OTHER)
    assert lake.catalog.load_table(TABLE).format_version == version

    # Each snapshot is found by its id, and by its time.
    times = {s.snapshot_id: s.timestamp_ms for s in get_snapshots(lake, TABLE)}
    assert times.keys() == rows_by_snapshot.keys()
    table = engine.load_table()
    for snapshot_id, rows in rows_by_snapshot.items():
        assert engine.read_rows(versionAsOf=snapshot_id) == rows
        found_id = engine.java.util.SnapshotUtil.snapshotIdAsOfTime(table, times[snapshot_id])
        assert found_id == snapshot_id

    # Iceberg 1.11 has no changelog scan over delete files.
    if mode == COPY_ON_WRITE:
        changes = engine.read_rows(f"{TABLE}.changes")
        replayed_rows = Counter()
        for snapshot_id, rows in rows_by_snapshot.items():
            for *row, change_type, _, commit_id in changes:
                if commit_id == snapshot_id:
                    replayed_rows[tuple(row)] += 1 if change_type == "INSERT" else -1
            assert replayed_rows == Counter(rows)

    assert lake.maintain(TABLE, **NO_RETENTION).snapshots_kept == 1
    engine.assert_rows(expected)
    assert engine.remove_orphan_files() == []


@pytest.mark.parametrize("mode", [MERGE_ON_READ, COPY_ON_WRITE])
def test_javas_expiry_keeps_the_files_that_undo_restored(lake, engine, mode):
    rows = [("a", 1, 0), ("a", 2, 0), ("a", 3, 0)]
    append_rows(lake, *rows, table_properties=build_properties(2, mode))
    run_write(lake, tables.delete, where="id = 3")
    run_write(lake, tables.replace, build_rows(("a", 9, 9)))
    undo_last_commit(lake)
    append_rows(lake, ("a", 4, 0))
    engine.expire_by_api()
    assert len(get_snapshots(lake, TABLE)) == 1
    engine.assert_rows([*rows[:2], ("a", 4, 0)])


@parametrize_catalogs
def test_an_incremental_scan_continues_from_a_snapshot_that_orca_expired(lake, engine):
    properties = {"history.expire.min-snapshots-to-keep": "3"}
    # Ten appends merge their manifests, which must not make earlier files look new.
    snapshot_ids = [
        append_rows(lake, ("a", index, 0), table_properties=properties).snapshot_id
        for index in range(10)
    ]
    rows = [("a", index, 0) for index in range(10)]
    assert engine.read_rows(**{"start-snapshot-id": snapshot_ids[0]}) == rows[1:]

    assert lake.maintain(TABLE, compact=False, **NO_RETENTION).snapshots_expired == 7
    assert engine.read_rows(**{"start-snapshot-id": snapshot_ids[6]}) == rows[7:]


@pytest.mark.parametrize("catalog_type", ["sql"])
def test_spark_follows_schema_and_layout_changes(lake, engine):
    def write_columns(function, columns, **options):
        return run_write(lake, function, pa.table(columns), **options).snapshot_id

    first_columns = {"id": pa.array([1], pa.int32()), "point": [{"x": 1}]}
    first_id = write_columns(tables.append, first_columns, partition_spec=["bucket(2, id)"])
    write_columns(
        tables.append,
        {"id": [2**40], "point": [{"x": 2, "y": 3}], "tag": ["new"]},
        schema_update_mode="update",
        partition_spec=["truncate(1, tag)"],
        partition_spec_update_mode="update",
        sort_order=["id desc"],
    )
    assert engine.read_rows() == [(1, (1, None), None), (2**40, (2, 3), "new")]
    assert engine.run_sql(f"SELECT id FROM {TABLE} WHERE id = 1 OR point.y = 4") == [(1,)]
    assert engine.run_sql(f"SELECT id FROM {TABLE} WHERE tag LIKE 'n%'") == [(2**40,)]
    assert str(engine.load_table().sortOrder().fields()[0].direction()) == "DESC"

    write_columns(
        tables.replace,
        {"id": ["text"], "tag": ["last"]},
        schema_update_mode="overwrite",
        partition_spec=[],
        partition_spec_update_mode="update",
        sort_order=[],
    )
    engine.assert_rows([("text", "last")])
    assert engine.read_rows(versionAsOf=first_id) == [(1, (1,))]
    engine.insert_rows(("more", "last"))
    engine.expire_by_procedure()
    engine.assert_rows([("more", "last"), ("text", "last")])


@use_rest_catalog
def test_a_rest_table_keeps_the_columns_of_its_sort_orders_unless_a_property_allows(lake, engine):
    append_rows(lake, ("a", 1, 0), sort_order=["v"])
    append_rows(lake, ("a", 2, 0), sort_order=[])
    rows, options = pa.table({"k": ["b"], "id": [3]}), {"schema_update_mode": "overwrite"}
    with pytest.raises(SchemaMismatch, match=rf"'v'.*{ALLOW_DROP_PROPERTY}"):
        run_write(lake, tables.replace, rows, **options)
    engine.insert_rows(("a", 3, 0))

    run_write(lake, tables.replace, rows, table_properties={ALLOW_DROP_PROPERTY: True}, **options)
    engine.assert_rows([("b", 3)])


@pytest.mark.parametrize("copy", [True, False])
def test_spark_reads_parquet_files_that_have_no_field_ids(lake, engine, tmp_path, copy):
    append_rows(lake, ("a", 1, 0))
    pq.write_table(build_rows(("b", 2, 5)).select(["v", "id", "k"]), tmp_path / "export.parquet")
    run_write(lake, tables.append_files, [str(tmp_path / "export.parquet")], copy=copy)
    engine.assert_rows([("a", 1, 0), ("b", 2, 5)])
