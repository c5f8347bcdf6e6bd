"""One suite over every catalog and store, and the ways in which they fail and are configured."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from threading import Barrier

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from orca_core import Lake, tables
from orca_core.errors import CommitUnknown, InvalidOption, RowsOutsidePartition, StorageError
from orca_core.iceberg import catalogs
from orca_core.testing import InjectedCrash, Point, crash_after_commit, watch
from tests.core.tables.steps import (
    T,
    append,
    append_files,
    get_data_paths,
    load_table,
    read,
    replace,
    scan,
    step,
    upsert,
)
from tests.support.postgres import find_free_port
from tests.support.rest import TOKEN, Fault, RestServer
from tests.support.rows import get_snapshots, read_column, read_rows
from tests.support.s3 import S3

ROWS = pa.table({"k": ["a", "b/ é"], "v": [1, 2]})
KEYS = ROWS["k"].to_pylist()


@pytest.fixture(scope="module")
def s3():
    with S3() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres", "s3", "rest", "rest on s3", "fsspec", "stock"])
def any_lake(request, tmp_path):
    backend = request.param
    sql = {"uri": f"sqlite:///{tmp_path}/catalog.db"}
    store = {"warehouse": f"file://{tmp_path}/warehouse"}
    if "s3" in backend:
        store = request.getfixturevalue("s3").create_warehouse()
    if backend == "postgres":
        sql["uri"] = request.getfixturevalue("postgres").create_database()
    if backend == "fsspec":
        store["py-io-impl"] = "pyiceberg.io.fsspec.FsspecFileIO"
    with ExitStack() as stack:
        if backend == "rest":
            catalog = request.getfixturevalue("java_rest_catalog")
        elif backend == "rest on s3":
            # It imitates a service that gives its clients the file store's credentials.
            catalog = catalogs.named("test", stack.enter_context(RestServer(**store)).properties)
        elif backend == "stock":
            catalog = SqlCatalog("test", **sql, **store)
        else:
            catalog = catalogs.named("test", sql | store)
        stack.callback(catalog.close)
        yield stack.enter_context(Lake(tmp_path / "lake", catalog=catalog))


def test_a_table_is_created_grown_replaced_and_upserted(any_lake):
    lake = any_lake
    with pytest.raises(RowsOutsidePartition):
        replace(lake, ROWS, keys=["a"], partition_by="k")
    assert not lake.catalog.table_exists(T)
    replace(lake, ROWS, keys=KEYS, partition_by="k")
    grown = {"k": ["a"], "v": [10], "w": [0]}
    replace(lake, grown, keys=["a"], partition_by="k", schema_update_mode="update")
    upsert(lake, {"k": KEYS[1:], "v": [20], "w": [1]}, "k")
    expected = [{"k": "a", "v": 10, "w": 0}, {"k": KEYS[1], "v": 20, "w": 1}]
    assert read_rows(lake, T) == scan(lake).to_polars().to_dicts() == expected
    assert scan(lake, where="v = 20").to_batches().read_all().to_pylist() == expected[1:]
    assert len(get_snapshots(lake, T)) == 3


def test_a_retry_reads_its_pin_and_commits_once(any_lake):
    source, result = "deep.er.source", "deep.er.result"
    append(any_lake, ROWS, table=source)
    with any_lake.run("p") as run:

        def attempt():
            with run.step("s", reads=[source], writes=[result]) as ctx:
                input_rows = tables.read(ctx, source)
                return input_rows.num_rows, tables.append(ctx, result, input_rows).status

        with crash_after_commit(), pytest.raises(InjectedCrash):
            attempt()
        append(any_lake, ROWS, table=source)
        assert attempt() == (2, "recognised")
    assert read_column(any_lake, result) == [1, 2]


def test_writers_that_create_one_table_at_once_keep_their_columns_apart(any_lake):
    together = Barrier(2, timeout=60)
    waited = set()

    def wait_at_barrier(point, ctx, _):
        if point is Point.FENCED and ctx not in waited:
            waited.add(ctx)
            together.wait()

    with watch(wait_at_barrier), ThreadPoolExecutor() as pool:
        offers = [pa.table({"a": [1], "b": [2]}), pa.table({"b": [20], "a": [10]})]
        list(pool.map(lambda input_rows: append(any_lake, input_rows.to_reader()), offers))
    assert sorted((row["a"], row["b"]) for row in read_rows(any_lake, T)) == [(1, 2), (10, 20)]
    assert all(
        path.startswith(load_table(any_lake).location()) for path in get_data_paths(any_lake)
    )


def test_files_of_workers_and_of_the_user_are_committed(any_lake, tmp_path):
    with step(any_lake, KEYS) as ctx:
        written = tables.write_files(tables.target(ctx, T, partition_by="k"), ROWS)
        tables.append_files(ctx, T, written)
    assert all(
        path.startswith(load_table(any_lake).location()) for path in get_data_paths(any_lake)
    )
    pq.write_table(ROWS[:1], local := tmp_path / "local.parquet")
    append_files(any_lake, local)
    assert read_column(any_lake, T) == [1, 1, 2]
    assert len({path.partition(":")[0] for path in get_data_paths(any_lake)}) == 1


@pytest.fixture
def rest(tmp_path):
    with RestServer(f"file://{tmp_path}/warehouse") as server:
        yield server


@pytest.fixture
def rest_lake(rest, tmp_path):
    with Lake(tmp_path / "lake", catalog=catalogs.named("rest", rest.properties)) as lake:
        yield lake


FAULTS = [
    Fault("commit", 409),
    Fault("commit", 409, commit_timing="before"),
    Fault("commit", 429),
    Fault("commit", 500),
    Fault("commit", 503),
    Fault("commit", 502, commit_timing="before"),
    Fault("commit", 504, commit_timing="late"),
    Fault("commit", None),
    Fault("commit", None, commit_timing="before"),
    Fault("load", 429),
    Fault("load", 500),
    Fault("load", 503),
    Fault("load", None),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda f: f"{f.route}-{f.status}-{f.commit_timing}")
def test_rows_are_committed_once_for_every_request_outcome(rest, rest_lake, fault):
    for number in (1, 2):
        rest.faults.append(fault)
        append(rest_lake, pa.table({"v": [number]}).to_reader())
        assert not rest.faults
    assert read_column(rest_lake, T) == [1, 2]
    assert len(get_snapshots(rest_lake, T)) == 2


def test_a_staged_creation_outlasts_a_short_outage(rest, rest_lake):
    rest.faults.append(Fault("create", 503))
    append(rest_lake, ROWS)
    assert read_column(rest_lake, T) == [1, 2]


def test_a_commit_that_is_never_answered_is_found_by_the_next_attempt(rest, rest_lake):
    append(rest_lake, ROWS)
    rest.faults += [Fault("commit", 504)] * 5 + [Fault("commit", 504, commit_timing="late")]
    with rest_lake.run("p") as run:
        with pytest.raises(CommitUnknown), run.step("s", writes=[T]) as ctx:
            tables.append(ctx, T, pa.table({"k": ["c"], "v": [3]}))
        with run.step("s", writes=[T]) as ctx:
            assert tables.append(ctx, T, pa.table({"k": ["c"], "v": [3]})).status == "recognised"
    assert read_column(rest_lake, T) == [1, 2, 3]


@pytest.mark.parametrize("fault", [Fault("commit", 403), Fault("commit", 400), Fault("load", 403)])
def test_a_rejected_request_is_reported_and_changes_nothing(rest, rest_lake, fault):
    append(rest_lake, ROWS)
    rest.faults.append(fault)
    with pytest.raises(StorageError, match='Catalog "rest" failed'):
        append(rest_lake, ROWS)
    assert read_column(rest_lake, T) == [1, 2]


def test_a_small_commit_uploads_each_file_in_one_request(s3, tmp_path, monkeypatch):
    server, methods = s3._server._server, []
    application = server.app

    def record_method(environ, start_response):
        methods.append(environ["REQUEST_METHOD"])
        return application(environ, start_response)

    properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", **s3.create_warehouse()}
    with Lake(tmp_path, catalog=catalogs.named("test", properties)) as lake:
        append(lake, {"v": [1]})
        monkeypatch.setattr(server, "app", record_method)
        append(lake, {"v": [2]})
        assert read_column(lake, T) == [1, 2]
    # The data file, the manifest, the manifest list and the metadata file.
    assert [method for method in methods if method not in ("GET", "HEAD")] == ["PUT"] * 4


def test_a_missing_bucket_is_reported_without_the_secret(s3, tmp_path):
    properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": "s3://missing/warehouse"}
    lake = Lake(catalog=catalogs.named("test", properties | s3.properties))
    with lake, pytest.raises(StorageError, match="s3://missing") as failure:
        append(lake, ROWS)
    assert s3.properties["s3.secret-access-key"] not in str(failure.value)


def test_a_catalog_is_configured_by_file_then_variables_then_properties(tmp_path, monkeypatch):
    (tmp_path / ".pyiceberg.yaml").write_text(
        "default-catalog: prod\ncatalog:\n  prod:\n"
        f"    uri: sqlite:///{tmp_path}/catalog.db\n    warehouse: file://{tmp_path}/file\n"
    )
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))

    def get_table_location(table, name, **properties):
        with Lake(catalog=catalogs.named(name, properties)) as lake:
            return append(lake, ROWS, table=table).location

    assert get_table_location("a.one", None).startswith(f"file://{tmp_path}/file/")
    monkeypatch.setenv("PYICEBERG_CATALOG__PROD__WAREHOUSE", f"file://{tmp_path}/variable")
    assert get_table_location("a.two", "prod").startswith(f"file://{tmp_path}/variable/")
    assert get_table_location("a.three", "prod", warehouse=f"{tmp_path}/given").startswith(
        f"{tmp_path}/given/"
    )


def test_a_rest_catalog_is_configured_by_variables(rest, monkeypatch):
    monkeypatch.setenv("PYICEBERG_CATALOG__PROD__URI", rest.properties["uri"])
    monkeypatch.setenv("PYICEBERG_CATALOG__PROD__TOKEN", TOKEN)
    with Lake(catalog=catalogs.named("prod", {})) as lake:
        append(lake, ROWS)
        assert read(lake) == ROWS


def test_a_catalog_that_cannot_be_opened_is_named_and_its_secret_is_not(rest):
    for error, properties in [
        (InvalidOption, {}),
        (InvalidOption, {"type": "sequel"}),
        (InvalidOption, {"type": "sql", "uri": "nodriver://me:hunter2@127.0.0.1/db"}),
        (InvalidOption, {**rest.properties, "token": "hunter2"}),
        (StorageError, {"uri": f"http://me:hunter2@127.0.0.1:{find_free_port()}"}),
    ]:
        with pytest.raises(error, match='Catalog "prod"') as failure:
            catalogs.named("prod", properties)
        assert "hunter2" not in str(failure.value)


def test_a_relative_warehouse_is_independent_of_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    properties = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": "warehouse"}
    with Lake(catalog=catalogs.named("test", properties)) as lake:
        append(lake, ROWS)
    monkeypatch.chdir(tmp_path / "lake")
    with Lake(catalog=catalogs.named("test", properties)) as lake:
        assert read(lake) == ROWS


def test_what_a_process_remembers_of_a_table_is_what_its_metadata_file_says(lake):
    def append(value):
        with lake.run("p") as run, run.step("s", writes=["l.t"]) as ctx:
            tables.append(ctx, "l.t", pa.table({"v": [value]}))

    plain = SqlCatalog("orca", **lake.catalog.properties)
    changes = [
        lambda: append(1),
        lambda: append(2),
        lambda: plain.load_table("l.t").append(pa.table({"v": [3]})),
        lambda: append(4),
        lambda: lake.catalog.load_table("l.t").delete("v = 1"),
        lambda: lake.maintain("l.t", keep=timedelta(0)),
        lambda: lake.catalog.load_table("l.t").properties.update(changed="in place"),
        lambda: append(5),
    ]
    for change in changes:
        change()
        assert lake.catalog.load_table("l.t").metadata == plain.load_table("l.t").metadata
    assert sorted(plain.load_table("l.t").scan().to_arrow()["v"].to_pylist()) == [2, 3, 4, 5]


def test_a_manifest_that_was_cut_short_is_an_error_and_not_fewer_rows(lake):
    with lake.run("p") as run, run.step("s", writes=["l.t"]) as ctx:
        tables.append(ctx, "l.t", pa.table({"v": [1]}))
    table = lake.catalog.load_table("l.t")
    path = Path(table.current_snapshot().manifests(table.io)[0].manifest_path[len("file://") :])
    whole = path.read_bytes()
    for length in (len(whole) - 8, len(whole) - 40, 100):
        path.write_bytes(whole[:length])
        with (
            lake.run("p") as run,
            run.step("r", reads=["l.t"]) as ctx,
            pytest.raises(StorageError, match=r"\.avro"),
        ):
            tables.read(ctx, "l.t")
