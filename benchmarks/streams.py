"""Peak resident memory for writing a partitioned stream that is larger than memory, and reading it.

    python -m benchmarks.streams [--gigabytes 4]

Each case runs in a process of its own, on Linux. The data goes in a temporary directory.
"""

import argparse
import multiprocessing
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from orca_core import Ctx, Lake, tables  # isort: skip (it loads sqlite3 ahead of PyArrow)

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

TABLE = "bench.events"
DAYS = 365
TEXT_BYTES = 100
ROW_BYTES = 8 + 4 + 8 + 4 + TEXT_BYTES
BATCH_ROWS = 1 << 16
SCHEMA = pa.schema({"id": pa.int64(), "day": pa.date32(), "x": pa.float64(), "text": pa.string()})


def generate_batches(rows: int, scattered: bool) -> Iterator[pa.RecordBatch]:
    """Rows of random text, either in order of day or with every day in every batch."""
    random = np.random.default_rng(0)
    letters = random.integers(ord("a"), ord("q"), BATCH_ROWS * TEXT_BYTES, np.uint8)
    offsets = pa.py_buffer(np.arange(BATCH_ROWS + 1, dtype=np.int32) * TEXT_BYTES)
    for start in range(0, rows, BATCH_ROWS):
        ids = np.arange(start, min(rows, start + BATCH_ROWS))
        days = ids % DAYS if scattered else ids * DAYS // rows
        shifted = pa.py_buffer(np.roll(letters, start // BATCH_ROWS))
        text = pa.StringArray.from_buffers(len(ids), offsets, shifted)
        columns = [ids, (19_723 + days).astype(np.int32), random.random(len(ids)), text]
        yield pa.record_batch(columns, schema=SCHEMA)


@contextmanager
def open_step(directory: Path) -> Iterator[Ctx]:
    with (
        Lake(directory / "lake") as lake,
        lake.run("bench") as run,
        run.step("step", reads=[TABLE], writes=[TABLE]) as ctx,
    ):
        yield ctx


def write_stream(directory: Path, rows: int, stream: object) -> None:
    with open_step(directory) as ctx:
        assert tables.append(ctx, TABLE, stream, partition_by="day").rows == rows


def write_sorted_reader(directory: Path, rows: int) -> None:
    write_stream(
        directory,
        rows,
        pa.RecordBatchReader.from_batches(SCHEMA, generate_batches(rows, scattered=False)),
    )


def write_scattered_reader(directory: Path, rows: int) -> None:
    write_stream(
        directory,
        rows,
        pa.RecordBatchReader.from_batches(SCHEMA, generate_batches(rows, scattered=True)),
    )


def write_scattered_lazy_frame(directory: Path, rows: int) -> None:
    import polars as pl

    write_stream(
        directory, rows, pl.scan_parquet(directory / "source").with_columns(pl.col("x") * 2)
    )


def read_batches(directory: Path, rows: int) -> None:
    with open_step(directory) as ctx:
        total = sum(pc.sum(batch["id"]).as_py() for batch in tables.batches(ctx, TABLE))
    assert total == rows * (rows - 1) // 2


def write_source_files(directory: Path, rows: int) -> None:
    (directory / "source").mkdir()
    for number, batch in enumerate(generate_batches(rows, scattered=True)):
        path = directory / "source" / f"{number}.parquet"
        pq.write_table(pa.table(batch), path, compression="none", use_dictionary=False)


def measure_case(
    case: Callable[[Path, int], None], directory: Path, rows: int
) -> tuple[float, float]:
    """The case's seconds of CPU, and its process's peak resident megabytes."""
    start_time = time.process_time()
    case(directory, rows)
    # Unlike ru_maxrss, VmHWM excludes the parent process's memory.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.process_time() - start_time, int(kibibytes) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    rows = int(parser.parse_args().gigabytes * 1e9 / ROW_BYTES)
    print(f"{rows:,} rows of {ROW_BYTES} bytes, in {DAYS} partitions")
    print(f"{'case':28}{'CPU s':>8}{'peak MB':>9}{'files':>7}")
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="orca-streams-") as name,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes,
    ):
        directory = Path(name)
        write_source_files(directory, rows)
        for case in (
            write_scattered_lazy_frame,
            read_batches,
            write_scattered_reader,
            write_sorted_reader,
        ):
            if case is not read_batches:
                shutil.rmtree(directory / "lake", ignore_errors=True)
            seconds, peak = processes.submit(measure_case, case, directory, rows).result()
            files = len(list((directory / "lake").rglob("*.parquet")))
            label = case.__name__.replace("_", " ")
            print(f"{label:28}{seconds:8.1f}{peak:9.0f}{files:7}", flush=True)


if __name__ == "__main__":
    main()
