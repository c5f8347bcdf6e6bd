"""The example, with a schedule that ticks each minute, and without a process for each step."""

import dagster as dg

from example_repo import definitions
from orca_dagster import upkeep_job, upkeep_schedule

schedule = upkeep_schedule(upkeep_job(name="frequent_upkeep"), "* * * * *")
defs = dg.Definitions.merge(
    definitions.defs, dg.Definitions(schedules=[schedule], executor=dg.in_process_executor)
)
