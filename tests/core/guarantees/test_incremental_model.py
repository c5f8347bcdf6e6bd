"""Incremental steps and transactions equal a rebuild from scratch, and every step can finish.

`tests/support/change_feed.py` has the steps and their oracle. `ORCA_MODEL_EXAMPLES` lengthens the
search. Each example is a seed, so that a failure can be repeated alone.
"""

import os
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from random import Random
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from orca_core import Lake, errors, testing
from orca_core.commit import prior_commits, request_tracker
from orca_core.iceberg.compat import multi_table
from orca_core.orchestrator import SilentHooks, StepDefinition
from orca_core.testing import Point
from tests.core.guarantees.actors import END, Actor
from tests.support import change_feed
from tests.support.change_feed import BALANCE, CHAIN, ENTRIES, POST, Feed, Step
from tests.support.rows import read_rows
from tests.support.steps import InjectedError, age_heartbeats, run_step_attempt

STALE_AFTER = 3600
ACTION_COUNT = 12
STARTED, RETURNED = "started", "returned"
POINTS = [STARTED, *Point, Point.FENCED, Point.COMMITTED, Point.COMMITTED, RETURNED]
PIPELINES = {"chain": CHAIN, "atomic": (POST,), "in_turn": (POST,)}
SELECT_METADATA_LOCATIONS = sa.text(
    "SELECT table_namespace || '.' || table_name, metadata_location FROM iceberg_tables"
)


class CheckingHooks(SilentHooks):
    def get_validator(self, datasets):
        return partial(change_feed.reject_corrupt_rows, datasets=datasets)


@dataclass(eq=False)
class Run:
    step: Step
    token: str
    run_group: str
    is_full_refresh: bool
    number: int = 0
    attempts: list = field(default_factory=list)


class Attempt(Actor):
    def __init__(self, lake, run, feed, check_tables):
        super().__init__(self._run_step)
        self._check_tables, self.until = check_tables, END
        self._lake, self.owner, self.feed = lake, run, feed
        self.is_stale = False

    def __repr__(self):
        run = self.owner
        number, suffix = run.attempts.index(self) + 1, " (full refresh)" * run.is_full_refresh
        return f"{run.step.name} of {run.token} in {run.run_group}{suffix}, attempt {number}"

    @staticmethod
    def reach_point(point, ctx=None, dataset=None):
        """The hook for `testing.watch`. It is also the reader that polls at every failpoint."""
        if isinstance(attempt := threading.current_thread(), Attempt):
            if point in (Point.COMMITTED, attempt.until):
                print(f"{attempt}: {point} {dataset or ''}")
            attempt._check_tables()
            if point == attempt.until:
                attempt.pause_at(point)

    def _run_step(self):
        run, step = self.owner, self.owner.step
        definition = StepDefinition(
            "feed", step.name, "", (), "", step.reads, step.writes, full_refresh=run.is_full_refresh
        )
        options = {"run_group": run.run_group, "hooks": CheckingHooks()}
        with run_step_attempt(self._lake.begin_attempt(definition, run.token, **options)) as ctx:
            run.number = ctx.run
            self.reach_point(STARTED)
            step.function(ctx, self.feed)
            self.reach_point(RETURNED)


class Simulation:
    """Prints each action, so that a failure shows its history."""

    def __init__(self, lake, steps, random, *, is_atomic):
        self._lake, self._steps, self._random, self._is_atomic = lake, steps, random, is_atomic
        self._datasets = [dataset for step in steps for dataset in step.writes]
        self._runs, self._paused, self._killed = [], [], []
        self._locations, self._rows = {}, {}
        self._event_count = 0
        self._has_expired = self._has_removed_events = False
        lake.catalog.create_namespace("lake")
        for dataset in self._datasets:
            lake.catalog.create_table(dataset, change_feed.SCHEMAS[dataset])

    def run_actions(self):
        actions = {
            self.run_pipeline: 3,
            self.interrupt_step: 7,
            self.rerun_step: 2,
            self.resume_attempt: 3,
            self.maintain_table: 2,
            self.undo_run: 1,
        }
        try:
            self.run_pipeline()
            for action in self._random.choices(list(actions), actions.values(), k=ACTION_COUNT):
                action()
            self.check_progress()
        finally:
            for attempt in (*self._paused, *self._killed):
                attempt.crash_until_end()

    def run_pipeline(self):
        for step in self._steps:
            self._run_until_success(step)

    def interrupt_step(self):
        """Gives a step new input, stops it at a failpoint, and starts its successor."""
        random = self._random
        index = random.randrange(len(self._steps))
        for step in self._steps[:index]:
            self._run_until_success(step)
        run = self._add_run(self._steps[index], is_full_refresh=random.random() < 0.15)
        attempt = self._start_attempt(run, random.choice(POINTS), random.random() < 0.15)
        if attempt in self._paused and random.random() < 0.5:
            self._advance_attempt(attempt, random.choice(POINTS))
        if attempt in self._paused and random.random() < 0.5:
            self._stop_attempt(attempt)
        for step in self._steps[:index] if random.random() < 0.3 else ():
            self._run_until_success(step)
        self.rerun_step(run)
        if attempt in self._paused and random.random() < 0.6:
            self._advance_attempt(attempt, END)

    def rerun_step(self, run=None):
        random = self._random
        run = run or random.choice(self._runs[-8:])
        kind = random.choice(["retry", "re-execution", "new run"])
        if kind == "new run":
            run = self._add_run(run.step)
        elif kind == "re-execution":
            run = self._add_run(run.step, run.run_group, is_full_refresh=run.is_full_refresh)
        self._start_attempt(run, random.choice([END, random.choice(POINTS)]))

    def resume_attempt(self):
        if self._paused:
            attempt = self._random.choice(self._paused)
            if self._random.random() < 0.25:
                self._stop_attempt(attempt)
            else:
                self._advance_attempt(attempt, self._random.choice([END, END, *POINTS]))

    def maintain_table(self):
        dataset = self._random.choice(self._datasets)
        print(f"maintain {dataset}")
        self._lake.maintain(dataset, keep=timedelta(0), orphan_age=timedelta(0))
        self._has_expired = True
        self._check_tables()

    def undo_run(self):
        run = self._random.choice(self._runs[-4:])
        self._expire_leases()
        try:
            self._lake.undo(run.number)
        except errors.CannotUndo as error:
            print(f"undo {run.token}: {error}")
        else:
            print(f"undo {run.token}")
            self._has_removed_events |= run.step is change_feed.INGEST
        self._check_tables()

    def check_progress(self):
        """Without faults, a new run of each step brings its tables up to date."""
        while self._paused:
            self._advance_attempt(self._paused[-1], END)
        self._expire_leases()
        self.run_pipeline()
        for dataset in self._datasets:
            assert self._rows[dataset] == change_feed.rebuild_rows(dataset, self._event_count)

    def _run_until_success(self, step):
        """Applies the remedy that each error documents."""
        run = self._add_run(step)
        for _ in range(3):
            error = self._start_attempt(run, END).error
            if error is None:
                return
            if isinstance(error, errors.CannotReadChanges):
                run = self._add_run(step, is_full_refresh=True)
        raise AssertionError(f"{step.name} never succeeds") from error

    def _expire_leases(self):
        age_heartbeats(self._lake, STALE_AFTER)
        for attempt in self._paused:
            attempt.is_stale = True

    def _add_run(self, step, run_group=None, *, is_full_refresh=False):
        token = f"run {len(self._runs) + 1}"
        self._runs.append(Run(step, token, run_group or token, is_full_refresh))
        self._has_removed_events |= is_full_refresh and step is change_feed.INGEST
        return self._runs[-1]

    def _start_attempt(self, run, until, is_corrupt=False):
        if run.step is self._steps[0]:
            self._event_count += self._random.choice([0, 1, 2, 3, 5])
        attempt = Attempt(self._lake, run, Feed(self._event_count, is_corrupt), self._check_tables)
        run.attempts.append(attempt)
        self._paused.append(attempt)
        self._advance_attempt(attempt, until)
        return attempt

    def _stop_attempt(self, attempt):
        if self._random.random() < 0.5:
            self._advance_attempt(attempt, END, crash=True)
        else:
            print(f"{attempt}: killed")
            self._paused.remove(attempt)
            self._killed.append(attempt)

    def _advance_attempt(self, attempt, until, crash=False):
        attempt.until = until
        attempt.run_to_next_point(crash)
        if attempt.point == END:
            print(f"{attempt}: ended with {attempt.error!r} on {attempt.feed}")
            self._paused.remove(attempt)
            self._check_outcome(attempt)
            self._check_tables()

    def _check_outcome(self, attempt):
        run = attempt.owner
        expected = [InjectedError, errors.ConcurrentWrite]
        if attempt.feed.is_corrupt:
            expected.append(errors.CheckFailed)
        if attempt.is_stale or attempt is not run.attempts[-1]:
            expected.append(errors.Fenced)
        if self._has_removed_events and run.step is change_feed.MERGE:
            expected.append(errors.CannotReadChanges)
        if self._has_expired and len(run.attempts) > 1:
            expected.append(errors.PinGone)
        if attempt.error and not isinstance(attempt.error, tuple(expected)):
            raise attempt.error

    def _check_tables(self):
        """Each table always equals a rebuild from some prefix of the feed."""
        with self._lake.catalog.engine.connect() as connection:
            locations = dict(connection.execute(SELECT_METADATA_LOCATIONS).all())
        changed = [name for name in locations if locations[name] != self._locations.get(name)]
        self._locations = locations
        for dataset in changed:
            rows = change_feed.normalize_rows(dataset, read_rows(self._lake, dataset))
            self._rows[dataset] = rows
            prefixes = range(self._event_count, -1, -1)
            assert any(rows == change_feed.rebuild_rows(dataset, n) for n in prefixes), dataset
        if changed and POST in self._steps:
            self._check_transaction()

    def _check_transaction(self):
        sums, balance = change_feed.read_both_tables(
            self._lake, self._random.sample([ENTRIES, BALANCE], 2)
        )
        assert sums == balance, "a step read half of a transaction"
        if self._is_atomic:
            entry_count = len(self._rows[ENTRIES])
            assert self._rows[BALANCE] == change_feed.rebuild_rows(BALANCE, entry_count)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ORCA_MODEL_EXAMPLES", 2))))
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_any_interleaving_equals_a_rebuild(pipeline, seed, tmp_path, monkeypatch):
    is_atomic = pipeline != "in_turn"
    monkeypatch.setattr(multi_table, "supports_transactions", lambda _: is_atomic)
    monkeypatch.setattr(request_tracker, "_MAX_BACKOFF_SECONDS", 0)
    with Lake(tmp_path, stale_after=STALE_AFTER) as lake, testing.watch(Attempt.reach_point):
        # A writer that polls for a paused attempt's heartbeat gets it without the delay.
        clock = SimpleNamespace(sleep=lambda _: age_heartbeats(lake, -1))
        monkeypatch.setattr(prior_commits, "time", clock)
        Simulation(lake, PIPELINES[pipeline], Random(seed), is_atomic=is_atomic).run_actions()
