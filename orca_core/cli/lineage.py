"""The commands about datasets and their snapshots."""

from typing import TYPE_CHECKING

import click

from orca_core.cli.shared import SNAPSHOT_ID, check_dataset, format_option, limit_option, with_lake
from orca_core.errors import InvalidOption, InvalidPartition, NoSuchDataset
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID

if TYPE_CHECKING:
    from orca_core.lake import Lake
    from orca_core.lineage.render.view import LineageView


@click.command()
@click.argument("dataset")
@click.argument("snapshot", type=SNAPSHOT_ID, required=False)
@click.option("--partition", "-p", metavar="KEY", help="Follow the rows of one partition.")
@click.option("--rows", is_flag=True, help="Follow all of its rows. The default, except in JSON.")
@click.option("--snapshots", is_flag=True, help="Follow the snapshots that each step pinned.")
@click.option("--depth", type=click.IntRange(0, 10**6), help="Steps to go each way, by default 20.")
@click.option("--ungrouped", is_flag=True, help="Show each snapshot, however many there are.")
@format_option("mermaid", "dot", "html")
@with_lake()
def lineage(
    lake: Lake,
    dataset: str,
    snapshot: int | None,
    partition: str | None,
    rows: bool,
    snapshots: bool,
    depth: int | None,
    ungrouped: bool,
    form: str,
) -> None:
    """Show what a snapshot was made from and made into.

    SNAPSHOT is by default the dataset's latest.
    """
    from orca_core.lineage import DEPTH, SnapshotRef, queries
    from orca_core.lineage.render.view import LineageView

    if snapshots and (rows or partition is not None):
        raise click.UsageError("--snapshots can't be combined with --rows or --partition.")
    check_dataset(lake, dataset)
    start = SnapshotRef(
        dataset, queries.latest(lake.state, dataset) if snapshot is None else snapshot
    )
    if snapshot is None and start.snapshot == EMPTY_SNAPSHOT_ID:
        raise NoSuchDataset(f"No step has read or committed a snapshot of {dataset} yet.")
    if not queries.is_snapshot_recorded(lake.state, start):
        raise InvalidOption(f"No step has read or committed {start}. `orca commits` lists ids.")
    is_default = not (rows or snapshots) and partition is None
    key = "" if rows or (is_default and form != "json") else partition
    depth = DEPTH if depth is None else depth
    view = LineageView.from_snapshot(lake.state, start, depth, key, not ungrouped)
    if is_default and key == "" and not (view.back.made or view.forward.made):
        # A commit that a step recorded with `Ctx.committed` has no row-level lineage.
        view = LineageView.from_snapshot(lake.state, start, depth, None, not ungrouped)
    if partition and not (view.back.made or view.forward.made):
        raise InvalidPartition(
            f"No commit to {dataset} holds partition {partition!r} as of snapshot "
            f"{start.snapshot}, and no step has read it. `orca commits` shows the keys."
        )
    _print_view(view, form)


def _print_view(view: LineageView, form: str) -> None:
    from orca_core.cli.output import print_json
    from orca_core.lineage.render import html, text

    if form == "text":
        text.print_view(view)
    elif form == "json":
        graphs = {
            name: {
                "made": graph.made,
                "edges": [{"from": source, "to": made} for source, made in sorted(graph.edges)],
                "cut": graph.cut,
            }
            for name, graph in (("back", view.back), ("forward", view.forward))
        }
        header = {"start": view.start, "partition": view.partition, "depth": view.depth}
        print_json({**header, **graphs, **({"ranges": view.ranges} if view.ranges else {})})
    else:
        click.echo(
            {"mermaid": text.render_mermaid, "dot": text.render_dot, "html": html.render_html}[
                form
            ](view)
        )


@click.command()
@click.argument("dataset", required=False)
@format_option()
@with_lake()
def datasets(lake: Lake, dataset: str | None, form: str) -> None:
    """List the datasets, and who writes and reads them."""
    from orca_core.cli.output import print_records
    from orca_core.lineage import queries

    if dataset:
        check_dataset(lake, dataset)
    print_records(
        queries.datasets(lake.state, dataset or ""),
        form,
        {
            "Dataset": lambda record: record.name,
            "Written by": lambda record: ", ".join(record.writers),
            "Read by": lambda record: ", ".join(record.readers),
            "Commits": lambda record: record.commits,
            "Snapshot": lambda record: record.latest if record.commits else "",
            "Run": lambda record: record.latest_run or "",
        },
        "No pipeline has declared a dataset yet.",
    )


@click.command()
@format_option()
@with_lake()
def flows(lake: Lake, form: str) -> None:
    """List what each pipeline declares that it reads and writes."""
    from orca_core.cli.output import print_records
    from orca_core.lineage import queries

    print_records(
        queries.flows(lake.state),
        form,
        {
            "Pipeline": lambda flow: flow.pipeline,
            "Flow": lambda flow: "writes" if flow.writes else "reads",
            "Dataset": lambda flow: flow.dataset,
        },
        "No pipeline has declared a dataset yet.",
    )


@click.command()
@click.argument("dataset")
@limit_option
@format_option()
@with_lake()
def commits(lake: Lake, dataset: str, limit: int, form: str) -> None:
    """List a dataset's commits, newest first."""
    from orca_core.cli.output import format_key_range, format_local_time, print_records
    from orca_core.lineage import queries

    check_dataset(lake, dataset)
    print_records(
        queries.commits(lake.state, dataset, limit + 1),
        form,
        {
            "Snapshot": lambda record: f"{record.snapshot}{' (expired)' * record.expired}",
            "Run": lambda record: record.run,
            "Pipeline": lambda record: record.pipeline,
            "Step": lambda record: record.step,
            "Partition": lambda record: format_key_range(record.keys),
            "Ended": lambda record: format_local_time(record.ended),
        },
        "No step has committed to it yet.",
        limit,
    )


@click.command()
@click.argument("dataset", required=False)
@click.option("--ungrouped", is_flag=True, help="Give each partition a line of its own.")
@click.option("--check", is_flag=True, help="Exit with 3 if anything is stale.")
@format_option()
@with_lake(tables=True)
def stale(lake: Lake, dataset: str | None, ungrouped: bool, check: bool, form: str) -> None:
    """List the partitions whose inputs have changed.

    They are in an order in which to make them again.
    """
    from orca_core.cli.output import print_json, print_stale, print_table_error
    from orca_core.lineage import queries

    if dataset:
        check_dataset(lake, dataset)
    errors: dict[str, str] = {}
    partitions = queries.stale(lake, on_error=errors.__setitem__)
    records = [record for record in partitions if dataset in (None, record.dataset)]
    if form == "json":
        print_json([{**vars(record), "reason": record.reason} for record in records])
    else:
        print_stale(records, gather=not ungrouped)
    for name, message in errors.items():
        print_table_error(name, message)
    if check and (records or errors):
        raise click.exceptions.Exit(3 if records else 1)
