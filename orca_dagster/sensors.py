"""Sensors that refresh stale partitions and observe other engines' commits."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import dagster as dg

from orca_dagster import table_names
from orca_dagster._compat.definitions import JobView
from orca_dagster._compat.selections import SelectionWithNeighbors
from orca_dagster.stale_requests import is_duplicated_by_rerun, request_stale_partitions

if TYPE_CHECKING:
    from orca_core import Lake

type Assets = dg.AssetSelection | Sequence[dg.AssetsDefinition | dg.AssetSpec | dg.AssetKey | str]


def stale_sensor(
    assets: Assets | None = None,
    *,
    name: str = "orca_stale",
    resource_key: str = "orca",
    minimum_interval_seconds: int = 60,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
) -> dg.SensorDefinition:
    """Requests each stale partition once, when nothing that it is made from is stale any more.

    It waits while a blocking check upstream hasn't passed, and never requests a partition that
    only a full refresh can update. An asset with a backfill policy is requested in ranges.

    Args:
        assets: The assets to refresh. By default, all but those that append without having only
            incremental inputs, because another run would duplicate their rows.
        name: The sensor's name.
        resource_key: The key of the `OrcaResource`.
        minimum_interval_seconds: The minimum time between evaluations.
        default_status: Whether the sensor starts running or stopped.
    """
    selection: dg.AssetSelection = dg.AssetSelection.all()
    if assets is not None:
        selection = SelectionWithNeighbors(_to_asset_selection(assets))

    @dg.sensor(
        name=name,
        description="Materializes the partitions whose inputs have changed.",
        asset_selection=selection,
        required_resource_keys={resource_key},
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        job = JobView.from_sensor_context(context)
        keys = {
            key for key in job.resolve_selection(selection) if job.get_asset(key).is_materializable
        }
        if assets is None:
            keys = {key for key in keys if not is_duplicated_by_rerun(job, key)}
        return request_stale_partitions(
            context, name, getattr(context.resources, resource_key).lake, job, keys
        )

    return sensor


def source_sensor(
    assets: Assets | None = None,
    *,
    name: str = "orca_sources",
    resource_key: str = "orca",
    minimum_interval_seconds: int = 60,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
) -> dg.SensorDefinition:
    """Reports other engines' commits as observations, whose data version is the snapshot.

    Args:
        assets: The assets to observe. By default, all that Dagster doesn't materialize.
        name: The sensor's name.
        resource_key: The key of the `OrcaResource`.
        minimum_interval_seconds: The minimum time between evaluations.
        default_status: Whether the sensor starts running or stopped.
    """

    @dg.sensor(
        name=name,
        description="Observes other engines' commits to source tables.",
        required_resource_keys={resource_key},
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        job = JobView.from_sensor_context(context)
        keys = (
            job.source_keys
            if assets is None
            else job.resolve_selection(_to_asset_selection(assets))
        )
        return _observe_external_commits(
            context, getattr(context.resources, resource_key).lake, job, keys
        )

    return sensor


def _to_asset_selection(assets: Assets) -> dg.AssetSelection:
    if isinstance(assets, dg.AssetSelection):
        return assets
    if isinstance(assets, str):
        return dg.AssetSelection.from_string(assets)
    keys = (asset.key if isinstance(asset, dg.AssetSpec) else asset for asset in assets)
    return dg.AssetSelection.assets(*keys)


def _observe_external_commits(
    context: dg.SensorEvaluationContext, lake: Lake, job: JobView, keys: set[dg.AssetKey]
) -> dg.SensorResult:
    from orca_core import lineage

    last_snapshot_ids: dict[str, int] = json.loads(context.cursor or "{}")
    observations = []
    for key in sorted(keys):
        dataset, name = table_names.get_asset_table(job, key), key.to_string()
        for commit in lineage.foreign_commits(lake, dataset, last_snapshot_ids.get(name)):
            last_snapshot_ids[name] = commit.snapshot
            metadata = {
                "dagster/table_name": dataset,
                "snapshot": str(commit.snapshot),
                "operation": commit.operation,
                "committed": commit.committed,
            }
            version = {"dagster/data_version": str(commit.snapshot)}
            observations.append(dg.AssetObservation(key, metadata=metadata, tags=version))
    # Dagster shows a tick without run requests as skipped, even if it has observations.
    names = dict.fromkeys(observation.asset_key.to_user_string() for observation in observations)
    reason = (
        f"Observed new commits to {', '.join(names)}." if names else "There are no new commits."
    )
    return dg.SensorResult(
        skip_reason=reason, asset_events=observations, cursor=json.dumps(last_snapshot_ids)
    )
