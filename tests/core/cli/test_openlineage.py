"""`orca openlineage`."""

import json
import os
from contextlib import suppress
from datetime import datetime

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator, FormatChecker

from orca_core import tables
from orca_core.cli import main
from tests.core.lineage.steps import frame, make


def build_object_schema(required, **optional):
    return {"type": "object", "required": list(required), "properties": required | optional}


# What OpenLineage 2-0-2 demands of a RunEvent. Its client doesn't ship the schema's file.
TEXT = {"type": "string"}
URI = {"type": "string", "pattern": r"^[a-z][a-z0-9+.-]*:\S+$"}
FACETS = {"additionalProperties": build_object_schema({"_producer": URI, "_schemaURL": URI})}
NAMED = build_object_schema({"namespace": TEXT, "name": TEXT}, facets=FACETS)
RUN_EVENT = build_object_schema(
    {
        "eventTime": {"type": "string", "pattern": r"^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)$"},
        "producer": URI,
        "schemaURL": {
            "const": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent"
        },
        "run": build_object_schema({"runId": {"type": "string", "format": "uuid"}}, facets=FACETS),
        "job": NAMED,
    },
    eventType={"enum": ["START", "RUNNING", "COMPLETE", "ABORT", "FAIL", "OTHER"]},
    inputs={"type": "array", "items": NAMED},
    outputs={"type": "array", "items": NAMED},
)


@pytest.fixture(autouse=True)
def _no_receiver(monkeypatch, tmp_path):
    """Events go nowhere that the machine's own configuration names."""
    for name in [name for name in os.environ if name.startswith("OPENLINEAGE")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def export_events(*arguments, **env):
    return CliRunner().invoke(main, ["openlineage", *arguments], env=env, catch_exceptions=False)


def get_versions(datasets):
    facets = [item["facets"] for item in datasets]
    return {
        facet["symlinks"]["identifiers"][0]["name"]: facet["version"]["datasetVersion"]
        for facet in facets
    }


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("s3://bucket/warehouse/l/a/", ("s3://bucket", "warehouse/l/a")),
        ("s3a://bucket/a#1", ("s3://bucket", "a#1")),
        ("gs://bucket/l/a", ("gs://bucket", "l/a")),
        ("abfs://c@s.dfs.core.windows.net/a", ("abfss://c@s.dfs.core.windows.net", "a")),
        ("hdfs://namenode:8020/l/a", ("hdfs://namenode:8020", "/l/a")),
        ("file:///lake/l/a", ("file", "/lake/l/a")),
        ("file:/lake/l/a", ("file", "/lake/l/a")),
        ("/lake/l/a", ("file", "/lake/l/a")),
    ],
)
def test_a_dataset_is_named_after_its_location(lake, location, expected):
    with lake.run("nightly") as run, run.step("copy", reads=["l.a"], writes=["l.a"]) as ctx:
        ctx.pin(location, 1, "l.a")
        ctx.committed(location, 2, "l.a")

    completed = json.loads(export_events().output.splitlines()[-1])

    datasets = [*completed["inputs"], *completed["outputs"]]
    assert [(item["namespace"], item["name"]) for item in datasets] == [expected] * 2


def test_each_attempt_is_a_valid_run_with_dataset_versions(lake):
    source = make(lake, "l.a")
    with lake.run("nightly") as run:
        for fails in (True, False):
            with suppress(ValueError), run.step("b", "1", reads=["l.a"], writes=["l.b"]) as ctx:
                tables.read(ctx, "l.a")
                if fails:
                    raise ValueError("no luck")
                made = tables.append(ctx, "l.b", frame("1"))

    text = export_events("2", "--namespace", "prod").output
    events = [json.loads(line) for line in text.splitlines()]

    for event in events:
        Draft202012Validator(RUN_EVENT, format_checker=FormatChecker()).validate(event)
        assert (event["job"]["namespace"], event["job"]["name"]) == ("prod", "nightly.b")
        assert get_versions(event["inputs"]) == {"l.a": str(source.snapshot)}
    assert [event["eventType"] for event in events] == ["START", "FAIL", "START", "COMPLETE"]
    ids = [event["run"]["runId"] for event in events]
    assert ids[0] == ids[1] != ids[2] == ids[3]
    times = [datetime.fromisoformat(event["eventTime"]) for event in events]
    assert times == sorted(times)
    assert events[1]["run"]["facets"]["errorMessage"]["message"] == "ValueError: no luck"
    assert get_versions(events[3]["outputs"]) == {"l.b": str(made.snapshot_id)}
    assert export_events("--namespace", "prod").output.endswith(text)


def test_events_are_sent_through_the_configured_transport(lake, tmp_path):
    make(lake, "l.a")
    assert "OPENLINEAGE_URL" in export_events("--send").output
    transport = {"type": "file", "log_file_path": str(tmp_path / "events"), "append": True}

    export_events("--send", OPENLINEAGE__TRANSPORT=json.dumps(transport))

    sent = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert [event["eventType"] for event in sent] == ["START", "COMPLETE"]
