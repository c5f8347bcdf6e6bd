"""Decides by `sequence_by` which change of a key is the newest."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.types import NestedField

from orca_core.commit.change_batch import ChangeBatch
from orca_core.commit.key_index import KeyIndex, KeyMatches, format_values, to_key_values
from orca_core.commit.sources import PartitionScope
from orca_core.commit.tombstones import Tombstones
from orca_core.errors import InvalidUpsert
from orca_core.iceberg.arrow.constants import repeat_constant
from orca_core.iceberg.manifests import LiveDataFile

_IN_INPUT, _IN_TABLE = "Two rows for", "An input row and an earlier change of"
_DELETE_DIFFERENCE = "only one is a delete"


@dataclass(frozen=True)
class Sequencer:
    key_fields: Sequence[NestedField]
    field: NestedField
    written_columns: Sequence[str]
    scope: PartitionScope
    tombstones: Tombstones
    prior_files: Sequence[LiveDataFile]
    """The output of the step's prior commits, which a rerun may overwrite with other values."""

    def select_newest(self, batch: ChangeBatch) -> ChangeBatch:
        """Returns the change with the highest sequence value of each key."""
        rows = batch.rows
        keys = KeyIndex(rows, self.key_fields, self.scope).find_indexes(rows)
        if pc.all(pc.equal(keys, pa.arange(0, rows.num_rows))).as_py():
            return batch
        changes = pa.table({"key": keys, "sequence": self._get_sequence_values(rows)})
        order = pc.sort_indices(changes, [("key", "ascending"), ("sequence", "ascending")])
        is_same_key, is_same_sequence = (
            pc.equal(column[:-1], column[1:]).combine_chunks() for column in changes.take(order)
        )
        is_tie = pc.and_(is_same_key, is_same_sequence)
        if is_tie.true_count:
            left, right = order[:-1].filter(is_tie), order[1:].filter(is_tie)
            is_mixed = pc.not_equal(batch.is_delete.take(left), batch.is_delete.take(right))
            self._reject_ties(rows.take(left), is_mixed, _IN_INPUT, _DELETE_DIFFERENCE)
            self._validate_rows_are_equal(rows.take(left), rows.take(right), _IN_INPUT)
        outdated = order[:-1].filter(is_same_key).cast(pa.int64())
        return batch.filter(pc.invert(pc.is_in(pa.arange(0, rows.num_rows), outdated)))

    def compare_with_table(
        self, batch: ChangeBatch, index: KeyIndex, matches: KeyMatches
    ) -> pa.BooleanArray:
        """Returns which changes are newer than their key's row or tombstone."""
        values = self._get_sequence_values(batch.rows)
        row_indexes = pa.arange(0, len(values)).cast(pa.int32())

        def get_matched_values(matches: KeyMatches) -> pa.Array:
            match_indexes = pc.index_in(row_indexes, matches.indexes)
            return matches.get_column("sequence", values.type).take(match_indexes)

        stored_values = get_matched_values(matches)
        is_newer = pc.greater(values, stored_values).fill_null(True)
        is_tie = pc.equal(values, stored_values).fill_null(False)
        if is_tie.true_count:
            prior_values = get_matched_values(index.probe_files(self.prior_files, self.field))
            is_repeated = pc.and_(is_tie, pc.equal(values, prior_values).fill_null(False))
            is_newer, is_tie = pc.or_(is_newer, is_repeated), pc.and_not(is_tie, is_repeated)
            is_mixed = pc.and_(is_tie, batch.is_delete)
            self._reject_ties(batch.rows, is_mixed, _IN_TABLE, _DELETE_DIFFERENCE)
            ties = matches.select_keys(is_tie)
            stored_rows = ties.read_rows(self.scope.config, self.written_columns)
            self._validate_rows_are_equal(batch.rows.take(ties.indexes), stored_rows, _IN_TABLE)
        is_unmatched = pc.invert(pc.is_in(row_indexes, matches.indexes))
        return pc.and_not(is_newer, self._compare_with_tombstones(batch, values, is_unmatched))

    def _compare_with_tombstones(
        self, batch: ChangeBatch, values: pa.Array, is_unmatched: pa.BooleanArray
    ) -> pa.BooleanArray:
        """Returns which changes are of a key that was deleted at the same or a higher value."""
        is_deleted = repeat_constant(False, len(values))
        if not is_unmatched.true_count:
            return is_deleted
        entries = self.tombstones.read_entries(pc.min(values.filter(is_unmatched)).as_py())
        if not entries.num_rows:
            return is_deleted
        # Only late events are hashed.
        is_late = pc.and_(is_unmatched, pc.less_equal(values, pc.max(entries["sequence"])))
        late = batch.filter(is_late)
        pairs = self.tombstones.join_entries(entries, late.rows, self.key_fields, self.scope)
        late_values = values.filter(is_late).take(pairs["index"])
        is_mixed = pc.and_not(
            pc.and_(pairs["is_event"], pc.equal(late_values, pairs["sequence"])),
            late.is_delete.take(pairs["index"]),
        )
        self._reject_ties(late.rows.take(pairs["index"]), is_mixed, _IN_TABLE, _DELETE_DIFFERENCE)
        outdated = pairs["index"].filter(pc.less_equal(late_values, pairs["sequence"]))
        is_outdated = pc.is_in(pa.arange(0, late.rows.num_rows), outdated)
        return pc.replace_with_mask(is_deleted, is_late, is_outdated)

    def _get_sequence_values(self, rows: pa.Table) -> pa.Array:
        return to_key_values(rows[self.field.name]).combine_chunks()

    def _validate_rows_are_equal(self, left: pa.Table, right: pa.Table, subject: str) -> None:
        for name in self.written_columns:
            is_different = _compare_values(left[name], right[name])
            self._reject_ties(left, is_different, subject, f'they differ in column "{name}"')

    def _reject_ties(self, rows: pa.Table, mask: pa.Array, subject: str, difference: str) -> None:
        if (index := pc.index(mask, True).as_py()) < 0:
            return
        key = format_values(rows, [field.name for field in self.key_fields], index)
        raise InvalidUpsert(
            f"{subject} {self.scope.dataset} have the key {key} and the sequence value "
            f"{format_values(rows, [self.field.name], index)}, but {difference}. Nothing was "
            "written. Use a sequence_by column that increases with every change of a key, and "
            "omit columns such as a load time."
        )


def _compare_values(left: pa.ChunkedArray, right: pa.ChunkedArray) -> pa.Array:
    """Returns which values differ. Null equals null, and NaN equals NaN."""
    if left.type.num_fields:
        pairs = zip(left.to_pylist(), right.to_pylist(), strict=True)
        return pa.array([repr(first) != repr(second) for first, second in pairs], pa.bool_())
    left, right = to_key_values(left), to_key_values(right)
    is_different = pc.not_equal(left, right)
    if pa.types.is_floating(left.type):
        is_different = pc.and_not(is_different, pc.and_(pc.is_nan(left), pc.is_nan(right)))
    return pc.coalesce(is_different, pc.xor(left.is_null(), right.is_null()))
