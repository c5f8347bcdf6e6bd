"""Runs as OpenLineage events. Each attempt is a run of the job `<pipeline>.<step>`."""

import re
import uuid
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

from orca_core.errors import InvalidOption, StorageError
from orca_core.lineage.queries import attempts
from orca_core.model.lineage import PastAttempt, SnapshotRef
from orca_core.state import State, lineage_store

try:
    from openlineage.client import event_v2 as event
    from openlineage.client.client import OpenLineageClient
    from openlineage.client.facet_v2 import (
        dataset_version_dataset,
        error_message_run,
        symlinks_dataset,
        tags_run,
    )
    from openlineage.client.serde import Serde
except ImportError as error:
    raise InvalidOption(f"{error}. Install orca-lake[openlineage].") from error

_PRODUCER = f"pkg:pypi/orca-lake@{version('orca-lake')}"
# An Iceberg location is not percent-encoded, so `?` and `#` are part of its path.
_LOCATION = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):(//(?P<authority>[^/]*))?(?P<path>.*)")
_OBJECT_STORE_SCHEMES = {
    alias: aliases[0]
    for aliases in (("s3", "s3a", "s3n"), ("gs", "gcs"), ("abfss", "abfs"), ("wasbs", "wasb"))
    for alias in aliases
}
_EVENT_TYPES = {
    "succeeded": event.RunState.COMPLETE,
    "failed": event.RunState.FAIL,
    "lost": event.RunState.ABORT,
}


def events(state: State, run: int | str, namespace: str = "orca") -> list[event.RunEvent]:
    """Each attempt's start and, if it has come, its end. A dataset's version is its snapshot.

    Jobs are in `namespace`. A dataset is named after its table's location, as Spark names it, and
    has its Orca name in `namespace` as a symlink.
    """
    run_attempts, run_events = attempts(state, run), []
    attempt_ids = [attempt.id for attempt in run_attempts]
    locations = state.read(lambda db: lineage_store.find_locations(db, attempt_ids))
    for attempt in run_attempts:
        event_types = [_EVENT_TYPES[attempt.outcome]] if attempt.ended else []
        for event_type in (event.RunState.START, *event_types):
            run_events.append(_build_event(attempt, event_type, namespace, locations))
    return run_events


def parse_dataset_id(location: str) -> tuple[str, str]:
    """Returns the namespace and name that OpenLineage's naming conventions give a location."""
    match = _LOCATION.fullmatch(location.rstrip("/"))
    if match is None:
        return "file", location.rstrip("/")
    scheme, authority, path = match["scheme"].lower(), match["authority"], match["path"]
    if scheme in _OBJECT_STORE_SCHEMES:
        return f"{_OBJECT_STORE_SCHEMES[scheme]}://{authority}", path.removeprefix("/") or "/"
    return f"{scheme}://{authority}" if authority else scheme, path or "/"


def _build_event(
    attempt: PastAttempt,
    event_type: event.RunState,
    namespace: str,
    locations: Mapping[SnapshotRef, str],
) -> event.RunEvent:
    ended = event_type != event.RunState.START
    tag_values = {
        "run": str(attempt.run),
        "attempt": str(attempt.attempt),
        "partition": attempt.partition,
        "code": attempt.code,
        "external_id": attempt.external_id,
    }
    tags = [
        tags_run.TagsRunFacetFields(key, value, "ORCA")
        for key, value in tag_values.items()
        if value
    ]
    facets: dict[str, Any] = {"tags": tags_run.TagsRunFacet(tags, producer=_PRODUCER)}
    if ended and attempt.error:
        facets["errorMessage"] = error_message_run.ErrorMessageRunFacet(
            attempt.error, "python", producer=_PRODUCER
        )
    return event.RunEvent(
        eventType=event_type,
        eventTime=attempt.ended if ended else attempt.started,
        producer=_PRODUCER,
        # The same at each export, so that a receiver can detect a duplicate.
        run=event.Run(str(uuid.uuid5(uuid.NAMESPACE_URL, f"orca:{attempt.id}")), facets),
        job=event.Job(namespace, f"{attempt.pipeline}.{attempt.step}"),
        inputs=[
            event.InputDataset(**_describe_dataset(ref, locations[ref], namespace))
            for ref in attempt.inputs
        ],
        outputs=[
            event.OutputDataset(**_describe_dataset(ref, locations[ref], namespace))
            for ref in (attempt.outputs if ended else ())
        ],
    )


def _describe_dataset(ref: SnapshotRef, location: str, namespace: str) -> dict[str, Any]:
    """Returns the dataset's namespace, name and facets."""
    symlink = symlinks_dataset.Identifier(namespace, ref.dataset, "TABLE")
    facets = {
        "version": dataset_version_dataset.DatasetVersionDatasetFacet(
            str(ref.snapshot), producer=_PRODUCER
        ),
        "symlinks": symlinks_dataset.SymlinksDatasetFacet([symlink], producer=_PRODUCER),
    }
    storage_namespace, name = parse_dataset_id(location)
    return {"namespace": storage_namespace, "name": name, "facets": facets}


def to_json(run_event: event.RunEvent) -> str:
    return Serde.to_json(run_event)


def create_sender() -> Callable[[event.RunEvent], None]:
    """Returns a function that uses the transport that OpenLineage's own configuration names."""
    client = OpenLineageClient()

    def send_event(run_event: event.RunEvent) -> None:
        try:
            client.emit(run_event)
        except OSError as error:
            raise StorageError(f"An OpenLineage event was not delivered: {error}") from error

    if client.transport.kind == "console":
        raise InvalidOption(
            "No OpenLineage transport is configured. Set OPENLINEAGE_URL, or openlineage.yml."
        )
    return send_event
