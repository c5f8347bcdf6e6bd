"""Maintenance prunes old runs, and keeps the lineage of live rows."""

import random

import pytest

from orca_core import lineage, tables
from orca_core.errors import InvalidOption
from orca_core.maintenance.options import MaintenanceOptions
from tests.core.maintenance.steps import (
    NO_RETENTION,
    ZERO,
    T,
    append,
    fail_attempt,
    files,
    replace,
    write,
)
from tests.support.rows import read_column

REPORT, SUMMARY = "lake.report", "lake.summary"


def derive_partition(lake, key, source=T, target=REPORT):
    with lake.run("derive") as run, run.step(target, key, reads=[source], writes=[target]) as ctx:
        tables.replace(ctx, target, tables.read(ctx, source, partition_by="k"), partition_by="k")
    return run.number


def maintain_lake(lake, **options):
    reports = list(lake.maintain_tables([], MaintenanceOptions(**NO_RETENTION, **options)))
    assert [report.error for report in reports if report.error] == []
    return sum(report.runs_pruned for report in reports)


def list_run_numbers(lake):
    return sorted(run.number for run in lineage.runs(lake.state, None))


def test_replaced_runs_go_and_the_sources_of_live_rows_stay(any_lake):
    lake = any_lake
    dead = [replace(lake, "a", 1), derive_partition(lake, "a")]
    for value in (2, 3):
        replace(lake, "a", value)
        derive_partition(lake, "a")
    dead.append(replace(lake, "a", 4))
    for value in (5, 6):
        replace(lake, "a", value)
    assert maintain_lake(lake, compact=False) == 0
    run_numbers, stale = list_run_numbers(lake), lineage.stale(lake)
    assert maintain_lake(lake, keep_history=ZERO, compact=False, dry_run=True) == len(dead)
    assert files(lake.logs)
    assert list_run_numbers(lake) == run_numbers
    assert maintain_lake(lake, keep_history=ZERO, compact=False) == len(dead)
    assert list_run_numbers(lake) == [run for run in run_numbers if run not in dead]
    assert files(lake.logs) == {}
    assert lineage.stale(lake) == stale != []
    with pytest.raises(InvalidOption):
        lake.undo(dead[0])
    assert append(lake, "b", 7) == run_numbers[-1] + 1


def test_resumable_run_keeps_its_state_and_logs(lake):
    with fail_attempt(lake, writes=[T]) as ctx:
        write(ctx, [1])
    log_files = files(lake.logs)
    append(lake, "b", 2)
    maintain_lake(lake, keep_history=ZERO)
    assert files(lake.logs) == log_files
    with fail_attempt(lake, writes=[T]) as ctx:
        assert write(ctx, [1]).status == "recognised"
    assert read_column(lake, T) == [1, 2]


@pytest.mark.parametrize("seed", range(2))
def test_pruning_changes_no_staleness_or_lineage_of_live_rows(lake, seed):
    generator, pruned_count = random.Random(seed), 0

    def describe_lake():
        stale = {(item.dataset, item.partition) for item in lineage.stale(lake)}
        head = lineage.SnapshotRef(SUMMARY, lineage.latest(lake.state, SUMMARY))
        return stale, [lineage.back(lake.state, head, partition=key) for key in "ab"]

    for key in "ab":
        (
            replace(lake, key, 0),
            derive_partition(lake, key),
            derive_partition(lake, key, REPORT, SUMMARY),
        )
    for _ in range(3):
        for _ in range(12):
            key, value = generator.choice("ab"), generator.randrange(3)
            action = generator.choice(["replace"] * 4 + ["append", "undo", "report", "summary"])
            if action == "report":
                derive_partition(lake, key)
            elif action == "summary":
                derive_partition(lake, key, REPORT, SUMMARY)
            else:
                run = (append if action == "append" else replace)(lake, key, value)
                if action == "undo":
                    lake.undo(run)
        maintain_lake(lake)
        expected = describe_lake()
        pruned_count += maintain_lake(lake, keep_history=ZERO)
        assert describe_lake() == expected
    assert pruned_count > 0
