"""Blocking checks and multi-asset transactions, across processes, kills and re-executions."""

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import tables
from orca_dagster import OrcaResource
from tests.plugin.checks.event_log import get_check_results, get_materialized_names


@pytest.mark.parametrize("strategy", ["FROM_FAILURE", "FROM_ASSET_FAILURE"])
def test_a_reexecution_after_a_rejection_computes_the_asset_again(
    create_deployment, instance, executor, strategy
):
    integration = "io" if strategy == "FROM_FAILURE" else "resource"
    deployment = create_deployment(scenario="checked", executor=executor, integration=integration)
    deployment.update_sources(external=" bad")
    rejected = deployment.launch_and_execute("log", "report", expected_status="FAILURE")
    assert "CheckFailed" in deployment.get_error_text(rejected)
    assert get_check_results(instance, rejected) == [("is_valid", False)]
    assert get_materialized_names(instance, rejected) == []
    assert deployment.lake.catalog.list_tables("lake") == [("lake", "source")]

    deployment.update_sources(external=" good")
    repaired = deployment.reexecute_run(rejected, strategy)
    assert deployment.get_metadata(repaired, "log")["orca/checks_before_commit"] == "is_valid"
    assert get_check_results(instance, repaired) == [("is_valid", True)]
    assert deployment.read_values("log") == deployment.read_values("report") == ["a good"]


def test_a_backfill_starts_nothing_downstream_of_a_rejected_partition(create_deployment, instance):
    deployment = create_deployment(scenario="checked", is_partitioned=True)
    deployment.update_sources(external=" bad")
    backfill = deployment.execute_backfill(["mon"], "log", downstream=["report"])
    assert backfill.status.value == "COMPLETED_FAILED"
    (run,) = deployment.get_backfill_runs(backfill)
    assert get_check_results(instance, run.run_id) == [("is_valid", False)]
    assert deployment.lake.catalog.list_tables("lake") == [("lake", "source")]


@pytest.mark.parametrize(
    ("name", "point", "is_committed", "materialized"),
    [
        ("right", "read", False, []),
        ("right", "fenced", False, []),
        ("left", "committed", True, []),
        ("right", "recorded", True, []),
        ("left", "materialized", True, ["left"]),
    ],
)
def test_the_event_log_and_the_tables_agree_after_a_kill(
    create_deployment, instance, name, point, is_committed, materialized
):
    deployment = create_deployment(scenario="atomic_pair", executor="multiprocess")
    deployment.faults.add_failure(name, point, action="kill")
    killed = deployment.launch_and_execute("left", "right", expected_status="FAILURE")
    assert get_materialized_names(instance, killed) == materialized
    for table in ("lake.left", "lake.right"):
        assert deployment.lake.catalog.table_exists(table) == is_committed

    retry = deployment.reexecute_run(
        killed, "FROM_ASSET_FAILURE" if materialized else "FROM_FAILURE"
    )
    for asset in ("left", "right"):
        (snapshot,) = deployment.lake.catalog.load_table(f"lake.{asset}").snapshots()
        metadata = deployment.get_metadata(retry, asset)
        assert metadata["orca/snapshot"] == str(snapshot.snapshot_id)
        assert metadata["orca/commit"] == ("recognised" if is_committed else "made")
        assert deployment.read_values(asset) == ["a"]


def test_an_output_commits_when_it_is_yielded_if_downstream_steps_start_then(create_job, lake):
    committed = []

    @dg.multi_asset(
        specs=[dg.AssetSpec("left"), dg.AssetSpec("right")],
        check_specs=[dg.AssetCheckSpec("is_valid", asset="right", blocking=True)],
    )
    def pair(context, orca: OrcaResource):
        for name in ("left", "right"):
            tables.replace(orca.ctx(context), f"lake.{name}", pa.table({"v": [1]}))
            yield dg.MaterializeResult(asset_key=name)
            committed.append(lake.catalog.table_exists(f"lake.{name}"))
        yield dg.AssetCheckResult(passed=True, asset_key="right")

    config = {"step_dependency_config": {"require_upstream_step_success": False}}
    create_job(pair).execute_run(run_config={"execution": {"config": config}})
    assert committed == [True, False]
    assert lake.catalog.table_exists("lake.right")
