"""Short ways to put history into a lake. Its tables have the columns `day` and `v`."""

from itertools import count

import pyarrow as pa

from orca_core import lineage, tables
from orca_core.lineage import SnapshotRef
from orca_core.state.provenance_store import ProvenanceStore

SCHEMA = pa.schema([("day", pa.string()), ("v", pa.int64())])
_ids = count(1)


def frame(days, v=0):
    return pa.table({"day": list(days), "v": [v] * len(days)}, SCHEMA)


def make(lake, dataset, *days, reads=None, append=False, empty=False, step=None, **options):
    """A run that writes some days, or the whole table. `reads` has each input's options."""
    reads, name = reads or {}, step or dataset.rpartition(".")[2]
    declared = {"writes" if append else "replaces": [dataset], "reads": list(reads)}
    with (
        lake.run("nightly", code="v1", partitions=days) as run,
        run.step(name, days[0] if len(days) == 1 else "", **declared) as ctx,
    ):
        for source, read_options in reads.items():
            tables.read(ctx, source, **read_options)
        rows = frame([] if empty else days or ["all"], run.number)
        done = tables.append(ctx, dataset, rows, partition_by="day" if days else [], **options)
    return SnapshotRef(dataset, done.snapshot_id)


def record(run, step, reads=(), writes=(), partition=""):
    """An attempt that records reads and commits by hand, with no table behind them."""
    names = [at.dataset for at in reads]
    made = [SnapshotRef(at, next(_ids)) if isinstance(at, str) else at for at in writes]
    declared = {"reads": filter(None, names), "writes": filter(None, (at.dataset for at in made))}
    with run.step(step, partition, **declared) as ctx:
        for at in reads:
            ctx.pin(f"file:///{at.dataset}", at.snapshot, at.dataset)
        for at in made:
            ctx.committed(f"file:///{at.dataset}", at.snapshot, at.dataset)
    return made[0] if len(made) == 1 else made


def foreign(lake, dataset, *days, properties=None):
    """An append by another engine."""
    lake.catalog.create_namespace_if_not_exists(dataset.rpartition(".")[0])
    table = lake.catalog.create_table_if_not_exists(dataset, SCHEMA, properties=properties or {})
    table.append(frame(days, -1))
    return SnapshotRef(dataset, table.current_snapshot().snapshot_id)


def get_latest_ref(lake, dataset):
    return SnapshotRef(dataset, lineage.latest(lake.state, dataset))


def get_depths(walk):
    assert len({made.at for made in walk}) == len(walk)
    return {made.at: made.depth for made in walk}


def stale(lake):
    return [(item.dataset, item.partition, item.cause) for item in lineage.stale(lake)]


SAME_DAY = {"partition_by": "day"}


def record_listed_datasets(monkeypatch):
    """Returns a list that receives each dataset whose history an analysis lists."""
    datasets, list_read_outlines = [], ProvenanceStore.list_read_outlines

    def record_call(store, dataset, *arguments):
        datasets.append(dataset)
        return list_read_outlines(store, dataset, *arguments)

    monkeypatch.setattr(ProvenanceStore, "list_read_outlines", record_call)
    return datasets
