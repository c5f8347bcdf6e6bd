"""Every error that Orca raises. A message says what happened, to what, and what to do."""

from orca_core.redaction import redact_secrets


class OrcaError(Exception):
    """The base of all of Orca's errors."""

    retryable = False
    """Whether another attempt, with nothing changed, might succeed."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_secrets(message))


class InvalidOption(OrcaError):
    """An argument, a name or a piece of configuration isn't valid."""


class UndeclaredDataset(OrcaError):
    """A step used a dataset that it didn't declare."""


class NoSuchDataset(OrcaError):
    """A dataset that was read doesn't exist."""


class UnsupportedTable(OrcaError):
    """A table uses an Iceberg feature that Orca can't handle safely."""


class SchemaMismatch(OrcaError):
    """The rows' columns, types or values don't fit the table."""


class InvalidPartition(OrcaError):
    """Partition keys don't define a set of the table's rows."""


class RowsOutsidePartition(OrcaError):
    """An output has rows that belong to none of the step's partitions."""


class InvalidUpsert(OrcaError):
    """An upsert's keys are null or not unique."""


class UnsafeReplace(OrcaError):
    """A replace would remove rows that aren't the step's to replace."""


class PinGone(OrcaError):
    """The table or snapshot that a step is pinned to no longer exists."""


class RerunMismatch(OrcaError):
    """A rerun writes other rows than a prior commit, and `on_rerun` doesn't say which to keep."""


class ConcurrentWrite(OrcaError):
    """Another commit changed rows that the step read from the table that it writes."""

    retryable = True


class CheckFailed(OrcaError):
    """A blocking check rejected the staged rows. Nothing was committed."""


class CannotReadChanges(OrcaError):
    """An incremental read can't be served: rows were removed, or its offset has been expired."""


class CannotSupersede(OrcaError):
    """A prior commit must be superseded, but its rows can't be removed."""


class CannotTell(OrcaError):
    """The table's history no longer shows whether a commit is in it, or what it wrote."""


class CannotUndo(OrcaError):
    """A run's commits can't be reverted without changing later commits' rows."""


class NewerState(OrcaError):
    """The state database belongs to a later release."""


class Fenced(OrcaError):
    """The attempt may no longer commit."""


class RunBusy(OrcaError):
    """Another live process owns the run."""

    retryable = True


class StateUnavailable(OrcaError):
    """The state database didn't respond in time."""

    retryable = True


class StorageError(OrcaError):
    """The catalog or the file store failed or rejected a request."""

    retryable = True


class CommitFailed(OrcaError):
    """The commit conflicted with other writers until its timeout. Nothing was committed."""

    retryable = True


class CommitUnknown(OrcaError):
    """The catalog never confirmed the commit. The next attempt determines its outcome."""

    retryable = True
