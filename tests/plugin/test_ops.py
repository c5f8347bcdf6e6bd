import dagster as dg
import pyarrow as pa

from orca_core import tables
from orca_dagster import OrcaResource, declare
from tests.support.dagster import get_failure_message, run_job
from tests.support.rows import get_snapshots, read_column


@dg.op
def first():
    return pa.table({"v": [1]})


@dg.op
def second():
    return pa.table({"v": [2]})


@dg.op(out=dg.Out(metadata={"table": "all", "schema": "kept"}))
def together(parts: list[pa.Table]):
    return pa.concat_tables(parts)


def test_two_outputs_called_result_are_two_tables(lake):
    @dg.job
    def nightly():
        together([first(), second()])

    run_job(nightly)
    assert (read_column(lake, "lake.first"), read_column(lake, "lake.second")) == ([1], [2])
    assert read_column(lake, "kept.all") == [1, 2]
    assert get_snapshots(lake, "kept.all")[-1].summary["orca.pipeline"] == "nightly"


def test_two_outputs_of_one_name_reach_their_own_consumers(lake):
    @dg.op(out={"orders": dg.Out()})
    def load(context: dg.OpExecutionContext):
        return pa.table({"v": [context.op.name]})

    @dg.job
    def twice():
        together([load.alias("first")(), load.alias("second")()])

    run_job(twice)
    assert read_column(lake, "kept.all") == ["first", "second"]
    assert not lake.catalog.table_exists("lake.orders")


def test_each_mapped_step_gets_its_own_rows(lake):
    @dg.op(out=dg.DynamicOut())
    def fan():
        for value in range(3):
            yield dg.DynamicOutput(pa.table({"v": [value]}), mapping_key=f"k{value}")

    @dg.op
    def tenfold(part):
        return pa.table({"v": [10 * value for value in part["v"].to_pylist()]})

    @dg.job
    def mapped():
        together(fan().map(tenfold).collect())

    run_job(mapped)
    assert read_column(lake, "kept.all") == [0, 10, 20]


def test_an_op_gets_its_own_runs_rows_though_another_run_has_written_since(lake):
    @dg.op
    def produce(context: dg.OpExecutionContext):
        return pa.table({"v": [context.run.tags["says"]]})

    @dg.op(ins={"after": dg.In(dg.Nothing)})
    def meanwhile() -> None:
        run_job(racing, op_selection=["produce"], tags={"says": "theirs"})

    @dg.op(ins={"after": dg.In(dg.Nothing)})
    def consume(frame):
        return frame

    @dg.job
    def racing():
        frame = produce()
        consume(frame, after=meanwhile(frame))

    run_job(racing, tags={"says": "mine"})
    assert read_column(lake, "lake.produce") == ["theirs"]
    assert read_column(lake, "lake.consume") == ["mine"]


def test_an_op_stops_if_a_later_run_kept_its_input_out_of_a_named_table(lake):
    @dg.op(out=dg.Out(metadata={"table": "produce"}))
    def produce(context: dg.OpExecutionContext):
        if context.run.tags["says"] == "slow":
            run_job(racing, op_selection=["produce"], tags={"says": "fast"})
        return pa.table({"v": [context.run.tags["says"]]})

    @dg.job
    def racing():
        together([produce()])

    result = run_job(racing, tags={"says": "slow"}, raise_on_error=False)
    assert "a later run had replaced lake.produce" in get_failure_message(result)
    assert read_column(lake, "lake.produce") == ["fast"]


def test_a_partitioned_jobs_ops_keep_their_partitions_apart(lake):
    @dg.op
    def load(context: dg.OpExecutionContext):
        return pa.table({"v": [context.partition_key]})

    @dg.op(out=dg.Out(metadata={"partition_expr": "v"}))
    def keep(frame):
        assert frame.column_names == ["v"]
        return frame

    @dg.job(partitions_def=dg.StaticPartitionsDefinition(["x", "y"]))
    def by_key():
        keep(load())

    for key in "xyx":
        run_job(by_key, partition_key=key)
    assert read_column(lake, "lake.load") == read_column(lake, "lake.keep") == ["x", "y"]


def test_an_op_that_returns_none_passes_none_on(lake):
    @dg.op
    def quiet():
        pass

    @dg.op
    def after(value):
        return pa.table({"v": [value is None]})

    @dg.job
    def chain():
        after(quiet())

    run_job(chain)
    assert read_column(lake, "lake.after") == [True]


def test_an_op_appends_or_replaces_as_it_declared(lake):
    @dg.op(tags=declare(writes="lake.log", replaces=["lake.latest"]))
    def both(context: dg.OpExecutionContext, orca: OrcaResource) -> None:
        ctx = orca.ctx(context)
        for dataset in ("lake.log", "lake.latest"):
            tables.append(ctx, dataset, pa.table({"v": [ctx.run]}))

    @dg.job
    def job():
        both()

    run_job(job)
    run_job(job)
    assert (read_column(lake, "lake.log"), read_column(lake, "lake.latest")) == ([1, 2], [2])
