"""The records of manifests and manifest lists, with the fields that format version 3 adds.

PyIceberg's record classes are lists, whose accessors cover only the fields of format version 2.
"""

from typing import Any, override

from pyiceberg.manifest import DATA_FILE_TYPE, MANIFEST_LIST_FILE_SCHEMAS, DataFile, ManifestFile

_FILE_INDEXES = {field.name: index for index, field in enumerate(DATA_FILE_TYPE[3].fields)}
_MANIFEST_INDEXES = {
    field.name: index for index, field in enumerate(MANIFEST_LIST_FILE_SCHEMAS[3].fields)
}


class ContentFile(DataFile):
    """A data or delete file. Several deletion vectors may share one `file_path`."""

    @override
    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, DataFile)
            and self.file_path == other.file_path
            and get_field(self, "content_offset") == get_field(other, "content_offset")
        )

    @override
    def __hash__(self) -> int:
        return hash(self.file_path)


def get_field(record: DataFile | ManifestFile, name: str) -> Any:
    """Returns the field `name`, which is None in a record of an earlier format version."""
    index = _get_indexes(record)[name]
    return record[index] if index < len(record) else None


def set_field(record: DataFile | ManifestFile, name: str, value: object) -> None:
    record[_get_indexes(record)[name]] = value


def copy_file_record(file: DataFile, **values: object) -> ContentFile:
    """Returns a copy that has all fields of format version 3, with `values` replaced."""
    copy = ContentFile(*file._data, *[None] * (len(_FILE_INDEXES) - len(file)))
    copy.spec_id = file.spec_id
    for name, value in values.items():
        set_field(copy, name, value)
    return copy


def _get_indexes(record: DataFile | ManifestFile) -> dict[str, int]:
    return _FILE_INDEXES if isinstance(record, DataFile) else _MANIFEST_INDEXES
