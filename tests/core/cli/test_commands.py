"""The `orca` command, as it is typed."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from datetime import timedelta
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from orca_core import Lake, lineage, tables
from orca_core.cli import main
from orca_core.iceberg import catalogs
from orca_core.model.identity import StepDefinition
from orca_core.testing import InjectedCrash, crash_after_commit
from tests.core.lineage.steps import SAME_DAY, frame, make, record

ODD_NAME = "l.[red]<b>&amp;\"x'"
ODD_KEY = '[/] <script>"a", b\\ `c` \x1b[2J é'
DAGSTER_RUN = "0a1b2c3d-0000-4000-8000-000000000001"


def orca(line, code=0, **env):
    result = CliRunner().invoke(main, shlex.split(line), env=env, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def as_json(line):
    return json.loads(CliRunner().invoke(main, [*shlex.split(line), "--format=json"]).stdout)


def split_words(output):
    """Each line of a table, without its heading."""
    return [line.split() for line in output.splitlines()[2:]]


@pytest.fixture
def chain(lake):
    first = make(lake, "lake.flights", "01")
    middle = make(lake, "lake.delays", "01", reads={"lake.flights": SAME_DAY})
    return first, middle, make(lake, "lake.report", reads={"lake.delays": {}})


@pytest.fixture
def odd(lake):
    make(lake, ODD_NAME, ODD_KEY, step="[b]step</b>")
    make(lake, "l.b", ODD_KEY, reads={ODD_NAME: SAME_DAY})
    return shlex.quote(ODD_NAME)


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "orca_core.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in ("lineage", "stale", "maintain", "undo"))
    assert not re.search("sqlalchemy|pyiceberg|pyarrow|rich|dagster", done.stderr)


def test_lineage_shows_the_latest_snapshot_back_and_forward(chain):
    first, middle, last = chain
    assert [line.rstrip() for line in orca("lineage lake.delays").splitlines()] == [
        f"lake.delays@{middle.snapshot}",
        "",
        "Made from",
        f"└── lake.delays  {middle.snapshot}",
        "    partition 01, step delays, run 2",
        f"    └── lake.flights  {first.snapshot}",
        "        partition 01, step flights, run 1",
        "",
        "Made into",
        f"└── lake.report  {last.snapshot}",
        "    step report, run 3",
    ]


def test_lineage_takes_a_snapshot_and_shows_that_it_has_expired(lake, chain):
    make(lake, "lake.flights", "01")
    lake.maintain("lake.flights", keep=timedelta(0), compact=False)

    assert "Made into: nothing" in orca("lineage lake.flights")
    shown = orca(f"lineage lake.flights {chain[0].snapshot}")
    assert f"{chain[0].snapshot} (expired)" in shown
    assert "lake.report" in shown
    assert [line[1] for line in split_words(orca("commits lake.flights"))] == ["4", "(expired)"]


def test_a_walk_that_was_cut_says_so_in_every_format(chain):
    for form in ("text", "mermaid", "dot", "html"):
        assert "Cut at depth 1" in orca(f"lineage lake.report --depth 1 --format {form}")
        assert "Cut at" not in orca(f"lineage lake.report --depth 2 --format {form}")
    assert as_json("lineage lake.report --depth 1")["back"]["cut"] is True


def test_many_partitions_are_grouped(lake):
    for day in range(10, 22):
        make(lake, "l.a", str(day))
        make(lake, "l.b", str(day), reads={"l.a": SAME_DAY})
    make(lake, "l.c", reads={"l.b": {}})

    assert orca("lineage l.c --rows").count("12 partitions from 10 to 21") == 2
    assert orca("lineage l.c --rows --ungrouped").count("step a,") == 12
    assert "partition 11, step a, run 3" in orca("lineage l.b --partition 11")
    page = orca("lineage l.c --rows --format html")
    assert page.count("<rect") == 3
    assert all(str(record.snapshot) in page for record in lineage.commits(lake.state, "l.a"))

    make(lake, "l.a", *map(str, range(10, 22)))
    lines = [" ".join(line[:5]) for line in split_words(orca("stale"))]
    assert lines == ["l.b 10 … 21 (12)", "l.c l.b is stale"]
    assert len(split_words(orca("stale l.b --ungrouped"))) == 12


def test_json_has_snapshot_ids_as_strings(lake, chain):
    first, middle = ({"dataset": at.dataset, "snapshot": str(at.snapshot)} for at in chain[:2])
    walk = as_json("lineage lake.delays")["back"]
    assert [made["at"] for made in walk["made"]] == [middle, first]
    assert walk["edges"] == [{"from": first, "to": middle}]
    assert as_json("datasets lake.flights")[0]["latest"] == first["snapshot"]
    assert as_json("commits lake.flights")[0]["snapshot"] == first["snapshot"]
    assert as_json("runs 2")[0]["inputs"] == [first]
    change = make(lake, "lake.flights", "01")
    assert as_json("stale")[0]["source"]["snapshot"] == str(change.snapshot)


def test_listings_are_tables(lake, chain):
    newest = make(lake, "lake.flights", "02")
    row = ["lake.flights", "nightly", "nightly", "2", str(newest.snapshot), "4"]
    assert split_words(orca("datasets"))[1] == row
    assert ["nightly", "writes", "lake.report"] in split_words(orca("flows"))
    assert split_words(orca("commits lake.flights"))[0][1:5] == ["4", "nightly", "flights", "02"]
    assert [line[:3] for line in split_words(orca("runs -n 1"))] == [
        ["4", "nightly", "finished"],
        ["These", "are", "the"],
    ]
    assert 'Did you mean "nightly"' in orca("runs --pipeline nightyl")


def test_stale_gives_the_cause_and_can_fail_a_script(lake, chain):
    assert orca("stale --check") == "Nothing is stale.\n"
    change = make(lake, "lake.flights", "01")
    assert [" ".join(line) for line in split_words(orca("stale --check", code=3))] == [
        f"lake.delays 01 lake.flights changed in snapshot {change.snapshot}",
        "lake.report lake.delays is stale",
    ]


def test_a_runs_attempts_and_logs_are_found_by_either_id(lake):
    step = StepDefinition("p", "load", "a/b", ["a/b"], external_id=DAGSTER_RUN)
    attempt = lake.begin_attempt(step, "token")
    attempt.ctx.log("[bold]first\x1b[2J")
    attempt.end("failed", "ValueError: no rows")

    for run in ("1", DAGSTER_RUN, DAGSTER_RUN[:8]):
        assert split_words(orca(f"runs {run}"))[0][:4] == ["load", "a/b", "1", "failed"]
    shown = orca("logs 1 load --partition a/b --attempt 1")
    assert "[bold]first\\x1b[2J" in shown
    assert "ValueError: no rows" in shown
    assert "[bold]first\x1b[2J" in as_json("logs 1")[0]["log"]
    shutil.rmtree(lake.logs)
    assert "ValueError: no rows" in orca("logs 1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lineage lake.reprot", 'Did you mean "lake.report"?'),
        ("commits report", 'Did you mean "lake.report"?'),
        ("stale LAKE.DELAYS", 'Did you mean "lake.delays"?'),
        ("datasets zzz", "`orca datasets` lists them"),
        ("lineage lake.report 5", "No step has read or committed lake.report@5"),
        ("lineage lake.delays -p 02", "No commit to lake.delays holds partition '02'"),
        ("runs 99999999999999999999999", "There is no run"),
        ("logs 1 flihgts", 'Did you mean "flights"?'),
        ("logs 1 --attempt 2", "no such attempt 2"),
        ("settle lake.report 5 --made", "Orca never wrote snapshot 5"),
    ],
)
def test_a_mistake_gets_a_message(chain, line, message):
    assert message in orca(line, code=1)


@pytest.mark.parametrize(
    "line",
    ["lineage l.a", "datasets", "flows", "commits l.a", "runs", "logs 1", "stale", "rebuild"],
)
def test_no_lake_is_made_where_there_is_none(tmp_path, line):
    assert "--home or ORCA_HOME" in orca(line, code=1)
    assert list(tmp_path.iterdir()) == []


def test_the_lake_is_found_by_variables_or_flags(tmp_path, state_url):
    properties = {"uri": f"sqlite:///{tmp_path}/prod.db", "warehouse": f"file://{tmp_path}/data"}
    with Lake(
        tmp_path / "other", catalog=catalogs.named("prod", properties), state=state_url
    ) as lake:
        make(lake, "l.a")
        make(lake, "l.b", reads={"l.a": {}})
        make(lake, "l.a")
    lake.catalog.close()
    env = {f"PYICEBERG_CATALOG__PROD__{key.upper()}": value for key, value in properties.items()}

    assert "l.b" in orca("stale", ORCA_STATE=state_url, ORCA_CATALOG="prod", **env)
    assert "l.b" in orca(f"stale --state {state_url} --catalog prod", **env)
    assert "l.b" in orca("datasets", ORCA_STATE=state_url)
    assert "There is no catalog" in orca("stale", code=1, ORCA_STATE=state_url)


def test_odd_names_stay_text_on_a_terminal(lake, odd):
    make(lake, ODD_NAME, ODD_KEY, step="[b]step</b>")
    formatted = ODD_KEY.replace("\x1b", "\\x1b")
    for line in (f"lineage {odd} -p {shlex.quote(ODD_KEY)}", f"commits {odd}", "stale", "runs 1"):
        shown = orca(line, COLUMNS="200")
        assert formatted in shown
        assert ODD_NAME in shown or "[b]step</b>" in shown
    assert as_json(f"commits {odd}")[0]["partition"] == ODD_KEY


def test_odd_names_stay_text_in_the_page_and_in_mermaid(odd):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    page = orca(f"lineage {odd} --format html")
    parser.feed(page)
    assert ODD_NAME in texts
    assert not tags & {"script", "link", "img"}
    assert "http" not in page

    labels = re.findall(r'\["(.*)"\]', orca(f"lineage {odd} --format mermaid"))
    assert not re.search(r'["<>`\[\]&]', "".join(labels).replace("<br>", ""))
    assert ODD_NAME in re.sub(r"#(\d+);", lambda code: chr(int(code[1])), "".join(labels))


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz isn't installed")
def test_graphviz_draws_odd_names_as_they_are(odd):
    source = orca(f"lineage {odd} --format dot")
    drawn = subprocess.run(["dot", "-Tsvg"], input=source.encode(), capture_output=True, check=True)
    texts = list(ElementTree.fromstring(drawn.stdout).itertext())
    assert ODD_NAME in texts
    assert f"partition {ODD_KEY}".replace("\x1b", "\\x1b") in texts


def test_tables_that_feed_each_other_can_be_drawn(lake):
    with lake.run("p") as run:
        last = record(run, "seed", [], ["l.seed"])
        for turn in range(10):
            last = record(run, "ab"[turn % 2], [last], [f"l.{'ab'[turn % 2]}"], str(turn))

    assert "shown elsewhere" in orca("lineage l.b")
    assert orca("lineage l.b --format html").count('class="edge"') == 4


def test_rebuild_brings_a_deleted_database_back(lake, chain):
    before = orca("lineage lake.report")
    lake.close()
    for file in lake.home.glob("state.db*"):
        file.unlink()

    assert orca("rebuild") == "Tables: 3. Commits found: 3, restored: 3.\n"
    assert orca("lineage lake.report") == before


def test_settle_records_a_commit_whose_writer_died(lake):
    with (
        pytest.raises(InjectedCrash),
        crash_after_commit(),
        lake.run("p") as run,
        run.step("s", writes=["l.a"]) as ctx,
    ):
        tables.append(ctx, "l.a", frame("1"))
    snapshot = lake.catalog.load_table("l.a").current_snapshot().snapshot_id
    assert "--made or --not-made" in orca(f"settle l.a {snapshot}", code=2)
    assert as_json("commits l.a") == []

    orca(f"settle l.a {snapshot} --made")

    assert [record["snapshot"] for record in as_json("commits l.a")] == [str(snapshot)]


def test_lineage_follows_rows_unless_snapshots_or_json_are_requested(lake):
    first, second = make(lake, "l.a", "01"), make(lake, "l.a", "02")
    make(lake, "l.b", "01", reads={"l.a": SAME_DAY})

    for form in ("text", "mermaid", "dot"):
        for option, expected in (("", first), ("--snapshots", second)):
            output = orca(f"lineage l.b --format {form} {option}")
            assert [ref for ref in (first, second) if str(ref.snapshot) in output] == [expected]
    assert as_json("lineage l.b")["back"]["made"][1]["at"]["snapshot"] == str(second.snapshot)
    assert "--snapshots" in orca("lineage l.b --snapshots --partition 01", code=2)
