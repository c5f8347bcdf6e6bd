"""Rejected rows last as long as their failed run is retained."""

from pathlib import Path

import pytest

from orca_core.errors import CheckFailed, NoSuchDataset
from orca_core.maintenance.options import MaintenanceOptions
from orca_core.model.identity import StepDefinition
from orca_core.orchestrator import OrchestratorHooks
from tests.core.maintenance.steps import NO_RETENTION, ZERO, T, append, write
from tests.support.lakes import reopen_lake


class RejectingHooks(OrchestratorHooks):
    def get_validator(self, datasets):
        def reject_rows(ctx):
            raise CheckFailed("The rows are invalid.")

        return reject_rows


def write_rejected_rows(lake):
    step = StepDefinition("job", "s", "a", ["a"], writes=[T], external_id="bad-run")
    attempt = lake.begin_attempt(step, "bad-run", hooks=RejectingHooks())
    with pytest.raises(CheckFailed) as error:
        write(attempt.ctx, [666])
    attempt.record_failure(error.value)


def count_rejected_files(lake):
    return len(list(Path(lake.home).glob("warehouse/**/_rejected/**/*.parquet")))


@pytest.mark.parametrize("table_exists", [True, False])
def test_rejected_rows_are_deleted_after_hold_failed(lake, table_exists):
    if table_exists:
        append(lake, "a", 1)
    write_rejected_rows(lake)
    for options, expected_deleted, expected_remaining in [
        ({}, 0, 1),
        ({"hold_failed": ZERO, "unfinished": ["bad-run"]}, 0, 1),
        ({"hold_failed": ZERO, "dry_run": True}, 1, 1),
        ({"hold_failed": ZERO}, 1, 0),
    ]:
        (report,) = lake.maintain_tables([], MaintenanceOptions(**NO_RETENTION, **options))
        assert (report.error, report.rejected_files.count) == ("", expected_deleted)
        assert count_rejected_files(lake) == expected_remaining
    if not table_exists:
        with pytest.raises(NoSuchDataset):
            lake.maintain(T)


def test_rejected_rows_are_deleted_after_the_state_is_lost(lake):
    append(lake, "a", 1)
    write_rejected_rows(lake)
    with reopen_lake(lake, state=f"sqlite:///{lake.home}/new.db") as restored:
        assert restored.maintain(T, **NO_RETENTION).rejected_files.count == 0
        restored.maintain(T, **NO_RETENTION, hold_failed=ZERO)
    assert count_rejected_files(lake) == 0


def test_environments_rejected_rows_are_its_own(lake):
    append(lake, "a", 1)
    with lake.open_environment("pr-12", create=True) as branch:
        write_rejected_rows(branch)
        lake.maintain(T, **NO_RETENTION, hold_failed=ZERO)
        assert count_rejected_files(lake) == 1
    lake.drop_environment("pr-12")
    assert count_rejected_files(lake) == 0
