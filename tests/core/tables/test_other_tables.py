"""Tables that other engines made, or write to."""

import uuid
from datetime import datetime
from pathlib import Path

import dagster as dg
import polars as pl
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from dagster_iceberg.config import IcebergCatalogConfig
from dagster_iceberg.io_manager.arrow import PyArrowIcebergIOManager
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.table import StaticTable
from pyiceberg.table import update as u
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import Record

from orca_core import tables
from orca_core.errors import UnsupportedTable
from orca_core.iceberg.file_io import get_local_path
from orca_core.testing import Point, watch
from tests.core.tables.engines import assert_metadata_is_true
from tests.core.tables.steps import (
    T,
    append,
    create,
    edit_metadata,
    files,
    get_data_paths,
    load_table,
    read,
    replace,
    scan,
    step,
    upsert,
)
from tests.support.rows import find_orphan_files, read_column, read_rows

ROWS = pa.table({"k": ["a", "a", "b", "b"], "v": [1, 2, 3, 4]})
BY_K = ("k", IdentityTransform())
A = {"keys": ["a"], "partition_by": "k"}
NEW_A = {"k": ["a"], "v": [10]}


def values(read_rows):
    return sorted(read_rows["v"].to_pylist())


def build_data_file(
    path, count, *partition, content=DataFileContent.DATA, file_format=FileFormat.PARQUET
):
    return DataFile.from_args(
        content=content,
        file_path=str(path),
        file_format=file_format,
        partition=Record(*partition),
        record_count=count,
        file_size_in_bytes=Path(path).stat().st_size,
    )


def add_entry(lake, file, inherit=False):
    """Commits one file as Java would, which may leave the entry's snapshot id to be inherited."""
    table = load_table(lake)
    content = ManifestContent.DELETES if file.content else ManifestContent.DATA

    class Writer(ManifestWriterV2):
        def content(self):
            return content

        @property
        def _meta(self):
            return super()._meta | {"content": content.name.lower()}

    def new_file():
        return table.io.new_output(f"{table.location()}/metadata/{uuid.uuid4()}.avro")

    snapshot_id, sequence = table.metadata.new_snapshot_id(), table.metadata.next_sequence_number()
    parent, listing = table.current_snapshot(), new_file()
    with Writer(table.spec(), table.schema(), new_file(), snapshot_id, "deflate") as writer:
        added_snapshot_id = None if inherit else snapshot_id
        writer.add_entry(
            ManifestEntry(ManifestEntryStatus.ADDED, added_snapshot_id, None, None, file)
        )
    manifests = [writer.to_manifest_file(), *(parent.manifests(table.io) if parent else [])]
    parent_id = parent and parent.snapshot_id
    with write_manifest_list(2, listing, snapshot_id, parent_id, sequence, "deflate") as out:
        out.add_manifests(manifests)
    snapshot = Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent_id,
        sequence_number=sequence,
        manifest_list=listing.location,
        summary=Summary(Operation.OVERWRITE),
    )
    head = u.SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot_id)
    lake.catalog.commit_table(table, (), (u.AddSnapshotUpdate(snapshot=snapshot), head))


def delete_positions(lake, file, *positions, inherit=False):
    path = lake.home / f"{uuid.uuid4()}.parquet"
    deleted = pa.table({"file_path": [file.file_path] * len(positions), "pos": positions})
    pq.write_table(deleted, path)
    content = DataFileContent.POSITION_DELETES
    add_entry(
        lake, build_data_file(path, len(positions), *file.partition, content=content), inherit
    )


def test_position_deletes_apply_to_every_read(lake):
    many = pa.table({"v": range(100)})
    create(lake, many.schema, **{"write.parquet.row-group-limit": "7"}).append(many)
    delete_positions(lake, files(lake)[0], 0, 8)
    delete_positions(lake, files(lake)[0], 8, 99, inherit=True)
    left, table_scan = sorted(set(range(100)) - {0, 8, 99}), scan(lake)
    assert values(table_scan.to_arrow()) == values(table_scan.to_batches().read_all()) == left
    assert (
        sorted(table_scan.to_polars()["v"])
        == sorted(table_scan.to_lazy_polars().collect()["v"])
        == left
    )


def test_a_rewrite_brings_no_deleted_row_back(lake):
    create(lake, ROWS.schema).append(ROWS)
    delete_positions(lake, files(lake)[0], 0, 2)
    replace(lake, NEW_A, **A)
    assert read_column(lake, T) == [4, 10]
    assert load_table(lake).current_snapshot().summary["orca.replaced-records"] == "1"


def test_an_upsert_neither_matches_nor_brings_back_a_deleted_row(lake):
    create(lake, ROWS.schema).append(ROWS)
    delete_positions(lake, files(lake)[0], 0, 2)
    upsert(lake, {"k": ["x", "x"], "v": [1, 2]}, "v", when_not_matched_insert_all=False)
    assert read_rows(lake, T) == [{"k": "b", "v": 4}, {"k": "x", "v": 2}]


def test_a_delete_that_lands_during_a_rewrite_is_not_lost(lake):
    create(lake, ROWS.schema).append(ROWS)

    def commit_concurrently(point, *_):
        if point is Point.FENCED and len(load_table(lake).snapshots()) == 1:
            delete_positions(lake, files(lake)[0], 2)

    with watch(commit_concurrently):
        replace(lake, NEW_A, **A)
    assert read_column(lake, T) == [4, 10]


def test_files_that_stay_keep_their_sequence_numbers_and_so_their_deletes(lake):
    create(lake, ROWS.schema, BY_K).append(ROWS)
    (stays,) = (file for file in files(lake) if file.partition[0] == "b")
    delete_positions(lake, stays, 0)
    replace(lake, NEW_A, **A)
    assert read_column(lake, T) == values(read(lake)) == [4, 10]
    table = load_table(lake)
    numbers = {
        entry.data_file.file_path: (entry.sequence_number, entry.file_sequence_number)
        for manifest in table.current_snapshot().manifests(table.io)
        for entry in manifest.fetch_manifest_entry(table.io)
    }
    assert numbers[stays.file_path] == (1, 1)


def test_an_unknown_transform_can_be_read_and_is_rejected_for_writing(lake):
    create(lake, ROWS.schema, BY_K).append(ROWS)
    edit_metadata(lake, '"identity"', '"zorder"')
    assert values(read(lake, **A)) == [1, 2]
    with pytest.raises(UnsupportedTable, match="zorder"):
        append(lake, ROWS)


def test_format_version_1_is_written_as_it_is_and_after_an_upgrade(lake):
    replace(lake, ROWS, keys=["a", "b"], partition_by="k", table_properties={"format-version": 1})
    load_table(lake).append(ROWS)
    replace(lake, NEW_A, **A)
    assert (load_table(lake).format_version, read_column(lake, T)) == (1, [3, 3, 4, 4, 10])
    load_table(lake).transaction().upgrade_table_version(2).commit_transaction()
    delete_positions(lake, next(file for file in files(lake) if file.partition[0] == "b"), 0)
    replace(lake, {"k": ["a"], "v": [20]}, **A)
    assert read_column(lake, T) == values(read(lake)) == [3, 4, 4, 20]


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_column_that_the_table_was_partitioned_by_may_have_been_dropped(lake, version):
    old = ROWS.append_column("old", [[1, 1, 1, 2]])
    table = create(lake, old.schema, ("old", IdentityTransform()), **{"format-version": version})
    table.append(old)
    table.update_spec().remove_field("p0").commit()
    table.update_schema().delete_column("old").commit()
    replace(lake, NEW_A, **A)
    assert values(read(lake)) == [3, 4, 10]


def test_files_without_field_ids_are_read_through_the_name_mapping(lake, tmp_path):
    nested = [[{"x": 1}], [], None, [None]]
    pq.write_table(ROWS.append_column("l", [nested]), path := tmp_path / "plain.parquet")
    create(lake, pq.read_schema(path)).add_files([str(path)])
    load_table(lake).update_schema().rename_column("l", "m").commit()
    replace(lake, {**NEW_A, "n": [1]}, **A, schema_update_mode="update")
    assert read(lake, where="k = 'b'")["m"].to_pylist() == [None, [None]]
    assert "n" in [name for field in load_table(lake).name_mapping() for name in field.names]
    assert path.exists()


def test_files_of_pyiceberg_and_of_orca_with_nested_strings_are_read_together(lake):
    nested = pl.DataFrame({"l": [["a"], None], "s": [{"x": "b"}, None]})
    create(lake, nested.to_arrow().schema).append(nested.to_arrow())
    append(lake, nested)
    load_table(lake).append(nested.to_arrow())
    assert scan(lake).to_batches().read_all().to_pylist() == nested.to_dicts() * 3


def test_a_hive_table_has_its_partition_values_filled_in_and_its_int96_times_read(lake, tmp_path):
    schema = pa.schema({"k": pa.int64(), "ts": pa.timestamp("us")})
    table = create(lake, schema, BY_K)
    mapping = table.schema().name_mapping.model_dump_json()
    table.transaction().set_properties(
        {"schema.name-mapping.default": mapping}
    ).commit_transaction()
    far = {"ts": [datetime(9999, 12, 31)]}
    pq.write_table(
        pa.table(far), path := tmp_path / "0.parquet", use_deprecated_int96_timestamps=True
    )
    add_entry(lake, build_data_file(path, 1, 0))
    assert read(lake).to_pydict() == {"k": [0], **far}
    assert read(lake, columns=["k"]).to_pydict() == {"k": [0]}


def test_orc_files_are_read_and_avro_files_rejected_by_name(lake, tmp_path):
    mapping = create(lake, ROWS.schema).schema().name_mapping.model_dump_json()
    pa.orc.write_table(ROWS, path := tmp_path / "rows.orc")
    add_entry(lake, build_data_file(path, 4, file_format=FileFormat.ORC))
    append(lake, NEW_A, table_properties={"schema.name-mapping.default": mapping})
    replace(lake, NEW_A, **A)
    assert values(read(lake)) == [3, 4, 10]
    add_entry(lake, build_data_file(path, 4, file_format=FileFormat.AVRO))
    with pytest.raises(UnsupportedTable, match="Avro"):
        read(lake)


def test_branches_and_tags_survive_and_a_commit_to_a_branch_is_no_obstacle(lake):
    table = create(lake, ROWS.schema, BY_K)
    table.append(ROWS)
    first = table.current_snapshot().snapshot_id
    table.manage_snapshots().create_tag(first, "v1").create_branch(first, "audit").commit()
    table.manage_snapshots().create_branch(first, "main", min_snapshots_to_keep=5).commit()

    def commit_concurrently(point, *_):
        if point is Point.FENCED and len(load_table(lake).snapshots()) == 1:
            load_table(lake).append(ROWS[:1], branch="audit")

    with watch(commit_concurrently):
        replace(lake, NEW_A, **A)
    refs = load_table(lake).refs()
    held = {name: read_column(lake, T, snapshot=ref.snapshot_id) for name, ref in refs.items()}
    assert held == {"main": [3, 4, 10], "v1": [1, 2, 3, 4], "audit": [1, 1, 2, 3, 4]}
    assert refs["main"].min_snapshots_to_keep == 5


def test_the_write_properties_of_the_table_are_honoured(lake, tmp_path):
    properties = {
        "write.parquet.compression-codec": "snappy",
        "write.avro.compression-codec": "zstd",
        "write.target-file-size-bytes": "50000",
        "write.parquet.row-group-limit": "1000",
        "write.metadata.metrics.default": "counts",
        "write.metadata.metrics.column.v": "full",
        "write.data.path": f"file://{tmp_path}/rows",
        "write.metadata.path": f"file://{tmp_path}/notes",
    }
    many = pa.table({"k": ["a"] * 20_000, "v": range(20_000)})
    create(lake, many.schema, **properties)
    append(lake, many.to_reader(500))
    assert len(files(lake)) > 1
    for file in files(lake):
        footer = pq.read_metadata(get_local_path(file.file_path))
        assert file.file_path.startswith(f"file://{tmp_path}/rows/")
        assert file.file_size_in_bytes < 50_000
        assert (footer.row_group(0).column(0).compression, footer.row_group(0).num_rows) == (
            "SNAPPY",
            1000,
        )
        assert (list(file.lower_bounds), list(file.null_value_counts)) == ([2], [1, 2])
    assert load_table(lake).current_snapshot().manifest_list.startswith(f"file://{tmp_path}/notes/")
    assert_metadata_is_true(load_table(lake))


@pytest.mark.parametrize(("enabled", "left"), [("true", 3), ("false", 6)])
def test_old_metadata_files_are_deleted_only_if_the_table_says_so(lake, enabled, left):
    properties = {
        "write.metadata.delete-after-commit.enabled": enabled,
        "write.metadata.previous-versions-max": "2",
    }
    create(lake, ROWS.schema, **properties)
    for _ in range(5):
        append(lake, ROWS)
    assert (
        len(list(Path(get_local_path(load_table(lake).location())).rglob("*.metadata.json")))
        == left
    )


def test_many_small_commits_merge_their_manifests_and_lose_no_row(lake):
    for value in range(20):
        append(lake, {"k": [str(value % 3)], "v": [value]}, partition_by="k")
    replace(lake, {"k": ["0"], "v": [99]}, keys=["0"], partition_by="k")
    table = load_table(lake)
    assert read_column(lake, T) == [value for value in range(20) if value % 3] + [99]
    assert len(table.current_snapshot().manifests(table.io)) < 10
    assert_metadata_is_true(table)
    assert find_orphan_files(lake, T) == []


def test_a_table_outside_the_warehouse_needs_no_declaration(lake):
    table = create(lake, ROWS.schema)
    with step(lake, reads=[]) as ctx:
        tables.append(ctx, table, ROWS)
    with step(lake, reads=[]) as ctx:
        frozen = StaticTable.from_metadata(load_table(lake).metadata_location)
        assert values(tables.read(ctx, frozen)) == [1, 2, 3, 4]
        with pytest.raises(UnsupportedTable, match="no catalog"):
            tables.append(ctx, frozen, ROWS)


@pytest.mark.filterwarnings("ignore")
def test_a_table_of_dagster_iceberg_is_read_and_replaced(lake):
    regions = dg.StaticPartitionsDefinition(["eu", "us"])
    grid = dg.MultiPartitionsDefinition(
        {"d": dg.DailyPartitionsDefinition("2024-01-01"), "r": regions}
    )

    @dg.asset(partitions_def=grid, metadata={"partition_expr": {"d": "ts", "r": "r"}})
    def t(context) -> pa.Table:
        key = context.partition_key.keys_by_dimension
        return pa.table({"ts": [datetime.fromisoformat(key["d"])], "r": [key["r"]], "v": [0]})

    lake.catalog.create_namespace("lake")
    config = IcebergCatalogConfig(properties=dict(lake.catalog.properties))
    external_io_manager = PyArrowIcebergIOManager(
        name=lake.catalog.name, config=config, namespace="lake"
    )

    def materialize_partition(key):
        dg.materialize([t], resources={"io_manager": external_io_manager}, partition_key=key)

    for key in ("2024-01-01|eu", "2024-01-01|us", "2024-01-02|eu"):
        materialize_partition(key)
    before, spec = get_data_paths(lake), load_table(lake).spec()
    options = {"keys": ["2024-01-01|eu"], "partition_by": ["ts", "r"]}
    assert read(lake, **options).num_rows == 1
    rows = {"ts": [datetime(2024, 1, 1, 9)], "r": ["eu"], "v": [1]}
    replace(lake, rows, **options, partition_spec_update_mode="error")
    assert (read_column(lake, T), len(before & get_data_paths(lake)), load_table(lake).spec()) == (
        [0, 0, 1],
        2,
        spec,
    )
    materialize_partition("2024-01-01|eu")
    assert read_column(lake, T) == [0, 0, 0]
