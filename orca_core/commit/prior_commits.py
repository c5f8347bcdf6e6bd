"""Finds the commits that a step made to a table in earlier attempts and runs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from orca_core.commit.history import CommitHistory
from orca_core.commit.partial_commits import find_partial_commits
from orca_core.commit.session import CommitSession
from orca_core.model import visibility
from orca_core.model.commits import CommitRecord, CommitState
from orca_core.model.operation_type import OperationType
from orca_core.model.rerun import OnRerun
from orca_core.model.row_set import RowSet
from orca_core.model.snapshots import EMPTY_SNAPSHOT_ID, TableSnapshot
from orca_core.model.summary import CHECKPOINT_ADVANCED
from orca_core.model.visibility import CommitStatus

_POLL_INTERVAL_SECONDS = 0.02


@dataclass
class PriorCommits:
    """Those that the attempt has not yet recognised, oldest first."""

    commits: list[CommitRecord] = field(default_factory=list)
    read_commits: list[CommitRecord] = field(default_factory=list)
    """The step has read these, so they are part of its input."""
    pending_intents: list[CommitRecord] = field(default_factory=list)
    """These can still be committed, if the attempt that recorded them is only paused."""
    partial_commits: list[CommitRecord] = field(default_factory=list)
    """The result of `find_partial_commits`, which the other fields omit."""


def find_prior_commits(session: CommitSession, history: CommitHistory) -> PriorCommits:
    """A commit whose status is unknown is included."""
    own_ids, prior = session.get_commit_ids(), PriorCommits()
    if session.checkpoint_versions:
        prior.partial_commits = find_partial_commits(session, history)
    for record in find_step_commits(session, history):
        if record.snapshot_id in own_ids:
            continue
        if history.may_be_applied(record):
            (prior.read_commits if session.has_read_commit(record) else prior.commits).append(
                record
            )
        elif record.state is CommitState.PENDING and not history.has_stale_base(record):
            prior.pending_intents.append(record)
    return prior


def find_step_commits(session: CommitSession, history: CommitHistory) -> list[CommitRecord]:
    """Returns the step's commits and intents of any status, oldest first.

    They include the commits of new runs that took over its rows after it failed.
    """
    related = history.related_commits.values()
    records = {
        record.snapshot_id: record
        for record in related
        if session.identity.is_same_step(record.summary)
        and session.is_at_same_checkpoint(record.summary)
        and not record.summary.pending_checkpoint
    }
    frontier = list(records.values())
    while frontier:
        successor_ids = {
            snapshot_id
            for record in frontier
            if record.operation_type is OperationType.APPEND
            for snapshot_id in (
                record.invalidated_by,
                *(commit.snapshot_id for commit in history.find_invalidating_commits(record)),
            )
            if snapshot_id is not None and snapshot_id not in records
        }
        successors = history.find_commits(successor_ids).values()
        frontier = [r for r in successors if r.operation_type is OperationType.APPEND]
        records |= {record.snapshot_id: record for record in frontier}
    return sorted(records.values(), key=lambda record: record.snapshot.position)


def find_other_runs_appends(session: CommitSession, history: CommitHistory) -> list[CommitRecord]:
    """Returns the appends that this step and keys made in unrelated runs, without succeeding."""
    identity = session.identity
    # An asset is materialized through any number of jobs.
    is_asset = bool(session.hooks.get_table_owner(history.dataset))
    return [
        record
        for record in history.related_commits.values()
        if record.is_step_incomplete
        and record.operation_type is OperationType.APPEND
        and record.row_count
        and record.summary.step == identity.step
        and (is_asset or record.summary.pipeline == identity.pipeline)
        and identity.shares_keys(record.summary)
        and not identity.is_same_run_group(record.summary)
        and session.is_at_same_checkpoint(record.summary)
        and not record.summary.pending_checkpoint
        and history.get_commit_status(record) is CommitStatus.APPLIED
    ]


def has_writer_failed(session: CommitSession, record: CommitRecord, *, wait: bool = False) -> bool:
    """Returns whether the attempt that made a commit has ended.

    A killed process looks alive until its lease expires. With `wait`, this blocks until then, or
    until the attempt acknowledges the commit, ends, or sends a heartbeat.
    """
    commit_log, first_heartbeat = session.recorder.commit_log, None
    while True:
        status = commit_log.get_writer_status(record)
        if wait:
            records = commit_log.find_commits(record.snapshot.table_uuid, [record.snapshot_id])
            if not records or records[0].is_acknowledged:
                return False
        if status is None:
            return False
        if not status.is_running or session.hooks.has_run_ended(status.external_id):
            return True
        first_heartbeat = first_heartbeat or status.heartbeat
        if not wait or status.heartbeat != first_heartbeat:
            return False
        time.sleep(_POLL_INTERVAL_SECONDS)


def find_base_snapshot(
    session: CommitSession, history: CommitHistory, rows: RowSet, on_rerun: OnRerun | None
) -> int | None:
    """Returns the snapshot at which a step first reads `rows` of a table that it writes.

    A step that read its prior commits would apply its change twice. None means the current one.
    """
    identity = session.identity
    repeated = [
        record
        for record in find_prior_commits(session, history).commits
        if record.rows & rows
        and not identity.started_before(record.summary)
        and (
            identity.is_same_run(record.summary)
            or record.is_step_incomplete
            or on_rerun == "replace"
        )
        and not (on_rerun == "append" and record.is_acknowledged)
    ]
    if not repeated:
        return None
    location = history.config.location
    if own_commits := [snapshot for snapshot in session.commits if snapshot.table == location]:
        return own_commits[-1].snapshot_id
    first = repeated[0]
    while location not in first.summary.reads and (
        superseded := history.find_commits(first.summary.supersedes)
    ):
        first = min(superseded.values(), key=lambda record: record.snapshot.position)
    parent_id = EMPTY_SNAPSHOT_ID if first.parent_id is None else first.parent_id
    return first.summary.reads.get(location, parent_id)


def has_advanced_checkpoint(
    session: CommitSession, history: CommitHistory, pin: TableSnapshot
) -> bool:
    """Returns whether the step continues from a commit that it made after `pin`."""
    return not session.is_full_refresh and any(
        (
            record.summary.checkpoint_position == CHECKPOINT_ADVANCED
            or record.summary.pending_checkpoint
        )
        and session.identity.is_same_step(record.summary)
        and (pin.snapshot_id == EMPTY_SNAPSHOT_ID or record.snapshot.position > pin.position)
        and history.may_be_applied(record)
        for record in history.related_commits.values()
    )


def find_superseded_chain(
    history: CommitHistory, records: Sequence[CommitRecord]
) -> list[CommitRecord]:
    """Returns `records` and, transitively, what the non-appends among them superseded."""
    chain = {record.snapshot_id: record for record in records}
    frontier = list(records)
    while frontier:
        snapshot_ids = {
            snapshot_id
            for record in frontier
            if record.operation_type is not OperationType.APPEND
            for snapshot_id in record.summary.supersedes
            if snapshot_id not in chain
        }
        superseded = history.find_commits(snapshot_ids).values()
        frontier = [record for record in superseded if not visibility.is_undone(record, history)]
        chain |= {record.snapshot_id: record for record in frontier}
    return sorted(chain.values(), key=lambda record: record.snapshot.position)
