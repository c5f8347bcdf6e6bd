"""Compaction, snapshot expiry and orphan file removal, beside the writers."""

from datetime import timedelta

from benchmarks.chaos.jobs.base import NAMESPACES, Job


class Maintenance(Job):
    weight = 4
    failpoint_count = 16

    def __init__(self, index, random):
        super().__init__(index, random)
        self.retention = timedelta(seconds=random.choice([0, 20]))
        self.table_index = random.randrange(1 << 16)

    def run_attempt(self, environment):
        catalog = environment.lake.catalog
        identifiers = sorted(table for name in NAMESPACES for table in catalog.list_tables(name))
        environment.lake.maintain(
            ".".join(identifiers[self.table_index % len(identifiers)]),
            keep=self.retention,
            orphan_age=timedelta(0),
            progress=lambda *_: environment.trigger_failpoint(),
        )
