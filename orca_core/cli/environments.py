"""The commands about development environments."""

from typing import TYPE_CHECKING

import click

from orca_core.cli.shared import format_option, print_line, with_lake, yes_option

if TYPE_CHECKING:
    from orca_core.lake import Lake


@click.command()
@click.argument("action", type=click.Choice(["drop"]), required=False, metavar="[drop")
@click.argument("name", required=False, metavar="NAME]")
@yes_option
@click.option("--dry-run", is_flag=True, help="Show what a drop would delete, and change nothing.")
@format_option()
@with_lake(tables=True, production=True)
def environments(
    lake: Lake, action: str | None, name: str | None, yes: bool, dry_run: bool, form: str
) -> None:
    """List the environments, or drop one.

    A drop deletes the environment's tables, files, state and logs. Production doesn't change.
    """
    from orca_core.cli.output import print_records

    if name is not None:
        _drop_environment(lake, name, yes, dry_run, form)
        return
    if action or yes or dry_run:
        raise click.UsageError("To drop an environment, use: orca environments drop NAME")
    print_records(
        lake.list_environments(),
        form,
        {
            "Environment": lambda record: record.name,
            "Namespace prefix": lambda record: record.namespace_prefix,
            "Its own tables": lambda record: ", ".join(record.datasets),
        },
        "There is no environment.",
    )


def _drop_environment(lake: Lake, name: str, yes: bool, dry_run: bool, form: str) -> None:
    from orca_core.cli.output import print_json

    is_json = form == "json"
    if dry_run or not yes:
        report = lake.drop_environment(name, dry_run=True)
        tables = ", ".join(report.datasets) or "no table"
        print_line(f'The environment "{report.name}" has {tables}: {report.files}.', is_json)
    if not dry_run:
        if not yes:
            click.confirm("Delete it permanently?", abort=True, err=is_json)
        report = lake.drop_environment(name)
    if is_json:
        print_json(report)
    elif dry_run:
        print_line("Nothing was changed.")
    else:
        print_line(f'Dropped the environment "{report.name}", and deleted {report.files}.')
