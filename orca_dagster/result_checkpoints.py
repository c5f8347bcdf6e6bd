"""Commits the checkpoint of a result without a value, which no IO manager receives."""

from dataclasses import dataclass, field

import dagster as dg
import pyarrow as pa

from orca_core import Ctx, tables
from orca_core.errors import InvalidOption
from orca_dagster import table_names
from orca_dagster._compat.materialization_events import get_materialization
from orca_dagster.checkpoints import CHECKPOINT_KEY, decode_checkpoint
from orca_dagster.errors import translate_errors
from orca_dagster.hooks import DagsterHooks


@dataclass
class ResultCheckpoints:
    ctx: Ctx
    hooks: DagsterHooks
    _pending: dict[dg.AssetKey, object] = field(default_factory=dict)

    def handle_event(self, event: dg.DagsterEvent) -> None:
        """Only the materialization shows that Dagster hasn't called the IO manager."""
        step = self.hooks.step
        if event.is_successful_output and (asset := step.get_output_asset(event)):
            checkpoint = decode_checkpoint(event.step_output_data.metadata)
            dataset = table_names.get_asset_table(step.job, asset)
            if checkpoint is not None and dataset in self.ctx.session.staged_datasets:
                # The materialization is deferred until the staged rows are committed.
                with step.open_error_boundary():
                    self._write_checkpoint(dataset, checkpoint)
            else:
                self._pending[asset] = checkpoint
        elif materialization := get_materialization(event):
            asset = materialization.asset_key
            if (checkpoint := self._pending.pop(asset, None)) is not None:
                with step.open_error_boundary(), translate_errors():
                    self._handle_materialization(asset, checkpoint)

    def _write_checkpoint(self, dataset: str, checkpoint: object) -> None:
        tables.append(self.ctx, dataset, pa.table({}), always_append=True, checkpoint=checkpoint)

    def _handle_materialization(self, asset: dg.AssetKey, checkpoint: object) -> None:
        dataset = table_names.get_asset_table(self.hooks.step.job, asset)
        outcomes = self.ctx.session.get_outcomes(dataset)
        if dataset in self.hooks.stored_outputs:
            return
        if not outcomes:
            self._write_checkpoint(dataset, checkpoint)
        elif outcomes[-1].checkpoint != checkpoint:
            raise InvalidOption(
                f'Asset {asset.to_user_string()} has "{CHECKPOINT_KEY}" metadata, but had already '
                f"committed its rows to {dataset} without that checkpoint. Pass checkpoint= to "
                f"the write instead, and run `orca undo {self.ctx.run}` to remove those rows."
            )
