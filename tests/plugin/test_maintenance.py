from datetime import timedelta

import dagster as dg
import pyarrow as pa
import pytest

from orca_core.errors import InvalidOption
from orca_dagster.maintenance import upkeep_job, upkeep_schedule
from tests.core.maintenance.steps import history
from tests.support.dagster import create_resources, get_failure_message, materialize_assets, run_job

NOTHING = timedelta(0)


def build_numbers(value):
    @dg.asset(name="t")
    def asset() -> pa.Table:
        return pa.table({"v": [value]})

    return asset


def test_the_job_maintains_every_table_and_reports_what_it_freed(lake):
    materialize_assets(build_numbers(1))
    materialize_assets(build_numbers(2))
    job = upkeep_job(keep=NOTHING, compact=False)
    run_job(job, run_config={"ops": {"orca_upkeep_tables": {"config": {"dry_run": True}}}})
    assert history(lake) == [[1], [2]]
    (output,) = [event for event in run_job(job).all_events if event.is_successful_output]
    assert history(lake) == [[2]]
    # A data file, its manifest, its manifest list, and two previous metadata files.
    assert output.step_output_data.metadata["files_freed"].value == 5


def test_the_job_holds_a_run_that_failed_outside_orca(lake):
    @dg.asset(deps=["t"], io_manager_key="memory")
    def notify() -> None:
        raise RuntimeError

    instance = dg.DagsterInstance.ephemeral()
    using = create_resources() | {"memory": dg.mem_io_manager}
    materialize_assets(
        build_numbers(1), notify, instance=instance, using=using, raise_on_error=False
    )
    materialize_assets(build_numbers(2), instance=instance)
    run_job(upkeep_job(keep=NOTHING, compact=False), instance=instance)
    assert history(lake) == [[1], [2]]
    run_job(upkeep_job(keep=NOTHING, hold_failed=NOTHING, compact=False), instance=instance)
    assert history(lake) == [[2]]


def test_a_table_that_fails_fails_the_job_after_the_others_are_done(lake):
    materialize_assets(build_numbers(1))
    materialize_assets(build_numbers(2))
    result = run_job(upkeep_job(["lake.typo", "lake.t"], keep=NOTHING), raise_on_error=False)
    assert "no table lake.typo" in get_failure_message(result)
    assert history(lake) == [[2]]


def test_a_dagster_run_is_undone_by_its_id(lake):
    materialize_assets(build_numbers(1))
    lake.undo(materialize_assets(build_numbers(2)).run_id)
    assert history(lake)[-1] == [1]


def test_the_schedule_needs_only_the_resource():
    definitions = dg.Definitions(schedules=[upkeep_schedule()], resources=create_resources())
    dg.Definitions.validate_loadable(definitions)
    schedule = definitions.resolve_schedule_def("orca_upkeep_schedule")
    assert (schedule.job_name, schedule.cron_schedule) == ("orca_upkeep", "0 3 * * *")


def test_a_bad_option_is_refused_when_the_job_is_defined():
    with pytest.raises(InvalidOption, match="timedelta"):
        upkeep_job(keep=30)


def test_a_dry_run_reports_what_would_happen(lake):
    materialize_assets(build_numbers(1))
    materialize_assets(build_numbers(2))
    instance = dg.DagsterInstance.ephemeral()
    result = run_job(upkeep_job(keep=NOTHING, dry_run=True), instance=instance)
    (output,) = [event for event in result.all_events if event.is_successful_output]
    metadata = output.step_output_data.metadata
    assert metadata["snapshots_to_expire"].value == 1
    assert metadata["tables"].records[0].data["Snapshots to expire"] == "1"
    assert metadata.keys().isdisjoint(["snapshots_expired", "files_freed", "bytes_freed"])
    assert not any("expired" in entry.user_message for entry in instance.all_logs(result.run_id))
