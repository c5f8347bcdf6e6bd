"""Reads what a run stored in Dagster's event log, which is what the UI and the daemons see."""

import dagster as dg


def get_materializations(instance, run_id):
    entries = instance.all_logs(run_id, dg.DagsterEventType.ASSET_MATERIALIZATION)
    return [entry.asset_materialization for entry in entries]


def get_materialized_names(instance, run_id):
    return [event.asset_key.to_user_string() for event in get_materializations(instance, run_id)]


def get_evaluations(instance, run_id):
    entries = instance.all_logs(run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
    return [entry.dagster_event.event_specific_data for entry in entries]


def get_check_results(instance, run_id):
    return [(event.check_name, event.passed) for event in get_evaluations(instance, run_id)]


def get_latest_record(instance, name):
    return instance.fetch_materializations(dg.AssetKey(name), 1).records[0]


def get_latest_metadata(instance, name):
    metadata = get_latest_record(instance, name).asset_materialization.metadata
    return {key: entry.value for key, entry in metadata.items()}


def get_error_text(instance, run_id):
    entries = instance.all_logs(run_id, dg.DagsterEventType.STEP_FAILURE)
    return "".join(entry.dagster_event.event_specific_data.error.to_string() for entry in entries)
