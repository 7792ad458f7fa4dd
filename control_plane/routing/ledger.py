"""Leases: the load that this replica has put on each engine."""

from typing import NamedTuple

from control_plane.engine import Engine
from control_plane.routing.demand import Demand
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Role


class Lease:
    """Counts from the moment of the choice. `role` is the leg: mixed if it is the whole request."""

    def __init__(self, engine: Engine, demand: Demand, role: Role.ValueType) -> None:
        self.engine = engine
        self.demand = demand
        self.role = role
        output = 0 if role == ROLE_PREFILL else demand.output_tokens
        self.active_tokens = demand.prompt_tokens + output
        self.prefill_tokens = 0 if role == ROLE_DECODE else demand.prompt_tokens
        engine.leases += 1
        engine.active_tokens += self.active_tokens

    def end(self) -> None:
        self.engine.leases -= 1
        self.engine.active_tokens -= self.active_tokens


class Route(NamedTuple):
    """The lease of the engine that answers, and for a split request that of the prefill engine."""

    lease: Lease
    prefill: Lease | None = None
    method: str = ""
