"""The resume hint: what the sidecar that begins an answer records for one that may continue it."""

from typing import Self

import msgspec
import xxhash

from data_plane.codec.jsontext import dump


class Hint(msgspec.Struct, omit_defaults=True):
    """Sent as `Choice.resume_hint`. A later release may add fields, but must still read these."""

    #: The first engine's dialect, which determines how it interpreted the request's fields.
    dialect: str = ""
    #: The digest of the prompt's token ids, if the first engine returned them.
    prompt: int = 0
    #: Whether the first sidecar withheld gpt-oss's preamble, so that any text that the client has
    #: belongs to the final message.
    holds_preamble: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """An answer begun by an engine without a sidecar has no hint, or one in another format."""
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            return cls()

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


def digest_of(token_ids: list[int]) -> int:
    """A hash of token ids. 0 if there are none."""
    return xxhash.xxh3_64_intdigest(dump(token_ids)) if token_ids else 0


def cut_prompt_ids(event: bytes, field: str) -> tuple[bytes, int, memoryview | None]:
    """Replace the prompt's token ids in an event's JSON with null.

    Returns the new event, the digest of the ids, and their JSON. An agent's prompt has tens of
    thousands of ids, and parsing them would cost more than the rest of its request. Without spaces,
    their JSON is exactly what `digest_of` hashes.
    """
    key = b'"%b":[' % field.encode()
    if (at := event.find(key)) < 1 or event[at - 1] not in b",{":
        return event, 0, None
    first = at + len(key)
    last = event.find(b"]", first)
    if last <= first or any(event.find(byte, first, last) >= 0 for byte in b' \n["'):
        return event, 0, None
    ids = memoryview(event)[first - 1 : last + 1]
    return b"%bnull%b" % (event[: first - 1], event[last + 1 :]), xxhash.xxh3_64_intdigest(ids), ids
