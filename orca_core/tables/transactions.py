"""The functions that commit several things together: tables, or rows and a checkpoint."""

from contextlib import AbstractContextManager
from typing import Any

from pyiceberg.table import Table

from orca_core.commit.checkpoints import read_checkpoint
from orca_core.commit.operations.set_checkpoint import plan_checkpoint_write
from orca_core.commit.transaction import Transaction, open_transaction, submit_operation
from orca_core.ctx import Ctx
from orca_core.model.commits import Outcome
from orca_core.tables.common import resolve_table, step_function


@step_function
def transaction(ctx: Ctx) -> AbstractContextManager[Transaction]:
    """Stages the writes of a `with` block, and commits them together at its end.

    Reads inside the block see the staged rows. An error commits nothing. A nested block joins the
    outer one.

    Returns:
        A context manager. Its value has each table's `outcomes` once the block has ended.
    """
    return open_transaction(ctx)


@step_function
def get_checkpoint(ctx: Ctx, table: str | Table) -> Any:
    """Returns the current checkpoint of the step's partition of a table that it writes.

    Returns:
        The last committed `checkpoint=`, with its type. None at first, and in a full refresh.

    Raises:
        InvalidOption: The step has several partition keys, whose checkpoints differ.
    """
    handle = resolve_table(ctx, table, write=True)
    with ctx.session.lock:
        return read_checkpoint(ctx.session, handle)


@step_function
def set_checkpoint(ctx: Ctx, table: str | Table, value: object) -> Outcome:
    """Overwrites the checkpoint in a commit without rows. None clears it."""
    handle = resolve_table(ctx, table, write=True)
    # The step is incremental from here on, so that the commit reverts its partial transaction.
    ctx.session.checkpoint_versions.setdefault(str(handle), {})
    return submit_operation(ctx, handle, *plan_checkpoint_write(ctx.keys, value))
