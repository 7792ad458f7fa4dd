"""A simulated engine with chunked prefill, continuous batching and a paged KV cache.

Each step prefills a chunk of the waiting prompts, in arrival order, and decodes one token of each
running request. A request is admitted only when its prompt and its whole answer fit in the KV
cache. Decode-only steps all take the same time, so the clock skips over them to the next completion
or arrival. Blocks that are cached only in the CPU tier are loaded in the request's first step.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from control_plane.simulator.memory import BlockPool
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from data_plane.runtime.clock import Clock, Timer

MODEL = "simulated"


@dataclass(slots=True, eq=False)
class Work:
    """One request on one engine."""

    request: TracedRequest
    #: False on a decode leg, which receives its prompt's KV from a prefill engine.
    computes_prompt: bool = True
    #: False on a prefill leg.
    generates: bool = True
    blocks_found: int = 0
    #: The leading blocks that were cached in the tiers that the engine reports.
    blocks_reported: int = 0
    cached_tokens: int = 0
    #: The KV blocks allocated to the request. Empty until it is admitted.
    pinned: Sequence[int] = ()
    to_prefill: int = 0

    @property
    def kv_tokens(self) -> int:
        """The tokens that need KV. The answer's last token is never fed back, so it needs none."""
        return self.request.prompt_tokens + (self.request.output_tokens - 1) * self.generates

    @property
    def running_tokens(self) -> int:
        """The request's mean context length during decoding."""
        return self.request.prompt_tokens + self.request.output_tokens // 2


class EngineListener(Protocol):
    def computed(self, work: Work) -> None:
        """The prefill is done. Unless this is a prefill leg, the first token is ready too."""

    def ended(self, work: Work) -> None: ...

    def evicted(self, blocks: Sequence[int]) -> None: ...


class VirtualEngine:
    def __init__(
        self,
        settings: SimulateSettings,
        prefill_rate: float,
        clock: Clock,
        listener: EngineListener,
    ) -> None:
        self._settings = settings
        self._prefill_rate = prefill_rate
        self._clock = clock
        self._listener = listener
        self._memory = BlockPool(settings.cache_tokens // settings.block_tokens)
        #: A write-through CPU tier, so it also holds everything that the GPU does.
        self._tier = BlockPool(settings.tier_tokens // settings.block_tokens)
        self._pools = [self._memory, self._tier] if settings.tier_tokens else [self._memory]
        self._reported = self._pools[-1] if settings.announce_tier else self._memory
        #: The tokens that the next step loads from the tier.
        self._loading = 0
        #: Ids for blocks that are never shared, such as those of generated tokens.
        self._private_blocks = itertools.count(-1, -1)
        self._waiting: deque[Work] = deque()
        self._receiving_until = 0.0
        #: A heap of the decoding requests, ordered by the step in which each finishes.
        self._decoding: list[tuple[int, int, Work]] = []
        self._order = itertools.count()
        self._running_tokens = self._steps = 0
        #: Fires when the steps in progress end. None while the engine is idle.
        self._timer: Timer | None = None
        #: During a run of decode-only steps: its start time and the duration of one step.
        self._decode_run: tuple[float, float] | None = None
        #: Prefix cache lookups and hits, in blocks, over all prefilled prompts.
        self.blocks_asked = self.blocks_found = 0

    def submit(self, work: Work) -> None:
        if work.computes_prompt:
            self._enter(work)
            return
        now = self._clock.now()
        duration = work.request.prompt_tokens / self._settings.transfer_rate
        self._receiving_until = max(self._receiving_until, now) + duration
        self._clock.call_later(self._receiving_until - now, lambda: self._enter(work))

    def cancel(self, work: Work) -> None:
        """Cancel a request: at once if it is waiting, otherwise at the end of its next step."""
        work.generates = False
        work.to_prefill = 0
        if not work.pinned and work in self._waiting:
            self._waiting.remove(work)
        self._decoding = [(last * (each is not work), n, each) for last, n, each in self._decoding]
        heapq.heapify(self._decoding)
        self._wake()

    def _enter(self, work: Work) -> None:
        self._waiting.append(work)
        self._wake()

    def _wake(self) -> None:
        """Start a step if idle, or cut a run of decode-only steps short at the next boundary."""
        if self._timer is None:
            self._timer = self._clock.call_later(0, self._begin_step)
        elif self._decode_run is not None:
            (began, step_time), self._decode_run = self._decode_run, None
            elapsed = self._clock.now() - began
            steps = max(math.ceil(elapsed / step_time), 1)
            self._timer.cancel()
            self._end_in(steps * step_time - elapsed, steps, [])

    def _begin_step(self) -> None:
        settings, ready = self._settings, []
        budget = settings.chunk_tokens
        while self._waiting and budget and self._admit(work := self._waiting[0]):
            spent = min(work.to_prefill, budget)
            work.to_prefill -= spent
            budget -= spent
            if not work.to_prefill:
                ready.append(self._waiting.popleft())
        step_time = settings.step_seconds(len(self._decoding), self._running_tokens)
        prefill = (settings.chunk_tokens - budget) / self._prefill_rate
        prefill += self._loading / settings.tier_rate
        self._loading = 0
        if prefill or ready or not (self._decoding and step_time):
            self._end_in(step_time + prefill, 1, ready)
        else:
            steps = max(self._decoding[0][0] - self._steps, 1)
            self._decode_run = self._clock.now(), step_time
            self._end_in(steps * step_time, steps, ready)

    def _end_in(self, seconds: float, steps: int, ready: list[Work]) -> None:
        self._timer = self._clock.call_later(seconds, lambda: self._end_steps(steps, ready))

    def _end_steps(self, steps: int, ready: list[Work]) -> None:
        self._steps += steps
        self._decode_run = None
        for work in ready:
            self._listener.computed(work)
            last_step = self._steps + (work.request.output_tokens - 1) * work.generates
            heapq.heappush(self._decoding, (last_step, next(self._order), work))
            self._running_tokens += work.running_tokens
        while self._decoding and self._decoding[0][0] <= self._steps:
            work = heapq.heappop(self._decoding)[2]
            self._running_tokens -= work.running_tokens
            last_is_full = work.kv_tokens % self._settings.block_tokens == 0
            for pool in self._pools:
                self._report_evicted(pool, pool.unpin(work.pinned, last_is_full))
            self._listener.ended(work)
        if self._waiting or self._decoding:
            self._begin_step()
        else:
            self._timer = None

    def _admit(self, work: Work) -> bool:
        """Allocate the request's KV blocks if they fit.

        As in vLLM, the prompt's last token is computed even on a full cache hit.
        """
        if work.pinned:
            return True
        request, size = work.request, self._settings.block_tokens
        shared = request.blocks if work.computes_prompt else ()
        private = -(-work.kv_tokens // size) - len(shared)
        blocks = (*shared, *itertools.islice(self._private_blocks, private))
        if not self._memory.fits(blocks):
            return False
        if work.computes_prompt:
            on_gpu = self._memory.found(shared)
            found = work.blocks_found = max(on_gpu, self._tier.found(shared))
            self._loading += (found - on_gpu) * size
            work.blocks_reported = on_gpu if self._reported is self._memory else found
            work.cached_tokens = min(found * size, request.prompt_tokens - 1)
            work.to_prefill = request.prompt_tokens - work.cached_tokens
            self.blocks_asked += len(shared)
            self.blocks_found += found
        work.pinned = blocks
        for pool in self._pools:
            self._report_evicted(pool, pool.pin(blocks))
        return True

    def _report_evicted(self, pool: BlockPool, blocks: Sequence[int]) -> None:
        if pool is self._reported:
            self._listener.evicted(blocks)
