"""The public lineage queries. Those that take a `Lake` import PyIceberg on their first call."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

from orca_core.ctx import Ctx
from orca_core.errors import InvalidOption
from orca_core.lineage import partition_graph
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
from orca_core.model.partitions import format_partition_keys
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.state import State, lineage_store, run_history_store
from orca_core.state.provenance_store import read_provenance
from orca_core.validation import suggest_name

if TYPE_CHECKING:
    from orca_core.lake import Lake
    from orca_core.scan import Scan

DEPTH = 20
MIN_RUN_ID_PREFIX_LENGTH = run_history_store.MIN_RUN_ID_PREFIX_LENGTH


def back(
    state: State, start: SnapshotRef, depth: int = DEPTH, *, partition: str | None = None
) -> list[Made]:
    """Returns `start`, if an attempt made it, and every upstream snapshot. See `graph`."""
    return graph(state, start, depth, partition=partition).made


def forward(
    state: State, start: SnapshotRef, depth: int = DEPTH, *, partition: str | None = None
) -> list[Made]:
    """Returns every snapshot that is downstream of `start`. See `graph`."""
    return graph(state, start, depth, partition=partition, forward=True).made


def graph(
    state: State,
    start: SnapshotRef,
    depth: int = DEPTH,
    *,
    partition: str | None = None,
    forward: bool = False,
) -> Graph:
    """Traverses the lineage of a snapshot.

    Args:
        state: The state database.
        start: The snapshot to start from.
        depth: The maximum number of steps from `start`.
        partition: Follow this key's rows instead of whole snapshots. "" selects all rows.
        forward: Traverse downstream instead of upstream.

    Returns:
        The nodes and edges, and whether `depth` truncated them.

    Raises:
        InvalidOption: `start.snapshot` is not a 64-bit integer, or `depth` is negative.
    """
    if not isinstance(start.snapshot, int) or not -(2**63) <= start.snapshot < 2**63:
        raise InvalidOption(f"start.snapshot must be a 64-bit integer, got {start.snapshot!r}.")
    if depth < 0:
        raise InvalidOption(f"depth must be >= 0, got {depth}.")
    if partition is not None:
        traverse = (
            partition_graph.traverse_downstream if forward else partition_graph.traverse_upstream
        )
        return read_provenance(state, lambda store: traverse(store, start, partition, depth))
    nodes, truncated = state.read(
        lambda db: lineage_store.traverse_snapshots(db, start, depth, is_forward=forward)
    )
    if not forward:
        edges = {
            (source, node.at) for node in nodes for source in node.inputs if source not in truncated
        }
        return Graph(nodes, edges, bool(truncated))
    # A step can read its own commit, which is still not downstream of itself.
    nodes = [node for node in nodes if node.at != start]
    visited = {start, *(node.at for node in nodes)}
    edges = {(source, node.at) for node in nodes for source in node.inputs if source in visited}
    return Graph(nodes, edges, bool(truncated - visited))


def made_from(ctx: Ctx, limit: int = 10) -> list[Input]:
    """Returns an attempt's reads so far, each with the newest `limit` commits behind its rows.

    The result is empty for an attempt that has no state database.
    """
    return _find_inputs(ctx, limit, [""])[""]


def made_from_by_key(ctx: Ctx, limit: int = 10) -> dict[str, list[Input]]:
    """Returns `made_from` for each of `ctx.keys`, narrowed to the rows that the key depends on."""
    return _find_inputs(ctx, limit, ctx.keys)


def _find_inputs(ctx: Ctx, limit: int, keys: Sequence[str]) -> dict[str, list[Input]]:
    if not ctx.reads or (recorded := ctx.recorder.get_state_and_attempt_id()) is None:
        return {key: [] for key in keys}
    state, attempt_id = recorded
    return read_provenance(
        state, lambda store: partition_graph.find_attempt_inputs(store, attempt_id, limit, keys)
    )


def find_consumed_ranges(state: State, refs: Collection[SnapshotRef]) -> list[ConsumedRange]:
    """Returns the range of each incremental read by the attempts that committed `refs`."""
    return state.read(lambda db: lineage_store.find_consumed_ranges(db, refs))


def list_dataset_names(state: State) -> list[str]:
    """Returns every dataset that a pipeline declares or an attempt accessed, sorted."""
    return state.read(lineage_store.list_dataset_names)


def latest(state: State, dataset: str) -> int:
    """Returns the newest snapshot of `dataset` that an attempt committed or read, or -1."""
    return state.read(lambda db: lineage_store.find_latest_snapshot(db, dataset))


def is_snapshot_recorded(state: State, ref: SnapshotRef) -> bool:
    """Returns whether an attempt committed or read the snapshot."""
    return state.read(lambda db: lineage_store.is_snapshot_recorded(db, ref))


def commits(state: State, dataset: str, limit: int = 50) -> list[Commit]:
    """Returns up to `limit` snapshots of `dataset` that attempts committed, newest first."""
    return state.read(lambda db: lineage_store.list_commits(db, dataset, max(limit, 0)))


def flows(state: State) -> list[Flow]:
    """Returns every pipeline's declared reads and writes."""
    return sorted(
        state.read(lineage_store.list_flows),
        key=lambda flow: (flow.pipeline, flow.writes, flow.dataset),
    )


def datasets(state: State, only: str = "") -> list[Dataset]:
    """Returns every declared or accessed dataset, sorted by name, or just the one named `only`."""
    pipelines, results = defaultdict(list), []
    for flow in flows(state):
        pipelines[flow.dataset, flow.writes].append(flow.pipeline)
    for name in list_dataset_names(state):
        if only in ("", name):
            commit_count = state.read(partial(lineage_store.count_commits, dataset=name))
            last = commits(state, name, 1) if commit_count else []
            newest = (last[0].snapshot, last[0].run) if last else (EMPTY_SNAPSHOT_ID, 0)
            results.append(
                Dataset(name, pipelines[name, True], pipelines[name, False], commit_count, *newest)
            )
    return results


def runs(state: State, limit: int | None = 50, pipeline: str = "") -> list[PastRun]:
    """Returns the newest `limit` runs, only those of `pipeline` if it is given."""
    return state.read(lambda db: run_history_store.list_runs(db, limit, pipeline))


def find_run(state: State, run: int | str) -> int:
    """Returns a run's number, given that or at least 8 characters of the orchestrator's id.

    Raises:
        InvalidOption: `run` matches no run, or several.
    """
    run_id = str(run)
    numbers = state.read(lambda db: run_history_store.find_run_numbers(db, run_id))
    if len(numbers) > 1:
        raise InvalidOption(
            f"{run_id!r} could be any of the runs {', '.join(map(str, numbers))}. Pass its number."
        )
    if not numbers:
        raise InvalidOption(f"There is no run {run_id!r}. `orca runs` lists them.")
    return numbers[0]


def attempts(state: State, run: int | str) -> list[PastAttempt]:
    """Returns the attempts of `run`, as `find_run` resolves it, in order of their start."""
    run_number = find_run(state, run)
    return state.read(lambda db: run_history_store.list_attempts(db, run_number))


def find_attempts(
    state: State,
    run: int | str,
    step: str | None = None,
    partition: str | None = None,
    attempt: int | None = None,
) -> list[PastAttempt]:
    """Returns the attempts of `run` that match `step`, `partition` and `attempt`.

    Raises:
        InvalidOption: One of those is given and no attempt matches it.
    """
    matches = attempts(state, run)

    def validate_matches(problem: str) -> None:
        if not matches:
            raise InvalidOption(
                f"Run {run} has no {problem} `orca runs RUN` lists a run's attempts."
            )

    if step is not None:
        names = {match.step for match in matches}
        matches = [match for match in matches if match.step == step]
        validate_matches(f"step {step!r}.{suggest_name(step, names)}")
    if partition is not None:
        keys = {key for match in matches for key in match.keys}
        matches = [match for match in matches if partition in (match.partition, *match.keys)]
        validate_matches(f"attempt for {partition!r}.{suggest_name(partition, keys)}")
    if attempt is not None:
        matches = [match for match in matches if match.attempt == attempt]
        validate_matches(f"such attempt {attempt}.")
    return matches


def _warn_of_unreadable_table(dataset: str, message: str) -> None:
    warnings.warn(f"{dataset} was not checked for staleness: {message}", stacklevel=3)


def stale(
    lake: Lake,
    among: Callable[[str, str], bool] = lambda dataset, step: True,
    *,
    on_error: Callable[[str, str], None] = _warn_of_unreadable_table,
) -> list[Stale]:
    """Finds the partitions whose inputs have changed since they were made, directly or upstream.

    Args:
        lake: The lake to inspect.
        among: Given a dataset and a step, returns False if their output counts as up to date.
        on_error: Called with the name and error message of each table that can't be read. Neither
            its partitions nor its changes are checked. By default, it issues a warning.

    Returns:
        The stale partitions, in an order in which to make them again.
    """
    from orca_core.lineage.staleness import find_stale_partitions

    result = find_stale_partitions(lake.state, lake.catalog, among)
    result.report_errors(on_error)
    return result.partitions


def poll_stale(
    lake: Lake,
    cursor: str | None,
    among: Callable[[str, str], bool] = lambda dataset, step: True,
    *,
    among_version: str = "",
    on_error: Callable[[str, str], None] = _warn_of_unreadable_table,
) -> tuple[list[Stale], str]:
    """Like `stale`, but analyses only the datasets that a change since `cursor` can affect.

    Args:
        lake: The lake to inspect.
        cursor: The cursor that the previous call returned, or None.
        among: As for `stale`.
        among_version: Any string that changes whenever the results of `among` do.
        on_error: As for `stale`.

    Returns:
        All stale partitions, and the cursor for the next call.
    """
    from orca_core.lineage.stale_cursor import poll_stale_partitions

    result, cursor = poll_stale_partitions(lake.state, lake.catalog, cursor, among, among_version)
    result.report_errors(on_error)
    return result.partitions, cursor


def foreign_commits(lake: Lake, dataset: str, after: int | None = None) -> list[ForeignCommit]:
    """Returns other engines' commits since the snapshot `after`, oldest first, less compactions.

    If `after` is not an ancestor of the current snapshot, only the newest is returned.
    """
    from orca_core.lineage.external_changes import MainBranch
    from orca_core.lineage.table_loader import load_dataset

    table = load_dataset(lake.catalog, dataset)
    return MainBranch(table, dataset).find_foreign_commits(after) if table else []


def inputs(
    lake: Lake, run: int | str, step: str, partition: str | None = None, attempt: int | None = None
) -> dict[str, Scan]:
    """Opens the rows that a past attempt read.

    Args:
        lake: The lake to read from.
        run: The run's number, or the orchestrator's id for it.
        step: The step's name.
        partition: The partition key. Required if the step ran for several.
        attempt: The attempt's number. Defaults to the last that read anything.

    Returns:
        A scan for each dataset. That of an incremental read has the changes in its range.

    Raises:
        InvalidOption: No attempt matches, or attempts of several partitions do.
        PinGone: An input's snapshot has been expired.
    """
    from orca_core.lineage.replay import open_recorded_scans

    matches = find_attempts(lake.state, run, step, partition, attempt)
    if len(keys := sorted({match.partition for match in matches})) > 1:
        raise InvalidOption(
            f'Step "{step}" of run {run} ran for {format_partition_keys(keys)}. '
            "Choose one with partition=."
        )
    last = max(
        matches, key=lambda match: (bool(match.inputs), match.external_id == run, match.attempt)
    )
    return open_recorded_scans(lake.state, lake.catalog, last)
