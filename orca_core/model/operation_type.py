"""The operations that Orca commits, and their traits."""

from enum import StrEnum


class OperationType(StrEnum):
    """The values are stored, in `orca.kind` and `orca_writes.kind`."""

    APPEND = "append"
    REPLACE = "replace"
    UPSERT = "upsert"
    DELETE = "delete"
    COMPACT = "compact"
    UNDO = "undo"

    @property
    def is_maintenance(self) -> bool:
        """Whether Orca itself runs it, so that it adds no step's rows."""
        return self in (OperationType.COMPACT, OperationType.UNDO)

    @property
    def replaces_scope(self) -> bool:
        """Whether it overwrites every row in its scope, even when it adds none."""
        return self is OperationType.REPLACE

    @property
    def is_incremental(self) -> bool:
        """Whether a later run of its step leaves its changes in the table."""
        return not self.is_maintenance and not self.replaces_scope

    @property
    def is_ordered(self) -> bool:
        """Whether it overwrites rows, so that the run that started later must win."""
        return self in (OperationType.REPLACE, OperationType.UPSERT, OperationType.DELETE)

    @property
    def is_retractable(self) -> bool:
        """Whether removing its output files removes its rows and no others."""
        return self in (OperationType.APPEND, OperationType.REPLACE)
