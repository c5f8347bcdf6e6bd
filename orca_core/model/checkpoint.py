"""Checkpoints: the values that users set, and the versioned entries that store them."""

import json
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Any, Self
from zoneinfo import ZoneInfo

from orca_core.errors import InvalidOption
from orca_core.model.snapshots import TableSnapshot

OFFSET_PREFIX = "offset:"
"""Begins the name of each entry that stores the offset of an incremental read."""
COMPLETION_PREFIX = "completion:"
"""Begins the name of each entry that changes when a transaction's last table is committed."""
MAX_CHECKPOINT_BYTES = 4096
"""A checkpoint is stored in the table's metadata, which every reader loads."""


@dataclass(frozen=True)
class CheckpointEntry:
    """One version of a named value."""

    text: str | None = None
    """None if the value is unset."""
    version: str = ""
    """Random for each write. An undo restores the earlier version."""
    snapshot_id: int | None = None
    parent_id: int | None = None
    position: int = 0
    previous: CheckpointEntry | None = None
    """The entry that it replaced. None if that isn't stored with this one."""
    is_unknown: bool = False
    """Whether a rollback that the table's history no longer shows may have invalidated it."""

    def to_json(self) -> dict[str, Any]:
        fields = {
            "value": self.text,
            "version": self.version,
            "snapshot": self.snapshot_id,
            "parent": self.parent_id,
            "position": self.position,
            "previous": self.previous and replace(self.previous, previous=None).to_json(),
            "unknown": self.is_unknown,
        }
        return {name: value for name, value in fields.items() if value not in (None, "", 0)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            fields.get("value"),
            fields.get("version", ""),
            fields.get("snapshot"),
            fields.get("parent"),
            fields.get("position", 0),
            cls.from_json(fields["previous"]) if "previous" in fields else None,
            fields.get("unknown", False),
        )


def dump_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True, allow_nan=False)


def encode_offset(pin: TableSnapshot) -> str:
    return dump_json([pin.table, pin.snapshot_id, pin.table_uuid, pin.sequence, pin.timestamp_ms])


def decode_offset(source: str, text: str) -> TableSnapshot:
    location, snapshot_id, table_uuid, sequence, timestamp_ms = json.loads(text)
    return TableSnapshot(location, snapshot_id, source, table_uuid, None, sequence, timestamp_ms)


def encode_checkpoint(value: object) -> str:
    """Returns the text from which `decode_checkpoint` restores the value with its type."""
    try:
        text = dump_json(_to_tagged_value(_to_python_value(value)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidOption(
            f"checkpoint must be a JSON value, a date or a datetime: {error}. Nothing was written."
        ) from None
    if len(text) > MAX_CHECKPOINT_BYTES:
        raise InvalidOption(
            f"checkpoint must have at most {MAX_CHECKPOINT_BYTES} bytes as JSON, got {len(text)}. "
            "Nothing was written. Keep larger state in a table."
        )
    return text


def decode_checkpoint(text: str | None) -> Any:
    if text is None:
        return None
    tagged = json.loads(text)
    if "date" in tagged:
        return date.fromisoformat(tagged["date"])
    if "datetime" in tagged:
        moment = datetime.fromisoformat(tagged["datetime"])
        return moment.astimezone(ZoneInfo(tagged["zone"])) if "zone" in tagged else moment
    return tagged["json"]


def _to_tagged_value(value: object) -> dict[str, object]:
    if isinstance(value, datetime):
        # A truncated watermark would fetch rows again. pandas' NaT has NaN here.
        if getattr(value, "nanosecond", 0):
            raise ValueError(f"{value!r} has no exact microsecond value, so pass it as an integer")
        zone = getattr(value.tzinfo, "key", None)
        return {"datetime": value.isoformat(), **({"zone": zone} if zone else {})}
    if isinstance(value, date):
        return {"date": value.isoformat()}
    return {"json": _to_json_value(value)}


def _to_json_value(value: object) -> object:
    """Rejects what JSON would return as another type, such as a tuple or an integer key."""
    value = _to_python_value(value)
    if isinstance(value, list):
        return list(map(_to_json_value, value))
    if isinstance(value, dict):
        if keys := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {keys[0]!r} is not a string")
        return {key: _to_json_value(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"it holds a {type(value).__name__}")


def _to_python_value(value: Any) -> object:
    """Unwraps the scalars that Arrow and NumPy aggregations return."""
    if hasattr(value, "as_py"):
        return value.as_py()
    if type(value).__module__ == "numpy" and value.ndim == 0:
        if value.dtype.kind == "M" and (microseconds := value.astype("datetime64[us]")) == value:
            return (value if "[D]" in value.dtype.name else microseconds).item()
        if value.dtype.kind not in "Mm":
            return value.item()
    return value
