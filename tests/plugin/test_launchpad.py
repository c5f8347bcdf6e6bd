"""The launchpad submits the default configuration that the GraphQL API gives it."""

import dagster as dg
import pyarrow as pa
import pytest
import yaml
from dagster._core.remote_representation.external_data import RepositorySnap
from dagster._core.snap.snap_to_yaml import default_values_yaml_from_type_snap

from orca_core import Lake, tables
from orca_dagster import OrcaIOManager, OrcaResource, declare
from tests.support.dagster import QUIET
from tests.support.rows import read_column

SECRET = "hunter2"


@dg.op(tags=declare(writes=["lake.audit"]))
def produce(context: dg.OpExecutionContext, orca: OrcaResource):
    tables.append(orca.ctx(context), "lake.audit", pa.table({"v": [1]}))
    return pa.table({"v": [2]})


@dg.job
def audit():
    produce()


def define_job(orca):
    resources = {"orca": orca, "io_manager": OrcaIOManager(orca=orca, namespace="lake")}
    return dg.Definitions(jobs=[audit], resources=resources)


def get_launchpad_config(job):
    snapshot = job.get_job_snapshot()
    schema = snapshot.config_schema_snapshot
    root = schema.get_config_snap(snapshot.mode_def_snaps[0].root_config_key)
    return yaml.safe_load(default_values_yaml_from_type_snap(schema, root))


@pytest.mark.parametrize("form", ["unset", "literal", "variable", "at_launch"])
def test_a_job_launches_with_its_default_configuration_and_shows_no_secret(
    tmp_path, monkeypatch, form
):
    state_url = f"sqlite:///{tmp_path}/{SECRET}.db"
    monkeypatch.setenv("STATE", state_url)
    properties = {"uri": f"sqlite:///{tmp_path}/c.db", "warehouse": str(tmp_path), "token": SECRET}
    options = {
        "literal": {"state_url": state_url, "catalog_properties": properties},
        "variable": {"state_url": dg.EnvVar("STATE")},
    }.get(form, {})
    orca = OrcaResource.configure_at_launch() if form == "at_launch" else OrcaResource(**options)
    definitions = define_job(orca)
    job = definitions.resolve_job_def("audit")
    config = get_launchpad_config(job)
    repository = RepositorySnap.from_def(definitions.get_repository_def())
    assert SECRET not in dg.serialize_value(repository)
    assert "***" not in repr(config)

    job.execute_in_process(config | QUIET)
    with OrcaResource(**options).lake as lake:
        assert read_column(lake, "lake.audit") + read_column(lake, "lake.produce") == [1, 2]
    assert (tmp_path / f"{SECRET}.db").exists() == bool(options)


def test_an_edit_in_the_launchpad_also_applies_to_the_io_manager(tmp_path):
    job = define_job(OrcaResource()).resolve_job_def("audit")
    config = get_launchpad_config(job)
    config["resources"]["orca"]["config"]["home"] = str(tmp_path / "edited")
    job.execute_in_process(config | QUIET)
    with Lake(tmp_path / "edited") as lake:
        assert read_column(lake, "lake.audit") + read_column(lake, "lake.produce") == [1, 2]
