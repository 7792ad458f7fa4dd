"""Validates a request's parameters and applies defaults. Unsupported ones are rejected by name."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.contract.requests import generation_of, max_tokens_of
from data_plane.embedded.agent import FIELDS as AGENT_FIELDS
from data_plane.embedded.agent import AgentOptions, read_agent_options
from data_plane.sdk.ranges import check_range, check_ranges
from tokenplane.v1.request_pb2 import Request, Sampling

_MAX_LOGPROBS = 20
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 1024
_COMPLETION_TOKENS = 16  # OpenAI's default for completions.
# The default with tools or a schema. At OpenAI's default of 1, a small model often never stops.
_AGENTS_TEMPERATURE = 0.3

# Fields that do not affect the output, and are ignored at any level of a request.
_IGNORED = frozenset(
    {
        *("cache_control", "include_obfuscation", "metadata", "parsed"),
        *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier"),
        *("store", "stream", "user"),
    }
)
# Unsupported fields, each with the no-op value at which it is still accepted.
_NEUTRAL: Mapping[str, object] = MappingProxyType(
    {
        "add_generation_prompt": True,
        "best_of": 1,
        "continue_final_message": False,
        "echo": False,
        "function_call": "none",
        "include_stop_str_in_output": False,
        "length_penalty": 1,
        "logprobs": False,
        "min_p": 0,
        "modalities": ["text"],
        "return_token_ids": False,
        "skip_special_tokens": True,
        "use_beam_search": False,
    }
)


@dataclass(frozen=True, slots=True)
class Parameters:
    # None allows output up to the end of the context.
    max_tokens: int | None
    min_tokens: int
    n: int
    temperature: float
    top_p: float
    # A value below 1 disables top-k.
    top_k: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: dict[int, float]
    stop: tuple[str, ...]
    end_tokens: frozenset[int]
    # The number of top alternatives returned per token. None disables logprobs.
    logprobs: int | None
    #: Whether each delta carries the usage so far.
    running_usage: bool
    agent: AgentOptions


def read_parameters(request: Request, vocabulary: int, end_tokens: frozenset[int]) -> Parameters:
    """Validate the parameters. Raises a Failure that names the first invalid or unsupported one."""
    body = generation_of(request)
    sampling = body.sampling
    options = _parse(body.stream_options.extra_json, "stream_options") or {}
    running_usage = isinstance(options, dict) and options.pop("continuous_usage_stats", 0) is True
    _refuse_fields(options, "stream_options.")
    refuse_extras(body.extra_json, known=AGENT_FIELDS if request.HasField("chat") else ())
    if request.completion.echo:
        raise unsupported("echo")
    agent = read_agent_options(request.chat)
    if agent.has_grammar and (sampling.ignore_eos or sampling.min_tokens):
        raise unsupported("ignore_eos" if sampling.ignore_eos else "min_tokens")
    check_ranges(sampling)
    max_tokens = max_tokens_of(request)
    if max_tokens is None and request.HasField("completion"):
        max_tokens = max(_COMPLETION_TOKENS, sampling.min_tokens)
    if max_tokens:
        check_range("min_tokens", sampling.min_tokens, 0, max_tokens)
    check_tokens([entry.token_id for entry in sampling.logit_bias], vocabulary, "logit_bias")
    check_tokens(list(sampling.stop_token_ids), vocabulary, "stop_token_ids")
    default = _AGENTS_TEMPERATURE if agent.has_grammar else 1.0
    return Parameters(
        max_tokens=max_tokens,
        min_tokens=sampling.min_tokens,
        n=sampling.n or 1,
        temperature=sampling.temperature if sampling.HasField("temperature") else default,
        top_p=sampling.top_p if sampling.HasField("top_p") else 1.0,
        top_k=sampling.top_k,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty or 1.0,
        logit_bias={entry.token_id: entry.bias for entry in sampling.logit_bias},
        stop=_stop(sampling),
        end_tokens=frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos else end_tokens
        ),
        logprobs=_logprobs(request),
        running_usage=running_usage and request.stream,
        agent=agent,
    )


def check_tokens(tokens: list[int], vocabulary: int, name: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise Failure.invalid(f"{name} has a token id outside 0 to {vocabulary - 1}", name)


def refuse_extras(extra_json: str, where: str = "", known: Collection[str] = ()) -> Object:
    """Parse `extra_json` and return its fields, rejecting any that would affect the output.

    `where` prefixes the field's name in the error. Fields in `known` are left to the caller.
    """
    fields: Object = _parse(extra_json, where or "extra_json") or {}
    _refuse_fields(fields, where, known)
    return fields


def unsupported(name: str) -> Failure:
    name = name[:200]
    return Failure.invalid(f"the embedded engine cannot honour {name} as given", name)


def _refuse_fields(fields: Any, where: str, known: Collection[str] = ()) -> None:
    if not isinstance(fields, dict):
        raise Failure.invalid("extra_json must be a JSON object", f"{where}extra_json")
    for name, value in fields.items():
        is_neutral = value in (None, "", [], {}, _NEUTRAL.get(name))
        if not (is_neutral or name in _IGNORED or name in known):
            raise unsupported(where + name)


def _parse(text: str, name: str) -> Any:
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError):
        raise Failure.invalid(f"{name} is not valid JSON", name) from None


def _stop(sampling: Sampling) -> tuple[str, ...]:
    stops = sampling.stop
    if len(stops) > _MAX_STOPS or not all(0 < len(stop) <= _MAX_STOP_LENGTH for stop in stops):
        message = f"stop takes up to {_MAX_STOPS} strings of 1 to {_MAX_STOP_LENGTH} characters"
        raise Failure.invalid(message, "stop")
    return tuple(stops)


def _logprobs(request: Request) -> int | None:
    chat, completion = request.chat, request.completion
    check_range("logprobs", completion.logprobs, 0, _MAX_LOGPROBS)
    check_range("top_logprobs", chat.top_logprobs, 0, _MAX_LOGPROBS)
    if chat.top_logprobs and not chat.logprobs:
        raise Failure.invalid("top_logprobs needs logprobs to be true", "top_logprobs")
    if completion.HasField("logprobs"):
        return completion.logprobs
    return chat.top_logprobs if chat.logprobs else None
