"""Manifests record NaNs, since engines delete whole files by bounds that exclude them."""

import math
import random
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.core.tables.steps import append, append_files, create, files, load_table

NAN = math.nan
ROWS = pa.table(
    {
        "id": [1, 2, 3, 4],
        "x": [1.0, 2.0, NAN, None],
        "no nan": pa.array([1.0, 2.0, 3.0, 4.0], pa.float32()),
        "only_nan": [NAN] * 4,
        "s": pa.StructArray.from_arrays(
            [pa.array([NAN, NAN, 1.0, NAN])], ["f"], mask=pa.array([False, True, False, False])
        ),
        "l": [[NAN, NAN], None, [], [None, NAN]],
        "m": pa.array([[(1.0, NAN)], None, [], [(2.0, 2.0)]], pa.map_(pa.float64(), pa.float32())),
    }
)
NAN_COUNTS = {
    "x": 1,
    "no nan": 0,
    "only_nan": 4,
    "s.f": 2,
    "l.element": 3,
    "m.key": 0,
    "m.value": 1,
}


def get_metric(lake, name):
    (data_file,) = files(lake)
    schema = load_table(lake).schema()
    return {schema.find_column_name(key): value for key, value in getattr(data_file, name).items()}


@pytest.mark.parametrize("is_external", [False, True])
def test_nans_are_counted_at_every_level_and_left_out_of_bounds(lake, tmp_path, is_external):
    if is_external:
        pq.write_table(ROWS, path := tmp_path / "export.parquet", row_group_size=3)
        append_files(lake, path, copy=False)
        assert [file.file_path for file in files(lake)] == [f"file://{path}"]
    else:
        append(lake, ROWS)
    assert get_metric(lake, "nan_value_counts") == NAN_COUNTS
    for name, expected in (("lower_bounds", 1.0), ("upper_bounds", 2.0)):
        bounds = get_metric(lake, name)
        assert struct.unpack("<d", bounds["x"]) == (expected,)
        assert "only_nan" not in bounds


def test_each_file_counts_its_own_nans(lake):
    generator = random.Random(0)
    values = [generator.choice([NAN, None, 1.0]) for _ in range(300)]
    rows = pa.table({"k": [generator.randrange(5) for _ in values], "l": [[x] for x in values]})
    create(lake, rows.schema, ("k", "identity"))
    append(lake, pa.RecordBatchReader.from_batches(rows.schema, rows.to_batches(7)))
    field_id = load_table(lake).schema().find_field("l.element").field_id
    nan_keys = [key for key, x in zip(rows["k"].to_pylist(), values, strict=True) if x is NAN]
    actual = {file.partition[0]: file.nan_value_counts[field_id] for file in files(lake)}
    assert actual == {key: nan_keys.count(key) for key in range(5)}


@pytest.mark.parametrize("format_version", ["1", "2"])
def test_a_manifest_records_whether_a_partition_value_is_nan(lake, format_version):
    schema = pa.schema({"x": pa.float64()})
    create(lake, schema, ("x", "identity"), **{"format-version": format_version})
    append(lake, {"x": [NAN, 0.1]})
    append(lake, {"x": [3.0]})
    table = load_table(lake)
    summaries = [
        manifest.partitions[0] for manifest in table.current_snapshot().manifests(table.io)
    ]
    assert {(item.contains_nan, item.lower_bound, item.upper_bound) for item in summaries} == {
        (True, struct.pack("<d", 0.1), struct.pack("<d", 0.1)),
        (False, struct.pack("<d", 3.0), struct.pack("<d", 3.0)),
    }
