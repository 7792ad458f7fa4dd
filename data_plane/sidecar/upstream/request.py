"""One HTTP request to the engine. An attempt makes a single request, or one per choice."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast
from urllib.parse import quote

import msgspec

from data_plane.codec.jsontext import Object
from data_plane.codec.requests import Kind
from data_plane.contract.forwarding import may_be_forwarded
from data_plane.contract.requests import choice_count
from data_plane.contract.steering import RANK_HEADER
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.upstream.splice import Splice

PATH_OF = {
    "chat": "/v1/chat/completions",
    "completion": "/v1/completions",
    "embedding": "/v1/embeddings",
}
#: SGLang's native route, which reads the rank from this body field instead of the header.
NATIVE_PATH, NATIVE_RANK_FIELD = "/generate", "routed_dp_rank"
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


@dataclass(slots=True)
class UpstreamRequest:
    #: Selects the route. A chat that is continued from token ids becomes a completion.
    kind: Kind
    body: Object
    headers: dict[str, str]
    #: The approximate size of the prompt, in bytes.
    size: int
    #: Whether the messages are known to have no media, without parsing them.
    is_text_only: bool = False
    #: The client's index for the engine's choice 0.
    index: int = 0
    #: How many choices the engine is asked for.
    choices: int = 1
    #: False for all but the first sample of a prompt, since usage counts each prompt once.
    counts_prompt: bool = True
    #: Set if the request continues an interrupted choice.
    splice: Splice | None = None
    #: Called after this request completes. Returns the next request for the same choice, if any.
    follow_up: "Callable[[], Awaitable[UpstreamRequest | None]] | None" = None
    #: Whether text is buffered until it is known not to be a preamble (`resume/harmony.py`).
    holds_preamble: bool = False
    #: For a decode leg: the prompt's logprobs, which only the prefill engine has.
    prompt_logprobs: Object | None = None
    #: Set for a route that is not one of OpenAI's.
    native_path: str = ""
    #: Whether the sidecar enabled reasoning output to get token ids, and must remove it again.
    hides_reasoning: bool = False
    #: Merged into `kv_transfer_params` only on sending, since a KV connector overwrites that field.
    transfer_params: Object | None = None
    #: Called with the prompt's token ids, if the stream includes them.
    on_prompt_ids: Callable[[list[int]], None] | None = None

    @property
    def path(self) -> str:
        return self.native_path or PATH_OF[self.kind]


def request_of(attempt: Attempt, body: Object, size: int) -> UpstreamRequest:
    request = attempt.request
    kind = cast(Kind, request.WhichOneof("body"))
    return UpstreamRequest(
        kind,
        body,
        headers_of(attempt),
        size,
        request.json_messages.is_text_only,
        choices=choice_count(request),
    )


def headers_of(attempt: Attempt) -> dict[str, str]:
    request, rank = attempt.request, attempt.rank
    # If the router chose no rank, forward the client's rank for the engine to validate.
    if rank is None and request.HasField("rank"):
        rank = request.rank
    headers = {} if rank is None else {RANK_HEADER: str(rank)}
    for name, value in request.forwarded_headers.items() if request.forwarded_headers else ():
        if may_be_forwarded(name):
            headers[name.title()] = header_value(value)
    if request_id := request.request_id:
        headers["X-Request-Id"] = header_value(request_id)
    if traceparent := request.traceparent:
        headers["traceparent"] = header_value(traceparent)
    if tracestate := request.tracestate:
        headers["tracestate"] = header_value(tracestate)
    return headers


def prefer_client_rank(attempt: Attempt, request: UpstreamRequest, field: str) -> None:
    """If the client's body names a rank, drop the router's rank header, which would override it."""
    if field and request.body.get(field) is not None and not attempt.request.HasField("rank"):
        request.headers.pop(RANK_HEADER, None)


def header_value(text: str) -> str:
    """Percent-encode what a header cannot hold. A gRPC client can send any text."""
    return text if text.isascii() and text.isprintable() else quote(text, safe=_PRINTABLE)


def fan_out(request: UpstreamRequest, samples: int) -> Iterator[UpstreamRequest]:
    """Split a request into one request for each sample of each prompt."""
    if request.choices == 1:
        yield request
        return
    for index in range(request.choices):
        prompt, sample = divmod(index, samples)
        body, headers = dict(request.body), dict(request.headers)
        body.pop("n", None)
        if request.choices > samples:
            body["prompt"] = request.body["prompt"][prompt]
        if type(seed := body.get("seed")) is int and seed != -1:  # -1 asks for a random seed.
            body["seed"] = seed + sample if seed < 1 << 62 else seed - sample
        # Request ids must be unique. vLLM takes them from the header, and others from the body.
        if "X-Request-Id" in headers:
            headers["X-Request-Id"] += f"-{index}"
        for key in ("request_id", "rid"):
            if type(body.get(key)) is str:
                body[key] += f"-{index}"
        yield replace(
            request, body=body, headers=headers, index=index, choices=1, counts_prompt=sample == 0
        )


def prompts_of(body: Object) -> list[Any]:
    """The prompts of a completion, each a text or a list of token ids."""
    prompt = body.get("prompt")
    return prompt if type(prompt) is list and prompt and type(prompt[0]) is not int else [prompt]


def has_media(body: Object) -> bool:
    """Whether a chat has images or other media, which token ids cannot represent."""
    if type(messages := body.get("messages")) is msgspec.Raw:
        return True  # Unparsed messages may have some, unless `is_text_only` says otherwise.
    contents = [message.get("content") for message in messages or ()]
    parts = [part for content in contents if type(content) is list for part in content]
    return any(type(part) is not dict or part.get("type") != "text" for part in parts)


def has_format(body: Object) -> bool:
    return body.get("response_format") not in (None, {}, {"type": "text"})


def is_forced(body: Object) -> bool:
    """Whether `tool_choice` forces a tool call."""
    return body.get("tool_choice") not in (None, "auto", "none")
