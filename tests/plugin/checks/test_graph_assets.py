"""In a graph asset with a blocking check, only the op that produces it may write its table."""

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import InvalidOption
from orca_dagster import OrcaResource, declare
from tests.plugin.checks.definitions import define_check, define_orders
from tests.support.dagster import materialize_assets
from tests.support.rows import find_orphan_files, read_column

BAD_ROWS = pa.table({"v": [-1]})


def define_graph(write, **options):
    @dg.op(tags=declare(writes=["lake.audit"]))
    def load(context, orca: OrcaResource) -> None:
        write(orca.ctx(context))

    @dg.op(ins={"loaded": dg.In(dg.Nothing)})
    def finish(context, orca: OrcaResource) -> None:
        orca.ctx(context)

    return dg.graph_asset(name="orders", **options)(lambda: finish(load()))


def replace_orders(ctx):
    tables.replace(ctx, "lake.orders", BAD_ROWS)


def replace_orders_in_transaction(ctx):
    with tables.transaction(ctx):
        tables.append(ctx, "lake.audit", BAD_ROWS)
        replace_orders(ctx)


def delete_orders(ctx):
    tables.delete(ctx, "lake.orders", where="v = 1")


@pytest.mark.parametrize("write", [replace_orders, replace_orders_in_transaction, delete_orders])
def test_an_earlier_ops_write_is_refused(lake, write):
    materialize_assets(define_orders([1]))
    with pytest.raises(InvalidOption, match=r"(?s)orders:is_positive.*pre_commit_checks"):
        materialize_assets(define_graph(write), define_check("resource"))
    assert read_column(lake, "lake.orders") == [1]
    assert find_orphan_files(lake, "lake.orders") == []
    assert not lake.catalog.table_exists("lake.audit")


def test_an_earlier_op_may_write_another_table(lake):
    materialize_assets(define_orders([1]))
    graph = define_graph(lambda ctx: tables.append(ctx, "lake.audit", BAD_ROWS))
    materialize_assets(graph, define_check("resource"))
    assert read_column(lake, "lake.audit") == [-1]


def test_an_earlier_op_may_write_if_no_check_runs_before_the_commit(lake):
    graph = define_graph(replace_orders, metadata={"pre_commit_checks": False})
    materialize_assets(graph, define_check("resource"), raise_on_error=False)
    assert read_column(lake, "lake.orders") == [-1]
