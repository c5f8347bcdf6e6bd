"""`orca show` and `Lake.read`."""

import time
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from orca_core import lineage, tables
from orca_core.errors import (
    CheckFailed,
    InvalidOption,
    NoSuchDataset,
    PinGone,
    SchemaMismatch,
    StorageError,
)
from orca_core.iceberg.file_io import get_local_path
from orca_core.orchestrator import OrchestratorHooks
from orca_core.run import open_run
from tests.core.cli.commands import invoke_orca, load_json_output, read_ids, write_rows
from tests.support.steps import TABLE, ExternalEngine, append_values, run_single_write


@pytest.fixture
def snapshot_ids(lake):
    """Runs 1 to 3 each append their number."""
    snapshot_ids = []
    for number in (1, 2, 3):
        rows = {"id": [number], "name": [f"n{number}"]}
        snapshot_ids.append(write_rows(lake, TABLE, rows).snapshot_id)
        time.sleep(0.002)
    return snapshot_ids


def get_commit_time(lake, snapshot_id):
    snapshot = lake.catalog.load_table(TABLE).snapshot_by_id(snapshot_id)
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=snapshot.timestamp_ms)


@pytest.fixture
def tokyo_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_show_filters_projects_and_limits_rows_and_records_nothing(lake, snapshot_ids):
    assert load_json_output(f"show {TABLE} --where 'id > 1' --columns name,id --limit 1") == [
        {"name": "n2", "id": 2}
    ]
    lines = invoke_orca(f"show {TABLE} -c name -c id").stdout.splitlines()
    assert [line.split() for line in (lines[0], *lines[2:])] == [
        ["name", "id"],
        ["n1", "1"],
        ["n2", "2"],
        ["n3", "3"],
    ]
    assert lake.read(TABLE, limit=0).column_names == ["id", "name"]
    assert len(lineage.runs(lake.state)) == 3


def test_limit_opens_no_file_after_it_is_reached(lake, snapshot_ids):
    for task in lake.catalog.load_table(TABLE).scan("id = 3").plan_files():
        Path(get_local_path(task.file.file_path)).unlink()
    assert read_ids(lake, TABLE, limit=2) == [1, 2]
    assert load_json_output(f"show {TABLE} -n 2 -c id") == [{"id": 1}, {"id": 2}]
    with pytest.raises(StorageError):
        lake.read(TABLE, limit=3)


def test_as_of_accepts_a_snapshot_a_run_or_a_time(lake, snapshot_ids):
    second, committed = snapshot_ids[1], get_commit_time(lake, snapshot_ids[1])
    for as_of in (second, str(second), f"snapshot:{second}", 2, "run:2", committed):
        assert read_ids(lake, TABLE, as_of=as_of) == [1, 2], as_of
    assert read_ids(lake, TABLE, as_of=committed - timedelta(microseconds=1)) == [1]
    assert len(load_json_output(f"show {TABLE} --as-of {committed.isoformat()}")) == 2


def test_as_of_a_run_that_did_not_write_the_table_is_its_pin_or_its_end(lake):
    write_rows(lake, TABLE, {"id": [1]})
    with lake.run("reader") as run, run.step("read", reads=[TABLE]) as ctx:
        tables.read(ctx, TABLE)
        write_rows(lake, TABLE, {"id": [2]})
    time.sleep(0.002)
    run_single_write(lake, "unrelated", append_values, 1, to="lake.other")
    time.sleep(0.002)
    write_rows(lake, TABLE, {"id": [3]})
    assert read_ids(lake, TABLE, as_of="run:2") == [1]
    assert read_ids(lake, TABLE, as_of="run:4") == [1, 2]


def test_as_of_uses_the_schema_of_that_snapshot(lake, snapshot_ids):
    write_rows(lake, TABLE, {"id": [4], "size": [1]}, schema_update_mode="update")
    assert lake.read(TABLE, as_of=3).column_names == ["id", "name"]


def test_naive_time_is_rejected_only_if_the_zone_matters(lake, snapshot_ids, tokyo_time):
    naive = get_commit_time(lake, snapshot_ids[1]).replace(tzinfo=None)
    with pytest.raises(InvalidOption, match=r"\+00:00.*\+09:00"):
        lake.read(TABLE, as_of=naive)
    assert read_ids(lake, TABLE, as_of=naive + timedelta(days=1)) == [1, 2, 3]


def test_date_is_rejected_if_the_table_changed_on_it(lake, snapshot_ids):
    day = get_commit_time(lake, snapshot_ids[1]).date()
    with pytest.raises(InvalidOption, match=f"{day}T00:00:00.*{day}T23:59:59"):
        lake.read(TABLE, as_of=str(day))
    assert read_ids(lake, TABLE, as_of=day + timedelta(days=2)) == [1, 2, 3]


def test_number_that_is_both_a_run_and_a_snapshot_is_rejected(lake, monkeypatch):
    engine = ExternalEngine(lake).create()
    with monkeypatch.context() as patch:
        patch.setattr("pyiceberg.table.metadata._generate_snapshot_id", lambda: 1)
        assert engine.append(10) == 1
    run_single_write(lake, "first", append_values, 20)
    with pytest.raises(InvalidOption, match="snapshot:1, run:1"):
        lake.read(TABLE, as_of=1)
    assert [len(lake.read(TABLE, as_of=text)) for text in ("snapshot:1", "run:1")] == [1, 2]


def test_expired_version_is_never_answered_with_another_snapshot(lake, snapshot_ids):
    committed = get_commit_time(lake, snapshot_ids[1])
    lake.catalog.load_table(TABLE).maintenance.expire_snapshots().by_id(snapshot_ids[1]).commit()
    for as_of in (snapshot_ids[1], 2, committed, "2001-01-01T00:00Z"):
        with pytest.raises(PinGone, match=TABLE):
            lake.read(TABLE, as_of=as_of)


@pytest.mark.parametrize(
    ("options", "error_class", "named_value"),
    [
        ({"as_of": "yesterday"}, InvalidOption, "yesterday"),
        ({"as_of": 99}, InvalidOption, "99"),
        ({"as_of": "9" * 5000}, InvalidOption, "999"),
        ({"as_of": 1.5}, InvalidOption, "1.5"),
        ({"limit": -1}, InvalidOption, "-1"),
        ({"limit": "3"}, InvalidOption, "3"),
        ({"columns": []}, InvalidOption, "columns"),
        ({"columns": ["nmae"]}, SchemaMismatch, "name"),
        ({"where": "nmae = 'a'"}, InvalidOption, "nmae"),
    ],
)
def test_invalid_option_is_named(lake, snapshot_ids, options, error_class, named_value):
    with pytest.raises(error_class, match=named_value):
        lake.read(TABLE, **options)


@pytest.mark.parametrize("name", ["table", "lake.tabel"])
def test_unknown_table_gets_a_suggestion(lake, snapshot_ids, name):
    with pytest.raises(NoSuchDataset, match=TABLE):
        lake.read(name)


def test_json_keeps_every_value_exact(lake):
    identifier = uuid.UUID(int=5)
    rows = {
        "snapshot": [2**63 - 1],
        "amount": [Decimal("0.00000010")],
        "ratio": [float("nan")],
        "day": [date(2026, 7, 1)],
        "far": pa.array([3_000_000], pa.date32()),
        "at": [datetime(2026, 7, 1, 9, 30, 0, 5, UTC)],
        "raw": [b"\x00\xff"],
        "uuid": pa.array([identifier.bytes], pa.uuid()),
        "nested": [{"latest": 1, "items": [1.5, None]}],
        "missing": pa.array([None], pa.string()),
    }
    write_rows(lake, TABLE, rows)
    assert load_json_output(f"show {TABLE}") == [
        {
            "snapshot": 2**63 - 1,
            "amount": "0.00000010",
            "ratio": "NaN",
            "day": "2026-07-01",
            "far": "10183-09-21",
            "at": "2026-07-01T09:30:00.000005+00:00",
            "raw": "0x00ff",
            "uuid": str(identifier),
            "nested": {"latest": 1, "items": [1.5, None]},
            "missing": None,
        }
    ]


def test_names_and_values_stay_text(lake):
    name, value = "[red]a,b:smile:", "[/] \x1b[2J\n:smile: é"
    write_rows(lake, TABLE, {name: [value], "id": [1]})
    output = invoke_orca(f"""show {TABLE} -c '"{name}"'""").stdout
    assert [line.strip() for line in output.splitlines()[::2]] == [
        name,
        r"[/] \x1b[2J\n:smile: é",
    ]
    assert load_json_output(f"show {TABLE}") == [{name: value, "id": 1}]


def test_narrow_terminal_names_the_columns_that_it_omits(lake):
    write_rows(lake, TABLE, {f"column_{index}": [10**12] for index in range(5)})
    result = invoke_orca(f"show {TABLE}", TTY_COMPATIBLE="1", TERM="xterm", COLUMNS="50")
    assert result.stdout.count(str(10**12)) == 3
    assert "column_3, column_4" in result.stderr
    assert invoke_orca(f"show {TABLE}", COLUMNS="50").stdout.count(str(10**12)) == 5


class RejectingHooks(OrchestratorHooks):
    def get_validator(self, datasets):
        def reject_rows(ctx):
            raise CheckFailed("rejected")

        return reject_rows


@pytest.mark.parametrize("table_exists", [True, False])
def test_rejected_rows_are_readable_with_the_schema_that_they_had(lake, table_exists):
    if table_exists:
        write_rows(lake, TABLE, {"id": [0]})
    rows = pa.table({"id": [1, 2, 3], "tags": [["a"], [], None], "amount": [-1.5, 2.0, -3.0]})
    with (
        pytest.raises(CheckFailed),
        open_run(lake.open_resources(), "load", hooks=RejectingHooks()) as run,
        run.step("load", writes=[TABLE]) as ctx,
    ):
        tables.append(ctx, TABLE, rows, schema_update_mode="update")
    assert lake.read(TABLE, rejected=run.number).to_pylist() == rows.to_pylist()
    line = f"show {TABLE} --rejected {run.number}"
    assert load_json_output(f"{line} -w 'amount < 0' -c id") == [{"id": 1}, {"id": 3}]
    assert load_json_output(f"{line} -n 1") == rows.to_pylist()[:1]
    with pytest.raises(InvalidOption, match=r"lake\.other"):
        lake.read("lake.other", rejected=run.number)
    with pytest.raises(InvalidOption, match="as_of"):
        lake.read(TABLE, rejected=run.number, as_of=1)
    if table_exists:
        lake.rename(TABLE, "lake.renamed")
        assert read_ids(lake, "lake.renamed", rejected=run.number) == [1, 2, 3]
