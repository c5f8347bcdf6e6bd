"""Spark judges the row lineage and deletion vectors that Orca writes."""

import pytest

from orca_core import tables
from orca_core.errors import UnsupportedTable
from orca_core.testing import Point
from tests.conformance.engine import (
    COPY_ON_WRITE,
    MERGE_ON_READ,
    append_rows,
    build_properties,
    build_rows,
    parametrize_catalogs,
    run_write,
    undo_last_commit,
    upsert_rows,
)
from tests.support.rows import get_snapshots
from tests.support.steps import TABLE, run_at_failpoint, run_attempt


def read_lineage(engine):
    """Maps each row's `id` to its `_row_id` and `_last_updated_sequence_number`."""
    rows = engine.run_sql(f"SELECT id, _row_id, _last_updated_sequence_number FROM {TABLE}")
    row_ids = {row_id for _, row_id, _ in rows}
    assert len(row_ids - {None}) == len(rows)
    assert max(row_ids) < engine.load_table().operations().current().nextRowId()
    return {key: (row_id, sequence_number) for key, row_id, sequence_number in rows}


def build_range(start, stop):
    return [("a", key, 0) for key in range(start, stop)]


@pytest.mark.parametrize(
    ("catalog_type", "mode"), [("sql", MERGE_ON_READ), ("rest", COPY_ON_WRITE)]
)
def test_a_row_keeps_its_lineage_whichever_engine_moves_it(lake, engine, mode):
    """It omits `rewrite_manifests`, which renumbers rows in 1.11.0 (apache/iceberg#16699)."""
    append_rows(lake, *build_range(0, 4), table_properties=build_properties(3, mode))
    engine.insert_rows(*build_range(4, 8))
    expected = {key: (key, 1 + key // 4) for key in range(8)}
    assert read_lineage(engine) == expected

    run_write(lake, tables.delete, where="id in (0, 4)")
    del expected[0], expected[4]
    assert read_lineage(engine) == expected

    # Spark stores the ids of updated rows in its files, and inherits their sequence numbers.
    engine.merge_rows(("a", 1, 1), ("a", 5, 1))
    expected |= {1: (1, 4), 5: (5, 4)}
    assert read_lineage(engine) == expected

    upsert_rows(lake, ("a", 2, 2), ("a", 8, 2))
    lineage = read_lineage(engine)
    assert (lineage[2][1], lineage[8][1]) == (5, 5)
    expected |= {2: lineage[2], 8: lineage[8]}
    assert lineage == expected

    lake.maintain(TABLE)
    assert get_snapshots(lake, TABLE)[-1].summary["total-data-files"] == "1"
    assert read_lineage(engine) == expected

    run_write(lake, tables.replace, build_rows(("a", 9, 9)))
    undo_last_commit(lake)
    assert read_lineage(engine) == expected
    engine.rewrite_data_files()
    assert read_lineage(engine) == expected


@parametrize_catalogs
def test_row_ids_are_unique_after_a_conflict_a_transaction_and_a_rollback(lake, engine):
    properties = build_properties(3, COPY_ON_WRITE)
    first_id = append_rows(lake, ("a", 0, 0), table_properties=properties).snapshot_id
    with run_at_failpoint(Point.FENCED, lambda: engine.insert_rows(*build_range(1, 3))):
        append_rows(lake, *build_range(3, 5))
    with run_attempt(lake, "transaction", keys=()) as ctx, tables.transaction(ctx):
        tables.append(ctx, TABLE, build_rows(*build_range(5, 8)))
        tables.delete(ctx, TABLE, where="id in (3, 5)")
    lineage = read_lineage(engine)
    assert lineage.keys() == {0, 1, 2, 4, 6, 7}

    engine.roll_back(first_id)
    append_rows(lake, ("a", 8, 0))
    assert read_lineage(engine)[8][0] > max(row_id for row_id, _ in lineage.values())


@parametrize_catalogs
def test_after_an_upgrade_a_data_file_has_one_vector_with_both_engines_deletes(lake, engine):
    append_rows(lake, *build_range(0, 6), table_properties=build_properties(2, MERGE_ON_READ))
    engine.delete_rows("id = 0")
    engine.run_sql(f"ALTER TABLE {TABLE} SET TBLPROPERTIES ('format-version' = '3')")
    run_write(lake, tables.delete, where="id = 1")
    lineage = read_lineage(engine)
    engine.delete_rows("id = 2")
    run_write(lake, tables.delete, where="id = 3")

    engine.assert_rows(build_range(4, 6))
    assert read_lineage(engine) == {key: lineage[key] for key in (4, 5)}
    delete_files = engine.run_sql(f"SELECT file_format, record_count FROM {TABLE}.delete_files")
    assert delete_files == [("PUFFIN", 4)]


def test_orca_reads_the_other_columns_of_sparks_variant_table(lake, engine):
    engine.run_sql("CREATE NAMESPACE lake")
    engine.run_sql(
        f"CREATE TABLE {TABLE} USING iceberg TBLPROPERTIES ('format-version' = '3') "
        "AS SELECT 1 AS id, parse_json('[1]') AS document"
    )
    assert lake.read(TABLE, columns=["id"]).to_pylist() == [{"id": 1}]
    with pytest.raises(UnsupportedTable, match="document"):
        lake.read(TABLE)


def test_javas_expiry_keeps_a_puffin_file_of_which_orca_replaced_one_vector(lake, engine):
    engine.create_table(3)
    append_rows(lake, *[("ab"[index % 2], index, 0) for index in range(6)])
    engine.delete_rows("id < 2")
    run_write(lake, tables.delete, where="id = 2")
    append_rows(lake, ("c", 6, 0))
    engine.expire_by_api()
    engine.assert_rows([("b", 3, 0), ("a", 4, 0), ("b", 5, 0), ("c", 6, 0)])
