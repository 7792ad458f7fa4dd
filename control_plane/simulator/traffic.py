"""Load generators: open loop at the traced arrival times, or closed loop by simulated agents."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from control_plane.simulator.conversations import Conversation
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from data_plane.runtime.clock import Clock

#: Sends a request, and calls back when it has ended.
Ask = Callable[[TracedRequest, Callable[[], object]], object]

_CONVERSATIONS_PER_AGENT = 4
# The agents' start times are spread evenly over this many seconds.
_RAMP_SECONDS = 300.0


class Traffic(Protocol):
    #: The total number of requests that will be sent.
    requests: int
    #: The duration of each finished conversation, from its first request to its last answer.
    conversation_seconds: list[float]

    def begin(self, clock: Clock, ask: Ask) -> None: ...


class OpenLoop:
    """Sends each request at its traced time, whether or not earlier requests have ended."""

    def __init__(self, trace: Sequence[TracedRequest], settings: SimulateSettings) -> None:
        self.requests = len(trace)
        self.conversation_seconds: list[float] = []
        self._trace = trace
        self._speed = settings.speed

    def begin(self, clock: Clock, ask: Ask) -> None:
        requests, began = iter(self._trace), clock.now()

        def send(request: TracedRequest | None) -> None:
            if request is not None:
                ask(request, lambda: None)
            if (following := next(requests, None)) is not None:
                due = began + following.arrival / self._speed
                clock.call_later(due - clock.now(), lambda: send(following))

        send(None)


class ClosedLoop:
    """Each agent sends a turn, waits for the answer, and pauses for the turn's think time.

    After a conversation's last turn, the agent takes the next conversation. If the trace runs out,
    its conversations are replayed with new prompts.
    """

    def __init__(self, conversations: Sequence[Conversation], settings: SimulateSettings) -> None:
        count = settings.conversations or _CONVERSATIONS_PER_AGENT * settings.agents
        played = list(itertools.islice(itertools.cycle(conversations), count))
        self.requests = sum(len(each.turns) for each in played)
        self.conversation_seconds: list[float] = []
        self._next = enumerate(played)
        self._settings = settings

    def begin(self, clock: Clock, ask: Ask) -> None:
        self._clock, self._ask = clock, ask
        agents, speed = self._settings.agents, self._settings.speed
        for agent in range(agents):
            clock.call_later(agent * _RAMP_SECONDS / agents / speed, self._take_next)

    def _take_next(self) -> None:
        if (taken := next(self._next, None)) is not None:
            number, conversation = taken
            turns = conversation.requests(number, self._settings.block_tokens)
            self._send(next(turns)[1], turns, self._clock.now())

    def _send(
        self, request: TracedRequest, rest: Iterator[tuple[float, TracedRequest]], began: float
    ) -> None:
        def answered() -> None:
            if (turn := next(rest, None)) is None:
                self.conversation_seconds.append(self._clock.now() - began)
                self._clock.call_later(0, self._take_next)
            else:
                pause = turn[0] / self._settings.speed
                self._clock.call_later(pause, lambda: self._send(turn[1], rest, began))

        self._ask(request, answered)
