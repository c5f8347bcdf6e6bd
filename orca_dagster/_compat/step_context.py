"""The execution context of a step."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import dagster as dg
from dagster._core.errors import DagsterExecutionStepExecutionError
from dagster._core.execution.context.invocation import BaseDirectExecutionContext
from dagster._core.execution.plan.outputs import StepOutputHandle
from dagster._core.execution.plan.utils import op_execution_error_boundary
from dagster._core.log_manager import (
    get_log_record_event,
    has_log_record_event,
    set_log_record_event,
)

from orca_dagster._compat import data_versions
from orca_dagster._compat.definitions import JobView, OpOutput
from orca_dagster._compat.events import START_EVENTS

type StepContext = dg.OpExecutionContext | dg.AssetExecutionContext | dg.AssetCheckExecutionContext


def get_current_context() -> dg.OpExecutionContext | None:
    """The context of the attempt that this thread is running, if any."""
    try:
        return dg.OpExecutionContext.get()
    except dg.DagsterInvariantViolationError:
        return None


def get_op_context(context: StepContext) -> dg.OpExecutionContext:
    return context if isinstance(context, dg.OpExecutionContext) else context.op_execution_context


def is_direct_call(context: StepContext) -> bool:
    """Whether a unit test built the context, so that there is no run."""
    return isinstance(context, BaseDirectExecutionContext)


class StepView:
    """One attempt of a step. It holds no `OpExecutionContext`, so that one can key a weak map."""

    def __init__(self, context: dg.OpExecutionContext) -> None:
        self._context = step = context.get_step_execution_context()
        self.job = JobView(step.job_def, step.resolved_run_config.resources)
        self.instance, self.run, self.log = context.instance, context.run, context.log
        self.op = context.op_def
        self.assets = step.assets_def
        self.key = step.step.key
        self.retry_number = context.retry_number

    @property
    def node(self) -> str:
        """This run's name for the step's op, or for the outermost graph around it."""
        return self._context.node_handle.path[0]

    @property
    def path_in_asset(self) -> str:
        """Within a graph asset, the op's path from the graph, and any mapping key."""
        return self.key.removeprefix(self.node)

    def find_latest_start(self) -> tuple[float, int | None] | None:
        """When the step's latest attempt in this run started, and in which process."""
        cursor, limit = None, 8
        while True:
            # Events can't be filtered by step, so it pages backwards through all start events.
            page = self.instance.get_records_for_run(
                self.run.run_id, cursor, START_EVENTS, limit, False
            )
            for entry in (record.event_log_entry for record in page.records):
                if entry.step_key == self.key:
                    return entry.timestamp, entry.get_dagster_event().pid
            if not page.has_more:
                return None
            cursor, limit = page.cursor, limit * 4

    def add_event_filter(
        self, callback: Callable[[dg.DagsterEvent], dg.DagsterEvent | None]
    ) -> None:
        """Calls `callback` before Dagster stores an event of the attempt.

        An event that it returns is stored instead, and an error that it raises fails the step.
        """

        def filter_record(record: logging.LogRecord) -> bool:
            if has_log_record_event(record) and (event := callback(get_log_record_event(record))):
                set_log_record_event(record, event)
            return True

        # Dagster records events by logging them, and each attempt has a logger of its own.
        self.log.addFilter(filter_record)

    def open_error_boundary(self) -> AbstractContextManager[None]:
        """Treats an error as it would one in the op's body, which a retry policy covers."""
        return op_execution_error_boundary(
            DagsterExecutionStepExecutionError,
            lambda: f"Error occurred while Orca finished {self.key}:",
            self._context,
            step_key=self.key,
            op_def_name=self.op.name,
            op_name=self._context.op.name,
        )

    def get_output_asset(self, output: dg.DagsterEvent) -> dg.AssetKey | None:
        """The asset that a STEP_OUTPUT event is for."""
        name = output.step_output_data.output_name
        return self._context.step.step_output_named(name).properties.asset_key

    @cached_property
    def output_names(self) -> dict[dg.AssetKey, str]:
        """The selected assets that this step materializes, and their outputs."""
        keys = self.assets.keys if self.assets else ()
        return {
            key: output.name
            for output in self._context.step.step_outputs
            if (key := output.properties.asset_key) and key in keys
        }

    def has_yielded(self, asset: dg.AssetKey) -> bool:
        return self._context.has_seen_output(self.output_names[asset])

    @property
    def starts_downstream_early(self) -> bool:
        """Whether the executor starts a step once its inputs are yielded, while this one runs."""
        config: Any = self._context.resolved_run_config.execution.execution_engine_config
        config = config if isinstance(config, Mapping) else {}
        # The default executor nests its config under the name of the one that it selects.
        config = config.get("multiprocess") or config.get("in_process") or config
        settings = config.get("step_dependency_config")
        return (settings or {}).get("require_upstream_step_success") is False

    @property
    def partitions_def(self) -> dg.PartitionsDefinition | None:
        step = self._context
        return step.entity_partitions_def if self.assets else step.run_partitions_def

    @property
    def run_range(self) -> dg.PartitionKeyRange | None:
        return self._context.partition_key_range if self._context.has_partitions else None

    def has_identity_mapping(self, upstream: dg.AssetKey) -> bool:
        """Whether each of the step's partitions needs only the same partition of an asset."""
        if not self.assets or self.partitions_def != self.job.get_asset(upstream).partitions_def:
            return False
        mapping = self.assets.get_partition_mapping_for_dep(upstream)
        if isinstance(mapping, dg.TimeWindowPartitionMapping):
            return mapping.start_offset == mapping.end_offset == 0
        return mapping is None or isinstance(mapping, dg.IdentityPartitionMapping)

    def map_time_partitions(
        self, upstream: dg.AssetKey, keys: Sequence[str]
    ) -> dict[str, list[str]]:
        """For each key of a range, the partitions that it needs of a time-partitioned asset."""
        assets, own_partitions = self.assets, self.partitions_def
        upstream_partitions = self.job.get_asset(upstream).partitions_def
        if (
            not (assets and assets.keys and own_partitions and upstream_partitions and keys[1:])
            or upstream in assets.keys
        ):
            return {}
        mapping = assets.infer_partition_mapping(min(assets.keys), upstream, upstream_partitions)
        if not isinstance(mapping, dg.TimeWindowPartitionMapping):
            return {}
        map_partitions = mapping.get_upstream_mapped_partitions_result_for_partitions
        results = {
            key: map_partitions(
                own_partitions.subset_with_partition_keys([key]),
                own_partitions,
                upstream_partitions,
            )
            for key in keys
        }
        return {
            key: [*result.partitions_subset.get_partition_keys()] for key, result in results.items()
        }

    def iter_op_inputs(self) -> Iterator[OpOutput]:
        """The other ops' outputs that the step loads."""
        for step_input in self._context.step.step_inputs:
            for handle in step_input.get_step_output_handle_dependencies():
                if step_input.dagster_type_key != "Nothing" and (
                    op_output := self._find_op_output(handle)
                ):
                    yield op_output

    def iter_op_outputs(self) -> Iterator[OpOutput]:
        for output in self._context.step.step_outputs:
            if op_output := self._find_op_output(StepOutputHandle(self.key, output.name)):
                yield op_output

    def add_materialization_data(
        self, asset: dg.AssetKey, metadata: Mapping[str, Any], version: str
    ) -> None:
        """Adds metadata and a data version to the asset's next materialization."""
        self._context.add_asset_metadata(metadata, asset)
        self._context.set_data_version(asset, dg.DataVersion(version))

    def add_asset_metadata(self, asset: dg.AssetKey, metadata: Mapping[str, Any]) -> None:
        self._context.add_asset_metadata(metadata, asset)

    def set_input_version(
        self, key: dg.AssetKey, is_visible: Callable[[dg.EventLogRecord], bool]
    ) -> None:
        data_versions.set_input_version(self._context, key, is_visible)

    def _find_op_output(self, handle: StepOutputHandle) -> OpOutput | None:
        job, plan = self._context.job_def, self._context.execution_plan
        output = plan.get_step_output(handle)
        definition = job.get_node(output.node_handle).output_def_named(output.name)
        entity = job.asset_layer.get_entity_key_for_node_output(output.node_handle, output.name)
        if entity or definition.dagster_type.is_nothing:
            return None
        return OpOutput(handle.step_key, output.name, definition, handle.mapping_key)


def get_annotation(context: dg.InputContext) -> Any:
    """The input's Python type. A context that was built by hand may have none."""
    dagster_type = context._dagster_type
    return (
        Any
        if dagster_type is None or dagster_type.typing_type is None
        else dagster_type.typing_type
    )
