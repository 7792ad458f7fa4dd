"""A request's prompt without a tokenizer: its length, and chained hashes of its blocks.

Four bytes count as a token. The work is bounded: a prompt is read only as far as the limits below.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from tokenplane.v1.request_pb2 import ChatRequest, ContentPart, Prompt, Request

BYTES_PER_TOKEN = 4
BLOCK_TOKENS = 128
_BLOCK_BYTES = BLOCK_TOKENS * BYTES_PER_TOKEN
_MOST_BYTES = 4 << 20
_MOST_PIECES = 20_000
# An image or a sound takes about this much of a context, however many bytes it has.
_MEDIA_TOKENS = 512
_DIGEST_CHARACTERS = 32


class Digest(NamedTuple):
    tokens: int
    #: The tokens of the longest prompt, if there are several.
    longest: int
    hashes: list[int]


def digest_of(request: Request, model: str) -> Digest:
    """Equal hashes mean an equal model, salt and prefix, on every replica."""
    kind = request.WhichOneof("body")
    if kind == "chat":
        chat = request.chat
        text, size = _chat_bytes(chat)
        salt, longest = chat.cache_salt, size
    elif kind == "relay":
        text, salt = request.relay.prompt, request.relay.cache_salt
        size = longest = len(text)
    else:
        prompts = request.completion.prompts or request.embedding.inputs
        text, size, longest = _prompts_bytes(prompts)
        salt = request.completion.cache_salt
    hashes = []
    # A shorter prompt costs too little to be worth following. Embeddings reuse no KV.
    if len(text) >= _BLOCK_BYTES and kind != "embedding":
        last = xxh3_64_intdigest(f"{model}\0{salt}".encode())
        hashes = [
            last := xxh3_64_intdigest(text[at : at + _BLOCK_BYTES], last)
            for at in range(0, min(len(text), _MOST_BYTES), _BLOCK_BYTES)
        ]
    return Digest(size // BYTES_PER_TOKEN or 1, longest // BYTES_PER_TOKEN, hashes)


def _prompts_bytes(prompts: Sequence[Prompt]) -> tuple[bytes, int, int]:
    """The beginning of all prompts in a row, the size of all, and that of the longest."""
    pieces, size, longest = [], 0, 0
    for prompt in prompts[:_MOST_PIECES]:
        if text := prompt.text:
            piece = text[:_MOST_BYTES].encode()
            length = max(len(piece), len(text))
        else:
            piece = array("i", prompt.token_ids[: _MOST_BYTES // BYTES_PER_TOKEN]).tobytes()
            length = len(prompt.token_ids) * BYTES_PER_TOKEN
        pieces.append(piece)
        size += length
        longest = max(longest, length)
        if size >= _MOST_BYTES:
            break
    return b"".join(pieces), size, longest


def _chat_bytes(chat: ChatRequest) -> tuple[bytes, int]:
    """What a chat template reads, in its order. A string and a text part are the same to it."""
    pieces, characters = [], 0
    if tools := chat.tools_json:
        pieces.append(_without_cache_control(tools)[:_MOST_BYTES])
    # A slice copies a repeated field in one call, which is much cheaper than iterating over it.
    for message in chat.messages[:_MOST_PIECES]:
        pieces.append(f"\0{message.role}\0{message.name}\0")
        content = message.content
        texts: Iterable[str] = (
            [content] if content else map(_part_text, message.parts[:_MOST_PIECES])
        )
        if calls := message.tool_calls_json:
            texts = chain(texts, [_without_cache_control(calls)])
        for text in texts:
            pieces.append(text[: _MOST_BYTES - characters])
            characters += len(text)
            if characters >= _MOST_BYTES or len(pieces) >= _MOST_PIECES:
                return "".join(pieces).encode(), characters
    whole = "".join(pieces).encode()
    return whole, len(whole)


def _part_text(part: ContentPart) -> str:
    if part.HasField("text"):
        return part.text
    digest = xxh3_128_hexdigest(_without_cache_control(part.extra_json)[:_MOST_BYTES].encode())
    return digest * (_MEDIA_TOKENS * BYTES_PER_TOKEN // _DIGEST_CHARACTERS)


def _without_cache_control(json: str) -> str:
    """Clients move this mark from turn to turn, and engines ignore it."""
    if len(json) > _MOST_BYTES or '"cache_control"' not in json:
        return json
    try:
        value = msgspec.json.decode(json)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                item.pop("cache_control", None)
        return msgspec.json.encode(value).decode()
    except (msgspec.DecodeError, RecursionError):
        return json  # The engine refuses it, in its own words.
