"""Dagster's step events."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dagster as dg

START_EVENTS = {dg.DagsterEventType.STEP_START, dg.DagsterEventType.STEP_RESTARTED}


def format_error(event: dg.DagsterEvent) -> str:
    """The traceback in a step's failure or retry event."""
    error = getattr(event.event_specific_data, "error", None)
    while error and error.cause and error.cls_name.startswith(("Dagster", "RetryRequested")):
        error = error.cause
    return f"{error.message.strip()}\n{''.join(error.stack)}" if error else event.message or ""


def add_error_note(event: dg.DagsterEvent, note: str) -> dg.DagsterEvent:
    """Returns a copy of a failure or retry event whose error message ends with `note`."""
    data: Any = event.event_specific_data
    if not (error := data.error):
        return event
    noted_error = error._replace(
        message=f"{error.message.rstrip()}\n{note}\n", stack=[*error.stack]
    )
    # An in-process result gets the original event, of which only the stack is mutable.
    error.stack.append(f"{note}\n")
    return event._replace(event_specific_data=data._replace(error=noted_error))


@contextmanager
def record_step_starts(instance: dg.DagsterInstance, run_id: str) -> Iterator[Mapping[str, float]]:
    """Yields, by step key, the timestamp of the latest start event that this process emitted."""
    timestamps: dict[str, float] = {}

    def on_event(entry: dg.EventLogEntry) -> None:
        if entry.dagster_event_type in START_EVENTS and entry.step_key:
            timestamps[entry.step_key] = entry.timestamp

    instance.add_event_listener(run_id, on_event)
    try:
        yield timestamps
    finally:
        instance._subscribers[run_id].remove(on_event)
