"""Paths and file URIs, as a warehouse and as the files of `append_files`."""

from datetime import date
from pathlib import PureWindowsPath

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO

from orca_core import Lake
from orca_core.errors import RowsOutsidePartition, SchemaMismatch
from orca_core.iceberg import catalogs
from orca_core.iceberg.file_io import get_local_path, parse_local_path, to_local_location
from tests.core.tables.steps import append, append_files, read, scan

URI_FORMS = {
    "path": str,
    "uri": lambda path: path.as_uri(),
    "localhost": lambda path: path.as_uri().replace("file://", "file://localhost"),
    "one slash": lambda path: path.as_uri().replace("file://", "file:"),
}


def write_file(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize("form", URI_FORMS)
@pytest.mark.parametrize("name", ["my lake é", "100%20 #1?"])
def test_a_warehouse_uri_denotes_its_directory(tmp_path, name, form):
    warehouse = tmp_path / "parent" / name
    properties = {"uri": f"sqlite:///{tmp_path}/c.db", "warehouse": URI_FORMS[form](warehouse)}
    catalog = catalogs.named("c", properties) if form == "path" else SqlCatalog("c", **properties)
    with Lake(tmp_path / "lake", catalog=catalog) as lake:
        append(lake, {"v": [1]})
        append_files(lake, URI_FORMS[form](write_file(warehouse / "export.parquet", v=[2])))
        source = scan(lake)
        for frame in (
            source.to_arrow(),
            source.to_pandas(),
            source.to_polars(),
            source.to_lazy_polars().collect(),
            source.to_iceberg().to_arrow(),
        ):
            assert sorted(pa.table(frame)["v"].to_pylist()) == [1, 2]
    assert list(warehouse.parent.iterdir()) == [warehouse]
    assert len(list(warehouse.glob("lake/t/**/*.parquet"))) == 2


def test_a_windows_directory_has_a_location_that_resolves_to_it():
    directory = PureWindowsPath(r"C:\Users\me\my lake")
    location = to_local_location(directory)
    paths = [PyArrowFileIO.parse_location(location)[2], get_local_path(location)]
    paths += map(parse_local_path, [str(directory), "file:///C:/Users/me/my%20lake"])
    assert set(map(PureWindowsPath, paths)) == {directory}


@pytest.mark.parametrize("copy", [True, False])
def test_hive_directories_become_columns(lake, tmp_path, copy):
    paths = [
        write_file(tmp_path / "k=a%2Fb/n=1/day=2024-01-31/zip=007/v=9/f.parquet", v=[1]),
        write_file(tmp_path / "k=__HIVE_DEFAULT_PARTITION__/n=-2/zip=10/f.parquet", v=[2]),
    ]
    append_files(lake, paths, copy=copy)
    assert read(lake).sort_by("v").to_pylist() == [
        {"v": 1, "k": "a/b", "n": 1, "day": date(2024, 1, 31), "zip": "007"},
        {"v": 2, "k": None, "n": -2, "day": None, "zip": "10"},
    ]


def test_hive_values_take_the_types_of_the_table_and_are_validated(lake, tmp_path):
    append(lake, {"k": ["0"], "n": [0], "v": [0]}, keys=["0"], partition_by="k")
    path = write_file(tmp_path / "env=test/K=1/n=07/f.parquet", v=[1])
    with pytest.raises(RowsOutsidePartition, match="k=1"):
        append_files(lake, path, keys=["2"], partition_by="k")
    with pytest.raises(SchemaMismatch, match="n=x"):
        append_files(lake, write_file(tmp_path / "k=1/n=x/f.parquet", v=[1]))
    append_files(lake, path, keys=["1"], partition_by="k")
    assert read(lake, keys=["1"], partition_by="k").to_pylist() == [{"k": "1", "n": 7, "v": 1}]
