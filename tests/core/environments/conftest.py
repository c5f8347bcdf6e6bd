import pytest

from orca_core import Lake
from orca_core.iceberg import catalogs


@pytest.fixture(params=["embedded", "postgres", "rest"])
def production(request, tmp_path):
    """A lake on each kind of catalog in turn. All of its files are in `tmp_path`."""
    warehouse = f"file://{tmp_path}/warehouse"
    if request.param == "embedded":
        yield request.getfixturevalue("lake")
    elif request.param == "postgres":
        url = request.getfixturevalue("postgres").create_schema()
        catalog = catalogs.named("test", {"type": "sql", "uri": url, "warehouse": warehouse})
        with Lake(tmp_path / "lake", catalog=catalog, state=url) as lake:
            yield lake
    else:
        with Lake(tmp_path / "lake", catalog=request.getfixturevalue("java_rest_catalog")) as lake:
            yield lake


@pytest.fixture
def development(production):
    with production.open_environment("pr-12", create=True) as lake:
        yield lake


@pytest.fixture
def branch(lake):
    """An environment of the embedded lake."""
    with lake.open_environment("pr-12", create=True) as opened:
        yield opened
