from contextlib import contextmanager
from importlib.metadata import entry_points

import dagster as dg
import pyarrow as pa
import pytest
from dagster.components.testing import create_defs_folder_sandbox

from orca_core import Lake, lineage
from orca_dagster import OrcaComponent
from tests.support.dagster import QUIET, get_rejection_message, materialize_assets
from tests.support.rows import read_column


@dg.asset
def numbers():
    return pa.table({"v": [1, 2]})


@contextmanager
def load_component(**attributes):
    contents = {"type": "orca_dagster.OrcaComponent", "attributes": attributes}
    with create_defs_folder_sandbox() as sandbox:
        path = sandbox.scaffold_component(OrcaComponent, defs_yaml_contents=contents)
        with sandbox.load_component_and_build_defs(path) as (_, defs):
            yield defs


def test_dg_finds_the_component():
    (entry_point,) = entry_points(group="dagster_dg_cli.registry_modules", name="orca_dagster")
    assert entry_point.load().OrcaComponent is OrcaComponent


def test_a_scaffolded_component_keeps_its_lake_in_the_project(tmp_path, monkeypatch):
    monkeypatch.delenv("ORCA_HOME")
    monkeypatch.chdir(tmp_path)
    with create_defs_folder_sandbox() as sandbox:
        sandbox.scaffold_component(OrcaComponent)
        with sandbox.build_all_defs() as defs:
            materialize_assets(numbers, using=defs.resources)
        with Lake(sandbox.project_root / ".orca", create=False) as lake:
            assert read_column(lake, "public.numbers") == [1, 2]


def test_secrets_reach_the_lake_and_nothing_that_dagster_stores(postgres, tmp_path, monkeypatch):
    url = postgres.create_schema().replace("orca@", "orca:{{ env.PASSWORD }}@")
    properties = {"uri": url, "warehouse": f"file://{tmp_path}/prod", "token": "{{ env.TOKEN }}"}
    monkeypatch.setenv("PASSWORD", "hunter2")
    monkeypatch.setenv("TOKEN", "0x5EC7E7")
    with (
        load_component(state_url=url, catalog_properties=properties | {"flag": True}) as defs,
        dg.instance_for_test(temp_dir=str(tmp_path)) as instance,
    ):
        materialize_assets(numbers, using=defs.resources, instance=instance)
        (made,) = instance.get_runs()
        stored = repr([instance.get_job_snapshot(made.job_snapshot_id), made, defs])
        stored += repr(instance.all_logs(made.run_id))
        with defs.resources["orca"].lake as lake:
            assert lake.state.url.password == "hunter2"
            assert lake.catalog.properties["token"] == "0x5EC7E7"
            assert lake.catalog.properties["flag"] == "true"
            assert read_column(lake, "public.numbers") == [1, 2]
    assert "state_url" in stored
    assert "hunter2" not in stored
    assert "0x5EC7E7" not in stored


def test_an_unset_variable_is_named_and_no_other_lake_is_used(tmp_path):
    with load_component(state_url="{{ env.NO_SUCH_STATE }}") as defs:
        assert "NO_SUCH_STATE isn't set" in get_rejection_message(numbers, using=defs.resources)
    assert not (tmp_path / "lake").exists()


def test_empty_defaults_let_one_file_serve_a_laptop_too(lake):
    optional = "{{ env('NO_SUCH_VARIABLE', '') }}"
    with load_component(
        state_url=optional,
        catalog_name=optional,
        catalog_properties={"uri": optional},
        dask_scheduler=optional,
        namespace="shop",
    ) as defs:
        materialize_assets(numbers, using=defs.resources)
    assert read_column(lake, "shop.numbers") == [1, 2]
    assert len(lineage.commits(lake.state, "shop.numbers")) == 1


def test_upkeep_and_sensors_work_on_the_component_s_own_lake(tmp_path):
    with load_component(
        home=str(tmp_path / "other"),
        resource_key="archive",
        upkeep={"cron_schedule": "0 5 * * 0", "keep_days": 0, "running": True},
        stale_sensor={"assets": "numbers", "minimum_interval_seconds": 5},
        source_sensor={},
    ) as defs:
        whole = dg.Definitions.merge(defs, dg.Definitions(assets=[numbers]))
        dg.Definitions.validate_loadable(whole)
        for _ in range(3):
            materialize_assets(numbers, using=defs.resources)
        whole.resolve_job_def("archive_upkeep").execute_in_process(run_config=QUIET)
    (schedule,) = defs.schedules
    assert (schedule.cron_schedule, schedule.default_status.value) == ("0 5 * * 0", "RUNNING")
    intervals = {sensor.name: sensor.minimum_interval_seconds for sensor in defs.sensors}
    assert intervals == {"archive_stale": 5, "archive_sources": 60}
    with Lake(tmp_path / "other", create=False) as lake:
        assert len(lake.catalog.load_table("public.numbers").snapshots()) == 1


@pytest.mark.parametrize(
    ("attributes", "named"),
    [
        ({"state": "sqlite:///x"}, "state"),
        ({"upkeep": {"keep_days": -1}}, "keep"),
        ({"resource_key": "io_manager"}, "io_manager_key"),
    ],
)
def test_a_wrong_attribute_is_named(attributes, named):
    with pytest.raises(Exception) as raised, load_component(**attributes):  # noqa: PT011
        pass
    assert named in f"{raised.value} {raised.value.__cause__}"


def test_the_component_sets_the_default_frame_type():
    received = []

    @dg.asset
    def consume(numbers) -> None:
        received.append(type(numbers).__module__.partition(".")[0])

    with load_component(default_frame_type="polars") as defs:
        materialize_assets(numbers, consume, using=defs.resources)
    assert received == ["polars"]
