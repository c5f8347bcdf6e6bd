"""Small runs on a table of a key `k` and a value `v`, and other engines' work on it."""

import os
import signal
import time
import uuid
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest as m
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.typedef import Record

from orca_core import tables
from orca_core.errors import ConcurrentWrite
from orca_core.iceberg import catalog_client
from orca_core.iceberg.file_io import get_local_path
from orca_core.iceberg.table_update import PendingTableUpdate
from orca_core.model.identity import StepDefinition
from tests.support.rows import get_snapshots, read_column
from tests.support.steps import InjectedError, make_rows

T = "lake.t"
ZERO = timedelta(0)
NO_RETENTION = {"keep": ZERO, "orphan_age": ZERO}


def build_frame(key, values):
    return make_rows(*values, key=key)


def write(ctx, values, dataset=T, **options):
    rows = build_frame(ctx.partition, values)
    return tables.append(ctx, dataset, rows, **{"partition_by": "k", **options})


def append(lake, key, *values, dataset=T, mode="writes", **options):
    """One run with one commit. Gives the run's number."""
    with lake.run("p") as run, run.step("s", key, **{mode: [dataset]}) as ctx:
        write(ctx, values, dataset, **options)
    return run.number


def replace(lake, key, *values, **options):
    return append(lake, key, *values, mode="replaces", **options)


def upsert(lake, **values):
    rows = pa.table({"k": list(values), "v": list(values.values())})
    with lake.run("p") as run, run.step("s", writes=[T]) as ctx:
        tables.upsert(ctx, T, rows, "k")
    return run.number


@contextmanager
def fail_attempt(lake, key="a", **declared):
    """An attempt that fails at the end of the block. Entering it again resumes its run."""
    with (
        suppress(InjectedError),
        lake.run("f", key="once") as run,
        run.step("s", key, **declared) as ctx,
    ):
        yield ctx
        raise InjectedError


@contextmanager
def run_orchestrated_step(lake, token, step="s", run_group="", **declared):
    """A step of an orchestrator's run."""
    described = StepDefinition("job", step, "a", ["a"], external_id=token, **declared)
    attempt = lake.begin_attempt(described, token, run_group=run_group or token)
    try:
        yield attempt.ctx
    except Exception as error:
        attempt.end("failed", str(error))
        raise
    attempt.end("succeeded")


def read(ctx, dataset=T):
    return sorted(tables.read(ctx, dataset)["v"].to_pylist())


def history(lake, dataset=T):
    """Each snapshot's values, which fails if any snapshot is unreadable."""
    return [
        read_column(lake, dataset, snapshot=snapshot.snapshot_id)
        for snapshot in get_snapshots(lake, dataset)
    ]


def list_live_files(lake, dataset=T):
    return sorted(
        task.file.file_path for task in lake.catalog.load_table(dataset).scan().plan_files()
    )


def get_table_directory(lake, dataset=T):
    return Path(get_local_path(lake.catalog.load_table(dataset).location()))


def files(root):
    return {path: path.stat().st_size for path in Path(root).rglob("*") if path.is_file()}


def write_orphan_file(path, days_old=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(build_frame("a", [99]), path)
    then = time.time() - days_old * 86400
    os.utime(path, (then, then))
    return path


def advance_clock_days(days):
    """Moves the clock that dates snapshots. The state database's stays."""
    real = time.time
    return patch("time.time", lambda: real() + days * 86400)


def set_properties(lake, properties, dataset=T):
    lake.catalog.load_table(dataset).transaction().set_properties(properties).commit_transaction()


def run_at_stage(stage, action):
    """A `progress` callback that acts once, as maintenance begins that stage."""
    pending = [action]

    def progress(doing, done, total):
        if doing == stage and pending:
            pending.pop()()

    return progress


def maintain_until_killed(lake, stage, after):
    def progress(doing, done, total):
        if doing == stage and (done == total) == after:
            os.kill(os.getpid(), signal.SIGKILL)

    lake.maintain(T, keep=ZERO, progress=progress)


def maintain(lake, times=1):
    return [lake.maintain(T, **NO_RETENTION) for _ in range(times)]


def undo(lake, number):
    return lake.undo(number)


def append_and_check(lake, key, count):
    """Each step reads its pin twice, so a file that maintenance wrongly deletes is missed."""
    value = 0
    while value < count:
        # The step reads the whole table, so the other writer's commits conflict with its own.
        with (
            suppress(ConcurrentWrite),
            lake.run("p") as run,
            run.step("s", key, reads=[T], writes=[T]) as ctx,
        ):
            before = read(ctx)
            write(ctx, [value])
            assert read(ctx) == before
            value += 1


def delete_by_position(lake, value):
    """Deletes a row as a merge-on-read engine does."""
    table = lake.catalog.load_table(T)
    data, position = next(
        (task.file, values.index(value))
        for task in table.scan().plan_files()
        if value in (values := pq.read_table(get_local_path(task.file.file_path))["v"].to_pylist())
    )
    path = f"{table.location()}/data/{uuid.uuid4()}-deletes.parquet"
    pq.write_table(
        pa.table({"file_path": [data.file_path], "pos": [position]}), get_local_path(path)
    )
    deletes = m.DataFile.from_args(
        content=m.DataFileContent.POSITION_DELETES,
        file_path=path,
        file_format=m.FileFormat.PARQUET,
        partition=Record(*data.partition),
        record_count=1,
        file_size_in_bytes=Path(get_local_path(path)).stat().st_size,
    )

    class DeletesWriter(m.ManifestWriterV2):
        def content(self):
            return m.ManifestContent.DELETES

    parent, sequence = table.current_snapshot(), table.metadata.next_sequence_number()
    snapshot_id = uuid.uuid4().int >> 65
    output = table.io.new_output(f"{table.location()}/metadata/{snapshot_id}-m0.avro")
    with DeletesWriter(table.spec(), table.schema(), output, snapshot_id, "deflate") as writer:
        writer.add_entry(
            m.ManifestEntry(m.ManifestEntryStatus.ADDED, snapshot_id, None, None, deletes)
        )
    manifest = writer.to_manifest_file()
    manifest[3] = m.ManifestContent.DELETES
    output = table.io.new_output(f"{table.location()}/metadata/snap-{snapshot_id}-0-deletes.avro")
    with m.write_manifest_list(
        2, output, snapshot_id, parent.snapshot_id, sequence, "deflate"
    ) as listing:
        listing.add_manifests([manifest, *parent.manifests(table.io)])
    snapshot = Snapshot(
        snapshot_id=snapshot_id,
        parent_snapshot_id=parent.snapshot_id,
        sequence_number=sequence,
        timestamp_ms=table.metadata.last_updated_ms + 1,
        manifest_list=output.location,
        summary=Summary(Operation.DELETE),
        schema_id=parent.schema_id,
    )
    request = catalog_client.SnapshotRequest(PendingTableUpdate.from_table(table), snapshot)
    catalog_client.commit_snapshots([request])
