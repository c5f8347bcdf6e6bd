"""The state database and the SQL catalog behind PgBouncer in transaction mode."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from orca_core import Lake, lineage, tables
from orca_core.iceberg import catalogs
from tests.support.postgres import find_free_port
from tests.support.rows import read_column
from tests.support.steps import OTHER, TABLE, append_values, run_attempt


@pytest.fixture
def pooled_url(postgres):
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("PgBouncer isn't installed")
    port, database = find_free_port(), sa.make_url(postgres.create_database()).database
    configuration = postgres.directory / f"pgbouncer-{port}.ini"
    # Round robin gives a client another server connection for each transaction.
    configuration.write_text(
        f"[databases]\nlake = host=127.0.0.1 port={postgres.port} dbname={database} user=orca\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        "log_connections = 0\nlog_disconnections = 0\n"
    )
    with subprocess.Popen(
        [program, configuration], user=postgres.user, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert any("process up" in line for line in process.stderr)
            yield f"postgresql://orca@127.0.0.1:{port}/lake"
        finally:
            process.kill()


def test_production_and_an_environment_share_pooled_connections(pooled_url, tmp_path):
    def write_both_tables(lake, value):
        with run_attempt(lake, f"run {value}") as ctx, tables.transaction(ctx):
            append_values(ctx, value)
            append_values(ctx, value, to=OTHER)

    catalog = catalogs.named("test", {"uri": pooled_url, "warehouse": f"{tmp_path}/warehouse"})
    with Lake(tmp_path / "lake", catalog=catalog, state=pooled_url) as lake:
        write_both_tables(lake, 0)
        with lake.open_environment("pr-1", create=True) as environment:
            write_both_tables(environment, -1)
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(write_both_tables, [lake, environment] * 3, range(1, 7)))
            assert read_column(environment, OTHER) == [-1, 0, 2, 4, 6]
            assert [len(lineage.runs(opened.state)) for opened in (lake, environment)] == [4, 4]
        lake.drop_environment("pr-1")
        assert read_column(lake, TABLE) == read_column(lake, OTHER) == [0, 1, 3, 5]
