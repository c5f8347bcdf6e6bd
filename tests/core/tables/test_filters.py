"""A filter selects the rows that DuckDB selects for the same SQL."""

import pickle
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import reduce
from uuid import UUID

import duckdb
import pyarrow as pa
import pytest
from pyiceberg import expressions as e
from pyiceberg.schema import Schema
from pyiceberg.types import NestedField

from orca_core import Lake, lineage, tables
from orca_core.errors import InvalidOption, UnsupportedTable
from tests.core.tables.steps import T, append, create, read, scan

NAN, INF = float("nan"), float("inf")
TIMES = [datetime(2024, 1, 1, 23, 59, 59, 999999), datetime(2024, 1, 2), datetime(2024, 1, 2, 5)]
NUMBERS = """0 1 -1 2 1.5 -1.5 1.50 1.505 0.1 1e-1 15e-1 -0.0 .5 9.99 10 2147483647 2147483648
    -2147483649 9007199254740993 9223372036854775807 9223372036854775808 -9223372036854775809
    1e300 '1' '1.5' '0.1' 'nan'::double '-inf'::double 0.1::double"""
INSTANTS = """'2024-01-02';'2024-1-2 5:00';'2024-01-02T05:00:00+05:00';'2024-01-02 00:00:00Z';
    '2024-01-01 23:59:59.9999999';date '2024-01-02';timestamp '2024-01-02 05:00:00';
    timestamp '2024-01-02';timestamptz '2024-01-02 06:00:00+01';cast('1969-12-31' as date);
    timestamp with time zone '2024-01-02 01:00:00 Europe/Berlin';'1969-12-31 12:00'::timestamp"""
UUIDS = [UUID(int=1), UUID(int=2**127), UUID(int=2**128 - 1)]
COLUMNS = {
    "i": (pa.int32(), [0, 1, 2, -1, -2, 2**31 - 1, -(2**31)], NUMBERS.split()),
    "l": (pa.int64(), [0, 1, 2, -2, 2**53 + 1, 2**63 - 1, -(2**63)], NUMBERS.split()),
    "m": (pa.decimal128(3, 2), map(Decimal, ["0", "0.1", "1.5", "1.51", "9.99"]), NUMBERS.split()),
    "w": (pa.decimal128(30, 4), map(Decimal, ["-1.5", "1.505", "9" * 26]), NUMBERS.split()),
    "f": (pa.float32(), [0.0, -0.0, 0.1, 1.5, 2.0**31, NAN, INF, -INF], NUMBERS.split()),
    "g": (pa.float64(), [0.0, -0.0, 0.1, 1.5, 1e300, NAN, INF, -INF], NUMBERS.split()),
    "b": (pa.bool_(), [True, False], ["true", "false", "'t'", "'no'", "1", "0", "2"]),
    "s": (
        pa.string(),
        ["", "a", "A", "ab", "a_b", "a%", "a\\b", "a\nb", "b", "it's", "É", "é", "🐋" * 20],
        ["''", "'a'", "'ab'", "'it''s'", "'é'", f"'{'🐋' * 20}'"],
    ),
    "d": (
        pa.date32(),
        [date(1969, 12, 31), date(2024, 1, 1), date(2024, 1, 2)],
        INSTANTS.split(";"),
    ),
    "ts": (pa.timestamp("us"), TIMES, INSTANTS.split(";")),
    "tz": (pa.timestamp("us", "UTC"), TIMES, INSTANTS.split(";")),
    "t": (pa.time64("us"), [time(0), time(9, 30)], ["'9:30'", "time '09:30:00.5'", "'00:00:00'"]),
    "u": (pa.uuid(), UUIDS, [f"'{UUIDS[0]}'", f"uuid '{UUIDS[1]}'", f"'{UUIDS[2].hex}'"]),
    "y": (pa.binary(), [b"", b"a", b"\xff"], ["''", "'a'", r"'\xFF'::blob"]),
    "x": (pa.binary(2), [b"ab", b"\x00\xff"], ["'ab'", "'a'", r"'\x00\xFF'"]),
}
PATTERNS = [
    "%",
    "a%",
    "a_b",
    "%b",
    "_",
    "a\\b",
    "a\\%",
    "%\\%",
    "a!%",
    "a!_%",
    "é",
    "🐋%",
    "",
    "%'%",
]
COMPARISONS = ["=", "!=", "<>", "<", "<=", ">", ">="]
COMPARABLE_COLUMNS = ["i", "l", "m", "w"], ["i", "m", "f", "g"], ["d", "ts", "tz"], ["u"], ["b"]
ROW_COUNT = 60


@pytest.fixture(scope="module")
def rows():
    generator, columns = random.Random(0), {"id": range(ROW_COUNT)}
    for name, (data_type, values, _) in COLUMNS.items():
        values = [*values, None]
        columns[name] = pa.array(
            generator.sample((values * ROW_COUNT)[:ROW_COUNT], ROW_COUNT), data_type
        )
    columns["r"] = [{"x.y": value} if value != 1 else None for value in columns["i"].to_pylist()]
    return pa.table(columns)


@pytest.fixture(scope="module")
def filled_lake(tmp_path_factory, rows):
    """It has files of one, two and many rows, so that their metrics prune."""
    with Lake(tmp_path_factory.mktemp("filters")) as lake:
        for start, end in [(0, 1), (1, 2), (2, 4), (4, 6), (6, ROW_COUNT)]:
            append(lake, rows[start:end])
        yield lake


@pytest.fixture(scope="module")
def query_ids(rows):
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
        database.sql("set timezone = 'UTC'")
        database.from_arrow(rows).create("t")
        yield lambda where: [
            row_id
            for row_id, matches in database.sql(f"select id, {where} from t order by id").fetchall()
            if matches
        ]


def get_ids(table):
    return sorted(table["id"].to_pylist())


def generate_condition(generator):
    name = generator.choice(list(COLUMNS))
    first, second = generator.choices([*COLUMNS[name][2], "null"], k=2)
    comparison, negation = generator.choice(COMPARISONS), generator.choice(["", "not"])
    pattern = generator.choice(PATTERNS).replace("'", "''")
    escape = generator.choice(["", "escape '!'", r"escape '\'"])
    left, right = generator.choices(generator.choice(COMPARABLE_COLUMNS), k=2)
    # DuckDB casts all operands of IN and BETWEEN to one type, which rounds some of them.
    if name != "s" and any(
        literal[0] == "'" or "e" in literal or "::" in literal for literal in (first, second)
    ):
        second = first
    return generator.choice(
        [
            *[f"{name} {comparison} {first}"] * 4,
            f"{first} {comparison} {name.upper()}",
            f"{name} {negation} in ({first}, {second})",
            f"{name} {negation} between {first} and {second}",
            f"{name} is {negation} distinct from {first}",
            f"{name} is {negation} null",
            f"s {negation} {generator.choice(['like', 'ilike'])} '{pattern}' {escape}",
            f"{left} {comparison} {right}",
            generator.choice(
                ["b", f"b is {negation} true", "1 = 1", "null", 'r."x.y" > 0', "r is null"]
            ),
        ]
    )


def generate_filter(generator, depth):
    if not depth:
        return generate_condition(generator)
    left, right = (generate_filter(generator, generator.randrange(depth)) for _ in range(2))
    return generator.choice(["({} {} {})", "not ({} {} {})", "{} {} not {}"]).format(
        left, generator.choice(["and", "OR"]), right
    )


@pytest.mark.parametrize("seed", range(4))
def test_text_filters_select_the_rows_that_duckdb_selects(filled_lake, query_ids, seed):
    generator, compared_count = random.Random(seed), 0
    with (
        filled_lake.run("p", in_memory=True) as run,
        run.step("s", reads=[T]) as ctx,
    ):
        for _ in range(150):
            where = generate_filter(generator, generator.choice([0, 0, 1, 3]))
            try:
                expected = query_ids(where)
            except duckdb.ConversionException, duckdb.BinderException:
                continue
            compared_count += 1
            assert get_ids(tables.read(ctx, T, where=where, columns=["id"])) == expected, where
    assert compared_count > 100


def test_to_iceberg_and_lineage_select_the_same_rows(filled_lake, query_ids):
    generator, converted_count = random.Random(9), 0
    with filled_lake.run("p") as run:
        for index in range(25):
            filters = [generate_filter(generator, 1) for _ in range(2)]
            try:
                expected = query_ids(f"({filters[0]}) or ({filters[1]})")
            except duckdb.ConversionException, duckdb.BinderException:
                continue
            with run.step(str(index), reads=[T]) as ctx:
                for where in filters:
                    table_scan = tables.scan(ctx, T, where=where, columns=["id"])
                    try:
                        iceberg_scan = table_scan.to_iceberg()
                    except InvalidOption, UnsupportedTable:
                        continue
                    converted_count += 1
                    assert get_ids(iceberg_scan.to_arrow()) == query_ids(where), where
            replayed = lineage.inputs(filled_lake, run.number, str(index))[T]
            assert get_ids(pickle.loads(pickle.dumps(replayed)).to_arrow()) == expected, filters
    assert converted_count > 15


EXPRESSIONS = {
    "i > 1.5": e.GreaterThan("i", 1.5),
    "l = 1.5": e.EqualTo("l", Decimal("1.5")),
    "i < 9223372036854775808": e.LessThan("i", 2**63),
    "m >= 1.505": e.GreaterThanOrEqual("m", Decimal("1.505")),
    "m in (0.1, 1.5, 20)": e.In("m", [0.1, 1.5, 20.0]),
    "f = 0.1": e.EqualTo("f", 0.1),
    "not g < 1": ~e.LessThan("g", 1),
    "not isnan(g)": e.NotNaN("g"),
    "i not in (1, 2)": e.NotIn("i", [1, 2]),
    "ts >= date '2024-01-02'": e.GreaterThanOrEqual("ts", date(2024, 1, 2)),
    "d < timestamp '2024-01-02 05:00:00'": e.LessThan("d", TIMES[2]),
    "tz = '2024-01-02'": e.EqualTo("tz", TIMES[1].replace(tzinfo=UTC)),
    "not starts_with(s, 'a_')": e.NotStartsWith("s", "a_"),
    f"u > '{UUIDS[0]}'": e.GreaterThan("u", UUIDS[0]),
    'r."x.y" = 2': e.EqualTo("r.x.y", 2),
}


@pytest.mark.parametrize("sql", EXPRESSIONS)
def test_expressions_select_the_rows_that_duckdb_selects(filled_lake, query_ids, sql):
    assert get_ids(read(filled_lake, where=EXPRESSIONS[sql])) == query_ids(sql)


@pytest.mark.parametrize(
    "where", ["id < 0.5", "not id >= 0.5", "id in (0, 1.5)", "id = 0 and g > 1", "name like 'a%'"]
)
def test_a_filter_prunes_files(lake, where):
    for row_id, name in enumerate(["ab", "b", "c"]):
        append(lake, {"id": [row_id], "name": [name], "g": [2.0]})
    (split,) = scan(lake, where=where).split(1)
    assert len(split.file_scan_tasks) == 1
    assert get_ids(split.to_arrow()) == [0]


def test_a_nanosecond_column_is_compared_exactly(lake):
    schema = Schema(NestedField(1, "id", "long"), NestedField(2, "ts", "timestamp_ns"))
    create(lake, schema, **{"format-version": "3"})
    for nanoseconds in (0, 1, 1000):
        append(lake, {"id": [nanoseconds], "ts": pa.array([nanoseconds], pa.timestamp("ns"))})
    assert get_ids(read(lake, where="ts = '1970-01-01 00:00:00.000000001'")) == [1]
    assert get_ids(read(lake, where="ts > date '1970-01-01' and ts < '9999-01-01'")) == [1, 1000]
    assert get_ids(read(lake, where=e.LessThan("ts", datetime(1970, 1, 1, 0, 0, 0, 1)))) == [0, 1]


def nest_alternately(depth):
    return "id = 1 or (id > 0 and (" * (depth // 2) + "id = 2" + "))" * (depth // 2)


LARGE_FILTERS = {
    "parentheses": (lambda: "(" * 5000 + "id = 1" + ")" * 5000, [1]),
    "negations": (lambda: "not (" * 2001 + "id > 0" + ")" * 2001, [0]),
    "alternation": (lambda: nest_alternately(250), [1, 2]),
    "or": (lambda: " or ".join(f"id = {-n}" for n in range(2000)), [0]),
    "and": (lambda: " and ".join(f"id != {2 * n + 2}" for n in range(2000)), [0, 1]),
    "pairs": (lambda: " or ".join(f"(id = {n} and v = {-n})" for n in range(2000)), [0]),
    "in": (lambda: f"id in {tuple(range(2, 200_002, 2))}", [2]),
    "expression": (lambda: reduce(e.Or, (e.EqualTo("id", -n) for n in range(2000))), [0]),
}


@pytest.mark.parametrize(("build_filter", "expected"), LARGE_FILTERS.values(), ids=LARGE_FILTERS)
def test_a_large_filter_is_evaluated_and_replayed(lake, build_filter, expected):
    append(lake, {"id": [0, 1, 2], "v": [0, 1, 2]})
    with lake.run("p") as run, run.step("s", reads=[T]) as ctx:
        table_scan = tables.scan(ctx, T, where=build_filter())
    assert get_ids(pickle.loads(pickle.dumps(table_scan)).to_arrow()) == expected
    assert get_ids(lineage.inputs(lake, run.number, "s")[T].to_arrow()) == expected


INVALID_FILTERS = {
    nest_alternately(300): "256",
    "": "the end",
    "id = 1 and": "the end",
    "(id = 1": r"\)",
    "id + 1 > 2": "arithmetic",
    "s = 'a": "'",
    "s > 1": '"s"',
    "d > 20240101": "20240101.*date",
    "d = '2024-02-30'": "2024-02-30",
    "tz > '2024-01-01 00:00 Mars/Base'": "Mars",
    "i like '1%'": '"i"',
    "r = 1": '"r"',
    "s = i": '"s".*"i"',
    "s = '\ud800'": '"s"',
    "r.z = 1": '"r.z"',
}


@pytest.mark.parametrize("where", INVALID_FILTERS, ids=lambda where: ascii(where[:20]))
def test_an_invalid_filter_is_rejected_with_its_cause(filled_lake, where):
    with pytest.raises(InvalidOption, match=f"can't be used: .*{INVALID_FILTERS[where]}"):
        read(filled_lake, where=where)


@pytest.mark.parametrize("where", ["x > 5", "x != 1", "s.y > 5"])
def test_to_iceberg_finds_nan_beside_a_constant(lake, where):
    for ids, values in (([0, 1, 2], [1.0, NAN, None]), ([3, 4], [1.0, NAN])):
        append(lake, {"id": ids, "x": values, "s": [{"y": value} for value in values]})
    iceberg_scan = scan(lake, where=where, columns=["id"]).to_iceberg()
    assert get_ids(iceberg_scan.to_arrow()) == [1, 4]
    assert iceberg_scan.count() == 2
    assert iceberg_scan.update(limit=1).to_arrow_batch_reader().read_all().num_rows == 1
