"""Commits snapshots of given files, as an engine without Orca's commit protocol would."""

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.table import update as u
from pyiceberg.table.snapshots import Operation

from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.manifests import ManifestIndex
from orca_core.iceberg.parquet.deletes import write_position_deletes
from orca_core.iceberg.parquet.reader import DataFileReader
from orca_core.iceberg.snapshot_producer import produce_snapshot
from orca_core.iceberg.table_config import TableConfig
from orca_core.iceberg.table_update import PendingTableUpdate
from tests.core.tables.steps import load_table


def load_manifests(lake):
    table = load_table(lake)
    return ManifestIndex(TableConfig.from_table(table), table.current_snapshot())


def commit_files(lake, added=(), removed=(), parent=None):
    table = load_table(lake)
    snapshot = produce_snapshot(
        PendingTableUpdate.from_table(table),
        parent or load_manifests(lake),
        added,
        removed,
        Operation.OVERWRITE,
        {},
        UncommittedFiles(),
    ).snapshot
    updates = (
        u.AddSnapshotUpdate(snapshot=snapshot),
        u.SetSnapshotRefUpdate(snapshot_id=snapshot.snapshot_id, ref_name="main", type="branch"),
    )
    lake.catalog.commit_table(table, (), updates)


def delete_by_position(lake, ids):
    """Deletes the rows whose column `id` is in `ids`."""
    parent = load_manifests(lake)
    reader, positions = DataFileReader(parent.config, ["id"]), {}
    for file in parent.find_files():
        rows = reader.read_file(file)
        parts = reader.stream_with_positions(file)
        file_positions = pa.chunked_array([part for _, part in parts], pa.int64())
        positions[file] = pc.filter(file_positions, pc.is_in(rows["id"], pa.array(ids, "int64")))
    added, replaced = write_position_deletes(positions, parent.config, UncommittedFiles())
    commit_files(lake, added, replaced, parent)
