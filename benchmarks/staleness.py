"""Measures the CPU time of `stale` and of row-level lineage: `python -m benchmarks.staleness`.

Each table of a chain has a commit per partition, made from the same partition of the table before.
The records are loaded straight into the state database, and each table has only its last snapshot.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pyarrow as pa
import sqlalchemy as sa
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate

from benchmarks.lineage import Row, get_snapshot_ref, iter_run_rows, populate_state
from orca_core import Lake, lineage
from orca_core.lineage import stale_cursor  # noqa: F401  (keeps imports out of the measurements)
from orca_core.lineage.render import text  # noqa: F401
from orca_core.model.row_set import IntervalSet, RowSet

type KeyValues = Callable[[int], tuple[int | str, ...]]
"""Returns the values of the partition key with a given index."""

KEY_TYPES: dict[str, KeyValues] = {
    "days": lambda index: (index,),
    "strings": lambda index: (f"shop-{index}",),
    "days x 5 strings": lambda index: (index // 5, f"shop-{index % 5}"),
    "5 days x strings": lambda index: (index % 5, f"shop-{index // 5}"),
}


def create_table(lake: Lake, dataset: str, commit_count: int) -> str:
    """Returns the UUID of a table whose current snapshot is that of the last recorded commit."""
    rows = pa.table({"first": ["0"], "second": ["0"]})
    table = lake.catalog.create_table(dataset, rows.schema)
    table.append(rows)
    snapshot_id = get_snapshot_ref(dataset, commit_count - 1).snapshot
    ids = {"snapshot_id": snapshot_id, "sequence_number": commit_count}
    snapshot = table.snapshots()[0].model_copy(update=ids)
    head = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot_id)
    lake.catalog.commit_table(table, (), (AddSnapshotUpdate(snapshot=snapshot), head))
    return str(table.metadata.table_uuid)


def iter_records(
    table_uuids: dict[str, str], key_values: KeyValues, key_count: int
) -> Iterator[tuple[sa.Table, Row]]:
    """The last commit rewrites the first table's first key, which makes that key stale."""
    for index in range(key_count + 1):
        values = key_values(index % key_count)
        rows = RowSet.from_conjunction(
            {str(term): IntervalSet.from_points([value]) for term, value in enumerate(values, 1)}
        )
        tables = table_uuids if index < key_count else {"lake.t0": table_uuids["lake.t0"]}
        yield from iter_run_rows(tables, index, "|".join(map(str, values)), rows)


@contextmanager
def open_chain(directory: Path, table_count: int, key_type: str, key_count: int) -> Iterator[Lake]:
    print(f"{table_count} tables of {key_count:,} keys ({key_type})", flush=True)
    with Lake(directory / f"{table_count}-{key_count}-{key_type.replace(' ', '')}") as lake:
        if not lake.catalog.list_namespaces():
            lake.catalog.create_namespace("lake")
            table_uuids = {
                f"lake.t{index}": create_table(lake, f"lake.t{index}", key_count + (index == 0))
                for index in range(table_count)
            }
            populate_state(lake.state, iter_records(table_uuids, KEY_TYPES[key_type], key_count))
        yield lake


@contextmanager
def print_cpu_time(name: str) -> Iterator[None]:
    started = time.process_time()
    yield
    print(f"  {name}: {time.process_time() - started:.2f} s", flush=True)


def validate_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise SystemExit(f"The query returned {actual} results, expected {expected}.")


def measure_growth(lake: Lake, key_count: int) -> None:
    with print_cpu_time("stale"):
        validate_count(len(lineage.stale(lake)), 2)
    start = get_snapshot_ref("lake.t1", key_count - 1)
    with print_cpu_time("orca lineage --rows"), redirect_stdout(io.StringIO()) as output:
        lineage.show(lake.state, start, partition="")
    validate_count(output.getvalue().count(f"{key_count} snapshots"), 3)


def measure_polls(lake: Lake, table_count: int) -> None:
    with print_cpu_time("stale"):
        validate_count(len(lineage.stale(lake)), table_count - 1)

    def is_included(dataset: str, step: str) -> bool:
        """Excludes the one partition that is directly stale, so that none is."""
        return dataset != "lake.t1"

    _, cursor = lineage.poll_stale(lake, None, is_included)
    for name, index in (("nothing", None), ("the last table", table_count - 1), ("the first", 0)):
        if index is not None:
            with lake.catalog.load_table(f"lake.t{index}").transaction() as transaction:
                transaction.set_properties(changed_at=str(time.time()))
        with print_cpu_time(f"poll_stale, after a change to {name}"):
            partitions, cursor = lineage.poll_stale(lake, cursor, is_included)
        validate_count(len(partitions), 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["growth", "polls"])
    parser.add_argument("--home", type=Path, help="Keeps the lakes, to measure them again.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.home or Path(temporary_directory)
        for key_type in KEY_TYPES if arguments.only != "polls" else ():
            for key_count in (120, 365, 1460):
                with open_chain(directory, 3, key_type, key_count) as lake:
                    measure_growth(lake, key_count)
        if arguments.only != "growth":
            with open_chain(directory, 20, "days", 3650) as lake:
                measure_polls(lake, 20)


if __name__ == "__main__":
    main()
