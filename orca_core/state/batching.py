"""Sends statements whose results are unused together with the next one, to save round trips.

Unlike libpq's pipeline mode, this never leaves a paused client holding locks outside the server's
idle timeout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import Executable

_DEFERRED_OPTION = "orca_deferred"
_PENDING_KEY = "orca_pending_statements"


def defer_statement[S: Executable](statement: S) -> S:
    """Marks a statement whose rows and row count no caller uses."""
    return statement.execution_options(**{_DEFERRED_OPTION: True})


@contextmanager
def open_batched_transaction(db: sa.Connection, begin_statement: str) -> Iterator[None]:
    """For a Postgres connection in autocommit mode. After an error, the caller rolls back."""
    if db.dialect.driver != "psycopg":
        db.exec_driver_sql(begin_statement)
    else:
        for name, listener in (
            ("do_execute", _execute_statement),
            ("do_executemany", _execute_many),
        ):
            if not sa.event.contains(db.engine, name, listener):
                sa.event.listen(db.engine, name, listener)
    info = db.info
    info[_PENDING_KEY] = [begin_statement]
    try:
        yield
        db.exec_driver_sql("COMMIT")
    finally:
        info.pop(_PENDING_KEY, None)


def _execute_statement(cursor: Any, statement: str, parameters: Any, context: Any) -> bool:
    """Returns whether it has handled the statement."""
    pending = context and context.root_connection.info.get(_PENDING_KEY)
    if pending is None:
        return False
    is_deferred = context.execution_options.get(_DEFERRED_OPTION, False)
    if not pending and not is_deferred:
        return False
    pending.append(_bind_parameters(cursor, statement, parameters))
    if not is_deferred:
        _send_statements(cursor, pending)
    return True


def _execute_many(cursor: Any, statement: str, parameter_sets: Any, context: Any) -> bool:
    if (pending := context.root_connection.info.get(_PENDING_KEY)) is None:
        return False
    if context.execution_options.get(_DEFERRED_OPTION):
        pending += [_bind_parameters(cursor, statement, values) for values in parameter_sets]
        return True
    if pending:
        _send_statements(cursor, pending)
    return False


def _bind_parameters(cursor: Any, statement: str, parameters: Any) -> str:
    # The driver is an optional dependency.
    from psycopg import ClientCursor

    # A cast binds tighter than a minus sign, so the least BIGINT would overflow unquoted.
    values = {
        name: str(value) if isinstance(value, int) and value < 0 else value
        for name, value in (parameters or {}).items()
    }
    return ClientCursor(cursor.connection).mogrify(statement, values)


def _send_statements(cursor: Any, pending: list[str]) -> None:
    """Leaves `cursor` at the last result."""
    text = ";\n".join(pending)
    pending.clear()
    cursor.execute(text)
    while cursor.nextset():
        pass
