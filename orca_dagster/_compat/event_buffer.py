"""Keeps a step's materializations and check evaluations out of the event log until a commit."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import dagster as dg
from dagster._core.definitions.data_version import (
    CODE_VERSION_TAG,
    DATA_VERSION_IS_USER_PROVIDED_TAG,
    DATA_VERSION_TAG,
    compute_logical_data_version,
)
from dagster._core.definitions.metadata import normalize_metadata
from dagster._core.execution.plan.execute_step import (
    _build_data_version_tags,
    _get_input_provenance_data,
)
from dagster._core.log_manager import (
    get_log_record_event,
    get_log_record_event_batch_metadata,
    has_log_record_event,
    set_log_record_event,
)
from dagster._record import replace

from orca_dagster._compat.step_context import StepView

type AssetEvent = dg.AssetMaterialization | dg.AssetCheckEvaluation


class EventBuffer:
    """The deferred events of one attempt, by asset."""

    def __init__(self, step: StepView) -> None:
        self._context = step._context
        self._assets = step.output_names
        self._materializations: dict[dg.AssetKey, list[logging.LogRecord]] = {}
        self._evaluations: dict[dg.AssetKey, list[logging.LogRecord]] = {}
        self._is_emitting = False

    def intercept_events(
        self, should_defer: Callable[[AssetEvent], bool], on_event: Callable[[AssetEvent], None]
    ) -> None:
        """Defers the events of the step's assets that `should_defer`, and calls `on_event` for all.

        An error that `on_event` raises fails the step, and Dagster never yields that event.
        """

        def filter_record(record: logging.LogRecord) -> bool:
            event = None if self._is_emitting else _get_asset_event(record)
            if event is None or (asset := event.asset_key) not in self._assets:
                return True
            is_deferred = (
                asset in self._materializations or asset in self._evaluations or should_defer(event)
            )
            if is_deferred and isinstance(event, dg.AssetCheckEvaluation):
                self._evaluations.setdefault(asset, []).append(record)
            elif is_deferred:
                self._materializations.setdefault(asset, []).append(record)
                # Otherwise Dagster warns that the stored version isn't the one that it has built.
                self._context._data_version_cache.input_asset_version_info[asset] = None
            try:
                on_event(event)
            except BaseException:
                if not is_deferred:
                    self._emit_record(record)
                raise
            return not is_deferred

        self._context.log.addFilter(filter_record)

    def get_assets(self) -> list[dg.AssetKey]:
        """Returns the assets that have deferred events. A step yields parents first."""
        return list(self._materializations | self._evaluations)

    def has_materialization(self, asset: dg.AssetKey) -> bool:
        return asset in self._materializations

    def flush_events(self, asset: dg.AssetKey) -> None:
        """Stores an asset's events as if they were built now, unless more of them are to come."""
        if records := self._materializations.get(asset):
            # A range has a materialization for each partition, which Dagster builds as one batch.
            batch = get_log_record_event_batch_metadata(records[-1])
            if batch and not batch.is_end:
                return
            self._update_materializations(asset, list(map(_get_asset_event, records)))
            for record in self._materializations.pop(asset):
                self._emit_record(record)
            self._context.wipe_input_asset_version_info(asset)
        for record in self._evaluations.pop(asset, ()):
            evaluation: Any = _get_asset_event(record)
            target = dg.AssetCheckResult(passed=True)._get_target_materialization_data(
                self._context, evaluation.asset_check_key
            )
            evaluation = replace(evaluation, target_materialization_data=target)
            event = get_log_record_event(record)._replace(event_specific_data=evaluation)
            set_log_record_event(record, event)
            self._emit_record(record)

    def discard_events(self) -> list[dg.AssetCheckEvaluation]:
        """Empties the buffer, and returns the evaluations that it had."""
        events = [_get_asset_event(r) for records in self._evaluations.values() for r in records]
        self._materializations.clear()
        self._evaluations.clear()
        return [event for event in events if isinstance(event, dg.AssetCheckEvaluation)]

    def emit_rejection(
        self, evaluation: dg.AssetCheckEvaluation, metadata: Mapping[str, Any]
    ) -> None:
        """Stores the evaluation of rows that have no materialization, with `metadata` added."""
        metadata = {**evaluation.metadata, **normalize_metadata(metadata)}
        evaluation = replace(evaluation, metadata=metadata, target_materialization_data=None)
        self._call_unfiltered(dg.DagsterEvent.asset_check_evaluation, self._context, evaluation)

    def _update_materializations(self, asset: dg.AssetKey, events: list[Any]) -> None:
        """Updates them in place, because the result of an in-process run has the same objects."""
        context = self._context
        context.wipe_input_asset_version_info(asset)
        tags = self._build_version_tags(asset, events[-1].tags or {})
        for event in events:
            for key in dict.fromkeys([None, event.partition]):
                metadata = context.get_asset_metadata(asset, key) or {}
                event.metadata.update(normalize_metadata(metadata))
            # An event that the step's code logged by hand has no versions.
            if CODE_VERSION_TAG in (event.tags or {}):
                event.tags.update(tags)

    def _build_version_tags(self, asset: dg.AssetKey, tags: Mapping[str, str]) -> dict[str, str]:
        if CODE_VERSION_TAG not in tags:
            return {}
        context, code_version = self._context, tags[CODE_VERSION_TAG]
        inputs = _get_input_provenance_data(asset, context)
        version, is_provided = dg.DataVersion(tags[DATA_VERSION_TAG]), True
        if DATA_VERSION_IS_USER_PROVIDED_TAG not in tags:
            # A commit replaces the version that Dagster derived from the inputs.
            is_provided = context.get_data_version(asset) != version
            input_versions = {key: data["data_version"] for key, data in inputs.items()}
            version = (
                context.get_data_version(asset)
                if is_provided
                else compute_logical_data_version(code_version, input_versions)
            )
        context.set_data_version(asset, version)
        return _build_data_version_tags(version, code_version, inputs, is_provided)

    def _emit_record(self, record: logging.LogRecord) -> None:
        record.created = time.time()
        self._call_unfiltered(self._context.log.handle, record)

    def _call_unfiltered(self, emit: Callable[..., object], *arguments: object) -> None:
        self._is_emitting = True
        try:
            emit(*arguments)
        finally:
            self._is_emitting = False


def _get_asset_event(record: logging.LogRecord) -> AssetEvent | None:
    if not has_log_record_event(record):
        return None
    event = get_log_record_event(record)
    if event.is_step_materialization:
        return event.materialization
    data = event.event_specific_data
    return data if isinstance(data, dg.AssetCheckEvaluation) else None
