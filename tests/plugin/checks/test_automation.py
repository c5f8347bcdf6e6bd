"""Rejected rows start nothing downstream, and hold nothing back."""

import dagster as dg
import pytest

from orca_dagster import stale_sensor
from tests.plugin.checks.definitions import define_check, define_inline, define_orders
from tests.plugin.test_sensors import evaluate_sensor, list_requests
from tests.support.dagster import create_resources, materialize_assets


@dg.asset(automation_condition=dg.AutomationCondition.eager())
def report(orders):
    return orders


@pytest.fixture(params=["separate", "result_last", "result_first"])
def pipeline(request, instance):
    """Returns the assets, and a function that materializes `orders` with a value."""
    values = [1]
    if request.param == "separate":
        assets = [define_orders(values), define_check(), report]
    else:
        assets = [define_inline(values, request.param), report]
    materialize_assets(*assets, instance=instance)

    def load_value(value):
        values[:] = [value]
        result = materialize_assets(
            *assets, only=["orders"], instance=instance, raise_on_error=False
        )
        assert result.success == (value > 0)

    return assets, load_value


def test_eager_requests_nothing_until_a_load_passes(instance, pipeline):
    assets, load_value = pipeline
    definitions, cursor, counts = dg.Definitions(assets, resources=create_resources()), None, []
    for value in (None, -1, 2):
        if value:
            load_value(value)
        result = dg.evaluate_automation_conditions(definitions, instance, cursor=cursor)
        cursor = result.cursor
        counts.append(result.total_requested)
    assert counts == [0, 0, 1]


def test_an_asset_sensor_fires_only_for_a_load_that_passes(instance, pipeline):
    assets, load_value = pipeline

    @dg.asset_sensor(dg.AssetKey("orders"), job=dg.define_asset_job("reporting", [report]))
    def on_orders():
        return dg.RunRequest()

    cursor, counts = evaluate_sensor(on_orders, assets, instance).cursor, []
    for value in (-1, 2):
        load_value(value)
        counts.append(len(evaluate_sensor(on_orders, assets, instance, cursor).run_requests))
    assert counts == [0, 1]


def test_the_stale_sensor_does_not_wait_for_a_check_whose_rows_were_rejected(instance, pipeline):
    assets, load_value = pipeline
    load_value(2)
    load_value(-1)
    assert list_requests(evaluate_sensor(stale_sensor(), assets, instance)) == [("report", None)]
