"""Gives Dagster the data versions of the snapshots that a step read, instead of the newest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dagster as dg

from orca_core import Ctx, TableSnapshot
from orca_dagster import materializations, table_names
from orca_dagster._compat.step_context import StepView
from orca_dagster.asset_options import get_option


def set_pinned_input_versions(step: StepView, ctx: Ctx, asset: dg.AssetKey) -> None:
    """Call it before Dagster builds the materialization of `asset`."""
    pins = {pin.dataset: pin for pin in ctx.reads if pin.dataset in ctx.session.outdated_pins}
    for parent in step.job.get_asset(asset).parent_keys if pins else ():
        if pin := pins.get(table_names.get_asset_table(step.job, parent)):
            step.set_input_version(parent, _build_visibility_test(ctx, pin))


def _build_visibility_test(ctx: Ctx, pin: TableSnapshot) -> Callable[[dg.EventLogRecord], bool]:
    """Returns a function that tells whether an event describes `pin` or an earlier snapshot."""
    catalog: Any = ctx.catalog
    snapshots = {
        str(snapshot.snapshot_id): replace(
            pin, sequence=snapshot.sequence_number or 0, timestamp_ms=snapshot.timestamp_ms
        )
        for snapshot in catalog.load_table(pin.dataset).snapshots()
    }
    pinned_snapshot = snapshots.get(str(pin.snapshot_id))

    def is_visible(record: dg.EventLogRecord) -> bool:
        event: Any = record.asset_materialization or record.asset_observation
        snapshot_id = get_option(event.metadata, materializations.SNAPSHOT_KEY)
        snapshot_id = snapshot_id or (event.tags or {}).get("dagster/data_version")
        if snapshot_id == str(pin.snapshot_id):
            return True
        if pinned_snapshot is None:
            return False
        if snapshot_id in snapshots:
            return snapshots[snapshot_id].position <= pin.position
        # The event's snapshot has expired, or the event names none.
        return record.timestamp * 1000 <= (pinned_snapshot.timestamp_ms or 0)

    return is_visible
