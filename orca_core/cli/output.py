"""Prints tables and JSON."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from orca_core.lineage import Stale
from orca_core.lineage import escape_unprintable as printable

_SNAPSHOT_FIELDS = {"snapshot", "latest", "old_snapshot", "new_snapshot"}
_UNLIMITED_WIDTH = 10_000
_MAX_UNGROUPED_ROWS = 10


@dataclasses.dataclass(frozen=True)
class Verbatim:
    """A user's JSON value, in which `print_json` takes no field for a snapshot id."""

    value: object


def create_console() -> Console:
    """A pipe gets each row on one line, however long."""
    return Console(width=None if Console().is_terminal else _UNLIMITED_WIDTH)


def print_json(value: object) -> None:
    """Snapshot ids become strings, as JavaScript would round them."""
    click.echo(json.dumps(_to_json_value(value), indent=2))


def _to_json_value(value: Any, name: str = "") -> Any:
    if isinstance(value, Verbatim):
        return value.value
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _to_json_value(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, name) for item in value]
    return str(value) if name in _SNAPSHOT_FIELDS and value is not None else value


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> None:
    """Cells are plain text."""
    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    if not cells:
        click.echo(empty)
        return
    # An empty column is omitted, and an id is never broken across lines.
    indexes = [index for index in range(len(headings)) if any(row[index] for row in cells)]
    columns = [
        Column(headings[index], overflow="fold", no_wrap=headings[index] == "Snapshot")
        for index in indexes
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in cells:
        table.add_row(*(row[index] for index in indexes))
    create_console().print(table)


def print_records[T](
    records: Sequence[T],
    form: str,
    columns: Mapping[str, Callable[[T], object]],
    empty: str,
    limit: int | None = None,
) -> None:
    """Prints JSON or a table, and a notice if there are more than `limit` records."""
    printed_records = records[:limit]
    if form == "json":
        print_json(printed_records)
    else:
        print_table(
            list(columns),
            ([cell(record) for cell in columns.values()] for record in printed_records),
            empty,
        )
    if len(records) > len(printed_records):
        click.echo(f"These are the newest {limit}. A greater --limit shows more.", err=True)


def print_stale(stale_partitions: Sequence[Stale], gather: bool) -> None:
    """Many partitions of a dataset that have the same cause share a line."""
    groups = defaultdict(list)
    for stale in stale_partitions:
        groups[stale.dataset, stale.cause, stale.source.dataset].append(stale)
    lines: dict[Stale, list[object]] = {}
    for group in groups.values():
        for first, *rest in [group] if gather and len(group) > _MAX_UNGROUPED_ROWS else zip(group):
            keys = format_key_range([stale.partition for stale in (first, *rest)])
            has_other_sources = first.cause != "upstream" and any(
                stale.source != first.source for stale in rest
            )
            lines[first] = [first.dataset, keys, first.reason + " and others" * has_other_sources]
    rows = (lines[stale] for stale in stale_partitions if stale in lines)
    print_table(["Dataset", "Partition", "Because"], rows, "Nothing is stale.")


def print_table_error(dataset: str, message: str) -> None:
    click.echo(printable(f"Skipped {dataset}, which can't be read: {message}"), err=True)


def format_key_range(keys: Sequence[str]) -> str:
    return f"{min(keys)} … {max(keys)} ({len(keys)})" if len(keys) > 1 else "".join(keys)


def format_local_time(iso: str) -> str:
    """Formats a timestamp to the second, in the local time zone."""
    return iso and f"{datetime.fromisoformat(iso).astimezone():%Y-%m-%d %H:%M:%S}"
