"""The configuration of a Pythonic resource, as the launchpad shows and submits it."""

from typing import Any, Self, cast

import dagster as dg
from dagster._config import process_config
from dagster._core.definitions.definition_config_schema import DefinitionConfigSchema


class LaunchpadConfigMixin:
    """Precedes `ConfigurableResource` among a resource's base classes."""

    @property
    def _config_schema(self) -> DefinitionConfigSchema:
        """Omits secret fields from the defaults, so that a run takes them from this object.

        Dagster stores the defaults in each job's snapshot, and the launchpad submits a secret one
        as "********".
        """
        field = cast(Any, super())._config_schema.as_field()
        fields = field.config_type.fields
        defaults = {
            name: value for name, value in field.default_value.items() if not fields[name].is_secret
        }
        return DefinitionConfigSchema(
            dg.Field(field.config_type, defaults, False, field.description)
        )

    def apply_run_config(self, context: dg.InitResourceContext) -> Self:
        """Dagster configures a top-level resource, but not its copy inside another resource."""
        resource: Any = self
        configs = context.run.run_config.get("resources", {}) if context.run else {}
        definitions = [
            nested.get_resource_definition()
            for nested in getattr(context.resource_def, "nested_resources", {}).values()
            if isinstance(nested, type(self)) and isinstance(nested, dg.ConfigurableResource)
        ]
        for key, definition in context.all_resource_defs.items():
            config = (cast(Any, configs).get(key) or {}).get("config")
            if config and definitions == [definition]:
                values: Any = process_config(definitions[0].config_schema.config_type, config).value
                return cast(Self, resource._with_updated_values(values))
        return self
