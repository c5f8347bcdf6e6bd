"""Orca's tables as other implementations of Iceberg read them."""

from datetime import date, datetime, time
from decimal import Decimal
from uuid import UUID

import polars as pl
import pyarrow as pa
import pytest
from datafusion import SessionContext
from pyiceberg.expressions import EqualTo, GreaterThanOrEqual, IsNull, LessThanOrEqual
from pyiceberg.table import StaticTable
from pyiceberg.transforms import parse_transform

from tests.core.tables.engines import assert_metadata_is_true
from tests.core.tables.steps import append, create, load_table, read, replace, upsert

TIMES = [datetime(1969, 12, 31, 23, 59, 59, 999999), datetime(1970, 1, 1), datetime(2024, 2, 29, 9)]
CALENDAR = ["year", "month", "day"]
COLUMNS = {
    "boolean": (pa.array([False, True]), []),
    "int": (pa.array([-11, 0, 7], pa.int32()), ["bucket[4]", "truncate[10]"]),
    "long": (pa.array([-(2**62), -1, 2**63 - 1]), ["bucket[4]", "truncate[10]"]),
    "float": (pa.array([-1.5, 0.25, 3e9], pa.float32()), []),
    "double": (pa.array([-0.125, 0.5, 2.0]), []),
    "decimal": (
        pa.array(map(Decimal, ["-10.65", "0.00", "128.00"])),
        ["bucket[4]", "truncate[50]"],
    ),
    "wide": (pa.array(map(Decimal, ["-1" + "0" * 25, "255"])), ["bucket[4]"]),
    "string": (pa.array(["", "é" * 20 + "a", "é" * 20 + "b", "🐋"]), ["bucket[4]", "truncate[2]"]),
    "binary": (pa.array([b"\0", b"a" * 20, b"\xff" * 20]), ["bucket[4]", "truncate[2]"]),
    "fixed": (pa.array([b"ab", b"\xff\0"], pa.binary(2)), ["bucket[4]"]),
    "date": (pa.array([timestamp.date() for timestamp in TIMES]), ["bucket[4]", *CALENDAR]),
    "time": (pa.array([time(0), time(23, 59, 59, 1)]), ["bucket[4]"]),
    "timestamp": (pa.array(TIMES), ["bucket[4]", "hour", *CALENDAR]),
    "timestamptz": (pa.array(TIMES, pa.timestamp("us", "UTC")), ["bucket[4]", "hour", "day"]),
}
SPECS = [
    (type_name, transform)
    for type_name, (_, more) in COLUMNS.items()
    for transform in ("identity", *more)
]


def through_rust(table, select="*"):
    session = SessionContext()
    # A REST table's FileIO has a property that isn't a string, which the binding rejects.
    session.register_table("t", StaticTable.from_metadata(table.metadata_location))
    return session.sql(f"SELECT {select} FROM t ORDER BY v").to_arrow_table()


def write_partitioned(lake, values, transform):
    values = pa.concat_arrays([values, pa.nulls(1, values.type)])
    rows = pa.table({"k": values, "v": range(len(values))})
    create(lake, rows.schema, ("k", parse_transform(transform)))
    append(lake, rows)
    assert_metadata_is_true(load_table(lake))
    return rows


@pytest.mark.parametrize(("type_name", "transform"), SPECS)
def test_no_filter_skips_a_row_under_any_transform(lake, type_name, transform):
    rows = write_partitioned(lake, COLUMNS[type_name][0], transform)
    table, count = load_table(lake), rows.num_rows - 1
    assert through_rust(table).to_pylist() == rows.to_pylist()
    expected = [(IsNull("k"), [count])]
    for index, value in enumerate(COLUMNS[type_name][0].to_pylist()):
        expected += [(EqualTo("k", value), [index])]
        if type_name != "boolean":
            expected += [(LessThanOrEqual("k", value), range(index + 1))]
            expected += [(GreaterThanOrEqual("k", value), range(index, count))]
    for where, expected_values in expected:
        assert sorted(table.scan(where).to_arrow()["v"].to_pylist()) == list(expected_values)
        assert sorted(read(lake, where=where)["v"].to_pylist()) == list(expected_values)


@pytest.mark.parametrize("transform", ["identity", "bucket[4]"])
def test_uuids_have_true_partition_values(lake, transform):
    rows = write_partitioned(lake, pa.array([UUID(int=1), UUID(int=2**127)], pa.uuid()), transform)
    assert read(lake).sort_by("v") == rows


def test_zeros_and_nans_keep_their_own_partitions(lake):
    rows = write_partitioned(lake, pa.array([0.0, -0.0, float("nan"), float("nan")]), "identity")
    assert repr(read(lake).sort_by("v").to_pylist()) == repr(rows.to_pylist())


def test_a_double_keeps_all_its_digits_as_a_partition_value(lake):
    create(
        lake, pa.schema({"k": pa.float64(), "v": pa.int64()}), ("k", parse_transform("identity"))
    )
    append(lake, {"k": [0.1, 0.3], "v": [1, 2]})
    replace(lake, {"k": [0.1], "v": [3]})
    replace(lake, {"k": [0.3], "v": [4]})
    assert through_rust(load_table(lake)).to_pydict() == {"k": [0.1, 0.3], "v": [3, 4]}


def test_a_table_with_a_past_reads_the_same_in_rust_and_polars(lake):
    days = ["2024-01-01", "2024-01-02"]
    first = {"d": list(map(date.fromisoformat, days)) * 2, "v": [1, 2, 3, 4], "a b": list("wxyz")}
    append(lake, first)
    options = {"partition_by": "d", "schema_update_mode": "update"}
    second = {"d": first["d"][:1], "v": [10], "new": [1.5]}
    replace(lake, second, keys=days[:1], partition_spec_update_mode="update", **options)
    upsert(lake, {"d": first["d"][1:2], "v": [2], "new": [2.5]}, "v", keys=days[1:], **options)
    expected = [(2, "x", 2.5), (4, "z", None), (10, None, 1.5)]
    assert pl.DataFrame(through_rust(load_table(lake), 'v, "a b", new')).rows() == expected
    native = pl.scan_iceberg(load_table(lake), reader_override="native")
    for test, expected_values in [
        (pl.col("v") >= 4, expected[1:]),
        (pl.col("new").is_null(), expected[1:2]),
        (pl.col("a b") == "x", expected[:1]),
        (pl.col("d") == first["d"][0], expected[2:]),
    ]:
        assert native.filter(test).drop("d").sort("v").collect().rows() == expected_values
