"""The guide's configuration examples, on mocks of their services."""

from datetime import timedelta

import pytest

from orca_core import tables
from orca_core.maintenance.options import MaintenanceOptions
from tests.support.rows import read_column
from tests.support.steps import (
    OTHER,
    TABLE,
    append_values,
    read_values,
    run_attempt,
    run_single_write,
)


@pytest.mark.parametrize(
    "name", ["s3tables", "glue-rest", "glue", "polaris", "lakekeeper", "nessie"]
)
def test_example_writes_reads_recognises_and_maintains(open_service, name):
    lake, _ = open_service(name)
    with run_attempt(lake, "first") as ctx, tables.transaction(ctx):
        append_values(ctx, 1)
        append_values(ctx, 10, to=OTHER)
    outcomes = [run_single_write(lake, "second", append_values, 2) for _ in range(2)]
    assert [outcome.status for outcome in outcomes] == ["made", "recognised"]
    reports = lake.maintain_tables([], MaintenanceOptions(keep=timedelta(0)))
    assert {report.dataset: report.error for report in reports} == {TABLE: "", OTHER: ""}
    with run_attempt(lake, "third") as ctx:
        assert (read_values(ctx, TABLE), read_values(ctx, OTHER)) == ([1, 2], [10])
    assert read_column(lake, TABLE) == [1, 2]
