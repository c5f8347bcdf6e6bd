"""Steps whose output differs between attempts, each with its source and its oracle.

An oracle uses only the step's inputs and the failpoints that its attempts reached, never Orca's
records. To model another feature, subclass `Workload` and add it to `WORKLOADS`.
"""

from collections import Counter
from functools import partial
from itertools import combinations

import pyarrow as pa

from orca_core import tables
from orca_core.errors import CannotTell, ConcurrentWrite, RerunMismatch
from tests.core.guarantees.actors import END
from tests.support.steps import TABLE, make_rows, read_values, run_attempt


def build_table(rows):
    return pa.concat_tables(make_rows(value, key=key) for key, value in rows)


class Workload:
    """`rows` is always the table's sorted (k, v) pairs, and `attempt.batch` a write's input."""

    mismatch_remedy = None
    """The `on_rerun` that resolves a `RerunMismatch`. If None, a new run resolves it."""

    def __init__(self, on_rerun=None):
        self.on_rerun = on_rerun
        self.source_size = 0
        self.commits = []
        """The (attempt, batch) of each write that reached Point.COMMITTED, in that order."""
        self.acknowledgements = []
        """The same for Point.RECORDED, after which the write returns."""

    def grow_source(self, row_count):
        self.source_size += row_count

    def prepare_run(self, lake, run):
        """Runs before the first attempt of a run group."""

    def expire_leases(self, attempt):
        """Makes the source redeliver what a paused attempt has received."""

    def run_step(self, ctx, attempt):
        raise NotImplementedError

    def check_rows(self, rows):
        """Asserts what holds at every moment."""
        raise NotImplementedError

    def check_success(self, attempt, rows):
        """Asserts what holds when an attempt has succeeded."""
        raise NotImplementedError

    def get_expected_errors(self, attempt):
        """Returns the errors that the history justifies. Any other is a failure to progress."""
        return ()


class Queue(Workload):
    """Appends each batch, and then acknowledges it to a source that redelivers the others."""

    def __init__(self, batch_size=None):
        super().__init__()
        self._batch_size = batch_size
        self._delivered_count = 0
        self._deleted = set()
        self._leases = {}
        """The attempt that last received each batch, or None if the lease has expired."""

    def expire_leases(self, attempt):
        self._leases = {
            batch: None if owner is attempt else owner for batch, owner in self._leases.items()
        }

    def _receive_batch(self, attempt):
        """A redelivered batch is never split, but new rows fill it up."""
        values = []
        for batch, owner in list(self._leases.items()):
            if (owner is None or owner.point == END) and not (values and self._batch_size):
                del self._leases[batch]
                values += sorted(batch - self._deleted)
        while self._delivered_count < self.source_size and len(values) != self._batch_size:
            values.append(self._delivered_count)
            self._delivered_count += 1
        self._leases[frozenset(values)] = attempt
        return frozenset(values)

    def run_step(self, ctx, attempt):
        while batch := self._receive_batch(attempt):
            attempt.batch = batch
            outcome = tables.append(ctx, TABLE, make_rows(*sorted(batch)))
            if outcome.status == "made" and batch & self._find_partial_overlaps():
                assert "orca undo" in outcome.note, "a duplicate was not reported"
            self._deleted |= batch
            if not self._batch_size:
                return

    def _find_partial_overlaps(self):
        """Returns the rows that a new run repeated from only a part of a failed run's commit.

        Orca keeps both commits in that case, and reports it.
        """
        return {
            value
            for (first, prior), (second, batch) in combinations(self.commits, 2)
            if first.owner.group is not second.owner.group and not prior <= batch
            for value in prior & batch
        }

    def check_rows(self, rows):
        values = [value for _, value in rows]
        duplicates = {value for value, count in Counter(values).items() if count > 1}
        assert duplicates <= self._find_partial_overlaps(), "a row is duplicated"
        assert self._deleted <= set(values), "a row is in neither the table nor the source"

    def check_success(self, attempt, rows):
        if attempt.is_final:
            assert {value for _, value in rows} == set(range(self.source_size))

    def get_expected_errors(self, attempt):
        group = attempt.owner.group
        written = {
            v for writer, batch in self.commits if writer.owner.group is group for v in batch
        }
        protected = {
            value
            for writer, batch in self.acknowledgements
            if writer is not attempt and (writer.owner.group is group or batch & written)
            for value in batch
        }
        # A commit that supersedes an acknowledged one holds the only copy of those rows.
        for _, batch in self.commits:
            if batch & protected:
                protected |= batch
        return () if protected <= attempt.batch else (RerunMismatch,)


class Stream(Workload):
    """Appends from a source that never replays, so every commit holds the only copy of its rows."""

    def __init__(self):
        super().__init__("append")
        self._offset = 0

    def run_step(self, ctx, attempt):
        attempt.batch, self._offset = range(self._offset, self.source_size), self.source_size
        if attempt.batch:
            tables.append(ctx, TABLE, make_rows(*attempt.batch))

    def check_rows(self, rows):
        assert rows == sorted(("a", value) for _, batch in self.commits for value in batch)

    def check_success(self, attempt, rows):
        assert set(attempt.batch) <= {value for _, value in rows}


class LoadTime(Workload):
    """Appends a run group's two rows, with a load time that differs in every attempt."""

    mismatch_remedy = "skip"

    def run_step(self, ctx, attempt):
        attempt.batch = [(f"{attempt.owner.group.number}.{i}", attempt.number) for i in range(2)]
        tables.append(ctx, TABLE, build_table(attempt.batch))

    def check_rows(self, rows):
        batches = {writer.owner.group: batch for writer, batch in self.commits}
        assert rows == sorted(row for batch in batches.values() for row in batch)
        if self.on_rerun != "replace":
            for writer, batch in self.acknowledgements:
                if (writer, batch) in self.commits:
                    assert batches[writer.owner.group] == batch, "an acknowledged row was removed"

    def check_success(self, attempt, rows):
        assert dict(attempt.batch).keys() <= dict(rows).keys()
        if attempt.on_rerun != "skip":
            assert set(attempt.batch) <= set(rows)

    def get_expected_errors(self, attempt):
        group = attempt.owner.group
        # A new run reports a failed run's rows, which then count as acknowledged.
        is_acknowledged = any(writer.owner.group is group for writer, _ in self.commits) and any(
            writer.owner.group.number >= group.number for writer, _ in self.acknowledgements
        )
        return (RerunMismatch,) if is_acknowledged and not attempt.on_rerun else ()


class ReadModifyWrite(Workload):
    """The base of the steps that read the table which they write."""

    def get_expected_errors(self, attempt):
        """A conflict needs a commit that the step can't have read, and isn't raised twice."""
        conflicts = [a for a in attempt.owner.attempts[:-1] if isinstance(a.error, ConcurrentWrite)]
        start = conflicts[-1].commit_count if conflicts else self._get_pin_index(attempt)
        has_conflict = any(
            writer is not attempt and (conflicts or writer.owner is not attempt.owner)
            for writer, _ in self.commits[start:]
        )
        return (ConcurrentWrite,) if has_conflict else ()

    def _get_pin_index(self, attempt):
        return attempt.owner.group.runs[0].attempts[0].commit_count

    def _get_effect_id(self, attempt):
        """Re-executing a step that succeeded applies it again, unless on_rerun is "replace"."""
        run = attempt.owner
        earlier_runs = run.group.runs[: run.group.runs.index(run)]
        success_count = sum(earlier.has_succeeded for earlier in earlier_runs)
        return f"{run.group.number}.{0 if self.on_rerun == 'replace' else success_count}"

    def _get_committed_effects(self):
        return {self._get_effect_id(writer) for writer, _ in self.commits}


class Increment(ReadModifyWrite):
    """Adds 1 to a counter. In any serial order, it equals the number of steps that committed."""

    def __init__(self, write):
        super().__init__()
        self._write = write

    def run_step(self, ctx, attempt):
        self._write(ctx, TABLE, make_rows(sum(read_values(ctx, TABLE)) + 1))

    def check_rows(self, rows):
        count = len(self._get_committed_effects())
        assert rows == ([("a", count)] if count else []), "an increment is lost or repeated"

    def check_success(self, attempt, rows):
        assert self._get_effect_id(attempt) in self._get_committed_effects()


class ReadAndReplace(ReadModifyWrite):
    """Rewrites the table with one more row, after another step of its run has appended to it."""

    mismatch_remedy = "skip"

    def __init__(self, on_rerun=None):
        super().__init__(on_rerun)
        self._loaded_keys = []

    def prepare_run(self, lake, run):
        self._loaded_keys.append(f"load {run.group.number}")
        with run_attempt(lake, run.token, step="load", run_group=run.group.token) as ctx:
            tables.append(ctx, TABLE, make_rows(0, key=self._loaded_keys[-1]))

    def run_step(self, ctx, attempt):
        attempt.batch = [(self._get_effect_id(attempt), self.source_size)]
        rows = [(row["k"], row["v"]) for row in tables.read(ctx, TABLE).to_pylist()]
        tables.replace(ctx, TABLE, build_table(rows + attempt.batch), partition_by=[])

    def check_rows(self, rows):
        written = dict(row for _, batch in self.commits for row in batch)
        assert rows == sorted((dict.fromkeys(self._loaded_keys, 0) | written).items())

    def check_success(self, attempt, rows):
        assert self._get_effect_id(attempt) in dict(rows)
        if attempt.on_rerun != "skip":
            assert attempt.batch[0] in rows

    def get_expected_errors(self, attempt):
        effect_id = self._get_effect_id(attempt)
        effects = [self._get_effect_id(writer) for writer, _ in self.commits]
        has_later_load = self._loaded_keys[-1] != f"load {attempt.owner.group.number}"
        if effect_id in effects:
            has_dependent = has_later_load or set(effects[effects.index(effect_id) :]) != {
                effect_id
            }
            if has_dependent and attempt.on_rerun != "skip":
                return (RerunMismatch,)
        # A load that precedes the previous attempt's read can't conflict again.
        start = max(
            (
                a.group_count
                for a in attempt.owner.attempts[:-1]
                if type(a.error) is ConcurrentWrite
            ),
            default=attempt.owner.group.number,
        )
        if len(self._loaded_keys) > start:
            return (ConcurrentWrite,)
        return super().get_expected_errors(attempt)


class Watermark(ReadModifyWrite):
    """Appends the source rows that are above the table's maximum."""

    def run_step(self, ctx, attempt):
        attempt.batch = range(max(read_values(ctx, TABLE), default=-1) + 1, self.source_size)
        if attempt.batch:
            tables.append(ctx, TABLE, make_rows(*attempt.batch))

    def check_rows(self, rows):
        row_count = max((batch.stop for _, batch in self.commits), default=0)
        assert Counter(value for _, value in rows) == Counter(range(row_count))

    def check_success(self, attempt, rows):
        assert len(rows) >= attempt.batch.stop


class OrderedWrites(Workload):
    """Upserts and replaces, which must equal the serial order in which their runs started."""

    _WRITES = (("upsert", "ab"), ("upsert", "bc"), ("replace", "acd"), ("upsert", "ae"))

    def _get_write(self, run):
        return self._WRITES[(run.group.number - 1) % len(self._WRITES)]

    def run_step(self, ctx, attempt):
        operation, keys = self._get_write(attempt.owner)
        attempt.batch = [(key, attempt.owner.number * 1000 + self.source_size) for key in keys]
        if operation == "upsert":
            tables.upsert(ctx, TABLE, build_table(attempt.batch), "k")
        else:
            tables.replace(ctx, TABLE, build_table(attempt.batch), partition_by=[])

    def _apply_serially(self, writes):
        values = {}
        for writer, batch in sorted(writes, key=lambda w: (w[0].owner.number, w[0].number)):
            if self._get_write(writer.owner)[0] == "replace":
                values.clear()
            values.update(batch)
        return sorted(values.items())

    def check_rows(self, rows):
        assert rows == self._apply_serially(self.commits), "the rows match no serial order"

    def check_success(self, attempt, rows):
        assert rows == self._apply_serially([*self.commits, (attempt, attempt.batch)])

    def get_expected_errors(self, attempt):
        """Expiry can delete the files that hold a later upsert's keys."""
        is_unknown = any(
            writer.owner.number > attempt.owner.number and writer.owner.group.is_expired
            for writer, _ in self.commits
        )
        return (CannotTell,) if is_unknown else ()


WORKLOADS = {
    "cursor": Queue,
    "batches": partial(Queue, batch_size=2),
    "stream": Stream,
    "load_time": LoadTime,
    "load_time_skip": partial(LoadTime, "skip"),
    "load_time_replace": partial(LoadTime, "replace"),
    "counter_replace": partial(Increment, partial(tables.replace, partition_by=[])),
    "counter_upsert": partial(Increment, partial(tables.upsert, join_cols="k")),
    "read_and_replace": ReadAndReplace,
    "watermark": Watermark,
    "ordered_writes": OrderedWrites,
}
