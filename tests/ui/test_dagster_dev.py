"""Uses the example in Dagster's UI, after the README's first command has loaded January."""

import re

import dagster as dg
import pyarrow as pa
import pytest
from playwright.sync_api import expect

from tests.cluster.harness.processes import wait_until
from tests.support.rows import read_column

pytestmark = pytest.mark.xdist_group("ui")
on_each_backend = pytest.mark.parametrize("server", ["embedded", "postgres"], indirect=True)
on_embedded_lake = pytest.mark.parametrize("server", ["embedded"], indirect=True)
LOCATION = "/locations/example_repo"


def list_runs(server, **filters):
    return server.instance.get_runs(dg.RunsFilter(**filters))


def wait_for_success(server, **filters):
    """Returns the first run that matches `filters`, once it has succeeded."""
    wait_until(lambda: list_runs(server, **filters), f"a run with {filters}")
    run_id = list_runs(server, **filters)[-1].run_id
    wait_until(lambda: server.instance.get_run_by_id(run_id).is_finished, f"run {run_id}")
    run = server.instance.get_run_by_id(run_id)
    assert run.is_success, [entry.user_message for entry in server.instance.all_logs(run_id)]
    return run


def launch_run(page, button_name):
    """Clicks the button, and returns the id of the run that it launches."""

    def is_launch(response):
        return "mutation LaunchPipelineExecution" in (response.request.post_data or "")

    with page.expect_response(is_launch) as launch:
        page.get_by_role("button", name=button_name).click()
    return launch.value.json()["data"]["launchPipelineExecution"]["run"]["id"]


def locate_value(page, name):
    """Locates the value of a row in a table of metadata."""
    row = page.get_by_role("row").filter(has=page.get_by_role("cell", name=name, exact=True))
    return row.last.get_by_role("cell").nth(1)


def set_running(page, path, is_running):
    page.goto(f"{LOCATION}/{path}")
    with page.expect_response(lambda r: "mutation St" in (r.request.post_data or "")):
        switch = locate_value(page, "Running")
        expect(switch.get_by_role("checkbox")).to_be_checked(checked=not is_running)
        switch.locator("label").click()


@on_each_backend
def test_each_job_launches_from_its_launchpad(server, page):
    run_ids = []
    for job in ("audit", "apply_changes", "orca_upkeep"):
        page.goto(f"{LOCATION}/jobs/{job}/playground")
        expect(page.locator(".CodeMirror")).to_contain_text("stale_after")
        expect(page.get_by_text("No errors")).to_be_visible()
        expect(page.locator("body")).not_to_contain_text(re.compile(rf"\*\*\*|{server.password}"))
        run_ids.append(launch_run(page, "Launch Run"))
    page.goto("about:blank")  # An open page polls the server.
    for run_id in run_ids:
        wait_for_success(server, run_ids=[run_id])

    assert read_column(server.lake, "lake.audit", "flights") == [27_004, 27_004]
    assert read_column(server.lake, "lake.flight_events", "lsn") == list(range(1, 10_001))
    page.goto("/assets/flight_events?view=events")
    expect(locate_value(page, "orca/checkpoint")).to_have_text("10000")


@on_embedded_lake
def test_an_asset_page_describes_the_commit(server, page):
    page.goto("/assets/airlines?view=events")
    wait_for_success(server, run_ids=[launch_run(page, "Materialize")])

    page.reload()
    snapshot = server.lake.catalog.load_table("lake.airlines").current_snapshot()
    expect(locate_value(page, "orca/snapshot")).to_have_text(str(snapshot.snapshot_id))
    expect(locate_value(page, "dagster/table_name")).to_have_text("lake.airlines")
    expect(locate_value(page, "orca/rows_written")).to_have_text("16")


@on_embedded_lake
def test_a_partition_links_to_the_run_that_wrote_its_inputs(server, page):
    page.goto("/assets/report?view=partitions&partition=2013-01-01")
    expect(locate_value(page, "dagster/partition_row_count")).to_have_text("1")
    page.goto(page.get_by_role("link", name="delays, run 1").get_attribute("href"))
    expect(page.get_by_text("Success", exact=True)).to_be_visible()


@on_embedded_lake
def test_a_rejection_names_the_check_the_table_and_the_rejected_rows(server, page):
    page.goto("/assets/flights?view=checks")
    expect(page.get_by_text("842 duplicate rows")).to_be_visible()
    note = locate_value(page, "orca/rejected").inner_text()
    (run_number,) = re.findall(r"orca show lake.flights --rejected (\d+)", note)
    where = "date = '2013-01-01'"
    assert len(server.lake.read("lake.flights", where=where, rejected=int(run_number))) == 2 * 842
    assert len(server.lake.read("lake.flights", where=where)) == 842

    (run,) = list_runs(server, job_name="__ASSET_JOB", statuses=[dg.DagsterRunStatus.FAILURE])
    page.goto(f"/runs/{run.run_id}?logs=type%3ASTEP_FAILURE")
    error = page.get_by_text(re.compile("CheckFailed.*flights:no_flight_twice")).first
    expect(error).to_contain_text(note)


@on_embedded_lake
def test_the_daemon_runs_both_sensors_and_the_schedule(server, page):
    airlines = server.lake.catalog.load_table("lake.airlines")
    airlines.delete("carrier = 'HA'")
    airlines.append(pa.table({"carrier": ["HA"], "name": ["Renamed"]}))
    paths = ["schedules/frequent_upkeep_schedule", "sensors/orca_stale", "sensors/orca_sources"]
    for path in paths:
        set_running(page, path, True)
    page.goto("about:blank")
    schedule_tags = {"dagster/schedule_name": "frequent_upkeep_schedule"}
    wait_until(lambda: list_runs(server, tags=schedule_tags), "the schedule's tick")
    set_running(page, paths[0], False)

    # The page doesn't reload its events.
    key = dg.AssetKey("airlines")
    wait_until(lambda: server.instance.fetch_observations(key, 1).records, "an observation")
    page.goto("/assets/airlines?view=events")
    expect(locate_value(page, "snapshot")).to_have_text(str(airlines.metadata.current_snapshot_id))

    wait_for_success(server, tags=schedule_tags)
    run = wait_for_success(server, tags={"dagster/sensor_name": "orca_stale"})
    assert "lake.airlines" in run.tags["orca/stale_cause"]
    assert len(server.lake.read("lake.delays", where="airline = 'Renamed'")) >= 31
    set_running(page, paths[1], False)
    expect(locate_value(page, "Target")).not_to_contain_text("AssetSelection")
