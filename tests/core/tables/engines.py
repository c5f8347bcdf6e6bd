"""Checks on a table that use none of Orca's code."""

from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.conversions import from_bytes


def raw_values(column):
    """As Iceberg's metadata holds them."""
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if pa.types.is_date32(column.type) else pa.int64())
    return list(map(_bytes_for_uuid, column.to_pylist()))


def _bytes_for_uuid(value):
    return value.bytes if isinstance(value, UUID) else value


def assert_metadata_is_true(table):
    """Every count, bound and partition value that an engine may skip a file by."""
    tasks = list(table.scan().plan_files())
    for file in (task.file for task in tasks):
        source = table.io.new_input(file.file_path)
        with source.open() as stream:
            rows = pq.ParquetFile(stream).read()
        assert (file.record_count, file.file_size_in_bytes) == (rows.num_rows, len(source))
        for arrow_field, column in zip(rows.schema, rows.columns, strict=True):
            label = (arrow_field.metadata or {}).get(b"PARQUET:field_id")
            field = table.schema().find_field(int(label) if label else arrow_field.name)
            if field.field_type.is_primitive:
                _check_column(table, file, field, raw_values(column))
    totals = table.current_snapshot().summary
    assert int(totals["total-data-files"]) == len(tasks)
    assert int(totals["total-records"]) == sum(task.file.record_count for task in tasks)


def _check_column(table, file, field, values):
    field_id, field_type = field.field_id, field.field_type
    assert file.null_value_counts.get(field_id, values.count(None)) == values.count(None)
    assert file.value_counts.get(field_id, len(values)) == len(values)
    ordered = [value for value in values if value is not None and value == value]
    if field_id in file.lower_bounds:
        assert _bytes_for_uuid(from_bytes(field_type, file.lower_bounds[field_id])) <= min(ordered)
    if field_id in file.upper_bounds:
        assert _bytes_for_uuid(from_bytes(field_type, file.upper_bounds[field_id])) >= max(ordered)
    for position, partition_field in enumerate(table.specs()[file.spec_id].fields):
        if partition_field.source_id == field_id:
            transform = partition_field.transform.transform(field_type)
            transformed_values = {repr(transform(value)) for value in values}
            assert transformed_values == {repr(_bytes_for_uuid(file.partition[position]))}
