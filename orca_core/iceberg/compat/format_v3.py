"""Extends PyIceberg to parse, update and serialize the table metadata of format version 3.

Every catalog class, including a user's own, reaches this code through module-level functions, so
the extensions apply to the whole process. They affect only input that PyIceberg would reject.
"""

import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, override

from pydantic import model_serializer
from pyiceberg import conversions
from pyiceberg import types as iceberg
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata, TableMetadataV3
from pyiceberg.typedef import IcebergBaseModel, TableVersion

MAX_FORMAT_VERSION = 3

_OPAQUE_TYPE_NAME = re.compile(r"variant|(?:geometry|geography)(?:\s*\(.*\))?")
_FRACTION = re.compile(r"\.(\d+)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class OpaqueType(iceberg.PrimitiveType):
    """A variant, geometry or geography type, which round-trips in metadata but can't be read."""

    root: tuple[str]
    """PyIceberg would validate a plain string as one of its own type names."""

    def __init__(self, name: str) -> None:
        super().__init__(root=(name,))

    def __getnewargs__(self) -> tuple[str]:
        return self.root

    @override
    def __str__(self) -> str:
        return self.root[0]

    @model_serializer
    def serialize_name(self) -> str:
        return str(self)

    @override
    def minimum_format_version(self) -> TableVersion:
        return 3


def enable_format_version_3() -> None:
    """Installs the extensions. It must be called once."""
    vars(u)["SUPPORTED_TABLE_FORMAT_VERSION"] = MAX_FORMAT_VERSION
    TableMetadataV3.model_dump_json = _serialize_metadata  # type: ignore[method-assign,assignment]
    for update_type, function in (
        (u.UpgradeFormatVersionUpdate, _upgrade_format_version),
        (u.AddSnapshotUpdate, _add_snapshot),
    ):
        original = u._apply_table_update.dispatch(update_type)
        u._apply_table_update.register(update_type, functools.partial(function, original))
    for model, key in (
        (iceberg.NestedField, "type"),
        (iceberg.ListType, "element"),
        (iceberg.MapType, "key"),
        (iceberg.MapType, "value"),
    ):
        model.__init__ = _parse_opaque_type(model.__init__, key)  # type: ignore[method-assign]
    for timestamp_type in (iceberg.TimestampNanoType, iceberg.TimestamptzNanoType):
        conversions.from_json.register(timestamp_type, _parse_nanoseconds)  # type: ignore[arg-type]
        conversions.to_json.register(timestamp_type, _format_nanoseconds)  # type: ignore[arg-type]


def _serialize_metadata(metadata: TableMetadataV3, **options: Any) -> str:
    # The field is required, and PyIceberg leaves it unset in a new table.
    complete = metadata.model_copy(update={"next_row_id": metadata.next_row_id or 0})
    return IcebergBaseModel.model_dump_json(complete, **options)


def _upgrade_format_version(
    apply_update: Callable[..., TableMetadata],
    update: u.UpgradeFormatVersionUpdate,
    base: TableMetadata,
    context: object,
) -> TableMetadata:
    metadata = apply_update(update, base, context)
    if isinstance(metadata, TableMetadataV3) and metadata.next_row_id is None:
        return metadata.model_copy(update={"next_row_id": 0})
    return metadata


def _add_snapshot(
    apply_update: Callable[..., TableMetadata],
    update: u.AddSnapshotUpdate,
    base: TableMetadata,
    context: object,
) -> TableMetadata:
    snapshot = update.snapshot
    if not isinstance(base, TableMetadataV3):
        return apply_update(update, base, context)
    # A commit to another branch takes sequence numbers and row ids, and fails no requirement.
    next_row_id, first_row_id = base.next_row_id or 0, snapshot.first_row_id
    if first_row_id is None or snapshot.added_rows is None or first_row_id < next_row_id:
        raise CommitFailedException(
            f"The snapshot's first-row-id is {first_row_id}, and next-row-id is {next_row_id}."
        )
    if (snapshot.sequence_number or 0) <= base.last_sequence_number:
        raise CommitFailedException(f"Sequence number {snapshot.sequence_number} is in use.")
    metadata = apply_update(update, base, context)
    return metadata.model_copy(update={"next_row_id": first_row_id + snapshot.added_rows})


def _parse_opaque_type(initialize: Callable[..., None], key: str) -> Callable[..., None]:
    """Wraps a model's `__init__`, which pydantic calls with the keys of the JSON object."""

    @functools.wraps(initialize)
    def initialize_model(model: object, /, *arguments: object, **data: object) -> None:
        if isinstance(name := data.get(key), str) and _OPAQUE_TYPE_NAME.fullmatch(name):
            data[key] = OpaqueType(name)
        initialize(model, *arguments, **data)

    return initialize_model


def _parse_nanoseconds(_: iceberg.PrimitiveType, value: str | int) -> int:
    if isinstance(value, int):
        return value
    fraction = _FRACTION.search(value)
    timestamp = datetime.fromisoformat(_FRACTION.sub("", value))
    elapsed = timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - _EPOCH
    nanoseconds = int(fraction[1][:9].ljust(9, "0")) if fraction else 0
    return elapsed // timedelta(seconds=1) * 10**9 + nanoseconds


def _format_nanoseconds(timestamp_type: iceberg.PrimitiveType, value: int) -> str:
    seconds, nanoseconds = divmod(value, 10**9)
    zone = "+00:00" if isinstance(timestamp_type, iceberg.TimestamptzNanoType) else ""
    return f"{_EPOCH + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}.{nanoseconds:09}{zone}"
