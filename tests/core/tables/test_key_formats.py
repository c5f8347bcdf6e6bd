"""A partition of a string or integer column has the key's rows, or is rejected."""

import random
import re
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from orca_core import Partitions, Window
from orca_core.errors import InvalidPartition
from tests.core.tables.steps import append, by_time, day, read, replace

START = datetime(2024, 1, 1, tzinfo=UTC)
TIMES = [START + timedelta(days=days, hours=hours) for days in range(3) for hours in (0, 5)]
STRING_FORMATS = [
    *("%Y-%m-%d", "%Y%m%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S.%f%z", "%Y-%m-%d-%H:%M"),
    *("%Y/%m/%d", "%m/%d/%Y", "%d.%m.%y", "%b %d, %Y", "%Y-%-m-%-d", "%Y-%m-%d ", "%G-W%V-%u"),
]
ENCODERS = {
    **{text: lambda instant, text=text: instant.strftime(text) for text in STRING_FORMATS},
    **{
        f"int({text})": lambda instant, text=text: int(instant.strftime(text))
        for text in ("%Y%m%d", "%Y%m%d%H", "%y%m%d", "%d%m%Y", "%Y%j")
    },
    "epoch days": lambda instant: int(instant.timestamp()) // 86_400,
    "epoch seconds": lambda instant: int(instant.timestamp()),
    "epoch milliseconds as text": lambda instant: str(int(instant.timestamp()) * 1000),
}
SECOND_DAY = {
    "plain": Partitions.from_keys("t", ["2024-01-02"]),
    "window": by_time("t", day("2024-01-02")),
    "compact window": by_time("t", day("20240102", format="%Y%m%d")),
    "window with hours": by_time("t", day("2024-01-02-00:00", format="%Y-%m-%d-%H:%M")),
}
MATCHING_KEYS = {
    "%Y-%m-%d": {"plain", "window"},
    "%Y%m%d": {"compact window"},
    "int(%Y%m%d)": {"plain", "window", "compact window"},
}


@pytest.mark.parametrize("name", ENCODERS)
def test_a_read_has_the_rows_of_the_key_or_names_a_value(lake, name):
    values, generator = list(map(ENCODERS[name], TIMES)), random.Random(name)
    options = generator.choice([{}, {"partition_spec": ["t"]}])
    size = generator.choice([1, 2, 6])
    for start in range(0, 6, size):
        rows = {"t": values[start : start + size], "v": range(start, start + size)}
        append(lake, rows, **options)
    for key_name, partitions in SECOND_DAY.items():
        if key_name in MATCHING_KEYS.get(name, ()):
            assert sorted(read(lake, partition_by=partitions)["v"].to_pylist()) == [2, 3]
            continue
        any_value = "|".join(re.escape(repr(value)) for value in values)
        with pytest.raises(InvalidPartition, match=f'"t".*({any_value}).*%Y'):
            read(lake, partition_by=partitions)


@pytest.mark.parametrize("partition_spec", [[], ["t"]])
def test_one_value_in_another_format_is_found_between_valid_bounds(lake, partition_spec):
    values = ["2024-01-01", "2024-01-02", "2024-01-02T05:00:00", "2024-01-03"]
    append(lake, {"t": values}, partition_spec=partition_spec)
    with pytest.raises(InvalidPartition, match="2024-01-02T05:00:00"):
        read(lake, partition_by=SECOND_DAY["window"])
    with pytest.raises(InvalidPartition, match="2024-01-02T05:00:00"):
        replace(lake, {"t": ["2024-01-02"]}, partition_by=SECOND_DAY["window"])
    assert sorted(read(lake)["t"].to_pylist()) == values


@pytest.mark.parametrize("values", [["2024-01-02", "unknown", "", None], [20240102, 0, -1, None]])
def test_markers_of_a_missing_time_are_in_no_partition(lake, values):
    append(lake, {"t": values})
    assert read(lake, partition_by=SECOND_DAY["window"])["t"].to_pylist() == values[:1]


def test_hourly_keys_select_their_own_values_across_a_repeated_hour(lake):
    keys = ["2024-10-27-01:00", "2024-10-27-02:00", "2024-10-27-02:00+0100"]
    append(lake, {"t": keys})
    start = datetime(2024, 10, 26, 23, tzinfo=UTC)
    bounds = [(start + timedelta(hours=n)).astimezone(ZoneInfo("Europe/Berlin")) for n in range(4)]
    for key, (low, high) in zip(keys, pairwise(bounds), strict=True):
        window = Window(key, low, high, "%Y-%m-%d-%H:%M")
        assert read(lake, partition_by=by_time("t", window))["t"].to_pylist() == [key]
    whole_day = day("2024-10-27-00:00", "Europe/Berlin", format="%Y-%m-%d-%H:%M")
    with pytest.raises(InvalidPartition, match=r"2024-10-27-0[12]:00"):
        read(lake, partition_by=by_time("t", whole_day))


@pytest.mark.parametrize("key", ["2024", "202401", "2024-01", "20240102"])
def test_a_plain_period_is_rejected_on_a_column_of_iso_dates(lake, key):
    append(lake, {"t": ["2024-01-02"]})
    with pytest.raises(InvalidPartition, match="2024-01-02"):
        read(lake, keys=[key], partition_by="t")


def test_an_id_that_resembles_a_year_is_a_plain_key(lake):
    append(lake, {"t": [2024, 7, 123456789]})
    assert read(lake, keys=["2024"], partition_by="t")["t"].to_pylist() == [2024]
