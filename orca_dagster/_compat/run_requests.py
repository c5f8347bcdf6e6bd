"""Partition ranges in run requests, and the runs that a sensor has requested."""

from collections.abc import Iterable, Sequence
from itertools import batched

import dagster as dg
from dagster._core.storage import tags

_MAX_TAG_VALUES = 500


def build_range_tags(start: str, end: str) -> dict[str, str]:
    return {tags.ASSET_PARTITION_RANGE_START_TAG: start, tags.ASSET_PARTITION_RANGE_END_TAG: end}


def split_into_ranges(
    definition: dg.PartitionsDefinition, keys: Iterable[str]
) -> list[Sequence[str]]:
    """Returns the keys of each contiguous range, as a backfill finds them."""
    ranges = definition.subset_with_partition_keys(keys).get_partition_key_ranges(definition)
    return [definition.get_partition_keys_in_range(key_range) for key_range in ranges]


def find_runs_by_key(
    instance: dg.DagsterInstance, sensor_name: str, run_keys: Iterable[str]
) -> dict[str, dg.DagsterRun]:
    """Returns the sensor's latest run for each of `run_keys` that has one."""
    runs: dict[str, dg.DagsterRun] = {}
    for batch in batched(run_keys, _MAX_TAG_VALUES, strict=False):
        for run in instance.get_runs(dg.RunsFilter(tags={tags.RUN_KEY_TAG: list(batch)})):
            # The daemon must see the request again to submit a run that it has only created.
            is_submitted = run.status != dg.DagsterRunStatus.NOT_STARTED
            if is_submitted and run.tags.get(tags.SENSOR_NAME_TAG) == sensor_name:
                runs.setdefault(run.tags[tags.RUN_KEY_TAG], run)
    return runs


def find_failure_message(instance: dg.DagsterInstance, run_id: str) -> str:
    """Returns the first line of the error of a run's first failed step, or else of the run."""
    event_types = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.RUN_FAILURE}
    for entry in instance.all_logs(run_id, of_type=event_types):
        event = entry.get_dagster_event()
        error = getattr(event.event_specific_data, "error", None)
        while error and error.cause and (error.cls_name or "").startswith(("Dagster", "Retry")):
            error = error.cause
        return str(error.message if error else event.message).strip().partition("\n")[0]
    return "no error was recorded"
