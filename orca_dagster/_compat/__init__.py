"""All that Orca uses of Dagster that Dagster doesn't mark as public."""
