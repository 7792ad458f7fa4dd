"""The headers that steer a request. They are the same over HTTP, gRPC and the REST routes."""

import contextlib
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from data_plane.contract.failure import Failure
from tokenplane.v1.request_pb2 import PRIORITY_HIGH, PRIORITY_LOW, PRIORITY_NORMAL, Request

PRIORITIES = {"low": PRIORITY_LOW, "normal": PRIORITY_NORMAL, "high": PRIORITY_HIGH}
RANK_HEADER = "x-data-parallel-rank"
_RANK_DIGITS = 9
_TRACE_CHARACTERS = 512
_LONGEST_TIMEOUT = 1e9


class Steering(NamedTuple):
    description: str
    #: Puts the header's value into a request. Raises Failure for a bad value.
    apply: Callable[[Request, str], None]


def _session(request: Request, value: str) -> None:
    request.session = value


def _priority(request: Request, value: str) -> None:
    if value.lower() not in PRIORITIES:
        raise Failure.invalid("x-priority must be low, normal or high", "x-priority")
    request.priority = PRIORITIES[value.lower()]


def _timeout(request: Request, value: str) -> None:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(value)) <= _LONGEST_TIMEOUT:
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
            "Requests with one id stay on one engine under the session policy.", _session
        ),
        "x-priority": Steering(
            "low, normal or high. It can lower the class of the key, never raise it.", _priority
        ),
        "x-request-timeout": Steering(
            "Seconds after which the answer is no longer wanted.", _timeout
        ),
        RANK_HEADER: Steering("The rank that is to answer, on an engine that has several.", _rank),
        "x-hold-tool-calls": Steering(
            "false streams a tool call's arguments as they come, at a cost to their survival.",
            _hold,
        ),
        "traceparent": Steering("The W3C trace context.", _traceparent),
        "tracestate": Steering("The W3C trace state.", _tracestate),
    }
)
