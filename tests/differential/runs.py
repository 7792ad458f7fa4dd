"""Runs one workload through plain round robin and through Tokenplane's defaults, and compares."""

import itertools
from functools import partial
from random import Random

from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from data_plane.contract.failure import failure_of
from tests.differential.server import Server
from tests.differential.sidecar import MODEL, Sidecar
from tests.differential.workloads import BLOCK, workload_of
from tokenplane.v1.request_pb2 import Request

_MAX_SECONDS = 20_000
# An interactive client waits for this many times the bare engines' latency, plus these seconds.
_SLOWDOWN, _SLACK = 3, 20


class Run:
    """Plays a workload's clients and restarts. A subclass has `send(ask, on_end)`."""

    def __init__(self, load):
        self.load, self.clock = load, VirtualClock()
        self.servers = [Server(load, self.clock) for _ in range(load.engines)]
        #: Each request's latency if it completed, or else its error.
        self.seconds, self.errors = {}, {}

    def play(self):
        for each in self.load.restarts:
            restart = partial(self.servers[each.engine].restart, each.grace, each.downtime)
            self.clock.call_later(each.at, restart)
        for asks in self.load.clients:
            self._next(iter(asks))
        while len(self.seconds) + len(self.errors) < sum(map(len, self.load.clients)):
            assert self.clock.now() < _MAX_SECONDS, "some requests never end"
            self.clock.advance(5)
        return self

    def _next(self, asks):
        if (ask := next(asks, None)) is None:
            return
        sent_at = self.clock.now() + ask.pause

        def on_end(error):
            if error:
                self.errors[ask] = error
            else:
                self.seconds[ask] = self.clock.now() - sent_at
            self._next(asks)

        self.clock.call_later(ask.pause, lambda: self.send(ask, on_end))


class RoundRobin(Run):
    """Passes over engines that are down. It has no queue, no timeout and no retry."""

    def __init__(self, load):
        super().__init__(load)
        self._turns = itertools.cycle(self.servers)

    def send(self, ask, on_end):
        turns = itertools.islice(self._turns, len(self.servers))
        if server := next((each for each in turns if each.is_listening), None):
            server.submit(ask.request, lambda x: on_end("" if x else "broke"), ask.hidden_tokens)
        else:
            on_end("no engine is up")


class Tokenplane(Run):
    def __init__(self, load, bare, routing):
        super().__init__(load)
        self._bare, self._asks = bare, {}
        self.plane = ControlPlane(ControlSettings(), routing, self.clock, Random(0))
        for number, server in enumerate(self.servers):
            Sidecar(f"e{number}", server, load, self._asks, self.plane)

    def send(self, ask, on_end):
        request = Request(stream=ask.stream, request_id=str(len(self._asks)))
        self._asks[request.request_id] = ask
        request.completion.model = MODEL
        request.completion.prompts.add(text=ask.request.prompt(BLOCK))
        request.completion.sampling.max_tokens = ask.request.output_tokens
        client = _Client(on_end)
        job = self.plane.start(request, client)
        if ask.is_interactive and ask in self._bare.seconds:
            patience = _SLOWDOWN * self._bare.seconds[ask] + _SLACK
            self.clock.call_later(patience, lambda: client.give_up(job, patience))


class _Client:
    def __init__(self, on_end):
        self._on_end = on_end

    def end(self, end):
        failure = failure_of(end)
        self._on_end(f"{failure.label}: {failure.message}" if failure else "")

    def give_up(self, job, patience):
        if job.is_open():
            job.cancel()
            self._on_end(f"the client gave up after {patience:.0f} s")

    def accepted(self, *_):
        pass

    delta = output = queued = accepted


def violations(seed, **routing):
    """The errors that Tokenplane adds to a seed's workload. `routing` overrides its defaults."""
    load = workload_of(seed)
    bare = RoundRobin(load).play()
    assert bare.seconds or load.restarts, "the workload does not complete on the bare engines"
    ours = Tokenplane(load, bare, RoutingSettings(**routing)).play()
    return [
        error
        for ask, error in ours.errors.items()
        if ask in bare.seconds or error.startswith("poison")
    ]
