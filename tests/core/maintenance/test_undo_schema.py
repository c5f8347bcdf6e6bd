"""A replace that overwrites the schema covers the whole table, and its undo restores the schema."""

import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import CannotUndo, InvalidOption
from tests.support.rows import read_rows
from tests.support.steps import TABLE, make_rows, run_attempt

NEW_ROWS = pa.table({"k": ["a"], "name": ["x"]})


def run_write(lake, run, write, rows, **options):
    with run_attempt(lake, run, keys=()) as ctx:
        write(ctx, TABLE, rows, **options)
    return ctx.run


def test_undo_restores_the_columns_unless_later_rows_use_the_new_ones(lake):
    run_write(lake, "first", tables.append, make_rows(1))
    bad = run_write(lake, "second", tables.replace, NEW_ROWS, schema_update_mode="overwrite")
    later = run_write(lake, "third", tables.append, NEW_ROWS)
    with pytest.raises(CannotUndo):
        lake.undo(bad)
    lake.undo(later)
    lake.undo(bad)
    assert read_rows(lake, TABLE) == [{"k": "a", "v": 1}]


@pytest.mark.parametrize(
    ("write", "options"), [(tables.append, {}), (tables.replace, {"partition_by": "k"})]
)
def test_a_write_that_keeps_rows_cannot_overwrite_the_schema(lake, write, options):
    run_write(lake, "first", tables.append, make_rows(1, key="b"))
    with run_attempt(lake, "second") as ctx, pytest.raises(InvalidOption, match="overwrite"):
        write(ctx, TABLE, NEW_ROWS, schema_update_mode="overwrite", **options)
    assert read_rows(lake, TABLE) == [{"k": "b", "v": 1}]
