"""The table commands on S3."""

import pytest
from werkzeug.wrappers import Response

from orca_core import Lake
from orca_core.iceberg import catalogs
from tests.core.cli.commands import read_ids, write_rows
from tests.support.s3 import S3
from tests.support.steps import OTHER, TABLE


@pytest.fixture(scope="module")
def s3():
    with S3() as server:
        yield server


@pytest.fixture
def s3_lake(s3, tmp_path):
    properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", **s3.create_warehouse()}
    with Lake(tmp_path / "lake", catalog=catalogs.named("test", properties)) as lake:
        yield lake


def test_renamed_table_and_its_successor_are_purged_separately(s3, s3_lake):
    write_rows(s3_lake, TABLE, {"id": [1]})
    s3_lake.rename(TABLE, OTHER)
    write_rows(s3_lake, TABLE, {"id": [2]})
    assert s3_lake.describe(TABLE).location != s3_lake.describe(OTHER).location
    s3_lake.drop(OTHER, purge=True)
    assert read_ids(s3_lake, TABLE) == [2]
    s3_lake.drop(TABLE, purge=True)
    bucket = s3_lake.catalog.properties["warehouse"].split("/")[2]
    objects = s3.client.list_objects_v2(Bucket=bucket).get("Contents", [])
    assert [item["Key"] for item in objects if item["Size"]] == []


def test_table_is_created_if_the_store_denies_access_to_missing_keys(s3, s3_lake, monkeypatch):
    server, denied_paths = s3._server._server, []
    application = server.app

    def deny_marker(environ, start_response):
        if not environ["PATH_INFO"].endswith("_orca-reserved"):
            return application(environ, start_response)
        denied_paths.append(environ["PATH_INFO"])
        return Response(status=403)(environ, start_response)

    monkeypatch.setattr(server, "app", deny_marker)
    write_rows(s3_lake, TABLE, {"id": [1]})
    assert denied_paths
    assert read_ids(s3_lake, TABLE) == [1]
