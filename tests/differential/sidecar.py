"""Connects a `Server` to a control plane over the engine protocol, as a sidecar does."""

from functools import partial

from control_plane.simulator.trace import TracedRequest
from data_plane.contract.deltas import NO_TOKEN
from data_plane.contract.failure import Failure
from data_plane.sidecar.probe.saturation import Saturation
from data_plane.wire.outbox import Assembler
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse, Hello
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Load, Profile
from tokenplane.v1.step_pb2 import End, Step

MODEL = "m"
# How often the gauges are read. One delta stands for all of a stream's tokens in that time.
_TICK = 0.5
_ONE_TOKEN = TracedRequest(0, 1, 1, ())
_BROKEN = Failure(REASON_ENGINE_FAILED, "the connection to the engine broke")


def _profile(name, load):
    settings = load.settings
    profile = Profile(name=name, models=[{"name": MODEL}], kv_memory_tokens=settings.cache_tokens)
    profile.capacity = load.slots if load.states_capacity else 0
    profile.abilities.resumes = profile.abilities.silent_when_plain = True
    if settings.tier_tokens and settings.announce_tier:
        profile.kv_memory_tokens = settings.tier_tokens
        profile.kv_device_tokens = settings.cache_tokens
    return profile


class Sidecar:
    def __init__(self, name, server, load, asks, plane):
        """`asks` has the requests by their ids."""
        self._server, self._load, self._asks, self._clock = server, load, asks, plane.clock
        self._saturation, self._fragments = Saturation(), Assembler()
        self._attempts, self._streams, self._progress = {}, set(), None
        hello = Hello(protocol_version=1, profile=_profile(name, load), is_sidecar=True)
        self._link = plane.attach(AttachRequest(hello=hello))
        server.on_change = self._report_health
        self._deliver()
        self._tick()

    def _send(self, **fields):
        self._clock.call_later(0.001, partial(self._link.handle, AttachRequest(**fields)))

    def _deliver(self):
        for frame in self._link.outbox.frames():
            self._receive(frame)
        self._link.outbox.when_ready(lambda: self._clock.call_later(0.001, self._deliver))

    def _receive(self, data):
        frame = AttachResponse.FromString(data)
        for start in frame.starts:
            self._start(start)
        for id in frame.cancels:
            if work := self._attempts.pop(id, None):
                self._server.cancel(work)
        for command in frame.commands:
            assert command.HasField("check")
            if self._server.is_listening:
                self._server.submit(_ONE_TOKEN, partial(self._checked, command.id))
            else:
                self._checked(command.id, None)
        if frame.HasField("fragment") and (whole := self._fragments.add(frame.fragment)):
            self._receive(whole)

    def _start(self, start):
        if not self._server.is_listening:
            end = _BROKEN.end()
            end.unsent = True
            self._send(step=Step(events=[{"id": start.id, "end": end}]))
            return
        ask = self._asks[start.request.request_id]
        on_end = partial(self._ended, start.id, self._clock.now())
        self._attempts[start.id] = self._server.submit(ask.request, on_end, ask.hidden_tokens)
        if start.request.stream:
            self._streams.add(start.id)

    def _checked(self, id, work):
        self._send(results=[{"id": id, "error": None if work else _BROKEN.end().error}])

    def _ended(self, id, began_at, work):
        del self._attempts[id]
        if work is None:
            end = _BROKEN.end()
            end.survived_seconds = self._clock.now() - began_at
            self._send(step=Step(events=[{"id": id, "end": end}]))
            return
        end = End()
        end.usage.prompt_tokens = work.request.prompt_tokens
        end.usage.cached_tokens = work.cached_tokens
        end.usage.completion_tokens = work.request.output_tokens
        step = _deltas([id])
        step.events.add(id=id, position=1, end=end)
        self._send(step=step)

    def _report_health(self):
        trouble = "" if self._server.is_listening else "connection refused"
        self._send(heartbeat={"condition": {"trouble": trouble}})

    def _tick(self):
        self._clock.call_later(_TICK, self._tick)
        server, ids = self._server, []
        if server.progress != self._progress:
            self._progress = server.progress
            decoding = (id for id, work in self._attempts.items() if work in server.decoding)
            ids = [id for id in decoding if id in self._streams]
        waiting = server.queued
        load = Load(running=len(server.running) + len(server.waiting) - waiting, waiting=waiting)
        if not self._load.states_capacity:
            self._saturation.note(load, len(self._attempts), self._clock.now())
            load.saturated_at = self._saturation.limit
        self._send(heartbeat={"load": load}, step=_deltas(ids))


def _deltas(ids):
    return Step(ids=ids, texts=["word "] * len(ids), token_ids=[NO_TOKEN] * len(ids))
