"""After Spark's writes and maintenance, Orca reads the same rows and keeps its guarantees."""

from pathlib import Path

import pyarrow as pa
import pytest

from orca_core import lineage, tables
from orca_core.errors import CannotReadChanges, CannotTell, ConcurrentWrite
from orca_core.iceberg.file_io import get_local_path
from orca_core.testing import Point
from tests.conformance.engine import (
    COPY_ON_WRITE,
    MERGE_ON_READ,
    append_rows,
    build_rows,
    run_write,
    sort_rows,
    to_tuples,
    upsert_rows,
    use_rest_catalog,
)
from tests.support.steps import (
    OTHER,
    SOURCE,
    TABLE,
    crash_at_failpoint,
    run_at_failpoint,
    run_attempt,
)

MAINTENANCE = [
    "rewrite_data_files",
    "rewrite_manifests",
    "remove_orphan_files",
    "expire_by_api",
    "expire_by_procedure",
]
parametrize_maintenance = pytest.mark.parametrize(
    ("catalog_type", "method"),
    [(("sql", "rest")[index % 2], method) for index, method in enumerate(MAINTENANCE)],
)


def consume_changes(lake, source=TABLE):
    """Returns the changes since the previous call, with their type as the first value."""
    with lake.run("consumer") as run, run.step("log", reads=[source], writes=[OTHER]) as ctx:
        changes = tables.read_changes(ctx, source)
        tables.append(ctx, OTHER, changes.drop_columns("_change_type"))
    return to_tuples(changes.select(["_change_type", "k", "id", "v"]))


def derive_partition(lake, key):
    with lake.run("derive") as run, run.step("copy", key, reads=[SOURCE], writes=[TABLE]) as ctx:
        rows = tables.read(ctx, SOURCE, partition_by="k")
        return tables.replace(ctx, TABLE, rows, partition_by="k").snapshot_id


def get_stale_partitions(lake):
    return [(item.partition, item.cause) for item in lineage.stale(lake)]


def get_checkpoint(lake):
    return run_write(lake, tables.get_checkpoint)


@pytest.mark.parametrize(
    ("catalog_type", "version", "mode"),
    [
        ("sql", 1, COPY_ON_WRITE),
        ("rest", 2, MERGE_ON_READ),
        ("sql", 3, MERGE_ON_READ),
    ],
)
def test_orca_reads_the_rows_and_changes_of_each_spark_operation(lake, engine, version, mode):
    engine.create_table(version, mode)
    previous_rows = set()

    def assert_rows_and_changes(*rows):
        nonlocal previous_rows
        engine.assert_rows(rows)
        changes = [("DELETE", *row) for row in previous_rows - set(rows)]
        changes += [("INSERT", *row) for row in set(rows) - previous_rows]
        assert consume_changes(lake) == sort_rows(changes)
        previous_rows = set(rows)

    a1, a2, a3, b4, b5, b6 = [("ab"[index > 3], index, 0) for index in range(1, 7)]
    engine.insert_rows(a1, a2, a3)
    append_rows(lake, b4, b5, b6)
    assert_rows_and_changes(a1, a2, a3, b4, b5, b6)

    # Each engine removes rows from a file that already has the other's deletes.
    run_write(lake, tables.delete, where="id = 1")
    b4, c7 = ("b", 4, 1), ("c", 7, 1)
    engine.merge_rows(b4, c7)
    assert_rows_and_changes(a2, a3, b4, b5, b6, c7)
    engine.delete_rows("id = 2 OR k = 'c'")
    b5 = ("b", 5, 2)
    upsert_rows(lake, b5)
    assert_rows_and_changes(a3, b4, b5, b6)

    snapshot_id = engine.get_snapshot_id()
    engine.run_sql(f"INSERT OVERWRITE {TABLE} PARTITION (k = 'b') VALUES (8, 3)")
    assert_rows_and_changes(a3, ("b", 8, 3))
    engine.roll_back(snapshot_id)
    assert_rows_and_changes(a3, b4, b5, b6)

    methods = ["rewrite_position_deletes"] if mode == MERGE_ON_READ else []
    for method in [*methods, *MAINTENANCE[:-1]]:
        getattr(engine, method)()
        assert_rows_and_changes(a3, b4, b5, b6)


@parametrize_maintenance
def test_a_retry_and_a_checkpoint_survive_sparks_maintenance(lake, engine, method):
    append_rows(lake, ("a", 1, 0), checkpoint=1)
    with crash_at_failpoint(Point.COMMITTED):
        append_rows(lake, ("a", 2, 0), run="retried run")
    engine.insert_rows(("a", 3, 0))
    getattr(engine, method)()
    assert append_rows(lake, ("a", 2, 0), run="retried run").status == "recognised"
    assert get_checkpoint(lake) == 1
    engine.assert_rows([("a", 1, 0), ("a", 2, 0), ("a", 3, 0)])


@pytest.mark.parametrize(("catalog_type", "expire"), [("sql", False), ("rest", True)])
def test_a_retry_and_a_checkpoint_follow_sparks_rollback(lake, engine, expire):
    snapshot_id = append_rows(lake, ("a", 1, 0), checkpoint=1).snapshot_id
    with crash_at_failpoint(Point.RECORDED):
        append_rows(lake, ("a", 2, 0), checkpoint=2, run="retried run")
    engine.roll_back(snapshot_id)
    engine.insert_rows(("a", 3, 0))
    if expire:
        engine.expire_by_api()
    assert get_checkpoint(lake) == 1
    assert append_rows(lake, ("a", 2, 0), checkpoint=2, run="retried run").status == "made"
    engine.assert_rows([("a", 1, 0), ("a", 2, 0), ("a", 3, 0)])


def test_a_retry_is_refused_once_spark_has_removed_all_evidence(lake, engine):
    append_rows(lake, ("a", 1, 0))
    with crash_at_failpoint(Point.COMMITTED):
        append_rows(lake, ("a", 2, 0), run="retried run")
    engine.rewrite_data_files()
    engine.expire_by_api()
    with pytest.raises(CannotTell, match=TABLE):
        append_rows(lake, ("a", 2, 0), run="retried run")
    engine.assert_rows([("a", 1, 0), ("a", 2, 0)])


@use_rest_catalog
def test_an_upsert_is_planned_again_after_spark_commits_first(lake, engine):
    def rewrite_rows():
        engine.merge_rows(("a", 2, 1), ("a", 3, 1))
        engine.rewrite_data_files()

    append_rows(lake, ("a", 1, 0), ("a", 2, 0))
    with run_at_failpoint(Point.FENCED, rewrite_rows):
        upsert_rows(lake, ("a", 1, 2), ("a", 3, 2))
    engine.assert_rows([("a", 1, 2), ("a", 2, 1), ("a", 3, 2)])


def test_a_read_modify_write_conflicts_with_sparks_delete_but_not_its_compaction(lake, engine):
    def copy_rows(run, action):
        with run_attempt(lake, run, keys=()) as ctx:
            rows = tables.read(ctx, TABLE)
            action()
            tables.replace(ctx, TABLE, pa.concat_tables([rows, build_rows(("a", 3, 0))]))

    append_rows(lake, ("a", 1, 0), ("a", 2, 0))
    with pytest.raises(ConcurrentWrite):
        copy_rows("first run", lambda: engine.delete_rows("id = 1"))
    copy_rows("second run", engine.rewrite_data_files)
    engine.assert_rows([("a", 2, 0), ("a", 3, 0)])


def test_an_incremental_read_is_refused_once_spark_has_expired_its_offset(lake, engine):
    append_rows(lake, ("a", 1, 0))
    consume_changes(lake)
    engine.insert_rows(("a", 2, 0))
    engine.insert_rows(("a", 3, 0))
    engine.expire_by_api()
    with pytest.raises(CannotReadChanges, match=TABLE):
        consume_changes(lake)


@pytest.mark.parametrize(
    ("catalog_type", "version", "mode"),
    [("sql", 2, COPY_ON_WRITE), ("rest", 3, MERGE_ON_READ)],
)
def test_only_the_partitions_that_spark_changed_are_stale(lake, engine, version, mode):
    engine.create_table(version, mode, SOURCE)
    engine.insert_rows(("a", 1, 0), ("a", 2, 0), ("b", 3, 0), ("b", 4, 0), table=SOURCE)
    first_id = engine.get_snapshot_id(SOURCE)
    derived_id = derive_partition(lake, "a")
    derive_partition(lake, "b")
    engine.rewrite_data_files(SOURCE)
    engine.rewrite_manifests(SOURCE)
    assert get_stale_partitions(lake) == []

    engine.delete_rows("id = 1", SOURCE)
    assert get_stale_partitions(lake) == [("a", "foreign")]
    derive_partition(lake, "a")
    engine.merge_rows(("b", 3, 1), table=SOURCE)
    assert get_stale_partitions(lake) == [("b", "foreign")]
    derive_partition(lake, "b")
    assert get_stale_partitions(lake) == []

    engine.roll_back(first_id, SOURCE)
    assert get_stale_partitions(lake) == [("a", "rolled back"), ("b", "rolled back")]

    engine.expire_by_api(TABLE)
    (commit,) = lineage.back(lake.state, lineage.SnapshotRef(TABLE, derived_id))
    assert commit.inputs == [lineage.SnapshotRef(SOURCE, first_id)]


@pytest.mark.parametrize(
    ("mode", "condition"),
    [(MERGE_ON_READ, "id = 1"), (COPY_ON_WRITE, "id = 1"), (MERGE_ON_READ, "k = 'a'")],
)
def test_a_partition_stays_stale_after_spark_expires_its_own_delete(lake, engine, mode, condition):
    engine.create_table(2, mode, SOURCE)
    append_rows(lake, ("a", 1, 0), ("a", 2, 0), ("b", 3, 0), table=SOURCE)
    derive_partition(lake, "a")
    engine.delete_rows(condition, SOURCE)
    append_rows(lake, ("c", 4, 0), table=SOURCE, keys=("c",), partition_by="k")
    engine.expire_by_api(SOURCE)
    assert get_stale_partitions(lake) == [("a", "foreign")]


def apply_events(lake, *events):
    """An event's sequence value is `v`, and the key "deleted" makes it a delete."""
    return upsert_rows(lake, *events, sequence_by="v", delete_when="k = 'deleted'")


def test_sparks_orphan_removal_keeps_tombstones(lake, engine):
    apply_events(lake, ("a", 1, 1), ("a", 2, 1))
    apply_events(lake, ("deleted", 1, 5))
    orphan = Path(get_local_path(lake.catalog.load_table(TABLE).location()), "data/orphan.parquet")
    orphan.touch()
    (removed,) = engine.remove_orphan_files()
    assert removed.endswith(orphan.name)
    apply_events(lake, ("late", 1, 4))
    engine.assert_rows([("a", 2, 1)])


def test_a_late_event_is_refused_once_prefix_listing_has_deleted_its_tombstone(lake, engine):
    """Java compares `file:/` with `file:///`, and so finds no hidden path on a local disk."""
    apply_events(lake, ("a", 1, 1), ("a", 2, 1))
    apply_events(lake, ("deleted", 1, 5))
    (path,) = lake.home.rglob("tombstones-*.parquet")
    (removed,) = engine.remove_orphan_files(prefix_listing=True)
    assert removed.endswith(path.name)
    with pytest.raises(CannotTell, match=path.name):
        apply_events(lake, ("late", 1, 4))
    assert to_tuples(lake.read(TABLE)) == [("a", 2, 1)]

    run_write(lake, tables.replace, build_rows(("a", 2, 1)))
    apply_events(lake, ("a", 1, 6))
    assert to_tuples(lake.read(TABLE)) == [("a", 1, 6), ("a", 2, 1)]
