"""Steps whose rows depend on a source that Orca can't pin: no row is lost or duplicated."""

import itertools
from datetime import UTC, datetime, timedelta

import dagster as dg
import pandas as pd
import pytest

from orca_core import tables, testing
from orca_dagster import OrcaResource, declare
from tests.plugin.reruns.in_process import (
    RETRY,
    define_asset,
    get_error_text,
    get_retry_errors,
    make_id_rows,
    read_ids,
)
from tests.support.rows import read_column, read_rows
from tests.support.steps import InjectedError, run_at_failpoint

MONDAY = {"dagster/partition": "mon"}


def get_ids(lake, dataset="lake.events"):
    return read_column(lake, dataset, "id")


def raise_injected_error():
    raise InjectedError


class MetadataCursor:
    """`define_asset` puts the cursor in the materialization's metadata."""

    def load_position(self, context, orca):
        event = context.instance.get_latest_materialization_event(context.asset_key)
        metadata = event.asset_materialization.metadata if event else {}
        return metadata["cursor"].value if "cursor" in metadata else 0

    def save_position(self, context, orca, rows):
        pass


class FileCursor:
    """As dlt does, it saves its state to a local file after the load."""

    def __init__(self, path):
        self._path = path
        path.write_text("0")

    def load_position(self, context, orca):
        return int(self._path.read_text())

    def save_position(self, context, orca, rows):
        if rows.num_rows:
            self._path.write_text(str(max(rows["id"].to_pylist())))


class TableCursor:
    def load_position(self, context, orca):
        return max(read_ids(orca.ctx(context), "lake.cursor"), default=0)

    def save_position(self, context, orca, rows):
        if rows.num_rows:
            last_id = max(rows["id"].to_pylist())
            tables.replace(orca.ctx(context), "lake.cursor", make_id_rows([last_id]))


@pytest.fixture(params=["metadata", "file", "table"])
def cursor(request, tmp_path):
    file_cursor = FileCursor(tmp_path / "cursor")
    return {"metadata": MetadataCursor(), "file": file_cursor, "table": TableCursor()}[
        request.param
    ]


def define_cursor_asset(integration, cursor, source_sizes, has_load_time=False, **options):
    """The source holds the ids from 1 to the next of `source_sizes` at each execution."""
    sizes = iter(source_sizes)
    load_times = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(n) for n in itertools.count())

    def fetch_rows(context, orca):
        ids = range(cursor.load_position(context, orca) + 1, next(sizes) + 1)
        return make_id_rows(ids, **({"loaded_at": next(load_times)} if has_load_time else {}))

    return define_asset(
        integration,
        fetch_rows,
        "append",
        after_write=options.pop("after_write", cursor.save_position),
        op_tags=declare(reads=["lake.cursor"], writes=["lake.cursor"]),
        **options,
    )


@pytest.mark.parametrize("has_load_time", [False, True])
def test_a_retry_that_fetches_more_rows_stores_each_once(
    lake, create_job, integration, cursor, has_load_time
):
    asset = define_cursor_asset(integration, cursor, [3, 5, 6], has_load_time, retry_policy=RETRY)
    job = create_job(asset)
    with testing.crash_after_commit("lake.events"):
        assert len(get_retry_errors(job.execute_run())) == 1
    assert get_ids(lake) == [1, 2, 3, 4, 5]
    job.execute_run()
    assert get_ids(lake) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("has_load_time", "error", "expected_ids"),
    [(False, None, [1, 2, 3, 4, 5]), (True, "RerunMismatch", [1, 2, 3])],
)
def test_an_acknowledged_append_is_superseded_only_by_a_superset(
    lake, create_job, integration, has_load_time, error, expected_ids
):
    cursor = MetadataCursor()
    asset = define_cursor_asset(integration, cursor, [3, 5], has_load_time, retry_policy=RETRY)
    with run_at_failpoint(testing.Point.RECORDED, raise_injected_error):
        create_job(asset).execute_run(error=error)
    assert get_ids(lake) == expected_ids


def test_a_retry_after_the_cursor_advanced_removes_no_rows(lake, create_job, integration, tmp_path):
    cursor = FileCursor(tmp_path / "cursor")

    def save_and_fail(context, orca, rows):
        cursor.save_position(context, orca, rows)
        if 1 in rows["id"].to_pylist():
            raise InjectedError

    job = create_job(
        define_cursor_asset(
            integration, cursor, [3, 5, 5], after_write=save_and_fail, retry_policy=RETRY
        )
    )
    failed_run = job.execute_run(error="RerunMismatch")
    assert get_ids(lake) == [1, 2, 3]
    job.reexecute_all(failed_run, tags={"orca/on_rerun": "append"})
    assert get_ids(lake) == [1, 2, 3, 4, 5]


def test_reexecuting_an_older_cursor_run_keeps_its_rows(lake, create_job, integration, cursor):
    job = create_job(define_cursor_asset(integration, cursor, [3, 5, 6, 6]))
    older_run = job.execute_run()
    job.execute_run()
    job.reexecute_all(older_run, error="RerunMismatch")
    assert get_ids(lake) == [1, 2, 3, 4, 5]
    job.reexecute_all(older_run, tags={"orca/on_rerun": "append"})
    assert get_ids(lake) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("on_rerun", "error", "expected_ids"),
    [(None, "RerunMismatch", [1, 2]), ("append", None, [1, 2, 3])],
)
def test_acknowledged_pages_stay_when_the_retry_continues_after_them(
    lake, create_job, on_rerun, error, expected_ids
):
    queue = [1, 2, 3]

    @dg.asset(metadata={"write_mode": "append"}, retry_policy=dg.RetryPolicy(max_retries=3))
    def events(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        while queue:
            if queue == [3] and context.retry_number == 0:
                raise TimeoutError
            page = make_id_rows(queue[:1])
            tables.append(orca.ctx(context), "lake.events", page, on_rerun=on_rerun)
            queue.pop(0)

    result = create_job(events).execute_run(error=error)
    assert len(get_retry_errors(result)) == 1
    assert get_ids(lake) == expected_ids
    assert sorted([*expected_ids, *queue]) == [1, 2, 3]


def test_a_fixed_helper_function_replaces_the_rows(lake, create_job, integration):
    helpers = {"convert": lambda value: -value}

    def convert_rows(context, orca):
        return make_id_rows([helpers["convert"](value) for value in (1, 2)])

    job = create_job(define_asset(integration, convert_rows, "overwrite"))
    with run_at_failpoint(testing.Point.RECORDED, raise_injected_error):
        failed_run = job.execute_run(error="InjectedError")
    assert get_ids(lake) == [-2, -1]
    helpers["convert"] = abs
    job.reexecute_from_failure(failed_run)
    assert get_ids(lake) == [1, 2]


def define_two_tables(integration, iter_outputs):
    """Appends each `(name, rows)` of `iter_outputs(context)` to `orders` or `items`."""
    outs = {name: dg.AssetOut(metadata={"write_mode": "append"}) for name in ("orders", "items")}

    @dg.multi_asset(outs=outs, retry_policy=RETRY)
    def load(context: dg.AssetExecutionContext, orca: OrcaResource):
        for name, rows in iter_outputs(context):
            if integration == "io":
                yield dg.Output(rows, name)
            else:
                tables.append(orca.ctx(context), f"lake.{name}", rows)
                yield dg.MaterializeResult(asset_key=name)

    return load


@pytest.mark.parametrize("crashed_dataset", ["lake.orders", "lake.items"])
def test_two_tables_come_from_one_attempt(lake, create_job, integration, crashed_dataset):
    def iter_outputs(context):
        rows = make_id_rows([1, 2, 3] if context.retry_number else [1, 2])
        return [("orders", rows), ("items", rows)]

    with testing.crash_after_commit(crashed_dataset):
        create_job(define_two_tables(integration, iter_outputs)).execute_run()
    assert get_ids(lake, "lake.orders") == get_ids(lake, "lake.items") == [1, 2, 3]


def test_a_frame_that_is_modified_between_outputs_is_stored_as_it_was(lake, create_job):
    def iter_outputs(context):
        frame = pd.DataFrame({"id": [1, 2]})
        yield "orders", frame
        frame.loc[:, "id"] += 2
        yield "items", frame

    with testing.crash_after_commit("lake.orders"):
        create_job(define_two_tables("io", iter_outputs)).execute_run()
    assert (get_ids(lake, "lake.orders"), get_ids(lake, "lake.items")) == ([1, 2], [3, 4])


def test_a_frame_that_is_modified_between_appends_stores_each_batch_once(lake, create_job):
    @dg.asset(metadata={"write_mode": "append"}, retry_policy=RETRY)
    def events(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        frame = pd.DataFrame({"id": [1, 2]})
        for _ in range(2):
            tables.append(orca.ctx(context), "lake.events", frame)
            frame.loc[:, "id"] += 2

    with testing.crash_after_commit():
        create_job(events).execute_run()
    assert get_ids(lake) == [1, 2, 3, 4]


@pytest.mark.parametrize("point", [testing.Point.COMMITTED, testing.Point.RECORDED])
@pytest.mark.parametrize(
    ("new_ids", "expected_ids"),
    [([1, 2], [1, 2]), ([1, 2, 3], [1, 2, 3]), ([3], [1, 2, 3])],
    ids=["same rows", "superset", "other rows"],
)
def test_a_new_materialization_after_a_failed_append_stores_each_row_once(
    lake, instance, create_job, integration, point, new_ids, expected_ids
):
    batches = iter([[1, 2], new_ids])
    asset = define_asset(
        integration,
        lambda context, orca: make_id_rows(next(batches), day=context.partition_key),
        "append",
        partitions_def=dg.StaticPartitionsDefinition(["mon", "tue"]),
        metadata={"partition_expr": "day"},
    )
    job = create_job(asset)
    with run_at_failpoint(point, raise_injected_error):
        job.execute_run(error="InjectedError", tags=MONDAY)
    new_run = job.execute_run(tags=MONDAY)
    assert get_ids(lake) == expected_ids
    messages = [entry.user_message for entry in instance.all_logs(new_run.run_id)]
    assert any("orca undo" in message for message in messages) == (new_ids == [3])


def test_an_older_run_does_not_overwrite_a_later_upsert(lake, create_job, integration):
    def fetch_rows(context, orca):
        status = context.run.tags["status"]
        if status == "shipped":
            return make_id_rows([1], status=status)
        if not context.run.parent_run_id:
            raise InjectedError
        return make_id_rows([1, 2], status=status)

    job = create_job(define_asset(integration, fetch_rows, "upsert"))
    failed_run = job.execute_run(error="InjectedError", tags={"status": "pending"})
    job.execute_run(tags={"status": "shipped"})
    job.reexecute_from_failure(failed_run, tags={"status": "pending"})
    assert read_rows(lake, "lake.events") == [
        {"id": 1, "status": "shipped"},
        {"id": 2, "status": "pending"},
    ]


@pytest.mark.parametrize(
    ("on_rerun", "expected_ids"), [("replace", [3]), ("append", [1, 2, 3]), ("skip", [1, 2])]
)
@pytest.mark.parametrize(
    ("integration", "setting"),
    [*itertools.product(["io", "resource"], ["metadata", "tag"]), ("resource", "write option")],
)
def test_on_rerun_decides_an_append_of_other_rows(
    lake, create_job, integration, setting, on_rerun, expected_ids
):
    batches = iter([[1, 2], [3]])

    @dg.asset(name="events", metadata={"write_mode": "append"})
    def with_write_option(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        rows = make_id_rows(next(batches))
        tables.append(orca.ctx(context), "lake.events", rows, on_rerun=on_rerun)

    asset = define_asset(
        integration,
        lambda context, orca: make_id_rows(next(batches)),
        "append",
        metadata={"on_rerun": on_rerun} if setting == "metadata" else {},
    )
    job = create_job(with_write_option if setting == "write option" else asset)
    tags = {"orca/on_rerun": on_rerun} if setting == "tag" else {}
    job.reexecute_all(job.execute_run(), tags=tags)
    assert get_ids(lake) == expected_ids


def test_the_run_tag_overrides_the_metadata(lake, create_job, integration):
    batches = iter([[1], [2]])
    asset = define_asset(
        integration,
        lambda context, orca: make_id_rows(next(batches)),
        "append",
        metadata={"on_rerun": "skip"},
    )
    job = create_job(asset)
    job.reexecute_all(job.execute_run(), tags={"orca/on_rerun": "replace"})
    assert get_ids(lake) == [2]


def test_an_invalid_on_rerun_tag_fails_without_a_retry(lake, create_job, integration):
    asset = define_asset(integration, lambda *_: make_id_rows([1]), "append", retry_policy=RETRY)
    result = create_job(asset).execute_run(error="InvalidOption", tags={"orca/on_rerun": "merge"})
    assert "merge" in get_error_text(result)
    assert get_retry_errors(result) == []
    assert not lake.catalog.table_exists("lake.events")


def test_a_mismatch_names_the_differing_column_and_the_choices(lake, create_job, integration):
    load_times = iter(["09:00", "10:00"])
    asset = define_asset(
        integration, lambda *_: make_id_rows([1], loaded_at=next(load_times)), "append"
    )
    job = create_job(asset)
    message = get_error_text(job.reexecute_all(job.execute_run(), error="RerunMismatch"))
    for value in ("lake.events", "loaded_at", "on_rerun", "replace", "append", "skip"):
        assert value in message
    assert read_rows(lake, "lake.events") == [{"id": 1, "loaded_at": "09:00"}]
