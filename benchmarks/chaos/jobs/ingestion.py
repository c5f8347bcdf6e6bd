"""Appends from a source that grows between attempts.

The oracle: each source row is in the table once, or the source hasn't had it acknowledged.
"""

import time
from collections import Counter

import pyarrow as pa

from benchmarks.chaos.audit import AuditResult
from benchmarks.chaos.jobs.base import NEW_RUN, REEXECUTION, RESUME, RETRY, OrchestratedJob
from benchmarks.chaos.journal import ROWS_PER_PAGE, Source
from orca_core import tables
from orca_core.errors import RerunMismatch

_QUEUE_BACKLOG_PAGES = 2


class Ingestion(OrchestratedJob):
    schema = pa.schema({"source": pa.string(), "id": pa.int64(), "loaded_at_ns": pa.int64()})
    expected_errors = (RerunMismatch,)
    has_load_time = False
    on_rerun = None

    def __init__(self, index, random):
        super().__init__(index, random)
        self.source_name = self.step_name = self.name

    def poll_source(self, environment):
        """Returns the source, which has grown since the previous attempt."""
        source = Source(environment.journal, self.source_name)
        source.produce_page()
        return source

    def append_range(self, ctx, start, end):
        load_time = time.time_ns() if self.has_load_time else 0
        rows = [
            {"source": self.source_name, "id": row_id, "loaded_at_ns": load_time}
            for row_id in range(start, end)
        ]
        if rows:
            batch = pa.Table.from_pylist(rows, self.schema)
            tables.append(ctx, self.dataset, batch, on_rerun=self.on_rerun)

    def choose_rerun(self, environment, random, error_types):
        if RerunMismatch in error_types:
            return self.resolve_mismatch()
        return super().choose_rerun(environment, random, error_types)

    def resolve_mismatch(self):
        """Does what a user would after `RerunMismatch`, and returns the kind of rerun."""
        return NEW_RUN

    @classmethod
    def audit_tables(cls, environment, jobs, unfinished_jobs):
        rows = Counter((row["source"], row["id"]) for row in environment.read_rows(cls.dataset))
        acknowledged, produced = set(), set()
        for name in {job.source_name for job in jobs}:
            source = Source(environment.journal, name)
            offset = cls.get_required_offset(source, rows)
            acknowledged.update((name, row_id) for row_id in range(offset))
            produced.update((name, row_id) for row_id in range(source.get_end_offset()))
        result = AuditResult()
        result.compare_rows(rows, acknowledged, produced)
        return result

    @classmethod
    def get_required_offset(cls, source, rows):
        return source.get_acknowledged_offset()


class QueueIngestion(Ingestion):
    """Appends a page and then acknowledges it, until the queue is empty."""

    dataset = "chaos.queue"
    failpoint_count = 20

    def __init__(self, index, random):
        super().__init__(index, random)
        self.on_rerun = random.choice([None, "append"])

    def run_step(self, environment, ctx):
        source = Source(environment.journal, self.source_name)
        # With a larger backlog, every attempt would meet its fault before it could finish.
        backlog = (source.get_end_offset() - source.get_acknowledged_offset()) // ROWS_PER_PAGE
        for _ in range(_QUEUE_BACKLOG_PAGES - backlog):
            source.produce_page()
        for start in range(
            source.get_acknowledged_offset(), source.get_end_offset(), ROWS_PER_PAGE
        ):
            self.append_range(ctx, start, start + ROWS_PER_PAGE)
            environment.trigger_failpoint()
            source.acknowledge_offset(start + ROWS_PER_PAGE)
            environment.trigger_failpoint()


class CursorIngestion(Ingestion):
    """Appends all rows after a cursor in one write, and then advances the cursor."""

    dataset = "chaos.cursor"

    def run_step(self, environment, ctx):
        source = self.poll_source(environment)
        start, end = source.get_acknowledged_offset(), source.get_end_offset()
        self.append_range(ctx, start, end)
        environment.trigger_failpoint()
        source.acknowledge_offset(end)
        environment.trigger_failpoint()


class LoadTimeIngestion(Ingestion):
    """Every attempt fetches from the same offset, and gives the rows another load time."""

    dataset = "chaos.load_time"
    has_load_time = True
    # A new run can't identify these rows with a failed run's: it keeps both, and reports that.
    reruns_after_failure = (RETRY, RESUME, REEXECUTION)

    def run_step(self, environment, ctx):
        source = self.poll_source(environment)
        end = source.get_end_offset()
        self.append_range(ctx, 0, end)
        source.acknowledge_offset(end)
        environment.trigger_failpoint()

    def resolve_mismatch(self):
        self.on_rerun = "replace"
        return RESUME


class WatermarkIngestion(Ingestion):
    """Appends the rows after the table's max(id). Overlapping jobs share one source."""

    dataset = "chaos.watermark"
    weight = 2
    reads_dataset = True

    def __init__(self, index, random):
        super().__init__(index, random)
        self.source_name = self.step_name = "watermark"
        self.has_load_time = random.random() < 0.5

    def run_step(self, environment, ctx):
        source = self.poll_source(environment)
        watermark = max(tables.read(ctx, self.dataset)["id"].to_pylist(), default=-1)
        environment.trigger_failpoint()
        end = source.get_end_offset()
        self.append_range(ctx, watermark + 1, end)
        source.acknowledge_offset(end)
        environment.trigger_failpoint()

    @classmethod
    def get_required_offset(cls, source, rows):
        """No run will fetch an id below the watermark, so a gap there is a loss too."""
        return max([source.get_acknowledged_offset(), *(row_id + 1 for _, row_id in rows)])
