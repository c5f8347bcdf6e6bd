"""Expiry keeps what incremental consumers and checkpoints need."""

from datetime import timedelta
from unittest.mock import patch

import pytest
from pyiceberg.exceptions import ForbiddenError

from orca_core import tables
from orca_core.errors import CannotReadChanges
from orca_core.maintenance.options import MaintenanceOptions
from tests.core.maintenance.steps import NO_RETENTION, ZERO, T, advance_clock_days, append, history
from tests.support.lakes import reopen_lake
from tests.support.rows import get_snapshots, read_column
from tests.support.steps import ExternalEngine, make_rows

COPY = "lake.copy"
EXPIRY = {**NO_RETENTION, "hold_failed": ZERO, "compact": False}


def copy_new_rows(lake, source=T, target=COPY):
    with lake.run("copy") as run, run.step("s", reads=[source], writes=[target]) as ctx:
        tables.append(ctx, target, tables.read(ctx, source, incremental=True))


@pytest.fixture
def lagging_lake(lake):
    append(lake, "a", 1)
    append(lake, "a", 2)
    copy_new_rows(lake)
    append(lake, "a", 3)
    append(lake, "a", 4)
    return lake


@pytest.mark.parametrize("is_state_lost", [False, True])
def test_unread_snapshots_are_kept_until_they_are_read(lagging_lake, tmp_path, is_state_lost):
    state = f"sqlite:///{tmp_path}/lake/{'new' if is_state_lost else 'state'}.db"
    with reopen_lake(lagging_lake, state=state) as lake:
        assert lake.maintain(T, **EXPIRY, dry_run=True).snapshots_expired == 1
        report = lake.maintain(T, **EXPIRY)
        assert history(lake) == [[1, 2], [1, 2, 3], [1, 2, 3, 4]]
        assert [COPY in note for note in report.notes] == [True]
        copy_new_rows(lake)
        assert lake.maintain(T, **EXPIRY).notes == []
        assert history(lake) == [read_column(lake, COPY)] == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("days", "options", "expected_count"),
    [(89, {}, 3), (91, {}, 1), (91, {"hold_unread": timedelta(days=92)}, 3)],
)
def test_unread_snapshots_are_kept_for_90_days(lagging_lake, days, options, expected_count):
    with advance_clock_days(days):
        assert lagging_lake.maintain(T, **EXPIRY, **options).snapshots_kept == expected_count


def test_erasure_overrides_a_lagging_consumer(lagging_lake):
    assert lagging_lake.maintain(T, **EXPIRY, hold_unread=ZERO).snapshots_kept == 1
    with pytest.raises(CannotReadChanges):
        copy_new_rows(lagging_lake)


def test_consumer_that_cannot_be_loaded_holds_every_recent_snapshot(lagging_lake):
    load_table = lagging_lake.catalog.load_table

    def deny_consumer(identifier):
        if identifier == ("lake", "copy"):
            raise ForbiddenError("access denied")
        return load_table(identifier)

    with patch.object(lagging_lake.catalog, "load_table", deny_consumer):
        assert lagging_lake.maintain(T, **EXPIRY).snapshots_expired == 0


def test_consumer_that_starts_during_a_round_is_seen(lake):
    for dataset in ("lake.first", COPY, T):
        append(lake, "a", 0, dataset=dataset)
    reports = lake.maintain_tables(["lake.first", T], MaintenanceOptions(**EXPIRY))
    next(reports)
    copy_new_rows(lake)
    append(lake, "a", 1)
    assert next(reports).snapshots_kept == 2


def test_checkpoint_rollback_outlasts_expiry(lake):
    for value in (1, 2):
        with lake.run("ingest") as run, run.step("s", writes=[T]) as ctx:
            tables.get_checkpoint(ctx, T)
            tables.append(ctx, T, make_rows(value), checkpoint=value)
    engine = ExternalEngine(lake, T)
    engine.roll_back(get_snapshots(lake, T)[0].snapshot_id)
    engine.append(3)
    assert lake.maintain(T, **EXPIRY).snapshots_kept == 1
    with lake.run("ingest") as run, run.step("s", writes=[T]) as ctx:
        assert tables.get_checkpoint(ctx, T) == 1
