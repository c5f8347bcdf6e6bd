"""Prints rows, and reports that consist of titled tables, for a terminal or as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import click
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from orca_core.cli.output import create_console
from orca_core.cli.values import NULL_TEXT
from orca_core.lineage import escape_unprintable

_MAX_COLUMN_WIDTH = 40
"""On a terminal that is too narrow for all columns. Longer values wrap."""
_COLUMN_GAP = 3
_MAX_MARKDOWN_CELL_LENGTH = 100
_NUMBER = re.compile(r"[+-]?\d[\d,]*(\.\d+)?(e[+-]?\d+)?")


@dataclass(frozen=True)
class Section:
    title: str
    headings: Sequence[str]
    """Empty for pairs of a label and a value."""
    rows: Sequence[Sequence[str]]
    note: str = ""
    """Orca's own words. Unlike headings and cells, it isn't escaped in Markdown."""

    def without_empty_columns(self) -> Self:
        indexes = [i for i in range(len(self.headings)) if any(row[i] for row in self.rows)]
        rows = [[row[index] for index in indexes] for row in self.rows]
        return replace(self, headings=[self.headings[index] for index in indexes], rows=rows)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_sections(sections: Sequence[Section]) -> None:
    """Omits those without rows."""
    for section in sections:
        if not section.rows:
            continue
        click.secho(f"\n{section.title}", bold=True)
        if section.headings:
            print_grid(section.headings, section.rows)
        else:
            width = max(len(label) for label, _ in section.rows)
            for label, value in section.rows:
                click.echo(escape_unprintable(f"  {label:{width}}  {value}"))
        if section.note:
            click.echo(section.note)


def print_grid(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A terminal gets the columns that fit, and the names of the others. A pipe gets them all."""
    console = create_console()
    names = list(map(escape_unprintable, headings))
    cells = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(names, *cells, strict=True)]
    widths = _fit_columns(widths, console)
    columns = [
        Column(
            Text(names[index]),
            width=width,
            overflow="fold",
            justify="right" if _is_numeric([row[index] for row in cells]) else "left",
        )
        for index, width in enumerate(widths)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in cells:
        table.add_row(*(Text(cell, "dim" * (cell == NULL_TEXT)) for cell in row[: len(widths)]))
    console.print(table)
    if omitted := names[len(widths) :]:
        click.echo(
            f"No room for {format_count(len(omitted), 'more column')}: {', '.join(omitted)}.",
            err=True,
        )


def _fit_columns(widths: list[int], console: Console) -> list[int]:
    def compute_total_width() -> int:
        return sum(widths) + _COLUMN_GAP * (len(widths) - 1)

    if not console.is_terminal:
        console.width = max(console.width, compute_total_width())
    elif compute_total_width() > console.width:
        widths = [min(width, _MAX_COLUMN_WIDTH, console.width) for width in widths]
        while compute_total_width() > console.width:
            widths.pop()
    return widths


def _is_numeric(cells: Sequence[str]) -> bool:
    values = [cell for cell in cells if cell not in ("", NULL_TEXT)]
    return bool(values) and all(map(_NUMBER.fullmatch, values))


def render_markdown(sections: Sequence[Section]) -> str:
    lines = []
    for section in sections:
        if section.rows:
            lines += ["", f"#### {section.title}", "", _render_markdown_row(section.headings)]
            lines += ["|" + "---|" * len(section.headings)]
            lines += map(_render_markdown_row, section.rows)
            lines += ["", section.note] if section.note else []
    return "\n".join(lines)


def format_code_span(text: str) -> str:
    """Text in a code span can't become a link, an image, HTML or a mention of a user."""
    text = escape_unprintable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * (text.strip("` ") != text and not text.isspace())
    return f"{fence}{padding}{text}{padding}{fence}"


def _render_markdown_row(cells: Sequence[str]) -> str:
    def render_cell(text: str) -> str:
        if len(text) > _MAX_MARKDOWN_CELL_LENGTH:
            text = f"{text[:_MAX_MARKDOWN_CELL_LENGTH]}…"
        is_plain = not text or re.fullmatch(r"[A-Za-z]+( [A-Za-z]+)*|[+-]?[0-9][0-9,]*", text)
        return text if is_plain else format_code_span(text).replace("|", r"\|")

    return f"| {' | '.join(map(render_cell, cells))} |"
