"""What `dagster dev` loads."""

import os

import dagster as dg

from example_repo import assets, incremental
from example_repo.audit import audit
from orca_dagster import OrcaIOManager, OrcaResource, source_sensor, stale_sensor, upkeep_schedule

# With neither variable set, the lake is a directory: $ORCA_HOME, or else ./.orca.
orca = OrcaResource(
    catalog_name=os.environ.get("ORCA_CATALOG"),
    state_url=dg.EnvVar("ORCA_STATE") if "ORCA_STATE" in os.environ else None,
)

defs = dg.Definitions(
    assets=[
        *dg.load_assets_from_modules([assets], group_name="flights"),
        *dg.load_assets_from_modules([incremental], group_name="change_feed"),
    ],
    asset_checks=[assets.no_flight_twice],
    jobs=[audit, incremental.apply_changes],
    schedules=[upkeep_schedule()],
    sensors=[stale_sensor(), source_sensor([assets.airlines])],
    resources={"orca": orca, "io_manager": OrcaIOManager(orca=orca, namespace="lake")},
)
