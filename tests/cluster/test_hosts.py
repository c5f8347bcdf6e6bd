"""A lake with local parts is rejected on a second host, and only there."""

import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import Lake, OrcaError, tables
from orca_core.iceberg import catalogs
from tests.support import dagster as dagster_support
from tests.support.rows import read_column


def patch_hostname(host):
    """Only root can really rename a host."""
    return patch.object(socket, "gethostname", lambda: host)


def append_row(lake, pipeline="nightly"):
    with lake.run(pipeline) as run, run.step("load", writes=["lake.numbers"]) as ctx:
        tables.append(ctx, "lake.numbers", pa.table({"v": [1]}))


@dg.asset(metadata={"write_mode": "append"})
def numbers():
    return pa.table({"v": [1]})


@pytest.fixture(params=["all in Dagster", "catalog", "state", "warehouse"])
def write(request, postgres, tmp_path, monkeypatch):
    """Appends a row from a host, to a lake whose named component is local. Counts the rows."""
    local_component, url = request.param, postgres.create_schema()

    def open_lake(home):
        warehouse = home / "files" if local_component == "warehouse" else tmp_path / "shared"
        catalog = catalogs.named("prod", {"uri": url, "warehouse": f"file://{warehouse}"})
        return Lake(
            home,
            catalog=None if local_component == "catalog" else catalog,
            state=None if local_component == "state" else url,
        )

    def write_with_core(host, home):
        with patch_hostname(host), open_lake(home) as lake:
            append_row(lake)
            return len(lake.catalog.load_table("lake.numbers").snapshots())

    def write_with_dagster(host, home):
        monkeypatch.setenv("ORCA_HOME", str(home))
        with patch_hostname(host):
            result = dagster_support.materialize_assets(
                numbers, instance=instance, raise_on_error=False
            )
        if not result.success:
            raise OrcaError(dagster_support.get_failure_message(result))
        with Lake(home) as lake:
            return len(read_column(lake, "lake.numbers"))

    if local_component != "all in Dagster":
        yield write_with_core
        return
    storage = {"postgres": {"postgres_url": postgres.create_database().replace("+psycopg", "")}}
    with dg.instance_for_test({"storage": storage}) as instance:
        yield write_with_dagster


def test_a_second_host_with_a_directory_of_its_own_is_rejected(write, tmp_path):
    assert write("pod-1", tmp_path / "one") == 1
    with pytest.raises(OrcaError, match=r"(?s)on pod-1, and .* on pod-2 .*Postgres"):
        write("pod-2", tmp_path / "two")
    assert not list((tmp_path / "two").rglob("*.parquet"))
    assert write("pod-1", tmp_path / "one") == 2


def test_a_second_disk_is_rejected_at_the_same_path_too(write, tmp_path):
    write("pod-1", tmp_path / "home")
    (tmp_path / "home").rename(tmp_path / "unmounted")
    with pytest.raises(OrcaError, match="Postgres"):
        write("pod-2", tmp_path / "home")


def test_a_second_directory_on_one_host_is_rejected(write, tmp_path):
    write("workstation", tmp_path / "one")
    with pytest.raises(OrcaError, match="second one"):
        write("workstation", tmp_path / "two")


def test_a_directory_that_was_copied_into_an_image_serves_only_one_pod(write, tmp_path):
    home = tmp_path / "home"
    write("builder", home)
    shutil.copytree(home, tmp_path / "image")
    write("pod-1", home)
    shutil.rmtree(home)
    (tmp_path / "image").rename(home)
    with pytest.raises(OrcaError, match="on pod-1"):
        write("pod-2", home)


def test_the_same_directory_works_under_new_host_names(write, tmp_path):
    assert [write(host, tmp_path / "volume") for host in ("a", "b", "a")] == [1, 2, 3]


@pytest.mark.parametrize("write", ["all in Dagster", "catalog", "state"], indirect=True)
def test_a_lake_that_was_deleted_can_start_again_on_its_host(write, tmp_path):
    write("workstation", tmp_path / "one")
    shutil.rmtree(tmp_path / "one")
    assert write("workstation", tmp_path / "two") >= 1


def test_the_message_says_how_to_replace_a_host_that_was_removed(write, tmp_path):
    write("old", tmp_path / "one")
    with pytest.raises(OrcaError) as raised:
        write("new", tmp_path / "two")
    Path(str(raised.value).split("empty file ")[1].splitlines()[0]).touch()
    assert write("new", tmp_path / "two") >= 1


def test_pipelines_with_states_of_their_own_may_share_a_catalog(postgres, tmp_path):
    properties = {"uri": postgres.create_schema(), "warehouse": f"file://{tmp_path}/shared"}
    for host in ("a", "b", "a"):
        with (
            patch_hostname(host),
            Lake(tmp_path / host, catalog=catalogs.named("prod", properties)) as lake,
        ):
            append_row(lake, pipeline=f"of_{host}")
    assert read_column(lake, "lake.numbers") == [1, 1, 1]


def test_a_local_lake_gets_no_marker_files(tmp_path):
    with dg.instance_for_test() as instance:
        dagster_support.materialize_assets(numbers, instance=instance)
    assert not list(tmp_path.rglob(".orca-hosts"))


OPEN_RUN_SCRIPT = """
import socket, sys
from orca_core import Lake
socket.gethostname = lambda: "pod-1"
with Lake(sys.argv[1], stale_after=float(sys.argv[2])).run("other"):
    print(flush=True)
    socket.gethostname = lambda name=input(): name
    print(flush=True)
    input()
"""


@contextmanager
def open_run_on_pod_1(home, stale_after):
    command = [sys.executable, "-c", OPEN_RUN_SCRIPT, home, str(stale_after)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_two_hosts_at_once_on_a_shared_disk_are_rejected(lake):
    expected_error = pytest.raises(OrcaError, match=r"on pod-1 .*shared disk.*Postgres")
    with open_run_on_pod_1(lake.home, stale_after=10), patch_hostname("pod-2"), expected_error:
        append_row(lake)
    assert not lake.catalog.table_exists("lake.numbers")


def test_a_pod_takes_over_the_volume_of_one_that_was_just_killed(lake):
    with open_run_on_pod_1(lake.home, stale_after=4) as process:
        process.kill()
    with patch_hostname("pod-2"):
        append_row(lake)
    assert read_column(lake, "lake.numbers") == [1]


def test_a_host_that_is_renamed_during_a_run_is_still_one_host(lake):
    with open_run_on_pod_1(lake.home, stale_after=4) as process, patch_hostname("renamed"):
        process.stdin.write(b"renamed\n")
        process.stdin.flush()
        assert process.stdout.readline()
        append_row(lake)
    assert read_column(lake, "lake.numbers") == [1]
