"""Maintenance with no retention leaves no deleted value, and keeps what live rows need."""

import zlib
from pathlib import Path

import pyarrow as pa

from orca_core import tables
from tests.core.maintenance.steps import NO_RETENTION, ZERO, T, append, get_table_directory
from tests.support.rows import read_column

ERASURE = {**NO_RETENTION, "hold_failed": ZERO}


def merge_events(lake, **columns):
    with lake.run("cdc") as run, run.step("s", writes=[T]) as ctx:
        options = {"sequence_by": "lsn", "delete_when": "op = 'D'"}
        tables.upsert(ctx, T, pa.table(columns), "v", **options)


def read_decompressed(path):
    """Returns a file's bytes, and for Avro also every deflate stream in it."""
    content = path.read_bytes()
    parts = [content]
    for offset in range(len(content) if path.suffix == ".avro" else 0):
        try:
            parts.append(zlib.decompressobj(-15).decompress(content[offset:]))
        except zlib.error:
            continue
    return b"".join(parts)


def find_value(directory, value):
    return [
        path
        for path in Path(directory).rglob("*")
        if value in path.name or (path.is_file() and value.encode() in read_decompressed(path))
    ]


def test_erased_partition_value_is_in_no_file_or_directory_name(lake):
    append(lake, "secret", 1)
    append(lake, "public", 2)
    with lake.run("erase") as run, run.step("s", writes=[T]) as ctx:
        tables.delete(ctx, T, where="k = 'secret'")
    directory = get_table_directory(lake)
    lake.maintain(T)
    assert {path.suffix for path in find_value(directory, "secret")} >= {".json", ".avro", ""}
    lake.maintain(T, **ERASURE)
    assert find_value(directory, "secret") == []
    append(lake, "public", 3)
    assert read_column(lake, T) == [2, 3]


def test_live_delete_files_and_tombstones_are_no_orphans(lake):
    merge_events(lake, v=[1, 2, 3], lsn=[1, 1, 1], op=["I", "I", "I"])
    merge_events(lake, v=[2], lsn=[5], op=["D"])
    with lake.open_environment("pr-12", create=True) as branch:
        branch.catalog.clone_table(T)
        lake.maintain(T, **ERASURE, compact=False)
        merge_events(lake, v=[2], lsn=[4], op=["U"])
        assert read_column(lake, T) == [1, 3]
        with lake.run("reset") as run, run.step("s", reads=[T], writes=[T]) as ctx:
            tables.replace(ctx, T, tables.read(ctx, T).slice(0, 1))
        lake.maintain(T, **ERASURE)
        merge_events(branch, v=[2], lsn=[4], op=["U"])
        assert read_column(branch, T) == [1, 3]
