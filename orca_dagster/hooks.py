"""Dagster's implementation of `OrchestratorHooks`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, override

import dagster as dg

from orca_core import Ctx, Partitions
from orca_core.errors import InvalidOption
from orca_core.orchestrator import OrchestratorHooks, Outcome
from orca_dagster import errors, table_names
from orca_dagster._compat import definitions
from orca_dagster._compat.instance import load_output_metadata
from orca_dagster._compat.step_context import StepView
from orca_dagster.asset_options import AssetOptions
from orca_dagster.declarations import Declarations
from orca_dagster.materializations import MaterializationReport
from orca_dagster.partitions import PartitionKeys, validate_no_partition_expr
from orca_dagster.run_options import REFRESH_INPUTS_TAG, RunOptions

_CANCELLATION_REASONS = {
    dg.DagsterRunStatus.CANCELING: "is being cancelled",
    dg.DagsterRunStatus.CANCELED: "has been cancelled",
    dg.DagsterRunStatus.FAILURE: "has been marked as failed",
    dg.DagsterRunStatus.SUCCESS: "has ended",
}


@dataclass
class DirectCallHooks(OrchestratorHooks):
    """For calls outside a run, which have no declarations."""

    runtime_factory: Callable[[], Executor | None]
    requires_declarations = False

    @override
    def get_runtime(self) -> Executor | None:
        return self.runtime_factory()


class MetadataHooks(OrchestratorHooks, ABC):
    """Takes a step's write options from the metadata of its outputs, in a run or a unit test."""

    def __init__(
        self,
        step_name: str,
        tags: Mapping[str, str],
        partitions_def: dg.PartitionsDefinition | None,
        partition_keys: PartitionKeys | None,
        run_options: RunOptions,
        runtime_factory: Callable[[], Executor | None],
    ) -> None:
        self.step_name, self.declared = step_name, Declarations.from_tags(tags)
        self.is_partitioned, self.partition_keys = partitions_def is not None, partition_keys
        self.run_options = run_options
        self._runtime_factory = runtime_factory
        self._options_by_dataset: dict[str, AssetOptions] = {}
        self._partitions_by_dataset: dict[str, Partitions] = {}

    @abstractmethod
    def find_output(self, dataset: str) -> tuple[dg.AssetKey | None, Mapping[str, Any]] | None:
        """Returns the asset, if any, and the metadata of the output that `dataset` stores."""

    @abstractmethod
    def list_output_tables(self) -> Mapping[str, dg.AssetKey | None]:
        """Returns the asset, if any, that each table of the step's outputs stores."""

    def get_input_metadata(self, dataset: str) -> Mapping[str, Any]:
        return {}

    def choose_output_table(self, asset_key: dg.AssetKey | None) -> str:
        """Returns the table of the asset `asset_key`, or else of the step's only output."""
        outputs = self.list_output_tables()
        datasets = [name for name, key in outputs.items() if asset_key in (None, key)]
        if len(datasets) != 1:
            raise InvalidOption(
                f'asset_key must select one output of step "{self.step_name}", got {asset_key}. '
                f"Its tables are: {', '.join(outputs) or 'none'}. For another table, call "
                "tables.get_checkpoint(orca.ctx(context), dataset)."
            )
        return datasets[0]

    def get_options(self, dataset: str) -> AssetOptions:
        if dataset not in self._options_by_dataset:
            asset, metadata = self.find_output(dataset) or (None, {})
            owner = f"The output of {self.step_name} to {dataset}"
            self._options_by_dataset[dataset] = AssetOptions.from_metadata(
                f"Asset {asset.to_user_string()}" if asset else owner, metadata
            )
        return self._options_by_dataset[dataset]

    @override
    def get_runtime(self) -> Executor | None:
        return self._runtime_factory()

    @override
    def resolve_partitions(
        self, dataset: str, columns: Sequence[str], keys: Sequence[str]
    ) -> Partitions:
        if not columns or self.partition_keys is None:
            return super().resolve_partitions(dataset, columns, keys)
        _, metadata = self.find_output(dataset) or (None, self.get_input_metadata(dataset))
        owner = f'Step "{self.step_name}"'
        partitions = self.partition_keys.resolve_columns(owner, columns, metadata)
        self._partitions_by_dataset[dataset] = partitions
        return partitions

    @override
    def get_write_options(self, dataset: str) -> Mapping[str, Any]:
        asset, metadata = self.find_output(dataset) or (None, {})
        if asset is None:
            return {}
        table_names.validate_table_metadata(asset, metadata, dataset)
        options = self.get_options(dataset)
        defaults = dict(options.table_options)
        if not self.is_partitioned:
            validate_no_partition_expr(options.owner, metadata)
            if options.write_mode == "overwrite":
                defaults["partition_by"] = Partitions()
        elif self.partition_keys and "partition_expr" in metadata:
            partitions = self.partition_keys.resolve_partition_expr(options.owner, metadata)
            defaults["partition_by"] = self._partitions_by_dataset[dataset] = partitions
        return defaults

    @override
    def get_column_docs(self, dataset: str) -> Mapping[str, str]:
        return self.get_options(dataset).column_docs

    @override
    def get_upsert_options(self, dataset: str) -> Mapping[str, Any]:
        return self.get_options(dataset).upsert_options

    @override
    def resolve_on_rerun(self, dataset: str, write_option: object = None) -> object:
        return self.run_options.on_rerun or write_option or self.get_options(dataset).on_rerun

    @override
    def get_table_owner(self, dataset: str) -> str:
        asset, _ = self.find_output(dataset) or (None, {})
        return asset.to_user_string() if asset else ""

    @override
    def validate_replacing_append(self, dataset: str) -> None:
        if self.get_options(dataset).write_mode == "overwrite_dynamic":
            raise InvalidOption(
                f'Step "{self.step_name}" appends to its own table {dataset}, whose write_mode is '
                '"overwrite_dynamic". Nothing was written. Call tables.replace with dynamic=True.'
            )
        is_declared = dataset in self.declared.replaces
        if not (is_declared or self.get_options(dataset).has_explicit_write_mode):
            raise InvalidOption(
                f'Step "{self.step_name}" appends to its own table {dataset}, whose write_mode '
                'defaults to "overwrite". Nothing was written. To add rows, set '
                'metadata={"write_mode": "append"}. To replace them, call tables.replace, or set '
                'metadata={"write_mode": "overwrite"}.'
            )


class DagsterHooks(MetadataHooks):
    """For one attempt of a step in a run."""

    def __init__(
        self, step: StepView, keys: Sequence[str], runtime_factory: Callable[[], Executor | None]
    ) -> None:
        definition = step.partitions_def
        super().__init__(
            step.key,
            step.op.tags,
            definition,
            PartitionKeys(definition, keys, step.instance) if definition and keys else None,
            RunOptions.from_step(step),
            runtime_factory,
        )
        self.step = step
        self.stored_outputs: dict[str, AssetOptions] = {}
        """The options, with run-time metadata, of the outputs that the IO manager has received."""
        self._incremental_input: str | None = None
        self._reports: dict[str, MaterializationReport] = {}
        self._output_metadata_by_run: dict[str, dict[tuple[str, str], list[Any]]] = {}

    def register_incremental_input(self, name: str) -> None:
        self._incremental_input = f'Input "{name}"'
        for dataset in [*self._op_metadata, *self._output_assets]:
            self._validate_keeps_rows(self.get_options(dataset))

    def register_output(self, ctx: Ctx, dataset: str, options: AssetOptions) -> None:
        """Called before the IO manager writes an output."""
        # Through the resource, a step may merge the new rows with those of its own table.
        if ctx.session.staged_offsets and all(pin.dataset != dataset for pin in ctx.reads):
            self._incremental_input = self._incremental_input or f"A read of {self.step_name}"
        self._validate_keeps_rows(options)
        self.stored_outputs[dataset] = options

    @override
    def find_output(self, dataset: str) -> tuple[dg.AssetKey | None, Mapping[str, Any]] | None:
        if asset := self._output_assets.get(dataset):
            return asset, self.step.job.get_asset(asset).metadata
        return (None, self._op_metadata[dataset]) if dataset in self._op_metadata else None

    @override
    def list_output_tables(self) -> Mapping[str, dg.AssetKey | None]:
        return self._output_assets or dict.fromkeys(self._op_metadata)

    @override
    def get_input_metadata(self, dataset: str) -> Mapping[str, Any]:
        asset = self._input_assets.get(dataset)
        return self.step.job.get_asset(asset).metadata if asset else {}

    @override
    def get_write_options(self, dataset: str) -> Mapping[str, Any]:
        if asset := self._output_assets.get(dataset):
            table_names.validate_unique_asset_table(self.step.job, asset, dataset)
        return super().get_write_options(dataset)

    @override
    def get_column_docs(self, dataset: str) -> Mapping[str, str]:
        return (self.stored_outputs.get(dataset) or self.get_options(dataset)).column_docs

    @override
    def on_commit(self, ctx: Ctx, dataset: str, outcome: Outcome) -> None:
        if (asset := self._output_assets.get(dataset)) is None:
            return
        options = self.stored_outputs.get(dataset) or self.get_options(dataset)
        if dataset not in self._reports:
            self._reports[dataset] = MaterializationReport(self.step, ctx, dataset, asset)
        self._reports[dataset].add_commit(options, self._partitions_by_dataset.get(dataset))

    @override
    def translate_errors(self) -> AbstractContextManager[None]:
        return errors.translate_errors()

    @override
    def get_cancellation_reason(self) -> str | None:
        run = self.step.instance.get_run_by_id(self.step.run.run_id)
        reason = _CANCELLATION_REASONS.get(run.status) if run else "has been deleted"
        return reason and f"Dagster's run {self.step.run.run_id} {reason}."

    @override
    def has_run_ended(self, external_id: str) -> bool:
        run = self.step.instance.get_run_by_id(external_id) if external_id else None
        return run is not None and run.is_finished

    @override
    def log_message(self, message: str) -> None:
        self.step.log.info(message)

    @override
    def log_commit(self, message: str) -> None:
        self.step.log.info(message)

    @override
    def format_declaration_hint(self, dataset: str, parameter: str) -> str:
        return (
            f"Add declare({parameter}=[\"{dataset}\"]) as the op's tags= or the asset's op_tags=. "
            "An asset's inputs, deps and own tables are declared already."
        )

    @override
    def format_refresh_hint(self) -> str:
        return (
            f"To read current data, re-execute with the run tag {REFRESH_INPUTS_TAG}=true, or "
            "start a new run."
        )

    def get_stored_metadata(self, output: dg.OutputContext) -> Sequence[Mapping[str, Any]]:
        """Returns the IO manager's metadata for each time that it stored another op's output."""
        cache = self._output_metadata_by_run
        if output.run_id not in cache:
            cache[output.run_id] = load_output_metadata(self.step.instance, output.run_id)
        return cache[output.run_id].get((output.step_key, output.name), [])

    def _validate_keeps_rows(self, options: AssetOptions) -> None:
        if self._incremental_input and options.is_overwrite:
            raise InvalidOption(
                f"{self._incremental_input} is incremental, so it has only new rows. "
                f'{options.owner} has write_mode="{options.write_mode}", which would remove the '
                'earlier ones. Set write_mode to "append" or "upsert", or remove "incremental".'
            )

    @cached_property
    def _op_metadata(self) -> dict[str, Mapping[str, Any]]:
        """The metadata of the step's outputs that aren't assets, by dataset."""
        job = self.step.job
        return {
            table_names.get_op_output_table(job, output): output.definition.metadata
            for output in self.step.iter_op_outputs()
            if table_names.find_io_manager(job, output.io_manager_key)
        }

    @cached_property
    def _output_assets(self) -> dict[str, dg.AssetKey]:
        return self._index_by_dataset(self.step.assets.keys if self.step.assets else ())

    @cached_property
    def _input_assets(self) -> dict[str, dg.AssetKey]:
        assets = self.step.assets
        return self._index_by_dataset(definitions.get_input_definitions(assets) if assets else ())

    def _index_by_dataset(self, keys: Iterable[dg.AssetKey]) -> dict[str, dg.AssetKey]:
        return {table_names.get_asset_table(self.step.job, key): key for key in keys}
