"""A program that reads a PDF on standard input and writes its text to standard output.

It runs as a separate process because a thread cannot be stopped or limited in memory. The kernel
enforces its limits, so they hold even if the facade dies. It imports nothing from Tokenplane, which
keeps its start fast.
"""

import contextlib
import io
import os
import resource
import sys

MAX_PAGES = 200
MAX_CHARACTERS = 1_000_000
_MEMORY_BYTES = 1 << 30


def extract(pdf: bytes) -> str:
    """Return the text of the first pages, each under its page number, or "" if there is none."""
    from pypdf import PdfReader  # The facade imports this module only for its path and limits.

    pages = PdfReader(io.BytesIO(pdf)).pages
    texts: list[str] = []
    characters = read = 0
    while read < min(len(pages), MAX_PAGES) and characters <= MAX_CHARACTERS:
        text = pages[read].extract_text().strip()
        read += 1
        if text:
            texts.append(f"[Page {read}]\n{text}")
            characters += len(text)
    if texts and read < len(pages):
        texts.append(f"[Only the first {read} of {len(pages)} pages were read.]")
    return "\n\n".join(texts)


def main(cpu_seconds: int) -> None:
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for kind, limit in ((resource.RLIMIT_CPU, cpu_seconds), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        # This fails if the inherited limit is lower, and for memory on macOS.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(kind, (limit, limit))
    text = extract(sys.stdin.buffer.read())
    sys.stdout.buffer.write(text[: MAX_CHARACTERS + 1].encode(errors="replace"))


if __name__ == "__main__":
    main(int(sys.argv[1]))
