"""The steps of `tests.support.change_feed`. The oracle: each table equals a full rebuild."""

from collections import Counter

from benchmarks.chaos.audit import AuditResult
from benchmarks.chaos.jobs.base import Job, JournalHooks, OrchestratedJob
from benchmarks.chaos.journal import Source
from orca_core.errors import CheckFailed
from tests.support import change_feed
from tests.support.change_feed import BALANCE, ENTRIES, SCHEMAS, Feed

_CORRUPTION_PROBABILITY = 0.15
_READS_TOPIC = "two_table_reads"


class _CheckingHooks(JournalHooks):
    def get_validator(self, datasets):
        return lambda ctx: change_feed.reject_corrupt_rows(ctx, datasets)


class FeedJob(OrchestratedJob):
    """All jobs of a type run one step on the same tables, so they overlap."""

    step: change_feed.Step
    source_name = "change_feed"
    hooks_class = _CheckingHooks
    expected_errors = (CheckFailed,)
    weight = 2
    failpoint_count = 8

    def __init_subclass__(cls):
        cls.dataset = cls.step.writes[0]

    def __init__(self, index, random):
        super().__init__(index, random)
        self.is_corrupt = index > 0 and random.random() < _CORRUPTION_PROBABILITY
        self.is_final = False

    @classmethod
    def create_tables(cls, environment):
        for dataset in cls.step.writes:
            environment.catalog.create_table(dataset, SCHEMAS[dataset])

    def get_declared_datasets(self):
        return self.step.reads, self.step.writes

    def run_step(self, environment, ctx):
        source = Source(environment.journal, self.source_name)
        if self.step in (change_feed.INGEST, change_feed.POST) and not self.is_final:
            source.produce_page()
        self.step.function(ctx, Feed(source.get_end_offset(), self.is_corrupt))

    def choose_rerun(self, environment, random, error_types):
        self.is_corrupt &= CheckFailed not in error_types
        return super().choose_rerun(environment, random, error_types)

    def catch_up(self, environment):
        self.is_corrupt, self.is_final = False, True
        self.run_attempt(environment)

    @classmethod
    def audit_tables(cls, environment, jobs, unfinished_jobs):
        event_count = Source(environment.journal, cls.source_name).get_end_offset()
        result = AuditResult()
        for dataset in cls.step.writes:
            rows = change_feed.normalize_rows(dataset, environment.read_rows(dataset))
            expected = change_feed.rebuild_rows(dataset, event_count)
            result.compare_rows(Counter(rows), set(expected), set())
        return result


class CheckpointedIngestion(FeedJob):
    step = change_feed.INGEST
    failpoint_count = 12


class CdcMerge(FeedJob):
    step = change_feed.MERGE


class IncrementalAggregate(FeedJob):
    step = change_feed.AGGREGATE


class ChangeLog(FeedJob):
    step = change_feed.LOG


class TwoTableTransaction(FeedJob):
    step = change_feed.POST
    source_name = "entries"
    failpoint_count = 15


class TwoTableRead(Job):
    """Reads both tables of the transaction while it is being committed."""

    failpoint_count = 1

    def __init__(self, index, random):
        super().__init__(index, random)
        self.datasets = random.sample([ENTRIES, BALANCE], 2)

    def run_attempt(self, environment):
        sums, balance = change_feed.read_both_tables(environment.lake, self.datasets)
        environment.journal.append_event(_READS_TOPIC, sums=sums, balance=balance)

    @classmethod
    def audit_tables(cls, environment, jobs, unfinished_jobs):
        reads = environment.journal.read_events(_READS_TOPIC)
        result = AuditResult(checked_row_count=sum(len(read["balance"]) for read in reads))
        result.add_violations(
            "reads of half a transaction", (r for r in reads if r["sums"] != r["balance"])
        )
        return result
