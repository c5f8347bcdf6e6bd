"""The files of rows that a check rejected."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from orca_core.state.database import NOW, State
from orca_core.state.schema import attempts, rejected_writes, steps


@dataclass(frozen=True)
class RejectedWrite:
    attempt_id: str
    dataset: str
    location: str
    """The location of the table, which may never have been created."""
    paths: list[str]


@dataclass(frozen=True)
class RejectedStore:
    state: State

    def add_record(
        self, attempt_id: str, dataset: str, location: str, paths: Sequence[str]
    ) -> None:
        """Adds to the paths of any earlier rejection in the same attempt."""
        this_write = _select_write(attempt_id, dataset)

        def upsert_record(db: sa.Connection) -> None:
            earlier_paths = db.scalar(sa.select(rejected_writes.c.paths).where(this_write)) or []
            db.execute(rejected_writes.delete().where(this_write))
            row = {"attempt": attempt_id, "dataset": dataset, "location": location}
            all_paths = list(dict.fromkeys([*earlier_paths, *paths]))
            db.execute(rejected_writes.insert().values(**row, paths=all_paths, rejected=NOW))

        self.state.write(upsert_record)

    def find_paths(self, dataset: str, run_number: int) -> list[str] | None:
        """Returns the files of each step's last rejection in a run, or None if there was none."""
        query = (
            sa.select(steps.c.id, rejected_writes.c.paths)
            .join_from(rejected_writes, attempts, attempts.c.id == rejected_writes.c.attempt)
            .join(steps, steps.c.id == attempts.c.step)
            .where(rejected_writes.c.dataset == dataset, steps.c.run == run_number)
            .order_by(attempts.c.number)
        )
        paths_by_step = self.state.read(lambda db: dict(db.execute(query).tuples().all()))
        return (
            [path for paths in paths_by_step.values() for path in paths] if paths_by_step else None
        )

    def find_expired(
        self, older_than_seconds: float, dataset: str | None = None
    ) -> list[RejectedWrite]:
        columns = rejected_writes.c
        query = sa.select(columns.attempt, columns.dataset, columns.location, columns.paths).where(
            columns.rejected <= NOW - older_than_seconds
        )
        if dataset is not None:
            query = query.where(columns.dataset == dataset)
        return self.state.read(lambda db: [RejectedWrite(*row) for row in db.execute(query)])

    def delete_records(self, writes: Collection[RejectedWrite]) -> None:
        def delete_rows(db: sa.Connection) -> None:
            for write in writes:
                condition = _select_write(write.attempt_id, write.dataset)
                db.execute(rejected_writes.delete().where(condition))

        self.state.write(delete_rows)


def _select_write(attempt_id: str, dataset: str) -> sa.ColumnElement[bool]:
    return (rejected_writes.c.attempt == attempt_id) & (rejected_writes.c.dataset == dataset)
