"""The table name of each asset and each op's output."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from orca_core import Ctx
from orca_core.errors import InvalidOption
from orca_dagster._compat import definitions
from orca_dagster._compat.definitions import JobView, OpOutput, ResourceView
from orca_dagster.asset_options import get_option

_DEFAULT_NAMESPACE = "public"
_DEFAULT_OUTPUT = "result"
_OWNER_PROPERTY = "orca.asset"


class TableConflictError(InvalidOption):
    """The default table of an op's output is another output's, or an asset's."""


class IOManagerMarker:
    """Identifies `OrcaIOManager` among a job's resources, in the modules that it imports."""


def build_asset_table_name(
    key: dg.AssetKey, metadata: Mapping[str, Any], namespace: str | None
) -> str:
    prefix = key.path[-2] if len(key.path) > 1 else None
    return _qualify_name(key.path[-1], metadata, namespace or prefix)


def build_output_table_name(output: dg.OutputContext, namespace: str | None) -> str:
    metadata = output.definition_metadata
    if output.has_asset_key:
        return build_asset_table_name(output.asset_key, metadata, namespace)
    return _build_op_table_name(
        output.step_key, output.name, output.mapping_key, metadata, namespace
    )


def build_value_table_name(output: dg.OutputContext, dataset: str) -> str:
    """The table of an output's pickles, which all of its mapping keys share."""
    path = output.step_key.partition("[")[0].split(".")
    names = [*path, *([] if output.name == _DEFAULT_OUTPUT else [output.name]), "pickles"]
    return f"{dataset.rpartition('.')[0]}.{'__'.join(names)}"


def format_key_range(keys: Sequence[str]) -> str:
    return f"{keys[0]}...{keys[-1]}" if len(keys) > 1 else "".join(keys)


def get_asset_table(job: JobView, key: dg.AssetKey, manager_key: str | None = None) -> str:
    asset = job.get_asset(key)
    namespace = _get_namespace(job, manager_key or asset.io_manager_key)
    return build_asset_table_name(key, asset.metadata, namespace)


def get_op_output_table(job: JobView, output: OpOutput) -> str:
    metadata, namespace = output.definition.metadata, _get_namespace(job, output.io_manager_key)
    return _build_op_table_name(
        output.step_key, output.name, output.mapping_key, metadata, namespace
    )


def find_io_manager(job: JobView, key: str) -> ResourceView | None:
    """Returns the resource `key` if it is an `OrcaIOManager`."""
    resource = job.get_resource(key)
    return resource if resource and issubclass(resource.resource_class, IOManagerMarker) else None


def validate_table_metadata(key: dg.AssetKey, metadata: Mapping[str, Any], dataset: str) -> None:
    """Honouring it would silently move the asset away from the table that holds its rows."""
    if (table := _get_string_option(metadata, "table")) not in (None, key.path[-1], dataset):
        raise InvalidOption(
            f'Asset {key.to_user_string()} has the metadata table="{table}", but its key makes it '
            f'the table {dataset}. Remove "table", or rename the asset with name= or key=.'
        )


def validate_no_asset_owns(ctx: Ctx, step_key: str, dataset: str) -> None:
    catalog = ctx.catalog
    if not (catalog and catalog.table_exists(dataset)):
        return
    if asset := catalog.load_table(dataset).properties.get(_OWNER_PROPERTY):
        raise TableConflictError(
            f'Op "{step_key}" would write {dataset}, which stores the asset "{asset}". Give its '
            'output another name, or metadata={"table": ...}.'
        )


def validate_unique_asset_table(job: JobView, key: dg.AssetKey, dataset: str) -> None:
    if not (manager := find_io_manager(job, job.get_asset(key).io_manager_key)):
        return
    for other_key in job.find_keys_with_same_name(key):
        other_manager = find_io_manager(job, job.get_asset(other_key).io_manager_key)
        is_same_lake = other_manager and _is_same_lake(manager, other_manager)
        if is_same_lake and get_asset_table(job, other_key) == dataset:
            raise InvalidOption(
                f"Assets {key.to_user_string()} and {other_key.to_user_string()} would both be the "
                f'table {dataset}. Give one of them metadata={{"schema": ...}}, or omit the '
                "IO manager's namespace= so that each key's prefix is used."
            )


def validate_unique_op_table(job: JobView, step_key: str, dataset: str) -> None:
    """Ops may share a table only if each names it."""
    own_path = re.sub(r"\[.*", "", step_key)
    for path, op in job.ops.items():
        for output in definitions.get_output_definitions(op) if path != own_path else ():
            if output.dagster_type.is_nothing or not find_io_manager(job, output.io_manager_key):
                continue
            if get_op_output_table(job, OpOutput(path, output.name, output)) == dataset:
                raise TableConflictError(
                    f'Ops "{own_path}" and "{path}" would both write the table {dataset}. Give '
                    'their outputs different names, or metadata={"table": ...}.'
                )


def _build_op_table_name(
    step_key: str,
    output_name: str,
    mapping_key: str | None,
    metadata: Mapping[str, Any],
    namespace: str | None,
) -> str:
    """The default output name is the same for all ops, so the op's name is used instead."""
    path, _, step_mapping_key = step_key.removesuffix("]").partition("[")
    *graphs, op_name = path.split(".")
    name = op_name if output_name == _DEFAULT_OUTPUT else output_name
    default_name = "__".join(filter(None, [*graphs, name, step_mapping_key, mapping_key]))
    return _qualify_name(_get_string_option(metadata, "table") or default_name, metadata, namespace)


def _qualify_name(table: str, metadata: Mapping[str, Any], namespace: str | None) -> str:
    return f"{_get_string_option(metadata, 'schema') or namespace or _DEFAULT_NAMESPACE}.{table}"


def _get_namespace(job: JobView, manager_key: str) -> str | None:
    manager = find_io_manager(job, manager_key)
    return manager.config.get("namespace") if manager else None


def _is_same_lake(first_manager: ResourceView, second_manager: ResourceView) -> bool:
    first, second = first_manager.nested.get("orca"), second_manager.nested.get("orca")
    return first is second or getattr(first, "address", 1) == getattr(second, "address", 2)


def _get_string_option(metadata: Mapping[str, Any], name: str) -> str | None:
    """The keys "schema" and "table" are also used for descriptions, which aren't strings."""
    value = get_option(metadata, name)
    return value if isinstance(value, str) else None
