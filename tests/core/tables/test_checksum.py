"""Row comparison agrees with `collections.Counter` for every column type."""

import math
import random
from collections import Counter
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from orca_core.iceberg.arrow import buckets, checksum
from orca_core.iceberg.arrow.checksum import compute_row_checksum, contains_rows

COLUMNS = {
    "boolean": (pa.bool_(), [False, True]),
    "int": (pa.int32(), [0, -1, -2, 29, 2**31 - 1]),
    "long": (pa.int64(), [0, -1, -2, 29, -(2**63), 2**63 - 1]),
    "float": (pa.float32(), [0.0, -0.0, 1.5, math.nan]),
    "double": (pa.float64(), [0.0, -0.0, math.inf, math.nan, 5e-324]),
    "decimal": (pa.decimal128(38, 2), [Decimal(0), Decimal("-0.01"), Decimal(10**30)]),
    "date": (pa.date32(), [date(1970, 1, 1), date(1969, 12, 31)]),
    "time": (pa.time64("us"), [time(0), time(0, 0, 0, 1)]),
    "timestamp": (pa.timestamp("us"), [datetime(1970, 1, 1), datetime(9999, 1, 1)]),
    "timestamptz": (pa.timestamp("us", "UTC"), [datetime(y, 1, 1, tzinfo=UTC) for y in (1, 1970)]),
    "string": (pa.string(), ["", "None", "a", "é"]),
    "binary": (pa.binary(), [b"", b"\0", b"\0\0"]),
    "fixed": (pa.binary(2), [b"\0\0", b"ab"]),
    "uuid": (pa.uuid(), [UUID(int=0), UUID(int=1)]),
    "list": (pa.list_(pa.float64()), [[], [None], [math.nan], [1.0, 2.0], [2.0, 1.0]]),
    "struct": (pa.struct({"a": pa.int64(), "b": pa.int64()}), [{}, {"a": 1}, {"b": 1}]),
    "map": (pa.map_(pa.string(), pa.int64()), [[], [("k", None)], [("k", 1)]]),
}


@pytest.fixture(params=[False, True], ids=["in memory", "spilled"])
def bucket_size(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(buckets, "MAX_BUCKET_SIZE", 3)
        monkeypatch.setattr(checksum, "_HASH_BATCH_SIZE", 4)


def build_tables(rows, types, rng):
    """Returns `rows` shuffled and split into two tables, the first of which may be empty."""
    rows = rng.sample(rows, len(rows))
    columns = [pa.array([row[index] for row in rows], type_) for index, type_ in enumerate(types)]
    table = pa.table(columns, names=[f"c{index}" for index in range(len(types))])
    offset = rng.randint(0, len(rows))
    return [table[:offset], table[offset:]]


@pytest.mark.usefixtures("bucket_size")
@pytest.mark.parametrize("column_type", COLUMNS)
def test_rows_compare_as_multisets(column_type):
    rng = random.Random(column_type)
    outcomes = set()
    for _ in range(40):
        # Two columns of one type detect a hash that ignores the column order.
        names = [column_type, column_type, rng.choice(list(COLUMNS))][: rng.randint(1, 3)]
        types = [COLUMNS[name][0] for name in names]
        domains = [[None, *COLUMNS[name][1]] for name in names]
        left = [tuple(map(rng.choice, domains)) for _ in range(rng.randint(1, 8))]
        right = left[rng.choice([0, 0, 1, len(left)]) :]
        other_rows = [rng.choice(left), tuple(map(rng.choice, domains))]
        if len(names) == 2:
            other_rows.append(left[0][::-1])
        right += rng.sample(other_rows, rng.randint(0, 1))
        left_counts, right_counts = Counter(map(repr, left)), Counter(map(repr, right))
        left_tables, right_tables = build_tables(left, types, rng), build_tables(right, types, rng)

        is_subset = contains_rows(left_tables, right_tables, len(left) + len(right))
        is_equal = compute_row_checksum(left_tables) == compute_row_checksum(right_tables)
        expected = right_counts <= left_counts, right_counts == left_counts
        assert (is_subset, is_equal) == expected, (left, right)
        assert compute_row_checksum(left_tables)[0] == len(left)
        outcomes.add(expected)
    assert outcomes == {(True, True), (True, False), (False, False)}
