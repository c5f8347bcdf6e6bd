from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyiceberg.transforms import DayTransform, IdentityTransform, MonthTransform

from orca_core import Partitions, Window, tables
from orca_core.errors import (
    InvalidPartition,
    RowsOutsidePartition,
    SchemaMismatch,
    UnsupportedTable,
)
from tests.core.tables.steps import (
    T,
    append,
    by_time,
    create,
    day,
    files,
    get_data_paths,
    load_table,
    read,
    replace,
    scan,
    step,
)
from tests.support.rows import find_orphan_files, get_snapshots, read_column

DAYS = [f"2024-01-0{number}" for number in range(1, 6)]
BERLIN = ZoneInfo("Europe/Berlin")


def build_dated_rows(keys, values):
    return {"d": [key and date.fromisoformat(key) for key in keys], "v": values}


def test_a_range_of_days_is_replaced_in_one_snapshot(lake):
    replace(lake, build_dated_rows(DAYS, [1, 2, 3, 4, 5]), keys=DAYS, partition_by="d")
    replace(lake, build_dated_rows([DAYS[0], DAYS[2]], [10, 30]), keys=DAYS[:3], partition_by="d")
    assert read_column(lake, T) == [4, 5, 10, 30]
    assert len(get_snapshots(lake, T)) == 2


def test_keys_of_two_dimensions_replace_their_own_cells_only(lake):
    cells = [(key, region) for key in DAYS[:2] for region in ("eu", "us")]
    rows = {**build_dated_rows([key for key, _ in cells], [1, 2, 3, 4]), "r": [r for _, r in cells]}
    replace(lake, rows, keys=["|".join(cell) for cell in cells], partition_by=["d", "r"])
    diagonal = [f"{DAYS[0]}|eu", f"{DAYS[1]}|us"]
    replace(
        lake,
        {**build_dated_rows(DAYS[:1], [10]), "r": ["eu"]},
        keys=diagonal,
        partition_by=["d", "r"],
    )
    assert read_column(lake, T) == [2, 3, 10]


@pytest.mark.parametrize(("stray", "shown"), [(DAYS[1], "d=2024-01-02"), (None, "d=null")])
def test_a_row_outside_the_partition_is_rejected_with_a_count_and_an_example(lake, stray, shown):
    replace(lake, build_dated_rows(DAYS[:1], [1]), keys=DAYS[:1], partition_by="d")
    with pytest.raises(RowsOutsidePartition, match=f"1 of 2 rows.*{shown}"):
        replace(lake, build_dated_rows([DAYS[0], stray], [2, 3]), keys=DAYS[:1], partition_by="d")
    assert read_column(lake, T) == [1]
    assert find_orphan_files(lake, T) == []


EMPTY_OUTPUTS = {
    "filtered": pa.table(build_dated_rows(DAYS[:1], [1]))[:0],
    "pandas": pd.DataFrame(),
    "pandas with names": pd.DataFrame(columns=["d", "v"]),
    "mistyped": pd.DataFrame({"d": [], "v": [], "other": []}),
    "polars": pl.DataFrame(),
    "lazy": pl.LazyFrame(),
    "lazy and mistyped": pl.LazyFrame(schema={"v": pl.String}),
}


@pytest.mark.parametrize("mode", ["error", "update"])
@pytest.mark.parametrize("empty", EMPTY_OUTPUTS.values(), ids=EMPTY_OUTPUTS)
def test_an_empty_output_empties_its_partition_and_keeps_the_schema(lake, empty, mode):
    replace(lake, build_dated_rows(DAYS[:2], [1, 2]), keys=DAYS[:2], partition_by="d")
    before = load_table(lake).schema()
    replace(lake, empty, keys=DAYS[:1], partition_by="d", schema_update_mode=mode)
    assert read_column(lake, T) == [2]
    assert load_table(lake).schema() == before


def steps_of(start, count, length):
    return [(start.astimezone(UTC) + n * length).astimezone(start.tzinfo) for n in range(count + 1)]


def build_local_times(zone, *days):
    return [datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)) for text in days]


SCHEDULES = {
    "spring": build_local_times(
        "Europe/Berlin", "2024-03-30", "2024-03-31", "2024-04-01", "2024-04-02"
    ),
    "autumn": build_local_times(
        "Europe/Berlin", "2024-10-26", "2024-10-27", "2024-10-28", "2024-10-29"
    ),
    "repeated hour": steps_of(datetime(2024, 10, 27, 1, tzinfo=BERLIN), 4, timedelta(hours=1)),
    "half-hour shift": build_local_times(
        "Australia/Lord_Howe", "2024-04-06", "2024-04-07", "2024-04-08"
    ),
    "no midnight": build_local_times("America/Santiago", "2024-09-07", "2024-09-08", "2024-09-09"),
    "quarter hours": steps_of(
        build_local_times("Asia/Kathmandu", "2024-01-01")[0], 4, timedelta(minutes=15)
    ),
    "working days": build_local_times("UTC", "2024-01-04T06", "2024-01-05T06", "2024-01-08T06"),
    "weeks": build_local_times("America/New_York", "2023-12-24", "2023-12-31", "2024-01-07"),
    "months": build_local_times("Asia/Tokyo", "2024-01-01", "2024-02-01", "2024-03-01"),
    "years round 1970": build_local_times(
        "Pacific/Auckland", "1969-01-01", "1970-01-01", "1971-01-01"
    ),
}


@pytest.mark.parametrize("bounds", SCHEDULES.values(), ids=SCHEDULES)
def test_every_row_lands_once_on_any_schedule_also_on_a_rerun(lake, bounds):
    windows = [Window(start.isoformat(), start, end) for start, end in pairwise(bounds)]

    def edges(chosen, value):
        tick = timedelta(microseconds=1)
        times = [t for w in chosen for t in (w.start.astimezone(UTC), w.end.astimezone(UTC) - tick)]
        return {"ts": times, "v": [value] * len(times)}

    replace(lake, edges(windows, -1), partition_by=by_time("ts", *windows))
    for number, window in enumerate(windows):
        for _ in range(2):
            replace(lake, edges([window], number), partition_by=by_time("ts", window))
    for number, window in enumerate(windows):
        assert read(lake, partition_by=by_time("ts", window)).to_pydict() == edges([window], number)
    assert len(read_column(lake, T)) == 2 * len(windows)


SPELLINGS = {
    "timestamptz": lambda start: start.astimezone(UTC),
    "date": lambda start: start.date(),
    "string": lambda start: start.strftime("%Y-%m-%d"),
    "integer": lambda start: int(start.strftime("%Y%m%d")),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_days_and_months_are_found_in_any_column_that_can_hold_them(lake, spell):
    days = [day(key, "Europe/Berlin") for key in ("2024-03-01", "2024-03-31", "2024-04-01")]
    rows = {"t": [spell(item.start) for item in days], "v": [1, 2, 3]}
    replace(lake, rows, partition_by=by_time("t", *days))
    replace(lake, {"t": [spell(days[1].start)], "v": [20]}, partition_by=by_time("t", days[1]))
    assert read_column(lake, T) == [1, 3, 20]
    march = by_time("t", day("2024-03-01", "Europe/Berlin", days=31))
    assert sorted(read(lake, partition_by=march)["v"].to_pylist()) == [1, 20]


@pytest.mark.parametrize("values", [["2024-01", "2024-02"], [202401, 202402]])
def test_a_window_that_reaches_into_the_next_month_leaves_that_key_alone(lake, values):
    bounds = pairwise(build_local_times("UTC", "2024-01-15", "2024-02-15", "2024-03-15"))
    months = [Window(f"{start:%Y-%m}", start, end, "%Y-%m") for start, end in bounds]
    replace(lake, {"t": values, "v": [1, 2]}, partition_by=by_time("t", *months))
    replace(lake, {"t": values[:1], "v": [10]}, partition_by=by_time("t", months[0]))
    assert read_column(lake, T) == [2, 10]


def test_keys_whose_digits_repeat_are_rejected_on_an_integer_column(lake):
    with pytest.raises(InvalidPartition, match=r'"t".*%Y %b %d'):
        replace(
            lake, {"t": [20241]}, partition_by=by_time("t", day("2024 Jan 01", format="%Y %b %d"))
        )


def test_a_naive_timestamp_needs_its_zone_named_unless_the_partitions_are_in_utc(lake):
    rows = {"ts": [datetime(2024, 1, 1, 23, 30)], "v": [1]}
    first, second = (day(key, "Europe/Berlin") for key in DAYS[:2])
    with pytest.raises(InvalidPartition, match="column_timezone"):
        replace(lake, rows, partition_by=by_time("ts", first))
    replace(lake, rows, partition_by=by_time("ts", day(DAYS[0])))
    for zone, counts in {"UTC": [0, 1], "Europe/Berlin": [1, 0]}.items():
        asked = (by_time("ts", window, column_timezone=zone) for window in (first, second))
        assert [read(lake, partition_by=item).num_rows for item in asked] == counts


def test_the_repeated_hour_is_rejected_on_a_column_that_cannot_tell_the_two_apart(lake):
    start, end = SCHEDULES["repeated hour"][2:4]
    second = Window("2024-10-27-02:00+0100", start, end, "%Y-%m-%d-%H:%M")
    for value in (datetime(2024, 10, 27, 2), 202410270200):
        with pytest.raises(InvalidPartition, match='"t"'):
            replace(
                lake, {"t": [value]}, partition_by=by_time("t", second, column_timezone=BERLIN.key)
            )


def test_hours_are_rejected_on_a_date_column(lake):
    with pytest.raises(InvalidPartition, match=r'2024-01-01T09.*"d"'):
        replace(lake, build_dated_rows(DAYS[:1], [1]), keys=["2024-01-01T09"], partition_by="d")


TYPED_KEYS = {
    "integer": (["1", "-2"], pa.array([1, -2], pa.int32())),
    "boolean": (["True", "false"], pa.array([True, False])),
    "decimal": (["1.5", "-20"], pa.array([Decimal("1.50"), Decimal("-20.00")])),
    "time": (["09:30", "00:00"], pa.array([time(9, 30), time(0)])),
    "uuid": ([str(UUID(int=1)), UUID(int=2).hex], pa.array([UUID(int=1), UUID(int=2)], pa.uuid())),
    "month of dates": (["2024-02", "2024-03"], pa.array([date(2024, 2, 29), date(2024, 3, 1)])),
    "as pandas prints": (
        ["2024-01-01 09:00:00", "2024-01-01T09:00:01"],
        pa.array([datetime(2024, 1, 1, 9), datetime(2024, 1, 1, 9, 0, 1)]),
    ),
    "categorical": (["a", "b"], pa.array(["a", "b"]).dictionary_encode()),
}


@pytest.mark.parametrize(("keys", "values"), TYPED_KEYS.values(), ids=TYPED_KEYS)
def test_plain_keys_are_read_as_values_of_their_column(lake, keys, values):
    replace(lake, {"k": values, "v": [1, 2]}, keys=keys, partition_by="k")
    replace(lake, {"k": values[1:], "v": [20]}, keys=keys[1:], partition_by="k")
    assert read_column(lake, T) == [1, 20]
    second = scan(lake, keys=keys[1:], partition_by="k")
    assert second.to_arrow()["v"].to_pylist() == [20]
    if values.type == pa.uuid():
        with pytest.raises(UnsupportedTable, match="UUID"):
            second.to_iceberg()
    else:
        assert second.to_iceberg().to_arrow()["v"].to_pylist() == [20]


def test_two_keys_for_the_same_rows_are_rejected(lake):
    with pytest.raises(InvalidPartition, match="mean the same rows"):
        replace(lake, {"k": [7]}, keys=["007", "7"], partition_by="k")
    alone = Partitions(("k",), {"7": ("7",)}, all_keys=lambda _: ["x", "007", "7"])
    with pytest.raises(InvalidPartition, match='"7" and "007"'):
        replace(lake, {"k": [7]}, partition_by=alone)


@pytest.mark.parametrize("value", [1, 1.5, date(2024, 1, 1), [1]])
def test_a_key_that_its_column_cannot_hold_is_rejected_by_name(lake, value):
    with pytest.raises(InvalidPartition, match='olumn "k"'):
        replace(lake, {"k": [value]}, keys=["north"], partition_by="k")
    assert not lake.catalog.table_exists(T)


def test_a_misspelt_partition_column_is_rejected_with_the_nearest(lake):
    with pytest.raises(SchemaMismatch, match='Did you mean "region"'):
        replace(lake, {"region": ["eu"]}, keys=["eu"], partition_by="regoin")


ODD_KEYS = [
    *(
        "O'Hare",
        'say "hi"',
        "a,b",
        "a|b",
        "a/b",
        "../../up",
        "a=b",
        "100%",
        "%2C",
        "a b",
        " a",
        "a",
    ),
    *("A", "null", "__HIVE_DEFAULT_PARTITION__", "*", "[x]", "a?b#c", "back\\slash", "two\nlines"),
    *("é", "e\u0301", "東京", "🐋", "x' OR '1'='1", "k" * 600 + "1", "k" * 600 + "2"),
]


@pytest.mark.parametrize("name", ["k", "a.b c/é", "n" * 300])
def test_keys_and_column_names_are_values_and_never_text_in_a_filter_or_path(lake, name):
    replace(lake, {name: ODD_KEYS, "v": [-1] * len(ODD_KEYS)}, keys=ODD_KEYS, partition_by=name)
    odd = ODD_KEYS[::2]
    replace(lake, {name: odd, "v": list(range(len(odd)))}, keys=odd, partition_by=name)
    assert read_column(lake, T) == [-1] * (len(ODD_KEYS) - len(odd)) + list(range(len(odd)))
    with step(lake) as ctx:
        for number, key in enumerate(odd):
            key_scan = tables.scan(ctx, T, partition_by=Partitions.from_keys(name, [key]))
            assert key_scan.to_polars().rows() == [(key, number)]
    selected_rows = scan(lake, keys=odd, partition_by=name).to_iceberg().to_arrow()
    assert sorted(selected_rows[name].to_pylist()) == sorted(odd)
    directories = {Path(path).parent.parent for path in get_data_paths(lake)}
    assert directories == {Path(load_table(lake).location()) / "data"}


def test_a_step_that_reads_its_own_previous_day_gets_nothing_on_the_first(lake):
    assert read(lake, partition_by=by_time("d")).num_rows == 0
    assert scan(lake, partition_by=by_time("d", day(DAYS[0]))).to_polars().is_empty()
    assert scan(lake, partition_by=by_time("d")).to_pandas().empty


@pytest.mark.parametrize("partitioned", [True, False])
def test_an_input_is_exactly_the_partitions_asked_for(lake, partitioned):
    append(
        lake,
        build_dated_rows(DAYS, [0, 1, 2, 3, 4]),
        keys=DAYS,
        partition_by="d" if partitioned else None,
    )
    for chosen in ([], [1], [0, 2, 4], [0, 1, 2, 3, 4]):
        result = scan(
            lake, partition_by=by_time("d", *(day(DAYS[n]) for n in chosen)), columns=["v"]
        )
        for rows in (
            result.to_arrow(),
            result.to_batches().read_all(),
            result.to_iceberg().to_arrow(),
        ):
            assert rows.column_names == ["v"]
            assert sorted(rows["v"].to_pylist()) == chosen
        assert sorted(result.to_lazy_polars().collect()["v"]) == chosen


def test_two_thousand_scattered_keys_make_one_input(lake):
    days = [date(2010, 1, 1) + timedelta(days=n) for n in range(4000)]
    append(lake, {"ts": [datetime.combine(d, time(12)) for d in days], "v": list(range(4000))})
    result = scan(lake, keys=[d.isoformat() for d in days[::2]], partition_by="ts")
    for rows in (result.to_arrow(), result.to_iceberg().to_arrow()):
        assert rows["v"].to_pylist() == list(range(0, 4000, 2))


def test_a_day_is_replaced_in_a_table_with_a_layout_of_its_own(lake):
    times = [datetime(2024, 1, number, 12) for number in (1, 1, 2, 2)]
    rows = pa.table({"source": ["a", "b", "a", "b"], "ts": times, "v": [1, 2, 3, 4]})
    table = create(lake, rows.schema, ("source", IdentityTransform()), ("ts", DayTransform()))
    table.append(rows)
    before = get_data_paths(lake)
    replace(lake, rows[:1].set_column(2, "v", [[10]]), partition_by=by_time("ts", day(DAYS[0])))
    assert read_column(lake, T) == [3, 4, 10]
    assert load_table(lake).spec() == table.spec()
    assert len(before & get_data_paths(lake)) == 2


def test_rows_written_under_an_older_spec_are_replaced_too(lake):
    table = create(lake, pa.table(build_dated_rows(DAYS, [0] * 5)).schema)
    table.append(pa.table(build_dated_rows(DAYS[:2], [1, 2])))
    table.update_spec().add_field("d", MonthTransform()).commit()
    table.append(pa.table(build_dated_rows(DAYS[:2], [3, 4])))
    options = {"keys": DAYS[:1], "partition_by": "d"}
    with pytest.raises(InvalidPartition, match=r"day\(d\)"):
        replace(
            lake, build_dated_rows(DAYS[:1], [10]), **options, partition_spec_update_mode="error"
        )
    replace(lake, build_dated_rows(DAYS[:1], [10]), **options, partition_spec_update_mode="update")
    assert read_column(lake, T) == [2, 4, 10]
    assert [str(field.transform) for field in load_table(lake).spec().fields] == ["day"]
    assert {file.spec_id for file in files(lake)} == {load_table(lake).spec().spec_id}


def test_a_field_of_a_struct_can_hold_the_keys(lake):
    rows = {"s": [{"k": "a"}, {"k": "b"}], "v": [1, 2]}
    replace(lake, rows, keys=["a", "b"], partition_by="s.k")
    replace(lake, {"s": [{"k": "a"}], "v": [10]}, keys=["a"], partition_by="s.k")
    assert read_column(lake, T) == [2, 10]
    with pytest.raises(RowsOutsidePartition):
        replace(lake, {"s": [{"k": "a"}, None], "v": [1, 2]}, keys=["a"], partition_by="s.k")


@pytest.mark.parametrize("in_order", [True, False])
def test_a_frame_that_is_sorted_in_portions_gives_each_partition_one_file(
    lake, monkeypatch, in_order
):
    monkeypatch.setattr("orca_core.iceberg.parquet.partitioner._SORT_BATCH_BYTES", 1000)
    frame = pa.table({"k": [str(v * 7 % 20) for v in range(500)], "v": range(500)})
    keys = [str(key) for key in range(20)]
    with lake.run("p", partitions=keys) as run, run.step("s", replaces=["l.t"]) as ctx:
        tables.append(ctx, "l.t", frame.sort_by("k") if in_order else frame, partition_by="k")
    table = lake.catalog.load_table("l.t")
    assert len(table.scan().plan_files()) == 20
    for key in keys:
        result = table.scan(f"k = '{key}'").to_arrow()["v"].to_pylist()
        assert result == [v for v in range(500) if str(v * 7 % 20) == key]
