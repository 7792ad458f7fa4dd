"""The facts of a job and of an attempt. Attempts, metrics, logs and traces read these."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from control_plane.fleet.engine import Engine
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Lease
from control_plane.teams.quota import Quota
from data_plane.access.callers import Caller
from data_plane.contract.inference import Sink
from tokenplane.v1.history_pb2 import WAIT_REASON_UNSPECIFIED, WaitReason
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_PREFILL, Role
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End


class State(enum.Enum):
    ARRIVED = enum.auto()
    WAITING_FOR_MODEL = enum.auto()
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    BACKING_OFF = enum.auto()
    ENDED = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and each request pays for it.


#: The states that may follow each state.
TRANSITIONS = {
    State.ARRIVED: (State.WAITING_FOR_MODEL, State.QUEUED, State.ENDED),
    State.WAITING_FOR_MODEL: (State.QUEUED, State.ENDED),
    State.QUEUED: (State.RUNNING, State.BACKING_OFF, State.ENDED),
    State.RUNNING: (State.BACKING_OFF, State.ENDED),
    State.BACKING_OFF: (State.QUEUED, State.ENDED),
    State.ENDED: (),
}


@dataclass(eq=False, slots=True)
class Suspicion:
    """What is known against a request, and against each copy of it. See `trials.py`."""

    hash: str
    #: The engines that have crashed under it, each with the time.
    crashes: list[tuple[str, float]] = field(default_factory=list)
    #: How likely it is that the crashes in its trials were accidents.
    chance: float = 1.0
    #: How far it had come at the latest crash.
    deltas: int = 0
    seconds: float = 0.0
    #: The copy whose turn it is to run.
    defendant: "JobRecord | None" = None
    is_open: bool = True


class PastAttempt(NamedTuple):
    engine: str
    role: Role.ValueType
    began_at: float
    ended_at: float
    deltas: int
    #: As the engine said, and as routing expected.
    cached_tokens: int | None
    expected_cached_tokens: int
    #: "ok", or a failure's label.
    outcome: str
    error: str


class PastWait(NamedTuple):
    reason: WaitReason.ValueType
    began_at: float
    ended_at: float


#: Of a job's attempts, and of its waits.
MOST_KEPT = 16


class JobRecord:
    #: Set once its model has been found.
    demand: Demand
    #: Whether another replica let it in, as a facade with the admin secret has said.
    was_admitted = False
    #: Whether it may yet go to another model. The client then hears of no engine before a token.
    has_fallback = False
    #: The first choice of its route, once it has gone to another model.
    wanted_model = ""

    quotas: Sequence[Quota] = ()
    #: What they have been charged so far.
    charged_tokens = 0
    #: The size of its prompt, if an engine has said that before the end.
    counted_prompt = 0
    #: Set at its end, unless it is free: prompt, cached and output tokens.
    charge: tuple[int, int, int] | None = None

    #: The latest that have ended.
    past_attempts: tuple[PastAttempt, ...] = ()
    past_waits: tuple[PastWait, ...] = ()
    waits_for = WAIT_REASON_UNSPECIFIED
    wait_began_at = 0.0

    def __init__(self, request: Request, caller: Caller, answer: Sink, now: float) -> None:
        self.state = State.ARRIVED
        self.request = request
        self.caller = caller
        self.streamed = request.stream
        #: Where the running attempt's output goes.
        self.answer = answer
        self.seed = 0
        self.asked_model = ""
        #: The model's public name, or "" if no such model was found.
        self.model = ""
        #: The engine that was last given the answer to write.
        self.engine_name = ""
        self.usage: Usage | None = None

        self.arrived_at = now
        self.launched_at: float | None = None
        self.first_token_at: float | None = None
        self.paused_at: float | None = None
        self.kv_wait_seconds = 0.0
        #: How often it was sent to an engine or a pair.
        self.tries = 0
        #: How often it was sent again. It is a resumption if the last try added to the answer.
        self.retries = self.resumptions = 0
        #: The deltas of the attempts that have ended.
        self.past_deltas = 0
        #: The engines that answered 500, while it is open whether the request was at fault.
        self.maybe_at_fault: list[Engine] = []
        #: Set while the request is suspected of crashing engines.
        self.suspicion: Suspicion | None = None

    def note_wait(self, reason: WaitReason.ValueType, now: float) -> None:
        """It now waits for this, or for nothing."""
        if reason != self.waits_for:
            if self.waits_for:
                past = PastWait(self.waits_for, self.wait_began_at, now)
                self.past_waits = (*self.past_waits[1 - MOST_KEPT :], past)
            self.waits_for, self.wait_began_at = reason, now

    def move_to(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"a job cannot go from {self.state.name} to {state.name}")
        self.state = state


class AttemptRecord:
    __slots__ = ("began_at", "deltas", "ending", "engine", "job", "lease", "traceparent")

    def __init__(self, job: JobRecord, lease: Lease, now: float) -> None:
        self.began_at = now
        self.job = job
        self.lease = lease
        self.engine = lease.engine
        #: How many deltas and outputs with tokens have come.
        self.deltas = 0
        #: The engine's `End`, if it sent one.
        self.ending: End | None = None
        self.traceparent = ""

    def summary(self, now: float, outcome: str, error: str) -> PastAttempt:
        lease, cached = self.lease, None
        if self.ending is not None and (usage := self.ending.usage).HasField("cached_tokens"):
            cached = usage.cached_tokens
        return PastAttempt(
            self.engine.name,
            lease.role,
            self.began_at,
            now,
            self.deltas,
            cached,
            lease.cached_tokens,
            outcome,
            error,
        )

    @property
    def is_silent(self) -> bool:
        """Whether the engine says nothing before the whole answer."""
        return (
            not self.job.streamed
            and self.engine.abilities.silent_when_plain
            and self.lease.role != ROLE_PREFILL
        )

    @property
    def may_hold_text_back(self) -> bool:
        """Whether a tool parser may keep a stream silent while the engine generates."""
        request = self.job.request
        return request.chat.HasField("tools_json") or request.HasField("relay")
