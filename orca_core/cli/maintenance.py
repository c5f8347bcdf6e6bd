"""The commands that change a lake: `maintain`, `undo`, `rebuild` and `settle`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, override

import click

from orca_core.cli.shared import (
    SNAPSHOT_ID,
    Command,
    check_dataset,
    format_option,
    print_line,
    with_lake,
    yes_option,
)
from orca_core.maintenance.formatting import format_report_cells
from orca_core.maintenance.options import (
    DEFAULT_KEEP,
    FileStats,
    MaintenanceOptions,
    MaintenanceReport,
    Progress,
    UndoReport,
)

if TYPE_CHECKING:
    from orca_core.lake import Lake

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class _Duration(click.ParamType):  # type: ignore[type-arg]
    name = "age"

    @override
    def convert(self, value: str, param: Any, ctx: Any) -> timedelta:
        if value == "0":
            return timedelta(0)
        # A bare number is rejected: days parsed as seconds would expire everything.
        if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", value)):
            self.fail(f"{value!r} must be a number and a unit, such as 30d, 12h or 90m.")
        return timedelta(**{_UNITS[match[2]]: float(match[1])})


def _build_age_option(flag: str, default: timedelta, text: str) -> Callable[[Command], Command]:
    days = f"{default.days}d"
    return click.option(flag, type=_Duration(), default=days, show_default=True, help=text)


@click.command()
@click.argument("datasets", nargs=-1)
@click.option(
    "--keep",
    type=_Duration(),
    help=f"The snapshot retention. By default the table's, or else {DEFAULT_KEEP.days}d.",
)
@_build_age_option(
    "--hold-failed", MaintenanceOptions.hold_failed, "How long a failed run holds its snapshots."
)
@_build_age_option(
    "--orphan-age", MaintenanceOptions.orphan_age, "The minimum age of an orphan file to delete."
)
@_build_age_option(
    "--hold-unread",
    MaintenanceOptions.hold_unread,
    "How long snapshots are held for an incremental consumer that has yet to read them.",
)
@_build_age_option(
    "--keep-history", MaintenanceOptions.keep_history, "The retention of the records of runs."
)
@click.option("--compact/--no-compact", default=True, help="Compact small files (the default).")
@click.option("--dry-run", is_flag=True, help="Report what would be done, and change nothing.")
@format_option()
@with_lake(tables=True)
def maintain(lake: Lake, datasets: Sequence[str], form: str, **options: Any) -> None:
    """Compact, expire snapshots and free storage.

    With no DATASETS, it maintains every table that Orca has written.
    """
    from orca_core.cli.output import print_json
    from orca_core.maintenance.runner import MaintenanceRunner

    with _show_progress_bars() as progress:
        reports = list(
            MaintenanceRunner(
                lake.open_resources(), MaintenanceOptions(**options, progress=progress)
            ).maintain_tables(datasets)
        )
    if form == "json":
        print_json(reports)
    elif successful_reports := [report for report in reports if not report.error]:
        _print_summary(successful_reports)
    elif not reports:
        click.echo("Orca has written no table in this catalog.")
    if errors := [f"{report.dataset}: {report.error}" for report in reports if report.error]:
        raise click.ClickException("\n".join(errors))


@contextmanager
def _show_progress_bars() -> Iterator[Progress]:
    """On stderr, and only on a terminal."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = *bars.Progress.get_default_columns()[:2], bars.MofNCompleteColumn()
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as display:
        tasks: dict[str, bars.TaskID] = {}

        def update_progress(stage: str, completed: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = display.add_task(stage)
            display.update(tasks[stage], completed=completed, total=total)

        yield update_progress


def _print_summary(reports: Sequence[MaintenanceReport]) -> None:
    from orca_core.cli.output import print_table

    print_table(
        list(format_report_cells(reports[0])),
        [list(format_report_cells(report).values()) for report in reports],
        "",
    )
    for report in reports:
        for note in report.notes:
            print_line(f"{report.dataset}: {note}")
    freed = sum((report.freed for report in reports), FileStats())
    dry_run = reports[0].dry_run
    click.echo(f"Would free {freed}. Nothing was changed." if dry_run else f"Freed {freed}.")


@click.command()
@click.argument("run")
@yes_option
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@format_option()
@with_lake(tables=True)
def undo(lake: Lake, run: str, yes: bool, dry_run: bool, form: str) -> None:
    """Revert a run's commits, and restore the rows that they replaced.

    RUN is Orca's number, or Dagster's run id or its first eight characters.
    """
    from orca_core.cli.output import print_json

    if form == "json":
        if not (yes or dry_run):
            raise click.UsageError("--format json shows no prompt. Add --yes or --dry-run.")
        print_json(lake.undo(run, dry_run=dry_run))
        return
    plan = lake.undo(run, dry_run=True)
    _print_plan(plan)
    if dry_run:
        return
    if plan.tables and not yes:
        click.confirm(f"Undo run {plan.run}?", abort=True)
    for table in lake.undo(plan.run).tables:
        print_line(f"Undone in {table.dataset} by snapshot {table.snapshot}.")


def _print_plan(plan: UndoReport) -> None:
    from orca_core.cli.output import print_table
    from orca_core.model.partitions import format_partition_keys

    click.echo(f"Run {plan.run} of pipeline {plan.pipeline!r}")
    rows = [
        (
            table.dataset,
            format_partition_keys(table.partitions) if table.partitions else "",
            table.commits,
            f"{table.rows_removed:,}",
            f"{table.rows_restored:,}",
        )
        for table in plan.tables
    ]
    headings = "Table", "Partitions", "Commits", "Rows removed", "Rows restored"
    print_table(headings, rows, "None of its commits is left to undo.")
    for write in plan.skipped_writes:
        scope = f"{format_partition_keys(write.partitions)} of " if write.partitions else ""
        print_line(
            f"Step {write.step!r} of run {write.run} skipped its write to {scope}{write.dataset} "
            "in favour of this run. The undo doesn't apply that write: run the step again."
        )


@click.command()
@format_option()
@with_lake(tables=True, create=True)
def rebuild(lake: Lake, form: str) -> None:
    """Restore lost lineage from the tables' snapshots.

    It only adds what the state database lacks, and is safe to repeat.
    """
    from orca_core.cli.output import print_json, print_table_error

    result = lake.rebuild()
    if form == "json":
        print_json(result)
    else:
        click.echo(
            f"Tables: {result.tables}. Commits found: {result.found}, restored: {result.restored}."
        )
    for dataset, message in result.errors.items():
        print_table_error(dataset, message)
    if result.errors:
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("dataset")
@click.argument("snapshot", type=SNAPSHOT_ID)
@click.option("--made/--not-made", default=None, help="Whether its rows are in the table.")
@with_lake(tables=True)
def settle(lake: Lake, dataset: str, snapshot: int, made: bool | None) -> None:
    """Record whether a commit succeeded, when Orca can't determine it.

    DATASET and SNAPSHOT are in the CannotTell error.
    """
    if made is None:
        raise click.UsageError("Look for the commit's rows, then give --made or --not-made.")
    if dataset:
        check_dataset(lake, dataset)
    lake.settle(dataset, snapshot, made=made)
    click.echo(
        f"Snapshot {snapshot} counts as {'made' if made else 'not made'}. Run the step again."
    )
