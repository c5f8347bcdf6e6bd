"""Runs the code in the README and the docs, and checks their links, paths and reference tables."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from orca_core import errors
from orca_core.state import schema

ROOT = Path(__file__).parent.parent
DOCS_PAGES = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS_PAGES]
PYTHON_BLOCK = re.compile(r"^(<!-- not run.*\n)?```python\n((?s:.*?))^```", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
SOURCE_PATH = re.compile(
    r"(?<![\w/.-])(?:orca_core|orca_dagster|example_repo|benchmarks|tests|docs|\.ci)/[\w/.-]*\w"
)
MODULE_COMMAND = re.compile(r"python -m ([\w.]*\w)")


def get_page_id(page):
    return str(page.relative_to(ROOT))


def extract_code(page):
    blocks = PYTHON_BLOCK.findall(page.read_text())
    return "\n".join(code for skip_marker, code in blocks if not skip_marker)


def extract_anchors(page):
    prose = re.sub(r"^```(?s:.*?)^```", "", page.read_text(), flags=re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def extract_first_column_names(page_name):
    """Returns the code spans in the first column of a reference page's tables."""
    text = (ROOT / "docs/reference" / page_name).read_text()
    return set(re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\|([^|]*)", text, re.MULTILINE))))


@pytest.mark.parametrize("page", list(filter(extract_code, PAGES)), ids=get_page_id)
def test_page_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(extract_code(page))
    process = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_page_links_resolve(page):
    for path, anchor in RELATIVE_LINK.findall(page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS_PAGES], ids=get_page_id)
def test_page_names_only_existing_paths_and_modules(page):
    text = page.read_text()
    assert [path for path in SOURCE_PATH.findall(text) if not (ROOT / path).exists()] == []
    modules = [ROOT.joinpath(*name.split(".")) for name in MODULE_COMMAND.findall(text)]
    for module in modules:
        assert module.with_suffix(".py").exists() or (module / "__main__.py").exists(), module


def test_readme_links_to_every_page():
    paths = {path for path, _ in RELATIVE_LINK.findall((ROOT / "README.md").read_text())}
    assert set(map(get_page_id, DOCS_PAGES)) - paths == set()


def test_format_reference_lists_every_state_table():
    names = extract_first_column_names("formats.md")
    assert set(schema.metadata.tables) - names == set()


def test_error_reference_lists_every_error():
    classes = (value for value in vars(errors).values() if isinstance(value, type))
    expected = {cls.__name__ for cls in classes if errors.OrcaError in cls.__bases__}
    assert extract_first_column_names("errors.md") == expected
