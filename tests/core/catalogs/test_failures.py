"""The statuses and timeouts of a catalog's requests."""

import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError
from pyiceberg.catalog.rest import RestCatalog

from orca_core import Lake
from orca_core.commit import request_tracker
from orca_core.errors import CommitFailed, CommitUnknown, InvalidOption, StorageError
from orca_core.iceberg import catalogs
from tests.core.tables.steps import T, append
from tests.support.rest import Fault, RestServer, _build_error
from tests.support.rows import read_column

SHORT_TIMEOUT = {"rest.client.socket-timeout-ms": "1000"}


class StrictServer(RestServer):
    """Like Java's with `jdbc.strict-mode`, it checks the namespace only at the commit."""

    def _create_table(self, namespace):
        namespaces = self._namespaces
        self._namespaces = {*namespaces, (namespace,)}
        try:
            return super()._create_table(namespace)
        finally:
            self._namespaces = namespaces

    def _apply_commit(self, key, commit):
        if key[:-1] not in self._namespaces:
            return _build_error(404, "NoSuchNamespaceException")
        return super()._apply_commit(key, commit)


@pytest.fixture
def server(tmp_path):
    with RestServer(f"file://{tmp_path}/warehouse") as server:
        yield server


@pytest.fixture
def lake(server):
    with Lake(catalog=catalogs.named("rest", server.properties)) as lake:
        append(lake, {"v": [1]})
        yield lake


@pytest.fixture
def delays(monkeypatch):
    """The commit's delays with the default backoff. They advance its clock without waiting."""
    seconds = []
    clock = SimpleNamespace(sleep=seconds.append, monotonic=lambda: time.monotonic() + sum(seconds))
    monkeypatch.setattr(request_tracker, "time", clock)
    monkeypatch.setattr(request_tracker, "OUTAGE_BACKOFF_SECONDS", 1.0)
    return seconds


def count_data_files(tmp_path):
    return len(list(Path(tmp_path, "warehouse").rglob("*.parquet")))


@pytest.mark.parametrize("status", [406, 413, 422, 501])
def test_rejected_commit_is_sent_once_and_leaves_no_file(server, lake, tmp_path, status):
    server.faults.append(Fault("commit", status))
    with pytest.raises(StorageError, match=T):
        append(lake, {"v": [2]})
    assert (read_column(lake, T), count_data_files(tmp_path)) == ([1], 1)


def test_throttled_commit_is_retried_with_growing_delays(server, lake, delays):
    server.faults += [Fault("commit", 429)] * 8
    append(lake, {"v": [2]})
    assert read_column(lake, T) == [1, 2]
    assert delays[:6] == sorted(delays[:6])
    assert 45 < sum(delays) < 80


def test_commit_that_stays_throttled_is_known_to_have_failed(server, lake, delays, tmp_path):
    server.faults += [Fault("commit", 429, retry_after="200")] * 3
    with pytest.raises(CommitFailed, match="throttled"):
        append(lake, {"v": [2]})
    assert sum(delays) <= request_tracker.COMMIT_TIMEOUT_SECONDS
    assert (read_column(lake, T), count_data_files(tmp_path)) == ([1], 1)


@pytest.mark.parametrize(
    ("status", "header", "expected"), [(429, "7", 7), (503, "7", 7), (503, "nan", 0)]
)
def test_retry_after_is_respected(server, lake, delays, status, header, expected):
    server.faults.append(Fault("commit", status, retry_after=header))
    append(lake, {"v": [2]})
    assert (delays, read_column(lake, T)) == ([expected], [1, 2])


def test_unavailable_catalog_leaves_the_outcome_unknown_after_backoff(server, lake, delays):
    server.faults += [Fault("commit", 503)] * 6
    with pytest.raises(CommitUnknown):
        append(lake, {"v": [2]})
    assert 23 < sum(delays) < 39


@pytest.mark.parametrize("is_stock", [False, True])
def test_commit_that_hangs_times_out_and_is_applied_once(server, is_stock):
    properties = server.properties | SHORT_TIMEOUT
    catalog = RestCatalog("rest", **properties) if is_stock else catalogs.named("rest", properties)
    with Lake(catalog=catalog) as lake:
        # Without a timeout, the client would receive the rejection.
        server.faults.append(Fault("commit", 403, commit_timing="before", delay_seconds=20))
        append(lake, {"v": [1]})
        assert read_column(lake, T) == [1]


@pytest.mark.parametrize("has_oauth2", [False, True])
def test_server_that_never_answers_is_reported(has_oauth2):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uri = f"http://127.0.0.1:{listener.getsockname()[1]}"
        properties = {"uri": uri, "rest.client.socket-timeout-ms": "50"}
        if has_oauth2:
            client = {"client_id": "id", "client_secret": "secret", "token_url": uri}
            properties["auth"] = {"type": "oauth2", "oauth2": client}
        with pytest.raises(StorageError, match="timed out"):
            catalogs.named("rest", properties)


def test_invalid_timeout_is_named(server):
    with pytest.raises(InvalidOption, match=r"socket-timeout-ms.*1m"):
        catalogs.named("rest", server.properties | {"rest.client.socket-timeout-ms": "1m"})


def test_namespace_is_created_if_only_the_commit_reports_it_missing(tmp_path):
    with (
        StrictServer(f"file://{tmp_path}/warehouse") as server,
        Lake(catalog=catalogs.named("rest", server.properties)) as lake,
    ):
        append(lake, {"v": [1]})
        assert read_column(lake, T) == [1]


@pytest.mark.parametrize("operation", ["get_table", "update_table"])
def test_glue_throttling_is_retried_and_denial_is_reported(open_service, monkeypatch, operation):
    lake, _ = open_service("glue")
    append(lake, {"v": [1]})
    send_request, codes = getattr(lake.catalog.glue, operation), []

    def send_or_raise(**arguments):
        if codes:
            response = {"Error": {"Code": codes.pop()}, "ResponseMetadata": {"HTTPStatusCode": 400}}
            raise ClientError(response, operation)
        return send_request(**arguments)

    monkeypatch.setattr(lake.catalog.glue, operation, send_or_raise)
    codes += ["ThrottlingException"] * 2
    append(lake, {"v": [2]})
    codes.append("AccessDeniedException")
    with pytest.raises(StorageError, match="AccessDeniedException"):
        append(lake, {"v": [3]})
    assert read_column(lake, T) == [1, 2]
