"""Reading again what a past attempt read."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from importlib import import_module
from uuid import UUID

import pyarrow as pa
import pytest
from pyiceberg import expressions as e

from orca_core import OrcaError, lineage, tables
from orca_core.errors import PinGone
from orca_core.iceberg.filters.expressions import decode_expression, encode_expression
from orca_core.model.read_filter import decode_filter
from tests.core.lineage.steps import SAME_DAY, foreign, make

NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)


def test_an_attempts_inputs_are_as_it_read_them_whatever_came_after(any_lake):
    lake = any_lake
    make(lake, "l.a", "1", "2")
    foreign(lake, "l.raw", "x")
    with lake.run("p") as run, run.step("s", "2", reads=["l.a", "l.raw"]) as ctx:
        read = {"l.a": tables.read(ctx, "l.a", **SAME_DAY), "l.raw": tables.read(ctx, "l.raw")}
    make(lake, "l.a", "2")
    lake.catalog.load_table("l.raw").update_schema().rename_column("v", "value").commit()
    lake.catalog.load_table("l.raw").delete()

    again = lineage.inputs(lake, run.number, "s")

    assert {name: scan.to_arrow() for name, scan in again.items()} == read
    assert again["l.a"].to_pandas().to_dict("records") == [{"day": "2", "v": 1}]


def test_filters_give_the_same_rows_again(lake):
    rows = pa.table(
        {
            "n": [0, 1, 2],
            "name": ["O'Hare", 'a"b', None],
            "on": [date(2024, 1, day) for day in (1, 2, 3)],
            "at": [NOON + timedelta(hours) for hours in range(3)],
            "price": [Decimal("1.50"), Decimal("2.25"), None],
            "share": [0.5, float("inf"), -1.0],
            "raw": [b"\xff", b"a", b""],
        }
    )
    cases = [
        (["share > 0.1 and name like 'O%'"], [0]),
        ([e.In("name", ["O'Hare", 'a"b']) & ~e.EqualTo("on", date(2024, 1, 1))], [1]),
        ([e.GreaterThan("at", NOON) & e.LessThan("share", float("inf"))], [2]),
        ([e.EqualTo("price", Decimal("1.50")) | e.IsNull("name")], [0, 2]),
        ([e.EqualTo("raw", b"\xff") | e.StartsWith("name", "a")], [0, 1]),
        ([e.AlwaysFalse()], []),
        (["n = 0", e.LessThan("share", 0), "share < 0.7"], [0, 2]),
        (["n < 1", "n > 1"], [0, 2]),
        (["name < 'P'", e.GreaterThan("at", NOON + timedelta(1))], [0, 2]),
        ([e.LessThan("on", date(2024, 1, 2)), e.IsNull("name")], [0, 2]),
        (["n != 1", "name is null"], [0, 2]),
        (["name > 'P'", e.NotIn("n", [0, 1])], [1, 2]),
    ]
    with lake.run("p") as run:
        with run.step("load", writes=["l.a"]) as ctx:
            tables.append(ctx, "l.a", rows)
        for index, (filters, expected) in enumerate(cases):
            with run.step(str(index), reads=["l.a"]) as ctx:
                read = [tables.read(ctx, "l.a", where=where)["n"].to_pylist() for where in filters]
            replayed = lineage.inputs(lake, run.number, str(index))["l.a"].to_arrow()
            assert replayed["n"].to_pylist() == sorted(set().union(*read)) == expected


@pytest.mark.parametrize(
    "where",
    [
        "v > 1 and name in ('a', 'b')",
        "Not(v > 1)",
        e.And(e.GreaterThan("v", -1), e.In("k", ["O'Hare", 'a"b'])),
        e.Not(e.Or(e.IsNaN("x"), e.LessThan("x", float("-inf")))),
        e.NotIn("on", [date(2024, 1, 1), date(2024, 1, 2)]) | e.GreaterThan("at", NOON),
        e.EqualTo("price", Decimal("1.50")) & e.In("n", [1, 2]) & e.EqualTo("flag", False),
        e.EqualTo("raw", b"\xff") | e.EqualTo("id", UUID(int=7)) | e.NotStartsWith("k", "a"),
        e.AlwaysFalse(),
    ],
    ids=str,
)
def test_a_format_1_filter_migrates_to_the_same_expression(where):
    migration = import_module("orca_core.state.migrations.versions.0003_external_changes")
    encoded = migration._convert_filter(where if isinstance(where, str) else repr(where))

    if isinstance(where, str):
        assert decode_filter(encoded) == where
    else:
        expected = decode_expression(encode_expression(where))
        assert decode_expression(decode_filter(encoded)) == expected


def test_made_from_shows_a_filter_as_text(lake):
    make(lake, "l.a", "1")
    with lake.run("p") as run, run.step("s", reads=["l.a"]) as ctx:
        tables.read(ctx, "l.a", where="v > 0")
        tables.read(ctx, "l.a", where=e.In("day", ["1", "2"]))
        assert lineage.made_from(ctx)[0].filter == "day in ('1', '2') or v > 0"


def test_the_attempt_and_partition_can_be_chosen(lake):
    make(lake, "l.a", "1", "2")
    with lake.run("p") as run:
        for key, day in [("x", "1"), ("x", "2"), ("y", "1")]:
            with run.step("clean", key, reads=["l.a"]) as ctx:
                tables.read(ctx, "l.a", where=f"day = '{day}'")

    def read_days(*which):
        return (
            lineage.inputs(lake, run.number, "clean", *which)["l.a"].to_arrow()["day"].to_pylist()
        )

    assert [read_days("x"), read_days("x", 1), read_days("y")] == [["2"], ["1"], ["1"]]
    with pytest.raises(OrcaError, match=r"partitions x, y\. Choose one"):
        read_days()
    with pytest.raises(OrcaError, match='Did you mean "clean"'):
        lineage.inputs(lake, run.number, "claen")
    with pytest.raises(OrcaError, match="There is no run '99'"):
        lineage.inputs(lake, 99, "clean")


def test_an_input_that_has_expired_is_named(lake):
    old = make(lake, "l.a")
    make(lake, "l.b", reads={"l.a": {}})
    make(lake, "l.a")
    lake.maintain("l.a", keep=timedelta(0))

    with pytest.raises(PinGone, match=f"{old.snapshot} of l.a"):
        lineage.inputs(lake, 2, "b")
