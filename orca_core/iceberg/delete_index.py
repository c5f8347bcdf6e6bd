"""Determines which delete files apply to a data file, by the scan planning rules of the spec."""

from collections import defaultdict
from collections.abc import Iterable

from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry
from pyiceberg.transforms import VoidTransform

from orca_core.iceberg.compat.avro import get_partition_values
from orca_core.iceberg.compat.manifest_records import get_field
from orca_core.iceberg.evaluators import get_value_range
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import to_comparable_value

FILE_PATH_FIELD_ID = 2147483546
POSITION_FIELD_ID = 2147483545

type _PartitionId = tuple[object, ...]


class DeleteFileIndex:
    def __init__(self, entries: Iterable[ManifestEntry], config: TableConfig) -> None:
        self._config = config
        self._by_path: defaultdict[str, list[ManifestEntry]] = defaultdict(list)
        self._by_partition: defaultdict[_PartitionId, list[ManifestEntry]] = defaultdict(list)
        self._global_entries: list[ManifestEntry] = []
        for entry in entries:
            file = entry.data_file
            if path := get_referenced_path(file):
                self._by_path[path].append(entry)
            elif is_equality_delete(file) and all(
                isinstance(field.transform, VoidTransform)
                for field in config.specs[file.spec_id].fields
            ):
                self._global_entries.append(entry)
            else:
                self._by_partition[_get_partition_id(file)].append(entry)

    def find_deletes(self, file: DataFile, sequence: int) -> frozenset[DataFile]:
        """Returns the delete files that apply to `file`, given its data sequence number."""
        candidates = [*self._by_path.get(file.file_path, ()), *self._global_entries]
        if self._by_partition:
            candidates += self._by_partition.get(_get_partition_id(file), ())
        deletes = [e.data_file for e in candidates if self._is_applicable(e, file, sequence)]
        # A deletion vector includes all earlier position deletes of its data file.
        if vectors := [delete for delete in deletes if delete.file_format == FileFormat.PUFFIN]:
            deletes = [*vectors, *filter(is_equality_delete, deletes)]
        return frozenset(deletes)

    def _is_applicable(self, entry: ManifestEntry, file: DataFile, sequence: int) -> bool:
        delete_file, delete_sequence = entry.data_file, entry.sequence_number or 0
        if is_equality_delete(delete_file):
            return delete_sequence > sequence and all(
                self._may_share_value(delete_file, file, field_id)
                for field_id in delete_file.equality_ids or ()
            )
        lower, upper = _get_path_bounds(delete_file)
        path = file.file_path.encode()
        return delete_sequence >= sequence and (lower or path) <= path <= (upper or path)

    def _may_share_value(self, delete_file: DataFile, file: DataFile, field_id: int) -> bool:
        if all((f.null_value_counts or {}).get(field_id) != 0 for f in (delete_file, file)):
            return True
        first = get_value_range(delete_file, field_id, self._config)
        second = get_value_range(file, field_id, self._config)
        return first is None or second is None or (first[0] <= second[1] and second[0] <= first[1])


def is_equality_delete(file: DataFile) -> bool:
    return file.content == DataFileContent.EQUALITY_DELETES


def get_referenced_path(delete_file: DataFile) -> str | None:
    """Returns the path of the only data file that `delete_file` applies to, if it has one."""
    lower, upper = _get_path_bounds(delete_file)
    path: str | None = get_field(delete_file, "referenced_data_file")
    return path or (lower.decode() if lower and lower == upper else None)


def _get_path_bounds(delete_file: DataFile) -> tuple[bytes | None, bytes | None]:
    return (
        (delete_file.lower_bounds or {}).get(FILE_PATH_FIELD_ID),
        (delete_file.upper_bounds or {}).get(FILE_PATH_FIELD_ID),
    )


def _get_partition_id(file: DataFile) -> _PartitionId:
    return (file.spec_id, *map(to_comparable_value, get_partition_values(file)))
