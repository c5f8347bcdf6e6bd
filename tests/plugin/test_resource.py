import subprocess
import sys

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import Lake, OrcaError, lineage, tables
from orca_dagster import OrcaResource, upkeep_job
from tests.support.dagster import (
    create_resources,
    get_rejection_message,
    materialize_assets,
    run_job,
)
from tests.support.rows import read_column


@dg.asset
def numbers():
    return pa.table({"v": [1, 2]})


def test_the_lake_is_in_home_or_orca_home_or_the_working_directory(tmp_path, monkeypatch):
    materialize_assets(numbers, using=create_resources(home=tmp_path / "given"))
    materialize_assets(numbers)
    monkeypatch.delenv("ORCA_HOME")
    monkeypatch.chdir(tmp_path)
    materialize_assets(numbers)
    for directory in ("given", "lake", ".orca"):
        with Lake(tmp_path / directory, create=False) as lake:
            assert len(lineage.commits(lake.state, "lake.numbers")) == 1


def test_the_catalog_and_the_state_may_come_from_the_environment(tmp_path, state_url, monkeypatch):
    monkeypatch.setenv("STATE", state_url)
    monkeypatch.setenv("URI", f"sqlite:///{tmp_path}/prod.db")
    using = create_resources(
        catalog_name="prod",
        catalog_properties={"uri": dg.EnvVar("URI"), "warehouse": f"file://{tmp_path}/prod"},
        state_url=dg.EnvVar("STATE"),
    )
    materialize_assets(numbers, using=using)
    with using["orca"].lake as lake:
        assert read_column(lake, "lake.numbers") == [1, 2]
        assert lake.catalog.load_table("lake.numbers").location().endswith("prod/lake/numbers")
        assert len(lineage.commits(lake.state, "lake.numbers")) == 1
    assert not (tmp_path / "lake" / "catalog.db").exists()


def test_an_unset_variable_is_named():
    with pytest.raises(OrcaError, match="NO_SUCH_STATE"):
        _ = OrcaResource(state_url=dg.EnvVar("NO_SUCH_STATE")).lake


def test_a_password_reaches_no_event(postgres):
    url = f"postgresql://orca:hunter2@127.0.0.1:{postgres.port}/no_such_database"
    using, instance = (
        create_resources(state_url=url, stale_after=0.2),
        dg.DagsterInstance.ephemeral(),
    )
    assert "no_such_database" in get_rejection_message(numbers, using=using, instance=instance)
    events = instance.all_logs(instance.get_runs()[0].run_id)
    assert "hunter2" not in repr([events, using])


def test_a_step_and_the_upkeep_job_send_tasks_to_dask(lake):
    from distributed import LocalCluster

    @dg.asset(retry_policy=dg.RetryPolicy(), metadata={"write_mode": "overwrite"})
    def spread(context: dg.AssetExecutionContext, orca: OrcaResource, numbers) -> None:
        ctx = orca.ctx(context)
        target = tables.target(ctx, "lake.spread")
        tasks = [ctx.runtime.submit(tables.write_files, target, numbers) for _ in range(2)]
        tables.append_files(ctx, "lake.spread", [file for task in tasks for file in task.result()])
        assert ctx.attempt > 1

    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, processes=False, **options) as cluster:
        using = create_resources(dask_scheduler=cluster.scheduler_address)
        materialize_assets(numbers, spread, using=using)
        assert read_column(lake, "lake.spread") == [1, 1, 2, 2]
        run_job(upkeep_job(["lake.spread"]), using=using)
        assert any("rewrite_in_worker" in name for name in cluster.scheduler.task_prefixes)
    (task,) = lake.catalog.load_table("lake.spread").scan().plan_files()
    assert task.file.record_count == 4


def test_importing_the_plugin_loads_no_table_library():
    heavy = "{'pyarrow', 'pyiceberg', 'pandas', 'polars'}"
    code = f"import sys, orca_dagster; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("access", ["lake", "ctx", "io_manager"])
@pytest.mark.parametrize(
    "options",
    [{"state_url": "mysql://db"}, {"catalog_properties": {"type": "other"}}, {"stale_after": -1}],
)
def test_a_lake_with_an_invalid_option_fails_without_a_retry(access, options):
    @dg.asset(retry_policy=dg.RetryPolicy(2))
    def opener(context: dg.AssetExecutionContext, orca: OrcaResource):
        if access == "lake":
            _ = orca.lake
        elif access == "ctx":
            orca.ctx(context)
        return pa.table({"v": [1]})

    assert "InvalidOption" in get_rejection_message(opener, using=create_resources(**options))
