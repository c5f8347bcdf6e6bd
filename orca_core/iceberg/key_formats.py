"""Detects a string or integer column that formats time differently from the partition keys.

A key selects the values that equal it, so it would silently miss the rows of such a column.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from pyiceberg import types as iceberg
from pyiceberg.manifest import ManifestContent, ManifestFile
from pyiceberg.types import NestedField

from orca_core.errors import InvalidPartition, SchemaMismatch
from orca_core.iceberg import partition_keys
from orca_core.iceberg.arrow import schema_evolution
from orca_core.iceberg.evaluators import RowSetEvaluator, decode_bound
from orca_core.iceberg.manifests import ManifestIndex
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.terms import PartitionTerm
from orca_core.model.partitions import Partitions, Window
from orca_core.model.row_set import IntervalSet, MatchResult, RowSet

_DIRECTIVE_PATTERNS = {
    "%Y": r"(?:[1-9]\d{3}|0001)",
    "%m": "(?:0[1-9]|1[0-2])",
    "%d": r"(?:0[1-9]|[12]\d|3[01])",
    "%H": r"(?:[01]\d|2[0-3])",
    "%M": r"[0-5]\d",
    "%S": r"[0-5]\d",
    "%j": r"[0-3]\d\d",
    "%G": r"\d{4}",
    "%F": r"\d{4}-\d\d-\d\d",
    "%z": r"[-+]\d{4}",
    **dict.fromkeys(("%y", "%U", "%V", "%W"), r"\d\d"),
    **dict.fromkeys(("%-d", "%-m", "%-H"), r"\d\d?"),
    **dict.fromkeys(("%a", "%A", "%b", "%B", "%p"), r"[^\W\d]+"),
}
_DST_SUFFIX = r"(?:[-+]\d{4})?"
"""Dagster adds the UTC offset to the key of a repeated hour."""
_COMPACT_DATE = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])")
_COMPACT_PERIOD = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])?")
_MIN_TIME_DIGITS = 4
_MISSING_INTEGERS = (0, -1)
_TRUNCATED_BOUND_LENGTH = 16


def validate_key_formats(partitions: Partitions, rows: RowSet, index: ManifestIndex) -> None:
    """Raises `InvalidPartition` if the snapshot has a time that no key could select.

    It reads the column only from files that `rows` selects in part, or that have invalid bounds.
    """
    for column_index, name in enumerate(partitions.columns):
        try:
            field = schema_evolution.find_field(index.config.schema, name, "to partition by")
        except SchemaMismatch:
            # The write that is being planned adds the column.
            continue
        keys = list(dict.fromkeys(values[column_index] for values in partitions.keys.values()))
        if key_format := _KeyFormat.from_keys(keys, field, rows):
            for value in _iter_candidate_values(key_format, rows, index):
                if not key_format.is_valid(value):
                    raise InvalidPartition(
                        f'Column "{name}" of the table at {index.config.location} has the value '
                        f"{value!r}, which no partition key selects. Keys are matched by equality, "
                        f'and have the format {key_format.format}, as in "{key_format.key}". '
                        "Partition by a date or timestamp column, or give the keys and all values "
                        "one format."
                    )


class _KeyFormat:
    def __init__(
        self, key: str, key_format: str, field: NestedField, pattern: str | None = None
    ) -> None:
        self.key, self.format, self.field = key, key_format, field
        self._is_integer = not isinstance(field.field_type, iceberg.StringType)
        self._sample = re.sub(r"\D", "", key) if self._is_integer else key
        tokens = re.findall("%-?.|.", key_format, re.DOTALL)
        if self._is_integer:
            tokens = re.findall(r"%.|\d", key_format.replace("%F", "%Y%m%d"))
        self._parse_format = "".join(tokens)
        pattern = pattern or "".join(
            _DIRECTIVE_PATTERNS.get(token, ".+" if token[1:] else re.escape(token))
            for token in tokens
        ) + (_DST_SUFFIX if "%H" in tokens and not self._is_integer else "")
        if not re.fullmatch(pattern, self._sample):
            # The caller's keys are in another format than its windows declare.
            pattern = re.sub(r"\d", r"\\d", re.escape(self._sample))
        self._pattern = re.compile(pattern, re.DOTALL)
        self.selected_values = IntervalSet()
        self._window_bounds: list[datetime] = []

    @classmethod
    def from_keys(
        cls, keys: Sequence[str | Window], field: NestedField, rows: RowSet
    ) -> _KeyFormat | None:
        """Returns None unless the keys are times, and the column is a string or an integer."""
        term = str(field.field_id)
        column_types = (iceberg.StringType, iceberg.IntegerType, iceberg.LongType)
        if term not in rows.terms or not isinstance(field.field_type, column_types):
            return None
        key = keys[0]
        if isinstance(key, Window):
            result = cls(key.key, key.format, field)
            result._set_windows(window for window in keys if isinstance(window, Window))
        elif _COMPACT_DATE.fullmatch(key):
            # Such a key may also be an id, so any other of its length is valid.
            result = cls(key, "%Y%m%d", field, r"\d{8}")
        elif _COMPACT_PERIOD.fullmatch(key):
            result = cls(key, "%Y%m"[: len(key) - 2], field, r"(?!\d{4}[-/]\d\d).*")
        elif key_format := partition_keys.infer_key_format(key):
            result = cls(key, key_format, field)
        else:
            return None
        result.selected_values = IntervalSet.union([terms[term] for terms in rows.conjunctions])
        return result

    def is_valid(self, value: Any) -> bool:
        """Returns False if `value` may be a time that its partition's key doesn't select."""
        if value is None or value in self.selected_values:
            return True
        text = str(value).zfill(len(self._sample)) if self._is_integer else value
        if not self._pattern.fullmatch(text):
            if self._is_integer:
                return value in _MISSING_INTEGERS
            return sum(map(str.isdigit, text)) < _MIN_TIME_DIGITS
        return not (self._window_bounds and self._is_in_window(text))

    def is_valid_bound(self, bound: bytes | None) -> bool:
        if bound is None:
            return True
        value = decode_bound(self.field.field_type, bound)
        if not self._is_integer and len(value) == _TRUNCATED_BOUND_LENGTH < len(self.key):
            value = value[:-1] + self.key[_TRUNCATED_BOUND_LENGTH - 1 :]
        return self.is_valid(value)

    def _set_windows(self, windows: Iterable[Window]) -> None:
        """In a format with hours, a valid value can lie in a window without being its key."""
        if "%H" in self.format:
            with suppress(ValueError):
                intervals = (
                    [self._parse_time(t.strftime(self._parse_format)) for t in (w.start, w.end)]
                    for w in windows
                )
                # The end of DST can reverse a window's local times.
                self._window_bounds = sorted(
                    bound for start, end in intervals if start < end for bound in (start, end)
                )

    def _is_in_window(self, text: str) -> bool:
        """A window's start is excluded: in a repeated hour, it is the key of another window."""
        try:
            time = self._parse_time(text)
        except ValueError:
            return False
        index = bisect_right(self._window_bounds, time)
        return index % 2 == 1 and self._window_bounds[index - 1] != time

    def _parse_time(self, text: str) -> datetime:
        return datetime.strptime(text, self._parse_format)  # noqa: DTZ007


def _iter_candidate_values(
    key_format: _KeyFormat, rows: RowSet, index: ManifestIndex
) -> Iterator[Any]:
    config, field_id = index.config, key_format.field.field_id
    evaluator, term = RowSetEvaluator(rows, config), PartitionTerm.from_name(str(field_id))
    positions = {
        spec_id: position
        for spec_id, spec in config.specs.items()
        for position, partition_field in enumerate(spec.fields)
        if PartitionTerm.from_field(partition_field) == term
    }

    def has_invalid_bound(manifest: ManifestFile) -> bool:
        position = positions.get(manifest.partition_spec_id)
        if position is None or not manifest.partitions:
            return False
        summary = manifest.partitions[position]
        return not all(map(key_format.is_valid_bound, (summary.lower_bound, summary.upper_bound)))

    paths = set()
    for entry in index.read_live_entries(
        manifest
        for manifest in index.manifests
        if manifest.content == ManifestContent.DATA
        and (evaluator.evaluate_manifest(manifest) or has_invalid_bound(manifest))
    ):
        file = entry.data_file
        if file.spec_id in positions:
            is_valid = key_format.is_valid(file.partition[positions[file.spec_id]])
        else:
            is_valid = evaluator.evaluate_file(file) != MatchResult.SOME and all(
                key_format.is_valid_bound((bounds or {}).get(field_id))
                for bounds in (file.lower_bounds, file.upper_bounds)
            )
        if not is_valid:
            paths.add(file.file_path)
    reader = DataFileReader(config, config.paths[field_id][:1])
    # The rows decide, because bounds are truncated and include deleted rows.
    for live_file in index.find_files() if paths else ():
        for batch in reader.stream_file(live_file) if live_file.path in paths else ():
            yield from term.compute_values(batch, config).unique().to_pylist()
