"""A step's position in its sources: its checkpoint, and the offsets of its incremental reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from pyiceberg.table import Table
from pyiceberg.table.refs import MAIN_BRANCH
from pyiceberg.table.update import AssertRefSnapshotId, SetPropertiesUpdate

from orca_core.commit.session import CommitSession
from orca_core.errors import CannotUndo, CommitFailed, ConcurrentWrite, InvalidOption
from orca_core.iceberg import catalog_client
from orca_core.iceberg.catalog_client import CommitConflictError, CommitStateUnknownError
from orca_core.iceberg.checkpoint_log import CheckpointLog
from orca_core.iceberg.environment_catalog import open_table_handle
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.checkpoint import (
    COMPLETION_PREFIX,
    OFFSET_PREFIX,
    CheckpointEntry,
    decode_checkpoint,
    decode_offset,
    encode_offset,
)
from orca_core.model.commits import CommitRecord
from orca_core.model.partitions import format_partition_keys
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, TableSnapshot

if TYPE_CHECKING:
    from orca_core.ctx import Ctx

_VALUE_PREFIX = "value:"


@dataclass(frozen=True)
class Offset:
    """The last snapshot of `source` that a table's partition has consumed."""

    source: str
    partition: str
    snapshot: TableSnapshot


def get_value_names(keys: Sequence[str]) -> list[str]:
    return [_VALUE_PREFIX + quote(key, safe="") for key in keys or [""]]


def get_offset_names(source: str, keys: Sequence[str]) -> list[str]:
    prefix = f"{OFFSET_PREFIX}{quote(source, safe='')}:"
    return [prefix + quote(key, safe="") for key in keys or [""]]


def load_checkpoint_text(table: Table, name: str) -> str | None:
    return CheckpointLog(table).get_entry(name).text


def load_checkpoints(table: Table) -> dict[str, Any]:
    """Returns the checkpoint of each partition key, or of "" for a step without keys."""
    texts = _load_texts(table, _VALUE_PREFIX)
    return {unquote(key): decode_checkpoint(text) for key, text in texts.items()}


def load_offsets(table: Table) -> list[Offset]:
    offsets = []
    for name, text in _load_texts(table, OFFSET_PREFIX).items():
        source, key = map(unquote, name.split(":"))
        offsets.append(Offset(source, key, decode_offset(source, text)))
    return offsets


def plan_checkpoint_repairs(table: Table) -> dict[str, str]:
    return CheckpointLog(table).plan_repairs()


def settle_checkpoints(table: Table, snapshot_id: int, is_applied: bool) -> bool:
    """Records whether a snapshot's checkpoints are valid. Returns False if that was known."""
    if not (properties := CheckpointLog(table).plan_settlement(snapshot_id, is_applied)):
        return False
    head = {"ref": MAIN_BRANCH, "snapshot-id": table.metadata.current_snapshot_id}
    requirement = AssertRefSnapshotId.model_validate(head)
    try:
        catalog_client.commit_table(table, [requirement], [SetPropertiesUpdate(updates=properties)])
    except (CommitConflictError, CommitStateUnknownError) as error:
        raise CommitFailed(
            f"Snapshot {snapshot_id} of {'.'.join(table.name())} may not have been settled "
            f"({error}). Settle it again."
        ) from error
    return True


def read_checkpoint(session: CommitSession, handle: TableHandle) -> Any:
    names = get_value_names(session.identity.keys)
    staged_writes = session.transaction.get_writes(handle) if session.transaction else []
    for write in reversed(staged_writes):
        if names[0] in write.checkpoints:
            return decode_checkpoint(write.checkpoints[names[0]])
    return decode_checkpoint(_read_text(session, handle, names, "checkpoints"))


def read_offset(ctx: Ctx, source: str) -> TableSnapshot | None:
    """Returns the last snapshot of `source` that the step's output consumed, if any."""
    if not ctx.declared_writes or ctx.catalog is None:
        raise InvalidOption(
            f"{ctx} reads {source} incrementally, and declares no output to store its offset in. "
            "Declare the table that it writes, or read the whole table."
        )
    session = ctx.session
    handles = [
        open_table_handle(ctx.catalog, name, will_write=True) for name in ctx.declared_writes
    ]

    def read_texts(name: str) -> list[str]:
        names, description = get_offset_names(name, session.identity.keys), f"offsets in {source}"
        texts = (_read_text(session, handle, names, description) for handle in handles)
        return [text for text in texts if text is not None]

    with session.lock:
        texts = read_texts(source)
        for name in () if texts else _find_former_names(TableHandle(ctx.catalog, source), handles):
            texts += read_texts(name)
            session.staged_offsets |= dict.fromkeys(get_offset_names(name, session.identity.keys))
    # Without atomic transactions, only the table that is committed last has the offset.
    offsets = [decode_offset(source, text) for text in texts]
    return max(offsets, key=lambda offset: offset.position, default=None)


def stage_offset(ctx: Ctx, pin: TableSnapshot) -> None:
    """Makes the step's next commit record that it has consumed its source up to `pin`."""
    names = get_offset_names(pin.dataset, ctx.session.identity.keys)
    if pin.snapshot_id == EMPTY_SNAPSHOT_ID:
        ctx.session.staged_offsets.update(dict.fromkeys(names))
    else:
        ctx.session.staged_offsets.update(dict.fromkeys(names, encode_offset(pin)))


def validate_checkpoints_are_unchanged(
    session: CommitSession, handle: TableHandle, log: CheckpointLog
) -> None:
    for name, version in session.checkpoint_versions.get(str(handle), {}).items():
        if log.get_entry_to_overwrite(name).version != version:
            session.recorder.fence()
            subject = "checkpoint" if name.startswith(_VALUE_PREFIX) else "incremental offset"
            raise ConcurrentWrite(
                f"Another commit has changed the {subject} of {handle} since {session.identity} "
                "read it. Nothing was written. Run the step again: it will continue from there."
            )


def plan_checkpoint_undo(
    table: Table, records: Iterable[CommitRecord]
) -> dict[str, CheckpointEntry]:
    """Returns the entries from before `records`, which are given oldest first."""
    log, entries = CheckpointLog(table), dict[str, CheckpointEntry]()
    for record in reversed(list(records)):
        for name, entry in record.summary.checkpoints.items():
            if not name.startswith((_VALUE_PREFIX, OFFSET_PREFIX, COMPLETION_PREFIX)):
                continue
            if (entries.get(name) or log.get_entry(name)).version != entry.version:
                raise CannotUndo(
                    f"In {record.snapshot.dataset}, a later run has continued from the checkpoint "
                    f"of {record}, so those rows would never be loaded again."
                )
            entries[name] = entry.previous or CheckpointEntry()
    return entries


def _read_text(
    session: CommitSession, handle: TableHandle, names: Sequence[str], description: str
) -> str | None:
    """Reads the entries of all of the step's keys, and records their versions."""
    table = handle.load_table()
    is_ignored = session.is_full_refresh and not session.is_refreshed(str(handle))
    entries = [CheckpointEntry()] * len(names)
    if table:
        log = CheckpointLog(table)
        entries = list(map(log.get_entry_to_overwrite if is_ignored else log.get_entry, names))
    versions = session.checkpoint_versions.setdefault(str(handle), {})
    versions.update(zip(names, (entry.version for entry in entries), strict=True))
    if is_ignored:
        return None
    if len({entry.text for entry in entries}) > 1:
        raise InvalidOption(
            f"{session.identity} has {format_partition_keys(session.identity.keys)}, whose "
            f"{description} differ in {handle}. Run one partition at a time, or run a full refresh."
        )
    return entries[0].text


def _find_former_names(source: TableHandle, consumers: Sequence[TableHandle]) -> set[str]:
    """Returns the names under which a renamed table's offsets are stored."""
    tables = filter(None, (consumer.load_table() for consumer in consumers))
    offsets = [o for table in tables for o in load_offsets(table) if o.source != source.dataset]
    table = source.load_table() if offsets else None
    table_uuid = table and str(table.metadata.table_uuid)
    return {offset.source for offset in offsets if offset.snapshot.table_uuid == table_uuid}


def _load_texts(table: Table, prefix: str) -> dict[str, str]:
    log = CheckpointLog(table)
    entries = {name: log.get_entry(name) for name in log.list_names() if name.startswith(prefix)}
    return {name.removeprefix(prefix): e.text for name, e in entries.items() if e.text is not None}
