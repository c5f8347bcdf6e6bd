"""`tables.delete`, and deleted rows under retries, ordering, undo and maintenance."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import pytest

from orca_core import tables
from orca_core.errors import (
    CannotTell,
    CannotUndo,
    Fenced,
    InvalidOption,
    InvalidPartition,
    NoSuchDataset,
)
from orca_core.iceberg.restored_files import find_deleted_paths
from orca_core.testing import InjectedCrash, Point, crash_after_commit
from tests.core.tables.steps import T, append, delete, get_data_paths, load_table, replace, upsert
from tests.support.merges import (
    CDC_OPTIONS,
    NO_RETENTION,
    create_state_table,
    make_events,
    merge_events,
    parametrize_modes,
    read_state,
)
from tests.support.rows import read_column
from tests.support.steps import (
    TABLE,
    ExternalEngine,
    append_values,
    begin_attempt,
    run_at_failpoint,
    run_single_write,
)


def make_state(values):
    return make_events(*((key, 0, value) for key, value in values.items())).drop_columns("op")


def load_state(lake, mode="merge-on-read", row_count=5):
    create_state_table(lake, mode)
    state = dict.fromkeys(range(row_count), "a")
    append(lake, make_state(state))
    return state


@contextmanager
def start_step(lake):
    with lake.run("p") as run, run.step("s", writes=[T]) as ctx:
        yield ctx


def run_write(lake, function, *arguments, **options):
    """Returns the number of the run."""
    with start_step(lake) as ctx:
        function(ctx, T, *arguments, **options)
    return ctx.run


def count_delete_files(lake):
    return sum(len(task.delete_files) for task in load_table(lake).scan().plan_files())


@parametrize_modes
def test_delete_removes_the_matching_rows(lake, mode):
    load_state(lake, mode)
    append(lake, {"id": [5, 6], "lsn": [0, 0], "v": [None, "b"]})
    paths = get_data_paths(lake)
    assert delete(lake, "id in (1, 2) or v != 'a'").rows_deleted == 3
    assert (get_data_paths(lake) == paths) == (mode == "merge-on-read")
    outcome = delete(lake, "id = 1")
    assert (outcome.status, outcome.rows_deleted) == ("made", 0)
    assert read_state(lake) == {0: "a", 3: "a", 4: "a", 5: None}
    assert delete(lake, "true").rows_deleted == 4
    assert get_data_paths(lake) == set()


def test_delete_stays_inside_the_steps_partitions(lake):
    append(lake, {"k": ["a", "a", "b"], "v": [1, 2, 1]})
    delete(lake, "v = 1", keys=["a"], partition_by="k")
    assert read_column(lake, T, "k") == ["a", "b"]
    with pytest.raises(InvalidPartition):
        delete(lake, "v = 1", partition_by="k")


def test_invalid_delete_is_rejected(lake):
    with pytest.raises(NoSuchDataset, match=T):
        delete(lake, "id = 1")
    state = load_state(lake)
    for where in (None, "", "missing = 1"):
        with pytest.raises(InvalidOption):
            delete(lake, where)
    assert read_state(lake) == state


def test_delete_is_fenced(lake):
    run_single_write(lake, "first", append_values, 1)
    attempt, successor = begin_attempt(lake, "run"), begin_attempt(lake, "run")
    with pytest.raises(Fenced) as error:
        tables.delete(attempt.ctx, TABLE, "v = 1")
    attempt.record_failure(error.value)
    successor.end("succeeded")
    assert read_column(lake, TABLE) == [1]


@parametrize_modes
@pytest.mark.parametrize("upserts_first", [False, True])
def test_retry_keeps_rows_that_others_added_since_its_delete(lake, mode, upserts_first):
    load_state(lake, mode, 2)
    with lake.run("p") as run:

        def attempt(key):
            with run.step("s", writes=[T]) as ctx:
                if upserts_first:
                    tables.upsert(ctx, T, make_state({key: "b"}), "id")
                with crash_after_commit():
                    return tables.delete(ctx, T, "id >= 1")

        with pytest.raises(InjectedCrash):
            attempt(7)
        append(lake, make_state({9: "new"}))
        assert attempt(8).status == ("made" if upserts_first else "recognised")
    assert read_state(lake) == {0: "a", 9: "new"}


@parametrize_modes
@pytest.mark.parametrize(("on_rerun", "expected"), [(None, [0, 4]), ("replace", [0, 1, 4])])
@pytest.mark.parametrize("is_event", [False, True])
def test_retry_deletes_other_rows(lake, mode, on_rerun, expected, is_event):
    load_state(lake, mode)
    delete(lake, "id = 3")
    with lake.run("p") as run:

        def attempt(key):
            with run.step("s", writes=[T]) as ctx:
                if is_event:
                    events = make_events((key, 5, None))
                    tables.upsert(ctx, T, events, "id", on_rerun=on_rerun, **CDC_OPTIONS)
                else:
                    tables.delete(ctx, T, f"id = {key}", on_rerun=on_rerun)

        with crash_after_commit(), pytest.raises(InjectedCrash):
            attempt(1)
        attempt(2)
    assert sorted(read_state(lake)) == expected


def delete_by_filter(lake):
    delete(lake, "id = 1")


def delete_by_event(lake):
    upsert(lake, make_events((1, 0, None)), "id", delete_when="op = 'D'")


@parametrize_modes
@pytest.mark.parametrize("delete_key", [delete_by_filter, delete_by_event])
@pytest.mark.parametrize(
    "write", [tables.replace, lambda *arguments: tables.upsert(*arguments, "id")]
)
def test_older_run_leaves_alone_the_keys_that_a_later_one_deleted(lake, mode, delete_key, write):
    load_state(lake, mode, 3)
    with start_step(lake) as ctx:
        delete_key(lake)
        write(ctx, T, make_state(dict.fromkeys(range(3), "b")))
    assert read_state(lake) == {0: "b", 2: "b"}


def test_older_run_does_not_insert_a_key_whose_delete_event_came_first(lake):
    create_state_table(lake)
    with start_step(lake) as ctx:
        delete_by_event(lake)
        assert tables.upsert(ctx, T, make_state({1: "b"}), "id").status == "skipped"
    upsert(lake, make_state({1: "c"}), "id")
    assert read_state(lake) == {1: "c"}


def test_older_run_stops_if_the_deleted_keys_are_unknown(lake):
    load_state(lake, row_count=2)
    with start_step(lake) as ctx:
        delete_by_filter(lake)
        ExternalEngine(lake, T).expire()
        with pytest.raises(CannotTell):
            tables.upsert(ctx, T, make_state({1: "b"}), "id")
    assert read_state(lake) == {0: "a"}


def test_older_delete_keeps_later_upserts_and_is_never_skipped(lake):
    load_state(lake)
    with start_step(lake) as ctx:
        replace(lake, make_state({1: "b", 2: "b"}))
        upsert(lake, make_state({2: "c"}), "id")
        assert tables.delete(ctx, T, "id > 0").status == "made"
    assert read_state(lake) == {2: "c"}


def test_replay_does_not_restore_a_deleted_row(lake):
    create_state_table(lake)
    events = (1, 1, "a"), (1, 2, "b"), (2, 3, "c")
    merge_events(lake, *events)
    delete(lake, "v = 'b'")
    merge_events(lake, *events)
    assert read_state(lake) == {2: "c"}


@parametrize_modes
@pytest.mark.parametrize("seed", range(3))
def test_undoing_runs_in_reverse_restores_each_state(lake, mode, seed):
    generator = random.Random(seed)
    load_state(lake, mode, 12)
    history = []
    for lsn in range(1, 7):
        state, keys = read_state(lake), generator.sample(range(14), 3)
        if generator.random() < 0.4:
            run = run_write(lake, tables.delete, f"id in ({keys[0]}, {keys[1]})")
        else:
            events = [(key, lsn, generator.choice([None, f"v{lsn}", f"v{lsn}"])) for key in keys]
            run = run_write(lake, tables.upsert, make_events(*events), "id", **CDC_OPTIONS)
        history.append((run, state))
        if generator.random() < 0.3:
            lake.maintain(T)
    for run, state in reversed(history):
        row_count = len(read_state(lake))
        (report,) = lake.undo(run).tables
        assert read_state(lake) == state
        assert row_count - report.rows_removed + report.rows_restored == len(state)
    assert find_deleted_paths(load_table(lake), get_data_paths(lake)) == set()
    merge_events(lake, (12, 0, "a"), (13, 0, "a"))
    assert read_state(lake) == dict.fromkeys(range(14), "a")


def test_undo_keeps_later_changes_of_other_keys(lake):
    load_state(lake, row_count=4)
    events = make_events((0, 5, None), (8, 5, None))
    run = run_write(lake, tables.upsert, events, "id", **CDC_OPTIONS)
    merge_events(lake, (1, 5, None), (2, 5, "b"))
    lake.undo(run)
    merge_events(lake, (1, 4, "late"), (8, 4, "late"))
    assert read_state(lake) == {0: "a", 2: "b", 3: "a", 8: "late"}


@parametrize_modes
@pytest.mark.parametrize("value", ["b", None])
def test_undo_is_rejected_if_a_later_run_changed_the_deleted_key(lake, mode, value):
    load_state(lake, mode)
    run = run_write(lake, tables.delete, "id = 1")
    merge_events(lake, (1, 5, value))
    with pytest.raises(CannotUndo):
        lake.undo(run)
    assert read_state(lake).get(1) == value


def test_replace_in_the_same_run_keeps_the_runs_upsert_without_its_deleted_rows(lake):
    load_state(lake)
    with lake.run("p") as run:
        with run.step("first", writes=[T]) as ctx:
            tables.upsert(ctx, T, make_state({1: "b", 2: "b"}), "id")
            tables.delete(ctx, T, "id = 2")
        with run.step("second", writes=[T]) as ctx:
            tables.replace(ctx, T, make_state({7: "c"}))
    assert read_state(lake) == {1: "b", 7: "c"}
    assert load_table(lake).current_snapshot().summary["total-delete-files"] == "1"


@pytest.mark.parametrize(
    ("deleted_count", "options", "delete_file_count"),
    [(1, {}, 1), (3, {}, 0), (1, NO_RETENTION, 0)],
)
def test_compaction_applies_deletes(lake, deleted_count, options, delete_file_count):
    load_state(lake, row_count=10)
    delete(lake, f"id < {deleted_count}")
    lake.maintain(T, **options)
    assert count_delete_files(lake) == delete_file_count
    assert sorted(read_state(lake)) == list(range(deleted_count, 10))


def test_compaction_runs_on_the_given_executor(lake):
    class PicklingExecutor(ThreadPoolExecutor):
        task_count = 0

        def submit(self, *task):
            self.task_count += 1
            function, *arguments = pickle.loads(pickle.dumps(task))
            return super().submit(lambda: pickle.loads(pickle.dumps(function(*arguments))))

    append(lake, {"k": ["a", "a", "b", "b"], "v": [1, 2, 1, 3]}, partition_spec=["k"])
    delete(lake, "v = 1")
    with PicklingExecutor() as tasks:
        lake.maintain(T, tasks=tasks)
    assert (tasks.task_count, count_delete_files(lake)) == (2, 0)
    assert read_column(lake, T) == [2, 3]


def test_compaction_does_not_restore_concurrently_deleted_rows(lake):
    load_state(lake)
    delete(lake, "id < 2")
    with run_at_failpoint(Point.FENCED, lambda: delete(lake, "id = 2")):
        lake.maintain(T)
    assert sorted(read_state(lake)) == [3, 4]


def test_delete_is_planned_again_after_a_concurrent_compaction(lake):
    load_state(lake)
    append(lake, pa.table({"id": [5], "lsn": [0], "v": ["a"]}))
    with run_at_failpoint(Point.FENCED, lambda: lake.maintain(T)):
        delete(lake, "id = 2")
    assert sorted(read_state(lake)) == [0, 1, 3, 4, 5]
