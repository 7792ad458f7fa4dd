"""The data of a job and of an attempt, which metrics, logs, traces and the history read.

Only `Job` and the methods here write a `JobRecord`, and only `Attempt` writes an `AttemptRecord`.
Two parts of a job have other owners: the queue writes `waits`, and the health package `health`.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from control_plane.admission.facts import facts_of
from control_plane.health.events import RequestHealth
from control_plane.queue.waiter import WaitState
from control_plane.routing.demand import Demand
from control_plane.routing.lease import Lease
from control_plane.teams.quota import Quota
from data_plane.access.callers import Caller
from data_plane.answers.transcript import Transcript
from data_plane.contract.inference import Sink
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_PREFILL, Role
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

_MAX_PAST_ATTEMPTS = 16


class State(enum.Enum):
    ARRIVED = enum.auto()
    WAITING_FOR_MODEL = enum.auto()
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    BACKING_OFF = enum.auto()
    ENDED = enum.auto()

    __hash__ = object.__hash__  # Enum's own hash is written in Python, and is on the hot path.


#: The states that may follow each state.
TRANSITIONS = {
    State.ARRIVED: (State.WAITING_FOR_MODEL, State.QUEUED, State.ENDED),
    State.WAITING_FOR_MODEL: (State.QUEUED, State.ENDED),
    State.QUEUED: (State.RUNNING, State.BACKING_OFF, State.ENDED),
    State.RUNNING: (State.BACKING_OFF, State.ENDED),
    State.BACKING_OFF: (State.QUEUED, State.RUNNING, State.ENDED),
    State.ENDED: (),
}


class PastAttempt(NamedTuple):
    engine: str
    role: Role.ValueType
    began_at: float
    ended_at: float
    deltas: int
    #: As the engine reported them, and as routing expected them.
    cached_tokens: int | None
    expected_cached_tokens: int
    #: "ok", or the failure's label.
    outcome: str
    error: str


class JobRecord:
    # The model

    #: The public name of the model in use, and the job's demand on it. Until the model is found,
    #: the name is "" and the demand is not set.
    model = ""
    demand: Demand
    #: Whether its route has another model. If so, no engine is announced before a token.
    has_fallback = False
    #: The first choice of its route, if it has gone to another model.
    wanted_model = ""
    #: The sampling seed of all its attempts.
    seed = 0

    # Attempts

    #: How often it was sent to an engine or a pair, and the engine that answered last.
    tries = 0
    engine_name = ""
    #: How often it was sent again. It is a resumption if the failed attempt added to the answer.
    retries = resumptions = 0
    #: The latest attempts that have ended, and the deltas of all that have.
    past_attempts: tuple[PastAttempt, ...] = ()
    past_deltas = 0
    launched_at: float | None = None
    first_token_at: float | None = None
    #: Set while the client is not reading.
    paused_at: float | None = None

    # Accounting

    quotas: Sequence[Quota] = ()
    #: What the quotas have been charged so far.
    charged_tokens = 0
    #: The prompt's tokens, if an engine has reported them before the end.
    counted_prompt = 0
    usage: Usage | None = None
    #: The prompt, cached and output tokens to pay for. Set at the end, unless the request is free.
    charge: tuple[int, int, int] | None = None

    def __init__(
        self, request: Request, caller: Caller, sink: Sink, now: float, was_admitted: bool
    ) -> None:
        self.state = State.ARRIVED
        self.request = request
        self.facts = facts_of(request, caller)
        self.caller = caller
        self.streamed = request.stream
        self.arrived_at = now
        #: Whether another replica has already admitted it, according to a trusted facade.
        self.was_admitted = was_admitted
        self.asked_model = self.facts.model
        #: What the client has received of a streamed answer.
        self.transcript = Transcript(request, sink) if request.stream else None
        #: Where the running attempt's output goes.
        self.answer: Sink = self.transcript or sink
        self.waits = WaitState(now)
        self.health = RequestHealth(request)

    @property
    def is_bound_to_weights(self) -> bool:
        """Whether the client has been sent a weights version, which the answer must then keep."""
        return self.transcript is not None and self.transcript.weights_version is not None

    def move_to(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"a job cannot go from {self.state.name} to {state.name}")
        self.state = state

    def note_prompt_tokens(self, tokens: int) -> None:
        self.counted_prompt = self.counted_prompt or tokens

    def note_first_token(self, now: float) -> None:
        if self.first_token_at is None:
            self.first_token_at = now

    def note_attempt(self, attempt: PastAttempt, retries_in_engine: int) -> None:
        self.past_attempts = (*self.past_attempts[1 - _MAX_PAST_ATTEMPTS :], attempt)
        self.past_deltas += attempt.deltas
        self.retries += retries_in_engine


class AttemptRecord:
    __slots__ = (
        "began_at",
        "deltas",
        "ending",
        "engine",
        "health",
        "is_silent",
        "job",
        "lease",
        "traceparent",
        "was_delivered",
    )

    def __init__(self, job: JobRecord, lease: Lease, now: float) -> None:
        self.began_at = now
        self.job = job
        self.health = job.health
        self.lease = lease
        self.engine = engine = lease.engine
        #: Whether the engine sends nothing until the whole answer is ready.
        self.is_silent = (
            not job.streamed and engine.abilities.silent_when_plain and lease.role != ROLE_PREFILL
        )
        #: Whether the engine is taken to have received the request.
        self.was_delivered = False
        #: How many deltas, and outputs with tokens, have arrived.
        self.deltas = 0
        #: The engine's `End`, if it sent one.
        self.ending: End | None = None
        #: Set by tracing, and passed on to the engine.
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
