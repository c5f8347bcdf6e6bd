"""A field that a file lacks has its default or partition value, and never becomes null."""

from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import types as iceberg
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.table.name_mapping import create_mapping_from_schema
from pyiceberg.typedef import Record

from orca_core import tables
from tests.core.tables.steps import (
    T,
    append,
    append_files,
    create,
    get_data_paths,
    load_table,
    read,
    scan,
    upsert,
)

DEFAULTS = [
    (iceberg.BooleanType(), False),
    (iceberg.IntegerType(), 0),
    (iceberg.DoubleType(), 1.5),
    (iceberg.StringType(), ""),
    (iceberg.BinaryType(), b"\x00\xff"),
    (iceberg.FixedType(2), b"ab"),
    (iceberg.DecimalType(9, 2), Decimal("1.50")),
    (iceberg.DateType(), date(2024, 1, 2)),
    (iceberg.TimeType(), time(1, 2, 3)),
    (iceberg.TimestamptzType(), datetime(2024, 1, 2, 3, tzinfo=UTC)),
    (iceberg.UUIDType(), UUID(int=7)),
]


def add_column(lake, path, iceberg_type, default, required=False):
    """Needs the embedded catalog, since Java rejects a default in format version 2."""
    with load_table(lake).update_schema() as update:
        update.add_column(path, iceberg_type, default_value=default, required=required)


def assert_rows_survive_compaction(lake, expected):
    for is_compacted in (False, True):
        if is_compacted:
            previous_paths = get_data_paths(lake)
            lake.maintain(T)
            assert not previous_paths & get_data_paths(lake)
        table_scan = scan(lake)
        for rows in (table_scan.to_arrow(), table_scan.to_batches().read_all()):
            assert rows.sort_by("id").to_pylist() == expected


@pytest.mark.usefixtures("embedded_catalog")
def test_initial_defaults_of_every_type_are_read_and_compacted(lake):
    for row_id in range(6):
        append(lake, {"id": [row_id]})
    for index, (iceberg_type, default) in enumerate(DEFAULTS):
        add_column(lake, f"c{index}", iceberg_type, default)
    defaults = {f"c{index}": default for index, (_, default) in enumerate(DEFAULTS)}
    assert_rows_survive_compaction(lake, [{"id": row_id, **defaults} for row_id in range(6)])


@pytest.mark.usefixtures("embedded_catalog")
def test_polars_and_filters_see_the_default_and_stored_nulls_stay_null(lake):
    append(lake, {"id": [1]})
    add_column(lake, "region", iceberg.StringType(), "eu")
    append(lake, {"id": [2], "region": [None]})
    assert scan(lake).to_polars().lazy().sort("id").collect().rows() == [(1, "eu"), (2, None)]
    assert read(lake, columns=["region"], where="region = 'eu'").to_pylist() == [{"region": "eu"}]


@pytest.mark.parametrize("required", [False, True])
@pytest.mark.usefixtures("embedded_catalog")
def test_nested_fields_get_their_defaults_on_read_and_on_write(lake, required):
    item_type = pa.struct({"a": pa.int64()})
    schema = pa.schema(
        {
            "id": pa.int64(),
            "s": item_type,
            "l": pa.list_(item_type),
            "m": pa.map_(pa.string(), item_type),
        }
    )

    def build_rows(first_id, item):
        return [
            {"id": first_id, "s": item, "l": [None, item], "m": [("k", item), ("n", None)]},
            {"id": first_id + 1, "s": None, "l": None, "m": None},
        ]

    for first_id in range(0, 12, 2):
        if first_id == 10:
            for parent in ("s", "l", "m"):
                add_column(lake, (parent, "b"), iceberg.LongType(), 7, required)
        append(lake, pa.Table.from_pylist(build_rows(first_id, {"a": 1}), schema))
    expected = [row for index in range(0, 12, 2) for row in build_rows(index, {"a": 1, "b": 7})]
    assert_rows_survive_compaction(lake, expected)


@pytest.mark.usefixtures("embedded_catalog")
def test_a_missing_input_column_gets_the_write_default(lake, tmp_path):
    append(lake, {"id": [1]})
    add_column(lake, "region", iceberg.StringType(), "initial", required=True)
    with load_table(lake).update_schema() as update:
        update.set_default_value("region", "write")
    append(lake, {"id": [2]})
    pq.write_table(pa.table({"id": [3]}), tmp_path / "export.parquet")
    append_files(lake, tmp_path / "export.parquet")
    with lake.run("test") as run, run.step("step", writes=[T]) as ctx:
        files = tables.write_files(tables.target(ctx, T), pa.table({"id": [4]}))
        tables.append_files(ctx, T, files)
    assert read(lake).sort_by("id")["region"].to_pylist() == ["initial", "write", "write", "write"]


@pytest.mark.parametrize("schema_update_mode", ["error", "update"])
@pytest.mark.usefixtures("embedded_catalog")
def test_an_upsert_applies_write_defaults_to_inserted_rows_only(lake, schema_update_mode):
    append(lake, {"id": [1], "v": [0]})
    for index, (iceberg_type, default) in enumerate(DEFAULTS):
        add_column(lake, f"c{index}", iceberg_type, default)
    defaults = {f"c{index}": default for index, (_, default) in enumerate(DEFAULTS)}
    nulls = dict.fromkeys(defaults)
    values = nulls | {"c1": 5, "c3": "stored", "c10": UUID(int=9)}
    stored_rows = [{"id": 2, "v": 0, **values}, {"id": 3, "v": 0, **nulls}]
    append(lake, pa.Table.from_pylist(stored_rows, scan(lake).schema))
    upsert(lake, {"id": [4, 3, 2, 1], "v": [1] * 4}, "id", schema_update_mode=schema_update_mode)
    assert read(lake).sort_by("id").to_pylist() == [
        {"id": row_id, "v": 1, **expected}
        for row_id, expected in enumerate([defaults, values, nulls, defaults], 1)
    ]


def test_a_nested_uuid_column_can_be_read_with_and_without_matching_rows(lake):
    item = pa.StructArray.from_arrays([pa.array([UUID(int=1)], pa.uuid())], ["u"])
    append(lake, {"id": [1], "s": item, "l": pa.ListArray.from_arrays([0, 1], item)})
    assert read(lake).to_pylist() == [{"id": 1, "s": item[0].as_py(), "l": item.to_pylist()}]
    for where, row_count in (("id = 1", 1), ("id = 2", 0)):
        table_scan = scan(lake, where=where)
        assert len(table_scan.to_arrow()) == len(table_scan.to_pandas()) == row_count
        assert (
            len(table_scan.to_polars()) == len(table_scan.to_lazy_polars().collect()) == row_count
        )


def test_an_upsert_retains_omitted_nested_and_uuid_columns_of_matched_rows(lake):
    item_type = pa.struct({"a": pa.int64(), "u": pa.uuid()})
    item = pa.StructArray.from_arrays(
        [pa.array([1, 2]), pa.array([UUID(int=1), None], pa.uuid())], type=item_type
    )
    omitted = {
        "u": pa.array([UUID(int=3), UUID(int=4)], pa.uuid()),
        "s": item,
        "l": pa.ListArray.from_arrays([0, 2, 2], item),
        "m": pa.array([None, [("k", [1, None])]], pa.map_(pa.string(), pa.list_(pa.int64()))),
    }
    append(lake, {"id": [1, 2], "v": [0, 0], **omitted})
    stored_rows = read(lake).sort_by("id").to_pylist()
    upsert(lake, {"id": [3, 2, 1], "v": [1, 1, 1]}, "id", schema_update_mode="update")
    assert read(lake).sort_by("id").to_pylist() == [
        *(row | {"v": 1} for row in stored_rows),
        {"id": 3, "v": 1, **dict.fromkeys(omitted)},
    ]


@pytest.mark.parametrize("file_has_struct", [False, True])
def test_a_nested_identity_partition_value_fills_the_missing_field(lake, tmp_path, file_has_struct):
    address_type = iceberg.StructType(
        iceberg.NestedField(3, "city", iceberg.StringType()),
        iceberg.NestedField(4, "zip", iceberg.LongType()),
    )
    schema = Schema(
        iceberg.NestedField(1, "id", iceberg.LongType()),
        iceberg.NestedField(2, "address", address_type),
    )
    mapping = {"schema.name-mapping.default": create_mapping_from_schema(schema).model_dump_json()}
    create(lake, schema, ("address.city", "identity"), **mapping)
    table = load_table(lake)
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as update:
        for row_id in range(6):
            path = tmp_path / f"{row_id}.parquet"
            address = {"address": [{"zip": 5}]} if file_has_struct else {}
            pq.write_table(pa.table({"id": [row_id], **address}), path)
            data_file = DataFile.from_args(
                content=DataFileContent.DATA,
                file_path=str(path),
                file_format=FileFormat.PARQUET,
                partition=Record("Oslo"),
                record_count=1,
                file_size_in_bytes=path.stat().st_size,
            )
            data_file.spec_id = table.spec().spec_id
            update.append_data_file(data_file)
    address = {"city": "Oslo", "zip": 5 if file_has_struct else None}
    assert_rows_survive_compaction(lake, [{"id": index, "address": address} for index in range(6)])
