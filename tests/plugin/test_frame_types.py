"""An input is loaded as the type that its annotation asks for."""

from collections.abc import Mapping
from typing import Annotated, Optional

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from orca_core import lineage
from orca_core.errors import InvalidOption
from orca_dagster import OrcaIOManager, OrcaResource
from tests.support.dagster import get_rejection_message, materialize_assets
from tests.support.rows import read_column

KEYS = dg.StaticPartitionsDefinition(["x", "y", "z"])
ANY_FRAME = dg.DagsterType(lambda _, frame: not isinstance(frame, pa.Table), name="AnyFrame")


class PandasOrders(pd.DataFrame):
    pass


class PolarsOrders(pl.DataFrame):
    pass


class LazyOrders(pl.LazyFrame):
    pass


@dg.asset
def numbers():
    return pa.table({"v": [1, 2]})


def load_numbers(annotation=None, default_frame_type="arrow", **input_options):
    received = []

    def consume_numbers(numbers) -> None:
        received.append(numbers)

    if annotation:
        consume_numbers.__annotations__["numbers"] = annotation
    consumer = dg.asset(consume_numbers, ins={"numbers": dg.AssetIn(**input_options)})
    io_manager = OrcaIOManager(orca=OrcaResource(), default_frame_type=default_frame_type)
    materialize_assets(numbers, consumer, using={"io_manager": io_manager})
    return received[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("pandas", pd.DataFrame), ("polars", pl.DataFrame), ("polars_lazy", pl.LazyFrame)],
)
def test_default_frame_type_decides_only_an_input_without_an_annotation(name, expected):
    assert type(load_numbers(None, name)) is expected
    assert type(load_numbers(None, name, dagster_type=ANY_FRAME)) is expected
    assert type(load_numbers(pa.Table, name)) is pa.Table


def test_an_unknown_default_frame_type_is_refused_when_it_is_defined():
    with pytest.raises((InvalidOption, ValueError), match="panda"):
        OrcaIOManager(orca=OrcaResource(), default_frame_type="panda")


@pytest.mark.parametrize(
    ("annotation", "options", "expected"),
    [
        (pd.DataFrame, {"dagster_type": ANY_FRAME}, pd.DataFrame),
        (Annotated[pl.DataFrame, "note"], {"dagster_type": ANY_FRAME}, pl.DataFrame),
        (Optional[pd.DataFrame], {}, pd.DataFrame),  # noqa: UP045
        (PandasOrders, {}, PandasOrders),
        (PolarsOrders, {}, PolarsOrders),
        (LazyOrders, {}, LazyOrders),
    ],
)
def test_an_input_has_the_class_of_its_annotation(annotation, options, expected):
    frame = load_numbers(annotation, **options)
    assert type(frame) is expected
    assert list((frame.collect() if expected is LazyOrders else frame)["v"]) == [1, 2]


def build_keyed(rows):
    @dg.asset(partitions_def=KEYS, metadata={"partition_expr": "k"})
    def keyed():
        return pa.table({"k": list(rows), "v": list(rows.values())})

    return keyed


@pytest.mark.parametrize("annotation", [dict[str, pl.DataFrame], Mapping[str, pd.DataFrame], dict])
def test_a_dict_annotation_gets_a_frame_for_each_key(annotation):
    received = {}

    @dg.asset
    def consume(keyed: annotation) -> None:
        received.update({key: pa.table(frame)["v"].to_pylist() for key, frame in keyed.items()})

    keyed = build_keyed({"x": 1, "y": 2})
    materialize_assets(keyed, keys=("x", "z"))
    materialize_assets(keyed, consume, only=["consume"])
    assert received == {"x": [1], "y": [2], "z": []}


def test_the_partitions_of_a_dict_input_become_stale_individually(lake):
    @dg.asset(partitions_def=KEYS, metadata={"partition_expr": "k"})
    def copy(keyed: dict[str, pl.DataFrame]):
        return pl.concat(keyed.values())

    materialize_assets(build_keyed({"x": 1, "y": 2, "z": 3}), copy, keys=("x", "z"))
    assert read_column(lake, "lake.copy") == [1, 2, 3]
    materialize_assets(build_keyed({"y": 4}), key="y")
    assert [entry.partition for entry in lineage.stale(lake)] == ["y"]


def test_a_dict_annotation_on_an_unpartitioned_asset_is_refused():
    @dg.asset
    def consume(numbers: dict[str, pl.DataFrame]) -> None:
        pass

    assert "lake.numbers" in get_rejection_message(numbers, consume)
