"""Walks by partition and staleness, against what random pipelines really read.

Each row names the commit that wrote it, and each commit writes a row in every cell (a day and a
region) of its keys. So the tables' rows alone say what came from where, and what has changed.
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product

import pyarrow as pa
import pytest

from orca_core import Partitions, lineage, tables
from orca_core.errors import CannotUndo
from orca_core.lineage import SnapshotRef
from tests.core.lineage.steps import get_depths

DAYS, REGIONS = (14, 15, 16), ("e", "w")
CELLS = frozenset(product(DAYS, REGIONS))
SEEDS = int(os.environ.get("ORCA_LINEAGE_SEEDS", 5))
DATASETS = ("l.a", "l.b", "l.c", "l.d")


def cells_of(key):
    return {cell for cell in CELLS if key in ("", str(cell[0]), f"{cell[0]}|{cell[1]}")}


def build_frame(cells, origin):
    return pa.Table.from_pylist([{"day": d, "region": r, "origin": origin} for d, r in cells])


def to_triples(rows):
    return {(row["day"], row["region"], row["origin"]) for row in rows.to_pylist()}


def select_cells(rows, cells):
    return {row for row in rows if row[:2] in cells}


@dataclass
class Commit:
    at: SnapshotRef
    needs: dict
    """For each key, the dataset, cells and rows of each read that it was made from."""
    run: int


class World:
    def __init__(self, lake, seed):
        self.lake, self.chance = lake, random.Random(seed)
        shapes = [["day"], ["day"], ["day", "region"], []]
        self.columns = {name: self.chance.choice(shapes) for name in DATASETS}
        self.appends = {name: self.chance.random() < 0.3 for name in DATASETS}
        self.commits, self.runs, self.origins = {}, [], count(1)
        self.undone_runs, self.cursor = set(), None

    def keys(self, dataset):
        parts = (map(str, cell[: len(self.columns[dataset])]) for cell in CELLS)
        return sorted({"|".join(key) for key in parts})

    def run_step(self, dataset, keys):
        columns, chance = self.columns[dataset], self.chance
        upstream = DATASETS[: DATASETS.index(dataset)]
        sources = chance.sample(upstream, min(len(upstream), chance.randint(1, 2)))
        if columns and len(keys) == 1 and self.runs[len(DATASETS) :] and chance.random() < 0.3:
            sources.append(dataset)
        declared = {"writes" if self.appends[dataset] else "replaces": [dataset], "reads": sources}
        partitions = list(filter(None, keys))
        # The first version of the code may fail after its commit, which the second supersedes.
        for code in chance.choice([["v1"], ["v1"], ["v1"], ["failing", "v2"]]):
            with (
                suppress(ArithmeticError),
                self.lake.run("p", len(self.runs), code=code, partitions=partitions) as run,
                run.step(dataset, **declared) as ctx,
            ):
                reads = [self.read(ctx, source, dataset, keys) for source in sources]
                needs = {key: [read[key] for read in reads] for key in keys}
                for _ in range(chance.choice([1, 1, 2])):
                    origin = next(self.origins)
                    rows = build_frame(sorted(set().union(*map(cells_of, keys))), origin)
                    done = tables.append(
                        ctx, dataset, rows, partition_by=columns, on_rerun="replace"
                    )
                    self.commits[origin] = Commit(
                        SnapshotRef(dataset, done.snapshot_id), needs, run.number
                    )
                if code == "failing":
                    raise ArithmeticError
        self.runs.append(run.number)

    def read(self, ctx, source, dataset, keys):
        chance, columns = self.chance, self.columns[dataset]
        day, region = chance.choice(sorted(CELLS))
        days = chance.sample(DAYS, chance.randint(0, 2))
        ways = [
            ({}, lambda *_: True),
            ({"where": f"day >= {day}"}, lambda d, _: d >= day),
            (
                {"where": f"day = {day} or region = '{region}'"},
                lambda d, r: d == day or r == region,
            ),
            ({"partition_by": Partitions.from_keys("day", map(str, days))}, lambda d, _: d in days),
        ]
        if source == dataset:
            before = int(keys[0][:2]) - 1
            ways = [({"where": f"day = {before}"}, lambda d, _: d == before)]
        elif columns and chance.random() < 0.6:
            rows = to_triples(tables.read(ctx, source, partition_by=columns))
            return {key: (source, cells_of(key), select_cells(rows, cells_of(key))) for key in keys}
        options, selected = chance.choice(ways)
        cells = {cell for cell in CELLS if selected(*cell)}
        return dict.fromkeys(keys, (source, cells, to_triples(tables.read(ctx, source, **options))))

    def apply_random_action(self):
        chance = self.chance
        dataset, luck = chance.choice(DATASETS), chance.random()
        if luck < 0.08:
            rows = build_frame([chance.choice(sorted(CELLS))], -next(self.origins))
            self.lake.catalog.load_table(dataset).append(rows)
        elif luck < 0.16:
            self.lake.maintain(dataset)
        elif luck < 0.28 and self.runs[len(DATASETS) :]:
            with suppress(CannotUndo):
                run = chance.choice(self.runs[len(DATASETS) :][-3:])
                self.lake.undo(run)
                self.undone_runs.add(run)
        else:
            keys = self.keys(dataset)
            self.run_step(
                dataset, sorted(chance.sample(keys, min(len(keys), chance.randint(1, 2))))
            )

    def rows(self, dataset, snapshot=None):
        return to_triples(
            self.lake.catalog.load_table(dataset).scan(snapshot_id=snapshot).to_arrow()
        )

    def find_parts(self, rows):
        """The commits, each with a key, that wrote some rows."""
        return {
            (origin, key)
            for day, region, origin in rows
            for key in (self.commits[origin].needs if origin > 0 else ())
            if (day, region) in cells_of(key)
        }

    def search_breadth_first(self, parts, adjacent, depth):
        results, seen = {}, set()
        while parts := parts - seen:
            results = {self.commits[origin].at: depth for origin, _ in parts} | results
            seen |= parts
            parts, depth = {other for part in parts for other in adjacent(*part)}, depth + 1
        return results

    def find_sources(self, origin, key):
        return self.find_parts(
            row for _, _, rows in self.commits[origin].needs[key] for row in rows
        )

    def find_targets(self, origin, key):
        every = ((other, item) for other, commit in self.commits.items() for item in commit.needs)
        return {part for part in every if (origin, key) in self.find_sources(*part)}

    def find_invalid_appends(self):
        """Returns the partitions that hold appended rows derived from an undone run's."""
        invalid = set()
        for origin, commit in self.commits.items():
            for key in commit.needs:
                if commit.run in self.undone_runs or self.find_sources(origin, key) & invalid:
                    invalid.add((origin, key))
        return {
            (dataset, key)
            for dataset in DATASETS
            if self.appends[dataset]
            for _, key in self.find_parts(self.rows(dataset)) & invalid
        }

    def find_stale(self, invalid=()):
        """Each stale dataset and key, with the stale ones that it was made from."""
        now = {dataset: self.rows(dataset) for dataset in DATASETS}
        needs = {
            (dataset, key): self.commits[origin].needs[key]
            for dataset in DATASETS
            for origin, key in sorted(self.find_parts(now[dataset]))
        }
        results = {
            part: set()
            for part, reads in needs.items()
            if part in invalid
            or any(select_cells(now[source], cells) != rows for source, cells, rows in reads)
        }
        for _, (part, reads) in product(needs, needs.items()):
            for (source, cells, _), other in product(reads, list(results)):
                if other[0] == source and cells_of(other[1]) & cells:
                    results.setdefault(part, set()).add(other)
        return results

    def poll_stale(self):
        stale, self.cursor = lineage.poll_stale(self.lake, self.cursor)
        return stale

    def check_stale(self):
        expected, stale = self.find_stale(), lineage.stale(self.lake)
        assert self.poll_stale() == stale
        waves = {(item.dataset, item.partition): item.wave for item in stale}
        assert sorted((item.dataset, item.partition) for item in stale) == sorted(
            self.find_stale(self.find_invalid_appends())
        )
        assert {
            (item.dataset, item.partition) for item in stale if not item.requires_full_refresh
        } == set(expected)
        for part, sources in expected.items():
            assert waves[part] == max((waves[source] + 1 for source in sources), default=0)

    def check_walks(self, start):
        state, rows = self.lake.state, self.rows(start.dataset, start.snapshot)
        for key in self.keys(start.dataset):
            parts = self.find_parts(select_cells(rows, cells_of(key)))
            back = lineage.back(state, start, partition=key)
            assert get_depths(back) == self.search_breadth_first(parts, self.find_sources, 0)
            made = {other for part in parts for other in self.find_targets(*part)}
            forward = lineage.forward(state, start, partition=key)
            assert get_depths(forward) == self.search_breadth_first(made, self.find_targets, 1)


@pytest.mark.parametrize(
    ("state_url", "seed"),
    [("postgres", 0), *(("sqlite", seed) for seed in range(1, SEEDS))],
    indirect=["state_url"],
)
def test_lineage_agrees_with_the_rows_of_a_random_pipeline(any_lake, seed):
    world = World(any_lake, seed)
    for dataset in DATASETS:
        world.run_step(dataset, world.keys(dataset))
    for turn in range(21):
        world.apply_random_action()
        if turn % 4 == 0:
            world.check_stale()
        else:
            world.poll_stale()
    for dataset in DATASETS:
        world.check_walks(SnapshotRef(dataset, lineage.latest(any_lake.state, dataset)))
    for commit in world.chance.sample(list(world.commits.values()), 4):
        world.check_walks(commit.at)
