"""Opens scans of the rows that a past attempt read."""

from dataclasses import replace
from itertools import groupby

from pyiceberg.catalog import Catalog

from orca_core.change_scan import ChangeScan
from orca_core.iceberg import catalog_client
from orca_core.iceberg.filters import RowFilter
from orca_core.model.lineage import PastAttempt
from orca_core.model.provenance import RecordedRead
from orca_core.model.row_set import RowSet
from orca_core.reads import open_scan
from orca_core.scan import Scan, Selection
from orca_core.state import State
from orca_core.state.provenance_store import read_provenance


def open_recorded_scans(state: State, catalog: Catalog, attempt: PastAttempt) -> dict[str, Scan]:
    reads, schema_ids = read_provenance(
        state,
        lambda store: (store.find_attempt_reads(attempt.id), store.find_pinned_schemas(attempt.id)),
    )
    reader = f'Step "{attempt.step}" of run {attempt.run}'
    scans = {}
    for ref, group in groupby(reads, key=lambda read: read.ref):
        table_reads = list(group)
        pin = replace(table_reads[0].snapshot, schema_id=schema_ids.get(ref))
        table = catalog_client.load_table(catalog, ref.dataset)
        scan = _restrict_scan(open_scan(table, pin, Selection(), reader), table_reads)
        widest = min(table_reads, key=lambda read: (bool(read.snapshot_range), read.start_position))
        if snapshot_range := widest.snapshot_range:
            offset = replace(pin, snapshot_id=snapshot_range.start_id)
            scan = ChangeScan.from_scan(
                scan,
                open_scan(table, offset, Selection(), reader).snapshot,
                table.metadata.snapshots if table else (),
                has_change_type=widest.includes_deletes,
            )
            if not widest.includes_deletes:
                # The step saw no deletes in its own columns, which are not recorded.
                scan = replace(scan, tasks=[task for task in scan.tasks if task.is_insert])
        scans[ref.dataset] = scan
    return scans


def _restrict_scan(scan: Scan, reads: list[RecordedRead]) -> Scan:
    """Restricts `scan` to the rows that any of `reads` returned."""
    scan = replace(scan, rows=RowSet.union(read.rows for read in reads))
    if scan.config is None or not any(read.encoded_filter for read in reads):
        return scan
    filters = ((read.rows, read.encoded_filter) for read in reads)
    return replace(scan, filter=RowFilter.from_recorded_reads(filters, scan.config))
