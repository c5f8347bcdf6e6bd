"""Deterministic steps, whose rows name the run, the code and the input that produced them."""

import time
from collections import Counter, defaultdict
from contextlib import contextmanager

import pyarrow as pa
import sqlalchemy as sa

from benchmarks.chaos.audit import AuditResult
from benchmarks.chaos.jobs.base import RETRY, Job, open_attempt
from orca_core import lineage, tables
from orca_core.errors import CannotUndo, RunBusy
from orca_core.model.summary import decode_list
from orca_core.orchestrator import StepDefinition
from orca_core.state.schema import attempts, runs, steps

PIPELINE = "derived"
INPUT, APPENDED, REPLACED = "chaos.input", "chaos.appended", "chaos.replaced"
BATCH_COUNT = 2
_JOBS_PER_PARTITION = 3


class InputAppend(Job):
    """Changes the input while the loads run."""

    failpoint_count = 7

    def run_attempt(self, environment):
        with (
            environment.lake.run("input", in_memory=True) as run,
            run.step("append", writes=[INPUT]) as ctx,
        ):
            tables.append(ctx, INPUT, pa.table({"value": [1]}))


class DerivedLoad(Job):
    """Appends two batches to one table, and replaces partitions of another. Some are undone."""

    weight = 3
    failpoint_count = 22
    expected_errors = (CannotUndo,)

    def __init__(self, index, random):
        super().__init__(index, random)
        self.is_orchestrated = random.random() < 0.6
        self.should_undo = index > 0 and random.random() < 0.15
        self.run_to_undo = None
        self.code_version = 1
        # The partitions advance, so that a stale one is still there at the audit.
        keys = [
            str(index // _JOBS_PER_PARTITION + offset) for offset in range(random.randint(1, 2))
        ]
        self.keys = [self.name] if self.should_undo else keys

    def run_attempt(self, environment):
        if self.run_to_undo:
            environment.lake.undo(self.run_to_undo)
            return
        open_step = self._open_orchestrated_step if self.is_orchestrated else self._open_step
        with open_step(environment.lake) as ctx:
            input_row_count = tables.read(ctx, INPUT).num_rows
            environment.journal.append_event(INPUT, run=ctx.run, row_count=input_row_count)
            provenance = {"run": ctx.run, "code": ctx.code, "input": input_row_count}
            for batch in range(BATCH_COUNT):
                rows = pa.Table.from_pylist([{**provenance, "batch": batch}])
                tables.append(ctx, APPENDED, rows, on_rerun="replace")
            rows = pa.Table.from_pylist([{**provenance, "key": key} for key in self.keys])
            tables.append(ctx, REPLACED, rows, partition_by="key", on_rerun="replace")

    def _open_orchestrated_step(self, lake):
        datasets = [INPUT], [APPENDED], [REPLACED]
        step = StepDefinition(PIPELINE, "load", "", self.keys, str(self.code_version), *datasets)
        return open_attempt(lake, step, self.name)

    @contextmanager
    def _open_step(self, lake):
        """Unlike an orchestrated attempt, this waits for the previous one's lease to expire."""
        code = str(self.code_version)
        while True:
            try:
                with (
                    lake.run(PIPELINE, self.name, code=code, partitions=self.keys) as run,
                    run.step("load", reads=[INPUT], writes=[APPENDED], replaces=[REPLACED]) as ctx,
                ):
                    yield ctx
                return
            except RunBusy:
                time.sleep(lake.state.stale_after / 5)

    def plan_rerun(self, environment, random, has_returned, error_types):
        if self.run_to_undo:
            return None if has_returned or CannotUndo in error_types else RETRY
        # A worker may die between its run's end and its report, or start a second run.
        job_runs = _load_runs(environment.lake, self.name)
        if job_runs and all(run.outcome == "succeeded" for run in job_runs):
            self.run_to_undo = job_runs[-1].number if self.should_undo else None
            return "undo" if self.should_undo else None
        self.code_version += random.random() < 0.2
        return RETRY

    @classmethod
    def audit_tables(cls, environment, jobs, unfinished_jobs):
        inputs_by_run = defaultdict(set)
        for event in environment.journal.read_events(INPUT):
            inputs_by_run[event["run"]].add(event["row_count"])
        unfinished_runs = {
            run.number for job in unfinished_jobs for run in _load_runs(environment.lake, job.name)
        }
        appended_rows, row_by_key = set(), {}
        for run in _load_runs(environment.lake):
            if run.status != "undone" and run.number not in unfinished_runs:
                provenance = run.number, run.code, min(inputs_by_run[run.number], default=None)
                appended_rows.update((*provenance, batch) for batch in range(BATCH_COUNT))
                row_by_key |= {key: (*provenance, key) for key in decode_list(run.partitions)}
        rows = Counter(
            (row["run"], row["code"], row["input"], row[column])
            for dataset, column in ((APPENDED, "batch"), (REPLACED, "key"))
            for row in environment.read_rows(dataset)
        )
        unfinished_rows = {row for row in rows if row[0] in unfinished_runs}
        for *_, key in unfinished_rows:
            row_by_key.pop(key, None)
        result = AuditResult()
        result.compare_rows(rows, {*appended_rows, *row_by_key.values()}, unfinished_rows)
        result.add_violations(
            "runs that read two inputs",
            (run for run, row_counts in inputs_by_run.items() if len(row_counts) > 1),
        )
        for dataset in (APPENDED, REPLACED):
            result.add_violations(
                "snapshots without lineage",
                _find_snapshots_without_lineage(environment, dataset, unfinished_runs),
            )
        return result


def _load_runs(lake, job_name=None):
    """Returns the last attempt of each run, of one job or of all, in the order of their starts."""
    query = (
        sa.select(
            runs.c.number, runs.c.status, attempts.c.outcome, attempts.c.code, attempts.c.partitions
        )
        .join_from(runs, steps, steps.c.run == runs.c.number)
        .join(attempts, attempts.c.step == steps.c.id)
        .where(runs.c.pipeline == PIPELINE)
        .order_by(steps.c.started, attempts.c.number)
    )
    if job_name:
        query = query.where((runs.c.key == job_name) | (runs.c.token == job_name))
    rows = lake.state.read(lambda db: db.execute(query).all())
    return list({row.number: row for row in rows}.values())


def _find_snapshots_without_lineage(environment, dataset, unfinished_runs):
    commits = lineage.commits(environment.lake.state, dataset, limit=10**9)
    run_by_snapshot = {commit.snapshot: commit.run for commit in commits}
    return [
        snapshot.snapshot_id
        for snapshot in environment.catalog.load_table(dataset).snapshots()
        if snapshot.summary["orca.pipeline"] == PIPELINE
        and (run := int(snapshot.summary["orca.run"])) not in unfinished_runs
        and run_by_snapshot.get(snapshot.snapshot_id) != run
    ]
