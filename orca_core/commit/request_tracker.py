"""Tracks the commit requests of a transaction: which may have succeeded, and when to stop."""

import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

from pyiceberg.table import Table

from orca_core.commit.history import CommitHistory
from orca_core.commit.prepared_commit import PreparedCommit
from orca_core.commit.session import CommitSession
from orca_core.errors import CommitFailed, CommitUnknown, StateUnavailable, StorageError
from orca_core.iceberg import catalog_client
from orca_core.iceberg.catalog_client import (
    CommitConflictError,
    CommitStateUnknownError,
    CommitThrottledError,
)
from orca_core.iceberg.file_io import UncommittedFiles
from orca_core.iceberg.response_status import get_retry_after_seconds
from orca_core.model.commits import CommitRecord
from orca_core.model.visibility import CommitStatus

COMMIT_TIMEOUT_SECONDS = 300
"""How long a commit is retried after its first conflict."""
_MAX_UNKNOWN_OUTCOMES = 6
_MAX_BACKOFF_SECONDS = 2
OUTAGE_BACKOFF_SECONDS = 1.0
"""The delay after the second request in a row that is throttled or has no outcome. It doubles."""
_MAX_OUTAGE_BACKOFF_SECONDS = 16


type _Request = Mapping[str, PreparedCommit]


class CommitRequestTracker:
    """On exit, it deletes the files that no request has committed or may yet commit."""

    def __init__(
        self, session: CommitSession, table_names: Sequence[str], files: UncommittedFiles
    ) -> None:
        self._session, self._uncommitted_files = session, files
        self._table_names = ", ".join(table_names)
        self._unsent_intents: list[CommitRecord] = []
        self._unconfirmed: list[_Request] = []
        """The requests that may have succeeded without this process having seen it."""
        self._unknown_outcomes: list[CommitStateUnknownError] = []
        self._outage_errors: list[CommitStateUnknownError | CommitThrottledError] = []
        """The errors of the latest requests, since the catalog last processed one."""
        self._deadline: float | None = None
        self._backoff_seconds = 0.0
        self._try_started_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # A request that timed out may still succeed, and would need its files.
        if not self._unconfirmed and not self._unknown_outcomes:
            self._uncommitted_files.delete_all()
        if self._unsent_intents and not isinstance(error and error.__cause__, StateUnavailable):
            with suppress(StateUnavailable):
                self._session.recorder.resolve_intents([], self._unsent_intents)

    def record_intent(self, commit: PreparedCommit) -> None:
        if not self._session.recorder.record_intent(commit.record, commit.revoked):
            self._session.recorder.resolve_intents([], self._unsent_intents)
            self._unsent_intents = []
            raise CommitConflictError("A prior commit has been acknowledged meanwhile.")
        self._unsent_intents.append(commit.record)

    def submit_request(self, request: _Request) -> list[Table]:
        """Returns the tables as committed."""
        intents, self._unsent_intents = self._unsent_intents, []
        self._unconfirmed.append(request)
        earlier_errors, self._outage_errors = self._outage_errors, []
        try:
            tables = catalog_client.commit_snapshots([c.build_request() for c in request.values()])
        except StorageError:
            self._unconfirmed.pop()
            self._unsent_intents = intents
            raise
        except CommitStateUnknownError as error:
            self._unknown_outcomes.append(error)
            self._outage_errors = [*earlier_errors, error]
            raise
        except CommitThrottledError as error:
            self._outage_errors = [*earlier_errors, error]
            raise
        self._confirm_request(request)
        return tables

    def find_successful_request(self, histories: Mapping[str, CommitHistory]) -> _Request:
        """Returns the request that the reloaded tables show to have succeeded, or an empty one.

        Even a conflict may be the response to the HTTP client's repeat of a successful request.
        """
        for request in self._unconfirmed:
            if any(self._is_committed(c.record, histories.get(n)) for n, c in request.items()):
                self._confirm_request(request)
                return request
        if self._unconfirmed and not self._unknown_outcomes:
            intents = [commit.record for commit in self._unconfirmed.pop().values()]
            self._session.recorder.resolve_intents([], intents)
        return {}

    def check_deadline(self) -> None:
        """Call it once a reloaded table has shown that no request has succeeded so far."""
        identity, unknown_outcomes = self._session.identity, self._unknown_outcomes
        is_overdue = self._deadline is not None and time.monotonic() >= self._deadline
        if unknown_outcomes and (is_overdue or len(unknown_outcomes) >= _MAX_UNKNOWN_OUTCOMES):
            raise CommitUnknown(
                f"{identity} got no response to its commit to {self._table_names} "
                f"({unknown_outcomes[-1]}). Run the step again: it will determine the outcome."
            ) from unknown_outcomes[-1].__cause__
        if is_overdue and self._outage_errors:
            raise CommitFailed(
                f"The catalog throttled the commit to {self._table_names} for "
                f"{COMMIT_TIMEOUT_SECONDS} s ({self._outage_errors[-1]}), so {identity} committed "
                "nothing. Run it again, or let fewer steps use the catalog at once."
            )
        if is_overdue:
            raise CommitFailed(
                f"Other writers kept changing {self._table_names} for {COMMIT_TIMEOUT_SECONDS} s, "
                f"so {identity} committed nothing. Run it again, or let fewer steps write to the "
                "table at once."
            )

    def back_off(self) -> None:
        now = time.monotonic()
        is_first_retry = self._deadline is None
        self._deadline = self._deadline or now + COMMIT_TIMEOUT_SECONDS
        if self._outage_errors:
            time.sleep(max(0, min(self._compute_outage_delay(), self._deadline - now)))
        elif not is_first_retry:
            # Writers that conflict need about the duration of one try each to serialize.
            backoff = max(self._backoff_seconds * 1.5, now - self._try_started_at)
            self._backoff_seconds = min(_MAX_BACKOFF_SECONDS, backoff)
            time.sleep(random.uniform(0, 2 * self._backoff_seconds))
        self._try_started_at = time.monotonic()

    def _compute_outage_delay(self) -> float:
        error_count, cause = len(self._outage_errors), self._outage_errors[-1].__cause__
        seconds = min(
            OUTAGE_BACKOFF_SECONDS * 2.0 ** min(error_count - 2, 30), _MAX_OUTAGE_BACKOFF_SECONDS
        )
        jittered_seconds = random.uniform(0.75, 1.25) * seconds if error_count > 1 else 0
        return max(jittered_seconds, get_retry_after_seconds(cause) if cause else 0)

    def _is_committed(self, record: CommitRecord, history: CommitHistory | None) -> bool:
        if history is None or record.snapshot.table_uuid != history.table_uuid:
            return False
        status = history.get_commit_status(record)
        if history.is_ancestor(record) or status is CommitStatus.APPLIED:
            return True
        if status is CommitStatus.UNKNOWN and self._unknown_outcomes:
            raise history.build_unknown_status_error(record)
        return False

    def _confirm_request(self, request: _Request) -> None:
        for commit in request.values():
            self._uncommitted_files.mark_committed(commit.staged.files)
        self._unconfirmed.clear()
