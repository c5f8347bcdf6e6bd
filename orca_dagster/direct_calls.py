"""The `Ctx` of an asset or op whose function a unit test calls outside a run."""

from collections.abc import Mapping
from typing import Any, override
from weakref import WeakKeyDictionary

import dagster as dg

from orca_core import Ctx
from orca_core.errors import InvalidPartition
from orca_dagster import table_names
from orca_dagster._compat.definitions import get_invocation
from orca_dagster.asset_options import get_option
from orca_dagster.declarations import Declarations
from orca_dagster.hooks import MetadataHooks
from orca_dagster.lifecycle import LakeProvider
from orca_dagster.partitions import PartitionKeys
from orca_dagster.run_options import RunOptions

_contexts: WeakKeyDictionary[dg.OpExecutionContext, tuple[object, dict[object, Ctx]]] = (
    WeakKeyDictionary()
)


def get_direct_ctx(context: dg.OpExecutionContext, provider: LakeProvider) -> Ctx:
    """Returns one `Ctx` for each call of the function. It records nothing."""
    invocation = get_invocation(context)
    if context not in _contexts or _contexts[context][0] is not invocation:
        _contexts[context] = invocation, {}
    contexts_by_lake = _contexts[context][1]
    if provider.address not in contexts_by_lake:
        contexts_by_lake[provider.address] = _DirectCtx(context, provider)
    return contexts_by_lake[provider.address]


class _DirectHooks(MetadataHooks):
    """No IO manager gives a namespace here, so an asset's table is recognised by its name."""

    requires_declarations = False

    def __init__(self, context: dg.OpExecutionContext, provider: LakeProvider) -> None:
        assets = context.assets_def if context.has_assets_def else None
        definition = assets.partitions_def if assets else None
        self.keys = [context.partition_key] if context.has_partition_key else []
        if definition and context.has_partition_key_range:
            self.keys = list(context.partition_keys)
        if assets and not definition:
            self.keys = []
        super().__init__(
            context.op_def.name,
            context.op_def.tags,
            definition,
            PartitionKeys(definition, self.keys, context.instance)
            if definition and self.keys
            else None,
            RunOptions.from_tags(context.run_tags),
            provider.get_runtime,
        )
        self._specs = list(assets.specs) if assets else []
        self._lake = provider.lake

    @override
    def find_output(self, dataset: str) -> tuple[dg.AssetKey | None, Mapping[str, Any]] | None:
        if dataset in self.declared.writes + self.declared.replaces:
            return None
        namespace = dataset.rpartition(".")[0]
        for spec in self._specs:
            if table_names.build_asset_table_name(spec.key, spec.metadata, namespace) == dataset:
                return spec.key, spec.metadata
        return None

    @override
    def list_output_tables(self) -> Mapping[str, dg.AssetKey | None]:
        """An existing table of the asset's name is taken as its own."""
        catalog, keys_by_dataset = self._lake.catalog, {}
        for spec in self._specs:
            namespaces = [] if get_option(spec.metadata, "schema") else catalog.list_namespaces()
            names = [
                table_names.build_asset_table_name(spec.key, spec.metadata, ".".join(namespace))
                for namespace in namespaces
            ]
            default = table_names.build_asset_table_name(spec.key, spec.metadata, None)
            for dataset in list(filter(catalog.table_exists, names)) or [default]:
                keys_by_dataset[dataset] = spec.key
        return keys_by_dataset

    @override
    def get_write_options(self, dataset: str) -> Mapping[str, Any]:
        if self.is_partitioned and not self.keys and self.find_output(dataset):
            raise InvalidPartition(
                f'Asset "{self.step_name}" is partitioned, and its context isn\'t. Pass '
                "partition_key= to build_asset_context."
            )
        return super().get_write_options(dataset)


class _DirectCtx(Ctx):
    def __init__(self, context: dg.OpExecutionContext, provider: LakeProvider) -> None:
        self._hooks = hooks = _DirectHooks(context, provider)
        super().__init__(
            "dagster",
            0,
            hooks.step_name,
            hooks.keys[0] if len(hooks.keys) == 1 else "",
            declared_writes=hooks.declared.writes,
            declared_replaces=hooks.declared.replaces,
            catalog=provider.lake.catalog,
            hooks=hooks,
            full_refresh=hooks.run_options.full_refresh,
        )

    @property
    @override
    def keys(self) -> list[str]:
        return self._hooks.keys

    @override
    def check_declared(self, dataset: str, write: bool) -> None:
        if dataset not in self.declared_writes and (output := self._hooks.find_output(dataset)):
            self.declare_dataset(dataset, write=True)
            self.declared_replaces += Declarations.from_output(dataset, output[1]).replaces
