"""Lineage as a self-contained HTML page with an SVG graph and no script."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from html import escape
from importlib.resources import files
from itertools import pairwise
from statistics import fmean
from string import Template

from orca_core.lineage.render.view import LineageView, NodeGroup, escape_unprintable
from orca_core.lineage.topology import compute_levels
from orca_core.model.lineage import Made
from orca_core.model.partitions import format_partition_keys

_LINE, _PADDING = 18, 12
_LETTER, _DIGIT, _BOLD_LETTER = 6.6, 7.7, 9.5
"""Widths that common fonts stay within."""
_HEIGHT, _DUMMY_HEIGHT = 4 * _LINE + 18, 8
_GAP_X, _GAP_Y, _MARGIN = 48, 20, 28
_MAX_LINE_LENGTH = 48

type LayoutNode = Hashable
"""A group, or a dummy node that reserves space for an edge in a column that it crosses."""

_HEADINGS = ("Snapshot", "Holds", "Pipeline", "Run", "Attempt", "Code", "Ended", "Read")


def render_html(view: LineageView) -> str:
    ids = {group: f"n{number}" for number, group in enumerate(view.combined_graph.nodes)}
    page = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    text = page.substitute(
        title=escape(view.title),
        note=escape(view.truncation_note),
        graph=_render_svg(view, {group: f"#{name}" for group, name in ids.items()}),
        details="\n".join(_render_details(group, name) for group, name in ids.items()),
    )
    # So that it survives whatever encoding the shell redirects it in.
    return text.encode("ascii", "xmlcharrefreplace").decode()


def _render_details(group: NodeGroup, name: str) -> str:
    headings = _HEADINGS if group.made else _HEADINGS[:1]
    in_order = sorted(group.made, key=lambda made: (made.keys[:1], made.ended))
    rows = list(map(_format_cells, in_order)) or [[str(ref.snapshot)] for ref in group.refs]
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "\n".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows
    )
    dataset, *labels = map(escape, [*group.lines, *group.range_lines])
    # A browser opens the details when a link leads to something inside them.
    return (
        f"<details><summary><b>{dataset}</b> {' · '.join(labels)}</summary>"
        f'<div id="{name}"><table><tr>{head}</tr>\n{body}</table></div></details>'
    )


def _format_cells(made: Made) -> list[str]:
    return [
        f"{made.at.snapshot}{' (expired)' * made.expired}",
        escape_unprintable(format_partition_keys(made.keys)) if made.keys else "",
        escape_unprintable(made.pipeline),
        escape_unprintable(f"{made.run} {made.external_id}"),
        str(made.attempt),
        escape_unprintable(made.code),
        made.ended,
        "\n".join(escape_unprintable(str(ref)) for ref in made.inputs),
    ]


def _render_svg(view: LineageView, links: Mapping[NodeGroup, str]) -> str:
    """Lays the graph out in columns. `links` maps each group to its link target."""
    edges = view.combined_graph.edges
    inputs: dict[NodeGroup, set[NodeGroup]] = {group: set() for group in links}
    for source, target in edges:
        inputs[target].add(source)
    levels = compute_levels(inputs, lambda group: group.ended)
    column: dict[LayoutNode, int] = dict(levels.items())
    routes: list[list[LayoutNode]] = []
    for edge in edges:
        dummy_nodes = {
            (edge, index): index for index in range(column[edge[0]] + 1, column[edge[1]])
        }
        column |= dummy_nodes
        routes.append([edge[0], *dummy_nodes, edge[1]])

    center_y, height = _compute_vertical_layout(
        [*links, *(node for node in column if node not in links)], column, routes
    )
    widths = [0.0] * (max(column.values()) + 1)
    for group in links:
        widths[column[group]] = max(widths[column[group]], _estimate_width(group))
    lefts = [_MARGIN + sum(widths[:index]) + index * _GAP_X for index in range(len(widths))]

    def get_extent(node: LayoutNode) -> tuple[float, float, float]:
        return lefts[column[node]], widths[column[node]], center_y[node]

    shapes = [_render_edge([get_extent(node) for node in route]) for route in routes]
    shapes += [
        _render_node(group, link, view.is_root(group), *get_extent(group))
        for group, link in links.items()
    ]
    width = lefts[-1] + widths[-1] + _MARGIN
    return (
        f'<svg viewBox="0 0 {width:.0f} {height:.0f}" role="img" aria-label="Lineage graph" '
        f'style="max-width: {width:.0f}px; min-width: {width * 0.7:.0f}px">'
        '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" '
        f'orient="auto"><path d="M0 0L8 4L0 8z"/></marker>{"".join(shapes)}</svg>'
    )


def _compute_vertical_layout(
    nodes: list[LayoutNode], column: Mapping[LayoutNode, int], routes: list[list[LayoutNode]]
) -> tuple[dict[LayoutNode, float], float]:
    """Returns each node's vertical center, near those of its inputs, and the total height."""
    predecessors, columns = defaultdict(list), defaultdict(list)
    for route in routes:
        for source, node in pairwise(route):
            predecessors[node].append(source)
    for node in nodes:
        columns[column[node]].append(node)
    size = {
        node: (_HEIGHT if isinstance(node, NodeGroup) else _DUMMY_HEIGHT) + _GAP_Y for node in nodes
    }
    tallest = max(sum(map(size.__getitem__, stack)) for stack in columns.values())
    center_y: dict[LayoutNode, float] = {}
    for _, stack in sorted(columns.items()):
        stack.sort(
            key=lambda node: fmean([center_y.get(index, 0) for index in predecessors[node]] or [0])
        )
        top = _MARGIN + (tallest - sum(map(size.__getitem__, stack))) / 2
        for node in stack:
            center_y[node] = top + size[node] / 2
            top += size[node]
    return center_y, tallest + 2 * _MARGIN


def _render_edge(extents: list[tuple[float, float, float]]) -> str:
    (left, width, y), last = extents[0], extents[-1]
    if extents[0] == last:
        x, top = left + width / 2, y - _HEIGHT / 2
        path = f"M{x + 14:.0f} {top:.0f}c0 -22 -28 -22 -28 0"
    else:
        path = f"M{left + width:.0f} {y:.0f}"
        for (left, width, y), (to_x, _, to_y) in pairwise(extents):
            x, bend = left + width, _GAP_X / 2
            curve = x + bend, y, to_x - bend, to_y, to_x, to_y
            path += f"H{x:.0f}C{' '.join(f'{number:.0f}' for number in curve)}"
    return f'<path class="edge" d="{path}" marker-end="url(#tip)"/>'


def _render_node(
    group: NodeGroup, link: str, root: bool, left: float, width: float, center_y: float
) -> str:
    inset, first = left + _PADDING, center_y - len(group.lines) * _LINE / 2 + 13
    lines = "".join(
        f'<text x="{inset:.0f}" y="{first + index * _LINE:.0f}">'
        f"{escape(_truncate_line(line))}</text>"
        for index, line in enumerate(group.lines)
    )
    css_class = "root" if root else "made" if group.made else "source"
    return (
        f'<a href="{link}" class="{css_class}"><rect x="{left:.0f}" '
        f'y="{center_y - _HEIGHT / 2:.0f}" '
        f'width="{width:.0f}" height="{_HEIGHT}" rx="8"/>{lines}</a>'
    )


def _estimate_width(group: NodeGroup) -> float:
    name, *lines = map(_truncate_line, group.lines)
    widths = (sum(_DIGIT if char.isdigit() else _LETTER for char in line) for line in lines)
    return max(len(name) * _BOLD_LETTER, *widths) + 2 * _PADDING


def _truncate_line(line: str) -> str:
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[: _MAX_LINE_LENGTH - 1]}…"
