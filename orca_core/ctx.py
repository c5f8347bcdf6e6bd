"""`Ctx`: the identity of an attempt, its reads and commits, and its fence."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from orca_core.commit.session import CommitSession
from orca_core.errors import UndeclaredDataset
from orca_core.logs import AttemptLogger
from orca_core.model.identity import AttemptIdentity
from orca_core.model.snapshots import TableSnapshot
from orca_core.model.summary import decode_list, encode_list, get_property
from orca_core.orchestrator import OrchestratorHooks
from orca_core.recorder import Recorder
from orca_core.validation import suggest_name

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from pyiceberg.catalog import Catalog
    from pyiceberg.table import Table

    from orca_core.single_host import LocalDirectory


class Ctx:
    """One attempt of a step. `Run.step` creates it; build one directly to unit-test a step.

    Attributes:
        pipeline: The pipeline's name.
        run: The run's number. 0 for an in-memory run, whose commits are never recognised.
        step: The step's name.
        partition: The step's partition key. Empty for a gather step.
        attempt: The attempt's number, from 1.
        code: The version of the step's code.
        pinned: Maps a table location to the snapshot that an earlier attempt read.
        recorder: Records the attempt's reads and commits.
        log_path: The attempt's log file, or an empty string.
        partitions: The keys of the step's commits, joined by commas. `keys` has them as a list.
        declared_reads: The datasets that the step may read.
        declared_writes: The datasets that it may write, including `declared_replaces`.
        declared_replaces: The datasets in which an append replaces the step's partitions.
        token: Distinguishes this run from another that had its number.
        catalog: The catalog in which dataset names are resolved.
    """

    def __init__(
        self,
        pipeline: str,
        run: int,
        step: str,
        partition: str,
        attempt: int = 1,
        code: str = "",
        pinned: dict[str, int] | None = None,
        recorder: Recorder | None = None,
        log_path: str = "",
        runtime: Executor | None = None,
        runtime_tasks: str = "",
        partitions: str = "",
        declared_reads: Sequence[str] = (),
        declared_writes: Sequence[str] = (),
        declared_replaces: Sequence[str] = (),
        token: str = "",
        *,
        catalog: Catalog | None = None,
        hooks: OrchestratorHooks | None = None,
        started_at_us: int = 0,
        run_group: str = "",
        step_subset: str = "",
        state_directory: LocalDirectory | None = None,
        full_refresh: bool = False,
    ) -> None:
        self.pipeline, self.run, self.token = pipeline, run, token
        self.step, self.partition, self.attempt, self.code = step, partition, attempt, code
        self.partitions = partitions or encode_list([partition] if partition else [])
        self.pinned = {} if pinned is None else pinned
        self.recorder = recorder or Recorder()
        self.log_path = log_path
        self.declared_reads = list(declared_reads)
        self.declared_writes = list(dict.fromkeys([*declared_writes, *declared_replaces]))
        self.declared_replaces = list(declared_replaces)
        self.catalog = catalog
        self._runtime, self._runtime_tasks = runtime, runtime_tasks
        identity = AttemptIdentity(
            pipeline=self.pipeline,
            run=self.run,
            token=self.token,
            run_group=run_group or self.token,
            step=self.step,
            step_subset=step_subset,
            partition=self.partition,
            keys=tuple(self.keys),
            attempt=self.attempt,
            code=self.code,
            started_at_us=started_at_us,
        )
        hooks = hooks or OrchestratorHooks()
        tag = f"{self.step} {self.partition}" if self.partition else self.step
        logger = AttemptLogger(tag, self.log_path, hooks.log_message)
        self.session = CommitSession(
            identity, self.recorder, hooks, logger, self.pinned, state_directory, full_refresh
        )

    def __repr__(self) -> str:
        return str(self.session.identity)

    @property
    def runtime(self) -> Executor | None:
        """The executor for the step's tasks, if it has one."""
        return self._runtime or self.session.hooks.get_runtime()

    @property
    def runtime_tasks(self) -> str:
        """The name of the class of `runtime`, or an empty string."""
        return self._runtime_tasks or (type(self.runtime).__name__ if self.runtime else "")

    @property
    def keys(self) -> list[str]:
        """The step's partition keys."""
        return decode_list(self.partitions)

    @property
    def reads(self) -> list[TableSnapshot]:
        """The snapshots that this attempt has read."""
        return self.session.reads

    @property
    def commits(self) -> list[TableSnapshot]:
        """The snapshots that this attempt has committed or recognised."""
        return self.session.commits

    def log(self, msg: str) -> None:
        """Prints `msg` with the step and partition, and appends it to the attempt's log file."""
        self.session.logger.log_message(msg)

    def log_to_file(self, msg: str) -> None:
        """Appends `msg` to the attempt's log file, if it has one."""
        self.session.logger.log_to_file(msg)

    def pin(self, table: str, current: int, dataset: str = "") -> int:
        """Returns the snapshot to read at location `table`: an earlier attempt's, or `current`."""
        pin = self.session.get_pin(table, dataset) or TableSnapshot(table, current, dataset)
        return self.session.record_read(pin).snapshot_id

    def fence(self) -> None:
        """Raises `Fenced` unless this attempt may still commit."""
        self.recorder.fence()

    def committed(self, table: str, snapshot_id: int, dataset: str = "") -> None:
        """Records that this attempt committed or recognised `snapshot_id` at location `table`."""
        self.session.record_commits([(TableSnapshot(table, snapshot_id, dataset), None)])
        self.session.commit_counts[table] += 1

    def commits_to(self, table: str) -> int:
        """Returns how many writes this attempt has made to the table at location `table`."""
        return self.session.commit_counts[table]

    def check_declared(self, dataset: str, write: bool) -> None:
        """Raises `UndeclaredDataset` unless the step declared `dataset`, or it is empty."""
        declared = self.declared_writes if write else self.declared_reads
        is_required = self.session.hooks.requires_declarations
        if dataset and dataset not in declared and is_required and not self.session.checked_tables:
            parameter = "writes" if write else "reads"
            hint = self.session.hooks.format_declaration_hint(dataset, parameter)
            raise UndeclaredDataset(
                f"{self} {parameter} {dataset} without declaring it. "
                f"{hint}{suggest_name(dataset, declared)}"
            )

    def declare_dataset(self, dataset: str, *, write: bool) -> None:
        """Declares a dataset whose name isn't known until the step runs."""
        declared = self.declared_writes if write else self.declared_reads
        if dataset not in declared:
            declared.append(dataset)

    def create_check_ctx(self, staged_tables: Mapping[str, Table]) -> Ctx:
        """Returns a read-only context that sees `staged_tables` and the step's other pins."""
        written = {*self.declared_writes, *staged_tables}
        pins = (*self.recorder.load_pins(), *self.reads)
        ctx = Ctx(
            self.pipeline,
            self.run,
            self.step,
            self.partition,
            self.attempt,
            self.code,
            {pin.table: pin.snapshot_id for pin in pins if pin.dataset not in written},
            log_path=self.log_path,
            runtime=self._runtime,
            partitions=self.partitions,
            catalog=self.catalog,
            hooks=self.session.hooks,
        )
        ctx.session.checked_tables = staged_tables
        return ctx

    def replaces(self, dataset: str) -> bool:
        """Returns whether the step declared that it replaces its partitions of `dataset`."""
        return dataset in self.declared_replaces

    def summary(self, table: str) -> dict[str, str]:
        """Returns the summary properties of this step's next commit at location `table`."""
        return self.session.build_summary(table).to_properties(include_operation_type=False)

    def same_run(self, summary: Mapping[str, str]) -> bool:
        """Returns whether any step of this run committed the snapshot that has `summary`."""
        token = get_property(summary, "token")
        return (
            self.run != 0
            and get_property(summary, "run") == str(self.run)
            and get_property(summary, "pipeline") == self.pipeline
            and (not token or not self.token or token == self.token)
        )

    def made(self, table: str, summary: Mapping[str, str]) -> bool:
        """Returns whether `summary` is that of this step's next commit at location `table`."""
        return (
            self.same_run(summary)
            and get_property(summary, "step") == self.step
            and get_property(summary, "partition") == self.partition
            and get_property(summary, "commit_number") == str(self.commits_to(table))
        )
