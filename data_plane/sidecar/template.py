"""The per-token path: a chunk that differs from an earlier one only in its text is not parsed."""

import re
from typing import Self

import msgspec

from data_plane.codec.jsontext import Object
from data_plane.sdk.attempt import Attempt
from data_plane.transport.seam import NO_TOKEN

_STRING = rb'("(?:[^"\\]|\\.)*")'
_CHAT_TEXT = re.compile(rb'"content": ?' + _STRING)
_COMPLETION_TEXT = re.compile(rb'"text": ?' + _STRING)
_TOKEN_ID = re.compile(rb'"token_ids": ?\[(\d+)\]')
_LONGEST_EVENT = 4096
_ID_DIGITS = 9
_read_string = msgspec.json.Decoder(str).decode


class Template:
    """An event as `prefix TEXT suffix`, or as `prefix TEXT middle ID suffix`."""

    __slots__ = ("_end", "_middle", "_prefix", "_start", "_suffix", "used")

    def __init__(self, prefix: bytes, middle: bytes, suffix: bytes) -> None:
        self._prefix, self._middle, self._suffix = prefix, middle, suffix
        self._start, self._end = len(prefix), -len(suffix)
        self.used = False

    @classmethod
    def of(cls, event: bytes, chat: bool, with_id: bool) -> Self | None:
        """`event` must be a plain delta. A key that it holds twice leaves the text in doubt."""
        key, pattern = (b'"content"', _CHAT_TEXT) if chat else (b'"text"', _COMPLETION_TEXT)
        if len(event) > _LONGEST_EVENT or event.count(key) != 1:
            return None
        if not (text := pattern.search(event)):
            return None
        prefix = event[: text.start(1)]
        if not with_id:
            return cls(prefix, b"", event[text.end() :])
        if event.count(b'"token_ids"') != 1 or not (token := _TOKEN_ID.search(event, text.end())):
            return None
        return cls(prefix, event[text.end() : token.start(1)], event[token.end(1) :])

    def send(self, event: bytes, attempt: Attempt) -> bool:
        """Send the event as a plain delta, if it fits."""
        if not (event.startswith(self._prefix) and event.endswith(self._suffix)):
            return False
        inner = event[self._start : self._end]
        token_id = NO_TOKEN
        if self._middle:
            inner, _, digits = inner.rpartition(self._middle)
            if not digits.isdigit() or len(digits) > _ID_DIGITS:
                return False
            token_id = int(digits)
        try:
            text = _read_string(inner)  # It fails unless all that differs is one string.
        except (msgspec.DecodeError, UnicodeError):
            return False
        if not text:
            return False
        attempt.text(text, token_id)
        self.used = True
        return True


def is_plain_delta(choice: Object) -> bool:
    """Whether a choice of a chunk brings text for choice 0, and no other news."""
    if choice.get("index") or choice.get("finish_reason") or choice.get("logprobs"):
        return False
    if type(delta := choice.get("delta")) is not dict:
        return bool(choice.get("text"))
    news = {key for key, value in delta.items() if value}
    return news - {"role"} == {"content"}
