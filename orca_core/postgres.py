"""The connection to Postgres that a process's state database and SQL catalog share."""

import functools
import os
import threading

import sqlalchemy as sa

from orca_core.errors import InvalidOption

IDLE_TIMEOUT_SECONDS = 0.5
"""Long enough to span a commit. A step holds no connection while it computes."""
_DEFAULT_OPTIONS = {"connect_timeout": 4, "tcp_user_timeout": 10_000}


def normalize_url(url: sa.URL) -> sa.URL:
    """Selects the driver of the `postgres` extra, unless the URL names one."""
    is_generic = url.drivername in ("postgres", "postgresql")
    return url.set(drivername="postgresql+psycopg") if is_generic else url


@functools.lru_cache(maxsize=16)
def get_engine(url: sa.URL) -> sa.Engine:
    """Returns an engine in autocommit mode, where a single statement takes one round trip."""
    options: dict[str, object] = {k: v for k, v in _DEFAULT_OPTIONS.items() if k not in url.query}
    if url.get_driver_name() == "psycopg":
        # PgBouncer's transaction mode loses prepared statements.
        options["prepare_threshold"] = None
    try:
        engine = sa.create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            pool_size=1,
            max_overflow=-1,
            use_native_hstore=False,
            connect_args=options,
        )
    except (ImportError, sa.exc.NoSuchModuleError) as error:
        raise InvalidOption(f"{error}. Install orca-lake[postgres].") from error
    sa.event.listen(engine, "checkin", _IdleTimer(engine).restart_timer)
    os.register_at_fork(after_in_child=lambda: engine.dispose(close=False))
    return engine


class _IdleTimer:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._timer: threading.Timer | None = None

    def restart_timer(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        timer = self._timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self._close_idle_connections)
        timer.daemon = True
        timer.start()

    def _close_idle_connections(self) -> None:
        self._engine.pool.dispose()
