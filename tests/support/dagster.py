"""Runs assets and jobs in Dagster, on the test's lake."""

import dagster as dg

from orca_dagster import OrcaIOManager, OrcaResource

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def create_resources(namespace="lake", **options):
    orca = OrcaResource(**options)
    return {"orca": orca, "io_manager": OrcaIOManager(orca=orca, namespace=namespace)}


def materialize_assets(*assets, only=None, key=None, keys=None, using=None, **options):
    """Materializes `only`, or else all, for one `key` or for a range of `keys`."""
    if keys:
        ends = ["dagster/asset_partition_range_start", "dagster/asset_partition_range_end"]
        options["tags"] = dict(zip(ends, keys, strict=True)) | options.get("tags", {})
    return dg.materialize(
        assets,
        selection=only,
        partition_key=key,
        resources=using or create_resources(),
        run_config=QUIET,
        **options,
    )


def run_job(job, using=None, **options):
    config = QUIET | options.pop("run_config", {})
    return job.execute_in_process(
        resources=using or create_resources(), run_config=config, **options
    )


def get_failure_message(result):
    """The message of a run's one failure, which no retry came before."""
    assert not any(event.is_step_up_for_retry for event in result.all_events)
    (failure,) = result.get_step_failure_events()
    return failure.event_specific_data.error.to_string()


def get_rejection_message(*assets, **options):
    return get_failure_message(materialize_assets(*assets, raise_on_error=False, **options))


def get_materialization_metadata(result, asset):
    """The plain values of the metadata of an asset's last materialization."""
    return {
        name: entry.value for name, entry in get_materialization(result, asset).metadata.items()
    }


def get_materialization(result, asset):
    events = [event.materialization for event in result.get_asset_materialization_events()]
    return [event for event in events if event.asset_key == dg.AssetKey.from_coercible(asset)][-1]
