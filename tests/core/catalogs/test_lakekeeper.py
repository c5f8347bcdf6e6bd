"""Where Lakekeeper differs from the reference server."""

from datetime import timedelta

import pytest

from orca_core import tables
from orca_core.errors import OrcaError, StorageError
from orca_core.testing import Point
from tests.core.tables.steps import T, append, read, step, upsert
from tests.support.rows import read_column
from tests.support.steps import run_at_failpoint


def test_creation_is_retried_after_another_writer_stages_the_table(open_service):
    lake, _ = open_service("lakekeeper")

    def stage_table():
        with step(lake) as ctx:
            tables.target(ctx, T)

    with run_at_failpoint(Point.FENCED, stage_table):
        append(lake, {"v": [1]})
    assert read_column(lake, T) == [1]


def test_unsupported_property_is_named_and_not_retried(open_service):
    lake, _ = open_service("lakekeeper")
    with pytest.raises(OrcaError, match=r"write\.data\.path") as raised:
        append(lake, {"v": [1]}, table_properties={"write.data.path": "s3://bucket/data"})
    assert "FailedToSetProperties" in str(raised.value)


def test_only_maintenance_needs_a_signer_that_signs_listings(open_service):
    lake, server = open_service("lakekeeper")
    server.signs_listings = False
    append(lake, {"k": ["a", "b"], "v": [1, 2]})
    upsert(lake, {"k": ["a"], "v": [3]}, "k")
    with pytest.raises(StorageError, match="listing"):
        lake.maintain(T, keep=timedelta(0))
    assert sorted(read(lake)["v"].to_pylist()) == [2, 3]
