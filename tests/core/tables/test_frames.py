from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from orca_core.errors import InvalidOption, SchemaMismatch
from tests.core.tables.steps import T, append, load_table, read, replace, scan
from tests.support.rows import get_snapshots, read_column, read_rows

BIG = 9007199254740993


def test_big_integers_beside_nulls_come_back_exact_through_pandas(lake):
    frame = pd.DataFrame({"v": pd.array([BIG, None], "Int64")})
    append(lake, frame)
    pd.testing.assert_frame_equal(scan(lake).to_pandas(), frame)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda frame: frame.set_index("id"), ["id", "v"]),
        (lambda frame: frame.set_index("id", drop=False), ["id", "v"]),
        (lambda frame: frame.set_index(["v", "id"]), ["v", "id"]),
        (lambda frame: frame.set_index("id", append=True), ["id", "v"]),
        (lambda frame: frame.iloc[[2, 0, 1]], ["id", "v"]),
    ],
)
def test_a_named_index_is_a_column_and_an_unnamed_one_is_dropped(lake, change, names):
    append(lake, change(pd.DataFrame({"id": [1, 2, 3], "v": [7, 8, 9]})))
    assert load_table(lake).schema().column_names == names
    assert [(row["id"], row["v"]) for row in read_rows(lake, T)] == [(1, 7), (2, 8), (3, 9)]


@pytest.mark.parametrize("mode", ["error", "update"])
def test_integers_that_pandas_turned_into_floats_go_in_if_they_are_whole(lake, mode):
    append(lake, pd.DataFrame({"v": [1]}))
    append(lake, pd.DataFrame({"v": [2, None]}), schema_update_mode=mode)
    assert read(lake).to_pydict() == {"v": [1, 2, None]}
    assert read(lake).schema.types == [pa.int64()]
    for bad in (2.5, float(BIG + 2), float("inf")):
        with pytest.raises(SchemaMismatch, match='"v"'):
            append(lake, pd.DataFrame({"v": [bad, None]}), schema_update_mode=mode)


@pytest.mark.parametrize("value", ["a", 1, date(2024, 1, 1), [1], {"x": 1}])
def test_an_all_null_column_takes_the_type_of_the_table(lake, value):
    with pytest.raises(SchemaMismatch, match='"v" holds only nulls'):
        append(lake, pd.DataFrame({"v": [None]}))
    append(lake, {"v": [value]})
    for nulls in (pd.DataFrame({"v": [None]}), pd.DataFrame({"v": [np.nan]})):
        append(lake, nulls)
    append(lake, pl.DataFrame({"v": [None]}))
    assert read(lake)["v"].to_pylist() == [value, None, None, None]


def test_nanoseconds_and_zones_are_stored_as_the_same_instants(lake):
    times = pd.to_datetime(["2024-10-27 00:30:00.000001", "2024-10-27 01:30:00.0"], utc=True)
    append(lake, pd.DataFrame({"v": times.as_unit("ns").tz_convert("Europe/Berlin")}))
    assert read_column(lake, T) == list(times.to_pydatetime())
    with pytest.raises(SchemaMismatch, match=r'"v".*lose'):
        append(lake, pd.DataFrame({"v": times + pd.Timedelta(1, "ns")}))
    with pytest.raises(SchemaMismatch, match=r"timestamp\[.*timestamp"):
        append(lake, {"v": [datetime(2024, 1, 1)]})


def test_the_types_of_polars_round_trip(lake):
    frame = pl.DataFrame(
        {
            "len": pl.Series([3_000_000_000], dtype=pl.UInt32),
            "time": [time(9, 30, 0, 1)],
            "category": pl.Series(["a"], dtype=pl.Categorical),
            "enum": pl.Series(["y"], dtype=pl.Enum(["x", "y"])),
            "array": pl.Series([[1.0, 2.0]], dtype=pl.Array(pl.Float32, 2)),
            "nested": pl.Series([[{"c": "a"}]], dtype=pl.List(pl.Struct({"c": pl.Categorical}))),
            "decimal": [Decimal("1.25")],
        }
    )
    append(lake, frame)
    append(lake, frame.lazy())
    assert scan(lake).to_polars().rows() == frame.rows() * 2


STRUCTS = pa.array([{"a": 0, "b": ["x"]}, None, {"a": None, "b": None}, {"a": 3, "b": [None]}])
MAP = pa.map_(pa.string(), pa.struct({"a": pa.int8()}))
LAYOUTS = {
    "uint64": pa.array([2**63 - 1, None], pa.uint64()),
    "float16": pa.array([1.5, None], pa.float16()),
    "date64": pa.array([date(1969, 12, 31), None], pa.date64()),
    "time32": pa.array([time(23, 59, 59), None], pa.time32("s")),
    "seconds": pa.array([datetime(9999, 1, 1), datetime(1, 1, 1)], pa.timestamp("s")),
    "offset": pa.array([datetime(2024, 1, 1, tzinfo=UTC)], pa.timestamp("ms", "+05:30")),
    "decimal32": pa.array([Decimal("-1.5"), None], pa.decimal32(3, 1)),
    "decimal256": pa.array([Decimal("1" * 38), None], pa.decimal256(38, 0)),
    "string_view": pa.array(["a" * 40, None], pa.string_view()),
    "binary_view": pa.array([b"\xff" * 40, None], pa.binary_view()),
    "fixed": pa.array([b"abc", None], pa.binary(3)),
    "uuid": pa.array([UUID(int=5), None], pa.uuid()),
    "json": pa.array(['{"a": 1}', None], pa.json_()),
    "bool8": pa.array([1, 0, None], pa.int8()).view(pa.bool8()),
    "dictionary with a null": pa.DictionaryArray.from_arrays([0, 1, None], ["a", None]),
    "run ends": pc.run_end_encode(pa.array(["a", "a", None, "b"]))[1:],
    "list_view": pa.ListViewArray.from_arrays([2, 0, 0], [1, 3, 0], [1, 2, 3]),
    "fixed list": pa.array([[0, 0], [1, 2], None], pa.list_(pa.uint8(), 2))[1:],
    "list of dictionaries": pa.array(
        [["a"], None], pa.list_(pa.dictionary(pa.int8(), pa.string()))
    ),
    "sliced struct": STRUCTS[1:],
    "list of structs": pa.array([[{"a": 1}], None, [], [None]])[1:],
    "map of structs": pa.array([[("x", None)], None, [], [("k", {"a": 1})]], MAP)[1:],
    "chunks": pa.chunked_array([STRUCTS[:0], STRUCTS[2:], STRUCTS[:2]]),
}


@pytest.mark.parametrize("values", LAYOUTS.values(), ids=LAYOUTS)
def test_any_arrow_layout_is_stored_without_loss_and_can_be_written_back(lake, values):
    append(lake, {"v": values})
    first = scan(lake)
    assert first.to_arrow()["v"].to_pylist() == values.to_pylist()
    for frame in (first.to_batches(), first.to_pandas(), first.to_polars(), first.to_lazy_polars()):
        replace(lake, frame)
        assert read(lake)["v"].to_pylist() == values.to_pylist()


UNSTORABLE = {
    "uint64": (pl.DataFrame({"c": pl.Series([2**63], dtype=pl.UInt64)}), "cast it"),
    "int128": (pl.DataFrame({"c": pl.Series([2**127 - 1], dtype=pl.Int128)}), "Cast it"),
    "duration": (pa.table({"c": [timedelta(1)]}), "Cast it to an integer"),
    "nested duration": (pa.table({"c": [[{"d": timedelta(1)}]]}), "Cast it to an integer"),
    "decimal": (pa.table({"c": pa.array([1], pa.decimal256(50))}), "38 digits"),
    "period": (pd.DataFrame({"c": pd.period_range("2024-01", periods=1, freq="M")}), "Cast it"),
    "mixed": (pd.DataFrame({"c": [1, "a"]}), "Cast it"),
    "complex": (pd.DataFrame({"c": [1j]}), "Cast it"),
    "surrogate": (pd.DataFrame({"c": pd.Series(["\ud800"], dtype=object)}), "Cast it"),
    "mixed zones": (
        pd.DataFrame({"c": [datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC)]}),
        "time zone",
    ),
    "dates and times": (
        pd.DataFrame({"c": [date(2024, 1, 1), datetime(2024, 1, 1, 9)]}),
        "Cast it",
    ),
    "objects": (pl.DataFrame({"c": pl.Series([object()], dtype=pl.Object)}), "Cast it"),
    "twice": (pd.DataFrame([[1, 2]], columns=["c", "c"]), "Rename"),
    "by case": (pa.table({"c": [1], "C": [2]}), "Rename"),
    "by path": (pa.table({"c.d": [1], "c": [{"d": 2}]}), "Rename"),
    "twice in a struct": (
        pa.table({"c": pa.StructArray.from_arrays([[1], [2]], ["d", "d"])}),
        "Rename",
    ),
}


@pytest.mark.parametrize(("frame", "advice"), UNSTORABLE.values(), ids=UNSTORABLE)
def test_what_iceberg_cannot_hold_is_rejected_by_column(lake, frame, advice):
    with pytest.raises(SchemaMismatch, match=f'(?s)"c.*{advice}'):
        append(lake, frame)
    assert not lake.catalog.table_exists(T)


@pytest.mark.parametrize("thing", [None, [{"v": 1}], pd.Series([1]), pa.chunked_array([[1]])])
def test_what_is_no_frame_is_rejected_by_its_type(lake, thing):
    with pytest.raises(SchemaMismatch, match=type(thing).__name__):
        append(lake, thing)


def test_odd_column_names_survive_every_way_of_reading(lake):
    names = ["a b", "a_x20b", "a.b", ".c", "1st", "é東🐋", "it's", '"', "*", "^a$", "n" * 400, "_0"]
    input_rows = {name: [number] for number, name in enumerate(names)}
    input_rows["s"] = [{"x y": 1, "x.y": 2, "x_x20y": 3}]
    append(lake, input_rows)
    table_scan = scan(lake)
    assert table_scan.to_arrow().to_pydict() == input_rows
    assert table_scan.to_iceberg().to_arrow().to_pydict() == input_rows
    assert table_scan.to_pandas().to_dict("list") == input_rows
    assert table_scan.to_polars().to_dict(as_series=False) == input_rows
    assert table_scan.to_lazy_polars().collect().to_dict(as_series=False) == input_rows
    for name in names:
        assert scan(lake, columns=[name]).to_polars().to_dict(as_series=False) == {
            name: input_rows[name]
        }
    assert read(lake, where='"a b" = 0', columns=["*"]).to_pydict() == {"*": input_rows["*"]}


def test_a_stream_is_one_snapshot(lake):
    table = pa.table({"k": ["a", "b"] * 50, "v": range(100)})
    append(lake, table.to_reader(7), keys=["a", "b"], partition_by="k")
    assert read_column(lake, T) == list(range(100))
    assert len(get_snapshots(lake, T)) == 1


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("v >= 2 and k != 'b'", [3]),
        ("not (v < 2) or k is null", [2, 3, 4]),
        ("k in ('a', 'c') and d < '2024-01-03'", [1]),
        ("k like 'b%'", [2]),
        ("K = 'c'", [3]),
        ("s.x > 2", [3]),
        ("v > 99999999999999999999", []),
        (f"u = '{UUID(int=2)}'", [2]),
        (f"u in ('{UUID(int=2)}', '{UUID(int=3)}')", [2, 3]),
        ("m >= 2.50", [3, 4]),
        ("m in (1.50, 0.50)", [1, 2]),
        ("f is nan or f < 1", [1, 2]),
        ("k not in ('a', 'b')", [3]),
        ("k != 'a'", [2, 3]),
        ("not (k like 'b%')", [1, 3]),
        ("ts < '2024-01-01T02:00:00+01:00'", [1]),
        ("b = true", [1, 3]),
    ],
)
def test_a_filter_gives_the_same_rows_from_one_file_as_from_many(lake, where, expected):
    table = pa.table(
        {
            "k": ["a", "b", "c", None],
            "d": [date(2024, 1, number) for number in (1, 2, 3, 4)],
            "s": [{"x": 1}, {"x": 2}, {"x": 3}, None],
            "u": pa.array([UUID(int=number) for number in (1, 2, 3, 4)], pa.uuid()),
            "m": [Decimal(f"{number}.50") for number in range(4)],
            "f": [float("nan"), 0.5, 1.0, None],
            "ts": [datetime(2024, 1, 1, hour, tzinfo=UTC) for hour in range(4)],
            "b": [True, False, True, None],
            "v": [1, 2, 3, 4],
        }
    )
    append(lake, table)
    append(lake, table, table_properties={"write.target-file-size-bytes": 1})
    assert sorted(read(lake, where=where, columns=["v"])["v"].to_pylist()) == sorted(expected * 2)


@pytest.mark.parametrize("where", ["nope = 1", "v = 'text'", "v ==== 1", 5, pl.col("v") > 1])
def test_a_filter_that_cannot_be_used_is_rejected(lake, where):
    append(lake, {"v": [1]})
    with pytest.raises(InvalidOption, match="filter"):
        read(lake, where=where)


def test_only_columns_whose_values_repeat_get_a_dictionary(lake):
    count = 40_000
    append(lake, pa.table({"id": range(count), "day": [1] * count, "tags": [["a"]] * count}))
    (task,) = load_table(lake).scan().plan_files()
    group = pq.read_metadata(task.file.file_path.removeprefix("file://")).row_group(0)
    assert [group.column(at).has_dictionary_page for at in range(3)] == [False, True, True]


def test_a_table_that_does_not_exist_is_read_with_the_selected_columns(lake):
    table_scan = scan(lake, columns=["k", "v"])
    assert table_scan.to_arrow().to_pydict() == {"k": [], "v": []}
    assert table_scan.to_batches().read_all().to_pydict() == {"k": [], "v": []}
    assert table_scan.to_pandas().to_dict("list") == {"k": [], "v": []}
    for frame in (table_scan.to_polars(), table_scan.to_lazy_polars().collect()):
        assert frame.to_dict(as_series=False) == {"k": [], "v": []}
