"""The environment that the resource and the component write to."""

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import Lake
from tests.plugin.test_component import load_component
from tests.support.dagster import create_resources, get_rejection_message, materialize_assets
from tests.support.rows import read_column

BRANCH = {"DAGSTER_CLOUD_IS_BRANCH_DEPLOYMENT": "1", "DAGSTER_CLOUD_DEPLOYMENT_NAME": "a1b2"}
PRODUCTION = {"DAGSTER_CLOUD_IS_BRANCH_DEPLOYMENT": "0", "DAGSTER_CLOUD_DEPLOYMENT_NAME": "prod"}


def build_events(value):
    metadata = {"write_mode": "append", "schema": "lake"}
    return dg.asset(lambda: pa.table({"v": [value]}), name="events", metadata=metadata)


def assert_only_environment_has_changed(lake, environment):
    with Lake(lake.home, environment=environment) as written:
        assert read_column(written, "lake.events") == [1, 2]
    assert read_column(lake, "lake.events") == ([1] if environment else [1, 2])


@pytest.mark.parametrize(
    ("option", "variables", "expected"),
    [
        ("pr-12", BRANCH | {"ORCA_ENVIRONMENT": "dev"}, "pr-12"),
        (None, BRANCH | {"ORCA_ENVIRONMENT": "dev"}, "dev"),
        (None, BRANCH, "a1b2"),
        (dg.EnvVar("EMPTY"), BRANCH | {"EMPTY": "", "ORCA_ENVIRONMENT": ""}, "a1b2"),
        (None, PRODUCTION, ""),
    ],
    ids=["option", "variable", "branch", "empty", "production"],
)
def test_the_environment_is_the_option_or_the_variable_or_the_branch(
    lake, monkeypatch, option, variables, expected
):
    materialize_assets(build_events(1))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    materialize_assets(build_events(2), using=create_resources(environment=option))
    assert_only_environment_has_changed(lake, expected)


def test_a_branch_deployment_without_a_name_writes_nothing(lake, monkeypatch):
    monkeypatch.setenv("DAGSTER_CLOUD_IS_BRANCH_DEPLOYMENT", "1")
    assert "DAGSTER_CLOUD_DEPLOYMENT_NAME" in get_rejection_message(build_events(1))
    assert not lake.catalog.list_namespaces()


def test_the_component_takes_its_environment_from_a_template(lake, monkeypatch):
    materialize_assets(build_events(1))
    monkeypatch.setenv("BRANCH", "feature/x")
    with load_component(environment="{{ env.BRANCH }}") as defs:
        materialize_assets(build_events(2), using=defs.resources)
    assert_only_environment_has_changed(lake, "feature/x")
