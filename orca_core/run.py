"""The lifecycle of runs and their attempts."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception, format_exception_only
from typing import TYPE_CHECKING, Any

from orca_core import logs
from orca_core.commit.finalization import finalize_attempt, finalize_table
from orca_core.ctx import Ctx
from orca_core.errors import StateUnavailable
from orca_core.model.identity import RunId, StepDefinition
from orca_core.model.summary import encode_list
from orca_core.orchestrator import OrchestratorHooks
from orca_core.recorder import Recorder
from orca_core.single_host import LocalDirectory
from orca_core.state import Connection, State, commit_store, pin_store, run_store
from orca_core.state.lease_store import Lease
from orca_core.state.recorder import SqlRecorder
from orca_core.state.run_store import Attempt, AttemptOutcome
from orca_core.validation import validate_string_list

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog


@dataclass(frozen=True)
class LakeResources:
    """Where a run's steps keep their tables, state and logs, and where they submit tasks."""

    catalog: Catalog
    state: State
    logs: Path | None
    tasks: Executor | None = None
    state_directory: LocalDirectory | None = None

    def create_ctx(
        self, step: StepDefinition, run: RunId, attempt: int, recorder: Recorder, **options: Any
    ) -> Ctx:
        log_directory = self.logs if run.number else None
        return Ctx(
            step.pipeline,
            run.number,
            step.name,
            step.partition,
            attempt,
            step.code,
            pinned={pin.table: pin.snapshot_id for pin in recorder.load_pins()},
            recorder=recorder,
            log_path=logs.attempt_log(
                step.pipeline, run.number, step.name, step.partition, attempt, log_directory
            ),
            runtime=self.tasks,
            partitions=encode_list(step.keys),
            declared_reads=step.reads,
            declared_writes=step.writes,
            declared_replaces=step.replaces,
            token=run.token,
            catalog=self.catalog,
            step_subset=step.subset,
            full_refresh=step.full_refresh,
            state_directory=self.state_directory if run.number else None,
            **options,
        )


class AttemptScope:
    """A recorded attempt, from its start to its outcome."""

    def __init__(
        self,
        resources: LakeResources,
        step: StepDefinition,
        lease: Lease,
        find_run: Callable[[Connection], RunId],
        run_group: str,
        hooks: OrchestratorHooks,
    ) -> None:
        def begin_attempt(db: Connection) -> SqlRecorder:
            attempt = run_store.begin_attempt(db, find_run(db), step, lease)
            if step.refresh_inputs:
                pin_store.refresh_pins(db, attempt, step.external_id)
            pins = pin_store.load_pins(db, attempt) if attempt.number > 1 else ([], [])
            return SqlRecorder(
                resources.state, lease, step, attempt, *pins, hooks.get_cancellation_reason
            )

        recorder = resources.state.write(begin_attempt)
        self._state, self._lease = resources.state, lease
        self._attempt: Attempt = recorder.attempt
        self.ctx = resources.create_ctx(
            step,
            self._attempt.run,
            self._attempt.number,
            recorder,
            hooks=hooks,
            started_at_us=self._attempt.started_at_us,
            run_group=run_group,
        )

    def finalize_table(self, dataset: str) -> None:
        """Call it when the attempt will make no more writes to `dataset`."""
        finalize_table(self.ctx, dataset)

    def end(self, outcome: AttemptOutcome, error: str = "") -> None:
        """Records the outcome. Success may first take a commit, and fails if that does."""
        if outcome == "succeeded":
            try:
                finalize_attempt(self.ctx)
            except BaseException as failure:
                self.record_failure(failure)
                raise
        if error:
            self.ctx.log_to_file(error)
        self._record_outcome(outcome, error)

    def record_failure(self, error: BaseException) -> None:
        self.ctx.log_to_file("".join(format_exception(error)))
        with suppress(StateUnavailable):
            self._record_outcome("failed", "".join(format_exception_only(error)).strip())

    def _record_outcome(self, outcome: AttemptOutcome, error: str) -> None:
        session = self.ctx.session

        def write_outcome(db: Connection) -> None:
            self._end_attempt(db, outcome, error)
            if outcome == "succeeded" and (session.tables or session.identity.is_rerun):
                commit_store.complete_commits(
                    db, self._attempt.step_id, self._attempt.number, session.followed_commits
                )

        self._state.write(write_outcome)

    def _end_attempt(self, db: Connection, outcome: AttemptOutcome, error: str) -> None:
        run_store.end_attempt(db, self._attempt, outcome, error)


class OrchestratedAttempt(AttemptScope):
    """An attempt in a run that an orchestrator spreads over processes. It has its own lease."""

    def __init__(
        self,
        resources: LakeResources,
        step: StepDefinition,
        token: str,
        run_group: str = "",
        hooks: OrchestratorHooks | None = None,
    ) -> None:
        lease = Lease(resources.state)

        def attach_to_run(db: Connection) -> RunId:
            lease.acquire_lease(db)
            return run_store.attach_to_run(db, token, step.pipeline)

        super().__init__(
            resources, step, lease, attach_to_run, run_group, hooks or OrchestratorHooks()
        )
        lease.start_heartbeat()

    def _record_outcome(self, outcome: AttemptOutcome, error: str) -> None:
        self._lease.stop_heartbeat()
        super()._record_outcome(outcome, error)

    def _end_attempt(self, db: Connection, outcome: AttemptOutcome, error: str) -> None:
        run_store.end_shared_attempt(db, self._attempt, outcome, error)
        self._lease.release_lease(db)


class Run:
    """A run that this process owns. `Lake.run` creates it."""

    def __init__(
        self,
        resources: LakeResources,
        pipeline: str,
        code: str,
        partitions: Sequence[str],
        run: RunId,
        lease: Lease | None,
        hooks: OrchestratorHooks | None = None,
        full_refresh: bool = False,
    ) -> None:
        self.pipeline = pipeline
        self.full_refresh = full_refresh
        self.code = code
        self.partitions = partitions
        self.number = run.number
        self.token = run.token
        self._resources = resources
        self._id = run
        self._lease = lease
        self._hooks = hooks or OrchestratorHooks()

    @contextmanager
    def step(
        self,
        name: str,
        partition: str = "",
        *,
        reads: Sequence[str] = (),
        writes: Sequence[str] = (),
        replaces: Sequence[str] = (),
    ) -> Iterator[Ctx]:
        """Runs one attempt of a step. Entering it again, in any process, starts the next attempt.

        Args:
            name: The step's name, which is the same in every attempt.
            partition: The step's partition key. If empty, the step has all of the run's keys.
            reads: The datasets that the step may read.
            writes: The datasets that it may write.
            replaces: The datasets in which `tables.append` replaces the step's partitions.

        Yields:
            The attempt's `Ctx`, for the functions of `orca_core.tables`.

        Raises:
            Fenced: The run has ended, or another process has taken it over.
        """
        step = StepDefinition(
            self.pipeline,
            name,
            partition,
            [partition] if partition else self.partitions,
            self.code,
            validate_string_list("reads", reads),
            validate_string_list("writes", writes),
            validate_string_list("replaces", replaces),
            full_refresh=self.full_refresh,
        )
        if self._lease is None:
            yield self._resources.create_ctx(step, self._id, 1, Recorder())
            return
        scope = AttemptScope(
            self._resources, step, self._lease, lambda _: self._id, "", self._hooks
        )
        try:
            yield scope.ctx
        except BaseException as error:
            scope.record_failure(error)
            raise
        scope.end("succeeded")


@contextmanager
def open_run(
    resources: LakeResources,
    pipeline: str,
    key: str | None = None,
    code: str = "",
    partitions: Sequence[str] = (),
    hooks: OrchestratorHooks | None = None,
    full_refresh: bool = False,
) -> Iterator[Run]:
    """Acquires a run, and sends its heartbeats until the block ends."""
    state = resources.state
    lease = Lease(state)
    run = state.write(lambda db: run_store.acquire_run(db, pipeline, key, lease))
    lease.start_heartbeat()
    try:
        yield Run(resources, pipeline, code, partitions, run, lease, hooks, full_refresh)
    except BaseException:
        with suppress(StateUnavailable):
            state.write(lambda db: run_store.release_run(db, run, lease, failed=True))
        raise
    else:
        state.write(lambda db: run_store.release_run(db, run, lease, failed=False))
    finally:
        lease.stop_heartbeat()
