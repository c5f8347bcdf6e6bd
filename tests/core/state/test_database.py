import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from orca_core.errors import InvalidOption, NewerState, StateUnavailable
from orca_core.model.identity import StepDefinition
from orca_core.state import State, migrations, run_store, schema
from orca_core.state.lease_store import Lease
from tests.support.postgres import find_free_port


@pytest.fixture
def state(state_url):
    opened = State(state_url)
    yield opened
    opened.close()


@pytest.mark.parametrize("is_migrated", [False, True])
def test_creation_and_migration_both_give_the_declared_schema(state, is_migrated):
    def migrate_from_nothing(db):
        schema.metadata.drop_all(db)
        db.exec_driver_sql(f"DELETE FROM {schema.VERSION_TABLE}")
        migrations.upgrade(db)

    def compare(db):
        context = MigrationContext.configure(db, opts={"version_table": schema.VERSION_TABLE})
        return context.get_current_revision(), compare_metadata(context, schema.metadata)

    if is_migrated:
        state.write(migrate_from_nothing)
    assert state.read(compare) == (schema.REVISION, [])


def test_it_can_share_a_database_with_another_user_of_alembic(state_url, tmp_path):
    (tmp_path / "lake").mkdir()
    engine = sa.create_engine(state_url, poolclass=sa.NullPool)
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE runs (id integer)")
        db.exec_driver_sql("CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    State(state_url).close()
    names = sa.inspect(engine).get_table_names()
    assert {name for name in names if not name.startswith("orca_")} == {"runs", "alembic_version"}
    assert "orca_runs" in names


def test_a_newer_schema_is_rejected_by_name(state):
    state.write(lambda db: db.exec_driver_sql("UPDATE orca_version SET version_num = '0999'"))
    with pytest.raises(NewerState, match=f'"0999".*"{schema.REVISION}"'):
        State(state.url)


def test_a_failed_transaction_leaves_nothing(state):
    def fail_midway(db):
        run_store.declare_datasets(db, "nightly", ["a.b"], [])
        raise KeyError

    with pytest.raises(KeyError):
        state.write(fail_midway)
    assert state.read(lambda db: db.execute(sa.select(schema.declarations)).all()) == []


@pytest.mark.parametrize("key", [None, "k"])
def test_a_transaction_whose_reply_was_lost_can_be_repeated(state, key):
    lease, step = Lease(state), StepDefinition("nightly", "step")

    def start(db):
        return run_store.begin_attempt(
            db, run_store.acquire_run(db, "nightly", key, lease), step, lease
        )

    assert state.write(start) == state.write(start)


def test_an_unreachable_database_is_named_without_its_password():
    url = f"postgresql://me:hunter2@127.0.0.1:{find_free_port()}/orca?sslpassword=hunter2"
    with pytest.raises(StateUnavailable, match=r"127\.0\.0\.1") as caught:
        State(url, stale_after=0.1)
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__}"


@pytest.mark.parametrize(
    "url", ["me:hunter2", "mysql://me:hunter2@db/x", "sqlite://", "postgresql://me:hunter2@db:x"]
)
def test_a_url_that_cannot_hold_the_state_is_rejected(url):
    with pytest.raises(InvalidOption, match="sqlite:///") as caught:
        State(url)
    assert "hunter2" not in str(caught.value)


def test_a_reader_creates_no_database(state_url, tmp_path):
    with pytest.raises(InvalidOption, match=r"no (state database|Orca state)"):
        State(state_url, create=False)
    assert not (tmp_path / "lake").exists()


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "state.db").write_text("not a database, but long enough to be taken for one" * 9)
    with pytest.raises(StateUnavailable, match=r"state\.db failed: file is not a database"):
        State(f"sqlite:///{tmp_path}/state.db")
