"""A table of current state, and change events for it."""

from datetime import timedelta

import pyarrow as pa
import pytest

from tests.core.tables.steps import T, create, upsert
from tests.support.rows import read_rows

CDC_OPTIONS = {"sequence_by": "lsn", "delete_when": "op = 'D'"}
NO_RETENTION = dict.fromkeys(["keep", "hold_failed", "orphan_age"], timedelta(0))
_SCHEMA = pa.schema({"id": pa.int64(), "lsn": pa.int64(), "v": pa.string()})

parametrize_modes = pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])


def create_state_table(lake, mode="merge-on-read"):
    create(lake, _SCHEMA, **{"write.merge.mode": mode, "write.delete.mode": mode})


def make_events(*events):
    """Each event is a key, a sequence value, and a value that is None for a delete."""
    rows = pa.table(list(map(list, zip(*events, strict=True))), schema=_SCHEMA)
    return rows.append_column("op", [["U" if value else "D" for _, _, value in events]])


def merge_events(lake, *events):
    return upsert(lake, make_events(*events), "id", **CDC_OPTIONS)


def read_state(lake):
    rows = read_rows(lake, T)
    state = {row["id"]: row["v"] for row in rows}
    assert len(state) == len(rows), rows
    return state
