"""Accessors for the fields that several kinds of request share."""

from tokenplane.v1.request_pb2 import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    RelayRequest,
    Request,
    Resume,
    Sampling,
)


def generation_of(request: Request) -> ChatRequest | CompletionRequest:
    """Return the chat or completion body. Other kinds get an empty one; do not modify it."""
    return request.chat if request.HasField("chat") else request.completion


def cache_salted_body(
    request: Request,
) -> ChatRequest | CompletionRequest | EmbeddingRequest | RelayRequest | None:
    """Return the body that holds `cache_salt`, or None if the request computes no prompt."""
    match request.WhichOneof("body"):
        case "chat" | "completion":
            return generation_of(request)
        case "embedding":
            return request.embedding
    relay = request.relay
    return relay if relay.prompt or (relay.state_key and not relay.method) else None


def sampling_of(request: Request) -> Sampling:
    return generation_of(request).sampling


def resume_of(request: Request) -> Resume | None:
    body = generation_of(request)
    return body.resume if body.HasField("resume") else None


def wants_usage(request: Request) -> bool:
    """Whether the request is a stream that must end with a usage chunk."""
    return request.stream and generation_of(request).stream_options.include_usage


def max_tokens_of(request: Request) -> int | None:
    if request.HasField("relay"):
        return request.relay.max_tokens if request.relay.HasField("max_tokens") else None
    sampling = sampling_of(request)
    if sampling.HasField("max_completion_tokens"):
        return sampling.max_completion_tokens
    return sampling.max_tokens if sampling.HasField("max_tokens") else None


def choice_count(request: Request) -> int:
    if request.HasField("chat"):
        return max(request.chat.sampling.n, 1)
    return max(request.completion.sampling.n, 1) * max(len(request.completion.prompts), 1)


def may_call_tools(request: Request) -> bool:
    return request.chat.HasField("tools_json") and request.chat.tool_choice_json != '"none"'


def forces_a_call(request: Request) -> bool:
    return may_call_tools(request) and request.chat.tool_choice_json not in ("", '"auto"')
