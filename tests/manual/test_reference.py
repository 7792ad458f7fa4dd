"""The reference and troubleshooting pages agree with the code."""

import ast
import re

import pytest

from data_plane.runtime.options import flag_of
from scripts.reference.http_page import fetch
from scripts.reference.pages import FOLDER, PAGES, rewritten
from tests.harness.processes import ROOT
from tokenplane.config.commands import COMMANDS

SOURCES = [
    path
    for name in ("control_plane", "data_plane", "tokenplane")
    for path in (ROOT / name).rglob("*.py")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_generated_page_is_up_to_date(page):
    assert page.read_text() == rewritten(page), "run `make reference`"


def test_the_metrics_page_has_every_metric_of_a_real_scrape():
    scraped = re.findall(r"(?m)^# TYPE (tokenplane_(?!process_)\w+)", fetch("/metrics"))
    listed = re.findall(r"(?m)^\| `(\w+)`", (FOLDER / "metrics.md").read_text())
    assert scraped
    assert set(scraped) <= set(listed)


def string_literals():
    """Yield the product's strings, with "…" in place of each formatted value."""
    for path in SOURCES:
        tree = ast.parse(path.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.JoinedStr):
                yield "".join(x.value if isinstance(x, ast.Constant) else "…" for x in node.values)
            elif isinstance(node, ast.Constant) and node not in docstrings:
                yield re.sub(r"%[.\d]*[srdfg]", "…", str(node.value))


def test_every_message_on_the_troubleshooting_page_is_in_the_source():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    messages, source = re.findall(r"(?m)^\| `([^`]+)`", page), "\n".join(string_literals())
    assert len(messages) > 25
    assert [message for message in messages if message not in source] == []


def test_every_command_that_the_manual_names_exists():
    first_words = {command.first_word for command in COMMANDS.values()}
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for word, rest in re.findall(r"(?m)(?:^|`)tokenplane ([a-z]+)([^`\n#]*)", page.read_text()):
            assert word in first_words, page
            flags = set(re.findall(r"--(?!no-|help)[a-z-]+", rest))
            keys = (key for x in COMMANDS.values() if x.first_word == word for key in x.options)
            assert flags <= set(map(flag_of, keys)), page
