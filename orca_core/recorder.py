"""What an attempt needs from the state database. These base classes record nothing."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from orca_core.model.commits import CommitRecord, WriterStatus
from orca_core.model.identity import AttemptIdentity
from orca_core.model.snapshots import ReadCoverage, TableSnapshot

if TYPE_CHECKING:
    from orca_core.state import State


class SnapshotExpiringError(Exception):
    """Maintenance has marked for expiry the snapshot that was about to be pinned."""


class CommitLog:
    """Queries for the recorded commits and intents of a table."""

    def find_related_commits(
        self, table_uuid: str, identity: AttemptIdentity
    ) -> list[CommitRecord]:
        """Returns all that can affect the attempt's next write."""
        return []

    def find_commits(self, table_uuid: str, snapshot_ids: Collection[int]) -> list[CommitRecord]:
        return []

    def find_compactions(self, table_uuid: str) -> list[CommitRecord]:
        """Returns Orca's compactions, newest first."""
        return []

    def get_writer_status(self, record: CommitRecord) -> WriterStatus | None:
        return None


class Recorder:
    """Records an attempt's reads and commits, and fences it. This one permits everything."""

    @property
    def commit_log(self) -> CommitLog:
        return CommitLog()

    def get_state_and_attempt_id(self) -> tuple[State, str] | None:
        """Returns where the attempt is recorded, for lineage queries."""
        return None

    def load_pins(self) -> list[TableSnapshot]:
        """Returns the snapshots that the step's earlier attempts read."""
        return []

    def load_released_pins(self) -> list[TableSnapshot]:
        """Returns the pins that an earlier attempt released after a `ConcurrentWrite`."""
        return []

    def record_read(
        self, snapshot: TableSnapshot, coverage: ReadCoverage, *, allow_expiring_snapshot: bool
    ) -> TableSnapshot:
        """Records a read of the step's pin on a table, and returns the pin.

        `snapshot` becomes the pin if there is none. Raises `SnapshotExpiringError` if maintenance
        has marked it, unless `allow_expiring_snapshot`.
        """
        return snapshot

    def release_pin(self, pin: TableSnapshot) -> None:
        """Lets the step's next read of the table pin its current snapshot."""

    def retain_snapshots(self, snapshots: Sequence[TableSnapshot]) -> bool:
        """Protects snapshots of one table from expiry. Returns False if any is already marked."""
        return True

    def record_intent(self, record: CommitRecord, revoked: Collection[CommitRecord] = ()) -> bool:
        """Sends a heartbeat, and records a commit that is about to be requested.

        The commits in `revoked` can no longer be acknowledged afterwards. Returns False, and
        records nothing, if one of them has been.
        """
        return True

    def resolve_intents(
        self, committed: Collection[CommitRecord], aborted: Collection[CommitRecord]
    ) -> None:
        """Records the result of intents, as the table shows it."""

    def record_skipped_write(self, winners: Collection[CommitRecord], keys: Sequence[str]) -> None:
        """Records that rows of `keys` were not written because of later runs' commits."""

    def fence(self) -> None:
        """Raises `Fenced` unless the attempt may still commit."""

    def record_commits(self, commits: Sequence[tuple[TableSnapshot, CommitRecord | None]]) -> bool:
        """Records and acknowledges the snapshots that the attempt made or recognised.

        Returns False, and acknowledges nothing, if another attempt has revoked one of them.
        """
        return True

    def record_rejected_write(self, dataset: str, location: str, paths: Sequence[str]) -> bool:
        """Returns whether the files were recorded, so that maintenance will delete them."""
        return False
