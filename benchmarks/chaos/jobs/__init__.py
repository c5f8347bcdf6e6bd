"""The job types. To add one, subclass `Job` or `OrchestratedJob`, and list it in `JOB_TYPES`."""

from benchmarks.chaos.jobs.derived import DerivedLoad, InputAppend
from benchmarks.chaos.jobs.incremental import (
    CdcMerge,
    ChangeLog,
    CheckpointedIngestion,
    IncrementalAggregate,
    TwoTableRead,
    TwoTableTransaction,
)
from benchmarks.chaos.jobs.ingestion import (
    CursorIngestion,
    LoadTimeIngestion,
    QueueIngestion,
    WatermarkIngestion,
)
from benchmarks.chaos.jobs.maintenance import Maintenance
from benchmarks.chaos.jobs.updates import CounterIncrement, OrderedUpsert

JOB_TYPES = {
    job_type.__name__: job_type
    for job_type in (
        InputAppend,
        DerivedLoad,
        QueueIngestion,
        CursorIngestion,
        LoadTimeIngestion,
        WatermarkIngestion,
        CounterIncrement,
        OrderedUpsert,
        CheckpointedIngestion,
        CdcMerge,
        IncrementalAggregate,
        ChangeLog,
        TwoTableTransaction,
        TwoTableRead,
        Maintenance,
    )
}
