import datetime as dt
import itertools
import math
from collections import Counter
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
from pyiceberg.schema import Schema
from pyiceberg.types import NestedField

from orca_core import errors, tables
from orca_core.iceberg.file_io import get_local_path
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.scan import Scan
from tests.core.tables.steps import create
from tests.support.rows import find_orphan_files, read_column
from tests.support.steps import SOURCE, TABLE, make_keyed_rows, make_rows, run_attempt


@pytest.fixture
def connection():
    with duckdb.connect() as opened:
        yield opened


@pytest.fixture
def ctx(lake):
    with run_attempt(lake, "run") as attempt_ctx:
        yield attempt_ctx


def test_filter_skips_files(ctx, connection, lake):
    days = [dt.date(2024, 1, 1), dt.date(2024, 1, 2)]
    rows = make_keyed_rows(a=1, b=2).append_column("day", [days])
    tables.append(ctx, SOURCE, rows, partition_spec=["k"])
    relation = tables.scan(ctx, SOURCE).to_duckdb(connection)
    for task in lake.catalog.load_table(SOURCE).scan(row_filter="k = 'b'").plan_files():
        Path(get_local_path(task.file.file_path)).unlink()
    for where in ("k = 'a'", "v < 2 AND length(k) = 1", "day <= '2024-01-01'"):
        assert relation.filter(where).select("v").fetchall() == [(1,)], where
    with pytest.raises(duckdb.Error, match=r"\.parquet"):
        relation.fetchall()


@pytest.mark.parametrize("partition_spec", [[], ["v"], ["bucket(2, k)"]], ids=str)
def test_filters_select_the_same_rows_as_on_a_duckdb_table(ctx, connection, partition_spec):
    rows = pa.table(
        {
            "v": [1, 2, 3, None],
            "k": ["a", "A", "é" * 20, None],
            "b": [None, True, False, True],
            "c": pa.array([0, None, 1, 2], pa.time64("us")),
            "f": [1.0, math.nan, -0.0, None],
            "s": [{"f": math.nan}, {"f": 0.0}, {"f": None}, None],
            "t": pa.array([-1, 0, 1, None], pa.timestamp("us", "UTC")),
        }
    )
    tables.append(ctx, SOURCE, rows, partition_spec=partition_spec)
    connection.from_arrow(rows).create("native")
    relation = tables.scan(ctx, SOURCE).to_duckdb(connection)
    operands = [
        ("v", "2"),
        ("k", "'a'"),
        ("k", repr("é" * 20)),
        ("b", "true"),
        ("c", "'00:00:00.000001'"),
        ("f", "0"),
        ("f", "'nan'"),
        ("s.f", "0"),
        ("t", "'1970-01-01 02:00:00+02'"),
        ("t", "'infinity'"),
    ]
    operators = ["=", "!=", "<", ">=", "IS DISTINCT FROM"]
    filters = ["b IS NULL", "c IS NOT NULL", "v IN (1, 3)", "v = 1 OR v IS NULL", "k LIKE 'é%'"]
    filters += [f"{c} {op} {value}" for (c, value), op in itertools.product(operands, operators)]
    for where in filters:
        expected = connection.table("native").filter(where).select("v").fetchall()
        assert Counter(relation.filter(where).select("v").fetchall()) == Counter(expected), where


def test_query_reads_only_its_columns_and_can_join_a_relation_to_itself(ctx, monkeypatch):
    tables.append(ctx, SOURCE, make_rows(1, 2))
    source = tables.scan(ctx, SOURCE).to_duckdb()  # noqa: F841
    read_columns, stream_file = set(), DataFileReader.stream_file

    def record_columns(reader, live_file):
        read_columns.update(reader.schema.names)
        return stream_file(reader, live_file)

    monkeypatch.setattr(DataFileReader, "stream_file", record_columns)
    assert duckdb.sql("SELECT sum(v) FROM source").fetchall() == [(3,)]
    assert read_columns == {"v"}
    assert duckdb.sql("SELECT sum(a.v * b.v) FROM source a, source b").fetchall() == [(9,)]


def test_nanoseconds_are_not_truncated(ctx, connection, lake):
    schema = Schema(NestedField(1, "v", "long"), NestedField(2, "t", "timestamptz_ns"))
    table = create(lake, schema, **{"format-version": "3"})
    instants = pa.array([1], pa.timestamp("ns", "UTC"))
    tables.append(ctx, table, pa.table({"v": [3], "t": instants}))
    relation = tables.scan(ctx, table).to_duckdb(connection)
    assert relation.sum("v").fetchall() == [(3,)]
    with pytest.raises(duckdb.Error, match='Column "t"'):
        relation.to_arrow_table()


@pytest.mark.parametrize("is_lossless", [False, True])
def test_partly_fetched_relation_is_written_whole(ctx, connection, lake, is_lossless):
    connection.execute(f"SET arrow_lossless_conversion = {is_lossless}")
    relation = connection.sql("SELECT range AS v, true AS flag, uuid() AS id FROM range(3)")
    relation.fetchone()
    tables.append(ctx, TABLE, relation)
    assert read_column(lake, TABLE) == [0, 1, 2]


def test_output_streams_and_fails_if_another_query_closes_it(ctx, connection, lake):
    tables.append(ctx, TABLE, pa.table({"v": [-1]}))
    stream = tables.to_arrow(connection.sql("SELECT range AS v FROM range(1_000_000_000_000)"))
    assert stream.read_next_batch()["v"][0].as_py() == 0
    connection.sql("SELECT 1").fetchall()
    with pytest.raises(errors.StorageError, match="connection"):
        tables.append(ctx, TABLE, stream)
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([-1], [])


@pytest.mark.parametrize(
    "select", ["'10:00:00+02'::TIMETZ AS v", "['101'::BIT] AS v", "1::BIGNUM AS v", "1 v, 2 v"]
)
def test_column_that_iceberg_cannot_store_is_rejected(ctx, connection, select):
    with pytest.raises(errors.SchemaMismatch, match='"v"'):
        tables.append(ctx, TABLE, connection.sql(f"SELECT {select}"))


def test_columns_that_differ_only_in_case_are_rejected(connection):
    with pytest.raises(errors.SchemaMismatch, match="'v', 'V'"):
        Scan(columns=["v", "V"]).to_duckdb(connection)
