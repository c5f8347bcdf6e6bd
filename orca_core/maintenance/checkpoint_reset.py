"""Sets or clears a checkpoint outside a pipeline, in a run of its own."""

from orca_core.commit.operations.set_checkpoint import plan_checkpoint_write
from orca_core.commit.transaction import submit_operation
from orca_core.iceberg.environment_catalog import open_table_handle
from orca_core.iceberg.table_lookup import load_existing_table
from orca_core.model.commits import Outcome
from orca_core.orchestrator import SilentHooks
from orca_core.run import LakeResources, open_run

PIPELINE = "orca.checkpoint"


def reset_checkpoint(
    resources: LakeResources, dataset: str, value: object, partition: str
) -> Outcome:
    # Validated first, so that bad input leaves no failed run.
    load_existing_table(resources.catalog, dataset)
    write = plan_checkpoint_write([partition] if partition else [], value)
    handle = open_table_handle(resources.catalog, dataset, will_write=True)
    with (
        open_run(resources, PIPELINE, hooks=SilentHooks()) as run,
        run.step("set checkpoint", partition, writes=[dataset]) as ctx,
    ):
        return submit_operation(ctx, handle, *write)
