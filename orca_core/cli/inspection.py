"""The commands that look at a table: `show`, `describe` and `diff`."""

import csv
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import click

from orca_core.cli.shared import Command, format_option, with_lake

if TYPE_CHECKING:
    from orca_core.lake import Lake

_VERSION_HELP = "A snapshot id, a run or a time."


def _parse_column_names(
    ctx: click.Context, parameter: click.Parameter, values: Sequence[str]
) -> list[str] | None:
    try:
        rows = [next(csv.reader([value], skipinitialspace=True), [""]) for value in values]
    except csv.Error:
        raise click.BadParameter("Put a name that has a line break in double quotes.") from None
    return [name for row in rows for name in row or [""]] or None


def _build_columns_option(*flags: str, text: str) -> Callable[[Command], Command]:
    return click.option(
        *flags, multiple=True, metavar="A,B", callback=_parse_column_names, help=text
    )


def _build_limit_option(default: int, text: str) -> Callable[[Command], Command]:
    limit_type = click.IntRange(min=0)
    return click.option(
        "--limit", "-n", type=limit_type, metavar="N", default=default, show_default=True, help=text
    )


@click.command()
@click.argument("table")
@click.option("--where", "-w", metavar="SQL", help="A row filter, such as \"origin = 'JFK'\".")
@_build_columns_option("--columns", "-c", text="The columns to show. By default, all.")
@_build_limit_option(20, "The maximum row count.")
@click.option("--as-of", metavar="VERSION", help=_VERSION_HELP)
@click.option("--rejected", metavar="RUN", help="Show this run's rows that a check rejected.")
@format_option()
@with_lake(tables=True)
def show(
    lake: Lake,
    table: str,
    where: str | None,
    columns: list[str] | None,
    limit: int,
    as_of: str | None,
    rejected: str | None,
    form: str,
) -> None:
    """Print a table's rows."""
    from orca_core.cli.output import Verbatim, print_json
    from orca_core.cli.reports import format_count, print_grid
    from orca_core.cli.values import format_value, to_json_rows

    rows = lake.read(
        table, columns=columns, where=where, limit=limit, as_of=as_of, rejected=rejected
    )
    records = to_json_rows(rows)
    if form == "json":
        print_json(Verbatim(records))
    elif rows.num_columns:
        print_grid(rows.column_names, [list(map(format_value, row.values())) for row in records])
    if len(records) == limit:
        click.echo(f"Stopped at {format_count(limit, 'row')}. --limit changes that.", err=True)
    elif form == "text":
        click.echo(f"{format_count(len(records), 'row')}.", err=True)


@click.command()
@click.argument("table")
@format_option()
@with_lake(tables=True)
def describe(lake: Lake, table: str, form: str) -> None:
    """Show a table's schema, layout, size and health."""
    from orca_core.cli.description_report import print_description

    print_description(lake.describe(table), form)


@click.command()
@click.argument("table")
@click.option("--from", "from_", metavar="VERSION", help=f"The old version. {_VERSION_HELP}")
@click.option("--to", metavar="VERSION", help="The new version. By default, the current one.")
@_build_columns_option("--key", "-k", text="The columns that identify a row.")
@_build_limit_option(5, "The sample rows for each type of change.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Use N processes.")
@click.option("--check", is_flag=True, help="Exit with 3 if anything differs.")
@format_option("markdown")
@with_lake(tables=True)
def diff(
    lake: Lake,
    table: str,
    from_: str | None,
    to: str | None,
    key: list[str] | None,
    limit: int,
    workers: int | None,
    check: bool,
    form: str,
) -> None:
    """Compare two versions of a table.

    With --environment and without --from, it compares that environment's table with production's.
    """
    from concurrent.futures import ProcessPoolExecutor

    from orca_core.cli.diff_report import print_diff

    with ProcessPoolExecutor(workers) if workers else nullcontext() as executor:
        result = lake.diff(table, from_=from_, to=to, key=key, limit=limit, tasks=executor)
    print_diff(result, lake.environment, form)
    if check and not result.is_empty:
        raise click.exceptions.Exit(3)
