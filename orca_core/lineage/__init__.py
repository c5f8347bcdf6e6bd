"""Which snapshots a snapshot was made from, and what was made from it."""

from orca_core.lineage.queries import (
    DEPTH,
    attempts,
    back,
    commits,
    datasets,
    find_attempts,
    find_consumed_ranges,
    find_run,
    flows,
    foreign_commits,
    forward,
    graph,
    inputs,
    latest,
    list_dataset_names,
    made_from,
    made_from_by_key,
    poll_stale,
    runs,
    stale,
)
from orca_core.lineage.render.view import LineageView, escape_unprintable
from orca_core.model.lineage import (
    Commit,
    ConsumedRange,
    Dataset,
    Flow,
    ForeignCommit,
    Graph,
    Input,
    Made,
    PastAttempt,
    PastRun,
    SnapshotRef,
    Stale,
)
from orca_core.state import State

__all__ = [
    "DEPTH",
    "Commit",
    "ConsumedRange",
    "Dataset",
    "Flow",
    "ForeignCommit",
    "Graph",
    "Input",
    "Made",
    "PastAttempt",
    "PastRun",
    "SnapshotRef",
    "Stale",
    "attempts",
    "back",
    "commits",
    "datasets",
    "escape_unprintable",
    "find_attempts",
    "find_consumed_ranges",
    "find_run",
    "flows",
    "foreign_commits",
    "forward",
    "graph",
    "inputs",
    "latest",
    "list_dataset_names",
    "made_from",
    "made_from_by_key",
    "poll_stale",
    "runs",
    "show",
    "stale",
]


def show(
    state: State, start: SnapshotRef | str, depth: int = DEPTH, *, partition: str | None = None
) -> None:
    """Prints the lineage of a snapshot, or of a dataset's latest, as `orca lineage` does."""
    from orca_core.lineage.render.text import print_view

    ref = SnapshotRef(start, latest(state, start)) if isinstance(start, str) else start
    print_view(LineageView.from_snapshot(state, ref, depth, partition))
