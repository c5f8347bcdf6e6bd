"""The promises that hold for DuckDB, Daft and Spark alike."""

import datetime as dt
import decimal
import subprocess
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import dagster as dg
import pyarrow as pa
import pytest
from pyiceberg.types import StringType

from orca_core import errors, tables
from orca_core.scan import Scan
from tests.support.dagster import create_resources, materialize_assets, run_job
from tests.support.rows import find_orphan_files, get_snapshots, read_column, read_rows
from tests.support.steps import (
    OTHER,
    SOURCE,
    TABLE,
    ExternalEngine,
    InjectedError,
    make_keyed_rows,
    make_rows,
    run_at_failpoint,
    run_attempt,
)


@dataclass
class Engine:
    frame_class: type
    load_scan: Callable
    to_arrow: Callable

    def read_frame(self, ctx, dataset=SOURCE, **options):
        return self.load_scan(tables.scan(ctx, dataset, **options))

    def collect_values(self, frame):
        return sorted(self.to_arrow(frame.select("v"))["v"].to_pylist())


@pytest.fixture(
    params=["duckdb", "daft", pytest.param("spark", marks=pytest.mark.xdist_group("spark"))]
)
def engine(request):
    """The sessions have a time zone other than UTC."""
    if request.param == "duckdb":
        import duckdb

        with duckdb.connect() as connection:
            connection.execute("SET TimeZone = 'Asia/Kolkata'")
            relation_class = duckdb.DuckDBPyRelation
            yield Engine(
                relation_class,
                lambda scan: scan.to_duckdb(connection),
                relation_class.to_arrow_table,
            )
    elif request.param == "daft":
        import daft

        yield Engine(daft.DataFrame, lambda scan: scan.to_daft(), daft.DataFrame.to_arrow)
    else:
        session = request.getfixturevalue("spark").newSession()
        from pyspark.sql import DataFrame

        session.conf.set("spark.sql.session.timeZone", "Asia/Kolkata")
        yield Engine(DataFrame, lambda scan: scan.to_spark(session), lambda frame: frame.toArrow())


def append_rows(lake, rows, to=SOURCE):
    with run_attempt(lake, str(uuid.uuid4()), step="load") as ctx:
        tables.append(ctx, to, rows)


def make_typed_rows():
    identifiers = pa.array([uuid.UUID(int=2**127 + 5).bytes, None, bytes(16)], pa.uuid())
    instant = dt.datetime(2024, 11, 3, 5, 30, 0, 1)
    times = pa.array([dt.time(23, 59, 59, 999_999), None, dt.time(0)])
    values = {
        "id": ([1, 2, 3], pa.int32()),
        "flag": ([True, None, False], pa.bool_()),
        "ratio": ([0.5, None, float("inf")], pa.float32()),
        'a.b "c"': (["é", None, ""], pa.string()),
        "price": ([decimal.Decimal("-1.25"), None, 0], pa.decimal128(9, 2)),
        "total": ([10**37, None, 0], pa.decimal128(38, 0)),
        "day": ([dt.date(1500, 1, 1), None, instant.date()], pa.date32()),
        "naive": ([instant, None, dt.datetime(1500, 1, 1)], pa.timestamp("us")),
        "zoned": ([instant, None, dt.datetime(1500, 1, 1)], pa.timestamp("us", "UTC")),
        "blob": ([b"\xff", None, b""], pa.binary()),
        "fixed": ([b"ab", None, b"\0\0"], pa.binary(2)),
        "tags": ([[("a", 1), ("b", None)], None, []], pa.map_(pa.string(), pa.int64())),
        "points": ([[{"x": 1.5}, None], None, []], pa.list_(pa.struct({"x": pa.float64()}))),
    }
    is_null = pa.array([False, True, False])
    return pa.table(
        {name: pa.array(*arguments) for name, arguments in values.items()}
        | {
            "time": times,
            "uuid": identifiers,
            "uuids": pa.ListArray.from_arrays([0, 3, 3, 3], identifiers, mask=is_null),
            "named": pa.MapArray.from_arrays([0, 3, 3, 3], list("abc"), identifiers, mask=is_null),
            "pair": pa.StructArray.from_arrays([identifiers, times], ["u", "t"], mask=is_null),
        }
    )


def test_copy_keeps_types_and_values_and_an_empty_frame_creates_the_table(lake, engine):
    append_rows(lake, make_typed_rows())
    with run_attempt(lake, "copy") as ctx:
        frame = engine.read_frame(ctx)
        tables.append(ctx, TABLE, frame)
        tables.append(ctx, OTHER, frame.filter("id < 0"))
    with run_attempt(lake, "compare") as ctx:
        source, copy, empty = (tables.read(ctx, name) for name in (SOURCE, TABLE, OTHER))
    assert copy.schema == empty.schema == source.schema
    assert copy.sort_by("id").to_pylist() == source.to_pylist()
    assert empty.num_rows == 0


def test_input_is_the_pinned_snapshot_with_deletes_and_field_ids_applied(lake, engine):
    append_rows(lake, make_rows(1, 2, 3, 4).rename_columns(["k", "old"]))
    with lake.catalog.load_table(SOURCE).update_schema() as update:
        update.rename_column("old", "v").add_column("note", StringType())
    append_rows(lake, make_rows(9, key="b").append_column("note", [["x"]]))
    with run_attempt(lake, "delete", step="delete") as ctx:
        tables.delete(ctx, SOURCE, "v = 2")
    with run_attempt(lake, "read") as ctx:
        frame = engine.read_frame(ctx, partition_by="k", columns=["v", "note"], where="v > 1")
        append_rows(lake, make_rows(5).append_column("note", [["y"]]))
        expected = [{"v": 3, "note": None}, {"v": 4, "note": None}]
        assert engine.to_arrow(frame.filter("v > 0")).sort_by("v").to_pylist() == expected
        assert engine.collect_values(frame.filter("v > 3")) == [4]


def test_change_scan_has_only_the_changes(lake, engine):
    append_rows(lake, make_rows(1, 2))
    with run_attempt(lake, "first") as ctx, tables.transaction(ctx):
        tables.append(ctx, TABLE, tables.read(ctx, SOURCE, incremental=True))
    append_rows(lake, make_rows(3))
    with run_attempt(lake, "delete", step="delete") as ctx:
        tables.delete(ctx, SOURCE, "v = 1")
    with run_attempt(lake, "second") as ctx, tables.transaction(ctx):
        frame = engine.read_frame(ctx, incremental="changes")
        assert engine.collect_values(frame.filter("v < 3")) == [1]
        tables.upsert(ctx, TABLE, frame, "v", delete_when="_change_type = 'DELETE'")
    assert read_column(lake, TABLE) == [2, 3]
    assert [path for path in find_orphan_files(lake, TABLE) if "tombstones" not in path] == []


def test_retry_is_recognised_and_leaves_no_files(lake, engine):
    append_rows(lake, make_rows(1, 2))
    with pytest.raises(InjectedError), run_attempt(lake, "run") as ctx:  # noqa: PT012
        first = tables.append(ctx, TABLE, engine.read_frame(ctx))
        raise InjectedError
    with run_attempt(lake, "run") as ctx:
        second = tables.append(ctx, TABLE, engine.read_frame(ctx))
    assert second.snapshot_id == first.snapshot_id
    assert (read_column(lake, TABLE), len(get_snapshots(lake, TABLE))) == ([1, 2], 1)
    assert find_orphan_files(lake, TABLE) == []


def test_replace_validates_partitions_unless_it_is_dynamic(lake, engine):
    append_rows(lake, make_keyed_rows(a=1, b=2))
    with run_attempt(lake, "first", keys=("a", "c")) as ctx:
        tables.replace(ctx, TABLE, make_keyed_rows(a=7, c=8), partition_by="k")
    with run_attempt(lake, "second") as ctx:
        frame = engine.read_frame(ctx)
        with pytest.raises(errors.RowsOutsidePartition, match="k=b"):
            tables.replace(ctx, TABLE, frame, partition_by="k")
        with pytest.raises(errors.SchemaMismatch, match=TABLE):
            tables.append(ctx, TABLE, frame.select("v"))
        assert read_column(lake, TABLE) == [7, 8]
        tables.replace(ctx, TABLE, frame, partition_by="k", dynamic=True)
    assert read_column(lake, TABLE) == [1, 2, 8]
    with run_attempt(lake, "third") as ctx:
        tables.replace(ctx, TABLE, engine.read_frame(ctx, where="false"), partition_by="k")
    assert read_column(lake, TABLE) == [2, 8]
    assert find_orphan_files(lake, TABLE) == []


def test_transaction_commits_frames_with_their_checkpoint_or_nothing(lake, engine):
    append_rows(lake, make_rows(1))
    append_rows(lake, make_rows(0), to=TABLE)
    with run_attempt(lake, "run") as ctx:
        frame = engine.read_frame(ctx)
        assert tables.get_checkpoint(ctx, TABLE) is None
        with pytest.raises(InjectedError), tables.transaction(ctx):  # noqa: PT012
            tables.append(ctx, TABLE, frame)
            raise InjectedError
        assert find_orphan_files(lake, TABLE) == []
        with tables.transaction(ctx):
            tables.append(ctx, TABLE, frame, checkpoint=5)
            tables.append(ctx, OTHER, engine.read_frame(ctx, TABLE))
    assert read_column(lake, TABLE) == read_column(lake, OTHER) == [0, 1]
    with run_attempt(lake, "next") as ctx:
        assert tables.get_checkpoint(ctx, TABLE) == 5


def test_write_survives_a_concurrent_change_of_the_partition_spec(lake, engine):
    append_rows(lake, make_keyed_rows(a=1, b=2))
    append_rows(lake, make_rows(0), to=TABLE)

    def partition_table():
        ExternalEngine(lake).table.update_spec().add_identity("k").commit()

    with run_attempt(lake, "run") as ctx, run_at_failpoint("planned", partition_table):
        tables.append(ctx, TABLE, engine.read_frame(ctx))
    assert read_column(lake, TABLE) == [0, 1, 2]
    assert find_orphan_files(lake, TABLE) == []


def test_assets_load_their_partition_and_store_the_frame_after_its_check(lake, engine):
    partitions = dg.StaticPartitionsDefinition(["a", "b"])
    options = {"partitions_def": partitions, "metadata": {"partition_expr": "k"}}

    @dg.asset(**options)
    def source(context):
        return make_rows(1, 2, 3, key=context.partition_key)

    @dg.asset(**options, ins={"source": dg.AssetIn(metadata={"where": "v < 3"})})
    def copy(source: engine.frame_class) -> engine.frame_class:
        return source.filter("v > 1")

    checked_values = []

    @dg.asset_check(asset=copy, blocking=True)
    def is_rejected(copy: engine.frame_class):
        checked_values.append(engine.collect_values(copy))
        return dg.AssetCheckResult(passed=len(checked_values) == 1)

    for key in ("a", "b"):
        materialize_assets(source, copy, is_rejected, key=key, raise_on_error=False)
    assert checked_values[0] == [2]
    assert read_rows(lake, "lake.copy") == [{"k": "a", "v": 2}]


def test_partitioned_ops_pass_a_frame_to_each_other(lake, engine):
    append_rows(lake, make_rows(1, 2))
    with run_attempt(lake, "run") as ctx:
        scan = tables.scan(ctx, SOURCE)
    received = []

    @dg.op
    def produce():
        return engine.load_scan(scan)

    @dg.op
    def consume(frame):
        received.append((isinstance(frame, engine.frame_class), engine.to_arrow(frame).to_pydict()))

    @dg.job(partitions_def=dg.StaticPartitionsDefinition(["a"]), resource_defs=create_resources())
    def pipeline():
        consume(produce())

    run_job(pipeline, partition_key="a")
    assert received == [(True, make_rows(1, 2).to_pydict())]


def test_missing_table_reads_as_empty_only_with_columns(engine):
    assert engine.collect_values(engine.load_scan(Scan(columns=["v"]))) == []
    with pytest.raises(errors.NoSuchDataset, match="columns="):
        engine.load_scan(Scan())


def test_no_engine_is_imported_unless_it_is_used():
    code = (
        "import sys, orca_core.tables, orca_core.change_scan, orca_dagster.outputs;"
        "print(sorted({'daft', 'duckdb', 'pyspark'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
