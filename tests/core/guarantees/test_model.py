"""Deterministic steps, maintenance and undo, interleaved and crashed, equal a serial model.

`ORCA_MODEL_EXAMPLES` makes the search longer.
"""

import itertools
import os
import tempfile
from datetime import timedelta

import pyarrow as pa
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from orca_core import Fenced, Lake, errors, lineage, tables, testing
from orca_core.commit import request_tracker
from orca_core.testing import Point
from tests.core.guarantees.actors import END, Actor
from tests.core.guarantees.model import APPENDED, REPLACED, Model, Run, format_value
from tests.support.rows import read_rows
from tests.support.steps import (
    SOURCE,
    ExternalEngine,
    InjectedError,
    age_heartbeats,
    read_values,
    run_attempt,
)

STALE_AFTER = 3600
COLUMNS = pa.schema({"k": pa.string(), "v": pa.string()})
EXPIRY_ERRORS = (errors.CannotSupersede, errors.UnsafeReplace, errors.PinGone)

indexes = st.integers(0, 3)
points = st.sampled_from([END, Point.FENCED, Point.COMMITTED, *Point])
keys = st.sampled_from([("a",), ("a", "b"), ("b",)])
writes = st.sampled_from(
    [(REPLACED,), (APPENDED,), (REPLACED, APPENDED), (APPENDED, APPENDED), (REPLACED, REPLACED)]
)
interleavings = {
    "keys": keys,
    "writes": writes,
    "pause": st.sampled_from([Point.FENCED, *Point]),
    "competitor": st.sampled_from(["fresh run", "v1", "v2", "re-execution"]),
    "until": st.just(END) | points,
    "resume_until": st.just(END) | points,
}


def get_recent(items, index):
    return items[-1 - index % len(items)]


class Attempt(Actor):
    def __init__(self, machine, run, code):
        super().__init__(self.run_step)
        self.machine, self.owner, self.code = machine, run, code
        self.outcomes = []
        self.finalized_datasets = set()
        """The tables in which a successor's result is final."""
        self.is_stale = self.is_revoked = False

    def run_step(self):
        run, lake = self.owner, self.machine.lake
        options = {
            "keys": run.keys,
            "code": self.code,
            "run_group": f"run {run.run_group}",
            "on_rerun": "replace",
        }
        with run_attempt(lake, f"run {run.order}", **options) as ctx:
            run.number, source = ctx.run, max(read_values(ctx))
            for position, dataset in enumerate(run.writes):
                self.number = run.writes[:position].count(dataset)
                values = [format_value(run.order, self.code, source, self.number)] * len(run.keys)
                write = tables.replace if dataset == REPLACED else tables.append
                rows = pa.table([list(run.keys), values], schema=COLUMNS)
                self.outcomes.append(write(ctx, dataset, rows, partition_by="k"))

    def check_point(self):
        run, model = self.owner, self.machine.model
        if self.point == Point.INTENDED and self.dataset == APPENDED:
            for other in self.machine.runs:
                attempt = other.attempts[-1]
                if other.run_group == run.run_group and attempt.point == Point.COMMITTED:
                    attempt.is_revoked |= attempt.dataset == APPENDED
        elif self.point == Point.FENCED:
            assert self is run.attempts[-1], "an attempt that was taken over passed the fence"
        elif self.point == Point.COMMITTED:
            assert self.dataset not in self.finalized_datasets, (
                "an attempt committed over its successor"
            )
            assert not self.is_duplicate_commit(), "a commit was made again, not recognised"
            model.apply_commit(run, self.code, self.dataset, self.number)
            self.machine.writers[self.machine.get_snapshot_id(self.dataset)] = self
            self.finalize_datasets([self.dataset])
        elif self.point == END and self.error:
            self.check_error()
        elif self.point == END and self is run.attempts[-1] and not self.is_stale:
            self.finalize_datasets(run.writes)
            self.check_output()

    def finalize_datasets(self, datasets):
        for earlier in self.owner.attempts[: self.owner.attempts.index(self)]:
            earlier.finalized_datasets.update(datasets)

    def is_duplicate_commit(self):
        """Other code versions, or a skipped partition, can require another commit."""
        run, model = self.owner, self.machine.model
        return len({attempt.code for attempt in run.attempts}) == 1 and all(
            not model.has_later_write(run, scope)
            and any(
                (commit.run, commit.number) == (run, self.number)
                for commit in model.get_visible_commits(scope)
            )
            for scope in run.get_scopes(self.dataset)
        )

    def check_error(self):
        expected = (InjectedError,)
        if self.is_stale or self.is_revoked or self is not self.owner.attempts[-1]:
            expected += (Fenced,)
        if self.owner.run_group in self.machine.expired_groups:
            expected += EXPIRY_ERRORS
        if not isinstance(self.error, expected):
            raise self.error

    def check_output(self):
        run, machine = self.owner, self.machine
        for dataset, outcome in zip(run.writes, self.outcomes, strict=True):
            expected = [
                format_value(run.order, self.code, run.source, n)
                for n in range(run.writes.count(dataset))
            ]
            for scope in run.get_scopes(dataset):
                if not machine.model.has_later_write(run, scope):
                    assert [
                        commit.value for commit in machine.model.get_visible_commits(scope)
                    ] == expected
            if outcome.status != "skipped":
                assert lineage.back(
                    machine.lake.state, lineage.SnapshotRef(dataset, outcome.snapshot_id)
                )


class Maintenance(Actor):
    def __init__(self, machine, dataset):
        super().__init__(self.maintain_table)
        self.machine, self.table = machine, dataset

    def maintain_table(self):
        now = timedelta(0)
        self.machine.lake.maintain(
            self.table, keep=now, orphan_age=now, progress=lambda stage, *_: self.pause_at(stage)
        )

    def check_point(self):
        machine = self.machine
        machine.checked.clear()
        # Maintenance retains a run's snapshots only until it has finished, or been undone.
        machine.expired_groups.update(
            run.run_group
            for run in machine.runs
            if any(
                attempt.is_stale or (attempt.point == END and not attempt.error)
                for attempt in run.attempts
            )
        )
        expected = InjectedError | Fenced | errors.NoSuchDataset
        if self.error and not isinstance(self.error, expected):
            raise self.error


class Undo(Actor):
    def __init__(self, machine, run):
        super().__init__(lambda: machine.lake.undo(run.number))
        self.machine, self.target_run = machine, run

    def check_point(self):
        run, model = self.target_run, self.machine.model
        if self.point == Point.COMMITTED:
            model.undo_run(run, self.dataset)
        elif self.point == END and not self.error:
            for attempt in run.attempts:
                attempt.finalized_datasets.update(run.writes)
            scopes = [scope for dataset in run.writes for scope in run.get_scopes(dataset)]
            assert all(
                commit.run is not run
                for scope in scopes
                for commit in model.get_visible_commits(scope)
            )
        elif self.error and not isinstance(self.error, InjectedError | Fenced | errors.CannotUndo):
            raise self.error


class Machine(RuleBasedStateMachine):
    def __init__(self, directory, state):
        super().__init__()
        self.lake = Lake(tempfile.mkdtemp(dir=directory), state=state, stale_after=STALE_AFTER)
        self.model = Model()
        self.runs, self.paused_actors, self.killed, self.sources = [], [], [], []
        self.writers, self.checked, self.expired_groups = {}, {}, set()
        self.source = ExternalEngine(self.lake, SOURCE).create()
        self.append_to_source()

    def teardown(self):
        for actor in (*self.paused_actors, *self.killed):
            actor.crash_until_end()
        self.lake.close()

    @initialize(unpartitioned=st.booleans(), **interleavings)
    def interleave_first_attempts(self, unpartitioned, **options):
        if unpartitioned:
            self.lake.catalog.create_namespace("lake")
            self.lake.catalog.create_table(REPLACED, COLUMNS)
        self.interleave_attempts(**options)

    @rule(**interleavings)
    def interleave_attempts(self, keys, writes, pause, competitor, until, resume_until):
        """Runs a second writer while an attempt is paused, which random rules rarely do."""
        self.start_run(keys, writes, pause)
        paused = self.runs[-1].attempts[-1]
        if competitor == "fresh run":
            self.start_run(keys, writes, until)
        elif competitor == "re-execution":
            self.re_execute_run(0, until)
        else:
            self.retry_run(0, competitor, until)
        if paused in self.paused_actors:
            self.advance_actor(paused, resume_until)

    @rule(keys=keys, writes=writes, until=points)
    def start_run(self, keys, writes, until):
        self.add_run(len(self.runs) + 1, keys, writes, until)

    @rule(index=indexes, until=points)
    def re_execute_run(self, index, until):
        run = get_recent(self.runs, index)
        self.add_run(run.run_group, run.keys, run.writes, until)

    @rule(index=indexes, code=st.sampled_from(["v1", "v1", "v2"]), until=points)
    def retry_run(self, index, code, until):
        run = get_recent(self.runs, index)
        if not any(
            isinstance(actor, Undo) and actor.target_run is run for actor in self.paused_actors
        ):
            self.start_attempt(run, code, until)

    @precondition(lambda self: self.paused_actors)
    @rule(index=indexes, until=points)
    def resume_actor(self, index, until):
        self.advance_actor(get_recent(self.paused_actors, index), until)

    @precondition(lambda self: self.paused_actors)
    @rule(index=indexes, kill=st.booleans())
    def crash_actor(self, index, kill):
        actor = get_recent(self.paused_actors, index)
        if kill:
            self.paused_actors.remove(actor)
            self.killed.append(actor)
        else:
            self.advance_actor(actor, END, crash=True)

    @precondition(lambda self: len(self.sources) <= len(self.runs))
    @rule()
    def append_to_source(self):
        self.sources.append(self.source.append(len(self.sources)))

    @rule(dataset=st.sampled_from([REPLACED, APPENDED]), until=points, stages=st.integers(1, 12))
    def start_maintenance(self, dataset, until, stages):
        self.start_actor(
            Maintenance(self, dataset), until, max_points=None if until == END else stages
        )

    @rule(index=indexes, until=points)
    def start_undo(self, index, until):
        age_heartbeats(self.lake, STALE_AFTER)
        for run in self.runs:
            for attempt in run.attempts:
                attempt.is_stale = attempt.is_stale or attempt.point != END
        self.start_actor(Undo(self, get_recent(self.runs, index)), until)

    @rule()
    def finish_actors(self):
        while self.paused_actors:
            self.advance_actor(self.paused_actors[-1], END)

    @invariant()
    def check_lineage(self):
        for dataset in (REPLACED, APPENDED):
            for commit in lineage.commits(self.lake.state, dataset):
                if commit.pipeline == "nightly" and commit.snapshot not in self.checked:
                    self.checked[commit.snapshot] = True
                    writer = self.writers[commit.snapshot]
                    [producer] = lineage.back(
                        self.lake.state, lineage.SnapshotRef(dataset, commit.snapshot)
                    )
                    source = lineage.SnapshotRef(SOURCE, self.sources[writer.owner.source])
                    assert (producer.attempt, producer.code) == (
                        writer.owner.attempts.index(writer) + 1,
                        writer.code,
                    )
                    assert (producer.run, producer.inputs) == (writer.owner.number, [source])

    def add_run(self, run_group, keys, writes, until):
        self.runs.append(Run(len(self.runs) + 1, run_group, keys, writes, len(self.sources) - 1))
        self.start_attempt(self.runs[-1], "v1", until)

    def start_attempt(self, run, code, until):
        run.attempts.append(Attempt(self, run, code))
        self.start_actor(run.attempts[-1], until)

    def start_actor(self, actor, until, max_points=None):
        self.paused_actors.append(actor)
        self.advance_actor(actor, until, max_points=max_points)

    def advance_actor(self, actor, until, crash=False, max_points=None):
        """Advances an actor to `until`, and checks the tables after each commit."""
        for _ in range(max_points) if max_points else itertools.count():
            actor.run_to_next_point(crash)
            if actor.point == END:
                self.paused_actors.remove(actor)
            actor.check_point()
            if actor.point in (Point.COMMITTED, END):
                self.check_tables()
            if actor.point in (until, END):
                return

    def check_tables(self):
        for dataset in (REPLACED, APPENDED):
            state = self.get_snapshot_id(dataset), self.model.get_rows(dataset)
            if self.checked.get(dataset) != state:
                rows = read_rows(self.lake, dataset) if state[0] else []
                assert sorted((row["k"], row["v"]) for row in rows) == state[1]
                self.checked[dataset] = state

    def get_snapshot_id(self, dataset):
        catalog = self.lake.catalog
        return (
            catalog.table_exists(dataset)
            and catalog.load_table(dataset).metadata.current_snapshot_id
        )


@pytest.mark.parametrize(("database", "example_count"), [("sqlite", 20), ("postgres", 4)])
def test_any_interleaving_equals_the_serial_model(
    database, example_count, request, tmp_path, monkeypatch
):
    def create_machine():
        state = (
            request.getfixturevalue("postgres").create_database()
            if database == "postgres"
            else None
        )
        return Machine(tmp_path, state)

    monkeypatch.setattr(request_tracker, "_MAX_BACKOFF_SECONDS", 0)
    example_count = int(os.environ.get("ORCA_MODEL_EXAMPLES", example_count))
    with testing.watch(Actor.pause_at):
        run_state_machine_as_test(
            create_machine, settings=settings(max_examples=example_count, stateful_step_count=14)
        )
