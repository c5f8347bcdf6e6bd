"""The options and validation that commands share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from orca_core.errors import InvalidOption, NoSuchDataset
from orca_core.validation import suggest_name

if TYPE_CHECKING:
    from orca_core.lake import Lake

type Command = Callable[..., None]

SNAPSHOT_ID = click.IntRange(-(2**63), 2**63 - 1)

limit_option = click.option(
    "--limit",
    "-n",
    type=click.IntRange(1, 10**9),
    default=50,
    help="The maximum row count, by default 50.",
)

yes_option = click.option("--yes", "-y", is_flag=True, help="Skip the confirmation.")

_LAKE_OPTIONS = (
    ("--home", "ORCA_HOME", "DIR", "The lake's directory, by default ./.orca."),
    ("--state", "ORCA_STATE", "URL", "The state database, if not in that directory."),
    ("--catalog", "ORCA_CATALOG", "NAME", "A PyIceberg catalog, if not in that directory."),
    ("--environment", "ORCA_ENVIRONMENT", "NAME", "A development environment, if not production."),
)


def with_lake(
    *, tables: bool = False, create: bool = False, production: bool = False
) -> Callable[[Command], Command]:
    """Adds the options that find the lake, and passes it as the first argument.

    The catalog is loaded only with `tables`. A missing state database is created only with
    `create`. With `production`, the lake is production's, whichever environment is selected.
    """

    def add_lake_options(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(
            home: str | None,
            state: str | None,
            catalog: str | None,
            environment: str | None,
            **arguments: Any,
        ) -> None:
            with _open_lake(
                home, state, catalog, "" if production else environment, tables, create
            ) as lake:
                command(lake, **arguments)

        for flag, variable, metavar, text in reversed(_LAKE_OPTIONS):
            option = click.option(
                flag, envvar=variable, show_envvar=True, metavar=metavar, help=text
            )
            option(run_command)
        return run_command

    return add_lake_options


def _open_lake(
    home: str | None,
    state: str | None,
    name: str | None,
    environment: str | None,
    tables: bool,
    create: bool,
) -> Lake:
    from orca_core.lake import Lake, find_home

    directory, catalog = find_home(home), None
    if not (state or create or (directory / "state.db").exists()):
        raise InvalidOption(
            f"There is no lake in {directory}. Specify its directory with --home or ORCA_HOME, "
            "or its state database with --state or ORCA_STATE."
        )
    if tables and name:
        from orca_core.iceberg import catalogs

        catalog = catalogs.named(name, {})
    elif tables and not (directory / "catalog.db").exists():
        raise InvalidOption(
            f"There is no catalog in {directory}. Specify the lake's directory with --home or "
            "ORCA_HOME, or the name of a PyIceberg catalog with --catalog or ORCA_CATALOG."
        )
    return Lake(home, catalog=catalog, state=state, create=create, environment=environment)


def check_dataset(lake: Lake, dataset: str) -> None:
    """Raises, with the nearest name, unless a pipeline declares it or an attempt touched it."""
    from orca_core.lineage import list_dataset_names as names

    if dataset not in (known_names := names(lake.state)):
        tables = [name for name in known_names if name.lower().endswith(f".{dataset.lower()}")]
        hint = (
            suggest_name(tables[0] if tables else dataset, known_names)
            or " `orca datasets` lists them."
        )
        raise NoSuchDataset(f"Orca knows of no dataset {dataset!r}.{hint}")


def format_option(*formats: str) -> Callable[[Command], Command]:
    """`--format`, passed as `form`. Every command has text and JSON."""
    choices = click.Choice(["text", "json", *formats])
    return click.option("--format", "form", type=choices, default="text", show_default=True)


def print_line(text: str, to_stderr: bool = False) -> None:
    """Prints text that may contain users' names, without their control characters."""
    from orca_core.lineage import escape_unprintable

    click.echo(escape_unprintable(text), err=to_stderr)
