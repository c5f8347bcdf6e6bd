"""Lineage as a tree on a terminal, and as Mermaid or Graphviz source."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from orca_core.lineage.render.view import LineageView, NodeGroup
from orca_core.model.lineage import Graph


def print_view(view: LineageView) -> None:
    console = Console(highlight=False)
    console.print(Text(view.title, "bold"), soft_wrap=True)
    for title, graph in (("Made from", view.back), ("Made into", view.forward)):
        console.print()
        console.print(_build_tree(view, title, graph))
    if view.truncation_note:
        console.print(Text(f"\n{view.truncation_note}", "yellow"))


def _build_tree(view: LineageView, title: str, graph: Graph) -> Tree:
    is_upstream = graph is view.back
    if not graph.made:
        message = "no commit that Orca recorded" if is_upstream else "nothing"
        return Tree(Text.assemble((f"{title}: ", "bold"), message))
    grouped = view.group_nodes(graph)
    children = defaultdict(list)
    for source, target in grouped.edges:
        children[target if is_upstream else source].append(source if is_upstream else target)
    roots = [grouped.groups[ref] for ref in view.roots if ref in grouped.groups]
    tree = Tree(Text(title, "bold"), guide_style="dim")
    seen: set[NodeGroup] = set()
    queue: deque[tuple[Tree, NodeGroup]] = deque()

    def add_children(
        branch: Tree, groups: Iterable[NodeGroup], parent: NodeGroup | None = None
    ) -> None:
        for group in dict.fromkeys(groups):
            if group is parent:
                branch.add(Text("each other", "dim"))
            elif group in seen:
                branch.add(Text(f"{group.dataset}  {group.snapshots}, shown elsewhere", "dim"))
            else:
                seen.add(group)
                queue.append((branch.add(_format_label(group)), group))

    add_children(
        tree, roots if is_upstream else (group for root in roots for group in children[root])
    )
    # Breadth first, so that a group is expanded where it is nearest to the start.
    while queue:
        branch, group = queue.popleft()
        add_children(branch, children[group], group)
    return tree


def _format_label(group: NodeGroup) -> Text:
    details = ", ".join(filter(None, [group.partitions, group.producer]))
    details = "\n".join([details, *group.range_lines])
    return Text.assemble((group.dataset, "cyan"), f"  {group.snapshots}\n", (details, "dim"))


def render_mermaid(view: LineageView) -> str:
    def quote_label(*lines: str) -> str:
        # Mermaid reads HTML and Markdown in a label, and these codes as plain characters.
        escaped = (
            re.sub(r"[^\w ,.()-]|\b_|_\b", lambda match: f"#{ord(match[0])};", line)
            for line in lines
        )
        return f'"{"<br>".join(escaped)}"'

    grouped = view.combined_graph
    names = {group: f"n{number}" for number, group in enumerate(grouped.nodes)}
    statements = [
        *(
            f"{name}[{quote_label(*group.lines, *group.range_lines)}]"
            for group, name in names.items()
        ),
        *(f"{names[source]} --> {names[target]}" for source, target in grouped.edges),
        *(f"style {name} stroke-width:3px" for group, name in names.items() if view.is_root(group)),
        *([f"cut>{quote_label(view.truncation_note)}]"] if view.truncation_note else []),
    ]
    return "\n    ".join(["flowchart LR", *statements])


def render_dot(view: LineageView) -> str:
    def quote_label(*lines: str) -> str:
        escaped = (re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in lines)
        return '"' + r"\n".join(escaped) + '"'

    grouped = view.combined_graph
    names = {group: f"n{number}" for number, group in enumerate(grouped.nodes)}
    statements = [
        f"graph [rankdir=LR, fontname=Helvetica, label={quote_label(view.truncation_note)}]",
        "node [shape=box, style=rounded, fontname=Helvetica]",
        *(
            f"{name} [label={quote_label(*group.lines, *group.range_lines)}, "
            f"penwidth={3 if view.is_root(group) else 1}]"
            for group, name in names.items()
        ),
        *(f"{names[source]} -> {names[target]}" for source, target in grouped.edges),
    ]
    return "\n    ".join(["digraph lineage {", *statements]) + "\n}"
