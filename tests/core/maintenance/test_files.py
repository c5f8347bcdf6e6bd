"""Which files upkeep deletes, and above all which it doesn't."""

import shutil
from pathlib import Path

import pytest
from pyiceberg.table.statistics import PartitionStatisticsFile, StatisticsFile
from pyiceberg.table.update import SetPartitionStatisticsUpdate

from orca_core import Lake, tables, testing
from orca_core.errors import Fenced, OrcaError, StorageError
from orca_core.iceberg.file_io import get_local_path
from orca_core.maintenance.locations import is_within, normalize_location
from orca_core.state import schema
from orca_core.testing import Point
from tests.core.maintenance.steps import (
    NO_RETENTION,
    ZERO,
    T,
    advance_clock_days,
    append,
    build_frame,
    files,
    get_table_directory,
    history,
    list_live_files,
    replace,
    set_properties,
    write_orphan_file,
)
from tests.support.rows import find_orphan_files, get_snapshots, read_column


def register_file(lake, *paths, dataset=T):
    with lake.run("p") as run, run.step("s", writes=[dataset]) as ctx:
        tables.append_files(ctx, dataset, [str(path) for path in paths], copy=False)


def create_external_table(catalog, name, location=None, **properties):
    catalog.create_namespace_if_not_exists("lake")
    table = catalog.create_table(name, build_frame("a", []).schema, location, properties=properties)
    table.append(build_frame("a", [7]))
    table.overwrite(build_frame("a", [8]))
    return table


def test_orphans_go_only_past_the_safe_age(lake):
    append(lake, "a", 1)
    root = get_table_directory(lake)
    old = [
        write_orphan_file(root / "data/part_k=a/old.parquet", 3.1),
        write_orphan_file(root / "metadata/old.avro"),
    ]
    retained = [
        write_orphan_file(root / "data/young.parquet", 2.9),
        write_orphan_file(root / "data/_SUCCESS"),
        write_orphan_file(root / "metadata/version-hint.text"),
        write_orphan_file(root / "incoming/upload.parquet"),
        write_orphan_file(root.with_name("t2") / "data/beside.parquet"),
    ]
    assert lake.maintain(T, dry_run=True).orphans.count == 2
    assert lake.maintain(T).orphans.count == 2
    assert [path.exists() for path in old + retained] == [False] * 2 + [True] * 5
    assert history(lake) == [[1]]


def test_metadata_files_that_left_the_log_are_orphans(lake):
    table = create_external_table(lake.catalog, T, **{"write.metadata.previous-versions-max": "1"})
    table.append(build_frame("a", [9]))
    assert lake.maintain(T, orphan_age=ZERO, compact=False).orphans.count == 2
    assert (find_orphan_files(lake, T), read_column(lake, T)) == ([], [8, 9])


@pytest.mark.parametrize("point", [Point.WRITTEN, Point.PLANNED, Point.FENCED])
def test_a_running_attempts_files_are_no_orphans(any_lake, point):
    lake = any_lake
    append(lake, "a", 1)
    pending = [lambda: lake.maintain(T, **NO_RETENTION, hold_failed=ZERO)]
    with testing.watch(lambda reached, *_: reached is point and pending and pending.pop()()):
        append(lake, "a", 2)
    assert read_column(lake, T) == [1, 2]


def silence_and_maintain(lake):
    lake.state.write(lambda db: db.execute(schema.leases.update().values(heartbeat=0)))
    return lake.maintain(T, **NO_RETENTION)


def test_an_attempt_that_was_given_up_cannot_commit_its_deleted_files(lake):
    append(lake, "a", 1)
    pending = [lambda: silence_and_maintain(lake)]
    with (
        testing.watch(lambda point, *_: point is Point.PLANNED and pending and pending.pop()()),
        pytest.raises(Fenced, match="hold_failed"),
    ):
        append(lake, "a", 2)
    assert history(lake) == [[1]]


def test_an_open_intents_files_stay_however_long_its_writer_is_silent(lake):
    append(lake, "a", 1, partition_by=None)
    staged = write_orphan_file(get_table_directory(lake) / "data/staged.parquet")
    pending = [lambda: silence_and_maintain(lake)]
    with testing.watch(lambda point, *_: point is Point.FENCED and pending and pending.pop()()):
        register_file(lake, staged)
    assert read_column(lake, T) == [1, 99]


def test_files_adopted_from_outside_the_table_are_never_deleted(lake, tmp_path):
    own_path = [write_orphan_file(tmp_path / f"raw/{name}.parquet") for name in "xy"]
    register_file(lake, *own_path)
    assert lake.maintain(T, **NO_RETENTION).compacted.count == 2
    assert history(lake) == [[99, 99]]
    assert all(path.exists() for path in own_path)


def test_a_data_path_is_freed_of_expired_files_but_not_searched_for_orphans(lake, tmp_path):
    elsewhere = {"write.data.path": f"{tmp_path}/data/", "write.metadata.path": f"{tmp_path}/meta"}
    replace(lake, "a", 1, table_properties=elsewhere)
    replace(lake, "a", 2)
    other_path = write_orphan_file(tmp_path / "data/theirs.parquet")
    lake.maintain(T, **NO_RETENTION)
    assert set(files(tmp_path / "data")) == {
        other_path,
        Path(get_local_path(*list_live_files(lake))),
    }
    assert history(lake) == [[2]]


@pytest.mark.parametrize("where", ["", "/data", "/data/inner", "/.."])
@pytest.mark.parametrize("same_catalog", [True, False])
def test_a_table_that_shares_the_location_loses_nothing(lake, tmp_path, where, same_catalog):
    replace(lake, "a", 1)
    replace(lake, "a", 2)
    with Lake(tmp_path / "second") as second:
        other_path = lake if same_catalog else second
        before = files(tmp_path / "lake/warehouse")
        create_external_table(
            other_path.catalog, "lake.other", f"{get_table_directory(lake)}{where}"
        )
        write_orphan_file(
            get_table_directory(other_path, "lake.other") / "data/being-written.parquet"
        )
        made = files(tmp_path / "lake/warehouse").keys() - before.keys()
        assert lake.maintain(T, compact=False, **NO_RETENTION).expired_files.count == 3
        assert {path for path in made if not path.exists()} == set()
        assert history(other_path, "lake.other") == [[7], [], [8]]


def test_a_registered_copy_keeps_the_files_that_it_uses(lake):
    replace(lake, "a", 1)
    lake.catalog.register_table("lake.copy", lake.catalog.load_table(T).metadata_location)
    replace(lake, "a", 2)
    report = lake.maintain(T, **NO_RETENTION)
    assert (history(lake), history(lake, "lake.copy")) == ([[2]], [[1]])
    assert "lake.copy" in report.notes[0]


def test_a_renamed_table_and_its_successor_leave_each_other_alone(lake):
    replace(lake, "a", 1)
    lake.catalog.rename_table(T, "lake.old")
    replace(lake, "a", 2)
    lake.maintain(T, **NO_RETENTION)
    lake.maintain("lake.old", **NO_RETENTION)
    assert (history(lake), history(lake, "lake.old")) == ([[2]], [[1]])


def test_a_file_that_another_table_has_adopted_stays(lake):
    replace(lake, "a", 1, partition_by=[])
    shared = write_orphan_file(get_table_directory(lake) / "data/shared.parquet")
    register_file(lake, shared)
    register_file(lake, shared, dataset="lake.other")
    with lake.run("p") as run, run.step("s", replaces=[T]) as ctx:
        tables.append(ctx, T, build_frame("a", [2]), partition_by=[])
    lake.maintain(T, **NO_RETENTION)
    assert (history(lake), history(lake, "lake.other")) == ([[2]], [[99]])


@pytest.mark.usefixtures("embedded_catalog")
def test_a_copy_of_a_lakes_directory_deletes_nothing_of_the_original(lake, tmp_path):
    replace(lake, "a", 1)
    replace(lake, "a", 2)
    lake.close()
    shutil.copytree(lake.home, tmp_path / "copy")
    replace(lake, "a", 3)
    with Lake(tmp_path / "copy") as copy, pytest.raises(OrcaError, match="a copy"):
        copy.maintain(T, **NO_RETENTION)
    assert history(lake) == [[1], [2], [3]]


@pytest.mark.parametrize("spelling", ["file:{}", "file://{}", "{}", "{}/../data", "{}/", "link"])
def test_a_file_is_the_same_however_its_location_is_written(lake, tmp_path, spelling):
    append(lake, "a", 1, partition_by=None)
    data = get_table_directory(lake) / "data"
    write_orphan_file(data / "x.parquet")
    (tmp_path / "y.parquet").symlink_to(data / "x.parquet")
    other = f"{spelling.format(data)}/x.parquet" if spelling != "link" else f"{tmp_path}/y.parquet"
    table = lake.catalog.load_table(T)
    table.add_files([f"file://{data}/x.parquet"])
    table.delete("v = 99")
    table.add_files([other])
    lake.maintain(T, **NO_RETENTION, compact=False)
    assert history(lake) == [[1, 99]]


def test_stores_have_several_names_and_directories_are_not_prefixes():
    assert normalize_location("s3a://bucket//t/x") == normalize_location("s3://bucket/t/x")
    assert normalize_location("file://localhost/a/b") == normalize_location("/a/b")
    assert not is_within("s3://bucket/t2/x", ["s3://bucket/t"])


def test_a_link_is_not_followed_out_of_the_table(lake, tmp_path):
    append(lake, "a", 1)
    precious = write_orphan_file(tmp_path / "home/precious.parquet")
    (get_table_directory(lake) / "data/link").symlink_to(precious.parent)
    lake.maintain(T, **NO_RETENTION)
    assert precious.exists()


def test_statistics_files_last_as_long_as_their_snapshots(lake):
    paths = []
    for value in (1, 2):
        replace(lake, "a", value)
        table, snapshot = lake.catalog.load_table(T), get_snapshots(lake, T)[-1].snapshot_id
        paths += [
            write_orphan_file(get_table_directory(lake) / f"metadata/{value}.{end}", 0)
            for end in ("stats", "parts")
        ]
        common = {"snapshot_id": snapshot, "file_size_in_bytes": 1}
        puffin = StatisticsFile(
            statistics_path=str(paths[-2]), file_footer_size_in_bytes=1, blob_metadata=[], **common
        )
        table.update_statistics().set_statistics(puffin).commit()
        parts = PartitionStatisticsFile(statistics_path=str(paths[-1]), **common)
        update = SetPartitionStatisticsUpdate(partition_statistics=parts)
        lake.catalog.commit_table(table, (), (update,))
    lake.maintain(T, keep=ZERO, compact=False)
    assert [path.exists() for path in paths] == [False, False, True, True]
    lake.maintain(T, compact=False, **NO_RETENTION)
    assert [path.exists() for path in paths] == [False, False, True, True]


def test_gc_enabled_false_keeps_every_snapshot_and_file(lake):
    replace(lake, "a", 1)
    replace(lake, "a", 2)
    set_properties(lake, {"gc.enabled": "False"})
    write_orphan_file(get_table_directory(lake) / "data/old.parquet")
    before = files(get_table_directory(lake))
    assert "gc.enabled" in lake.maintain(T, **NO_RETENTION).notes[0]
    assert files(get_table_directory(lake)) == before


def test_nothing_is_deleted_when_a_kept_manifest_cannot_be_read(lake):
    append(lake, "a", 1)
    table = lake.catalog.load_table(T)
    table.io.delete(table.current_snapshot().manifests(table.io)[0].manifest_path)
    before = files(get_table_directory(lake))
    with advance_clock_days(10), pytest.raises(StorageError):
        lake.maintain(T, compact=False)
    assert files(get_table_directory(lake)) == before
