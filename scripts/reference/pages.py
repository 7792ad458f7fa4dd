"""The generated pages, and what generates each."""

from collections.abc import Callable
from pathlib import Path

from scripts.reference import grpc_page, http_page, metrics_page

FOLDER = grpc_page.ROOT / "docs/reference"
MARKER = "<!-- `make reference` writes the rest of this page. -->\n"
PAGES: dict[Path, Callable[[], str]] = {
    FOLDER / "grpc.md": grpc_page.generate,
    FOLDER / "http.md": http_page.generate,
    FOLDER / "metrics.md": metrics_page.generate,
}


def rewritten(page: Path) -> str:
    return page.read_text().partition(MARKER)[0] + MARKER + PAGES[page]()
