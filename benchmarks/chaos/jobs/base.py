"""The interface of a job type, and a minimal orchestrator for the jobs that need one."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

from pyiceberg.catalog import Catalog

from benchmarks.chaos.journal import Journal
from orca_core import Lake
from orca_core.orchestrator import OrchestratorHooks, StepDefinition

NAMESPACES = ("chaos", "lake")
RETRY, RESUME, REEXECUTION, NEW_RUN = (
    "retry",
    "re-execution from failure",
    "re-execution",
    "new run",
)
_ENDED_RUNS_TOPIC = "ended_runs"


@dataclass(frozen=True)
class Environment:
    lake: Lake
    catalog: Catalog
    """Plain PyIceberg's, for the audit."""
    journal: Journal
    trigger_failpoint: Callable[[], None] = lambda: None

    def read_rows(self, dataset):
        return self.catalog.load_table(dataset).scan().to_arrow().to_pylist()


class Job:
    """Work that the supervisor runs in worker processes, until `plan_rerun` returns None."""

    weight = 1
    """The type's relative frequency."""
    failpoint_count: int
    """Approximately how many failpoints an attempt passes."""
    expected_errors = ()
    """The non-retryable errors that `plan_rerun` handles."""

    def __init__(self, index, random):
        self.name = f"{type(self).__name__}-{index}"

    @classmethod
    def create_tables(cls, environment):
        """Called once, before the first job."""

    def run_attempt(self, environment):
        """Runs in a worker. In a take-over, two workers run it at once."""
        raise NotImplementedError

    def plan_rerun(self, environment, random, has_returned, error_types):
        """Prepares the next attempt and returns its label, or returns None if the job is finished.

        Called when the job has no workers left. `has_returned` and `error_types` are the results
        of their `run_attempt` calls.
        """
        return None if has_returned else RETRY

    def catch_up(self, environment):
        """Called on one new job of each type, without faults, before the audit."""

    @classmethod
    def audit_tables(cls, environment, jobs, unfinished_jobs):
        """Returns an `AuditResult` for `jobs`, which are all of this type's, or None."""


@contextmanager
def open_attempt(lake, step, token, **options):
    attempt = lake.begin_attempt(step, token, **options)
    try:
        yield attempt.ctx
    except Exception as error:
        attempt.end("failed", str(error))
        raise
    attempt.end("succeeded")


class JournalHooks(OrchestratorHooks):
    def __init__(self, journal):
        self._journal = journal

    def has_run_ended(self, external_id):
        return bool(self._journal.read_events(_ENDED_RUNS_TOPIC, external_id=external_id))


class OrchestratedJob(Job):
    """One step on one table, with the kinds of rerun that an orchestrator has.

    Each attempt journals "starting", "started", "finishing" and "succeeded" under `dataset`.
    """

    dataset: str
    schema: object
    failpoint_count = 10
    reads_dataset = False
    hooks_class = JournalHooks
    reruns_after_failure = (RETRY, RESUME, REEXECUTION, NEW_RUN)

    def __init__(self, index, random):
        super().__init__(index, random)
        self.step_name = type(self).__name__
        self.token = self.run_group = self.external_id = f"{self.name}/0"
        self._launch_count = 0

    @classmethod
    def create_tables(cls, environment):
        environment.catalog.create_table(cls.dataset, cls.schema)

    def get_declared_datasets(self):
        """Returns the datasets that the step reads, and those that it writes."""
        return [self.dataset] if self.reads_dataset else [], [self.dataset]

    def run_step(self, environment, ctx):
        """The step's code. Its result is stored in the "succeeded" event."""
        raise NotImplementedError

    def run_attempt(self, environment):
        journal = environment.journal

        def record_event(event_type, **fields):
            journal.append_event(
                self.dataset, type=event_type, job=self.name, token=self.token, **fields
            )

        reads, writes = self.get_declared_datasets()
        step = StepDefinition(
            "orchestrated", self.step_name, reads=reads, writes=writes, external_id=self.external_id
        )
        record_event("starting")
        with open_attempt(
            environment.lake,
            step,
            self.token,
            run_group=self.run_group,
            hooks=self.hooks_class(journal),
        ) as ctx:
            record_event("started")
            result = self.run_step(environment, ctx)
            record_event("finishing")
        record_event("succeeded", result=result)
        environment.trigger_failpoint()

    def has_event(self, environment, event_type):
        return bool(
            environment.journal.read_events(self.dataset, type=event_type, token=self.token)
        )

    def choose_rerun(self, environment, random, error_types):
        """Returns the kind of rerun that follows a failure."""
        return random.choice(self.reruns_after_failure)

    def plan_rerun(self, environment, random, has_returned, error_types):
        if self.has_event(environment, "succeeded"):
            rerun = REEXECUTION if random.random() < 0.2 else None
        else:
            rerun = self.choose_rerun(environment, random, error_types)
        if rerun != RETRY:
            environment.journal.append_event(_ENDED_RUNS_TOPIC, external_id=self.external_id)
            self._launch_count += 1
            self.external_id = f"{self.name}/{self._launch_count}"
        if rerun in (REEXECUTION, NEW_RUN):
            self.token = self.external_id
        if rerun == NEW_RUN:
            self.run_group = self.token
        return rerun
