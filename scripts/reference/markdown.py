"""Markdown that both MkDocs and a repository page render."""

import re
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(_cell, line)) + " |\n" for line in lines)


def escaped(text: str) -> str:
    """Escape what would otherwise be read as an HTML tag, outside code spans."""
    return re.sub(r"(`[^`]*`)|<", lambda found: found[1] or "&lt;", text)


def _cell(text: str) -> str:
    return escaped(" ".join(text.split())).replace("|", r"\|")
