"""Steps that read the table that they write."""

import dagster as dg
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
    write_rows,
)
from tests.support.rows import read_column
from tests.support.steps import InjectedError


def get_ids(lake):
    return read_column(lake, "lake.events", "id")


def write_in_other_run(lake, write_mode, ids):
    with lake.run("other") as run, run.step("write", writes=["lake.events"]) as ctx:
        write_rows(ctx, write_mode, make_id_rows(ids))


def fetch_after_watermark(ctx, source_size):
    return make_id_rows(range(max(read_ids(ctx), default=0) + 1, source_size + 1))


@pytest.mark.parametrize("final_size", [5, 6])
def test_reexecuting_an_older_watermark_run_stores_each_id_once(
    lake, create_job, integration, final_size
):
    sizes = iter([3, 5, final_size])

    def fetch_rows(context, orca):
        return fetch_after_watermark(orca.ctx(context), next(sizes))

    job = create_job(define_asset(integration, fetch_rows, "append"))
    older_run = job.execute_run()
    job.execute_run()
    job.reexecute_all(older_run)
    assert get_ids(lake) == list(range(1, final_size + 1))


@pytest.mark.parametrize("table_exists", [False, True])
def test_overlapping_watermark_runs_store_each_id_once(lake, create_job, integration, table_exists):
    def fetch_rows(context, orca):
        rows = fetch_after_watermark(orca.ctx(context), int(context.run.tags["size"]))
        if context.run.tags["size"] == "5" and context.retry_number == 0:
            job.execute_in_thread(tags={"size": "4"})
        return rows

    job = create_job(define_asset(integration, fetch_rows, "append", retry_policy=RETRY))
    if table_exists:
        job.execute_run(tags={"size": "2"})
    (error,) = get_retry_errors(job.execute_run(tags={"size": "5"}))
    assert "ConcurrentWrite" in error
    assert get_ids(lake) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("other_write_mode", ["append", "upsert"])
def test_a_replace_keeps_the_rows_of_a_concurrent_writer(
    lake, create_job, integration, other_write_mode
):
    def remove_first_id(context, orca):
        ids = read_ids(orca.ctx(context))
        if not context.run.parent_run_id:
            write_in_other_run(lake, other_write_mode, [3])
        return make_id_rows([value for value in ids if value != 1])

    write_in_other_run(lake, "append", [1, 2])
    job = create_job(define_asset(integration, remove_first_id, "overwrite"))
    failed_run = job.execute_run(error="ConcurrentWrite")
    assert get_ids(lake) == [1, 2, 3]
    job.reexecute_from_failure(failed_run)
    assert get_ids(lake) == [2, 3]


@pytest.mark.parametrize("load_mode", ["append", "overwrite"])
def test_an_op_filters_the_table_that_the_previous_op_loaded(lake, create_job, load_mode):
    @dg.op(tags=declare(writes=["lake.events"]), retry_policy=RETRY)
    def load(context, orca: OrcaResource) -> None:
        write_rows(orca.ctx(context), load_mode, make_id_rows([1, 2, 3]))

    @dg.op(
        ins={"after": dg.In(dg.Nothing)},
        tags=declare(reads=["lake.events"], writes=["lake.events"]),
        retry_policy=RETRY,
    )
    def remove_user(context, orca: OrcaResource) -> None:
        ctx = orca.ctx(context)
        tables.replace(ctx, "lake.events", make_id_rows([v for v in read_ids(ctx) if v != 2]))

    @dg.job
    def load_and_filter():
        remove_user(load())

    job = create_job(op_job=load_and_filter)
    with testing.crash_after_commit():
        first_run = job.execute_run()
    assert get_ids(lake) == [1, 3]
    job.reexecute_all(first_run)
    assert get_ids(lake) == [1, 3]


def increment_counter(context, orca):
    return make_id_rows([sum(read_ids(orca.ctx(context))) + 1])


def test_a_counter_is_incremented_once_for_each_successful_run(lake, create_job, integration):
    job = create_job(define_asset(integration, increment_counter, "overwrite"))
    first_run = job.execute_run()
    with testing.crash_after_commit():
        failed_run = job.execute_run(error="InjectedCrash")
    job.reexecute_from_failure(failed_run)
    assert get_ids(lake) == [2]
    job.reexecute_all(first_run)
    assert get_ids(lake) == [3]


def test_a_retry_does_not_repeat_an_increment_that_another_run_has_read(
    lake, create_job, integration
):
    job = create_job(define_asset(integration, increment_counter, "overwrite"))
    with testing.crash_after_commit():
        failed_run = job.execute_run(error="InjectedCrash")
    job.execute_run()
    job.reexecute_from_failure(failed_run)
    assert get_ids(lake) == [2]


def test_overlapping_increments_are_both_applied(lake, create_job, integration):
    def increment_with_overlap(context, orca):
        rows = increment_counter(context, orca)
        if "overlap" in context.run.tags and context.retry_number == 0:
            job.execute_in_thread()
        return rows

    asset = define_asset(integration, increment_with_overlap, "overwrite", retry_policy=RETRY)
    job = create_job(asset)
    job.execute_run()
    job.execute_run(tags={"overlap": "true"})
    assert get_ids(lake) == [3]


def fail_on_outdated_pin(lake, create_job, integration):
    """Returns a job, and its re-execution that failed although the input had been corrected."""

    def copy_valid_ids(ids):
        if min(ids) < 0:
            raise InjectedError
        return make_id_rows(ids)

    @dg.asset(name="report")
    def with_io_manager(events):
        return copy_valid_ids(events["id"].to_pylist())

    @dg.asset(name="report", deps=["events"])
    def with_resource(context: dg.AssetExecutionContext, orca: OrcaResource) -> None:
        ctx = orca.ctx(context)
        tables.replace(ctx, "lake.report", copy_valid_ids(read_ids(ctx)))

    report = with_io_manager if integration == "io" else with_resource
    job = create_job(dg.AssetSpec("events"), report, selection=["report"])
    write_in_other_run(lake, "overwrite", [-1])
    first_run = job.execute_run(error="InjectedError")
    write_in_other_run(lake, "overwrite", [1])
    return job, job.reexecute_from_failure(first_run, error="InjectedError")


def test_a_step_that_fails_on_an_outdated_pin_names_the_refresh_tag(lake, create_job, integration):
    _, pinned_run = fail_on_outdated_pin(lake, create_job, integration)
    assert "orca/refresh_inputs" in get_error_text(pinned_run)


def test_refresh_inputs_pins_the_corrected_input(lake, create_job, integration):
    job, pinned_run = fail_on_outdated_pin(lake, create_job, integration)
    job.reexecute_from_failure(pinned_run, tags={"orca/refresh_inputs": "true"})
    assert read_column(lake, "lake.report", "id") == [1]
