"""A request's prompt without a tokenizer: its length, and chained hashes of its blocks.

Four bytes count as a token. The work is bounded: a prompt is read only as far as the limits below.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from tokenplane.v1.request_pb2 import ChatRequest, Prompt, Request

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
        chain = xxh3_64_intdigest(f"{model}\0{salt}".encode())
        hashes = [
            chain := xxh3_64_intdigest(text[at : at + _BLOCK_BYTES], chain)
            for at in range(0, min(len(text), _MOST_BYTES), _BLOCK_BYTES)
        ]
    return Digest(size // BYTES_PER_TOKEN or 1, longest // BYTES_PER_TOKEN, hashes)


def _prompts_bytes(prompts: Iterable[Prompt]) -> tuple[bytes, int, int]:
    """The beginning of all prompts in a row, the size of all, and that of the longest."""
    pieces, size, longest = [], 0, 0
    for prompt in islice(prompts, _MOST_PIECES):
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
    pieces, characters = [], 0
    for piece in islice(_chat_pieces(chat), _MOST_PIECES):
        pieces.append(piece[: _MOST_BYTES - characters])
        characters += len(piece)
        if characters >= _MOST_BYTES:
            break
    text = "".join(pieces).encode()
    return text, max(len(text), characters)


def _chat_pieces(chat: ChatRequest) -> Iterator[str]:
    """What a chat template reads, in its order. A string and a text part are the same to it."""
    if tools := chat.tools_json:
        yield _without_cache_control(tools)
    for message in chat.messages:
        yield f"\0{message.role}\0{message.name}\0{message.tool_call_id}\0"
        if content := message.content:
            yield content
        else:
            for part in message.parts:
                yield part.text if part.HasField("text") else _media(part.extra_json)
        if calls := message.tool_calls_json:
            yield _without_cache_control(calls)


def _media(fields_json: str) -> str:
    digest = xxh3_128_hexdigest(_without_cache_control(fields_json)[:_MOST_BYTES].encode())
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
