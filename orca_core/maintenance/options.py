"""The options and reports of table maintenance and undo."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self, TypedDict

from orca_core.errors import InvalidOption
from orca_core.maintenance.formatting import format_report_cells
from orca_core.validation import validate_option_names

DEFAULT_KEEP = timedelta(days=30)
_AGE_OPTIONS = "hold_failed", "hold_unread", "orphan_age", "keep_history"

type Progress = Callable[[str, int, int], None]
"""Called with a stage's name, its completed item count and its total item count."""


class MaintenanceArguments(TypedDict, total=False):
    """The fields of `MaintenanceOptions`, as keyword arguments."""

    keep: timedelta | None
    hold_failed: timedelta
    hold_unread: timedelta
    orphan_age: timedelta
    keep_history: timedelta
    compact: bool
    dry_run: bool
    unfinished: Collection[str]
    progress: Progress
    tasks: Executor | None


@dataclass(frozen=True)
class MaintenanceOptions:
    keep: timedelta | None = None
    """The snapshot retention period. None means the table property, or else `DEFAULT_KEEP`."""
    hold_failed: timedelta = timedelta(days=7)
    """How long a run that failed or stopped sending heartbeats can still be resumed."""
    hold_unread: timedelta = timedelta(days=90)
    """How long a commit is retained for an incremental consumer that has yet to read it."""
    orphan_age: timedelta = timedelta(days=3)
    """Other engines' writes in progress look like orphans, so this must exceed their duration."""
    keep_history: timedelta = timedelta(days=365)
    """How long a run's logs are retained, and its state once no remaining row derives from it."""
    compact: bool = True
    dry_run: bool = False
    unfinished: Collection[str] = ()
    """An orchestrator's ids for runs that it may still resume."""
    progress: Progress = lambda *_: None
    tasks: Executor | None = None
    """The executor that compaction submits its rewrites to."""

    @classmethod
    def from_arguments(cls, options: MaintenanceArguments) -> Self:
        validate_option_names(options, MaintenanceArguments)
        return cls(**options)

    def __post_init__(self) -> None:
        ages = {name: getattr(self, name) for name in _AGE_OPTIONS}
        for name, age in (ages if self.keep is None else {"keep": self.keep, **ages}).items():
            if not isinstance(age, timedelta) or age < timedelta(0):
                raise InvalidOption(f"{name} must be a timedelta >= 0, got {age!r}.")
        if isinstance(self.unfinished, str):
            raise InvalidOption(f"unfinished must be a list of run ids, got {self.unfinished!r}.")

    def iter_batches[T](self, stage: str, items: Sequence[T], size: int = 64) -> Iterator[list[T]]:
        """Yields batches of `size` items, and reports progress between them."""
        for start in range(0, len(items), size):
            self.progress(stage, start, len(items))
            yield list(items[start : start + size])
        if items:
            self.progress(stage, len(items), len(items))


@dataclass(frozen=True)
class FileStats:
    count: int = 0
    bytes: int = 0

    @classmethod
    def from_sizes(cls, sizes: Collection[int]) -> Self:
        return cls(len(sizes), sum(sizes))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.count + other.count, self.bytes + other.bytes)

    def __str__(self) -> str:
        from rich.filesize import decimal

        return f"{self.count:,} file{'s' * (self.count != 1)}, {decimal(self.bytes)}"


@dataclass
class MaintenanceReport:
    """What maintenance did to one table or, in a dry run, what it would do."""

    dataset: str
    dry_run: bool = False
    snapshots_expired: int = 0
    snapshots_kept: int = 0
    compacted: FileStats = FileStats()
    """The small files that were rewritten. They are deleted when their snapshots expire."""
    compacted_into: int = 0
    expired_files: FileStats = FileStats()
    """The files that only expired snapshots used."""
    orphans: FileStats = FileStats()
    metadata_files: FileStats = FileStats()
    """The previous metadata files, which are deleted only with no retention."""
    rejected_files: FileStats = FileStats()
    """The rows that a check rejected, in runs that are no longer retained."""
    runs_pruned: int = 0
    """The runs of any table whose state was deleted. Only a round's first report counts them."""
    notes: list[str] = field(default_factory=list)
    """Repairs, and whatever was skipped, with the reason."""
    error: str = ""
    """The error that stopped this table's maintenance, when several tables are maintained."""

    @property
    def freed(self) -> FileStats:
        return self.expired_files + self.orphans + self.metadata_files + self.rejected_files

    def format_cells(self) -> dict[str, str]:
        return format_report_cells(self)


@dataclass(frozen=True)
class TableUndo:
    dataset: str
    commits: int
    """The number of the run's commits that are reverted."""
    partitions: tuple[str, ...]
    rows_removed: int
    rows_restored: int
    snapshot: int | None = None
    """The snapshot that undid them. None in a dry run."""


@dataclass(frozen=True)
class SkippedWrite:
    """A write that omitted rows in favour of the undone run. The undo doesn't apply it."""

    run: int
    step: str
    dataset: str
    partitions: tuple[str, ...]


@dataclass(frozen=True)
class UndoReport:
    run: int
    pipeline: str
    tables: tuple[TableUndo, ...]
    """Empty if none of the run's commits is left to undo."""
    skipped_writes: tuple[SkippedWrite, ...] = ()
    """Run these steps again to get their rows."""


@dataclass(frozen=True)
class EnvironmentInfo:
    name: str
    namespace_prefix: str
    """Its table `a.b` is `<namespace_prefix>a.b` in the catalog."""
    datasets: tuple[str, ...]
    """The tables that it has cloned or created."""


@dataclass(frozen=True)
class EnvironmentDropReport:
    """What was dropped and deleted or, in a dry run, what would be."""

    name: str
    datasets: tuple[str, ...]
    files: FileStats
