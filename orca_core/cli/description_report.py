"""The output of `orca describe`."""

import json
from collections.abc import Mapping
from datetime import date

import click
from rich.filesize import decimal

from orca_core.cli.output import Verbatim, format_local_time, print_json
from orca_core.cli.reports import Section, format_count, print_sections
from orca_core.inspection.description import CommitDescription, TableDescription
from orca_core.lineage import escape_unprintable

_MAX_LISTED_PARTITIONS = 10


def print_description(description: TableDescription, form: str) -> None:
    if form == "json":
        checkpoints = build_checkpoint_records(description.checkpoints)
        print_json({**vars(description), "checkpoints": checkpoints})
        return
    click.secho(escape_unprintable(description.dataset), bold=True)
    checkpoint_rows = build_checkpoint_rows(description.checkpoints)
    offset_rows = [[o.source, o.partition, str(o.snapshot)] for o in description.offsets]
    print_sections(
        [
            _build_schema_section(description),
            _build_pairs("Layout", _describe_layout(description)),
            _build_pairs("Size", _describe_size(description)),
            _build_pairs("Health", _describe_health(description)),
            _build_pairs("Last commit", _describe_commit(description.last_commit)),
            _build_list("Checkpoints", ["Partition", "Type", "Value"], checkpoint_rows),
            _build_list("Offsets", ["Source", "Partition", "Snapshot"], offset_rows),
            _build_pairs("Properties", description.properties),
        ]
    )
    for warning in description.warnings:
        click.secho(f"\nWarning: {warning}", fg="yellow")


def get_checkpoint_type(value: object) -> str:
    """Returns the choice of `orca checkpoint --type` that gives such a value."""
    if isinstance(value, date):
        return type(value).__name__
    return "string" if isinstance(value, str) else "json"


def format_checkpoint(value: object) -> str:
    """Returns the text that `orca checkpoint --set` parses to `value`."""
    if isinstance(value, date):
        return value.isoformat()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def build_checkpoint_records(checkpoints: Mapping[str, object]) -> list[dict[str, object]]:
    return [
        {
            "partition": key,
            "type": get_checkpoint_type(value),
            "value": Verbatim(value.isoformat() if isinstance(value, date) else value),
        }
        for key, value in sorted(checkpoints.items())
    ]


def build_checkpoint_rows(checkpoints: Mapping[str, object]) -> list[list[str]]:
    return [
        [key, get_checkpoint_type(value), format_checkpoint(value)]
        for key, value in sorted(checkpoints.items())
    ]


def _build_pairs(title: str, values: Mapping[str, str]) -> Section:
    return Section(title, (), [(label, value) for label, value in values.items() if value])


def _build_list(title: str, headings: list[str], rows: list[list[str]]) -> Section:
    omitted_count = max(0, len(rows) - _MAX_LISTED_PARTITIONS)
    note = f"{omitted_count:,} more are in --format json." if omitted_count else ""
    return Section(title, headings, rows[omitted_count:], note).without_empty_columns()


def _build_schema_section(description: TableDescription) -> Section:
    rows = [
        [
            column.name,
            column.type,
            "identifier" if column.is_identifier else "not null" * column.is_required,
            column.doc,
        ]
        for column in description.columns
    ]
    return Section("Schema", ["Column", "Type", "Constraint", "Doc"], rows).without_empty_columns()


def _describe_layout(description: TableDescription) -> dict[str, str]:
    return {
        "Location": description.location,
        "Format version": str(description.format_version),
        "Partitioned by": ", ".join(description.partition_spec) or "nothing",
        "Sorted by": ", ".join(description.sort_order),
        "Asset": description.owner,
    }


def _describe_size(description: TableDescription) -> dict[str, str]:
    since = format_local_time(description.oldest_snapshot_time)
    return {
        "Rows": f"{description.row_count:,}",
        "Data": f"{decimal(description.size_bytes)} in "
        + format_count(description.data_file_count, "file"),
        "Partitions": f"{description.partition_count:,}" if description.partition_spec else "",
        "Snapshots": f"{description.snapshot_count:,}{since and f', since {since}'}",
    }


def _describe_health(description: TableDescription) -> dict[str, str]:
    deletes = f"{description.delete_file_count:,}"
    if description.delete_file_count:
        deletes += f", for {format_count(description.deleted_row_count, 'row')}"
    return {
        "Status": "needs maintenance" if description.warnings else "good",
        "Small files": f"{description.small_file_count:,}",
        "Delete files": deletes,
        "Manifests": f"{description.manifest_count:,}",
    }


def _describe_commit(commit: CommitDescription | None) -> dict[str, str]:
    if commit is None:
        return {}
    counts = {
        "inserted": commit.rows_inserted,
        "updated": commit.rows_updated,
        "deleted": commit.rows_deleted,
    }
    writer = f'step "{commit.step}" of run {commit.run}' if commit.step else ""
    return {
        "Snapshot": str(commit.snapshot),
        "Time": format_local_time(commit.committed),
        "Operation": commit.operation,
        "Written by": writer,
        "Rows": ", ".join(f"{n:,} {verb}" for verb, n in counts.items() if n is not None),
    }
