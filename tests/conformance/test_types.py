"""Spark and Orca agree on the values, partitions and filters of every type and transform."""

import math
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orca_core import tables
from orca_core.iceberg.compat.avro import get_partition_values
from orca_core.iceberg.manifests import ManifestIndex
from orca_core.iceberg.table_config import TableConfig
from tests.conformance.engine import run_write
from tests.support.steps import OTHER, TABLE


class Column(NamedTuple):
    arrow_type: pa.DataType
    spark_type: str
    values: list
    """Four values in ascending order."""


def parse_decimals(*texts):
    return list(map(Decimal, texts))


TIMESTAMPS = [
    datetime(1500, 2, 28, 1),
    datetime(1969, 12, 31, 23, 59, 59, 999_999),
    datetime(1970, 1, 1),
    datetime(2024, 2, 29, 23, 30),
]
COLUMNS = {
    "c_boolean": Column(pa.bool_(), "boolean", [False, False, True, True]),
    "c_int": Column(pa.int32(), "int", [-(2**31) + 4, -1, 0, 2**31 - 1]),
    "c_long": Column(pa.int64(), "bigint", [-(2**62), -1, 2**31, 2**63 - 1]),
    "c_float": Column(pa.float32(), "float", [-math.inf, -0.5, 1.25, math.inf]),
    "c_double": Column(pa.float64(), "double", [-1e300, 0.1, 0.1 + 2**-56, 1e300]),
    # The unscaled values -128 and -32768 fit their bytes exactly, with no extra sign byte.
    "c_decimal": Column(
        pa.decimal128(9, 2), "decimal(9,2)", parse_decimals("-327.68", "-1.28", "0.00", "1.28")
    ),
    "c_decimal_twin": Column(
        pa.decimal128(9, 2), "decimal(9,2)", parse_decimals("-1.29", "-0.01", "1.27", "2.55")
    ),
    "c_decimal_18": Column(
        pa.decimal128(18, 0), "decimal(18,0)", parse_decimals("-128", "0", "1", "9" * 18)
    ),
    "c_decimal_38": Column(
        pa.decimal128(38, 1),
        "decimal(38,1)",
        parse_decimals("-12.8", "0.1", "1.0", "9" * 36 + ".9"),
    ),
    "c_date": Column(pa.date32(), "date", [value.date() for value in TIMESTAMPS]),
    "c_timestamp": Column(pa.timestamp("us"), "timestamp_ntz", TIMESTAMPS),
    "c_timestamptz": Column(
        pa.timestamp("us", "UTC"), "timestamp", [value.replace(tzinfo=UTC) for value in TIMESTAMPS]
    ),
    # The last two are longer than a bound, and UTF-16 orders them the other way.
    "c_string": Column(pa.string(), "string", ["", "a/b %=", "\uffee" * 17, "\U0001f40b" * 17]),
    "c_binary": Column(pa.binary(), "binary", [b"", b"\x00", b"\x7f\x80\x81", b"\xff" * 17]),
    "c_fixed": Column(pa.binary(2), "binary", [b"\0\0", b"\x7f\xff", b"\x80\0", b"\xff\xff"]),
    "c_uuid": Column(pa.uuid(), "string", [UUID(digit * 32) for digit in "078f"]),
    "c_uuid_twin": Column(pa.uuid(), "string", [UUID(digit * 32) for digit in "1234"]),
}


def select_columns(*prefixes):
    return [name for name in COLUMNS if name.removeprefix("c_").startswith(prefixes)]


TRUNCATABLE = select_columns("int", "long", "decimal", "string", "binary")
TEMPORAL = select_columns("date", "timestamp")
COLUMNS_BY_TERM = {
    "": list(COLUMNS),
    "{}": list(COLUMNS),
    "bucket(1000, {})": TRUNCATABLE + TEMPORAL + select_columns("fixed", "uuid"),
    "truncate(2, {})": TRUNCATABLE,
    "year({})": TEMPORAL,
    "month({})": TEMPORAL,
    "day({})": TEMPORAL,
    "hour({})": select_columns("timestamp"),
}


def format_spark_literal(column, value):
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    return f"CAST('{value}' AS {column.spark_type})"


def format_orca_literal(_, value):
    if isinstance(value, bytes):
        return "'{}'::BLOB".format("".join(f"\\x{byte:02x}" for byte in value))
    return f"'{value}'"


def iter_filters(names, format_literal):
    """Yields a condition on all columns, which loses rows if any prunes wrongly, and its rows."""
    yield " AND ".join(f"{name} IS NULL" for name in names), [4]
    for symbol, index, row_ids in [("=", 1, [1]), ("<", 2, [0, 1]), (">=", 2, [2, 3])]:
        literals = {
            name: format_literal(COLUMNS[name], COLUMNS[name].values[index])
            for name in names
            # Iceberg 1.11.0 orders UUIDs as signed numbers, whoever wrote them.
            if symbol == "=" or name not in select_columns("uuid")
        }
        yield " AND ".join(f"{name} {symbol} {text}" for name, text in literals.items()), row_ids


def build_table(names):
    def build_array(column):
        values = [value.bytes if isinstance(value, UUID) else value for value in column.values]
        return pa.array([*values, None], column.arrow_type)

    return pa.table({"id": range(5), **{name: build_array(COLUMNS[name]) for name in names}})


@pytest.mark.parametrize("term", COLUMNS_BY_TERM, ids=lambda term: term or "unpartitioned")
def test_both_engines_store_the_same_partitions_and_filter_them_alike(lake, engine, term):
    names = COLUMNS_BY_TERM[term]
    rows = build_table(names)
    options = {"partition_spec": [term.format(name) for name in names if term]}
    # Without partitions, two files give the bounds something to exclude.
    for part in (rows.slice(0, 2), rows.slice(2)):
        run_write(lake, tables.append, part, **options)
    run_write(lake, tables.append, rows.slice(0, 0), table=OTHER, **options)
    engine.run_sql(f"INSERT INTO {OTHER} SELECT * FROM {TABLE}")
    assert lake.read(OTHER).sort_by("id").to_pylist() == rows.to_pylist()

    def list_partitions(dataset):
        table = lake.catalog.load_table(dataset)
        index = ManifestIndex(TableConfig.from_table(table), table.current_snapshot())
        entries = index.read_live_entries(index.manifests)
        return {get_partition_values(entry.data_file) for entry in entries}

    assert list_partitions(TABLE) == list_partitions(OTHER)

    for where, row_ids in iter_filters(names, format_spark_literal):
        matches = engine.run_sql(f"SELECT id FROM {TABLE} WHERE {where}")
        assert [row_id for (row_id,) in matches] == row_ids, where
    for where, row_ids in iter_filters(names, format_orca_literal):
        assert sorted(lake.read(OTHER, where=where)["id"].to_pylist()) == row_ids, where


@pytest.mark.parametrize("term", ["at", "bucket(1000, at)"])
def test_java_filters_a_time_column_which_spark_cannot_read(lake, engine, term):
    rows = pa.table({"at": [time(0), time(23, 59, 59, 999_999), None]})
    run_write(lake, tables.append, rows, partition_spec=[term])
    where = engine.java.expressions.Expressions.equal("at", "23:59:59.999999")
    records = engine.java.data.IcebergGenerics.read(engine.load_table()).where(where).build()
    assert [record.getField("at").toString() for record in records.iterator()] == [
        "23:59:59.999999"
    ]


def test_spark_finds_a_uuid_in_a_file_that_has_both_signs(lake, engine, tmp_path):
    rows = build_table(["c_uuid", "c_int"])
    run_write(lake, tables.append, rows)
    for copy in (True, False):
        pq.write_table(rows, path := tmp_path / f"{copy}.parquet")
        run_write(lake, tables.append_files, [path], copy=copy)
    value = COLUMNS["c_uuid"].values[1]
    assert engine.run_sql(f"SELECT id FROM {TABLE} WHERE c_uuid = '{value}'") == [(1,)] * 3
    tasks = lake.catalog.load_table(TABLE).scan().plan_files()
    assert [set(task.file.lower_bounds) for task in tasks] == [{1, 3}] * 3


def test_nested_values_survive_a_copy_by_spark(lake, engine):
    point = pa.struct({"x": pa.float64(), "days": pa.list_(pa.date32())})
    schema = pa.schema({"id": pa.int64(), "a b": point, "map": pa.map_(pa.string(), point)})
    value = {"x": 0.5, "days": [date(2024, 1, 1), None]}
    expected = [
        {"id": 0, "a b": value, "map": [("k", value), ("null", None)]},
        {"id": 1, "a b": {"x": None, "days": []}, "map": []},
        {"id": 2, "a b": None, "map": None},
    ]
    run_write(lake, tables.append, pa.Table.from_pylist(expected, schema))
    engine.run_sql(f"CREATE TABLE {OTHER} USING iceberg AS SELECT * FROM {TABLE}")
    assert lake.read(OTHER).sort_by("id").to_pylist() == expected
    assert engine.run_sql(f"SELECT id FROM {TABLE} WHERE `a b`.x IS NULL") == [(1,), (2,)]


def test_sparks_delete_keeps_a_nan_that_is_outside_the_files_bounds(lake, engine):
    run_write(lake, tables.append, pa.table({"id": [0, 1, 2], "x": [1.0, 2.0, math.nan]}))
    engine.delete_rows("x < 10")
    assert lake.read(TABLE)["id"].to_pylist() == [2]
    assert engine.run_sql(f"SELECT id FROM {TABLE} WHERE isnan(x)") == [(2,)]
