"""References to snapshots, and the part of a snapshot that a read covered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from orca_core.model.row_set import ALL_ROWS, RowSet

EMPTY_SNAPSHOT_ID = -1
"""Stands for the snapshot of a table that has none."""


@dataclass(frozen=True)
class TableSnapshot:
    """A snapshot of the table at the location `table`."""

    table: str
    snapshot_id: int
    dataset: str = ""
    table_uuid: str = field(default="", compare=False, repr=False)
    schema_id: int | None = field(default=None, compare=False, repr=False)
    """The schema that a read used. A column rename makes no snapshot, so a pin needs both."""
    sequence: int = field(default=0, compare=False, repr=False)
    timestamp_ms: int | None = field(default=None, compare=False, repr=False)
    ancestry_gaps: tuple[tuple[int, int], ...] = field(default=(), compare=False, repr=False)
    """The positions of each recent ancestor and its parent, if other commits lie between them."""

    @property
    def position(self) -> int:
        return compute_position(self.sequence, self.timestamp_ms)


def compute_position(sequence: int | None, timestamp_ms: int | None) -> int:
    """Orders a table's snapshots. Format version 1 has timestamps but no sequence numbers."""
    return sequence or (timestamp_ms or 0) - 2**62


type IncrementalMode = Literal["inserts", "changes"]


class SnapshotRange(NamedTuple):
    """The snapshots of an incremental read: from `start_id`, exclusive, to `end_id`."""

    mode: IncrementalMode
    start_id: int
    """`EMPTY_SNAPSHOT_ID` for a first read."""
    end_id: int
    """The pin. If the offset was past the pin, the range is empty and ends at the offset."""


@dataclass(frozen=True)
class ReadCoverage:
    """The part of a snapshot that one read covered."""

    rows: RowSet = ALL_ROWS
    """Every row that the read could have returned."""
    keys: tuple[str, ...] | None = None
    """The partition keys that it selected, if it selected by key."""
    filter: str = ""
    key_rows: Mapping[str, RowSet] = field(default_factory=dict)
    """For a step with several keys, the rows that each key depends on."""
    snapshot_range: SnapshotRange | None = None
    redacted_rows: RowSet | None = None
    """If there is a filter, a superset of `rows` with its literals only for key columns."""
