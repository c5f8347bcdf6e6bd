"""Flights, weather and airlines, joined into daily delays and a monthly report."""

import warnings

import dagster as dg
import polars as pl
from pydantic import Field

from example_repo import source

warnings.filterwarnings("ignore", ".*backfill_policy", dg.BetaWarning)
warnings.filterwarnings("ignore", ".*partitions_def", dg.PreviewWarning)

NEW_YORK = "America/New_York"
daily = dg.DailyPartitionsDefinition("2013-01-01", "2014-01-01", timezone=NEW_YORK)
monthly = dg.MonthlyPartitionsDefinition("2013-01-01", "2014-01-01", timezone=NEW_YORK)
single_run_policy = dg.BackfillPolicy.single_run()


class FlightsConfig(dg.Config):
    duplicate_rows: bool = Field(False, description="Load each flight twice, to fail the check.")


@dg.asset(
    partitions_def=daily,
    backfill_policy=single_run_policy,
    metadata={"partition_expr": "date"},
    kinds={"iceberg"},
)
def flights(context: dg.AssetExecutionContext, config: FlightsConfig) -> pl.DataFrame:
    """Every flight that left New York in 2013."""
    start, end = context.partition_time_window
    rows = source.read("flights.csv.zip").with_columns(date=pl.date("year", "month", "day"))
    rows = rows.filter(pl.col("date").is_between(start.date(), end.date(), closed="left"))
    return pl.concat([rows, rows]) if config.duplicate_rows else rows


@dg.asset(
    partitions_def=daily,
    backfill_policy=single_run_policy,
    metadata={"partition_expr": "time_hour"},
    kinds={"iceberg"},
)
def weather(context: dg.AssetExecutionContext) -> pl.DataFrame:
    """Hourly readings at the three airports."""
    start, end = context.partition_time_window
    local_time = pl.col("time_hour").dt.convert_time_zone(NEW_YORK)
    return source.read("weather.csv").filter(local_time.is_between(start, end, closed="left"))


@dg.asset(kinds={"iceberg"})
def airlines() -> pl.DataFrame:
    """Each carrier's name."""
    return source.read("airlines.csv")


@dg.asset(
    partitions_def=daily,
    backfill_policy=single_run_policy,
    metadata={"partition_expr": "date"},
    kinds={"iceberg"},
)
def delays(flights: pl.DataFrame, weather: pl.DataFrame, airlines: pl.DataFrame) -> pl.DataFrame:
    """Each airline's departure delays on each day, in dry hours and in wet ones."""
    return (
        flights.join(weather, on=["origin", "time_hour"], how="left")
        .join(airlines, on="carrier")
        .group_by("date", airline="name", wet=pl.col("precip").fill_null(0) > 0)
        .agg(flights=pl.len(), departed=pl.count("dep_delay"), minutes=pl.sum("dep_delay"))
    )


@dg.asset(
    partitions_def=monthly,
    backfill_policy=single_run_policy,
    metadata={"partition_expr": "month"},
    kinds={"iceberg"},
)
def report(delays: pl.DataFrame) -> pl.DataFrame:
    """Each month's flights, and their mean departure delay in minutes."""
    minutes, departed, wet = pl.col("minutes"), pl.col("departed"), pl.col("wet")
    return delays.group_by(month=pl.col("date").dt.month_start()).agg(
        pl.sum("flights"),
        mean_dep_delay=minutes.sum() / departed.sum(),
        mean_dep_delay_when_wet=minutes.filter(wet).sum() / departed.filter(wet).sum(),
    )


@dg.asset_check(asset=flights, blocking=True, partitions_def=daily)
def no_flight_twice(flights: pl.DataFrame) -> dg.AssetCheckResult:
    """No flight has a duplicate row."""
    count = flights.height - flights.n_unique()
    return dg.AssetCheckResult(passed=count == 0, description=f"{count} duplicate rows")
