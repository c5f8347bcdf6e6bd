import hashlib
from itertools import count
from weakref import WeakKeyDictionary

import dagster as dg
import pyarrow as pa
import pytest

from orca_core import lineage
from orca_dagster.sensors import source_sensor, stale_sensor
from orca_dagster.stale_requests import compute_run_key
from tests.core.lineage.steps import foreign, frame, record_listed_datasets
from tests.support.dagster import create_resources, get_materialization_metadata, materialize_assets
from tests.support.rows import read_column

daily = dg.DailyPartitionsDefinition("2024-01-01", "2024-03-01")
monthly = dg.MonthlyPartitionsDefinition("2024-01-01", "2024-03-01")
BY_DAY = {"partition_expr": "day"}
_values = count()


@dg.asset(partitions_def=daily, metadata=BY_DAY)
def flights(context):
    return frame(context.partition_keys, next(_values))


@dg.asset(partitions_def=daily, metadata=BY_DAY)
def delays(flights):
    return flights


@dg.asset(partitions_def=monthly, metadata=BY_DAY)
def report(context, delays):
    return frame(context.partition_keys, len(delays))


PIPELINE = [flights, delays, report]
events = dg.AssetSpec("events")


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as opened:
        yield opened


@pytest.fixture
def stored_instance():
    """Dagster checks a request's dynamic key only in an instance that it can open again."""
    with dg.instance_for_test() as opened:
        yield opened


_cursors = WeakKeyDictionary()


def evaluate_sensor(sensor, assets, instance, cursor=None):
    """By default, passes the cursor of the sensor's previous tick, as the daemon does."""
    cursors = _cursors.setdefault(instance, {})
    cursor = cursor or cursors.get(sensor.name)
    defs = dg.Definitions(assets, sensors=[sensor], resources=create_resources())
    ref = None if instance.is_ephemeral else instance.get_ref()
    with dg.build_sensor_context(
        instance, cursor, instance_ref=ref, definitions=defs, resources=create_resources()
    ) as context:
        result = defs.resolve_sensor_def(sensor.name).evaluate_tick(context)
    cursors[sensor.name] = result.cursor
    return result


def list_requests(result):
    return [
        (*(key.to_user_string() for key in request.asset_selection), request.partition_key)
        for request in result.run_requests
    ]


def run_until_fresh(sensor, assets, instance):
    """Does what the sensor asks until it asks for nothing. Gives each tick's requests."""
    ticks = []
    while (result := evaluate_sensor(sensor, assets, instance)).run_requests:
        assert len(ticks) < 5
        ticks.append(list_requests(result))
        for request in result.run_requests:
            materialize_assets(
                *assets, only=request.asset_selection, key=request.partition_key, instance=instance
            )
    return ticks


@pytest.fixture
def changed_day(instance):
    """Backfills in one run each, after which one day of flights was made again."""
    materialize_assets(flights, delays, keys=("2024-01-30", "2024-02-01"), instance=instance)
    materialize_assets(
        *PIPELINE, only=[report], keys=("2024-01-01", "2024-02-01"), instance=instance
    )
    assert evaluate_sensor(stale_sensor(), PIPELINE, instance).skip_message == "Nothing is stale."
    materialize_assets(flights, key="2024-01-31", instance=instance)


def test_exactly_the_stale_partitions_are_requested_in_order(changed_day, lake, instance):
    assert run_until_fresh(stale_sensor(), PIPELINE, instance) == [
        [("delays", "2024-01-31")],
        [("report", "2024-01-01")],
    ]
    assert lineage.stale(lake) == []


def test_a_request_keeps_its_run_key_until_the_input_changes_again(changed_day, instance):
    def run_key():
        (request,) = evaluate_sensor(stale_sensor(), PIPELINE, instance).run_requests
        return request.run_key

    first = run_key()
    assert run_key() == first
    materialize_assets(flights, key="2024-01-31", instance=instance)
    assert run_key() != first


def test_an_idle_tick_repeats_its_requests_without_listing_commits(
    changed_day, instance, monkeypatch
):
    expected = evaluate_sensor(stale_sensor(), PIPELINE, instance).run_requests
    listed_datasets = record_listed_datasets(monkeypatch)

    result = evaluate_sensor(stale_sensor(), PIPELINE, instance)

    assert list_requests(result) == [("delays", "2024-01-31")]
    assert result.run_requests == expected
    assert listed_datasets == []


def test_only_the_selected_assets_are_looked_after(changed_day, instance):
    assert run_until_fresh(stale_sensor([report]), PIPELINE, instance) == []
    assert run_until_fresh(stale_sensor(["delays"]), PIPELINE, instance) == [
        [("delays", "2024-01-31")]
    ]


def test_what_a_running_job_is_about_to_make_is_not_requested(instance):
    during = []

    @dg.asset
    def first():
        return frame("a")

    @dg.asset
    def second(first):
        during.extend(
            list_requests(evaluate_sensor(stale_sensor(), [first_asset, second], instance))
        )
        return first

    first_asset = first
    for _ in range(2):
        materialize_assets(first, second, instance=instance)
    assert during == []


def test_a_run_that_has_not_started_is_the_reason_to_wait(changed_day, instance):
    definitions = dg.Definitions(
        PIPELINE, jobs=[dg.define_asset_job("refresh", [delays])], resources=create_resources()
    )
    run = instance.create_run_for_job(definitions.resolve_job_def("refresh"))
    result = evaluate_sensor(stale_sensor(), PIPELINE, instance)
    assert result.run_requests == []
    assert run.run_id in result.skip_message


def test_a_partition_that_was_deleted_is_not_requested(stored_instance):
    instance = stored_instance
    shops = dg.DynamicPartitionsDefinition(name="shops")
    instance.add_dynamic_partitions("shops", ["O'Hare, 1", "gone"])

    @dg.asset(partitions_def=shops, metadata=BY_DAY)
    def sales(context, events):
        return frame([context.partition_key])

    with create_resources()["orca"].lake as lake:
        foreign(lake, "lake.events", "a")
        for key in ("O'Hare, 1", "gone"):
            materialize_assets(events, sales, key=key, instance=instance)
        foreign(lake, "lake.events", "b")
    instance.delete_dynamic_partition("shops", "gone")

    assert run_until_fresh(stale_sensor(), [events, sales], instance) == [[("sales", "O'Hare, 1")]]


def test_graphs_and_multi_assets_are_made_whole_and_appends_only_if_named(lake, instance):
    @dg.op
    def head(rows):
        return rows[:1]

    @dg.op
    def copy(rows):
        return rows

    @dg.graph_asset
    def sample(events):
        return copy(head(events))

    @dg.multi_asset(outs={"left": dg.AssetOut(), "right": dg.AssetOut()})
    def halves(events):
        return events, events

    @dg.asset(metadata={"write_mode": "append"})
    def log(events):
        return pa.table({"rows": [len(events)]})

    assets = [events, sample, halves, log]
    foreign(lake, "lake.events", "a")
    materialize_assets(*assets, instance=instance)
    foreign(lake, "lake.events", "b")

    (requests,) = run_until_fresh(stale_sensor(), assets, instance)
    assert sorted(requests) == [("left", "right", None), ("sample", None)]
    assert run_until_fresh(stale_sensor([log]), assets, instance) == [[("log", None)]]


def test_each_commit_of_another_engine_is_observed_once(lake, instance):
    @dg.asset
    def copy(events):
        return events

    def list_observations(sensor=None):
        assets = [events, dg.AssetSpec("no_table"), copy]
        result = evaluate_sensor(sensor or source_sensor(), assets, instance)
        assert all(e.asset_key.path[0] in result.skip_message for e in result.asset_events)
        assert "empty result" not in result.skip_message
        return [
            (event.asset_key.to_user_string(), int(event.data_version))
            for event in result.asset_events
        ]

    assert list_observations() == []
    foreign(lake, "lake.events", "old")
    first = foreign(lake, "lake.events", "a")
    materialize_assets(events, copy, instance=instance)
    assert list_observations() == [("events", first.snapshot)]
    assert list_observations() == []

    later = [foreign(lake, "lake.events", day) for day in "bc"]
    lake.maintain("lake.events")
    external_commit = foreign(lake, "lake.copy", "x")
    assert list_observations() == [("events", commit.snapshot) for commit in later]
    assert list_observations(source_sensor([events, copy])) == [("copy", external_commit.snapshot)]


def test_the_run_key_is_that_of_the_first_release():
    source = lineage.SnapshotRef("lake.a", 7)
    cause = lineage.Stale("lake.b", "it's", 5, "b", "changed", source, 0)
    encoded = (
        b"([AssetKey(['x', 'b'])], [Stale(dataset='lake.b', partition=\"it's\", snapshot=5, "
        b"step='b', cause='changed', source=SnapshotRef(dataset='lake.a', snapshot=7), wave=0)])"
    )
    expected = hashlib.sha256(encoded).hexdigest()[:32]
    assert compute_run_key([dg.AssetKey(["x", "b"])], [cause]) == expected


@pytest.mark.parametrize("form", ["partitioned", "inline", "raising"])
def test_a_failed_blocking_check_delays_only_the_partitions_downstream_of_it(instance, form):
    days, invalid_days, values = dg.StaticPartitionsDefinition(["mon", "tue"]), set(), count()
    options = {"partitions_def": days, "metadata": BY_DAY | {"pre_commit_checks": False}}
    specs = [dg.AssetCheckSpec("is_valid", asset="raw", blocking=True)] if form == "inline" else []

    def evaluate_check(context):
        if form == "raising" and context.partition_key in invalid_days:
            raise ValueError
        return dg.AssetCheckResult(passed=context.partition_key not in invalid_days)

    @dg.asset(check_specs=specs, **options)
    def raw(context):
        yield dg.Output(pa.table({"day": [context.partition_key], "v": [next(values)]}))
        if specs:
            yield evaluate_check(context)

    @dg.asset(**options)
    def cleaned(raw):
        return raw

    @dg.asset(**options)
    def totals(cleaned):
        return cleaned

    assets = [raw, cleaned, totals]
    if not specs:
        decorator = dg.asset_check(asset=raw, name="is_valid", blocking=True, partitions_def=days)
        assets.append(decorator(evaluate_check))

    def materialize_day(day, only):
        materialize_assets(*assets, only=only, key=day, instance=instance, raise_on_error=False)

    for day in ("mon", "tue"):
        materialize_day(day, None)
    invalid_days.add("mon")
    for day in ("mon", "tue"):
        materialize_day(day, [raw])
    sensor = stale_sensor()
    assert run_until_fresh(sensor, assets, instance) == [[("cleaned", "tue")], [("totals", "tue")]]
    assert "raw:is_valid" in evaluate_sensor(sensor, assets, instance).skip_message
    materialize_day("mon", [cleaned])
    assert "totals[mon]" in evaluate_sensor(sensor, assets, instance).skip_message
    invalid_days.clear()
    materialize_day("mon", [raw])
    assert list_requests(evaluate_sensor(sensor, assets, instance)) == [("cleaned", "mon")]


@pytest.mark.parametrize(("severity", "expected"), [("ERROR", []), ("WARN", [("copy", None)])])
def test_only_a_check_that_fails_with_an_error_blocks(instance, severity, expected):
    values = count()

    @dg.asset(metadata={"pre_commit_checks": False})
    def raw():
        return pa.table({"v": [next(values)]})

    @dg.asset_check(asset=raw, blocking=True)
    def is_zero(raw):
        passed = raw["v"].to_pylist() == [0]
        return dg.AssetCheckResult(passed=passed, severity=dg.AssetCheckSeverity(severity))

    @dg.asset
    def copy(raw):
        return raw

    assets = [raw, is_zero, copy]
    materialize_assets(*assets, instance=instance)
    materialize_assets(*assets, only=[raw], instance=instance, raise_on_error=False)
    assert list_requests(evaluate_sensor(stale_sensor(), assets, instance)) == expected


def test_a_table_that_needs_a_full_refresh_is_reported_and_not_requested(lake, instance):
    values = count()

    @dg.asset(metadata={"write_mode": "append"})
    def raw():
        return pa.table({"v": [next(values)]})

    @dg.asset(metadata={"write_mode": "upsert", "upsert_options": {"join_cols": ["v"]}})
    def copy(raw):
        return raw

    materialize_assets(raw, copy, instance=instance)
    result = materialize_assets(raw, instance=instance)
    materialize_assets(raw, copy, only=[copy], instance=instance)
    lake.undo(get_materialization_metadata(result, "raw")["orca/run"])
    assert len(run_until_fresh(stale_sensor(), [raw, copy], instance)) <= 1
    message = evaluate_sensor(stale_sensor(), [raw, copy], instance).skip_message
    assert "lake.copy" in message
    assert "full refresh" in message


def launch_request(request, assets, instance):
    """Runs a request of `stale_sensor` with the tags that the daemon adds."""
    tags = {**request.tags, "dagster/run_key": request.run_key, "dagster/sensor_name": "orca_stale"}
    return materialize_assets(
        *assets,
        only=request.asset_selection,
        key=request.partition_key,
        tags=tags,
        instance=instance,
        raise_on_error=False,
    )


def test_a_failed_run_is_the_reason_on_later_ticks_until_the_input_changes(lake, instance):
    errors = []

    @dg.asset
    def source():
        return frame("a", next(_values))

    @dg.asset
    def copy(source):
        if errors:
            raise errors[0]
        return source

    assets = [source, copy]
    materialize_assets(*assets, instance=instance)
    materialize_assets(source, instance=instance)
    errors.append(ValueError("invalid row"))

    (request,) = evaluate_sensor(stale_sensor(), assets, instance).run_requests
    assert request.tags["orca/stale_cause"] == lineage.stale(lake)[0].reason
    run_id = launch_request(request, assets, instance).run_id

    result = evaluate_sensor(stale_sensor(), assets, instance)
    assert result.run_requests == []
    assert run_id in result.skip_message
    assert "ValueError: invalid row" in result.skip_message
    materialize_assets(source, instance=instance)
    assert list_requests(evaluate_sensor(stale_sensor(), assets, instance)) == [("copy", None)]


@pytest.mark.filterwarnings("ignore:.*varying BackfillPolicies")
@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (dg.BackfillPolicy.single_run(), [("01", "05"), ("07", "07")]),
        (dg.BackfillPolicy.multi_run(3), [("01", "03"), ("04", "05"), ("07", "07")]),
    ],
)
def test_stale_partitions_are_requested_in_the_ranges_of_the_backfill_policy(
    lake, instance, policy, expected
):
    @dg.asset(partitions_def=daily, metadata=BY_DAY, backfill_policy=policy)
    def copy(flights):
        return flights

    def get_days(request):
        ends = (f"dagster/asset_partition_range_{end}" for end in ("start", "end"))
        return tuple(request.tags.get(end, request.partition_key)[-2:] for end in ends)

    assets = [flights, copy]
    materialize_assets(*assets, keys=("2024-01-01", "2024-01-08"), instance=instance)
    materialize_assets(flights, keys=("2024-01-01", "2024-01-05"), instance=instance)
    materialize_assets(flights, key="2024-01-07", instance=instance)

    requests = evaluate_sensor(stale_sensor(), assets, instance).run_requests
    assert list(map(get_days, requests)) == expected
    assert all(launch_request(request, assets, instance).success for request in requests)
    assert lineage.stale(lake) == []


def test_an_appending_asset_is_refreshed_if_its_inputs_are_incremental(lake, instance):
    @dg.asset(metadata={"write_mode": "append"})
    def orders():
        return frame("a", next(_values))

    @dg.asset(
        ins={"orders": dg.AssetIn(metadata={"incremental": True})},
        metadata={"write_mode": "append"},
    )
    def archive(orders):
        return orders

    materialize_assets(orders, archive, instance=instance)
    materialize_assets(orders, instance=instance)

    assert run_until_fresh(stale_sensor(), [orders, archive], instance) == [[("archive", None)]]
    assert read_column(lake, "lake.archive") == read_column(lake, "lake.orders")


def test_the_ui_shows_the_stale_sensors_target_as_a_selection_string():
    @dg.multi_asset(specs=[dg.AssetSpec("orders"), dg.AssetSpec("items")])
    def load(): ...

    graph = dg.Definitions([load, flights]).resolve_asset_graph()
    assert str(stale_sensor().asset_selection) == "*"
    target = str(stale_sensor(["orders"]).asset_selection.to_serializable_asset_selection(graph))
    assert dg.AssetSelection.from_string(target).resolve(graph) == load.keys
