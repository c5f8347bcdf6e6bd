"""An argument of the wrong type or value raises an `OrcaError`, never a built-in exception."""

from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from orca_core import OrcaError, Partitions, Window, tables
from orca_core.errors import InvalidOption
from tests.core.tables.steps import T, append, read

ROWS = pa.table({"k": ["a"], "v": [1], "s": [{"x": 1}], "l": [[1]], "t": [datetime(2024, 1, 1)]})
BAD_VALUES = [
    5,
    1.5,
    2**70,
    "",
    "l.element",
    "a\0b",
    b"k",
    [],
    [5],
    ["k", None],
    {1: 2},
    pd.Series([1, 2]),
]
CALLS = {
    "read": (tables.read, {}, [*tables.ReadOptions.__annotations__, "table"]),
    "append": (
        tables.append,
        {"rows": ROWS},
        [*tables.WriteOptions.__annotations__, "rows", "table"],
    ),
    "upsert": (
        tables.upsert,
        {"rows": ROWS, "join_cols": ["k"]},
        ["join_cols", "sequence_by", "delete_when"],
    ),
    "delete": (tables.delete, {}, ["where"]),
    "append_files": (tables.append_files, {}, ["files"]),
}


@pytest.mark.parametrize(("function", "arguments", "names"), CALLS.values(), ids=CALLS)
def test_no_builtin_exception_escapes(lake, function, arguments, names):
    append(lake, ROWS)
    escaped = []
    for name in names:
        with lake.run("p", partitions=["a"], in_memory=True) as run:
            for value in BAD_VALUES:
                try:
                    with suppress(OrcaError), run.step("s", reads=[T], writes=[T]) as ctx:
                        function(ctx, **{"table": T, **arguments, name: value})
                except Exception as error:
                    escaped.append(f"{name}={value!r}: {error!r}")
    assert escaped == [], "\n".join(escaped)


JANUARY, FEBRUARY = (datetime(2024, month, 1, tzinfo=UTC) for month in (1, 2))


@pytest.mark.parametrize(
    "build_partitions",
    [
        lambda: Partitions(("k", "v"), {"a": ("a",)}),
        lambda: Partitions(("k",), {"a": "abc"}),
        lambda: Partitions("k", ["a"]),
        lambda: Partitions(("v",), {"1": (1,)}),
        lambda: Partitions.from_keys(["k", "v"], [1]),
        lambda: Partitions.from_keys("t", ["9999"]),
        lambda: Partitions.from_keys("l.element", ["1"]),
        lambda: Partitions(("t",), {"a": (Window("a", "2024-01-01", "2024-02-01"),)}),
        lambda: Partitions(("t",), {"a": (Window("a", FEBRUARY, JANUARY),)}),
        lambda: Partitions(("t",), {"a": (Window("a", datetime(2024, 1, 1), FEBRUARY),)}),
    ],
)
def test_invalid_partitions_are_rejected(lake, build_partitions):
    append(lake, ROWS)
    with (
        pytest.raises(OrcaError),
        lake.run("p", in_memory=True) as run,
        run.step("s", reads=[T]) as ctx,
    ):
        tables.read(ctx, T, partition_by=build_partitions())


def test_a_snapshot_id_must_be_an_integer(lake):
    snapshot_id = append(lake, ROWS).snapshot_id
    assert read(lake, snapshot_id=np.int64(snapshot_id)).num_rows == 1
    for value in (pd.Series([snapshot_id]), float(snapshot_id), str(snapshot_id), True):
        with pytest.raises(InvalidOption, match="snapshot_id"):
            read(lake, snapshot_id=value)
