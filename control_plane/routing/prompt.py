"""A request's prompt without a tokenizer: its length, and chained hashes of its blocks.

Four bytes count as a token. Each hash covers a block and all that comes before it.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from data_plane.codec.prompts import MOST_BYTES, MOST_PIECES, typed_prompt
from tokenplane.v1.request_pb2 import Prompt, Request

BYTES_PER_TOKEN = 4
BLOCK_TOKENS = 128
_BLOCK_BYTES = BLOCK_TOKENS * BYTES_PER_TOKEN


class Digest(NamedTuple):
    tokens: int
    #: The tokens of the longest prompt, if there are several.
    longest: int
    hashes: list[int]
    #: The hash of the prompt as a whole, however short it is.
    whole: int


def digest_of(request: Request, model: str) -> Digest:
    """Equal hashes mean an equal model, salt and prefix, on every replica."""
    kind = request.WhichOneof("body")
    if kind == "chat":
        chat = request.chat
        if request.HasField("json_messages"):
            size = len(text := request.json_messages.prompt)
        else:
            text, size = typed_prompt(chat)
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
            for at in range(0, min(len(text), MOST_BYTES), _BLOCK_BYTES)
        ]
    whole = hashes[-1] if hashes else xxh3_64_intdigest(text)
    return Digest(size // BYTES_PER_TOKEN or 1, longest // BYTES_PER_TOKEN, hashes, whole)


def _prompts_bytes(prompts: Sequence[Prompt]) -> tuple[bytes, int, int]:
    """The beginning of all prompts in a row, the size of all, and that of the longest."""
    pieces, size, longest = [], 0, 0
    for prompt in prompts[:MOST_PIECES]:
        if text := prompt.text:
            piece = text[:MOST_BYTES].encode()
            length = max(len(piece), len(text))
        else:
            piece = array("i", prompt.token_ids[: MOST_BYTES // BYTES_PER_TOKEN]).tobytes()
            length = len(prompt.token_ids) * BYTES_PER_TOKEN
        pieces.append(piece)
        size += length
        longest = max(longest, length)
        if size >= MOST_BYTES:
            break
    return b"".join(pieces), size, longest
