"""`Ctx` as it is built directly, with no database."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_core import Ctx, OrcaError, TableSnapshot, UndeclaredDataset, errors, logs
from orca_core.model.summary import decode_list, encode_list
from tests.support.rows import read_column
from tests.support.steps import TABLE, append_values, replace_values

T = "file:///lake/t"


def create_ctx(**fields):
    return Ctx(**{"pipeline": "nightly", "run": 7, "step": "clean", "partition": "a"} | fields)


def test_only_the_identity_is_required():
    ctx = Ctx("nightly", 7, "clean", "2024-01")
    assert (ctx.attempt, ctx.code, ctx.token, ctx.log_path, ctx.runtime) == (1, "", "", "", None)
    assert (ctx.pinned, ctx.reads, ctx.commits, ctx.declared_reads) == ({}, [], [], [])
    assert ctx.partitions == "2024-01"
    ctx.fence()


def test_log_prints_a_tagged_line_and_files_it_with_the_time(tmp_path, capsys):
    path = tmp_path / "new" / "1.log"
    ctx = create_ctx(log_path=str(path))
    ctx.log("both")
    ctx.log_to_file("file only")
    create_ctx(partition="").log("gather")
    assert capsys.readouterr().out == "[clean a] both\n[clean] gather\n"
    time = r"\d{4}-\d\d-\d\dT[\d:.]+\+00:00"
    assert re.fullmatch(f"{time} both\n{time} file only\n", path.read_text())


def test_without_a_log_file_log_to_file_writes_nowhere(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    create_ctx().log_to_file("lost")
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == ("", [])


def test_a_log_that_cannot_be_written_does_not_fail_the_step(tmp_path, capsys):
    create_ctx(log_path=str(tmp_path)).log("line")
    assert "Could not write to the log" in capsys.readouterr().out


def test_a_first_pin_is_the_current_snapshot_and_is_recorded_once():
    ctx = create_ctx()
    assert [ctx.pin(T, 5, "lake.t"), ctx.pin(T, 6, "lake.t")] == [5, 5]
    assert ctx.reads == [TableSnapshot(T, 5, "lake.t")]


def test_an_earlier_attempts_pin_wins_over_the_current_snapshot():
    ctx = create_ctx(pinned={T: 3})
    assert [ctx.pin(T, 5), ctx.pin("file:///lake/u", 5)] == [3, 5]
    assert ctx.reads[0] == TableSnapshot(T, 3)


def test_commits_are_counted_for_each_table():
    ctx = create_ctx()
    ctx.committed(T, 1, "lake.t")
    ctx.committed(T, 2, "lake.t")
    assert (ctx.commits_to(T), ctx.commits_to("file:///lake/u")) == (2, 0)
    assert ctx.commits == [TableSnapshot(T, 1, "lake.t"), TableSnapshot(T, 2, "lake.t")]


def test_reads_and_writes_are_declared_separately_and_a_replace_is_a_write():
    ctx = create_ctx(
        declared_reads=["a.in"], declared_writes=["a.log"], declared_replaces=["a.out"]
    )
    for dataset, write in [
        ("a.in", False),
        ("a.log", True),
        ("a.out", True),
        ("", True),
        ("", False),
    ]:
        ctx.check_declared(dataset, write)
    with pytest.raises(UndeclaredDataset, match=r'"clean".*"nightly" writes a.in.*its writes='):
        ctx.check_declared("a.in", write=True)
    with pytest.raises(UndeclaredDataset, match=r'Add "a.out" to its reads='):
        ctx.check_declared("a.out", write=False)
    assert ctx.declared_writes == ["a.log", "a.out"]
    assert (ctx.replaces("a.out"), ctx.replaces("a.log")) == (True, False)


def test_the_summary_says_who_made_the_commit_from_what():
    ctx = create_ctx(attempt=2, code="v3", token="abc", partition="x,100%")
    ctx.pin("s3://b/one,two", 5)
    ctx.pin("s3://b/empty", -1)
    ctx.committed(T, 1)
    assert ctx.summary(T) == {
        "orca.pipeline": "nightly",
        "orca.run": "7",
        "orca.step": "clean",
        "orca.partition": "x,100%",
        "orca.partitions": "x%2C100%25",
        "orca.attempt": "2",
        "orca.code": "v3",
        "orca.run-token": "abc",
        "orca.commit": "1",
        "orca.reads": "s3://b/one%2Ctwo@5,s3://b/empty@-1",
    }


@given(st.lists(st.text(st.sampled_from("%,2C5 é|"), min_size=1)))
def test_any_keys_survive_being_joined(keys):
    assert decode_list(encode_list(keys)) == keys


def test_any_attempt_of_the_run_made_the_next_commit():
    summary = create_ctx().summary(T)
    retry = create_ctx(attempt=2)
    assert retry.made(T, summary)
    retry.committed(T, 1)
    assert not retry.made(T, summary)


@pytest.mark.parametrize(
    ("other", "same_run"),
    [
        ({"pipeline": "x"}, False),
        ({"run": 8}, False),
        ({"step": "x"}, True),
        ({"partition": "x"}, True),
    ],
)
def test_another_steps_commit_is_not_this_ones(other, same_run):
    summary = create_ctx(**other).summary(T)
    assert (create_ctx().made(T, summary), create_ctx().same_run(summary)) == (False, same_run)


@pytest.mark.parametrize("key", ["pipeline", "run", "step", "partition", "commit"])
def test_a_missing_key_does_not_match_an_empty_value(key):
    gather = create_ctx(pipeline="", step="", partition="")
    summary = gather.summary(T)
    assert gather.made(T, summary)
    del summary[f"orca.{key}"]
    assert not gather.made(T, summary)


@pytest.mark.parametrize(
    ("commit_token", "own_token", "same"),
    [("x", "x", True), ("x", "y", False), ("", "x", True), ("x", "", True)],
)
def test_runs_with_one_number_differ_only_if_both_have_tokens(commit_token, own_token, same):
    summary, ctx = create_ctx(token=commit_token).summary(T), create_ctx(token=own_token)
    assert (ctx.made(T, summary), ctx.same_run(summary)) == (same, same)


def test_an_in_memory_run_recognises_nothing():
    ctx = create_ctx(run=0)
    assert not ctx.made(T, ctx.summary(T))
    assert not ctx.same_run(ctx.summary(T))


@pytest.mark.parametrize("write", [append_values, replace_values])
def test_a_ctx_without_a_database_recognises_its_commit_by_the_summary(lake, write):
    for attempt in (1, 2):
        outcome = write(
            create_ctx(attempt=attempt, catalog=lake.catalog, declared_writes=[TABLE]), 1
        )
    assert (outcome.status, read_column(lake, TABLE)) == ("recognised", [1])


def test_an_attempts_log_is_under_orca_logs(monkeypatch):
    assert logs.attempt_log("nightly", 7, "clean", "2024-01", 2) == ""
    monkeypatch.setenv("ORCA_LOGS", "/logs")
    assert (
        logs.attempt_log("nightly", 7, "clean", "2024-01", 2)
        == "/logs/nightly/7/clean/2024-01/2.log"
    )
    assert logs.attempt_log("nightly", 7, "clean", "", 2) == "/logs/nightly/7/clean/_run/2.log"


def test_no_key_leads_out_of_the_log_directory_or_into_another_keys(tmp_path):
    keys = ["", "..", ".", "../..", "/etc", "a/b", "a%2Fb", "_run", "%5Frun", "é" * 300, "é" * 301]
    for key in keys:
        create_ctx(log_path=logs.attempt_log(key, 1, key, key, 1, tmp_path)).log_to_file("line")
    log_paths = [Path(path).relative_to(tmp_path) for path in tmp_path.rglob("*.log")]
    assert [len(path.parts) for path in log_paths] == [5] * len(keys)
    assert len({path.parts[3] for path in log_paths}) == len(keys)


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hunter2@db/orca",
        "postgresql://me:a@hunter2@db/orca",
        "postgresql://me:a/hunter2@db/orca",
        "postgresql://db/orca?password=hunter2&sslmode=require",
        "host=db password='two words hunter2' user=me",
        "{'s3.secret-access-key': 'hunter2', 'token': 'hunter2'}",
        '{"client_secret":"hunter2","adls.account-key":"hunter2"}',
        "password: hunter2",
        "Authorization: Bearer hunter2",
        "https://bucket/file?X-Amz-Signature=hunter2",
    ],
)
def test_secrets_reach_no_log_and_no_error(text, tmp_path, capsys):
    path = tmp_path / "1.log"
    create_ctx(log_path=str(path)).log(text)
    for shown in (capsys.readouterr().out, path.read_text(), str(OrcaError(text))):
        assert "hunter2" not in shown
        assert "***" in shown


@pytest.mark.parametrize("text", ["http://host:8181/v1/t@5", "file:///t@-1", "Unexpected token: x"])
def test_other_text_is_left_as_it_is(text):
    assert errors.redact_secrets(text) == text
