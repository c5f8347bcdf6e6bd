"""A table keeps its types, values and docs on the way through any frame library."""

import random
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from orca_core import Lake, tables
from orca_core.errors import SchemaMismatch
from orca_core.iceberg import catalogs
from tests.core.tables.steps import (
    T,
    append,
    append_files,
    load_table,
    read,
    replace,
    scan,
    step,
    upsert,
)
from tests.support.s3 import S3

COPY = "lake.copy"
FLOATS = [0.5, -0.0, float("inf"), float("nan")]
PRIMITIVES = {
    pa.bool_(): [True, False],
    pa.int32(): [0, -(2**31)],
    pa.int64(): [1, 2**63 - 1],
    pa.float32(): FLOATS,
    pa.float64(): [0.1, *FLOATS],
    pa.decimal128(18, 2): [Decimal("1.50"), Decimal("-0.01")],
    pa.decimal128(38, 0): [Decimal(0), Decimal("9" * 38)],
    pa.date32(): [date(1, 1, 1), date(2024, 2, 29)],
    pa.time64("us"): [time(0), time(23, 59, 59, 999999)],
    pa.timestamp("us"): [datetime(1, 1, 1), datetime(2024, 1, 1, 0, 0, 0, 1)],
    pa.timestamp("us", "UTC"): [datetime(9999, 1, 1, tzinfo=UTC), datetime(2024, 1, 1, tzinfo=UTC)],
    pa.string(): ["", "é"],
    pa.binary(): [b"", b"0123456789abcdef"],
    pa.binary(3): [b"a\0\0", b"\xff\xff\xff"],
    pa.uuid(): [UUID(int=1).bytes, UUID(int=2**127).bytes],
}
CONVERSIONS = ["to_arrow", "to_batches", "to_pandas", "to_polars", "to_lazy_polars"]


def generate_array(generator, length, depth, data_type=None):
    null_rate = generator.choice([0, 0, 0.3, 0.3, 1])
    is_null = [generator.random() < null_rate for _ in range(length)]
    if not depth:
        data_type = data_type or generator.choice(list(PRIMITIVES))
        values = [None if null else generator.choice(PRIMITIVES[data_type]) for null in is_null]
        return pa.array(values, data_type)
    mask, nesting = pa.array(is_null, pa.bool_()), generator.choice(["struct", "list", "map"])
    if nesting == "struct":
        children = [generate_array(generator, length, generator.randrange(depth)) for _ in "ab"]
        return pa.StructArray.from_arrays(children, ["a", "b"], mask=mask)
    offsets = [0]
    for null in is_null:
        offsets.append(offsets[-1] + (0 if null else generator.randrange(3)))
    items = generate_array(generator, offsets[-1], depth - 1)
    if nesting == "list":
        return pa.ListArray.from_arrays(offsets, items, mask=mask)
    keys = pa.array(range(offsets[-1]), pa.int32()).cast(generator.choice(["int32", "string"]))
    return pa.MapArray.from_arrays(offsets, keys, items, mask=mask)


def generate_table(seed):
    generator = random.Random(seed)
    columns = [generate_array(generator, 6, 0, data_type) for data_type in PRIMITIVES]
    columns += [generate_array(generator, 6, generator.randint(1, 3)) for _ in range(30)]
    entries = [[{"key": "a", "value": 1}] * 2] * 6
    return pa.table(
        {"id": range(6), "entries": entries} | {f"c{n}": c for n, c in enumerate(columns)}
    )


def assert_same_table(actual, expected):
    assert actual.column_names == expected.column_names
    for name in expected.column_names:
        assert actual[name].type == expected[name].type, name
        # As text, NaN equals itself and -0.0 differs from 0.0.
        assert str(actual[name].to_pylist()) == str(expected[name].to_pylist()), actual[name].type


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("seed", range(2))
def test_a_copy_has_the_same_types_and_values(lake, seed, conversion):
    append(lake, generate_table(seed))
    source = scan(lake)
    for mode in ("error", "error", "update"):
        replace(lake, getattr(source, conversion)(), table=COPY, schema_update_mode=mode)
        assert_same_table(read(lake, table=COPY), source.to_arrow())


@pytest.mark.parametrize(
    "transform",
    [
        lambda source: source.to_pandas().merge(pd.DataFrame({"id": range(6)})).query("id > 0"),
        lambda source: source.to_polars()[1:],
        lambda source: source.to_lazy_polars().filter(pl.col("id") > 0),
    ],
    ids=["pandas", "polars", "lazy"],
)
def test_a_step_that_transforms_a_frame_keeps_the_types_of_its_input(lake, transform):
    append(lake, generate_table(3).drop_columns(["c3", "c4"]))
    with step(lake, reads=[T], writes=[COPY]) as ctx:
        tables.append(ctx, COPY, transform(tables.scan(ctx, T)))
    assert_same_table(read(lake, table=COPY), read(lake)[1:])


def test_a_column_whose_values_no_longer_fit_gets_a_new_type(lake):
    uuids = pa.array([UUID(int=1)], pa.uuid())
    append(lake, {"m": pa.array([Decimal("1.50")], pa.decimal128(3, 2)), "u": uuids})
    frame = scan(lake).to_pandas()
    assert frame["u"].to_list() == [UUID(int=1)]
    append(lake, frame.assign(m=frame["m"] * 1000, u=[b"x"]), table=COPY)
    assert read(lake, table=COPY).to_pylist() == [{"m": 1500, "u": b"x"}]


def test_pandas_dicts_are_stored_in_map_columns(lake):
    counts, labels = pa.map_(pa.string(), pa.int32()), pa.map_(pa.int64(), pa.string())
    schema = pa.schema({"id": pa.int64(), "m": counts, "n": pa.list_(pa.struct({"x": labels}))})
    append(lake, schema.empty_table())
    frame = pd.DataFrame(
        {
            "id": [0, 1, 2, 3],
            "m": [{"b": 1, "a": None}, {"c": 2}, {}, None],
            "n": [[{"x": {7: "a"}}], [{"x": {}}, None], [], None],
        }
    )
    append(lake, frame[2:])
    upsert(lake, frame[:2], join_cols=["id"])
    assert read(lake).sort_by("id").to_pylist(maps_as_pydicts="strict") == frame.to_dict("records")
    with pytest.raises(SchemaMismatch, match=r'"m\.value"'):
        append(lake, frame.assign(m=[{"a": 1.5}] * 4))


@pytest.mark.parametrize("frame_type", [pa.table, pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_text_is_stored_in_a_uuid_column(lake, frame_type):
    value = UUID(int=2**100 + 11)
    append(lake, pa.schema({"u": pa.uuid()}).empty_table())
    append(lake, frame_type({"u": [str(value), value.hex.upper(), None]}))
    with pytest.raises(SchemaMismatch, match=r'"u".*0123456789abcdef'):
        append(lake, frame_type({"u": ["0123456789abcdef"]}))
    assert read(lake)["u"].to_pylist() == [value, value, None]


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_a_subclass_of_a_frame_is_stored(lake, frame_type):
    append(lake, type("Orders", (frame_type,), {})({"v": [1]}))
    assert read(lake).to_pydict() == {"v": [1]}


@pytest.mark.parametrize("names", [["a.b", "a"], ["a", "a.b"]])
def test_a_dotted_column_is_stored_beside_a_struct(lake, tmp_path, names):
    rows = pa.table({"a.b": [1, 2], "a": [{"c": -1}, {"c": -2}]}).select(names)
    append(lake, rows[:1].to_pandas())
    pq.write_table(rows[1:], tmp_path / "export.parquet")
    append_files(lake, tmp_path / "export.parquet")
    assert read(lake, where='"a.b" = 2').to_pylist() == [{"a.b": 2, "a": {"c": -2}}]
    assert read(lake, where="a.c = -1", columns=["a.b"]).to_pylist() == [{"a.b": 1}]
    assert scan(lake, columns=["a"]).to_polars().rows() == [({"c": -1},), ({"c": -2},)]


@pytest.mark.parametrize("wrap", [lambda value: {"a": value}, lambda value: [value]])
def test_nesting_is_stored_up_to_the_limit_and_rejected_past_it(lake, wrap):
    values = [1]
    for _ in range(120):
        values.append(wrap(values[-1]))
    for rows in (pa.table({"v": values[51:52]}), pd.DataFrame({"v": values[120:]})):
        with pytest.raises(SchemaMismatch, match=r'"v".*50'):
            append(lake, rows)
    append(lake, {"v": [values[50]]})
    for conversion in CONVERSIONS:
        replace(lake, getattr(scan(lake), conversion)())
    assert read(lake)["v"].to_pylist() == [values[50]]


NESTED_ROW = {
    "id": 1,
    "contact": {"name": "a", "city": "b", "geo": {"x": 1, "y": 2}},
    "items": [{"sku": "c", "price": 3}],
}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (["contact.city"], {"contact": {"city": "b"}}),
        (["Contact.Geo.y", "contact.name"], {"contact": {"name": "a", "geo": {"y": 2}}}),
        (["contact.city", "contact"], {"contact": NESTED_ROW["contact"]}),
        (["items.price", "id"], {"items": [{"price": 3}], "id": 1}),
    ],
)
def test_columns_selects_nested_fields(lake, columns, expected):
    append(lake, pa.Table.from_pylist([NESTED_ROW]))
    source = scan(lake, columns=columns, where="contact.geo.x = 1")
    assert source.schema.names == list(expected)
    for conversion in CONVERSIONS:
        replace(lake, getattr(source, conversion)(), table=COPY)
        assert read(lake, table=COPY).to_pylist() == [expected]
    assert source.to_iceberg().to_arrow().to_pylist() == [expected]


@pytest.mark.parametrize("frame_type", [pa.table, pd.DataFrame, pl.LazyFrame])
def test_column_docs_are_stored_and_updated(lake, frame_type):
    def append_with_docs(**docs):
        append(lake, tables.add_column_docs(frame_type({"k": ["a"], "v": [1]}), docs))
        return [field.doc for field in load_table(lake).schema().fields]

    assert append_with_docs(k="Clé", other="Unused") == ["Clé", None]
    assert append_with_docs(v="Value") == ["Clé", "Value"]
    assert append_with_docs(k="Key") == append_with_docs(k="Key") == ["Key", "Value"]
    assert (len(load_table(lake).schemas()), read(lake).num_rows) == (3, 4)


V, F = pl.col("v"), pl.col("f")
QUERIES = [
    lambda frame: frame.sort("v", descending=True).head(3),
    lambda frame: frame.filter(V % 2 == 0).sort("k", "v").head(2),
    lambda frame: frame.filter(V > 1, F.is_not_null()).top_k(2, by="v").sort("v"),
    lambda frame: frame.sort("f", "v", descending=True, nulls_last=True).slice(1, 4),
    lambda frame: frame.sort("v").tail(2),
    lambda frame: frame.head(7).filter(V > 3),
    lambda frame: frame.slice(3, 4),
    lambda frame: frame.head(0),
    lambda frame: frame.filter(F > 100),
    lambda frame: frame.filter(F.is_nan() | (F != 1.0)),
    lambda frame: frame.filter(V.mean() < V),
    lambda frame: frame.filter(V.is_in([1, 9]) & pl.col("k").str.contains("a|b")),
    lambda frame: frame.filter(V.map_elements(lambda v: v > 8, return_dtype=pl.Boolean)),
    lambda frame: frame.filter(pl.lit(False)),
    lambda frame: frame.with_row_index().filter(V > 5),
    lambda frame: frame.with_columns(total=V.cum_sum().over("k")),
    lambda frame: frame.group_by("k").agg(V.sum()).sort("v").head(1),
    lambda frame: frame.join(frame.sort("v").head(2), on="v").sort("v"),
    lambda frame: pl.concat([frame.sort("v").head(1), frame.filter(V > 9)]),
    lambda frame: frame.select(pl.len()),
    lambda frame: frame.select(pl.lit(1)),
]


@pytest.mark.parametrize("source", ["local", "lists", "s3"])
def test_a_lazy_frame_gives_the_results_of_the_eager_frame(tmp_path, request, source):
    catalog = None
    if source == "s3":
        server = S3().__enter__()
        request.addfinalizer(server.__exit__)
        properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", **server.create_warehouse()}
        catalog = catalogs.named("s3", properties)
    rows = pa.table(
        {"k": ["a", "b", None] * 4, "v": range(12), "f": [1.0, float("nan"), None, 1.0] * 3}
    )
    if source == "lists":
        rows = rows.append_column("tags", [[["x"], None, []] * 4])
    with Lake(tmp_path / "lake", catalog=catalog) as lake:
        for start in (0, 4, 8):
            append(lake, rows[start : start + 4])
        eager, lazy = pl.DataFrame(read(lake)), scan(lake).to_lazy_polars()
        for query in QUERIES:
            for engine in ("in-memory", "streaming"):
                assert_frame_equal(query(lazy).collect(engine=engine), query(eager))


@pytest.mark.parametrize("conversion", ["to_polars", "to_lazy_polars"])
def test_a_renamed_polars_column_keeps_its_type(lake, conversion):
    uuids = pa.array([UUID(int=1), None], pa.uuid())
    maps = pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int64()))
    append(lake, {"u": uuids, "m": maps, "b": [b"0123456789abcdef", None]})
    with step(lake, reads=[T], writes=[COPY]) as ctx:
        frame = getattr(tables.scan(ctx, T), conversion)()
        tables.append(ctx, COPY, frame.rename({"u": "id", "m": "counts"}))
    assert read(lake, table=COPY) == read(lake).rename_columns(["id", "counts", "b"])


@pytest.mark.parametrize("conversion", ["to_polars", "to_lazy_polars"])
@pytest.mark.parametrize(
    "columns",
    [[pl.lit(b"x").alias("new"), "b"], [pl.col("b").alias("new")]],
    ids=["other values", "two candidates"],
)
def test_a_new_binary_column_is_not_taken_for_a_dropped_uuid(lake, conversion, columns):
    append(lake, {"u": pa.array([UUID(int=1)], pa.uuid()), "b": [b"0123456789abcdef"]})
    with step(lake, reads=[T], writes=[COPY]) as ctx:
        tables.append(ctx, COPY, getattr(tables.scan(ctx, T), conversion)().select(columns))
    assert str(lake.catalog.load_table(COPY).schema().find_type("new")) == "binary"
