"""The results of lineage queries. Times are ISO 8601 in UTC, and empty if not yet known."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from orca_core.model.snapshots import IncrementalMode

type Cause = Literal[
    "changed",
    "foreign",
    "undone",
    "rolled back",
    "dropped",
    "upstream",
    "skipped",
    "needs full refresh",
]

_REASONS: dict[Cause, str] = {
    "changed": "{dataset} changed in snapshot {snapshot}",
    "foreign": "{dataset} was changed outside Orca in snapshot {snapshot}",
    "undone": "{dataset} had rows undone in snapshot {snapshot}",
    "rolled back": "{dataset} was rolled back past snapshot {snapshot}",
    "dropped": "{dataset} was dropped",
    "upstream": "{dataset} is stale",
    "skipped": (
        "its write was skipped for snapshot {snapshot} of {dataset}, which was undone or "
        "rolled back"
    ),
    "needs full refresh": (
        "it keeps rows derived from snapshot {snapshot} of {dataset}, which was undone or rolled "
        "back, until a full refresh replaces them"
    ),
}


def format_timestamp(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True, order=True)
class SnapshotRef:
    dataset: str
    snapshot: int

    def __str__(self) -> str:
        return f"{self.dataset}@{self.snapshot}"


@dataclass(frozen=True)
class Made:
    """A snapshot, the attempt that made it, and what that attempt read."""

    at: SnapshotRef
    depth: int
    """Steps from the start of the traversal."""
    pipeline: str
    run: int
    step: str
    partition: str
    attempt: int
    code: str
    ended: str
    inputs: list[SnapshotRef]
    keys: list[str] = field(default_factory=list)
    """The partitions that the commit holds. In a traversal by partition, those reached."""
    external_id: str = ""
    """The orchestrator's id for the run."""
    expired: bool = False
    """Whether maintenance has expired the snapshot."""


@dataclass(frozen=True)
class Dataset:
    name: str
    writers: list[str]
    """The pipelines that declare that they write it."""
    readers: list[str]
    commits: int
    latest: int
    """The newest snapshot that an attempt committed, or -1."""
    latest_run: int
    """The run that committed it, or 0."""


@dataclass(frozen=True)
class Flow:
    """A pipeline's declaration that it reads a dataset, or writes it."""

    pipeline: str
    dataset: str
    writes: bool


@dataclass(frozen=True)
class Commit:
    """A snapshot that an attempt committed."""

    snapshot: int
    pipeline: str
    run: int
    step: str
    partition: str
    ended: str
    keys: list[str] = field(default_factory=list)
    external_id: str = ""
    expired: bool = False


@dataclass(frozen=True)
class Graph:
    """The nodes and edges of a traversal."""

    made: list[Made]
    """Nearest first, then oldest first."""
    edges: set[tuple[SnapshotRef, SnapshotRef]]
    """From a snapshot to one that was made from it. Some ends were made by no attempt."""
    cut: bool
    """Whether the depth limit truncated the traversal."""


@dataclass(frozen=True)
class Input:
    """What an attempt read of one dataset, and the commits that made those rows."""

    at: SnapshotRef
    keys: list[str] | None
    """The partitions that it asked for, or None if it didn't ask by key."""
    filter: str
    commits: list[Commit]
    """Newest first. Empty if only other engines wrote the rows."""
    more: bool
    """Whether older commits are left out."""
    after: int | None = None
    """For an incremental read, the snapshot that it continued from, or -1 for a first read."""


@dataclass(frozen=True)
class ConsumedRange:
    """The snapshots of an incremental input that one commit was made from."""

    output: SnapshotRef
    after: SnapshotRef
    """The offset that the read continued from. Its snapshot is -1 for a first read."""
    until: SnapshotRef
    mode: IncrementalMode


@dataclass(frozen=True)
class Stale:
    """A partition whose inputs have changed since it was made."""

    dataset: str
    partition: str
    """Empty if its commit held no keys."""
    snapshot: int
    """The commit that made it, or -1 if its write was skipped."""
    step: str
    cause: Cause
    source: SnapshotRef
    """The input, at the commit that changed it, or that is itself stale, rolled back or dropped."""
    wave: int
    """0 if it can be made again now. Otherwise it needs something of the wave before."""
    requires_full_refresh: bool = False
    """Whether another ordinary run would achieve nothing, until it or an input is replaced."""

    @property
    def reason(self) -> str:
        return _REASONS[self.cause].format_map(vars(self.source))


@dataclass(frozen=True)
class ForeignCommit:
    """A snapshot that another engine committed."""

    snapshot: int
    operation: str
    committed: str


@dataclass(frozen=True)
class PastRun:
    number: int
    pipeline: str
    key: str | None
    status: str
    started: str
    ended: str
    steps: int
    external_id: str
    """The orchestrator's id for the latest of its runs that took part."""


@dataclass(frozen=True)
class PastAttempt:
    id: str
    pipeline: str
    run: int
    step: str
    partition: str
    keys: list[str]
    attempt: int
    code: str
    external_id: str
    outcome: str
    error: str
    started: str
    ended: str
    inputs: list[SnapshotRef]
    outputs: list[SnapshotRef]
    """The snapshots that it committed, or recognised."""
