"""Records deleted keys as salted hashes, so that an older change can't bring them back.

The entries are in immutable Parquet files that a checkpoint lists. A commit writes one file, and
merges the newest ones into it while they are of a similar size, so a table has few of them.
"""

import hashlib
import json
import re
import secrets
import time
import uuid
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.io import InputStream
from pyiceberg.table import Table
from pyiceberg.types import NestedField

from orca_core.commit.checkpoints import load_checkpoint_text
from orca_core.commit.history import CommitHistory
from orca_core.commit.key_index import to_key_values
from orca_core.commit.planning import FileChanges, PlanningContext
from orca_core.commit.sources import PartitionScope
from orca_core.errors import CannotTell
from orca_core.iceberg.directories import TOMBSTONE_DIRECTORY
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.file_io import UncommittedFiles, translate_storage_errors
from orca_core.iceberg.snapshot_log import get_summary_properties
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.commits import CommitRecord
from orca_core.model.identity import compute_digest
from orca_core.model.summary import CommitSummary

CHECKPOINT_NAME = "tombstones"
RETENTION_PROPERTY = "orca.tombstones.retention-days"
_DEFAULT_RETENTION_DAYS = 30
_SECONDS_PER_DAY = 86_400
_DIGEST_BYTES = 16
_ROW_GROUP_SIZE = 1 << 16
_FILE_NAME = re.compile(r"tombstones-[0-9a-f]{32}\.parquet")


class _TombstoneFile(NamedTuple):
    location: str
    row_count: int
    written_at: int
    sequence_field_id: int | None


@dataclass(frozen=True)
class Tombstones:
    config: TableConfig
    salt: str
    key_field_ids: tuple[int, ...] = ()
    sequence_field_id: int | None = None
    """With `key_field_ids`, what the table's last upsert with `sequence_by` used."""
    files: tuple[_TombstoneFile, ...] = ()

    @classmethod
    def from_text(cls, text: str | None, config: TableConfig) -> Self:
        if text is None:
            return cls(config, secrets.token_hex(_DIGEST_BYTES))
        values = json.loads(text)
        files = tuple(_TombstoneFile(*file) for file in values["files"])
        return cls(config, values["salt"], tuple(values["key"]), values["sequence"], files)

    @classmethod
    def from_table(cls, table: Table, config: TableConfig) -> Self:
        return cls.from_text(load_checkpoint_text(table, CHECKPOINT_NAME), config)

    @classmethod
    def from_context(cls, context: PlanningContext) -> Self:
        if CHECKPOINT_NAME in (checkpoints := context.base_changes.checkpoints):
            return cls.from_text(checkpoints[CHECKPOINT_NAME], context.config)
        return cls.from_table(context.history.table, context.config)

    @property
    def sequence_field(self) -> NestedField | None:
        if self.sequence_field_id is None or self.sequence_field_id not in self.config.paths:
            return None
        return self.config.schema.find_field(self.sequence_field_id)

    @property
    def key_fields(self) -> list[NestedField]:
        """Empty unless the table still has all of them, and the sequence field."""
        if not self.sequence_field or not self.config.paths.keys() >= set(self.key_field_ids):
            return []
        return [self.config.schema.find_field(field_id) for field_id in self.key_field_ids]

    def build_entries(
        self,
        rows: pa.Table,
        key_fields: Sequence[NestedField],
        scope: PartitionScope,
        summary: CommitSummary,
        *,
        is_event: bool,
        is_sequenced: bool,
    ) -> pa.Table:
        """Returns the entries of deleted `rows`, or of delete events if `is_event`."""
        schema, count, field = self._build_schema(), rows.num_rows, self.sequence_field
        columns = {
            "digest": self._compute_digests(rows, key_fields),
            "partition": _compute_partition_keys(rows, scope),
            "sequence": (
                to_key_values(rows[field.name]) if field and is_sequenced else pa.nulls(count)
            ),
            "is_event": pa.repeat(is_event, count),
            "writer": pa.repeat(get_writer_id(summary), count),
            "deleted_at": pa.repeat(int(time.time()), count),
        }
        return pa.table(columns).cast(schema)

    def read_entries(self, min_sequence: object = None) -> pa.Table:
        """Returns the unexpired entries, or those that have at least `min_sequence`."""
        cutoff, schema = self._get_cutoff(), self._build_schema()
        tables = [
            self._read_file(file, min_sequence) for file in self.files if file.written_at >= cutoff
        ]
        entries = pa.concat_tables([schema.empty_table(), *tables])
        entries = entries.filter(pc.greater_equal(entries["deleted_at"], cutoff))
        return entries if min_sequence is None else entries.filter(entries["sequence"].is_valid())

    def join_entries(
        self,
        entries: pa.Table,
        rows: pa.Table,
        key_fields: Sequence[NestedField],
        scope: PartitionScope,
    ) -> pa.Table:
        """Returns each entry that has the key of one of `rows`, with that row's `index`."""
        keys = pa.table(
            {
                "digest": self._compute_digests(rows, key_fields),
                "row_partition": _compute_partition_keys(rows, scope),
                "index": pa.arange(0, rows.num_rows),
            }
        )
        entry_keys = pa.table({"digest": entries["digest"], "entry": pa.arange(0, len(entries))})
        pairs = entry_keys.join(keys, "digest", join_type="inner", use_threads=False)
        matched = entries.take(pairs["entry"]).append_column("index", pairs["index"])
        partitions = matched["partition"], pairs["row_partition"]
        is_unscoped = pc.or_(*(pc.equal(partition, "") for partition in partitions))
        return matched.filter(pc.or_(is_unscoped, pc.equal(*partitions)))

    def add_entries(
        self, tables: Sequence[pa.Table], uncommitted_files: UncommittedFiles
    ) -> FileChanges:
        """Returns the changes that store the entries, and this object's key and sequence field."""
        cutoff = self._get_cutoff()
        files = [file for file in self.files if file.written_at >= cutoff]
        row_count = sum(table.num_rows for table in tables)
        merged_files: list[_TombstoneFile] = []
        while files and files[-1].row_count <= 2 * row_count:
            row_count += files[-1].row_count
            merged_files.insert(0, files.pop())
        entries = replace(self, files=tuple(merged_files)).read_entries()
        return self._write_file(files, pa.concat_tables([entries, *tables]), uncommitted_files)

    def remove_entries(
        self, writer_ids: Collection[str], uncommitted_files: UncommittedFiles
    ) -> FileChanges:
        entries = self.read_entries()
        is_removed = pc.is_in(entries["writer"], pa.array(list(writer_ids), pa.string()))
        return self._write_file([], entries.filter(pc.invert(is_removed)), uncommitted_files)

    @classmethod
    def clear_entries(cls, context: PlanningContext) -> FileChanges:
        try:
            tombstones = cls.from_context(context)
        except CannotTell:
            # The list was lost to a rollback and expiry, which only this can repair.
            return FileChanges(checkpoints={CHECKPOINT_NAME: None})
        return tombstones._build_changes([]) if tombstones.files else FileChanges()

    def _write_file(
        self, files: list[_TombstoneFile], entries: pa.Table, uncommitted_files: UncommittedFiles
    ) -> FileChanges:
        if not entries.num_rows:
            return self._build_changes(files)
        name = f"tombstones-{uuid.uuid4().hex}.parquet"
        location = f"{self.config.location}/{TOMBSTONE_DIRECTORY}/{name}"
        with uncommitted_files.open_output(self.config.io, location) as stream:
            pq.write_table(
                entries,
                stream,
                _ROW_GROUP_SIZE,
                compression="zstd",
                use_dictionary=["partition", "writer", "deleted_at"],
            )
        uncommitted_files.sync_outputs(self.config.location)
        file = _TombstoneFile(location, entries.num_rows, int(time.time()), self.sequence_field_id)
        return replace(self._build_changes([*files, file]), auxiliary_paths=[location])

    def _build_changes(self, files: Sequence[_TombstoneFile]) -> FileChanges:
        values = {
            "salt": self.salt,
            "key": self.key_field_ids,
            "sequence": self.sequence_field_id,
            "files": files,
        }
        return FileChanges(checkpoints={CHECKPOINT_NAME: json.dumps(values, separators=(",", ":"))})

    def _read_file(self, file: _TombstoneFile, min_sequence: object) -> pa.Table:
        schema = self._build_schema()
        index = schema.get_field_index("sequence")
        is_comparable = self.sequence_field and file.sequence_field_id == self.sequence_field_id
        with translate_storage_errors(file.location), self._open_file(file) as stream:
            parquet = pq.ParquetFile(stream)
            groups = list(range(parquet.num_row_groups))
            if min_sequence is not None and is_comparable:
                bounds = (parquet.metadata.row_group(g).column(index).statistics for g in groups)
                groups = [
                    group
                    for group, statistics in enumerate(bounds)
                    if not (statistics and statistics.has_min_max and statistics.max < min_sequence)
                ]
            entries = parquet.read_row_groups(groups)
        if not is_comparable:
            entries = entries.set_column(index, "sequence", pa.nulls(entries.num_rows))
        return entries.cast(schema)

    def _open_file(self, file: _TombstoneFile) -> InputStream:
        try:
            return self.config.io.new_input(file.location).open()
        except FileNotFoundError as error:
            raise CannotTell(
                f"The tombstone file {file.location} has been deleted, so a late change could "
                "restore a deleted key. Nothing was written. Restore the file, run a full refresh, "
                f"or set the table property {RETENTION_PROPERTY} below that file's age."
            ) from error

    def _build_schema(self) -> pa.Schema:
        sequence_type = pa.int64()
        if field := self.sequence_field:
            no_values = pa.chunked_array([], self.config.arrow_schema.field(field.name).type)
            sequence_type = to_key_values(no_values).type
        return pa.schema(
            {
                "digest": pa.binary(_DIGEST_BYTES),
                "partition": pa.string(),
                "sequence": sequence_type,
                "is_event": pa.bool_(),
                "writer": pa.string(),
                "deleted_at": pa.int64(),
            }
        )

    def _compute_digests(self, rows: pa.Table, key_fields: Sequence[NestedField]) -> pa.Array:
        fields = sorted(key_fields, key=lambda field: field.field_id)
        prefix = f"{self.salt}{[field.field_id for field in fields]}"
        keys = zip(*(to_key_values(rows[field.name]).to_pylist() for field in fields), strict=True)
        digests = [
            hashlib.blake2b(f"{prefix}{key!a}".encode(), digest_size=_DIGEST_BYTES).digest()
            for key in keys
        ]
        return pa.array(digests, pa.binary(_DIGEST_BYTES))

    def _get_cutoff(self) -> int:
        days = self.config.get_int_property(RETENTION_PROPERTY, _DEFAULT_RETENTION_DAYS)
        return max(0, int(time.time()) - days * _SECONDS_PER_DAY)


def get_writer_id(summary: CommitSummary) -> str:
    """Identifies the attempt that made a commit, since its snapshot id is chosen later."""
    return compute_digest(summary.token, summary.step, summary.partition, str(summary.attempt))


def revert_tombstones(
    history: CommitHistory, records: Sequence[CommitRecord], uncommitted_files: UncommittedFiles
) -> FileChanges:
    """Returns the changes that revert what `records`, newest first, did to the tombstones."""
    records = [record for record in records if CHECKPOINT_NAME in record.summary.checkpoints]
    if not records:
        return FileChanges()
    text, writer_ids = load_checkpoint_text(history.table, CHECKPOINT_NAME), set()
    for record in records:
        entry = record.summary.checkpoints[CHECKPOINT_NAME]
        if entry.text == text and history.is_ancestor(record):
            text = entry.previous.text if entry.previous else None
        else:
            # A later commit has added to its entries.
            writer_ids.add(get_writer_id(record.summary))
    if not writer_ids:
        return FileChanges(checkpoints={CHECKPOINT_NAME: text})
    return Tombstones.from_text(text, history.config).remove_entries(writer_ids, uncommitted_files)


def find_tombstone_files(table: Table) -> set[str]:
    """Returns the tombstone files that any version of the table's checkpoint lists."""
    texts: Iterable[str] = (
        text
        for properties in (table.properties, *map(get_summary_properties, table.snapshots()))
        for text in properties.values()
    )
    names = {name for text in texts for name in _FILE_NAME.findall(text)}
    locations = {f"{table.location()}/{TOMBSTONE_DIRECTORY}/{name}" for name in names}
    # A clone's list can name the files of its original.
    with suppress(CannotTell):
        current = Tombstones.from_table(table, TableConfig.from_table(table))
        locations.update(file.location for file in current.files)
    return locations


def _compute_partition_keys(rows: pa.Table, scope: PartitionScope) -> pa.ChunkedArray:
    """Keys are matched within each of a step's partitions."""
    keys = pa.chunked_array([pa.repeat("", rows.num_rows)])
    for key, key_rows in scope.key_rows.items():
        keys = pc.if_else(RowSetEvaluator(key_rows, scope.config).compute_mask(rows), key, keys)
    return keys
