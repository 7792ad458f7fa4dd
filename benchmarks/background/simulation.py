"""The real control plane and the engine model under a virtual clock, so that a run repeats exactly.

Usage: python -m benchmarks.background.simulation
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random

from benchmarks.background.engine import MODEL, TOKEN, Speeds, SteppingEngine, Work
from benchmarks.background.workload import ENGINES, FLAT, HEADER, SLOWING, Ask, Run, Workload
from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from data_plane.contract.deltas import NO_TOKEN
from data_plane.contract.failure import failure_of
from data_plane.sidecar.probe.saturation import POLL_SECONDS, Saturation
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse, Heartbeat, Hello, Start
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.profile_pb2 import Load, Profile
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND, Request
from tokenplane.v1.step_pb2 import End

_WIRE_SECONDS = 0.0005
_WARM_UP_SECONDS = 10.0

SCENARIOS = {
    "flat steps": (FLAT, Workload()),
    "slowing steps": (SLOWING, Workload()),
    "slowing steps, short interactive prompts": (SLOWING, Workload(prompt=(20, 200))),
    "flat steps, lines of 4,000 tokens": (FLAT, Workload(line_question=(3000, 4000))),
    "flat steps, small KV memory": (replace(FLAT, cache_tokens=200_000), Workload(rate=1)),
}


class Host:
    """An engine's end of a link. Unless it states its capacity, it reports gauges as for vLLM."""

    def __init__(self, plane: ControlPlane, name: str, speeds: Speeds, states_capacity: bool):
        self._clock = plane.clock
        self.engine = SteppingEngine(speeds, plane.clock)
        profile = Profile(name=name, capacity=speeds.slots * states_capacity)
        profile.kv_memory_tokens, profile.abilities.resumes = speeds.cache_tokens, True
        profile.models.add(name=MODEL)
        self._link = plane.attach(AttachRequest(hello=Hello(protocol_version=1, profile=profile)))
        self._works: dict[int, Work] = {}
        self._frame: AttachRequest | None = None
        self._saturation = None if states_capacity else Saturation()
        self._receive()
        self._report()

    def _receive(self) -> None:
        outbox = self._link.outbox
        for frame in map(AttachResponse.FromString, outbox.frames()):
            for id in frame.cancels:
                if work := self._works.pop(id, None):
                    self.engine.cancel(work)
            for start in frame.starts:
                self._start(start)
        outbox.when_ready(lambda: self._clock.call_later(_WIRE_SECONDS, self._receive))

    def _start(self, start: Start) -> None:
        body = start.request.completion
        resumed = "".join(each.text for each in body.resume.choices)
        done = len(resumed) // len(TOKEN)
        prompt, left = (body.prompts[0].text + resumed).encode(), body.sampling.max_tokens - done
        work = self._works[start.id] = Work(prompt, left, partial(self._send, start.id, done))
        self.engine.submit(work)

    def _send(self, id: int, resumed: int, is_last: bool) -> None:
        if self._frame is None:
            self._frame = AttachRequest()
            self._clock.call_later(_WIRE_SECONDS, self._flush)
        step = self._frame.step
        step.ids.append(id)
        step.texts.append(TOKEN)
        step.token_ids.append(NO_TOKEN)
        if is_last:
            work, at = self._works.pop(id), len(step.ids)
            step.events.add(id=id, position=at).output.choices.add(finish_reason="length")
            usage = step.events.add(id=id, position=at).end.usage
            usage.prompt_tokens = work.prompt_tokens - resumed
            usage.completion_tokens = resumed + work.generated
            usage.cached_tokens = min(work.cached_tokens, usage.prompt_tokens)

    def _flush(self) -> None:
        frame, self._frame = self._frame, None
        self._link.handle(frame or AttachRequest())

    def _report(self) -> None:
        engine = self.engine
        load = Load(running=engine.gauges[0], waiting=engine.gauges[1])
        load.kv_usage = min(engine.kv_usage, 1)
        if self._saturation is not None:
            self._saturation.note(load, len(self._works), self._clock.now())
            load.saturated_at = self._saturation.limit
        self._link.handle(AttachRequest(heartbeat=Heartbeat(load=load)))
        self._clock.call_later(POLL_SECONDS, self._report)


class Client:
    """Calls `on_end` with the time of the first token, and raises if the answer is not whole."""

    def __init__(self, plane: ControlPlane, ask: Ask, on_end: Callable[[float], object]) -> None:
        self._now, self._on_end, self._expected = plane.clock.now, on_end, TOKEN * ask.max_tokens
        self._text, self._first_at = "", 0.0

    def queued(self, is_queued: bool) -> None:
        pass

    def accepted(self, origin: Origin) -> None:
        pass

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        self._text, self._first_at = self._text + text, self._first_at or self._now()

    def output(self, output: Output) -> None:
        self._text += output.choices[0].text

    def end(self, end: End) -> None:
        if (failure := failure_of(end)) or self._text != self._expected:
            raise SystemExit(f"an answer was not whole: {failure}")
        self._on_end(self._first_at)


class Simulation:
    def __init__(self, speeds: Speeds, states_capacity: bool, engines: int = ENGINES) -> None:
        self.clock = VirtualClock()
        self.plane = ControlPlane(ControlSettings(), RoutingSettings(), self.clock, Random(0))
        hosts = (Host(self.plane, f"e{n}", speeds, states_capacity) for n in range(engines))
        self.engines = [host.engine for host in hosts]
        self.run = Run()
        self._lines, self._lines_in_flight = itertools.count(), 0

    def send(self, ask: Ask, on_end: Callable[[float], object], is_line: bool = False) -> None:
        request = Request(priority=PRIORITY_BACKGROUND) if is_line else Request(stream=True)
        request.completion.prompts.add(text=ask.prompt)
        request.completion.sampling.max_tokens = ask.max_tokens
        self.plane.start(request, Client(self.plane, ask, on_end))

    def fill(self, workload: Workload) -> None:
        """Keep the window of an endless batch full."""

        def ended(number: int, tokens: int, _: float) -> None:
            self._lines_in_flight -= 1
            self.run.answered[number] = tokens

        while self._lines_in_flight < self.plane.background_window(MODEL):
            self._lines_in_flight += 1
            line = workload.line(number := next(self._lines))
            self.send(line, partial(ended, number, line.max_tokens), is_line=True)
        self.clock.call_later(0.1, lambda: self.fill(workload))

    def measure(self, workload: Workload, seconds: float, seed: int = 0) -> Run:
        def ended(ask: Ask, first_at: float) -> None:
            if ask.at > _WARM_UP_SECONDS:
                self.run.add(ask.at, first_at, self.clock.now(), ask.max_tokens)

        for ask in workload.interactive(_WARM_UP_SECONDS + seconds, "", seed):
            self.clock.call_later(ask.at, partial(self.send, ask, partial(ended, ask)))
        self.clock.advance(_WARM_UP_SECONDS)
        for engine in self.engines:
            engine.slot_seconds = {False: 0, True: 0}
        self.clock.advance(seconds)
        self.run.count_slots(
            seconds * sum(each.speeds.slots for each in self.engines),
            *(sum(each.slot_seconds[kind] for each in self.engines) for kind in (False, True)),
        )
        self.run.generated = sum((each.generated for each in self.engines), Counter[int]())
        return self.run


def compare(
    speeds: Speeds, workload: Workload, states_capacity: bool, seconds: float, seed: int = 0
) -> tuple[Run, Run]:
    """Simulate one interactive workload twice: alone, and beside a batch."""
    alone, beside = Simulation(speeds, states_capacity), Simulation(speeds, states_capacity)
    beside.fill(workload)
    return alone.measure(workload, seconds, seed), beside.measure(workload, seconds, seed)


def main() -> None:
    print(HEADER)
    for (name, scenario), states_capacity in itertools.product(SCENARIOS.items(), (True, False)):
        alone, beside = compare(*scenario, states_capacity, seconds=120)
        print(beside.row(f"{name}, {'stated' if states_capacity else 'no'} capacity", alone))


if __name__ == "__main__":
    main()
