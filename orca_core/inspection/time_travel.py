"""Resolves `as_of`, which names a snapshot, a run or a time, to a snapshot of one table."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from functools import partial
from numbers import Integral

from pyiceberg.table import Table

from orca_core.errors import InvalidOption, PinGone
from orca_core.iceberg.nessie import format_missing_snapshot_cause
from orca_core.iceberg.snapshot_log import find_snapshot
from orca_core.model.lineage import SnapshotRef
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID
from orca_core.state import State, dataset_store, lineage_store, run_history_store

type AsOf = int | str | date
"""A snapshot id, a run or a time. The prefixes `snapshot:`, `run:` and `time:` say which."""

_MAX_TEXT_LENGTH = 200


@dataclass(frozen=True)
class _Interpretation:
    spelling: str
    """The value of `as_of` that has only this meaning."""
    snapshot_id: int | None
    """None if the table's history no longer shows it."""


def resolve_snapshot_id(
    state: State, table: Table, dataset: str, as_of: AsOf, parameter: str = "as_of"
) -> int:
    """Returns the snapshot that every interpretation of `as_of` gives, or `EMPTY_SNAPSHOT_ID`."""
    if isinstance(as_of, bool) or not isinstance(as_of, Integral | str | date):
        raise InvalidOption(f"{parameter} must be a snapshot id, a run or a time, got {as_of!r}.")
    text = f"time:{as_of.isoformat()}" if isinstance(as_of, date) else str(as_of).strip()
    interpretations = list(_Resolver(state, table, dataset).iter_interpretations(text))
    if not interpretations:
        raise InvalidOption(
            f"{parameter} must be a snapshot of {dataset}, a run, or an ISO 8601 time such as "
            f"2026-07-01T09:30Z, got {str(as_of)!r}. `orca commits` and `orca runs` list the ids."
        )
    if len({meaning.snapshot_id for meaning in interpretations}) > 1:
        choices = ", ".join(dict.fromkeys(meaning.spelling for meaning in interpretations))
        raise InvalidOption(
            f"{parameter} {str(as_of)!r} is ambiguous: its meanings give different snapshots of "
            f"{dataset}. Use one of {choices}."
        )
    snapshot_id = interpretations[0].snapshot_id
    if snapshot_id == EMPTY_SNAPSHOT_ID or (snapshot_id and find_snapshot(table, snapshot_id)):
        return snapshot_id
    raise PinGone(
        f"{dataset} has no snapshot as of {as_of}. The table didn't exist yet, or the snapshot "
        f"{format_missing_snapshot_cause(table)}. `orca commits` lists the snapshots that remain."
    )


@dataclass(frozen=True)
class _Resolver:
    state: State
    table: Table
    dataset: str

    def iter_interpretations(self, text: str) -> Iterator[_Interpretation]:
        parsers = {
            "snapshot": self._parse_snapshot,
            "run": self._parse_run,
            "time": self._parse_time,
        }
        if len(text) > _MAX_TEXT_LENGTH:
            return
        prefix, _, value = text.partition(":")
        if prefix in parsers:
            yield from parsers[prefix](value.strip())
            return
        for parse_value in parsers.values():
            yield from parse_value(text)

    def _parse_snapshot(self, text: str) -> Iterator[_Interpretation]:
        digits = text.removeprefix("-")
        if not digits.isdecimal() or abs(int(text)) >= 2**63:
            return
        ref = SnapshotRef(self.dataset, int(text))
        if find_snapshot(self.table, ref.snapshot) or self.state.read(
            lambda db: lineage_store.is_snapshot_recorded(db, ref)
        ):
            yield _Interpretation(f"snapshot:{text}", ref.snapshot)

    def _parse_run(self, text: str) -> Iterator[_Interpretation]:
        """A run means its last commit, or else its pin, or else the time of its last attempt."""
        for run in self.state.read(lambda db: run_history_store.find_run_numbers(db, text)):
            attempts = self.state.read(partial(run_history_store.list_attempts, run=run))
            outputs = {ref for attempt in attempts for ref in attempt.outputs}
            inputs = {ref for attempt in attempts for ref in attempt.inputs}
            if committed_ids := self._select_snapshot_ids(outputs):
                yield _Interpretation(f"run:{run}", self._find_newest(committed_ids))
            elif pinned_ids := self._select_snapshot_ids(inputs):
                for pinned_id in sorted(pinned_ids):
                    spelling = f"snapshot:{pinned_id}" if len(pinned_ids) > 1 else f"run:{run}"
                    yield _Interpretation(spelling, pinned_id)
            elif attempts:
                ended = max(attempt.ended or attempt.started for attempt in attempts)
                yield _Interpretation(f"run:{run}", self._find_at(datetime.fromisoformat(ended)))

    def _parse_time(self, text: str) -> Iterator[_Interpretation]:
        """A date may mean the start or end of the day, and a naive time may be local or UTC."""
        times: list[datetime] = []
        with suppress(ValueError):
            times = [datetime.fromisoformat(text)]
            times.append(datetime.combine(date.fromisoformat(text), time(23, 59, 59, 999_000)))
        instants = [moment for moment in times if moment.tzinfo]
        for moment in (moment for moment in times if not moment.tzinfo):
            instants.append(moment.replace(tzinfo=UTC))
            # A local time occurs twice when daylight saving time ends.
            with suppress(OverflowError, ValueError):
                instants += [moment.replace(fold=fold).astimezone() for fold in (0, 1)]
        for instant in instants:
            yield _Interpretation(instant.isoformat(), self._find_at(instant))

    def _select_snapshot_ids(self, refs: set[SnapshotRef]) -> set[int]:
        return {ref.snapshot for ref in refs if ref.dataset == self.dataset}

    def _find_newest(self, snapshot_ids: set[int]) -> int | None:
        return self.state.read(
            lambda db: dataset_store.find_newest_snapshot(db, self.dataset, snapshot_ids)
        )

    def _find_at(self, instant: datetime) -> int | None:
        timestamp_ms = round(instant.timestamp() * 1000, 3)
        metadata = self.table.metadata
        earlier = [entry for entry in metadata.snapshot_log if entry.timestamp_ms <= timestamp_ms]
        later = [entry for entry in metadata.snapshot_log if entry.timestamp_ms > timestamp_ms]
        if not earlier:
            return None if metadata.snapshots else EMPTY_SNAPSHOT_ID
        # PyIceberg's expiry leaves gaps in the log. An expired snapshot may have been current.
        successor = find_snapshot(self.table, later[0].snapshot_id) if later else None
        if successor and successor.timestamp_ms > earlier[-1].timestamp_ms:
            parent_id = successor.parent_snapshot_id
            if parent_id is None or not find_snapshot(self.table, parent_id):
                return None
        return earlier[-1].snapshot_id
