"""Checkpoints in Dagster's metadata, which has no type for a date or a datetime."""

from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Any

import dagster as dg

CHECKPOINT_KEY = "orca/checkpoint"
_PARSERS = {"orca/datetime": datetime.fromisoformat, "orca/date": date.fromisoformat}


def encode_checkpoint(value: Any) -> Any:
    """Wraps a checkpoint for the `orca/checkpoint` metadata of an output.

    Args:
        value: A date or a datetime, which Dagster rejects as metadata, or any JSON value.

    Returns:
        A value that Dagster accepts. `OrcaResource.get_checkpoint` returns the original.
    """
    if not isinstance(value, date):
        return value
    return {"orca/datetime" if isinstance(value, datetime) else "orca/date": value.isoformat()}


def decode_checkpoint(metadata: Mapping[str, Any]) -> object:
    """Returns the checkpoint in an output's metadata, or None."""
    entry = metadata.get(CHECKPOINT_KEY)
    if isinstance(entry, dg.TimestampMetadataValue):
        return datetime.fromtimestamp(entry.value, UTC)
    value = entry.value if isinstance(entry, dg.MetadataValue) else entry
    for name, parse in _PARSERS.items():
        if isinstance(value, dict) and list(value) == [name]:
            return parse(value[name])
    return value
