"""Orca for Dagster: a resource and an IO manager for Iceberg tables that are safe to rerun."""

from orca_dagster.checkpoints import encode_checkpoint
from orca_dagster.component import OrcaComponent
from orca_dagster.declarations import declare
from orca_dagster.io_manager import OrcaIOManager
from orca_dagster.maintenance import upkeep_job, upkeep_schedule
from orca_dagster.resource import OrcaResource
from orca_dagster.sensors import source_sensor, stale_sensor

__all__ = [
    "OrcaComponent",
    "OrcaIOManager",
    "OrcaResource",
    "declare",
    "encode_checkpoint",
    "source_sensor",
    "stale_sensor",
    "upkeep_job",
    "upkeep_schedule",
]
