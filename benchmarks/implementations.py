"""The same reads and writes through each interface, and through dagster-iceberg."""

import functools
import warnings
from pathlib import Path

import dagster as dg
import polars as pl
import pyarrow as pa
from dagster_iceberg.config import IcebergCatalogConfig
from dagster_iceberg.io_manager.arrow import PyArrowIcebergIOManager
from dagster_iceberg.io_manager.polars import PolarsIcebergIOManager
from pyiceberg.catalog import load_catalog
from pyiceberg.transforms import DayTransform

from benchmarks.data import DAYS
from orca_core import Lake, tables
from orca_dagster import OrcaIOManager, OrcaResource

warnings.simplefilter("ignore")

DAILY = dg.DailyPartitionsDefinition(DAYS[0], "2014-01-01")
QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_UPSERT = {"write_mode": "upsert", "upsert_options": {"join_cols": ["id"]}}


class DagsterImplementation:
    """Each read or write is one Dagster run. `days` is None for an unpartitioned table."""

    def __init__(self, home: Path, properties=None):
        self.home, self.properties = home, properties or {}
        self._rows = None

    def write_table(self, table, rows, days=None, upsert=False):
        self._rows = rows
        job, tags = self._build_writer_job(table, days is not None, upsert), {}
        if days and len(days) > 1:
            tags = {"dagster/asset_partition_range_start": days[0]}
            tags["dagster/asset_partition_range_end"] = days[-1]
        key = days[0] if days and not tags else None
        job.execute_in_process(QUIET_RUN_CONFIG, partition_key=key, tags=tags)

    def read_table(self, table, days=None, frame_type=pa.Table):
        days = tuple(days) if days else None
        self._build_reader_job(table, days, frame_type).execute_in_process(QUIET_RUN_CONFIG)
        return self._rows

    def build_resources(self, frame_type):
        raise NotImplementedError

    def build_writer_asset(self, **options):
        return dg.asset(lambda: self._rows, **options)

    def build_reader_asset(self, table, days, frame_type, mapping):
        @dg.asset(ins={"rows": dg.AssetIn(table, partition_mapping=mapping)})
        def reader(rows: frame_type) -> None:
            self._rows = rows

        return reader

    @functools.cache  # noqa: B019
    def _build_writer_job(self, table, is_daily, upsert):
        metadata = ({"partition_expr": "date"} if is_daily else {}) | (_UPSERT if upsert else {})
        asset = self.build_writer_asset(
            name=table, partitions_def=DAILY if is_daily else None, metadata=metadata
        )
        return self._build_job([asset], pa.Table)

    @functools.cache  # noqa: B019
    def _build_reader_job(self, table, days, frame_type):
        source, mapping = dg.AssetSpec(table), None
        if days:
            source = dg.AssetSpec(table, partitions_def=DAILY, metadata={"partition_expr": "date"})
            if len(days) < len(DAYS):
                mapping = dg.SpecificPartitionsPartitionMapping(days)
        return self._build_job(
            [source, self.build_reader_asset(table, days, frame_type, mapping)], frame_type
        )

    def _build_job(self, assets, frame_type):
        defs = dg.Definitions(
            assets, jobs=[dg.define_asset_job("job")], resources=self.build_resources(frame_type)
        )
        return defs.resolve_job_def("job")


class NoOpImplementation(DagsterImplementation):
    """What a Dagster run costs by itself."""

    def build_resources(self, frame_type):
        class NoOpIOManager(dg.IOManager):
            def handle_output(self, context, obj):
                pass

            def load_input(self, context):
                return pa.table({}) if frame_type is pa.Table else pl.DataFrame()

        return {"io_manager": NoOpIOManager()}


class DagsterIceberg(DagsterImplementation):
    def __init__(self, home, properties=None):
        home.mkdir(parents=True, exist_ok=True)
        local = {"uri": f"sqlite:///{home}/catalog.db", "warehouse": f"file://{home}/warehouse"}
        super().__init__(home, local | (properties or {}))
        self._load_catalog().create_namespace_if_not_exists("lake")

    def build_resources(self, frame_type):
        manager = PyArrowIcebergIOManager if frame_type is pa.Table else PolarsIcebergIOManager
        config = IcebergCatalogConfig(properties=self.properties)
        return {"io_manager": manager(name="bench", config=config, namespace="lake")}

    def write_table(self, table, rows, days=None, upsert=False):
        if not days or len(days) == 1:
            return super().write_table(table, rows, days, upsert)
        # It can't write a range in one run, so this is PyIceberg's overwrite in an idle run.
        self._no_op.write_table(table, rows, days)
        catalog = self._load_catalog()
        if not catalog.table_exists(f"lake.{table}"):
            with catalog.create_table(f"lake.{table}", rows.schema).update_spec() as spec:
                spec.add_field("date", DayTransform(), "part_date")
        return catalog.load_table(f"lake.{table}").overwrite(rows)

    @functools.cached_property
    def _no_op(self):
        return NoOpImplementation(self.home)

    def _load_catalog(self):
        return load_catalog("bench", **self.properties)


class IOManager(DagsterImplementation):
    def __init__(self, home, properties=None, state_url=None):
        super().__init__(home, properties)
        self.state_url = state_url

    def build_resources(self, frame_type, **options):
        orca = OrcaResource(
            home=self.home,
            catalog_properties=self.properties or None,
            state_url=self.state_url,
            **options,
        )
        return {"orca": orca, "io_manager": OrcaIOManager(orca=orca, namespace="lake")}


class Resource(IOManager):
    def build_writer_asset(self, name, metadata, **options):
        @dg.asset(name=name, metadata=metadata, **options)
        def writer(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
            _write_rows(orca.ctx(context), name, self._rows, "upsert_options" in metadata)

        return writer

    def build_reader_asset(self, table, days, frame_type, mapping):
        @dg.asset(deps=[dg.AssetDep(table, partition_mapping=mapping)])
        def reader(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
            self._rows = _read_rows(orca.ctx(context), table, days, frame_type)

        return reader


class Core:
    """Each read or write opens the lake, and is a run of one step."""

    def __init__(self, home):
        self.home = home

    def write_table(self, table, rows, days=None, upsert=False):
        with (
            Lake(self.home) as lake,
            lake.run("bench", partitions=days or ()) as run,
            run.step(table, replaces=[f"lake.{table}"]) as ctx,
        ):
            _write_rows(ctx, table, rows, upsert, partition_by="date" if days else None)

    def read_table(self, table, days=None, frame_type=pa.Table):
        with (
            Lake(self.home) as lake,
            lake.run("bench") as run,
            run.step("reader", reads=[f"lake.{table}"]) as ctx,
        ):
            return _read_rows(ctx, table, days, frame_type)


def _write_rows(ctx, table, rows, upsert, **options):
    if upsert:
        tables.upsert(ctx, f"lake.{table}", rows, "id", **options)
    else:
        tables.replace(ctx, f"lake.{table}", rows, **options)


def _read_rows(ctx, table, days, frame_type):
    where = f"date >= '{days[0]}' and date <= '{days[-1]}'" if days else None
    scan = tables.scan(ctx, f"lake.{table}", where=where)
    return scan.to_arrow() if frame_type is pa.Table else scan.to_polars()


IMPLEMENTATIONS = {
    "no-op": NoOpImplementation,
    "dagster-iceberg": DagsterIceberg,
    "IO manager": IOManager,
    "resource": Resource,
    "core": Core,
}
