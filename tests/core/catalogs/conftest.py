import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from orca_core import Lake
from orca_core.iceberg import catalogs, vended_credentials
from tests.support import rest_services as services
from tests.support.rest import TOKEN
from tests.support.s3 import KEY_ID, REGION, SECRET

GUIDE = Path(__file__).parents[3] / "docs/how-to/catalogs.md"
LOCAL_SERVERS = {
    "s3tables": services.S3TablesServer,
    "glue-rest": services.GlueRestServer,
    "nessie": services.NessieServer,
}
S3_SERVERS = {"polaris": services.PolarisServer, "lakekeeper": services.LakekeeperServer}


@pytest.fixture(autouse=True)
def _isolate_aws(monkeypatch, tmp_path):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "environment")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_DEFAULT_REGION", REGION)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))


@pytest.fixture(scope="session")
def s3():
    with services.RestrictedS3() as server:
        yield server


@pytest.fixture
def clock(s3, monkeypatch):
    """The time at which the S3 server and Orca judge the expiry of credentials."""
    monkeypatch.setattr(vended_credentials, "time", s3.clock)
    return s3.clock


@pytest.fixture
def open_service(request, tmp_path):
    """Returns a function that opens a lake with an example of the guide, on its service's mock."""

    def open_lake(name, **properties):
        if name in LOCAL_SERVERS:
            server = stack.enter_context(LOCAL_SERVERS[name](f"file://{tmp_path}/warehouse"))
        elif name in S3_SERVERS:
            server = stack.enter_context(S3_SERVERS[name](request.getfixturevalue("s3")))
        else:
            server = request.getfixturevalue("s3")
            properties |= server.create_warehouse()
            properties |= {"glue.access-key-id": KEY_ID, "glue.secret-access-key": SECRET}
        example = re.search(rf"```yaml\n(catalog:\n  {name}:\n[^`]*)", GUIDE.read_text())[1]
        origin = server.endpoint if name == "glue" else server.origin
        example = re.sub(r"https://[\w.-]+", origin, example).replace("my-token", TOKEN)
        example = example.replace("my-secret", services.CLIENT_SECRET)
        (tmp_path / ".pyiceberg.yaml").write_text(example)
        catalog = catalogs.named(name, properties)
        if name == "glue-rest":
            catalog.create_namespace("lake", {"location": f"file://{tmp_path}/warehouse/lake"})
        if name == "glue":
            catalog.create_namespace_if_not_exists("lake")
            stack.callback(catalog.glue.delete_database, Name="lake")
        return stack.enter_context(Lake(tmp_path / "lake", catalog=catalog)), server

    with ExitStack() as stack:
        yield open_lake
