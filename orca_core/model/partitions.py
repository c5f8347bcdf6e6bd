"""Partition keys, and the columns that hold them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from orca_core.errors import InvalidPartition


@dataclass(frozen=True)
class Window:
    """A time partition: the half-open interval from `start` to `end`, both with a time zone."""

    key: str
    start: datetime
    end: datetime
    format: str = "%Y-%m-%d"
    """The `strftime` format of keys, for columns that hold times as strings or integers."""

    def __post_init__(self) -> None:
        bounds = (self.start, self.end)
        has_zones = all(isinstance(bound, datetime) and bound.tzinfo for bound in bounds)
        # Datetimes in one zone compare by wall time, which repeats when DST ends.
        if not has_zones or self.start.timestamp() >= self.end.timestamp():
            raise InvalidPartition(
                f"start and end of window {self.key} must be increasing datetimes with a time "
                f"zone, got {self.start!r} and {self.end!r}."
            )


@dataclass(frozen=True)
class Partitions:
    """A selection of partitions, for `partition_by=`. With no columns, the whole table."""

    columns: tuple[str, ...] = ()
    keys: Mapping[str, tuple[str | Window, ...]] = field(default_factory=dict)
    """Each key's value or time window for each column."""
    column_timezone: str | None = None
    """The time zone of the values in a timestamp column that has none."""
    all_keys: Callable[[str], Iterable[str]] | None = None
    """Returns every key of a column, to detect two keys that select the same rows."""
    is_step_keys: bool = False
    """Whether these are the step's own keys, each of which depends only on its partition."""
    key_dependencies: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Maps each of the step's own keys to those of these keys that it depends on."""

    def __post_init__(self) -> None:
        if isinstance(self.columns, str) or not isinstance(self.keys, Mapping):
            raise InvalidPartition(
                f"columns must be a tuple and keys a dict, got {self.columns!r} and a "
                f"{type(self.keys).__name__}. Use Partitions.from_keys for plain keys."
            )
        for key, values in self.keys.items() if self.columns else ():
            if not (
                isinstance(values, tuple | list)
                and len(values) == len(self.columns)
                and all(isinstance(value, str | Window) for value in values)
            ):
                raise InvalidPartition(
                    f"Key {key!r} must have one string or Window for each of the columns "
                    f"{self.columns}, got {values!r}."
                )

    @classmethod
    def from_keys(cls, columns: str | Sequence[str], keys: Iterable[str]) -> Self:
        """Builds it from string keys. A key for several columns separates its values with `|`."""
        names = (columns,) if isinstance(columns, str) else tuple(columns)
        keys = [keys] if isinstance(keys, str) else keys
        values = {key: tuple(str(key).split("|")) if len(names) > 1 else (key,) for key in keys}
        for key, parts in values.items():
            if names and len(parts) != len(names):
                raise InvalidPartition(
                    f'Key "{key}" has {len(parts)} values for the {len(names)} columns '
                    f'{", ".join(names)}. Pass one value for each, separated by "|".'
                )
        return cls(names, values if names else {})


def format_partition_keys(keys: Iterable[str]) -> str:
    """Returns a description of the keys that is short enough for a message."""
    key_list = list(keys)
    if len(key_list) == 1:
        return f"partition {key_list[0]}"
    if len(key_list) <= 3:
        return f"partitions {', '.join(key_list)}" if key_list else "no partition"
    return f"{len(key_list)} partitions from {key_list[0]} to {key_list[-1]}"
