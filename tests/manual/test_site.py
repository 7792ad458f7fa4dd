"""The site that `make docs` builds."""

import re

from tests.harness.processes import ROOT, missing

SITE = ROOT / ".build/site"
# A URL with a host that the browser would load: a source, a linked file, or one in a style sheet.
_REMOTE = re.compile(r"""(?:\bsrc=|<link[^>]*\bhref=|url\(|@import )["']?(?:https?:)?//[^\s"')]*""")


def test_the_pages_load_nothing_from_other_hosts():
    if not (SITE / "index.html").exists():
        missing("the site is not built; `make docs` builds it")
    for path in (*SITE.rglob("*.html"), *SITE.rglob("*.css")):
        assert not _REMOTE.findall(path.read_text()), path
        # The theme fetches its diagram renderer from a CDN for such a block.
        assert path.suffix == ".css" or 'class="mermaid"' not in path.read_text(), path
