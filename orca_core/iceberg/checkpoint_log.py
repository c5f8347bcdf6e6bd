"""Stores named values with a table's commits.

A value is in the summary of the snapshot that set it, which follows rollbacks, and in a table
property, which survives snapshot expiry.
"""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from pyiceberg.serializers import FromInputFile
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot

from orca_core.errors import CannotTell, StorageError
from orca_core.iceberg import nessie
from orca_core.iceberg.file_io import translate_storage_errors
from orca_core.iceberg.manifests import ManifestIndex
from orca_core.iceberg.snapshot_log import (
    find_snapshot,
    get_ancestors,
    get_position,
    get_summary_properties,
    parse_commit,
)
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.checkpoint import CheckpointEntry, dump_json
from orca_core.model.commits import CommitRecord
from orca_core.model.summary import get_property, get_property_key
from orca_core.model.visibility import CommitStatus

_PROPERTY_PREFIX = "orca.checkpoint."
_VERIFIED_PROPERTY = "orca.checkpoints-verified"
"""A snapshot of another engine as of which the properties record every rollback."""
_OWN_FILE_NAME = re.compile(r"/[0-9a-f]{32}-\d{5}[-.][^/]*$")


class CheckpointLog:
    """The current entries of one loaded table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._newest_snapshots: dict[str, Snapshot] = {}
        self._parsed_entries: dict[int, Mapping[str, CheckpointEntry]] = {}

    def list_names(self) -> list[str]:
        keys = (key for key in self._table.properties if key.startswith(_PROPERTY_PREFIX))
        return sorted(key.removeprefix(_PROPERTY_PREFIX) for key in keys)

    def get_entry(self, name: str) -> CheckpointEntry:
        entry = self.get_entry_to_overwrite(name)
        if not entry.is_unknown:
            return entry
        dataset = ".".join(self._table.name())
        if entry.snapshot_id is None or entry.snapshot_id in self._ancestors:
            raise CannotTell(
                f'The checkpoint "{name}" of {dataset} was rolled back, and the snapshots that '
                "hold its earlier value have been expired. Set it with `orca checkpoint`, or run "
                "a full refresh."
            )
        raise CannotTell(
            f"Orca can't determine whether snapshot {entry.snapshot_id}, which set the checkpoint "
            f'"{name}" to {entry.text}, was rolled back: the snapshots around it have been '
            "expired, and its files are no longer live. Look for its rows in the table, call "
            f'lake.settle("{dataset}", {entry.snapshot_id}, made=True) or made=False, and run the '
            "step again. Or run a full refresh."
        )

    def get_entry_to_overwrite(self, name: str) -> CheckpointEntry:
        """Like `get_entry`, but the result may be `is_unknown`."""
        if (entry := self._get_stored_entry(name)) is None:
            return CheckpointEntry()
        if entry.snapshot_id in self._ancestors:
            return entry if self._is_head_newest else self._find_in_ancestry(name) or entry
        return self._find_in_ancestry(name) or self._apply_rollbacks(name, entry)

    def has_text(self, name: str, text: str | None) -> bool:
        entry = self.get_entry_to_overwrite(name)
        return entry.text == text and not entry.is_unknown

    def build_entries(self, texts: Mapping[str, str | None]) -> dict[str, CheckpointEntry]:
        """Returns the next version of each entry, for a snapshot's summary."""
        version = secrets.token_hex(8)
        return {
            name: CheckpointEntry(text, version, previous=self.get_entry_to_overwrite(name))
            for name, text in texts.items()
        }

    def plan_commit_repairs(self) -> dict[str, str]:
        """Returns the properties that must record any rollback along with Orca's next snapshot."""
        may_be_rolled_back = self.list_names() and (
            len(self._ancestors) < len(self._table.metadata.snapshots) or not self._is_verified
        )
        return self._plan_entry_repairs() if may_be_rolled_back else {}

    def plan_repairs(self) -> dict[str, str]:
        """Returns the properties that stand in for the history that an expiry or a clone drops."""
        repairs, head = self._plan_entry_repairs(), self._table.current_snapshot()
        if head and self.list_names() and not self._is_verified_at(head):
            repairs[_VERIFIED_PROPERTY] = str(head.snapshot_id)
        return repairs

    def plan_settlement(self, snapshot_id: int, is_applied: bool) -> dict[str, str]:
        """Returns the properties that resolve the unknown entries of a snapshot, if it has any."""
        entries = {
            name: replace(entry, is_unknown=False)
            if is_applied
            else self._apply_rollbacks(name, entry.previous)
            for name in self.list_names()
            if (entry := self.get_entry_to_overwrite(name)).is_unknown
            and entry.snapshot_id == snapshot_id
        }
        return self.plan_repairs() | _encode_entries(entries) if entries else {}

    def _plan_entry_repairs(self) -> dict[str, str]:
        repairs = {}
        for name in self.list_names():
            new, old = self.get_entry_to_overwrite(name), self._get_stored_entry(name)
            if old and (new.snapshot_id, new.is_unknown) != (old.snapshot_id, old.is_unknown):
                repairs[name] = new
        return _encode_entries(repairs)

    def _get_stored_entry(self, name: str) -> CheckpointEntry | None:
        text = self._table.properties.get(_PROPERTY_PREFIX + name)
        return None if text is None else CheckpointEntry.from_json(json.loads(text))

    def _find_in_ancestry(self, name: str) -> CheckpointEntry | None:
        """All calls share one walk, which goes only as far as they need."""
        while name not in self._newest_snapshots:
            if (snapshot := next(self._unvisited_ancestors, None)) is None:
                return None
            if text := get_property(get_summary_properties(snapshot), "checkpoints"):
                for other_name in json.loads(text):
                    self._newest_snapshots.setdefault(other_name, snapshot)
        return self._parse_entries(self._newest_snapshots[name]).get(name)

    def _parse_entries(self, snapshot: Snapshot) -> Mapping[str, CheckpointEntry]:
        if snapshot.snapshot_id not in self._parsed_entries:
            record = parse_commit(self._table, "", snapshot)
            self._parsed_entries[snapshot.snapshot_id] = _locate_entries(record) if record else {}
        return self._parsed_entries[snapshot.snapshot_id]

    def _apply_rollbacks(self, name: str, entry: CheckpointEntry | None) -> CheckpointEntry:
        """Returns `entry`, or else the newest of its predecessors that wasn't rolled back."""
        while entry:
            if (status := self._get_status(entry)) is not CommitStatus.NOT_APPLIED:
                return replace(entry, is_unknown=status is CommitStatus.UNKNOWN)
            snapshot = find_snapshot(self._table, entry.snapshot_id or 0)
            entry = ((snapshot and self._parse_entries(snapshot).get(name)) or entry).previous
        return CheckpointEntry(is_unknown=True)

    def _get_status(self, entry: CheckpointEntry) -> CommitStatus:
        """For an entry whose snapshot isn't an ancestor, which may only have been expired."""
        stored_status = CommitStatus.UNKNOWN if entry.is_unknown else CommitStatus.APPLIED
        if entry.snapshot_id is None:
            return stored_status
        if not self._ancestors:
            return CommitStatus.NOT_APPLIED
        oldest = next(reversed(self._ancestors.values()))
        expired_ancestors = [] if self._is_verified else self._expired_ancestors
        for ancestor in (oldest, *expired_ancestors):
            if entry.snapshot_id in (ancestor.snapshot_id, ancestor.parent_snapshot_id):
                return CommitStatus.APPLIED
            is_sibling = entry.parent_id and entry.parent_id == ancestor.parent_snapshot_id
            if is_sibling or entry.position >= get_position(ancestor):
                return CommitStatus.NOT_APPLIED
        has_evidence = (
            self._is_verified
            or any(map(self._is_verified_at, expired_ancestors))
            # Nessie's rollback restores the table's properties too.
            or nessie.hides_history(self._table)
            or self._has_live_files(entry)
        )
        return stored_status if has_evidence else CommitStatus.UNKNOWN

    def _has_live_files(self, entry: CheckpointEntry) -> bool:
        """Returns whether the table has a file of the entry's commit, or of Orca's later one."""
        snapshot_ids, sequences, own_sequence = self._live_file_origins
        # Java's compaction gives its output the sequence number of the snapshot that it read.
        return entry.snapshot_id in snapshot_ids or (
            entry.position > 0 and (entry.position in sequences or entry.position < own_sequence)
        )

    def _is_verified_at(self, snapshot: Snapshot) -> bool:
        """Orca's commit records any rollback that came before it."""
        return get_property_key("step") in get_summary_properties(snapshot) or (
            str(snapshot.snapshot_id) == self._table.properties.get(_VERIFIED_PROPERTY)
        )

    @cached_property
    def _is_verified(self) -> bool:
        return any(map(self._is_verified_at, self._ancestors.values()))

    @cached_property
    def _live_file_origins(self) -> tuple[set[int | None], set[int | None], int]:
        """The snapshot ids and sequence numbers of live files, and the highest of Orca's files."""
        index = ManifestIndex(TableConfig.from_table(self._table), self._table.current_snapshot())
        entries = index.read_live_entries(index.manifests)
        own_entries = (e for e in entries if _OWN_FILE_NAME.search(e.data_file.file_path))
        return (
            {entry.snapshot_id for entry in entries},
            {entry.sequence_number for entry in entries},
            max((entry.sequence_number or 0 for entry in own_entries), default=0),
        )

    @cached_property
    def _unvisited_ancestors(self) -> Iterator[Snapshot]:
        return iter(self._ancestors.values())

    @cached_property
    def _expired_ancestors(self) -> list[Snapshot]:
        """The ancestry back to Orca's last commit, as far as earlier metadata files show it."""
        oldest, ancestors = next(reversed(self._ancestors.values())), list[Snapshot]()
        for log_entry in reversed(self._table.metadata.metadata_log):
            location = log_entry.metadata_file
            try:
                with translate_storage_errors(location):
                    metadata = FromInputFile.table_metadata(self._table.io.new_input(location))
            except StorageError as error:
                if isinstance(error.__cause__, FileNotFoundError):
                    break
                raise
            snapshots = {snapshot.snapshot_id: snapshot for snapshot in metadata.snapshots}
            # PyIceberg's expiry clears the parent id, so the earlier copy is used.
            oldest = snapshots.get(oldest.snapshot_id, oldest)
            while parent := snapshots.get(oldest.parent_snapshot_id or 0):
                ancestors.append(oldest := parent)
            if any(map(self._is_verified_at, ancestors)):
                break
        return ancestors

    @cached_property
    def _ancestors(self) -> dict[int, Snapshot]:
        return get_ancestors(self._table)

    @cached_property
    def _is_head_newest(self) -> bool:
        metadata = self._table.metadata
        newest = max(metadata.snapshots, key=lambda snapshot: snapshot.timestamp_ms, default=None)
        return newest is None or newest.snapshot_id == metadata.current_snapshot_id


def build_checkpoint_properties(record: CommitRecord) -> dict[str, str]:
    """Returns the table properties that must be committed with a snapshot."""
    return _encode_entries(_locate_entries(record))


def _encode_entries(entries: Mapping[str, CheckpointEntry]) -> dict[str, str]:
    return {_PROPERTY_PREFIX + name: dump_json(entry.to_json()) for name, entry in entries.items()}


def _locate_entries(record: CommitRecord) -> dict[str, CheckpointEntry]:
    """A summary is written before its snapshot has an id."""
    snapshot = record.snapshot
    return {
        name: replace(
            entry,
            snapshot_id=snapshot.snapshot_id,
            parent_id=record.parent_id,
            position=snapshot.position,
        )
        for name, entry in record.summary.checkpoints.items()
    }
