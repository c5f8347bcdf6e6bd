"""Leases, and the heartbeats that renew them."""

import secrets
import socket
import threading
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from orca_core.errors import StateUnavailable
from orca_core.state.batching import defer_statement
from orca_core.state.database import NOW, State, insert_if_absent
from orca_core.state.schema import leases

IS_FRESH = NOW - leases.c.heartbeat < leases.c.stale_after

_THIS_LEASE = leases.c.id == sa.bindparam("lease")
_ACQUIRE = insert_if_absent(leases).values(heartbeat=NOW)
_RENEW = leases.update().where(_THIS_LEASE).values(heartbeat=NOW)
_DEFERRED_RENEW = defer_statement(_RENEW)
_RELEASE = defer_statement(leases.delete().where(_THIS_LEASE))
_REMOTE_HEARTBEATS = sa.select(leases.c.id, leases.c.heartbeat, leases.c.host).where(
    leases.c.host != sa.bindparam("local_host"), NOW - leases.c.heartbeat < leases.c.stale_after / 2
)


class Heartbeat(NamedTuple):
    lease_id: str
    sent_at: float
    host: str


class Lease:
    """This process's ownership of a run or an attempt."""

    def __init__(self, state: State) -> None:
        self.id = secrets.token_hex(16)
        self._state = state
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._send_heartbeats, name="orca-heartbeat", daemon=True
        )

    def acquire_lease(self, db: sa.Connection) -> None:
        row = {"id": self.id, "host": socket.gethostname(), "stale_after": self._state.stale_after}
        db.execute(_ACQUIRE, row)

    def renew_lease(self, db: sa.Connection) -> bool:
        """Returns False if the lease has been taken over."""
        # A host's name can change during a run.
        return db.execute(_RENEW, {"lease": self.id, "host": socket.gethostname()}).rowcount == 1

    def send_heartbeat(self, db: sa.Connection) -> None:
        """Renews the lease without waiting for the result."""
        db.execute(_DEFERRED_RENEW, {"lease": self.id, "host": socket.gethostname()})

    def release_lease(self, db: sa.Connection) -> None:
        db.execute(_RELEASE, {"lease": self.id})

    def start_heartbeat(self) -> None:
        self._thread.start()

    def stop_heartbeat(self) -> None:
        self._is_stopped.set()
        self._thread.join()

    def _send_heartbeats(self) -> None:
        while not self._is_stopped.wait(self._state.stale_after / 5):
            with suppress(StateUnavailable):
                if not self._state.write(self.renew_lease):
                    return


def find_remote_heartbeats(db: sa.Connection) -> set[Heartbeat]:
    """Returns the recent heartbeats of other hosts."""
    rows = db.execute(_REMOTE_HEARTBEATS, {"local_host": socket.gethostname()})
    return {Heartbeat(*row) for row in rows}
