"""The output of `orca diff`."""

from typing import Any

import click

from orca_core.cli.output import Verbatim, print_json
from orca_core.cli.reports import (
    Section,
    format_code_span,
    format_count,
    print_sections,
    render_markdown,
)
from orca_core.cli.values import format_value, to_json_rows
from orca_core.inspection.row_diff import RowChange
from orca_core.inspection.table_diff import TableDiff
from orca_core.lineage import escape_unprintable

_MAX_LISTED_PARTITIONS = 20
_MAX_MARKDOWN_COLUMNS = 12
"""These limits keep a summary within the size of a pull request's comment."""


def print_diff(diff: TableDiff, environment: str | None, form: str) -> None:
    if form == "json":
        samples = [
            {"change": sample.change, **dict(zip(("old", "new"), _to_rows(sample), strict=True))}
            for sample in diff.samples
        ]
        print_json({**vars(diff), "samples": Verbatim(samples), "is_empty": diff.is_empty})
        return
    is_markdown = form == "markdown"
    quote = format_code_span if is_markdown else escape_unprintable
    old, new = (
        "an empty table" if snapshot is None else f"snapshot {snapshot}"
        for snapshot in (diff.old_snapshot, diff.new_snapshot)
    )
    if diff.is_against_production:
        old, new = "production", f"environment {quote(environment or '')}"
    title = f"{quote(diff.dataset)}: from {old} to {new}"
    summary = _summarize_rows(diff, ", ".join(map(quote, diff.key)))
    if diff.ignored_columns:
        summary += f" Not compared: {', '.join(map(quote, diff.ignored_columns))}."
    sections = _build_sections(diff, _MAX_MARKDOWN_COLUMNS if is_markdown else None)
    if is_markdown:
        click.echo(f"### {title}\n\n{summary}\n{render_markdown(sections)}")
    else:
        click.secho(title, bold=True)
        click.echo(summary)
        print_sections(sections)


def _summarize_rows(diff: TableDiff, key: str) -> str:
    if not (diff.rows_added or diff.rows_removed or diff.rows_changed):
        return f"No row differs, out of {diff.new_row_count:,}."
    summary = (
        f"{diff.old_row_count:,} → {format_count(diff.new_row_count, 'row')}: "
        f"{diff.rows_added:,} added, {diff.rows_removed:,} removed"
    )
    if key:
        return f"{summary}, {diff.rows_changed:,} changed, by {key}."
    has_both = diff.rows_added and diff.rows_removed
    return f"{summary}.{' Without a key, a changed row counts as both.' if has_both else ''}"


def _build_sections(diff: TableDiff, max_column_count: int | None) -> list[Section]:
    column_rows = [
        [change.column, change.change, change.old, change.new] for change in diff.columns
    ]
    return [
        Section("Schema", ["Column", "Change", "Old", "New"], column_rows),
        _build_partition_section(diff),
        _build_changed_section(diff),
        _build_sample_section(diff, "added", diff.rows_added, max_column_count),
        _build_sample_section(diff, "removed", diff.rows_removed, max_column_count),
    ]


def _build_partition_section(diff: TableDiff) -> Section:
    is_partitioned = any(partition.partition for partition in diff.partitions)
    rows = [
        [
            partition.partition or "unpartitioned",
            f"{partition.old_row_count:,}",
            f"{partition.new_row_count:,}",
            f"{partition.rows_added:,}",
            f"{partition.rows_removed:,}",
            f"{partition.rows_changed:,}" if diff.key else "",
        ]
        for partition in diff.partitions[: _MAX_LISTED_PARTITIONS * is_partitioned]
    ]
    headings = ["Partition", "Old rows", "New rows", "Added", "Removed", "Changed"]
    note = _format_omission(len(rows), len(diff.partitions), "partition")
    return Section("Partitions", headings, rows, note).without_empty_columns()


def _build_changed_section(diff: TableDiff) -> Section:
    pairs = [_to_rows(sample) for sample in diff.samples if sample.change == "changed"]
    rows = [
        [*(format_value(new[name]) for name in diff.key), column, *map(format_value, values)]
        for old, new in sorted(pairs, key=lambda pair: _get_sort_key(pair[1], diff))
        for column in new
        # Equal numbers, such as 0.0 and -0.0, can be different values.
        if len(set(map(repr, values := (old[column], new[column])))) > 1
    ]
    note = _format_omission(len(pairs), diff.rows_changed, "row")
    return Section("Changed rows", [*diff.key, "Column", "Old", "New"], rows, note)


def _build_sample_section(
    diff: TableDiff, change: str, row_count: int, max_column_count: int | None
) -> Section:
    pairs = (_to_rows(sample) for sample in diff.samples if sample.change == change)
    rows = sorted((old or new for old, new in pairs), key=lambda row: _get_sort_key(row, diff))
    columns = list(dict.fromkeys([*diff.key, *(rows[0] if rows else ())]))
    headings = columns[:max_column_count]
    notes = (
        _format_omission(len(rows), row_count, "row"),
        _format_omission(len(headings), len(columns), "column"),
    )
    cells = [[format_value(row[name]) for name in headings] for row in rows]
    return Section(f"{change.title()} rows", headings, cells, " ".join(filter(None, notes)))


def _to_rows(sample: RowChange) -> tuple[Any, Any]:
    old, new = (None if row is None else to_json_rows(row)[0] for row in (sample.old, sample.new))
    return old, new


def _get_sort_key(row: dict[str, Any], diff: TableDiff) -> list[tuple[float, str]]:
    values = (row[name] for name in diff.key or row)
    return [(value, "") if isinstance(value, int | float) else (0, str(value)) for value in values]


def _format_omission(listed_count: int, count: int, noun: str) -> str:
    return f"Showing {listed_count:,} of {format_count(count, noun)}." * (listed_count < count)
