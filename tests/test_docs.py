import re

import pytest

from tests.engines.families.catalog import FAMILIES
from tests.harness.processes import ROOT

PAGES = [
    *sorted(ROOT.glob("*.md")),
    ROOT / "tests/README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]


def test_every_test_that_a_guarantee_names_exists():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "tests/README.md").read_text()))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", sources))


def test_the_table_of_model_families_names_the_parsers_that_are_tested():
    rows = (ROOT / "docs/reference/model-families.md").read_text().splitlines()
    for family in (each for each in FAMILIES.values() if each.markup):
        parsers = [f"`{name}`" for name in (*family.vllm, *family.sglang) if name]
        assert any(all(parser in row for parser in parsers) for row in rows), family.markup


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"
