"""Expiry preserves the evidence that staleness needs."""

from orca_core import lineage, tables
from tests.core.maintenance.steps import NO_RETENTION, T, append
from tests.support.rows import get_snapshots
from tests.support.steps import OTHER


def test_an_external_delete_stays_stale_after_its_snapshot_is_expired(lake):
    for key in "ab":
        append(lake, key, 1)
        with lake.run("q") as run, run.step("copy", key, reads=[T], replaces=[OTHER]) as ctx:
            tables.append(ctx, OTHER, tables.read(ctx, T, partition_by="k"), partition_by="k")
    lake.catalog.load_table(T).delete("k = 'a'")
    append(lake, "c", 1)
    lake.maintain(T, **NO_RETENTION)
    assert len(get_snapshots(lake, T)) == 1
    assert [(stale.dataset, stale.partition) for stale in lineage.stale(lake)] == [(OTHER, "a")]
