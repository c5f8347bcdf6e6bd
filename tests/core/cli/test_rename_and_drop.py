"""`orca rename` and `orca drop`, and their Python API."""

import shutil
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.io.pyarrow import PyArrowFileIO

from orca_core import Lake, lineage, tables
from orca_core.errors import InvalidOption, NoSuchDataset, RunBusy, StorageError, UnsupportedTable
from orca_core.iceberg.file_io import get_local_path
from orca_core.lineage import SnapshotRef
from tests.core.cli.commands import invoke_orca, load_json_output, read_ids, write_rows
from tests.support.steps import InjectedError

OLD, NEW, REPORT = "raw.orders", "sales.orders", "lake.report"
NO_RETENTION = dict.fromkeys(["keep", "hold_failed", "orphan_age"], timedelta(0))


def get_directory(lake, dataset):
    return Path(get_local_path(lake.catalog.load_table(dataset).location()))


def list_files(directory):
    return {path for path in directory.rglob("*") if path.is_file()}


def get_input_names(lake, dataset):
    start = SnapshotRef(dataset, lineage.latest(lake.state, dataset))
    return [ref.dataset for ref in lineage.back(lake.state, start)[0].inputs]


def crash_after_call(patch, target, method):
    original = getattr(target, method)

    def call_and_crash(*arguments):
        original(*arguments)
        raise InjectedError

    patch.setattr(target, method, call_and_crash)


def test_rename_keeps_rows_lineage_staleness_owner_and_undo(any_lake):
    lake = any_lake
    write_rows(lake, OLD, {"id": [1]}, table_properties={"orca.asset": "raw/orders"})
    write_rows(lake, REPORT, {"id": [1]}, reads=[OLD])
    lake.rename(OLD, NEW)
    assert lineage.list_dataset_names(lake.state) == [REPORT, NEW]
    assert get_input_names(lake, REPORT) == [NEW]
    assert lake.describe(NEW).owner == "raw/orders"
    assert lineage.stale(lake) == []
    write_rows(lake, NEW, {"id": [2]})
    assert [stale.source.dataset for stale in lineage.stale(lake)] == [NEW]
    lake.undo(1)
    assert read_ids(lake, NEW) == [2]


def test_resumed_step_keeps_its_pin_and_recognises_its_commit(lake):
    def run_step(source, target):
        with lake.run("copy", "key") as run, run.step("s", reads=[source], writes=[target]) as ctx:
            tables.append(ctx, target, tables.read(ctx, source))
            if source == OLD:
                raise InjectedError

    write_rows(lake, OLD, {"id": [1]})
    with pytest.raises(InjectedError):
        run_step(OLD, REPORT)
    lake.rename(OLD, NEW)
    lake.rename(REPORT, "lake.summary")
    write_rows(lake, NEW, {"id": [2]})
    lake.maintain(NEW, keep=timedelta(0))
    run_step(NEW, "lake.summary")
    assert read_ids(lake, "lake.summary") == [1]


def test_new_table_of_the_old_name_shares_no_file_or_record(lake):
    for number, name in enumerate([NEW, "sales.second"]):
        write_rows(lake, OLD, {"id": [number]})
        invoke_orca(f"rename {OLD} {name}")
    write_rows(lake, OLD, {"id": [2]})
    names = [NEW, "sales.second", OLD]
    assert len({get_directory(lake, name) for name in names}) == 3
    write_rows(lake, REPORT, {"id": [0]}, reads=names)
    assert get_input_names(lake, REPORT) == sorted(names)
    for name in names:
        lake.maintain(name, **NO_RETENTION)
    assert [read_ids(lake, name) for name in names] == [[0], [1], [2]]
    lake.drop(OLD, purge=True)
    write_rows(lake, OLD, {"id": [3]})
    assert len({get_directory(lake, name) for name in names}) == 3
    assert [read_ids(lake, name) for name in names] == [[0], [1], [3]]


def test_rename_leaves_the_records_of_an_earlier_table_of_that_name(lake):
    dropped = write_rows(lake, OLD, {"id": [1]}).snapshot_id
    lake.drop(OLD)
    renamed = write_rows(lake, OLD, {"id": [2]}).snapshot_id
    lake.rename(OLD, NEW)
    assert [commit.snapshot for commit in lineage.commits(lake.state, OLD)] == [dropped]
    assert [commit.snapshot for commit in lineage.commits(lake.state, NEW)] == [renamed]


@pytest.mark.parametrize("method", ["commit_table", "rename_table"])
def test_rename_can_be_repeated_after_a_crash(any_lake, monkeypatch, method):
    lake = any_lake
    write_rows(lake, OLD, {"id": [1]})
    write_rows(lake, REPORT, {"id": [1]}, reads=[OLD])
    with monkeypatch.context() as patch:
        crash_after_call(patch, lake.catalog, method)
        with pytest.raises((InjectedError, StorageError)):
            lake.rename(OLD, NEW)
    for _ in range(2):
        lake.rename(OLD, NEW)
        assert lineage.list_dataset_names(lake.state) == [REPORT, NEW]
        assert get_input_names(lake, REPORT) == [NEW]


def test_repeated_rename_allows_for_runs_since_the_crash(any_lake, monkeypatch):
    lake = any_lake
    first = write_rows(lake, OLD, {"id": [1]}).snapshot_id
    with monkeypatch.context() as patch:
        crash_after_call(patch, lake.catalog, "rename_table")
        with pytest.raises(InjectedError):
            lake.rename(OLD, NEW)
    write_rows(lake, REPORT, {"id": [1]}, reads=[NEW])
    second = write_rows(lake, OLD, {"id": [2]}).snapshot_id
    lake.rename(OLD, NEW)
    assert (read_ids(lake, NEW), read_ids(lake, OLD)) == ([1], [2])
    assert [commit.snapshot for commit in lineage.commits(lake.state, NEW)] == [first]
    assert [commit.snapshot for commit in lineage.commits(lake.state, OLD)] == [second]


@pytest.mark.parametrize(
    ("names", "error_class"),
    [
        ((OLD, REPORT), InvalidOption),
        ((OLD, OLD), InvalidOption),
        ((OLD, "orders"), InvalidOption),
        ((OLD, "raw.a/b"), InvalidOption),
        ((OLD, None), InvalidOption),
        (("raw.missing", REPORT), NoSuchDataset),
    ],
)
def test_invalid_rename_changes_nothing(lake, names, error_class):
    write_rows(lake, OLD, {"id": [1]})
    write_rows(lake, REPORT, {"id": [2]})
    files = list_files(lake.home / "warehouse")
    assert files
    with pytest.raises(error_class):
        lake.rename(*names)
    assert list_files(lake.home / "warehouse") == files
    assert (read_ids(lake, OLD), read_ids(lake, REPORT)) == ([1], [2])


def test_table_that_a_step_is_using_is_neither_renamed_nor_dropped(lake):
    write_rows(lake, OLD, {"id": [1]})
    with lake.run("reader") as run, run.step("busy", reads=[OLD]) as ctx:
        tables.read(ctx, OLD)
        with pytest.raises(RunBusy, match="busy"):
            lake.rename(OLD, NEW)
        with pytest.raises(RunBusy, match="busy"):
            lake.drop(OLD)
    assert read_ids(lake, OLD) == [1]


def test_drop_shows_dependents_and_asks(lake):
    write_rows(lake, OLD, {"id": [1]})
    write_rows(lake, REPORT, {"id": [1]}, reads=[OLD])
    directory = get_directory(lake, OLD)
    files = list_files(directory)
    assert REPORT in invoke_orca(f"drop {OLD} --purge", code=1, answer="n\n").stdout
    invoke_orca(f"drop {OLD} --purge", code=1, answer="")
    plan = load_json_output(f"drop {OLD} --purge --dry-run")
    assert (plan["derived_datasets"], plan["deleted_files"]["count"]) == ([REPORT], len(files))
    assert read_ids(lake, OLD) == [1]

    invoke_orca(f"drop {OLD}", answer="y\n")
    assert not lake.catalog.table_exists(OLD)
    assert list_files(directory) == files
    assert [stale.cause for stale in lineage.stale(lake)] == ["dropped"]
    assert load_json_output(f"drop {OLD} --purge --yes")["deleted_files"] == plan["deleted_files"]
    assert not directory.exists()
    invoke_orca(f"drop {OLD} --purge --yes", code=1)


@pytest.mark.parametrize("deletion_count", range(1, 8))
def test_purge_can_be_repeated_after_a_crash(any_lake, monkeypatch, deletion_count):
    for number in (1, 2):
        write_rows(any_lake, OLD, {"id": [number]})
    directory, deleted, delete_file = get_directory(any_lake, OLD), [], PyArrowFileIO.delete

    def delete_and_crash(io, location):
        deleted.append(location)
        if len(deleted) > deletion_count:
            raise InjectedError
        delete_file(io, location)

    with monkeypatch.context() as patch:
        patch.setattr(PyArrowFileIO, "delete", delete_and_crash)
        with pytest.raises(InjectedError):
            any_lake.drop(OLD, purge=True)
    any_lake.drop(OLD, purge=True)
    assert list_files(directory) == set()


def test_purge_keeps_files_of_users_and_of_other_tables(lake, tmp_path):
    def register_files(dataset, paths):
        with lake.run("add") as run, run.step("add", writes=[dataset]) as ctx:
            tables.append_files(ctx, dataset, paths, copy=False)

    write_rows(lake, OLD, {"id": [1]})
    directory = get_directory(lake, OLD)
    [shared_file] = list_files(directory / "data")
    register_files(REPORT, [shared_file])
    write_rows(lake, OLD, {"id": [2]})
    user_files = [tmp_path / "a.parquet", directory / "b.parquet", directory / "data" / "c.parquet"]
    for path in user_files:
        pq.write_table(pa.table({"id": [3]}), path)
    register_files(OLD, user_files)
    (notes := directory / "data" / "notes.txt").write_text("text")
    nested_directory = directory / "data" / "nested"
    lake.catalog.create_table("raw.nested", pa.schema({"id": pa.int64()}), str(nested_directory))
    write_rows(lake, "raw.nested", {"id": [4]})
    nested_files = list_files(nested_directory)

    assert lake.drop(OLD, purge=True).retained_file_count == 4
    assert shared_file.exists()
    assert read_ids(lake, REPORT) == [1]
    lake.drop(REPORT, purge=True)
    assert shared_file.exists()
    lake.drop(OLD, purge=True)
    assert list_files(directory) == {notes, *user_files[1:], *nested_files}
    assert user_files[0].exists()
    assert read_ids(lake, "raw.nested") == [4]


def test_purge_of_a_dropped_table_spares_its_successor_and_its_registration(lake):
    write_rows(lake, OLD, {"id": [1]})
    metadata_location = lake.catalog.load_table(OLD).metadata_location
    lake.drop(OLD)
    lake.catalog.register_table("raw.restored", metadata_location)
    write_rows(lake, OLD, {"id": [2]})
    lake.drop(OLD, purge=True)
    lake.drop(OLD, purge=True)
    assert read_ids(lake, "raw.restored") == [1]


@pytest.mark.usefixtures("embedded_catalog")
def test_purge_is_rejected_if_the_files_may_be_shared(lake, tmp_path):
    write_rows(lake, OLD, {"id": [1]}, table_properties={"gc.enabled": False})
    write_rows(lake, REPORT, {"id": [2]})
    with pytest.raises(UnsupportedTable, match=r"gc\.enabled"):
        lake.drop(OLD, purge=True)
    lake.close()
    shutil.copytree(lake.home, tmp_path / "copy")
    with Lake(tmp_path / "copy") as copy, pytest.raises(UnsupportedTable, match=REPORT):
        copy.drop(REPORT, purge=True)
    assert (read_ids(lake, OLD), read_ids(lake, REPORT)) == ([1], [2])


def test_rename_keeps_checkpoints_and_consumers_offsets(lake):
    def copy_new_rows(source, target):
        with lake.run("copy") as run, run.step("copy", reads=[source], writes=[target]) as ctx:
            tables.append(ctx, target, tables.read(ctx, source, incremental=True))

    consumed = write_rows(lake, OLD, {"id": [1]}).snapshot_id
    copy_new_rows(OLD, REPORT)
    lake.set_checkpoint(OLD, 7)
    write_rows(lake, OLD, {"id": [2]})
    lake.rename(OLD, NEW)
    lake.rename(REPORT, "lake.summary")
    write_rows(lake, OLD, {"id": [100]})
    write_rows(lake, NEW, {"id": [3]})
    lake.maintain(NEW, **NO_RETENTION)
    assert lake.describe(NEW).checkpoints == {"": 7}
    assert load_json_output("describe lake.summary")["offsets"] == [
        {"source": NEW, "partition": "", "snapshot": str(consumed)}
    ]
    copy_new_rows(NEW, "lake.summary")
    assert read_ids(lake, "lake.summary") == [1, 2, 3]
