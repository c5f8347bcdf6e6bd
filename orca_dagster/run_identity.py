"""Maps Dagster's runs to Orca's runs and run groups."""

from dataclasses import dataclass
from typing import Self

import dagster as dg

from orca_dagster._compat.instance import (
    AUTO_RETRY_TAG,
    BACKFILL_TAG,
    FROM_ASSET_FAILURE_TAG,
    FROM_FAILURE_TAG,
    ROOT_BACKFILL_TAG,
    get_assets_to_retry,
    get_selection,
    get_steps_to_retry,
    is_launched_from_python,
    uses_parent_outputs,
)


@dataclass(frozen=True)
class RunIdentity:
    run_ids: list[str]
    """The Dagster runs that make up the Orca run so far, oldest first."""
    root_run_id: str
    backfill_id: str | None
    """The original backfill of the root run."""

    @property
    def token(self) -> str:
        return self.run_ids[0]

    @classmethod
    def from_run(cls, instance: dg.DagsterInstance, run: dg.DagsterRun) -> Self:
        first_run, run_ids = run, [run.run_id]
        while first_run.parent_run_id:
            parent = instance.get_run_by_id(first_run.parent_run_id)
            is_automatic = parent and parent.tags.get(AUTO_RETRY_TAG) == first_run.run_id
            if not (is_automatic or _is_from_failure(instance, first_run, parent)):
                break
            run_ids.insert(0, first_run.parent_run_id)
            if parent is None:
                break
            first_run = parent
        root_id = run.root_run_id or run.parent_run_id or run.run_id
        tags = (
            first_run if root_id == first_run.run_id else instance.get_run_by_id(root_id) or run
        ).tags
        backfill = tags.get(ROOT_BACKFILL_TAG) or tags.get(BACKFILL_TAG)
        return cls(run_ids, root_id, backfill)


def _is_from_failure(
    instance: dg.DagsterInstance, run: dg.DagsterRun, parent: dg.DagsterRun | None
) -> bool:
    if run.tags.get(FROM_FAILURE_TAG) == "true":
        return True
    if parent is None or parent.is_success:
        return False
    if run.step_keys_to_execute:
        # execute_job sets no tag, so its plan is compared.
        return (
            is_launched_from_python(run)
            and uses_parent_outputs(instance, run)
            and set(run.step_keys_to_execute) == get_steps_to_retry(instance, parent)
        )
    if run.tags.get(FROM_ASSET_FAILURE_TAG) != "true":
        return False
    # Later re-executions inherit this tag, so their selection is compared.
    is_inherited = FROM_ASSET_FAILURE_TAG in parent.tags
    return not is_inherited or (get_selection(run) == get_assets_to_retry(instance, parent))
