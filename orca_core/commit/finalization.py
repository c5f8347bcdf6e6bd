"""Ends an attempt's writes, by removing the prior commits that it did not repeat."""

from typing import TYPE_CHECKING

from orca_core.commit.operations.retract import Retract
from orca_core.commit.protocol import commit_operation
from orca_core.commit.transaction import commit_remaining_offsets
from orca_core.iceberg.table_handle import TableHandle
from orca_core.model.rerun import parse_on_rerun
from orca_core.model.row_set import RowSet

if TYPE_CHECKING:
    from orca_core.ctx import Ctx


def finalize_table(ctx: Ctx, dataset: str) -> None:
    state = ctx.session.tables.get(dataset)
    if state and state.has_prior_commits:
        commit_operation(ctx, state.handle, Retract(state.on_rerun, state.replaced_rows))
        state.has_prior_commits = False


def finalize_attempt(ctx: Ctx) -> None:
    session = ctx.session
    if not session.is_full_refresh:
        commit_remaining_offsets(ctx)
    for dataset in list(session.tables):
        finalize_table(ctx, dataset)
    if not session.identity.is_rerun or ctx.catalog is None:
        return
    # One write with on_rerun="replace" extends it to the tables that the attempt didn't write.
    replaces = any(state.on_rerun == "replace" for state in session.tables.values())
    for dataset in ctx.declared_writes:
        on_rerun = parse_on_rerun(session.hooks.resolve_on_rerun(dataset))
        if not session.get_outcomes(dataset) and (
            on_rerun == "replace" or (replaces and not on_rerun)
        ):
            commit_operation(ctx, TableHandle(ctx.catalog, dataset), Retract("replace", RowSet()))
