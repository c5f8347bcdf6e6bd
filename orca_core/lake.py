"""`Lake`: a catalog and a state database, and the runs on them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from orca_core.errors import InvalidOption
from orca_core.maintenance.options import (
    EnvironmentDropReport,
    EnvironmentInfo,
    MaintenanceArguments,
    MaintenanceOptions,
    MaintenanceReport,
    UndoReport,
)
from orca_core.model.environment import Environment, resolve_environment
from orca_core.model.identity import RunId, StepDefinition
from orca_core.state import Connection, State, commit_store, run_store
from orca_core.state.environment_state import EnvironmentState, MissingEnvironmentError
from orca_core.validation import validate_snapshot_id, validate_string_list

if TYPE_CHECKING:
    import pyarrow as pa
    from pyiceberg.catalog import Catalog
    from pyiceberg.expressions import BooleanExpression

    from orca_core.inspection.description import TableDescription
    from orca_core.inspection.table_diff import TableDiff
    from orca_core.inspection.time_travel import AsOf
    from orca_core.lineage.rebuild import Rebuilt
    from orca_core.maintenance.drop_table import DropReport
    from orca_core.model.commits import Outcome
    from orca_core.orchestrator import LocationRegistry, OrchestratorHooks
    from orca_core.run import LakeResources, OrchestratedAttempt, Run


def find_home(home: str | os.PathLike[str] | None) -> Path:
    return Path(home or os.environ.get("ORCA_HOME") or ".orca").expanduser().absolute()


class Lake:
    """A catalog of Iceberg tables, and the state database that records the steps run on them.

    Args:
        home: The directory for whichever of `catalog` and `state` is omitted, and for the logs
            unless `$ORCA_LOGS` is set. By default `$ORCA_HOME`, or else `./.orca`.
        catalog: A PyIceberg catalog. By default, an embedded SQL catalog in `home`.
        state: The SQLAlchemy URL of a SQLite or Postgres database. By default, a file in `home`.
        stale_after: The seconds without a heartbeat after which a process counts as dead.
        create: If False, a lake that doesn't exist is an error.
        environment: The name of a development copy of the lake, which reads production's tables
            and never changes them. By default `$ORCA_ENVIRONMENT`. An empty name is production.

    Raises:
        InvalidOption: `state`, `stale_after` or `environment` is invalid.
        NewerState: A later release has migrated the state database.
        StateUnavailable: The state database didn't respond.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        catalog: Catalog | None = None,
        state: str | None = None,
        stale_after: float = 30,
        create: bool = True,
        environment: str | None = None,
    ) -> None:
        self.home = find_home(home)
        self._external_catalog = catalog
        self.has_embedded_catalog = catalog is None
        uses_home = bool(home) or catalog is None or state is None
        logs = os.environ.get("ORCA_LOGS") or (self.home / "logs" if uses_home else None)
        self._production_logs = Path(logs).absolute() if logs else None
        self._production_state = state or self.home / "state.db"
        self._home_argument = self.home if uses_home else None
        self._environment = resolve_environment(environment)
        self.environment = self._environment.name if self._environment else None
        self.logs = self._get_log_directory(self._environment)
        self.state = (
            EnvironmentState(self._production_state, self._environment, stale_after, create=create)
            if self._environment
            else State(self._production_state, stale_after, create=create)
        )

    @cached_property
    def catalog(self) -> Catalog:
        """The PyIceberg catalog. In an environment, its tables take the place of production's."""
        if self._environment is None:
            return self.production_catalog
        from orca_core.iceberg.environment_catalog import EnvironmentCatalog

        return EnvironmentCatalog(self.production_catalog, self._environment)

    @cached_property
    def production_catalog(self) -> Catalog:
        """The PyIceberg catalog as production sees it, whichever environment this is."""
        if self._external_catalog is not None:
            from orca_core.iceberg.catalogs import extend_catalog

            return extend_catalog(self._external_catalog)
        # Lineage needs only the state database, and starts faster without PyIceberg.
        from orca_core.iceberg import catalogs

        return catalogs.open_embedded_catalog(self.home)

    @contextmanager
    def run(
        self,
        pipeline: str,
        key: str | None = None,
        *,
        code: str = "",
        partitions: Sequence[str] = (),
        in_memory: bool = False,
        tasks: Executor | None = None,
        full_refresh: bool = False,
    ) -> Iterator[Run]:
        """Resumes the pipeline's unfinished run with this key, or else starts a new one.

        Args:
            pipeline: The pipeline's name.
            key: Identifies the run for resuming. A run with no key is always new.
            code: The version of the steps' code, which lineage records.
            partitions: The partition keys of the steps that name no partition.
            in_memory: If True, nothing is recorded, pinned or recognised.
            tasks: The executor that steps get as `ctx.runtime`.
            full_refresh: If True, steps ignore checkpoints and offsets, and replace their outputs.

        Yields:
            The run, whose `step` method starts attempts.

        Raises:
            RunBusy: Another live process owns the run.
        """
        from orca_core.run import Run, open_run

        keys = validate_string_list("partitions", partitions)
        resources = self.open_resources(tasks)
        if in_memory:
            run_id = RunId(0, "")
            yield Run(resources, pipeline, code, keys, run_id, None, full_refresh=full_refresh)
            return
        run_key = None if key is None else str(key)
        with open_run(resources, pipeline, run_key, code, keys, full_refresh=full_refresh) as run:
            yield run

    def begin_attempt(
        self,
        step: StepDefinition,
        token: str,
        *,
        run_group: str = "",
        hooks: OrchestratorHooks | None = None,
    ) -> OrchestratedAttempt:
        """Starts a step's next attempt in the orchestrator's run `token`.

        A run and its re-executions share a `run_group`, which is by default the token.
        """
        from orca_core.run import OrchestratedAttempt

        return OrchestratedAttempt(self.open_resources(), step, token, run_group, hooks)

    def open_resources(self, tasks: Executor | None = None) -> LakeResources:
        """Returns what runs need, after checking that this host may use the lake."""
        from orca_core import single_host
        from orca_core.iceberg.environment_catalog import EnvironmentCatalog
        from orca_core.run import LakeResources

        state_directory = single_host.check_lake(self.state, self.catalog)
        if isinstance(self.catalog, EnvironmentCatalog):
            self.catalog.register_environment()
        return LakeResources(self.catalog, self.state, self.logs, tasks, state_directory)

    def check_single_host(self, registry: LocationRegistry) -> None:
        """Raises `InvalidOption` if `registry` shows another host's copy of a local component."""
        from orca_core import single_host

        directories = single_host.find_local_directories(self.state, self.catalog)
        single_host.check_single_host(directories, registry)

    def declare_pipelines(
        self, pipelines: Mapping[str, tuple[Sequence[str], Sequence[str]]]
    ) -> None:
        """Records what pipelines read and write, before their steps have run."""

        def declare_datasets(db: Connection) -> None:
            for pipeline, (read, written) in sorted(pipelines.items()):
                run_store.declare_datasets(db, pipeline, read, written)

        self.state.write(declare_datasets)

    def read(
        self,
        dataset: str,
        *,
        columns: Sequence[str] | None = None,
        where: str | BooleanExpression | None = None,
        limit: int | None = None,
        as_of: AsOf | None = None,
        rejected: int | str | None = None,
    ) -> pa.Table:
        """Reads a table outside any step, so that nothing is pinned or recorded.

        Args:
            dataset: The table to read.
            columns: The columns to read. By default, all.
            where: A row filter, as SQL text or as a PyIceberg expression.
            limit: The maximum row count. No data file is opened once it is reached.
            as_of: A snapshot id, a run or a time. By default, the current snapshot.
            rejected: Reads instead the rows of this run that a blocking check rejected.

        Returns:
            The rows, as an Arrow table.

        Raises:
            NoSuchDataset: The table doesn't exist.
            InvalidOption: `where` is invalid, `as_of` is unknown or ambiguous, or the run has no
                rejected rows.
            PinGone: The snapshot of `as_of` has been expired.
            SchemaMismatch: `columns` names a column that the table lacks.
        """
        from orca_core.inspection.rows import read_rows

        return read_rows(self.catalog, self.state, dataset, columns, where, limit, as_of, rejected)

    def describe(self, dataset: str) -> TableDescription:
        """Returns a table's schema, layout, size, health, checkpoints and last commit.

        Raises:
            NoSuchDataset: The table doesn't exist.
        """
        from orca_core.inspection.description import describe_table

        return describe_table(self.catalog, self.state, dataset)

    def diff(
        self,
        dataset: str,
        *,
        from_: AsOf | None = None,
        to: AsOf | None = None,
        key: Sequence[str] | None = None,
        limit: int = 5,
        tasks: Executor | None = None,
    ) -> TableDiff:
        """Compares two versions of a table, and reads only the data files that differ.

        Args:
            dataset: The table to compare.
            from_: The old version, like `as_of` of `read`. In an environment, the default is
                production's table.
            to: The new version. By default, the current snapshot.
            key: The columns that identify a row. By default, the table's identifier fields.
            limit: The maximum number of sample rows for each type of change.
            tasks: The executor that reads each partition's files.

        Returns:
            The changes of the schema and of each partition's rows.

        Raises:
            NoSuchDataset: The table doesn't exist.
            InvalidOption: A version is unknown or ambiguous, or `from_` is omitted in production.
            PinGone: A version's snapshot has been expired.
            SchemaMismatch: A version lacks a column of `key`.
        """
        from orca_core.inspection.table_diff import diff_table

        catalogs = self.catalog, self.production_catalog
        return diff_table(*catalogs, self.state, dataset, from_, to, key, limit, tasks)

    def rename(self, dataset: str, new_dataset: str) -> None:
        """Renames a table, which keeps its files, lineage, pins, checkpoints and owner.

        It is idempotent, so repeat it after a crash.

        Args:
            dataset: The table's name.
            new_dataset: Its new name. The namespace is created if necessary.

        Raises:
            NoSuchDataset: The table doesn't exist.
            InvalidOption: `new_dataset` is invalid or is another table's name.
            RunBusy: A running step has read or written the table.
            UnsupportedTable: This lake is an environment.
        """
        from orca_core.maintenance.rename_table import rename_table

        rename_table(self.open_resources(), dataset, new_dataset)

    def drop(self, dataset: str, *, purge: bool = False, dry_run: bool = False) -> DropReport:
        """Removes a table from the catalog. Its lineage stays. It is idempotent.

        Args:
            dataset: The table to drop.
            purge: If True, also deletes its files, except a user's and those of other tables.
            dry_run: If True, makes every check and changes nothing.

        Returns:
            What depends on the table, and the files that were deleted.

        Raises:
            NoSuchDataset: The table doesn't exist, and no drop has left files of it.
            RunBusy: A running step has read or written the table.
            UnsupportedTable: The table is production's and this lake is an environment, or
                `purge` is set and the table's `gc.enabled` is false.
        """
        from orca_core.maintenance.drop_table import drop_table

        return drop_table(self.open_resources(), dataset, purge, dry_run)

    def set_checkpoint(self, dataset: str, value: object, *, partition: str = "") -> Outcome:
        """Sets or clears a checkpoint, in a commit without rows that `undo` can revert.

        Args:
            dataset: The table whose checkpoint it is.
            value: A JSON value, a date or a datetime. None clears the checkpoint.
            partition: The partition key, if the steps that write the table have one.

        Returns:
            The commit's outcome.

        Raises:
            NoSuchDataset: The table doesn't exist.
            InvalidOption: `value` can't be a checkpoint.
        """
        from orca_core.maintenance.checkpoint_reset import reset_checkpoint

        return reset_checkpoint(self.open_resources(), dataset, value, partition)

    def rebuild(self) -> Rebuilt:
        """Restores lineage from the summaries of the remaining snapshots. It is idempotent."""
        from orca_core.lineage.rebuild import rebuild

        return rebuild(self.catalog, self.state)

    def settle(self, dataset: str, snapshot: int, *, made: bool) -> None:
        """Resolves a `CannotTell` error.

        Args:
            dataset: The dataset that the error names.
            snapshot: The snapshot that it names.
            made: Whether that commit's rows are in the table.

        Raises:
            InvalidOption: Orca has no record of that snapshot.
        """
        from orca_core.commit.checkpoints import settle_checkpoints
        from orca_core.iceberg.table_lookup import find_table

        snapshot = validate_snapshot_id("snapshot", snapshot)
        table = find_table(self.catalog, dataset)
        has_checkpoints = table is not None and settle_checkpoints(table, snapshot, made)
        # A checkpoint outlives the state database's record of its commit.
        with suppress(InvalidOption) if has_checkpoints else nullcontext():
            self.state.write(lambda db: commit_store.settle_commit(db, dataset, snapshot, made))

    def maintain(self, dataset: str, **options: Unpack[MaintenanceArguments]) -> MaintenanceReport:
        """Compacts small files, expires old snapshots, and deletes the files that nothing uses.

        Args:
            dataset: The table to maintain.
            **options: The fields of `orca_core.maintenance.options.MaintenanceOptions`.

        Returns:
            What was done or, in a dry run, what would be.

        Raises:
            NoSuchDataset: The table doesn't exist.
            InvalidOption: An option or a retention property of the table is invalid.
        """
        from orca_core.maintenance.runner import MaintenanceRunner

        parsed = MaintenanceOptions.from_arguments(options)
        return MaintenanceRunner(self.open_resources(parsed.tasks), parsed).maintain(dataset)

    def maintain_tables(
        self, datasets: Sequence[str], options: MaintenanceOptions
    ) -> Iterator[MaintenanceReport]:
        """Maintains `datasets`, or else every table that Orca writes, and continues past errors."""
        from orca_core.maintenance.runner import MaintenanceRunner

        return MaintenanceRunner(self.open_resources(options.tasks), options).maintain_tables(
            datasets
        )

    def undo(self, run: int | str, *, dry_run: bool = False) -> UndoReport:
        """Reverts a run's commits: removes the rows that it added, and restores those it replaced.

        Args:
            run: Orca's run number or Dagster's run id.
            dry_run: If True, makes every check and changes nothing.

        Returns:
            The change to each table.

        Raises:
            CannotUndo: The run is still running, or a later commit depends on its rows.
        """
        from orca_core.maintenance.undo import undo_run

        return undo_run(self.open_resources(), run, dry_run)

    def open_environment(self, name: str | None, *, create: bool = False) -> Lake:
        """Opens another environment of this lake.

        Args:
            name: The environment's name, or None for production.
            create: If False, an environment that has no state yet is an error.

        Returns:
            A lake that the caller should close.

        Raises:
            InvalidOption: `name` is invalid, or the environment doesn't exist.
        """
        state = self._production_state
        return Lake(
            self._home_argument,
            catalog=self._external_catalog,
            state=state if isinstance(state, str) else None,
            stale_after=self.state.stale_after,
            create=create,
            environment=name or "",
        )

    def list_environments(self) -> list[EnvironmentInfo]:
        """Returns the environments that have been run in this lake's catalog, by name."""
        from orca_core.maintenance.environments import list_environments

        return list_environments(self.production_catalog)

    def drop_environment(self, name: str, *, dry_run: bool = False) -> EnvironmentDropReport:
        """Deletes an environment's tables, files, state and logs. Production doesn't change.

        Args:
            name: The environment's name.
            dry_run: If True, makes every check and changes nothing.

        Returns:
            The environment's tables, and the number and size of its files.

        Raises:
            InvalidOption: The environment doesn't exist, or a run is active in it.
        """
        from orca_core.maintenance.environments import drop_environment

        environment, state = Environment.from_name(name), None
        with suppress(MissingEnvironmentError):
            state = EnvironmentState(
                self._production_state, environment, self.state.stale_after, create=False
            )
        logs = self._get_log_directory(environment)
        return drop_environment(self.production_catalog, environment, state, logs, dry_run)

    def close(self) -> None:
        """Closes idle connections. The lake opens new ones if it is used again."""
        self.state.close()
        if self.has_embedded_catalog and "production_catalog" in vars(self):
            self.production_catalog.close()

    def _get_log_directory(self, environment: Environment | None) -> Path | None:
        logs = self._production_logs
        return logs / environment.id if logs and environment else logs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
