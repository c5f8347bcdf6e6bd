"""The asset `orders` and its blocking check `is_positive`, in each form that users write."""

import dagster as dg
import pyarrow as pa

from orca_core import tables
from orca_dagster import OrcaResource

SPEC = dg.AssetCheckSpec("is_positive", asset="orders", blocking=True)


def check_values(rows, **options):
    passed = all(value > 0 for value in rows["v"].to_pylist())
    return dg.AssetCheckResult(passed=passed, metadata={"rows": len(rows)}, **options)


def define_orders(values, writer="io", **options):
    """Defines `orders`, which writes what the list `values` holds at the time."""

    def with_io_manager():
        return pa.table({"v": values})

    def with_resource(context, orca: OrcaResource) -> None:
        tables.replace(orca.ctx(context), "lake.orders", pa.table({"v": values}))

    def with_two_writes(context, orca: OrcaResource):
        tables.replace(orca.ctx(context), "lake.orders", pa.table({"v": values[:1]}))
        tables.append(
            orca.ctx(context), "lake.orders", pa.table({"v": values[1:]}), always_append=True
        )
        return dg.MaterializeResult()

    if writer == "graph":

        @dg.op(out=dg.DynamicOut())
        def split():
            for index, value in enumerate(values):
                yield dg.DynamicOutput(pa.table({"v": [value]}), str(index))

        @dg.op
        def concatenate(parts):
            return pa.concat_tables(parts)

        return dg.graph_asset(name="orders")(lambda: concatenate(split().collect()))
    functions = {"io": with_io_manager, "resource": with_resource, "two_writes": with_two_writes}
    return dg.asset(name="orders", **options)(functions[writer])


def define_check(reader="input", **options):
    def with_input(orders: pa.Table):
        return check_values(orders)

    def with_resource(context, orca: OrcaResource):
        return check_values(tables.read(orca.ctx(context), "lake.orders"))

    function = {"input": with_input, "resource": with_resource}[reader]
    return dg.asset_check(asset="orders", name="is_positive", blocking=True, **options)(function)


def define_inline(values, form):
    def with_result_last():
        yield dg.Output(rows := pa.table({"v": values}))
        yield check_values(rows)

    def with_result_first():
        yield check_values(rows := pa.table({"v": values}))
        yield dg.Output(rows)

    def with_value():
        rows = pa.table({"v": values})
        return dg.MaterializeResult(value=rows, check_results=[check_values(rows)])

    def with_resource(context, orca: OrcaResource):
        tables.replace(ctx := orca.ctx(context), "lake.orders", pa.table({"v": values}))
        return dg.MaterializeResult(check_results=[check_values(tables.read(ctx, "lake.orders"))])

    if form == "graph":
        load = dg.op(name="load")(lambda: pa.table({"v": values}))
        verify = dg.op(name="verify")(lambda rows: check_values(rows))

        @dg.graph_asset(check_specs=[SPEC])
        def orders():
            rows = load()
            return {"result": rows, "orders_is_positive": verify(rows)}

        return orders
    functions = {
        "result_last": with_result_last,
        "result_first": with_result_first,
        "value": with_value,
        "resource": with_resource,
    }
    return dg.asset(name="orders", check_specs=[SPEC])(functions[form])
