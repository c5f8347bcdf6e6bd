"""The interface between the commit protocol and each operation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pyiceberg.manifest import DataFile
from pyiceberg.table import Table

from orca_core.commit.history import CommitHistory
from orca_core.commit.session import CommitSession
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_handle import TableHandle
from orca_core.iceberg.table_update import PendingTableUpdate
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import ALL_ROWS, RowSet


@dataclass(frozen=True, kw_only=True)
class FileChanges:
    """The files that one snapshot adds and removes, and what its summary says of them."""

    added_data_files: Sequence[DataFile] = ()
    """The step's output. A file that is in `removed_data_files` too stays as it is."""
    rewritten_data_files: Sequence[DataFile] = ()
    """New files that hold earlier commits' rows."""
    removed_data_files: Sequence[LiveDataFile] = ()
    added_delete_files: Sequence[DataFile] = ()
    removed_delete_files: Sequence[DataFile] = ()
    checkpoints: Mapping[str, str | None] = field(default_factory=dict)
    """Named values that are committed with the rows. None clears one."""
    auxiliary_paths: Sequence[str] = ()
    """New files that only `checkpoints` refer to."""
    source_keys_by_file: Mapping[str, list[str]] = field(default_factory=dict)
    """For each rewritten file, the partition keys of the commits that wrote its rows."""
    rows: RowSet = ALL_ROWS
    """The scope of the commit."""
    key_rows: Mapping[str, RowSet] = field(default_factory=dict)
    summary: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `CommitSummary`."""
    winning_commits: Sequence[CommitRecord] = ()
    """The later runs' commits in whose favour some rows were omitted."""
    note: str = ""

    def apply_after(self, base: Self) -> Self:
        """Returns the net effect of `base`, and then of these changes to its result."""
        base_paths = {file.file_path for file in base.rewritten_data_files}
        removed_paths = {live_file.path for live_file in self.removed_data_files}
        remaining = [f for f in base.rewritten_data_files if f.file_path not in removed_paths]
        source_keys = {f.file_path: base.source_keys_by_file[f.file_path] for f in remaining}
        return replace(
            self,
            rewritten_data_files=[*remaining, *self.rewritten_data_files],
            removed_data_files=[
                *base.removed_data_files,
                *(f for f in self.removed_data_files if f.path not in base_paths),
            ],
            added_delete_files=[*base.added_delete_files, *self.added_delete_files],
            removed_delete_files=[*base.removed_delete_files, *self.removed_delete_files],
            checkpoints={**base.checkpoints, **self.checkpoints},
            auxiliary_paths=[*base.auxiliary_paths, *self.auxiliary_paths],
            source_keys_by_file={**source_keys, **self.source_keys_by_file},
            summary={**base.summary, **self.summary},
        )


@dataclass(frozen=True)
class PlanningContext:
    """The table that an operation plans against."""

    session: CommitSession
    update: PendingTableUpdate
    history: CommitHistory
    uncommitted_files: UncommittedFiles
    base_changes: FileChanges = field(default_factory=FileChanges)
    """The removal of prior commits, which the same snapshot applies first."""
    superseded_ids: frozenset[int] = frozenset()
    depends_on_read: bool = False
    """See `TableWrite`."""
    requires_snapshot: bool = False
    """Whether the write carries a checkpoint, so that no prior commit can stand for it."""

    @property
    def config(self) -> TableConfig:
        return self.update.config

    @property
    def has_read_table(self) -> bool:
        read = self.session.get_read(self.config.location, self.history.dataset)
        return self.depends_on_read or read is not None

    def find_files(self, rows: RowSet = ALL_ROWS) -> list[LiveDataFile]:
        """Returns the files that may hold any of `rows`, after `base_changes`."""
        removed_paths = {live_file.path for live_file in self.base_changes.removed_data_files}
        files = [f for f in self.history.current.find_files(rows) if f.path not in removed_paths]
        if restored_files := self.base_changes.rewritten_data_files:
            evaluator = RowSetEvaluator(rows, self.config)
            matches = ((file, evaluator.evaluate_file(file)) for file in restored_files)
            files += [LiveDataFile(file, match=match) for file, match in matches if match]
        return files


class NothingToCommitError(Exception):
    """The write is skipped, for the reason in the message."""

    def __init__(self, reason: str, winning_commits: Sequence[CommitRecord] = ()) -> None:
        super().__init__(reason)
        self.winning_commits = winning_commits


class WriteOperation(ABC):
    """A change that can be planned again after each conflict."""

    operation_type: OperationType

    def prepare_table(self, handle: TableHandle, table: Table | None) -> PendingTableUpdate:
        """Returns the table as the commit will leave it, apart from the new snapshot."""
        if table is None:
            raise NothingToCommitError(f"{handle} doesn't exist.")
        return PendingTableUpdate.from_table(table)

    def write_files(self, context: PlanningContext) -> None:
        """Writes the files that don't depend on the table's snapshot."""
        return

    @abstractmethod
    def plan_changes(self, context: PlanningContext) -> FileChanges: ...


@dataclass(frozen=True)
class TableWrite:
    """What a transaction does to one table."""

    handle: TableHandle
    operation: WriteOperation
    depends_on_read: bool = False
    """Whether it follows from a checkpoint or a staged read, which then orders it."""
    checkpoints: Mapping[str, str | None] = field(default_factory=dict)
    staged_read_rows: RowSet = field(default_factory=RowSet)
    """The rows of the table that the transaction had read before this write."""
    is_refresh: bool = False
