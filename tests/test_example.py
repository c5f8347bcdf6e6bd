import os
import re
import subprocess
import sys
from datetime import date

import dagster as dg
import polars as pl
import pyarrow.compute as pc
import pytest

from example_repo import incremental, source
from orca_core import testing
from tests.support.dagster import materialize_assets
from tests.support.rows import read_column, read_rows


def test_the_example_gives_the_published_figures_and_rejects_duplicates(
    lake, tmp_path, pytestconfig
):
    def run_module(*arguments):
        environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
        command = [sys.executable, "-m", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    printed = run_module("example_repo")
    assert "10.04" in printed
    assert "lake.weather" in printed
    first_report = read_rows(lake, "lake.report")

    printed = run_module("example_repo", "--months", "1")
    assert "flights:no_flight_twice" in printed
    (run_number,) = re.findall(r"`orca show lake.flights --rejected (\d+)`", printed)
    rejected = lake.read("lake.flights", rejected=int(run_number), where="date = '2013-01-01'")
    assert rejected.num_rows == 2 * 842

    flights = lake.catalog.load_table("lake.flights").scan(selected_fields=("date", "dep_delay"))
    flights = flights.to_arrow()
    assert flights.num_rows == 51_955
    assert flights.filter(pc.field("date") == date(2013, 1, 1)).num_rows == 842
    january = flights.filter(pc.field("date") < date(2013, 2, 1))
    mean = pc.mean(january["dep_delay"]).as_py()
    assert round(mean, 2) == 10.04
    assert read_rows(lake, "lake.report") == first_report
    (reported,) = (row for row in first_report if row["month"] == date(2013, 1, 1))
    assert reported["mean_dep_delay"] == pytest.approx(mean)
    assert read_column(lake, "lake.audit", "flights") == [51_955, 51_955]
    assert read_column(lake, "lake.flight_events", "lsn") == list(range(1, 10_001))


def test_the_incremental_pipeline_equals_a_full_recomputation(lake):
    def read_state():
        events, status, deltas = (pl.DataFrame(read_rows(lake, name)) for name in datasets)
        return sort_rows(events, status, deltas.group_by("carrier").sum())

    def sort_rows(*frames):
        return [sorted(frame.to_dicts(), key=repr) for frame in frames]

    assets = dg.load_assets_from_modules([incremental])
    datasets = ["lake.flight_events", "lake.flight_status", "lake.carrier_deltas"]
    for dataset in datasets:
        with testing.crash_after_commit(dataset):
            assert not materialize_assets(*assets, raise_on_error=False).success
    materialize_assets(*assets)

    events = source.fetch_events(after_lsn=0, limit=20_000)
    latest = events.unique("id", keep="last")
    assert set(latest["status"]) == {"scheduled", "departed", "cancelled"}
    status = latest.filter(pl.col("status") != "cancelled")
    totals = status.group_by("carrier").agg(flights=pl.len(), minutes=pl.sum("dep_delay"))
    expected = sort_rows(events, status, totals)
    assert read_state() == expected

    derived = [incremental.flight_status, incremental.carrier_deltas]
    materialize_assets(*assets, only=derived, tags={"orca/full_refresh": "true"})
    assert read_state() == expected
    assert len(read_rows(lake, "lake.carrier_deltas")) == totals.height
