"""A Dagster deployment that a test drives as the UI does, through GraphQL."""

import logging
import multiprocessing
import sys
import uuid
from contextlib import ExitStack

import dagster as dg
import pyarrow as pa
from dagster._core.remote_origin import InProcessCodeLocationOrigin
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import WorkspaceLoadTarget
from dagster._daemon.backfill import execute_backfill_iteration
from dagster_graphql.test.utils import execute_dagster_graphql

from orca_core import Lake, tables
from orca_core.lineage import queries as history
from tests.plugin.reruns.fault_plan import FaultPlan, wait_until
from tests.plugin.reruns.worker import execute_run, execute_run_in_worker
from tests.support.rows import read_column

LOCATION = "pipelines"
_REPOSITORY = {"repositoryLocationName": LOCATION, "repositoryName": "__repository__"}
_ERROR = "... on PythonError { message stack }"
_RUN = f"{{ __typename ... on LaunchRunSuccess {{ run {{ id }} }} {_ERROR} }}"
_BACKFILL = f"{{ __typename ... on LaunchBackfillSuccess {{ backfillId }} {_ERROR} }}"


class _InProcessTarget(WorkspaceLoadTarget):
    def __init__(self, file):
        self._target = LoadableTargetOrigin(
            executable_path=sys.executable, python_file=str(file), attribute="defs"
        )

    def create_origins(self):
        return [InProcessCodeLocationOrigin(self._target, location_name=LOCATION)]


class Deployment(ExitStack):
    """`source` starts as "a". Methods take and return run ids."""

    def __init__(self, instance, directory, **options):
        super().__init__()
        self.instance, self.directory, self.faults = instance, directory, FaultPlan(directory)
        self.lake = self.enter_context(Lake(directory / "lake", state=options.get("state_url")))
        self._options = {}
        self.load_definitions(**options)
        self.update_sources(source="a", external="")

    def load_definitions(self, **options):
        """Reloads the code location, with changes to the options of `create_definitions`."""
        self._options |= options
        self.file = self.directory / f"definitions_{uuid.uuid4().hex}.py"
        self.file.write_text(
            "from tests.plugin.reruns.pipelines import create_definitions\n"
            f"defs = create_definitions({str(self.directory)!r}, **{self._options!r})\n"
        )
        workspace = WorkspaceProcessContext(self.instance, _InProcessTarget(self.file))
        self._workspace = self.enter_context(workspace)

    def update_sources(self, source=None, external=None):
        """`source` is a table, which Orca pins. `external` is a file, which it can't."""
        if external is not None:
            (self.directory / "external").write_text(external)
        if source:
            with self.lake.run("feed") as run, run.step("feed", replaces=["lake.source"]) as ctx:
                tables.append(ctx, "lake.source", pa.table({"v": [source]}))

    def launch_run(self, *assets, job="__ASSET_JOB", tags=None, steps=None, **ancestry):
        selection = [{"path": [name]} for name in assets] or None
        tag_list = [{"key": key, "value": value} for key, value in (tags or {}).items()]
        params = {
            "selector": {**_REPOSITORY, "jobName": job, "assetSelection": selection},
            "executionMetadata": {"tags": tag_list, **ancestry},
            "stepKeys": steps,
        }
        field = "launchRunReexecution" if ancestry else "launchRun"
        return self._send_mutation(field, "executionParams", "ExecutionParams", params, _RUN)[
            "run"
        ]["id"]

    def launch_reexecution(self, parent, strategy):
        params = {"parentRunId": parent, "strategy": strategy}
        argument = "reexecutionParams", "ReexecutionParams"
        return self._send_mutation("launchRunReexecution", *argument, params, _RUN)["run"]["id"]

    def launch_step_reexecution(self, parent, *steps):
        """For selected steps the UI copies the parent's tags itself, all but one."""
        run = self.instance.get_run_by_id(parent)
        return self.launch_run(
            *(key.to_user_string() for key in run.asset_selection or ()),
            job=run.job_name,
            tags={
                key: value for key, value in run.tags.items() if key != "dagster/is_resume_retry"
            },
            steps=list(steps),
            parentRunId=parent,
            rootRunId=run.root_run_id or parent,
        )

    def set_on_rerun(self, run_id, on_rerun):
        if on_rerun:
            self.instance.add_run_tags(run_id, {"orca/on_rerun": on_rerun})

    def execute_run(self, run_id, expected_status="SUCCESS", resume=False, on_rerun=None):
        """Executes a launched run in this process."""
        self.set_on_rerun(run_id, on_rerun)
        execute_run(self.instance, run_id, resume)
        self.wait_for_run(run_id, expected_status)
        return run_id

    def launch_and_execute(self, *assets, expected_status="SUCCESS", **options):
        return self.execute_run(self.launch_run(*assets, **options), expected_status)

    def reexecute_run(
        self, parent, strategy="FROM_FAILURE", expected_status="SUCCESS", on_rerun=None
    ):
        return self.execute_run(
            self.launch_reexecution(parent, strategy), expected_status, on_rerun=on_rerun
        )

    def assert_mismatch(self, run_id):
        """Executes a launched run, which must fail with `RerunMismatch`."""
        assert "RerunMismatch" in self.get_error_text(self.execute_run(run_id, "FAILURE"))

    def start_worker(self, run_id, resume=False):
        """Executes a launched run in a new worker process."""
        worker = multiprocessing.get_context("forkserver").Process(
            target=execute_run_in_worker, args=(self.instance.get_ref(), run_id, resume)
        )
        worker.start()
        self.callback(worker.join)
        self.callback(self.faults.resume_all_steps)
        return worker

    def wait_for_run(self, run_id, expected_status="SUCCESS"):
        wait_until(lambda: self.instance.get_run_by_id(run_id).is_finished)
        assert self.instance.get_run_by_id(run_id).status.value == expected_status, (
            self.get_error_text(run_id)
        )

    def execute_backfill(self, days, asset=None, job=None, downstream=()):
        params = {"partitionNames": days}
        if job:
            name = f"{job}_partition_set"
            params["selector"] = {"repositorySelector": _REPOSITORY, "partitionSetName": name}
        else:
            params["assetSelection"] = [{"path": [name]} for name in (asset, *downstream)]
        argument = "backfillParams", "LaunchBackfillParams"
        return self._complete_backfill(
            self._send_mutation("launchPartitionBackfill", *argument, params, _BACKFILL)
        )

    def retry_backfill(self, backfill, strategy="FROM_FAILURE", on_rerun=None):
        params = {"parentRunId": backfill.backfill_id, "strategy": strategy}
        argument = "reexecutionParams", "ReexecutionParams"
        response = self._send_mutation("reexecutePartitionBackfill", *argument, params, _BACKFILL)
        return self._complete_backfill(response, on_rerun)

    def get_backfill_runs(self, backfill):
        return self.instance.get_runs(dg.RunsFilter.for_backfill(backfill.backfill_id))

    def read_values(self, name):
        return read_column(self.lake, f"lake.{name}")

    def get_attempts(self, run_id):
        """Returns the attempts of the Orca run that the Dagster run belongs to."""
        return history.attempts(self.lake.state, run_id)

    def get_outcomes(self, run_id, step):
        return [attempt.outcome for attempt in self.get_attempts(run_id) if attempt.step == step]

    def get_orca_run_id(self, run_id):
        return history.find_run(self.lake.state, run_id)

    def get_metadata(self, run_id, asset):
        """Returns the metadata values of an asset's last materialization in a run."""
        events = self.instance.all_logs(run_id, dg.DagsterEventType.ASSET_MATERIALIZATION)
        materializations = [entry.asset_materialization for entry in events]
        metadata = [m.metadata for m in materializations if m.asset_key.path == [asset]][-1]
        return {name: entry.value for name, entry in metadata.items()}

    def get_error_text(self, run_id):
        event_types = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.RUN_FAILURE}
        events = (entry.dagster_event for entry in self.instance.all_logs(run_id, event_types))
        return "".join(str(event.event_specific_data.error or event.message) for event in events)

    def _complete_backfill(self, response, on_rerun=None):
        """Runs the daemon's backfill code, and the runs that it launches, to the end."""
        while True:
            log = logging.getLogger(__name__)
            assert not any(execute_backfill_iteration(self._workspace, log))
            backfill = self.instance.get_backfill(response["backfillId"])
            if backfill.status.value != "REQUESTED":
                return backfill
            for run in reversed(self.get_backfill_runs(backfill)):
                if not run.is_finished:
                    self.set_on_rerun(run.run_id, on_rerun)
                    execute_run(self.instance, run.run_id)

    def _send_mutation(self, field, argument, input_type, params, selection_set):
        query = (
            f"mutation($params: {input_type}!) {{ {field}({argument}: $params) {selection_set} }}"
        )
        context = self._workspace.create_request_context()
        response = execute_dagster_graphql(context, query, {"params": params}).data[field]
        assert response["__typename"].endswith("Success"), response
        return response
