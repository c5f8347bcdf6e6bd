import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from orca_core import Lake
from orca_core.iceberg import catalogs
from tests.support import postgres as postgres_support
from tests.support.java import JavaRestServer, find_skip_reason
from tests.support.spark import start_spark

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["DAFT_ANALYTICS_ENABLED"] = "0"

# By default, rescanning the imported libraries' objects takes a sixth of the tests' time.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--java-rest",
        action="store_true",
        help="Give the lake fixtures a catalog on Iceberg's reference REST server.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sends the tests that use Spark to one worker, so that it starts once."""
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("spark"))


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    """No test sees the lake, or the Dagster instance, of whoever runs it."""
    for name in ("ORCA_STATE", "ORCA_CATALOG", "ORCA_LOGS", "ORCA_ENVIRONMENT", "DAGSTER_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ORCA_HOME", str(tmp_path / "lake"))


@pytest.fixture(autouse=True)
def _shorten_outage_backoff(monkeypatch):
    monkeypatch.setattr("orca_core.commit.request_tracker.OUTAGE_BACKOFF_SECONDS", 0.001)


def start_server():
    if not postgres_support.find_binary_directory():
        pytest.skip("Postgres isn't installed")
    with postgres_support.Postgres() as server:
        yield server


postgres = pytest.fixture(start_server, scope="session", name="postgres")
own_postgres = pytest.fixture(start_server, name="own_postgres")
"""A server that the test may stop and start."""


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    with start_spark(tmp_path_factory.mktemp("spark")) as session:
        yield session


@pytest.fixture(scope="session")
def java_rest_server():
    with JavaRestServer() as server:
        yield server


@pytest.fixture
def java_rest_properties(java_rest_server, tmp_path):
    """An empty catalog on Iceberg's reference REST server, with the embedded one's warehouse."""
    with java_rest_server.serve_catalog(tmp_path / "lake") as properties:
        yield properties


@pytest.fixture(params=["sqlite", "postgres"])
def state_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/lake/state.db"
    return request.getfixturevalue("postgres").create_schema()


@pytest.fixture
def java_rest_catalog(java_rest_properties):
    return catalogs.named("orca", java_rest_properties)


@pytest.fixture
def embedded_catalog():
    """Keeps the lake fixtures on the embedded catalog, for a test that is about that catalog."""


@pytest.fixture
def catalog_type(request):
    """The lake fixtures' catalog: "sql" is the embedded one, and "rest" is on the Java server."""
    if "embedded_catalog" in request.fixturenames:
        return "sql"
    if request.config.getoption("--java-rest"):
        return "rest"
    is_on_postgres = "any_lake" in request.fixturenames and (
        request.getfixturevalue("state_url").startswith("postgres")
    )
    return "rest" if is_on_postgres and not find_skip_reason() else "sql"


@pytest.fixture
def external_catalog(request, catalog_type, monkeypatch):
    """The catalog of the lake fixtures and of the `orca` command. None is the embedded one."""
    if catalog_type == "sql":
        return None
    catalog = request.getfixturevalue("java_rest_catalog")
    monkeypatch.setenv("ORCA_CATALOG", catalog.name)
    monkeypatch.setenv(f"PYICEBERG_CATALOG__{catalog.name.upper()}__URI", catalog.uri)
    return catalog


@pytest.fixture
def lake(tmp_path, external_catalog):
    """A lake in the test's `$ORCA_HOME`."""
    with Lake(tmp_path / "lake", catalog=external_catalog) as opened:
        yield opened


@pytest.fixture
def any_lake(tmp_path, state_url, external_catalog):
    """A lake on SQLite, and then one on Postgres and, if Java is installed, the Java server."""
    with Lake(tmp_path / "lake", catalog=external_catalog, state=state_url) as opened:
        yield opened
