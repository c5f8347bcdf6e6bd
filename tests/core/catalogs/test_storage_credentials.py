"""Vended credentials and remote signing, on an S3 server that checks each request's key."""

import pickle

import pyarrow as pa
import pytest
from cachetools import LRUCache

from orca_core import tables
from orca_core.errors import InvalidOption, StorageError
from orca_core.iceberg import vended_credentials
from tests.core.tables.steps import T, append, read, step
from tests.support.rest import TOKEN, Fault
from tests.support.rest_services import CLIENT_SECRET, PolarisServer
from tests.support.rows import read_column

ROWS = pa.table({"v": [1, 2]})
HOUR = 3600


@pytest.fixture
def send_to_worker(monkeypatch):
    def copy_value(value):
        pickled = pickle.dumps(value)
        assert TOKEN.encode() not in pickled
        assert CLIENT_SECRET.encode() not in pickled
        with monkeypatch.context() as worker:
            worker.setattr(vended_credentials, "_loaders", LRUCache(1))
            return pickle.loads(pickled)

    return copy_value


@pytest.mark.parametrize("has_endpoint", [True, False])
def test_credentials_that_expire_during_a_step_are_refreshed(
    open_service, clock, monkeypatch, has_endpoint
):
    monkeypatch.setattr(PolarisServer, "has_credentials_endpoint", has_endpoint)
    lake, _ = open_service("polaris")

    def iter_slow_batches():
        for batch in ROWS.to_batches(1):
            yield batch
            clock.offset_seconds += 2 * HOUR

    append(lake, pa.RecordBatchReader.from_batches(ROWS.schema, iter_slow_batches()))
    with step(lake) as ctx:
        scan = tables.scan(ctx, T)
        clock.offset_seconds += 2 * HOUR
        assert scan.to_arrow() == ROWS


def test_failed_refresh_is_an_error_only_after_the_expiry(open_service, clock):
    lake, server = open_service("polaris")
    append(lake, ROWS)
    with step(lake) as ctx:
        scan = tables.scan(ctx, T)
        server.faults += [Fault("load", 503)] * 100
        clock.offset_seconds += 0.75 * HOUR
        assert scan.to_arrow() == ROWS
        clock.offset_seconds += HOUR
        with pytest.raises(StorageError, match="503"):
            scan.to_arrow()


def test_workers_get_fresh_credentials_and_name_their_expiry(open_service, clock, send_to_worker):
    lake, _ = open_service("polaris")
    append(lake, ROWS)
    with step(lake) as ctx:
        (part,) = tables.scan(ctx, T).split(1)
        clock.offset_seconds += 2 * HOUR
        part = send_to_worker(part)
        assert part.to_arrow() == ROWS
        clock.offset_seconds += 2 * HOUR
        with pytest.raises(StorageError, match="expired"):
            part.to_arrow()


def test_files_are_committed_after_their_workers_credentials_expire(
    open_service, clock, send_to_worker
):
    lake, _ = open_service("polaris")
    for _ in range(2):
        with step(lake) as ctx:
            files = tables.write_files(send_to_worker(tables.target(ctx, T)), ROWS)
            result = pickle.dumps(files)
            clock.offset_seconds += 2 * HOUR
            tables.append_files(ctx, T, pickle.loads(result))
    assert read_column(lake, T) == [1, 1, 2, 2]


def test_each_table_is_signed_by_its_own_endpoint(open_service):
    lake, server = open_service("lakekeeper")
    append(lake, ROWS)
    with step(lake, reads=[T], writes=["lake.copy"]) as ctx:
        scan = tables.scan(ctx, T)
        tables.append(ctx, "lake.copy", ROWS)
        assert scan.to_arrow() == ROWS
        with pytest.raises(InvalidOption, match=r"s3\.signer"):
            pickle.dumps(scan)
    server.denies_signing = True
    with pytest.raises(StorageError, match="403"):
        read(lake)


def test_workers_of_a_signed_table_use_the_configured_keys(open_service, s3, send_to_worker):
    lake, _ = open_service("lakekeeper", **s3.properties)
    append(lake, ROWS)
    with step(lake) as ctx:
        (part,) = tables.scan(ctx, T).split(1)
        rows = send_to_worker(part).to_arrow()
        files = tables.write_files(send_to_worker(tables.target(ctx, T)), rows)
        tables.append_files(ctx, T, files)
    assert read_column(lake, T) == [1, 1, 2, 2]
