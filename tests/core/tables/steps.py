"""One-step runs, so that a test shows only its rows and keys."""

from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pyarrow as pa

from orca_core import Partitions, Window, tables
from orca_core.iceberg.file_io import get_local_path

T = "lake.t"


@contextmanager
def step(lake, keys=(), **declared):
    with (
        lake.run("test", partitions=list(keys)) as run,
        run.step("step", **(declared or {"reads": [T], "writes": [T]})) as ctx,
    ):
        yield ctx


def _get_partition_keys(keys, options):
    partitions = options.get("partition_by")
    return list(partitions.keys) if isinstance(partitions, Partitions) else keys


def _wrap_in_step(function):
    def call_in_step(lake, *arguments, keys=(), table=T, **options):
        with step(lake, _get_partition_keys(keys, options), reads=[table], writes=[table]) as ctx:
            return function(ctx, table, *map(_to_table, arguments), **options)

    return call_in_step


def _to_table(rows):
    return pa.table(rows) if isinstance(rows, dict) else rows


append, replace, upsert, read, scan, append_files = map(
    _wrap_in_step,
    (tables.append, tables.replace, tables.upsert, tables.read, tables.scan, tables.append_files),
)
delete = _wrap_in_step(tables.delete)


def create(lake, schema, *partition_fields, **properties):
    """A table as someone else would make it. A partition field is a column and a transform."""
    lake.catalog.create_namespace_if_not_exists("lake")
    table = lake.catalog.create_table(T, schema, properties=properties)
    with table.update_spec() as spec:
        for position, (column, transform) in enumerate(partition_fields):
            spec.add_field(column, transform, f"p{position}")
    return table


def load_table(lake):
    return lake.catalog.load_table(T)


def edit_metadata(lake, old, new):
    """Registers the table anew, as its metadata would be had another engine written it."""
    location = Path(get_local_path(load_table(lake).metadata_location))
    assert old in location.read_text()
    edited = location.with_name("00099-edited.metadata.json")
    edited.write_text(location.read_text().replace(old, new))
    lake.catalog.drop_table(T)
    lake.catalog.register_table(T, str(edited))


def files(lake):
    return [task.file for task in load_table(lake).scan().plan_files()]


def get_data_paths(lake):
    return {file.file_path for file in files(lake)}


def by_time(column, *windows, **options):
    return Partitions((column,), {window.key: (window,) for window in windows}, **options)


def day(key, zone="UTC", days=1, format="%Y-%m-%d"):
    start = datetime.strptime(key, format).replace(tzinfo=ZoneInfo(zone))
    return Window(key, start, start + timedelta(days=days), format)
