"""Runs jobs in workers, injects faults, and reruns each job until it is finished."""

import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from random import Random

from benchmarks.chaos.jobs.base import Job
from benchmarks.chaos.worker import Fault, Worker
from orca_core.errors import Fenced

_FAULT_PROBABILITY = 0.8
_FAULT_WEIGHTS = {"kill": 62, "stop": 35, "restart": 3}
_TAKEOVER_PROBABILITY = 0.7


@dataclass(eq=False)
class Task:
    job: Job
    random: Random
    """One for each task, so that its faults don't depend on how the workers are scheduled."""
    workers: list[Worker] = field(default_factory=list)
    has_returned: bool = False
    error_types: set[type] = field(default_factory=set)
    is_abandoned: bool = False


class Supervisor:
    def __init__(self, environment, worker_lake, postgres, job_types, seed):
        self._environment = environment
        self._worker_environment = replace(environment, lake=worker_lake)
        self._postgres, self._job_types = postgres, job_types
        self._random = Random(seed)
        self._tasks, self._timers, self._queued_types = [], [], []
        self.jobs_by_type, self.unfinished_jobs = defaultdict(list), []
        self.fault_counts, self.error_counts, self.rerun_counts = Counter(), Counter(), Counter()
        self.problems, self.worker_deaths = [], []

    def warm_up(self):
        """Runs one job of each type here, so that tables exist and forks have warm caches."""
        for job_type in self._job_types:
            job_type.create_tables(self._environment)
            job = self._create_job(job_type)
            job.run_attempt(self._environment)
            self.unfinished_jobs.remove(job)

    def catch_up(self):
        """Lets incremental steps consume the rest of their sources, in the order of the types."""
        for job_type, jobs in self.jobs_by_type.items():
            job_type(len(jobs), self._random).catch_up(self._environment)

    def run_jobs(self, fault_limit, concurrency, fault_seconds, drain_seconds):
        """Starts jobs until a limit is reached, and then gives them `drain_seconds` to finish."""
        self._fault_limit, self._fault_deadline = fault_limit, time.monotonic() + fault_seconds
        drain_deadline = time.monotonic() + drain_seconds
        try:
            while self._tasks or self._is_injecting():
                if self._is_injecting():
                    drain_deadline = time.monotonic() + drain_seconds
                    while len(self._tasks) < concurrency:
                        self._start_task()
                elif time.monotonic() > drain_deadline:
                    self._report_problem(f"Jobs were running {drain_seconds} s after the faults.")
                    return
                self._process_events()
        except KeyboardInterrupt:
            self._report_problem("The run was interrupted.")
        finally:
            for task in self._tasks:
                for worker in task.workers:
                    worker.kill_process()
                    self._join_worker(worker)

    def _is_injecting(self):
        is_below_limit = self.fault_counts.total() < self._fault_limit
        return is_below_limit and time.monotonic() < self._fault_deadline

    def _create_job(self, job_type):
        jobs = self.jobs_by_type[job_type]
        jobs.append(job_type(len(jobs), self._random))
        self.unfinished_jobs.append(jobs[-1])
        return jobs[-1]

    def _start_task(self):
        # Sampling without replacement gives a short run as many types as possible.
        if not self._queued_types:
            self._queued_types = [cls for cls in self._job_types for _ in range(cls.weight)]
            self._random.shuffle(self._queued_types)
        job = self._create_job(self._queued_types.pop())
        self._tasks.append(Task(job, Random(self._random.random())))
        self._start_worker(self._tasks[-1])

    def _start_worker(self, task):
        random, fault = task.random, None
        if self._is_injecting() and random.random() < _FAULT_PROBABILITY:
            fault = Fault(
                action=random.choices(list(_FAULT_WEIGHTS), _FAULT_WEIGHTS.values())[0],
                failpoint_index=random.randrange(task.job.failpoint_count),
                delay_seconds=random.choice([0, random.uniform(0.001, 0.03)]),
                duration_seconds=random.uniform(0, 1.5)
                * self._worker_environment.lake.state.stale_after,
            )
        task.workers.append(Worker(self._worker_environment, task.job, fault))

    def _process_events(self):
        senders = {w.connection: (task, w) for task in self._tasks for w in task.workers}
        for connection in wait(senders, timeout=0.01):
            self._receive_message(*senders[connection])
        for timer in [timer for timer in self._timers if timer[0] <= time.monotonic()]:
            self._timers.remove(timer)
            timer[1]()

    def _schedule_call(self, delay_seconds, callback):
        self._timers.append((time.monotonic() + delay_seconds, callback))

    def _receive_message(self, task, worker):
        try:
            message = worker.connection.recv()
        except EOFError, OSError:
            self._handle_exit(task, worker)
            return
        match message:
            case "failpoint", _:
                delay_seconds = worker.fault.delay_seconds
                self._schedule_call(delay_seconds, lambda: self._inject_fault(task, worker))
            case "returned", _:
                task.has_returned = True
            case "raised", error:
                self.error_counts[type(error).__name__] += 1
                task.error_types.add(type(error))
                if not (error.retryable or isinstance(error, (Fenced, *task.job.expected_errors))):
                    self._report_problem(f"{task.job.name} raised {error!r}")
                    task.is_abandoned = True

    def _inject_fault(self, task, worker):
        fault = worker.fault
        if not worker.process.is_alive():
            return
        self.fault_counts[fault.action] += 1
        if fault.action == "kill":
            worker.kill_process()
        elif fault.action == "restart":
            self._postgres.stop()
            try:
                worker.resume_process()
                time.sleep(fault.duration_seconds / 2)
            finally:
                self._postgres.start()
        else:
            worker.suspend_process()
            self._schedule_call(fault.duration_seconds, worker.resume_process)
            is_only_attempt = len(task.workers) == 1 and not task.has_returned
            if is_only_attempt and task.random.random() < _TAKEOVER_PROBABILITY:
                self.rerun_counts["take-over"] += 1
                self._start_worker(task)

    def _join_worker(self, worker):
        if death := worker.join_process():
            self.worker_deaths.append(death)
            print(f"A worker died: {death}", file=sys.stderr)
        return death

    def _handle_exit(self, task, worker):
        task.workers.remove(worker)
        # An uncaught exception would recur in every attempt.
        if (death := self._join_worker(worker)) and death["exit code"]:
            task.is_abandoned = True
        if task.workers:
            return
        if task.is_abandoned:
            self._tasks.remove(task)
        elif rerun := task.job.plan_rerun(
            self._environment, task.random, task.has_returned, task.error_types
        ):
            self.rerun_counts[rerun] += 1
            task.has_returned, task.error_types = False, set()
            self._start_worker(task)
        else:
            self._tasks.remove(task)
            self.unfinished_jobs.remove(task.job)

    def _report_problem(self, message):
        self.problems.append(message)
        print(message, file=sys.stderr)
