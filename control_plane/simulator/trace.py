"""Reads request traces in Mooncake's format: JSON Lines, with one request per line."""

import gzip
import itertools
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

Line = TypeVar("Line")

MAX_TOKENS = 10_000_000
_CHARACTERS_PER_TOKEN = 4


class TraceError(Exception):
    """A trace cannot be read. The message names the file, the line and the cause."""


@dataclass(frozen=True, slots=True)
class TracedRequest:
    #: Seconds since the trace's first request.
    arrival: float
    prompt_tokens: int
    output_tokens: int
    #: An id for each block of the prompt. Equal ids imply an equal prefix up to that block.
    blocks: tuple[int, ...]
    #: The conversation's id, or "" if the trace has no conversations.
    conversation: str = ""
    is_last_turn: bool = False

    def prompt(self, block_tokens: int) -> str:
        """Synthetic text, four characters per token. Equal block ids give equal text."""
        size = block_tokens * _CHARACTERS_PER_TOKEN
        text = "".join((f"{block:015x} "[::-1] * (size // 16 + 1))[:size] for block in self.blocks)
        return text[: self.prompt_tokens * _CHARACTERS_PER_TOKEN]


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int | str]


def read_trace(path: Path, block_tokens: int = 512) -> list[TracedRequest]:
    """Read a trace, which may be gzipped, and return its requests in arrival order."""
    lines = []
    for number, line in json_lines(path, _Line, ("turns", "conversations, which need --agents N")):
        if len(line.hash_ids) > -(-line.input_length // block_tokens):
            raise TraceError(
                f"{path}, line {number}: {len(line.hash_ids)} hash_ids are too many for "
                f"{line.input_length} tokens in blocks of {block_tokens}; set --block-tokens"
            )
        lines.append(line)
    if not lines:
        raise TraceError(f"{path} holds no requests")
    lines.sort(key=lambda line: line.timestamp)
    return _requests_of(lines, block_tokens)


def json_lines(path: Path, kind: type[Line], other: tuple[str, str]) -> Iterator[tuple[int, Line]]:
    """Yield each non-empty line's number and decoded value.

    `other` is a key that identifies the other trace format, and a description of that format. It is
    used for a hint when the user passes the wrong kind of file.
    """
    for number, text in enumerate(text_of(path).split("\n"), 1):
        if text.strip():
            yield number, decode(text, kind, f"{path}, line {number}", other)


def decode(text: str, kind: type[Line], place: str, other: tuple[str, str]) -> Line:
    try:
        return msgspec.json.decode(text.strip(), type=kind, strict=False)
    except msgspec.ValidationError as error:
        hint = f"; it seems to hold {other[1]}" if f'"{other[0]}"' in text else ""
        raise TraceError(f"{place}: {error}{hint}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{place}: not one JSON object ({error})") from None


def text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    # An undecodable byte matters only outside a JSON string, where the error names its line.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _requests_of(lines: list[_Line], block_tokens: int) -> list[TracedRequest]:
    """Renumber the hash ids so that blocks match only after an equal prefix.

    Blocks beyond a line's `hash_ids` get unique ids, and are never shared.
    """
    new_ids = itertools.count()
    numbers: dict[tuple[int, str], int] = {}
    requests = []
    for line in lines:
        blocks, parent = [], -1
        for id in line.hash_ids:
            parent = numbers.setdefault((parent, str(id)), next(new_ids))
            blocks.append(parent)
        blocks += itertools.islice(new_ids, -(-line.input_length // block_tokens) - len(blocks))
        arrival = (line.timestamp - lines[0].timestamp) / 1000
        output_tokens = max(line.output_length, 1)
        requests.append(TracedRequest(arrival, line.input_length, output_tokens, tuple(blocks)))
    return requests
