"""`OrcaResource`: the lake, and each step's `Ctx` in it."""

import os
from collections.abc import Generator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast, override

import dagster as dg
from pydantic import Field, PrivateAttr, field_validator

from orca_core import Ctx
from orca_core.errors import InvalidOption
from orca_dagster._compat.events import record_step_starts
from orca_dagster._compat.instance import (
    InstanceLocationRegistry,
    get_code_location,
    get_shared_store,
)
from orca_dagster._compat.resources import LaunchpadConfigMixin
from orca_dagster._compat.step_context import StepContext, get_op_context, is_direct_call
from orca_dagster.declarations import ResourceMarker
from orca_dagster.errors import translate_errors

if TYPE_CHECKING:
    from orca_core import Lake
    from orca_dagster.hooks import MetadataHooks

_SECRET: dict[str, Any] = {"dagster__is_secret": True}
"""A secret field has a default factory, since the launchpad would show a default as "********"."""


class OrcaResource(LaunchpadConfigMixin, dg.ConfigurableResource["OrcaResource"], ResourceMarker):
    """Iceberg tables whose reads are pinned, and whose writes commit exactly once across reruns."""

    home: str | None = Field(
        default=None,
        description="The directory of the catalog and the state database, unless they are set. "
        "By default $ORCA_HOME, or else ./.orca.",
    )
    catalog_name: str | None = Field(
        default=None, description="A PyIceberg catalog, such as one in .pyiceberg.yaml."
    )
    catalog_properties: dict[str, str] | None = Field(
        default_factory=lambda: None,
        description="The catalog's properties, over those in its file.",
        repr=False,
        json_schema_extra=_SECRET,
    )
    state_url: str | None = Field(
        default_factory=lambda: None,
        description="The state database's SQLAlchemy URL.",
        repr=False,
        json_schema_extra=_SECRET,
    )
    stale_after: float = Field(
        default=30, description="Seconds without a heartbeat after which an attempt counts as dead."
    )
    dask_scheduler: str | None = Field(
        default=None, description="The address of the Dask scheduler behind ctx.runtime."
    )
    environment: str | None = Field(
        default=None,
        description="The development environment that receives every write. By default "
        "$ORCA_ENVIRONMENT, or else the name of a Dagster+ branch deployment.",
    )
    pre_commit_checks: bool = Field(
        default=True,
        description="Whether an asset's blocking checks run before its rows are committed.",
    )

    _exit_stack: ExitStack = PrivateAttr(default_factory=ExitStack)
    _init_context: dg.InitResourceContext | None = PrivateAttr(default=None)
    _step_starts: Mapping[str, float] = PrivateAttr(default_factory=dict)

    @field_validator("home", mode="before")
    @classmethod
    def _convert_path(cls, home: object) -> object:
        return os.fspath(home) if isinstance(home, os.PathLike) else home

    def ctx(self, context: StepContext) -> Ctx:
        """Returns the `Ctx` of the step's current attempt, for `orca_core.tables`.

        Args:
            context: The execution context of the asset, check or op.

        Raises:
            Fenced: The run has stopped, or Dagster has started a newer attempt.
            InvalidOption: One of Orca's run tags is misspelt or has an invalid value.
        """
        # Imported late, as Dagster loads this package in many processes that never run a step.
        from orca_dagster import direct_calls, lifecycle

        op_context = get_op_context(context)
        with translate_errors():
            if is_direct_call(context):
                return direct_calls.get_direct_ctx(op_context, self)
            return lifecycle.get_attempt(op_context, self).ctx

    def get_checkpoint(
        self, context: StepContext, asset_key: dg.AssetKey | str | list[str] | None = None
    ) -> Any:
        """Returns the current checkpoint of the step's output, for its partition.

        Args:
            context: The execution context of the asset or op.
            asset_key: The asset, if the step has several.

        Returns:
            The last committed `orca/checkpoint`. None at first, and in a full refresh.

        Raises:
            InvalidOption: `asset_key` doesn't select one of the step's outputs, or the partitions
                of the run have different checkpoints.
        """
        from orca_core import tables

        ctx = self.ctx(context)
        key = None if asset_key is None else dg.AssetKey.from_coercible(asset_key)
        with translate_errors():
            dataset = cast("MetadataHooks", ctx.session.hooks).choose_output_table(key)
        return tables.get_checkpoint(ctx, dataset)

    def get_step_start(self, step_key: str) -> float | None:
        """Returns when this process last started a step, if Dagster has set up the resource."""
        return self._step_starts.get(step_key)

    def get_runtime(self) -> Executor | None:
        """Returns the executor of `dask_scheduler`, if that is set."""
        return self._runtime if self._resolve_value(self.dask_scheduler) else None

    @cached_property
    def lake(self) -> Lake:
        """The lake itself, for lineage and maintenance."""
        with translate_errors():
            return self._open_lake()

    def _open_lake(self) -> Lake:
        from orca_core import Lake
        from orca_core.iceberg import catalogs

        catalog, catalog_name = None, self._resolve_value(self.catalog_name)
        raw_properties = (self.catalog_properties or {}).items()
        properties = {
            name: resolved_value
            for name, value in raw_properties
            if (resolved_value := self._resolve_value(value))
        }
        if catalog_name or properties:
            catalog = catalogs.named(catalog_name, properties)
            self._exit_stack.callback(catalog.close)
        state = self._resolve_value(self.state_url) or None
        home = self._resolve_home(is_required=catalog is None or state is None)
        lake = Lake(
            home,
            catalog=catalog,
            state=state,
            stale_after=self.stale_after,
            environment=self._resolve_environment(),
        )
        self._check_single_host(self._exit_stack.enter_context(lake))
        return lake

    @property
    def address(self) -> object:
        """Equal for two resources that are the same lake."""
        properties = sorted((self.catalog_properties or {}).items())
        return self.home, self.catalog_name, tuple(properties), self.state_url, self.environment

    @contextmanager
    @override
    def yield_for_execution(self, context: dg.InitResourceContext) -> Generator[Self]:
        with self.apply_run_config(context).open_for_run(context) as resource:
            yield resource

    @contextmanager
    def open_for_run(self, context: dg.InitResourceContext) -> Generator[Self]:
        """Follows the run's step starts, and closes the lake on exit."""
        self._init_context = context
        with self._exit_stack:
            if context.instance and context.run:
                recording = record_step_starts(context.instance, context.run.run_id)
                self._step_starts = self._exit_stack.enter_context(recording)
            yield self

    def _check_single_host(self, lake: Lake) -> None:
        """Dagster's database is the only store that all hosts of an embedded lake share."""
        context = self._init_context
        if not (context and context.instance and context.run):
            return
        if store := get_shared_store(context.instance):
            prefix = f"orca/{get_code_location(context.run)}/{self.home or ''}/"
            prefix += f"{lake.environment}/" if lake.environment else ""
            lake.check_single_host(InstanceLocationRegistry(store, prefix))

    @cached_property
    def _runtime(self) -> Executor:
        try:
            from distributed import Client
        except ImportError as error:
            raise InvalidOption(f"{error}. Install orca-lake[dask].") from error
        client: Any = Client(self._resolve_value(self.dask_scheduler), set_as_default=False)  # type: ignore[no-untyped-call]
        # A task that is sent twice must write files twice, not share the first one's result.
        executor: Executor = self._exit_stack.enter_context(client).get_executor(pure=False)
        return executor

    def _resolve_environment(self) -> str:
        """An empty value counts as unset, so that it can't send a branch's writes to production."""
        name = self._resolve_value(self.environment) or os.environ.get("ORCA_ENVIRONMENT", "")
        if name or os.environ.get("DAGSTER_CLOUD_IS_BRANCH_DEPLOYMENT") != "1":
            return name
        if not (name := os.environ.get("DAGSTER_CLOUD_DEPLOYMENT_NAME", "")):
            raise InvalidOption(
                "This is a Dagster+ branch deployment, and DAGSTER_CLOUD_DEPLOYMENT_NAME isn't "
                "set. Set environment= on OrcaResource, or ORCA_ENVIRONMENT."
            )
        return name

    def _resolve_home(self, is_required: bool) -> str | Path | None:
        return self._resolve_value(self.home)

    def _resolve_value(self, value: str | None) -> str | None:
        """Dagster resolves an `EnvVar` for a run, and not for a resource that is used directly."""
        if not isinstance(value, dg.EnvVar):
            return value
        if (resolved_value := value.get_value()) is None:
            raise InvalidOption(f"The environment variable {value.env_var_name} isn't set. Set it.")
        return resolved_value
