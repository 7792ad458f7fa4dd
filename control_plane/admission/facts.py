"""`RequestFacts`: what the control plane needs to know about a request, whatever its form.

The facts are computed once, on arrival. The prompt's hashes are not among them, because they depend
on the model that the request resolves to: see `prompt.py`.
"""

import enum

from msgspec import Struct

from data_plane.access.callers import Caller
from data_plane.contract.requests import generation_of, max_tokens_of, may_call_tools
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND, PRIORITY_HIGH, PRIORITY_NORMAL, Request


class Operation(enum.Enum):
    """What a request asks of an engine, unless it is relayed."""

    GENERATE = enum.auto()
    EMBED = enum.auto()
    COUNT_TOKENS = enum.auto()

    __hash__ = object.__hash__  # Enum's own hash is written in Python, and is on the hot path.


#: A priority class and a team: the unit of fair queueing and of overload detection.
Tenant = tuple[int, str]

# SGLang's native route is the only relayed one that a prefill/decode pair can serve.
_SPLITTABLE = (Operation.GENERATE, "/generate")
_DEFAULT_MAX_TOKENS = 16
# Coding agents send an output limit of 32,000 or 128,000 tokens with every turn, and use a few
# hundred. So a limit predicts the answer's length only while it is small.
_MAX_EXPECTED_TOKENS = 2048
# The context to leave for an answer whose limit the engine's side may lower.
_CLAMPED_MAX_TOKENS = 8192


class RequestFacts(Struct, frozen=True):
    #: The model's name as the client gave it. It may be an alias, a route, or empty.
    model: str
    #: "chat", "completion", "embedding" or "relay", for display. "" if there is no body.
    form: str
    #: For a relayed request, its path. That is only compared with the paths that engines list.
    operation: Operation | str
    #: Whether the body passes through to the engine as opaque bytes.
    is_relayed: bool
    #: Whether a prefill/decode pair can serve it.
    is_splittable: bool
    tenant: Tenant
    #: Whether it runs only on spare capacity, and may be preempted.
    is_background: bool
    #: The team's weight in fair queueing.
    weight: float
    #: The key for session affinity, or "".
    session: str
    #: The data-parallel rank that the client asks for.
    rank: int | None
    #: The client's own time limit, in seconds.
    timeout: float | None
    seed: int | None
    #: The context that one choice's output needs, and the expected output of all choices.
    max_tokens: int
    output_tokens: int
    #: 0 if the prompt is not to be truncated, and -1 to truncate it to the model's context.
    truncate_prompt_tokens: int
    may_call_tools: bool
    #: Whether a tool call parser may keep the stream silent while the engine generates.
    may_buffer_output: bool
    #: The id of a response that an engine has stored and that this request refers to, or "".
    state_key: str
    #: Whether it only reads, cancels or deletes that stored response.
    is_state_call: bool


def facts_of(request: Request, caller: Caller) -> RequestFacts:
    """Never raises, so that a request that fails validation can still be logged."""
    form, relay, generation = request.WhichOneof("body"), request.relay, generation_of(request)
    sampling, is_relayed = generation.sampling, form == "relay"
    operation: Operation | str
    if is_relayed:
        operation = relay.path
    elif form == "embedding":
        operation = Operation.EMBED
    else:
        operation = Operation.COUNT_TOKENS if request.count_tokens else Operation.GENERATE
    # A request can lower the priority of its API key, but not raise it.
    priority = min(filter(None, (request.priority, caller.priority)), default=PRIORITY_NORMAL)
    max_tokens = max(max_tokens_of(request) or _DEFAULT_MAX_TOKENS, 0)
    expected = max_tokens if sampling.ignore_eos else min(max_tokens // 2, _MAX_EXPECTED_TOKENS)
    if request.clamp_max_tokens or request.relay_cause:
        max_tokens = min(max_tokens, _CLAMPED_MAX_TOKENS)
    truncation = request.embedding if form == "embedding" else sampling
    has_tools = request.chat.HasField("tools_json")
    return RequestFacts(
        model=getattr(request, form or "chat").model,
        form=form or "",
        operation=operation,
        is_relayed=is_relayed,
        is_splittable=operation in _SPLITTABLE,
        tenant=(min(max(priority, PRIORITY_BACKGROUND), PRIORITY_HIGH), caller.team),
        is_background=priority <= PRIORITY_BACKGROUND,
        weight=caller.weight,
        session=request.session or generation.user or request.embedding.user,
        rank=request.rank if request.HasField("rank") else None,
        timeout=request.timeout.ToNanoseconds() / 1e9 if request.HasField("timeout") else None,
        seed=sampling.seed if sampling.HasField("seed") else None,
        max_tokens=max_tokens,
        output_tokens=expected * max(sampling.n, 1),
        truncate_prompt_tokens=truncation.truncate_prompt_tokens,
        may_call_tools=has_tools and may_call_tools(request),
        may_buffer_output=has_tools or is_relayed,
        state_key=relay.state_key,
        is_state_call=bool(relay.method),
    )
