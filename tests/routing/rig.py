"""The real control plane under a virtual clock, with engines that say what a test tells them to."""

from collections import Counter
from random import Random

from control_plane.admission.facts import facts_of
from control_plane.jobs.records import State
from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from data_plane.access.callers import ANONYMOUS, Caller, Limits
from data_plane.contract.failure import Failure, failure_of
from tokenplane.v1.engine_pb2 import AttachRequest, Heartbeat, Hello
from tokenplane.v1.error_pb2 import REASON_ENGINE_LOST
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import Model, Profile
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

MODEL = "m"


def text(seed, tokens):
    return Random(seed).randbytes(2 * tokens).hex()


def ask(prompt="hi", max_tokens=2, model=None, **fields):
    request = Request(**{"stream": True, "completion": {"model": model}} | fields)
    request.completion.prompts.add(text=prompt)
    request.completion.sampling.max_tokens = max_tokens
    return request


def caller(name, priority=0, weight=1, models=None, **limits):
    """The holder of a key, in a team of its own name."""
    limited = (Limits("team", name, **limits),) if limits else ()
    return Caller(name, name, priority, limited, models and frozenset(models), weight)


class Sent:
    """A request, and its sink."""

    failure = None

    def __init__(self, plane, request, caller):
        self.job = plane.start(request, self, caller)

    @property
    def engine(self):
        """The name of the engine that answers, or "" while it waits."""
        return self.job.engine_name

    @property
    def has_ended(self):
        return self.job.state is State.ENDED

    @property
    def pair(self):
        return self.job.running.prefill.engine.name, self.engine

    def first_token(self):
        self.job.running.delta("x", 1, 0, 0.0)
        return self

    def finish(self, **usage):
        self.first_token().job.running.end(End(usage=Usage(**usage)))
        return self

    def refuse(self, reason):
        self.job.running.end(Failure(reason, "no").end())

    def end(self, end):
        self.failure = failure_of(end)

    def accepted(self, *_):
        pass

    delta = output = accepted

    def queued(self, is_queued):
        pass

    @property
    def was_held(self):
        """Whether it has had to wait for KV memory."""
        return "kv_memory" in self.job.waits.seconds


class Rig:
    def __init__(self, engines="", control=None, **routing):
        """The rig's engines answer no probe, so stall detection is off by default."""
        self.clock = VirtualClock()
        settings = ControlSettings(
            **{"heartbeat_timeout": 1e6, "stall_timeout": 1e6} | (control or {})
        )
        self.plane = ControlPlane(settings, RoutingSettings(**routing), self.clock, Random(0))
        self.scheduler, self.routing = self.plane.scheduler, self.plane.routing
        self.links = {}
        for name in engines:
            self.add(name)

    def add(self, name, context_limit=0, cold=False, is_at_work=False, model=MODEL, **profile):
        models = [Model(name=model, context_limit=context_limit, cold=cold)]
        hello = Hello(protocol_version=1, profile=Profile(name=name, models=models, **profile))
        hello.is_at_work = is_at_work
        self.links[name] = self.plane.attach(AttachRequest(hello=hello))

    @property
    def engines(self):
        return self.plane.registry.engines

    def remove(self, name):
        self.links.pop(name).close(Failure(REASON_ENGINE_LOST, "gone"))

    def beat(self, name, **news):
        self.links[name].handle(AttachRequest(heartbeat=Heartbeat(**news)))

    def send(self, request=None, caller=ANONYMOUS):
        return Sent(self.plane, request or ask(), caller)

    def spread(self, requests):
        return Counter(self.send(request).engine for request in requests)

    def demand(self, request):
        pool = self.plane.registry.pools[MODEL]
        return self.routing.demand_of(request, facts_of(request, ANONYMOUS), pool, self.clock.now())

    def explain(self, request):
        return self.scheduler.explain(self.demand(request))

    def cached(self, prompt):
        """The tokens of a prompt that each engine is taken to hold."""
        return {each.engine: each.cached_tokens for each in self.explain(ask(prompt)).candidates}

    def measure(self, **speeds):
        """Let these engines, which must be all, show their prefill speeds."""
        for name, speed in speeds.items():
            others = speeds.keys() - {name}
            for other in others:
                self.beat(other, condition={"drained": True})
            for turn in range(3):
                sent = self.send(ask(text(f"{name}{turn}", 1024)))
                self.clock.advance(1024 / speed)
                sent.finish()
            for other in others:
                self.beat(other, condition={})
