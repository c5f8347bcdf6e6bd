import datetime as dt
import random
from pathlib import Path

import daft
import pyarrow as pa
import pytest

from orca_core import errors, tables
from orca_core.iceberg.file_io import get_local_path
from tests.support.steps import SOURCE, TABLE, make_keyed_rows, run_attempt


def test_filter_skips_files(lake):
    with run_attempt(lake, "run") as ctx:
        tables.append(ctx, SOURCE, make_keyed_rows(a=1, b=2), partition_spec=["k"])
        frame = tables.scan(ctx, SOURCE).to_daft()
    for task in lake.catalog.load_table(SOURCE).scan(row_filter="k = 'b'").plan_files():
        Path(get_local_path(task.file.file_path)).unlink()
    assert frame.where("k = 'a'").select("v").to_pydict() == {"v": [1]}
    assert frame.where("v < 2 AND length(k) = 1").count_rows() == 1
    with pytest.raises(Exception, match=r"\.parquet"):
        frame.collect()


def test_filters_select_the_same_rows_as_on_a_frame_in_memory(lake):
    rows = pa.table(
        {
            "id": range(4),
            "v": pa.array([1, 2, 3, None], pa.int32()),
            "k": ["it's", "B", None, "é"],
            "day": [dt.date(2024, 1, day) for day in (1, 2, 3, 4)],
        }
    )
    with run_attempt(lake, "run") as ctx:
        tables.append(ctx, SOURCE, rows, partition_spec=["id"])
        frame = tables.scan(ctx, SOURCE).to_daft()
    v, k, day = map(daft.col, ["v", "k", "day"])
    conditions = [
        *(v == 2, v < 2**40, v >= 1.5, v.is_null(), v + 1 > 3, v.is_in([1, 3]), v > daft.col("id")),
        *(k == "it's", k > "a", v.cast(daft.DataType.string()) == "1", day <= dt.date(2024, 1, 2)),
    ]
    generator = random.Random(0)
    pairs = [generator.sample(conditions, 2) for _ in range(6)]
    for where in [*conditions, *(c for a, b in pairs for c in (a & b, a | b, ~a & b))]:
        expected = daft.from_arrow(rows).where(where).to_pydict()["id"]
        assert sorted(frame.where(where).select("id").to_pydict()["id"]) == expected, where


def test_python_objects_are_rejected(lake):
    with run_attempt(lake, "run") as ctx, pytest.raises(errors.SchemaMismatch, match='"v"'):
        tables.append(ctx, TABLE, daft.from_pydict({"v": [object()]}))
