"""The two data sets. Each has a year of `date`s and a unique `id`."""

import functools
import random
from datetime import date, timedelta

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from example_repo import source

FIRST_DAY = date(2013, 1, 1)
DAYS = [str(FIRST_DAY + timedelta(days=day)) for day in range(365)]


@functools.cache
def load_flights() -> pa.Table:
    """336,776 rows of 21 narrow columns."""
    frame = source.read("flights.csv.zip").with_columns(date=pl.date("year", "month", "day"))
    return convert_to_arrow(frame.sort("date").with_columns(id=pl.int_range(pl.len())))


@functools.cache
def generate_wide_rows() -> pa.Table:
    """36,500 seeded rows of 66 columns, with long strings, a struct and a list."""
    count, generator = 100 * len(DAYS), random.Random(7)
    words = [
        "".join(generator.choices("etaoinshrdlu", k=generator.randint(2, 10))) for _ in range(5000)
    ]

    def generate_texts(length):
        return [" ".join(generator.choices(words, k=length)) for _ in range(count)]

    columns = {
        "id": range(count),
        "date": [FIRST_DAY + timedelta(days=row // 100) for row in range(count)],
        "title": generate_texts(8),
        "body": generate_texts(120),
        "author": [{"name": name, "age": generator.randint(18, 90)} for name in generate_texts(2)],
        "tags": [text.split() for text in generate_texts(5)],
    }
    for number in range(30):
        columns[f"score_{number}"] = [round(generator.gauss(), 3) for _ in range(count)]
        columns[f"count_{number}"] = [int(generator.expovariate(0.01)) for _ in range(count)]
    return pa.table(columns)


DATASETS = {"flights": load_flights, "wide": generate_wide_rows}


def repeat_rows(rows: pa.Table, times: int) -> pa.Table:
    return pa.concat_tables([rows] * times).combine_chunks()


def offset_ids(rows: pa.Table, offset: int) -> pa.Table:
    """Changes every row, since Orca skips a replace that changes none."""
    return rows.set_column(rows.column_names.index("id"), "id", pc.add(rows["id"], offset))


def select_days(rows: pa.Table, day_count: int) -> pa.Table:
    return rows.filter(pc.field("date") < FIRST_DAY + timedelta(days=day_count)).combine_chunks()


def split_by_day(rows: pa.Table) -> dict[str, pa.Table]:
    days, start = {}, 0
    for day_count in rows["date"].value_counts().to_pylist():
        days[str(day_count["values"])] = rows.slice(start, day_count["counts"])
        start += day_count["counts"]
    return days


def generate_changes(rows: pa.Table, count: int, seed: int) -> pa.Table:
    """Rows to upsert: half update rows from all over the table, and half are new."""
    row_indexes = random.Random(seed).sample(range(rows.num_rows), count)
    ids = [
        row if index % 2 else (seed + 1) * rows.num_rows + row
        for index, row in enumerate(row_indexes)
    ]
    sampled_rows = rows.take([(row + 1) % rows.num_rows for row in row_indexes])
    return sampled_rows.set_column(sampled_rows.column_names.index("id"), "id", pa.array(ids))


def convert_to_arrow(frame: pl.DataFrame) -> pa.Table:
    rows = frame.to_arrow()
    fields = [(f.name, pa.string() if f.type == pa.large_string() else f.type) for f in rows.schema]
    return rows.cast(pa.schema(fields))
