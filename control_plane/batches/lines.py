"""Splits a batch's input file into lines, and parses one line."""

import re
from collections.abc import AsyncIterable, AsyncIterator
from typing import NamedTuple

import msgspec

MAX_ID_CHARACTERS = 512
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NOT_BLANK = re.compile(rb"[^ \t\r\n]")
_FIELDS = "custom_id, method, url and body"


class RawLine(NamedTuple):
    #: Counted from 1 and including blank lines, as in an editor.
    number: int
    offset: int
    #: None if the line is over the size limit.
    text: bytes | None


class Line(NamedTuple):
    custom_id: str
    body: bytes


class InvalidLine(Exception):
    def __init__(self, code: str, message: str, param: str = "") -> None:
        self.code, self.message, self.param = code, message, param


async def split(pages: AsyncIterable[bytes], max_bytes: int) -> AsyncIterator[list[RawLine]]:
    """Yield the non-blank lines, a few hundred at a time."""
    splitter = _Splitter(max_bytes)
    async for page in pages:
        at = 0
        while at < len(page):
            lines, at = splitter.take(page, at)
            yield lines
        splitter.page_offset += len(page)
    yield splitter.take(b"\n", 0)[0]


class _Splitter:
    _GROUP = 256

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.page_offset = 0
        self._number = 1
        # The current line so far. Its pieces are dropped once it is too long.
        self._pieces: list[bytes] = []
        self._size = 0

    def take(self, page: bytes, at: int) -> tuple[list[RawLine], int]:
        """Return the next lines that end in `page`, and the position to go on from."""
        lines: list[RawLine] = []
        for _ in range(self._GROUP):
            if not self._size:
                found = _NOT_BLANK.search(page, at)
                start = found.start() if found else len(page)
                self._number += page.count(b"\n", at, start)
                at = start
            end = page.find(b"\n", at)
            piece = page[at:end] if end >= 0 else page[at:]
            self._size += len(piece)
            self._pieces = [*self._pieces, piece] if 0 < self._size <= self._max_bytes else []
            if end < 0:
                return lines, len(page)
            text = b"".join(self._pieces) or None
            if text is None or text.removeprefix(_BYTE_ORDER_MARK).strip():
                lines.append(RawLine(self._number, self.page_offset + end - self._size, text))
            self._pieces, self._size, at = [], 0, end + 1
            self._number += 1
        return lines, at


class _Fields(msgspec.Struct):
    custom_id: object = None
    method: object = None
    url: object = None
    body: msgspec.Raw = msgspec.Raw(b"null")


_decode = msgspec.json.Decoder(_Fields).decode


def parse(text: bytes, endpoint: str) -> Line:
    """Check a line's envelope. The body is left to its API. Raises InvalidLine."""
    try:
        # Files that were concatenated can have a byte order mark on any line.
        fields = _decode(text.decode("utf-8-sig"))
    except UnicodeError:
        raise InvalidLine("invalid_json_line", "is not UTF-8; save the file as UTF-8") from None
    except msgspec.ValidationError:
        raise InvalidLine("invalid_json_line", f"must be a JSON object with {_FIELDS}") from None
    except (msgspec.DecodeError, RecursionError) as problem:
        why = f"is not one whole JSON object ({problem}); write each request on a line of its own"
        raise InvalidLine("invalid_json_line", why) from None
    body = bytes(fields.body)
    given = fields.custom_id, fields.method, fields.url, None if body == b"null" else body
    for name, value in zip(_Fields.__struct_fields__, given, strict=True):
        if value is None:
            raise InvalidLine("missing_required_parameter", f"has no {name}", name)
    if not (isinstance(fields.custom_id, str) and 0 < len(fields.custom_id) <= MAX_ID_CHARACTERS):
        why = f"needs a string of 1 to {MAX_ID_CHARACTERS} characters as its custom_id"
        raise InvalidLine("invalid_value", why, "custom_id")
    if str(fields.method).upper() != "POST":
        raise InvalidLine("invalid_method", 'must have the method "POST"', "method")
    if fields.url != endpoint:
        why = f"has the url {str(fields.url)[:100]!r}, but the batch's endpoint is {endpoint!r}"
        raise InvalidLine("mismatched_url", why, "url")
    if not body.startswith(b"{"):
        raise InvalidLine("invalid_value", "needs a JSON object as its body", "body")
    return Line(fields.custom_id, body)
