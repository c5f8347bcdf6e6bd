"""Restores the state database's lineage from the summaries of the snapshots that remain."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched

from pyiceberg.catalog import Catalog

from orca_core.iceberg import catalog_client
from orca_core.iceberg.clones import SOURCE_LOCATION_PROPERTY
from orca_core.iceberg.snapshot_log import build_table_snapshot, build_traced_snapshot, parse_commit
from orca_core.lineage.table_loader import collect_table_error, load_dataset
from orca_core.model.checkpoint import OFFSET_PREFIX, decode_offset
from orca_core.model.commits import CommitRecord
from orca_core.model.lineage import SnapshotRef
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, TableSnapshot
from orca_core.model.summary import CommitSummary
from orca_core.state import State, restore
from orca_core.state.restore import RestoredInput

_COMMIT_BATCH_SIZE = 100
"""Running steps wait for the database while a transaction lasts."""


@dataclass(frozen=True)
class Rebuilt:
    tables: int
    found: int
    """Snapshots that Orca's steps made."""
    restored: int
    """Those of them that the database lacked."""
    errors: dict[str, str] = field(default_factory=dict)
    """The error message of each table that could not be loaded, and was skipped."""


class _CatalogSnapshots:
    """The catalog's snapshots, and Orca's commits among them, oldest first."""

    def __init__(self, catalog: Catalog) -> None:
        self.by_location: defaultdict[str, list[TableSnapshot]] = defaultdict(list)
        self.snapshots: dict[tuple[str, int], TableSnapshot] = {}
        self.commits: list[CommitRecord] = []
        self.names = [".".join(name) for name in catalog_client.list_tables(catalog)]
        self.errors: dict[str, str] = {}
        for name in self.names:
            table = None
            with collect_table_error(catalog, name, self.errors):
                table = load_dataset(catalog, name)
            if table is None:
                continue
            empty = TableSnapshot(
                table.location(), EMPTY_SNAPSHOT_ID, name, str(table.metadata.table_uuid)
            )
            # A table that didn't exist yet was pinned by its name.
            self.by_location[name].append(replace(empty, table=name, table_uuid=""))
            self.by_location[empty.table].append(empty)
            if source_location := table.properties.get(SOURCE_LOCATION_PROPERTY):
                self.by_location[source_location].append(empty)
            previous_id = None
            for snapshot in table.metadata.snapshots:
                # Tracing scans the snapshot list, and only a non-adjacent parent can leave a gap.
                is_adjacent = snapshot.parent_snapshot_id == previous_id
                build_snapshot = build_table_snapshot if is_adjacent else build_traced_snapshot
                previous_id = snapshot.snapshot_id
                source = replace(
                    build_snapshot(table, name, snapshot), schema_id=snapshot.schema_id
                )
                self.snapshots[name, source.snapshot_id] = source
                record = parse_commit(table, name, snapshot)
                if record and record.summary.run:
                    self.commits.append(replace(record, snapshot=source))
        self.commits.sort(key=lambda record: record.snapshot.timestamp_ms or 0)

    def find_inputs(self, record: CommitRecord) -> list[RestoredInput]:
        start_offsets = _find_start_offsets(record.summary)
        return [
            self._find_input(*read)._replace(start_id=start_offsets.get(read))
            for read in record.summary.reads.items()
        ]

    def _find_input(self, location: str, snapshot_id: int) -> RestoredInput:
        """An expired snapshot counts as older than all the remaining ones."""
        tables = self.by_location.get(location) or [TableSnapshot(location, EMPTY_SNAPSHOT_ID)]
        for table in tables:
            if snapshot := self.snapshots.get((table.dataset, snapshot_id)):
                return RestoredInput(snapshot, False)
        return RestoredInput(replace(tables[0], snapshot_id=snapshot_id, timestamp_ms=0), True)


def _find_start_offsets(summary: CommitSummary) -> dict[tuple[str, int], int]:
    """Maps the location and pin of each incremental read to the snapshot after which it began."""
    offsets = {}
    for name, entry in summary.checkpoints.items():
        if name.startswith(OFFSET_PREFIX) and entry.text:
            end = decode_offset("", entry.text)
            start_id = EMPTY_SNAPSHOT_ID
            # A replace may be a full refresh, which ignores the previous offset.
            if entry.previous and entry.previous.text and summary.operation_type.is_incremental:
                start_id = decode_offset("", entry.previous.text).snapshot_id
            offsets[end.table, end.snapshot_id] = start_id
    return offsets


def rebuild(catalog: Catalog, state: State) -> Rebuilt:
    snapshots = _CatalogSnapshots(catalog)
    recorded = state.read(lambda db: restore.find_recorded_commits(db, snapshots.names))
    missing = [
        record
        for record in snapshots.commits
        if SnapshotRef(record.snapshot.dataset, record.snapshot_id) not in recorded
    ]
    # All runs come first, so that one which needs a new number can't take another's.
    run_numbers = state.write(lambda db: restore.restore_runs(db, missing))
    for batch in batched(missing, _COMMIT_BATCH_SIZE, strict=False):
        commits = [(record, snapshots.find_inputs(record)) for record in batch]
        state.write(partial(restore.restore_commits, commits=commits, run_numbers=run_numbers))
    if with_gaps := [item for item in snapshots.snapshots.values() if item.ancestry_gaps]:
        state.write(lambda db: restore.restore_ancestry_gaps(db, with_gaps))
    return Rebuilt(len(snapshots.names), len(snapshots.commits), len(missing), snapshots.errors)
