"""The `orca` command. Commands import their dependencies when they run, so that help is fast."""

from importlib import import_module
from typing import Any, override

import click

from orca_core.errors import OrcaError

_COMMAND_MODULES = {
    **dict.fromkeys(["lineage", "datasets", "flows", "commits", "stale"], "lineage"),
    **dict.fromkeys(["runs", "logs", "openlineage"], "runs"),
    **dict.fromkeys(["maintain", "undo", "rebuild", "settle"], "maintenance"),
    **dict.fromkeys(["show", "describe", "diff"], "inspection"),
    **dict.fromkeys(["rename", "drop", "checkpoint"], "administration"),
    "environments": "environments",
}


class _LazyGroup(click.Group):
    """Imports a command's module on demand, and prints an `OrcaError` without a traceback."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMAND_MODULES)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # Click suggests a name from the registered commands, so an unknown name loads them all.
        for name in [cmd_name] if cmd_name in _COMMAND_MODULES else _COMMAND_MODULES:
            module = import_module(f"{__name__}.{_COMMAND_MODULES[name]}")
            for command in vars(module).values():
                if isinstance(command, click.Command):
                    self.add_command(command)
        return super().get_command(ctx, cmd_name)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OrcaError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="orca-lake", prog_name="orca")
def main() -> None:
    """Inspect, trace and maintain the Iceberg tables of an Orca lake."""
