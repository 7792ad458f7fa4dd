"""The model names that a caller may use, and what each resolves to: a pool or a route."""

import re
from collections.abc import Iterable
from random import Random

from control_plane.admission.facts import RequestFacts
from control_plane.fleet.registry import Pool, Registry
from control_plane.jobs.records import JobRecord
from control_plane.jobs.routes import RouteChoice, describe, pools_of
from control_plane.routing.state import FleetState
from control_plane.settings import ControlSettings, RouteSettings
from data_plane.access.callers import Caller
from data_plane.contract.failure import Failure
from data_plane.contract.names import OUTSIDE_PREFIX
from tokenplane.v1.error_pb2 import REASON_UNKNOWN_MODEL
from tokenplane.v1.inference_pb2 import ServedModels
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.request_pb2 import Request

_UNNAMED = ("", "default")
# Coding agents ask for their vendors' models until they are configured otherwise.
_VENDOR_HINTS = {
    re.compile(r"claude-"): (
        "In Claude Code, set ANTHROPIC_MODEL to a model of the fleet "
        "(`tokenplane connect claude-code` prints all the settings)"
    ),
    re.compile(r"gpt-\d|o\d\b|codex-"): (
        "In Codex, set `model` in config.toml to a model of the fleet "
        "(`tokenplane connect codex` prints all the settings)"
    ),
}


class Catalog:
    def __init__(self, registry: Registry, routing: FleetState, settings: ControlSettings) -> None:
        self._registry, self._routing = registry, routing
        #: False just after a start, when an unknown model's engines may still be reconnecting.
        self.is_settled = False
        #: The models that other parts of the configuration name, such as teams and upstreams.
        self.named_elsewhere: Iterable[str] = ()
        self.configure(settings)

    def configure(self, settings: ControlSettings) -> None:
        """Call it when the settings, or `named_elsewhere`, have changed."""
        self._default = settings.default_model
        self.routes = {route.name: route for route in settings.route}
        self._expected = {*settings.expected_model, *self.named_elsewhere} - self.routes.keys()
        self._expected.update(*((*each.weights, *each.fallback) for each in settings.route))

    def find_for(self, job: JobRecord) -> Pool | RouteSettings | None:
        """Like `find`, except for a job whose model has already been decided."""
        name = job.asked_model
        if job.is_bound_to_weights:
            # A moved answer waits for its own model, whose engines may still be connecting here.
            pool = self._registry.find(name)
            is_allowed = job.caller.models is None and not (pool and pool.is_outside)
            if job.was_admitted or (is_allowed and (pool or name not in self.routes)):
                return pool
        elif job.facts.is_state_call:  # Admission has checked that the caller owns the response.
            return self._registry.find(name)
        return self.find(name, job.caller)

    def choose(
        self, route: RouteSettings, request: Request, facts: RequestFacts, rng: Random
    ) -> RouteChoice:
        return RouteChoice(route, request, facts, self._registry, self._routing, rng)

    def find(self, name: str, caller: Caller) -> Pool | RouteSettings | None:
        """Resolve a name. Returns None if the model may still appear, or raises Failure if not."""
        default = self._default
        if name in _UNNAMED and default:
            name = default
        if caller.models is not None:
            name = self._permitted(name, caller.models)
        if found := self._look_up(name):
            return found
        if not (self.is_settled and self._registry.engines) or self._is_expected(name):
            return None
        if default and caller.models is None and (found := self._look_up(default)):
            return found
        if not (self._registry.served() or self.routes):
            return None
        raise _unknown(name, [model.name for model in self.models(caller)])

    def models(self, caller: Caller) -> list[Model]:
        pools = self._registry.served()
        routes = list(self.routes.values())
        if (names := caller.models) is not None:
            allowed = set(map(self._registry.find, names - self.routes.keys()))
            pools = [pool for pool in pools if pool in allowed]
            routes = [route for route in routes if route.name in names]
        models = {pool.name: pool.describe() for pool in pools}
        models |= {route.name: describe(route, self._registry) for route in routes}
        return [models[name] for name in sorted(models)]

    def default_for(self, caller: Caller) -> str:
        """The model or route that serves the caller's requests that name none, or ""."""
        try:
            found = self.find("", caller)
        except Failure:
            return ""
        return found.name if found else self._default

    def served(self) -> ServedModels:
        """The names under which a request would find an engine now."""
        registry, is_ready = self._registry, self._routing.is_ready
        ready = {pool for pool in registry.served() if is_ready(pool)}
        names, caseless = registry.names_of(ready)
        for route in self.routes.values():
            if any(map(is_ready, pools_of(route, registry))):
                names.append(route.name)
        default = self._default
        if default in names or registry.find(default) in ready:
            names += _UNNAMED
        return ServedModels(names=sorted(set(names)), caseless_names=sorted(caseless))

    def expected(self) -> list[str]:
        """The configured models that have never had an engine here."""
        return sorted(filter(self._is_expected, self._expected))

    def _is_expected(self, name: str) -> bool:
        find = self._registry.find
        return name in self._expected and not (find(name) or find(OUTSIDE_PREFIX + name))

    def _look_up(self, name: str) -> Pool | RouteSettings | None:
        if name in self.routes:
            return self.routes[name]
        pool = self._registry.find(name)
        return None if pool is None or pool.is_outside else pool

    def _permitted(self, name: str, allowed: frozenset[str]) -> str:
        """Apply a team's list of models. A forbidden model is reported as unknown."""
        for each in (name, self._default):
            found = self._look_up(each) if each and each not in allowed else None
            if each in allowed or (found and found in map(self._look_up, allowed)):
                return each
        if name in _UNNAMED and len(allowed) == 1:
            return next(iter(allowed))
        raise _unknown(name, sorted(allowed))


def _unknown(name: str, known: list[str]) -> Failure:
    listed = f"the fleet has: {', '.join(known[:20]) or 'none for this key'}"
    if name in _UNNAMED:
        return Failure.invalid(f"name a model; {listed}", "model")
    message = f"the model {name[:200]!r} does not exist; {listed}"
    for pattern, hint in _VENDOR_HINTS.items():
        if known and pattern.match(name):
            message += f". {hint}, or start the router with --default-model"
    return Failure(REASON_UNKNOWN_MODEL, message, "model")
