"""A process shares one Postgres connection, briefly, and batches a transaction's statements."""

import os
import time

import pytest
import sqlalchemy as sa

from orca_core import Lake
from orca_core.iceberg import catalogs
from orca_core.postgres import IDLE_TIMEOUT_SECONDS
from orca_core.state import State, schema
from orca_core.state.database import insert_if_absent
from tests.support.rows import read_column
from tests.support.steps import TABLE, InjectedError, append_values, run_single_write


def get_backend_id(state):
    return state.read(lambda db: db.exec_driver_sql("SELECT pg_backend_pid()").scalar())


def test_one_generic_url_serves_the_state_and_the_catalog(postgres, tmp_path):
    url = postgres.create_schema().replace("+psycopg", "")
    catalog = catalogs.named("lake", {"uri": url, "warehouse": str(tmp_path)})
    with Lake(catalog=catalog, state=url) as lake:
        run_single_write(lake, "first", append_values, 1)
        assert read_column(lake, TABLE) == [1]
        assert catalog.engine is lake.state.engine


def test_an_idle_connection_is_closed(postgres):
    state = State(postgres.create_schema())
    backend_id = get_backend_id(state)
    time.sleep(IDLE_TIMEOUT_SECONDS)
    deadline = time.monotonic() + 30
    while state.engine.pool.checkedin() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert get_backend_id(state) != backend_id


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_opens_its_own_connection(postgres):
    state = State(postgres.create_schema())
    backend_id = get_backend_id(state)
    if (child_id := os.fork()) == 0:
        os._exit(get_backend_id(state) == backend_id)
    assert os.waitpid(child_id, 0)[1] == 0


@pytest.mark.parametrize("text", ["'; DROP TABLE orca_runs; --", "100%s %(x)s \\ é$$"])
def test_deferred_statements_keep_their_values_and_roll_back(postgres, text):
    state = State(postgres.create_schema())

    def insert_row(db, pipeline):
        row = {"pipeline": pipeline, "dataset": text, "writes": True}
        db.execute(insert_if_absent(schema.declarations), row)
        assert db.scalar(sa.select(sa.literal(-(2**63), sa.BigInteger))) == -(2**63)
        if pipeline == "failed":
            raise InjectedError

    state.write(lambda db: insert_row(db, "kept"))
    with pytest.raises(InjectedError):
        state.write(lambda db: insert_row(db, "failed"))
    query = sa.select(schema.declarations.c.pipeline, schema.declarations.c.dataset)
    assert state.read(lambda db: db.execute(query).all()) == [("kept", text)]
