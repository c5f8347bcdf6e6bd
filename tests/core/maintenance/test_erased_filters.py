"""Maintenance with no retention erases the literals of read filters from the state database."""

import pyarrow as pa
import pytest
from pyiceberg.expressions import EqualTo

from orca_core import lineage, tables
from orca_core.model.snapshots import ReadCoverage
from orca_core.state import schema
from tests.core.lineage.steps import SAME_DAY, make, stale
from tests.support.merges import NO_RETENTION

ERASED_EMAIL = "ann-erased"


def load_people(lake, day, *emails):
    with lake.run("crm") as run, run.step("load", day, writes=["l.people"]) as ctx:
        rows = pa.table({"day": [day] * len(emails), "email": list(emails)})
        tables.replace(ctx, "l.people", rows, **SAME_DAY)


def find_tables_with_literal(lake):
    """An index key holds a literal in hexadecimal."""

    def dump_rows(table):
        return repr(lake.state.read(lambda db: list(map(tuple, db.execute(table.select())))))

    return {
        table.name
        for table in schema.metadata.sorted_tables
        if any(text in dump_rows(table) for text in (ERASED_EMAIL, ERASED_EMAIL.encode().hex()))
    }


@pytest.mark.parametrize(
    "options",
    [
        {"where": f"email = '{ERASED_EMAIL}'", **SAME_DAY},
        {"where": EqualTo("email", ERASED_EMAIL)},
    ],
)
def test_the_literal_is_erased_and_the_read_is_widened(any_lake, options, monkeypatch):
    # The first release also stored the literal in the record of the reader's commit.
    monkeypatch.setattr(
        "orca_core.scan.ReadCoverage",
        lambda *values, redacted_rows=None, **fields: ReadCoverage(*values, **fields),
    )
    lake = any_lake
    load_people(lake, "1", ERASED_EMAIL, "bob")
    export = make(lake, "l.export", "1", reads={"l.people": options})
    sources = [made.at for made in lineage.back(lake.state, export, partition="1")]
    load_people(lake, "2", "bob")
    assert find_tables_with_literal(lake) == {"orca_reads", "orca_writes"}

    lake.maintain("l.people", **NO_RETENTION)

    assert find_tables_with_literal(lake) == set()
    assert [made.at for made in lineage.back(lake.state, export, partition="1")] == sources
    expected = [("l.export", "1", "changed")]
    assert stale(lake) == ([] if "partition_by" in options else expected)
    load_people(lake, "1", "bob")
    assert stale(lake) == expected


def test_a_renamed_columns_literal_is_in_no_page_of_the_database(lake, tmp_path):
    load_people(lake, "1", ERASED_EMAIL)
    make(
        lake,
        "l.export",
        "1",
        reads={"l.people": {"where": f"email = '{ERASED_EMAIL}'", **SAME_DAY}},
    )
    load_people(lake, "1", "bob")
    with lake.catalog.load_table("l.people").update_schema() as update:
        update.rename_column("email", "address")

    lake.maintain("l.people", **NO_RETENTION)

    content = b"".join(path.read_bytes() for path in tmp_path.rglob("state.db*"))
    assert b"l.export" in content
    assert ERASED_EMAIL.encode() not in content


def test_a_read_whose_pin_is_retained_can_still_be_replayed(lake):
    load_people(lake, "1", "ann", "bob")
    make(lake, "l.export", reads={"l.people": {"where": "email = 'bob'"}})

    lake.maintain("l.people", **NO_RETENTION)

    rows = lineage.inputs(lake, 2, "export")["l.people"].to_arrow()
    assert rows["email"].to_pylist() == ["bob"]


def test_a_filters_literal_is_in_no_summary_of_the_steps_outputs(lake):
    load_people(lake, "1", ERASED_EMAIL, "bob")
    where = f"email = '{ERASED_EMAIL}'"
    datasets = {"reads": ["l.people"], "writes": ["l.people", "l.requests"]}
    with lake.run("privacy") as run, run.step("erase", **datasets) as ctx:
        row_count = tables.read(ctx, "l.people", where=where).num_rows
        tables.append(ctx, "l.requests", pa.table({"row_count": [row_count]}))
        tables.delete(ctx, "l.people", where=where)

    lake.maintain("l.people", **NO_RETENTION)

    assert lake.read("l.people")["email"].to_pylist() == ["bob"]
    paths = [path for path in lake.home.rglob("*") if path.is_file()]
    assert [path.name for path in paths if ERASED_EMAIL.encode() in path.read_bytes()] == []
