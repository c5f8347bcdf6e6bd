"""A checkpoint is never ahead of the rows, even if no metadata file shows a rollback any more."""

from datetime import timedelta

import pytest

from orca_core import tables
from orca_core.errors import CannotTell
from tests.core.guarantees.test_checkpoints import load_checkpoint, run_ingestion
from tests.support.rows import get_snapshots, read_column
from tests.support.steps import (
    SOURCE,
    TABLE,
    ExternalEngine,
    append_values,
    make_rows,
    run_attempt,
    run_single_write,
)

_LOG_PROPERTIES = {"write.metadata.previous-versions-max": "1"}


@pytest.fixture
def engine(lake):
    return ExternalEngine(lake).create(**_LOG_PROPERTIES)


def hide_history(engine):
    """Leaves only other engines' snapshots, in the table and in its metadata log."""
    engine.append(100)
    engine.append(101)
    engine.expire()
    engine.append(102)


def roll_back_last_commit(lake, engine):
    *_, previous, last = get_snapshots(lake, TABLE)
    engine.roll_back(previous.snapshot_id)
    return last.snapshot_id


@pytest.mark.parametrize("is_rolled_back", [True, False])
def test_without_evidence_the_step_stops_until_the_commit_is_settled(lake, engine, is_rolled_back):
    run_ingestion(lake, "first", 4)
    snapshot_id = engine.table.metadata.current_snapshot_id
    if is_rolled_back:
        roll_back_last_commit(lake, engine)
    else:
        engine.compact()
    hide_history(engine)
    # Another partition's commit must not make the checkpoint look valid.
    for run in ("second", "third"):
        with pytest.raises(CannotTell, match=rf'lake.settle\("{TABLE}", {snapshot_id}'):
            run_ingestion(lake, run, 5)
        run_ingestion(lake, f"other {run}", 1, keys=("b",))
    lake.settle(TABLE, snapshot_id, made=not is_rolled_back)
    run_ingestion(lake, "last", 5)
    assert read_column(lake, TABLE) == [0, *range(5), 100, 101, 102]


def test_an_offset_is_not_ahead_of_the_rows(lake, engine):
    def copy_new_rows(run):
        with run_attempt(lake, run) as ctx, tables.transaction(ctx):
            tables.append(ctx, TABLE, tables.read(ctx, SOURCE, incremental=True))

    for value in (1, 2):
        run_single_write(lake, f"load {value}", append_values, value, to=SOURCE, step="load")
        copy_new_rows(f"copy {value}")
    snapshot_id = roll_back_last_commit(lake, engine)
    hide_history(engine)
    with pytest.raises(CannotTell):
        copy_new_rows("stopped")
    lake.settle(TABLE, snapshot_id, made=False)
    copy_new_rows("last")
    assert read_column(lake, TABLE) == [1, 2, 100, 101, 102]


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_live_file_of_the_commit_shows_that_the_checkpoint_is_valid(lake, version):
    engine = ExternalEngine(lake).create(**_LOG_PROPERTIES, **{"format-version": version})
    run_ingestion(lake, "first", 4)
    hide_history(engine)
    assert load_checkpoint(lake) == 4


def test_a_live_file_of_a_later_commit_shows_it_too(lake, engine):
    run_ingestion(lake, "first", 4)
    assert lake.maintain(TABLE).compacted.count
    hide_history(engine)
    assert load_checkpoint(lake) == 4


def test_orcas_own_expiry_never_makes_a_checkpoint_unknown(lake, engine):
    run_ingestion(lake, "first", 4)
    engine.compact()
    for value in (100, 101):
        engine.append(value)
        lake.maintain(TABLE, keep=timedelta(0), compact=False)
    assert len(get_snapshots(lake, TABLE)) == 1
    assert load_checkpoint(lake) == 4


@pytest.mark.parametrize("value", [None, 4])
def test_an_unknown_checkpoint_can_be_overwritten(lake, engine, value):
    run_ingestion(lake, "first", 4)
    engine.compact()
    hide_history(engine)
    lake.set_checkpoint(TABLE, value, partition="a")
    assert load_checkpoint(lake) == value


def test_a_lost_value_stays_unknown_after_another_partitions_commit(lake, engine):
    base_id = engine.append(8)
    run_ingestion(lake, "first", 4)
    engine.roll_back(base_id)
    engine.expire()
    for size in (1, 2):
        run_ingestion(lake, f"other {size}", size, keys=("b",))
    engine.expire()
    with pytest.raises(CannotTell, match="orca checkpoint"):
        load_checkpoint(lake)


@pytest.mark.parametrize("is_rolled_back", [True, False])
def test_a_clone_has_the_checkpoint_that_productions_metadata_log_shows(lake, is_rolled_back):
    engine = ExternalEngine(lake).create()
    run_ingestion(lake, "first", 4)
    if is_rolled_back:
        roll_back_last_commit(lake, engine)
    engine.compact()
    hide_history(engine)
    with lake.open_environment("pr-12", create=True) as environment:
        assert load_checkpoint(environment) == (2 if is_rolled_back else 4)


def test_a_full_refresh_recovers_unknown_tombstones(lake, engine):
    def merge_events(run, operations, **options):
        events = make_rows(*range(len(operations))).append_column("op", [list(operations)])
        with run_attempt(lake, run, keys=(), **options) as ctx:
            tables.get_checkpoint(ctx, TABLE)
            merge_options = {"sequence_by": "v", "delete_when": "op = 'D'"}
            tables.upsert(ctx, TABLE, events, "k", checkpoint=run, **merge_options)

    merge_events("first", "ID")
    hide_history(engine)
    with pytest.raises(CannotTell):
        merge_events("second", "IDI")
    merge_events("refresh", "IDI", full_refresh=True)
    merge_events("last", "IDIU")
    assert read_column(lake, TABLE) == [3]
