"""`OrcaIOManager`: assets and ops' outputs as Iceberg tables."""

from typing import override

import dagster as dg
from pydantic import Field, field_validator

from orca_dagster.asset_options import parse_choice
from orca_dagster.errors import translate_errors
from orca_dagster.resource import OrcaResource
from orca_dagster.table_names import IOManagerMarker

_FRAME_TYPES = ("arrow", "pandas", "polars", "polars_lazy", "duckdb", "daft", "spark")


class OrcaIOManager(dg.ConfigurableIOManager, IOManagerMarker):
    """Stores Arrow, pandas and Polars frames in Iceberg tables, exactly once for each step."""

    orca: OrcaResource
    namespace: str | None = Field(
        default=None,
        description='The namespace of tables that have no "schema" in their metadata. By default '
        "the last prefix of the asset's key, or else public.",
    )

    default_frame_type: str = Field(
        default="arrow",
        description="The type of an input with no annotation: arrow, pandas, polars, "
        "polars_lazy, duckdb, daft or spark.",
    )

    @field_validator("default_frame_type")
    @classmethod
    def _validate_frame_type(cls, name: str) -> str:
        if isinstance(name, dg.EnvVar):
            return name
        metadata = {"default_frame_type": name}
        return str(parse_choice("OrcaIOManager", metadata, "default_frame_type", _FRAME_TYPES))

    @override
    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        # Imported late, as Dagster loads this package in many processes that never run a step.
        from orca_dagster import outputs

        with translate_errors():
            outputs.store_output(context, obj, self.orca, self.namespace)

    @override
    def load_input(self, context: dg.InputContext) -> object:
        from orca_dagster import inputs

        with translate_errors():
            return inputs.load_input(context, self.orca, self.namespace, self.default_frame_type)
