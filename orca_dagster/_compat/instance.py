"""Runs, their tags and the key-value store of a Dagster instance."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg
from dagster._core.execution.plan.state import KnownExecutionState
from dagster._core.storage import tags
from dagster._core.storage.daemon_cursor import DaemonCursorStorage

AUTO_RETRY_TAG = tags.AUTO_RETRY_RUN_ID_TAG
FROM_FAILURE_TAG = tags.RESUME_RETRY_TAG
FROM_ASSET_FAILURE_TAG = tags.ASSET_RESUME_RETRY_TAG
BACKFILL_TAG = tags.BACKFILL_ID_TAG
ROOT_BACKFILL_TAG = tags.ROOT_BACKFILL_ID_TAG

type EntityKey = dg.AssetKey | dg.AssetCheckKey


def get_steps_to_retry(instance: dg.DagsterInstance, run: dg.DagsterRun) -> set[str]:
    """The steps that a re-execution of a run from its failure selects."""
    try:
        return set(KnownExecutionState.build_resume_retry_reexecution(instance, run)[0])
    except dg.DagsterRunNotFoundError:
        return set()


def uses_parent_outputs(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    """Whether a run was planned with its parent's outputs, as a re-execution of all steps isn't."""
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id or "")
    return bool(plan.initial_known_state and plan.initial_known_state.parent_state)


def get_assets_to_retry(instance: dg.DagsterInstance, run: dg.DagsterRun) -> set[EntityKey]:
    """The assets and checks that a re-execution of a run from its asset failure selects."""
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id or "")
    assets, checks = instance.run_domain.get_keys_to_reexecute(run.run_id, plan)
    return {*assets, *checks}


def get_selection(run: dg.DagsterRun) -> set[EntityKey]:
    return {*(run.asset_selection or ()), *(run.asset_check_selection or ())}


def find_node_in_run(instance: dg.DagsterInstance, run_id: str, assets: dg.AssetsDefinition) -> str:
    """Returns the name that another run gave to the op or graph of any of `assets`."""
    run, keys = instance.get_run_by_id(run_id), {*assets.keys, *assets.check_keys}
    if run is None or run.execution_plan_snapshot_id is None:
        return ""
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    nodes = (step.node_handle_id.split(".")[0] for step in plan.steps if step.entity_keys & keys)
    return min(nodes, default="")


def find_step_start(instance: dg.DagsterInstance, run_id: str, step_key: str) -> float | None:
    stats = instance.get_run_step_stats(run_id, [step_key])
    return stats[0].start_time if stats else None


def load_output_metadata(
    instance: dg.DagsterInstance, run_id: str
) -> dict[tuple[str, str], list[Any]]:
    """The metadata that IO managers gave in a run, by step and output, oldest first."""
    metadata: dict[tuple[str, str], list[Any]] = {}
    for entry in instance.all_logs(run_id, of_type=dg.DagsterEventType.HANDLED_OUTPUT):
        data: Any = entry.get_dagster_event().event_specific_data
        metadata.setdefault((entry.step_key or "", data.output_name), []).append(data.metadata)
    return metadata


def is_launched_from_python(run: dg.DagsterRun) -> bool:
    """Whether `execute_job` or the like made the run, and not the UI or the daemon."""
    return run.remote_job_origin is None


def get_shared_store(instance: dg.DagsterInstance) -> DaemonCursorStorage | None:
    """The instance's key-value store, if other hosts can reach it."""
    # Imported late, as they bring SQLAlchemy and Alembic.
    from dagster._core.storage.legacy_storage import LegacyRunStorage
    from dagster._core.storage.runs import SqliteRunStorage

    runs = instance.run_storage
    if isinstance(runs, LegacyRunStorage):
        runs = runs._storage.run_storage
    is_local = instance.is_ephemeral or isinstance(runs, SqliteRunStorage)
    return None if is_local else instance.daemon_cursor_storage


@dataclass(frozen=True)
class InstanceLocationRegistry:
    """A `LocationRegistry` in the instance's key-value store."""

    store: DaemonCursorStorage
    prefix: str

    def get_locations(self, names: Sequence[str]) -> Mapping[str, str]:
        values = self.store.get_cursor_values({self.prefix + name for name in names})
        return {key.removeprefix(self.prefix): value for key, value in values.items()}

    def set_locations(self, locations: Mapping[str, str]) -> None:
        self.store.set_cursor_values({self.prefix + name: locations[name] for name in locations})


def get_code_location(run: dg.DagsterRun) -> str:
    return run.remote_job_origin.location_name if run.remote_job_origin else ""


def get_latest_run_ids(
    instance: dg.DagsterInstance, keys: Iterable[dg.AssetKey]
) -> dict[dg.AssetKey, str]:
    """Returns the id of the latest run that planned to materialize each asset."""
    entries = (record.asset_entry for record in instance.get_asset_records(list(keys)))
    return {entry.asset_key: entry.last_run_id for entry in entries if entry.last_run_id}
