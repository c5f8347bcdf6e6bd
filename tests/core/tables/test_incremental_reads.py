"""Incremental reads process each change of their source exactly once."""

import pickle
import random
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from click.testing import CliRunner
from pyiceberg.types import LongType

from orca_core import lineage, tables
from orca_core.cli import main
from orca_core.errors import CannotReadChanges, InvalidOption, SchemaMismatch
from orca_core.iceberg.arrow import buckets
from tests.core.tables.snapshots import commit_files
from tests.core.tables.steps import T, append
from tests.core.tables.test_equality_deletes import create_rows, write_deletes
from tests.support.rows import read_column
from tests.support.steps import (
    OTHER,
    SOURCE,
    TABLE,
    ExternalEngine,
    InjectedError,
    make_keyed_rows,
    make_rows,
)

MODES = ("copy-on-write", "merge-on-read")


def write_source(lake, write, *arguments, **options):
    with lake.run("load") as run, run.step("load", writes=[SOURCE]) as ctx:
        return write(ctx, SOURCE, *arguments, **options)


def append_source(lake, *values, **options):
    return write_source(lake, tables.append, make_rows(*values), **options).snapshot_id


def consume_source(lake, incremental=True, *, key="", full_refresh=False, **options):
    """Appends what it reads to the output. Returns those values, with deletes negated."""
    with (
        lake.run("consume", full_refresh=full_refresh) as run,
        run.step("consume", key, reads=[SOURCE], writes=[TABLE]) as ctx,
    ):
        rows = tables.read(ctx, SOURCE, incremental=incremental, **options).to_pylist()
        values = [-row["v"] if row.get("_change_type") == "DELETE" else row["v"] for row in rows]
        tables.append(ctx, TABLE, make_rows(*values))
    return sorted(values)


def get_stale_causes(lake):
    return [stale.cause for stale in lineage.stale(lake) if stale.dataset == TABLE]


def test_each_added_row_is_read_once_whichever_engine_added_it(any_lake):
    append_source(any_lake, 1, 1)
    assert consume_source(any_lake) == [1, 1]
    append_source(any_lake, 1)
    ExternalEngine(any_lake, SOURCE).append(2)

    assert get_stale_causes(any_lake) == ["foreign"]
    assert consume_source(any_lake) == [1, 2]
    assert consume_source(any_lake) == []
    assert get_stale_causes(any_lake) == []


def test_consumed_and_compacted_files_are_not_opened(lake):
    for value in range(1, 7):
        append_source(lake, value)
    consume_source(lake)
    append_source(lake, 7)
    table = lake.catalog.load_table(SOURCE)
    (new_path,) = {task.file.file_path for task in table.scan(row_filter="v = 7").plan_files()}
    lake.maintain(SOURCE)
    assert table.refresh().current_snapshot().summary.operation.value == "replace"
    for path in Path(table.location().removeprefix("file://")).rglob("*.parquet"):
        if not new_path.endswith(path.name):
            path.unlink()
    append_source(lake, 8)

    assert consume_source(lake) == [7, 8]


@pytest.mark.parametrize("mode", MODES)
def test_removed_rows_require_changes_or_a_full_refresh(lake, mode):
    properties = {"write.merge.mode": mode, "write.delete.mode": mode}
    write_source(lake, tables.append, make_keyed_rows(a=1, b=2, c=3), table_properties=properties)
    consume_source(lake)
    write_source(lake, tables.upsert, make_keyed_rows(b=4, d=5), "k")

    with pytest.raises(CannotReadChanges, match=r"read_changes.*full_refresh"):
        consume_source(lake)
    assert read_column(lake, TABLE) == [1, 2, 3]
    assert consume_source(lake, "changes") == [-2, 4, 5]
    write_source(lake, tables.delete, where="k = 'a'")
    assert get_stale_causes(lake) == ["changed"]
    assert consume_source(lake, full_refresh=True) == read_column(lake, TABLE) == [3, 4, 5]
    assert consume_source(lake) == []


def test_changes_outside_the_selected_rows_and_columns_are_ignored(lake):
    write_source(lake, tables.append, make_keyed_rows(a=1, b=2, c=30))
    options = {"columns": ["v"], "where": "v < 10"}
    assert consume_source(lake, **options) == [1, 2]
    write_source(lake, tables.replace, make_keyed_rows(renamed=1, b=2, d=3, e=40))

    assert consume_source(lake, **options) == [3]


def test_each_partition_has_its_own_offset(lake):
    write_source(lake, tables.append, make_keyed_rows(a=1, b=2))
    assert consume_source(lake, key="a", partition_by="k") == [1]
    write_source(lake, tables.append, make_keyed_rows(a=3, b=4))

    assert [consume_source(lake, key=key, partition_by="k") for key in "ab"] == [[3], [2, 4]]


def test_a_superseding_append_adds_only_its_new_rows(lake):
    with lake.run("load") as run:
        with pytest.raises(InjectedError), run.step("load", writes=[SOURCE]) as ctx:  # noqa: PT012
            tables.append(ctx, SOURCE, make_rows(1, 2))
            raise InjectedError
        assert consume_source(lake) == [1, 2]
        with run.step("load", writes=[SOURCE]) as ctx:
            tables.append(ctx, SOURCE, make_rows(2, 1, 2, 3))

    assert consume_source(lake) == [2, 3]


def test_a_pin_behind_the_offset_reads_nothing_and_leaves_the_offset(lake):
    old_id = append_source(lake, 1)
    append_source(lake, 2)
    consume_source(lake)

    assert consume_source(lake, "changes", snapshot_id=old_id) == []
    assert get_stale_causes(lake) == []
    append_source(lake, 3)
    assert consume_source(lake) == [3]


@pytest.mark.parametrize("revert", ["undo", "rollback"])
@pytest.mark.parametrize("incremental", [True, "changes"])
def test_reverted_rows_are_deletes(lake, revert, incremental):
    first_id = append_source(lake, 1)
    append_source(lake, 2)
    consume_source(lake, incremental)
    if revert == "undo":
        lake.undo(2)
    else:
        ExternalEngine(lake, SOURCE).roll_back(first_id)

    assert get_stale_causes(lake) == ["undone" if revert == "undo" else "rolled back"]
    if incremental is True:
        with pytest.raises(CannotReadChanges):
            consume_source(lake)
        assert consume_source(lake, full_refresh=True) == [1]
    else:
        assert consume_source(lake, "changes") == [-2]
    assert get_stale_causes(lake) == []


@pytest.mark.parametrize("cause", ["expired", "dropped"])
def test_a_missing_offset_requires_a_full_refresh(lake, cause):
    offset_id = append_source(lake, 1)
    consume_source(lake)
    if cause == "dropped":
        lake.catalog.drop_table(SOURCE)
    append_source(lake, 2)
    if cause == "expired":
        ExternalEngine(lake, SOURCE).expire()

    with pytest.raises(CannotReadChanges, match=f"{offset_id}.*{cause}.*full_refresh"):
        consume_source(lake, "changes")
    assert read_column(lake, TABLE) == [1]
    assert consume_source(lake, full_refresh=True) == read_column(lake, SOURCE)
    assert consume_source(lake) == []


def test_a_schema_change_is_no_change_unless_it_replaces_a_column_of_deleted_rows(lake):
    append_source(lake, 1, 2)
    consume_source(lake)
    with lake.catalog.load_table(SOURCE).update_schema() as update:
        update.rename_column("k", "key").add_column("extra", LongType())
    rows = make_rows(1, 2, 3).rename_columns({"k": "key"})
    write_source(lake, tables.replace, rows, schema_update_mode="update")
    assert consume_source(lake) == [3]

    lake.catalog.load_table(SOURCE).update_schema().delete_column("extra").commit()
    lake.catalog.load_table(SOURCE).update_schema().add_column("extra", LongType()).commit()
    write_source(lake, tables.delete, where="v = 1")
    with pytest.raises(CannotReadChanges, match="extra"):
        consume_source(lake, "changes")


def test_every_form_of_a_scan_has_the_same_changes(lake):
    write_source(lake, tables.append, make_keyed_rows(a=1, b=2, c=3))
    consume_source(lake)
    write_source(lake, tables.upsert, make_keyed_rows(b=4), "k")
    expected = [
        {"k": "b", "v": 2, "_change_type": "DELETE"},
        {"k": "b", "v": 4, "_change_type": "INSERT"},
    ]
    with lake.run("consume") as run, run.step("consume", reads=[SOURCE], writes=[TABLE]) as ctx:
        scan = tables.scan(ctx, SOURCE, incremental="changes")
        assert tables.read_changes(ctx, SOURCE).to_pylist() == expected

    assert scan.to_batches().read_all().to_pylist() == expected
    assert scan.to_pandas().to_dict("records") == expected
    assert scan.to_polars().to_dicts() == scan.to_lazy_polars().collect().to_dicts() == expected
    splits = [pickle.loads(pickle.dumps(split)).to_arrow() for split in scan.split(3)]
    assert pa.concat_tables(splits).sort_by("v").to_pylist() == expected
    with pytest.raises(InvalidOption):
        scan.to_iceberg()


def test_invalid_options_are_rejected(lake):
    write_source(lake, tables.append, pa.table({"v": [1], "_change_type": ["INSERT"]}))

    with pytest.raises(InvalidOption, match="'yes'"):
        consume_source(lake, "yes")
    with pytest.raises(SchemaMismatch, match="_change_type"):
        consume_source(lake, "changes")


def test_lineage_has_the_consumed_range(lake):
    first_id = append_source(lake, 1)
    consume_source(lake)
    second_id, third_id = append_source(lake, 2), append_source(lake, 3)
    consume_source(lake)
    first, last = reversed(lineage.commits(lake.state, TABLE))
    start = lineage.SnapshotRef(TABLE, last.snapshot)

    edges = lineage.graph(lake.state, start, partition="").edges
    assert {(source.snapshot, target.snapshot) for source, target in edges} == {
        (first_id, first.snapshot),
        (second_id, last.snapshot),
        (third_id, last.snapshot),
    }
    downstream = lineage.forward(lake.state, lineage.SnapshotRef(SOURCE, first_id), partition="")
    assert [made.at.snapshot for made in downstream] == [first.snapshot]
    assert lineage.inputs(lake, last.run, "consume")[SOURCE].to_arrow() == make_rows(2, 3)
    output = CliRunner().invoke(main, ["lineage", TABLE]).output
    assert f"after {first_id} up to {third_id}" in " ".join(output.split())


@pytest.mark.filterwarnings("ignore::UserWarning:pyiceberg")
@pytest.mark.parametrize("seed", range(4))
def test_the_changes_add_up_to_the_source(lake, monkeypatch, seed):
    monkeypatch.setattr(buckets, "MAX_BUCKET_SIZE", 5)
    rng, engine, snapshot_ids = random.Random(seed), ExternalEngine(lake, SOURCE), []
    engine.create(**{"write.delete.mode": MODES[seed % 2]})

    def draw_values():
        return rng.choices(range(1, 7), k=rng.randint(1, 8))

    operations = [
        lambda: append_source(lake, *draw_values()),
        lambda: engine.append(*draw_values(), key="a"),
        lambda: write_source(lake, tables.delete, where=f"v = {rng.randint(1, 6)}"),
        lambda: write_source(lake, tables.replace, make_rows(*draw_values())),
        lambda: lake.maintain(SOURCE),
    ]
    append_source(lake, *draw_values())
    consumed = Counter()
    for _ in range(6):
        for operation in rng.choices(operations, [3, 2, 4, 1, 1], k=rng.randint(1, 3)):
            operation()
            snapshot_ids.append(engine.table.metadata.current_snapshot_id)
        if rng.random() < 0.25:
            engine.table.manage_snapshots().set_current_snapshot(rng.choice(snapshot_ids)).commit()
        current = Counter(read_column(lake, SOURCE))
        deletes = [-value for value in (consumed - current).elements()]
        assert consume_source(lake, "changes") == sorted(
            [*deletes, *(current - consumed).elements()]
        )
        assert get_stale_causes(lake) == []
        consumed = current


def test_an_equality_delete_removes_only_earlier_rows(lake):
    def read_changes():
        with lake.run("consume") as run, run.step("consume", reads=[T], writes=[OTHER]) as ctx:
            changes = tables.read_changes(ctx, T, columns=["id", "name"])
            tables.append(ctx, OTHER, changes.select(["id"]))
        return [tuple(row.values()) for row in changes.to_pylist()]

    append(lake, create_rows((1, "a", "old"), (2, "a", "same"), (3, "a", "retained")))
    read_changes()
    commit_files(lake, [write_deletes(lake, {"id": [1, 2]})])
    append(lake, create_rows((1, "a", "new"), (2, "a", "same")))

    assert read_changes() == [(1, "old", "DELETE"), (1, "new", "INSERT")]


def test_only_the_selected_nested_fields_are_compared(lake):
    def read_changes(*addresses):
        write_source(lake, tables.replace, pa.table({"address": list(addresses)}))
        with lake.run("consume") as run, run.step("copy", reads=[SOURCE], writes=[TABLE]) as ctx:
            changes = tables.read_changes(ctx, SOURCE, columns=["address.city"])
            tables.append(ctx, TABLE, changes.select(["address"]))
        return changes.to_pylist()

    read_changes({"city": "Oslo", "number": 1})

    assert read_changes({"city": "Oslo", "number": 2}, {"city": "Rome", "number": 3}) == [
        {"address": {"city": "Rome"}, "_change_type": "INSERT"}
    ]
