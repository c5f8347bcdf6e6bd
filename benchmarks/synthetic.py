"""Seeded tables of any length. Each has a unique `id`, and a `month` with 84 interleaved values."""

import numpy as np
import polars as pl
import pyarrow as pa

from benchmarks.data import convert_to_arrow

MONTH_COUNT = 84


def generate_line_items(ids: np.ndarray, seed: int) -> pa.Table:
    """17 columns like those of TPC-H's `lineitem`, in the order of `ids`."""
    generator, count = np.random.default_rng(seed), len(ids)

    def draw_integers(low, high):
        return pl.Series(generator.integers(low, high, count))

    def draw_labels(*labels):
        return pl.Series(labels).gather(draw_integers(0, len(labels)))

    days, quantity = draw_integers(0, 30 * MONTH_COUNT), draw_integers(1, 51)
    columns = {
        "id": ids,
        "month": (days // 30).cast(pl.Int32),
        "part_key": draw_integers(0, 200_000),
        "supplier_key": draw_integers(0, 10_000),
        "line_number": draw_integers(1, 8).cast(pl.Int32),
        "quantity": quantity,
        "price": quantity * draw_integers(90_000, 210_000) / 100,
        "discount": draw_integers(0, 11) / 100,
        "tax": draw_integers(0, 9) / 100,
        "return_flag": draw_labels("A", "N", "R"),
        "status": draw_labels("F", "O"),
        "ship_date": (days + 8035).cast(pl.Date),
        "commit_date": (days + draw_integers(8005, 8095)).cast(pl.Date),
        "receipt_date": (days + draw_integers(8036, 8066)).cast(pl.Date),
        "instruction": draw_labels("DELIVER IN PERSON", "COLLECT COD", "NONE", "TAKE BACK RETURN"),
        "ship_mode": draw_labels("AIR", "FOB", "MAIL", "RAIL", "REG AIR", "SHIP", "TRUCK"),
        "comment": _generate_text(generator, count, word_count=4),
    }
    return convert_to_arrow(pl.DataFrame(columns))


def generate_events(ids: np.ndarray, seed: int) -> pa.Table:
    """7 columns with nulls and long strings, shuffled so that no statistics locate an `id`."""
    generator, count = np.random.default_rng(seed), len(ids)
    frame = pl.DataFrame(
        {
            "id": generator.permutation(ids),
            "month": generator.integers(0, MONTH_COUNT, count, np.int32),
            "time": pl.Series(generator.integers(15e14, 17e14, count)).cast(pl.Datetime("us")),
            "session": pl.Series(generator.integers(0, 1 << 62, count)).cast(pl.String),
            "user": generator.zipf(1.3, count) % 1_000_000,
            "duration": generator.exponential(size=count),
            "message": _generate_text(generator, count, word_count=12),
        }
    )
    return convert_to_arrow(frame.with_columns(pl.when(pl.col("user") > 1).then("duration")))


SHAPES = {"line-items": generate_line_items, "events": generate_events}


def sample_ids(row_count: int, sample_count: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(row_count, sample_count, replace=False))


def compute_digest(rows: pa.Table, schema: pa.Schema) -> tuple[int, int]:
    """The row count and a hash of the columns of `schema`, whatever the rows' order."""
    frame = pl.from_arrow(rows.select(schema.names), rechunk=False)
    frame = frame.cast(pl.from_arrow(schema.empty_table()).schema)
    return len(frame), frame.hash_rows().sum()


def _generate_text(generator, count, word_count):
    vocabulary = np.random.default_rng(0)
    words = pl.Series(
        "".join(vocabulary.choice(list("etaoinshrdlu"), vocabulary.integers(3, 10)))
        for _ in range(200)
    )
    columns = [words.gather(generator.integers(0, len(words), count)) for _ in range(word_count)]
    return pl.select(pl.concat_str(columns, separator=" ")).to_series()
