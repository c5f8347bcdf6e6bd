"""The commands about runs."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from orca_core.cli.shared import format_option, limit_option, with_lake
from orca_core.errors import InvalidOption
from orca_core.logs import attempt_log
from orca_core.validation import suggest_name

if TYPE_CHECKING:
    from orca_core.lake import Lake


@click.command()
@click.argument("run", required=False)
@click.option("--pipeline", default="", help="List only this pipeline's runs.")
@limit_option
@format_option()
@with_lake()
def runs(lake: Lake, run: str | None, pipeline: str, limit: int, form: str) -> None:
    """List the newest runs, or one run's attempts.

    RUN is Orca's number or Dagster's run id.
    """
    from orca_core.cli.output import format_key_range, format_local_time, print_records
    from orca_core.lineage import queries

    if run is not None:
        print_records(
            queries.attempts(lake.state, run),
            form,
            {
                "Step": lambda record: record.step,
                "Partition": lambda record: format_key_range(record.keys),
                "Attempt": lambda record: record.attempt,
                "Outcome": lambda record: record.outcome,
                "Started": lambda record: format_local_time(record.started),
                "Wrote": lambda record: ", ".join(sorted({ref.dataset for ref in record.outputs})),
                "Error": lambda record: record.error.partition("\n")[0],
            },
            "No step has started in it.",
        )
        return
    known = (flow.pipeline for flow in queries.flows(lake.state))
    print_records(
        queries.runs(lake.state, limit + 1, pipeline),
        form,
        {
            "Run": lambda record: record.number,
            "Pipeline": lambda record: record.pipeline,
            "Key": lambda record: record.key or "",
            "Status": lambda record: record.status,
            "Steps": lambda record: record.steps,
            "Started": lambda record: format_local_time(record.started),
            "Dagster run": lambda record: record.external_id[: queries.MIN_RUN_ID_PREFIX_LENGTH],
        },
        f"There are no runs.{suggest_name(pipeline, set(known) - {pipeline})}",
        limit,
    )


@click.command()
@click.argument("run")
@click.argument("step", required=False)
@click.option("--partition", "-p", metavar="KEY", help="Show only this partition's attempts.")
@click.option("--attempt", type=int, help="Show only the attempts that have this number.")
@format_option()
@with_lake()
def logs(
    lake: Lake, run: str, step: str | None, partition: str | None, attempt: int | None, form: str
) -> None:
    """Print the logs of a run's attempts.

    RUN is Orca's number or Dagster's run id. The files are in ORCA_LOGS, or the lake's directory.
    """
    from orca_core.cli.output import print_json
    from orca_core.lineage import escape_unprintable, find_attempts

    records = []
    for record in find_attempts(lake.state, run, step, partition, attempt):
        name = record.pipeline, record.run, record.step, record.partition, record.attempt
        path = Path(attempt_log(*name, lake.logs))
        try:
            log = path.read_text("utf-8", "replace") if path.is_file() else None
        except OSError as error:
            raise InvalidOption(f"A log can't be read: {error}.") from None
        if form == "json":
            records.append({**vars(record), "log": log})
            continue
        title = " ".join(filter(None, [record.step, record.partition]))
        click.secho(
            escape_unprintable(f"== {title}, attempt {record.attempt}: {record.outcome}"), bold=True
        )
        for line in (log or record.error or f"(no log in {lake.logs or lake.home})").splitlines():
            click.echo(escape_unprintable(line.expandtabs()))
    if form == "json":
        print_json(records)


@click.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--namespace", default="orca", show_default=True, help="The namespace of the jobs.")
@click.option("--send", is_flag=True, help="Send them as openlineage.yml or OPENLINEAGE_URL says.")
@with_lake()
def openlineage(lake: Lake, runs: tuple[str, ...], namespace: str, send: bool) -> None:
    """Print runs as OpenLineage events, one to a line.

    With no RUN, it gives all of them.
    """
    from orca_core.lineage import openlineage as export
    from orca_core.lineage import queries

    emit_event = export.create_sender() if send else lambda event: click.echo(export.to_json(event))
    for run in runs or [record.number for record in reversed(queries.runs(lake.state, None))]:
        for event in export.events(lake.state, run, namespace):
            emit_event(event)
