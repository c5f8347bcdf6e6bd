"""The local files and directory entries of a commit are on disk before the catalog is updated."""

import errno
import os
import stat
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from pyiceberg.catalog.sql import SqlCatalog

from orca_core import Lake, tables
from orca_core.errors import StorageError
from tests.support.rows import find_orphan_files, read_column

TABLE = "lake.t"
ROWS = pa.table({"k": ["a", "b", "c"], "v": [1, 2, 3]})


@pytest.fixture(params=["embedded", "pyiceberg"])
def lake(request, tmp_path):
    catalog = None
    if request.param == "pyiceberg":
        warehouse = f"file://{tmp_path}/new/warehouse"
        catalog = SqlCatalog("test", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=warehouse)
        catalog.create_namespace("lake")
    with Lake(tmp_path / "lake", catalog=catalog) as opened:
        yield opened


class SyncObserver:
    """Records what each fsync made durable, and keeps a copy at the catalog's update."""

    def __init__(self, lake, monkeypatch):
        self.syncs = []
        self.syncs_at_commit = []
        self._fsync = os.fsync
        monkeypatch.setattr(os, "fsync", self.record_fsync)
        sa.event.listen(lake.catalog.engine, "before_cursor_execute", self.record_statement)

    def record_fsync(self, descriptor):
        status = os.fstat(descriptor)
        is_directory = stat.S_ISDIR(status.st_mode)
        content = os.listdir(descriptor) if is_directory else [status.st_size]  # noqa: PTH208
        self._fsync(descriptor)
        self.syncs.append((status.st_ino, content))

    def record_statement(self, _connection, _cursor, statement, *_):
        if statement.startswith(("INSERT INTO iceberg_tables", "UPDATE iceberg_tables")):
            self.syncs_at_commit = list(self.syncs)

    def assert_durable(self, get_data_paths):
        durable = {(inode, item) for inode, content in self.syncs_at_commit for item in content}
        assert get_data_paths
        for path in get_data_paths:
            assert (path.parent.stat().st_ino, path.name) in durable, path
            if path.is_file():
                assert (path.stat().st_ino, path.stat().st_size) in durable, path


def list_table_paths(lake, tmp_path):
    location = Path(lake.catalog.load_table(TABLE).location().removeprefix("file://"))
    ancestors = (path for path in location.parents if tmp_path in path.parents)
    return {location, *ancestors, *location.rglob("*")}


def append_rows(lake, keys="abc", on_worker=False):
    rows = ROWS.set_column(0, "k", [list(keys)])
    with lake.run("test", partitions=list(keys)) as run, run.step("step", writes=[TABLE]) as ctx:
        if on_worker:
            files = tables.write_files(tables.target(ctx, TABLE, partition_by="k"), rows)
            tables.append_files(ctx, TABLE, files)
        else:
            tables.append(ctx, TABLE, rows, partition_by="k")


@pytest.mark.parametrize("on_worker", [False, True])
def test_files_and_directories_are_synced_before_the_commit(lake, tmp_path, monkeypatch, on_worker):
    observer = SyncObserver(lake, monkeypatch)
    previous_paths = set()
    for keys in ("abc", "cde"):
        observer.syncs.clear()
        append_rows(lake, keys, on_worker)
        get_data_paths = list_table_paths(lake, tmp_path)
        observer.assert_durable(get_data_paths - previous_paths)
        previous_paths = get_data_paths
    (data_directory,) = (path for path in get_data_paths if path.name == "data")
    assert [inode for inode, _ in observer.syncs].count(data_directory.stat().st_ino) == 1


@pytest.mark.parametrize("copy", [True, False])
def test_an_appended_parquet_file_is_synced_before_the_commit(lake, tmp_path, monkeypatch, copy):
    path = tmp_path / "exports" / "rows.parquet"
    path.parent.mkdir()
    pq.write_table(ROWS, path)
    observer = SyncObserver(lake, monkeypatch)
    with lake.run("test") as run, run.step("step", writes=[TABLE]) as ctx:
        tables.append_files(ctx, TABLE, path, copy=copy)
    (task,) = lake.catalog.load_table(TABLE).scan().plan_files()
    data_path = Path(task.file.file_path.removeprefix("file://"))
    assert (data_path == path) is not copy
    observer.assert_durable({data_path, data_path.parent, *list_table_paths(lake, tmp_path)})


def test_compacted_files_are_synced_before_the_commit(lake, tmp_path, monkeypatch):
    for _ in range(6):
        append_rows(lake)
    previous_paths = list_table_paths(lake, tmp_path)
    observer = SyncObserver(lake, monkeypatch)
    lake.maintain(TABLE)
    observer.assert_durable(list_table_paths(lake, tmp_path) - previous_paths)


@pytest.mark.parametrize("pattern", ["*.parquet", "*.avro", "*.metadata.json"])
def test_a_failed_sync_commits_nothing(lake, tmp_path, monkeypatch, pattern):
    append_rows(lake)

    def fail_matching_fsync(descriptor):
        if os.fstat(descriptor).st_ino in {path.stat().st_ino for path in tmp_path.rglob(pattern)}:
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_matching_fsync)
    with pytest.raises(StorageError):
        append_rows(lake)
    assert (read_column(lake, TABLE), find_orphan_files(lake, TABLE)) == ([1, 2, 3], [])


def test_the_embedded_catalog_syncs_each_commit(tmp_path):
    synchronous_full = 2
    with Lake(tmp_path / "lake") as lake, lake.catalog.engine.connect() as connection:
        # In DELETE mode, FULL would leave the removal of the journal unsynced.
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "persist"
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == synchronous_full
