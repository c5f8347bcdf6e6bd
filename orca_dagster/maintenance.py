"""A job and a schedule that maintain the lake's tables."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Unpack

import dagster as dg
from pydantic import Field

from orca_core.maintenance.options import (
    FileStats,
    MaintenanceArguments,
    MaintenanceOptions,
    MaintenanceReport,
)

if TYPE_CHECKING:
    from orca_core import Lake

_ACTIVE_STATUSES = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]
_RESUMABLE_STATUSES = [dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]
_TOTALS = ("snapshots_expired", "files_freed", "bytes_freed")
_DRY_RUN_TOTALS = ("snapshots_to_expire", "files_to_free", "bytes_to_free")
_DRY_RUN_HEADINGS = {
    "Snapshots expired": "Snapshots to expire",
    "Kept": "To keep",
    "Compacted": "To compact",
    "Expired files": "Files to expire",
    "Orphans": "Orphans to delete",
}


def upkeep_job(
    datasets: Sequence[str] = (),
    *,
    name: str = "orca_upkeep",
    resource_key: str = "orca",
    **options: Unpack[MaintenanceArguments],
) -> dg.JobDefinition:
    """Runs `lake.maintain` with `options` on `datasets`.

    Args:
        datasets: The tables to maintain. By default, all that Orca has written.
        name: The job's name.
        resource_key: The key of the `OrcaResource`.
        **options: The keyword arguments of `Lake.maintain`.

    Raises:
        InvalidOption: An option is unknown or has an invalid value.
    """
    maintenance_options = MaintenanceOptions.from_arguments(options)
    names = [datasets] if isinstance(datasets, str) else list(datasets)

    class UpkeepConfig(dg.Config):
        datasets: list[str] = Field(names, description="With none, every table that Orca writes.")
        dry_run: bool = Field(
            maintenance_options.dry_run, description="Report, and change nothing."
        )

    @dg.op(name=f"{name}_tables", required_resource_keys={resource_key})
    def maintain(context: dg.OpExecutionContext, config: UpkeepConfig) -> None:
        unfinished = [
            *maintenance_options.unfinished,
            *_list_unfinished_run_ids(context.instance, maintenance_options.hold_failed),
        ]
        orca = getattr(context.resources, resource_key)
        tasks = maintenance_options.tasks or orca.get_runtime()
        run_options = replace(
            maintenance_options, dry_run=config.dry_run, unfinished=unfinished, tasks=tasks
        )
        _maintain_tables(context, orca.lake, config.datasets, run_options)

    @dg.job(name=name, description="Compacts files, expires snapshots and frees storage.")
    def job() -> None:
        maintain()

    return job


def upkeep_schedule(
    job: dg.JobDefinition | None = None,
    cron_schedule: str = "0 3 * * *",
    *,
    execution_timezone: str | None = None,
    default_status: dg.DefaultScheduleStatus = dg.DefaultScheduleStatus.STOPPED,
) -> dg.ScheduleDefinition:
    """Runs `job`, by default `upkeep_job()`, each night."""
    return dg.ScheduleDefinition(
        job=job or upkeep_job(),
        cron_schedule=cron_schedule,
        execution_timezone=execution_timezone,
        default_status=default_status,
    )


def _list_unfinished_run_ids(instance: dg.DagsterInstance, hold_failed: timedelta) -> list[str]:
    """A run looks finished to Orca between steps, or if it failed in one that Orca didn't see."""
    now = datetime.now(UTC)
    since = now - min(hold_failed, timedelta(seconds=now.timestamp()))
    filters = (
        dg.RunsFilter(statuses=_ACTIVE_STATUSES),
        dg.RunsFilter(statuses=_RESUMABLE_STATUSES, updated_after=since),
    )
    return [
        run.dagster_run.run_id
        for runs_filter in filters
        for run in instance.get_run_records(runs_filter)
    ]


def _maintain_tables(
    context: dg.OpExecutionContext,
    lake: Lake,
    datasets: Sequence[str],
    maintenance_options: MaintenanceOptions,
) -> None:
    reports, errors = [], []
    for report in lake.maintain_tables(datasets, maintenance_options):
        if report.error:
            errors.append(f"{report.dataset}: {report.error}")
            context.log.error(errors[-1])
        else:
            reports.append(report)
            fields = (f"{heading}: {cell}." for heading, cell in _format_cells(report).items())
            prefix = ["Dry run, so nothing was changed."] if report.dry_run else []
            context.log.info(" ".join([*prefix, *fields, *report.notes]))
    freed = sum((report.freed for report in reports), FileStats())
    totals = sum(report.snapshots_expired for report in reports), freed.count, freed.bytes
    names = _DRY_RUN_TOTALS if maintenance_options.dry_run else _TOTALS
    metadata: dict[str, Any] = {
        "dry_run": maintenance_options.dry_run,
        **dict(zip(names, totals, strict=True)),
    }
    if reports:
        records = [dg.TableRecord({**_format_cells(report)}) for report in reports]
        metadata["tables"] = dg.MetadataValue.table(records)
    if errors:
        raise dg.Failure("\n".join(errors), metadata)
    context.add_output_metadata(metadata)


def _format_cells(report: MaintenanceReport) -> dict[str, str]:
    headings = _DRY_RUN_HEADINGS if report.dry_run else {}
    return {headings.get(name, name): cell for name, cell in report.format_cells().items()}
