"""Maintenance in catalogs that have unloadable tables, fold names, or run an old server."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
from pyiceberg.exceptions import ForbiddenError

from orca_core import Lake
from orca_core.iceberg import catalogs
from orca_core.iceberg.compat.metadata_files import clear_metadata_cache
from orca_core.iceberg.compat.sql_catalog import CachingSqlCatalog
from orca_core.iceberg.file_io import get_local_path
from orca_core.maintenance.options import MaintenanceOptions
from tests.core.maintenance.steps import NO_RETENTION, T, append, history, replace
from tests.support.rest import _build_error
from tests.support.rest_management import ManagedRestServer
from tests.support.steps import make_rows

BROKEN = "lake.broken"


class LowerCaseCatalog(CachingSqlCatalog):
    """Like Glue, it stores names in lower case and finds them in any case."""

    def load_table(self, identifier):
        return super().load_table(self._fold_name(identifier))

    def create_table_transaction(self, identifier, *arguments, **options):
        return super().create_table_transaction(self._fold_name(identifier), *arguments, **options)

    def _fold_name(self, identifier):
        return tuple(part.lower() for part in self.identifier_to_tuple(identifier))


class Java18Server(ManagedRestServer):
    def _apply_commit(self, key, commit):
        if any(len(getattr(update, "snapshot_ids", ())) > 1 for update in commit.updates):
            return _build_error(400, "IllegalArgumentException", "Expected one snapshot id")
        return super()._apply_commit(key, commit)


def edit_metadata(table, edit):
    path = Path(get_local_path(table.metadata_location))
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))
    clear_metadata_cache()


def add_unknown_type(metadata):
    column = {"id": 9, "name": "payload", "type": "a_future_type", "required": False}
    metadata["schemas"][0]["fields"].append(column)
    return metadata


def convert_to_view(metadata):
    return {"view-uuid": metadata["table-uuid"], "format-version": 1, "versions": []}


@pytest.mark.parametrize("cause", ["type", "view", "denied"])
@pytest.mark.usefixtures("embedded_catalog")
def test_unloadable_table_is_reported_and_the_rest_are_maintained(lake, cause):
    append(lake, "a", 1, dataset=BROKEN)
    replace(lake, "a", 1)
    replace(lake, "a", 2)
    load_table = lake.catalog.load_table
    if cause != "denied":
        edit_metadata(load_table(BROKEN), add_unknown_type if cause == "type" else convert_to_view)

    def load_permitted_table(identifier):
        if cause == "denied" and identifier in (BROKEN, ("lake", "broken")):
            raise ForbiddenError("access denied")
        return load_table(identifier)

    with patch.object(lake.catalog, "load_table", load_permitted_table):
        broken, report = lake.maintain_tables([], MaintenanceOptions(**NO_RETENTION, compact=False))
    assert BROKEN in broken.error
    assert any(BROKEN in note for note in report.notes)
    assert (report.error, history(lake)) == ("", [[2]])
    assert report.expired_files.count == 3


@pytest.mark.usefixtures("embedded_catalog")
def test_unloadable_table_in_the_same_directory_loses_no_file(lake):
    append(lake, "a", 1)
    location = lake.catalog.load_table(T).location()
    table = lake.catalog.create_table(BROKEN, make_rows().schema, location)
    table.append(make_rows(2))
    edit_metadata(table, add_unknown_type)
    report = lake.maintain(T, **NO_RETENTION)
    assert report.freed.count == 0
    assert table.scan().to_arrow()["v"].to_pylist() == [2]


def test_catalog_that_folds_names_is_maintained(tmp_path):
    properties = {"uri": f"sqlite:///{tmp_path}/c.db", "warehouse": f"file://{tmp_path}/warehouse"}
    with Lake(catalog=LowerCaseCatalog("glue", **properties)) as lake:
        for value in (1, 2):
            replace(lake, "a", value, dataset="n.Orders")
        (report,) = lake.maintain_tables([], MaintenanceOptions(**NO_RETENTION, compact=False))
        assert (report.dataset, report.notes, report.expired_files.count) == ("n.Orders", [], 3)
        assert history(lake, "n.Orders") == [[2]]


def test_server_that_removes_one_snapshot_per_update_expires_all(tmp_path):
    with (
        Java18Server(f"file://{tmp_path}/warehouse") as server,
        Lake(catalog=catalogs.named("test", server.properties)) as lake,
    ):
        for value in (1, 2, 3):
            replace(lake, "a", value)
        lake.maintain(T, **NO_RETENTION)
        assert history(lake) == [[3]]
