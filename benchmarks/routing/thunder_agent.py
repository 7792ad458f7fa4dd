"""ThunderAgent's rule (arXiv 2602.13692), with each conversation's id and its end given to it.

A conversation belongs to one engine. Every five seconds, paused ones are resumed where there is
most free KV, and then an engine over its memory pauses some, idle and small ones first. Here
it knows exact token counts, and counts the tools that conversations share only once.
"""

from collections.abc import Callable
from dataclasses import dataclass

from control_plane.routing.policies.policy import Candidates, Policy
from control_plane.routing.settings import RoutingSettings
from control_plane.routing.target import Target
from control_plane.simulator.replay import Client, Replay
from control_plane.simulator.report import FleetSize
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest

_PERIOD = 5.0
_MAX_WAIT = 1800.0
_BUFFER_TOKENS = 100


@dataclass(eq=False)
class _Program:
    """ThunderAgent's word for a conversation."""

    tokens: int = 0
    turns: int = 0
    #: None while it is paused.
    engine: int | None = None
    last_engine: int | None = None
    is_running: bool = False
    pauses_after_turn: bool = False
    waiting: Client | None = None
    waiting_since: float = 0.0
    blocks: tuple[int, ...] = ()


class _Assigned(Policy):
    def __init__(self, programs: dict[str, _Program]) -> None:
        self._programs = programs

    def choose(self, candidates: Candidates) -> Target:
        engine = self._programs[candidates.demand.facts.session].engine
        assert engine is not None
        return candidates.targets.by_number[engine]


class ThunderAgent(Replay):
    def __init__(self, settings: SimulateSettings, fleet: FleetSize) -> None:
        self._programs: dict[str, _Program] = {}
        super().__init__(settings, fleet, RoutingSettings(), _Assigned(self._programs))
        self._numbers = range(fleet.engines)
        self._tick()

    def ask(self, traced: TracedRequest, on_end: Callable[[], object]) -> None:
        others_wait = bool(self._on(None))
        program = self._programs.setdefault(traced.conversation, _Program())
        program.tokens, program.blocks = traced.prompt_tokens, traced.blocks
        program.turns += 1
        program.waiting = Client(traced, self.clock, self.samples, on_end)
        program.waiting.on_end.append(lambda: self._answered(program, traced))
        program.waiting_since = self.clock.now()
        if program.engine is not None:
            self._resume(program, program.engine)
        elif program.turns == 1 and not others_wait:
            engine = max(self._numbers, key=self._free_tokens)
            if self._free_tokens(engine) >= program.tokens + _BUFFER_TOKENS:
                self._resume(program, engine)

    def _answered(self, program: _Program, traced: TracedRequest) -> None:
        program.is_running = False
        program.tokens += traced.output_tokens
        if traced.is_last_turn:
            del self._programs[traced.conversation]
        elif program.pauses_after_turn:
            program.engine, program.pauses_after_turn = None, False

    def _resume(self, program: _Program, engine: int) -> None:
        program.engine = program.last_engine = engine
        if client := program.waiting:
            program.waiting, program.is_running = None, True
            self.send(client)

    def _on(self, engine: int | None) -> list[_Program]:
        return [each for each in self._programs.values() if each.engine == engine]

    def _free_tokens(self, engine: int) -> int:
        programs, size = self._on(engine), self._settings.block_tokens
        blocks = [block for each in programs for block in each.blocks]
        shared = (len(blocks) - len(set(blocks))) * size
        used = sum(each.tokens + _BUFFER_TOKENS for each in programs) - shared
        return self._settings.cache_tokens - used

    def _tick(self) -> None:
        self.clock.call_later(_PERIOD, self._tick)
        self._resume_those_that_fit()
        for program in self._on(None):
            if program.waiting and self.clock.now() - program.waiting_since >= _MAX_WAIT:
                engine = program.last_engine
                self._resume(
                    program, max(self._numbers, key=self._free_tokens) if engine is None else engine
                )
        for engine in self._numbers:
            self._pause_until_it_fits(engine)

    def _resume_those_that_fit(self) -> None:
        """Later turns first, then new conversations, then idle ones; in each group the smallest."""
        free = [self._free_tokens(engine) for engine in self._numbers]
        left, chosen = sum(each for each in free if each > _BUFFER_TOKENS), []
        for program in sorted(
            self._on(None), key=lambda p: (not p.waiting, p.turns == 1, p.tokens)
        ):
            if program.tokens + _BUFFER_TOKENS <= left:
                left -= program.tokens + _BUFFER_TOKENS
                chosen.append(program)
        for program in sorted(chosen, key=lambda each: -each.tokens):
            engine = free.index(max(free))
            if program.tokens + _BUFFER_TOKENS <= free[engine]:
                free[engine] -= program.tokens + _BUFFER_TOKENS
                self._resume(program, engine)

    def _pause_until_it_fits(self, engine: int) -> None:
        programs = self._on(engine)
        excess = -self._free_tokens(engine) - sum(p.tokens for p in programs if p.pauses_after_turn)
        for program in sorted(programs, key=lambda each: (each.is_running, each.tokens)):
            if excess > 0 and not program.pauses_after_turn:
                excess -= program.tokens
                if program.is_running:
                    program.pauses_after_turn = True
                else:
                    program.engine = None
