"""Reads tables through plain PyIceberg, so that Orca's reader can't hide its writer's faults."""

from pathlib import Path

from orca_core.iceberg.file_io import get_local_path


def read_rows(lake, dataset, snapshot=None):
    """Returns a table's rows as dicts, in a fixed order."""
    rows = lake.catalog.load_table(dataset).scan(snapshot_id=snapshot).to_arrow().to_pylist()
    return sorted(rows, key=repr)


def read_column(lake, dataset, name="v", snapshot=None):
    return sorted(row[name] for row in read_rows(lake, dataset, snapshot))


def get_snapshots(lake, dataset):
    return lake.catalog.load_table(dataset).snapshots()


def find_orphan_files(lake, dataset):
    """Returns the files of a local table that no snapshot or metadata log refers to."""
    table = lake.catalog.load_table(dataset)
    used = {
        table.metadata_location,
        *(entry.metadata_file for entry in table.metadata.metadata_log),
    }
    for snapshot in table.snapshots():
        used.add(snapshot.manifest_list)
        for manifest in snapshot.manifests(table.io):
            if manifest.manifest_path not in used:
                used.add(manifest.manifest_path)
                used.update(e.data_file.file_path for e in manifest.fetch_manifest_entry(table.io))
    present = {
        str(path) for path in Path(get_local_path(table.location())).rglob("*") if path.is_file()
    }
    return sorted(present - {get_local_path(location) for location in used})
