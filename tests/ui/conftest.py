"""`dagster dev` on the example, and a headless Chromium that can reach only loopback."""

import shutil
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import dagster as dg
import pytest
from playwright.sync_api import expect, sync_playwright

from orca_core import Lake
from orca_core.iceberg import catalogs
from tests.cluster.harness.processes import ManagedProcess, wait_until
from tests.support.postgres import find_free_port

TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class DevServer:
    url: str
    lake: Lake
    instance: dg.DagsterInstance
    password: str = "hunter2"


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium isn't installed")
    # The rule applies to IP addresses too.
    arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    arguments += ["--disable-gpu", "--disable-software-rasterizer"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=arguments)


@pytest.fixture(scope="module")
def server(request, browser, tmp_path_factory):
    """Follows the README: `python -m example_repo`, and then `dagster dev`."""
    root, directory = request.config.rootpath, tmp_path_factory.mktemp("ui") / request.param
    directory.mkdir()
    # Dagster's default timeouts are too short for a loaded machine.
    settings = f"code_servers: {{local_startup_timeout: {TIMEOUT_SECONDS}}}"
    (directory / "dagster.yaml").write_text((root / "dagster.yaml").read_text() + settings)
    variables = {"DAGSTER_HOME": "", "DAGSTER_GRPC_TIMEOUT_SECONDS": str(TIMEOUT_SECONDS)}
    workspace = (root / "workspace.yaml").read_text()
    lake_options = {}
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").create_database()
        url = url.replace("@", f":{DevServer.password}@")
        properties = {"uri": url, "warehouse": (directory / "warehouse").as_uri()}
        variables |= {"ORCA_STATE": url, "ORCA_CATALOG": "prod"}
        variables |= {f"PYICEBERG_CATALOG__PROD__{k.upper()}": v for k, v in properties.items()}
        lake_options = {"state": url, "catalog": catalogs.named("prod", properties)}
    else:
        workspace = workspace.replace("example_repo.definitions", "tests.ui.definitions")
    (directory / "workspace.yaml").write_text(workspace)

    def start_module(*arguments):
        command = [sys.executable, "-m", *arguments]
        return stack.enter_context(ManagedProcess(directory, command, variables))

    def is_listening():
        if process.has_exited:
            process.wait_for_exit(expected_status=None)
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with ExitStack() as stack:
        start_module("example_repo", "--months", "1").wait_for_exit(0)
        port = find_free_port()
        process = start_module("dagster", "dev", "--host", "127.0.0.1", "--port", str(port))
        wait_until(is_listening, "the web server to start")
        storage = {"sqlite": {"base_dir": str(directory / ".orca" / "dagster")}}
        yield DevServer(
            f"http://127.0.0.1:{port}",
            stack.enter_context(Lake(directory / "orca", create=False, **lake_options)),
            stack.enter_context(dg.DagsterInstance.local_temp(overrides={"storage": storage})),
        )


@pytest.fixture
def page(browser, server, tmp_path):
    """A page of the UI. Its last state is saved in the test's `tmp_path`."""
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    viewport = {"width": 1400, "height": 1100}
    with browser.new_context(base_url=server.url, viewport=viewport) as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page = context.new_page()
        yield page
        page.screenshot(path=tmp_path / "page.png")
