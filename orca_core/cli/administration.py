"""The commands that change one table: `rename`, `drop` and `checkpoint`."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import TYPE_CHECKING

import click

from orca_core.cli.shared import format_option, print_line, with_lake, yes_option
from orca_core.errors import InvalidOption
from orca_core.validation import suggest_name

if TYPE_CHECKING:
    from orca_core.lake import Lake
    from orca_core.maintenance.drop_table import DropReport

_CHECKPOINT_PARSERS: dict[str, Callable[[str], object]] = {
    "json": json.loads,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "string": str,
}


@click.command()
@click.argument("table")
@click.argument("new_name")
@with_lake(tables=True)
def rename(lake: Lake, table: str, new_name: str) -> None:
    """Rename a table, and keep its lineage.

    It also keeps its files, pins, checkpoints and owner. Repeat the command after a crash.
    """
    lake.rename(table, new_name)
    print_line(f"Renamed {table} to {new_name}.")
    print_line(f"Use the new name in your code: a write to {table} would create a new table.")


@click.command()
@click.argument("table")
@click.option("--purge", is_flag=True, help="Delete the table's files too.")
@yes_option
@click.option("--dry-run", is_flag=True, help="Show what depends on it, and change nothing.")
@format_option()
@with_lake(tables=True)
def drop(lake: Lake, table: str, purge: bool, yes: bool, dry_run: bool, form: str) -> None:
    """Drop a table, after showing what depends on it.

    Without --purge its files stay, and a later drop with --purge deletes them.
    """
    from orca_core.cli.output import print_json

    is_json = form == "json"
    if dry_run or not (yes and is_json):
        report = lake.drop(table, purge=purge, dry_run=True)
        if not (dry_run and is_json):
            _print_drop_plan(report, purge, to_stderr=is_json)
    if not dry_run:
        if not yes:
            question = "Drop it and delete its files permanently?" if purge else "Drop it?"
            click.confirm(question, abort=True, err=is_json)
        report = lake.drop(table, purge=purge)
    if is_json:
        print_json(report)
    elif dry_run:
        print_line("Nothing was changed.")
    elif purge:
        print_line(f"Dropped {table}, and deleted {report.deleted_files}.")
    else:
        print_line(f"Dropped {table}. Its files stay until you repeat this with --purge.")


def _print_drop_plan(plan: DropReport, purge: bool, to_stderr: bool) -> None:
    from orca_core.cli.reports import format_count

    retained = f"{format_count(plan.retained_file_count, 'data file')} of users or other tables"
    facts = {
        "Location": plan.location,
        "Asset": plan.owner,
        "Tables made from it": ", ".join(plan.derived_datasets) or "none",
        "Pipelines that read it": ", ".join(plan.readers) or "none",
        "Pipelines that write it": ", ".join(plan.writers) or "none",
        "To delete": str(plan.deleted_files) if purge else "",
        "To keep": retained if plan.retained_file_count else "",
    }
    print_line(plan.dataset, to_stderr)
    for label, value in facts.items():
        if value:
            print_line(f"  {label:{max(map(len, facts))}}  {value}", to_stderr)


@click.command()
@click.argument("table")
@click.option("--set", "text", metavar="VALUE", help="Set the checkpoint.")
@click.option("--clear", is_flag=True, help="Clear it, so that the next run loads everything.")
@click.option("--partition", "-p", metavar="KEY", help="The partition whose checkpoint it is.")
@click.option(
    "--type",
    "value_type",
    type=click.Choice(list(_CHECKPOINT_PARSERS)),
    help="The type of VALUE. By default, that of the current checkpoint.",
)
@format_option()
@with_lake(tables=True)
def checkpoint(
    lake: Lake,
    table: str,
    text: str | None,
    clear: bool,
    partition: str | None,
    value_type: str | None,
    form: str,
) -> None:
    """List, set or clear a table's checkpoints.

    A change is a commit without rows, which `orca undo` can revert.
    """
    from orca_core.cli.description_report import build_checkpoint_records, format_checkpoint
    from orca_core.cli.output import print_json

    if (clear and text is not None) or (value_type and text is None):
        raise click.UsageError("Use either --set, with an optional --type, or --clear.")
    checkpoints = lake.describe(table).checkpoints
    if text is None and not clear:
        selected = {key: value for key, value in checkpoints.items() if partition in (None, key)}
        _print_checkpoints(selected, form)
        return
    key = _resolve_partition(table, checkpoints, partition, must_exist=clear)
    example = checkpoints.get(key, next(iter(checkpoints.values()), None))
    value = None if text is None else _parse_checkpoint(text, value_type, example)
    outcome = lake.set_checkpoint(table, value, partition=key)
    if form == "json":
        print_json({**build_checkpoint_records({key: value})[0], "snapshot": outcome.snapshot_id})
        return
    old, new = (
        "none" if v is None else format_checkpoint(v) for v in (checkpoints.get(key), value)
    )
    subject = f"{table}, partition {key}" if key else table
    print_line(f"The checkpoint of {subject}: {old} → {new} (snapshot {outcome.snapshot_id}).")


def _print_checkpoints(checkpoints: Mapping[str, object], form: str) -> None:
    from orca_core.cli.description_report import build_checkpoint_records, build_checkpoint_rows
    from orca_core.cli.output import print_json, print_table

    if form == "json":
        print_json(build_checkpoint_records(checkpoints))
    else:
        rows = build_checkpoint_rows(checkpoints)
        print_table(["Partition", "Type", "Value"], rows, "There is no checkpoint.")


def _resolve_partition(
    table: str, checkpoints: Mapping[str, object], partition: str | None, must_exist: bool
) -> str:
    if partition is None and checkpoints and "" not in checkpoints:
        raise InvalidOption(f"{table} has a checkpoint for each partition. Specify --partition.")
    if must_exist and partition and partition not in checkpoints:
        hint = suggest_name(partition, checkpoints)
        raise InvalidOption(f"{table} has no checkpoint for partition {partition!r}.{hint}")
    return partition or ""


def _parse_checkpoint(text: str, value_type: str | None, example: object) -> object:
    """A step compares a checkpoint with its source's values, so its type must not be guessed."""
    from orca_core.cli.description_report import get_checkpoint_type

    values = {}
    for name, parse_value in _CHECKPOINT_PARSERS.items():
        with suppress(ValueError):
            values[name] = parse_value(text)
    if value_type is None and example is None and len(values) > 1:
        raise InvalidOption(f"{text!r} is ambiguous. Specify --type {' or '.join(values)}.")
    name = value_type or ("string" if example is None else get_checkpoint_type(example))
    if (value := values.get(name)) is None:
        raise InvalidOption(f"--set must be a {name} value, got {text!r}. --type changes the type.")
    expected, actual = _describe_type(example), _describe_type(value)
    if value_type is None and example is not None and actual != expected:
        raise InvalidOption(
            f"The checkpoint is {expected}, but {text!r} is {actual}. "
            f"Specify --type {name} to set it anyway."
        )
    return value


def _describe_type(value: object) -> str:
    if isinstance(value, datetime):
        return f"a datetime {'with' if value.tzinfo else 'without'} a time zone"
    return "a number" if type(value) in (int, float) else f"a {type(value).__name__}"
