"""Definitions of jobs, assets, ops, partitions and components."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import dagster as dg
from dagster._config import process_config
from dagster._core.definitions.assets.graph.asset_graph import AssetNode
from dagster._core.definitions.decorators.op_decorator import DecoratedOpFunction
from dagster._time import dst_safe_strptime

from orca_dagster._compat.checks import BlockingChecks


def get_resolution_context(
    context: dg.ComponentLoadContext, **scope: object
) -> dg.ResolutionContext:
    """Returns the context that renders a component's templates, with `scope` added."""
    return context.resolution_context.with_scope(**scope)


def iter_time_windows(
    definition: dg.TimeWindowPartitionsDefinition, keys: Collection[str]
) -> Iterator[tuple[str, datetime, datetime]]:
    """Each key's start and end, in one pass over the schedule."""
    zone, key_format = definition.timezone, definition.fmt
    sorted_keys = sorted(keys, key=lambda key: dst_safe_strptime(key, zone, key_format).timestamp())
    windows = definition.time_windows_for_partition_keys(frozenset(keys), validate=False)
    return (
        (key, window.start, window.end) for key, window in zip(sorted_keys, windows, strict=True)
    )


def map_time_keys(
    keys: Sequence[str],
    definition: dg.TimeWindowPartitionsDefinition,
    upstream: dg.TimeWindowPartitionsDefinition,
) -> list[str]:
    """The keys of `upstream` whose time windows overlap those of `keys`."""
    result = dg.TimeWindowPartitionMapping().get_upstream_mapped_partitions_result_for_partitions(
        definition.subset_with_partition_keys(keys), definition, upstream
    )
    return list(result.partitions_subset.get_partition_keys())


def get_invocation(context: Any) -> object:
    """An object that differs between direct calls that share `context`."""
    return context.per_invocation_properties


def get_dimensions(definition: dg.MultiPartitionsDefinition) -> dict[str, dg.PartitionsDefinition]:
    """In the order in which they appear in a key."""
    return {dimension.name: dimension.partitions_def for dimension in definition.partitions_defs}


def get_output_definitions(op: dg.OpDefinition) -> Sequence[dg.OutputDefinition]:
    return op.output_defs


def get_source_function(op: dg.OpDefinition) -> Callable[..., Any]:
    compute = op.compute_fn
    return compute.decorated_fn if isinstance(compute, DecoratedOpFunction) else compute


@dataclass(frozen=True)
class OpOutput:
    """An output that is not an asset."""

    step_key: str
    name: str
    definition: dg.OutputDefinition
    mapping_key: str | None = None

    @property
    def io_manager_key(self) -> str:
        return str(self.definition.io_manager_key)


@dataclass(frozen=True)
class ResourceView:
    """A Pythonic resource of a job, whether or not this process has set it up."""

    resource_class: type
    config: Mapping[str, Any]
    nested: Mapping[str, Any]


class JobView:
    """A run's job, and all the assets that it was selected from."""

    def __init__(self, definition: dg.JobDefinition, configs: Mapping[str, Any]) -> None:
        self._definition, self._configs = definition, configs
        self._resources: dict[str, ResourceView | None] = {}
        graph = self._definition.asset_layer.asset_graph
        self._graph = getattr(graph, "source_asset_graph", graph)

    @classmethod
    def from_sensor_context(cls, context: dg.SensorEvaluationContext) -> JobView:
        """The code location's assets, for naming their tables outside a run."""
        repository: Any = context.repository_def
        return cls(repository.get_implicit_global_asset_job_def(), {})

    @property
    def name(self) -> str | None:
        """None for an implicit job."""
        return None if self._definition.name.startswith("__") else self._definition.name

    @property
    def assets_defs(self) -> Sequence[dg.AssetsDefinition]:
        return [assets for assets in self._graph.assets_defs if assets.is_executable]

    @property
    def selected_assets_defs(self) -> Sequence[dg.AssetsDefinition]:
        return [data.assets_def for data in self._definition.asset_layer.data]

    @cached_property
    def ops(self) -> dict[str, dg.OpDefinition]:
        """The ops that belong to no asset, by their path in the job."""
        job = self._definition
        return {
            str(handle): op
            for handle in job.graph.iterate_node_handles()
            if job.asset_layer.get_assets_def_for_node(handle) is None
            and isinstance(op := job.get_node(handle).definition, dg.OpDefinition)
        }

    @property
    def source_keys(self) -> set[dg.AssetKey]:
        """The assets that Dagster doesn't materialize."""
        return set(self._graph.external_asset_keys)

    @property
    def run_tags(self) -> Mapping[str, str]:
        """The tags that the job gives to each of its runs."""
        return {**self._definition.tags, **(self._definition.run_tags or {})}

    def get_asset(self, key: dg.AssetKey) -> AssetNode:
        node: AssetNode = self._graph.get(key)
        return node

    def get_blocking_checks(self, instance: dg.DagsterInstance) -> BlockingChecks:
        return BlockingChecks(self._graph, instance)

    def resolve_selection(self, selection: dg.AssetSelection) -> set[dg.AssetKey]:
        return set(selection.resolve(self._graph))

    def find_keys_with_same_name(self, key: dg.AssetKey) -> list[dg.AssetKey]:
        """The other materializable assets whose keys end as this one does."""
        return [
            other
            for other in self._graph.materializable_asset_keys
            if other.path[-1] == key.path[-1] and other != key
        ]

    def get_resource(self, key: str) -> ResourceView | None:
        if key not in self._resources:
            self._resources[key] = self._resolve_resource(key)
        return self._resources[key]

    def _resolve_resource(self, key: str) -> ResourceView | None:
        definition: Any = self._definition.resource_defs.get(key)
        if not hasattr(definition, "configurable_resource_cls"):
            return None
        if key in self._configs:
            config = self._configs[key].config
        else:
            # The run doesn't use it, so the configuration comes from its definition.
            field = definition.config_schema.as_field()
            default_config = field.default_value if field.default_provided else {}
            config = process_config(field.config_type, default_config).value
        nested = definition.nested_resources
        return ResourceView(definition.configurable_resource_cls, config or {}, nested)


def get_node_name(assets: dg.AssetsDefinition) -> str:
    """The name of the op or graph, whichever assets are selected."""
    return assets.computation.full_node_def.name if assets.computation else ""


def get_output_keys(assets: dg.AssetsDefinition) -> list[dg.AssetKey]:
    """The assets that it can materialize, selected or not."""
    return sorted(assets.node_keys_by_output_name.values())


def get_target_keys(assets: dg.AssetsDefinition) -> list[dg.AssetKey]:
    """The assets that it can materialize or, if there are none, that it checks."""
    checks = assets.node_check_specs_by_output_name.values()
    return get_output_keys(assets) or sorted({spec.asset_key for spec in checks})


def get_ops(assets: dg.AssetsDefinition) -> list[dg.OpDefinition]:
    return list(assets.node_def.iterate_op_defs())


def get_input_definitions(assets: dg.AssetsDefinition) -> dict[dg.AssetKey, dg.InputDefinition]:
    """The assets that the selected ones and their checks depend on."""
    inputs = assets.node_def.input_dict
    return {key: inputs[name] for name, key in assets.keys_by_input_name.items() if name in inputs}


def stores_value(assets: dg.AssetsDefinition, key: dg.AssetKey) -> bool:
    output = assets.node_def.output_def_named(assets.get_output_name_for_asset_key(key))
    return not output.dagster_type.is_nothing
