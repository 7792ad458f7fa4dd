"""Estimates a prompt's length and hashes its blocks, without a tokenizer.

Four bytes count as one token. The hashes are chained: each covers its block and all earlier ones.
The chain is seeded with the model and the cache salt, so equal hashes mean an equal model, salt and
prefix on every replica.
"""

from array import array
from collections.abc import Sequence

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from control_plane.admission.facts import Operation, RequestFacts
from data_plane.codec.prompts import MAX_BYTES, MAX_PIECES, typed_prompt
from data_plane.contract.other_attempts import sampled_hashes
from data_plane.contract.requests import generation_of
from tokenplane.v1.request_pb2 import Prompt, Request

BYTES_PER_TOKEN = 4
BLOCK_TOKENS = 128
_BLOCK_BYTES = BLOCK_TOKENS * BYTES_PER_TOKEN


class PromptDigest(Struct, frozen=True):
    tokens: int
    #: The tokens of the longest prompt, if the request has several.
    longest: int
    #: One per block. Empty if prefix caching does not apply.
    hashes: list[int]
    #: Every eighth hash, by which the KV memory model tracks the prompt.
    samples: list[int]
    #: A hash of the whole prompt, however short.
    whole: int


def prompt_of(request: Request, facts: RequestFacts, model: str) -> PromptDigest:
    """The digest of the prompt that an engine will really prefill."""
    digest = digest_of(request, model)
    if facts.operation is Operation.COUNT_TOKENS:  # Nothing is prefilled, so any context will do.
        return PromptDigest(1, 1, [], [], digest.whole)
    if 0 < (kept := facts.truncate_prompt_tokens) < digest.longest:
        # The engine drops the start of the prompt, which invalidates all the hashes.
        tokens = digest.tokens * kept // digest.longest
        return PromptDigest(tokens, digest.longest, [], [], digest.whole)
    return digest


def digest_of(request: Request, model: str) -> PromptDigest:
    """The digest of the prompt as the client sent it."""
    form = request.WhichOneof("body")
    if form == "chat":
        chat = request.chat
        if request.HasField("json_messages"):
            size = len(text := request.json_messages.prompt)
        else:
            text, size = typed_prompt(chat)
        salt, longest = chat.cache_salt, size
    elif form == "relay":
        text, salt = request.relay.prompt, request.relay.cache_salt
        size = longest = len(text)
    else:
        prompts = request.completion.prompts or request.embedding.inputs
        text, size, longest = _concatenate(prompts)
        salt = request.completion.cache_salt
    hashes = []
    # A prompt below one block is too cheap to be worth tracking. Embeddings reuse no KV cache.
    if len(text) >= _BLOCK_BYTES and form != "embedding":
        last = xxh3_64_intdigest(f"{model}\0{salt}".encode())
        hashes = [
            last := xxh3_64_intdigest(text[at : at + _BLOCK_BYTES], last)
            for at in range(0, min(len(text), MAX_BYTES), _BLOCK_BYTES)
        ]
    whole = hashes[-1] if hashes else xxh3_64_intdigest(text)
    tokens = size // BYTES_PER_TOKEN or 1
    return PromptDigest(tokens, longest // BYTES_PER_TOKEN, hashes, sampled_hashes(hashes), whole)


def resumed_tokens_of(request: Request) -> int:
    """The tokens of a partial answer, which an engine must prefill in order to continue it."""
    return sum(
        len(choice.token_ids)
        or len(choice.reasoning + choice.text + choice.tool_calls_json) // BYTES_PER_TOKEN
        for choice in generation_of(request).resume.choices
    )


def _concatenate(prompts: Sequence[Prompt]) -> tuple[bytes, int, int]:
    """The leading bytes of all prompts joined, their total size, and the size of the longest."""
    pieces, size, longest = [], 0, 0
    for prompt in prompts[:MAX_PIECES]:
        if text := prompt.text:
            piece = text[:MAX_BYTES].encode()
            length = max(len(piece), len(text))
        else:
            piece = array("i", prompt.token_ids[: MAX_BYTES // BYTES_PER_TOKEN]).tobytes()
            length = len(prompt.token_ids) * BYTES_PER_TOKEN
        pieces.append(piece)
        size += length
        longest = max(longest, length)
        if size >= MAX_BYTES:
            break
    return b"".join(pieces), size, longest
