"""An op that appends through the resource, and shows that a retry adds nothing."""

import dagster as dg
import pyarrow as pa

from orca_core import tables
from orca_dagster import OrcaResource, declare


@dg.op(
    tags=declare(reads=["lake.report"], writes=["lake.audit"]),
    retry_policy=dg.RetryPolicy(max_retries=1),
)
def record_totals(context: dg.OpExecutionContext, orca: OrcaResource) -> None:
    ctx = orca.ctx(context)
    flights = tables.read(ctx, "lake.report", columns=["flights"])["flights"].to_pylist()
    tables.append(ctx, "lake.audit", pa.table({"run": [ctx.run], "flights": [sum(flights)]}))
    if ctx.attempt == 1:
        raise RuntimeError("Failing on purpose, after the commit.")


@dg.job
def audit() -> None:
    record_totals()
