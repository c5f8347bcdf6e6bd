"""No rerun of a nondeterministic step loses or duplicates a row, and every step can finish.

`workloads.py` has the steps and their oracles. `ORCA_MODEL_EXAMPLES` lengthens the search.
"""

import os
import sys
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from orca_core import Lake, testing
from orca_core.commit import prior_commits, request_tracker
from orca_core.errors import CannotSupersede, ConcurrentWrite, Fenced, PinGone, RerunMismatch
from orca_core.testing import Point
from tests.core.guarantees.actors import END, Actor
from tests.core.guarantees.workloads import WORKLOADS
from tests.support.rows import read_rows
from tests.support.steps import TABLE, InjectedError, age_heartbeats, run_attempt

RETURNED = "returned"
"""The step's code has finished, and its success is not yet recorded."""

indexes = st.integers(0, 2)
row_counts = st.sampled_from([1, 0, 3])
points = st.sampled_from([Point.COMMITTED, Point.RECORDED, RETURNED, *Point])
targets = st.just(END) | points
rerun_kinds = st.sampled_from(["retry", "re-execution", "new run"])
interruptions = {
    "point": points,
    "crash": st.booleans(),
    "kind": rerun_kinds,
    "row_count": row_counts,
    "until": targets,
    "redeliver": st.booleans(),
}


@dataclass(eq=False)
class RunGroup:
    """A run and its re-executions."""

    number: int
    runs: list = field(default_factory=list)
    is_expired: bool = False
    """Maintenance ran after one of its attempts succeeded, so its snapshots may be deleted."""

    @property
    def token(self):
        return self.runs[0].token

    @property
    def attempts(self):
        return [attempt for run in self.runs for attempt in run.attempts]


@dataclass(eq=False)
class Run:
    number: int
    group: RunGroup
    attempts: list = field(default_factory=list)

    @property
    def token(self):
        return f"run {self.number}"

    @property
    def has_succeeded(self):
        return self.attempts[-1].has_succeeded


class Attempt(Actor):
    def __init__(self, machine, run, on_rerun):
        super().__init__(self._run_step)
        self._machine, self.owner = machine, run
        self.on_rerun = on_rerun or machine.workload.on_rerun
        self.number = sum(len(group.attempts) for group in machine.groups) + 1
        self.commit_count, self.group_count = len(machine.workload.commits), len(machine.groups)
        self.batch, self.is_final = (), False

    @property
    def has_succeeded(self):
        return self.point == END and not self.error

    def _run_step(self):
        run, machine = self.owner, self._machine
        options = {"run_group": run.group.token, "on_rerun": self.on_rerun}
        with run_attempt(machine.lake, run.token, **options) as ctx:
            machine.workload.run_step(ctx, self)
            self.pause_at(RETURNED)


class RerunMachine(RuleBasedStateMachine):
    def __init__(self, directory, workload):
        super().__init__()
        self.lake = Lake(tempfile.mkdtemp(dir=directory), stale_after=3600)
        self.workload = WORKLOADS[workload]()
        self.groups, self.paused, self.run_count = [], [], 0
        self._metadata_location, self._rows = None, []

    def teardown(self):
        try:
            if sys.exception() is None:
                self.check_progress()
        finally:
            for attempt in self.paused:
                attempt.crash_until_end()
            self.lake.close()

    @initialize(**interruptions)
    def interrupt_first_run(self, **options):
        self.interrupt_run(**options)

    @rule(**interruptions)
    def interrupt_run(self, point, crash, kind, row_count=1, until=END, redeliver=True):
        """Starts a run, crashes or pauses it at `point`, and starts its successor."""
        self.start_run(3, point)
        if crash and self.groups[-1].attempts[-1] in self.paused:
            self.crash_attempt(0)
        self.rerun_step(0, kind, row_count, until, redeliver)

    @rule(row_count=row_counts, until=targets)
    def start_run(self, row_count=1, until=END):
        self.workload.grow_source(row_count)
        self.groups.append(RunGroup(len(self.groups) + 1))
        run = self._add_run(self.groups[-1])
        self.workload.prepare_run(self.lake, run)
        self._start_attempt(run, until)

    @rule(
        index=indexes,
        kind=rerun_kinds,
        row_count=row_counts,
        until=targets,
        redeliver=st.booleans(),
    )
    def rerun_step(self, index, kind, row_count=1, until=END, redeliver=True):
        """A retry of a paused attempt is a take-over, and one of a failed run resumes it."""
        if kind == "new run":
            self.start_run(row_count, until)
            return
        self.workload.grow_source(row_count)
        group = self.groups[-1 - index % len(self.groups)]
        run = group.runs[-1]
        paused = [attempt for attempt in group.attempts if attempt in self.paused]
        for attempt in paused if redeliver else ():
            self.workload.expire_leases(attempt)
        # An orchestrator re-executes only a run that has ended with an unambiguous outcome.
        is_ambiguous = any(a.has_succeeded for a in run.attempts) and not run.has_succeeded
        if not paused and not is_ambiguous and (kind == "re-execution" or run.has_succeeded):
            run = self._add_run(group)
        self._start_attempt(run, until)

    @precondition(lambda self: self.paused)
    @rule(index=indexes, until=targets)
    def resume_attempt(self, index, until=END):
        self._advance_attempt(self.paused[-1 - index % len(self.paused)], until)

    @precondition(lambda self: self.paused)
    @rule(index=indexes)
    def crash_attempt(self, index):
        self._advance_attempt(self.paused[-1 - index % len(self.paused)], END, crash=True)

    @rule()
    def compact_and_expire(self):
        if self.lake.catalog.table_exists(TABLE):
            self.lake.maintain(TABLE, keep=timedelta(0), orphan_age=timedelta(0))
            for group in self.groups:
                group.is_expired |= any(attempt.has_succeeded for attempt in group.attempts)
            self.workload.check_rows(self._read_rows())

    def check_progress(self):
        """Without faults, each failed run ends within 3 retries, and then a new run succeeds."""
        while self.paused:
            self.resume_attempt(0)
        for group in reversed(self.groups):
            run, remedy = group.runs[-1], self.workload.mismatch_remedy
            for _ in range(3):
                error = run.attempts[-1].error
                if isinstance(error, RerunMismatch) and remedy:
                    self._start_attempt(run, END, remedy)
                elif isinstance(error, InjectedError | ConcurrentWrite):
                    self._start_attempt(run, END, run.attempts[-1].on_rerun)
            assert not isinstance(run.attempts[-1].error, ConcurrentWrite), "retries never succeed"
        self.start_run(1, Point.LOADED)
        [attempt] = self.paused
        attempt.is_final = True
        self.resume_attempt(0)
        assert attempt.has_succeeded, attempt.error

    def _add_run(self, group):
        self.run_count += 1
        group.runs.append(Run(self.run_count, group))
        return group.runs[-1]

    def _start_attempt(self, run, until, on_rerun=None):
        attempt = Attempt(self, run, on_rerun)
        run.attempts.append(attempt)
        self.paused.append(attempt)
        self._advance_attempt(attempt, until)

    def _advance_attempt(self, attempt, until, crash=False):
        workload = self.workload
        while True:
            attempt.run_to_next_point(crash)
            if attempt.point == Point.COMMITTED:
                workload.commits.append((attempt, attempt.batch))
            elif attempt.point == Point.RECORDED:
                workload.acknowledgements.append((attempt, attempt.batch))
            workload.check_rows(self._read_rows())
            if attempt.point == END:
                self.paused.remove(attempt)
                self._check_outcome(attempt)
            if attempt.point in (until, END):
                return

    def _check_outcome(self, attempt):
        run = attempt.owner
        is_taken_over = attempt is not run.attempts[-1]
        if not attempt.error:
            if not is_taken_over:
                self.workload.check_success(attempt, self._read_rows())
            return
        expected = (InjectedError, *self.workload.get_expected_errors(attempt))
        if is_taken_over:
            expected += (Fenced, RerunMismatch)
        if run.group.is_expired:
            expected += (CannotSupersede, PinGone)
        if not isinstance(attempt.error, expected):
            raise attempt.error

    def _read_rows(self):
        catalog = self.lake.catalog
        if self._metadata_location or catalog.table_exists(TABLE):
            location = catalog.load_table(TABLE).metadata_location
            if location != self._metadata_location:
                rows = sorted((row["k"], row["v"]) for row in read_rows(self.lake, TABLE))
                self._metadata_location, self._rows = location, rows
        return self._rows


@pytest.fixture
def create_machine(tmp_path, monkeypatch):
    machines = []

    def create(workload):
        machines.append(RerunMachine(tmp_path, workload))
        return machines[-1]

    def send_heartbeats(_):
        """A writer that polls for a paused attempt's heartbeat gets it without the delay."""
        age_heartbeats(machines[-1].lake, -1)

    monkeypatch.setattr(request_tracker, "_MAX_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(prior_commits, "time", SimpleNamespace(sleep=send_heartbeats))
    with testing.watch(Actor.pause_at):
        yield create


@pytest.mark.parametrize("workload", WORKLOADS)
def test_random_reruns_equal_a_serial_order(workload, create_machine):
    example_count = int(os.environ.get("ORCA_MODEL_EXAMPLES", 3))
    run_state_machine_as_test(
        seed(workload)(lambda: create_machine(workload)),
        settings=settings(max_examples=example_count, stateful_step_count=6),
    )


def bind_interruption(point, kind, *, crash=True, **options):
    return lambda machine: machine.interrupt_run(point, crash, kind, **options)


def bind_rule(method, *arguments):
    return lambda machine: method(machine, *arguments)


start, rerun = RerunMachine.start_run, RerunMachine.rerun_step
resume, crash = RerunMachine.resume_attempt, RerunMachine.crash_attempt

SCENARIOS = {
    "source_grows_after_acknowledgement": ("cursor", bind_interruption(Point.RECORDED, "retry")),
    "cursor_advances_before_failure": ("cursor", bind_interruption(RETURNED, "retry")),
    "new_run_follows_failure": ("cursor", bind_interruption(Point.COMMITTED, "new run")),
    "paused_writer_returns_after_supersession": (
        "cursor",
        bind_interruption(Point.COMMITTED, "retry", crash=False, redeliver=False),
    ),
    "paused_writer_returns_before_supersession": (
        "cursor",
        bind_interruption(
            Point.COMMITTED, "retry", crash=False, redeliver=False, until=Point.PLANNED
        ),
        bind_rule(resume, 1),
    ),
    "older_run_resumes_after_newer_run_fails": (
        "cursor",
        bind_interruption(Point.LOADED, "new run", until=Point.COMMITTED),
        bind_rule(crash, 0),
        bind_rule(rerun, 1, "retry"),
    ),
    "superseding_commit_holds_acknowledged_rows": (
        "cursor",
        bind_interruption(Point.RECORDED, "retry", crash=False, until=Point.COMMITTED),
        bind_rule(crash, 0),
        bind_rule(resume, 0),
    ),
    "batch_is_redelivered_after_another_run": (
        "cursor",
        bind_interruption(Point.COMMITTED, "new run", crash=False, until=Point.LOADED),
        bind_rule(crash, 1),
        bind_rule(resume, 0),
        bind_rule(start),
    ),
    "retry_continues_at_second_batch": (
        "batches",
        bind_interruption(RETURNED, "retry", row_count=2),
    ),
    "unacknowledged_load_is_superseded": ("load_time", bind_interruption(Point.COMMITTED, "retry")),
    "increments_overlap": (
        "counter_upsert",
        bind_interruption(Point.FENCED, "new run", crash=False),
    ),
    "increment_is_re_executed": (
        "counter_replace",
        bind_interruption(Point.RECORDED, "re-execution"),
    ),
    "increment_is_retried_after_another": (
        "counter_upsert",
        bind_interruption(Point.COMMITTED, "new run"),
    ),
    "watermarks_overlap": ("watermark", bind_interruption(Point.WRITTEN, "new run", crash=False)),
    "replace_has_a_dependent": (
        "read_and_replace",
        bind_interruption(Point.RECORDED, "new run"),
        bind_rule(RerunMachine.compact_and_expire),
    ),
    "older_writes_commit_last": (
        "ordered_writes",
        bind_interruption(Point.FENCED, "new run", crash=False),
        bind_rule(resume, 0),
        bind_interruption(Point.FENCED, "new run", crash=False),
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_rare_interleaving_equals_a_serial_order(name, create_machine):
    """Covers the rules that a short random search doesn't reliably reach."""
    workload, *actions = SCENARIOS[name]
    machine = create_machine(workload)
    try:
        for action in actions:
            action(machine)
    finally:
        machine.teardown()
