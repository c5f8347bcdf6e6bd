"""`orca describe` and `orca checkpoint`."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from orca_core import lineage, tables
from orca_core.errors import InvalidOption, NoSuchDataset
from tests.core.cli.commands import invoke_orca, load_json_output, read_ids, write_rows
from tests.support.steps import SOURCE, TABLE, ExternalEngine


def ingest_row(lake, checkpoint, partition="", **run_options):
    """Returns the checkpoint that the step started from."""
    with (
        lake.run("ingest", **run_options) as run,
        run.step("ingest", partition, writes=[TABLE]) as ctx,
    ):
        previous = tables.get_checkpoint(ctx, TABLE)
        tables.append(ctx, TABLE, pa.table({"id": [run.number]}), checkpoint=checkpoint)
    return previous


def get_row_counts(commit):
    return commit.rows_inserted, commit.rows_updated, commit.rows_deleted


def test_describe_shows_schema_layout_and_size_without_credentials(lake):
    rows = {"id": [1, 2], "at": [datetime(2026, 7, day) for day in (1, 2)], "tags": [["a"], []]}
    write_rows(
        lake,
        TABLE,
        rows,
        partition_spec=["day(at)", "bucket(1, id)"],
        sort_order=["id desc"],
        table_properties={"comment": "[red]\x1b[2J", "s3.secret-access-key": "hunter2"},
    )
    description = load_json_output(f"describe {TABLE}")
    assert [column["type"] for column in description["columns"]] == [
        "long",
        "timestamp",
        "list<string>",
    ]
    assert description["partition_spec"] == ["day(at)", "bucket(1, id)"]
    assert description["sort_order"] == ["id desc"]
    assert [description[f"{noun}_count"] for noun in ("row", "data_file", "partition")] == [2, 2, 2]
    files = list((lake.home / "warehouse").rglob("*.parquet"))
    assert description["size_bytes"] == sum(path.stat().st_size for path in files)
    text = invoke_orca(f"describe {TABLE}").stdout
    assert r"[red]\x1b[2J" in text
    assert "hunter2" not in text + str(description)


def test_describe_accepts_an_empty_table_and_another_engines_commit(lake):
    engine = ExternalEngine(lake).create()
    assert load_json_output(f"describe {TABLE}")["last_commit"] is None
    invoke_orca(f"describe {TABLE}")
    engine.append(1, 2)
    commit = lake.describe(TABLE).last_commit
    assert (commit.run, get_row_counts(commit)) == (None, (2, 0, 0))


def test_last_commit_has_the_rows_inserted_updated_and_deleted(lake):
    def describe_counts():
        description = lake.describe(TABLE)
        return description.row_count, *get_row_counts(description.last_commit)

    write_rows(lake, TABLE, {"id": [1, 2, 3, 4], "v": [0] * 4})
    assert describe_counts() == (4, 4, 0, 0)
    write_rows(lake, TABLE, {"id": [1, 2, 5], "v": [1] * 3}, tables.upsert, join_cols=["id"])
    assert describe_counts() == (5, 1, 2, 0)
    with lake.run("erase") as run, run.step("erase", writes=[TABLE]) as ctx:
        tables.delete(ctx, TABLE, where="id = 3")
    assert describe_counts() == (4, 0, 0, 1)
    assert lake.describe(TABLE).deleted_row_count == 3
    diff = lake.diff(TABLE, from_=1, key="id")
    assert (diff.rows_added, diff.rows_changed, diff.rows_removed) == (1, 2, 1)
    for expected in (1, 1, 0, 4), (1, 0, 0, 0):
        write_rows(lake, TABLE, {"id": [6], "v": [0]}, tables.replace)
        assert describe_counts() == expected


def test_maintenance_clears_the_warning_and_is_not_the_last_commit(lake):
    with lake.run("load") as run, run.step("load", writes=[TABLE]) as ctx:
        outcomes = [tables.append(ctx, TABLE, pa.table({"id": [n]})) for n in range(11)]
    before = lake.describe(TABLE)
    assert (before.small_file_count, len(before.warnings)) == (11, 1)
    lake.maintain(TABLE)
    after = lake.describe(TABLE)
    assert (after.small_file_count, after.warnings, after.row_count) == (0, [], 11)
    assert after.last_commit.snapshot == outcomes[-1].snapshot_id


@pytest.mark.parametrize(
    ("initial", "text", "expected"),
    [
        (5, "7", 7),
        ("abc", "007", "007"),
        ("abc", "7 --type json", 7),
        ({"snapshot": 1}, """'{"snapshot": 2}'""", {"snapshot": 2}),
        (date(2026, 7, 2), "2026-07-01", date(2026, 7, 1)),
        (datetime(2026, 7, 2, tzinfo=UTC), "2026-07-01T00:00Z", datetime(2026, 7, 1, tzinfo=UTC)),
    ],
)
def test_next_run_continues_from_the_checkpoint_that_was_set(lake, initial, text, expected):
    ingest_row(lake, initial)
    invoke_orca(f"checkpoint {TABLE} --set {text}")
    [record] = load_json_output(f"describe {TABLE}")["checkpoints"]
    assert record["value"] == (expected.isoformat() if isinstance(expected, date) else expected)
    assert ingest_row(lake, initial) == expected


def test_checkpoint_change_is_a_commit_of_one_partition_that_undo_reverts(lake):
    ingest_row(lake, 1, "eu")
    ingest_row(lake, 2, "us")
    write_rows(lake, "lake.report", {"id": [1]}, reads=[TABLE])
    result = load_json_output(f"checkpoint {TABLE} --partition eu --clear")
    [commit] = lineage.commits(lake.state, TABLE, 1)
    assert (str(commit.snapshot), commit.pipeline) == (result["snapshot"], "orca.checkpoint")
    assert lake.describe(TABLE).checkpoints == {"us": 2}
    assert (read_ids(lake, TABLE), lineage.stale(lake)) == ([1, 2], [])
    assert load_json_output(f"undo {commit.run} --yes")["tables"][0]["dataset"] == TABLE
    assert lake.describe(TABLE).checkpoints == {"eu": 1, "us": 2}


def test_setting_a_checkpoint_leaves_a_stale_table_stale(lake):
    write_rows(lake, SOURCE, {"id": [1]})
    write_rows(lake, TABLE, {"id": [1]}, reads=[SOURCE])
    write_rows(lake, SOURCE, {"id": [2]})
    lake.set_checkpoint(TABLE, 1)
    assert [stale.dataset for stale in lineage.stale(lake)] == [TABLE]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--set 2026-07-01T00:00Z", 1),
        ("-p eu --set 2026-07-01", 1),
        ("-p eu --set yesterday", 1),
        ("-p eu --set NaN --type json", 1),
        ("-p ue --clear", 1),
        ("-p eu --set 1 --clear", 2),
    ],
)
def test_ambiguous_checkpoint_is_rejected_and_changes_nothing(lake, arguments, code):
    ingest_row(lake, datetime(2026, 7, 2, tzinfo=UTC), "eu")
    invoke_orca(f"checkpoint {TABLE} {arguments}", code)
    assert len(lineage.runs(lake.state)) == 1


def test_first_checkpoint_needs_a_table_and_an_unambiguous_type(lake):
    with pytest.raises(NoSuchDataset):
        lake.set_checkpoint(TABLE, 1)
    write_rows(lake, TABLE, {"id": [1]})
    with pytest.raises(InvalidOption, match="set"):
        lake.set_checkpoint(TABLE, {1})
    assert "json or string" in invoke_orca(f"checkpoint {TABLE} --set 42", code=1).stderr
    invoke_orca(f"checkpoint {TABLE} --set page-2")
    assert load_json_output(f"checkpoint {TABLE}") == [
        {"partition": "", "type": "string", "value": "page-2"}
    ]


def test_full_refresh_ignores_the_checkpoint_and_replaces_the_rows(lake):
    ingest_row(lake, 1)
    assert ingest_row(lake, 2, full_refresh=True) is None
    assert (read_ids(lake, TABLE), lake.describe(TABLE).checkpoints) == ([2], {"": 2})
