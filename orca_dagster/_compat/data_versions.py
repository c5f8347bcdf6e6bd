"""The input data versions that Dagster records in a step's materializations."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import dagster as dg
from dagster._core.definitions.data_version import (
    SKIP_PARTITION_DATA_VERSION_DEPENDENCY_THRESHOLD,
    extract_data_version_from_entry,
)
from dagster._core.execution.context.data_version_cache import InputAssetVersionInfo
from dagster._core.execution.context.system import StepExecutionContext

_PAGE_SIZE = 100


def set_input_version(
    step: StepExecutionContext, key: dg.AssetKey, is_visible: Callable[[dg.EventLogRecord], bool]
) -> None:
    """Computes the version of input `key` as Dagster does, from the events that `is_visible`."""
    versions = step._data_version_cache.input_asset_version_info
    if (latest := versions.get(key)) is None:
        return
    is_observed = latest.event_type == dg.DagsterEventType.ASSET_OBSERVATION
    partition_keys = _get_input_partition_keys(step, key)
    records: dict[str, dg.EventLogRecord] = {}
    for record in filter(
        is_visible, _iter_records(step.instance, key, partition_keys, is_observed)
    ):
        records.setdefault((record.partition_key or "") if partition_keys else "", record)
        if len(records) >= len(partition_keys):
            break
    if not records:
        versions[key] = None
        return
    newest = next(iter(records.values()))
    version = extract_data_version_from_entry(newest.event_log_entry)
    if partition_keys:
        # Dagster hashes the versions of materialized partitions only.
        entries = [] if is_observed else [records[name].event_log_entry for name in sorted(records)]
        parts = filter(None, map(extract_data_version_from_entry, entries))
        digest = hashlib.sha256("".join(part.value for part in parts).encode())
        version = dg.DataVersion(digest.hexdigest())
    versions[key] = InputAssetVersionInfo(
        newest.storage_id, latest.event_type, version, newest.run_id, newest.timestamp
    )


def _get_input_partition_keys(step: StepExecutionContext, key: dg.AssetKey) -> list[str]:
    """Returns no keys where Dagster treats the input as unpartitioned."""
    name = step.job_def.asset_layer.get_node_input_name(step.node_handle, key)
    if not (name and step.has_asset_partitions_for_input(name)):
        return []
    subset = step.asset_partitions_subset_for_input(name, require_valid_partitions=False)
    keys = list(subset.get_partition_keys())
    return keys if len(keys) < SKIP_PARTITION_DATA_VERSION_DEPENDENCY_THRESHOLD else []


def _iter_records(
    instance: dg.DagsterInstance, key: dg.AssetKey, partition_keys: Sequence[str], is_observed: bool
) -> Iterator[dg.EventLogRecord]:
    """Yields the asset's events, newest first."""
    fetch_page = instance.fetch_observations if is_observed else instance.fetch_materializations
    records_filter = dg.AssetRecordsFilter(key, asset_partitions=partition_keys or None)
    cursor, has_more = None, True
    while has_more:
        records, cursor, has_more = fetch_page(records_filter, _PAGE_SIZE, cursor)
        yield from records
