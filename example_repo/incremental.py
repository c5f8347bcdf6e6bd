"""The flights as a change feed. Each run processes only the next events, exactly once."""

import dagster as dg
import polars as pl

from example_repo import source
from orca_dagster import OrcaResource


@dg.asset(metadata={"write_mode": "append"}, kinds={"iceberg"})
def flight_events(context: dg.AssetExecutionContext, orca: OrcaResource) -> dg.Output[pl.DataFrame]:
    """The feed's events. The checkpoint is committed with the rows."""
    last_lsn = orca.get_checkpoint(context) or 0
    events = source.fetch_events(after_lsn=last_lsn, limit=5000)
    return dg.Output(events, metadata={"orca/checkpoint": max(events["lsn"], default=last_lsn)})


@dg.asset(
    ins={"flight_events": dg.AssetIn(metadata={"incremental": True})},
    metadata={
        "write_mode": "upsert",
        "upsert_options": {
            "join_cols": ["id"],
            "sequence_by": "lsn",
            "delete_when": "status = 'cancelled'",
        },
    },
    kinds={"iceberg"},
)
def flight_status(flight_events: pl.DataFrame) -> pl.DataFrame:
    """The latest event of each flight that isn't cancelled."""
    return flight_events


@dg.asset(
    ins={"flight_status": dg.AssetIn(metadata={"incremental": "changes"})},
    metadata={"write_mode": "append"},
    kinds={"iceberg"},
)
def carrier_deltas(flight_status: pl.DataFrame) -> pl.DataFrame:
    """The change in each carrier's flights and minutes of delay. Their sums are its totals."""
    sign = pl.col("_change_type").replace_strict({"INSERT": 1, "DELETE": -1})
    return flight_status.group_by("carrier").agg(
        flights=sign.sum(), minutes=(sign * pl.col("dep_delay")).sum()
    )


apply_changes = dg.define_asset_job("apply_changes", [flight_events, flight_status, carrier_deltas])
