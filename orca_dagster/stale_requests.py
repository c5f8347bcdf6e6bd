"""The run requests of `stale_sensor`."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import dagster as dg

from orca_dagster import asset_options, table_names
from orca_dagster._compat.definitions import JobView, get_input_definitions, get_node_name
from orca_dagster._compat.instance import get_latest_run_ids
from orca_dagster._compat.run_requests import (
    build_range_tags,
    find_failure_message,
    find_runs_by_key,
    split_into_ranges,
)

if TYPE_CHECKING:
    from orca_core import Lake
    from orca_core.lineage import Stale

CAUSE_TAG = "orca/stale_cause"
_MAX_WAIT_REASONS = 10
_MAX_TAG_LENGTH = 200


class _Request(NamedTuple):
    selection: Sequence[dg.AssetKey]
    partitions: Sequence[str]
    """Consecutive keys. Empty for an unpartitioned asset."""
    causes: Sequence[Stale]

    @property
    def name(self) -> str:
        ends = dict.fromkeys([*self.partitions[:1], *self.partitions[-1:]])
        return _format_partition(self.selection[0].to_user_string(), "...".join(ends))

    def build_run_request(self, run_key: str) -> dg.RunRequest:
        first, *others = dict.fromkeys(cause.reason for cause in self.causes)
        tags = {CAUSE_TAG: first[:_MAX_TAG_LENGTH] + f", and {len(others)} more" * bool(others)}
        partition_key = self.partitions[0] if len(self.partitions) == 1 else None
        if len(self.partitions) > 1:
            tags |= build_range_tags(self.partitions[0], self.partitions[-1])
        return dg.RunRequest(
            run_key, tags=tags, asset_selection=self.selection, partition_key=partition_key
        )


def is_duplicated_by_rerun(job: JobView, key: dg.AssetKey) -> bool:
    """Whether another run appends the same rows again, to the asset or a required neighbor."""
    required_keys = job.resolve_selection(
        dg.AssetSelection.assets(key).required_multi_asset_neighbors()
    )
    is_appended_to = any(
        asset_options.get_unvalidated_write_mode(job.get_asset(required_key).metadata) == "append"
        for required_key in required_keys
    )
    return is_appended_to and _get_incremental_flags(job.get_asset(key).assets_def) != {True}


def request_stale_partitions(
    context: dg.SensorEvaluationContext,
    sensor_name: str,
    lake: Lake,
    job: JobView,
    keys: set[dg.AssetKey],
) -> dg.SensorResult:
    planner = _RequestPlanner(context.instance, job, keys)
    # The cursor caches only staleness. Runs and checks are queried in each tick.
    stale, cursor = planner.poll_stale_partitions(lake, context.cursor)
    with dg.partition_loading_context(dynamic_partitions_store=context.instance):
        requests = {
            compute_run_key(request.selection, request.causes): request
            for request in planner.iter_requests(stale)
        }
    # Dagster would drop these requests without a reason.
    reasons: list[str] = []
    for run_key, run in find_runs_by_key(context.instance, sensor_name, requests).items():
        name = requests.pop(run_key).name
        if len(reasons) < _MAX_WAIT_REASONS:
            reasons.append(_describe_requested_run(context.instance, name, run))

    details = "\n".join([*reasons, *planner.wait_reasons][:_MAX_WAIT_REASONS])
    if requests:
        if details:
            context.log.info(details)
        return dg.SensorResult(
            run_requests=[request.build_run_request(key) for key, request in requests.items()],
            cursor=cursor,
        )
    summary = f"{len(stale)} stale partitions can't be made yet." if stale else "Nothing is stale."
    return dg.SensorResult(skip_reason=f"{summary}\n{details}".strip(), cursor=cursor)


def compute_run_key(selection: Sequence[dg.AssetKey], causes: Sequence[Stale]) -> str:
    """Dagster drops a request whose key it has seen, so a failed run isn't requested again.

    This is version 1 of the encoding. Dagster stores the keys, so any change to it, even of
    punctuation, repeats every request that has failed.
    """
    encoded_keys = ", ".join(f"AssetKey({list(key.path)!r})" for key in selection)
    encoded_causes = ", ".join(
        f"Stale(dataset={cause.dataset!r}, partition={cause.partition!r}, "
        f"snapshot={cause.snapshot}, step={cause.step!r}, cause={str(cause.cause)!r}, "
        f"source=SnapshotRef(dataset={cause.source.dataset!r}, snapshot={cause.source.snapshot}), "
        f"wave={cause.wave})"
        for cause in causes
    )
    return hashlib.sha256(f"([{encoded_keys}], [{encoded_causes}])".encode()).hexdigest()[:32]


class _RequestPlanner:
    def __init__(self, instance: dg.DagsterInstance, job: JobView, keys: set[dg.AssetKey]) -> None:
        self._instance, self._job = instance, job
        self._keys_by_table = {table_names.get_asset_table(job, key): key for key in keys}
        self._keys_by_graph = defaultdict(set)
        for key in keys:
            self._keys_by_graph[get_node_name(job.get_asset(key).assets_def)].add(key)
        # Queried first, so that a run which ends meanwhile doesn't seem to have left stale data.
        self._active_runs = _find_active_runs(instance, keys)
        self.wait_reasons: list[str] = []

    def poll_stale_partitions(self, lake: Lake, cursor: str | None) -> tuple[list[Stale], str]:
        from orca_core import lineage

        def report_error(dataset: str, message: str) -> None:
            self.wait_reasons.append(f"{dataset} was not checked: {message}")

        return lineage.poll_stale(
            lake,
            cursor,
            lambda dataset, step: bool(self._get_writers(dataset, step)),
            among_version=repr([sorted(self._keys_by_table), sorted(self._keys_by_graph)]),
            on_error=report_error,
        )

    def iter_requests(self, stale: Sequence[Stale]) -> Iterator[_Request]:
        checks = self._job.get_blocking_checks(self._instance)
        groups: defaultdict[tuple[dg.AssetKey, ...], dict[str, list[Stale]]] = defaultdict(dict)
        for (assets, partition), causes in self._group_causes(stale).items():
            writers = {key for c in causes for key in self._get_writers(c.dataset, c.step)}
            selection = sorted(writers & assets.keys if assets.can_subset else assets.keys)
            if blocker := checks.find_upstream_blocker(selection, partition or None):
                name = _format_partition(selection[0].to_user_string(), partition)
                self.wait_reasons.append(f"{name} is waiting, because {blocker}.")
            else:
                groups[tuple(selection)][partition] = causes
        for asset_keys, causes_by_key in groups.items():
            for partitions in self._batch_partitions(asset_keys, list(causes_by_key)):
                causes = [cause for key in partitions for cause in causes_by_key[key]]
                yield _Request(list(asset_keys), list(filter(None, partitions)), causes)

    def _group_causes(
        self, stale: Sequence[Stale]
    ) -> dict[tuple[dg.AssetsDefinition, str], list[Stale]]:
        """Returns the causes that a run can resolve now, by definition and partition key."""
        causes, active_keys = defaultdict(list), set()
        for cause in (cause for cause in stale if cause.wave == 0):
            if cause.requires_full_refresh:
                name = _format_partition(cause.dataset, cause.partition)
                self.wait_reasons.append(f"{name} needs a full refresh: {cause.reason}")
                continue
            for key in self._get_writers(cause.dataset, cause.step):
                asset = self._job.get_asset(key)
                if key in self._active_runs:
                    active_keys.add(key)
                elif asset.partitions_def is None:
                    causes[asset.assets_def, ""].append(cause)
                elif cause.partition and asset.partitions_def.has_partition_key(cause.partition):
                    causes[asset.assets_def, cause.partition].append(cause)
        self.wait_reasons += (
            f"{key.to_user_string()} is waiting, because run {self._active_runs[key]}, which "
            "materializes it, has not ended."
            for key in sorted(active_keys)
        )
        return causes

    def _batch_partitions(
        self, selection: Sequence[dg.AssetKey], partitions: Sequence[str]
    ) -> Iterable[Sequence[str]]:
        """Returns the partition keys of each run, as the asset's backfill policy allows."""
        assets = self._job.get_asset(selection[0]).assets_def
        definitions = {self._job.get_asset(key).partitions_def for key in selection}
        definition, policy = definitions.pop(), assets.backfill_policy
        # The partitions of a range would need the same offset.
        is_incremental = True in _get_incremental_flags(assets)
        if definition is None or definitions or policy is None or is_incremental:
            return [[key] for key in partitions]
        return (
            batch
            for keys in split_into_ranges(definition, partitions)
            for batch in batched(keys, policy.max_partitions_per_run or len(keys), strict=False)
        )

    def _get_writers(self, dataset: str, step: str) -> set[dg.AssetKey]:
        """A table between two ops of a graph asset is refreshed with that asset."""
        if dataset in self._keys_by_table:
            return {self._keys_by_table[dataset]}
        graph, separator, _ = step.partition(".")
        return self._keys_by_graph.get(graph, set()) if separator else set()


def _get_incremental_flags(assets: dg.AssetsDefinition) -> set[bool]:
    """Returns whether each input that loads a value is incremental."""
    return {
        bool(asset_options.get_option(definition.metadata, "incremental"))
        for definition in get_input_definitions(assets).values()
        if not definition.dagster_type.is_nothing
    }


def _describe_requested_run(instance: dg.DagsterInstance, name: str, run: dg.DagsterRun) -> str:
    prefix = f"{name} was requested in run {run.run_id}, which"
    if not run.is_finished:
        return f"{prefix} has not ended."
    if run.is_success:
        return f"{prefix} succeeded without refreshing it."
    if not run.is_failure:
        return f"{prefix} was canceled."
    return f"{prefix} failed: {find_failure_message(instance, run.run_id)}"


def _format_partition(name: str, partition: str) -> str:
    return f"{name}[{partition}]" if partition else name


def _find_active_runs(
    instance: dg.DagsterInstance, keys: Iterable[dg.AssetKey]
) -> dict[dg.AssetKey, str]:
    """Returns the id of each asset's latest run if it is queued or running, so may refresh it."""
    latest = get_latest_run_ids(instance, keys)
    runs = {key: instance.get_run_by_id(run_id) for key, run_id in latest.items()}
    return {key: run.run_id for key, run in runs.items() if run and not run.is_finished}
