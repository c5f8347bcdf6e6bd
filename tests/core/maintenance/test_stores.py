"""Upkeep and undo on other catalogs and file stores."""

from contextlib import contextmanager, suppress

import pytest
from pyiceberg.catalog.sql import SqlCatalog

from orca_core import Lake
from orca_core.errors import CommitUnknown, InvalidOption
from orca_core.iceberg import catalogs
from tests.core.maintenance.steps import (
    NO_RETENTION,
    ZERO,
    T,
    append,
    history,
    list_live_files,
    replace,
)
from tests.support.rest import Fault
from tests.support.rest_management import ManagedRestServer
from tests.support.s3 import S3


def exists(table, location):
    with suppress(FileNotFoundError):
        return len(table.io.new_input(location)) > 0
    return False


@contextmanager
def open_catalog(request, kind, tmp_path):
    sql = {"uri": f"sqlite:///{tmp_path}/catalog.db"}
    store = {"warehouse": f"file://{tmp_path}/warehouse"}
    if kind == "s3":
        with S3() as s3:
            yield catalogs.named("test", sql | s3.create_warehouse())
    elif kind == "rest":
        yield request.getfixturevalue("java_rest_catalog")
    elif kind == "fsspec":
        fsspec = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
        yield catalogs.named("test", sql | store | fsspec)
    else:
        yield SqlCatalog("test", **sql, **store)


@pytest.mark.parametrize("kind", ["s3", "rest", "fsspec", "stock"])
def test_undo_compaction_expiry_and_orphans(request, kind, tmp_path):
    with open_catalog(request, kind, tmp_path) as catalog, catalog, Lake(catalog=catalog) as lake:
        append(lake, "a", 1)
        append(lake, "a", 2)
        bad = replace(lake, "a", 666)
        table = catalog.load_table(T)
        orphan, beside = (f"{table.location()}{end}/data/x.parquet" for end in ("", "2"))
        for location in (orphan, beside):
            with table.io.new_output(location).create() as stream:
                stream.write(b"x")
        old = [*list_live_files(lake), *(item.manifest_list for item in table.snapshots())]
        lake.undo(bad)
        old += list_live_files(lake)
        assert lake.maintain(T, **NO_RETENTION).orphans.count == 1
        assert (history(lake), len(list_live_files(lake))) == ([[1, 2]], 1)
        left = [item for item in (*old, orphan, beside) if exists(table, item)]
        assert left == [beside]


@pytest.fixture
def rest(tmp_path):
    with (
        ManagedRestServer(f"file://{tmp_path}/warehouse") as server,
        Lake(catalog=catalogs.named("test", server.properties)) as lake,
    ):
        replace(lake, "a", 1)
        replace(lake, "a", 2)
        yield server, lake


@pytest.mark.parametrize("commit_timing", ["never", "before", "late"])
def test_an_expiry_whose_answer_is_lost_is_finished(rest, commit_timing):
    server, lake = rest
    server.faults.append(Fault("commit", 504, commit_timing=commit_timing))
    report = lake.maintain(T, keep=ZERO, compact=False)
    assert (history(lake), report.expired_files.count) == ([[2]], 3)


def test_no_file_is_deleted_while_the_catalog_does_not_answer(rest):
    server, lake = rest
    server.faults += [Fault("commit", 504)] * 3
    with pytest.raises(CommitUnknown):
        lake.maintain(T, compact=False, **NO_RETENTION)
    assert history(lake) == [[1], [2]]


def test_a_catalog_that_hides_snapshots_is_rejected(rest):
    server, _ = rest
    catalog = catalogs.named("test", server.properties | {"snapshot-loading-mode": "refs"})
    with Lake(catalog=catalog) as lake, pytest.raises(InvalidOption, match="loading-mode"):
        lake.maintain(T)
