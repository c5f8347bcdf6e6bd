"""The datasets that a step may read and write."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg

from orca_dagster._compat import definitions
from orca_dagster._compat.definitions import JobView
from orca_dagster._compat.step_context import StepView
from orca_dagster.asset_options import get_unvalidated_write_mode
from orca_dagster.table_names import find_io_manager, get_asset_table, get_op_output_table

_PARAMETERS = ("reads", "writes", "replaces")


class ResourceMarker:
    """Identifies `OrcaResource` among a job's resources, in the modules that it imports."""


def declare(
    *, reads: Sequence[str] = (), writes: Sequence[str] = (), replaces: Sequence[str] = ()
) -> dict[str, str]:
    """Lets a step read or write datasets other than its inputs, deps and outputs.

    Args:
        reads: The datasets that the step may read.
        writes: The datasets that it may write.
        replaces: The datasets in which `tables.append` replaces the step's partitions.

    Returns:
        Tags for an op's `tags=` or an asset's `op_tags=`.
    """
    return {
        f"orca/{parameter}": json.dumps([names] if isinstance(names, str) else list(names))
        for parameter, names in zip(_PARAMETERS, (reads, writes, replaces), strict=True)
        if names
    }


@dataclass(frozen=True)
class Declarations:
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> Self:
        return cls(*(tuple(json.loads(tags.get(f"orca/{name}", "[]"))) for name in _PARAMETERS))

    @classmethod
    def from_output(cls, dataset: str, metadata: Mapping[str, Any]) -> Self:
        is_overwrite = get_unvalidated_write_mode(metadata).startswith("overwrite")
        return cls(replaces=(dataset,)) if is_overwrite else cls(writes=(dataset,))

    @classmethod
    def from_union(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        merged = ({item for part in parts for item in getattr(part, name)} for name in _PARAMETERS)
        return cls(*(tuple(sorted(datasets)) for datasets in merged))


def collect_step_declarations(step: StepView) -> Declarations:
    job, parts = step.job, [Declarations.from_tags(step.op.tags)]
    if step.assets:
        parts.append(_collect_asset_declarations(job, step.assets))
    parts += (
        Declarations(reads=(get_op_output_table(job, output),))
        for output in step.iter_op_inputs()
        if find_io_manager(job, output.io_manager_key)
    )
    parts += (
        Declarations.from_output(get_op_output_table(job, output), output.definition.metadata)
        for output in step.iter_op_outputs()
        if find_io_manager(job, output.io_manager_key) and not output.definition.is_dynamic
    )
    return Declarations.from_union(parts)


def collect_pipeline_declarations(job: JobView) -> dict[str, Declarations]:
    """Includes every step of the job that uses Orca, whether or not it is in this run."""
    parts: dict[str, list[Declarations]] = defaultdict(list)
    for assets in job.selected_assets_defs if job.name else job.assets_defs:
        if _uses_orca(job, assets):
            parts[get_pipeline_name(job, assets)] += [
                _collect_asset_declarations(job, assets),
                *(Declarations.from_tags(op.tags) for op in definitions.get_ops(assets)),
            ]
    for op in job.ops.values():
        parts[get_pipeline_name(job, None)].append(Declarations.from_tags(op.tags))
    return {pipeline: Declarations.from_union(parts[pipeline]) for pipeline in parts}


def get_pipeline_name(job: JobView, assets: dg.AssetsDefinition | None) -> str:
    keys = definitions.get_target_keys(assets) if assets else []
    return job.name or (job.get_asset(keys[0]).group_name if keys else "default")


def _uses_orca(job: JobView, assets: dg.AssetsDefinition) -> bool:
    resource_keys = (key for op in definitions.get_ops(assets) for key in op.required_resource_keys)
    resources = filter(None, map(job.get_resource, resource_keys))
    return any(
        issubclass(resource.resource_class, ResourceMarker) for resource in resources
    ) or any(
        find_io_manager(job, job.get_asset(key).io_manager_key)
        and definitions.stores_value(assets, key)
        for key in assets.keys
    )


def _collect_asset_declarations(job: JobView, assets: dg.AssetsDefinition) -> Declarations:
    inputs = definitions.get_input_definitions(assets)
    manager_keys = {key: definition.input_manager_key for key, definition in inputs.items()}
    deps = {dep.asset_key for key in assets.keys for dep in assets.get_asset_spec(key).deps}
    reads = tuple(get_asset_table(job, key, manager_keys.get(key)) for key in {*inputs, *deps})
    outputs = (
        Declarations.from_output(get_asset_table(job, key), job.get_asset(key).metadata)
        for key in assets.keys
    )
    return Declarations.from_union([Declarations(reads), *outputs])
