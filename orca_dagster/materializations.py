"""The metadata that the UI shows for a write."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import dagster as dg

from orca_core import Ctx, OrcaError, Partitions
from orca_core.orchestrator import EMPTY_SNAPSHOT_ID, Outcome, format_partition_keys, redact_secrets
from orca_core.tables.statistics import count_rows_by_key, scan_snapshot
from orca_dagster._compat import materialization_events
from orca_dagster._compat.step_context import StepView
from orca_dagster.asset_options import COLUMN_SCHEMA_KEY, AssetOptions
from orca_dagster.checkpoints import CHECKPOINT_KEY

if TYPE_CHECKING:
    from orca_core import lineage

TABLE_KEY = "dagster/table_name"
URI_KEY = "dagster/uri"
SNAPSHOT_KEY = "orca/snapshot"
STATUS_KEY = "orca/commit"
_PARTITION_ROWS_KEY = "dagster/partition_row_count"
_WRITTEN_ROWS_KEY = "orca/rows_written"
_INPUTS_KEY = "orca/made_from"
_MAX_LISTED_RUNS = 5
_MAX_CELL_LENGTH = 200


class MaterializationReport:
    """Describes an attempt's commits to one asset, in each of its materializations."""

    def __init__(self, step: StepView, ctx: Ctx, dataset: str, asset: dg.AssetKey) -> None:
        self._step, self._ctx, self._dataset, self._asset = step, ctx, dataset, asset
        self._partitions: Partitions | None = None
        self._sample_row_count = 0
        self._metadata: dict[str, Any] = {}
        step.add_event_filter(self._handle_event)

    def add_commit(self, options: AssetOptions, partitions: Partitions | None) -> None:
        self._partitions, self._sample_row_count = partitions, options.sample_row_count
        self._metadata = build_metadata(self._ctx, self._dataset, options)
        version = self._outcomes[-1].data_version
        self._step.add_materialization_data(self._asset, self._metadata, version)

    @property
    def _outcomes(self) -> Sequence[Outcome]:
        return self._ctx.session.get_outcomes(self._dataset)

    def _handle_event(self, event: dg.DagsterEvent) -> None:
        materialization = materialization_events.get_materialization(event)
        if materialization is None or materialization.asset_key != self._asset:
            return
        if SNAPSHOT_KEY not in materialization.metadata:
            # Dagster built the event before the commit.
            materialization_events.update_metadata(materialization, self._metadata)
            materialization_events.set_data_version(
                materialization, self._outcomes[-1].data_version
            )
        key, metadata = materialization.partition, {}
        if key and len(self._ctx.session.identity.keys) > 1:
            metadata = dict.fromkeys([_PARTITION_ROWS_KEY, _INPUTS_KEY, *_count_rows([])])
            metadata["orca/range"] = self._range_description
        try:
            if key and metadata:
                metadata |= self._describe_partition(key)
            if self._sample_row_count:
                metadata["orca/sample"] = self._read_sample(key)
        except OrcaError as error:
            # The commit has succeeded, so this must not fail the step.
            self._ctx.log(f"The materialization of {self._dataset} lacks some metadata. {error}")
        materialization_events.update_metadata(materialization, metadata)
        if _is_superseded(self._outcomes):
            materialization_events.copy_provenance(self._step, materialization)

    def _describe_partition(self, key: str) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        if not _is_superseded(self._outcomes):
            metadata[_INPUTS_KEY] = _format_inputs(self._inputs_by_key.get(key, []))
        return metadata | {name: counts[key] for name, counts in self._row_counts.items()}

    @cached_property
    def _range_description(self) -> str:
        counts = _count_rows(self._outcomes).items()
        totals = ", ".join(f"{count} {name.rpartition('_')[2]}" for name, count in counts)
        return f"One write for {format_partition_keys(self._ctx.keys)}. Rows in all: {totals}."

    @cached_property
    def _inputs_by_key(self) -> Mapping[str, Sequence[lineage.Input]]:
        from orca_core import lineage

        return lineage.made_from_by_key(self._ctx, _MAX_LISTED_RUNS)

    @cached_property
    def _row_counts(self) -> Mapping[str, Counter[str]]:
        """Each key's rows, by metadata name. A count that the files don't determine is omitted."""
        ctx, dataset, partitions = self._ctx, self._dataset, self._partitions
        if partitions is None:
            return {}
        last_id = self._outcomes[-1].snapshot_id
        new_ids = {outcome.snapshot_id for outcome in _select_new(self._outcomes)}
        by_snapshot = {
            snapshot_id: count_rows_by_key(scan_snapshot(ctx, dataset, snapshot_id, partitions))
            for snapshot_id in {last_id, *new_ids}
        }
        counts = {_PARTITION_ROWS_KEY: by_snapshot[last_id].total}
        written = sum((by_snapshot[snapshot_id].added for snapshot_id in new_ids), Counter[str]())
        # A rewritten file also has rows that the step didn't write.
        if written.total() == _count_rows(self._outcomes)[_WRITTEN_ROWS_KEY]:
            counts[_WRITTEN_ROWS_KEY] = written
        return counts

    def _read_sample(self, key: str | None) -> dg.MetadataValue[Any] | None:
        partitions, limit = self._partitions, self._sample_row_count
        if partitions and key:
            partitions = dataclasses.replace(partitions, keys={key: partitions.keys[key]})
        scan = scan_snapshot(self._ctx, self._dataset, self._outcomes[-1].snapshot_id, partitions)
        rows: list[dict[str, object]] = []
        for batch in scan.to_batches():
            rows += batch.slice(0, limit - len(rows)).to_pylist()
            if len(rows) == limit:
                break
        records = [
            dg.TableRecord({name: _format_cell(value) for name, value in row.items()})
            for row in rows
        ]
        schema = dg.TableSchema([dg.TableColumn(name) for name in scan.columns])
        return dg.MetadataValue.table(records, schema) if records else None


def build_metadata(ctx: Ctx, dataset: str, options: AssetOptions) -> dict[str, Any]:
    """The metadata of an attempt's writes to a dataset. Ids are text, which the UI can't round."""
    outcomes = ctx.session.get_outcomes(dataset)
    last, is_superseded = outcomes[-1], _is_superseded(outcomes)
    replaces_partition = ctx.partition and options.write_mode == "overwrite" and not is_superseded
    checkpoints = [outcome.checkpoint for outcome in outcomes if outcome.checkpoint is not None]
    metadata = {
        TABLE_KEY: dataset,
        URI_KEY: redact_secrets(last.location) or None,
        "dagster/row_count": last.table_rows,
        _PARTITION_ROWS_KEY: sum(outcome.rows for outcome in outcomes)
        if replaces_partition
        else None,
        COLUMN_SCHEMA_KEY: _build_column_schema(last, options.columns),
        SNAPSHOT_KEY: str(last.snapshot_id),
        STATUS_KEY: last.status,
        **_count_rows(outcomes),
        CHECKPOINT_KEY: _format_checkpoint(checkpoints[-1]) if checkpoints else None,
        "orca/run": ctx.run,
        "orca/attempt": ctx.attempt,
        "orca/note": last.note or None,
    }
    if not is_superseded:
        metadata |= {"orca/pinned": format_outdated_pins(ctx), _INPUTS_KEY: _describe_inputs(ctx)}
    return {name: value for name, value in metadata.items() if value is not None}


def format_outdated_pins(ctx: Ctx) -> str | None:
    if not ctx.session.outdated_pins:
        return None
    changes = ", ".join(
        f"{name} is now at snapshot {snapshot_id}"
        for name, snapshot_id in ctx.session.outdated_pins.items()
    )
    return (
        f"This attempt read the snapshots that its run had pinned, although {changes}. "
        f"{ctx.session.hooks.format_refresh_hint()}"
    )


def _is_superseded(outcomes: Sequence[Outcome]) -> bool:
    """Whether the table has a later run's rows, and none that this attempt derived."""
    return all(outcome.is_superseded for outcome in outcomes)


def _select_new(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.status == "made"]


def _count_rows(outcomes: Sequence[Outcome]) -> dict[str, int]:
    return {
        _WRITTEN_ROWS_KEY: sum(outcome.rows for outcome in _select_new(outcomes)),
        "orca/rows_inserted": sum(outcome.rows_inserted for outcome in outcomes),
        "orca/rows_updated": sum(outcome.rows_updated for outcome in outcomes),
        "orca/rows_deleted": sum(outcome.rows_deleted for outcome in outcomes),
    }


def _build_column_schema(
    outcome: Outcome, described_columns: Mapping[str, dg.TableColumn]
) -> dg.TableSchema | None:
    """The table's names and types, with the user's descriptions, constraints and tags."""
    columns = []
    for name, column_type in outcome.columns:
        column = described_columns.get(name) or dg.TableColumn(name)
        columns.append(
            dg.TableColumn(name, column_type, column.description, column.constraints, column.tags)
        )
    return dg.TableSchema(columns) if columns else None


def _format_checkpoint(value: object) -> object:
    """The UI would round a large integer."""
    if isinstance(value, date):
        return value.isoformat()
    return str(value) if isinstance(value, int) and abs(value) > 2**53 else value


def _format_cell(value: object) -> str | None:
    if value is None:
        return None
    text = str(value)
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[:_MAX_CELL_LENGTH]}…"


def _describe_inputs(ctx: Ctx) -> dg.MetadataValue[str] | None:
    if not ctx.reads:
        return None
    # Imported late, as a step without inputs doesn't need it.
    from orca_core import lineage

    try:
        return _format_inputs(lineage.made_from(ctx, limit=_MAX_LISTED_RUNS))
    except OrcaError as error:
        # The commit has succeeded, so missing lineage must not fail the step.
        return dg.MetadataValue.md(_escape_markdown(str(error)))


def _format_inputs(reads: Sequence[lineage.Input]) -> dg.MetadataValue[str] | None:
    lines = ["| Input | Snapshot | Rows read | Written by |", "|---|---|---|---|"]
    lines += map(_format_input_row, reads)
    return dg.MetadataValue.md("\n".join(lines)) if reads else None


def _format_input_row(read: lineage.Input) -> str:
    keys = "" if read.keys is None else format_partition_keys(read.keys)
    rows = " where ".join(filter(None, [keys, read.filter])) or "all"
    writers = list(dict.fromkeys(map(_format_run_link, read.commits))) or ["no Orca run"]
    if read.more:
        writers.append("and earlier runs")
    snapshot = "empty" if read.at.snapshot == EMPTY_SNAPSHOT_ID else read.at.snapshot
    if read.after not in (None, EMPTY_SNAPSHOT_ID):
        rows += f", changed since snapshot {read.after}"
    cells = (
        _escape_markdown(read.at.dataset),
        str(snapshot),
        _escape_markdown(rows),
        ", ".join(writers),
    )
    return f"| {' | '.join(cells)} |"


def _format_run_link(commit: lineage.Commit) -> str:
    label = _escape_markdown(f"{commit.step}, run {commit.run}")
    return f"[{label}](/runs/{quote(commit.external_id)})" if commit.external_id else label


def _escape_markdown(text: str) -> str:
    """Escapes `text` for a cell of a Markdown table."""
    return re.sub(r"[\\`*_\[\]<>|&~!#$]", r"\\\g<0>", " ".join(text.split()))
