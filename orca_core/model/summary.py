"""The `orca.*` properties of a snapshot summary. No other module knows their keys."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from orca_core.model.checkpoint import CheckpointEntry, dump_json
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import ALL_ROWS, RowSet

_MAX_READ_ROWS_LENGTH = 4096
"""Every table load parses every summary, so longer read coverage is stored in SQL only."""


CHECKPOINT_ADVANCED = "advanced"
"""The `checkpoint_position` of a commit that advanced a checkpoint, which no rerun repeats."""


class TransactionMember(NamedTuple):
    """Another table of a commit's transaction."""

    dataset: str
    table_uuid: str
    parent_position: int
    """The position of its last snapshot before the transaction."""


def encode_list(items: Iterable[object]) -> str:
    return ",".join(str(item).replace("%", "%25").replace(",", "%2C") for item in items)


def decode_list(text: str) -> list[str]:
    return [unquote(item) for item in text.split(",")] if text else []


@dataclass(frozen=True, kw_only=True)
class CommitSummary:
    """Who committed a snapshot, from which inputs, and what it changed."""

    pipeline: str = ""
    run: int = 0
    step: str = ""
    partition: str = ""
    keys: tuple[str, ...] = ()
    attempt: int = 0
    code: str = ""
    commit_number: int = 0
    reads: Mapping[str, int] = field(default_factory=dict)
    """The pinned snapshot of each table location."""
    operation_type: OperationType = OperationType.APPEND
    token: str = ""
    run_group: str = ""
    """Empty if it equals `token`."""
    started_at_us: int = 0
    step_subset: str = ""
    state_directory: str = ""
    read_rows: tuple[RowSet, ...] = ()
    """The coverage of each of `reads`, without filters' literals. Empty if it wasn't stored."""
    rows: RowSet = ALL_ROWS
    """The rows that the commit can have changed."""
    join_field_ids: tuple[int, ...] = ()
    skipped_keys: tuple[str, ...] = ()
    supersedes: tuple[int, ...] = ()
    reverts: tuple[int, ...] = ()
    """The superseded commits whose removed rows were restored too."""
    undoes: tuple[int, ...] = ()
    restored_file_count: int = 0
    retained_file_count: int = 0
    replaced_file_count: int | None = None
    replaced_row_count: int | None = None
    sequence_field_id: int | None = None
    inserted_row_count: int | None = None
    updated_row_count: int | None = None
    deleted_row_count: int | None = None
    is_unchanged: bool = False
    """Whether the commit left the table's rows as they were, although it overwrote its scope."""
    replaced_schema_id: int | None = None
    """The schema that an undo restores."""
    input_digest: str = ""
    """Identifies the input of a write that stores no rows to compare with."""
    checkpoints: Mapping[str, CheckpointEntry] = field(default_factory=dict)
    checkpoint_position: str = ""
    """A digest of the versions of the checkpoints and offsets that the step had read."""
    transaction_members: tuple[TransactionMember, ...] = ()
    is_non_atomic: bool = False
    """Whether the transaction's tables were committed in turn."""
    pending_checkpoint: tuple[str, ...] = ()
    """The dataset whose checkpoint a later request had yet to advance, and then the name and
    version of that checkpoint and of the completion entry."""

    @classmethod
    def parse_properties(cls, properties: Mapping[str, str]) -> Self | None:
        """Returns None for another engine's commit, and for one that this release can't parse."""
        if _CODECS["step"].key not in properties:
            return None
        try:
            values = {
                name: codec.decode(properties[codec.key])
                for name, codec in _CODECS.items()
                if codec.key in properties
            }
        except ValueError, TypeError, AttributeError:
            return None
        return cls(**values)

    def to_properties(self, *, include_operation_type: bool = True) -> dict[str, str]:
        properties = {}
        for name, codec in _CODECS.items():
            value = getattr(self, name)
            if codec.is_required:
                properties[codec.key] = codec.encode(value)
            elif value != getattr(_DEFAULTS, name) and (text := codec.encode(value)):
                properties[codec.key] = text
        if not include_operation_type:
            del properties[_CODECS["operation_type"].key]
        return properties

    @property
    def run_group_id(self) -> str:
        return self.run_group or self.token

    @property
    def precedence_key(self) -> tuple[int, int]:
        """Of two commits that overwrite the same rows, the one with the greater key wins."""
        return self.started_at_us, self.run

    @property
    def invalidates(self) -> tuple[int, ...]:
        return (*self.undoes, *self.supersedes)


def get_property(properties: Mapping[str, str], field_name: str) -> str | None:
    """Returns the raw text of one `CommitSummary` field, for scans that can't parse them all."""
    return properties.get(_CODECS[field_name].key)


def get_property_key(field_name: str) -> str:
    return _CODECS[field_name].key


def _encode_reads(reads: Mapping[str, int]) -> str:
    return encode_list(f"{location}@{snapshot_id}" for location, snapshot_id in reads.items())


def _decode_reads(text: str) -> dict[str, int]:
    parts = (item.rpartition("@") for item in decode_list(text))
    return {location: int(snapshot_id) for location, _, snapshot_id in parts}


def _encode_read_rows(row_sets: tuple[RowSet, ...]) -> str:
    if all(rows == ALL_ROWS for rows in row_sets):
        return ""
    text = f"[{','.join(rows.dumps() for rows in row_sets)}]"
    return text if len(text) <= _MAX_READ_ROWS_LENGTH else ""


def _decode_read_rows(text: str) -> tuple[RowSet, ...]:
    return tuple(RowSet.loads(json.dumps(rows)) for rows in json.loads(text))


def _encode_checkpoints(entries: Mapping[str, CheckpointEntry]) -> str:
    return dump_json({name: entry.to_json() for name, entry in entries.items()})


def _decode_checkpoints(text: str) -> dict[str, CheckpointEntry]:
    return {name: CheckpointEntry.from_json(fields) for name, fields in json.loads(text).items()}


def _decode_members(text: str) -> tuple[TransactionMember, ...]:
    return tuple(TransactionMember(*fields) for fields in json.loads(text))


def _decode_strings(text: str) -> tuple[str, ...]:
    return tuple(decode_list(text))


def _decode_integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, decode_list(text)))


class _Codec(NamedTuple):
    key: str
    decode: Callable[[str], Any] = str
    encode: Callable[[Any], str] = str
    is_required: bool = False


_CODECS = {
    "pipeline": _Codec("orca.pipeline", is_required=True),
    "run": _Codec("orca.run", int, is_required=True),
    "step": _Codec("orca.step", is_required=True),
    "partition": _Codec("orca.partition", is_required=True),
    "keys": _Codec("orca.partitions", _decode_strings, encode_list, is_required=True),
    "attempt": _Codec("orca.attempt", int, is_required=True),
    "code": _Codec("orca.code", is_required=True),
    "commit_number": _Codec("orca.commit", int, is_required=True),
    "reads": _Codec("orca.reads", _decode_reads, _encode_reads, is_required=True),
    "operation_type": _Codec("orca.kind", OperationType, is_required=True),
    "token": _Codec("orca.run-token"),
    "run_group": _Codec("orca.family"),
    "started_at_us": _Codec("orca.started", int),
    "step_subset": _Codec("orca.step-subset"),
    "state_directory": _Codec("orca.state-folder"),
    "read_rows": _Codec("orca.read-rows", _decode_read_rows, _encode_read_rows),
    "rows": _Codec("orca.rows", RowSet.loads, RowSet.dumps),
    "join_field_ids": _Codec("orca.join-fields", _decode_integers, encode_list),
    "skipped_keys": _Codec("orca.spared", _decode_strings, encode_list),
    "supersedes": _Codec("orca.supersedes", _decode_integers, encode_list),
    "reverts": _Codec("orca.reverts", _decode_integers, encode_list),
    "undoes": _Codec("orca.undoes", _decode_integers, encode_list),
    "restored_file_count": _Codec("orca.restored-files", int),
    "retained_file_count": _Codec("orca.retained-files", int),
    "replaced_file_count": _Codec("orca.replaced-files", int),
    "replaced_row_count": _Codec("orca.replaced-records", int),
    "sequence_field_id": _Codec("orca.sequence-field", int),
    "inserted_row_count": _Codec("orca.inserted-records", int),
    "updated_row_count": _Codec("orca.updated-records", int),
    "deleted_row_count": _Codec("orca.deleted-records", int),
    "is_unchanged": _Codec("orca.unchanged", json.loads, json.dumps),
    "replaced_schema_id": _Codec("orca.replaced-schema", int),
    "input_digest": _Codec("orca.input-digest"),
    "checkpoints": _Codec("orca.checkpoints", _decode_checkpoints, _encode_checkpoints),
    "checkpoint_position": _Codec("orca.checkpoint-position"),
    "transaction_members": _Codec("orca.transaction", _decode_members, dump_json),
    "pending_checkpoint": _Codec(
        "orca.pending-checkpoint", lambda text: tuple(decode_list(text)), encode_list
    ),
    "is_non_atomic": _Codec("orca.non-atomic", json.loads, json.dumps),
}
_DEFAULTS = CommitSummary()
