"""No path is live after a snapshot has marked it deleted, and undo respects retained files."""

import random
from pathlib import Path

import pytest
from click.testing import CliRunner
from pyiceberg.manifest import ManifestEntryStatus

from orca_core import tables
from orca_core.cli import main
from orca_core.errors import CannotUndo
from orca_core.iceberg.file_io import get_local_path
from orca_core.maintenance.options import SkippedWrite
from orca_core.testing import Point
from tests.core.maintenance.steps import (
    NO_RETENTION,
    T,
    append,
    delete_by_position,
    fail_attempt,
    list_live_files,
    replace,
    upsert,
    write,
    write_orphan_file,
)
from tests.formats.test_format_1 import format_1_lake, release_directory  # noqa: F401
from tests.support.rows import find_orphan_files, get_snapshots, read_column
from tests.support.steps import (
    TABLE,
    append_values,
    crash_at_failpoint,
    make_rows,
    replace_values,
    run_attempt,
    run_single_write,
    upsert_values,
)


def find_readded_paths(lake, dataset=T):
    """Returns the live paths that Java's expiry would delete."""
    table = lake.catalog.load_table(dataset)
    deleted_paths = {
        entry.data_file.file_path
        for snapshot in table.snapshots()
        for manifest in snapshot.manifests(table.io)
        for entry in manifest.fetch_manifest_entry(table.io, discard_deleted=False)
        if entry.status == ManifestEntryStatus.DELETED
    }
    return deleted_paths.intersection(list_live_files(lake, dataset))


def register_files(lake, *paths, mode="writes"):
    with lake.run("p") as run, run.step("s", **{mode: [T]}) as ctx:
        tables.append_files(ctx, T, list(map(str, paths)), copy=False)
    return run.number


@pytest.mark.parametrize("seed", range(2))
def test_undo_chains_with_compactions_restore_rows_under_new_paths(lake, seed):
    generator, states = random.Random(seed), []
    append(lake, "a", -1)
    for value in range(6):
        before = read_column(lake, T)
        states.append((generator.choice([append, append, replace])(lake, "a", value), before))
        if generator.random() < 0.5:
            lake.maintain(T)
    for run, expected in reversed(states):
        lake.undo(run)
        assert (read_column(lake, T), find_readded_paths(lake)) == (expected, set())
        if generator.random() < 0.5:
            lake.maintain(T)
    lake.maintain(T, **NO_RETENTION)
    assert (read_column(lake, T), find_orphan_files(lake, T)) == ([-1], [])


@pytest.mark.parametrize("write_values", [append_values, replace_values, upsert_values])
def test_supersession_and_its_undo_restore_files_under_new_paths(lake, write_values):
    run_single_write(lake, "base-run", write_values, 1)
    run_single_write(lake, "first-run", write_values, 1, 2)
    before = read_column(lake, TABLE)
    run_single_write(lake, "second-run", write_values, 3, run_group="first-run", on_rerun="replace")
    assert read_column(lake, TABLE) == ([3] if write_values is replace_values else [1, 3])
    assert not find_readded_paths(lake, TABLE)
    lake.undo(3)
    assert (read_column(lake, TABLE), find_readded_paths(lake, TABLE)) == (before, set())


def test_a_deleted_file_that_is_registered_again_is_copied(lake, tmp_path):
    path = write_orphan_file(tmp_path / "raw.parquet")
    register_files(lake, path)
    with lake.run("p") as run, run.step("s", replaces=[T]) as ctx:
        tables.replace(ctx, T, make_rows())
    register_files(lake, path)
    assert (read_column(lake, T), find_readded_paths(lake)) == ([99], set())


@pytest.mark.parametrize("expire", [False, True])
def test_a_run_whose_file_a_later_replace_retains_is_not_undone(lake, tmp_path, expire):
    paths = [write_orphan_file(tmp_path / f"{name}.parquet") for name in "ab"]
    first, second = register_files(lake, paths[0]), register_files(lake, *paths, mode="replaces")
    assert not find_readded_paths(lake)
    if expire:
        lake.maintain(T, compact=False, **NO_RETENTION)
    with pytest.raises(CannotUndo, match=f"run {second}"):
        lake.undo(first)
    assert lake.undo(second).tables[0].rows_removed == 1
    assert read_column(lake, T).count(99) == 1
    lake.undo(first)
    assert 99 not in read_column(lake, T)


@pytest.mark.parametrize("expire", [False, True])
def test_a_failed_run_is_undone_only_after_the_run_that_retained_its_files(lake, expire):
    with crash_at_failpoint(Point.COMMITTED):
        run_single_write(lake, "failed-run", append_values, 1)
    assert run_single_write(lake, "later-run", append_values, 1).status == "recognised"
    if expire:
        run_single_write(lake, "other-run", append_values, 2, keys=("b",))
        lake.maintain(TABLE, compact=False, hold_failed=NO_RETENTION["keep"], **NO_RETENTION)
        assert len(get_snapshots(lake, TABLE)) == 1
    with pytest.raises(CannotUndo, match="run 2"):
        lake.undo(1)
    assert lake.undo(2).tables[0].rows_removed == 0
    assert 1 in read_column(lake, TABLE)
    lake.undo(1)
    assert 1 not in read_column(lake, TABLE)


def test_compaction_excludes_the_restored_copy_of_a_resumable_runs_file(lake):
    append(lake, "a", 1)
    with fail_attempt(lake, writes=[T]) as ctx:
        write(ctx, [2])
    lake.undo(replace(lake, "a", 666))
    append(lake, "a", 3)
    assert lake.maintain(T, **NO_RETENTION).compacted.count == 2
    with fail_attempt(lake, writes=[T]) as ctx:
        assert write(ctx, [2]).status == "recognised"
    assert read_column(lake, T) == [1, 2, 3]


def test_maintain_repairs_a_format_1_table_and_later_undos_work(format_1_lake):  # noqa: F811
    lake, dataset = format_1_lake, "lake.days"
    (path,) = find_readded_paths(lake, dataset)
    assert "1 file" in lake.maintain(dataset, dry_run=True).notes[0]
    assert find_readded_paths(lake, dataset) == {path}
    assert "1 file" in lake.maintain(dataset, compact=False).notes[0]
    assert not find_readded_paths(lake, dataset)
    assert get_snapshots(lake, dataset)[-1].summary.operation.value == "replace"
    assert lake.maintain(dataset).notes == []
    lake.undo(replace(lake, "a", 666, dataset=dataset))
    Path(get_local_path(path)).unlink()
    assert read_column(lake, dataset) == [10]
    lake.undo(5)
    assert read_column(lake, dataset) == []


def test_a_repair_applies_position_deletes(lake):
    upsert(lake, a=1, b=2)
    (path,) = list_live_files(lake)
    lake.catalog.load_table(T).delete()
    lake.catalog.load_table(T).add_files([path])
    delete_by_position(lake, 2)
    lake.maintain(T, compact=False)
    assert (read_column(lake, T), find_readded_paths(lake)) == ([1], set())


def test_a_rolled_back_deletion_needs_no_repair(lake):
    replace(lake, "a", 1)
    paths = list_live_files(lake)
    replace(lake, "a", 2)
    first_id = get_snapshots(lake, T)[0].snapshot_id
    lake.catalog.load_table(T).manage_snapshots().rollback_to_snapshot(first_id).commit()
    lake.maintain(T)
    assert list_live_files(lake) == paths


def test_undo_reports_the_writes_that_were_skipped_in_the_runs_favour(any_lake):
    lake = any_lake
    with run_attempt(lake, "good-run", step="load") as ctx:
        run_single_write(lake, "bad-run", replace_values, 666)
        assert replace_values(ctx, 1).status == "skipped"
    expected = (SkippedWrite(1, "load", TABLE, ("a",)),)
    assert lake.undo(2, dry_run=True).skipped_writes == expected
    arguments = ["undo", "2", "--dry-run", "--home", str(lake.home), "--state", lake.state.url]
    output = CliRunner().invoke(main, arguments).output
    assert all(value in output for value in ("'load' of run 1", f"partition a of {TABLE}"))
    assert lake.undo(2).skipped_writes == expected
    assert lake.undo(1).skipped_writes == ()
    assert lake.undo(2).skipped_writes == ()
