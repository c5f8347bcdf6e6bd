"""The code location. Each row's value is the source table's followed by the external file's."""

import pkgutil
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
import pyarrow as pa

import orca_dagster
from orca_core import tables, testing
from orca_dagster import OrcaIOManager, OrcaResource, declare
from tests.plugin.reruns.fault_plan import FaultPlan

DAYS = dg.StaticPartitionsDefinition(["mon", "tue", "wed"])
APPEND = {"write_mode": "append"}
PRELOAD_MODULES = [
    "dagster._core.executor.multiprocess",
    __name__,
    "tests.plugin.reruns.worker",
    *(module.name for module in pkgutil.iter_modules(orca_dagster.__path__, "orca_dagster.")),
    "orca_core.iceberg.catalogs",
    "orca_core.lake",
    "orca_core.lineage",
    "dagster._core.storage.event_log.sqlite",
    "dagster._core.storage.runs.sqlite",
    "dagster._core.storage.schedules.sqlite",
    "pandas",
]


class FaultInjector(dg.ConfigurableResource):
    """Triggers the faults of the test's `FaultPlan`."""

    directory: str

    @contextmanager
    def yield_for_execution(self, context):
        def on_failpoint(point, ctx, dataset):
            self.trigger_fault(f"{dataset.removeprefix('lake.')}{ctx.partition}", point)

        with testing.watch(on_failpoint):
            yield self

    def trigger_fault(self, name, point):
        FaultPlan(self.directory).trigger_fault(name, point)

    def copy_rows(self, name, source):
        self.trigger_fault(name, "read")
        external = Path(self.directory, "external").read_text()
        return pa.table({"v": [f"{value}{external}" for value in source["v"].to_pylist()]})


def create_definitions(
    directory, integration="io", executor="in_process", state_url=None, stale_after=30, **options
):
    orca = OrcaResource(home=f"{directory}/lake", state_url=state_url, stale_after=stale_after)
    # Forking a process that has done the imports saves seconds for each step.
    multiprocess_config = {
        "start_method": {"forkserver": {"preload_modules": PRELOAD_MODULES}},
        "max_concurrent": 2,
    }
    executors = {
        "in_process": dg.in_process_executor,
        "multiprocess": dg.multiprocess_executor.configured(multiprocess_config),
    }
    assets, jobs = SCENARIOS[options.pop("scenario", "basic")](integration, **options)
    return dg.Definitions(
        assets=[dg.AssetSpec("source"), *assets],
        jobs=jobs,
        executor=executors[executor],
        loggers={"console": dg.colored_console_logger.configured({"log_level": "CRITICAL"})},
        resources={
            "orca": orca,
            "io_manager": OrcaIOManager(orca=orca, namespace="lake"),
            "injector": FaultInjector(directory=directory),
        },
    )


def get_job(directory):
    """For `execute_job`."""
    return create_definitions(directory).resolve_job_def("everything")


def _build_retry_policy(max_retries):
    return dg.RetryPolicy(max_retries=max_retries) if max_retries else None


def _define_copy_asset(integration, name, upstream, **options):
    """Defines an asset that copies another, through the IO manager or the resource."""

    def compute_rows(context, injector, source):
        if not context.assets_def.partitions_def:
            return injector.copy_rows(name, source)
        (value,), days = injector.copy_rows(name, source)["v"].to_pylist(), context.partition_keys
        return pa.table({"day": days, "v": [f"{day} {value}" for day in days]})

    def write_with_io_manager(context: dg.AssetExecutionContext, injector: FaultInjector, source):
        return compute_rows(context, injector, source)

    def write_with_resource(
        context: dg.AssetExecutionContext, injector: FaultInjector, orca: OrcaResource
    ) -> None:
        injector.trigger_fault(name, "start")
        ctx = orca.ctx(context)
        source = tables.read(ctx, f"lake.{upstream}")
        is_append = options.get("metadata", {}).get("write_mode") == "append"
        write_rows = tables.append if is_append else tables.replace
        write_rows(ctx, f"lake.{name}", compute_rows(context, injector, source))
        injector.trigger_fault(name, "done")

    if integration == "io":
        return dg.asset(name=name, ins={"source": dg.AssetIn(upstream)}, **options)(
            write_with_io_manager
        )
    return dg.asset(name=name, deps=[upstream], **options)(write_with_resource)


def define_basic(integration, max_retries=0, version="1"):
    """`log` appends, and `latest` overwrites. `report` appends what `log` holds."""
    options = {"retry_policy": _build_retry_policy(max_retries), "code_version": version}
    return [
        _define_copy_asset(integration, "log", "source", metadata=APPEND, **options),
        _define_copy_asset(integration, "latest", "source", **options),
        _define_copy_asset(integration, "report", "log", metadata=APPEND, **options),
    ], [dg.define_asset_job("everything", ["log", "report"])]


def define_both_integrations(_):
    return [
        _define_copy_asset(integration, integration, "source", metadata=APPEND)
        for integration in ("io", "resource")
    ], []


def define_two_outputs(integration, max_retries=0):
    options = {"name": "pair", "can_subset": True, "retry_policy": _build_retry_policy(max_retries)}
    names = ["left", "right"]

    def get_selected_names(context):
        return [name for name in names if dg.AssetKey(name) in context.selected_asset_keys]

    def write_with_io_manager(context, injector: FaultInjector, source):
        for name in get_selected_names(context):
            yield dg.Output(injector.copy_rows(name, source), name)

    def write_with_resource(context, injector: FaultInjector, orca: OrcaResource):
        ctx = orca.ctx(context)
        for name in get_selected_names(context):
            tables.append(
                ctx, f"lake.{name}", injector.copy_rows(name, tables.read(ctx, "lake.source"))
            )
            yield dg.MaterializeResult(asset_key=name)

    if integration == "io":
        outs = {name: dg.AssetOut(metadata=APPEND, is_required=False) for name in names}
        return [dg.multi_asset(outs=outs, **options)(write_with_io_manager)], []
    specs = [dg.AssetSpec(name, deps=["source"], metadata=APPEND, skippable=True) for name in names]
    return [dg.multi_asset(specs=specs, **options)(write_with_resource)], []


def define_batches(_, max_retries=0):
    """`log` makes a commit for each letter of the external file."""

    @dg.asset(metadata=APPEND, retry_policy=_build_retry_policy(max_retries))
    def log(context, injector: FaultInjector, orca: OrcaResource) -> None:
        _append_letters(orca.ctx(context), injector)

    @dg.asset
    def report(log):
        return log

    @dg.op(tags=declare(writes=["lake.log"]), retry_policy=_build_retry_policy(max_retries))
    def write(context, injector: FaultInjector, orca: OrcaResource) -> None:
        _append_letters(orca.ctx(context), injector)

    @dg.op(ins={"after": dg.In(dg.Nothing)}, tags=declare(reads=["lake.log"]))
    def copied(context, orca: OrcaResource):
        return tables.read(orca.ctx(context), "lake.log")

    @dg.job
    def letters():
        copied(write())

    return [log, report], [letters]


def _append_letters(ctx, injector):
    for letter in Path(injector.directory, "external").read_text():
        tables.append(ctx, "lake.log", pa.table({"v": [letter]}))
    injector.trigger_fault("log", "done")


def define_daily(integration, single_run=False):
    """`days` appends a row for each day. The job also appends to `log` in each of its runs."""
    days = _define_copy_asset(
        integration,
        "days",
        "source",
        partitions_def=DAYS,
        metadata={**APPEND, "partition_expr": "day"},
        backfill_policy=dg.BackfillPolicy.single_run() if single_run else None,
    )
    log = _define_copy_asset(integration, "log", "source", metadata=APPEND)
    return [days, log], [dg.define_asset_job("nightly", [days, log])]


def define_fanned_out(_, max_retries=0):
    """An op for each of three mapping keys, all appending to one table."""

    @dg.op(out=dg.DynamicOut())
    def fan_out():
        for key in "xyz":
            yield dg.DynamicOutput(pa.table({"v": [key]}), key)

    @dg.op(
        tags=declare(reads=["lake.source"], writes=["lake.log"]),
        retry_policy=_build_retry_policy(max_retries),
    )
    def append_part(context, injector: FaultInjector, orca: OrcaResource, part):
        ctx, (key,) = orca.ctx(context), part["v"].to_pylist()
        (value,) = tables.read(ctx, "lake.source")["v"].to_pylist()
        rows = pa.table({"v": [f"{key} {value}"]})
        tables.append(ctx, "lake.log", rows)
        injector.trigger_fault(key, "done")
        return rows

    @dg.op
    def gathered(parts):
        return pa.concat_tables(parts)

    @dg.job
    def fan():
        gathered(fan_out().map(append_part).collect())

    return [], [fan]


def define_split(_):
    """Dagster runs `ends` as two steps, since `middle` lies between its assets."""
    deps = {"first": ["source"], "last": ["source", "middle"]}
    specs = [dg.AssetSpec(name, deps=deps[name], metadata=APPEND) for name in deps]

    @dg.multi_asset(specs=specs, can_subset=True)
    def ends(context, injector: FaultInjector, orca: OrcaResource):
        ctx, (key,) = orca.ctx(context), context.selected_asset_keys
        tables.append(ctx, f"lake.{key.to_user_string()}", tables.read(ctx, "lake.source"))
        yield dg.MaterializeResult(asset_key=key)

    return [ends, _define_copy_asset("resource", "middle", "first")], []


def define_checked(integration, is_partitioned=False):
    """A blocking check rejects the rows of `log` that contain "bad". `report` copies `log`."""
    options, partitions = {"metadata": APPEND}, {"partitions_def": DAYS} if is_partitioned else {}
    if is_partitioned:
        options = {"metadata": {**APPEND, "partition_expr": "day"}, **partitions}

    class Rules(dg.ConfigurableResource):
        banned_word: str = "bad"

    @dg.asset_check(asset="log", blocking=True, resource_defs={"rules": Rules()}, **partitions)
    def is_valid(context, log):
        word = context.resources.rules.banned_word
        return dg.AssetCheckResult(passed=word not in "".join(log["v"].to_pylist()))

    @dg.asset(automation_condition=dg.AutomationCondition.eager(), **options)
    def report(log):
        return log

    return [_define_copy_asset(integration, "log", "source", **options), is_valid, report], []


def define_atomic_pair(_):
    """`left` and `right` are one transaction. "materialized" is a point after each one's event."""

    @dg.multi_asset(outs={name: dg.AssetOut(metadata=APPEND) for name in ("left", "right")})
    def pair(context, injector: FaultInjector, source):
        def on_event(entry):
            if event := entry.asset_materialization:
                injector.trigger_fault(event.asset_key.to_user_string(), "materialized")

        context.instance.add_event_listener(context.run.run_id, on_event)
        for name in ("left", "right"):
            yield dg.Output(injector.copy_rows(name, source), name)

    return [pair], []


SCENARIOS = {
    "checked": define_checked,
    "atomic_pair": define_atomic_pair,
    "basic": define_basic,
    "both_integrations": define_both_integrations,
    "two_outputs": define_two_outputs,
    "batches": define_batches,
    "daily": define_daily,
    "fanned_out": define_fanned_out,
    "split": define_split,
}
