"""Times operations in alternation, so that a change in the machine's load affects all of them."""

import gc
import operator
import os
import statistics
import time
from dataclasses import dataclass
from functools import partial

import click

NO_OP = "no-op"

cpu_option = click.option(
    "--cpu", "use_cpu_time", is_flag=True, help="Measure CPU time, which other load disturbs less."
)


@dataclass(frozen=True)
class Timer:
    repeat_count: int
    use_cpu_time: bool = False
    timeout_seconds: float = float("inf")
    """No further iteration starts after this time."""

    def measure(self, operations, average=statistics.median):
        """Returns the average milliseconds of each `operations[name](iteration)`, by name."""
        samples = {name: [] for name in operations}
        deadline = time.monotonic() + self.timeout_seconds
        for iteration in range(self.repeat_count):
            for name, operation in operations.items():
                # Excludes the previous operation's garbage from this measurement.
                gc.collect()
                gc.freeze()
                start_time = self._read_clock()
                operation(iteration)
                samples[name].append(1000 * (self._read_clock() - start_time))
            if time.monotonic() > deadline:
                break
        return {name: average(values) for name, values in samples.items()}

    def measure_each(self, operation, implementations, average=statistics.median):
        """Times `operation(implementation, iteration)`, less the time of the no-op, if any."""
        samples = self.measure(
            {name: partial(operation, value) for name, value in implementations.items()}, list
        )
        # The machine's speed drifts, so each time is paired with the no-op of its own iteration.
        if overheads := samples.pop(NO_OP, None):
            # The core runs no Dagster job.
            for name in samples.keys() - {"core"}:
                samples[name] = list(map(operator.sub, samples[name], overheads, strict=True))
        return {name: average(times) for name, times in samples.items()}

    def _read_clock(self):
        if not self.use_cpu_time:
            return time.perf_counter()
        times = os.times()
        return time.process_time() + times.children_user + times.children_system


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|")
