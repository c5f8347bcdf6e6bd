"""Changes to the materialization events that Dagster builds for a step."""

from collections.abc import Mapping
from typing import Any, cast

import dagster as dg
from dagster._core.definitions import data_version
from dagster._core.definitions.metadata import normalize_metadata

from orca_dagster._compat.step_context import StepView

_PROVENANCE_PREFIXES = (
    data_version.CODE_VERSION_TAG,
    data_version.INPUT_DATA_VERSION_TAG_PREFIX,
    data_version.INPUT_EVENT_POINTER_TAG_PREFIX,
)


def update_metadata(materialization: dg.AssetMaterialization, metadata: Mapping[str, Any]) -> None:
    """In place, so that the stored event and the run's result agree. None removes a key."""
    entries = cast(dict[str, Any], materialization.metadata)
    for name, value in metadata.items():
        if value is None:
            entries.pop(name, None)
        else:
            entries.update(normalize_metadata({name: value}))


def set_data_version(materialization: dg.AssetMaterialization, version: str) -> None:
    tags = cast(dict[str, str], materialization.tags)
    tags[data_version.DATA_VERSION_TAG] = version
    tags[data_version.DATA_VERSION_IS_USER_PROVIDED_TAG] = "true"


def copy_provenance(step: StepView, materialization: dg.AssetMaterialization) -> None:
    """Replaces the data, code and input versions with those of the latest recorded event."""
    tags, key = cast(dict[str, str], materialization.tags), materialization.partition
    records_filter = dg.AssetRecordsFilter(
        materialization.asset_key, asset_partitions=[key] if key else None
    )
    for name in [name for name in tags if name.startswith(_PROVENANCE_PREFIXES)]:
        del tags[name]
    for record in step.instance.fetch_materializations(records_filter, limit=1).records:
        recorded = (record.asset_materialization and record.asset_materialization.tags) or {}
        tags.update(
            (name, value)
            for name, value in recorded.items()
            if name.startswith((*_PROVENANCE_PREFIXES, data_version.DATA_VERSION_TAG))
        )


def get_materialization(event: dg.DagsterEvent) -> dg.AssetMaterialization | None:
    if not event.is_step_materialization:
        return None
    return event.step_materialization_data.materialization
