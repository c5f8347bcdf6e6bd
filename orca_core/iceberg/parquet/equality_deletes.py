"""Applies equality deletes, which identify deleted rows by the values of some columns."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.transforms import IdentityTransform

from orca_core.errors import UnsupportedTable
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.terms import PartitionTerm


def find_key_config(config: TableConfig, field_ids: Sequence[int]) -> TableConfig:
    """Returns the table with only the columns of `field_ids`, which may have been dropped."""
    for schema in (config.schema, *reversed(config.metadata.schemas)):
        paths = config.with_fields(schema.fields).paths
        if field_ids and paths.keys() >= set(field_ids):
            names = {paths[field_id][0] for field_id in field_ids}
            return config.with_fields([field for field in schema.fields if field.name in names])
    raise UnsupportedTable(
        f"The table at {config.location} has equality deletes on the field ids {list(field_ids)}, "
        "which none of its schemas has. Compact it with the engine that wrote them."
    )


def compute_retained_mask(
    rows: pa.Table, deleted_keys: pa.Table, field_ids: Sequence[int], config: TableConfig
) -> pa.BooleanArray:
    """Returns whether each row equals none of `deleted_keys`. A null equals a null."""
    row_codes = key_codes = None
    for field_id in field_ids:
        term = PartitionTerm(field_id, IdentityTransform())
        codes = _encode_values(
            term.compute_values(rows, config), term.compute_values(deleted_keys, config)
        )
        if row_codes is not None:
            # A row that has matched no key so far has a null code, and no key has one.
            codes = _encode_values(
                pc.add(pc.multiply(row_codes, deleted_keys.num_rows), codes[0]),
                pc.add(pc.multiply(key_codes, deleted_keys.num_rows), codes[1]),
            )
        row_codes, key_codes = codes
    return pc.is_null(row_codes).combine_chunks()


def _encode_values(
    row_values: pa.ChunkedArray, key_values: pa.ChunkedArray
) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Returns the index of each value of both columns among the distinct `key_values`."""
    distinct = key_values.unique()
    return (
        pc.index_in(row_values, distinct).cast(pa.int64()),
        pc.index_in(key_values, distinct).cast(pa.int64()),
    )
