"""Orca and Spark write and maintain one table in a seeded order, and are checked by a model."""

import os
import random
from datetime import timedelta

import pytest

from orca_core import tables
from orca_core.testing import Point
from tests.conformance.engine import (
    MERGE_ON_READ,
    append_rows,
    build_rows,
    run_write,
    undo_last_commit,
    upsert_rows,
)
from tests.support.steps import TABLE, crash_at_failpoint, run_at_failpoint

CONFIGURATIONS = [("sql", 2, MERGE_ON_READ), ("rest", 3, MERGE_ON_READ)]
SEED_COUNT = int(os.environ.get("ORCA_INTERLEAVING_SEEDS", 1))
ROUND_COUNT = 5
PAUSE_POINTS = [Point.LOADED, Point.PLANNED, Point.FENCED]


class Writers:
    """Each write is applied to the table, and to `rows`, which maps an id to its expected row."""

    def __init__(self, lake, engine, seed):
        self._lake, self._engine, self._random = lake, engine, random.Random(seed)
        self._next_id = 0
        self.rows = {}

    def create_rows(self, count, key=None):
        ids = range(self._next_id, self._next_id + count)
        self._next_id += count
        return [(key or self._random.choice("ab"), row_id, 0) for row_id in ids]

    def choose_updates(self):
        ids = self._random.sample(sorted(self.rows), min(2, len(self.rows)))
        updates = [(self._random.choice("ab"), row_id, self._next_id) for row_id in ids]
        return updates + self.create_rows(2)

    def store_rows(self, rows):
        self.rows |= {row[1]: row for row in rows}

    def remove_rows(self, predicate):
        self.rows = {row[1]: row for row in self.rows.values() if not predicate(row)}

    def run_spark_write(self):
        match self._random.choice(["insert", "merge", "merge", "delete"]):
            case "insert":
                self._engine.insert_rows(*(rows := self.create_rows(3)))
                self.store_rows(rows)
            case "merge":
                self._engine.merge_rows(*(rows := self.choose_updates()))
                self.store_rows(rows)
            case "delete":
                remainder = self._random.randrange(4)
                self._engine.delete_rows(f"id % 4 = {remainder}")
                self.remove_rows(lambda row: row[1] % 4 == remainder)

    def run_spark_maintenance(self):
        engine = self._engine
        methods = [engine.rewrite_data_files, engine.rewrite_manifests, engine.expire_by_api]
        self._random.choice(methods)()

    def run_orca_write(self):
        """The model changes last, since Spark may commit while the write is paused."""
        lake = self._lake
        match self._random.choice(["append", "upsert", "upsert", "delete", "replace"]):
            case "append":
                append_rows(lake, *(rows := self.create_rows(3)))
            case "upsert":
                upsert_rows(lake, *(rows := self.choose_updates()))
            case "delete":
                rows, row_id = [], self._random.choice(sorted(self.rows) or [0])
                run_write(lake, tables.delete, where=f"id = {row_id}")
                self.remove_rows(lambda row: row[1] == row_id)
            case "replace":
                rows = self.create_rows(3, "a")
                run_write(lake, tables.replace, build_rows(*rows), keys=("a",), partition_by="k")
                self.remove_rows(lambda row: row[0] == "a")
        self.store_rows(rows)

    def run_round(self, index):
        spark_action = self._random.choice(
            [self.run_spark_write] * 2 + [self.run_spark_maintenance]
        )
        match index % 5:
            case 0 | 1 | 3:
                with run_at_failpoint(self._random.choice(PAUSE_POINTS), spark_action):
                    self.run_orca_write()
            case 2:
                rows, run = self.create_rows(3), f"retried run {index}"
                with crash_at_failpoint(Point.COMMITTED):
                    append_rows(self._lake, *rows, run=run)
                self.store_rows(rows)
                spark_action()
                assert append_rows(self._lake, *rows, run=run).status == "recognised"
            case 4:
                upsert_rows(self._lake, *self.choose_updates())
                undo_last_commit(self._lake)
                self._engine.expire_by_api()
                self._lake.maintain(TABLE, keep=timedelta(0), orphan_age=timedelta(0))


@pytest.mark.parametrize(
    ("seed", "catalog_type", "version", "mode"),
    [(seed, *CONFIGURATIONS[seed % len(CONFIGURATIONS)]) for seed in range(1, SEED_COUNT + 1)],
)
def test_interleaved_writers_lose_and_double_no_row(lake, engine, seed, version, mode):
    engine.create_table(version, mode)
    writers = Writers(lake, engine, seed)
    engine.insert_rows(*(rows := writers.create_rows(8)))
    writers.store_rows(rows)
    for index in range(ROUND_COUNT):
        writers.run_round(index)
        engine.assert_rows(writers.rows.values())
