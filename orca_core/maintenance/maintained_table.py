"""The table that maintenance or an undo operates on."""

from dataclasses import dataclass

from pyiceberg.table import Table

from orca_core.commit.history import CommitHistory
from orca_core.errors import NoSuchDataset
from orca_core.iceberg.table_handle import TableHandle
from orca_core.run import LakeResources
from orca_core.state.recorder import SqlCommitLog
from orca_core.state.snapshot_store import SnapshotStore


@dataclass(frozen=True)
class MaintainedTable:
    """A table handle that is bound to one UUID, so that a re-created table is rejected."""

    resources: LakeResources
    dataset: str
    table_uuid: str

    @property
    def handle(self) -> TableHandle:
        return TableHandle(self.resources.catalog, self.dataset)

    @property
    def store(self) -> SnapshotStore:
        return SnapshotStore(self.resources.state, self.dataset, self.table_uuid)

    def load_table(self) -> Table:
        return self.validate_table(self.handle.load_table())

    def validate_table(self, table: Table | None) -> Table:
        if table is None or str(table.metadata.table_uuid) != self.table_uuid:
            raise NoSuchDataset(f"{self.dataset} has been dropped or renamed.")
        return table

    def load_history(self) -> CommitHistory:
        return CommitHistory(self.load_table(), self.dataset, SqlCommitLog(self.resources.state))

    def resolve_intents(self) -> None:
        """Records the outcome of dead writers' commits, before expiry removes the evidence."""
        if intents := self.store.find_pending_intents():
            self.store.resolve_intents(*self.load_history().classify_intents(intents))
