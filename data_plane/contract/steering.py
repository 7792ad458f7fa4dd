"""Request headers that control routing. They are the same over HTTP, gRPC and the REST gateway."""

import contextlib
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from data_plane.contract.failure import Failure
from tokenplane.v1.request_pb2 import (
    PRIORITY_BACKGROUND,
    PRIORITY_HIGH,
    PRIORITY_LOW,
    PRIORITY_NORMAL,
    PRIORITY_UNSPECIFIED,
    Priority,
    Request,
)

PRIORITIES = {
    "background": PRIORITY_BACKGROUND,
    "low": PRIORITY_LOW,
    "normal": PRIORITY_NORMAL,
    "high": PRIORITY_HIGH,
}
RANK_HEADER = "x-data-parallel-rank"
_RANK_DIGITS = 9
_TRACE_CHARACTERS = 512
_MAX_TIMEOUT_SECONDS = 1e9


class Steering(NamedTuple):
    description: str
    # Applies the header's value to a request. Raises Failure for an invalid value.
    apply: Callable[[Request, str], None]


def priority_of_tier(service_tier: object) -> Priority.ValueType:
    """The priority class that a body's `service_tier` asks for, if any."""
    return PRIORITY_BACKGROUND if service_tier == "flex" else PRIORITY_UNSPECIFIED


def _session(request: Request, value: str) -> None:
    request.session = value


def _priority(request: Request, value: str) -> None:
    if value.lower() not in PRIORITIES:
        raise Failure.invalid("x-priority must be background, low, normal or high", "x-priority")
    if request.priority != PRIORITY_BACKGROUND:
        request.priority = PRIORITIES[value.lower()]


def _timeout(request: Request, value: str) -> None:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(value)) <= _MAX_TIMEOUT_SECONDS:
            request.timeout.FromNanoseconds(max(1, int(seconds * 1e9)))
            return
    raise Failure.invalid("x-request-timeout must be seconds, above 0", "x-request-timeout")


def _rank(request: Request, value: str) -> None:
    if not (value.isascii() and value.isdigit() and len(value) <= _RANK_DIGITS):
        raise Failure.invalid(f"{RANK_HEADER} must be a whole number, from 0", RANK_HEADER)
    request.rank = int(value)


def _hold(request: Request, value: str) -> None:
    if value.lower() not in ("true", "false"):
        raise Failure.invalid("x-hold-tool-calls must be true or false", "x-hold-tool-calls")
    request.hold_tool_calls = value.lower() == "true"


def _traceparent(request: Request, value: str) -> None:
    request.traceparent = value[:_TRACE_CHARACTERS]


def _tracestate(request: Request, value: str) -> None:
    request.tracestate = value[:_TRACE_CHARACTERS]


STEERING: Mapping[str, Steering] = MappingProxyType(
    {
        "x-session-id": Steering(
            "Under the session policy, requests with the same id go to one engine.", _session
        ),
        "x-priority": Steering(
            "background, low, normal or high. "
            "It can lower the API key's priority, but not raise it.",
            _priority,
        ),
        "x-request-timeout": Steering("The request's timeout, in seconds.", _timeout),
        RANK_HEADER: Steering("The data-parallel rank that must serve the request.", _rank),
        "x-hold-tool-calls": Steering(
            "false streams a tool call's arguments as they are generated. "
            "The answer is then less likely to survive an engine failure.",
            _hold,
        ),
        "traceparent": Steering("The W3C trace context.", _traceparent),
        "tracestate": Steering("The W3C trace state.", _tracestate),
    }
)
