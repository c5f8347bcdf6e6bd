"""Accessors for the private names of PyIceberg that have no public equivalent."""

from collections.abc import Callable, Collection, Mapping

import pyarrow as pa
from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import _read_deletes
from pyiceberg.manifest import DataFile
from pyiceberg.schema import Schema
from pyiceberg.table import Table, Transaction
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.table.update import TableUpdate

type MetadataWriter = Callable[[TableMetadata, FileIO, str], None]


def get_summary_properties(snapshot: Snapshot) -> Mapping[str, str]:
    # A commit calls this for every snapshot, and `Summary.additional_properties` is much slower.
    private = snapshot.summary.__pydantic_private__ if snapshot.summary is not None else None
    return private["_additional_properties"] if private else {}


def get_staged_table(transaction: Transaction) -> Table:
    return transaction._table


def get_staged_updates(transaction: Transaction) -> tuple[TableUpdate, ...]:
    return transaction._updates


def has_field_ids(schema: Schema, field_ids: Collection[int]) -> bool:
    return all(field_id in schema._lazy_id_to_field for field_id in field_ids)


def get_parent_id(schema: Schema, field_id: int) -> int:
    """Returns the id of the enclosing field, or -1 for a top-level column."""
    return schema._lazy_id_to_parent.get(field_id, -1)


def read_position_deletes(io: FileIO, delete_file: DataFile) -> dict[str, pa.ChunkedArray]:
    """Returns the deleted row positions by data file path."""
    return _read_deletes(io, delete_file)


def get_metadata_writer(catalog: MetastoreCatalog) -> MetadataWriter:
    return catalog._write_metadata


def set_metadata_writer(catalog: MetastoreCatalog, writer: MetadataWriter) -> None:
    vars(catalog)["_write_metadata"] = writer
