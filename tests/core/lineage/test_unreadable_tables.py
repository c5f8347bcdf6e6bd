"""One table that can't be loaded doesn't stop `stale` or `rebuild`."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from orca_core import lineage
from orca_core.cli import main
from orca_core.errors import StorageError
from orca_core.iceberg import catalog_client
from orca_core.iceberg.compat.metadata_files import clear_metadata_cache
from orca_core.iceberg.file_io import get_local_path
from tests.core.lineage.steps import make
from tests.support.lakes import reopen_lake


def add_unknown_type(path):
    metadata = json.loads(path.read_text())
    metadata["schemas"][0]["fields"].append(
        {"id": 9, "name": "payload", "type": "no_such_type", "required": False}
    )
    path.write_text(json.dumps(metadata))


def convert_to_view(path):
    path.write_text(json.dumps({"view-uuid": "a", "format-version": 1, "versions": []}))


@pytest.fixture(params=[add_unknown_type, convert_to_view, Path.unlink])
def unreadable_lake(embedded_catalog, lake, request):
    """Java's REST server would retry the damaged file for longer than a request may take."""
    for source, output in (("l.a", "l.b"), ("l.unreadable", "l.c")):
        make(lake, source)
        make(lake, output, reads={source: {}})
    make(lake, "l.a")
    location = lake.catalog.load_table("l.unreadable").metadata_location
    request.param(Path(get_local_path(location)))
    clear_metadata_cache()
    return lake


def test_stale_checks_the_other_tables_and_reports_the_unreadable_one(unreadable_lake):
    with pytest.warns(UserWarning, match=r"l\.unreadable"):
        assert [stale.dataset for stale in lineage.stale(unreadable_lake)] == ["l.b"]

    result = CliRunner().invoke(main, ["stale", "l.c", "--check"])
    assert (result.exit_code, "l.unreadable" in result.stderr) == (1, True)


def test_each_poll_reports_the_unreadable_table(unreadable_lake):
    cursor = None
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"l\.unreadable"):
            partitions, cursor = lineage.poll_stale(unreadable_lake, cursor)
        assert [stale.dataset for stale in partitions] == ["l.b"]


def test_rebuild_restores_the_other_tables_and_reports_the_unreadable_one(
    unreadable_lake, tmp_path
):
    with reopen_lake(unreadable_lake, state=f"sqlite:///{tmp_path}/new.db") as lake:
        result = lake.rebuild()

    assert (result.restored, list(result.errors)) == (4, ["l.unreadable"])


def test_an_outage_of_the_catalog_is_an_error(lake, monkeypatch):
    make(lake, "l.a")

    def raise_connection_error(*arguments):
        raise ConnectionError

    monkeypatch.setattr(catalog_client, "RETRY_TIMEOUT_SECONDS", 0)
    for method in ("load_table", "list_namespaces"):
        monkeypatch.setattr(lake.catalog, method, raise_connection_error)
    with pytest.raises(StorageError):
        lineage.stale(lake)
