"""Jobs that overwrite each other's rows. The oracle: the result equals some serial order."""

from collections import Counter

import pyarrow as pa

from benchmarks.chaos.audit import AuditResult
from benchmarks.chaos.jobs.base import REEXECUTION, RESUME, RETRY, OrchestratedJob
from orca_core import tables


class CounterIncrement(OrchestratedJob):
    """Reads a counter, and writes it back plus 1 by a replace or an upsert."""

    dataset = "chaos.counter"
    schema = pa.schema({"key": pa.string(), "value": pa.int64()})
    weight = 2
    reads_dataset = True
    # A new run is a second increment, whether or not the failed run committed.
    reruns_after_failure = (RETRY, RESUME, REEXECUTION)

    def __init__(self, index, random):
        super().__init__(index, random)
        self.uses_upsert = random.random() < 0.5

    def run_step(self, environment, ctx):
        value = sum(tables.read(ctx, self.dataset)["value"].to_pylist()) + 1
        environment.trigger_failpoint()
        rows = pa.table({"key": ["counter"], "value": [value]})
        if self.uses_upsert:
            tables.upsert(ctx, self.dataset, rows, "key")
        else:
            tables.replace(ctx, self.dataset, rows)
        environment.trigger_failpoint()
        return value

    def choose_rerun(self, environment, random, error_types):
        # The run may have succeeded unobserved, and a re-execution would then increment again.
        if self.has_event(environment, "finishing"):
            return RETRY
        return super().choose_rerun(environment, random, error_types)

    @classmethod
    def audit_tables(cls, environment, jobs, unfinished_jobs):
        values = [row["value"] for row in environment.read_rows(cls.dataset)]
        events = environment.journal.read_events(cls.dataset, type="succeeded")
        increments = {(event["token"], event["result"]) for event in events}
        success_count = len({token for token, _ in increments})
        pending_count = sum(not job.has_event(environment, "succeeded") for job in unfinished_jobs)
        result = AuditResult(checked_row_count=len(values))
        if len(values) > 1 or not success_count <= sum(values) <= success_count + pending_count:
            detail = {"values": values, "successful runs": success_count, "pending": pending_count}
            result.add_violations("wrong counter", [detail])
        run_counts = Counter(value for _, value in increments)
        result.add_violations(
            "values written by two runs",
            (value for value, count in run_counts.items() if count > 1),
        )
        return result


class OrderedUpsert(OrchestratedJob):
    """Upserts its run's token under two keys. For each key, the run that started last must win."""

    dataset = "chaos.upserts"
    schema = pa.schema({"key": pa.int64(), "token": pa.string()})
    weight = 2
    failpoint_count = 9

    def __init__(self, index, random):
        super().__init__(index, random)
        # The keys advance, so that a wrong winner is still there at the audit.
        self.keys = [index // 2, index // 2 + 1]

    def run_step(self, environment, ctx):
        rows = pa.table({"key": self.keys, "token": [self.token] * len(self.keys)})
        tables.upsert(ctx, self.dataset, rows, "key")

    @classmethod
    def audit_tables(cls, environment, jobs, unfinished_jobs):
        keys_by_job = {job.name: job.keys for job in jobs}
        # A run starts between its first "starting" and its first "started" event.
        positions, latest_success_by_key, written_keys = {}, {}, set()
        for position, event in enumerate(environment.journal.read_events(cls.dataset)):
            positions.setdefault((event["type"], event["token"]), position)
            keys = keys_by_job[event["job"]]
            written_keys.update(keys)
            for key in keys if event["type"] == "succeeded" else ():
                start = positions["starting", event["token"]]
                latest_success_by_key[key] = max(start, latest_success_by_key.get(key, start))
        rows = environment.read_rows(cls.dataset)
        result = AuditResult()
        keys = Counter(row["key"] for row in rows)
        result.compare_rows(keys, set(latest_success_by_key), written_keys)
        result.add_violations(
            "rows of an earlier run",
            (
                row
                for row in rows
                if positions["started", row["token"]] < latest_success_by_key.get(row["key"], 0)
            ),
        )
        return result
