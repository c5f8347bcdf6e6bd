"""The state that renaming or dropping a table reads and changes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from orca_core.errors import RunBusy
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.state import schema
from orca_core.state.database import NOW, State, insert_if_absent
from orca_core.state.lease_store import IS_FRESH
from orca_core.state.lineage_store import execute_in_batches
from orca_core.state.pin_store import lock_dataset
from orca_core.state.schema import (
    attempts,
    commits,
    declarations,
    dropped_tables,
    leases,
    pins,
    reads,
    snapshots,
    steps,
    writes,
)


@dataclass(frozen=True)
class DatasetStore:
    """The records of one table under one name, which earlier tables may have had too."""

    state: State
    dataset: str
    table_uuid: str

    def validate_table_is_idle(self, action: str) -> None:
        """Raises `RunBusy` if a live attempt has pinned or written the table."""
        has_pin = sa.exists().where(pins.c.step == steps.c.id, pins.c.table_uuid == self.table_uuid)
        has_write = sa.exists().where(
            writes.c.attempt == attempts.c.id, writes.c.table_uuid == self.table_uuid
        )
        query = (
            sa.select(steps.c.run, steps.c.name)
            .join_from(leases, attempts, attempts.c.lease == leases.c.id)
            .join(steps, steps.c.id == attempts.c.step)
            .where(IS_FRESH, attempts.c.outcome == "running", has_pin | has_write)
        )
        if row := self.state.read(lambda db: db.execute(query).first()):
            raise RunBusy(
                f'Step "{row.name}" of run {row.run} is using {self.dataset}. Nothing was changed. '
                f"Wait for the step to end, then {action} the table."
            )

    def has_records(self) -> bool:
        query = sa.union_all(
            *(
                sa.select(sa.literal(1)).where(self._has_name_and_uuid(table))
                for table in (snapshots, writes)
            )
        )
        return self.state.read(lambda db: db.scalar(query.limit(1))) is not None

    def find_derived_datasets(self) -> list[str]:
        """Returns the other datasets that an attempt committed to after reading the table."""
        query = (
            sa.select(commits.c.dataset)
            .join_from(reads, commits, commits.c.attempt == reads.c.attempt)
            .where(self._has_name_and_snapshot(reads), commits.c.dataset.not_in(["", self.dataset]))
        )
        return sorted(self.state.read(lambda db: db.scalars(query.distinct()).all()))

    def rename_records(self, new_dataset: str, location: str, *, is_name_free: bool) -> None:
        """Moves the table's records to `new_dataset`, in one transaction. Idempotent.

        Without `is_name_free`, another table has the old name, and keeps its declarations.
        """

        def rename_rows(db: sa.Connection, table: sa.Table, where: sa.ColumnElement[bool]) -> None:
            db.execute(table.update().where(where).values(dataset=new_dataset))

        def rename_all_rows(db: sa.Connection) -> None:
            for dataset in sorted((self.dataset, new_dataset)):
                lock_dataset(db, dataset)
            for table in reads, commits, pins:
                # A table that didn't exist yet was pinned by its name.
                is_empty = (table.c.snapshot == EMPTY_SNAPSHOT_ID) & table.c.location.in_(
                    [location, self.dataset] if is_name_free else [location]
                )
                is_renamed = self._has_name_and_snapshot(table) | (
                    (table.c.dataset == self.dataset) & is_empty
                )
                rename_rows(db, table, is_renamed)
            # A step may have read the new name since the catalog's rename.
            duplicates = snapshots.c.snapshot.in_(self._select_snapshot_ids())
            db.execute(snapshots.delete().where(snapshots.c.dataset == new_dataset, duplicates))
            for table in schema.metadata.sorted_tables:
                if "dataset" in table.c and "table_uuid" in table.c:
                    rename_rows(db, table, self._has_name_and_uuid(table))
            rejected = schema.rejected_writes
            is_rejected = (rejected.c.dataset == self.dataset) & (rejected.c.location == location)
            rename_rows(db, rejected, is_rejected)
            if is_name_free:
                self._rename_declarations(db, new_dataset)

        self.state.write(rename_all_rows, durable=True)

    def record_drop(self, metadata_location: str) -> None:
        """Call it before the catalog's drop, which loses the location of the table's metadata."""

        def insert_record(db: sa.Connection) -> None:
            self._delete_drop_record(db)
            row = {"table_uuid": self.table_uuid, "dataset": self.dataset}
            db.execute(
                dropped_tables.insert().values(dropped=NOW),
                {**row, "metadata_location": metadata_location},
            )

        self.state.write(insert_record, durable=True)

    def delete_drop_record(self) -> None:
        self.state.write(self._delete_drop_record)

    def _delete_drop_record(self, db: sa.Connection) -> None:
        db.execute(dropped_tables.delete().where(dropped_tables.c.table_uuid == self.table_uuid))

    def _rename_declarations(self, db: sa.Connection, new_dataset: str) -> None:
        has_old_name = declarations.c.dataset == self.dataset
        for row in db.execute(sa.select(declarations).where(has_old_name)).all():
            db.execute(insert_if_absent(declarations), {**row._asdict(), "dataset": new_dataset})
        db.execute(declarations.delete().where(has_old_name))

    def _has_name_and_uuid(self, table: sa.FromClause) -> sa.ColumnElement[bool]:
        return (table.c.dataset == self.dataset) & (table.c.table_uuid == self.table_uuid)

    def _has_name_and_snapshot(self, table: sa.Table) -> sa.ColumnElement[bool]:
        return (table.c.dataset == self.dataset) & table.c.snapshot.in_(self._select_snapshot_ids())

    def _select_snapshot_ids(self) -> sa.Select[tuple[int]]:
        recorded = snapshots.alias()
        return sa.select(recorded.c.snapshot).where(self._has_name_and_uuid(recorded))


def find_dropped_tables(state: State, dataset: str) -> Sequence[tuple[str, str]]:
    """Returns the UUID and metadata location of each one that has files, newest first."""
    query = (
        sa.select(dropped_tables.c.table_uuid, dropped_tables.c.metadata_location)
        .where(dropped_tables.c.dataset == dataset)
        .order_by(dropped_tables.c.dropped.desc())
    )
    return state.read(lambda db: db.execute(query).tuples().all())


def find_newest_snapshot(db: sa.Connection, dataset: str, snapshot_ids: Collection[int]) -> int:
    """Returns the last of `snapshot_ids` in the table's order, even if it has been expired."""
    query = sa.select(snapshots.c.sequence, snapshots.c.timestamp_ms, snapshots.c.snapshot).where(
        snapshots.c.dataset == dataset,
        snapshots.c.snapshot.in_(sa.bindparam("ids", expanding=True)),
    )
    return int(max(map(tuple, execute_in_batches(db, query, snapshot_ids)))[-1])


def find_current_name(state: State, dataset: str, table_uuid: str) -> str:
    """Returns the name of the table that was called `dataset`, after any renames."""
    query = sa.select(snapshots.c.dataset).where(snapshots.c.table_uuid == table_uuid).distinct()
    names = state.read(lambda db: db.scalars(query).all())
    return dataset if dataset in names or not names else str(names[0])
