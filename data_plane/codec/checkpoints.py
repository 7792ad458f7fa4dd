"""Parses only what an agent's turn adds to its previous request.

An agent sends its whole conversation in every request. So when a long conversation is read, the
reader's state a few items before its end is cached as a *checkpoint*, under a hash of the bytes up
to there. If a later conversation starts with the same bytes, they are cut out of its body, and the
reader continues from the checkpoint:

    {"messages":[A,B,C,D,E],"tools":T}       reads everything, and saves the state after B
    {"messages":[A,B,C,D,E,F,G],"tools":T}   reads C to G, and saves the state after D

The conversation is located without parsing, so the cut is verified: a random marker takes the place
of the cut bytes, and must turn up as the conversation's first item. Any other field that the state
depends on, such as the tools, must be equal byte for byte. Otherwise the whole body is read.
"""

import re
import secrets
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128

from data_plane.codec.jsontext import Object, count_values, dump, load_object, split_object
from data_plane.codec.limits import MAX_CONTAINERS, MAX_JSON_BYTES
from data_plane.runtime.large import LARGE_BYTES

#: Checkpoints are found by the hash of a whole number of strides, and are at least one apart.
STRIDE_BYTES = 8 << 10
IDLE_SECONDS = 600.0
# Clients rewrite their last items in the next turn, for example by moving `cache_control`.
_UNSETTLED_ITEMS = 3
# The memory of a checkpoint: its text as JSON and as a prompt, and the overhead of a parsed value.
_COPIES, _VALUE_BYTES = 2, 64
_MARKER = dump(secrets.token_urlsafe(12))
_SEED = secrets.randbits(64)
_NO_COMMA, _COMMA = re.compile(rb"[ \t\r\n]*"), re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Layout:
    """Where an API has its conversation, and the other fields that its reader's state depends on.

    `ignored` matches the start of such a field, if that varies and the reader drops it.
    """

    def __init__(self, key: str, *context: str, ignored: bytes = b"") -> None:
        self.key = key
        # Requests with different salts must not be able to detect each other's prefixes.
        self.context = (*context, "cache_salt")
        self.opening = re.compile(rb'"%b"\s*:\s*\[' % key.encode())
        self._ignored = re.compile(b"(?:%b)?" % ignored)

    def context_of(self, fields: dict[str, msgspec.Raw]) -> list[bytes]:
        texts = [bytes(fields.get(key, b"")) for key in self.context]
        return [text[_end_of(self._ignored, text, 0) :] for text in texts]


@dataclass(slots=True)
class Checkpoint:
    """Tells a reader where to continue, and receives its new state.

    The first `start` items were not parsed, and `state` stands for them. If the checkpoint is due,
    the reader saves its state after `stop` items. A state is shared, and must never be modified.
    """

    state: Any = None
    start: int = 0
    stop: int = 0
    saved: Any = None

    @property
    def is_due(self) -> bool:
        return self.stop > self.start

    def cancel(self) -> None:
        """Save nothing, because the state would depend on more than the body."""
        self.stop = self.start


class _Prefix(NamedTuple):
    """The items of a conversation before a checkpoint, and the fields of their context."""

    items: int = 0
    length: int = 0
    #: The bytes after the last whole stride, which the hash does not cover.
    rest: bytes = b""
    context: list[bytes] = []  # noqa: RUF012
    parsed_context: Object = {}  # noqa: RUF012
    #: The number of JSON values, the context's included.
    values: int = 0

    @property
    def memory(self) -> int:
        return _COPIES * (self.length + sum(map(len, self.context))) + _VALUE_BYTES * self.values


class _Entry(NamedTuple):
    prefix: _Prefix
    state: object
    used_at: float


_NO_PREFIX = _Prefix()


class Body:
    """A JSON request body, of which a prefix may have been read before."""

    def __init__(self, whole: bytes) -> None:
        self.whole = whole
        #: The number of bytes that are left to parse.
        self.unread = len(whole)
        self.checkpoint = Checkpoint()
        # The top-level fields, with the marker in place of a known prefix.
        self._fields: dict[str, msgspec.Raw] | None = None

    def parse(self) -> Object:
        """Raises Failure. Items before the checkpoint are None."""
        return load_object(self.whole)

    def json_of(self, key: str) -> bytes:
        """Return the conversation as the client wrote it. `parse` must have succeeded."""
        return bytes(self._split()[key])

    def _split(self) -> dict[str, msgspec.Raw]:
        if self._fields is None:
            self._fields = split_object(self.whole)
        return self._fields


class _LongBody(Body):
    """A body whose conversation, which begins at `offset`, is long enough for a checkpoint."""

    def __init__(self, whole: bytes, layout: Layout, offset: int, scope: Hashable) -> None:
        super().__init__(whole)
        self._layout, self._offset, self._view = layout, offset, memoryview(whole)
        hasher = xxh3_128(seed=_SEED)
        #: The cache key of each number of strides, from 1.
        self.keys: list[Hashable] = []
        for end in range(offset + STRIDE_BYTES, len(whole), STRIDE_BYTES):
            hasher.update(self._view[end - STRIDE_BYTES : end])
            self.keys.append((scope, layout, hasher.digest()))
        #: The prefixes before the checkpoint's `start` and `stop`.
        self.known = self.next = _NO_PREFIX

    def key_of(self, prefix: _Prefix) -> Hashable:
        return self.keys[prefix.length // STRIDE_BYTES - 1]

    def skip(self, entry: _Entry) -> bool:
        """Cut out an entry's prefix, if this body has it. The hash of its strides has matched."""
        prefix, whole, layout = entry.prefix, self.whole, self._layout
        end, unread = self._offset + prefix.length, len(whole) - prefix.length
        if unread > LARGE_BYTES or not whole.startswith(prefix.rest, end - len(prefix.rest)):
            return False
        try:
            fields = split_object(b"".join((whole[: self._offset], _MARKER, self._view[end:])))
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            return False
        is_cut = memoryview(fields.get(layout.key, b""))[1 : 1 + len(_MARKER)] == _MARKER
        if not is_cut or layout.context_of(fields) != prefix.context:
            return False
        self._fields, self.known, self.unread = fields, prefix, unread
        self.checkpoint = Checkpoint(entry.state, prefix.items, prefix.items)
        return True

    def parse(self) -> Object:
        key, known = self._layout.key, self.known
        if known is _NO_PREFIX:
            value = super().parse()
        else:
            value = load_object(dump(self._split() | dict.fromkeys(known.parsed_context)))
            value |= known.parsed_context
            value[key][:1] = [None] * known.items
        if type(items := value.get(key)) is list and len(items) > known.items + _UNSETTLED_ITEMS:
            self._plan_next(value, items[known.items : -_UNSETTLED_ITEMS])
        return value

    def json_of(self, key: str) -> bytes:
        if self.known is _NO_PREFIX:
            return super().json_of(key)
        skipped = self._view[self._offset - 1 : self._offset + self.known.length]
        return b"".join((skipped, memoryview(self._split()[key])[1 + len(_MARKER) :]))

    def _plan_next(self, value: Object, settled: list[Any]) -> None:
        """Make the checkpoint due after the newly settled items, if they reach another stride."""
        known, layout, fields = self.known, self._layout, self._split()
        is_first = known is _NO_PREFIX
        at = self._offset + known.length
        for text in _split_list(fields[layout.key])[not is_first : -_UNSETTLED_ITEMS]:
            at = _end_of(_COMMA if at > self._offset else _NO_COMMA, self.whole, at)
            if at < 0 or not self.whole.startswith(text, at):
                return  # `offset` is in some other list.
            at += len(text)
        length = at - self._offset
        if length // STRIDE_BYTES == known.length // STRIDE_BYTES:
            return
        if is_first:
            parsed = {key: value[key] for key in layout.context if key in value}
            known = _Prefix(0, 0, b"", layout.context_of(fields), parsed, count_values(parsed))
        # The limits on a request's items are checked only for what is parsed.
        if (values := known.values + count_values(settled)) <= MAX_CONTAINERS:
            rest, items = self.whole[at - length % STRIDE_BYTES : at], known.items + len(settled)
            self.next = known._replace(items=items, length=length, rest=rest, values=values)
            self.checkpoint.stop = items


class Checkpoints:
    """An LRU cache of checkpoints, within about `limit` bytes. Use it from one thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.used = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def find(self, whole: bytes, layout: Layout | None, scope: Hashable) -> Body:
        """Return the body at its latest checkpoint. Only equal scopes share checkpoints."""
        is_long = STRIDE_BYTES < len(whole) <= MAX_JSON_BYTES
        if not (is_long and layout and (opening := layout.opening.search(whole))):
            return Body(whole)
        body = _LongBody(whole, layout, opening.end(), scope)
        # Only the longest match is tried, because trying one costs a pass over the rest.
        entry = next(filter(None, map(self._entries.get, reversed(body.keys))), None)
        if entry is not None and body.skip(entry):
            self._put(body.key_of(entry.prefix), entry.prefix, entry.state)
        return body

    def keep(self, body: Body) -> None:
        """Cache the checkpoint that the body's reader saved, in place of the one it began at."""
        if isinstance(body, _LongBody) and body.checkpoint.saved is not None:
            if body.known is not _NO_PREFIX:
                self._drop(body.key_of(body.known))
            self._put(body.key_of(body.next), body.next, body.checkpoint.saved)

    def expire(self, now: float) -> None:
        """Drop idle checkpoints, so that a conversation's text does not stay in memory."""
        while self._entries and now - next(iter(self._entries.values())).used_at > IDLE_SECONDS:
            self._drop(next(iter(self._entries)))

    def _put(self, key: Hashable, prefix: _Prefix, state: object) -> None:
        self._drop(key)
        self._entries[key] = _Entry(prefix, state, time.monotonic())
        self.used += prefix.memory
        while self.used > self._limit:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self.used -= entry.prefix.memory


def _end_of(pattern: re.Pattern[bytes], text: bytes, at: int) -> int:
    return match.end() if (match := pattern.match(text, at)) else -1
