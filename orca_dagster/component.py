"""`OrcaComponent`: the resource, the IO manager, upkeep and sensors, from a `defs.yaml`."""

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, override

import dagster as dg
from pydantic import Field

from orca_core.errors import InvalidOption
from orca_core.maintenance.options import MaintenanceArguments
from orca_dagster._compat.definitions import get_resolution_context
from orca_dagster.io_manager import OrcaIOManager
from orca_dagster.maintenance import upkeep_job, upkeep_schedule
from orca_dagster.resource import OrcaResource
from orca_dagster.sensors import source_sensor, stale_sensor

# Dagster stores a resource's configuration with each run, so these stay templates until used.
_UNRESOLVED = dg.Resolver.passthrough()


def _copy_field(resource: Any, name: str) -> Any:
    field = resource.model_fields[name]
    return Field(field.get_default(call_default_factory=True), description=field.description)


class Upkeep(dg.Model, dg.Resolvable):
    """A schedule that compacts files, expires snapshots and frees storage."""

    cron_schedule: str = "0 3 * * *"
    execution_timezone: str | None = None
    running: bool = Field(False, description="Whether the schedule starts running.")
    datasets: list[str] = Field([], description="With none, every table that Orca writes.")
    keep_days: float | None = Field(None, description="How far back time travel and undo reach.")
    hold_failed_days: float | None = Field(None, description="How long a failed run can resume.")
    orphan_age_days: float | None = Field(None, description="When an unused file is deleted.")
    hold_unread_days: float | None = Field(
        None, description="How long snapshots wait for an incremental reader."
    )
    keep_history_days: float | None = Field(None, description="How long runs stay recorded.")
    compact: bool = True

    def build_schedule(self, resource_key: str) -> dg.ScheduleDefinition:
        options = MaintenanceArguments(compact=self.compact)
        for name in ("keep", "hold_failed", "orphan_age", "hold_unread", "keep_history"):
            if (days := getattr(self, f"{name}_days")) is not None:
                options[name] = timedelta(days=days)
        job = upkeep_job(
            self.datasets, name=f"{resource_key}_upkeep", resource_key=resource_key, **options
        )
        return upkeep_schedule(
            job,
            self.cron_schedule,
            execution_timezone=self.execution_timezone,
            default_status=dg.DefaultScheduleStatus["RUNNING" if self.running else "STOPPED"],
        )


class Sensor(dg.Model, dg.Resolvable):
    """One of Orca's sensors."""

    assets: str | None = Field(None, description="An asset selection, such as group:flights.")
    minimum_interval_seconds: int = 60
    running: bool = Field(False, description="Whether the sensor starts running.")

    def build_sensor(
        self, factory: Callable[..., dg.SensorDefinition], resource_key: str, suffix: str
    ) -> dg.SensorDefinition:
        return factory(
            self.assets,
            name=f"{resource_key}_{suffix}",
            resource_key=resource_key,
            minimum_interval_seconds=self.minimum_interval_seconds,
            default_status=dg.DefaultSensorStatus["RUNNING" if self.running else "STOPPED"],
        )


class OrcaComponent(dg.Component, dg.Model, dg.Resolvable):
    """Stores assets in Apache Iceberg tables, exactly once however a step is rerun.

    With no attributes, the lake is a directory: $ORCA_HOME, or else .orca in the project.
    """

    home: Annotated[str | None, _UNRESOLVED] = _copy_field(OrcaResource, "home")
    catalog_name: Annotated[str | None, _UNRESOLVED] = _copy_field(OrcaResource, "catalog_name")
    catalog_properties: Annotated[dict[str, str | bool | int | float] | None, _UNRESOLVED] = (
        _copy_field(OrcaResource, "catalog_properties")
    )
    state_url: Annotated[str | None, _UNRESOLVED] = _copy_field(OrcaResource, "state_url")
    dask_scheduler: Annotated[str | None, _UNRESOLVED] = _copy_field(OrcaResource, "dask_scheduler")
    environment: Annotated[str | None, _UNRESOLVED] = _copy_field(OrcaResource, "environment")
    stale_after: float = _copy_field(OrcaResource, "stale_after")
    pre_commit_checks: bool = _copy_field(OrcaResource, "pre_commit_checks")
    namespace: str | None = _copy_field(OrcaIOManager, "namespace")
    default_frame_type: str = _copy_field(OrcaIOManager, "default_frame_type")
    resource_key: str = "orca"
    io_manager_key: str = Field("io_manager", description="The default is used by every asset.")
    upkeep: Upkeep | None = None
    stale_sensor: Sensor | None = Field(None, description="Refreshes stale partitions.")
    source_sensor: Sensor | None = Field(None, description="Observes other engines' commits.")

    @override
    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        if self.resource_key == self.io_manager_key:
            raise InvalidOption("resource_key and io_manager_key are the same. Change one.")
        properties = {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in (self.catalog_properties or {}).items()
        }
        orca = _create_resource_class(context)(
            home=self.home,
            catalog_name=self.catalog_name,
            catalog_properties=properties or None,
            state_url=self.state_url,
            dask_scheduler=self.dask_scheduler,
            environment=self.environment,
            stale_after=self.stale_after,
            pre_commit_checks=self.pre_commit_checks,
        )
        io_manager = OrcaIOManager(
            orca=orca, namespace=self.namespace, default_frame_type=self.default_frame_type
        )
        sensors = (
            (self.stale_sensor, stale_sensor, "stale"),
            (self.source_sensor, source_sensor, "sources"),
        )
        return dg.Definitions(
            resources={self.resource_key: orca, self.io_manager_key: io_manager},
            schedules=[self.upkeep.build_schedule(self.resource_key)] if self.upkeep else [],
            sensors=[
                settings.build_sensor(factory, self.resource_key, suffix)
                for settings, factory, suffix in sensors
                if settings
            ],
        )


def _create_resource_class(context: dg.ComponentLoadContext) -> type[OrcaResource]:
    templates = get_resolution_context(context, env=_Environment())

    class OrcaComponentResource(OrcaResource):
        __doc__ = OrcaResource.__doc__

        @override
        def _resolve_home(self, is_required: bool) -> Path | None:
            # `dg` runs from any directory of a project, and each would get a lake of its own.
            default = is_required and not os.environ.get("ORCA_HOME") and ".orca"
            home = self._resolve_value(self.home) or default
            return context.project_root / Path(home).expanduser() if home else None

        @override
        def _resolve_value(self, value: str | None) -> str | None:
            # Without a prefix, Dagster would parse a password such as 1e5 as a number.
            return value and templates.resolve_value(f"={value}", as_type=str)[1:]

    return OrcaComponentResource


class _Environment:
    """Dagster's `env`, except that `env.NAME` rejects an unset variable as `env("NAME")` does."""

    def __call__(self, name: str, default: object = ...) -> object:
        if (value := os.environ.get(name, default)) is ...:
            raise InvalidOption(
                f"The environment variable {name} isn't set. Set it, or give it a default with "
                f"env('{name}', '')."
            )
        return value

    def __getattr__(self, name: str) -> object:
        if name.startswith(("jinja", "_")):
            raise AttributeError(name)
        return self(name)
