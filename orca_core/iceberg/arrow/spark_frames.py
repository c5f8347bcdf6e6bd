"""Runs functions of Arrow streams on Spark's executors. It needs no Iceberg jar."""

import base64
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.errors import PySparkTypeError
from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_type

from orca_core.errors import SchemaMismatch
from orca_core.iceberg.arrow import leaves, schema_evolution
from orca_core.iceberg.arrow.type_hints import cast_batches

_TYPE_KEY = "orca.type"
"""The key of a column's original type in its metadata, which Spark keeps until it is modified."""


def to_spark(
    split_readers: Sequence[Callable[[], Iterable[pa.RecordBatch]]],
    schema: pa.Schema,
    session: SparkSession | None,
) -> DataFrame:
    """Returns a frame with one partition for each of the picklable `split_readers`."""
    session = session or SparkSession.getActiveSession() or SparkSession.builder.getOrCreate()
    # Each task deserializes only its own split.
    payloads = [pickle.dumps(read_split) for read_split in split_readers]

    def read_splits(index_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for indexes in index_batches:
            for index in indexes.column(0).to_pylist():
                for batch in pickle.loads(payloads[index])():
                    yield leaves.convert_leaves(batch, _convert_leaf)

    converted = leaves.convert_schema(schema, _convert_leaf)
    spark_schema = from_arrow_schema(converted, prefer_timestamp_ntz=True)
    for field, spark_field in zip(schema, spark_schema, strict=True):
        if field.type != converted.field(field.name).type:
            serialized = pa.schema([field]).serialize().to_pybytes()
            spark_field.metadata = {_TYPE_KEY: base64.b64encode(serialized).decode()}
    indexes = session.range(len(payloads), numPartitions=max(1, len(payloads)))
    return indexes.mapInArrow(read_splits, spark_schema)


def _convert_leaf(values: pa.Array) -> pa.Array:
    if values.type == pa.uuid():
        raw_values = values.storage.to_pylist()
        return pa.array([raw and str(uuid.UUID(bytes=raw)) for raw in raw_values], pa.string())
    if pa.types.is_fixed_size_binary(values.type):
        return values.cast(pa.binary())
    if pa.types.is_time(values.type):
        return values.cast(pa.int64())
    return leaves.cast_to_microseconds(values) if pa.types.is_timestamp(values.type) else values


def get_arrow_schema(frame: DataFrame) -> pa.Schema:
    """Returns the frame's schema, with the original types of the columns that a scan gave it."""
    schema_evolution.validate_unique_names(frame.columns)
    return pa.schema(map(_convert_field, frame.schema))


def _convert_field(field: types.StructField) -> pa.Field:
    try:
        data_type = to_arrow_type(field.dataType)
    except PySparkTypeError:
        data_type = None
    # Spark exports a variant or a geometry as a struct of bytes, and tags one of its fields.
    if data_type is None or schema_evolution.contains_type(data_type, _is_tagged_struct):
        raise SchemaMismatch(
            f'Column "{field.name}" has the Spark type {field.dataType.simpleString()}, which '
            "Orca can't store. Cast it."
        )
    if encoded := field.metadata.get(_TYPE_KEY):
        original = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
        converted = leaves.convert_schema(original, _convert_leaf)
        # A union can widen a column's type, and keep its metadata.
        if from_arrow_schema(converted, prefer_timestamp_ntz=True)[0].dataType == field.dataType:
            data_type = original.types[0]
    comment = field.metadata.get("comment")
    return pa.field(field.name, data_type, metadata=comment and {schema_evolution.DOC_KEY: comment})


def _is_tagged_struct(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and any(field.metadata for field in data_type)


def map_partitions[T](
    frame: DataFrame, schema: pa.Schema, function: Callable[[pa.RecordBatchReader], T]
) -> list[T]:
    """Calls `function` on the executors with each partition's rows, which have `schema`.

    Spark may run a task several times, and returns the result of exactly one of its attempts.
    """

    def run_task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        restored = (rows for batch in batches for rows in _restore_types(batch, schema))
        result = function(pa.RecordBatchReader.from_batches(schema, restored))
        yield pa.record_batch({"result": [pickle.dumps(result)]})

    # Spark resolves the input columns of mapInArrow by name, which fails if one contains a dot.
    renamed = frame.toDF(*(f"column_{index}" for index in range(len(schema))))
    results = renamed.mapInArrow(run_task, "result binary").collect()
    return [pickle.loads(row.result) for row in results]


def _restore_types(batch: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]:
    columns = []
    for field, column in zip(schema, batch.columns, strict=True):
        if schema_evolution.contains_type(field.type, pa.types.is_time):
            column = column.cast(_replace_uuids(field.type))
        columns.append(column)
    rows = pa.record_batch(columns, names=schema.names)
    return list(cast_batches([rows], schema))


def _replace_uuids(target_type: pa.DataType) -> pa.DataType:
    """Returns `target_type` with strings for UUIDs, which Arrow's cast can't parse."""

    def convert_uuids(values: pa.Array) -> pa.Array:
        return _convert_leaf(values) if values.type == pa.uuid() else values

    return leaves.convert_schema(pa.schema({"column": target_type}), convert_uuids).types[0]
