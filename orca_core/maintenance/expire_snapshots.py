"""Removes old snapshots from a table's metadata."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import batched
from typing import override

import tenacity
from pydantic import Field
from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import Table, TableProperties
from pyiceberg.table import update as updates
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import SnapshotRefType
from pyiceberg.table.snapshots import Snapshot

from orca_core.commit.checkpoints import plan_checkpoint_repairs
from orca_core.commit.request_tracker import COMMIT_TIMEOUT_SECONDS
from orca_core.errors import CommitFailed, CommitUnknown, InvalidOption, StorageError
from orca_core.iceberg import catalog_client
from orca_core.iceberg.catalog_client import CommitConflictError, CommitStateUnknownError
from orca_core.iceberg.catalog_view import get_production_catalog
from orca_core.iceberg.compat.snapshot_removal import RemoveUnreferencedSnapshots
from orca_core.iceberg.snapshot_log import build_table_snapshot, get_ancestors
from orca_core.lineage.external_changes import record_external_changes
from orca_core.maintenance.catalog_index import CatalogIndex
from orca_core.maintenance.formatting import format_names
from orca_core.maintenance.maintained_table import MaintainedTable
from orca_core.maintenance.options import DEFAULT_KEEP, MaintenanceOptions, MaintenanceReport
from orca_core.maintenance.unread_snapshots import find_unread_snapshots
from orca_core.model.snapshots import TableSnapshot
from orca_core.state.snapshot_store import RunReferences

_MAX_UNKNOWN_OUTCOMES = 3
_MAX_RETENTION_MS = 10**15


@dataclass(frozen=True)
class _ExpiryPlan:
    snapshots: Sequence[Snapshot] = ()
    retaining_runs: Sequence[int] = ()
    """For each old snapshot that a run needs, the run's number."""
    retaining_consumers: Sequence[str] = ()
    """For each old snapshot that an incremental consumer needs, the consumer's dataset."""


def expire_snapshots(
    target: MaintainedTable,
    options: MaintenanceOptions,
    report: MaintenanceReport,
    index: CatalogIndex,
) -> tuple[Table, list[Snapshot]]:
    """Returns the table before the expiry, and the expired snapshots. No file is deleted."""
    recorded_ids = target.store.find_snapshot_ids(expired=False)
    table = target.load_table()
    if options.dry_run:
        plan = _prepare_planner(target, table, options, index)(RunReferences([], []))
        expired = list(plan.snapshots)
        remaining_count = len(table.snapshots()) - len(expired)
    else:
        target.store.record_external_expiry(recorded_ids - _get_snapshot_ids(table))
        updated_table, plan = _expire_with_retry(target, table, options, index)
        remaining_ids = _get_snapshot_ids(updated_table)
        expired = [s for s in table.snapshots() if s.snapshot_id not in remaining_ids]
        remaining_count = len(remaining_ids)
    report.snapshots_expired += len(expired)
    report.snapshots_kept = remaining_count
    if runs := plan.retaining_runs:
        report.notes.append(
            f"Unfinished or failed runs ({format_names(sorted(set(runs)))}) hold {len(runs)} of "
            "the old snapshots."
        )
    if consumers := plan.retaining_consumers:
        report.notes.append(
            f"Incremental consumers ({format_names(sorted(set(consumers)))}) hold "
            f"{len(consumers)} of the old snapshots. Run them, or lower hold_unread."
        )
    return table, expired


def is_gc_enabled(table: Table) -> bool:
    # Iceberg's Java library parses anything but "true" as false.
    return table.properties.get("gc.enabled", "true").strip().lower() == "true"


def get_retention(table: Table, options: MaintenanceOptions) -> timedelta:
    """Returns `keep`, or else the table's retention period, or else the default."""
    if options.keep is not None:
        return options.keep
    default_ms = DEFAULT_KEEP.total_seconds() * 1000
    age_ms = _parse_integer_property(table, TableProperties.MAX_SNAPSHOT_AGE_MS, default_ms)
    # Java's Long.MAX_VALUE, which means forever, overflows a timedelta.
    return timedelta(milliseconds=min(age_ms, _MAX_RETENTION_MS))


def find_retained_snapshot_ids(table: Table, options: MaintenanceOptions) -> set[int]:
    """Returns every ref's snapshot, and those that were a branch's head within its retention."""
    metadata, now_ms = table.metadata, time.time() * 1000
    min_count = _parse_integer_property(table, TableProperties.MIN_SNAPSHOTS_TO_KEEP, 1)
    max_age_ms = get_retention(table, options).total_seconds() * 1000
    by_id = {snapshot.snapshot_id: snapshot for snapshot in metadata.snapshots}
    retained_ids = {ref.snapshot_id for ref in metadata.refs.values()}
    branch_ids = set()
    for ref in metadata.refs.values():
        if ref.snapshot_ref_type == SnapshotRefType.BRANCH:
            # A snapshot's age counts from its child's commit: until then, readers were using it.
            replaced_at_ms = now_ms
            for depth, snapshot in enumerate(_iter_ancestors(by_id, ref.snapshot_id)):
                branch_ids.add(snapshot.snapshot_id)
                is_recent = now_ms - replaced_at_ms < (ref.max_snapshot_age_ms or max_age_ms)
                if is_recent or depth < (ref.min_snapshots_to_keep or min_count):
                    retained_ids.add(snapshot.snapshot_id)
                replaced_at_ms = min(now_ms, snapshot.timestamp_ms)
    # The others were staged, rolled back, or detached from their branch by an earlier expiry.
    last_used_ms = {snapshot_id: snapshot.timestamp_ms for snapshot_id, snapshot in by_id.items()}
    for entry, next_entry in zip(metadata.snapshot_log, metadata.snapshot_log[1:], strict=False):
        old_head, new_head = by_id.get(entry.snapshot_id), by_id.get(next_entry.snapshot_id)
        if old_head and new_head and new_head.timestamp_ms < old_head.timestamp_ms:
            last_used_ms[entry.snapshot_id] = next_entry.timestamp_ms
    return retained_ids | {
        snapshot_id
        for snapshot_id, used_at_ms in last_used_ms.items()
        if snapshot_id not in branch_ids and now_ms - used_at_ms < max_age_ms
    }


def _prepare_planner(
    target: MaintainedTable, table: Table, options: MaintenanceOptions, index: CatalogIndex
) -> Callable[[RunReferences], _ExpiryPlan]:
    """Returns a function that makes no request, so that it can run in a state transaction."""
    retained_ids = find_retained_snapshot_ids(table, options)
    old_snapshots = [s for s in table.snapshots() if s.snapshot_id not in retained_ids]
    if not old_snapshots:
        return lambda _: _ExpiryPlan()
    # Runs are read before offsets too: a consumer's pin becomes its offset when its run ends.
    earlier = target.store.find_run_references(options.hold_failed, options.unfinished)
    consumers = find_unread_snapshots(target, table, index, options.hold_unread)
    old_ids = [snapshot.snapshot_id for snapshot in old_snapshots]

    def plan_expiry(references: RunReferences) -> _ExpiryPlan:
        runs = _map_retaining_runs(table, earlier) | _map_retaining_runs(table, references)
        held_ids = runs.keys() | consumers.keys()
        return _ExpiryPlan(
            [snapshot for snapshot in old_snapshots if snapshot.snapshot_id not in held_ids],
            [runs[snapshot_id] for snapshot_id in old_ids if snapshot_id in runs],
            [consumers[snapshot_id] for snapshot_id in old_ids if snapshot_id in consumers],
        )

    return plan_expiry


def _map_retaining_runs(table: Table, references: RunReferences) -> dict[int, int]:
    """Maps each snapshot that a resumable run needs to the number of one such run."""
    run_by_commit = {
        snapshot_id: run
        for run, record in references.commits
        for snapshot_id in (record.snapshot_id, record.parent_id)
        if snapshot_id is not None
    }
    run_by_snapshot = {snapshot_id: run for run, snapshot_id in references.pins} | run_by_commit
    # A retry follows parent links back to its commit, so it needs every later snapshot too.
    retaining_run = None
    for snapshot_id in reversed(get_ancestors(table)):
        if (retaining_run := run_by_commit.get(snapshot_id, retaining_run)) is not None:
            run_by_snapshot[snapshot_id] = retaining_run
    return run_by_snapshot


def _expire_with_retry(
    target: MaintainedTable, table: Table, options: MaintenanceOptions, index: CatalogIndex
) -> tuple[Table, _ExpiryPlan]:
    unknown_count = 0

    def should_stop(retry_state: tenacity.RetryCallState) -> bool:
        nonlocal unknown_count
        assert retry_state.outcome is not None
        if isinstance(retry_state.outcome.exception(), CommitStateUnknownError):
            unknown_count += 1
            return unknown_count == _MAX_UNKNOWN_OUTCOMES
        return tenacity.stop_after_delay(COMMIT_TIMEOUT_SECONDS)(retry_state)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((CommitConflictError, CommitStateUnknownError)),
        wait=catalog_client.compute_retry_delay,
        stop=should_stop,
        reraise=True,
    )
    loaded = iter([table])
    try:
        return retrying(
            lambda: _try_expiry(target, next(loaded, None) or target.load_table(), options, index)
        )
    except CommitConflictError as error:
        raise CommitFailed(
            f"The expiry of {target.dataset} conflicted with other writers for "
            f"{COMMIT_TIMEOUT_SECONDS} s, so no snapshot was expired. Run maintenance again."
        ) from error
    except CommitStateUnknownError as error:
        raise CommitUnknown(
            f"The catalog didn't respond to the expiry of {target.dataset} ({error}). No file "
            "was deleted. Run maintenance again."
        ) from error


def _try_expiry(
    target: MaintainedTable, table: Table, options: MaintenanceOptions, index: CatalogIndex
) -> tuple[Table, _ExpiryPlan]:
    plan, plan_expiry = _ExpiryPlan(), _prepare_planner(target, table, options, index)

    def select_snapshots(references: RunReferences) -> list[TableSnapshot]:
        nonlocal plan
        plan = plan_expiry(references)
        return [build_table_snapshot(table, target.dataset, s) for s in plan.snapshots]

    ref_ids = {ref.snapshot_id for ref in table.metadata.refs.values()}
    target.store.mark_expired(select_snapshots, ref_ids, options.hold_failed, options.unfinished)
    if not (snapshots := plan.snapshots):
        return table, plan
    # The snapshots are the only evidence of other engines' changes, which staleness depends on.
    record_external_changes(target.resources.state, table, target.dataset, snapshots)
    options.progress("Expiring snapshots", 0, len(snapshots))
    # No requirement lets a REST server reject the removal of a snapshot that has just been tagged.
    if not _commits_in_process(table):
        current_ref_ids = {ref.snapshot_id for ref in target.load_table().metadata.refs.values()}
        if any(snapshot.snapshot_id in current_ref_ids for snapshot in snapshots):
            raise CommitConflictError("A snapshot has been tagged since the expiry was planned.")
    try:
        updated_table = _commit_expiry(table, snapshots)
    except StorageError as error:
        # A server may reject the removal of a snapshot that another request has removed.
        if _get_snapshot_ids(target.load_table()) >= {s.snapshot_id for s in snapshots}:
            raise
        raise CommitConflictError(str(error)) from error
    options.progress("Expiring snapshots", len(snapshots), len(snapshots))
    return updated_table, plan


def _commits_in_process(table: Table) -> bool:
    return isinstance(get_production_catalog(table.catalog), MetastoreCatalog)


def _commit_expiry(table: Table, snapshots: Sequence[Snapshot]) -> Table:
    metadata, snapshot_ids = table.metadata, frozenset(s.snapshot_id for s in snapshots)
    requirements: list[updates.TableRequirement] = [
        _AssertSnapshotsUnreferenced(uuid=metadata.table_uuid, snapshot_ids=snapshot_ids),
        *(
            updates.AssertRefSnapshotId.model_validate(
                {"ref": name, "snapshot-id": ref.snapshot_id}
            )
            for name, ref in metadata.refs.items()
        ),
    ]
    statistics = [
        updates.RemovePartitionStatisticsUpdate.model_validate({"snapshot-id": file.snapshot_id})
        for file in metadata.partition_statistics
        if file.snapshot_id in snapshot_ids
    ]
    # Iceberg 1.8's REST servers accept only one id in an update. In this process, one is faster.
    batch_size = len(snapshot_ids) if _commits_in_process(table) else 1
    removals = [
        RemoveUnreferencedSnapshots.model_validate({"snapshot-ids": batch})
        for batch in batched(sorted(snapshot_ids), batch_size, strict=False)
    ]
    # The snapshots are the only evidence of a checkpoint's rollback.
    repairs = plan_checkpoint_repairs(table)
    properties = [updates.SetPropertiesUpdate(updates=repairs)] if repairs else []
    return catalog_client.commit_table(table, requirements, [*properties, *statistics, *removals])


class _AssertSnapshotsUnreferenced(updates.AssertTableUUID):
    """Removing a snapshot drops a concurrently created tag, and no requirement prevents that.

    Catalogs that apply a commit in this process run this check. A REST server sees only the UUID.
    """

    snapshot_ids: frozenset[int] = Field(exclude=True)

    @override
    def validate(self, base_metadata: TableMetadata | None) -> None:  # type: ignore[override]
        super().validate(base_metadata)
        assert base_metadata is not None
        present_ids = {snapshot.snapshot_id for snapshot in base_metadata.snapshots}
        ref_ids = {ref.snapshot_id for ref in base_metadata.refs.values()}
        if not self.snapshot_ids <= present_ids - ref_ids:
            raise CommitFailedException("A snapshot has been tagged, or has been expired already.")


def _get_snapshot_ids(table: Table) -> set[int]:
    return {snapshot.snapshot_id for snapshot in table.snapshots()}


def _iter_ancestors(by_id: Mapping[int, Snapshot], head_id: int | None) -> Iterator[Snapshot]:
    while head_id is not None and head_id in by_id:
        yield by_id[head_id]
        head_id = by_id[head_id].parent_snapshot_id


def _parse_integer_property(table: Table, name: str, default: float) -> float:
    text = table.properties.get(name)
    if text is not None and not text.strip().isdecimal():
        raise InvalidOption(
            f'{name} of {".".join(table.name())} must be an integer >= 0, got "{text}".'
        )
    return default if text is None else int(text)
