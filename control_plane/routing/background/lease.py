"""The lease of a background attempt."""

from control_plane.routing.demand import Demand
from control_plane.routing.lease import Lease
from control_plane.routing.target import Target
from tokenplane.v1.output_pb2 import Usage
from tokenplane.v1.profile_pb2 import ROLE_DECODE, Role


class BackgroundLease(Lease):
    """Updates the prefix index like any lease, but adds no load that interactive placement sees."""

    __slots__ = ("began_at", "began_at_step", "deltas", "is_pinned", "is_repeat", "is_silent")

    def __init__(self, target: Target, demand: Demand, role: Role.ValueType, now: float) -> None:
        self.began_at, self.began_at_step, self.deltas = now, 0, 0
        #: Whether the attempt cannot be preempted, and so counts as ordinary load.
        self.is_pinned = False
        #: Whether an earlier attempt may have left more in the cache than the index knows.
        self.is_repeat = False
        #: Whether the engine decodes without sending anything until the answer is whole.
        self.is_silent = False
        super().__init__(target, demand, role, now)

    @property
    def has_started(self) -> bool:
        return self._computed

    @property
    def kv_tokens(self) -> int:
        """The KV memory that the attempt has newly written, or is expected to."""
        demand = self.demand
        prompt = demand.uncached_tokens(0) if self.role == ROLE_DECODE else self.prefill_tokens
        return prompt + max(self.active_tokens - demand.prompt.tokens, self.deltas)

    def pin(self) -> None:
        self._add_load(-1)
        self.is_pinned = True
        self._add_load(1)

    def prefilled(self, now: float) -> None:
        """`Spare` records this, with `mark_started`."""

    def mark_started(self) -> None:
        self._computed = True

    def end(self, usage: Usage | None, now: float) -> None:
        super().end(usage, now)
        memory, prompt = self.target.memory, self.demand.prompt
        if memory is not None and usage is not None and usage.prompt_tokens and prompt.samples:
            memory.calibrate(prompt.tokens, usage.prompt_tokens)

    def _begin_prefill(self, now: float) -> None:
        self.prefill_tokens = self.demand.uncached_tokens(self._matched)

    def _add_load(self, sign: int) -> None:
        if self.is_pinned:
            super()._add_load(sign)
        else:
            self._add_background_load(sign)
