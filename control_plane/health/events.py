"""What the health rules can see of an attempt, and the state that they keep for a request."""

import enum
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from control_plane.fleet.engine import Engine
from control_plane.routing.lease import Lease
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

#: The reasons for a failure that are the engine's fault, not the request's.
ENGINE_FAULTS = frozenset(
    (
        error.REASON_ENGINE_FAILED,
        error.REASON_ENGINE_LOST,
        error.REASON_TIMEOUT,
        error.REASON_UNAVAILABLE,
        error.REASON_INTERNAL,
    )
)


class Outage(enum.Enum):
    """How an engine went down under an attempt."""

    #: It crashed, and the request may be the cause.
    CRASH = enum.auto()
    #: It was shut down or cut off, or was down before it got the request.
    OTHER = enum.auto()


@dataclass(eq=False, slots=True)
class Suspicion:
    """The evidence that a request crashes engines. All copies of the request share it."""

    fingerprint: str
    #: The name of each engine that crashed while running the request, and the time.
    crashes: list[tuple[str, float]] = field(default_factory=list)
    #: The number of those crashes, where simultaneous ones count once.
    strikes: int = 0
    #: Whether each engine crashed as soon as it had the request.
    is_immediate: bool = True
    #: The probability that the crashes during its trials were coincidences.
    chance: float = 1.0
    #: How far the request had come at the latest crash.
    deltas: int = 0
    seconds: float = 0.0
    #: The copy whose turn it is to run.
    on_trial: "RequestHealth | None" = None
    #: False once the request is cleared or convicted, or the suspicion has expired.
    is_open: bool = True


class RequestHealth(Struct, eq=False):
    """One request's health state. Its job holds it, and only the health package writes it."""

    request: Request
    suspicion: Suspicion | None = None
    #: Whether the next attempt should wait for an engine that runs no other suspect.
    needs_trial: bool = False
    #: The engines that answered 500, while it is unknown whether the request was at fault.
    undecided_faults: list[Engine] = []


class WatchedAttempt(Protocol):
    """An attempt, as the health rules read it. `jobs/records.py` documents the fields."""

    engine: Engine
    lease: Lease
    health: RequestHealth
    began_at: float
    deltas: int
    is_silent: bool
    was_delivered: bool
    ending: End | None
