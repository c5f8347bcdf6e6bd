"""Determines which keys a committed upsert or delete wrote or deleted."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.types import NestedField

from orca_core.commit.copy_on_write import RowPredicate
from orca_core.commit.history import CommitHistory
from orca_core.commit.key_index import KeyIndex
from orca_core.commit.sources import PartitionScope
from orca_core.commit.tombstones import Tombstones, get_writer_id
from orca_core.iceberg.arrow import frames
from orca_core.iceberg.evaluators import RowSetEvaluator
from orca_core.iceberg.manifests import LiveDataFile
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.snapshot_diff import diff_files
from orca_core.iceberg.snapshot_log import find_snapshot
from orca_core.iceberg.table_config import TableConfig
from orca_core.model.commits import CommitRecord
from orca_core.model.operation_type import OperationType
from orca_core.model.row_set import RowSet


class UnknownKeysError(Exception):
    """The commit's files or key columns are no longer available."""


class ChangedKeys:
    """The keys of one commit. Those of a delete are its rows' values in its filter's columns."""

    def __init__(self, history: CommitHistory, config: TableConfig, record: CommitRecord) -> None:
        self._history, self._config, self._record = history, config, record
        key_rows = {key: RowSet.loads(text) for key, text in record.key_rows.items()}
        self._scope = PartitionScope(history.name, config, key_rows, record.rows)

    @property
    def key_fields(self) -> list[NestedField]:
        return self._resolve_fields(self._record.summary.join_field_ids)

    def build_predicates(self, key_fields: Sequence[NestedField] = ()) -> list[RowPredicate]:
        """Returns predicates for the rows that have one of the keys, or `key_fields` of one."""
        record, summary = self._record, self._record.summary
        is_delete = record.operation_type is OperationType.DELETE
        if is_delete and not summary.join_field_ids:
            return [RowSetEvaluator(record.rows, self._config)]
        predicates: list[RowPredicate] = []
        if not is_delete:
            if (files := self._history.find_output_files(record)) is None:
                raise UnknownKeysError
            fields = key_fields or self.key_fields
            rows = self._read_rows(list(map(LiveDataFile, files)), fields)
            predicates.append(KeyIndex(rows, fields, self._scope))
            if tombstoned_keys := self.load_tombstoned_keys():
                predicates.append(tombstoned_keys)
                # A transaction's upsert can share its snapshot with a delete.
                if not summary.input_digest:
                    return predicates
        if summary.deleted_row_count:
            keys = [key_fields or self.key_fields]
            if not key_fields and (identifier_ids := self._config.schema.identifier_field_ids):
                keys.append(self._resolve_fields(identifier_ids))
            predicates += [KeyIndex(self.read_deleted_rows(k), k, self._scope) for k in keys]
        return predicates

    def read_deleted_rows(
        self, key_fields: Sequence[NestedField], extra_columns: Sequence[str] = ()
    ) -> pa.Table:
        """Returns the rows whose `key_fields` the changed files had before, and not after."""
        table, record = self._history.table, self._record
        snapshots = [find_snapshot(table, i or 0) for i in (record.parent_id, record.snapshot_id)]
        if None in snapshots:
            raise UnknownKeysError
        changes = diff_files(self._config, snapshots[0], snapshots[1], record.rows)
        old_files = [change.old for change in changes if change.old]
        new_files = [change.new for change in changes if change.new]
        old_rows = self._read_rows(old_files, key_fields, extra_columns)
        remaining = KeyIndex(self._read_rows(new_files, key_fields), key_fields, self._scope)
        return old_rows.filter(pc.invert(remaining.compute_mask(old_rows)))

    def load_tombstoned_keys(self) -> TombstonedKeys | None:
        """They include the keys that an upsert deleted although the table lacked them."""
        summary = self._record.summary
        tombstones = Tombstones.from_table(self._history.table, self._config)
        entries = tombstones.read_entries()
        entries = entries.filter(pc.equal(entries["writer"], get_writer_id(summary)))
        if not entries.num_rows:
            return None
        return TombstonedKeys(tombstones, entries, self.key_fields, self._scope)

    def _resolve_fields(self, field_ids: Sequence[int]) -> list[NestedField]:
        config = self._config
        if not field_ids or any(len(config.paths.get(i, ())) != 1 for i in field_ids):
            raise UnknownKeysError
        fields = [config.schema.find_field(field_id) for field_id in field_ids]
        if not all(field.field_type.is_primitive for field in fields):
            raise UnknownKeysError
        return fields

    def _read_rows(
        self,
        files: Sequence[LiveDataFile],
        key_fields: Sequence[NestedField],
        extra_columns: Sequence[str] = (),
    ) -> pa.Table:
        evaluator = RowSetEvaluator(self._record.rows, self._config)
        columns = {*(field.name for field in key_fields), *evaluator.columns, *extra_columns}
        reader = DataFileReader(self._config, sorted(columns))
        empty_table = frames.create_empty_table(reader.schema)
        rows = pa.concat_tables([empty_table, *reader.read_files(files)])
        return rows.filter(evaluator.compute_mask(rows))


@dataclass(frozen=True)
class TombstonedKeys:
    tombstones: Tombstones
    entries: pa.Table
    key_fields: Sequence[NestedField]
    scope: PartitionScope

    @property
    def columns(self) -> set[str]:
        return {*(field.name for field in self.key_fields), *self._build_evaluator().columns}

    def compute_mask(self, rows: pa.Table) -> pa.ChunkedArray:
        pairs = self.tombstones.join_entries(self.entries, rows, self.key_fields, self.scope)
        has_entry = pc.is_in(pa.arange(0, rows.num_rows), pairs["index"])
        return pc.and_(self._build_evaluator().compute_mask(rows), has_entry)

    def _build_evaluator(self) -> RowSetEvaluator:
        return RowSetEvaluator(self.scope.rows, self.scope.config)
